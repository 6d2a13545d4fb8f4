"""Cross-validation and `resample` on time series, panels and groups."""

import numpy as np
import pandas as pd
import pytest

import partialf as pf
from partialf.sklearn import AveragedRegressor


def draw_walks(seed, column_count=30):
    """Return independent random walks (X, y) on 200 dates."""
    values = np.random.default_rng(seed).standard_normal((200, column_count + 1)).cumsum(axis=0)
    return pd.DataFrame(values[:, 1:], pd.date_range("2020", periods=200)), values[:, 0]


def draw_panel(seed):
    """Return (X, y, firms) of 40 firms × 8 periods, with persistent and independent columns."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((40, 8, 21)).cumsum(axis=1).reshape(320, 21)
    return values[:, 1:], values[:, 0], np.arange(40).repeat(8)


def select_significant(resampling):
    return set(resampling.table["term"][resampling.pvalue <= 0.05])


@pytest.mark.parametrize("seed", range(4))
def test_forward_with_cv_on_dated_random_walks_selects_at_most_one_term(seed):
    selection = pf.forward(*draw_walks(seed), criterion="cv")
    mse = selection.cv["mse"]
    assert len(selection.selected) <= 1
    assert 1 - mse.min() / mse[0] < 0.05


def test_forward_with_cv_on_dated_random_walks_selects_cointegrated_terms():
    X, _ = draw_walks(0)
    y = X[3] - X[7] + np.random.default_rng(1).standard_normal(200)
    assert set(pf.forward(X, y, criterion="cv").selected[:2]) == {3, 7}


def test_forward_with_cv_and_time_in_shuffled_rows_equals_sorted_rows():
    X, y = draw_walks(0)
    order = np.random.default_rng(0).permutation(200)
    shuffled_selection = pf.forward(X.to_numpy()[order], y[order], time=order, criterion="cv")
    np.testing.assert_allclose(
        shuffled_selection.cv["mse"], pf.forward(X, y, criterion="cv").cv["mse"]
    )


def test_averaged_regressor_on_dated_random_walks_selects_only_true_term():
    X, y = draw_walks(0, 10)
    X.columns = X.columns.map("x{}".format)
    assert not AveragedRegressor(20).fit(X, y).resampling_.terms
    y = X["x3"] + np.random.default_rng(1).standard_normal(200)
    assert AveragedRegressor(20).fit(X, y).resampling_.terms[0] == "x3"


def test_resample_on_dated_random_walks_controls_error_rate_and_detects_true_term():
    false_count = true_count = 0
    for seed in range(12):
        X, y = draw_walks(seed)
        null_result = pf.resample(X, y, splits=6, rng=0, p_enter=0.05, max_terms=3)
        false_count += bool(select_significant(null_result))
        true_count += 0 in select_significant(pf.resample(X, y + X[0], splits=6, rng=0))
    assert false_count <= 2
    assert true_count >= 11
    assert "time blocks with a gap of 8" in str(null_result)


@pytest.mark.parametrize("is_absorbed", [False, True])
def test_resample_with_clusters_controls_error_rate_and_detects_true_term(is_absorbed):
    false_count = true_count = 0
    for seed in range(10):
        X, y, firms = draw_panel(seed)
        options = {"clusters": firms, "absorb": firms if is_absorbed else None, "rng": 0}
        null_result = pf.resample(X, y, splits=6, p_enter=0.2, max_terms=3, **options)
        false_count += bool(select_significant(null_result))
        true_count += 0 in select_significant(pf.resample(X, y + 2 * X[:, 0], 6, **options))
    assert false_count <= 1
    assert true_count >= 9
    assert "entire groups" in str(null_result)


def test_forward_with_cv_and_absorbed_clusters_is_invariant_to_firm_effects():
    X, y, firms = draw_panel(0)
    y = y + X[:, 0]
    effects = 50 * np.random.default_rng(1).standard_normal(40)[firms]
    options = {"clusters": firms, "absorb": firms, "criterion": "cv", "max_terms": 3, "rng": 0}
    np.testing.assert_allclose(
        pf.forward(X, y + effects, **options).cv["mse"], pf.forward(X, y, **options).cv["mse"]
    )


def test_resample_with_absorbed_clusters_predicts_firm_effects():
    X, y, firms = draw_panel(0)
    table = pd.DataFrame(X).add_prefix("x").assign(firm=firms)
    y = y + X[:, 0] + 50 * np.random.default_rng(1).standard_normal(40)[firms]
    resampling = pf.resample(table, y, splits=6, clusters="firm", absorb="firm", rng=0)
    residuals = y - resampling.predict(table)
    np.testing.assert_allclose(np.bincount(firms, residuals), 0, atol=1e-8)


@pytest.mark.parametrize("covariance", ["HC3", "HAC", "clusters", "absorb"])
def test_resample_with_sandwich_on_one_split_equals_robust_ols(covariance):
    X, y, firms = draw_panel(0)
    X = X[:, :1]

    def build_options(rows):
        if covariance in ("HC3", "HAC"):
            return {"cov": covariance, "lags": 3 if covariance == "HAC" else None}
        return {"clusters": firms[rows], "absorb": firms[rows] if covariance == "absorb" else None}

    train, test = np.split(np.arange(320), 2)
    slope = pf.ols(X[test], y[test], **build_options(test)).coefficients["coef"][-1]
    y = y - 0.9 * slope * X[:, 0]
    resampling = pf.resample(X, y, cv=[(train, test)], p_enter=1, **build_options(slice(None)))
    expected = pf.ols(X[test], y[test], **build_options(test)).pvalue
    assert expected > 0.1  # Smaller p-values are calibrated.
    np.testing.assert_allclose(resampling.pvalue, expected)
