"""Searches with `cov`, `clusters` and `absorb`, against a reference that refits with `ols`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, sparse

import partialf as pf
from tests.counting import CountingSource
from tests.oracle import apply_small_blocks

FIRM_COUNT = 24
PERIOD_COUNT = 10
ROW_COUNT = FIRM_COUNT * PERIOD_COUNT
FIRMS, PERIODS = np.divmod(np.arange(ROW_COUNT), PERIOD_COUNT)
WEIGHTS = np.random.default_rng(0).integers(1, 4, ROW_COUNT)
ROBUST_OPTIONS = frozendict(
    HC0={"cov": "HC0"},
    HC1_frequencies={"cov": "HC1", "frequencies": WEIGHTS},
    HC2_absorb={"cov": "HC2", "absorb": FIRMS},
    HC3_weights={"cov": "HC3", "weights": WEIGHTS},
    HC3_no_intercept={"cov": "HC3", "intercept": False},
    HAC={"cov": "HAC", "lags": 5},
    HAC_weights={"cov": "HAC", "weights": WEIGHTS},
    clusters={"clusters": FIRMS},
    clusters_frequencies={"clusters": FIRMS, "frequencies": WEIGHTS},
    clusters_absorb={"clusters": "firm", "absorb": ["firm", "period"], "weights": WEIGHTS},
    two_way={"clusters": ["firm", "period"]},
    absorb={"absorb": "firm"},
)


def draw_table(seed):
    """Return a panel with correlated numeric columns, a factor and heteroscedastic errors."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((ROW_COUNT, 5)) + 0.5 * rng.standard_normal((FIRM_COUNT, 5))[FIRMS]
    X[:, 4] = X[:, 0] + X[:, 1] + 0.7 * X[:, 4]
    levels = rng.integers(3, size=ROW_COUNT)
    noise = rng.standard_normal(ROW_COUNT) * np.exp(X[:, 2] / 3)
    noise += rng.standard_normal(FIRM_COUNT)[FIRMS] + rng.standard_normal(PERIOD_COUNT)[PERIODS]
    table = pd.DataFrame(X, columns=list("abcde"))
    table["level"] = pd.Categorical(levels)
    table["y"] = X[:, 0] + X[:, 1] + 0.7 * levels + noise
    return table.assign(firm=FIRMS, period=PERIODS)


def fit_terms(table, terms, options):
    return pf.ols(f"y ~ {' + '.join(terms) or 1}", table, **options)


def compute_term_test(table, terms, term, options):
    return fit_terms(table, sorted({*terms, term}), options).test(term)


def run_reference_search(table, terms, selected_terms, thresholds, options):
    """Return the (action, term, test) of each step of a search that refits every model."""
    p_enter, p_remove = thresholds
    steps = []
    while True:
        tests = {term: compute_term_test(table, selected_terms, term, options) for term in terms}
        removable_terms = [term for term in selected_terms if tests[term].pvalue > p_remove]
        addable_terms = [t for t in terms if t not in selected_terms and tests[t].pvalue <= p_enter]
        if removable_terms:
            term = max(removable_terms, key=lambda term: tests[term].pvalue)
        elif addable_terms:
            term = min(addable_terms, key=lambda term: tests[term].pvalue)
        else:
            return steps
        steps.append(("drop" if removable_terms else "add", term, tests[term]))
        selected_terms = set(selected_terms) ^ {term}


def assert_steps_equal(steps, expected_steps):
    actions, terms, tests = zip(*expected_steps, strict=True)
    assert steps["action"].tolist() == list(actions)
    assert steps["term"].tolist() == list(terms)
    for name in ("f", "pvalue", "df_num", "df_resid"):
        assert_allclose(steps[name], [getattr(test, name) for test in tests], rtol=1e-7)


def draw_persistent_panel(rng, effect=0.0):
    """Return X, y and the firms of 100 firms × 20 periods, with AR(0.8) columns and errors."""
    series = signal.lfilter([0.6], [1, -0.8], rng.standard_normal((101, 100, 40)))[..., 20:]
    X = series[1:].reshape(100, -1).T
    firms = np.arange(100).repeat(20)
    return X, effect * X[:, 0] + series[0].ravel() + rng.standard_normal(100)[firms], firms


def draw_factor_returns(rng, effect=0.0):
    """Return X, y and the dates of 60 dates × 200 assets, where 20 columns have random returns."""
    exposures = rng.standard_normal((200, 20))
    returns = 0.2 * rng.standard_normal((60, 20))
    returns[:, 0] += effect
    y = returns @ exposures.T + rng.standard_normal((60, 200))
    return np.tile(exposures, (60, 1)), y.ravel(), np.arange(60).repeat(200)


@pytest.mark.parametrize("name", ROBUST_OPTIONS)
@pytest.mark.parametrize("direction", ["forward", "backward", "stepwise"])
def test_forward_backward_and_stepwise_with_robust_options_equal_ols_refits(direction, name):
    table = draw_table(1)
    options = ROBUST_OPTIONS[name]
    # Without an intercept, the coding of a factor depends on the other terms of the formula.
    # The two-way covariance of this factor is indefinite, so it has no test.
    terms = list("abcde") if name in ("HC3_no_intercept", "two_way") else [*"abcde", "level"]
    formula = f"y ~ {' + '.join(terms)}"
    selection = getattr(pf, direction)(formula, table, p_enter=0.05, p_remove=0.1, **options)
    initial_terms = terms if direction == "backward" else []
    thresholds = (-1 if direction == "backward" else 0.05, 1 if direction == "forward" else 0.1)
    expected_steps = run_reference_search(table, terms, initial_terms, thresholds, options)
    assert_steps_equal(selection.steps, expected_steps)
    expected_fit = fit_terms(table, selection.selected, options)
    assert_allclose(selection.fit.stderr, expected_fit.stderr, rtol=1e-8)
    assert_allclose(selection.steps["r2"][-1], expected_fit.r2, rtol=1e-8)


@pytest.mark.parametrize("use_small_blocks", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("name", ["HC3_weights", "HAC", "clusters", "HC2_absorb"])
def test_forward_with_wide_x_adds_best_robust_term(name, convert, use_small_blocks):
    rng = np.random.default_rng(2)
    X = rng.standard_normal((ROW_COUNT, 300))
    y = X[:, 0] + rng.standard_normal(ROW_COUNT)
    options = ROBUST_OPTIONS[name]
    with apply_small_blocks(use_small_blocks):
        selection = pf.forward(convert(X), y, p_enter=1, max_terms=3, **options)
    for size, term in enumerate(selection.selected, 1):
        terms = selection.selected[:size]
        expected = pf.ols(X[:, terms], y, **options).test(size - 1)
        assert_allclose(selection.steps["f"][size - 1], expected.f, rtol=1e-7)
        screening = pf.screen(X, y, covariates=terms[:-1] or None, calibrate=False, **options)
        assert screening.top(1)["term"].tolist() == [term]


def test_stepwise_with_only_robust_significance_adds_term():
    rng = np.random.default_rng(3)
    x = np.append(rng.choice([-1.0, 1.0], 100), np.zeros(300))
    y = 0.2 * x + rng.standard_normal(400) * np.where(x, 0.2, 5)
    X = np.column_stack((rng.standard_normal((400, 5)), x))
    assert pf.stepwise(X, y, p_enter=0.001).selected == []
    assert pf.stepwise(X, y, p_enter=0.001, cov="HC3").selected == [5]


def test_stepwise_with_f_enter_and_clusters_compares_robust_f():
    table = draw_table(1)
    first_f = pf.stepwise("y ~ a", table, clusters="firm", f_enter=0).steps["f"][0]
    assert pf.stepwise("y ~ a", table, clusters="firm", f_enter=0.999 * first_f).selected == ["a"]
    assert pf.stepwise("y ~ a", table, clusters="firm", f_enter=1.001 * first_f).selected == []


def test_stepwise_with_few_clusters_ends_with_significant_terms_even_after_cycle():
    clusters = np.arange(40) // 8
    stop_reasons = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((40, 12))
        y = rng.standard_normal(40)
        selection = pf.stepwise(X, y, clusters=clusters, p_enter=0.1, p_remove=0.1)
        stop_reasons.add(selection.stop_reason)
        assert (selection.fit.coefficients["pvalue"][1:] <= 0.1).all()
    assert "cycle" in stop_reasons


def test_backward_with_partly_aliased_factors_equals_ols_test():
    table = draw_table(4)
    rng = np.random.default_rng(4)
    table["other"] = pd.Categorical(np.where(table.level == 1, 3, rng.integers(3, size=ROW_COUNT)))
    selection = pf.backward("y ~ a + level + other", table, cov="HC3", p_remove=0, min_terms=2)
    (term,) = selection.steps["term"]
    expected = pf.ols("y ~ a + level + other", table, cov="HC3").test(term)
    assert_steps_equal(selection.steps, [("drop", term, expected)])


@pytest.mark.parametrize("level_count", [30, 110])
def test_backward_and_stepwise_with_more_levels_than_clusters_exclude_factor(level_count):
    table = draw_table(5)
    table["level"] = pd.Categorical(np.arange(ROW_COUNT) % level_count)
    assert pf.stepwise("y ~ level + a", table, clusters="firm", p_enter=1).selected == ["a"]
    selection = pf.backward("y ~ level + a", table, clusters="firm")
    assert selection.selected == ["a"]
    assert np.isnan(selection.steps["f"]).all()


def test_forward_with_interactions_and_absorb_equals_ols_test():
    table = draw_table(6)
    table["y"] += 2 * table.a * table.b
    options = {"clusters": "firm", "absorb": "firm"}
    selection = pf.forward("y ~ a + b + c", table, interactions=True, start=["a", "b"], **options)
    assert selection.selected[2:] == ["a:b"]
    expected = pf.ols("y ~ a * b", table, **options).test("a:b")
    assert_allclose(selection.steps["f"][-1], expected.f, rtol=1e-7)


@pytest.mark.parametrize("terms", ["a + b + c", "c"])
def test_stepwise_with_absorb_predicts_saves_and_pickles_as_ols(tmp_path, terms):
    table = draw_table(7)
    options = {"clusters": "firm", "absorb": ["firm", "period"]}
    selection = pf.stepwise(f"y ~ {terms}", table, **options)
    expected = fit_terms(table, selection.selected, options).predict(table)
    selection.save(tmp_path / "model.json")
    for model in (
        selection,
        pf.load(tmp_path / "model.json"),
        pickle.loads(pickle.dumps(selection)),
    ):
        assert_allclose(model.predict(table), expected, rtol=1e-9)
    assert selection.fit.absorbed == ["firm", "period"]
    assert "CR1" in str(selection)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"criterion": "bic", "clusters": FIRMS}, "criterion.*clusters"),
        ({"criterion": "cv", "cov": "HC3"}, "criterion.*cov"),
        ({"permutations": 99, "cov": "HAC"}, "permutations.*cov"),
        ({"cov": "HC3", "absorb": np.arange(ROW_COUNT) == 7}, "row 7 has a leverage"),
    ],
)
def test_forward_with_undefined_robust_rule_raises_value_error(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        pf.forward("y ~ a + b", draw_table(8), **options)


@pytest.mark.parametrize("search", [pf.forward, pf.backward])
def test_forward_and_backward_with_cv_and_clusters_keep_classical_order_and_report_robust_tests(
    search,
):
    table = draw_table(9)
    formula = "y ~ a + b + c + d + level"
    selection = search(formula, table, criterion="cv", clusters="firm", rng=0)
    size = len(selection.selected)
    rule = {"p_enter": 1} if search is pf.forward else {"p_remove": 0, "min_terms": size}
    assert selection.selected == search(formula, table, max_terms=size, **rule).selected
    term = selection.steps["term"][-1]
    expected = compute_term_test(table, selection.selected, term, {"clusters": "firm"})
    assert_allclose(selection.steps["pvalue"][-1], expected.pvalue, rtol=1e-7)


@pytest.mark.parametrize("draw_panel", [draw_persistent_panel, draw_factor_returns])
def test_stepwise_with_clusters_on_null_panel_controls_false_selection_rate(draw_panel):
    rng = np.random.default_rng(10)
    counts = np.zeros(2)
    for _ in range(30):
        X, y, groups = draw_panel(rng)
        counts[0] += bool(pf.stepwise(X, y, clusters=groups, absorb=groups).selected)
        counts[1] += bool(pf.stepwise(X, y, absorb=groups).selected)
    assert counts[0] <= 4
    assert counts[1] >= 20


@pytest.mark.parametrize("draw_panel", [draw_persistent_panel, draw_factor_returns])
def test_stepwise_with_clusters_on_panel_with_effect_selects_term(draw_panel):
    rng = np.random.default_rng(11)
    for _ in range(10):
        X, y, groups = draw_panel(rng, 0.3)
        assert 0 in pf.stepwise(X, y, clusters=groups, absorb=groups).selected


def test_resample_with_clusters_finds_only_true_term():
    X, y, firms = draw_persistent_panel(np.random.default_rng(12), 0.5)
    table = pf.resample(X, y, splits=10, clusters=firms, absorb=firms, rng=0).table
    assert table[table["pvalue"] <= 0.05]["term"].tolist() == [0]


def test_stepwise_with_clusters_and_default_rule_makes_no_additional_pass():
    rng = np.random.default_rng(13)
    X = rng.standard_normal((1000, 3000))
    y = X[:, :8].sum(axis=1) + rng.standard_normal(1000)
    classical_source = CountingSource(X)
    robust_source = CountingSource(X)
    pf.stepwise(classical_source, y)
    selection = pf.stepwise(robust_source, y, clusters=np.arange(1000) // 5)
    assert sorted(selection.selected) == list(range(8))
    assert robust_source.pass_count <= classical_source.pass_count
