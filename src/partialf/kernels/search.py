"""The stepwise search loop, for every direction, rule and term type.

Each iteration tests the eligible drops and additions, selects a move and applies it. The loop uses
coordinates only. If a step requires the data rows, `run_search` returns a request code. The caller
completes the request and calls `run_search` again, which resumes from `state`.
"""

from math import inf, isnan
from typing import Any

from partialf.arrays import Flags
from partialf.kernels.drop_tests import find_last_redundant_term, score_drops
from partialf.kernels.model import (
    RANK,
    TERM_COUNT,
    ColumnArrays,
    ModelTerms,
    add_term,
    drop_term,
    get_rss,
    spans_constant,
)
from partialf.kernels.move_selection import (
    MoveChoice,
    build_move,
    choose_best_move,
    find_next_eligible_move,
    is_better_move,
    mark_eligible_terms,
)
from partialf.kernels.qr_updates import QR, FittedResponses
from partialf.kernels.ranking import find_next_df
from partialf.kernels.rules import F_VALUE, P_VALUE, Move, Rule, evaluate_move
from partialf.kernels.scores import Scores
from partialf.kernels.search_state import (
    CALIBRATE,
    CROSS_PRODUCTS,
    CYCLE,
    EXHAUSTED,
    MAX_TERMS,
    MIN_TERMS,
    MOVE_WIDE_FACTOR,
    NO_DF,
    PAUSE,
    PERFECT_FIT,
    PREPARE_TERM,
    TEST_ADDS,
    TEST_DROPS,
    THRESHOLD,
    CandidateArrays,
    SearchLimits,
    TermMasks,
    hash_term,
    record_move,
)
from partialf.kernels.search_sums import score_additions, update_candidate_sums
from partialf.runtime.jit import helper, kernel


@helper
def _get_stop_reason(
    best_add: MoveChoice,
    best_drop: MoveChoice,
    lacks_df: bool,
    model_size: int,
    rule: Rule,
    limits: SearchLimits,
    state: Any,
) -> int:
    """Return the stop code of a search with these best moves, assuming an imperfect fit."""
    # With p_remove = 1 no drop can qualify, so drops do not count as tested.
    drops_disabled = (
        rule.kind == P_VALUE and rule.removal_threshold >= 0 and limits.allows_additions
    )
    if model_size >= limits.max_terms:
        return MAX_TERMS
    if model_size == limits.min_terms > 0 and (state["was_forced"] or not limits.allows_additions):
        return MIN_TERMS
    if best_add.term >= 0 or (best_drop.term >= 0 and not drops_disabled):
        return THRESHOLD
    return NO_DF if lacks_df else EXHAUSTED


@helper
def _would_repeat_model(term: int, steps: Any, state: Any) -> bool:
    """Return whether moving `term` results in a model that the search has already visited."""
    model_hash = state["model_hash"] ^ hash_term(term)
    is_repeated = False
    for step in steps[: state["step_count"]]:
        is_repeated |= step["previous_model_hash"] == model_hash
    return is_repeated


@helper
def _can_add_term(term: int, qr: QR, rank: int, columns: ColumnArrays, spanned: Flags) -> bool:
    """Return whether all columns of `term` are `spanned` (columns,) and fit in `qr`'s capacity."""
    start = columns.starts[term]
    stop = columns.starts[term + 1]
    is_ready = min(rank + stop - start, qr.Q.shape[1]) < len(qr.Q)
    for column in range(start, stop):
        is_ready &= spanned[column]
    return is_ready


@kernel
def run_search(
    qr: QR,
    responses: FittedResponses,
    model_terms: ModelTerms,
    columns: ColumnArrays,
    candidates: CandidateArrays,
    masks: TermMasks,
    add_scores: Scores,
    drop_scores: Scores,
    rule: Rule,
    limits: SearchLimits,
    steps: Any,
    state: Any,
) -> int:
    """Apply moves until the search stops or issues a request. Return the stop or request code.

    The codes are defined in `kernels.search_state`, and array shapes in each argument's class.
    Floating-point arrays are float64 in C order. There is one response. `steps` is a 1-D STEP_DTYPE
    array and `state` is a STATE_DTYPE record.

    Every argument except `columns`, `rule` and `limits` is updated in place.
    """
    is_robust = len(masks.robust_f_statistics) > 0
    caller_completes_scores = is_robust or len(masks.wide_factors) > 0
    while True:
        rank = model_terms.counts[RANK]
        model_size = model_terms.counts[TERM_COUNT] - limits.covariate_count
        rss = get_rss(responses)
        df_resid = limits.df_total - rank
        if rss == 0 and limits.allows_additions:
            return PERFECT_FIT
        may_add = limits.allows_additions and model_size < limits.max_terms
        is_bidirectional = limits.allows_additions and limits.allows_drops
        needs_sums = may_add or is_bidirectional
        if needs_sums and not update_candidate_sums(
            qr, responses, rank, columns, candidates, limits, state
        ):
            return CROSS_PRODUCTS
        is_pause_due = state["multiplication_count"] > limits.multiplications_per_pause
        is_step_buffer_full = state["step_count"] == len(steps)
        if is_pause_due or is_step_buffer_full:
            state["multiplication_count"] = 0
            return PAUSE
        rss_offset = 0.0
        if rss == 0:  # Every F of a perfect fit is infinite, so an offset ranks its drops.
            for i in range(limits.intercept, rank):
                rss_offset += responses.effects[0, i] ** 2
        model_summary = df_resid, model_size, rss_offset

        # Find the best drop. A term that adds no rank takes priority and requires no test.
        best_drop = best_add = MoveChoice(-1, False, inf)
        if limits.allows_drops and model_size > limits.min_terms:
            mark_eligible_terms(masks, False)
            if not len(masks.wide_factors):
                redundant_term = find_last_redundant_term(
                    model_terms, columns.starts, masks.eligible
                )
                best_drop = MoveChoice(redundant_term, True, -inf)
            if best_drop.term < 0:
                if not state["drops_tested"]:
                    score_drops(qr, responses, model_terms, columns, masks.eligible, drop_scores)
                    state["drops_tested"] = True
                    if caller_completes_scores:
                        return TEST_DROPS
                best_drop = choose_best_move(
                    drop_scores, masks.eligible, rule, False, model_summary
                )
        is_redundant = best_drop.cost == -inf
        # Threshold rules apply any qualifying drop; criteria compare the drop with the best
        # addition.
        is_drop_selected = is_redundant or (best_drop.qualifies and rule.kind in (P_VALUE, F_VALUE))
        term = best_drop.term
        lacks_df = False
        is_forced = False

        # Find the best addition and compare it with the best drop.
        if not (is_drop_selected or (best_drop.term >= 0 and model_size > limits.max_terms)):
            if may_add and mark_eligible_terms(masks, True):
                if df_resid > 1 and not state["additions_tested"]:
                    state["additions_tested"] = True
                    is_accurate = score_additions(responses, candidates, masks, state, add_scores)
                    if not is_accurate or caller_completes_scores:
                        return TEST_ADDS
                if df_resid > 1:
                    best_add = choose_best_move(
                        add_scores, masks.eligible, rule, True, model_summary
                    )
                exceeds_df = (
                    best_add.term < 0 and find_next_df(add_scores.df, masks.eligible, 0) > 0
                )
                lacks_df = df_resid <= 1 or exceeds_df
            best_move = best_add if is_better_move(best_add, best_drop) else best_drop
            if len(masks.max_f_statistics) and rss:
                # Calibration can only increase p, so it can reject an addition or cause a drop
                # for a term that is significant in the uncalibrated test.
                if best_add.qualifies and not isnan(masks.max_f_statistics[best_add.term]):
                    best_move = find_next_eligible_move(
                        add_scores, masks, rule, True, model_summary
                    )
                if best_drop.term >= 0 and not best_move.qualifies:
                    next_drop = find_next_eligible_move(
                        drop_scores, masks, rule, False, model_summary
                    )
                    # This choice is provisional. An uncalibrated drop that does not qualify returns
                    # CALIBRATE below, since calibration_threshold ≥ removal_threshold.
                    best_move = MoveChoice(next_drop.term, True, 0.0)
            term = best_move.term if best_move.qualifies else -1
            if term < 0 and model_size < limits.min_terms:
                term = best_add.term
                is_forced = True
        if term < 0:
            reason = _get_stop_reason(
                best_add, best_drop, lacks_df, model_size, rule, limits, state
            )
            return reason if rss else PERFECT_FIT

        # Return any request that must be completed before the move.
        is_addition = not masks.in_model[term]
        state["term"] = term
        if len(masks.max_f_statistics) and not is_redundant and isnan(masks.max_f_statistics[term]):
            scores = add_scores if is_addition else drop_scores
            move = build_move(scores, rule, term, is_addition, df_resid, model_size)
            log_pvalue = -abs(evaluate_move(rule, move, inf)[1])  # The cost is ± ln p.
            if log_pvalue <= limits.calibration_threshold:
                return CALIBRATE
        # Robust tests do not decrease any objective, so they can cycle. Such a search stops only
        # before an addition, when every term of the model has passed its test.
        stops_on_cycle = is_bidirectional and (is_addition or not is_robust)
        if stops_on_cycle and _would_repeat_model(term, steps, state):
            return CYCLE if may_add else MAX_TERMS
        state["was_forced"] = is_forced
        for factor_term in masks.wide_factors:
            if factor_term == term:
                return MOVE_WIDE_FACTOR
        if is_addition and not _can_add_term(term, qr, rank, columns, candidates.spanned):
            return PREPARE_TERM

        # Apply the move.
        start = columns.starts[term]
        stop = columns.starts[term + 1]
        if is_addition:
            rss_change = add_term(qr, responses, model_terms, columns, term)
        # Drop `term`, or undo an addition that did not increase the rank.
        if not is_addition or model_terms.counts[RANK] == rank:
            rss_change, removed_count = drop_term(
                qr, responses, model_terms, columns, term, candidates.removed_directions
            )
            state["removed_count"] = removed_count
            state["applied_rank"] = rank - removed_count
            # The term is aliased within rounding error, so exclude it.
            if is_addition:
                add_scores.df[term] = 0
                for column in range(start, stop):
                    candidates.sums.aliased[column] = True
                continue

        # Record the move, with the test statistics of the larger model.
        new_rank = model_terms.counts[RANK]
        new_rss = get_rss(responses)
        df_num = abs(new_rank - rank)
        larger_df_resid = limits.df_total - max(new_rank, rank)
        move = Move(
            is_addition,
            term,
            df_num,
            larger_df_resid,
            rss_change,
            new_rss if is_addition else rss,
            model_size + is_addition,
        )
        absorbed_rank = rule.n_obs - limits.df_total
        has_constant = limits.intercept or absorbed_rank > 0
        workspace = qr.inverse_factor[new_rank]  # This row is beyond the rank, and so unused.
        has_constant = has_constant or spans_constant(qr, model_terms, columns, workspace)
        record_move(move, (new_rss, new_rank + absorbed_rank, has_constant), masks, steps, state)
        factorization_cost = (rank + stop - start) * len(qr.inverse_factor)
        cross_product_cost = limits.allows_additions * columns.coordinates.size
        state["multiplication_count"] += factorization_cost + cross_product_cost
