"""Passes over Dask arrays: the dense kernels run on each chunk, and only sums are transferred."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import dask

from partialf.arrays import Floats, Ints, concatenate_fields
from partialf.backends.base import (
    MergeSummaries,
    Moments,
    ProductBackend,
    SummarizeTile,
    create_backend,
    shift_power_sum,
)
from partialf.backends.dense import DenseBackend
from partialf.sources.chunked import MAX_CACHED_ELEMENTS, ChunkRow, DaskSource, compute_tasks
from partialf.sources.dense import DenseSource
from partialf.sources.rows import RowSet

_MERGE_FAN_IN = 8


def _create_chunk_backend(chunk: NDArray[Any], row_set: RowSet) -> DenseBackend:
    return DenseBackend(DenseSource([chunk]).select_rows(row_set), row_set)


def compute_mergeable_moments(
    backend: ProductBackend, V: Floats, needs_higher_moments: bool
) -> tuple[Moments, Floats]:
    """Return the moments of a block of rows, and the vector sums for changing their shift.

    The moments have one more row of products than V, for the whitened constant.
    """
    sqrt_weights = backend.row_set.sqrt_weights
    V = np.vstack((V, sqrt_weights))
    return backend.compute_moments(V, needs_higher_moments), V @ sqrt_weights


def _compute_chunk_moments(
    chunk: NDArray[Any], operands: tuple[RowSet, Floats], needs_higher_moments: bool
) -> tuple[Moments, Floats]:
    row_set, V = operands
    return compute_mergeable_moments(_create_chunk_backend(chunk, row_set), V, needs_higher_moments)


def merge_moments(results: Sequence[tuple[Moments, Floats]]) -> tuple[Moments, Floats]:
    """Add the `results` of `compute_mergeable_moments`, about the shifts of ``results[0]``."""
    cross_products, squares, _, higher_power_sums = map(np.zeros_like, results[0][0])
    shifts = results[0][0].shifts
    with np.errstate(invalid="ignore", over="ignore"):  # The caller reports non-finite columns.
        for moments, vector_sums in results:
            offsets = moments.shifts - shifts
            power_sums = [vector_sums[-1], moments.cross_products[-1], moments.squares]
            cross_products += moments.cross_products + np.outer(vector_sums, offsets)
            squares += shift_power_sum(power_sums, offsets)
            for row in range(len(higher_power_sums)):
                higher_power_sums[row] += shift_power_sum(
                    [*power_sums, *moments.higher_powers[: row + 1]], offsets
                )
    total_sums = np.sum([vector_sums for _, vector_sums in results], axis=0)
    return Moments(cross_products, squares, shifts, higher_power_sums), total_sums


def _compute_chunk_sums(chunk: NDArray[Any], row_set: RowSet) -> Floats:
    return _create_chunk_backend(chunk, row_set).compute_observed_sums()


def _reduce_chunk_row(chunks: Sequence[NDArray[Any]], row_set: RowSet, *arguments: Any) -> Floats:
    return _create_chunk_backend(np.hstack(chunks), row_set).reduce_rows(*arguments)


def _build_merge_tree(merge: Callable[[Sequence[Any]], Any], tasks: list[Any]) -> Any:
    while len(tasks) > 1:
        starts = range(0, len(tasks), _MERGE_FAN_IN)
        tasks = [dask.delayed(merge)(tasks[start : start + _MERGE_FAN_IN]) for start in starts]
    return tasks[0]


@create_backend.register(DaskSource)
class DaskBackend(ProductBackend):
    """Builds one task per chunk and a tree that merges their results."""

    source: DaskSource

    @cached_property
    def _chunk_rows(self) -> list[tuple[ChunkRow, RowSet]]:
        """Each row of chunks, with the weights of its selected rows."""
        row_set, result = self.row_set, []
        for chunk_row in self.source.chunk_rows:
            weights = row_set.weights[chunk_row.rows]
            local_rows = RowSet(
                len(weights),
                chunk_row.selection,
                weights if row_set.is_weighted else None,
                is_centred=row_set.is_centred,
            )
            result.append((chunk_row, local_rows))
        return result

    def prefetch_columns(self, columns: Ints) -> None:
        if len(columns) * self.source.shape[0] <= MAX_CACHED_ELEMENTS:
            self.source.pending_columns = columns

    def _merge_chunk_columns(
        self,
        function: Callable[..., Any],
        merge: Callable[[Sequence[Any]], Any],
        arguments_by_row: list[tuple[Any, ...]],
    ) -> list[Any]:
        """Merge ``function(chunk, *arguments)`` over the (row index, *arguments) of each column."""
        delayed_function, get_chunk = dask.delayed(function), self.source.get_chunk
        trees = [
            _build_merge_tree(
                merge,
                [
                    delayed_function(get_chunk(i, j), *arguments)
                    for i, *arguments in arguments_by_row
                ],
            )
            for j in self.source.chunk_columns
        ]
        return self.source.compute_with_prefetch(trees)

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        def excludes_anchor_row(item: tuple[ChunkRow, RowSet]) -> bool:
            return not item[0].rows.start <= self.row_set.anchor_row < item[0].rows.stop

        # As separate tasks, the slices of V are sent once and not with every chunk.
        arguments = [
            (index, dask.delayed((local_rows, V[:, rows]), traverse=False), needs_higher_moments)
            for (index, rows, _), local_rows in sorted(self._chunk_rows, key=excludes_anchor_row)
        ]
        results = self._merge_chunk_columns(_compute_chunk_moments, merge_moments, arguments)
        cross_products, squares, shifts, powers = concatenate_fields(
            [moments for moments, _ in results]
        )
        return Moments(cross_products[:-1], squares, shifts, powers)

    def compute_observed_sums(self) -> Floats:
        arguments = [(row.chunk_index, local_rows) for row, local_rows in self._chunk_rows]
        return np.hstack(self._merge_chunk_columns(_compute_chunk_sums, sum, arguments))

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        subset = DaskSource(self.source.array[:, columns], self.source.selection)
        cross_products = (
            DaskBackend(subset, self.row_set).compute_moments(V.astype(np.float64)).cross_products
        )
        return np.asarray((cross_products * scales).T)

    def reduce_rows(
        self, shifts: Floats, response: Floats, summarize: SummarizeTile, merge: MergeSummaries
    ) -> Floats:
        column_indices = range(len(self.source.array.chunks[1]))
        tasks = []
        for (i, rows, _), local_rows in self._chunk_rows:
            chunks = [self.source.get_chunk(i, j) for j in column_indices]
            arguments = shifts, response[rows], summarize, merge
            tasks.append(dask.delayed(_reduce_chunk_row)(chunks, local_rows, *arguments))
        return np.asarray(compute_tasks([_build_merge_tree(merge, tasks)])[0])
