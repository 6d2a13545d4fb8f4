"""Validation of the options that set a search's rule and size, and the rule's description."""

from itertools import combinations
from math import inf
from numbers import Integral, Real

from partialf.errors import Option, ParameterError
from partialf.inference.error_model import ErrorModel
from partialf.inference.variance import UNEQUAL_VARIANCES_NOTE
from partialf.kernels.rules import F_VALUE
from partialf.linalg.problem import MAX_COLUMNS
from partialf.options import CRITERIA, Options
from partialf.screening.permutations import check_permutation_count
from partialf.search.rules import ResolvedRule, RuleSpec, check_threshold_order

RULE_OPTIONS = ("p_enter", "p_remove", "f_enter", "f_remove", "criterion", "permutations")
"""The options that replace the default rule."""

_COMPATIBLE_RULE_OPTIONS = (
    ("p_enter", "p_remove"),
    ("f_enter", "f_remove"),
    ("p_remove", "permutations"),
)
_MAX_THRESHOLDS = frozendict(p_enter=1, p_remove=1, f_enter=inf, f_remove=inf)
# Minimum permutation count for which the 5% quantile of the minimum p-values is defined.
_MIN_PERMUTATIONS = 19


def _list_rule_options(options: Options | RuleSpec) -> tuple[str, ...]:
    """Return the names in `RULE_OPTIONS` that have a value in `options`."""
    return tuple([name for name in RULE_OPTIONS if getattr(options, name) is not None])


def check_rule_options(options: Options) -> None:
    """Raise if the options that specify the rule are invalid or conflict, for any data."""
    names = _list_rule_options(options)
    if not names:
        return
    if options.n_candidates is not None:
        raise ParameterError(
            t"{Option('n_candidates')} sets the default thresholds, so it cannot be combined with "
            t"{Option(names[0])}. Remove one of the two options."
        )
    if len(names) > 1 and names not in _COMPATIBLE_RULE_OPTIONS:
        first, second = next(
            pair for pair in combinations(names, 2) if pair not in _COMPATIBLE_RULE_OPTIONS
        )
        raise ParameterError(
            t"{Option(first)} cannot be combined with {Option(second)}, since they specify "
            t"different rules. Remove one of the two options."
        )
    for name, maximum in _MAX_THRESHOLDS.items():
        value = getattr(options, name)
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= maximum):
            raise ParameterError(
                t"{Option(name)} must be a number from 0 to {maximum}; got {value!r}. Pass a value "
                t"in that range, or omit {Option(name)} to use the default."
            )
    if options.criterion is not None and options.criterion not in (*CRITERIA, "cv"):
        raise ParameterError(
            t"{Option('criterion')} must be one of {', '.join(CRITERIA)} and cv; got "
            t"{options.criterion!r}."
        )
    _check_robust_rule(options)
    if options.permutations is not None:
        check_permutation_count(options.permutations, _MIN_PERMUTATIONS)
    check_threshold_order(Option("p_enter", options.p_enter), Option("p_remove", options.p_remove))
    check_threshold_order(Option("f_remove", options.f_remove), Option("f_enter", options.f_enter))


def _check_robust_rule(options: Options) -> None:
    """Raise if `cov` or `clusters` is combined with a rule that cannot use a robust test."""
    if options.cov is None and options.clusters is None:
        return
    robust_option = Option("clusters") if options.cov is None else Option("cov", options.cov)
    if options.permutations is not None:
        raise ParameterError(
            t"{Option('permutations')} sets a threshold for the classical test, so it cannot be "
            t"combined with {robust_option}. Remove {Option('permutations')} to use the default "
            t"rule, which calibrates the robust test."
        )
    has_group_folds = options.criterion == "cv" and options.cov is None
    if options.criterion is not None and not has_group_folds:
        raise ParameterError(
            t"{Option('criterion', options.criterion)} uses no test, so it cannot be combined with "
            t"{robust_option}. Remove {Option('criterion')} to select by the robust test."
        )


def build_rule_spec(options: Options, candidate_count: int, error_model: ErrorModel) -> RuleSpec:
    """Return the rule that `options` specify for data with `candidate_count` candidate terms."""
    n_candidates = options.n_candidates
    if n_candidates is not None:
        if not isinstance(n_candidates, Integral) or n_candidates < candidate_count:
            raise ParameterError(
                t"{Option('n_candidates')} must be an integer of at least {candidate_count:,}, the "
                t"number of candidate terms; got {n_candidates!r}. Pass the count before screening."
            )
        n_candidates = int(n_candidates)
    # The default rule always uses calibrated p-values. The `permutations` rule uses calibrated
    # p-values only for a time series, because its threshold is then computed from the filtered
    # tests.
    has_filtered_threshold = options.permutations is not None and error_model.is_serial
    is_calibrated = has_filtered_threshold or not _list_rule_options(options)
    return RuleSpec(
        options.p_enter,
        options.p_remove,
        options.f_enter,
        options.f_remove,
        options.criterion,
        options.permutations,
        options.rng,
        n_candidates,
        is_calibrated=options.calibrate and is_calibrated,
    )


def resolve_size_bounds(options: Options, candidate_count: int) -> tuple[int, float]:
    """Validate `min_terms` and `max_terms`, and return them with defaults of 0 and infinity."""
    for name, value in (("min_terms", options.min_terms), ("max_terms", options.max_terms)):
        if value is not None and not (isinstance(value, Integral) and value >= 0):
            raise ParameterError(
                t"{Option(name)} must be a non-negative integer; got {value!r}. Pass a number of "
                t"terms, or omit {Option(name)} for no bound."
            )
    # Differences of NumPy's unsigned or 8-bit integers would overflow.
    min_terms = int(options.min_terms or 0)
    max_terms = inf if options.max_terms is None else int(options.max_terms)
    if min_terms > max_terms:
        raise ParameterError(
            t"{Option('min_terms')} must not exceed {Option('max_terms')}; got {min_terms} and "
            t"{max_terms}. Lower {Option('min_terms')}, or increase {Option('max_terms')}."
        )
    if min_terms > candidate_count:
        raise ParameterError(
            t"{Option('min_terms')} must not exceed the {candidate_count:,} candidate terms; got "
            t"{min_terms:,}. Lower {Option('min_terms')}."
        )
    if min_terms > MAX_COLUMNS:
        raise ParameterError(
            t"{Option('min_terms')} must not exceed the limit of {MAX_COLUMNS:,} model columns; "
            t"got {min_terms:,}. Lower {Option('min_terms')}, or rank the terms with screen."
        )
    return min_terms, max_terms


def format_rule(
    rule: ResolvedRule, direction: str, error_model: ErrorModel, has_unequal_variances: bool
) -> str:
    """Return the description of `rule` that a result prints."""
    spec = rule.spec
    if spec.criterion:
        return f"the move that most improves {spec.criterion}"
    if rule.kind == F_VALUE:
        entry_condition = f"F >= {rule.entry_threshold:.4g}"
        removal_condition = f"F < {rule.removal_threshold:.4g}"
    else:
        statistic = "calibrated p" if spec.is_calibrated else "p"
        entry_condition = f"{statistic} <= {rule.entry_threshold:.3g}"
        removal_condition = f"{statistic} > {rule.removal_threshold:.3g}"
    clauses = []
    if direction != "backward":
        clauses.append(f"enter if {entry_condition}")
    if direction != "forward":
        clauses.append(f"remove if {removal_condition}")
    text = ", ".join(clauses)
    if spec.permutations is not None:
        text += f" (from {spec.permutations:,} permutations)"
    elif not _list_rule_options(spec):
        text += f" (the default: 0.05 and 0.10 over {rule.candidate_count:,} candidates)"
    if error_model.sandwich:
        text += f"; the tests are robust ({error_model.sandwich.format_description()})"
    if spec.is_calibrated and error_model.needs_filter:
        text += "; p is adjusted for serial correlation in the time series"
    if spec.is_calibrated and has_unequal_variances:
        text += f". {UNEQUAL_VARIANCES_NOTE}"
    return text
