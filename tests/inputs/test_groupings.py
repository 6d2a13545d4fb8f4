"""Two-way clusters, absorbed factors in screens, and incomplete rows under mean imputation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.inputs.design import Design
from partialf.options import Options

FIRMS = np.arange(60) // 6
YEARS = np.arange(60) % 6


@pytest.fixture
def panel():
    values = np.random.default_rng(0).standard_normal((60, 4))
    return pd.DataFrame(values, columns=["a", "b", "z", "y"]).assign(firm=FIRMS, year=YEARS)


def build_design(X, y="y", **options):
    return Design(X, y, Options(**options), screening=True)


@pytest.mark.parametrize(
    "clusters",
    [
        ["firm", "year"],
        ("firm", YEARS),
        [FIRMS.tolist(), YEARS.astype("datetime64[D]")],
        np.column_stack((FIRMS, YEARS)),
        pl.DataFrame({"firm": FIRMS.astype(str), "date": YEARS.astype("datetime64[D]")}),
    ],
    ids=["labels", "mixed", "arrays", "matrix", "table"],
)
def test_design_with_two_cluster_columns_sets_both_dimensions(panel, clusters):
    sandwich = build_design(panel, clusters=clusters).error_model.sandwich
    assert_array_equal(sandwich.clusters, FIRMS)
    assert_array_equal(sandwich.second_clusters, YEARS)


@pytest.mark.parametrize("clusters", [["firm"], FIRMS.tolist(), FIRMS.astype(str).tolist()])
def test_design_with_one_cluster_column_sets_first_dimension(panel, clusters):
    sandwich = build_design(panel, clusters=clusters).error_model.sandwich
    assert_array_equal(sandwich.clusters, FIRMS)
    assert sandwich.second_clusters is None


@pytest.mark.parametrize("clusters", [[], ["firm", "year", "a"], [FIRMS] * 3, np.ones((60, 3))])
def test_design_with_invalid_cluster_column_count_raises_value_error(panel, clusters):
    with pytest.raises(ValueError, match="clusters must be one column, or two"):
        build_design(panel, clusters=clusters)


def test_design_with_constant_second_clusters_raises_value_error(panel):
    with pytest.raises(ValueError, match="clusters must have at least 2 distinct"):
        _ = build_design(panel, clusters=["firm", np.ones(60)]).error_model


def test_screen_with_absorb_covariates_and_interact_as_data_equals_ols(panel):
    screening = pf.screen(
        panel[["a"]], panel.y, covariates=panel.b, absorb=panel.firm, interact=panel.z
    )
    assert_allclose(screening.f, pf.ols("y ~ b + a * z", panel, absorb="firm").test("a:z").f)


def test_design_with_absorb_and_covariates_lists_only_absorbed_terms(panel):
    design = build_design(panel, covariates=["z"], absorb=["firm", panel.year.rename("period")])
    assert [design.labels[term] for term in design.absorbed_terms] == ["firm", "period"]


def test_screen_with_absorbed_column_as_covariate_raises_value_error(panel):
    with pytest.raises(ValueError, match=r"absorb.*covariates"):
        pf.screen(panel, "y", absorb="firm", covariates="firm")


def test_screen_with_mean_policy_and_incomplete_confounder_finds_only_true_term():
    rng = np.random.default_rng(0)
    z = 2 * rng.standard_normal(1000)
    X = z[:, None] + rng.standard_normal((1000, 100))
    y = z + 0.3 * (X[:, 0] - z) + rng.standard_normal(1000)
    z[:100] = np.nan
    pvalues = pf.screen(X, y, covariates=z, missing="mean").adjusted_pvalue("holm")
    assert np.flatnonzero(pvalues < 0.05).tolist() == [0]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a + z", {"covariates": "z"}),
        ("y ~ a + z", {"interact": "z"}),
        ("y ~ a", {"absorb": "z"}),
        ("y ~ a + exp(z)", {"covariates": "exp(z)"}),
        ("y ~ a + C(z > 0)", {"covariates": "C(z > 0)"}),
    ],
)
def test_design_with_mean_policy_drops_only_rows_with_missing_covariate(panel, formula, options):
    panel.loc[3, "z"] = panel.loc[4, "a"] = np.nan
    design = build_design(formula, panel, missing="mean", **options)
    assert_array_equal(design.problem.row_set.indices, np.delete(np.arange(60), 3))


def test_design_with_mean_policy_and_several_responses_drops_only_empty_rows(panel):
    panel.loc[[3, 4], "y"] = panel.loc[[4, 5], "z"] = np.nan
    problem = build_design(panel, ["y", "z"], missing="mean").problem
    assert_array_equal(problem.y, panel[["y", "z"]].drop(4).T)
    assert build_design(panel, "y", missing="mean").problem.row_set.size == 58
