"""Rounding in exported tables, and the coefficient table with confidence intervals."""

import re

import numpy as np
import pytest
from scipy import stats

import partialf as pf
from partialf.errors import ParameterError
from tests.oracle import make_sparse_regression

TABLE = pf.Table(
    {
        "coef": [-0.0123456789],
        "ss": [1234.56789],
        "df": [1234.0],
        "pvalue": [0.0],
        "log10_pvalue": [-400.0001],
    }
)


@pytest.mark.parametrize("method", [TABLE.to_markdown, TABLE.to_latex], ids=["markdown", "latex"])
@pytest.mark.parametrize(
    ("digits", "expected"),
    [
        (None, "-0.0123457 1234.57 1234 1e-400 -400"),
        (2, "-0.012 1200 1234 1e-400 -400"),
        (8, "-0.012345679 1234.5679 1234 9.9976977e-401 -400.0001"),
    ],
)
def test_table_export_with_digits_rounds_nonintegers_to_significant_digits(
    method, digits, expected
):
    (row,) = [line for line in method(digits=digits).splitlines() if "1234" in line]
    assert re.findall(r"[-\d.e]+", row) == expected.split()


@pytest.mark.parametrize("digits", [0, -1, 2.5])
def test_to_markdown_with_invalid_digits_raises_parameter_error(digits):
    with pytest.raises(ParameterError, match="digits must be a positive integer"):
        TABLE.to_markdown(digits=digits)


@pytest.mark.parametrize("cov", [None, "HC1"])
def test_tabulate_coefficients_with_level_appends_t_intervals(cov):
    fit = pf.ols(*make_sparse_regression(40, 6), cov=cov)
    table = fit.tabulate_coefficients(level=0.9)
    assert table.columns == [*fit.coefficients.columns, "lower", "upper"]
    expected = stats.t.interval(0.9, fit.df_resid, fit.coef, fit.stderr)
    np.testing.assert_allclose([table["lower"], table["upper"]], expected, rtol=1e-10)


def test_tabulate_coefficients_with_percentage_level_raises_parameter_error():
    with pytest.raises(ParameterError, match="level must be between 0 and 1"):
        pf.ols(*make_sparse_regression(40, 6)).tabulate_coefficients(95)
