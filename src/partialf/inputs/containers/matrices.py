"""Frames for matrices that are not dense in memory: sparse, Dask and user-defined sources."""

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from dask.array.core import Array as GraphArray
lazy from dask.core import flatten

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.frames import ArrayFrame, Frame
from partialf.inputs.factors import Column
from partialf.inputs.missing import InputDescription
from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.base import ColumnSource, SourceView
from partialf.sources.chunked import DaskSource
from partialf.sources.reordered import ReorderedDaskSource
from partialf.sources.rows import ALL_ROWS, RowSet
from partialf.sources.sparse import SparseSource, replace_sparse_data


class SparseFrame(ArrayFrame):
    """A SciPy sparse matrix. Formats other than CSR and CSC are converted to CSC."""

    def __init__(self, matrix: Any, name: str) -> None:
        super().__init__(matrix, name)
        if self.array.format not in ("csr", "csc"):
            self.array = self.array.tocsc()

    def _build_full_matrix(self, row_set: RowSet) -> DesignMatrix:
        if 0 in (self.na_values or ()):
            raise ParameterError(
                t"{Option('na_values')} must not contain 0 for a sparse matrix; got "
                t"{self.na_values}. Pass a dense array."
            )
        data = self._replace_missing(
            self.array.data[:, None], [InputDescription("the sparse matrix")]
        )[:, 0]
        matrix = replace_sparse_data(self.array, data) if self.na_values else self.array
        return DesignMatrix(SparseSource(matrix, row_set.selection), row_set)


class DaskFrame(ArrayFrame):
    """A Dask array, whose chunks are converted on the workers."""

    def __init__(self, array: Any, name: str) -> None:
        if np.isnan(array.shape).any():
            raise ValueError(
                f"{name} must have known chunk sizes; got shape {array.shape}. Call "
                f"{name}.compute_chunk_sizes()."
            )
        # Under array.query-planning, an array lacks `to_delayed` and indexing by integer arrays.
        graph_name = next(flatten(array.__dask_keys__()))[0]
        graph_array = GraphArray(array.__dask_graph__(), graph_name, array.chunks, array.dtype)
        super().__init__(graph_array, name)

    def _build_full_matrix(self, row_set: RowSet) -> DesignMatrix:
        dtype = self.array.dtype if self.array.dtype.kind == "f" else np.float64
        convert = partial(_convert_chunk, self.argument_name, self.na_values, self.excluded_labels)
        array = self.array.map_blocks(convert, meta=np.empty((0, 0), dtype))
        source_class = DaskSource if row_set.is_in_input_order else ReorderedDaskSource
        return DesignMatrix(source_class(array, row_set.selection), row_set)


def _convert_chunk(
    name: str,
    na_values: Sequence[Any] | None,
    excluded_labels: Collection[Hashable],
    chunk: Any,
    block_info: Any = None,
) -> NDArray[Any]:
    """Return `chunk` as a dense array with NaN for missing values. Dask supplies `block_info`."""
    frame = ArrayFrame(chunk, name)
    frame.labels = range(*block_info[0]["array-location"][1])
    frame.na_values = na_values
    frame.excluded_labels = excluded_labels
    return frame.read_array()


class SourceFrame(Frame):
    """A `ColumnSource` passed as an input. Its column labels are positions."""

    def __init__(self, source: ColumnSource) -> None:
        self._source = source
        self.n_rows = source.shape[0]
        self.labels = range(source.shape[1])

    def _read_values(self, position: int) -> Column:
        return np.asarray(self._source.read_columns(ALL_ROWS, np.array([position]))[0])

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        source = self._source
        codes = self._build_missing_spec([], self.labels).codes
        # `select_rows` replaces the row selection of a view, which the wrapper preserves.
        if codes or isinstance(source, SourceView):
            source = _MissingCodeSource(source, codes)
        matrix = DesignMatrix.from_source(source, row_set)
        return matrix if positions is None else matrix.select_columns(positions)


class _MissingCodeSource(ColumnSource):
    """Another `source`, with NaN in place of the missing-value `codes`."""

    def __init__(self, source: ColumnSource, codes: Sequence[float]) -> None:
        self._source = source
        self._codes = codes
        self.shape = source.shape
        self.epsilon = source.epsilon
        self.cost = source.cost

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        values = self._source.read_columns(rows, columns)
        values[np.isin(values, self._codes)] = np.nan
        return values
