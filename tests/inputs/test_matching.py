"""Tests of how the columns of new data are matched to model terms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.oracle import make_sparse_regression

X, Y = make_sparse_regression(40, 5)
X = np.abs(X)
TABLE = pd.DataFrame(X, columns=list("abcde")).assign(y=Y)


def test_predict_with_identically_named_series_keeps_terms_distinct():
    powers = [TABLE.c, TABLE.c**2]
    fit = pf.forward(TABLE[["a"]], TABLE.y, covariates=powers).fit
    assert_allclose(fit.predict(TABLE[["a"]], powers), fit.fitted)
    fit = pf.ols("y ~ log(c)", TABLE).add(powers[0]).add(powers[1])
    assert fit.terms == ["log(c)", "c (2)", "c (3)"]
    assert_allclose(fit.predict(TABLE, powers), fit.fitted)
    with pytest.raises(ValueError, match=r"requires column 'c \(2\)'.*in covariates"):
        fit.predict(TABLE)


def test_predict_with_covariate_table_matches_columns_by_label():
    selection = pf.forward(X[:, :1], Y, covariates=TABLE[["b", "c"]])
    for covariates in [TABLE[["c", "b"]], X[:, 1:3], TABLE]:
        assert_allclose(selection.predict(X[:, :1], covariates), selection.fit.fitted)
    with pytest.raises(ValueError, match="requires column 'b'"):
        selection.predict(X[:, :1], TABLE[["c", "a"]])


def test_predict_with_integer_column_labels_matches_by_label():
    years = pd.DataFrame(X[:, :3], columns=[2019, 2020, 2021])
    fit = pf.ols(years[[2019]], Y).add(years[[2021]])
    assert fit.terms == [2019, 2021]
    assert_allclose(fit.predict(years), fit.fitted)


def test_screen_and_ols_with_tuple_labels_equal_flat_labels():
    table = TABLE.set_axis(pd.MultiIndex.from_product([["x", "z"], range(3)]), axis=1)
    screening = pf.screen(table, ("z", 2), covariates=[("x", 1)])
    assert_allclose(screening.f, pf.screen(X, Y, covariates=[1]).f)
    assert pf.ols(table, ("z", 2)).test(("x", 1)) == pf.ols(TABLE, "y").test("b")


def test_predict_with_array_uses_input_column_order():
    fit = pf.ols("y ~ b + a", TABLE)
    assert_allclose(fit.predict(X[:, :2]), fit.fitted)
    selection = pf.forward(X, 3 * X[:, 4] + X[:, 0] + Y / 100, max_terms=2)
    with pytest.raises(ValueError, match="X has 2 columns"):
        selection.predict(X[:, [0, 4]])


@pytest.mark.parametrize("mapping_type", [dict, pd.Series])
def test_screen_with_groups_mapping_assigns_columns_by_label(mapping_type):
    groups = mapping_type({"c": "one", "a": "two", "b": "two"})
    screening = pf.screen(TABLE[["a", "b", "c"]], Y, groups=groups)
    assert (screening.terms, screening.df_num.tolist()) == (["two", "one"], [2, 1])


def test_predict_with_series_mapping_or_records_equals_fitted_values():
    table = TABLE.assign(g=list("pq") * 20)
    for fit in pf.ols("y ~ log(a) + b * g", table), pf.ols(table, "y"):
        for row in table.iloc[3], table.iloc[3].to_dict(), table[3:4].to_dict("records"):
            assert_allclose(fit.predict(row), fit.fitted[3:4])
        assert_allclose(fit.predict(table.to_dict("records")), fit.fitted)
        assert_allclose(fit.predict(table.to_dict("list")), fit.fitted)
        row = table.iloc[3].to_dict()
        for change, pattern in [
            ({"b": None}, "missing values.*'b'"),
            ({"b": np.inf}, "infinite value in column 'b'"),
            ({"b": "1.5x"}, "Column 'b' must be numeric"),
            ({"g": "new"}, "level 'new'"),
        ]:
            with pytest.raises(ValueError, match=pattern):
                fit.predict(row | change)
        with pytest.raises(ValueError, match="requires column 'a'"):
            fit.predict({"b": 1.0, "g": "p"})
    assert_allclose(pf.ols(X, Y).predict(pd.Series(X[3])), pf.ols(X, Y).fitted[3:4])
    assert_allclose(pf.ols(TABLE.a, Y).predict(TABLE.a), pf.ols(TABLE.a, Y).fitted)
    assert_allclose(pf.ols(TABLE.to_dict("records"), "y").coef, pf.ols(TABLE, "y").coef)


def test_predict_with_added_series_does_not_match_table_column_by_name_only():
    fit = pf.ols(TABLE[["a"]], TABLE.y).add(TABLE.c**2)
    for new_data in TABLE, TABLE[:5]:
        with pytest.raises(ValueError, match=r"requires column 'c'.*in covariates"):
            fit.predict(new_data)
    assert_allclose(fit.predict(TABLE[:5], TABLE.c[:5] ** 2), fit.fitted[:5])
    for added_input, row_count in (TABLE.c, 40), (TABLE[["c"]], 5):
        fit = pf.ols(TABLE[["a"]], TABLE.y).add(added_input)
        assert_allclose(fit.predict(TABLE[:row_count]), fit.fitted[:row_count])


def test_predict_after_array_fit_with_different_integer_labels_matches_by_position():
    selection = pf.forward(X, 3 * X[:, 3] + Y / 100, max_terms=1)
    assert_allclose(selection.predict(pd.DataFrame(X, columns=range(1, 6))), selection.fit.fitted)
    assert_allclose(selection.predict(pd.DataFrame(X)[[3, 0]]), selection.fit.fitted)


def test_ols_screen_and_forward_with_boolean_list_distinguish_column_mask_from_data():
    mask = [False, False, True, False, False]
    assert (
        pf.ols(X, Y, exclude=mask).terms == pf.ols(X, Y).drop(np.array(mask)).terms == [0, 1, 3, 4]
    )
    assert pf.ols(X, Y).test(mask) == pf.ols(X, Y).test(2)
    assert pf.forward(X, Y, start=mask, p_enter=0).selected == [2]
    assert pf.screen(X, Y, covariates=mask).terms == [0, 1, 3, 4]
    for data in [0, 1] * 20, [0.0, 1.0] * 20, [False, True] * 20:
        assert_allclose(
            pf.screen(X, Y, covariates=data).f, pf.screen(X, Y, covariates=np.array(data)).f
        )
    for options, pattern in [
        ({"exclude": [True, False]}, "one value per column in exclude, 5 in total; got 2"),
        ({"exclude": [0.0, 1.0]}, "Unknown column in exclude 0.0"),
        ({"weights": 1}, "constant or a position"),
        ({"frequencies": 2}, "constant or a position"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            pf.ols(X, Y, **options)
