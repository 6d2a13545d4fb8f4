import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import partialf as pf
from tests.oracle import SEEDS, apply_small_blocks


def encode_missing_values(X, dtype=np.int8):
    return np.nan_to_num(X, nan=-127).astype(dtype)


def mask_missing_values(X):
    return np.ma.array(np.nan_to_num(X, nan=50).astype(np.int8), mask=np.isnan(X))


# Maps each storage format to (converter for genotypes with NaN, required `na_values`).
STORAGE_FORMATS = {
    "NaN": (np.asarray, None),
    "Fortran": (np.asfortranarray, None),
    "strided": (lambda X: X.repeat(2, 1)[:, ::2], None),
    "code": (encode_missing_values, -127),
    "Fortran code": (lambda X: np.asfortranarray(encode_missing_values(X, np.float32)), -127),
    "two codes": (lambda X: np.where(np.isnan(X), [-9, -99] * (X.shape[1] // 2), X), [-9, -99]),
    "masked": (mask_missing_values, None),
    "masked rows": (lambda X: list(mask_missing_values(X)), None),
    "pandas": (lambda X: pd.DataFrame(encode_missing_values(X)), -127),
    "nullable": (lambda X: pd.DataFrame(X).astype("Int8"), None),
    "text": (lambda X: pd.DataFrame(X).astype(object).fillna(".").astype(str), "."),
    "sparse pandas": (lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)), None),
    "polars": (lambda X: pl.DataFrame(encode_missing_values(X)), -127),
    "csr": (sparse.csr_array, None),
    "csc code": (lambda X: sparse.csc_array(encode_missing_values(X)), -127),
    "dask code": (lambda X: da.from_array(encode_missing_values(X), (25, 5)), -127),
    "dask masked": (lambda X: da.from_array(mask_missing_values(X), (25, 5)), None),
    "dask sparse": (lambda X: da.from_array(X, (25, 5)).map_blocks(sparse.csr_array), None),
}


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
@settings(max_examples=max(settings().max_examples // 15, 4))
@given(SEEDS, st.booleans(), st.booleans())
def test_ols_screen_and_stepwise_with_missing_values_in_any_storage_apply_missing_policy(
    storage, seed, use_small_blocks, is_weighted
):
    rng, (convert, na_values) = np.random.default_rng(seed), STORAGE_FORMATS[storage]
    X = rng.integers(0, 3, (60, 12)).astype(float)
    y = 2 * X[:, 1] - X[:, 7] + rng.standard_normal(60)
    X[rng.random(X.shape) < 0.02], X[0, 1], y[3] = np.nan, np.nan, np.nan
    counts = rng.integers(0, 4, 60) + (np.arange(60) == 0) if is_weighted else np.ones(60, int)
    rows = np.flatnonzero(~np.isnan(y)).repeat(counts[~np.isnan(y)])
    imputed_data = np.where(np.isnan(X), np.nanmean(X[rows], axis=0), X)

    def compute_results(X, y, new_data, **options):
        covariates = np.cos(np.nan_to_num(y))
        screening = pf.screen(X, y, covariates=covariates, **options)
        selection = pf.stepwise(X, y, **options)
        return (
            screening.f,
            selection.steps["f"],
            selection.predict(new_data),
            pf.ols(X, y, **options).coef,
        )

    input_options = {"na_values": na_values, "frequencies": counts if is_weighted else None}
    with apply_small_blocks(use_small_blocks), dask.config.set(scheduler="synchronous"):
        data = convert(X)
        actual = compute_results(data, y, data, missing="mean", **input_options)
        for actual_values, expected_values in zip(
            actual, compute_results(imputed_data[rows], y[rows], imputed_data), strict=True
        ):
            assert_allclose(actual_values, expected_values, rtol=1e-8, atol=1e-10)
        for missing in "drop", "pairwise":
            expected = pf.screen(X[rows], y[rows], missing=missing).f
            assert_allclose(
                pf.screen(data, y, missing=missing, **input_options).f,
                expected,
                rtol=1e-8,
                atol=1e-10,
            )
        with pytest.raises(ValueError, match=r'missing values.*"pairwise".*"mean"'):
            pf.screen(data, np.nan_to_num(y), **input_options)


def test_ols_with_formula_and_missing_mean_imputes_inputs_and_adds_missing_level():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(1, 2, (50, 3)), columns=list("yab")).assign(
        g=list("pq") * 25, k=[1, 1, 2, 3, 3] * 10
    )
    table = table.mask(rng.random(table.shape) < 0.15).assign(empty=np.nan)
    means = table[["a", "b"]][table.y.notna()].mean().to_dict()
    imputed_data, formula = (
        table.fillna({**means, "g": "z", "k": 9}),
        "y ~ a * g + log(b) + a:b + C(k)",
    )
    fit, expected = (
        pf.ols(formula, table, missing="mean"),
        pf.ols(formula, imputed_data, missing="drop"),
    )
    assert_allclose(fit.coef, expected.coef)
    assert_allclose(fit.predict(table), expected.predict(imputed_data))
    assert_allclose(
        fit.predict({"a": None, "b": 1.5, "g": "p", "k": 1}),
        expected.predict({**means, "b": 1.5, "g": "p", "k": 1}),
    )
    assert pf.screen(table, "y", missing="mean").status[-1] == "constant"
    extended_fit = pf.ols("y ~ a", table, missing="mean").add(table[["b"]])
    assert_allclose(
        extended_fit.predict(table),
        pf.ols("y ~ a + b", imputed_data, missing="drop").predict(imputed_data),
    )
    with pytest.raises(ValueError, match="infinite value in column 'a'"):
        pf.ols(table.assign(a=table.a.fillna(np.inf)), "y", missing="mean")


@pytest.mark.parametrize("missing_code", [-127, -9])
@pytest.mark.parametrize(
    "convert",
    [
        np.int8,
        np.float64,
        lambda x: pd.DataFrame({"snp": np.int8(x)}),
        lambda x: sparse.csc_array(np.c_[x]),
        lambda x: da.from_array(np.c_[x]),
    ],
)
def test_ols_with_missing_code_in_genotypes_requires_na_values(
    six_row_table, missing_code, convert
):
    X = convert([0, 1, missing_code, 1, 2, 2])
    with pytest.raises(ValueError, match=f"na_values={missing_code}"):
        pf.ols(X, six_row_table.y)
    assert_allclose(pf.ols(X, six_row_table.y, na_values=missing_code, missing="drop").f, 7.5)
    assert pf.ols(X, six_row_table.y, na_values=[]).n_obs == 6


@pytest.mark.parametrize("order", "CF")
@pytest.mark.large
def test_screen_with_one_missing_code_in_large_genotype_array_names_column_in_error(order):
    X = np.random.default_rng(0).integers(0, 3, (1000, 9000), np.int8).copy(order)
    X[777, 4321] = -127
    with pytest.raises(ValueError, match=r"column 4321 contains -127.*in \{0, 1, 2\}"):
        pf.screen(X, np.arange(1000))


@pytest.mark.parametrize("missing_code", [".", "NA", "#N/A", "?"])
def test_ols_with_numeric_text_and_many_missing_codes_requires_na_values(
    six_row_table, missing_code
):
    table = six_row_table[["y"]].assign(
        x=["1.5", missing_code, missing_code, "2.25", missing_code, "4"]
    )
    with pytest.raises(ValueError, match=r"'x' is text but mostly numbers.*na_values"):
        pf.ols(table, "y", missing="drop")
    assert_allclose(pf.ols(table, "y", missing="drop", na_values=missing_code).f, 87.48)


@pytest.mark.parametrize("storage", ["code", "masked", "Fortran", "sparse pandas"])
@pytest.mark.large
def test_screen_with_mean_imputation_does_not_copy_x(storage):
    rng, (convert, na_values) = np.random.default_rng(0), STORAGE_FORMATS[storage]
    X = np.where(rng.random((8000, 1500)) < 0.002, np.nan, rng.random((8000, 1500)) < 0.005)
    data, y = convert(X), rng.standard_normal(8000)
    pf.screen(data, y, missing="mean", na_values=na_values)
    tracemalloc.start()
    pf.screen(data, y, missing="mean", na_values=na_values)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.8 * X.size


def test_ols_with_dok_longdouble_int128_or_indexed_arrow_input_equals_array(six_row_table):
    X = six_row_table[["x", "z"]].to_numpy()
    int128_table = pl.DataFrame(X).cast(pl.Int128)
    shuffled_table = pa.Table.from_pandas(six_row_table[["x", "z"]].set_axis([5, 3, 4, 0, 1, 2]))
    for data in (
        sparse.dok_array(X),
        sparse.csr_array(X.astype(np.longdouble)),
        int128_table,
        shuffled_table,
    ):
        fit = pf.ols(data, six_row_table.y.to_numpy())
        assert_allclose(fit.coef, pf.ols(X, six_row_table.y).coef)
        assert_allclose(fit.predict(data), fit.fitted)


def test_ols_with_xarray_inputs_requires_equal_row_coordinates(six_row_table):

    X = xarray.DataArray(
        six_row_table[["x"]].to_numpy(), {"plot": list("abcdef")}, ["plot", "column"]
    )
    y = xarray.DataArray(six_row_table.y.to_numpy(), {"plot": list("abcdef")}, "plot")
    assert_allclose(pf.ols(X, y).f, 252 / 17)
    with pytest.raises(ValueError, match="indexes of X and y must be equal"):
        pf.ols(X, y[::-1])
