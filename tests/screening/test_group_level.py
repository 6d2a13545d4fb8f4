import numpy as np
import pytest

import partialf as pf
from tests.noise import SAMPLERS


def draw_group_level_problem(rng, effect, distribution="normal", group_sd=1.0):
    """Return (X, y, model) for 12 groups of 10 rows, with 200 candidates constant in each group."""
    groups, sample = np.arange(120) // 10, SAMPLERS[distribution]
    X = sample(rng, (12, 200))[groups]
    y = effect * X[:, 0] + group_sd * sample(rng, 12)[groups] + rng.standard_normal(120)
    return X, y, pf.RandomIntercept(groups)


def find_hits(X, y, model):
    """Return the Holm hits of a screen, and the terms that a search selects."""
    is_hit = pf.screen(X, y, correlation=model).adjusted_pvalue("holm") < 0.05
    return np.flatnonzero(is_hit).tolist(), pf.stepwise(X, y, correlation=model).selected


@pytest.mark.large
def test_screen_and_stepwise_with_few_groups_find_strong_group_level_effect():
    rng = np.random.default_rng(0)
    outcomes = [
        [0 in terms for terms in find_hits(*draw_group_level_problem(rng, 10))] for _ in range(30)
    ]
    assert np.mean(outcomes, axis=0).min() >= 0.9


@pytest.mark.parametrize(
    ("distribution", "group_sd"), [("normal", 1), ("normal", 0), ("lognormal", 1)]
)
@pytest.mark.large
def test_screen_and_stepwise_with_few_groups_control_familywise_error_rate(distribution, group_sd):
    rng = np.random.default_rng(0)
    outcomes = [
        list(map(bool, find_hits(*draw_group_level_problem(rng, 0, distribution, group_sd))))
        for _ in range(150)
    ]
    assert np.mean(outcomes, axis=0).max() <= 0.07
