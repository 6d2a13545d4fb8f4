import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.oracle import make_sparse_regression

parametrize_functions = pytest.mark.parametrize(
    "function", [pf.ols, pf.screen, pf.screen_hits, pf.stepwise, pf.backward, pf.best_subset]
)
parametrize_table_types = pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas]
)


@pytest.fixture
def table():
    X, y = make_sparse_regression(60, 5)
    return pd.DataFrame(X, columns=list("abcde")).assign(
        g=list("qpr") * 20, y=y + np.tile([0, 3, 6], 20)
    )


@parametrize_functions
def test_public_functions_with_invalid_data_raise_value_error_naming_the_input(function, table):
    X, y = table.drop(columns="y"), table.y
    for arguments, pattern in [
        (
            (table.assign(c=table.c.mask(table.index == 5)), "y"),
            r"column 'c' \(1\); 59 of 60 rows.*missing=",
        ),
        ((table.assign(g=table.g.mask(table.index < 2)), "y"), r"column 'g' \(2\)"),
        (
            (table.assign(c=table.c.mask(table.index == 5, np.inf)), "y"),
            "infinite value in column 'c', row 5",
        ),
        ((X, y.mask(y.index == 0)), "missing values.*the response"),
        ((table.assign(c=table.c * 1e200), "y"), "norm of column 'c' must be between"),
        ((table.assign(c=table.c * 1e-200), "y"), "norm of column 'c' must be between"),
        ((X, y[:50].to_numpy()), "60 rows but y has 50"),
        ((X, y[::-1]), "indexes of X and y must be equal"),
        ((X, np.full(60, 0.1)), "constant"),
        ((X[["a"]][:1], y[:1]), "Too few rows"),
        ((X[:0], y[:0]), "no rows"),
        ((table, "yy"), "Unknown response 'yy'. Did you mean 'y'"),
        ((table, ["g", "y"]), "'g' must be numeric"),
        ((X,), "y is required"),
        (
            (table.set_axis(list("aacdegy"), axis=1), "y"),
            "labels must be unique; got 2 columns named 'a'",
        ),
        ((np.ones((60, 2), complex), y), "real numbers"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            function(*arguments)
    for options, pattern in [
        ({"weights": -np.ones(60)}, "weights must be finite and non-negative"),
        ({"weights": np.zeros(60)}, "weights .* must be positive in at least one row"),
        ({"exclude": ["q"]}, "Unknown column in exclude"),
        ({"groups": [1, 2]}, "groups has 2 labels"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            function(table, "y", **options)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("function", [pf.screen, pf.forward, pf.f_regression])
@pytest.mark.large
def test_screen_forward_and_f_regression_with_non_finite_in_large_x_name_column_in_error(
    value, order, function
):
    X, y = make_sparse_regression(503, 3001)
    for row, column in [(0, 0), (502, 3000), (250, 1234)]:
        non_finite = np.array(X, order=order)
        non_finite[row, column] = value
        with pytest.raises(ValueError, match=f"column {column}"):
            function(non_finite, y)


@parametrize_table_types
def test_screen_with_numeric_id_or_date_text_raises_unless_categorical_or_excluded(table, convert):
    for values, pattern in [
        (["1", "2", "n/a"] * 20, "'n/a' in row 2"),
        (["1,5", "2,5"] * 30, "'1,5' in row 0"),
        ([f"id{i}" for i in range(60)], "identifier"),
        (["2020-01-01", "2020-01-02"] * 30, "dates"),
        (pd.date_range("2020", periods=60), "dates"),
    ]:
        with pytest.raises(ValueError, match=f"'k'.*{pattern}.*categorical"):
            pf.screen(convert(table.assign(k=values)), "y")
        assert pf.screen(convert(table.assign(k=values)), "y", exclude="k").terms == list("abcdeg")
    assert (
        pf.screen(convert(table.assign(k=pd.Categorical(["1", "2", "n/a"] * 20))), "y").df_num[-1]
        == 2
    )


@parametrize_table_types
def test_ols_with_missing_drop_or_level_equals_fit_on_preprocessed_table(table, convert):
    incomplete_table = table.assign(
        g=table.g.mask(table.index < 9), a=table.a.mask(table.index == 30)
    )
    drop_fit = pf.ols(convert(incomplete_table), "y", missing="drop")
    assert_allclose(drop_fit.coef, pf.ols(incomplete_table.dropna(), "y").coef)
    assert np.isnan(drop_fit.predict(convert(incomplete_table))).sum() == 10
    for data in [(convert(incomplete_table), "y"), ("y ~ .", convert(incomplete_table))]:
        level_fit = pf.ols(*data, missing="level")
        assert_allclose(
            level_fit.f, pf.ols(incomplete_table.fillna({"g": "missing"}).dropna(), "y").f
        )
        assert_allclose(
            level_fit.predict(convert(incomplete_table))[level_fit.rows], level_fit.fitted
        )
    with pytest.warns(UserWarning, match="Only 20 of 60") as warning_records:
        pf.ols(convert(table.assign(a=table.a.mask(table.index < 40))), "y", missing="drop")
    assert warning_records[0].filename == __file__
    with pytest.raises(ValueError, match="new data has missing values"):
        pf.ols(table, "y").predict(convert(incomplete_table))


@parametrize_table_types
@pytest.mark.parametrize("use_formula", [False, True])
def test_predict_with_reordered_table_matches_by_label_and_rejects_unseen_level_by_default(
    table, convert, use_formula
):
    fit = (
        pf.ols("y ~ a + g", convert(table))
        if use_formula
        else pf.ols(convert(table[["a", "g", "y"]]), "y")
    )
    assert fit.coefficients["column"].tolist() == ["Intercept", "a", "g[q]", "g[r]"]
    assert_allclose(fit.predict(convert(table[["g", "b", "a"]][:2])), fit.fitted[:2])
    new_data = convert(pd.DataFrame({"a": [0.0], "g": ["new"]}))
    with pytest.raises(ValueError, match="level 'new'"):
        fit.predict(new_data)
    assert np.isnan(fit.predict(new_data, unseen="nan")[0])
    assert_allclose(fit.predict(new_data, unseen="mean"), fit.coef[0] + fit.coef[2:].sum() / 3)
    with pytest.raises(ValueError, match="requires column 'a'"):
        fit.predict(convert(table[["g"]]))


def test_screen_with_weight_covariate_and_excluded_labels_omits_them_from_terms(table):
    table = table.assign(w=np.linspace(1, 2, 60), flag=table.index % 2 == 0)
    screening = pf.screen(table, "y", weights="w", covariates=["g", table.a**2], exclude=["e"])
    assert screening.terms == ["a", "b", "c", "d", "flag"]
    fit = pf.ols("y ~ g + I(a ** 2) + b", table, weights=table.w)
    assert_allclose(screening.f[1], fit.test("b").f)


def test_ols_screen_and_forward_results_after_input_mutation_are_unchanged():
    X, y = make_sparse_regression(40, 6)
    weights, original_inputs = np.linspace(1, 2, 40), (X.copy(), y.copy())
    outputs = [function(X, y, weights=weights) for function in (pf.ols, pf.screen, pf.forward)]
    expected = [
        repr(function(*original_inputs, weights=weights))
        for function in (pf.ols, pf.screen, pf.forward)
    ]
    fitted_values = pf.ols(*original_inputs, weights=weights).fitted
    expected_fit_repr = repr(pf.forward(*original_inputs, weights=weights).fit)
    assert_allclose(X, original_inputs[0], rtol=0)
    X[:], y[:], weights[:] = np.nan, np.nan, np.nan
    assert [repr(result) for result in outputs] == expected
    assert_allclose(outputs[0].fitted, fitted_values)
    assert repr(outputs[2].fit) == expected_fit_repr


def test_ols_with_nullable_int16_columns_keeps_full_rank():
    rng = np.random.default_rng(0)
    X = rng.integers(32_000, 32_300, (8100, 4)).astype(np.int16)
    X[:, 3] = X[:, 0] - X[:, 1] + X[:, 2]
    X[0, 3] += 1
    table = pl.DataFrame(X).with_columns(unused=pl.Series([None] + [1] * 8099, dtype=pl.Int16))
    y = rng.standard_normal(len(X))
    assert pf.ols(table, y, exclude="unused").df_model == pf.ols(X, y).df_model == 4
    incomplete_table = pl.DataFrame(X)
    incomplete_table[1, 0] = None
    assert pf.ols(incomplete_table, y, missing="drop").df_model == 4
