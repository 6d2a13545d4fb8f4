import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import partialf as pf
from tests.oracle import SEEDS, apply_small_blocks


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def make_csr_with_duplicates(X):
    halved_matrix = sparse.csr_array(X / 2)
    return sparse.csr_array(
        (halved_matrix.data.repeat(2), halved_matrix.indices.repeat(2), halved_matrix.indptr * 2),
        X.shape,
    )


def make_mixed_dtype_columns(X):
    return {
        str(j): X[:, j].astype([float, "f4", "i2", "u1"][j // 5 % 4]) for j in range(X.shape[1])
    }


CONVERTERS = {
    "Fortran": np.asfortranarray,
    "read-only": make_read_only,
    "strided": lambda X: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "padded rows": lambda X: np.hstack([X, X])[:, : X.shape[1]],
    **{
        name: lambda X, name=name: X.astype(name)
        for name in ["f4", "f2", ">f8", "i1", "i8", "u2", "O"]
    },
    "lists": np.ndarray.tolist,
    "masked": np.ma.array,
    "pandas": pd.DataFrame,
    "mixed pandas": lambda X: pd.DataFrame(make_mixed_dtype_columns(X)),
    "nullable pandas": lambda X: pd.DataFrame(X).convert_dtypes(),
    "polars": lambda X: pl.DataFrame(make_mixed_dtype_columns(X)),
    "pyarrow": lambda X: pa.table(make_mixed_dtype_columns(X)),
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
    "coo": lambda X: sparse.coo_array(X.astype("i1")),
    "duplicate entries": make_csr_with_duplicates,
    "dask rows": lambda X: da.from_array(X, (13, -1)),
    "dask columns": lambda X: da.from_array(X, (-1, 6)),
    "dask tiles": lambda X: da.from_array(np.asfortranarray(X), (17, 9)),
}


@pytest.mark.parametrize("storage", CONVERTERS)
@settings(max_examples=max(settings().max_examples // 15, 6))
@given(SEEDS, st.booleans(), st.booleans(), st.booleans())
def test_public_functions_with_any_storage_equal_dense_results(
    storage, seed, use_small_blocks, is_weighted, is_grouped
):
    rng = np.random.default_rng(seed)
    X = (rng.integers(1, 9, (40, 16)) * (rng.random((40, 16)) < 0.5)).astype(float)
    X[:, 3], X[:, 9], X[:, 12] = 0, X[:, 2], X[:, 12] + 100
    Y = X[:, [1, 5, 12]] + rng.standard_normal((40, 3))
    y, options = Y.sum(axis=1), {"groups": np.arange(16) % 11 if is_grouped else range(16)}
    options["weights"] = rng.integers(0, 5, 40) if is_weighted else None
    covariate_options = {"covariates": [4, rng.standard_normal(40)], **options}

    def compute_results(X):
        screening = pf.screen(X, Y, permutations=9, rng=0, **covariate_options)
        selection = pf.stepwise(X, y, p_enter=0.2, **covariate_options)
        return [
            screening.f,
            screening.fwer_pvalue,
            np.log(screening.calibrated_pvalue).round(4),
            screening.status == "constant",
            pf.screen(X, y, missing="pairwise", **covariate_options).f,
            pf.screen_hits(X, Y, 0.1, **covariate_options)["f"],
            selection.steps["f"],
            selection.selected,
            selection.predict(X, covariate_options["covariates"]),
            pf.backward(X, y, **options).steps["f"],
            pf.ols(X, y, **options).coef,
        ]

    expected = compute_results(X)
    with apply_small_blocks(use_small_blocks), dask.config.set(scheduler="synchronous"):
        for actual, expected_values in zip(
            compute_results(CONVERTERS[storage](X)), expected, strict=True
        ):
            assert_allclose(actual, expected_values, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    "storage", ["Fortran", "strided", "f4", "pandas", "csr", "csc", "dask tiles"]
)
def test_screen_with_missing_values_in_any_storage_raises_unless_missing_is_drop(storage):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 5, (40, 12)).astype(float), rng.standard_normal(40)
    X[0, 7] = X[20, 2] = np.nan
    with pytest.raises(ValueError, match=r"column 2 \(1\), column 7 \(1\); 38 of 40"):
        pf.screen(CONVERTERS[storage](X), y)
    complete_rows_result = pf.screen(np.delete(X, [0, 20], 0), np.delete(y, [0, 20]))
    assert_allclose(pf.screen(CONVERTERS[storage](X), y, missing="drop").f, complete_rows_result.f)


@pytest.mark.large
def test_screen_with_unaligned_dataframe_column_equals_array(tmp_path):
    X = np.random.default_rng(0).standard_normal((3, 400_000)).astype(np.float32)
    (tmp_path / "x").write_bytes(b"?" + X[0].tobytes())
    unaligned_array = np.memmap(tmp_path / "x", np.float32, "r", offset=1)
    table = pd.DataFrame({"a": X[1], "b": unaligned_array, "c": X[2]}, copy=False)
    y = X.sum(axis=0) + np.arange(400_000) % 7
    assert_allclose(pf.screen(table, y).f, pf.screen(X[[1, 0, 2]].T, y).f, rtol=1e-9)


@pytest.mark.parametrize("function", [pf.screen, pf.ols, pf.stepwise, pf.backward])
@pytest.mark.parametrize("truncation", [np.s_[:-1], np.s_[:, :-1]])
def test_public_functions_with_wrong_dask_chunk_shape_raise_value_error(function, truncation):
    rng = np.random.default_rng(0)
    X = da.from_array(rng.standard_normal((40, 6)), (20, 3))
    with pytest.raises(ValueError, match=r"X must be real numbers of the declared shape \(20, 3\)"):
        function(
            X.map_blocks(lambda chunk: chunk[truncation], dtype=float), rng.standard_normal(40)
        )


@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("weights", [None, np.arange(9)])
@pytest.mark.parametrize("attribute", ["indices", "indptr"])
def test_screen_with_out_of_range_sparse_indices_raises_value_error(
    sparse_type, weights, attribute
):
    X = sparse_type(np.eye(9))
    getattr(X, attribute)[-1] = 10**8
    with pytest.raises(
        ValueError, match="indptr and indices of the sparse matrix X must be consistent"
    ):
        pf.screen(X, np.arange(9) ** 2, weights=weights)


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.bool_])
@pytest.mark.large
def test_screen_with_read_only_memmap_equals_array(tmp_path, dtype):
    rng = np.random.default_rng(0)
    X, y = (rng.random((300, 4000)) < 0.3).astype(dtype), rng.standard_normal(300)
    np.save(tmp_path / "X.npy", X)
    memory_map = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_allclose(
        pf.screen(memory_map, pd.Series(y).to_numpy()).f, pf.screen(X.astype(float), y).f
    )
