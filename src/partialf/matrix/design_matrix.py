"""The object through which all higher layers access X."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.backends.base import create_backend
from partialf.backends.device import DeviceBackend, get_device
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ColumnSource, get_dtype_epsilon
from partialf.sources.categorical import CategoricalSource
from partialf.sources.concatenated import concatenate_sources
from partialf.sources.dense import (
    NAN_ONLY,
    CopiedSource,
    DenseSource,
    MissingSpec,
    ensure_readable,
)
from partialf.sources.rows import ALL_ROWS, RowSet


class DesignMatrix:
    """The columns of a `source` that is already restricted to the rows of `row_set`.

    The constructor selects the `backend` that computes with the columns, and the `scheduler` that
    divides a pass into blocks. Arrays of column values have the shape (columns, rows).
    """

    def __init__(self, source: ColumnSource, row_set: RowSet) -> None:
        self.source = source
        self.row_set = row_set
        self.column_count = source.shape[1]
        self.cost = source.cost
        self.backend = create_backend(source, row_set)
        self.scheduler = self.backend.scheduler

    @classmethod
    def from_source(cls, source: ColumnSource, row_set: RowSet) -> DesignMatrix:
        """Return the matrix of the input rows of `source` that are in `row_set`."""
        return cls(source.select_rows(row_set), row_set)

    @classmethod
    def from_array(
        cls, array: NDArray[Any], row_set: RowSet, epsilon: Floats | None = None
    ) -> DesignMatrix:
        """Return the matrix that reads `array` (input rows, columns) in place."""
        return cls.from_source(DenseSource([array], epsilon), row_set)

    @classmethod
    def from_copy(cls, values: Floats, row_set: RowSet, epsilon: Floats) -> DesignMatrix:
        """Return the matrix that owns `values` (columns, rows of `row_set`)."""
        return cls(CopiedSource(values, epsilon), row_set.reset_indices())

    @property
    def epsilon(self) -> Floats:
        """The relative rounding error of each column, or one entry for all columns."""
        return self.source.epsilon

    def get_epsilon(self, columns: Ints) -> Floats:
        """Return the relative rounding error of each of `columns`."""
        return self.source.get_epsilon(columns)

    def read_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        """Return a float64 copy of the raw values."""
        return self.source.read_columns(rows, columns)

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        """Return the whitened values, with the same shifts as the back end's moments."""
        return self.backend.read_whitened_columns(columns, rows)

    def select_rows(self, row_set: RowSet) -> DesignMatrix:
        """Return the same columns on another set of the input's rows."""
        return DesignMatrix.from_source(self.source, row_set)

    def select_columns(self, columns: Ints) -> DesignMatrix:
        """Return the matrix of the distinct `columns`, in their order."""
        source = self.source.select_columns(columns)
        return self if source is self.source else DesignMatrix(source, self.row_set)

    def impute_missing(self, fill_values: Floats) -> DesignMatrix:
        """Return the matrix with each column's missing values replaced by its fill value."""
        return DesignMatrix(self.source.impute_missing(fill_values), self.row_set)

    def move_to_device(self) -> DesignMatrix:
        """Return the matrix that multiplies on the call's device, or `self` without a device."""
        device = get_device()
        if device is None:
            return self
        result = copy(self)
        result.backend = DeviceBackend(self.backend, device)
        return result

    def find_factor(self, column: int) -> CategoricalSource | None:
        """Return the factor whose indicators start at `column`, if it is stored as codes."""
        return self.source.find_factor(column)

    def copy_values(self) -> Floats:
        """Return the raw values of all columns, read in parallel by column batches."""
        values = np.empty((self.column_count, self.row_set.size))

        def copy_batch(columns: Ints) -> None:
            values[columns] = self.read_columns(columns)

        self.backend.map_column_tiles(copy_batch)
        return values

    def materialize_row_tiles(self) -> DesignMatrix:
        """Return this matrix, or a copy of it if ranges of rows are expensive to read."""
        if not self.cost.reads_whole_columns:
            return self
        return DesignMatrix.from_copy(self.copy_values(), self.row_set, self.epsilon)


def concatenate_matrices(
    matrices: Sequence[DesignMatrix], sort_keys: Sequence[Ints] | None = None
) -> DesignMatrix:
    """Join the columns of `matrices`, sorted stably by the concatenated `sort_keys` if given."""
    first_matrix = next((matrix for matrix in matrices if matrix.column_count), matrices[0])
    source = concatenate_sources([matrix.source for matrix in matrices], sort_keys)
    if source is first_matrix.source:
        return first_matrix
    return DesignMatrix(source, first_matrix.row_set)


def concatenate_blocks(
    blocks: Sequence[NDArray[Any]],
    row_set: RowSet,
    missing: MissingSpec = NAN_ONLY,
    epsilons: Sequence[float] | None = None,
) -> DesignMatrix:
    """Join `blocks` (input rows, columns) of any dtype and layout, with one source per layout."""
    if not blocks:
        return DesignMatrix.from_array(np.empty((row_set.size, 0)), row_set)
    if len(blocks) == 1:
        epsilon = None if epsilons is None else np.array(epsilons)
        return DesignMatrix.from_source(DenseSource(blocks, epsilon, missing), row_set)
    widths = np.array([block.shape[1] for block in blocks])
    block_epsilons = np.array(epsilons or [get_dtype_epsilon(block.dtype) for block in blocks])
    if sum(block.size for block in blocks) <= get_block_sizes().max_copied_elements:
        blocks = [np.asfortranarray(block, np.float64) for block in blocks]
    else:
        blocks = list(map(ensure_readable, blocks))
    indices_by_layout: dict[str | int, list[int]] = {}
    for index, block in enumerate(blocks):
        has_contiguous_columns = block.strides[0] == block.itemsize
        layout = block.dtype.str if has_contiguous_columns else index
        indices_by_layout.setdefault(layout, []).append(index)
    sources, sort_keys = [], []
    for indices in indices_by_layout.values():
        epsilon = block_epsilons[indices].repeat(widths[indices])
        sources.append(DenseSource([blocks[index] for index in indices], epsilon, missing))
        sort_keys.append(np.repeat(indices, widths[indices]))
    return DesignMatrix.from_source(concatenate_sources(sources, sort_keys), row_set)
