"""``--save`` and ``partialf predict``."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.cli.samples import SURVEY, write_file

pytestmark = pytest.mark.usefixtures("sample_files")


@pytest.mark.parametrize("command", ["ols", "stepwise", "best-subset"])
def test_predict_with_saved_formula_model_equals_library(run_cli, command):
    formula = "log(y) ~ a * b + g + `d e`"
    flags = "--factor g --save model.json --table coefficients --format csv --formula"
    coefficients = run_cli(f"{command} survey.csv {flags}", formula).table
    result = getattr(pf, command.replace("-", "_"))(formula, SURVEY.astype({"g": "category"}))
    fit = getattr(result, "fit", result)
    assert_allclose(coefficients.coef, fit.coef)

    new_data = SURVEY[SURVEY.g != "x"][::-1].drop(columns="y")
    new_data = new_data.assign(id="007", unused=new_data.c.astype(object))
    new_data.iloc[3, -1] = "not a number"
    new_data.rename(columns={"a": "A"}).to_csv("new.csv", index=False, sep=";", decimal=",")
    table = run_cli("predict model.json new.csv --keep id b --interval --level 0.9").table
    assert list(table) == ["id", "b", "prediction", "lower", "upper"]
    assert set(table["id"]) == {"007"}
    assert_allclose(table.b, new_data.b)
    assert_allclose(table.prediction, fit.predict(new_data))
    assert_allclose(table[["lower", "upper"]], fit.predict_interval(new_data, level=0.9))


def test_predict_with_missing_row_keeps_it_and_skips_blank_row(run_cli):
    assert run_cli("ols survey.csv --formula y~a --missing drop --save model.json").text
    table = run_cli("predict model.json", write_file("a\n1\nNA\n\n3\n")).table
    assert table.prediction.isna().tolist() == [False, True, False]


def test_predict_with_missing_input_column_names_column_in_error(run_cli):
    assert run_cli("ols survey.csv --formula y~a --save model.json").text
    assert "no column 'a'" in run_cli("predict model.json", write_file("b,c\n1,2\n")).error


def test_predict_with_array_model_matches_columns_by_position(run_cli):
    fit = pf.ols(SURVEY[["a", "b"]].to_numpy(), SURVEY.y.to_numpy())
    fit.save("model.json")
    SURVEY[["g", "a", "b"]].to_csv("new.csv", index=False)
    assert_allclose(run_cli("predict model.json new.csv --keep g").table.prediction, fit.fitted)


def test_predict_with_keep_preserves_text_of_ids_and_groups(run_cli):
    SURVEY.assign(v=["1.1", "1.10", "007"] * 20 + ["007"]).to_csv("data.csv", index=False)
    assert run_cli("ols data.csv --formula y~a --absorb v --missing drop --save model.json").text
    write_file("id,a,v\nNA,0,1.1\nb  c,0,1.10\nd,0,007\ne,,\n", "new.csv")
    assert run_cli("predict model.json new.csv --keep id v --output output.csv").text == ""
    table = pd.read_csv("output.csv", dtype=str, na_filter=False)
    assert table["id"].tolist() == ["NA", "b  c", "d", "e"]
    assert table.v.tolist() == ["1.1", "1.10", "007", ""]
    assert table.prediction.nunique() == 4
