import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import feature_selection

import partialf as pf
from tests.oracle import (
    SEEDS,
    Problem,
    apply_small_blocks,
    compute_rss_and_rank,
    generate_problems,
    make_sparse_regression,
)

parametrize_sizes = pytest.mark.parametrize(
    ("repeat_count", "noise_column_count"),
    [(1, 0), pytest.param(100, 3000, marks=pytest.mark.large)],
)


def build_padded_matrix(columns, repeat_count, noise_column_count):
    """Repeat the rows of `columns` and append noise columns, to exercise the large-input paths."""
    X = np.tile(np.column_stack(columns), (repeat_count, 1))
    return np.hstack([X, np.random.default_rng(0).standard_normal((len(X), noise_column_count))])


@given(generate_problems(columns=(1, 30)), st.booleans(), st.sampled_from("CF"))
def test_screen_on_random_problems_equals_reference_refits(problem, use_small_blocks, order):
    with apply_small_blocks(use_small_blocks):
        result = pf.screen(np.array(problem.X, order=order), problem.y, **problem.options)
        f, df_num, df_resid, log_p = np.array(
            [problem.test_term([], term) for term in problem.candidates]
        ).T
        assert result.terms == problem.candidates
        assert_allclose(result.f, f, rtol=1e-8, atol=1e-10)
        assert_array_equal(result.df_num, df_num)
        assert_array_equal(result.df_resid, df_resid)
        assert_allclose(result.log10_pvalue, log_p / np.log(10), rtol=1e-8, atol=1e-8)
        assert_allclose(result.pvalue, np.exp(log_p), rtol=1e-7)
        assert_array_equal(result.status == "ok", ~np.isnan(f))


@given(SEEDS, st.booleans())
def test_screen_with_shifted_scaled_or_permuted_data_returns_same_f(seed, use_small_blocks):
    X, y = make_sparse_regression(40, 25, seed=seed)
    rng = np.random.default_rng(seed)
    row_order, scale = rng.permutation(40), 10.0 ** rng.integers(-30, 30, 25)
    transformed_X = np.asfortranarray(((X + rng.uniform(-1e3, 1e3, 25)) * scale)[row_order])
    with apply_small_blocks(use_small_blocks):
        result = pf.screen(transformed_X, 1e-9 * y[row_order] + 1e-7, covariates=[3])
    assert_allclose(result.f, pf.screen(X, y, covariates=[3]).f, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("shape", [(3000, 700), (40, 60_000), (100_000, 12)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.large
def test_screen_on_large_shapes_equals_pearson_f_for_any_thread_count(shape, order, dtype):
    X, y = make_sparse_regression(*shape)
    X = np.array(X + 3, dtype, order=order)
    r = stats.pearsonr(X.astype(float), y[:, None], axis=0).statistic
    result = pf.screen(X, y)
    assert_allclose(result.f, r**2 / (1 - r**2) * (len(y) - 2), rtol=1e-8, atol=1e-12)
    assert_array_equal(result.log10_pvalue, pf.screen(X, y, threads=1).log10_pvalue)


def test_screen_with_covariates_returns_ols_coefficients():
    X, y = make_sparse_regression(50, 6)
    result = pf.screen(X, y, covariates=[0, X[:, 1] ** 2])
    fit = pf.ols(np.c_[X[:, [0, 4]], X[:, 1] ** 2], y)
    assert_allclose([result.coef[3], result.stderr[3]], [fit.coef[2], fit.stderr[2]])
    assert_allclose(result.partial_r2[3], 1 - fit.rss / fit.drop(1).rss)


@parametrize_sizes
def test_screen_with_large_means_and_extreme_scales_returns_exact_f(
    six_row_table, repeat_count, noise_column_count
):
    x, g = six_row_table.x, six_row_table.g
    X = build_padded_matrix(
        [x + 1e8, x + 1e9, 1e15 * x, 1e-16 * x, 1e-9 * g], repeat_count, noise_column_count
    )
    expected = np.array([252 / 17] * 4 + [100 / 23]) / 4 * (6 * repeat_count - 2)
    assert_allclose(
        pf.screen(X, np.tile(six_row_table.y, repeat_count)).f[:5], expected, rtol=1e-12
    )


@parametrize_sizes
def test_screen_with_constant_or_aliased_term_reports_constant_or_aliased_status_at_its_index(
    six_row_table, repeat_count, noise_column_count
):
    X = build_padded_matrix(
        [np.full(6, 0.1), six_row_table.g, six_row_table.x, 1 - six_row_table.g],
        repeat_count,
        noise_column_count,
    )
    y = np.tile(six_row_table.y, repeat_count)
    result = pf.screen(X, y)
    assert result.status[:3].tolist() == ["constant", "ok", "ok"]
    assert result.top(3)["term"].tolist() == [2, 1, 3]
    assert np.isnan([result.f[0], result.pvalue[0], result.coef[0]]).all()
    assert pf.screen(X, y, covariates=[1]).status[:3].tolist() == ["constant", "ok", "aliased"]


@parametrize_sizes
def test_screen_with_nearly_perfect_fit_returns_accurate_large_f(
    six_row_table, repeat_count, noise_column_count
):
    X, y = (
        build_padded_matrix([six_row_table.x], repeat_count, noise_column_count),
        np.tile(six_row_table.x + 1e-9 * six_row_table.z, repeat_count),
    )
    rss = compute_rss_and_rank(X[:, :1], y - X[:, 0])[0]
    assert_allclose(pf.screen(X, y).f[0], 17.5 * repeat_count / rss * (len(y) - 2), rtol=1e-5)
    assert pf.screen(X, 2 * X[:, 0] + 1).f[0] == np.inf


@pytest.mark.parametrize("row_count", [30, 5000])
@pytest.mark.large
def test_screen_and_ols_with_collinearity_alias_only_within_rounding_error(row_count):
    rng = np.random.default_rng(0)
    a, b, y = rng.standard_normal((3, row_count)).astype(np.float32)
    assert pf.screen(np.c_[a, b, a + b], y, covariates=[0, 1]).status[0] == "aliased"
    small_amounts, large_amounts = (
        rng.integers(1, 999, row_count),
        rng.integers(10**8, 10**9, row_count),
    )
    X = np.c_[large_amounts + small_amounts, large_amounts, small_amounts] / 100
    assert pf.screen(X, y, covariates=[0, 1]).status[0] == "aliased"
    assert pf.ols(X, y).df_model == len(pf.forward(X, y, p_enter=1).selected) == 2
    X[7, 2] += 0.01
    assert pf.screen(X, y, covariates=[0, 1]).status[0] == "ok"
    assert pf.ols(X, y).df_model == len(pf.forward(X, y, p_enter=1).selected) == 3


def test_screen_without_residual_df_sets_no_df_status():
    X, y = make_sparse_regression(4, 6)
    assert set(pf.screen(X, y, covariates=[0, 1]).status) == {"no_df"}


def test_screen_with_interaction_adjusts_for_main_effects(reference):
    data = reference.read_table("carseats.csv")
    result = pf.screen("Sales ~ Price * ShelveLoc + Age", data, covariates=["Age"])
    fit = pf.ols("Sales ~ Age + Price * ShelveLoc", data)
    assert result.terms == ["Price", "ShelveLoc", "Price:ShelveLoc"]
    assert_allclose(result.f[2], fit.test("Price:ShelveLoc").f)
    assert result.df_resid.tolist() == [397, 396, 393]


@given(generate_problems(), st.integers(1, 6), st.booleans())
def test_screen_with_multiple_responses_equals_separate_screens(
    problem, response_count, use_small_blocks
):
    Y = problem.y[:, None] + np.random.default_rng(response_count).standard_normal(
        (len(problem.y), response_count)
    )
    with apply_small_blocks(use_small_blocks):
        result = pf.screen(problem.X, Y, **problem.options)
    separate_results = [pf.screen(problem.X, y, **problem.options) for y in Y.T]
    assert_allclose(
        result.f,
        np.transpose([separate_result.f for separate_result in separate_results]),
        rtol=1e-8,
        atol=1e-12,
    )
    assert result.top(1, "response")["term"].tolist() == [
        separate_result.top(1)["term"][0] for separate_result in separate_results
    ]
    assert (
        result.table["response"].tolist() == np.repeat(result.responses, len(result.terms)).tolist()
    )


def test_adjusted_pvalue_with_constant_term_counts_only_testable_terms():
    X, y = make_sparse_regression(30, 40)
    X[:, 0] = 1
    result = pf.screen(X, y)
    pvalues, order = result.calibrated_pvalue[1:], np.argsort(result.calibrated_pvalue[1:])
    expected_holm = np.minimum(np.maximum.accumulate(pvalues[order] * np.arange(39, 0, -1)), 1)
    assert_allclose(
        result.adjusted_pvalue("fdr_bh"), [np.nan, *stats.false_discovery_control(pvalues)]
    )
    assert_allclose(result.adjusted_pvalue("bonferroni")[1:], np.minimum(39 * pvalues, 1))
    assert_allclose(result.adjusted_pvalue("holm")[1:][order], expected_holm)


def test_adjusted_pvalue_and_top_with_multiple_responses_cover_all_responses():
    X, y = make_sparse_regression(100, 6)
    Y = np.c_[np.random.default_rng(1).standard_normal((100, 30)), y]
    result = pf.screen(X, Y, permutations=99, rng=0)
    pvalues = result.calibrated_pvalue
    assert_allclose(result.adjusted_pvalue("bonferroni"), np.minimum(pvalues * 186, 1))
    assert_allclose(result.adjusted_pvalue("bonferroni", "response"), np.minimum(pvalues * 6, 1))
    assert_allclose(
        result.adjusted_pvalue().ravel(), stats.false_discovery_control(pvalues.ravel())
    )
    assert_allclose(result.top(8)["pvalue"], np.sort(result.pvalue.ravel())[:8])
    assert result.top(1)["response"][0] == 30
    assert " 30 " in repr(result).splitlines()[4]
    per_response_pvalues = result.adjusted_pvalue("permutations", "response")
    assert_allclose(
        per_response_pvalues[:, 4], pf.screen(X, Y[:, 4], permutations=99, rng=0).fwer_pvalue
    )
    assert (result.fwer_pvalue >= per_response_pvalues).all()
    assert result.fwer_pvalue[:, :30].min() > 0.05 >= per_response_pvalues[:, :30].min()
    with pytest.raises(ValueError, match="within must be"):
        result.top(1, "term")


@pytest.mark.large
def test_screen_with_many_null_responses_has_no_bonferroni_hit():
    Y = np.random.default_rng(0).standard_normal((60, 19_000))
    result = pf.screen(pd.DataFrame({"g": list("abc") * 20}), Y)
    assert (result.pvalue <= 0.05).sum() > 850
    assert result.adjusted_pvalue("bonferroni").min() > 0.05


@pytest.mark.parametrize("missing", ["raise", "pairwise"])
def test_screen_with_constant_response_reports_constant_status_only_for_that_response(missing):
    X, y = make_sparse_regression(50, 6)
    Y = np.c_[np.full(50, 0.1), y, 2 * X[:, 0] + 1]
    options = {"covariates": [0], "missing": missing}
    Y[0, 0] = np.nan if missing == "pairwise" else 0.1
    result, single_response_result = pf.screen(X, Y, **options), pf.screen(X, y, **options)
    assert result.status.tolist() == [["constant", "ok", "constant"]] * 5
    assert_allclose(
        result.adjusted_pvalue("holm")[:, 1], single_response_result.adjusted_pvalue("holm")
    )
    assert pf.screen_hits(X, Y, 1.0, **options)["response"].tolist() == [1] * 5
    assert (pf.screen(X, Y[:, [0, 2]], **options).status == "constant").all()
    assert not len(pf.screen_hits(X, Y[:, [0, 2]], 1.0, **options))


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_screen_and_ols_with_extreme_scales_return_rescaled_stderr(six_row_table, scale):
    x, y = six_row_table.x * scale, six_row_table.y / scale
    expected = pf.ols(six_row_table.x, six_row_table.y).stderr[1] / scale**2
    for stderr in (
        pf.screen(x, y).stderr,
        pf.screen_hits(x, y, 1.0)["stderr"],
        pf.ols(x, y).stderr[1:],
    ):
        assert_allclose(stderr, expected)


def test_screen_with_pairwise_missing_uses_complete_rows_of_each_term(six_row_table):
    six_row_table.loc[5, "x"] = np.nan
    result = pf.screen(six_row_table[["y", "x", "g"]], "y", missing="pairwise")
    assert_allclose(result.f, [108 / 17, 100 / 23])
    assert (result.df_resid.tolist(), result.n_obs.tolist()) == ([3, 4], [5, 6])


@given(generate_problems(rows=(20, 50)), st.sampled_from([0.02, 0.2, 0.7]), st.booleans())
def test_screen_with_pairwise_missing_equals_refits_on_complete_rows(
    problem, missing_fraction, use_small_blocks
):
    rng = np.random.default_rng(len(problem.y))
    X, Y = problem.X.copy(), np.c_[problem.y, problem.y[::-1]]
    X[(rng.random(X.shape) < missing_fraction) & ~np.isin(problem.groups, problem.covariates)] = (
        np.nan
    )
    Y[:3, 1] = np.nan
    with apply_small_blocks(use_small_blocks):
        result = pf.screen(X, Y, missing="pairwise", **problem.options)
    for index, term in enumerate(problem.candidates):
        for response, y in enumerate(Y.T):
            is_complete = ~np.isnan(X[:, problem.groups == term]).any(axis=1) & ~np.isnan(y)
            assert result.n_obs[index, response] == is_complete.sum()
            if is_complete.any():
                weights = None if problem.weights is None else problem.weights[is_complete]
                complete_problem = Problem(
                    X[is_complete],
                    y[is_complete],
                    problem.groups,
                    weights,
                    problem.intercept,
                    problem.covariates,
                )
                f, df_num, df_resid, _ = complete_problem.test_term([], term)
                assert_allclose(result.f[index, response], f, rtol=1e-7, atol=1e-9)
                assert (result.df_num[index, response], result.df_resid[index, response]) == (
                    df_num,
                    df_resid,
                )


def test_screen_with_pairwise_missing_drops_unobserved_factor_levels():
    table = pd.DataFrame({"y": [1.0, 3, 2, 5, 4, 9, 7], "g": ["a", "a", "b", "b", None, "c", "c"]})
    table["z"] = [1.0, 4, 2, 2, 7, np.nan, np.nan]
    result = pf.screen(table, "y", covariates=["z"], missing="pairwise")
    assert_allclose(result.f, pf.ols(table.dropna(), "y").test("g").f)


@given(generate_problems(rows=(20, 40)), st.booleans())
def test_screen_with_permutations_equals_screens_of_permuted_residuals(problem, use_small_blocks):
    with apply_small_blocks(use_small_blocks):
        result = pf.screen(problem.X, problem.y, permutations=20, rng=1, **problem.options)
    row_count, options = len(problem.y), problem.options
    sqrt_weights = np.ones(row_count) if problem.weights is None else np.sqrt(problem.weights)
    covariate_columns = problem.X[:, np.isin(problem.groups, problem.covariates)]
    fit = pf.ols(covariate_columns, problem.y, weights=problem.weights, intercept=problem.intercept)
    residual = sqrt_weights * fit.residuals
    permutations = np.random.default_rng(1).permuted(np.tile(np.arange(row_count), (20, 1)), axis=1)

    def compute_sorted_minima(vectors):
        pvalues = pf.screen(problem.X, (vectors / sqrt_weights).T, **options).pvalue
        return np.sort(np.fmin.reduce(pvalues))

    min_pvalues = compute_sorted_minima(residual[permutations])
    if np.ptp(sqrt_weights) or "variances are unequal" in str(result):
        errors = residual / np.sqrt(np.maximum(1 - fit.leverage, 1e-10))
        flipped_minima = compute_sorted_minima(np.where(permutations % 2, errors, -errors))
        min_pvalues = np.fmin(min_pvalues, flipped_minima)
    expected = (1 + (min_pvalues <= result.pvalue[:, None]).sum(axis=1)) / 21
    assert_allclose(result.fwer_pvalue, np.where(np.isnan(result.f), np.nan, expected))


def test_screen_with_permutations_and_frequencies_equals_repeated_rows():
    X, y = make_sparse_regression(20, 8)
    counts = np.arange(20) % 3
    expected = pf.screen(X.repeat(counts, 0), y.repeat(counts), permutations=50, rng=0)
    assert_allclose(
        pf.screen(X, y, frequencies=counts, permutations=50, rng=0).fwer_pvalue,
        expected.fwer_pvalue,
    )


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("force_finite", [True, False])
@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")
def test_f_regression_with_any_options_equals_scikit_learn(center, force_finite):
    X, y = make_sparse_regression(50, 10)
    X[:, 3] = 0
    options = {"center": center, "force_finite": force_finite}
    assert_allclose(
        pf.f_regression(X, y, **options), feature_selection.f_regression(X, y, **options)
    )


def test_f_regression_with_perfect_fit_or_constant_response_returns_finite_values():
    X, _ = make_sparse_regression(50, 10)
    assert [values[0] for values in pf.f_regression(X, X[:, 0])] == [np.finfo(float).max, 0]
    assert_array_equal(pf.f_regression(X, np.ones(50)), [[0] * 10, [1] * 10])


def measure_peak_bytes(function, *arguments):
    function(*arguments)
    tracemalloc.start()
    function(*arguments)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.large
def test_screen_and_stepwise_on_arrays_do_not_copy_x(order, dtype):
    X, y = make_sparse_regression(2000, 5000, true_count=10)
    X = np.array(X, dtype, order=order)
    for function, max_fraction in [(pf.screen, 0.05), (pf.stepwise, 0.2)]:
        assert measure_peak_bytes(function, X, y) < max_fraction * 8 * X.size


@pytest.mark.large
def test_screen_with_response_column_in_table_does_not_copy_table():
    X, y = make_sparse_regression(2000, 2000)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    assert measure_peak_bytes(pf.screen, table, "y") < 0.1 * X.nbytes
    assert_allclose(pf.screen(table, "y").f, pf.screen(X, y).f, rtol=1e-9, atol=1e-12)


@pytest.mark.large
def test_screen_with_too_many_pairs_raises_value_error():
    wide_X = np.broadcast_to(np.arange(5.0)[:, None], (5, 10**5))
    with pytest.raises(ValueError, match=r"limit of screen is 100,000,000 tests.*screen_hits"):
        pf.screen(wide_X, wide_X)


def test_screen_with_pairwise_constant_term_uses_covariate_rank_on_its_rows():
    X = np.array([[1, 1, 1, np.nan, np.nan], [0, 0, 0, 1, 2]]).T
    result = pf.screen(X, [1, 2, 4, 3, 9], covariates=[1], missing="pairwise")
    assert (result.status[0], result.df_resid[0]) == ("constant", 2)


@pytest.mark.large
def test_screen_with_90_level_factor_equals_one_way_anova():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"g": pd.Categorical(rng.integers(0, 90, 5000)), "y": rng.standard_normal(5000)}
    )
    assert_allclose(
        pf.screen(table, "y").f,
        stats.f_oneway(*(y for _, y in table.y.groupby(table.g, observed=True))).statistic,
    )


def test_screen_with_pairwise_missing_and_frequencies_equals_repeated_rows():
    X, y = make_sparse_regression(40, 5)
    counts = np.arange(40) % 3 + 1
    X[[1, 2, 5, 8], [0, 1, 1, 3]] = np.nan
    result = pf.screen(X, y, frequencies=counts, missing="pairwise")
    for term, x in enumerate(X.T):
        rows = np.arange(40).repeat(counts * ~np.isnan(x))
        expected = stats.linregress(x[rows], y[rows])
        assert result.df_resid[term] == len(rows) - 2
        assert_allclose(result.f[term], (expected.slope / expected.stderr) ** 2)


@given(SEEDS, st.booleans(), st.booleans(), st.sampled_from(["drop", "pairwise"]))
def test_screen_with_class_labels_equals_anova_of_each_column(
    seed, has_covariate, use_small_blocks, missing
):
    X, z = make_sparse_regression(40, 9, seed=seed)
    labels = pd.Series(np.random.default_rng(seed).choice(list("abc"), 40)).mask(np.arange(40) < 2)
    X[:, 0] += 3 * (labels == "a")
    X[:, 8], X[5, 1] = 1.0, np.nan
    with apply_small_blocks(use_small_blocks):
        result = pf.screen(X, labels, covariates=z if has_covariate else None, missing=missing)
    for j in range(8):
        x = np.where(np.isnan(X[:, 1]) & (missing == "drop"), np.nan, X[:, j])
        single_column_result = pf.screen(
            labels, x, covariates=z if has_covariate else None, missing="drop"
        )
        fit = pf.ols(
            "x ~ labels + z" if has_covariate else "x ~ labels",
            {"x": x, "labels": labels, "z": z},
            missing="drop",
        )
        assert_allclose([result.f[j], result.df_resid[j]], [fit.test("labels").f, fit.df_resid])
        if result.pvalue[j] < 0.01:
            assert_allclose(
                result.calibrated_pvalue[j], single_column_result.calibrated_pvalue[0], rtol=1e-5
            )
    assert result.status[8] == "constant"


def test_screen_with_class_labels_equals_f_classif_and_rejects_factors():
    X, _ = make_sparse_regression(60, 5)
    labels = list("abc") * 20
    result = pf.screen(X, labels)
    assert_allclose([result.f, result.pvalue], feature_selection.f_classif(X, labels))
    with pytest.raises(ValueError, match="term must be one numeric column; got 'g'"):
        pf.screen(pd.DataFrame({"g": list("pqrs") * 15, "k": labels}), "k")
    with pytest.raises(ValueError, match="response must be numeric; got text"):
        pf.stepwise(X, labels)
