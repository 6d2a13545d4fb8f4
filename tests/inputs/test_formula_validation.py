"""Formula expressions that must be rejected, and similar expressions that must be accepted."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf


@pytest.fixture
def table():
    values = np.random.default_rng(0).standard_normal((200, 3))
    return pd.DataFrame(values, columns=list("yxz")).assign(g=list("pqrs") * 50)


@pytest.mark.parametrize(
    "term",
    [
        "np.isin(x, x[z > 0])",
        "np.isin(x, x[:50])",
        "np.isin(x, set(x[z > 0]))",
        "np.isin(x, np.array(list(x[z > 0])))",
        "np.isin(x, [x[z > 0]][0])",
        "np.isin(g, np.unique(g[x > 1])[:2])",
        "np.digitize(x, np.unique(x[z > 0]))",
        "np.digitize(x, sorted(x[z > 0]))",
        "np.digitize(x, np.quantile(x, np.linspace(0, 1, len(x) - 1)))",
        "np.interp(x, np.sort(x[z > 0]), z[z > 0])",
        "bs(x, knots=np.sort(x[z > 1.5]))",
    ],
)
def test_save_with_collection_of_training_values_raises_and_writes_no_file(table, term, tmp_path):
    fit = pf.ols(f"y ~ {term}", table)
    with pytest.raises(ValueError, match="saved") as error:
        fit.save(tmp_path / "model.json")
    assert term in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x[z > 0].mean())",
        "I(x / len(set(g)))",
        "np.isin(x, [x.min(), x.max()])",
        "np.digitize(x, np.arange(-1, 2))",
        "np.digitize(x, np.quantile(x[z > 0], [0.25, 0.5, 0.75]))",
        "np.digitize(x, np.unique(np.percentile(x, np.linspace(0, 100, 5)))[1:-1])",
        "np.digitize(x, np.linspace(x.min(), x.max(), 5))",
        "np.digitize(x, np.histogram_bin_edges(x, 4))",
        "bs(x, knots=np.quantile(x, [0.3, 0.6]))",
    ],
)
def test_load_with_summary_statistics_predicts_fitted_values(table, term, tmp_path):
    fit = pf.ols(f"y ~ {term}", table)
    fit.save(tmp_path / "model.json")
    for model in fit, pf.load(tmp_path / "model.json"):
        assert_allclose(model.predict(table[:5]), fit.fitted[:5])


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("log(y - 3) ~ x", r"log\(y - 3\).*log is undefined for -1.0 in row 0 .*affected: 2\)"),
        ("y ~ sqrt(5 - x)", r"sqrt is undefined for -1.0 in row 5 .*affected: 1\)"),
        ("y ~ center(np.arcsin(x))", "np.arcsin is undefined for 2.0 in row 1"),
        ("y ~ I((x - 2) ** 0.5)", "exponentiation is undefined for -1.0 and 0.5 in row 0"),
        ("y ~ I(z / z)", "division is undefined for 0.0 and 0.0 in row 1"),
        ("y ~ np.where(x > 1, log(x - 2.5), 0)", "log is undefined for -0.5 in row 1"),
    ],
)
def test_ols_with_domain_error_names_operation_value_and_row_in_error(
    six_row_table, formula, message, missing
):
    with pytest.raises(ValueError, match=message):
        pf.ols(formula, six_row_table, missing=missing)


def test_ols_with_undefined_rows_excluded_equals_fit_on_defined_rows(table):
    expected = pf.ols("log(y) ~ x", table[table.y > 0]).coef
    masked_fit = pf.ols(
        "np.where(y > 0, log(y), np.nan) ~ x", table[table.y > -0.5], missing="drop"
    )
    weighted_fit = pf.ols("log(y) ~ x", table, weights=(table.y > 0).astype(float))
    assert_allclose(masked_fit.coef, expected)
    assert_allclose(weighted_fit.coef, expected)


def test_ols_with_log_of_missing_value_raises_missing_values_error(six_row_table):
    with pytest.raises(ValueError, match=r"missing values.*log\(x\)"):
        pf.ols("y ~ log(x)", six_row_table.assign(x=six_row_table.x.mask(six_row_table.x == 2)))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("lag(x, k=2)", "lag: unknown keyword 'k'. Its parameters are data, offset"),
        ("lag(x, 1.5)", "offset must be an integer; got 1.5"),
        ("C(g, ref='p')", "C: unknown keyword 'ref'. Its parameters are data, contrasts, levels"),
        ("C(g, contr.sum, 2)", "C: too many positional arguments"),
        ("hashed(g, n=3)", "hashed: unknown keyword 'n'"),
        ("bs(x, dof=4)", "bs: unknown keyword 'dof'. Its parameters are x, df"),
        ("cr(x, degree=2)", "cr: unknown keyword 'degree'"),
        ("poly(x, 2.5)", "degree must be an integer; got 2.5"),
    ],
)
def test_ols_with_invalid_argument_names_function_and_parameter_in_error(table, term, message):
    with pytest.raises(ValueError, match=message):
        pf.ols(f"y ~ {term}", table)


@pytest.mark.parametrize(
    ("term", "row_count", "parameter"),
    [
        ("poly(x, 20000)", 30_000, "degree"),
        ("poly(x, degree=20000, raw=True)", 30_000, "degree"),
        ("bs(x, df=20000)", 30_000, "df"),
        ("bs(x, degree=20000)", 30_000, "degree"),
        ("bs(x, knots=np.linspace(0, 1, 20000))", 30_000, "knots"),
        ("cr(x, 20000)", 30_000, "df"),
        ("cs(x, df=20000)", 30_000, "df"),
        ("cc(x, df=20000)", 30_000, "df"),
        ("poly(x, 1000)", 600_000, "degree"),
    ],
)
def test_ols_with_oversized_basis_raises_before_allocating(term, row_count, parameter):
    data = dict(zip("xy", np.random.default_rng(0).random((2, row_count)), strict=True))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"limited to 1,000 columns.*Reduce .*{parameter}"):
            pf.ols(f"y ~ {term}", data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * 2**20
