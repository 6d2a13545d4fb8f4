"""The loop that passes blocks of terms and responses through a filter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from partialf.arrays import Ints, concatenate_fields
from partialf.linalg.problem import Problem
from partialf.runtime.pool import split_range
from partialf.screening.collectors import FilteredPairs, FilteringCollector


class PairFilter(ABC):
    """Excludes the pairs of a term and a response that cannot satisfy a collector's thresholds."""

    problem: Problem
    response_count: int
    response_batch_size: int

    @abstractmethod
    def split_terms(self, has_windows: bool) -> Iterable[Ints]:
        """Yield ascending batches of terms. With windows, narrow batches skip more responses."""

    @abstractmethod
    def filter_block(
        self, terms: Ints, responses: Ints | slice, collector: FilteringCollector
    ) -> FilteredPairs:
        """Return the pairs that may satisfy the thresholds, with indices into `responses`."""

    def check_pair_count(self, collector: FilteringCollector, count: int) -> None:
        """Raise if the `count` of retained pairs exceeds the limit of `collector`."""
        collector.check_pair_count(count)

    def filter_pairs(self, collector: FilteringCollector, windows: Ints | None) -> FilteredPairs:
        """Return the pairs that may satisfy the thresholds and lie within any `windows`."""
        pair_counts: list[int] = []

        def filter_windowed_block(block: tuple[Ints, slice]) -> FilteredPairs:
            terms, response_range = block
            responses = np.arange(response_range.start, response_range.stop)
            index: Ints | slice = response_range
            if windows is not None:
                overlaps = count_window_terms(terms, windows[response_range]) > 0
                if not overlaps.any():
                    return FilteredPairs.create_empty()
                if not overlaps.all():
                    index = responses = responses[overlaps]
            pairs = self.filter_block(terms, index, collector)
            pairs = pairs._replace(response=responses[pairs.response])
            pairs = pairs.select_pairs(match_windows(pairs.term, pairs.response, windows))
            if len(pairs.term):
                pair_counts.append(len(pairs.term))
                self.check_pair_count(collector, sum(pair_counts))
            return pairs

        ranges = split_range(self.response_count, self.response_batch_size)
        blocks = [(terms, r) for terms in self.split_terms(windows is not None) for r in ranges]
        filtered_blocks = self.problem.X.scheduler.map_blocks(filter_windowed_block, blocks)
        return FilteredPairs._make(
            concatenate_fields([FilteredPairs.create_empty(), *filtered_blocks])
        )


def match_windows(terms: Ints, responses: Ints, windows: Ints | None) -> Any:
    """Return the index of the pairs whose term lies in a window of its response.

    Each row of `windows` has the ascending bounds of one or more ranges [start, stop) of terms.
    """
    if windows is None:
        return slice(None)
    return np.count_nonzero(windows[responses] <= terms[:, None], axis=1) % 2 == 1


def count_window_terms(terms: Ints, windows: Ints) -> Ints:
    """Return the number of the ascending `terms` in the `windows` of each response."""
    return np.diff(terms.searchsorted(windows))[:, ::2].sum(axis=1)
