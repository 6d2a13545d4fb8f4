import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf

GROUPS = np.arange(150) // 10
GROUP_SDS = [300, 1e4, 1e6, 1e9]
each_correlation = pytest.mark.parametrize(
    "correlation",
    [pf.RandomIntercept(GROUPS), pf.Kinship(np.equal.outer(GROUPS, GROUPS).astype(float))],
    ids=["RandomIntercept", "Kinship"],
)


def simulate_groups(group_sd):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(150)
    return x, x + group_sd * rng.standard_normal(15)[GROUPS] + rng.standard_normal(150)


def subtract_group_means(values):
    return values - values.reshape(15, 10).mean(axis=1)[GROUPS]


@each_correlation
@pytest.mark.parametrize("group_sd", GROUP_SDS)
def test_ols_with_dominant_group_variance_equals_within_estimator(correlation, group_sd):
    x, y = simulate_groups(group_sd)
    within_x, within_y = subtract_group_means(x), subtract_group_means(y)
    slope = within_x @ within_y / (within_x @ within_x)
    variance = np.sum((within_y - slope * within_x) ** 2) / (150 - 15 - 1)
    fit = pf.ols(x[:, None], y, correlation=correlation)
    assert_allclose(fit.coef[1], slope, rtol=1e-3)
    assert_allclose(fit.stderr[1], np.sqrt(variance / (within_x @ within_x)), rtol=1e-3)


@each_correlation
@pytest.mark.parametrize("group_sd", GROUP_SDS)
def test_screen_on_group_level_column_equals_regression_on_group_means(correlation, group_sd):
    x, y = simulate_groups(group_sd)
    columns = np.random.default_rng(1).standard_normal((15, 3))
    expected = pf.screen(columns, (y - x).reshape(15, 10).mean(axis=1))
    result = pf.screen(columns[GROUPS], y, covariates=x[:, None], correlation=correlation)
    assert_allclose(result.coef, expected.coef, rtol=1e-3)


@each_correlation
@pytest.mark.parametrize("group_sd", GROUP_SDS)
def test_ols_with_collinear_group_level_columns_detects_aliasing(correlation, group_sd):
    x, y = simulate_groups(group_sd)
    first, second = np.random.default_rng(1).standard_normal((2, 15))[:, GROUPS]
    fit = pf.ols(np.c_[x, first, second, first + second], y, correlation=correlation)
    assert fit.df_resid == 150 - 4


@each_correlation
def test_ols_without_within_group_noise_returns_true_slope(correlation):
    x, _ = simulate_groups(1)
    fit = pf.ols(x[:, None], 2 * x + np.sin(GROUPS), correlation=correlation)
    assert_allclose(fit.coef[1], 2, rtol=1e-9)
