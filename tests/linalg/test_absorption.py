import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.sklearn import StepwiseRegressor
from tests.oracle import SEEDS, apply_small_blocks

FACTOR_STRUCTURES = st.sampled_from(["crossed", "nested", "disconnected"])

PYFIXEST_STDERRS = [[0.0777618456, 0.0845903966], [0.0938935767, 0.106950357]]


def make_panel(seed, structure="crossed", row_count=90, firm_count=12):
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(firm_count, size=row_count), rng.integers(5, size=row_count)
    year = {"crossed": year, "nested": firm % 5, "disconnected": year % 3 + 3 * (firm % 2)}[
        structure
    ]
    table = pd.DataFrame(rng.standard_normal((row_count, 3)), columns=list("abc"))
    table["a"] += rng.choice([0, 1e4]) + firm / 4
    table["size"] = rng.standard_normal(firm_count)[firm]
    table["y"] = (
        table.a
        + table.b / 2
        + np.sin(firm) * rng.integers(3)
        + year / 4
        + rng.standard_t(4, row_count)
    )
    return table.assign(firm=pd.Categorical(firm), year=pd.Categorical(year))


def make_weight_options(weight_type, row_count=90):
    rng = np.random.default_rng(0)
    return {
        "": {},
        "weights": {"weights": rng.uniform(0.3, 3, row_count)},
        "frequencies": {"frequencies": rng.integers(0, 4, row_count)},
    }[weight_type]


WEIGHT_OPTIONS = st.sampled_from(["", "weights", "frequencies"]).map(make_weight_options)


@given(
    SEEDS,
    FACTOR_STRUCTURES,
    WEIGHT_OPTIONS,
    st.sampled_from([["firm"], ["year", "firm"]]),
    st.sampled_from([None, "HC1"]),
    st.booleans(),
)
def test_ols_with_absorb_equals_ols_with_indicator_columns(
    seed, structure, options, factors, cov, use_small_blocks
):
    table = make_panel(seed, structure)
    indicator_fit = pf.ols(f"y ~ {' + '.join(factors)} + a + size + b", table, cov=cov, **options)
    with apply_small_blocks(use_small_blocks):
        fit = pf.ols("y ~ a + size + b", table, absorb=factors, cov=cov, **options)
        assert (fit.terms, fit.absorbed, fit.df_resid) == (
            ["a", "size", "b"],
            factors,
            indicator_fit.df_resid,
        )
        assert_allclose(
            [fit.coef, fit.stderr], [indicator_fit.coef[-3:], indicator_fit.stderr[-3:]], rtol=1e-7
        )
        assert_allclose(fit.f, indicator_fit.test(["a", "size", "b"]).f, rtol=1e-7)
        for name in "rss", "r2", "adj_r2", "aic", "bic", "residuals", "fitted", "leverage":
            assert_allclose(getattr(fit, name), getattr(indicator_fit, name), rtol=1e-8, atol=1e-8)
        assert_allclose(fit.predict(table.iloc[fit.rows]), indicator_fit.fitted, atol=1e-8)
        assert_allclose(
            fit.add(table[["c"]]).drop("b").fitted,
            indicator_fit.add(table[["c"]]).drop("b").fitted,
            atol=1e-8,
        )


def test_ols_with_absorb_and_clusters_equals_pyfixest():
    table = make_panel(0, row_count=400, firm_count=40)
    for clusters, expected in {"firm": PYFIXEST_STDERRS[0], "year": PYFIXEST_STDERRS[1]}.items():
        fit = pf.ols("y ~ a + b", table, absorb=["firm", "year"], clusters=clusters)
        assert_allclose(fit.stderr, expected, rtol=1e-7)


def test_ols_with_absorb_as_index_or_array_equals_label_before_and_after_save(tmp_path):
    table = make_panel(1).drop(columns=["year", "size"])
    expected, codes = pf.ols(table, "y", absorb="firm"), table.firm.to_numpy(int)
    text_table = table.assign(firm=[f"{code:03}" for code in codes])
    for fit in (
        pf.ols(text_table, "y", absorb="firm"),
        pf.ols("y ~ .", table.assign(firm=codes), absorb="firm"),
        pf.ols(table[["a", "b", "c"]], table.y, absorb=codes),
        pf.ols(np.c_[table[["a", "b", "c"]], codes], table.y, absorb=3),
    ):
        assert_allclose(fit.coef, expected.coef)
    expected.save(tmp_path / "model.json")
    model = pf.load(tmp_path / "model.json")
    assert_allclose(model.predict(table), expected.fitted)
    assert_allclose(model.predict(table.iloc[0].to_dict()), expected.fitted[:1])
    assert "Absorbed, on 12 df: firm." in repr(expected)
    with pytest.raises(ValueError, match="no intervals"):
        model.predict_interval(table)
    with pytest.raises(ValueError, match="level 99"):
        model.predict(table.assign(firm=99))


def test_predict_with_non_estimable_level_combination_returns_nan():
    table = make_panel(2, "disconnected")
    fit = pf.ols("y ~ a + size", table, absorb=["firm", "year"])
    for change in {"year": (table.year.astype(int) + 3) % 6}, {"size": table["size"] + 1}:
        assert np.isnan(fit.predict(table.assign(**change), unseen="nan")).all()


@settings(max_examples=settings().max_examples // 2)
@given(
    SEEDS,
    FACTOR_STRUCTURES,
    WEIGHT_OPTIONS,
    st.sampled_from([None, ["firm"], ["c", "year"], ["firm", "year"]]),
    st.booleans(),
)
def test_public_functions_with_wide_factors_equal_indicator_column_results(
    seed, structure, options, covariates, intercept
):
    table = make_panel(seed, structure).assign(
        z=lambda table: table.b + table.y**2 / 1e4, constant=3.0
    )
    options = options | {"covariates": covariates, "intercept": intercept}

    def compute_results():
        screening = pf.screen(table, ["y", "z"], permutations=19, rng=0, **options)
        single_response = pf.screen(table, "y", **options)
        yield from (
            screening.f,
            screening.df_num,
            screening.df_resid,
            screening.fwer_pvalue,
            single_response.f,
            np.log(single_response.calibrated_pvalue).round(2) * intercept,
        )
        yield pf.screen_hits(table, ["y", "z"], 0.05, **options)["f"]
        yield pf.screen(table, "y", cov="HC1", **options).f
        for search, rule in (
            (pf.stepwise, {"p_enter": 0.1}),
            (pf.backward, {"criterion": "aic"}),
            (pf.forward, {}),
            (pf.best_subset, {}),
        ):
            selection = search(table, "y", exclude=["z", "constant", "size"], **rule, **options)
            yield from (selection.steps[name] for name in ("df_num", "df_resid", "f", "r2", "bic"))
            yield selection.fit.fitted

    expected = list(compute_results())
    with use_block_sizes(BlockSizes(max_narrow_factor_columns=3)):
        for actual, expected_values in zip(compute_results(), expected, strict=True):
            assert_allclose(
                actual,
                expected_values,
                rtol=1e-6,
                atol=0.011 if np.array_equal(expected_values, expected_values.round(2)) else 1e-9,
            )


def test_screen_with_column_in_span_of_wide_covariate_reports_aliased():
    table = make_panel(3).assign(constant=2.0).drop(columns="year")
    with apply_small_blocks():
        assert pf.screen(table, "y", covariates="firm").status.tolist() == [
            "ok",
            "ok",
            "ok",
            "aliased",
            "constant",
        ]
        with pytest.raises(ValueError, match="fitted perfectly by the covariates"):
            pf.screen(table, "size", covariates="firm")


@pytest.mark.large
def test_public_functions_with_20000_level_factor_match_within_estimator():
    table = make_panel(4, row_count=60_000, firm_count=20_000).drop(columns="size")
    table["y"] += 3 * np.cos(table.firm.astype(int))
    within_residuals = table.y - table.groupby("firm").y.transform("mean")
    level_count = table.firm.nunique()
    f = (
        (table.y.var() * 59_999 / (within_residuals @ within_residuals) - 1)
        * (60_000 - level_count)
        / (level_count - 1)
    )
    assert_allclose([pf.screen(table, "y").f[3], pf.ols("y ~ firm", table).f], f)
    model = StepwiseRegressor().fit(table.drop(columns="y"), table.y)
    assert sorted(model.selection_.selected) == ["a", "b", "firm", "year"]
    fit = pf.ols("y ~ a + b", table, absorb=["firm", "year"])
    assert_allclose(
        pickle.loads(pickle.dumps(model)).predict(table.drop(columns="y")), fit.fitted, atol=1e-7
    )
    assert "Backward selection" in repr(pf.backward(table, "y"))


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (
            lambda table: pf.ols(
                "y ~ a", table.assign(other=table.firm.to_numpy()[::-1]), absorb=["firm", "other"]
            ),
            "absorbed factors other than the widest .* limit is 10,000",
        ),
        (lambda table: pf.ols("y ~ a * firm", table), "interactions expand"),
        (
            lambda table: pf.screen(table, "y", covariates="firm", missing="pairwise"),
            'missing="pairwise", the limit on covariates',
        ),
        (lambda table: pf.screen(table, "y", correlation=pf.AR(1)), "limit is 10,000"),
        (lambda table: pf.screen(table[["y", "firm"]], "firm"), "Pool rare levels"),
        (lambda table: pf.screen(table, "y", interact="firm"), "Pool rare levels"),
        (lambda table: pf.screen_pairs(table, "y"), "Pool rare levels"),
        (
            lambda table: pf.screen(table[:9], "y", frequencies=np.full(9, 10**6), permutations=9),
            "limit on the sum of frequencies is 1,000,000",
        ),
        (
            lambda table: pf.forward(np.ones((3, 10_002)), [1, 2, 4], min_terms=10_001),
            "min_terms must not exceed the limit of 10,000 model columns",
        ),
    ],
)
@pytest.mark.large
def test_public_functions_with_input_above_size_limit_raise_value_error(function, pattern):
    with pytest.raises(ValueError, match=pattern):
        function(make_panel(5, row_count=60_000, firm_count=20_000))
