"""Benchmarks of `screen` and `screen_hits`."""

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse
from sklearn.feature_selection import f_regression

import partialf as pf
from benchmarks.data import SEED, generate_correlated_data, generate_response
from benchmarks.peers import Peer, screen_with_numpy
from benchmarks.registry import Benchmark, register_benchmark

DEFAULT_SHAPE = (2000, 20_000)


def convert_to_genotypes(X):
    return np.digitize(X, [0, 1]).astype(np.int8)


def convert_to_pandas(X):
    return pd.DataFrame(X).add_prefix("x")


@register_benchmark("`screen`, int8", (2000, 50_000), converter=convert_to_genotypes, target=12)
@register_benchmark("`screen`, small", (100, 20), target=1, nearby_shapes=True)
@register_benchmark("`screen`, wide", (100, 500_000), target=6, nearby_shapes=True)
@register_benchmark("`screen`, tall", (200_000, 500), target=3, nearby_shapes=True)
@register_benchmark(
    "`screen`, float32", DEFAULT_SHAPE, converter=np.float32, target=10, nearby_shapes=True
)
@register_benchmark(
    "`screen`, Fortran order",
    DEFAULT_SHAPE,
    converter=np.asfortranarray,
    target=4,
    nearby_shapes=True,
)
@register_benchmark(
    "`screen`, pandas", DEFAULT_SHAPE, converter=convert_to_pandas, target=5, nearby_shapes=True
)
@register_benchmark("`screen`", DEFAULT_SHAPE, target=5, nearby_shapes=True)
def create_dense_benchmark(shape, target, converter=np.asarray):
    values, y = generate_correlated_data(*shape)
    X = converter(values)
    peer = Peer("`f_regression`", lambda: f_regression(X, y))
    # `y @ X` does not use BLAS for integers, so it does not measure their read time.
    float_matrix = None if converter is convert_to_genotypes else np.asarray(X)
    return Benchmark(lambda: pf.screen(X, y).pvalue, {peer: target}, float_matrix)


@register_benchmark("`screen`, 10 covariates", DEFAULT_SHAPE, nearby_shapes=True)
def create_covariate_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    Z = np.random.default_rng(9).standard_normal((shape[0], 10))
    peer = Peer("vectorised NumPy", lambda: screen_with_numpy(X, y, Z))
    return Benchmark(lambda: pf.screen(X, y, covariates=Z).pvalue, {peer: 2.5}, X)


@register_benchmark("`screen`, CSC, 0.5% nonzero", (20_000, 100_000), sparse_format="csc")
@register_benchmark("`screen`, CSR, 0.5% nonzero", (20_000, 100_000), sparse_format="csr")
def create_sparse_benchmark(shape, sparse_format):
    X = sparse.random_array(shape, density=0.005, format=sparse_format, rng=SEED)
    y = generate_response(X, 10)
    peer = Peer("`f_regression`", lambda: f_regression(X, y))
    return Benchmark(lambda: pf.screen(X, y).pvalue, {peer: 3})


@register_benchmark("`screen`, pairwise, 2% missing, 5 covariates", DEFAULT_SHAPE)
def create_pairwise_deletion_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    rng = np.random.default_rng(9)
    Z = rng.standard_normal((shape[0], 5))
    X_missing = np.where(rng.random(shape) < 0.02, np.nan, X)
    peer = Peer("partialf, no missing values", lambda: pf.screen(X, y, covariates=Z).pvalue)
    return Benchmark(
        lambda: pf.screen(X_missing, y, covariates=Z, missing="pairwise").pvalue, {peer: 0.2}, X
    )


@register_benchmark(
    "`screen`, 2% missing, mean imputation, int8",
    DEFAULT_SHAPE,
    converter=convert_to_genotypes,
    missing_code=-127,
)
@register_benchmark("`screen`, 2% missing, mean imputation", DEFAULT_SHAPE)
def create_imputation_benchmark(shape, converter=np.asarray, missing_code=None):
    values, y = generate_correlated_data(*shape)
    X = converter(values)
    is_missing = np.random.default_rng(9).random(shape) < 0.02
    X_missing = np.where(is_missing, missing_code or np.nan, X)
    peer = Peer("partialf, no missing values", lambda: pf.screen(X, y).pvalue)
    return Benchmark(
        lambda: pf.screen(X_missing, y, missing="mean", na_values=missing_code).pvalue, {peer: 0.5}
    )


@register_benchmark("`screen`, polars", DEFAULT_SHAPE)
def create_polars_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    table = pl.DataFrame({f"x{index}": column.copy() for index, column in enumerate(X.T)})
    peer = Peer("partialf, NumPy input", lambda: pf.screen(X, y).pvalue)
    return Benchmark(lambda: pf.screen(table, y).pvalue, {peer: 0.33})


@register_benchmark("`screen`, `y ~ .`", (500, 4000))
def create_formula_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    table = convert_to_pandas(X).assign(y=y)
    peer = Peer("partialf, no formula", lambda: pf.screen(table, "y").pvalue)
    return Benchmark(lambda: pf.screen("y ~ .", table).pvalue, {peer: 0.2})


@register_benchmark(
    "`screen`, calibrated: lognormal, 25% non-null",
    DEFAULT_SHAPE,
    converter=np.exp,
    loading=0.25,
    target=0.5,
)
@register_benchmark(
    "`screen`, calibrated: normal, 25% non-null", DEFAULT_SHAPE, loading=0.25, target=0.83
)
@register_benchmark(
    "`screen`, calibrated: lognormal noise", DEFAULT_SHAPE, converter=np.exp, target=0.5
)
@register_benchmark("`screen`, calibrated: normal noise", DEFAULT_SHAPE, target=0.83)
def create_calibration_benchmark(shape, target, converter=np.asarray, loading=0):
    X, _ = generate_correlated_data(*shape)
    y = np.random.default_rng(9).standard_normal(shape[0])
    X[:, ::4] += loading * y[:, None]
    X = converter(X)
    y = converter(y)
    peer = Peer("partialf, `calibrate=False`", lambda: pf.screen(X, y, calibrate=False).pvalue)
    return Benchmark(lambda: pf.screen(X, y).calibrated_pvalue, {peer: target})


def generate_multiple_responses(X, rng):
    """Return (Y, Z): 1,000 responses, of which 200 depend on X, and 10 covariates."""
    Z = rng.standard_normal((len(X), 10))
    Y = rng.standard_normal((len(X), 1000))
    Y[:, :200] += 0.4 * X[:, :200]
    return Y, Z


@register_benchmark("`screen_hits`, 1,000 responses, 10 covariates", (500, 20_000))
def create_multiple_response_benchmark(shape):
    X, _ = generate_correlated_data(*shape)
    Y, Z = generate_multiple_responses(X, np.random.default_rng(9))
    peer = Peer("`Y.T @ X`", lambda: Y.T @ X)
    return Benchmark(lambda: pf.screen_hits(X, Y, covariates=Z), {peer: 1.2}, X)


@register_benchmark("`screen`, 1,000 permutations", (500, 20_000))
def create_permutation_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    Y, _ = generate_multiple_responses(X, np.random.default_rng(9))
    peer = Peer("`Y.T @ X`", lambda: Y.T @ X)
    return Benchmark(lambda: pf.screen(X, y, permutations=1000, rng=0).fwer_pvalue, {peer: 1}, X)


@register_benchmark("`screen_hits`, 1% missing in 1,000 responses", (500, 20_000))
def create_missing_response_benchmark(shape):
    X, _ = generate_correlated_data(*shape)
    rng = np.random.default_rng(9)
    Y, Z = generate_multiple_responses(X, rng)
    Y_missing = np.where(rng.random(Y.shape) < 0.01, np.nan, Y)
    peer = Peer("partialf, no missing values", lambda: pf.screen_hits(X, Y, covariates=Z))
    return Benchmark(
        lambda: pf.screen_hits(X, Y_missing, covariates=Z, missing="pairwise"), {peer: 0.1}
    )
