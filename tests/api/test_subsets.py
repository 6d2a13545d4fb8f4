from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from tests.api.test_selection import CRITERIA, compute_criterion
from tests.oracle import apply_small_blocks, generate_problems, make_problem, make_sparse_regression


def assert_best_subset_equals_enumeration(problem, criterion, rtol=1e-8, **bounds):
    sizes = range(bounds.get("min_terms", 0), bounds.get("max_terms", len(problem.candidates)) + 1)
    subsets_by_size = {size: list(combinations(problem.candidates, size)) for size in sizes}
    min_criterion = min(
        compute_criterion(problem, terms, criterion)
        for subsets in subsets_by_size.values()
        for terms in subsets
    )
    for each_size in [False, True]:
        result = pf.best_subset(
            problem.X,
            problem.y,
            criterion=criterion,
            each_size=each_size,
            **bounds,
            **problem.options,
        )
        assert_allclose(
            compute_criterion(problem, result.selected, criterion), min_criterion, rtol=rtol
        )
    min_rss = [
        min(problem.refit_terms(terms)[0] for terms in subsets_by_size[size])
        for size in sizes
        if size
    ]
    assert_allclose(result.sizes["rss"], min_rss, rtol=rtol)
    assert_allclose(
        [problem.refit_terms(terms)[0] for terms in result.sizes["terms"]], min_rss, rtol=rtol
    )


@given(generate_problems(columns=(1, 8), copies=3), CRITERIA, st.booleans())
def test_best_subset_on_random_problems_equals_enumeration(problem, criterion, use_small_blocks):
    with apply_small_blocks(use_small_blocks):
        assert_best_subset_equals_enumeration(problem, criterion)


@pytest.mark.parametrize(("seed", "perturbation"), [(0, 1e-2), (1, 1e-4), (2, 1e-6), (3, 0)])
def test_best_subset_with_nearly_duplicate_columns_equals_enumeration(seed, perturbation):
    problem = make_problem(seed, 40, 12, False, False, True, 0, 0)
    problem.X[:, 8:] = problem.X[:, :4] + perturbation * problem.X[:, 8:]
    assert_best_subset_equals_enumeration(
        problem, "aic", rtol=1e-7, min_terms=seed, max_terms=12 - seed
    )


@pytest.mark.parametrize("criterion", ["bic", "adj_r2"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_best_subset_with_more_columns_than_rows_requires_max_terms(criterion, dtype):
    problem = make_problem(0, 9, 12, False, False, True, 0, 0)
    y = (problem.y + 1e4).astype(dtype)
    problem.y = y - np.float64(1e4)
    with pytest.raises(ValueError, match="max_terms"):
        pf.best_subset(problem.X, y, criterion=criterion)
    result = pf.best_subset(problem.X, y, criterion=criterion, max_terms=3, each_size=True)
    min_rss = min(problem.refit_terms(terms)[0] for terms in combinations(range(12), 3))
    assert_allclose([result.sizes["rss"][2], result.fit.rss], min_rss)


@pytest.mark.parametrize("has_duplicate", [False, True])
def test_best_subset_with_interactions_selects_products_only_with_main_effects(has_duplicate):
    X, y = make_sparse_regression(60, 5)
    table = pd.DataFrame(X, columns=list("abcde")).assign(
        y=y + 3 * X[:, 0] * X[:, 1], g=list("pqr") * 20
    )
    table["c"] = table["a" if has_duplicate else "c"]
    result = pf.best_subset("y ~ (a + b + g)^2 + c", table, each_size=True)
    terms = result.sizes["terms"][-1]
    for row in result.sizes:
        valid_subsets = [
            subset
            for subset in combinations(terms, row["size"])
            if all(set(term.split(":")) <= set(subset) for term in subset)
        ]
        assert tuple(row["terms"]) in valid_subsets
        assert_allclose(
            row["rss"],
            min(pf.ols("y ~ " + "+".join(subset), table).rss for subset in valid_subsets),
        )


@pytest.mark.parametrize("index", range(2))
def test_best_subset_with_each_size_equals_r_leaps(reference, index):
    case, data = reference.load_case("best_subset", index)
    result = pf.best_subset(data, case["response"], each_size=True)
    assert_allclose([result.sizes["rss"], result.sizes["cp"]], [case["rss"], case["cp"]], rtol=1e-9)
    assert len(result.selected) == case["size_by_bic"]


@pytest.mark.large
def test_best_subset_with_45_terms_has_rss_at_most_forward_for_any_thread_count():
    X, y = make_sparse_regression(200, 45, true_count=10)
    result = pf.best_subset(X, y, each_size=True)
    assert (
        result.sizes["terms"].tolist()
        == pf.best_subset(X, y, each_size=True, threads=1).sizes["terms"].tolist()
    )
    assert (result.sizes["rss"] <= pf.forward(X, y, p_enter=1).steps["rss"] * (1 + 1e-10)).all()
    assert pf.best_subset(X, y).selected == result.selected


def test_best_subset_with_perfect_fit_selects_fewest_terms_and_first_duplicate():
    X, _ = make_sparse_regression(50, 20)
    X[:, 9] = X[:, 2]
    result = pf.best_subset(X, X[:, 2] - X[:, 5])
    assert (result.selected, result.stop_reason) == ([2, 5], "perfect_fit")


def test_best_subset_with_over_128_terms_raises_value_error():
    with pytest.raises(ValueError, match=r"at most 128.*stepwise"):
        pf.best_subset(*make_sparse_regression(300, 129))
