import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.dense import DenseSource
from partialf.sources.rows import RowSet
from tests.oracle import SEEDS, apply_small_blocks

LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda X: X.repeat(2, axis=1)[:, ::2]]


@given(
    SEEDS,
    st.tuples(st.integers(1, 110), st.integers(1, 70), st.integers(1, 15)),
    st.sampled_from(LAYOUTS),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_compute_moments_with_any_vector_count_equals_numpy_products(seed, sizes, layout, flags):
    (row_count, column_count, vector_count), (is_weighted, is_centred, use_small_blocks) = (
        sizes,
        flags,
    )
    rng = np.random.default_rng(seed)
    X, V = (
        rng.standard_normal((row_count, column_count)),
        rng.standard_normal((vector_count, row_count)),
    )
    row_set = RowSet(
        row_count, None, rng.uniform(0.5, 2, row_count) if is_weighted else None, None, is_centred
    )
    with apply_small_blocks(use_small_blocks):
        cross_products, squared_norms, shift, higher_moments = DesignMatrix.from_array(
            layout(X), row_set
        ).backend.compute_moments(V, seed % 2 == 1)
    powers = [row_set.weights @ (X - shift) ** power for power in (3, 4)]
    assert_allclose(higher_moments, np.array(powers)[: 2 * (seed % 2)], atol=1e-9)
    assert_array_equal(shift, X[row_set.anchor_row] * is_centred)
    whitened_X = (X - shift) * row_set.sqrt_weights[:, None]
    assert_allclose(cross_products, V @ whitened_X, atol=1e-12)
    assert_allclose(squared_norms, (whitened_X**2).sum(axis=0), rtol=1e-13)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint64, np.float32])
def test_compute_moments_with_any_dtype_and_partial_simd_vectors_equals_float64(dtype):
    rng = np.random.default_rng(0)
    X, V = rng.integers(-100, 100, (50, 45)).astype(dtype), rng.standard_normal((9, 50))
    cross_products, squared_norms, *_ = DesignMatrix.from_array(
        X, RowSet(50, is_centred=False)
    ).backend.compute_moments(V)
    assert_allclose(cross_products, V @ X.astype(float), rtol=1e-9)
    assert_allclose(squared_norms, (X.astype(float) ** 2).sum(axis=0), rtol=1e-13)


def test_dense_source_with_out_of_range_index_or_mixed_dtypes_raises_index_or_type_error():
    X = np.ones((5, 3))
    for invalid_call in [
        lambda: DesignMatrix.from_array(X, RowSet(6)),
        lambda: DesignMatrix.from_array(X, RowSet(2, np.array([0, 5]))).read_columns(np.array([0])),
        lambda: DesignMatrix.from_array(X, RowSet(5)).read_columns(np.array([3])),
        lambda: DesignMatrix.from_array(X, RowSet(5)).read_columns(np.array([-1])),
        lambda: DesignMatrix.from_array(X, RowSet(5)).backend.compute_moments(np.ones((1, 4))),
    ]:
        with pytest.raises(IndexError):
            invalid_call()
    with pytest.raises(TypeError, match="share a dtype"):
        DenseSource([X, X.astype(np.float32)])


@pytest.mark.parametrize("width", [2, 31, 33])
def test_compute_moments_on_view_ignores_adjacent_memory(width):
    rng = np.random.default_rng(0)
    base_array, V = np.full((60, 80), np.nan), rng.standard_normal((5, 60))
    X = base_array[:, 3 : 3 + width]
    X[:] = rng.standard_normal(X.shape)
    assert_allclose(
        DesignMatrix.from_array(X, RowSet(60)).backend.compute_moments(V).cross_products,
        V @ (X - X[0]),
        atol=1e-12,
    )
