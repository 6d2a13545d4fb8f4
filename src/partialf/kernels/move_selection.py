"""Selection of the best eligible move (adding or dropping a term) in a stepwise search.

`scores` holds the tests of one response. `model_summary` is (df_resid, model_size, rss_offset),
where `model_size` counts terms and `rss_offset` is as in `find_best_term`.
"""

from math import inf, isnan
from typing import NamedTuple

from partialf.arrays import Flags
from partialf.kernels.ranking import find_best_term, find_next_df
from partialf.kernels.rules import Move, Rule, evaluate_move
from partialf.kernels.scores import Scores
from partialf.kernels.search_state import TermMasks
from partialf.runtime.jit import helper, kernel


@kernel
def mark_eligible_terms(masks: TermMasks, is_addition: bool) -> int:
    """Overwrite `masks.eligible` (terms,) for additions or for drops, and return its count.

    A term can be added only if its parents are in the model, and dropped only if no child is.
    """
    eligible = masks.eligible
    in_model = masks.in_model
    eligible_count = 0
    for term_index in range(len(eligible)):
        eligible[term_index] = masks.selectable[term_index] & (in_model[term_index] != is_addition)
    for edge_index in range(len(masks.hierarchy_edges)):
        parent = masks.hierarchy_edges[edge_index, 0]
        child = masks.hierarchy_edges[edge_index, 1]
        if (not in_model[parent]) if is_addition else in_model[child]:
            eligible[child if is_addition else parent] = False
    for term_index in range(len(eligible)):
        eligible_count += eligible[term_index]
    return eligible_count


@kernel
def build_move(
    scores: Scores, rule: Rule, term: int, is_addition: bool, df_resid: float, model_size: int
) -> Move:
    """Return the `Move` for `term`, from a model with `model_size` terms and `df_resid`."""
    df = scores.df[term]
    rss_change = scores.effect[0, term] ** 2
    return Move(
        is_addition,
        term,
        df,
        rule.cluster_df if rule.cluster_df else df_resid - df * is_addition,
        rss_change,
        scores.rss[0, term],
        model_size + is_addition,
    )


class MoveChoice(NamedTuple):
    """The best move in one direction: its term (−1 if none), and its `evaluate_move` result."""

    term: int
    qualifies: bool
    cost: float


@helper
def is_better_move(a: MoveChoice, b: MoveChoice) -> bool:
    """Return whether `a` ranks above `b`: by existence, then `qualifies`, then lower cost."""
    if a.term < 0 or b.term < 0 or a.qualifies != b.qualifies:
        return b.term < 0 or (a.term >= 0 and a.qualifies)
    return a.cost < b.cost


@helper
def choose_best_move(
    scores: Scores,
    eligible: Flags,
    rule: Rule,
    is_addition: bool,
    model_summary: tuple[float, int, float],
) -> MoveChoice:
    """Return the best move among the `eligible` (terms,) terms, comparing the best of each df."""
    df_resid, model_size, rss_offset = model_summary
    best = MoveChoice(-1, False, inf)
    df = find_next_df(scores.df, eligible, 0 if is_addition else -1)
    while df >= 0 and (df < df_resid or not is_addition):
        term = find_best_term(scores, eligible, df, 1 if is_addition else -1, rss_offset)
        move = build_move(scores, rule, term, is_addition, df_resid, model_size)
        # A redundant term is dropped unconditionally.
        if not is_addition and (df == 0 or move.rss_change == move.rss == 0):
            return MoveChoice(term, True, -inf)
        qualifies, cost = evaluate_move(rule, move, inf)
        choice = MoveChoice(term, qualifies, cost)
        if is_better_move(choice, best) or (cost == best.cost and term < best.term):
            best = choice
        df = find_next_df(scores.df, eligible, df)
    return best


@helper
def find_next_eligible_move(
    scores: Scores,
    masks: TermMasks,
    rule: Rule,
    is_addition: bool,
    model_summary: tuple[float, int, float],
) -> MoveChoice:
    """Return the best move, excluding calibrated terms whose move does not satisfy `rule`.

    Overwrites `masks.eligible`.
    """
    df_resid, model_size, _ = model_summary
    mark_eligible_terms(masks, is_addition)
    for term_index in range(len(masks.max_f_statistics)):
        if not isnan(masks.max_f_statistics[term_index]) and masks.eligible[term_index]:
            move = build_move(scores, rule, term_index, is_addition, df_resid, model_size)
            max_f_statistic = masks.max_f_statistics[term_index]
            masks.eligible[term_index] = evaluate_move(rule, move, max_f_statistic)[0]
    return choose_best_move(scores, masks.eligible, rule, is_addition, model_summary)
