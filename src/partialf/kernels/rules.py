"""Selection rules for stepwise moves: thresholds on p or F, or an information criterion."""

from math import inf, lgamma, log, pi
from typing import NamedTuple

from partialf.arrays import Floats
from partialf.kernels.f_distribution import compute_log_f_tail
from partialf.runtime.jit import helper, kernel

AIC, AICC, BIC, EBIC, ADJ_R2, CP, P_VALUE, F_VALUE = range(8)


class Rule(NamedTuple):
    """A selection rule. `kind` is one of the constants above."""

    kind: int
    entry_threshold: float
    """The threshold for additions: ln p for P_VALUE, F for F_VALUE, otherwise unused."""
    removal_threshold: float
    """The threshold for drops, in the units of `entry_threshold`."""
    n_obs: float
    log_weight_sum: float
    """Σ ln w over the observations, a term of the log-likelihood."""
    candidate_count: float
    """The number of candidate terms, for EBIC."""
    full_variance: float
    """The residual mean square of the model with every candidate, for Mallows' Cp."""
    cluster_df: float = 0.0
    """The denominator df of cluster-robust tests, or 0 if tests use the residual df."""


class Move(NamedTuple):
    """An addition or a drop. `df_resid`, `rss` and `model_size` describe the larger model.

    In a robust test, `df_resid` is the denominator df and `rss` is the robust variance times that
    df, so that F has the same formula.
    """

    is_addition: bool
    term: int
    df_num: int
    df_resid: float
    rss_change: float
    """The absolute change in RSS."""
    rss: float
    model_size: int
    """The number of terms, excluding covariates."""


@helper
def compute_criterion(rule: Rule, rss: float, rank: float, model_size: float) -> float:
    """Return the criterion of a model with `model_size` terms. Lower is better."""
    n = rule.n_obs
    kind = rule.kind
    if kind == ADJ_R2:
        return rss / (n - rank)
    if kind == CP:
        return rss / rule.full_variance - n + 2 * rank
    deviance = (n * log(rss * (2 * pi / n)) if rss else -inf) + n - rule.log_weight_sum
    value = deviance + (2 if kind == AIC or kind == AICC else log(n)) * (rank + 1)  # noqa: SIM109
    if kind == AICC:
        return value + 2 * (rank + 1) * (rank + 2) / (n - rank - 2) if n - rank > 2 else inf
    if kind == EBIC:
        candidate_count = rule.candidate_count
        return value + 2 * (
            lgamma(candidate_count + 1)
            - lgamma(model_size + 1)
            - lgamma(candidate_count - model_size + 1)
        )
    return value


@kernel
def compute_criteria(rule: Rule, models: Floats, out: Floats) -> None:
    """Overwrite `out` (m,) with the criterion of each of m models.

    The rows of `models` (3, m) are RSS, rank and model size. `models` and `out` are float64, in any
    memory order.
    """
    for i in range(len(out)):
        out[i] = compute_criterion(rule, models[0, i], models[1, i], models[2, i])


@helper
def evaluate_move(rule: Rule, move: Move, max_f_statistic: float) -> tuple[bool, float]:
    """Return whether `move` satisfies `rule`, and its cost. Lower cost is better.

    For threshold rules the cost is ln p for an addition and −ln p for a drop, with p computed from
    min(F, `max_f_statistic`). For criteria the cost is the change in the criterion.
    """
    f = move.rss_change / move.rss * (move.df_resid / move.df_num) if move.rss else inf
    log_p = compute_log_f_tail(min(f, max_f_statistic), float(move.df_num), move.df_resid)
    cost = log_p if move.is_addition else -log_p
    if rule.kind == P_VALUE:
        # A p-value within rounding error of the threshold is treated as equal to the threshold.
        threshold = rule.entry_threshold if move.is_addition else rule.removal_threshold
        is_significant = log_p * (1 + 1e-11) <= threshold
        return is_significant == move.is_addition, cost
    if rule.kind == F_VALUE:
        return f >= rule.entry_threshold if move.is_addition else f < rule.removal_threshold, cost
    rank = rule.n_obs - move.df_resid
    larger_criterion = compute_criterion(rule, move.rss, rank, float(move.model_size))
    smaller_criterion = compute_criterion(
        rule, move.rss + move.rss_change, rank - move.df_num, move.model_size - 1.0
    )
    # AICc is undefined for the larger model.
    if larger_criterion == inf:
        return not move.is_addition, inf if move.is_addition else cost
    criterion_change = (
        larger_criterion - smaller_criterion
        if move.is_addition
        else smaller_criterion - larger_criterion
    )
    return criterion_change < 0, criterion_change
