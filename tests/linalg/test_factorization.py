import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg

from partialf.inputs.design import Design
from partialf.linalg.coordinates import compute_triangular_coordinates
from partialf.linalg.model import Model
from partialf.options import Options
from tests.oracle import SEEDS, apply_small_blocks, make_sparse_regression


def build_model(X, y, terms, allows_additions=True):
    problem = Design(X, y, Options()).problem
    return Model(
        compute_triangular_coordinates(problem),
        problem.terms,
        True,
        np.array(terms, int),
        allows_additions,
    )


def assert_matches_qr(model, X, y, tolerance):
    """Assert that the RSS and the drop tests equal those from SciPy's QR."""
    columns = sorted(model.term_indices)
    Q, R = linalg.qr(X[:, columns] - X[:, columns].mean(axis=0), mode="economic")
    T = linalg.inv(R)
    centred_y = y - y.mean()
    effects = np.abs(T @ Q.T @ centred_y) / np.linalg.norm(T, axis=1)
    assert_allclose(model.test_drops().effect, effects, atol=tolerance)
    assert_allclose(model.rss, np.sum((centred_y - Q @ (Q.T @ centred_y)) ** 2), rtol=tolerance)


@given(SEEDS, st.lists(st.integers(0, 11), min_size=1, max_size=60))
def test_model_after_random_additions_and_removals_equals_scipy_qr(seed, toggled_terms):
    X, y = make_sparse_regression(20, 12, seed=seed)
    model = build_model(X, y, [])
    for column in toggled_terms:
        (model.drop_term if column in model.term_indices else model.add_term)(column)
    factorization = model.factorization
    rank = model.rank
    assert_allclose(factorization.basis @ factorization.basis.T, np.eye(rank), atol=1e-12)
    assert_allclose(
        factorization.inverse.T @ factorization.R[:rank, :rank], np.eye(rank), atol=1e-11
    )
    assert_matches_qr(model, X, y, 1e-10)


@pytest.mark.parametrize(("perturbation", "tolerance"), [(1, 1e-9), (1e-2, 1e-8), (1e-6, 1e-7)])
def test_drop_term_with_collinear_columns_equals_scipy_qr_at_each_step(perturbation, tolerance):
    X, y = make_sparse_regression(200, 80)
    X[:, 1::2] = X[:, ::2] + perturbation * X[:, 1::2]
    model = build_model(X, y, range(80), allows_additions=False)
    for term in np.random.default_rng(0).permutation(80)[:-1].tolist():
        model.drop_term(term)
        assert_matches_qr(model, X, y, tolerance)
    assert_matches_qr(model, X, y, 1e-9)


@given(SEEDS)
def test_model_with_aliased_columns_by_householder_equals_gram_schmidt(seed):
    rng = np.random.default_rng(seed)
    X, y = make_sparse_regression(30, 14, seed=seed)
    for target, first_column, second_column in rng.integers(14, size=(4, 3)):
        X[:, target] = (
            X[:, first_column] * rng.integers(2) + X[:, second_column] * rng.integers(2) + 1
        )
    gram_schmidt = build_model(X, y, range(14))
    with apply_small_blocks():
        householder = build_model(X, y, range(14))
    assert householder.aliased_columns.tolist() == gram_schmidt.aliased_columns.tolist()
    assert_allclose(householder.effects, gram_schmidt.effects, atol=1e-9)
    assert_allclose(householder.test_drops(), gram_schmidt.test_drops(), atol=1e-9)
