from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from partialf.backends.integer import use_instruction_set
from partialf.kernels.instruction_sets import list_instruction_sets
from partialf.linalg.factorization import Factorization
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.screening.filters.integer_sums import IntegerColumns, IntegerPairSums
from partialf.sources.rows import RowSet
from tests.adversarial import (
    GENOTYPE_KINDS,
    VECTOR_KINDS,
    draw_integer_columns,
    draw_vectors,
    sample_boundary_sizes,
)
from tests.genotypes import draw_genotypes
from tests.oracle import SEEDS


@pytest.mark.parametrize("instruction_set", list_instruction_sets(), ids=repr)
@given(
    SEEDS,
    st.sampled_from(GENOTYPE_KINDS),
    st.sampled_from(VECTOR_KINDS),
    st.tuples(sample_boundary_sizes(8, 256, 4096), sample_boundary_sizes(1, 16, 48)),
    st.booleans(),
)
def test_compute_blocks_with_adversarial_input_stays_within_the_error_bounds(
    instruction_set, seed, column_kind, vector_kind, shape, is_centred
):
    rng, row_set = np.random.default_rng(seed), RowSet(shape[0], is_centred=is_centred)
    X = draw_integer_columns(rng, column_kind, *shape).astype(np.int8)
    y, covariate = draw_vectors(rng, vector_kind, X, 2) + 1e-3 * rng.random((2, len(X)))
    model = Factorization(y[None].copy(), np.zeros(1), 3)
    vectors = np.array([row_set.unit_constant, covariate][not is_centred :])
    model.add_columns(vectors, np.zeros(len(vectors)))
    values = X.T - rng.integers(3, size=(shape[1], 1), dtype=np.int8)
    columns = IntegerColumns(values, 1 / np.linalg.norm(values, axis=1).clip(1))
    A = values * columns.scales[:, None]
    sums = IntegerPairSums(row_set, model)
    with use_instruction_set(instruction_set):
        blocks = list(sums.compute_blocks(columns, columns))
    is_covered = np.tri(shape[1], dtype=bool)
    for rows, second_columns, actual in blocks:
        is_covered[rows, second_columns] = True
        a, b = A[rows], A[second_columns]
        scaled_b = row_set.constant_norm * b
        squares = a**2 @ scaled_b.T**2
        expected_counts = a @ b.T, squares, a**2 @ scaled_b.T, a @ (b * scaled_b).T
        assert_allclose(actual[[0, 1, 3, 4]], expected_counts, rtol=1e-12, atol=1e-13)
        residual_errors = actual[2] - a * model.residuals[0] @ scaled_b.T / model.norms[0]
        assert (np.abs(residual_errors) <= sums.residual_error * np.sqrt(squares) + 1e-14).all()
        basis_errors = actual[5:] - a * model.basis[:, None] @ scaled_b.T
        assert (np.abs(basis_errors) <= sums.relative_error * np.sqrt(squares) + 1e-14).all()
    assert is_covered.all()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("vector_kind", ["normal", "outlier", "adverse_rounding"])
def test_screen_pairs_with_genotypes_equals_the_float32_filter(monkeypatch, intercept, vector_kind):
    rng = np.random.default_rng(0)
    X, Z = draw_genotypes(rng, 301, 70), rng.standard_normal((301, 2))
    X[:, 3], X[:, 4], X[0, 65] = 2, X[:, 5], 0.5
    y = draw_vectors(rng, vector_kind, X, 1)[0]

    def find_hits():
        with use_block_sizes(replace(BlockSizes(), blas_block_length=40)):
            return pf.screen_pairs(X, y, 0.05, covariates=Z, intercept=intercept)

    actual = find_hits()
    monkeypatch.setattr(IntegerPairSums, "supports_rows", lambda _: False)
    expected = find_hits()
    assert len(actual) == len(expected) > 0
    assert_allclose(np.sort(actual["f"]), np.sort(expected["f"]), rtol=1e-9)
