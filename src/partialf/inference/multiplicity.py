"""Ranking of tests, and multiple-testing corrections."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference.distribution import compute_log_pvalue
from partialf.inference.test_batch import TestBatch
from partialf.kernels.ranking import label_ties

CORRECTION_METHODS = ("bonferroni", "holm", "fdr_bh")

# Calibrated ln p-values within this relative distance are tied.
_TIE_TOLERANCE = 1e-7
# Up to this residual df, the permutation count of a design may be too low for a small calibrated p.
_MAX_SATURATED_DF = 20


def _find_smallest_indices(sort_keys: Floats, count: int) -> Ints:
    """Return the indices of the `count` smallest ln p in `sort_keys`, and of possible ties."""
    if not 0 < count < len(sort_keys):
        return np.arange(len(sort_keys))
    cutoff = np.partition(sort_keys, count - 1)[count - 1]
    return np.flatnonzero(sort_keys <= cutoff * 0.999 + 1e-3)


def _sort_within_groups(indices: Ints, group_labels: Ints) -> Ints:
    """Return the non-negative `indices`, sorted by their `group_labels` and then by value.

    Sorting one combined key is vectorised, and several times faster than `np.lexsort`.
    """
    index_limit = indices.max(initial=0) + 1
    return np.asarray(np.sort(group_labels * index_limit + indices) % index_limit)


def rank_tests(tests: TestBatch, log_pvalue: Floats, count: int) -> Ints:
    """Return the flat indices of the `count` smallest p-values, with ties in index order."""
    log_pvalue = log_pvalue.ravel()
    sort_keys = np.where(np.isnan(log_pvalue), np.inf, log_pvalue)
    candidate_indices = _find_smallest_indices(sort_keys, count)
    order = candidate_indices[np.argsort(sort_keys[candidate_indices])]
    sorted_keys = sort_keys[order]
    key_ranks = np.zeros(len(order), np.int64)
    np.cumsum(sorted_keys[1:] != sorted_keys[:-1], out=key_ranks[1:])
    order = _sort_within_groups(order, key_ranks)  # This equals a stable sort, which is slower.
    sorted_tests = tests.gather_tests(*np.unravel_index(order, tests.effect.shape))
    tie_labels = np.empty(len(order), np.int64)
    df = np.where(
        sorted_keys < np.inf, sorted_tests.df_num * 2.0**32 + sorted_tests.df_resid, np.nan
    )
    label_ties(
        sorted_tests.effect, sorted_tests.error_squares, df, sorted_tests.relative_error, tie_labels
    )
    return _sort_within_groups(order, tie_labels)[:count]


def compute_calibrated_log_pvalue(tests: TestBatch, log_pvalue: Floats) -> Floats:
    """Return the calibrated ln p of `tests`, given their classical ln p in `log_pvalue`.

    The result is `log_pvalue` itself if calibration changed no test.
    """
    f = tests.f
    is_raised = tests.min_f_statistic > f
    is_changed = (tests.max_f_statistic < f) | is_raised
    if not is_changed.any():
        return log_pvalue
    changed_tests = tests.select_tests(is_changed)
    result = log_pvalue.copy()
    result[is_changed] = compute_log_pvalue(
        changed_tests.calibrated_f, changed_tests.df_num, changed_tests.df_resid
    )
    return result


def rank_calibrated_tests(
    tests: TestBatch, log_pvalue: Floats, count: int, calibration_threshold: float = -np.inf
) -> Ints:
    """Return the flat indices of the `count` smallest calibrated p-values.

    `log_pvalue` is the classical ln p. Ties are in the order of `rank_tests`.

    Only tests with ln p at most `calibration_threshold` are calibrated. With few rows or clusters,
    calibration is *saturated*: every permutation ln p exceeds the threshold, so the uncalibrated
    tests just above the threshold would rank before every true effect. The calibrated tests then
    rank first.
    """
    sort_keys = compute_calibrated_log_pvalue(tests, log_pvalue)
    if sort_keys is log_pvalue:
        return rank_tests(tests, log_pvalue, count)
    is_calibrated = log_pvalue <= calibration_threshold
    is_saturated = (
        not (sort_keys <= calibration_threshold).any()
        and (tests.select_tests(is_calibrated).df_resid <= _MAX_SATURATED_DF).all()
    )
    if is_saturated:
        sort_keys[is_calibrated] += calibration_threshold
    sort_keys, log_pvalue = sort_keys.ravel(), log_pvalue.ravel()
    sort_keys[np.isnan(sort_keys)] = np.inf
    candidate_indices = _find_smallest_indices(sort_keys, count)
    candidates = tests.gather_tests(*np.unravel_index(candidate_indices, tests.effect.shape))
    order = candidate_indices[
        rank_tests(candidates, log_pvalue[candidate_indices], len(candidate_indices))
    ]
    sort_keys = sort_keys[order]
    # Near a perfect fit, tied tests differ widely in ln p. Sorting the keys preserves their
    # classical order.
    is_unchanged = sort_keys == log_pvalue[order]
    sort_keys[is_unchanged] = np.sort(sort_keys[is_unchanged])
    positions = np.argsort(sort_keys, kind="stable")
    sorted_keys = sort_keys[positions]
    starts_group = sorted_keys[1:] * (1 + _TIE_TOLERANCE) > sorted_keys[:-1]
    tie_labels = np.append(0, starts_group.cumsum())
    return np.asarray(order[positions[np.lexsort((positions, tie_labels))]][:count])


def adjust_pvalues(pvalues: Floats, method: str, tests: int | None = None) -> Floats:
    """Return `pvalues` adjusted by `method` for a family of `tests` tests.

    The default family is the p-values that are not NaN. For a larger family, `pvalues` must be its
    smallest p-values.
    """
    if method not in CORRECTION_METHODS:
        raise ParameterError(
            t"{Option('method')} must be one of {', '.join(CORRECTION_METHODS)}; got {method!r}."
        )
    count = int(np.count_nonzero(~np.isnan(pvalues)))
    tests = count if tests is None else tests
    if method == "bonferroni":
        return np.minimum(pvalues * tests, 1)
    order = np.argsort(pvalues)[:count]
    ranks = np.arange(count)
    if method == "holm":
        values = np.maximum.accumulate(pvalues[order] * (tests - ranks))
    else:
        values = np.minimum.accumulate((pvalues[order] * tests / (ranks + 1))[::-1])[::-1]
    adjusted_pvalues = np.full(len(pvalues), np.nan)
    adjusted_pvalues[order] = np.minimum(values, 1)
    return adjusted_pvalues


def compute_permutation_pvalues(log_pvalue: Floats, minima: Floats) -> Floats:
    """Return the single-step Westfall-Young p-values, (1 + b) / (1 + B).

    `minima` contains the minimum ln p of each of B permutations, of which b are ≤ `log_pvalue`.
    """
    # Discrete data produces exact ties. The tolerance preserves ties under rounding error.
    exceedance_counts = np.searchsorted(
        np.sort(minima), log_pvalue * (1 - 1e-9) + 1e-9, side="right"
    )
    return np.where(np.isnan(log_pvalue), np.nan, (1 + exceedance_counts) / (1 + len(minima)))


def compute_permutation_threshold(minima: Floats) -> float:
    """Return the largest ln p for which `compute_permutation_pvalues` is at most 0.05."""
    rank = max((len(minima) + 1) // 20, 1)
    return float(np.sort(minima)[rank - 1] * (1 + 1e-8) - 1e-8)
