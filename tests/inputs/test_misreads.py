"""Tests of ambiguous inputs whose misinterpretation would give wrong results without an error."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import partialf as pf
from partialf.sklearn import StepwiseRegressor

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.uniform(1, 9, (40, 3)), columns=["x", "z", "y"]).assign(
    b=RNG.random(40) > 0.5,
    e=pd.Categorical(RNG.choice(["low", "mid", "high"], 40), ["low", "mid", "high"], ordered=True),
    v=np.where(np.arange(40) % 9, RNG.random(40), np.nan),
    id=pd.Series([2**60 + i % 3 for i in range(40)], dtype=object),
)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: [row for _, row in table.iterrows()],
        lambda table: list(table.itertuples(index=False)),
        pa.RecordBatch.from_pandas,
        xr.DataArray,
    ],
)
def test_predict_with_reordered_labelled_rows_matches_columns_by_label(convert):
    fit = pf.ols(TABLE[["x", "z"]], TABLE.y)
    assert_allclose(fit.predict(convert(TABLE[["z", "x"]])), fit.fitted)


def test_screen_with_missing_value_codes_in_covariates_raises_unless_na_values_is_set():
    genotypes = np.r_[-9, -99, np.arange(38) % 3]
    with pytest.raises(ValueError, match=r"na_values=\[-99, -9\]"):
        pf.screen(TABLE.x, TABLE.y, covariates=genotypes)
    screening = pf.screen(
        TABLE.x, TABLE.y, covariates=genotypes, na_values=["-9", -99, pd.NA], missing="drop"
    )
    assert_allclose(screening.f, pf.screen(TABLE.x[2:], TABLE.y[2:], covariates=genotypes[2:]).f)
    assert pf.screen(np.c_[TABLE.x, genotypes], TABLE.y, exclude=1).terms == [0]


@pytest.mark.parametrize(
    ("expression", "column"),
    [
        ("I(e >= 'mid')", TABLE.e != "low"),
        ("np.isin(e, 'mid', invert=True)", TABLE.e != "mid"),
        ("np.invert(b)", ~TABLE.b),
        ("C(id)", pd.Categorical(np.arange(40) % 3)),
        ("C(id.astype(str))", pd.Categorical(np.arange(40) % 3)),
    ],
)
def test_load_with_formula_expression_predicts_like_precomputed_column(
    expression, column, tmp_path
):
    pf.ols(f"y ~ {expression}", TABLE).save(tmp_path / "model.json")
    expected = pf.ols(pd.DataFrame({"column": column}), TABLE.y).fitted
    assert_allclose(pf.load(tmp_path / "model.json").predict(TABLE), expected)


def test_load_with_constrained_spline_predicts_fitted_values(tmp_path):
    fit = pf.ols("y ~ cr(x, df=4, constraints='center')", TABLE)
    fit.save(tmp_path / "model.json")
    assert_allclose(pf.load(tmp_path / "model.json").predict(TABLE), fit.fitted)


def test_ols_with_expression_that_imputes_missing_values_keeps_all_rows():
    fit = pf.ols("y ~ np.select([np.isnan(v)], [0], v)", TABLE)
    assert_allclose(fit.fitted, pf.ols(TABLE.v.fillna(0), TABLE.y).fitted)


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda: pf.ols("y ~ (x + 1)^2", TABLE), r"I\(\(x \+ 1\) \*\* 2\)"),
        (lambda: pf.ols("y ~ log(x) / z", TABLE), r"I\(log\(x\) / z\)"),
        (lambda: pf.ols("y ~ I(e > 'low')", TABLE).predict({"e": "top"}), "missing values"),
        (
            lambda: pf.ols(TABLE.x, TABLE.y, na_values={"x": -9}),
            "na_values must .* apply to all columns",
        ),
        (
            lambda: pf.ols({"x": ["low"] * 25 + list(map(str, range(15)))}, TABLE.y),
            "'low' in row 0",
        ),
        (
            lambda: pf.ols(TABLE.x, TABLE.y).add(pa.table(TABLE[["z"]].set_axis(TABLE.x.array))),
            "row labels",
        ),
        (lambda: StepwiseRegressor().fit(TABLE[["x"]], TABLE[["y"]][::-1]), "indexes of X and y"),
    ],
)
def test_ols_and_stepwise_regressor_with_ambiguous_input_raise_value_error(function, pattern):
    with pytest.raises(ValueError, match=pattern):
        function()
