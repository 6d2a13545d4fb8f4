import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from partialf.backends.base import ProductBackend, create_backend
from partialf.backends.integer import use_instruction_set
from partialf.kernels.instruction_sets import list_instruction_sets
from partialf.runtime.pool import ExecutionContext
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.sources.concatenated import ConcatenatedSource
from partialf.sources.rows import RowSet
from tests.adversarial import (
    GENOTYPE_KINDS,
    VECTOR_KINDS,
    EmulatedVnni,
    create_packed_source,
    draw_integer_columns,
    draw_vectors,
    sample_boundary_sizes,
)
from tests.oracle import SEEDS


@st.composite
def draw_packed_case(draw, missing_rates):
    """Return a source on a `RowSet`, that row set, and vectors of unit norm."""
    rng = np.random.default_rng(draw(SEEDS))
    sample_count = draw(sample_boundary_sizes(4, 32, 64, 2048, 4096))
    variant_count = draw(sample_boundary_sizes(1, 8, 16))
    X = draw_integer_columns(
        rng, draw(st.sampled_from(GENOTYPE_KINDS)), sample_count, variant_count
    )
    counts = np.where(rng.random(X.shape) < draw(st.sampled_from(missing_rates)), np.nan, X)
    selections = None, rng.permutation(sample_count)[1:], rng.integers(len(X), size=len(X))
    selection = selections[draw(st.integers(0, 2))]
    X = X if selection is None else X[selection]
    weights = 10 ** rng.uniform(-4, 4, len(X)) if draw(st.booleans()) else None
    row_set = RowSet(len(X), selection, weights, is_centred=draw(st.booleans()))
    vector_count = draw(sample_boundary_sizes(1, 4, 8, 12, 24))
    V = draw_vectors(rng, draw(st.sampled_from(VECTOR_KINDS)), X, vector_count) + 1e-3
    source = create_packed_source(counts, rng.random(variant_count) < 0.3).select_rows(row_set)
    return source, row_set, V / np.linalg.norm(V, axis=1, keepdims=True)


@given(draw_packed_case([0, 0.02, 0.6]))
def test_compute_moments_with_imputed_packed_genotypes_equals_generic_backend(case):
    source, row_set, V = case
    source = source.impute_missing(np.linspace(0, 2, source.shape[1]))
    backend, reference = create_backend(source, row_set), ProductBackend(source, row_set)
    actual, expected = backend.compute_moments(V, True), reference.compute_moments(V, True)
    tolerance = 1e-13 * row_set.constant_norm
    assert_allclose(actual.cross_products, expected.cross_products, rtol=0, atol=tolerance)
    assert_array_equal(actual.cross_products[:, expected.squares == 0], 0)
    assert_array_equal(actual.shifts, expected.shifts)
    assert_allclose(actual.squares, expected.squares, rtol=1e-12)
    assert_allclose(actual.higher_powers, expected.higher_powers, rtol=1e-12, atol=tolerance)
    columns = np.arange(source.shape[1])[::-2]
    with use_block_sizes(BlockSizes(min_simd_columns=0)):
        products = backend.multiply_columns(V, columns, np.full(len(columns), 0.5))
    assert_allclose(2 * products.T, expected.cross_products[:, columns], rtol=0, atol=tolerance)


@given(draw_packed_case([0, 0.02, 0.6, 1]), st.booleans())
def test_compute_observed_moments_with_packed_genotypes_equals_explicit_sums(case, is_concatenated):
    source, row_set, V = case
    if is_concatenated:
        source = ConcatenatedSource([source, source])
    backend, column_count = create_backend(source, row_set), source.shape[1]
    moments = backend.compute_observed_moments(np.arange(column_count + 1), V)
    values = source.read_columns(slice(None), np.arange(column_count))
    whitened = np.nan_to_num(values - moments.shift[:, None]) * row_set.sqrt_weights
    assert_allclose(moments.cross, V @ whitened.T, rtol=0, atol=1e-13 * row_set.constant_norm)
    assert_allclose(moments.squares, np.vecdot(whitened, whitened), rtol=1e-12)
    missing_rows = np.split(moments.rows, moments.counts.cumsum()[:-1])
    for rows, column in zip(missing_rows, values, strict=True):
        assert_array_equal(np.sort(rows), np.flatnonzero(np.isnan(column)))
    expected_sums = ProductBackend(source, row_set).compute_observed_sums()
    assert_allclose(backend.compute_observed_sums(), expected_sums, rtol=1e-12)


@pytest.mark.parametrize("kind", ["all_twos", "rare"])
def test_compute_moments_with_a_million_packed_rows_has_float64_accuracy(kind):
    rng, row_set = np.random.default_rng(0), RowSet(10**6)
    X = draw_integer_columns(rng, kind, row_set.size, 3)
    V = np.vstack((row_set.unit_constant, draw_vectors(rng, "outlier", X, 1)))
    moments = create_backend(create_packed_source(X), row_set).compute_moments(V)
    shifted = (X - X[0]).astype(np.longdouble)
    assert_allclose(moments.cross_products, (V @ shifted).astype(float), rtol=1e-11)
    assert_array_equal(moments.squares, (shifted**2).sum(axis=0))


@pytest.mark.parametrize("instruction_set", [*list_instruction_sets(), EmulatedVnni()], ids=repr)
@given(
    SEEDS,
    st.sampled_from(GENOTYPE_KINDS),
    st.sampled_from(VECTOR_KINDS),
    st.tuples(sample_boundary_sizes(2048, 2112, 2176, 4096), sample_boundary_sizes(1, 16)),
    st.sampled_from([0, 0.1]),
    st.sampled_from([0, 1, 300]),
)
def test_compute_moments_with_one_vector_in_limbs_has_float64_accuracy(
    instruction_set, seed, column_kind, vector_kind, shape, missing_rate, unused_count
):
    rng = np.random.default_rng(seed)
    X = draw_integer_columns(rng, column_kind, shape[0] + unused_count, shape[1])
    row_set = RowSet(shape[0], np.arange(shape[0]), is_centred=bool(seed % 2))
    source = create_packed_source(np.where(rng.random(X.shape) < missing_rate, np.nan, X))
    source = source.select_rows(row_set).impute_missing(rng.random(shape[1]))
    V = np.vstack((row_set.unit_constant, draw_vectors(rng, vector_kind, X[: shape[0]], 1)))
    V /= np.linalg.norm(V, axis=1, keepdims=True).clip(1)
    with use_instruction_set(instruction_set):
        actual = create_backend(source, row_set).compute_moments(V).cross_products
    values = ProductBackend(source, row_set).read_whitened_columns(np.arange(shape[1]))
    expected = (V.astype(np.longdouble) @ values.T).astype(float)
    assert_allclose(actual, expected, rtol=0, atol=2e-15 * row_set.constant_norm)


def test_compute_moments_with_any_thread_count_returns_identical_products():
    rng = np.random.default_rng(0)
    source = create_packed_source(draw_integer_columns(rng, "genotypes", 100, 700))
    V, products = rng.standard_normal((13, 100)), []
    for threads in 1, 2:
        with ExecutionContext(threads, 0):
            products.append(create_backend(source, RowSet(100)).compute_moments(V).cross_products)
    assert_array_equal(*products)
