"""The error correlation is re-estimated from the selected terms under every rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import partialf as pf

SEARCHES = frozendict(
    p_enter=(pf.stepwise, {"p_enter": 0.0025}),
    f_remove=(pf.backward, {"f_remove": 9}),
    criterion=(pf.forward, {"criterion": "bic"}),
    permutations=(pf.stepwise, {"permutations": 99, "rng": 0}),
    cv=(pf.forward, {"criterion": "cv", "rng": 0}),
    best_subset=(pf.best_subset, {}),
)


def draw_diluted_series(rng):
    """Return AR(0.9) candidates and errors, where the strong column 0 is white noise."""
    series = signal.lfilter([1], [1, -0.9], rng.standard_normal((21, 300)))
    X = series[1:].T
    X[:, 0] = rng.standard_normal(300)
    return X, 20 * X[:, 0] + series[0]


@pytest.mark.parametrize("name", SEARCHES)
def test_public_search_functions_with_correlation_report_estimate_of_selected_terms(name):
    search, options = SEARCHES[name]
    X, y = draw_diluted_series(np.random.default_rng(0))
    selection = search(X, y, correlation=pf.AR(1), **options)
    expected = pf.ols(X[:, selection.selected], y, correlation=pf.AR(1))
    assert_allclose(selection.correlation.coef, expected.correlation.coef, rtol=1e-6)
    assert_allclose(selection.fit.coef, expected.coef, rtol=1e-5)


@pytest.mark.parametrize(("name", "max_mean_count"), [("p_enter", 0.15), ("best_subset", 1)])
def test_stepwise_and_best_subset_with_ar_errors_select_true_term_and_few_null_terms(
    name, max_mean_count
):
    search, options = SEARCHES[name]
    rng = np.random.default_rng(1)
    selections = [
        search(*draw_diluted_series(rng), correlation=pf.AR(), **options).selected
        for _ in range(30)
    ]
    assert all(0 in selected_terms for selected_terms in selections)
    assert np.mean([len(selected_terms) - 1 for selected_terms in selections]) <= max_mean_count


def test_forward_with_correlation_and_saturated_selection_keeps_earlier_estimate():
    X, y = draw_diluted_series(np.random.default_rng(2))
    selection = pf.forward(X[:15], y[:15], correlation=pf.AR(2), p_enter=1)
    expected = pf.screen(X[:15], y[:15], correlation=pf.AR(2))
    assert selection.stop_reason == "no_df"
    assert_allclose(selection.correlation.coef, expected.correlation.coef)


def test_forward_with_cv_generator_and_correlation_equals_list_of_splits():
    X, y = draw_diluted_series(np.random.default_rng(3))
    rows = np.arange(300)
    splits = [(rows[:200], rows[200:]), (rows[100:], rows[:100])]
    options = {"criterion": "cv", "correlation": pf.AR(1)}
    expected = pf.forward(X, y, cv=splits, **options)
    assert_allclose(pf.forward(X, y, cv=iter(splits), **options).cv["mse"], expected.cv["mse"])


@pytest.mark.parametrize(("effect", "min_count", "max_count"), [(0, 0, 4), (10, 27, 30)])
def test_stepwise_with_few_groups_selects_only_strong_group_level_term(
    effect, min_count, max_count
):
    rng = np.random.default_rng(4)
    groups = np.arange(12).repeat(10)
    count = 0
    for _ in range(30):
        X = rng.standard_normal((12, 200))[groups]
        y = effect * X[:, 0] + rng.standard_normal(12)[groups] + rng.standard_normal(120)
        selected_terms = pf.stepwise(X, y, correlation=pf.RandomIntercept(groups)).selected
        count += 0 in selected_terms if effect else bool(selected_terms)
    assert min_count <= count <= max_count
