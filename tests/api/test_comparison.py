import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.oracle import compute_rss_and_rank, make_sparse_regression


def test_compare_with_three_models_equals_sequential_anova():
    X, y = make_sparse_regression(40, 6)
    fits = [pf.ols(X[:, :column_count], y) for column_count in (0, 2, 6)]
    table, anova = pf.compare(*fits), pf.ols(X, y, groups=list("aabbbb")).anova()
    for name in ["ss", "f", "pvalue"]:
        assert_allclose(table[name], [np.nan, *anova[name][:2]])
    assert_allclose(table["r2_change"][1:], np.diff([fit.r2 for fit in fits]))


def test_compare_with_nonempty_first_model_divides_r2_change_by_tss():
    X, y = make_sparse_regression(40, 6)
    table = pf.compare(pf.ols(X[:, :3], y), pf.ols(X, y))
    rss_reduction = compute_rss_and_rank(X[:, :3], y)[0] - compute_rss_and_rank(X, y)[0]
    assert_allclose(table["r2_change"][1], rss_reduction / np.square(y - y.mean()).sum())


def test_compare_with_nested_column_spaces_returns_partial_f(six_row_table):
    full_fit = pf.ols(
        np.c_[six_row_table.g, 1 - six_row_table.g, 3 * six_row_table.x],
        six_row_table.y,
        intercept=False,
    )
    table = pf.compare(pf.ols(six_row_table.x, six_row_table.y), full_fit)
    assert_allclose([table[name][1] for name in ["f", "df_num", "df_resid"]], [21 / 95, 1, 3])


def test_compare_with_small_rss_difference_keeps_relative_accuracy(six_row_table):
    reduced_fit, full_fit = (
        pf.ols("I(y + 1e-7 * z) ~ 1", six_row_table),
        pf.ols("I(y + 1e-7 * z) ~ z", six_row_table),
    )
    assert_allclose(pf.compare(reduced_fit, full_fit)["ss"][1], 1.5e-14, rtol=1e-6)


def test_compare_with_incompatible_models_raises_value_error(six_row_table):
    reduced_fit, incomplete_table = (
        pf.ols("y ~ g", six_row_table),
        six_row_table.assign(x=[1, 2, 3, 4, 5, np.nan]),
    )
    for full_fit, message in [
        (pf.ols("y ~ x + z", six_row_table), "not nested"),
        (pf.ols("y ~ 1", six_row_table), "out of order"),
        (pf.ols("y ~ g + x", incomplete_table, missing="drop"), "different rows"),
        (pf.ols("x ~ g + z", six_row_table), "different responses"),
        (pf.ols("y ~ g + z", six_row_table, weights="x"), "different weights"),
        (pf.ols("y ~ 0 + g + x + z", six_row_table), "not nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            pf.compare(reduced_fit, full_fit)
    full_fit = pf.ols("y ~ g + x", incomplete_table, missing="drop")
    assert_allclose(pf.compare(full_fit.drop("x"), full_fit)["f"][1], 96 / 47)
