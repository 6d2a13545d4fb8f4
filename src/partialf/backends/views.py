"""Back ends for column subsets and concatenations, which delegate to the sources' back ends."""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints, concatenate_fields
from partialf.backends.base import (
    MergeSummaries,
    Moments,
    ObservedMoments,
    ProductBackend,
    SummarizeTile,
    create_backend,
)
from partialf.backends.batches import BatchBackend
from partialf.sources.base import ColumnSubset, count_rows
from partialf.sources.concatenated import ConcatenatedSource
from partialf.sources.rows import ALL_ROWS

# Copying scattered columns costs about this many times as much per element as a fused pass.
_RELATIVE_COPY_COST = 8


@create_backend.register(ColumnSubset)
class SubsetBackend(ProductBackend):
    """Processes all columns of the parent source, unless copying the subset is cheaper."""

    source: ColumnSubset

    @cached_property
    def _parent(self) -> ProductBackend:
        return create_backend(self.source.parent, self.row_set)

    @property
    def _should_copy(self) -> bool:
        parent = self.source.parent
        return (
            parent.cost.shares_reads and _RELATIVE_COPY_COST * self.column_count < parent.shape[1]
        )

    def read_anchor_row(self, columns: Ints) -> Floats:
        return self._parent.read_anchor_row(self.source.columns[columns])

    def get_shifts(self, columns: Ints) -> Floats:
        return self._parent.get_shifts(self.source.columns[columns])

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        return self._parent.read_whitened_columns(self.source.columns[columns], rows)

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        if self._should_copy:
            return super().compute_moments(V, needs_higher_moments)
        moments = self._parent.compute_moments(V, needs_higher_moments)
        return Moments._make(field.take(self.source.columns, axis=-1) for field in moments)

    def compute_filtered_squares(self, row_filter: Any) -> Floats:
        if self._should_copy:
            return super().compute_filtered_squares(row_filter)
        return self._parent.compute_filtered_squares(row_filter)[self.source.columns]

    def compute_observed_sums(self) -> Floats:
        if self._should_copy:
            return super().compute_observed_sums()
        return self._parent.compute_observed_sums()[:, self.source.columns]

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        return self._parent.multiply_columns(V, self.source.columns[columns], scales)

    def locate_columns(self, columns: Ints) -> Iterator[tuple[ProductBackend, Ints, Ints]]:
        return self._parent.locate_columns(self.source.columns[columns])


@create_backend.register(ConcatenatedSource)
class ConcatenatedBackend(ProductBackend):
    """Runs each source's back end on its columns, and merges the results."""

    source: ConcatenatedSource

    @cached_property
    def _backends(self) -> list[ProductBackend]:
        return [create_backend(source, self.row_set) for source in self.source.sources]

    def prefetch_columns(self, columns: Ints) -> None:
        for index, local_columns, _ in self.source.locate_columns(columns):
            self._backends[index].prefetch_columns(local_columns)

    def read_anchor_row(self, columns: Ints) -> Floats:
        return self.source.gather_columns(
            columns,
            1,
            lambda i, local_columns, _: self._backends[i].read_anchor_row(local_columns)[:, None],
        )[:, 0]

    def get_shifts(self, columns: Ints) -> Floats:
        return self.source.gather_columns(
            columns,
            1,
            lambda i, local_columns, _: self._backends[i].get_shifts(local_columns)[:, None],
        )[:, 0]

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        return self.source.gather_columns(
            columns,
            count_rows(rows, self.row_set.size),
            lambda i, local_columns, _: self._backends[i].read_whitened_columns(
                local_columns, rows
            ),
        )

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        fields = zip(
            *(b.compute_moments(V, needs_higher_moments) for b in self._backends), strict=True
        )
        return Moments._make(map(self.source.merge_values, fields))

    def compute_group_products(self, columns: Ints, bounds: Ints) -> Floats:
        """Delegate the leading groups to their source's back end, which may have a fused pass."""
        index, local_columns, indices = next(self.source.locate_columns(columns))
        leading_width = np.count_nonzero(indices == np.arange(len(indices)))
        group_count = bounds.searchsorted(leading_width, "right") - 1
        split = bounds[group_count]
        trailing_products = super().compute_group_products(
            columns[split:], bounds[group_count:] - split
        )
        if not group_count:
            return trailing_products
        backend, leading_bounds = self._backends[index], bounds[: group_count + 1]
        leading_products = backend.compute_group_products(local_columns[:split], leading_bounds)
        return np.append(leading_products, trailing_products)

    def compute_filtered_squares(self, row_filter: Any) -> Floats:
        squares = [backend.compute_filtered_squares(row_filter) for backend in self._backends]
        return self.source.merge_values(squares)

    def compute_observed_moments(self, bounds: Ints, V: Floats) -> ObservedMoments:
        """Delegate single-column terms, if the sources are concatenated without a permutation."""
        locations = list(self.source.locate_columns(np.arange(self.column_count)))
        order = np.concatenate([indices for _, _, indices in locations])
        if len(bounds) <= self.column_count or (np.diff(order) != 1).any():
            return super().compute_observed_moments(bounds, V)
        moments = [
            create_backend(
                self.source.sources[index].select_columns(local_columns), self.row_set
            ).compute_observed_moments(np.arange(len(local_columns) + 1), V)
            for index, local_columns, _ in locations
        ]
        return ObservedMoments(*concatenate_fields(moments))

    def compute_observed_sums(self) -> Floats:
        return self.source.merge_values([b.compute_observed_sums() for b in self._backends])

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        return self.source.gather_columns(
            columns,
            len(V),
            lambda i, local_columns, indices: self._backends[i].multiply_columns(
                V, local_columns, scales[indices]
            ),
        )

    def locate_columns(self, columns: Ints) -> Iterator[tuple[ProductBackend, Ints, Ints]]:
        for index, local_columns, indices in self.source.locate_columns(columns):
            for backend, stored_columns, subset in self._backends[index].locate_columns(
                local_columns
            ):
                yield backend, stored_columns, indices[subset]

    def combine_columns(self, coefficients: Floats, centre: Floats) -> Floats:
        split_values = self.source.split_values
        terms = zip(self._backends, split_values(coefficients), split_values(centre), strict=True)
        return reduce(np.add, (backend.combine_columns(*operands) for backend, *operands in terms))

    def reduce_rows(
        self, shifts: Floats, response: Floats, summarize: SummarizeTile, merge: MergeSummaries
    ) -> Floats:
        """Join the other columns to each batch of a lazy table, which may be on a Dask worker."""
        for backend in self._backends:
            if isinstance(backend, BatchBackend):
                return backend.reduce_joined_rows(self.source, shifts, response, summarize, merge)
        return super().reduce_rows(shifts, response, summarize, merge)
