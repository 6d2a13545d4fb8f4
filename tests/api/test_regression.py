import re
from fractions import Fraction

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import partialf as pf
from tests.oracle import SEEDS, apply_small_blocks, generate_problems, make_sparse_regression

FIT_STATISTICS = ["f", "df_model", "df_resid", "rss", "r2", "adj_r2", "rse", "aic", "bic"]


def assert_fits_equal(actual, expected):
    for name in [*FIT_STATISTICS, "n_obs", "coef", "stderr"]:
        assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-11, err_msg=name
        )


def fit_problem(problem, terms=None):
    column_mask = np.isin(problem.groups, problem.groups if terms is None else terms)
    options = {"weights": problem.weights, "intercept": problem.intercept}
    return pf.ols(
        problem.X[:, column_mask], problem.y, groups=problem.groups[column_mask], **options
    )


@given(generate_problems(), st.booleans())
def test_ols_on_random_problems_equals_reference_refit(problem, use_small_blocks):
    with apply_small_blocks(use_small_blocks):
        fit = fit_problem(problem)
        rss, rank = problem.refit_terms(problem.candidates)
        assert_allclose(fit.rss, rss, rtol=1e-10)
        assert fit.df_resid == len(problem.y) - rank
        assert_allclose(
            np.average(fit.residuals**2, weights=problem.weights),
            rss / (len(problem.y) if problem.weights is None else problem.weights.sum()),
        )
        assert_allclose(fit.predict(problem.X), fit.fitted, atol=1e-10)
        assert_allclose(fit.anova()["ss"][:-1].sum(), fit.ess, atol=1e-10)
    for term, f, df in zip(fit.terms, fit.anova(2)["f"], fit.anova(2)["df"], strict=False):
        problem.covariates = []
        expected = problem.test_term(set(fit.terms) - {term}, term)
        assert_allclose(
            [f, df, fit.test(term).f], np.take(expected, [0, 1, 0]), rtol=1e-7, atol=1e-10
        )


@given(SEEDS)
def test_anova_type_3_with_single_column_terms_equals_squared_t(seed):
    fit = pf.ols(*make_sparse_regression(30, 6, seed=seed))
    assert_allclose(fit.anova(3)["f"][:-1], fit.coefficients["t"][1:] ** 2, rtol=1e-9)
    assert_allclose(fit.anova(3)["pvalue"][:-1], fit.coefficients["pvalue"][1:], rtol=1e-8)


@given(SEEDS, st.booleans())
def test_ols_with_frequencies_or_zero_weights_equals_repeated_or_deleted_rows(
    seed, use_small_blocks
):
    X, y = make_sparse_regression(30, 5, seed=seed)
    counts, weights = np.random.default_rng(seed).integers(0, 4, 30), np.linspace(1, 3, 30)
    X[counts == 0] = np.nan
    with apply_small_blocks(use_small_blocks):
        fit = pf.ols(X, y, frequencies=counts, weights=weights)
        zero_weight_fit = pf.ols(X, y, weights=counts)
    repeated_fit = pf.ols(X.repeat(counts, 0), y.repeat(counts), weights=weights.repeat(counts))
    assert_fits_equal(fit, repeated_fit)
    for cov in ["HC0", "HC1", "HC2", "HC3"]:
        assert_allclose(fit.test([0, 1], cov).f, repeated_fit.test([0, 1], cov).f)
    assert_fits_equal(
        zero_weight_fit, pf.ols(X[counts > 0], y[counts > 0], weights=counts[counts > 0])
    )


@given(generate_problems(), st.data())
def test_fit_add_and_drop_on_random_problems_equal_refits(problem, data):
    all_terms = list(range(problem.groups.max() + 1))
    dropped_terms = data.draw(st.lists(st.sampled_from(all_terms), unique=True))
    retained_terms = [term for term in all_terms if term not in dropped_terms]
    reduced_fit = fit_problem(problem).drop(dropped_terms)
    assert_fits_equal(reduced_fit, fit_problem(problem, retained_terms))
    added_columns = problem.X[:, np.isin(problem.groups, dropped_terms)]
    all_columns = np.c_[problem.X[:, np.isin(problem.groups, retained_terms)], added_columns]
    expected_fit = pf.ols(
        all_columns, problem.y, weights=problem.weights, intercept=problem.intercept
    )
    if added_columns.shape[1] > 1:
        incremental_fit = (
            fit_problem(problem, retained_terms).add(added_columns[:, :1]).add(added_columns[:, 1:])
        )
        assert_fits_equal(incremental_fit, expected_fit)
    if added_columns.size:
        assert_fits_equal(reduced_fit.add(added_columns), expected_fit)
        assert_allclose(
            fit_problem(problem, retained_terms).add(added_columns).predict(all_columns),
            expected_fit.fitted,
            atol=1e-9,
        )


def test_ols_on_six_rows_equals_closed_form_values(six_row_table):
    assert_allclose(
        [(fit := pf.ols("y ~ x", six_row_table)).f, fit.pvalue], [252 / 17, 0.0183005], rtol=1e-6
    )
    assert_allclose(
        [(no_intercept_fit := pf.ols("y ~ 0 + x", six_row_table)).f, no_intercept_fit.df_resid],
        [7875 / 89, 5],
    )
    for column in [2 * six_row_table.x + 1, np.zeros(6)]:
        assert_allclose(fit.add(column).coef, [*fit.coef, np.nan])
    weighted_fit = pf.ols("y ~ x", six_row_table, weights=[1, 1, 1, 1, 1, 0])
    assert_allclose(
        [weighted_fit.f, weighted_fit.aic], [108 / 17, pf.ols("y ~ x", six_row_table[:5]).aic]
    )
    assert weighted_fit.rows.tolist() == [0, 1, 2, 3, 4]
    for intercept_only_fit in [
        pf.ols("y ~ 1", six_row_table),
        pf.ols(np.empty((6, 0)), six_row_table.y),
    ]:
        assert_allclose(
            [intercept_only_fit.f, *intercept_only_fit.coef, intercept_only_fit.r2], [np.nan, 4, 0]
        )


@pytest.mark.parametrize("repeat_count", [1, 170_000])
@pytest.mark.large
def test_ols_screen_and_forward_with_collinear_dummies_use_one_degree_of_freedom(
    six_row_table, repeat_count
):
    rows = np.random.default_rng(0).permutation(6 * repeat_count) % 6
    X, y = np.c_[six_row_table.g, 1 - six_row_table.g][rows], six_row_table.y.to_numpy()[rows]
    fit = pf.ols(X, y)
    assert_allclose([fit.df_model, fit.f], [1, 100 / 23 / 4 * (len(y) - 2)])
    assert pf.screen(X, y, groups=["g", "g"]).df_num[0] == 1
    assert pf.screen(X, y, covariates=[0]).status[0] == "aliased"
    for use_small_blocks in [False, True] if repeat_count == 1 else [False]:
        with apply_small_blocks(use_small_blocks):
            assert pf.forward(X, y, p_enter=1).selected == [0]


def test_anova_with_overlapping_terms_uses_formula_order_and_rank(six_row_table):
    nested_anova = pf.ols("y ~ g + h", six_row_table).anova()
    assert_allclose([nested_anova[name][1] for name in ["ss", "df", "f"]], [41 / 6, 2, 41 / 51])
    assert_allclose(pf.ols("y ~ x + C(g)", six_row_table).anova()["ss"][:2], [25.2, 7 / 15])
    with pytest.raises(ValueError, match=r"aliased.*type=2"):
        pf.ols("y ~ g + h", six_row_table).anova(3)


@pytest.mark.parametrize(
    "factor_expression",
    ["C(g)", "C(g, levels=[1, 0])", "C(g, contr.helmert)", "C(g, contr.treatment(1))"],
)
def test_anova_type_3_with_any_contrast_coding_returns_same_f(six_row_table, factor_expression):
    table = pf.ols(f"y ~ {factor_expression} * C(z)", six_row_table).anova(3)
    assert_allclose([table["ss"][0], table["f"][0], table["df"][-1]], [75 / 4, 3, 2])


@given(
    SEEDS, st.sampled_from(["a * b + x", "0 + a + b + x", "x + a:x + b", "a + a:b", "a:b + b:x"])
)
def test_ols_with_reordered_factor_levels_returns_same_tests_and_predictions(seed, terms):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"a": list("pqr") * 16, "b": np.repeat(list("stuv"), 12)})
    table = table.assign(x=rng.standard_normal(48), y=rng.standard_normal(48))
    permuted_table = table.assign(
        **{
            name: pd.Categorical(table[name], rng.permutation(table[name].unique()))
            for name in "ab"
        }
    )
    original_fit, permuted_fit = (
        pf.ols(f"y ~ {terms}", table),
        pf.ols(f"y ~ {terms}", permuted_table),
    )
    for anova_type in [1, 2]:
        assert_allclose(
            original_fit.anova(anova_type)["f"], permuted_fit.anova(anova_type)["f"], rtol=1e-8
        )
    assert_allclose(original_fit.fitted, permuted_fit.predict(table), atol=1e-10)


def test_ols_without_intercept_uses_r_factor_coding(six_row_table):
    fit = pf.ols("y ~ 0 + C(g) + C(z)", six_row_table)
    assert fit.coefficients["column"].tolist() == ["C(g)[0]", "C(g)[1]", "C(z)[1]"]
    assert_allclose(
        [fit.f, fit.r2], [(intercept_fit := pf.ols("y ~ g + z", six_row_table)).f, intercept_fit.r2]
    )


@pytest.mark.parametrize("index", range(3))
def test_ols_on_reference_data_equals_r(reference, index):
    case, data = reference.load_case("fits", index)
    fit = pf.ols(case["formula"], data=data, weights=case["weights"])
    assert_allclose(
        [getattr(fit, name) for name in FIT_STATISTICS],
        [case[name] for name in FIT_STATISTICS],
        rtol=1e-10,
    )
    assert_allclose(fit.test(fit.terms, cov="HC3").f, case["overall_f_hc3"], rtol=1e-10)
    assert_allclose(
        fit.test_linear(np.eye(len(fit.coef))[1:], cov="HC3").f, case["overall_f_hc3"], rtol=1e-10
    )
    for anova_type, expected_rows in enumerate(case["anova"], 1):
        assert fit.anova(anova_type)["term"].tolist() == [row["term"] for row in expected_rows]
        for name in ["df", "ss", "f"]:
            assert_allclose(
                fit.anova(anova_type)[name],
                np.array([row[name] for row in expected_rows], float),
                rtol=1e-10,
            )


def test_ols_on_textbook_data_equals_published_values(reference):
    reaction_times = reference.read_table("blomkvist.csv").dropna(
        subset=["rt_hand_d", "age", "medicine"]
    )
    fit = pf.ols("rt_hand_d ~ age", reaction_times)
    assert np.r_[fit.coef, fit.stderr].round(4).tolist() == [314.2601, 5.7783, 26.7228, 0.4467]
    assert np.round([fit.rss, fit.ess, fit.tss], 3).tolist() == [
        5881593.297,
        3727069.032,
        9608662.330,
    ]
    assert (
        f"{fit.f:.2f} {fit.pvalue:.6e} {fit.r2:.8f} {fit.adj_r2:.8f} {fit.rse:.1f}"
        == "167.29 5.697268e-30 0.38788636 0.38556775 149.3"
    )
    closing_prices = reference.read_table("djia.csv")["Closing Price"].to_numpy()
    fit = pf.ols(closing_prices[:53], closing_prices[1:54])
    assert f"{fit.f:.1f} {fit.pvalue:.2e}" == "136.7 4.84e-16"
    fit = pf.ols(reference.read_table("fitness.csv"), "oxygen")
    assert f"{fit.ess:.5f} {fit.rss:.5f} {fit.f:.2f}" == "722.54361 128.83794 22.43"
    assert fit.anova(2)["ss"][:-1].round(5).tolist() == [
        27.74577,
        9.91059,
        250.82210,
        0.57051,
        51.05806,
        26.49142,
    ]


def count_correct_digits(actual, certified_values):
    return min(
        15,
        -np.log10(
            np.max(np.abs(np.subtract(actual, certified_values) / certified_values)) + 1e-300
        ),
    )


def read_nist_dataset(reference, name):
    lines = (reference.data / "nist" / f"{name}.dat").read_text().splitlines()
    return "\n".join(lines[:60]), np.loadtxt(lines[60:])


@pytest.mark.parametrize(
    "name",
    [
        "Norris",
        "Pontius",
        "NoInt1",
        "NoInt2",
        "Longley",
        "Filip",
        *(f"Wampler{i}" for i in range(1, 6)),
    ],
)
def test_ols_on_nist_data_has_coefficients_within_one_digit_of_exact_solution(reference, name):
    header, data = read_nist_dataset(reference, name)
    certified_values = np.array(re.findall(r"B\d+ +(-?\d\S+) +\d", header), float)
    intercept = "NoInt" not in name
    y, X = data[:, 0], data[:, 1:]
    X = X if name == "Longley" else X ** np.arange(1, len(certified_values) + 1 - intercept)
    with mpmath.workdps(120):
        A = mpmath.matrix(np.c_[np.ones((len(y), int(intercept))), X].tolist())
        exact_coefficients = np.array(
            mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist())), float
        ).ravel()
    assert (
        count_correct_digits(pf.ols(X, y, intercept=intercept).coef, certified_values)
        >= count_correct_digits(exact_coefficients, certified_values) - 1
    )


@pytest.mark.parametrize("name", ["AtmWtAg", "SiRstv", *(f"SmLs0{i}" for i in [1, 2, 4, 5, 7, 8])])
def test_ols_on_nist_data_has_f_within_one_digit_of_exact_solution(reference, name):
    header, data = read_nist_dataset(reference, name)
    certified_values = float(re.search(r"Between .* (\S+E\S+)\s*\n", header)[1])
    groups = [[Fraction(y) for y in data[data[:, 0] == level, 1]] for level in set(data[:, 0])]
    total, n, k = sum(map(sum, groups)), len(data), len(groups)
    uncentred_between_ss = sum(sum(group) ** 2 / len(group) for group in groups)
    within_ss = sum(y * y for group in groups for y in group) - uncentred_between_ss
    attainable_digits = count_correct_digits(
        float((uncentred_between_ss - total**2 / n) / (k - 1) / within_ss * (n - k)),
        certified_values,
    )
    table = pd.DataFrame({"level": pd.Categorical(data[:, 0]), "y": data[:, 1]})
    fit = pf.ols(table, "y")
    assert (
        count_correct_digits([fit.f, fit.anova()["f"][0]], certified_values)
        >= attainable_digits - 1
    )


def test_fit_intervals_and_linear_tests_with_weights_equal_closed_forms():
    X, y = make_sparse_regression(30, 5)
    weights, design = np.linspace(1, 2, 30), np.c_[np.ones(30), X]
    fit, inverse_gram = pf.ols(X, y, weights=weights), np.linalg.inv(design.T * weights @ design)
    critical_t, leverage = stats.t.ppf(0.95, 24), np.diag(design @ inverse_gram @ design.T)
    assert_allclose(
        fit.conf_int(0.9)[:, 1], fit.coef + critical_t * fit.rse * np.sqrt(np.diag(inverse_gram))
    )
    assert_allclose(
        fit.predict_interval(X, level=0.9)[:, 0],
        fit.fitted - critical_t * fit.rse * np.sqrt(leverage),
    )
    upper_bounds = fit.predict_interval(X, "prediction", 0.9, weights=weights)[:, 1]
    assert_allclose(
        upper_bounds, fit.fitted + critical_t * fit.rse * np.sqrt(leverage + 1 / weights)
    )
    with pytest.raises(ValueError, match="requires weights for the new rows"):
        fit.predict_interval(X, "prediction")
    R, q = np.array([[1, 1, -1, 0, 0, 0], [0, 0, 0, 2, 1, 0]]), np.array([1, 2])
    constraint_residuals, scores = R @ fit.coef - q, design * (weights * fit.residuals)[:, None]
    for cov, V in [
        (None, inverse_gram * fit.rse**2),
        ("HC0", inverse_gram @ scores.T @ scores @ inverse_gram),
    ]:
        expected = constraint_residuals @ np.linalg.solve(R @ V @ R.T, constraint_residuals) / 2
        assert_allclose(fit.test_linear(R, q, cov).f, expected)
        assert_allclose(fit.test_linear([*R, R.sum(0)], [*q, 3], cov).f, expected)
    with pytest.raises(ValueError, match="R @ coef == q has no solution"):
        fit.test_linear([R[0], R[0]], q)


def test_ols_and_fit_methods_with_undefined_tests_raise_value_error(six_row_table):
    with pytest.raises(ValueError, match=r"row 2 has a leverage of 1"):
        pf.ols("y ~ h", six_row_table).test("h", cov="HC3")
    for method in ["test", "drop"]:
        with pytest.raises(ValueError, match="terms contains 'x' but not its interaction 'x:g'"):
            getattr(pf.ols("y ~ x * g", six_row_table), method)("x")
    with pytest.raises(ValueError, match="Too few rows"):
        pf.ols(*make_sparse_regression(6, 5))
    with pytest.raises(ValueError, match=r"limit is 10,000.*stepwise"):
        pf.ols(np.broadcast_to(np.arange(5.0)[:, None], (5, 500_000)), np.arange(5))


@pytest.mark.parametrize("option", ["weights", "frequencies"])
def test_predict_with_unseen_level_returns_weighted_mean_of_effects(six_row_table, option):
    weights = np.array([5, 1, 1, 2, 1, 3])
    predictions = pf.ols("y ~ h", six_row_table, **{option: weights}).predict(
        six_row_table.assign(h="new"), unseen="mean"
    )
    assert_allclose(predictions, np.average(six_row_table.y, weights=weights))
