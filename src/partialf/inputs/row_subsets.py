"""Frames of row subsets, for the groups of a batch of models."""

from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.inputs.containers.frames import Frame
from partialf.inputs.factors import Column, Labels
from partialf.inputs.plink.frame import GenotypeFrame
from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.base import ColumnSource
from partialf.sources.dense import DenseSource
from partialf.sources.rows import RowSet

# A subset up to this element count is copied to a dense array, the fastest input for all kernels.
_MAX_COPIED_SUBSET_ELEMENTS = 2**23
# A remote matrix up to this element count is loaded once, to avoid one pass per subset.
_MAX_LOADED_ELEMENTS = 2**26
_MATRIX_CACHE_SIZE = 4


class FrameSplitter:
    """Creates row subsets of `frame`, which share one conversion of each column."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.read_column = cache(frame.read_column)
        self.read_factor = cache(frame.read_factor)
        self.read_unconverted_column = cache(frame.read_unconverted_column)
        self.build_full_matrix = lru_cache(_MATRIX_CACHE_SIZE)(partial(_build_full_matrix, frame))

    def select_rows(self, rows: Ints) -> Frame:
        """Return the frame of the ascending row indices `rows`."""
        if isinstance(self.frame, GenotypeFrame):
            return self.frame.select_rows(rows)
        return RowSubsetFrame(self, rows)


def _build_full_matrix(frame: Frame, position_bytes: bytes | None) -> DesignMatrix:
    """Return all rows of the columns whose int64 positions are `position_bytes` (None for all)."""
    positions = None if position_bytes is None else np.frombuffer(position_bytes, np.int64).copy()
    matrix = frame.build_matrix(positions, RowSet(frame.n_rows))
    if matrix.cost.is_remote and frame.n_rows * matrix.column_count <= _MAX_LOADED_ELEMENTS:
        return DesignMatrix(_copy_source(matrix), matrix.row_set)
    return matrix


def _copy_source(matrix: DesignMatrix) -> DenseSource:
    columns = np.arange(matrix.column_count)
    return DenseSource([matrix.read_columns(columns).T], matrix.get_epsilon(columns))


def _select_values(column: Column, rows: Ints, keeps_levels: bool) -> Column:
    """Return `column` at `rows`. Levels that do not occur are removed unless `keeps_levels`."""
    if not isinstance(column, Labels):
        return column[rows]
    codes = column.codes[rows]
    if keeps_levels:
        return column._replace(codes=codes)
    observed_codes = np.unique(codes[codes >= 0])
    return column._replace(
        codes=np.where(codes < 0, -1, observed_codes.searchsorted(codes)),
        levels=[column.levels[code] for code in observed_codes.tolist()],
    )


class RowSubsetFrame(Frame):
    """The `rows` of `parent`, the frame of `splitter`. Columns keep their types in `parent`."""

    def __init__(self, splitter: FrameSplitter, rows: Ints) -> None:
        frame = splitter.frame
        self._splitter = splitter
        self.parent = frame
        self.rows = rows
        self.n_rows = len(rows)
        self.labels = frame.labels
        self.index = None if frame.index is None else frame.index[rows]
        self.argument_name = frame.argument_name
        self.is_series = frame.is_series
        self.na_values = frame.na_values

    def find_converted_columns(self) -> list[int]:
        return self.parent.find_converted_columns()

    def find_boolean_columns(self) -> list[int]:
        return self.parent.find_boolean_columns()

    def _read_values(self, position: int) -> Column:
        column = self._splitter.read_column(position)
        return _select_values(column, self.rows, isinstance(column, Labels) and column.is_declared)

    def read_column(self, position: int) -> Column:
        return self._read_values(position)  # The parent frame has applied `na_values`.

    def read_factor(self, position: int) -> Any:
        labels = self._splitter.read_factor(position)
        return _select_values(labels, self.rows, labels.is_ordered)

    def read_unconverted_column(self, position: int) -> Any:
        series = self._splitter.read_unconverted_column(position)
        return None if series is None else series.iloc[self.rows]

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        position_bytes = None if positions is None else positions.astype(np.int64).tobytes()
        full_matrix = self._splitter.build_full_matrix(position_bytes)
        matrix = full_matrix.select_rows(RowSet(self.n_rows, self.rows))
        if self.n_rows * matrix.column_count <= _MAX_COPIED_SUBSET_ELEMENTS:
            return DesignMatrix.from_source(_copy_source(matrix), row_set)
        return DesignMatrix.from_source(_RenumberedSource(matrix.source), row_set)


class _RenumberedSource(ColumnSource):
    """A `source` with a row selection, to which a further selection is relative."""

    def __init__(self, source: ColumnSource) -> None:
        self._source = source
        self.shape = source.shape
        self.epsilon = source.epsilon
        self.cost = source.cost

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        return self._source.read_columns(rows, columns)
