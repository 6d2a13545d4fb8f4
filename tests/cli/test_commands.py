"""The results of the commands, compared with the library's."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.cli.samples import CSV_TEXT, SURVEY, TABLE, write_file


@pytest.fixture(autouse=True)
def write_data_files(sample_files):
    write_file(CSV_TEXT)


def test_stepwise_with_json_format_writes_full_precision(run_cli):
    result = run_cli("stepwise data.csv --response y --p-enter 0.2 --covariates g --format json")
    expected = pf.stepwise(TABLE, "y", p_enter=0.2, covariates=["g"])
    document = result.document
    assert list(document) == ["selected", "stop_reason", "steps", "coefficients"]
    assert document["selected"] == expected.selected
    assert_allclose([step["f"] for step in document["steps"]], expected.steps["f"], rtol=1e-12)


def test_screen_with_csv_format_writes_full_precision(run_cli):
    table = run_cli("screen data.csv --response y --adjust holm --format csv").table
    expected = np.sort(pf.screen(TABLE, "y").adjusted_pvalue("holm"))
    assert_allclose(table.adjusted_pvalue, expected, rtol=1e-12)


def test_screen_with_json_format_writes_nan_as_null(run_cli):
    result = run_cli("screen data.csv --response y --format json --exclude größe,b c d e")
    assert result.document[0]["coef"] is None


def test_screen_with_csv_format_escapes_spreadsheet_formula(run_cli):
    write_file(CSV_TEXT.replace(",b,", ",=1+1,"))
    assert "\n'=1+1," in run_cli("screen data.csv --response y --format csv").text


@pytest.mark.parametrize(
    ("within", "flags"), [(None, ""), ("response", "--within response --no-calibrate")]
)
def test_screen_with_several_responses_adjusts_within_requested_scope(run_cli, within, flags):
    result = run_cli(f"screen data.csv --response y,b --adjust holm --top 3 --format csv {flags}")
    screening = pf.screen(TABLE, ["y", "b"])
    pvalues = screening.adjusted_pvalue("holm", within, calibrate=within is None)
    expected = [
        pvalues[screening.terms.index(row["term"]), screening.responses.index(row["response"])]
        for row in screening.top(3, within)
    ]
    assert_allclose(result.table.adjusted_pvalue, expected)


@pytest.mark.parametrize("command", ["screen", "stepwise", "ols"])
@pytest.mark.parametrize(
    ("output_format", "stream"), [("table", "stdout"), ("csv", "stderr"), ("json", "stderr")]
)
def test_cli_with_dropped_rows_reports_row_counts_in_each_format(
    run_cli, command, output_format, stream
):
    TABLE.assign(b=TABLE.b.mask(TABLE.index < 4)).to_csv("data.csv", index=False)
    result = run_cli(f"{command} data.csv --response y --missing drop --format {output_format}")
    assert "26 of 30 rows" in getattr(result, stream)
    assert "'b' (4)" in getattr(result, stream)


def test_screen_with_max_pvalue_and_several_responses_equals_screen_hits(run_cli):
    hits = run_cli("screen data.csv --response y,b --max-pvalue 0.01 --format json").document
    assert len(hits) == len(pf.screen_hits(TABLE, ["y", "b"], 0.01)) > 0


def test_best_subset_with_each_size_writes_all_sizes(run_cli):
    document = run_cli("best-subset data.csv --response y --each-size --format json").document
    assert document["selected"] == pf.best_subset(TABLE, "y").selected
    assert len(document["sizes"]) == 6


def test_forward_with_zero_p_enter_prints_empty_selection(run_cli):
    result = run_cli("forward data.csv --response y --p-enter 0 --format json")
    assert result.document["selected"] == []


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--absorb site --clusters site", {"absorb": "site", "clusters": "site"}),
        ("--exclude site --ar", {"exclude": "site", "correlation": pf.AR()}),
        ("--exclude site --ar 2", {"exclude": "site", "correlation": pf.AR(2)}),
        ("--random-intercept SITE", {"correlation": pf.RandomIntercept("site")}),
    ],
)
def test_ols_with_error_model_equals_library(run_cli, flags, options):
    document = run_cli(f"ols survey.csv --response y --factor g {flags} --format json").document
    expected = pf.ols(SURVEY.astype({"g": "category"}), "y", **options)
    assert_allclose([row["stderr"] for row in document["coefficients"]], expected.stderr)


def test_screen_with_covariate_as_clusters_equals_library(run_cli):
    flags = "--response y --exclude g --factor site --covariates site --clusters site --format csv"
    sites = pd.Categorical(SURVEY.site)
    expected = pf.screen(SURVEY.iloc[:, :4], SURVEY.y, covariates=sites, clusters=sites)
    assert_allclose(run_cli(f"screen survey.csv {flags}").table.f, expected.top()["f"])


def test_screen_pairs_and_stepwise_on_data_with_interaction_report_interacting_pair(run_cli):
    flags = "survey.csv --response y --factor g --format csv"
    assert run_cli(f"screen-pairs {flags}").table.loc[0, ["term", "other"]].tolist() == ["a", "b"]
    assert {"a:b", "b:a"} & set(run_cli(f"stepwise {flags} --interactions").table.term)


@pytest.mark.parametrize(("index_label", "flags"), [(None, ""), ("day", "--exclude day")])
def test_stepwise_with_date_column_equals_date_index(run_cli, index_label, flags):
    walks = np.random.default_rng(0).standard_normal((200, 30)).cumsum(axis=0)
    table = pd.DataFrame(walks, pd.date_range("2020-01-01", periods=200)).add_prefix("x")
    table.to_csv("walks.csv", index_label=index_label)
    expected = pf.stepwise(table, "x0").selected
    assert len(expected) < len(pf.stepwise(table.reset_index(drop=True), "x0").selected)
    result = run_cli(f"stepwise walks.csv --response x0 --format json {flags}")
    assert result.document["selected"] == expected


@pytest.mark.large
def test_demo_command_with_defaults_selects_exactly_the_true_predictors(run_cli):
    assert "selected 6 of the 6 true predictors, and 0 other terms" in run_cli("demo").text


@pytest.mark.large
def test_screen_with_closed_pipe_prints_no_error():
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((10, 3000))).add_prefix("x")
    table.to_csv("wide.csv")
    command = [sys.executable, "-m", "partialf", "screen", "wide.csv", "--response=x0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--format=csv"], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
