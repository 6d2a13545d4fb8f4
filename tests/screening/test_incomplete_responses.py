import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf

GROUPS = np.arange(120) // 6


@pytest.fixture
def incomplete_problem():
    """Return complete X, and 5 responses that each lack different rows."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((120, 40))
    Y = X[:, :5] + rng.standard_normal((120, 5)) + rng.standard_normal((20, 5))[GROUPS]
    Y[rng.random(Y.shape) < 0.05] = np.nan
    return X, Y


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"correlation": pf.RandomIntercept(GROUPS)},
        {"correlation": pf.Kinship(np.equal.outer(GROUPS, GROUPS))},
        {"clusters": GROUPS},
        {"absorb": GROUPS},
        {"permutations": 49, "rng": 0},
    ],
    ids=["default", "RandomIntercept", "Kinship", "clusters", "absorb", "permutations"],
)
def test_screen_with_mean_policy_and_incomplete_responses_equals_separate_screens(
    incomplete_problem, options
):
    X, Y = incomplete_problem
    screening = pf.screen(X, Y, missing="mean", **options)
    for response, y in enumerate(Y.T):
        expected = pf.screen(X, y, missing="drop", **options)
        assert_allclose(screening.f[:, response], expected.f, 1e-8)
        assert_array_equal(screening.n_obs[:, response], np.count_nonzero(~np.isnan(y)))
        if "permutations" in options:  # The joint screen also corrects for the other responses.
            assert (screening.fwer_pvalue[:, response] >= expected.fwer_pvalue).all()
            assert screening.fwer_pvalue[response, response] == 1 / 50


def test_screen_hits_and_screen_windows_with_mean_policy_use_observed_rows(incomplete_problem):
    X, Y = incomplete_problem
    hits = pf.screen_hits(X, Y, 1e-3, missing="mean")
    windows = pf.screen_windows(X, Y, [[0, 20]] * 5, missing="mean", rng=0)
    for response, y in enumerate(Y.T):
        expected = pf.screen_windows(X, y, [0, 20], missing="drop", rng=0)
        for column in ("f", "df_resid", "window_pvalue"):
            assert_allclose(windows[column][response], expected[column][0], 1e-8)
        assert_allclose(hits["f"][hits["response"] == response].max(), expected["f"][0], 1e-8)
