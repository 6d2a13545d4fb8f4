"""Screens with Newey-West errors, two-way clusters and absorbed factors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, signal, sparse

import partialf as pf
from tests.oracle import apply_small_blocks

ROW_COUNT = 240
NUMERIC_COLUMNS = [f"x{index}" for index in range(18)]
OPTION_SETS = frozendict(
    hac={"cov": "HAC"},
    hac_without_lags={"cov": "HAC", "lags": 0},
    hac_with_maximum_lag={"cov": "HAC", "lags": ROW_COUNT - 1},
    hac_with_weights={"cov": "HAC", "lags": 7, "weights": "weight"},
    hac_with_time={"cov": "HAC", "lags": 7, "time": "day"},
    hac_with_absorb={"cov": "HAC", "lags": 3, "absorb": "period"},
    two_way_panel={"clusters": ["firm", "period"]},
    two_way_with_frequencies={"clusters": ["firm", "period"], "frequencies": "count"},
    two_way_with_repeated_cells={"clusters": ["firm", "region"], "weights": "weight"},
    two_way_with_absorb={"clusters": ["firm", "period"], "absorb": ["firm", "period"]},
    absorb={"absorb": ["firm", "period"]},
    absorb_without_intercept={"absorb": "firm", "intercept": False, "weights": "weight"},
    absorb_with_hc3={"absorb": "firm", "cov": "HC3"},
    absorb_nested={"absorb": ["firm", "period"], "clusters": "firm"},
    absorb_wide_nested={"absorb": ["contract", "region"], "clusters": "firm"},
)


def create_panel():
    """Return 20 firms × 12 periods, with enough dependence for a definite two-way covariance."""
    rng = np.random.default_rng(0)
    rows = np.arange(ROW_COUNT)
    values = 0.3 * rng.standard_normal((ROW_COUNT, 22))
    values += rng.standard_normal((20, 22))[rows // 12] * (rows[:, None] % 2 - 0.3)
    values += rng.standard_normal((12, 22))[rows % 12] * (rows[:, None] // 12 % 2 - 0.3)
    return pd.DataFrame(values[:, :-1], columns=[*NUMERIC_COLUMNS, "z", "y", "y2"]).assign(
        factor=pd.qcut(values[:, -1], 3, labels=list("abc")),
        firm=rows // 12,
        period=rows % 12,
        contract=rows // 2,
        region=rng.integers(15, size=ROW_COUNT),
        weight=rng.uniform(0.5, 2, ROW_COUNT),
        count=rng.integers(1, 4, ROW_COUNT),
        day=rng.permutation(ROW_COUNT),
    )


def simulate_autoregression(rng, correlation, shape):
    innovations = rng.standard_normal((shape[0] + 100, *shape[1:]))
    return signal.lfilter([1], [1, -correlation], innovations, axis=0)[100:]


def simulate_overlapping_returns(rng, slope):
    X = simulate_autoregression(rng, 0.95, (2519, 50))
    returns = slope * X[:, 0] + rng.standard_normal(2519)
    return X[:2500], np.convolve(returns, np.ones(20), "valid")


@pytest.mark.parametrize("use_small_blocks", [False, True])
@pytest.mark.parametrize("name", OPTION_SETS)
def test_screen_and_screen_hits_with_dependent_rows_equal_ols(name, use_small_blocks):
    panel, options = create_panel(), OPTION_SETS[name]
    terms = [*NUMERIC_COLUMNS, "factor"]
    formula = f"y + y2 ~ {' + '.join(terms)} + z"
    with apply_small_blocks(use_small_blocks):
        screening = pf.screen(formula, panel, covariates=["z"], **options)
        hits = pf.screen_hits(formula, panel, 0.5, covariates=["z"], **options)
    assert list(screening.terms) == terms
    assert_allclose(np.sort(hits["f"]), np.sort(screening.f[screening.pvalue <= 0.5]))
    for index in (0, 17, 18):
        for column, response in enumerate(["y", "y2"]):
            test = pf.ols(f"{response} ~ z + {terms[index]}", panel, **options).test(terms[index])
            assert_allclose(screening.f[index, column], test.f, rtol=1e-8)
            assert_allclose(screening.pvalue[index, column], test.pvalue, rtol=1e-8)


@pytest.mark.parametrize("name", OPTION_SETS)
def test_screen_pairs_and_interact_with_dependent_rows_equal_ols(name):
    panel, options = create_panel(), OPTION_SETS[name]
    pairs = pf.screen_pairs("y ~ x0 + x1 + factor + z", panel, 1.0, covariates=["z"], **options)
    expected = {
        (term, other_term): pf.ols(f"y ~ z + {term} * {other_term}", panel, **options)
        .test(f"{term}:{other_term}")
        .pvalue
        for term, other_term in [("x0", "x1"), ("x0", "factor"), ("x1", "factor")]
    }
    actual = dict(
        zip(zip(pairs["term"], pairs["other"], strict=True), pairs["pvalue"], strict=True)
    )
    assert actual == pytest.approx(expected, rel=1e-8)
    screening = pf.screen("y ~ x0 + x1 + z", panel, covariates=["z"], interact="x1", **options)
    assert_allclose(screening.pvalue, [expected["x0", "x1"]], rtol=1e-8)


@pytest.mark.parametrize("convert_matrix", [np.asarray, sparse.csc_array])
def test_screen_with_covariates_and_absorb_as_arrays_equals_labels(convert_matrix):
    panel = create_panel()
    formula = f"y ~ {' + '.join(NUMERIC_COLUMNS)} + z"
    expected = pf.screen(
        formula, panel, covariates=["z"], absorb="firm", clusters=["firm", "period"]
    )
    firms, periods = panel["firm"].to_numpy(), panel["period"].to_numpy()
    actual = pf.screen(
        convert_matrix(panel[NUMERIC_COLUMNS].to_numpy()),
        panel["y"].to_numpy(),
        covariates=panel["z"].to_numpy(),
        absorb=firms,
        clusters=[firms, periods],
    )
    assert_allclose(actual.f, expected.f)


@pytest.mark.parametrize("factor", ["firm", "contract"])
def test_screen_windows_with_absorb_equals_factor_covariate(factor):
    panel = create_panel()
    arguments = panel[NUMERIC_COLUMNS], panel[["y", "y2"]], [[0, 9], [9, 18]], 99, 0
    actual = pf.screen_windows(*arguments, absorb=panel[factor])
    expected = pf.screen_windows(*arguments, covariates=panel[factor].astype("category"))
    assert_array_equal(actual["term"], expected["term"])
    for column in ("f", "df_resid", "coef"):
        assert_allclose(actual[column], expected[column])


@pytest.mark.parametrize(
    "name", ["two_way_panel", "absorb_with_hc3", "absorb_nested", "absorb_wide_nested"]
)
def test_screen_with_pairwise_deletion_and_dependent_rows_equals_ols(name):
    panel, options = create_panel(), OPTION_SETS[name]
    panel.loc[:23, "x0"] = np.nan
    panel.loc[228:, "y"] = np.nan
    screening = pf.screen("y ~ x0 + x1", panel, missing="pairwise", **options)
    expected = [
        pf.ols(f"y ~ {term}", panel, missing="drop", **options).test(term).pvalue
        for term in ("x0", "x1")
    ]
    assert_allclose(screening.pvalue, expected, rtol=1e-8)


@pytest.mark.parametrize("policy", ["pairwise", "mean"])
def test_screen_with_hac_and_different_rows_per_test_raises_value_error(policy):
    panel = create_panel()
    panel.loc[:3, "y"] = np.nan
    with pytest.raises(ValueError, match=r"cov.*same rows.*missing"):
        pf.screen("y + y2 ~ x0 + x1", panel, missing=policy, cov="HAC")


def test_screen_with_hac_equals_explicit_bartlett_sum():
    panel, lags = create_panel(), 9
    X, y = panel[NUMERIC_COLUMNS].to_numpy(), panel["y"].to_numpy()
    X, y = X - X.mean(axis=0), y - y.mean()
    squares = np.square(X).sum(axis=0)
    scores = X * (y[:, None] - X * (y @ X / squares))
    kernel = linalg.toeplitz((1 - np.arange(ROW_COUNT) / (lags + 1)).clip(0))
    expected = np.sqrt((scores * (kernel @ scores)).sum(axis=0)) / squares
    assert_allclose(pf.screen(X, y, cov="HAC", lags=lags).stderr, expected, rtol=1e-10)


def test_screen_with_hac_and_date_index_equals_screen_without_index():
    X, y = simulate_overlapping_returns(np.random.default_rng(0), 0.05)
    table = pd.DataFrame(X, index=pd.date_range("2000-01-01", periods=len(y)))
    assert_allclose(
        pf.screen(table, y, cov="HAC", lags=40).calibrated_pvalue,
        pf.screen(X, y, cov="HAC", lags=40).calibrated_pvalue,
    )


def test_screen_with_hac_on_overlapping_returns_detects_predictor():
    rng, hit_count = np.random.default_rng(0), 0
    for _ in range(50):
        screening = pf.screen(*simulate_overlapping_returns(rng, 0.05), cov="HAC", lags=40)
        hit_count += screening.adjusted_pvalue("holm")[0] <= 0.05
    assert hit_count >= 45


def test_screen_with_hac_on_null_overlapping_returns_controls_familywise_error_rate():
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(80):
        screening = pf.screen(*simulate_overlapping_returns(rng, 0.0), cov="HAC", lags=40)
        false_positive_count += screening.adjusted_pvalue("holm").min() <= 0.05
    assert false_positive_count <= 8


@pytest.mark.parametrize("correlation", [0.9, 1.0])
def test_screen_with_hac_on_persistent_null_series_controls_familywise_error_rate(correlation):
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(50):
        series = simulate_autoregression(rng, correlation, (300, 31))
        screening = pf.screen(series[:, 1:], series[:, 0], cov="HAC")
        false_positive_count += screening.adjusted_pvalue("holm").min() <= 0.05
    assert false_positive_count <= 5


def test_screen_hits_with_outlier_on_rare_column_sorts_by_calibrated_pvalue():
    rng = np.random.default_rng(0)
    X = np.column_stack((np.arange(400) == 0, rng.standard_normal(400)))
    y = 0.4 * X[:, 1] + rng.standard_normal(400) + 15 * X[:, 0]
    hits = pf.screen_hits(X, y, 1e-3)
    assert hits["term"].tolist() == [1, 0]
    assert_allclose(10 ** hits["log10_calibrated_pvalue"], hits["calibrated_pvalue"])
    assert pf.screen_hits(X, y, 1e-3, calibrate=False)["term"].tolist() == [0, 1]
