from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.backends.base import ProductBackend, create_backend
from partialf.backends.filtering import ScaledColumns
from partialf.backends.integer import use_instruction_set
from partialf.backends.integer_filter import IntegerBackend, IntegerVectors
from partialf.kernels.instruction_sets import list_instruction_sets
from partialf.runtime.sizes import use_block_sizes
from partialf.sources.dense import DenseSource, MissingSpec
from partialf.sources.rows import RowSet
from tests.adversarial import (
    COLUMN_KINDS,
    GENOTYPE_KINDS,
    VECTOR_KINDS,
    create_packed_source,
    draw_integer_columns,
    draw_vectors,
    sample_boundary_sizes,
)
from tests.genotypes import draw_genotypes
from tests.oracle import SEEDS, SMALL_BLOCKS

SMALL_TILES = replace(SMALL_BLOCKS, tile_elements=2048, response_batch_size=64)


def assert_filter_is_exact(source, row_set, V, max_codes, quantile):
    """Compare the integer filter with float64, for a threshold that equals one correlation."""
    backend, constant = create_backend(source, row_set), row_set.unit_constant
    V = V * row_set.sqrt_weights
    for _ in range(2):
        V -= np.outer(V @ constant, constant)
    norms = np.linalg.norm(V, axis=1)
    norms[norms < 1e-9] = np.inf
    values = ProductBackend(source, row_set).read_whitened_columns(np.arange(source.shape[1]))
    indices = np.flatnonzero(values.any(axis=1))
    if not len(indices):
        return
    values = values[indices]
    scales = 1 / np.linalg.norm(values - np.outer(values @ constant, constant), axis=1)
    columns = ScaledColumns(indices, scales, (np.linalg.norm(values, axis=1) * scales).max())
    expected = values @ V.T * scales[:, None] / norms
    threshold = np.quantile(np.abs(expected), quantile, method="lower")
    vectors = IntegerVectors(backend, V, norms, max_codes)

    hits = vectors.filter_pairs(columns, slice(None), threshold)
    assert_allclose(hits.value, expected[hits.column, hits.vector], rtol=0, atol=1e-11)
    hit_counts = np.zeros(expected.shape, int)
    np.add.at(hit_counts, (hits.column, hits.vector), 1)
    assert_array_equal(hit_counts[np.abs(expected) >= threshold], 1)

    subset = np.arange(len(V))[::-2]
    largest_pairs, maxima = vectors.filter_pairs(columns, subset, None), np.zeros(len(subset))
    np.maximum.at(maxima, largest_pairs.vector, np.abs(largest_pairs.value))
    assert_allclose(maxima, np.abs(expected).max(axis=0)[subset], rtol=0, atol=1e-11)


@pytest.mark.parametrize("instruction_set", list_instruction_sets(), ids=repr)
@given(
    SEEDS,
    st.sampled_from(COLUMN_KINDS),
    st.sampled_from(VECTOR_KINDS),
    st.tuples(sample_boundary_sizes(4, 32, 256, 1024), sample_boundary_sizes(1, 6, 36, 60)),
    sample_boundary_sizes(1, 16, 64, 192),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from([[2], [2, 16, 32], [128]]),
)
def test_filter_pairs_with_adversarial_input_retains_every_hit_and_maximum(
    instruction_set, seed, column_kind, vector_kind, shape, vector_count, flags, max_codes
):
    rng, (is_weighted, is_resampled, is_packed, is_imputed) = np.random.default_rng(seed), flags
    X = draw_integer_columns(rng, column_kind, *shape)
    selection = rng.integers(len(X), size=len(X)) if is_resampled else None
    row_set = RowSet(len(X), selection, 10 ** rng.uniform(-2, 2, len(X)) if is_weighted else None)
    V = draw_vectors(rng, vector_kind, X[row_set.indices], vector_count)
    is_missing = is_imputed & (rng.random(shape) < 0.1)
    if is_packed and column_kind in GENOTYPE_KINDS:
        source = create_packed_source(np.where(is_missing, np.nan, X), rng.random(shape[1]) < 0.5)
    else:
        source = DenseSource([np.where(is_missing, np.nan, X) if is_imputed else X])
    if is_imputed:
        source = source.impute_missing(rng.uniform(-0.5, 2.5, shape[1]))
    with use_instruction_set(instruction_set), use_block_sizes(SMALL_TILES):
        assert_filter_is_exact(source.select_rows(row_set), row_set, V, max_codes, rng.random())


@pytest.mark.parametrize("column_kind", ["all_twos", "full_int8"])
def test_filter_pairs_with_a_million_rows_retains_every_hit_and_maximum(column_kind):
    rng = np.random.default_rng(0)
    X = draw_integer_columns(rng, column_kind, 10**6, 4)
    V = np.vstack([draw_vectors(rng, kind, X, 1) for kind in ("equal_magnitudes", "outlier")])
    assert_filter_is_exact(DenseSource([X]), RowSet(len(X)), V, [2, 16], 0.5)


@pytest.mark.parametrize(
    ("kind", "is_centred", "uses_integers"),
    [
        ("genotypes", True, True),
        ("float_genotypes", True, True),
        ("full_int8", True, True),
        ("normal", True, False),
        ("genotypes", False, False),
    ],
)
def test_prepare_vectors_selects_the_integer_filter_only_for_centred_small_integers(
    kind, is_centred, uses_integers
):
    rng = np.random.default_rng(0)
    X = {"normal": rng.standard_normal((200, 40)), "float_genotypes": draw_genotypes(rng, 200, 40)}
    X = X[kind] if kind in X else draw_integer_columns(rng, kind, 200, 40)
    backend = create_backend(DenseSource([X]), RowSet(200, is_centred=is_centred))
    with use_block_sizes(SMALL_TILES):
        vectors = backend.prepare_vectors(np.ones((9, 200)), np.ones(9), np.empty((0, 200)))
    assert isinstance(vectors, IntegerVectors) == uses_integers


@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_screen_hits_windows_and_permutations_with_integer_filter_equal_float32_filter(
    monkeypatch, dtype
):
    rng = np.random.default_rng(0)
    X, Z = draw_genotypes(rng, 130, 90).astype(dtype), rng.standard_normal((130, 2))
    Y = 0.5 * X[:, :20] + rng.standard_normal((130, 20))

    def compute_results():
        with use_block_sizes(SMALL_TILES):
            hits = pf.screen_hits(X, Y, 0.01, covariates=Z)
            windows = pf.screen_windows(X, Y[:, :2], [[0, 50], [30, 90]], 99, rng=0, covariates=Z)
            screening = pf.screen(X, Y[:, 0], covariates=Z, permutations=99, rng=0)
        return hits["term"], hits["f"], windows["window_pvalue"], screening.fwer_pvalue

    actual_results = compute_results()
    monkeypatch.setattr(IntegerBackend, "prepare_vectors", ProductBackend.prepare_vectors)
    for actual, expected in zip(actual_results, compute_results(), strict=True):
        assert_allclose(actual, expected, rtol=1e-9)


@given(
    SEEDS,
    st.tuples(sample_boundary_sizes(4, 32, 256), sample_boundary_sizes(33, 70)),
    st.sampled_from([np.int8, np.float64]),
    st.sampled_from("CF"),
    st.sampled_from([None, 3, 0.5, -2, 258, np.inf]),
    st.tuples(*[st.booleans()] * 3),
)
def test_compute_moments_with_dense_allele_counts_equals_generic_backend(
    seed, shape, dtype, order, other_value, flags
):
    rng, (has_missing, is_resampled, is_weighted) = np.random.default_rng(seed), flags
    X = np.nan_to_num(draw_genotypes(rng, *shape, 0.1 * has_missing), nan=-1).astype(dtype, order)
    if other_value is not None and (dtype == np.float64 or other_value in (3, -2)):
        X[-1, -2] = other_value
    selection = rng.integers(len(X), size=len(X)) if is_resampled else None
    row_set = RowSet(len(X), selection, rng.uniform(0.1, 2, len(X)) if is_weighted else None)
    source = DenseSource([X], None, MissingSpec((-1.0,))).select_rows(row_set)
    imputed_source, V = source.impute_missing(rng.random(shape[1])), rng.random((13, len(X)))
    with use_block_sizes(SMALL_BLOCKS), np.errstate(invalid="ignore"):
        actual = create_backend(imputed_source, row_set).compute_moments(V, True)
        expected = ProductBackend(imputed_source, row_set).compute_moments(V, True)
        observed = create_backend(source, row_set).compute_observed_moments(
            np.arange(shape[1] + 1), V
        )
        values = source.read_columns(slice(None), np.arange(shape[1]))
        whitened = np.where(np.isnan(values), 0, values - observed.shift[:, None])
    is_finite = np.isfinite(expected.squares)
    assert_array_equal(np.isfinite(actual.squares), is_finite)
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_allclose(actual_field[..., is_finite], expected_field[..., is_finite], atol=1e-11)
    expected_products = V * row_set.sqrt_weights @ whitened[is_finite].T
    assert_allclose(observed.cross[:, is_finite], expected_products, atol=1e-11)
    assert_array_equal(observed.rows, np.isnan(values).nonzero()[1])


def test_screen_hits_and_permutations_with_any_thread_count_return_identical_results():
    rng = np.random.default_rng(0)
    X = draw_genotypes(rng, 403, 1500).astype(np.int8)
    X[-1, 700] = 5  # Only the tasks that exclude this column can pack their columns.
    Y = 0.3 * X[:, :20] + rng.standard_normal((len(X), 20))

    def compute_results(threads):
        with use_block_sizes(SMALL_TILES):
            hits = pf.screen_hits(X, Y, 0.01, threads=threads)
            screening = pf.screen(X, Y[:, 0], permutations=49, rng=0, threads=threads)
        return hits["term"], hits["f"], screening.fwer_pvalue

    for actual, expected in zip(compute_results(1), compute_results(2), strict=True):
        assert_array_equal(actual, expected)
