import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.sklearn import ScreenSelector, StepwiseSelector

OPTIONS = [
    {"time": "day"},
    {"time": "day", "cov": "HAC", "lags": 4},
    {"clusters": ["firm", "year"]},
    {"absorb": ["firm"], "clusters": "firm"},
]


def build_panel():
    """Return a panel of 20 firms and 20 years, and a response that depends on column c."""
    rng = np.random.default_rng(2)
    X = pd.DataFrame(rng.standard_normal((400, 5)), columns=list("abcde"))
    X.insert(0, "firm", np.arange(400) // 20)
    X.insert(2, "year", np.arange(400) % 20)
    X.insert(3, "day", rng.permutation(400))
    return X, X["c"] + rng.standard_normal(400)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("selector_class", [ScreenSelector, StepwiseSelector])
@pytest.mark.parametrize("has_classes", [False, True])
def test_selector_with_panel_options_keeps_absorbed_and_true_columns(
    selector_class, options, has_classes
):
    X, y = build_panel()
    target = np.where(y > 0, "up", "down") if has_classes else y
    names = selector_class(**options).fit(X, target).get_feature_names_out()
    assert names.tolist() == [*options.get("absorb", []), "c"]


@pytest.mark.parametrize("options", OPTIONS)
def test_screen_selector_with_panel_options_has_scores_of_screen(options):
    X, y = build_panel()
    screening = pf.screen(X, y, **options)
    expected = pd.Series(screening.f, screening.terms).reindex(X.columns)
    assert_allclose(ScreenSelector(**options).fit(X, y).scores_, expected)
