"""Sandwich covariances and diagnostics, compared with explicit matrix formulas."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import partialf as pf

ROW_COUNT = 60
COVARIANCE_TYPES = ["HC0", "HC1", "HC2", "HC3", "HAC", "CR1"]


def generate_data(seed):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(ROW_COUNT, 3))
    y = X @ [1, 0.2, 0] + X[:, 0] * rng.standard_normal(ROW_COUNT)
    return X, y, rng.uniform(0.3, 3, ROW_COUNT), rng.permutation(ROW_COUNT) % 9


def build_covariance_options(covariance_type, clusters):
    return {"CR1": {"clusters": clusters}, "HAC": {"cov": covariance_type, "lags": 3}}.get(
        covariance_type, {"cov": covariance_type}
    )


def compute_sandwich_covariance(covariance_type, A, y, clusters):
    bread, (n, k) = np.linalg.inv(A.T @ A), A.shape
    residuals, one_minus_leverage = y - A @ bread @ A.T @ y, 1 - np.diag(A @ bread @ A.T)
    pair_weights = {
        "HC0": np.eye(n),
        "HC1": np.eye(n) * n / (n - k),
        "HC2": np.diag(1 / one_minus_leverage),
        "HC3": np.diag(1 / one_minus_leverage**2),
        "HAC": (1 - abs(np.subtract.outer(range(n), range(n))) / 4).clip(0),
        "CR1": np.equal.outer(clusters, clusters) * 9 / 8 * (n - 1) / (n - k),
    }[covariance_type]
    return bread @ A.T @ (pair_weights * np.outer(residuals, residuals)) @ A @ bread


@given(st.integers(0, 10**6), st.sampled_from(COVARIANCE_TYPES), st.booleans(), st.booleans())
def test_ols_with_robust_covariance_uses_it_in_tests_and_intervals(
    seed, covariance_type, intercept, is_weighted
):
    X, y, weights, clusters = generate_data(seed)
    fit = pf.ols(
        X,
        y,
        intercept=intercept,
        weights=weights if is_weighted else None,
        **build_covariance_options(covariance_type, clusters),
    )
    A, sqrt_weights = (
        np.c_[np.ones((ROW_COUNT, int(intercept))), X],
        np.sqrt(weights) ** is_weighted,
    )
    V = compute_sandwich_covariance(
        covariance_type, A * sqrt_weights[:, None], y * sqrt_weights, clusters
    )
    df = 8 if covariance_type == "CR1" else ROW_COUNT - A.shape[1]
    assert_allclose(fit.covariance, V, rtol=1e-7, atol=1e-12)
    pvalues = 2 * stats.t.sf(abs(fit.coef) / np.sqrt(V.diagonal()), df)
    assert_allclose(fit.coefficients["pvalue"], pvalues, rtol=1e-6)
    for anova_type in 2, 3:
        assert_allclose(fit.anova(anova_type)["pvalue"][:3], pvalues[-3:], rtol=1e-6)
    f = fit.coef[-3:] @ np.linalg.solve(V[-3:, -3:], fit.coef[-3:]) / 3
    assert_allclose(
        [fit.f, fit.test([0, 1, 2]).f, fit.pvalue], [f, f, stats.f.sf(f, 3, df)], rtol=1e-6
    )
    half_widths = stats.t.isf(0.025, df) * np.sqrt(np.diag(A @ V @ A.T))
    assert_allclose(fit.predict_interval(X)[:, 1] - fit.fitted, half_widths, rtol=1e-6)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_ols_with_robust_covariance_after_add_drop_shift_or_save_equals_refit(
    covariance_type, tmp_path
):
    X, y, _, clusters = generate_data(0)
    fit, options = (
        pf.ols(X, y, **build_covariance_options(covariance_type, clusters)),
        build_covariance_options(covariance_type, clusters),
    )
    assert_allclose(pf.ols(X[:, :2], y, **options).add(X[:, 2]).stderr, fit.stderr)
    assert_allclose(fit.drop(0).covariance, pf.ols(X[:, 1:], y, **options).covariance)
    assert_allclose(pf.ols(X + 1e8, y, **options).stderr[1:], fit.stderr[1:], rtol=1e-6)
    assert_allclose(
        pf.ols(X[:, [0, 0, 1, 2]], y, **options).covariance[3:, 3:], fit.covariance[2:, 2:]
    )
    fit.save(tmp_path / "model.json")
    assert_allclose(pf.load(tmp_path / "model.json").predict_interval(X), fit.predict_interval(X))
    assert "not robust" in fit.anova().note
    assert "not robust" in pf.compare(fit.drop(0), fit).note


def test_ols_with_cluster_column_excludes_it_from_terms_and_drops_missing_labels():
    X, y, _, clusters = generate_data(0)
    table = pd.DataFrame(X, columns=list("abc")).assign(y=y, g=[None, *map(str, clusters[1:])])
    expected = pf.ols(X[1:], y[1:], clusters=clusters[1:]).stderr
    for arguments in (table, "y"), ("y ~ .", table):
        assert_allclose(pf.ols(*arguments, clusters="g", missing="drop").stderr, expected)
    with pytest.raises(ValueError, match=r"missing values.*clusters"):
        pf.ols(table, "y", clusters="g")


def test_fit_test_with_too_few_clusters_raises_value_error():
    X, y, _, clusters = generate_data(0)
    fit = pf.ols(X, y, clusters=clusters % 3)
    assert np.isnan(fit.f)
    with pytest.raises(ValueError, match="at least 4 clusters"):
        fit.test([0, 1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": np.zeros(ROW_COUNT)}, "one cluster"),
        (
            {"clusters": np.arange(ROW_COUNT) % 4, "cov": "HC1"},
            "clusters .* cannot be combined with cov",
        ),
        ({"cov": "hc3"}, "one of HC0"),
        ({"lags": 2}, 'lags=2 requires cov="HAC"'),
        ({"cov": "HAC", "lags": ROW_COUNT}, "from 0 to 59"),
        (
            {"cov": "HAC", "weights": 1.0 * (np.arange(ROW_COUNT) != 7)},
            'cov="HAC" requires consecutive rows, but row 7 ',
        ),
        (
            {"cov": "HAC", "frequencies": np.full(ROW_COUNT, 2)},
            'cov="HAC" .* cannot be combined with frequencies',
        ),
    ],
)
def test_ols_with_invalid_covariance_options_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        pf.ols(*generate_data(0)[:2], **options)


@given(st.integers(0, 10**6))
def test_fit_influence_measures_with_weights_equal_leave_one_out_refits(seed):
    X, y, weights, _ = generate_data(seed)
    fit, is_retained = (
        pf.ols(X, y, weights=weights),
        np.arange(ROW_COUNT) != (row := seed % ROW_COUNT),
    )
    leave_one_out_fit = pf.ols(X[is_retained], y[is_retained], weights=weights[is_retained])
    prediction_error = y[row] - leave_one_out_fit.predict(X[[row]])[0]
    assert_allclose(1 - fit.leverage[row], fit.residuals[row] / prediction_error, rtol=1e-6)
    indicator_fit = pf.ols(np.c_[X, ~is_retained], y, weights=weights)
    assert_allclose(fit.studentized_residuals[row], indicator_fit.coefficients["t"][-1], rtol=1e-6)
    squared_fitted_change = weights @ (fit.fitted - leave_one_out_fit.predict(X)) ** 2
    assert_allclose(fit.cooks_distance[row], squared_fitted_change / 4 / fit.rse**2, rtol=1e-6)


def test_fit_diagnostics_with_frequencies_equal_repeated_rows():
    X, y, _, clusters = generate_data(0)
    counts = clusters % 3 + 1
    rows, last_repeat_indices = np.repeat(np.arange(ROW_COUNT), counts), counts.cumsum() - 1
    fit = pf.ols(X, y, frequencies=counts, clusters=clusters)
    repeated_fit = pf.ols(X[rows], y[rows], clusters=clusters[rows])
    for name in "leverage", "studentized_residuals", "cooks_distance":
        assert_allclose(getattr(fit, name), getattr(repeated_fit, name)[last_repeat_indices])
    for name in "covariance", "durbin_watson", "standardized_coef":
        assert_allclose(getattr(fit, name), getattr(repeated_fit, name))
    assert_allclose(fit.breusch_pagan().f, repeated_fit.breusch_pagan().f)


def test_fit_diagnostics_with_large_means_equal_their_definitions():
    X, y, _, _ = generate_data(0)
    fit, R = pf.ols(X + 1e6, y, groups=["a", "a", "b"]), np.corrcoef(X.T)
    residuals = fit.residuals
    assert_allclose(fit.vif["gvif"], np.linalg.det(R[:2, :2]) / np.linalg.det(R))
    assert_allclose(fit.durbin_watson, np.sum(np.diff(residuals) ** 2) / (residuals @ residuals))
    assert_allclose(fit.breusch_pagan().f, pf.ols(X, residuals**2).f)
    assert_allclose(fit.standardized_coef[1:], pf.ols(stats.zscore(X), stats.zscore(y)).coef[1:])
    assert np.isinf(pf.ols(X[:, [0, 1, 0]], y).vif["gvif"]).tolist() == [True, False, True]


def test_fit_influence_measures_with_unit_leverage_omit_that_row():
    X, y, _, _ = generate_data(0)
    fit = pf.ols(np.c_[X, np.arange(ROW_COUNT) == 5], y)
    assert np.isnan(fit.cooks_distance).nonzero()[0].tolist() == [5]
    for kind in "qq", "influence":
        assert len(fit.plot(kind).lines[0].get_xdata()) == ROW_COUNT - 1
    plt.close("all")


def test_str_of_fit_with_strong_autocorrelation_reports_durbin_watson():
    X, y, _, _ = generate_data(0)
    assert "Durbin" not in str(pf.ols(X, y))
    assert "Durbin" not in str(pf.ols(X, y, frequencies=np.full(ROW_COUNT, 9)))
    assert "Durbin" in str(pf.ols(X, y.cumsum()))


def test_to_markdown_and_to_latex_with_markup_labels_escape_all_rows():
    table = pf.Table({"df_num": np.arange(100), "term": ["[a]|<b>_\\input{x}%"] * 100})
    markdown, latex = table.to_markdown().splitlines(), table.to_latex().splitlines()
    assert (len(markdown), len(latex)) == (102, 106)
    assert "df_num" in markdown[0]
    assert r"\[a\]\|\<b\>\_\\input{x}%" in markdown[2]
    assert r"{[}a]$|$$<$b$>$\_\textbackslash{}input\{x\}\%" in latex[4]
    assert [latex[i] for i in (1, 3, -2)] == [r"\toprule", r"\midrule", r"\bottomrule"]
