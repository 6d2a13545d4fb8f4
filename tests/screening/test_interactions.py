from itertools import combinations

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import partialf as pf
from partialf.sklearn import AveragedRegressor, StepwiseRegressor, StepwiseSelector
from tests.noise import estimate_false_interaction_rates
from tests.oracle import SEEDS, apply_small_blocks

COLUMN_NAMES = list("abcdefg")


def make_ill_conditioned_table(seed, row_count=70):
    """Return a table with large means, collinear, sparse and constant columns, and a factor."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((row_count, 7)), columns=COLUMN_NAMES)
    table["y"] = table.a * table.b * rng.integers(3) + table.b + rng.standard_normal(row_count)
    table["a"] += rng.choice([0, 1e3])
    table["c"] = table.b + rng.choice([0, 1e-4, 0.1]) * table.c
    table["d"], table["e"] = 1.0 * (rng.random((2, row_count)) < 0.06)
    table["f"] = rng.choice([3, 0]) + table.f * rng.integers(2)
    return table.assign(g=rng.choice(list("uvw"), row_count), z=rng.standard_normal(row_count))


def make_fit_options(flags, row_count=70):
    is_weighted, intercept = flags
    return {
        "weights": np.arange(row_count) % 4 + 0.5 if is_weighted else None,
        "intercept": intercept,
    }


FIT_OPTIONS = st.tuples(st.booleans(), st.booleans()).map(make_fit_options)


def compute_ols_interaction_test(table, a, b, **options):
    return pf.ols(f"y ~ z + {a} * {b}", table, **options).test(f"{a}:{b}")


@given(
    SEEDS,
    st.sampled_from("abdg"),
    FIT_OPTIONS,
    st.sampled_from(["raise", "mean", "pairwise"]),
    st.booleans(),
)
def test_screen_with_interact_equals_ols_interaction_test(
    seed, exposure, options, missing, use_small_blocks
):
    table = make_ill_conditioned_table(seed)
    table.loc[[0, 9], "c"] = 1.0 if missing == "raise" else np.nan
    with apply_small_blocks(use_small_blocks):
        screening = pf.screen(
            table, "y", interact=exposure, covariates="z", missing=missing, **options
        )
        hits = pf.screen_hits(
            table,
            "y",
            0.3,
            interact=table[exposure],
            exclude=exposure,
            covariates="z",
            missing=missing,
            **options,
        )
    tests = [
        compute_ols_interaction_test(
            table, name, exposure, missing=missing.replace("pairwise", "drop"), **options
        )
        for name in screening.terms
    ]
    assert_allclose(
        [screening.df_num, screening.df_resid, screening.f],
        np.transpose([(test.df_num, test.df_resid, test.f) for test in tests]),
        rtol=1e-5,
        atol=1e-9,
    )
    assert set(screening.status[np.isnan(screening.f)]) <= {"aliased", "constant"}
    assert_allclose(np.sort(hits["f"]), np.sort(screening.f[screening.pvalue <= 0.3]), rtol=1e-6)


@given(SEEDS, FIT_OPTIONS, st.sampled_from([1, 0.2, 0.01]), st.booleans())
def test_screen_pairs_with_pvalue_threshold_equals_exhaustive_ols(
    seed, options, max_pvalue, use_small_blocks
):
    table = make_ill_conditioned_table(seed)
    with apply_small_blocks(use_small_blocks):
        pairs = pf.screen_pairs(table, "y", max_pvalue, covariates="z", calibrate=False, **options)
    tests = {
        pair: compute_ols_interaction_test(table, *pair, **options)
        for pair in combinations(COLUMN_NAMES, 2)
    }
    expected = {pair: test.f for pair, test in tests.items() if test.pvalue <= max_pvalue}
    assert {(row["term"], row["other"]): row["f"] for row in pairs} == pytest.approx(
        expected, rel=1e-4, abs=1e-8
    )
    if len(pairs):
        test_count = sum(test.df_num > 0 for test in tests.values())
        assert_allclose(pairs["fdr"][-1], min(pairs["pvalue"][-1] * test_count / len(pairs), 1))


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        sparse.csr_array,
        lambda X: X.astype("i1"),
        lambda X: da.from_array(X, (30, 9)),
    ],
)
@pytest.mark.parametrize("use_small_blocks", [False, True])
def test_screen_screen_pairs_and_stepwise_with_interactions_in_any_storage_equal_dense(
    convert, use_small_blocks
):
    rng = np.random.default_rng(0)
    X, exposure = rng.integers(0, 3, (80, 12)).astype(float), rng.standard_normal(80)
    y = X[:, 2] * X[:, 5] + rng.standard_normal(80)

    def compute_results(X):
        return (
            pf.screen(X, y, interact=exposure).f,
            pf.screen_pairs(X, y, 0.1)["f"],
            pf.stepwise(X, y, interactions=True).steps["f"],
        )

    expected = compute_results(X)
    with apply_small_blocks(use_small_blocks):
        for actual, expected_values in zip(compute_results(convert(X)), expected, strict=True):
            assert_allclose(actual, expected_values, rtol=1e-7)


@pytest.mark.parametrize("covariance_options", [{"cov": "HC3"}, {"clusters": np.arange(70) % 13}])
def test_screen_and_screen_pairs_with_robust_covariance_equal_ols(covariance_options):
    table = make_ill_conditioned_table(1)[["a", "b", "g", "z", "y"]]
    expected = [
        compute_ols_interaction_test(table, name, "b", **covariance_options).f for name in "ag"
    ]
    assert_allclose(
        pf.screen(table, "y", interact="b", covariates="z", **covariance_options).f,
        expected,
        rtol=1e-6,
    )
    assert_allclose(
        np.sort(pf.screen_pairs(table, "y", 1, covariates="z", **covariance_options)["f"]),
        np.sort([*expected, compute_ols_interaction_test(table, "a", "g", **covariance_options).f]),
        rtol=1e-6,
    )


def test_screen_screen_pairs_and_forward_with_correlation_form_products_before_whitening():
    table, model = (
        make_ill_conditioned_table(2)[["a", "b", "z", "y"]],
        pf.RandomIntercept(np.arange(70) % 5),
    )
    table["y"] += np.arange(70) % 5 + 4 * (table.a - table.a.mean()) * table.b + 4 * table.a
    expected = pf.screen("y ~ a * b", table, covariates="b", correlation=model).f[-1]
    assert_allclose(pf.screen("y ~ a + b", table, interact="b", correlation=model).f, expected)
    expected = pf.screen("y ~ a * b", table, correlation=model).f[-1]
    assert_allclose(pf.screen_pairs("y ~ a + b", table, correlation=model)["f"], expected)
    steps = [
        pf.forward(
            formula,
            table,
            start=["a", "b"],
            p_enter=1,
            max_terms=3,
            correlation=model,
            interactions="*" not in formula,
        ).steps["f"]
        for formula in ("y ~ a * b", "y ~ a + b")
    ]
    assert_allclose(*steps)


@given(SEEDS, st.sampled_from([pf.forward, pf.stepwise]), st.booleans(), st.booleans())
def test_forward_and_stepwise_with_interactions_equal_search_of_expanded_formula(
    seed, search, is_weighted, use_small_blocks
):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        1.0 * (rng.random((120, 5)) < 0.5) + 50 * rng.integers(2), columns=COLUMN_NAMES[:5]
    ).assign(g=rng.choice(list("uvw"), 120))
    centred_table = table[COLUMN_NAMES[:5]] - table.a.min()
    table["y"] = (
        centred_table @ rng.standard_normal(5)
        + 2 * centred_table.a * (centred_table.b + (table.g == "v"))
        + rng.standard_normal(120)
    )
    options = make_fit_options((is_weighted, True), 120) | {"p_enter": 0.1}
    expected = search("y ~ (a + b + c + d + e + g)^2", table, **options)
    with apply_small_blocks(use_small_blocks):
        selection = search(table, "y", interactions=True, **options)
    assert list(selection.steps["term"]) == list(expected.steps["term"])
    assert_allclose(selection.steps["f"], expected.steps["f"], rtol=1e-6)
    assert_allclose(selection.predict(table), expected.predict(table), atol=1e-7)
    assert_allclose(selection.fit.anova(2)["f"], expected.fit.anova(2)["f"], rtol=1e-6)


def make_quadratic_problem(row_count=200):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, 50))
    return X, 2 * X[:, 3] + X[:, 7] + X[:, 3] * X[:, 7] + X[:, 7] ** 2 + rng.standard_normal(
        row_count
    )


def test_stepwise_with_interactions_counts_products_as_candidates_and_saves_them(tmp_path):
    X, y = make_quadratic_problem()
    X[0, 3] = np.nan
    selection = pf.stepwise(X, y, interactions=True, missing="mean")
    assert (set(selection.selected), selection.p_enter) == ({3, 7, "3:7", "7^2"}, 0.05 / 53)
    selection.save(tmp_path / "model.json")
    assert_allclose(pf.load(tmp_path / "model.json").predict(X), selection.fit.fitted)


def test_resample_and_estimators_with_interactions_select_true_products():
    X, y = make_quadratic_problem(400)
    assert {"3:7", "7^2"} <= set(
        pf.forward(X, y, criterion="cv", rng=0, max_terms=8, interactions=True).selected
    )
    table = pf.resample(X, y, 10, rng=0, interactions=True).table
    assert {"3:7", "7^2"} <= set(table["term"][table["pvalue"] < 0.05]) <= {3, 7, "3:7", "7^2"}
    assert StepwiseSelector(interactions=True).fit(X, y).get_support(indices=True).tolist() == [
        3,
        7,
    ]
    for model in (
        StepwiseRegressor(interactions=True),
        AveragedRegressor(10, interactions=True, max_terms=6),
    ):
        assert model.fit(X, y).score(X, y) > 0.85


def test_stepwise_with_interactions_and_wide_factor_selects_true_terms():
    X, y = make_quadratic_problem()
    table = pd.DataFrame(X).assign(g=pd.Categorical(np.arange(200) % 9))
    y += np.arange(200) % 9 / 2
    with apply_small_blocks():
        selection = pf.stepwise(table, y, interactions=True)
    assert set(selection.selected) == {3, 7, "g", "3:7", "7^2"}
    assert_allclose(selection.steps["rss"][-1], selection.fit.rss)


@pytest.mark.parametrize("errors", ["normal", "lognormal"])
@pytest.mark.large
def test_screen_screen_pairs_and_stepwise_on_heteroscedastic_null_control_false_interactions(
    errors,
):
    uncalibrated_rate, *calibrated_rates = estimate_false_interaction_rates(errors, 100)
    assert uncalibrated_rate > 0.6
    assert max(calibrated_rates) <= 0.09


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (
            lambda table: pf.screen_pairs(np.ones((9, 70_000), "i1"), table.y[:9].to_numpy()),
            "limit of screen_pairs is 2,000,000,000 pairs",
        ),
        (
            lambda table: pf.screen_pairs(np.ones((9, 5000)), table.y[:9].to_numpy(), cov="HC3"),
            "limit is 10,000,000 pairs that cannot be filtered",
        ),
        (
            lambda table: pf.screen("y ~ a * b + z", table, interact="z"),
            "interact requires .* main effect; got the interaction 'a:b'",
        ),
        (
            lambda table: pf.screen(table, "y", interact="z", permutations=9),
            "permutations .* cannot be combined with interact",
        ),
        (
            lambda table: pf.backward(table, "y", interactions=True),
            "interactions=True .* requires forward or stepwise",
        ),
        (
            lambda table: pf.ols("y ~ .^2", pd.DataFrame(np.ones((3, 300))).assign(y=1)),
            "screen_pairs",
        ),
    ],
)
def test_public_functions_with_interactions_and_unsupported_input_raise_value_error(
    function, pattern
):
    with pytest.raises(ValueError, match=pattern):
        function(make_ill_conditioned_table(0))


def test_stepwise_with_interactions_and_unbounded_aic_or_large_means_raises_value_error():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 15))
    y = X[:, :3].sum(axis=1) + rng.standard_normal(50)
    with pytest.raises(ValueError, match="max_terms"):
        pf.stepwise(X, y, criterion="aic", interactions=True)
    y += 3 * X[:, 0] * X[:, 1]
    with pytest.raises(ValueError, match="Subtract the column means from X"):
        pf.stepwise(X[:, :2] + 1e8, y, p_enter=0.5, interactions=True).predict(X[:, :2])
