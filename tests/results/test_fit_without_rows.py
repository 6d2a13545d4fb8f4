import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.sklearn import StepwiseRegressor

ROW_COUNT = 120


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((ROW_COUNT, 3)), columns=["a", "b", "y"])
    table["group"] = rng.choice(["p", "q"], ROW_COUNT)
    table["y"] += table.a + table.b + 2 * (table.group == "p")
    return table


@pytest.fixture(scope="module", params=[True, False], ids=["intercept", "no_intercept"])
def fits(table, request):
    """The fit of an estimator, and the fit of its unpickled copy."""
    weights = np.linspace(1, 2, ROW_COUNT)
    estimator = StepwiseRegressor(intercept=request.param)
    estimator.fit(table.drop(columns="y"), table.y, sample_weight=weights)
    return estimator.selection_.fit, pickle.loads(pickle.dumps(estimator)).selection_.fit


@pytest.mark.parametrize(
    "expression",
    [
        "fit.covariance",
        "fit.standardized_coef",
        "[fit.f, fit.r2, fit.aic, fit.durbin_watson]",
        "fit.vif['gvif']",
        "fit.anova(3)['f']",
        "fit.test('a').f",
        "fit.drop('a').coef",
    ],
)
def test_unpickled_fit_with_summary_statistic_equals_original(fits, expression):
    expected, actual = (eval(expression, {"fit": fit}) for fit in fits)
    assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    "expression",
    [
        "fit.rows",
        "fit.residuals",
        "fit.leverage",
        "fit.cooks_distance",
        "fit.breusch_pagan()",
        "fit.test('a', cov='HC1')",
        "fit.add(np.arange(ROW_COUNT))",
        "pf.compare(fit.drop('a'), fit)",
    ],
)
def test_unpickled_fit_with_row_level_operation_raises_value_error(fits, expression):
    with pytest.raises(ValueError, match=r"requires the rows.*selection_"):
        eval(expression, globals() | {"fit": fits[1]})


def test_repr_of_unpickled_fit_after_drop_equals_original_without_calibrated_pvalue(fits):
    original_fit, unpickled_fit = fits
    expected = original_fit.drop("a")
    vars(expected)["coefficients"] = expected.coefficients[
        ["column", "coef", "stderr", "t", "pvalue"]
    ]
    assert repr(unpickled_fit.drop("a")) == repr(expected)


def test_anova_type_3_with_factor_interaction_and_no_rows_raises_value_error(table):
    fit = pf.ols("y ~ a * group", table)._copy_without_rows()
    with pytest.raises(ValueError, match="requires the rows"):
        fit.anova(3)


def test_r2_after_drop_with_absorbed_factor_and_no_rows_raises_value_error(table):
    fit = pf.ols(table, "y", absorb="group")._copy_without_rows().drop("a")
    with pytest.raises(ValueError, match="requires the rows"):
        _ = fit.r2
