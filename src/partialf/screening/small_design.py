"""A screen of a few terms against many responses, with the steps that pool over the responses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.inference import class_variances, distribution
from partialf.inference.class_variances import ClassVariances, PooledVariances
from partialf.inference.coefficient_records import Coefficients
from partialf.inference.moderation import VariancePrior, moderate_tests
from partialf.inference.pooled_permutations import calibrate_log_pvalues, sample_null_tail
from partialf.inference.quantiles import invert_log_pvalue
from partialf.inference.test_batch import TestBatch, select_significant_pairs
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.options import HC_COVARIANCE_TYPES
from partialf.screening.pipeline import compute_tests
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.statistics.transposed import TransposedStatistic

# The first sample of responses has about this many observations in the smallest class.
_SAMPLE_OBSERVATIONS = 1500
_MIN_SAMPLE_SIZE = 4
# Minimum response count of the pooled test. Below this, one outlier determines the result.
_MIN_POOLED_RESPONSES = 4
# Below this p-value in the first sample, the test is repeated on a larger sample.
_RESAMPLE_LEVEL = 0.25
_SAMPLE_GROWTH = 8


class SmallDesignResult(NamedTuple):
    """The tests (responses, terms), and the coefficients (responses, tested columns)."""

    tests: TestBatch
    coefficients: Coefficients
    has_unequal_class_variances: bool


def screen_small_design(
    design: Problem, Y: DesignMatrix, settings: ScreenSettings, class_codes: Ints | None = None
) -> SmallDesignResult:
    """Test each candidate of `design` against each column of Y, in one pass over Y.

    `class_codes` contains the class of each row, if the candidate's columns do not determine it.
    """
    settings = settings._replace(requires_testable_response=False)
    statistic = TransposedStatistic(design, Y, settings, compute_tests)
    tests, threshold = statistic.evaluate_tests(), settings.calibration_threshold
    priors: list[VariancePrior | None] = [None] * design.terms.count
    if settings.is_moderated:
        tests, priors = moderate_tests(tests, threshold)
    has_unequal_variances = False
    sandwich = settings.error_model.sandwich
    if threshold > -np.inf and (sandwich is None or sandwich.kind in HC_COVARIANCE_TYPES):
        pairs = select_significant_pairs(tests, threshold)
        for term in np.unique(pairs.term).tolist():
            term_tests, prior = tests.select_terms(term), priors[term]
            calibrator = _TermCalibrator(
                statistic, term, term_tests, pairs.response[pairs.term == term]
            )
            if prior and statistic.uses_pooled_permutations:
                calibrator.apply_pooled_permutations(prior, threshold)
            codes = _find_class_codes(design, term) if class_codes is None else class_codes
            if codes is not None and codes.max() < class_variances.MAX_CLASS_COUNT:
                has_unequal_variances |= calibrator.apply_class_variances(codes, prior is not None)
    return SmallDesignResult(tests, statistic.coefficients, has_unequal_variances)


def _find_class_codes(design: Problem, term: int) -> Ints | None:
    """Return the class of each row if `term` is a factor or a binary column, otherwise None.

    An interaction has no classes: its calibration always accounts for unequal variances.
    """
    start, stop = design.terms.get_column_range(term)
    if design.terms.is_interaction[term] or stop - start >= class_variances.MAX_CLASS_COUNT:
        return None
    columns = design.X.read_columns(np.arange(start, stop))
    keys = (columns * np.log(np.arange(2, len(columns) + 2) + np.pi)[:, None]).sum(axis=0)
    distinct_keys = np.unique(keys)
    return distinct_keys.searchsorted(keys) if len(distinct_keys) <= len(columns) + 1 else None


class _TermCalibrator:
    """Lowers `max_f_statistic` in `tests`, which are views of the tests of `term`."""

    def __init__(
        self,
        statistic: TransposedStatistic,
        term: int,
        tests: TestBatch,
        significant_responses: Ints,
    ) -> None:
        self._statistic = statistic
        self._term = term
        self._tests = tests
        self._significant_responses = significant_responses
        self._tested_responses = np.flatnonzero(~np.isnan(tests.f))

    def _limit_tests(self, responses: Ints, log_pvalues: Floats) -> None:
        """Raise the calibrated ln p of `responses` to at least `log_pvalues`."""
        tests = self._tests
        limits = invert_log_pvalue(log_pvalues, tests.df_num[responses], tests.df_resid[responses])
        tests.max_f_statistic[responses] = np.fmin(tests.max_f_statistic[responses], limits)

    def apply_pooled_permutations(self, prior: VariancePrior, log_threshold: float) -> None:
        """Raise each significant moderated p-value to its frequency under permutations."""
        is_significant = np.zeros(len(self._tests.effect), np.bool_)
        is_significant[self._significant_responses] = True
        fits = self._statistic.iter_fits(self._term, self._tested_responses)
        null_tail, null_count = sample_null_tail(fits, prior, is_significant, log_threshold)
        tests = self._tests.select_tests(self._significant_responses)
        log_pvalues = distribution.compute_log_pvalue(
            tests.calibrated_f, tests.df_num, tests.df_resid
        )
        calibrated_log_pvalues = calibrate_log_pvalues(log_pvalues, null_tail, null_count)
        is_raised = calibrated_log_pvalues > log_pvalues
        self._limit_tests(self._significant_responses[is_raised], calibrated_log_pvalues[is_raised])

    def _iter_variances(self, responses: Ints, codes: Ints) -> Iterator[ClassVariances]:
        """Yield the class variances of the `responses` with a nonzero residual in any class."""
        responses = responses[self._tests.rss[responses] > 0]
        for fit in self._statistic.iter_fits(self._term, responses):
            batch = ClassVariances(fit, codes, int(codes.max()) + 1)
            has_variance = batch.variances @ batch.estimated_df > 0
            if has_variance.all():
                yield batch
            elif has_variance.any():
                yield ClassVariances(fit.select_responses(has_variance), codes, len(batch.df))

    def _find_unequal_sample(self, codes: Ints) -> list[ClassVariances]:
        """Return a sample of the responses if its class variances are unequal, otherwise []."""
        if len(self._tested_responses) < _MIN_POOLED_RESPONSES:
            return []
        class_sizes = np.bincount(codes, self._statistic.problem.row_set.counts)
        size = max(int(_SAMPLE_OBSERVATIONS / max(class_sizes.min(), 4)), _MIN_SAMPLE_SIZE)
        for level in (_RESAMPLE_LEVEL, class_variances.VARIANCE_TEST_LEVEL):
            count = min(size, len(self._tested_responses))
            responses = self._tested_responses[
                np.arange(count) * len(self._tested_responses) // count
            ]
            sample = list(self._iter_variances(responses, codes))
            if not class_variances.compute_pooled_pvalue(sample, codes) < level:
                return []
            size *= _SAMPLE_GROWTH
        return sample

    def apply_class_variances(self, codes: Ints, is_moderated: bool) -> bool:
        """Cap F under unequal class variances, and return whether the pooled test rejects.

        If the pooled test rejects, `max_f_statistic` is lowered for every response. Otherwise it is
        lowered only for significant responses whose individual variance test rejects.
        """
        if sample := self._find_unequal_sample(codes):
            pooled_variances = PooledVariances.from_sample(sample, is_moderated)
            for batch in self._iter_variances(self._tested_responses, codes):
                self._limit_tests(batch.fit.responses, pooled_variances.compute_log_pvalues(batch))
            return True
        for batch in self._iter_variances(self._significant_responses, codes):
            is_unequal = batch.detect_departures(np.ones(len(batch.df)))
            if is_unequal.any():
                log_pvalues = batch.compute_welch_log_pvalues(is_unequal)
                self._limit_tests(batch.fit.responses[is_unequal], log_pvalues)
        return False
