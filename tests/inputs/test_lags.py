"""The formula function `lag` under times and groups, at fitting and at prediction."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf


@pytest.fixture
def series():
    x, noise = np.random.default_rng(0).standard_normal((2, 50))
    dates = pd.date_range("2020-01-01", periods=50)
    return pd.DataFrame({"x": x, "y": np.roll(x, 1) + noise, "date": dates})


@pytest.fixture
def panel():
    x, y = np.random.default_rng(0).standard_normal((2, 120))
    rows = np.arange(120)
    table = pd.DataFrame({"x": x, "y": y, "firm": (rows // 4).astype(str), "year": rows % 4})
    return table.assign(previous=table.groupby("firm").x.shift())


@pytest.mark.parametrize(
    ("expression", "compute_column"),
    [
        ("lag(x)", lambda x: x.shift()),
        ("lag(data=x, offset=-2)", lambda x: x.shift(-2)),
        ("lag(lag(x))", lambda x: x.shift(2)),
        ("lag(x > 0)", lambda x: np.sign(x).shift()),
        ("np.diff(x, prepend=np.nan)", lambda x: x.diff()),
        ("np.cumsum(x)", lambda x: x.cumsum()),
    ],
)
def test_ols_with_newest_first_dates_evaluates_formula_in_time_order(
    series, expression, compute_column
):
    expected = pf.ols(compute_column(series.x), series.y, missing="drop")
    table = series[::-1]
    for data, time in (table.set_index("date"), None), (pl.from_pandas(table), "date"):
        fit = pf.ols(f"y ~ {expression}", data, time=time, missing="drop")
        assert_allclose(fit.f, expected.f)


@pytest.mark.parametrize("by", ["firm", "'firm'", "`firm`", "C(firm)"])
@pytest.mark.parametrize("time", [None, "year"])
def test_lag_with_by_equals_grouped_shift(panel, by, time):
    options = {"absorb": "firm", "clusters": "firm", "missing": "drop"}
    table = panel.sample(frac=1, random_state=0) if time else panel
    fit = pf.ols(f"y ~ lag(x, 1, by={by})", table, time=time, **options)
    assert fit.n_obs == 90
    assert_allclose(fit.f, pf.ols("y ~ previous", panel, **options).f)


@pytest.mark.parametrize(
    "options",
    [
        {"clusters": "firm"},
        {"absorb": "firm"},
        {"correlation": pf.RandomIntercept("firm")},
        {"time": "year"},
    ],
)
def test_lag_on_panel_without_by_raises_value_error(panel, options):
    for formula in "y ~ lag(x)", "I(y - lag(y)) ~ x":
        with pytest.raises(ValueError, match="requires by"):
            pf.ols(formula, panel, missing="drop", **options)
    assert pf.ols("y ~ lag(x, by=None)", panel, missing="drop", **options).n_obs == 119


def test_lag_with_clusters_and_unique_times_without_by_drops_one_row(series):
    fit = pf.ols("y ~ lag(x)", series, time="date", clusters=np.arange(50) // 5, missing="drop")
    assert fit.n_obs == 49


def test_lag_with_skipped_period_is_missing_only_for_discrete_times(series):
    table = series.drop(10)
    for time in table.index.to_numpy(), table.date.dt.to_period("D"):
        fit = pf.ols("y ~ lag(x)", table, time=time, missing="drop")
        assert_array_equal(fit.rows, np.delete(np.arange(49), [0, 10]))
    fit = pf.ols("y ~ lag(x, 2)", table, time=table.index.to_numpy(), missing="drop")
    assert_allclose(
        fit.f,
        pf.ols(series.x.drop(10).reindex(range(50)).shift(2).drop(10), table.y, missing="drop").f,
    )
    assert pf.ols("y ~ lag(x)", table, time="date", missing="drop").n_obs == 48


def test_lag_with_repeated_time_in_group_raises_value_error(panel):
    panel.loc[5, "year"] = 0
    with pytest.raises(ValueError, match=r"rows 4 and 5 .* group '1'"):
        pf.ols("y ~ lag(x, by=firm)", panel, time="year", missing="drop")


def test_lag_with_missing_group_or_time_skips_that_row(panel):
    panel.loc[1, "firm"] = panel.loc[5, "year"] = None
    fit = pf.ols("y ~ lag(x, by=firm)", panel, time="year", missing="drop")
    assert fit.rows[:3].tolist() == [3, 7, 9]


def test_ols_with_panel_times_raises_only_for_order_dependent_functions(panel):
    with pytest.raises(ValueError, match="depends on the row order"):
        pf.ols("y ~ np.cumsum(x)", panel, time="year")
    formula = "y ~ np.select([x > 0], [x])"
    assert_allclose(pf.ols(formula, panel, time="year").f, pf.ols(formula, panel).f)


def test_predict_with_grouped_lag_equals_fitted_values_after_saving(panel, tmp_path):
    fit = pf.ols("y ~ x + lag(x, by=firm)", panel, time="year", missing="drop")
    expected = pf.ols("y ~ x + previous", panel, missing="drop").predict(panel)
    fit.save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 2
    for model in fit, pickle.loads(pickle.dumps(fit)), pf.load(tmp_path / "model.json"):
        assert_allclose(model.predict(panel[::-1]), expected[::-1])
        with pytest.raises(ValueError, match="requires column 'year'"):
            model.predict(panel.drop(columns="year"))


def test_predict_with_lag_term_dropped_and_no_time_column_returns_finite_values(panel, tmp_path):
    fit = pf.ols("y ~ x + lag(x, by=firm)", panel, time="year", missing="drop")
    fit.drop("lag(x, by=firm)").save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 1
    assert np.isfinite(pf.load(tmp_path / "model.json").predict({"x": 1.0})).all()


def test_predict_with_lag_fitted_on_date_index_requires_date_index(series):
    table = series.set_index("date")
    fit = pf.ols("y ~ lag(x)", table, missing="drop")
    assert_allclose(fit.predict(table[::-1])[::-1], [np.nan, *fit.fitted])
    with pytest.raises(ValueError, match="no date index"):
        fit.predict(series)


def test_predict_with_lag_fitted_without_time_uses_row_order(series):
    fit = pf.ols("y ~ lag(x)", series, missing="drop")
    assert_allclose(fit.predict(series), [np.nan, *fit.fitted])
