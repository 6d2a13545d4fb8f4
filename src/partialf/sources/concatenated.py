"""Columns drawn from several sources, in any order."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.sources.base import AccessCost, ColumnSource, count_rows
from partialf.sources.rows import RowSet


class ConcatenatedSource(ColumnSource):
    """Column j is column ``order[j]`` of the horizontal concatenation of `sources`."""

    def __init__(self, sources: Sequence[ColumnSource], order: Ints | None = None) -> None:
        self.sources = sources
        self.order = order
        self._edges = np.cumsum([0, *(source.shape[1] for source in sources)])
        self.shape = sources[0].shape[0], int(self._edges[-1])
        self.cost = AccessCost(
            is_remote=any(source.cost.is_remote for source in sources),
            shares_reads=max(sources, key=lambda source: source.shape[1]).cost.shares_reads,
            # The columns that accompany a lazy table are private copies, which cannot change.
            verifies_reads=any(source.cost.verifies_reads for source in sources),
        )

    @cached_property
    def epsilon(self) -> Floats:  # type: ignore[override]
        return self.merge_values([np.broadcast_to(s.epsilon, s.shape[1]) for s in self.sources])

    def get_epsilon(self, columns: Ints) -> Floats:
        """Query only `columns`, since a source of products measures its epsilon on demand."""
        epsilon = np.empty(len(columns))
        for index, local_columns, indices in self.locate_columns(columns):
            epsilon[indices] = self.sources[index].get_epsilon(local_columns)
        return epsilon

    def merge_values(self, values_by_source: Sequence[Floats]) -> Floats:
        """Join arrays whose last axis is each source's columns into one array in column order."""
        values = np.concatenate(values_by_source, axis=-1)
        return values if self.order is None else values.take(self.order, axis=-1)

    def split_values(self, values: Floats) -> list[Floats]:
        """Invert `merge_values`."""
        if self.order is not None:
            values = values.take(self.order.argsort(), axis=-1)
        return np.split(values, self._edges[1:-1], axis=-1)

    def locate_columns(self, columns: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield (source index, columns of that source, their indices in `columns`)."""
        if self.order is not None:
            columns = self.order[columns]
        source_indices = self._edges.searchsorted(columns, side="right") - 1
        for source_index in np.bincount(source_indices).nonzero()[0].tolist():
            indices = (source_indices == source_index).nonzero()[0]
            yield source_index, columns[indices] - self._edges[source_index], indices

    def gather_columns(
        self, columns: Ints, length: int, compute_block: Callable[[int, Ints, Ints], Floats]
    ) -> Floats:
        """Assemble (columns, `length`) from `compute_block` on each item of `locate_columns`."""
        blocks = [(item[2], compute_block(*item)) for item in self.locate_columns(columns)]
        if len(blocks) == 1:
            return blocks[0][1]
        values = np.empty((len(columns), length))
        for indices, block in blocks:
            values[indices] = block
        return values

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        return self.gather_columns(
            columns,
            count_rows(rows, self.shape[0]),
            lambda index, local_columns, _: self.sources[index].read_columns(rows, local_columns),
        )

    def select_rows(self, row_set: RowSet) -> ConcatenatedSource:
        return ConcatenatedSource([s.select_rows(row_set) for s in self.sources], self.order)

    def select_columns(self, columns: Ints) -> ColumnSource:
        if not len(columns):
            return super().select_columns(columns)
        column_locations = list(self.locate_columns(columns))
        return concatenate_sources(
            [
                self.sources[index].select_columns(local_columns)
                for index, local_columns, _ in column_locations
            ],
            [indices for _, _, indices in column_locations],
        )

    def impute_missing(self, fill_values: Floats) -> ConcatenatedSource:
        pairs = zip(self.sources, self.split_values(fill_values), strict=True)
        return ConcatenatedSource([s.impute_missing(values) for s, values in pairs], self.order)

    def find_factor(self, column: int) -> Any:
        index, local_columns, _ = next(self.locate_columns(np.array([column])))
        return self.sources[index].find_factor(local_columns.item())


def concatenate_sources(
    sources: Sequence[ColumnSource], sort_keys: Sequence[Ints] | None = None
) -> ColumnSource:
    """Join the columns of `sources`, sorted stably by the concatenated `sort_keys` if given."""
    keys = None if sort_keys is None else np.concatenate(sort_keys)
    sources = [source for source in sources if source.shape[1]] or sources[:1]
    if keys is None or not np.count_nonzero(keys[1:] < keys[:-1]):
        return sources[0] if len(sources) == 1 else ConcatenatedSource(sources)
    order = keys.argsort(kind="stable")
    if len(sources) == 1:
        return sources[0].select_columns(order)
    return ConcatenatedSource(sources, order)
