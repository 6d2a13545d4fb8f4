"""Collectors, which retain all tests of a screen, its hits, or the minimum p per response."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.backends.filtering import COMPARISON_ERROR
from partialf.errors import Option, ParameterError
from partialf.inference import distribution
from partialf.inference.test_batch import (
    PairTests,
    TestBatch,
    concatenate_pairs,
    create_empty_pairs,
    is_significant,
    select_significant_pairs,
)

MAX_HITS = 10**7
"""The maximum hit count. Building a table of this size allocates about 4 GB."""


class FilteredPairs(NamedTuple):
    """The pairs that passed a filter."""

    term: Ints
    response: Ints
    df_num: Ints
    correlation: Floats
    """The partial correlation, which is signed for one column, or its upper bound."""

    @classmethod
    def create_empty(cls) -> FilteredPairs:
        """Return a record without pairs."""
        return cls(NO_INDICES, NO_INDICES, NO_INDICES, np.empty(0))

    def select_pairs(self, index: Any) -> FilteredPairs:
        """Return the pairs at `index`, which is a mask, a slice or an index array."""
        return FilteredPairs._make(field[index] for field in self)


class TestCollector(ABC):
    """Receives the finished tests of a screen. Its methods may be called from several threads."""

    __test__ = False  # The name would otherwise make pytest collect the class.

    @abstractmethod
    def add_tests(self, terms: Ints | None, responses: Ints, tests: TestBatch) -> None:
        """Receive the tests of `terms` (None for all terms) against `responses`."""


class FilteringCollector(TestCollector):
    """A collector of only the pairs above a correlation threshold, which a filter can apply."""

    @abstractmethod
    def get_thresholds(self, df_num: int, df_resid: Any) -> Any:
        """Return the minimum absolute correlation of a retained pair, for each of `df_resid`.

        None means that only the largest correlation of each response is retained.
        """

    @abstractmethod
    def add_pairs(self, pairs: PairTests) -> None:
        """Receive the tests of individual pairs."""

    def add_test_count(self, count: int) -> None:
        """Add to the test count `count` tests that a filter evaluated."""
        return

    def check_pair_count(self, count: int) -> None:
        """Raise if `count` pairs that passed a filter exceed the collector's limit."""
        return

    def select_needed_pairs(self, pairs: FilteredPairs) -> FilteredPairs:
        """Return the filtered `pairs` to test exactly, given the correlations of all blocks."""
        return pairs


class AllTestsCollector(TestCollector):
    """Assembles the tests of all terms against `response_count` responses."""

    def __init__(self, response_count: int, n_obs: float) -> None:
        self._response_count = response_count
        self._n_obs = n_obs
        self.tests: TestBatch

    def add_tests(self, terms: Ints | None, responses: Ints, tests: TestBatch) -> None:
        if len(responses) == self._response_count:
            self.tests = tests
            return
        if not hasattr(self, "tests"):
            empty_batch = TestBatch.create_empty(self._response_count, tests.effect.shape[1])
            self.tests = empty_batch.cast_counts(self._n_obs)
        self.tests.assign_tests(responses, tests)


class HitCollector(FilteringCollector):
    """Retains the pairs whose ln p is at most `log_threshold`, and counts all tests."""

    def __init__(self, log_threshold: float, n_obs: float) -> None:
        self.log_threshold = log_threshold
        # Appending to a list is atomic, unlike incrementing a counter.
        self._batches = [create_empty_pairs(n_obs)]
        self._hit_counts: list[int] = []
        self._test_counts: list[int] = []
        self._critical_values: dict[tuple[int, bytes], Any] = {}

    @property
    def pairs(self) -> PairTests:
        """The hits, sorted by term and response."""
        pairs = concatenate_pairs(self._batches)
        return pairs.select_pairs(np.lexsort((pairs.response, pairs.term)))

    @property
    def test_count(self) -> int:
        """The number of tests that were computed exactly or excluded by a filter."""
        return sum(self._test_counts)

    def get_thresholds(self, df_num: int, df_resid: Any) -> Any:
        key = df_num, np.asarray(df_resid).tobytes()
        if key not in self._critical_values:
            values, indices = np.unique(df_resid, return_inverse=True)
            critical_values = [
                distribution.compute_critical_correlation(self.log_threshold, df_num, value)
                for value in values.tolist()
            ]
            self._critical_values[key] = np.array(critical_values)[indices]
        return self._critical_values[key]

    def check_pair_count(self, count: int) -> None:
        if count > MAX_HITS:
            raise ParameterError(
                t"More than the limit of {MAX_HITS:,} hits have a p-value below "
                t"{Option('max_pvalue')}; got at least {count:,}. Lower {Option('max_pvalue')}, "
                t"adjust for shared variation with {Option('covariates')}, or screen fewer "
                t"responses per call."
            )

    def add_test_count(self, count: int) -> None:
        self._test_counts.append(int(count))

    def add_pairs(self, pairs: PairTests) -> None:
        hits = pairs.select_pairs(is_significant(pairs.log_pvalue, self.log_threshold))
        if len(hits.term):
            self._hit_counts.append(len(hits.term))
            self.check_pair_count(sum(self._hit_counts))
            self._batches.append(hits)

    def add_tests(self, terms: Ints | None, responses: Ints, tests: TestBatch) -> None:
        assert terms is not None
        hits = select_significant_pairs(tests, self.log_threshold)
        self.add_pairs(PairTests(terms[hits.term], responses[hits.response], hits.tests))
        self.add_test_count(int(np.count_nonzero(~np.isnan(tests.f))))


class MinimumCollector(FilteringCollector):
    """Finds the smallest ln p of each of `response_count` responses."""

    def __init__(self, response_count: int) -> None:
        self._response_count = response_count
        self._partial_minima = [np.zeros(response_count)]

    @property
    def minima(self) -> Floats:
        """The smallest ln p of each response, or 0 if it has no test."""
        return np.fmin.reduce(self._partial_minima)

    def get_thresholds(self, df_num: int, df_resid: Any) -> None:
        return None

    def select_needed_pairs(self, pairs: FilteredPairs) -> FilteredPairs:
        magnitudes = np.abs(pairs.correlation)
        keys = pairs.df_num * self._response_count + pairs.response
        maxima = np.zeros(keys.max(initial=0) + 1)
        np.maximum.at(maxima, keys, magnitudes)
        return pairs.select_pairs(magnitudes >= maxima[keys] - 2 * COMPARISON_ERROR)

    def add_pairs(self, pairs: PairTests) -> None:
        minima = np.zeros(self._response_count)
        np.fmin.at(minima, pairs.response, pairs.log_pvalue)
        self._partial_minima.append(minima)

    def add_tests(self, terms: Ints | None, responses: Ints, tests: TestBatch) -> None:
        minima = np.zeros(self._response_count)
        log_pvalues = distribution.compute_log_pvalue(tests.f, tests.df_num, tests.df_resid)
        minima[responses] = np.fmin.reduce(log_pvalues, axis=1)
        self._partial_minima.append(minima)
