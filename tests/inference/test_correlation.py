from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, signal

import partialf as pf
from partialf.sklearn import StepwiseRegressor
from tests import genotypes
from tests.noise import estimate_correlated_false_positive_rates
from tests.oracle import SEEDS, apply_small_blocks

ROW_COUNT = 60
MODEL_NAMES = st.sampled_from(["AR", "RandomIntercept", "Kinship"])

NLME_RESULTS = {
    "AR": [[0.256816391, 0.225979643], [47.8628343, 0.277719781, 0.372372051]],
    "RandomIntercept": [[0.956569416], [6.23370393, 0.0348619419, 0.0468797734]],
}

GEMMA_VARIANCES = [4.56558, 1.16036]


def make_correlated_problem(seed, model_name, row_count=ROW_COUNT):
    """Return (X, y, model, compute_covariance), which maps estimates and weights to Cov(errors)."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 8)).cumsum(axis=0) / 3 + 100 * rng.integers(2)
    groups = rng.integers(9, size=row_count)
    markers = rng.standard_normal((row_count, 30))
    K = {
        "AR": None,
        "RandomIntercept": 1.0 * (groups == groups[:, None]),
        "Kinship": markers @ markers.T / 30,
    }[model_name]
    correlated_errors = {
        "AR": signal.lfilter([1], [1, -0.5, -0.2], 2 * markers[:, 0]),
        "RandomIntercept": 2 * markers[groups, 0],
        "Kinship": markers @ markers[0] / 3,
    }[model_name]

    def compute_covariance(estimates, weights):
        if model_name != "AR":
            return estimates.share * K + (1 - estimates.share) * np.diag(1 / weights)
        autocorrelations = [
            1.0,
            estimates.coef[0] / (1 - estimates.coef[1]),
        ]  # Yule-Walker equations.
        while len(autocorrelations) < row_count:
            autocorrelations.append(estimates.coef @ autocorrelations[:-3:-1])
        return linalg.toeplitz(autocorrelations) / np.sqrt(np.outer(weights, weights))

    model = (
        pf.AR(2)
        if model_name == "AR"
        else pf.RandomIntercept(groups)
        if model_name == "RandomIntercept"
        else pf.Kinship(K)
    )
    return (
        X,
        X[:, 1] - X[:, 4] + correlated_errors + rng.standard_normal(row_count) / 2,
        model,
        compute_covariance,
    )


def compute_whitening_matrix(V):
    return linalg.inv(linalg.cholesky(V, lower=True))


@given(SEEDS, MODEL_NAMES, st.booleans(), st.booleans())
def test_ols_with_correlation_equals_explicit_gls(seed, model_name, is_weighted, intercept):
    X, y, model, compute_covariance = make_correlated_problem(seed, model_name)
    weights = (
        np.random.default_rng(seed).uniform(0.5, 2, ROW_COUNT)
        if is_weighted
        else np.ones(ROW_COUNT)
    )
    fit = pf.ols(
        X[:, :5],
        y,
        correlation=model,
        weights=weights if is_weighted else None,
        intercept=intercept,
    )
    V, design = (
        compute_covariance(fit.correlation, weights),
        np.c_[np.ones((ROW_COUNT, int(intercept))), X[:, :5]],
    )
    L = compute_whitening_matrix(V)
    whitened_fit = pf.ols(L @ design, L @ y, intercept=False)
    assert_allclose([fit.coef, fit.stderr], [whitened_fit.coef, whitened_fit.stderr], rtol=1e-5)
    assert_allclose(fit.f, whitened_fit.test(list(range(intercept, intercept + 5))).f, rtol=1e-5)
    assert_allclose(fit.aic, whitened_fit.aic + np.linalg.slogdet(V)[1], rtol=1e-6)
    assert_allclose(
        [fit.fitted, fit.predict(X[:, :5])], [design @ whitened_fit.coef] * 2, atol=1e-5
    )
    extended_fit = pf.ols(L @ np.c_[design, X[:, 7]], L @ y, intercept=False)
    assert_allclose(fit.add(X[:, 7]).fitted, np.c_[design, X[:, 7]] @ extended_fit.coef, atol=1e-5)
    assert_allclose(
        pf.compare(fit.drop(4), fit)["f"][1], whitened_fit.test(intercept + 4).f, rtol=1e-5
    )


@given(
    SEEDS,
    MODEL_NAMES,
    st.sampled_from([np.ascontiguousarray, np.asfortranarray, np.float32]),
    st.booleans(),
)
def test_public_functions_with_correlation_equal_results_on_whitened_data(
    seed, model_name, layout, use_small_blocks
):
    X, y, model, compute_covariance = make_correlated_problem(seed, model_name)
    X = layout(X.round())

    def run_on_whitened_data(function, estimate, **options):
        L = compute_whitening_matrix(compute_covariance(estimate, np.ones(ROW_COUNT)))
        whitened_X = L @ np.c_[X, np.ones(ROW_COUNT)]
        return function(whitened_X, L @ y, covariates=[8, 0], intercept=False, **options)

    options = {"covariates": [0], "correlation": model}
    assert_close = partial(assert_allclose, rtol=1e-5, atol=1e-9)
    with apply_small_blocks(use_small_blocks):
        screening = pf.screen(X, y, **options)
        hits = pf.screen_hits(X, y, 0.2, **options)
        selections = {
            search: search(X, y, p_enter=0.1, **options)
            for search in (pf.forward, pf.backward, pf.stepwise)
        }
        subset = pf.best_subset(X, y, **options)
    expected = run_on_whitened_data(pf.screen, screening.correlation)
    assert_close(screening.f, expected.f)
    assert_close(screening.stderr, expected.stderr)
    assert_close(np.sort(hits["f"]), np.sort(expected.f[expected.pvalue <= 0.2]))
    for search, selection in selections.items():
        expected = run_on_whitened_data(search, selection.fit.correlation, p_enter=0.1)
        assert_close(selection.steps["f"], expected.steps["f"])
    assert subset.selected == run_on_whitened_data(pf.best_subset, subset.fit.correlation).selected


def test_ols_with_ar_or_random_intercept_equals_nlme():
    for model_name, (estimate, stderr) in NLME_RESULTS.items():
        X, y, model, _ = make_correlated_problem(1, model_name, 120)
        fit = pf.ols(X[:, [1, 4]], y, correlation=model)
        assert_allclose(fit.correlation.share or fit.correlation.coef, estimate, rtol=1e-4)
        assert_allclose(fit.stderr, stderr, rtol=1e-4)


def make_kinship_problem():
    rng = np.random.default_rng(0)
    counts = genotypes.draw_genotypes(rng, 150, 200)
    centred_counts = counts - counts.mean(axis=0)
    return (
        counts,
        centred_counts @ rng.standard_normal(200) / 6 + rng.standard_normal(150),
        centred_counts @ centred_counts.T / 200,
    )


def test_screen_with_kinship_returns_heritability_equal_to_gemma():
    counts, y, K = make_kinship_problem()
    heritability = pf.screen(counts, y, correlation=pf.Kinship(K)).correlation.share
    genetic_variance, residual_variance = GEMMA_VARIANCES
    assert_allclose(
        heritability, genetic_variance / (genetic_variance + residual_variance), rtol=1e-4
    )


@pytest.mark.parametrize("model_name", ["AR", "RandomIntercept", "Kinship"])
def test_public_functions_with_correlation_estimate_parameters_per_response(model_name):
    X, y, model, _ = make_correlated_problem(2, model_name, 120)
    y += 5 * X[:, 1]
    Y = np.c_[y, np.random.default_rng(0).standard_normal(120), np.ones(120)]
    multi_response = pf.screen(X, Y, correlation=model, permutations=19, rng=0)
    for index in 0, 1:
        single_response = pf.screen(X, Y[:, index], correlation=model, permutations=19, rng=0)
        assert_allclose(multi_response.f[:, index], single_response.f)
        assert_allclose(
            multi_response.adjusted_pvalue("permutations", "response")[:, index],
            single_response.fwer_pvalue,
        )
    assert set(multi_response.status[:, 2]) == {"constant"}
    assert model_name in repr(multi_response)
    assert pf.screen_windows(X, Y[:, :2], [[0, 3], [3, 8]], 19, correlation=model)["term"][0] == 1
    assert 1 in pf.forward(X, y, criterion="cv", rng=0, correlation=model).selected
    assert 1 in pf.resample(X, y, 10, rng=0, correlation=model).terms[:2]
    assert StepwiseRegressor(correlation=model).fit(X, y).coef_[1] > 0.5


def test_ols_with_random_intercept_and_frequencies_equals_repeated_rows():
    X, y, model, _ = make_correlated_problem(3, "RandomIntercept")
    counts = np.arange(ROW_COUNT) % 3
    frequency_fit = pf.ols(X, y, frequencies=counts, correlation=model)
    repeated_fit = pf.ols(
        X.repeat(counts, 0),
        y.repeat(counts),
        correlation=pf.RandomIntercept(model.labels.repeat(counts)),
    )
    assert_allclose(
        [*frequency_fit.stderr, frequency_fit.aic],
        [*repeated_fit.stderr, repeated_fit.aic],
        rtol=1e-6,
    )


@pytest.mark.parametrize("case", ["AR(1) at 0.9", "random walk", "MA(1)", "groups", "families"])
@pytest.mark.large
def test_screen_and_stepwise_with_matching_correlation_model_control_false_positive_rate(case):
    unadjusted_rate, *adjusted_rates = estimate_correlated_false_positive_rates(case, 100, 100, 300)
    assert unadjusted_rate > 0.25
    assert np.nanmax(adjusted_rates) <= 0.13


def test_screen_with_sorted_date_index_changes_only_calibrated_pvalue():
    rng = np.random.default_rng(0)
    random_walks = pd.DataFrame(rng.standard_normal((200, 50)).cumsum(axis=0)).add_prefix("x")
    random_walks["y"] = random_walks.x7 + rng.standard_normal(200).cumsum()
    days = pd.date_range("2020-01-01", periods=200)
    baseline = pf.screen(random_walks, "y")
    assert (baseline.adjusted_pvalue("holm") < 0.05).sum() > 10
    for index in days, days[::-1], days.to_period("D"):
        screening = pf.screen(random_walks.set_axis(index), "y")
        selection = pf.stepwise(random_walks.set_axis(index), "y")
        assert_allclose(screening.pvalue, baseline.pvalue)
        assert np.flatnonzero(screening.adjusted_pvalue("holm") < 0.05).tolist() == [7]
        assert selection.selected == ["x7"]
        assert "serial correlation" in repr(screening)
        assert "serial correlation" in repr(selection)
    for index in rng.permutation(days), days[np.arange(200) // 100]:
        assert_allclose(
            pf.screen(random_walks.set_axis(index), "y").calibrated_pvalue,
            baseline.calibrated_pvalue,
        )
    assert "pf.AR" in repr(pf.ols(random_walks[["x1"]], random_walks.y))


SAMPLE_IDS = list("abcdef")


@pytest.mark.parametrize(
    ("make_options", "pattern"),
    [
        (lambda: {"correlation": pf.Kinship(np.ones((6, 5)))}, "square"),
        (lambda: {"correlation": pf.Kinship(np.tri(6))}, "symmetric"),
        (
            lambda: {"correlation": pf.Kinship(1 - np.eye(6))},
            "K of Kinship must be positive semidefinite",
        ),
        (
            lambda: {"correlation": pf.Kinship(np.eye(5))},
            "K of Kinship must have one row .* 5 rows for 6",
        ),
        (lambda: {"correlation": pf.Kinship(np.full((6, 6), np.nan))}, "missing or infinite"),
        (
            lambda: {"correlation": pf.Kinship(np.broadcast_to(0, (15_001, 15_001)))},
            "limit is 15,000",
        ),
        (
            lambda: {"correlation": pf.Kinship(pd.DataFrame(np.eye(6), SAMPLE_IDS, SAMPLE_IDS))},
            "labels of K in Kinship must contain each row label",
        ),
        (lambda: {"correlation": pf.RandomIntercept(np.zeros(6))}, "one group"),
        (
            lambda: {"correlation": pf.RandomIntercept([1, 1, 2, 2, None, 3])},
            "missing values .* RandomIntercept",
        ),
        (
            lambda: {"correlation": pf.AR(), "weights": [1, 1, 0, 1, 1, 1]},
            "correlation=.* requires consecutive rows, but row 2 ",
        ),
        (lambda: {"correlation": pf.AR(4)}, "Lower the order"),
        (lambda: {"correlation": pf.AR(-1)}, "order of AR must be .* non-negative integer"),
        (
            lambda: {"correlation": pf.AR(), "frequencies": np.full(6, 2)},
            "correlation=.* cannot be combined with frequencies",
        ),
        (
            lambda: {"correlation": pf.AR(), "cov": "HC3"},
            "correlation=.* cannot be combined with cov",
        ),
        (lambda: {"correlation": "AR"}, r"must be pf.AR\(\)"),
    ],
)
@pytest.mark.parametrize("function", [pf.ols, pf.screen])
def test_ols_and_screen_with_invalid_correlation_raise_value_error(
    six_row_table, function, make_options, pattern
):
    with pytest.raises(ValueError, match=pattern):
        function("y ~ x", six_row_table, **make_options())


@pytest.mark.parametrize("structure", ["groups", "series"])
@pytest.mark.large
def test_stepwise_with_correlation_and_strong_term_controls_false_selection_rate(structure):
    rng, groups, failure_count = np.random.default_rng(0), np.arange(400) // 8, 0
    model = pf.RandomIntercept(groups) if structure == "groups" else pf.AR(1)
    for _ in range(30):
        innovations = rng.standard_normal((400, 51))
        correlated_errors = (
            innovations[groups]
            if structure == "groups"
            else signal.lfilter([1], [1, -0.8], innovations, 0)
        )
        X = np.c_[rng.standard_normal(400), correlated_errors[:, 1:]]
        y = (
            10 * X[:, 0]
            + correlated_errors[:, 0]
            + (structure == "groups") * rng.standard_normal(400)
        )
        selection = pf.stepwise(X, y, correlation=model)
        failure_count += selection.selected != [0]
    assert failure_count <= 5
    assert_allclose(
        selection.fit.stderr, pf.ols(X[:, selection.selected], y, correlation=model).stderr
    )
    table = pf.resample(X, y, splits=10, rng=0, correlation=model).table
    assert table[table["pvalue"] < 0.05]["term"].tolist() == [0]
