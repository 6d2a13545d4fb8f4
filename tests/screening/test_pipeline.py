"""The extension points of the screening pipeline, and its rechecks and labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.arrays import NO_INDICES
from partialf.screening import planner
from partialf.screening.statistics.base import TestStatistic
from partialf.screening.statistics.classical import ClassicalStatistic
from partialf.sources.base import ColumnSource
from tests import genotypes

ROW_COUNT = 120
RNG = np.random.default_rng(0)
X = RNG.standard_normal((ROW_COUNT, 20))
Y = X[:, [3, 12]] + (X[:, [3]] * X[:, [5]]) + RNG.standard_normal((ROW_COUNT, 2))
WINDOWS = [[0, 10], [10, 20]]


class ListSource(ColumnSource):
    """Columns that are stored as Python lists."""

    def __init__(self, array):
        self.shape = array.shape
        self.column_lists = array.T.tolist()

    def read_columns(self, rows, columns):
        values = np.array([self.column_lists[column] for column in columns]).reshape(
            -1, self.shape[0]
        )
        return np.ascontiguousarray(values[:, rows])


class DoubledVarianceStatistic(TestStatistic):
    """The classical test with twice the residual variance, which halves F."""

    def score_tests(self):
        settings = self.settings._replace(calibration_threshold=-np.inf)
        tests = ClassicalStatistic(self.problem, self.model, settings).evaluate_tests()
        return tests._replace(variance=2 * tests.rss / tests.df_resid), NO_INDICES


def insert_missing_values(array):
    return np.where(np.random.default_rng(1).random(array.shape) < 0.03, np.nan, array)


SCREENS = {
    "one response": lambda wrap: pf.screen(wrap(X), Y[:, 0], covariates=[0]).table,
    "two responses": lambda wrap: pf.screen(wrap(X), Y, weights=np.arange(ROW_COUNT) % 3).table,
    "transposed": lambda wrap: pf.screen(wrap(X[:, 3:5]), Y).table,
    "classes": lambda wrap: pf.screen(wrap(X), np.where(Y[:, 0] > 0, "a", "b")).table,
    "interact": lambda wrap: pf.screen(wrap(X), Y[:, 0], interact=5).table,
    "AR": lambda wrap: pf.screen(wrap(X), Y, correlation=pf.AR(1)).table,
    "mean": lambda wrap: pf.screen(wrap(insert_missing_values(X)), Y, missing="mean").table,
    "pairwise": lambda wrap: pf.screen(wrap(insert_missing_values(X)), Y, missing="pairwise").table,
    "hits": lambda wrap: pf.screen_hits(wrap(X), Y, 1.0),
    "hits in windows": lambda wrap: pf.screen_hits(wrap(X), Y, 1.0, windows=WINDOWS),
    "pairs": lambda wrap: pf.screen_pairs(wrap(X), Y[:, 0], 1.0),
}
CLASSICAL_SCREENS = {
    "sandwich": lambda wrap: pf.screen(wrap(X), Y, cov="HC3").table,
    "permutations": lambda wrap: pf.screen(wrap(X), Y, permutations=19, rng=0).table,
    "windows": lambda wrap: pf.screen_windows(wrap(X), Y, WINDOWS, 19, 0),
    "stepwise": lambda wrap: pf.stepwise(wrap(X), Y[:, 0]).steps,
}


@pytest.mark.parametrize("name", [*SCREENS, *CLASSICAL_SCREENS])
def test_screen_with_custom_source_equals_screen_of_array(name):
    run_screen = (SCREENS | CLASSICAL_SCREENS)[name]
    actual, expected = run_screen(ListSource), run_screen(np.asarray)
    assert len(expected)
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), rtol=1e-7, atol=0)


@pytest.mark.parametrize("name", SCREENS)
def test_screen_with_custom_doubled_variance_statistic_returns_half_of_classical_f(
    name, monkeypatch
):
    classical_result = SCREENS[name](np.asarray)
    monkeypatch.setattr(planner, "STATISTICS", [DoubledVarianceStatistic, *planner.STATISTICS])
    doubled_result = SCREENS[name](np.asarray)
    assert_array_equal(doubled_result["term"], classical_result["term"])
    assert_allclose(doubled_result["f"], classical_result["f"] / 2, rtol=1e-9)


def test_screen_with_hc3_and_leverage_near_one_equals_explicit_formula():
    rng = np.random.default_rng(0)
    columns, y = rng.standard_normal((4000, 40)), rng.standard_normal(4000)
    columns[0, 0] = 3e6
    x = columns[:, 0].astype(np.longdouble)
    x, centred_y = x - x.mean(), y - y.astype(np.longdouble).mean()
    slope = x @ centred_y / (x @ x)
    deleted_residuals = (centred_y - slope * x) / (1 - 1 / np.longdouble(len(x)) - x**2 / (x @ x))
    expected = (slope * (x @ x)) ** 2 / np.sum((x * deleted_residuals) ** 2)
    assert_allclose(pf.screen(columns, y, cov="HC3").f[0], float(expected), rtol=1e-4)


def test_screen_with_missing_reference_class_returns_nan_effects():
    classes = np.repeat(["a", "b", "c"], 6)
    columns = np.repeat([[1.0], [11.0], [21.0]], 6, axis=0) + 0.1 * X[:18, :2]
    columns[:6, 0] = np.nan
    coefficients = pf.screen(columns, classes, missing="pairwise").effects["coef"]
    assert_allclose(coefficients, [np.nan, np.nan, 10, 20], atol=0.3)


def test_screen_with_missing_non_reference_class_returns_estimable_effect():
    classes = np.repeat(["a", "b", "c"], 6)
    column = np.repeat([1.0, np.nan, 21.0], 6) + 0.1 * X[:18, 0]
    coefficients = pf.screen(column, classes, missing="pairwise").effects["coef"]
    assert_allclose(coefficients, [np.nan, 20], atol=0.3)


def test_screen_with_missing_responses_computes_allele_frequency_from_tested_rows(tmp_path):
    counts = genotypes.draw_genotypes(np.random.default_rng(0), ROW_COUNT, 5, 0.05, 0.2)
    G = pf.read_bed(genotypes.write_plink_files(tmp_path / "cohort", counts))
    responses = Y.copy()
    responses[:50, 0] = np.nan
    expected = np.array([np.nanmean(counts[50:], axis=0), np.nanmean(counts, axis=0)]) / 2
    single_response_result = pf.screen(G, responses[:, 0], missing="pairwise")
    assert_allclose(single_response_result.table["frequency"], expected[0])
    for table in (
        pf.screen(G, responses, missing="pairwise").table,
        pf.screen(G, responses, missing="pairwise").top(4),
        pf.screen_hits(G, responses, 1.0, missing="pairwise"),
    ):
        variants = [int(name[1:]) for name in table["term"]]
        assert_allclose(table["frequency"], expected[table["response"], variants])


def test_screen_windows_with_reordered_table_aligns_by_response_name():
    responses = pd.DataFrame(Y, columns=["p", "q"])
    windows = pd.DataFrame(WINDOWS[::-1], index=["q", "p"], columns=["start", "stop"])
    assert pf.screen_windows(X, responses, windows, 19, 0)["term"].tolist() == [3, 12]
    assert sorted(pf.screen_hits(X, responses, 1e-4, windows=windows)["term"]) == [3, 12]
    with pytest.raises(ValueError, match="index of windows"):
        pf.screen_windows(X, responses, windows.set_axis(["q", "r"]), 19, 0)


def test_screen_windows_with_one_named_response_reports_its_name():
    response = pd.Series(Y[:, 0], name="p")
    assert pf.screen_windows(X, response, [[0, 10]], 19, 0)["response"].tolist() == ["p"]
    assert pf.screen_hits(X, response, 1e-4, windows=[[0, 10]])["response"].tolist() == ["p"]


@pytest.mark.parametrize("function", [pf.screen, pf.stepwise])
def test_screen_and_stepwise_with_permutations_over_limit_raise_before_allocating(function):
    with pytest.raises(ValueError, match=r"permutations .* limit"):
        function(X, Y[:, 0], permutations=100_000_000_000)
