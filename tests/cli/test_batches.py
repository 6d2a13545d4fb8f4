"""Search commands with groups or several responses, and ``partialf compile``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.cli.samples import ALLELE_COUNTS, SURVEY, TRAITS, write_file

pytestmark = pytest.mark.usefixtures("sample_files")

BY_GROUP = "survey.csv --response y --by G --exclude site --p-enter 0.2"


@pytest.mark.parametrize("command", ["stepwise", "forward", "backward"])
def test_search_and_predict_with_by_equal_one_search_per_group(run_cli, command):
    flags = "survey.csv --response y --by G --exclude site --criterion aic --save models.json"
    steps = run_cli(f"{command} {flags} --format json").document["steps"]
    predictions = run_cli("predict models.json survey.csv").table.prediction
    for group, rows in SURVEY.drop(columns="site").groupby("g"):
        expected = getattr(pf, command)(rows.drop(columns="g"), "y", criterion="aic")
        terms = [step["term"] for step in steps if step["group"] == group]
        assert terms == expected.steps["term"].tolist()
        assert_allclose(predictions[rows.index], expected.predict(rows))


def test_stepwise_and_predict_with_bfile_and_several_responses_equal_single_searches(run_cli):
    flags = "traits.tsv --bfile cohort --response y b --covariates a --save models.json"
    models = run_cli(f"stepwise {flags} --table models --format csv").table.set_index("response")
    table = run_cli("predict models.json traits.tsv --bfile cohort").table.sort_values("IID")
    assert table.columns.tolist() == ["IID", "y", "b"]
    for name in ("y", "b"):
        expected = pf.stepwise(ALLELE_COUNTS, TRAITS[name], covariates=TRAITS[["a"]])
        assert models.n_terms[name] == len(expected.selected)
        assert_allclose(table[name], expected.predict(ALLELE_COUNTS, TRAITS[["a"]]))


def test_stepwise_and_predict_with_bfile_and_by_equal_single_search(run_cli):
    flags = "traits.tsv --bfile cohort --response y --by g --max-terms 1 --save models.json"
    assert run_cli(f"stepwise {flags}").text
    table = run_cli("predict models.json traits.tsv --bfile cohort").table.sort_values("IID")
    is_in_group = (TRAITS.g == "x").to_numpy()
    expected = pf.stepwise(ALLELE_COUNTS[is_in_group], TRAITS.y[is_in_group], max_terms=1)
    assert_allclose(table.prediction[is_in_group], expected.predict(ALLELE_COUNTS[is_in_group]))


def test_stepwise_with_constant_group_counts_failed_model(run_cli):
    SURVEY.assign(y=SURVEY.y.mask(SURVEY.g == "x", 1)).to_csv("survey.csv", index=False)
    result = run_cli(f"stepwise {BY_GROUP} --table models --format csv")
    assert "1 of 3 models could not be fitted" in result.stderr
    assert result.table.set_index("group").status["x"] == "constant_response"


def test_predict_with_unseen_group_follows_unseen_flag(run_cli):
    assert run_cli(f"stepwise {BY_GROUP} --save models.json").text
    command = f"predict models.json {write_file('a,b,c,d e,k\n1,2,3,4,01\n1,2,3,4,new\n')} --by k"
    assert "--unseen" in run_cli(command).error
    assert np.isnan(run_cli(f"{command} --unseen nan").table.prediction).tolist() == [False, True]
    assert "--interval requires a single model" in run_cli(f"{command} --interval").error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"{BY_GROUP} --plot plot.png", "--plot requires a single model"),
        ("survey.csv --formula y~a --table models", "--table models requires --by"),
    ],
)
def test_stepwise_with_inapplicable_output_flag_names_flag_in_error(run_cli, arguments, expected):
    assert expected in run_cli(f"stepwise {arguments}").error


def test_compile_command_with_defaults_calls_compile_kernels_once(run_cli, monkeypatch):
    calls = []
    monkeypatch.setattr(pf, "compile_kernels", lambda: calls.append("compile_kernels"))
    assert run_cli("compile").text == ""
    assert calls == ["compile_kernels"]
