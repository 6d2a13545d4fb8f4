import numpy as np
import pytest
from numpy.testing import assert_allclose

from partialf.inputs.design import Design
from partialf.linalg.summary import TriangularSummary
from partialf.options import Options
from tests.oracle import apply_small_blocks, make_sparse_regression


def assert_gram_matches(summary, columns):
    """Assert that RᵀR is the Gram matrix of the constant and the shifted `columns`."""
    shifted_values = np.column_stack([np.ones(len(columns[0])), *columns]) - summary.shifts
    assert not np.tril(summary.R, -1).any()
    assert_allclose(
        summary.R.T @ summary.R, shifted_values.T @ shifted_values, rtol=1e-11, atol=1e-10
    )


@pytest.mark.parametrize(("perturbation", "is_cholesky"), [(1.0, True), (1e-6, False)])
def test_from_problem_with_row_batches_reproduces_gram_matrix(perturbation, is_cholesky):
    X, y = make_sparse_regression(500, 6)
    X[:, 1] = X[:, 0] + perturbation * X[:, 1]
    with apply_small_blocks():
        summary = TriangularSummary.from_problem(Design(X, y, Options()).problem)
    assert (summary.inverse is not None) == is_cholesky
    assert_gram_matches(summary, [X, y])


def test_append_columns_with_independent_columns_reproduces_gram_matrix():
    X, y = make_sparse_regression(100, 6)
    problem = Design(X[:, :4], y, Options()).problem
    summary = TriangularSummary.from_problem(problem)
    extended_summary = summary.append_columns(problem.X, y, X[:, 4:].T.copy(), np.zeros(2))
    assert_gram_matches(extended_summary, [X[:, :4], y, X[:, 4:]])
    assert_allclose(extended_summary.inverse.T @ extended_summary.R, np.eye(8), atol=1e-12)


def test_append_columns_with_aliased_column_returns_none():
    X, y = make_sparse_regression(100, 6)
    problem = Design(X, y, Options()).problem
    summary = TriangularSummary.from_problem(problem)
    assert summary.append_columns(problem.X, y, X[:, :1].T.copy(), np.zeros(1)) is None


def test_shift_to_means_with_intercept_sets_shifts_to_column_means():
    X, y = make_sparse_regression(100, 6)
    summary = TriangularSummary.from_problem(Design(X, y, Options()).problem).shift_to_means()
    assert_allclose(summary.shifts[1:], [*X.mean(axis=0), y.mean()])
    assert_gram_matches(summary, [X, y])
