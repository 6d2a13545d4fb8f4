"""`Fit.calibrated_pvalue`: reference values, invariances, error rates and power."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, signal, stats

import partialf as pf
from partialf.inference import cluster_tests

ROW_COUNT = 72
OPTIONS = {
    "classical": {},
    "weights": {"weights": "w"},
    "HC1": {"cov": "HC1"},
    "HAC": {"cov": "HAC"},
    "time": {"time": "time"},
    "absorb": {"absorb": "firm"},
    "clusters": {"clusters": "firm", "weights": "w"},
    "two-way": {"clusters": ["firm", "year"]},
    "panel": {"clusters": "firm", "absorb": ["firm", "year"]},
    "AR": {"correlation": pf.AR(1)},
    "RandomIntercept": {"correlation": pf.RandomIntercept("firm")},
}


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(ROW_COUNT), 9)
    x, z, y = rng.standard_normal((3, ROW_COUNT)) + rng.standard_normal((3, 8))[:, firm]
    columns = {"x": x, "z": z, "y": y + 0.3 * x, "firm": firm, "year": year}
    columns["w"] = rng.uniform(0.5, 2, ROW_COUNT)
    columns["count"] = rng.integers(1, 4, ROW_COUNT)
    columns["time"] = rng.permutation(ROW_COUNT)
    return pd.DataFrame(columns)


def compute_dense_cr2_pvalues(X, y, clusters):
    """Return the CR2 p-values with Satterthwaite df, from explicit n × n matrices."""
    estimator = np.linalg.pinv(X)
    annihilator = np.eye(len(y)) - X @ estimator
    pvalues = []
    for row in estimator:
        scores = []
        for cluster in np.unique(clusters):
            mask = clusters == cluster
            adjustment = linalg.sqrtm(np.linalg.inv(annihilator[np.ix_(mask, mask)]))
            scores.append(row[mask] @ adjustment @ annihilator[mask])
        gram = np.inner(scores, scores)
        t = row @ y / np.linalg.norm(np.array(scores) @ y)
        pvalues.append(2 * stats.t.sf(abs(t), np.trace(gram) ** 2 / np.square(gram).sum()))
    return np.array(pvalues)


@pytest.mark.parametrize("sizes", [[2, 3, 3, 9, 20, 35], [2] * 36])
def test_calibrated_pvalue_without_cluster_effects_equals_dense_cr2(panel, sizes):
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    y = panel["y"] - 0.9 * panel["y"].groupby(clusters).transform("mean")
    fit = pf.ols(panel[["x", "z"]], y, clusters=clusters, weights=panel["w"])
    sqrt_weights = np.sqrt(panel["w"].to_numpy())
    X = np.column_stack((np.ones(ROW_COUNT), panel[["x", "z"]])) * sqrt_weights[:, None]
    expected = compute_dense_cr2_pvalues(X, y.to_numpy() * sqrt_weights, clusters)
    assert_allclose(fit.calibrated_pvalue, np.maximum(expected, fit.coefficients["pvalue"]))


def test_calibrated_pvalue_with_bounded_cross_terms_slightly_exceeds_exact_value(
    panel, monkeypatch
):
    exact_pvalues = pf.ols("y ~ x + z", panel, **OPTIONS["panel"]).calibrated_pvalue
    monkeypatch.setattr(cluster_tests, "_MAX_PROJECTION_ELEMENTS", 0)
    bounded_pvalues = pf.ols("y ~ x + z", panel, **OPTIONS["panel"]).calibrated_pvalue
    assert (exact_pvalues < bounded_pvalues).all()
    assert (bounded_pvalues < 1.5 * exact_pvalues).all()


def test_calibrated_pvalue_with_absorbed_factor_is_close_to_that_with_indicators(panel):
    absorbed_fit = pf.ols("y ~ x + z", panel, clusters="firm", absorb="year")
    indicator_fit = pf.ols("y ~ x + z + C(year)", panel, clusters="firm")
    assert_allclose(absorbed_fit.calibrated_pvalue, indicator_fit.calibrated_pvalue[1:3], rtol=0.1)


def test_calibrated_pvalue_with_one_treated_cluster_is_one(panel):
    fit = pf.ols("y ~ treated + x", panel.assign(treated=1.0 * (panel.firm == 0)), clusters="firm")
    assert fit.calibrated_pvalue[1] == 1
    assert fit.calibrated_pvalue[2] < 1


def test_calibrated_pvalue_with_balanced_random_intercepts_equals_test_of_group_means(panel):
    means = panel.groupby("firm")[["x", "y"]].mean()
    panel["x"] = means["x"].to_numpy()[panel.firm]
    fit = pf.ols("y ~ x", panel, **OPTIONS["RandomIntercept"])
    assert_allclose(fit.calibrated_pvalue[1], pf.ols("y ~ x", means).pvalue, rtol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_calibrated_pvalue_with_aliased_term_is_nan_for_it_and_at_least_pvalue_for_others(
    panel, name
):
    fit = pf.ols("y ~ x + copy + z", panel.assign(copy=panel.x), **OPTIONS[name])
    is_aliased = np.isnan(fit.coef)
    assert is_aliased.sum() == 1
    assert_array_equal(np.isnan(fit.calibrated_pvalue), is_aliased)
    assert (fit.calibrated_pvalue >= fit.coefficients["pvalue"])[~is_aliased].all()
    assert ("calibrated_pvalue" in fit.coefficients) == (name not in ("classical", "absorb"))


@pytest.mark.parametrize("name", [name for name in OPTIONS if "correlation" not in OPTIONS[name]])
def test_calibrated_pvalue_after_add_or_drop_equals_that_of_ols(panel, name):
    reduced_fit, full_fit = (
        pf.ols(formula, panel, **OPTIONS[name]) for formula in ("y ~ x", "y ~ x + z")
    )
    assert_allclose(
        reduced_fit.add(panel[["z"]]).calibrated_pvalue, full_fit.calibrated_pvalue, rtol=1e-5
    )
    assert_allclose(full_fit.drop("z").calibrated_pvalue, reduced_fit.calibrated_pvalue, rtol=1e-5)


@pytest.mark.parametrize("name", ["weights", "clusters", "two-way", "panel", "RandomIntercept"])
def test_calibrated_pvalue_with_frequencies_equals_that_of_repeated_rows(panel, name):
    fit = pf.ols("y ~ x + z", panel, frequencies="count", **OPTIONS[name])
    expected = pf.ols("y ~ x + z", panel.loc[panel.index.repeat(panel["count"])], **OPTIONS[name])
    assert_allclose(fit.calibrated_pvalue, expected.calibrated_pvalue, rtol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_calibrated_pvalue_of_fit_without_rows_equals_that_of_original_fit(panel, name):
    fit = pf.ols("y ~ x + z", panel, **OPTIONS[name])
    restored_fit = pickle.loads(pickle.dumps(fit._copy_without_rows()))
    assert_array_equal(restored_fit.calibrated_pvalue, fit.calibrated_pvalue)
    assert str(restored_fit) == str(fit)


def test_calibrated_pvalue_with_clusters_is_computed_by_save_but_not_by_ols_or_predict(
    panel, tmp_path
):
    fit = pf.ols("y ~ x + z", panel, clusters="firm")
    fit.predict(panel)
    assert "calibrated_pvalue" not in vars(fit)
    fit.save(tmp_path / "model.json")
    table = pf.load(tmp_path / "model.json").coefficients
    assert_array_equal(table["calibrated_pvalue"], fit.calibrated_pvalue)


def test_calibrated_pvalue_with_time_detects_large_intercept_and_trend():
    time = np.arange(200)
    y = 1000 + time + np.random.default_rng(0).standard_normal(200)
    assert pf.ols(time, y, time=time).calibrated_pvalue.max() < 1e-6


def draw_groups(rng, sizes, treated_count=0, is_random_intercept=False):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    x, effects = rng.standard_normal((2, len(sizes)))[:, groups]
    if treated_count:
        x = 1.0 * (groups < treated_count)
    errors = (effects + rng.standard_normal(len(groups))) / np.sqrt(2)
    if is_random_intercept:
        return x, errors, {"correlation": pf.RandomIntercept(groups)}
    return x, errors, {"clusters": groups}


def draw_series(rng, has_hac):
    x, errors = signal.lfilter([0.19**0.5], [1, -0.9], rng.standard_normal((2, 500)))[:, 100:]
    return x, errors, {"cov": "HAC"} if has_hac else {"time": np.arange(400)}


def draw_survey(rng):
    return *rng.standard_normal((2, 200)), {"weights": rng.lognormal(0, 1.2, 200)}


def draw_unequal_variances(rng):
    x, errors = rng.standard_normal((2, 200))
    return x, errors * x, {}


DESIGNS = {
    "6 clusters": (partial(draw_groups, sizes=[20] * 6), 2.5),
    "3 of 50 treated": (partial(draw_groups, sizes=[5] * 50, treated_count=3), 3.0),
    "one dominant cluster": (partial(draw_groups, sizes=[200] + [5] * 49), 0.8),
    "6 random intercepts": (partial(draw_groups, sizes=[10] * 6, is_random_intercept=True), 2.0),
    "HAC": (partial(draw_series, has_hac=True), 0.55),
    "time": (partial(draw_series, has_hac=False), 0.4),
    "survey weights": (draw_survey, 0.45),
    "unequal variances": (draw_unequal_variances, 0.45),
}


def compute_rejection_rate(draw_sample, slope, run_count):
    rng = np.random.default_rng(0)
    samples = (draw_sample(rng) for _ in range(run_count))
    fits = (pf.ols(x, slope * x + errors, threads=1, **options) for x, errors, options in samples)
    return np.mean([fit.calibrated_pvalue[1] <= 0.05 for fit in fits])


@pytest.mark.parametrize("name", DESIGNS)
def test_calibrated_pvalue_under_null_rejects_at_most_8_percent(name):
    assert compute_rejection_rate(DESIGNS[name][0], 0.0, 300) <= 0.08


@pytest.mark.parametrize("name", DESIGNS)
def test_calibrated_pvalue_under_alternative_rejects_at_least_70_percent(name):
    assert compute_rejection_rate(*DESIGNS[name], 50) >= 0.7
