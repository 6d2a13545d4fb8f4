"""Degenerate and extreme inputs to the public functions.

A call must raise a ValueError that names an error condition if one holds, and must return a result
otherwise. This module evaluates the conditions on integer data in rational arithmetic.
"""

import pickle
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import partialf as pf
from tests.oracle import SEEDS, apply_small_blocks

pytestmark = pytest.mark.filterwarnings("ignore:Only .* rows are complete")

# The regular expression that matches the message of each error condition.
NO_ROWS = "X must have at least one row"
NO_POSITIVE_WEIGHT = "weights and frequencies must be positive in at least one row"
IDENTIFIER_COLUMN = "identifier"
MISSING_VALUES = "missing values"
TOO_FEW_COMPLETE_ROWS = "rows are complete"
TOO_FEW_ROWS = "Too few rows"
CONSTANT_RESPONSE = "is constant"
PERFECT_COVARIATE_FIT = "perfectly by the covariates"
FRACTIONAL_FREQUENCIES = "permutations requires integer frequencies"
MIN_EXCEEDS_MAX_TERMS = "must not exceed max_terms"
TOO_FEW_TERMS = "candidate terms"
SATURATED_MODEL = "criterion=.* requires a residual degree of freedom"
UNDEFINED_CP = 'criterion="cp" requires a positive residual variance'
ALIASED_COLUMN = "is aliased"
UNIT_LEVERAGE = "leverage"
SINGULAR_COVARIANCE = "is singular"


def call_and_check_errors(function, error_conditions):
    """Return `function()`, or assert that it raises for a true condition and return None.

    `error_conditions` maps each message pattern to whether its condition holds.
    """
    expected_patterns = [pattern for pattern, is_met in error_conditions.items() if is_met]
    if not expected_patterns:
        result = function()
        assert result is not None
        return result
    with pytest.raises(ValueError, match="|".join(expected_patterns)):
        function()
    return None


def to_fractions(values):
    return np.array([Fraction(value) for value in np.asarray(values, float)], object)


def orthogonalize_columns(columns, weights=1):
    """Return the exact residual of each column after projection on the preceding columns."""
    basis = []
    for residual in map(to_fractions, columns):
        for basis_vector in filter(np.any, basis):
            residual = residual - basis_vector * (
                (residual * weights) @ basis_vector / ((basis_vector * weights) @ basis_vector)
            )
        basis.append(residual)
    return basis


@dataclass
class ExactProblem:
    """A rational least-squares problem. `terms` maps each label to a list of columns."""

    terms: dict
    y: np.ndarray
    intercept: bool
    covariates: tuple = ()
    weights: np.ndarray | float = 1.0
    frequencies: np.ndarray | float = 1.0

    @cached_property
    def n_obs(self):
        return (self.frequencies * np.ones(len(self.y))).sum()

    @property
    def candidates(self):
        return [label for label in self.terms if label not in self.covariates]

    def get_columns(self, labels):
        constant_columns = [np.ones(len(self.y))] if self.intercept else []
        return constant_columns + [column for label in labels for column in self.terms[label]]

    def compute_fit(self, labels):
        """Return the unweighted (RSS, rank). Weights affect neither rank nor whether RSS is 0."""
        *basis, residual = orthogonalize_columns([*self.get_columns(labels), self.y])
        return residual @ residual, sum(column.any() for column in basis)

    def compute_rank(self, labels):
        return self.compute_fit(labels)[1]

    def compute_f(self, model_terms, term):
        (reduced_rss, reduced_rank), (full_rss, full_rank) = (
            self.compute_fit(model_terms),
            self.compute_fit([*model_terms, term]),
        )
        if full_rank == reduced_rank or full_rank == self.n_obs or reduced_rss == 0:
            return np.nan
        return (
            float((reduced_rss - full_rss) / full_rss) * (self.n_obs - full_rank)
            if full_rss
            else np.inf
        )

    @cached_property
    def is_saturated(self):
        return self.compute_rank(self.terms) >= self.n_obs

    def has_feasible_subset(self, term_count, criterion):
        """Return whether any `term_count` candidates leave enough residual df for `criterion`."""
        extra_df = 2 if criterion == "aicc" else 0
        return any(
            self.compute_rank([*self.covariates, *labels]) + extra_df < self.n_obs
            for labels in combinations(self.candidates, term_count)
            if "x0:g" not in labels or {"x0", "g"} <= set(labels)
        )

    def get_error_conditions(
        self,
        function,
        criterion=None,
        permutations=None,
        min_terms=0,
        max_terms=None,
        **other_options,
    ):
        """Map each error pattern to whether `function` must raise it with these options."""
        is_constant = self.compute_fit([])[0] == 0
        if function is pf.ols:
            return {
                TOO_FEW_ROWS: self.is_saturated or self.n_obs <= self.intercept,
                CONSTANT_RESPONSE: is_constant,
            }
        is_screen = function in (pf.screen, pf.screen_hits)
        is_unbounded = max_terms is None
        if function is pf.best_subset:
            criterion = criterion or "bic"
        # These criteria either select a saturated model or require the full model's variance.
        needs_df = criterion == "cp" or (criterion not in (None, "ebic") and is_unbounded)
        has_enough_terms = min_terms <= len(self.candidates)
        return {
            TOO_FEW_ROWS: self.n_obs <= self.intercept + 1
            or (function is pf.backward and self.is_saturated)
            or (
                function is pf.best_subset
                and has_enough_terms
                and not self.has_feasible_subset(min_terms, criterion)
            ),
            CONSTANT_RESPONSE: is_constant,
            PERFECT_COVARIATE_FIT: (is_screen or permutations)
            and not is_constant
            and self.compute_fit(self.covariates)[0] == 0,
            FRACTIONAL_FREQUENCIES: permutations and np.any(self.frequencies % 1),
            MIN_EXCEEDS_MAX_TERMS: not is_unbounded and min_terms > max_terms,
            TOO_FEW_TERMS: not has_enough_terms,
            SATURATED_MODEL: needs_df and self.is_saturated,
            UNDEFINED_CP: criterion == "cp" and self.compute_fit(self.terms)[0] == 0,
        }

    def get_hc2_error_conditions(self, labels):
        """Map each error pattern to whether the HC2 test of `labels[-1]` must raise it."""
        precisions, counts = (
            to_fractions(values * np.ones(len(self.y)))
            for values in (self.weights, self.frequencies)
        )
        weights = precisions * counts
        *basis, residual = orthogonalize_columns([*self.get_columns(labels), self.y], weights)
        tested_basis = list(filter(np.any, basis[len(self.get_columns(labels[:-1])) :]))
        if not (tested_basis and residual.any()):
            return {}
        one_minus_leverage = 1 - precisions * sum(
            q * q / (weights @ (q * q)) for q in filter(np.any, basis)
        )
        # Weights in a ratio of 1e10 put a leverage within float64 rounding error of the threshold.
        assume(abs(one_minus_leverage.min() - 1e-10) > 1e-14)
        if one_minus_leverage.min() < 1e-10:  # A frequency below 1 allows a leverage above 1.
            return {UNIT_LEVERAGE: True}
        Q = np.array([q.astype(float) / float(weights @ (q * q)) ** 0.5 for q in tested_basis])
        variances = np.linalg.eigvalsh(
            Q * (weights * precisions * residual**2 / one_minus_leverage).astype(float) @ Q.T
        )
        classical_variance = float(weights @ residual**2) / (self.n_obs - self.compute_rank(labels))
        return {SINGULAR_COVARIANCE: variances[0] <= 1e-13 * max(variances[-1], classical_variance)}


@st.composite
def generate_integer_data(draw, min_rows=0):
    """Draw at most 10 rows of small integers, so that ties, aliasing and zero RSS are common."""
    rng = np.random.default_rng(draw(SEEDS))
    row_count = draw(st.integers(min_rows, 10))
    column_count = draw(st.integers(0, 6))
    value_count = draw(st.integers(2, 4))
    X = rng.integers(0, value_count, (row_count, column_count))
    y = X @ rng.integers(-1, 2, column_count) + draw(st.booleans()) * rng.integers(0, 3, row_count)
    scale = 2.0 ** rng.choice([0, 0, -200, 200, 30], column_count + 1)
    return X, y, scale, rng


@given(
    generate_integer_data(min_rows=3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([np.asarray, sparse.csc_array]),
)
def test_screen_ols_and_searches_on_small_integers_equal_rational_arithmetic(
    data, intercept, use_small_blocks, convert_input
):
    X, y, scale, rng = data
    shifted_X = X + intercept * rng.choice([0, 0, 10**6], X.shape[1])
    inputs = convert_input(shifted_X * scale[1:]), y * scale[0]
    terms = list(range(X.shape[1]))
    tolerances = {"rtol": 1e-7, "atol": 1e-9}
    exact_problem = ExactProblem({term: [X[:, term]] for term in terms}, y, intercept)

    def call_function(function, **options):
        error_conditions = replace(
            exact_problem, covariates=options.get("covariates", ())
        ).get_error_conditions(function)
        return call_and_check_errors(
            partial(function, *inputs, intercept=intercept, **options), error_conditions
        )

    with apply_small_blocks(use_small_blocks):
        if (result := call_function(pf.screen, covariates=terms[:1])) is not None:
            assert_allclose(
                result.f, [exact_problem.compute_f([0], term) for term in terms[1:]], **tolerances
            )
        if (fit := call_function(pf.ols)) is not None:
            rss, rank = exact_problem.compute_fit(terms)
            assert_allclose(
                [fit.rss / scale[0] ** 2, fit.df_resid], [float(rss), len(y) - rank], **tolerances
            )
        if (result := call_function(pf.forward, p_enter=1)) is not None:
            model_terms = []
            for step in result.steps:
                expected_f = [exact_problem.compute_f(model_terms, term) for term in terms]
                assert step["term"] == np.nanargmax(expected_f)
                assert_allclose(step["f"], np.nanmax(expected_f), **tolerances)
                model_terms.append(step["term"])
            assert np.isnan([exact_problem.compute_f(model_terms, term) for term in terms]).all()
        if (result := call_function(pf.backward, p_remove=0)) is not None:
            model_terms = terms.copy()
            for step in result.steps:
                model_terms.remove(step["term"])
                assert_allclose(
                    step["f"], exact_problem.compute_f(model_terms, step["term"]), **tolerances
                )


def test_screen_without_intercept_at_large_scale_returns_exact_f():
    x, y = np.array([1, 2, 3, 5]), np.array([2, 1, 4, 3])
    result = pf.screen(x * 1e60, y * 1e60, intercept=False)
    assert_allclose(result.f, [ExactProblem({0: [x]}, y, intercept=False).compute_f([], 0)])


def test_best_subset_with_too_few_rows_for_aicc_raises_value_error():
    with pytest.raises(ValueError, match=TOO_FEW_ROWS):
        pf.best_subset([1, 2, 4], [2, 1, 7], criterion="aicc", each_size=True)


@dataclass
class CallInputs:
    """The inputs of one call: integer columns with NaN, an optional factor "g", and options."""

    numeric_values: np.ndarray
    factor_values: np.ndarray | None
    y: np.ndarray
    input_format: str | None
    options: dict

    @cached_property
    def has_positive_weight(self):
        """A mask of the rows whose weight and frequency are both positive."""
        is_positive = [self.options.get(name, 1) > 0 for name in ("weights", "frequencies")]
        return np.ones(len(self.y), bool) & is_positive[0] & is_positive[1]

    @property
    def intercept(self):
        return self.options.get("intercept", True)

    @property
    def missing(self):
        return self.options.get("missing", "raise")

    @cached_property
    def missing_masks(self):
        """A mask of the missing rows for each input label."""
        masks = {
            f"x{j}" if self.input_format else j: np.isnan(x)
            for j, x in enumerate(self.numeric_values.T)
        }
        return masks | ({"g": pd.isna(self.factor_values)} if self.input_format else {})

    @cached_property
    def is_used(self):
        """A mask of the rows used, before `missing="pairwise"` drops rows for each test."""
        # A column whose values are all missing contains no strings, so it is treated as numeric.
        factors = {"g"} if self.input_format and not self.missing_masks["g"].all() else set()
        row_dropping_inputs = {
            "drop": self.missing_masks,
            "level": self.missing_masks.keys() - factors,
        }.get(self.missing, [])
        return self.has_positive_weight & ~np.any(
            [self.missing_masks[name] for name in row_dropping_inputs], axis=0
        )

    @cached_property
    def terms(self):
        """The columns of each term on all rows, with NaN where an input is missing."""
        columns = dict(zip(self.missing_masks, self.numeric_values.T[:, None], strict=False))
        if self.input_format:
            g = np.where(self.missing_masks["g"], "missing", self.factor_values)
            zero_column = np.where(self.missing_masks["g"] & (self.missing != "level"), np.nan, 0)
            indicators = [zero_column + (g == level) for level in sorted(set(g[self.is_used]))]
            contrasts = indicators[1:] or [
                zero_column
            ]  # A factor of one level keeps a column of zeros.
            columns["g"] = contrasts if self.intercept else indicators
        terms = {}
        for name, label in zip(columns, self.options.get("groups", columns), strict=True):
            terms.setdefault(label, []).extend(columns[name])
        if self.input_format == "formula" and "x0" in terms:
            terms["x0:g"] = [self.numeric_values[:, 0] * contrast for contrast in contrasts]
        return terms | ({"z": [self.options["covariates"]]} if "covariates" in self.options else {})

    @cached_property
    def exact_problem(self):
        rows = self.is_used
        covariates = ("z",) if "z" in self.terms else ()
        # NaN remains only if it raises an error, or if no condition depends on the candidates.
        terms = {
            label: [np.nan_to_num(column[rows]) for column in columns]
            for label, columns in self.terms.items()
        }
        weights = {
            name: values[rows]
            for name, values in self.options.items()
            if name in ("weights", "frequencies")
        }
        return ExactProblem(terms, self.y[rows], self.intercept, covariates, **weights)

    def get_error_conditions(self, function):
        """Map each error pattern to whether `function` must raise it on these inputs."""
        weighted_row_count, used_row_count = self.has_positive_weight.sum(), self.is_used.sum()
        has_missing = any(
            masks[self.has_positive_weight].any() for masks in self.missing_masks.values()
        )
        error_conditions = {
            NO_ROWS: not len(self.y),
            NO_POSITIVE_WEIGHT: len(self.y) > 0 and not weighted_row_count,
            IDENTIFIER_COLUMN: self.input_format
            and len(set(self.factor_values) - {None}) > 0.9 * len(self.factor_values),
            MISSING_VALUES: self.missing == "raise" and has_missing,
            TOO_FEW_COMPLETE_ROWS: used_row_count < 2 and 2 * used_row_count < weighted_row_count,
        }
        return error_conditions | (
            self.exact_problem.get_error_conditions(function, **self.options)
            if used_row_count
            else {}
        )

    def has_missing_predictor(self, labels):
        """Return whether any column of the terms `labels`, aliased or not, contains NaN."""
        return any(np.isnan(column).any() for label in labels for column in self.terms[label])


def check_result(result, X, data):
    """Check that `result` pickles and prints, and that its fields and methods are consistent."""
    repr(pickle.loads(pickle.dumps(result)))
    assert result._repr_html_()
    if isinstance(result, pf.Screening):
        assert not (result.log10_pvalue > 0).any()
        assert (np.isnan(result.f) == (result.status != "ok")).all()
        assert len(result.table) == result.adjusted_pvalue("holm").size
    if isinstance(result, pf.Selection):
        assert not (result.steps["f"] < 0).any()
        check_result(result.fit, X, data)
    if isinstance(result, pf.Fit):
        check_fit(result, X, data)


def check_fit(fit, X, data):
    exact_problem = data.exact_problem
    added_column = np.arange(len(data.y)) % 3
    labels = [*exact_problem.covariates, *fit.terms[len(exact_problem.covariates) :]]
    rank = exact_problem.compute_rank(labels)
    assert fit.df_resid > 0
    assert_allclose(fit.df_resid, exact_problem.n_obs - rank)
    is_aliased = rank < len(exact_problem.get_columns(labels))
    # Type 3 requires each term to add the same rank in last position as in sequential order.
    has_overlap = is_aliased and any(
        rank - exact_problem.compute_rank(labels[:i] + labels[i + 1 :])
        != exact_problem.compute_rank(labels[: i + 1]) - exact_problem.compute_rank(labels[:i])
        for i in range(len(labels))
    )
    extended_problem = replace(
        exact_problem, terms=exact_problem.terms | {"extra": [added_column[data.is_used]]}
    )
    covariates = data.options.get("covariates")
    for function, error_conditions in [
        (lambda: fit.anova(1), {}),
        (lambda: fit.anova(2), {}),
        (lambda: fit.anova(3), {ALIASED_COLUMN: has_overlap or (is_aliased and "x0:g" in labels)}),
        (
            lambda: fit.predict_interval(X, covariates=covariates, unseen="mean"),
            {MISSING_VALUES: data.missing == "raise" and data.has_missing_predictor(labels)},
        ),
        (lambda: fit.test(fit.terms[-1:], "HC2"), exact_problem.get_hc2_error_conditions(labels)),
        (lambda: fit.test_linear(np.ones(len(fit.coef))), {ALIASED_COLUMN: is_aliased}),
        (lambda: pf.compare(fit.drop(fit.terms[-1:]), fit), {}),
        (
            lambda: fit.add(added_column).drop(fit.terms).conf_int(),
            {
                TOO_FEW_ROWS: extended_problem.compute_rank([*labels, "extra"])
                >= exact_problem.n_obs
            },
        ),
    ]:
        repr(call_and_check_errors(function, error_conditions))


@pytest.mark.parametrize("input_format", [None, "table", "formula"])
@given(generate_integer_data(), st.data())
def test_public_functions_on_degenerate_data_raise_iff_an_error_condition_holds(
    input_format, integer_data, sampler
):
    numeric_values, y, scale, rng = integer_data
    row_count, column_count = numeric_values.shape
    numeric_values = numeric_values.astype(float)

    def draw_optional_value(*values):
        return sampler.draw(st.sampled_from([None, None, *values]))

    numeric_values[rng.random((row_count, column_count)) < (draw_optional_value(0.1) or 0)] = np.nan
    options = {
        "intercept": draw_optional_value(False),
        "weights": draw_optional_value(
            rng.integers(0, 3, row_count), 10.0 ** rng.integers(-6, 6, row_count)
        ),
        "frequencies": draw_optional_value(
            rng.integers(0, 4, row_count), rng.random(row_count) * 2
        ),
        "missing": draw_optional_value("drop", "level"),
    }
    X = numeric_values * scale[1:]
    factor_values = None
    if input_format:
        factor_values = rng.choice(
            ["a", "b", "c", "a", None][: draw_optional_value(5) or 4], row_count
        )
        X = pd.DataFrame(X).add_prefix("x").assign(g=factor_values)
    interactions = ["x0:g"] if column_count else []
    formula = "y ~ " + " + ".join([*(f"x{j}" for j in range(column_count)), "g", *interactions])
    inputs = (formula, X.assign(y=y)) if input_format == "formula" else (X, y)
    options["groups"] = (
        None if input_format == "formula" else draw_optional_value(rng.integers(0, 3, X.shape[1]))
    )
    covariate_options = {"covariates": draw_optional_value(rng.integers(0, 2, row_count))}
    bounds = {
        **covariate_options,
        "min_terms": draw_optional_value(1, 2),
        "max_terms": draw_optional_value(0, 2),
    }
    criterion = {"criterion": draw_optional_value("aic", "aicc", "ebic", "adj_r2", "cp")}
    rule = (
        draw_optional_value(criterion, {"p_enter": 0.6}, {"f_enter": 0}, {"permutations": 19}) or {}
    )
    calls = [
        (pf.ols, {}),
        (pf.screen, {**covariate_options, "permutations": draw_optional_value(5)}),
        (pf.screen, {**covariate_options, "missing": "pairwise"}),
        (pf.screen_hits, {**covariate_options, "max_pvalue": 0.5}),
        (pf.best_subset, {**bounds, **criterion, "each_size": draw_optional_value(True)}),
        *((search, {**bounds, **rule}) for search in (pf.forward, pf.backward, pf.stepwise)),
    ]
    with apply_small_blocks(bool(draw_optional_value(True))):
        for function, call_options in calls:
            keywords = {
                name: value for name, value in (options | call_options).items() if value is not None
            }
            data = CallInputs(numeric_values, factor_values, y, input_format, keywords)
            result = call_and_check_errors(
                partial(function, *inputs, **keywords), data.get_error_conditions(function)
            )
            if result is not None:
                check_result(result, X, data)
