"""The rule that accepts or rejects moves: its specification, and its thresholds on given data."""

from math import exp, inf, log
from typing import Any, NamedTuple

import numpy as np

from partialf.errors import Option, ParameterError
from partialf.inference.criteria import CRITERION_CODES, Criteria
from partialf.inference.error_model import ErrorModel
from partialf.inference.multiplicity import compute_permutation_threshold
from partialf.inference.solution import fit_full_model
from partialf.kernels.rules import F_VALUE, P_VALUE, Rule
from partialf.linalg.absorption import absorb_wide_factors
from partialf.linalg.problem import Problem
from partialf.screening.permutations import compute_null_minima
from partialf.search.initialization import is_saturated

_DEFAULT_FAMILY_WISE_RATE = 0.05


class RuleSpec(NamedTuple):
    """The validated parameters of a rule, as documented in `stepwise`. None means the default."""

    p_enter: float | None = None
    p_remove: float | None = None
    f_enter: float | None = None
    f_remove: float | None = None
    criterion: str | None = None
    permutations: int | None = None
    rng: Any = None
    n_candidates: int | None = None
    is_calibrated: bool = False
    """Whether the thresholds apply to calibrated p-values."""
    is_robust: bool = True
    """Whether the error model's sandwich, if it has one, decides the moves."""


class ResolvedRule(NamedTuple):
    """A rule with its defaults and permutation threshold evaluated for one search."""

    spec: RuleSpec
    criteria: Criteria
    kind: int
    """A rule constant of `kernels.rules`."""
    entry_threshold: float
    """The p-value or F statistic to enter, according to `kind`, or 0 for a criterion."""
    removal_threshold: float
    candidate_count: int
    """The divisor of the default thresholds."""


def check_threshold_order(lower: Option, upper: Option) -> None:
    """Raise if both options have a value and `lower.value` exceeds `upper.value`."""
    if lower.value is not None and upper.value is not None and lower.value > upper.value:
        raise ParameterError(
            t"{Option(lower.name)} must not exceed {Option(upper.name)}, since a term could then "
            t"be added and removed indefinitely; got {lower.value:g} and {upper.value:g}. "
            t"Increase {Option(upper.name)}."
        )


def format_observations(problem: Problem, is_split: bool) -> str:
    """Return the observation count of `problem` as a phrase for an error message."""
    suffix = " of a training split" if is_split else ""
    return f"{problem.row_set.n_obs:g} observations{suffix}"


def build_criteria(
    problem: Problem, criterion: str | None, has_max_terms: bool, is_split: bool = False
) -> Criteria:
    """Return the criteria of `problem`. Raise if `criterion` cannot terminate a search on it."""
    row_set = problem.row_set
    candidate_count = problem.terms.count - len(problem.covariates)
    criteria = Criteria(row_set.n_obs, row_set.log_precision, candidate_count)
    if criterion in (None, "ebic") or (has_max_terms and criterion != "cp"):
        return criteria
    all_terms = np.arange(problem.terms.count)
    if is_saturated(problem, all_terms):
        alternative = t"" if criterion == "cp" else t", or set {Option('max_terms')}"
        raise ParameterError(
            t"{Option('criterion', criterion)} requires a residual degree of freedom in the model "
            t"of all terms; got {problem.X.column_count:,} columns for "
            t"{format_observations(problem, is_split)}. Use {Option('criterion', 'ebic')}"
            t"{alternative}."
        )
    if criterion != "cp":
        return criteria
    absorbed_problem = absorb_wide_factors(problem, all_terms)[0]
    full_model = fit_full_model(absorbed_problem)
    if full_model.rss == 0:
        raise ParameterError(
            t"{Option('criterion', 'cp')} requires a positive residual variance, but the model of "
            t"all terms fits perfectly (rss = 0). Use {Option('criterion', 'bic')}."
        )
    df_resid = absorbed_problem.row_set.df_total - full_model.rank
    return criteria._replace(full_variance=full_model.rss / df_resid)


class RuleFactory:
    """Builds the rule of one search, whose thresholds depend on its number of product terms."""

    def __init__(
        self, spec: RuleSpec, problem: Problem, error_model: ErrorModel, criteria: Criteria
    ) -> None:
        self._spec = spec
        self._error_model = error_model
        self._criteria = criteria
        self._p_enter = spec.p_enter
        if spec.permutations is not None:
            rng = np.random.default_rng(spec.rng)
            minima = compute_null_minima(problem, error_model, spec.permutations, rng)
            self._p_enter = exp(compute_permutation_threshold(minima[0]))
            check_threshold_order(
                Option("p_enter", self._p_enter), Option("p_remove", spec.p_remove)
            )

    def resolve_rule(self, product_count: int) -> ResolvedRule:
        """Return the rule once `product_count` products have become candidates."""
        spec = self._spec
        criteria = self._criteria
        candidate_count = (spec.n_candidates or criteria.candidate_count) + product_count
        if product_count:
            criteria = criteria._replace(candidate_count=criteria.candidate_count + product_count)
        if spec.criterion:
            return ResolvedRule(
                spec, criteria, CRITERION_CODES[spec.criterion], 0.0, 0.0, candidate_count
            )
        if spec.f_enter is not None or spec.f_remove is not None:
            kind = F_VALUE
            entry = _coalesce_values(spec.f_enter, spec.f_remove)
            removal = _coalesce_values(spec.f_remove, spec.f_enter)
        else:
            kind = P_VALUE
            entry = _coalesce_values(
                self._p_enter,
                None if spec.p_remove is None else spec.p_remove / 2,
                _DEFAULT_FAMILY_WISE_RATE / max(candidate_count, 1),
            )
            removal = _coalesce_values(spec.p_remove, min(2 * entry, 1))
        return ResolvedRule(spec, criteria, kind, entry, removal, candidate_count)

    def build_rule(self, product_count: int) -> tuple[Rule, float]:
        """Return the kernel's rule, and the ln p at or below which tests are calibrated."""
        rule = self.resolve_rule(product_count)
        thresholds = [rule.entry_threshold, rule.removal_threshold]
        if rule.kind == P_VALUE:
            thresholds = [log(pvalue) if pvalue else -inf for pvalue in thresholds]
        log_threshold = -inf
        if self._spec.is_calibrated:
            log_threshold = self._error_model.get_calibration_threshold(
                rule.criteria.candidate_count
            )
            if self._spec.permutations is not None:  # Permutations can raise the threshold.
                log_threshold = max(log_threshold, *thresholds)
        return rule.criteria.build_rule(rule.kind, *thresholds), log_threshold


def _coalesce_values(*values: float | None) -> float:
    """Return the first of `values` that is not None."""
    return next(float(value) for value in values if value is not None)
