import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.sklearn import ScreenSelector


def draw_rare_columns(seed):
    """Return 5 common columns with effects, followed by 1,995 rare null columns, and y."""
    rng = np.random.default_rng(seed)
    frequencies = np.r_[np.full(5, 0.3), rng.uniform(0.001, 0.005, 1995)]
    X = (rng.random((1000, 2000)) < frequencies).astype(np.int8)
    return X, 0.65 * X[:, :5].sum(axis=1) + rng.lognormal(size=1000)


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"clusters": np.arange(1000) // 10}])
def test_top_with_rare_null_columns_ranks_true_terms_first(options):
    screenings = [pf.screen(*draw_rare_columns(seed), **options) for seed in range(4)]
    assert np.mean([(screening.top(5)["term"] < 5).sum() for screening in screenings]) >= 3
    classical_tops = [screening.top(5, calibrate=False) for screening in screenings]
    assert np.mean([(top["term"] < 5).sum() for top in classical_tops]) <= 2


def test_top_with_calibration_returns_smallest_calibrated_pvalues_in_ascending_order():
    X, y = draw_rare_columns(0)
    screening = pf.screen(X, y)
    expected = np.sort(screening.calibrated_pvalue)[:100]
    assert_allclose(screening.top(100)["calibrated_pvalue"], expected, rtol=1e-5)
    support = ScreenSelector(k=5).fit(X, y).get_support(indices=True)
    assert_array_equal(support, np.sort(screening.top(5)["term"]))


def test_top_without_calibration_returns_smallest_classical_pvalues():
    X, y = draw_rare_columns(0)
    screening = pf.screen(X, y)
    top = screening.top(20, calibrate=False)
    assert_allclose(top["pvalue"], np.sort(screening.pvalue)[:20])
    assert_array_equal(pf.screen(X, y, calibrate=False).top(20)["term"], top["term"])


def test_top_with_rescaled_copies_of_calibrated_column_returns_index_order():
    X, y = draw_rare_columns(1)
    copies = X[:, [0]] * np.array([3.3, -0.7, 1.0, 1e5, 0.1]) + 0.3
    screening = pf.screen(np.c_[copies, X[:, 5:50]], y + X[:, 0])
    assert (screening.calibrated_pvalue[:5] > screening.pvalue[:5]).all()
    assert screening.top(5)["term"].tolist() == [0, 1, 2, 3, 4]


def test_top_with_six_clusters_ranks_calibrated_tests_before_uncalibrated_tests():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 1000))
    y = X[:, 7] + rng.standard_normal(600)
    screening = pf.screen(X, y, clusters=np.arange(600) % 6)
    assert np.count_nonzero(screening.calibrated_pvalue < screening.calibrated_pvalue[7]) > 10
    assert 7 in screening.top(np.count_nonzero(screening.pvalue <= 0.001))["term"]


def test_log10_calibrated_pvalue_with_underflowing_pvalue_is_finite():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(20_000, 20))
    screening = pf.screen(X, X[:, 3] + 0.1 * rng.lognormal(size=20_000))
    log10_pvalue = screening.log10_calibrated_pvalue
    assert screening.calibrated_pvalue[3] == 0
    assert screening.log10_pvalue[3] <= log10_pvalue[3] < -320
    assert np.isfinite(screening.log10_pvalue[3])
    assert_allclose(10**log10_pvalue, screening.calibrated_pvalue, rtol=1e-9)
    assert_array_equal(screening.table["log10_calibrated_pvalue"], log10_pvalue)
    assert_allclose(screening.top(1)["log10_calibrated_pvalue"], log10_pvalue[3])
