"""The most significant term in each response's window, and the window's permutation p-value."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from math import log
from typing import NamedTuple

import numpy as np
from scipy import special

from partialf.arrays import Floats, Ints
from partialf.inference import distribution
from partialf.inference.error_model import MAX_PERMUTED_ELEMENTS, ErrorModel
from partialf.inference.multiplicity import rank_tests
from partialf.inference.test_batch import TestBatch
from partialf.linalg.problem import Problem
from partialf.runtime.pool import map_parallel, split_range
from partialf.screening.permutations import compute_permuted_minima, create_shared_filter
from partialf.screening.pipeline import compute_tests
from partialf.screening.planner import Partition, create_settings, partition_tests
from partialf.sources.rows import RowSet

# The ratio of two p-values at which a window's lead term is re-examined, or replaced.
_PVALUE_RATIO = 0.01
# The fitted tail is clipped to the one-sided binomial confidence limits at this level.
_CONFIDENCE_ALPHA = 0.05
_MAX_STORED_MINIMA = 2**25


class WindowResults(NamedTuple):
    """The results of `screen_each_window`, with one entry per response."""

    test_counts: Ints
    lead_terms: Ints
    """The index of the most significant term, or −1 if the window has no test."""
    lead_tests: TestBatch
    pvalues: Floats


class _LeadTerm(NamedTuple):
    """A term, its test, and the ln p that ranks it among the terms of its window."""

    log_pvalue: float
    term: int
    test: TestBatch


class _WindowSegment(NamedTuple):
    """The lead terms and null minima of the terms of one window that lie in one partition."""

    test_count: int
    lead: _LeadTerm
    calibrated_lead: _LeadTerm | None
    """The best term by calibrated p-value, if calibration reduces the significance of `lead`."""
    null_minima: Floats


def screen_each_window(
    problem: Problem,
    error_model: ErrorModel,
    windows: Ints,
    permutations: int,
    seed: int,
    allows_missing: bool = False,
) -> WindowResults:
    """Test each response against the range of terms in `windows` (responses, 2).

    If `allows_missing`, each response is tested on its observed rows.
    """
    count = len(problem.y)
    results = WindowResults(
        np.zeros(count, np.int64),
        np.full(count, -1),
        TestBatch.create_empty(count, 1),
        np.full(count, np.nan),
    )
    has_missing_responses = allows_missing and bool(np.isnan(problem.y).any())
    settings = create_settings(error_model, 1)._replace(has_missing_responses=has_missing_responses)
    # A batch's null minima are stored until all of its partitions have been screened.
    for batch in split_range(count, _MAX_STORED_MINIMA // permutations):
        segments: defaultdict[int, list[_WindowSegment]] = defaultdict(list)
        batch_problem = problem.select_responses(batch)
        for partition in partition_tests(batch_problem, settings, True, windows[batch]):
            partition_segments = _screen_partition(partition, windows[batch], permutations, seed)
            for response, segment in zip(partition.responses, partition_segments, strict=True):
                if segment:
                    segments[batch.start + response].append(segment)
        map_parallel(lambda item: _merge_segments(*item, results), list(segments.items()), "fits")
    lead_tests = results.lead_tests.cast_counts(problem.row_set.n_obs).select_tests(slice(None), 0)
    return results._replace(lead_tests=lead_tests)


def _merge_segments(response: int, segments: list[_WindowSegment], results: WindowResults) -> None:
    """Fill the entries of `results` for `response` from the `segments` of its window."""
    test_count = sum(segment.test_count for segment in segments)
    best_segment = min(segments, key=lambda segment: segment.lead.log_pvalue)
    lead = best_segment.lead
    null_minima = np.minimum.reduce([segment.null_minima for segment in segments])
    pvalue = compute_smoothed_pvalue(lead.log_pvalue, null_minima)
    if best_segment.calibrated_lead:
        # An outlier coincides with a rare value, as it does in most permutations. Such a
        # coincidence can mask a true effect, which the Bonferroni-corrected calibrated p-values
        # still detect.
        calibrated_lead = min(
            (segment.calibrated_lead or segment.lead for segment in segments),
            key=lambda candidate: _compute_calibrated_log_pvalues(candidate.test).item(),
        )
        log_pvalue = _compute_calibrated_log_pvalues(calibrated_lead.test).item()
        bonferroni_pvalue = test_count * np.exp(log_pvalue)
        if bonferroni_pvalue < _PVALUE_RATIO * pvalue:
            lead, pvalue = calibrated_lead, bonferroni_pvalue
    results.test_counts[response] = test_count
    results.lead_terms[response] = lead.term
    results.lead_tests.assign_tests([response], lead.test)
    results.pvalues[response] = pvalue


def _screen_partition(
    partition: Partition, windows: Ints, permutations: int, seed: int
) -> list[_WindowSegment | None]:
    """Return the segment of each response of `partition`, or None if it has no test."""
    problem, error_model = partition.problem, partition.settings.error_model
    candidates, partition_windows = problem.candidates, partition.select_windows(windows)
    assert partition_windows is not None
    cached_orders: dict[int, list[Ints]] = {}
    cache_lock = threading.Lock()

    def draw_orders(row_set: RowSet) -> Iterable[Ints]:
        batches = error_model.draw_permutations(row_set, permutations, np.random.default_rng(seed))
        if row_set.size * permutations > MAX_PERMUTED_ELEMENTS:
            return batches
        with cache_lock:
            if row_set.size not in cached_orders:
                cached_orders[row_set.size] = list(batches)
            return cached_orders[row_set.size]

    def screen_window(index: int) -> _WindowSegment | None:
        window_terms = candidates[slice(*candidates.searchsorted(partition_windows[index]))]
        if not len(window_terms):
            return None
        terms = np.sort(np.append(window_terms, problem.covariates))
        window_problem = problem.select_responses([index]).select_terms(terms)
        terms = partition.restore_terms(terms)
        settings = create_settings(error_model, len(window_terms))
        pair_filter = create_shared_filter(window_problem, error_model)
        if pair_filter and not pair_filter.base_model.is_perfect_fit[0]:
            tests = pair_filter.first_response_tests
        elif error_model.compares_calibrated_tests:
            tests = compute_tests(window_problem, settings)
        else:
            tests = compute_tests(window_problem, settings._replace(calibration_threshold=-np.inf))
        test_count = np.count_nonzero(~np.isnan(tests.f))
        if not test_count:
            return None
        log_pvalues = _compute_calibrated_log_pvalues(tests)[0]
        lead_index = rank_tests(tests, log_pvalues, 1)[0]
        lead = _LeadTerm(
            log_pvalues[lead_index], terms[lead_index], tests.select_terms([lead_index])
        )
        if lead.log_pvalue <= settings.calibration_threshold:
            members = np.union1d(window_problem.covariates, lead_index)
            tests = compute_tests(window_problem.select_terms(members), settings)
            lead = lead._replace(test=tests.select_terms(members == lead_index))
        calibrated_lead = None
        if _compute_calibrated_log_pvalues(lead.test).item() > lead.log_pvalue - log(_PVALUE_RATIO):
            tests = compute_tests(window_problem, settings)
            log_pvalues = _compute_calibrated_log_pvalues(tests)[0]
            best_index = np.nanargmin(log_pvalues)
            calibrated_lead = _LeadTerm(
                log_pvalues[best_index], terms[best_index], tests.select_terms([best_index])
            )
        null_minima = compute_permuted_minima(
            window_problem, error_model, draw_orders, pair_filter
        )[0]
        return _WindowSegment(int(test_count), lead, calibrated_lead, null_minima)

    return problem.X.scheduler.map_blocks(screen_window, range(len(problem.y)), "windows")


def _compute_calibrated_log_pvalues(tests: TestBatch) -> Floats:
    return distribution.compute_log_pvalue(tests.calibrated_f, tests.df_num, tests.df_resid)


def compute_smoothed_pvalue(log_pvalue: float, minima: Floats) -> float:
    """Return P(min ln p ≤ `log_pvalue`) under a beta distribution fitted to the null `minima`.

    The beta approximation can be inaccurate for discrete or skewed data, so the result is clipped
    to the confidence limits of the empirical proportion.
    """
    total, count = len(minima), np.count_nonzero(minima <= log_pvalue * (1 - 1e-4))
    lower_bound, upper_bound = 0.0, 1.0
    if count:
        lower_bound = special.betaincinv(count, total - count + 1, _CONFIDENCE_ALPHA)
    if count < total:
        upper_bound = special.betainccinv(count + 1, total - count, _CONFIDENCE_ALPHA)
    a, b = _fit_beta_distribution(minima.clip(-700, -1e-12))
    beta_pvalue = special.betainc(a, b, np.exp(log_pvalue))
    return float(
        np.clip(beta_pvalue, lower_bound, upper_bound)
        if np.isfinite(beta_pvalue)
        else (1 + count) / (1 + total)
    )


def _fit_beta_distribution(log_values: Floats) -> Floats:
    """Return the two maximum-likelihood shape parameters, by Newton's method."""
    values = np.exp(log_values)
    mean = values.mean()
    mean_logs = np.array([log_values.mean(), np.log(-np.expm1(log_values)).mean()])
    shapes = np.array([mean, 1 - mean]) * max(mean * (1 - mean) / values.var() - 1, 0.1)
    for _ in range(100):
        arguments = np.append(shapes, shapes.sum())
        digamma, trigamma = special.digamma(arguments), special.zeta(2, arguments)
        hessian = np.diag(trigamma[:2]) - trigamma[2]
        if not np.linalg.det(hessian) > 0:  # All the values are equal.
            return np.full(2, np.nan)
        step = np.linalg.solve(hessian, mean_logs - digamma[:2] + digamma[2])
        shapes = np.maximum(shapes + step, shapes / 10)
        if (np.abs(step) < 1e-6 * shapes).all():
            break
    return shapes
