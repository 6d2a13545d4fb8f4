"""Passes over lazy tables: the dense kernels run on each batch, and their results are merged."""

from collections.abc import Callable
from copy import replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.backends.base import (
    MergeSummaries,
    Moments,
    ProductBackend,
    SummarizeTile,
    create_backend,
)
from partialf.backends.chunked import compute_mergeable_moments, merge_moments
from partialf.backends.dense import DenseBackend
from partialf.sources.batch_contents import Batch
from partialf.sources.batch_table import BatchFunction
from partialf.sources.batches import BatchSource
from partialf.sources.concatenated import ConcatenatedSource
from partialf.sources.dense import CopiedSource, MissingSpec
from partialf.sources.rows import RowSet

type _BackendFunction[Result] = Callable[[ProductBackend], Result]


def _run_on_batch[Result](
    function: _BackendFunction[Result],
    positions: Ints,
    missing: MissingSpec,
    rows: Ints | None,
    weights: Floats | None,
    is_centred: bool,
    anchor_row: int | None,
    batch: Batch,
) -> Result:
    """Apply `function` to the back end of the `rows` (None for all) of `batch`."""
    source = batch.create_source(positions, rows, missing)
    row_set = RowSet(source.shape[0], rows, weights, is_centred=is_centred)
    if anchor_row is not None:
        row_set = replace(row_set, anchor_row=anchor_row)
    return function(DenseBackend(source, row_set))


@create_backend.register(BatchSource)
class BatchBackend(ProductBackend):
    """Runs one pass per method call. The batches of a Dask DataFrame are reduced on the workers."""

    source: BatchSource

    def prefetch_columns(self, columns: Ints) -> None:
        """Store the `sample_rows` of `columns`, since entire columns may not fit in memory."""
        self.source.request_sample(self.row_set.sample_rows, columns)

    def _find_local_anchor(self, batch_index: int) -> int | None:
        """Return the index of the anchor row among the selected rows of a batch, or None."""
        targets, anchor_row = self.source.locator.get_targets(batch_index), self.row_set.anchor_row
        if isinstance(targets, slice):
            return (
                anchor_row - targets.start if targets.start <= anchor_row < targets.stop else None
            )
        return next(iter((targets == anchor_row).nonzero()[0].tolist()), None)

    def _run_pass[Result](
        self,
        create_function: Callable[[Ints | slice], _BackendFunction[Result]],
        add_result: Callable[[int, Result], None],
        vector_count: int,
        result_size: int,
    ) -> None:
        """Apply ``create_function(rows)`` to the back end of each batch, then call `add_result`.

        `rows` are the batch's indices in `row_set`. Each batch's function transfers `vector_count`
        values per row and `result_size` further values.
        """
        source, row_set, locator = self.source, self.row_set, self.source.locator
        if row_set.is_centred:
            source.request_sample(np.array([row_set.anchor_row]), np.arange(self.column_count))

        def bind_batch(index: int) -> BatchFunction[Result]:
            targets = locator.get_targets(index)
            return partial(
                _run_on_batch,
                create_function(targets),
                source.positions,
                source.missing,
                locator.get_local_rows(index),
                row_set.weights[targets] if row_set.is_weighted else None,
                row_set.is_centred,
                self._find_local_anchor(index),
            )

        vector_count += row_set.is_weighted + (source.selection is not None)
        transfer_size = vector_count * locator.max_batch_rows + result_size
        source.reduce_batches(bind_batch, add_result, transfer_size)

    def _merge_results[Result](
        self,
        create_function: Callable[[Ints | slice], _BackendFunction[Result]],
        merge_pair: Callable[[Result, Result], Result],
        vector_count: int,
        result_size: int,
    ) -> Result:
        """Merge the results of `_run_pass`. The result with the anchor row is the left operand."""
        totals: list[Result] = []

        def add_result(index: int, result: Result) -> None:
            if not totals:
                totals.append(result)
            elif self._find_local_anchor(index) is None:
                totals[0] = merge_pair(totals[0], result)
            else:
                totals[0] = merge_pair(result, totals[0])

        self._run_pass(create_function, add_result, vector_count, result_size)
        return totals[0]

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        moments, _ = self._merge_results(
            lambda rows: partial(
                compute_mergeable_moments, V=V[:, rows], needs_higher_moments=needs_higher_moments
            ),
            lambda left, right: merge_moments([left, right]),
            len(V),
            len(V) * self.column_count,
        )
        return moments._replace(cross_products=moments.cross_products[:-1])

    def compute_observed_sums(self) -> Floats:
        return self._merge_results(lambda _: _compute_observed_sums, add, 0, self.column_count)

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        subset = create_backend(self.source.select_columns(columns), self.row_set)
        moments = subset.compute_moments(V.astype(np.float64, copy=False))
        return np.asarray((moments.cross_products * scales).T)

    def combine_columns(self, coefficients: Floats, centre: Floats) -> Floats:
        combinations = np.empty((len(coefficients), self.row_set.size))

        def store_result(index: int, values: Floats) -> None:
            combinations[:, self.source.locator.get_targets(index)] = values

        function = partial(DenseBackend.combine_columns, coefficients=coefficients, centre=centre)
        self._run_pass(lambda _: function, store_result, len(coefficients), coefficients.size)
        return combinations

    def reduce_rows(
        self, shifts: Floats, response: Floats, summarize: SummarizeTile, merge: MergeSummaries
    ) -> Floats:
        joined_source = ConcatenatedSource([self.source])
        return self.reduce_joined_rows(joined_source, shifts, response, summarize, merge)

    def reduce_joined_rows(
        self,
        joined_source: ConcatenatedSource,
        shifts: Floats,
        response: Floats,
        summarize: SummarizeTile,
        merge: MergeSummaries,
    ) -> Floats:
        """Compute `reduce_rows` of `joined_source`, whose other sources are in memory.

        Their values for the rows of a batch, such as indicators, are sent to that batch.
        """

        def bind_rows(rows: Ints | slice) -> _BackendFunction[Floats]:
            blocks = [
                None if s is self.source else s.read_columns(rows, np.arange(s.shape[1]))
                for s in joined_source.sources
            ]
            arguments = shifts, np.ascontiguousarray(response[rows]), summarize, merge
            return partial(_reduce_joined_batch, blocks, joined_source.order, arguments)

        vector_count = 1 + joined_source.shape[1] - self.column_count
        return self._merge_results(
            bind_rows, lambda left, right: merge([left, right]), vector_count, len(shifts) ** 2
        )


def _reduce_joined_batch(
    blocks: list[Floats | None], order: Ints | None, arguments: Any, backend: ProductBackend
) -> Floats:
    """Reduce the `blocks` (columns, rows), in which None represents the columns of `backend`."""
    if len(blocks) > 1:
        epsilon = backend.source.epsilon
        sources = [backend.source if b is None else CopiedSource(b, epsilon) for b in blocks]
        backend = ProductBackend(ConcatenatedSource(sources, order), backend.row_set)
    return backend.reduce_rows(*arguments)


def _compute_observed_sums(backend: ProductBackend) -> Floats:
    return backend.compute_observed_sums()
