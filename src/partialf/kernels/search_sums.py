"""Incremental updates of the sums that score the candidates of a stepwise search.

`state` is a STATE_DTYPE record. Floating-point arrays are float64 in C order.
"""

from math import hypot, inf
from typing import Any

from partialf.arrays import Floats
from partialf.kernels.model import ColumnArrays, get_rss
from partialf.kernels.qr_updates import QR, FittedResponses, compute_rounding_error
from partialf.kernels.scores import (
    CANCELLATION_THRESHOLD,
    Scores,
    downdate_residual_norms,
    score_terms,
)
from partialf.kernels.search_state import CandidateArrays, SearchLimits, TermMasks
from partialf.kernels.vectors import add_scaled_vector, combine_rows, scale_vector
from partialf.runtime.jit import helper


@helper
def _try_compute_products(
    vector: Floats,
    columns: ColumnArrays,
    candidates: CandidateArrays,
    limits: SearchLimits,
    state: Any,
) -> bool:
    """Compute the products of `vector` (axes,) with all columns, and return whether they are ready.

    Overwrites `candidates.direction` and `candidates.direction_products`, and updates `state`.
    False means that the caller must complete a CROSS_PRODUCTS request.
    """
    if state["has_cross_products"]:
        state["has_cross_products"] = False
        return True
    scale_vector(1.0, vector, candidates.direction)
    if not state["has_all_axes"] or columns.coordinates.size > limits.max_serial_elements:
        return False
    combine_rows(candidates.direction, columns.coordinates, 0, candidates.direction_products[0])
    return True


@helper
def update_candidate_sums(
    qr: QR,
    responses: FittedResponses,
    rank: int,
    columns: ColumnArrays,
    candidates: CandidateArrays,
    limits: SearchLimits,
    state: Any,
) -> bool:
    """Update `candidates` and `state` in place for the last move.

    Returns False if a CROSS_PRODUCTS request must be completed first; the next call resumes.
    """
    sums = candidates.sums
    rss = get_rss(responses)
    while (
        state["removed_count"]
        or state["applied_rank"] < rank
        or rss <= state["recompute_rss_threshold"]
    ):
        applied_rank = state["applied_rank"]
        removed_count = state["removed_count"]
        if removed_count:
            vector = candidates.removed_directions[removed_count - 1]
        elif applied_rank < rank:
            vector = qr.Q[applied_rank]
        else:
            vector = responses.residuals[0]
        if not _try_compute_products(vector, columns, candidates, limits, state):
            return False
        if removed_count or applied_rank < rank:
            downdate_residual_norms(
                sums.residual_squared_norms,
                candidates.groups,
                candidates.direction_products,
                -1.0 if removed_count else 1.0,
            )
        if removed_count:
            # A drop can make aliased columns independent.
            for j in range(len(sums.reference_squared_norms)):
                sums.reference_squared_norms[j] = max(
                    sums.reference_squared_norms[j], sums.residual_squared_norms[j]
                )
                sums.aliased[j] = sums.squared_norms[j] == 0
            state["relative_error"] = compute_rounding_error(
                qr.inverse_factor, qr.tolerances, 0, applied_rank
            )
            state["removed_count"] = removed_count - 1
            state["recompute_rss_threshold"] = inf
        elif applied_rank < rank:
            add_scaled_vector(
                -responses.effects[0, applied_rank],
                candidates.direction_products[0],
                candidates.cross_products[0],
            )
            row_error = compute_rounding_error(
                qr.inverse_factor, qr.tolerances, applied_rank, applied_rank + 1
            )
            state["relative_error"] = hypot(state["relative_error"], row_error)
            state["applied_rank"] = applied_rank + 1
        else:
            scale_vector(1.0, candidates.direction_products[0], candidates.cross_products[0])
            # The offset keeps the threshold below an RSS of 0, so that the loop terminates.
            state["recompute_rss_threshold"] = CANCELLATION_THRESHOLD * rss - 1e-300
    return True


@helper
def score_additions(
    responses: FittedResponses,
    candidates: CandidateArrays,
    masks: TermMasks,
    state: Any,
    add_scores: Scores,
) -> bool:
    """Overwrite `add_scores` for all terms. Return True if no eligible term needs a recheck.

    Also overwrites ``candidates.direction[0]`` and `candidates.inverse_cholesky`.
    """
    # A perfect fit is detected after the addition, so the residual tolerance is 0 here. `direction`
    # holds it because this function cannot allocate.
    candidates.direction[0] = 0.0
    baseline = (responses.residual_norms, candidates.direction, state["relative_error"])
    term_count = len(add_scores.df)
    recheck_count = 0
    score_terms(
        candidates.cross_products,
        candidates.sums,
        candidates.groups,
        baseline,
        candidates.inverse_cholesky,
        0,
        term_count,
        add_scores,
    )
    for term_index in range(term_count):
        recheck_count += add_scores.needs_recheck[term_index] & masks.eligible[term_index]
    return recheck_count == 0
