"""The flags for times, clusters and absorbed factors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.genotypes import draw_genotypes, write_plink_files


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    rows = rng.permutation(120)
    table = pd.DataFrame(rng.standard_normal((120, 3)), columns=["a", "b", "y"])
    table["y"] += table.a
    table = table.assign(firm=[f"{row // 12:03}" for row in rows], year=2000 + rows % 12)
    table.to_csv("panel.csv", index=False)
    return table


@pytest.fixture
def series():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((60, 2)).cumsum(axis=0), columns=["a", "y"])
    dated_table = table.set_axis(pd.date_range("2020-01-01", periods=60)).sample(
        frac=1, random_state=0
    )
    dated_table.to_csv("indexed.csv")
    dated_table.to_csv("series.csv", index_label="date")
    dated_table.reset_index(names="date").to_parquet("series.parquet")
    return table


@pytest.mark.parametrize(
    "arguments",
    [
        "series.csv --time DATE",
        "series.csv --exclude date",
        "series.parquet --time date",
        "indexed.csv",
    ],
)
def test_cli_with_shuffled_dates_fits_and_predicts_in_time_order(run_cli, series, arguments):
    command = f"ols {arguments} --formula 'y ~ lag(a)' --missing drop --ar 1 --save model.json"
    expected = pf.ols("y ~ lag(a)", series, missing="drop", correlation=pf.AR(1))
    assert_allclose(run_cli(command, "--format", "json").document["f"], expected.f)
    predictions = run_cli(f"predict model.json {arguments.split()[0]} --format json").document
    input_order = series.sample(frac=1, random_state=0).index
    assert_allclose(pd.DataFrame(predictions)["prediction"], expected.predict(series)[input_order])


def test_cli_with_grouped_lag_reads_by_and_time_columns(run_cli, panel):
    formula = "y ~ lag(a, by='firm')"
    flags = "--time year --clusters firm year --missing drop --save model.json --format json"
    expected = pf.ols(formula, panel, time="year", clusters=["firm", "year"], missing="drop")
    document = run_cli(f"ols panel.csv {flags}", "--formula", formula).document
    assert_allclose(document["f"], expected.f)
    predictions = pd.DataFrame(run_cli("predict model.json panel.csv --format json").document)
    assert_allclose(predictions["prediction"], expected.predict(panel))


def test_cli_screen_with_two_way_clusters_and_absorb_equals_library_table(run_cli, panel):
    flags = "--response y --absorb firm --time year --format csv --clusters firm year"
    table = run_cli(f"screen {flags} panel.csv").table
    expected = pf.screen(panel, "y", absorb="firm", time="year", clusters=["firm", "year"]).top(2)
    assert list(table) == list(expected.columns)
    assert_allclose(table["calibrated_pvalue"], expected["calibrated_pvalue"])


def test_cli_stepwise_with_clusters_and_absorb_equals_library(run_cli, panel):
    flags = "--response y --absorb firm --clusters firm --time year --table coefficients"
    table = run_cli(f"stepwise panel.csv {flags} --format csv").table
    expected = pf.stepwise(panel, "y", absorb="firm", clusters="firm", time="year").fit.coefficients
    assert list(table) == list(expected.columns)
    assert_allclose(table["stderr"], expected["stderr"])


def test_cli_with_bfile_reads_time_and_clusters_from_file(run_cli, panel):
    counts = draw_genotypes(np.random.default_rng(0), 120, 3)
    write_plink_files("cohort", counts)
    panel.assign(IID=pf.read_bed("cohort").samples).to_csv("traits.csv", index=False)
    flags = "--response y --absorb firm --covariates a --time year --clusters firm year"
    table = run_cli(f"screen traits.csv --bfile cohort {flags} --format csv").table
    expected = pf.screen(
        counts, panel.y, absorb=panel.firm, covariates=panel.a, clusters=panel[["firm", "year"]]
    )
    assert_allclose(np.sort(table["f"]), np.sort(expected.f))
