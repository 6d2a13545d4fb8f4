"""Ranking of F-tests, in which differences within rounding error count as ties."""

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.scores import Scores
from partialf.runtime.jit import helper, kernel

MAX_TIE_ANGLE = 1e-6
"""Candidates whose angles with the residual differ by more than this (radians) never tie."""

_BLOCK_LENGTH = 128


@helper
def _is_tie(
    effect_a: float, rss_a: float, effect_b: float, rss_b: float, relative_error: float
) -> bool:
    """Return whether two tests of equal df differ by at most their summed `relative_error`.

    F amplifies rounding error without bound near a perfect fit. The angle atan2(√RSS, abs(effect))
    does not, and the cross product below is proportional to the sine of the difference of two such
    angles.
    """
    sine = abs(effect_a) * sqrt(rss_b) - abs(effect_b) * sqrt(rss_a)
    norm_product = sqrt(effect_a * effect_a + rss_a) * sqrt(effect_b * effect_b + rss_b)
    return abs(sine) <= min(relative_error + 1e-13, MAX_TIE_ANGLE) * norm_product


@helper
def find_next_df(df: Ints, eligible: Flags, lower_bound: int) -> int:
    """Return the minimum `df` (terms,) above `lower_bound` among `eligible` terms, or −1."""
    min_df = sentinel_df = 2**62
    for term_index in range(len(df)):
        min_df = min(
            min_df,
            df[term_index]
            if eligible[term_index] & (df[term_index] > lower_bound)
            else sentinel_df,
        )
    return min_df if min_df < sentinel_df else -1


@helper
def _count_improvements(
    effect: Floats, rss: Floats, sign: int, rss_offset: float, max_ratio: float
) -> int:
    """Return the number of tests whose signed ratio of RSS reduction to RSS exceeds `max_ratio`."""
    count = 0
    for i in range(len(effect)):
        count += sign * effect[i] * effect[i] > max_ratio * (rss[i] + rss_offset)
    return count


@helper
def find_best_term(scores: Scores, eligible: Flags, df: int, sign: int, rss_offset: float) -> int:
    """Return the term with the largest (`sign` 1) or smallest (`sign` −1) F for response 0.

    Only terms with this `df` and True in `eligible` (terms,) are compared. Ties go to the lowest
    index for `sign` 1 and to the highest for −1. `rss_offset` is added to each RSS, so that tests
    can be ranked in a perfect fit, where every F is infinite.
    """
    effect = scores.effect[0]
    rss = scores.rss[0]
    relative_errors = scores.relative_errors
    best_term = -1
    max_ratio = -np.inf
    for start in range(0, len(eligible), _BLOCK_LENGTH):
        stop = min(start + _BLOCK_LENGTH, len(eligible))
        # This count vectorises, whereas the search for the maximum does not.
        if best_term >= 0 and not _count_improvements(
            effect[start:stop], rss[start:stop], sign, rss_offset, max_ratio
        ):
            continue
        for term_index in range(np.uint64(start), np.uint64(stop)):
            signed_reduction = sign * effect[term_index] * effect[term_index]
            if (
                (signed_reduction > max_ratio * (rss[term_index] + rss_offset) or best_term < 0)
                and eligible[term_index]
                and scores.df[term_index] == df
            ):
                best_term = np.int64(term_index)  # type: ignore[assignment]
                total_rss = rss[term_index] + rss_offset
                max_ratio = signed_reduction / total_rss if signed_reduction != 0 else 0.0
    best_effect = abs(effect[best_term])
    best_rss = rss[best_term] + rss_offset
    # All ties lie within this radius, which is cheaper to check than `_is_tie`.
    tie_radius = 4 * MAX_TIE_ANGLE * sqrt(best_effect * best_effect + best_rss)
    preceding_effects = effect[:best_term] if sign > 0 else effect[best_term + 1 :]
    nearby_count = 0
    for i in range(len(preceding_effects)):
        nearby_count += abs(abs(preceding_effects[i]) - best_effect) <= tie_radius
    if not nearby_count:
        return best_term
    for term_index in range(0 if sign > 0 else len(eligible) - 1, best_term, sign):
        is_within_radius = (
            abs(abs(effect[term_index]) - best_effect) <= tie_radius
            and eligible[term_index]
            and scores.df[term_index] == df
        )
        if is_within_radius and _is_tie(
            effect[term_index],
            rss[term_index] + rss_offset,
            best_effect,
            best_rss,
            relative_errors[term_index] + relative_errors[best_term],
        ):
            return term_index
    return best_term


@kernel
def label_ties(effect: Floats, rss: Floats, df: Floats, relative_errors: Floats, out: Ints) -> None:
    """Overwrite `out` (int64) with the index of the first test that ties with each test.

    All arrays have shape (tests,) and are sorted by significance. The inputs are float64.
    """
    first_tied_index = 0
    for test_index in range(len(out)):
        is_tied = _is_tie(
            effect[test_index],
            rss[test_index],
            effect[first_tied_index],
            rss[first_tied_index],
            relative_errors[test_index] + relative_errors[first_tied_index],
        )
        if not (is_tied and df[test_index] == df[first_tied_index]):
            first_tied_index = test_index
        out[test_index] = first_tied_index
