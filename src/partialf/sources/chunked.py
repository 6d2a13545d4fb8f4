"""Dask arrays, read chunk by chunk on the current scheduler."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import dask

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.runtime.pool import get_thread_count
from partialf.sources.base import AccessCost, ColumnSource, count_rows, get_epsilon_array
from partialf.sources.dense import DenseSource
from partialf.sources.rows import ALL_ROWS, RowSet

# Fetched columns are cached up to this many elements, since each cache miss may cost a pass.
MAX_CACHED_ELEMENTS = 2**25


class ChunkRow(NamedTuple):
    """The selected rows that lie in one row of chunks."""

    chunk_index: int
    rows: slice
    """The range of this chunk's rows among the selected rows."""
    selection: Ints | None
    """The indices of the selected rows within the chunk, or None if all rows are selected."""


def _validate_chunk(chunk: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return a computed chunk. Validate the shape and dtype, which Dask does not check."""
    if np.shape(chunk) != shape or chunk.dtype.kind not in "biuf":
        raise ValueError(
            f"A chunk of the Dask array X must be real numbers of the declared shape {shape}; got "
            f"{chunk.dtype} of shape {np.shape(chunk)}. Pass the correct chunks and dtype to "
            "map_blocks, or call X.compute_chunk_sizes()."
        )
    return np.asarray(chunk)


def _read_chunk(chunk: NDArray[Any], rows: Ints, columns: Ints) -> Floats:
    return DenseSource([chunk], selection=rows).read_columns(ALL_ROWS, columns)


def _impute_chunk(fill_values: Floats, chunk: NDArray[Any], block_info: Any = None) -> Floats:
    start, stop = block_info[0]["array-location"][1]
    return np.where(np.isnan(chunk), fill_values[start:stop], chunk)


def compute_tasks(tasks: list[Any]) -> list[Any]:
    """Run delayed `tasks` on the current Dask scheduler, within the call's thread limit."""
    # The tasks contain slices of the row vectors, which the scheduler requires to rerun lost tasks.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph", UserWarning)
        return list(dask.compute(*tasks, num_workers=get_thread_count()))


class DaskSource(ColumnSource):
    """The rows `selection` (ascending; None for all) of a 2-D Dask `array` with any chunking."""

    cost = AccessCost(is_remote=True)

    def __init__(
        self, array: Any, selection: Ints | None = None, epsilon: Floats | None = None
    ) -> None:
        self.array = array
        self.selection = selection
        self.epsilon = get_epsilon_array(array.dtype) if epsilon is None else epsilon
        self._delayed_chunks = array.to_delayed()
        self._column_edges = np.cumsum([0, *array.chunks[1]])
        self._row_edges = np.cumsum([0, *array.chunks[0]])
        self._cache: dict[int, Floats] = {}
        self.pending_columns = NO_INDICES
        """The columns that `compute_with_prefetch` reads into the cache."""
        self._input_rows = np.arange(array.shape[0]) if selection is None else selection
        self.shape = len(self._input_rows), array.shape[1]
        self.chunk_columns = np.diff(self._column_edges).nonzero()[0].tolist()
        self.chunk_rows = []
        for index, (start, stop) in enumerate(
            pairwise(self._input_rows.searchsorted(self._row_edges))
        ):
            if start < stop:
                local_rows = self._input_rows[start:stop] - self._row_edges[index]
                is_complete = np.array_equal(local_rows, np.arange(array.chunks[0][index]))
                local_selection = None if is_complete else local_rows
                self.chunk_rows.append(ChunkRow(index, slice(start, stop), local_selection))

    def get_chunk(self, row_index: int, column_index: int) -> Any:
        """Return the delayed, validated chunk at these indices of the chunk grid."""
        shape = self.array.chunks[0][row_index], self.array.chunks[1][column_index]
        return dask.delayed(_validate_chunk)(self._delayed_chunks[row_index, column_index], shape)

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        requested_columns = columns.tolist()
        uncached_columns = sorted(set(requested_columns) - self._cache.keys())
        row_count = count_rows(rows, self.shape[0])
        is_single_row = bool(uncached_columns) and row_count == 1
        if is_single_row or len(columns) * self.shape[0] > MAX_CACHED_ELEMENTS:
            return self._fetch_columns(rows, columns)[0]
        if uncached_columns:
            fetched_values = self._fetch_columns(ALL_ROWS, np.array(uncached_columns))[0]
            self._cache.update(zip(uncached_columns, fetched_values, strict=True))
        values = np.empty((len(requested_columns), row_count))
        for index, column in enumerate(requested_columns):
            self._cache[column] = self._cache.pop(column)  # Mark the column as most recently used.
            values[index] = self._cache[column][rows]
        capacity = 2 * MAX_CACHED_ELEMENTS // self.shape[0]
        for evicted_column in list(self._cache)[: -capacity or None]:
            del self._cache[evicted_column]
        return values

    def compute_with_prefetch(self, tasks: list[Any]) -> list[Any]:
        """Run `tasks`, and cache `pending_columns` from the same computation of the chunks."""
        columns, self.pending_columns = self.pending_columns, NO_INDICES
        values, results = self._fetch_columns(ALL_ROWS, columns, tasks)
        self._cache.update(zip(columns.tolist(), values, strict=True))
        return results

    def _fetch_columns(
        self, rows: Ints | slice, columns: Ints, other_tasks: Sequence[Any] = ()
    ) -> tuple[Floats, list[Any]]:
        """Return the values (columns, rows), and the results of `other_tasks`."""
        input_rows = self._input_rows[rows]
        row_chunks = self._row_edges.searchsorted(input_rows, side="right") - 1
        column_chunks = self._column_edges.searchsorted(columns, side="right") - 1
        tasks, targets = [], []
        for i in np.unique(row_chunks).tolist():
            output_rows = (row_chunks == i).nonzero()[0]
            local_rows = input_rows[output_rows] - self._row_edges[i]
            for j in np.unique(column_chunks).tolist():
                output_columns = (column_chunks == j).nonzero()[0]
                local_columns = columns[output_columns] - self._column_edges[j]
                chunk = self.get_chunk(i, j)
                tasks.append(dask.delayed(_read_chunk)(chunk, local_rows, local_columns))
                targets.append(np.ix_(output_columns, output_rows))
        values = np.empty((len(columns), len(input_rows)))
        results = compute_tasks([*tasks, *other_tasks])
        for target, block in zip(targets, results[: len(tasks)], strict=True):
            values[target] = block
        return values, results[len(tasks) :]

    def select_rows(self, row_set: RowSet) -> DaskSource:
        return DaskSource(self.array, row_set.selection, self.epsilon)

    def impute_missing(self, fill_values: Floats) -> DaskSource:
        impute = partial(_impute_chunk, fill_values)
        imputed_array = self.array.map_blocks(impute, meta=np.empty((0, 0)))
        return DaskSource(imputed_array, self.selection, self.epsilon)
