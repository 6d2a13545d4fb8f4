"""Dense arrays and the numeric columns of tables, read in place by address."""

from collections.abc import Sequence
from copy import copy
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints, is_consecutive
from partialf.kernels import dense_copies
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import MAX_TASK_ELEMENTS, TASKS_PER_PASS, get_block_sizes
from partialf.sources.base import ColumnSource, get_epsilon_array
from partialf.sources.rows import RowSet


def ensure_readable(block: NDArray[Any]) -> NDArray[Any]:
    """Return `block`, or a float64 copy if the kernels cannot load its elements."""
    if block.dtype.kind == "b":
        return block.view(np.uint8)
    if block.dtype.char in "eg" or not (block.dtype.isnative and block.flags.aligned):
        return block.astype(np.float64)
    return block


@cache
def _get_dtype_template(dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.empty(0, dtype)


def _create_arithmetic_sequence(start: int, step: int, count: int) -> Ints:
    if step == 0:
        return np.full(count, start)
    return np.arange(start, start + step * count, step, dtype=np.int64)


def get_column_addresses(block: NDArray[Any]) -> Ints:
    """Return the memory address of the first element of each column of `block`."""
    return _create_arithmetic_sequence(block.ctypes.data, block.strides[1], block.shape[1])


def _check_bounds(indices: Ints, length: int) -> None:
    """Raise IndexError unless `indices` are in [0, `length`). Kernels do not check bounds."""
    if np.count_nonzero(indices.astype(np.uint64) >= length):
        raise IndexError(
            f"indices must be in [0, {length}); got range [{indices.min()}, {indices.max()}]."
        )


class MissingSpec(NamedTuple):
    """The `codes` and `mask` that mark missing values besides NaN, and their `fill_values`."""

    codes: tuple[float, ...] = ()
    mask: DenseSource | None = None
    fill_values: Floats | None = None


NAN_ONLY = MissingSpec()


class DenseSource(ColumnSource):
    """Horizontally concatenated `blocks` (input rows, columns) of one dtype and row stride."""

    def __init__(
        self,
        blocks: Sequence[NDArray[Any]],
        epsilon: Floats | None = None,
        missing: MissingSpec = NAN_ONLY,
        selection: Ints | None = None,
    ) -> None:
        self.missing = missing
        self.selection = selection
        self.epsilon = get_epsilon_array(blocks[0].dtype) if epsilon is None else epsilon
        # The kernels receive only addresses. This reference keeps their memory alive.
        self.blocks = list(map(ensure_readable, blocks))
        first_block = self.blocks[0]
        self._base_address = first_block.ctypes.data
        self._addresses = None
        column_count = first_block.shape[1]
        if len(blocks) > 1:
            layouts = {(block.dtype, len(block), block.strides[0]) for block in self.blocks}
            if len(layouts) > 1:
                raise TypeError(f"blocks must share a dtype, length and row stride; got {layouts}.")
            self._addresses = np.concatenate(list(map(get_column_addresses, self.blocks)))
            column_count = len(self._addresses)
        self.dtype_template = _get_dtype_template(first_block.dtype)
        self.row_stride, self.column_stride = first_block.strides
        self.shape = len(first_block if selection is None else selection), column_count
        self.is_row_major = (
            len(blocks) == 1 and column_count > 1 and abs(self.column_stride) < abs(self.row_stride)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DenseSource, ([np.hstack(self.blocks)], self.epsilon, self.missing, self.selection)

    def __copy__(self) -> DenseSource:
        result = object.__new__(DenseSource)
        vars(result).update(vars(self))
        return result

    @cached_property
    def row_offsets(self) -> Ints:
        """The byte offset of each selected row from the start of a column."""
        if self.selection is None:
            return _create_arithmetic_sequence(0, self.row_stride, self.shape[0])
        if self.shape[1]:
            _check_bounds(self.selection, len(self.blocks[0]))
        return self.selection * self.row_stride

    def get_addresses(self, columns: Ints | slice) -> Ints:
        """Return the memory address of the first input row of each of `columns`."""
        if self._addresses is not None:
            return self._addresses[columns]
        stride = self.column_stride
        if isinstance(columns, slice):
            start, stop, _ = columns.indices(self.shape[1])
            return _create_arithmetic_sequence(
                self._base_address + stride * start, stride, stop - start
            )
        _check_bounds(columns, self.shape[1])
        return columns * stride + self._base_address

    def read_columns(self, rows: Ints | slice, columns: Ints | slice) -> Floats:
        values = self._gather_values(rows, columns)
        if self.missing is NAN_ONLY:
            return values
        codes, mask, fill_values = self.missing
        is_missing = np.isnan(values)
        if mask is not None:
            is_missing |= mask.read_columns(rows, columns) > 0
        for code in codes:
            is_missing |= values == code
        replacement = np.nan if fill_values is None else fill_values[columns, None]
        np.copyto(values, replacement, where=is_missing)
        return values

    def _gather_values(self, rows: Ints | slice, columns: Ints | slice) -> Floats:
        addresses = self.get_addresses(columns)
        offsets = np.ascontiguousarray(self.row_offsets[rows])
        values = np.empty((len(addresses), len(offsets)))
        # Eight float64 values fill one cache line of the output.
        run_length = 8 if self.is_row_major else max(len(offsets), 1)

        def gather_rows(row_range: slice) -> None:
            template, start = self.dtype_template, row_range.start
            dense_copies.gather_columns(
                addresses, offsets[row_range], template, run_length, values, start
            )

        tile_elements = get_block_sizes().tile_elements
        if values.size <= tile_elements:
            gather_rows(slice(0, None))
        else:
            size = min(max(values.size // TASKS_PER_PASS, tile_elements), MAX_TASK_ELEMENTS // 8)
            map_parallel(gather_rows, split_range(len(offsets), max(size // len(addresses), 64)))
        return values

    def select_rows(self, row_set: RowSet) -> DenseSource:
        input_row_count = len(self.blocks[0])
        if row_set.selection is None and row_set.size != input_row_count and self.shape[1]:
            raise IndexError(f"row_set must have {input_row_count} rows; got {row_set.size}.")
        if row_set.selection is self.selection and row_set.size == self.shape[0]:
            return self
        result = copy(self)
        vars(result).pop("row_offsets", None)
        result.selection = row_set.selection
        result.shape = row_set.size, self.shape[1]
        if mask := self.missing.mask:
            result.missing = self.missing._replace(mask=mask.select_rows(row_set))
        return result

    def select_columns(self, columns: Ints) -> ColumnSource:
        missing = self.missing
        if self._addresses is not None or missing.mask or not is_consecutive(columns):
            return super().select_columns(columns)
        _check_bounds(columns, self.shape[1])
        column_range = slice(columns[0], columns[-1] + 1)
        if missing.fill_values is not None:
            missing = missing._replace(fill_values=missing.fill_values[column_range])
        block = self.blocks[0][:, column_range]
        return DenseSource([block], self.get_epsilon(columns), missing, self.selection)

    def impute_missing(self, fill_values: Floats) -> DenseSource:
        if fill_values.shape != self.shape[1:]:
            raise IndexError(
                f"fill_values must have shape {self.shape[1:]}; got {fill_values.shape}."
            )
        result = copy(self)
        fill_values = np.ascontiguousarray(fill_values, np.float64)
        result.missing = self.missing._replace(fill_values=fill_values)
        return result


class CopiedSource(ColumnSource):
    """A float64 array `values` (columns, rows) that the library owns, read without a kernel."""

    def __init__(self, values: Floats, epsilon: Floats) -> None:
        self.values = values
        self.epsilon = epsilon
        self.shape = values.shape[1], values.shape[0]

    def to_dense(self) -> DenseSource:
        """Return a view of the same values for the dense kernels."""
        return DenseSource([self.values.T], self.epsilon)

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        if isinstance(rows, slice):
            return np.ascontiguousarray(self.values[columns, rows])
        return self.values[np.ix_(columns, rows)]

    def select_rows(self, row_set: RowSet) -> ColumnSource:
        return self if row_set.selection is None else self.to_dense().select_rows(row_set)
