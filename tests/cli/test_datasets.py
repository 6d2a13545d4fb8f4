"""Workbooks, and Parquet, Feather, Stata, SPSS and SAS files."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.cli.samples import ALLELE_COUNTS, SURVEY, TABLE, write_file
from tests.genotypes import write_plink_files

# pandas makes a deprecated call to python-calamine. The default filters hide this warning.
pytestmark = pytest.mark.filterwarnings("ignore:The default load_merged_cells:DeprecationWarning")

ASCII_TABLE = TABLE.rename(columns={"größe": "a"}).replace("é", "e").assign(e=[0.0, 1.0, 5.0] * 10)
WRITERS = {
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "parquet": lambda table, path: table.set_axis(np.arange(len(table)) ** 2).to_parquet(path),
    "feather": lambda table, path: table.to_feather(path),
    "dta": lambda table, path: table.to_stata(path, write_index=False),
    "sav": pyreadstat.write_sav,
    "zsav": lambda table, path: pyreadstat.write_sav(table, path, compress=True),
    "sas7bdat": pyreadstat.write_sas7bdat,
    "xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_ols_with_binary_format_equals_csv(run_cli, tmp_path, suffix):
    WRITERS[suffix](ASCII_TABLE, f"source.{suffix}")
    (tmp_path / f"source.{suffix}").rename(f"data.{suffix.upper()}")
    ASCII_TABLE.to_csv("data.csv", index=False)
    expected = run_cli("ols data.csv --response y").text
    assert run_cli(f"ols data.{suffix.upper()} --response Y").text == expected


@pytest.mark.parametrize("suffix", [*WRITERS, "xls", "ods", "csv.gz", "csv.bgz"])
def test_ols_with_corrupt_file_names_file_in_error(run_cli, suffix):
    path = write_file(b"\x00corrupt" * 50, f"data.{suffix}")
    assert f"Cannot read {path}" in run_cli(f"ols {path} --response y").error


@pytest.mark.parametrize("suffix", ["sav", "dta", "xpt", "parquet", "index.parquet"])
def test_screen_with_numeric_iid_equals_text_iid(run_cli, suffix):
    table = SURVEY[["y"]].assign(IID=1001 + np.arange(61))
    write_plink_files("cohort", ALLELE_COUNTS, table.IID.astype(str).tolist())
    table.to_csv("data.csv", index=False)
    if suffix == "index.parquet":
        table.set_index("IID").to_parquet(f"data.{suffix}")
    else:
        WRITERS[suffix](table.astype(float), f"data.{suffix}")
    flags = "--bfile cohort --response y"
    assert run_cli(f"screen data.{suffix} {flags}").text == run_cli(f"screen data.csv {flags}").text


@pytest.fixture(params=["dta", "sav"])
def write_labelled_file(request):
    def write_table(columns, value_labels):
        path = f"data.{request.param}"
        if request.param == "dta":
            pd.DataFrame(columns).to_stata(path, write_index=False, value_labels=value_labels)
        else:
            pyreadstat.write_sav(pd.DataFrame(columns), path, variable_value_labels=value_labels)
        return path

    return write_table


@pytest.mark.parametrize("labels", [{0: "None"}, {4: "Four or more"}, {0: "Min", 4: "Max"}])
def test_ols_with_partially_labelled_variable_fits_codes(run_cli, write_labelled_file, labels):
    children = np.arange(20) % 5
    y = children + 3 * (children == 0) + np.arange(20) % 2
    path = write_labelled_file({"children": children, "y": y}, {"children": labels})
    document = run_cli(f"ols {path} --response y --format json").document
    assert document["n_obs"] == 20
    assert_allclose(document["coefficients"][1]["coef"], 0.4)


@pytest.mark.parametrize("code", ["9", "DK"])
def test_read_table_with_na_values_masks_labelled_code(read_file, write_labelled_file, code):
    columns = {"vote": [2, 9, 1], "age": [30, 9, 41], "y": [1, 2, 3]}
    labels = {"vote": {1: "Yes", 2: "No", 9: "DK"}, "age": {9: "DK"}}
    table = read_file(write_labelled_file(columns, labels), f"--na-values {code}")
    assert table["vote"].cat.categories.tolist() == ["Yes", "No"]
    assert table["vote"].cat.codes.tolist() == [1, -1, 0]
    assert_array_equal(table["age"], [30, np.nan, 41])


@pytest.mark.parametrize(
    ("labels", "flags", "expected"),
    [
        ({1: "Low", 2: "Medium", 3: "High"}, "", ["Low", "Medium", "High"]),
        ({1: "30", 2: "20", 3: "10"}, "--factor k", ["30", "20", "10"]),
        ({1: "None", 2: "Other", 3: "Other"}, "", ["None", "Other (2)", "Other (3)"]),
        ({1: "Low", 3: "High"}, "--factor k", ["Low", "2", "High"]),
    ],
)
def test_read_table_with_labelled_factor_orders_levels_by_code(
    read_file, write_labelled_file, labels, flags, expected
):
    path = write_labelled_file({"k": [3, 1, 2], "y": [1, 2, 3]}, {"k": labels})
    factor = read_file(path, flags)["k"]
    assert factor.cat.categories.tolist() == expected
    assert factor.cat.codes.tolist() == [2, 0, 1]


def test_ols_with_duplicate_labels_in_unused_column_fits_all_rows(run_cli, write_labelled_file):
    columns = {"x": [1, 2, 4, 5], "k": [1, 2, 1, 2], "y": [1, 3, 2, 5]}
    path = write_labelled_file(columns, {"k": {1: "Other", 2: "Other"}})
    assert run_cli(f"ols {path} --formula y~x --format json").document["n_obs"] == 4


@pytest.mark.parametrize("formula", ["y~x+k", "y~x+C(k)"])
def test_predict_with_only_labelled_codes_keeps_training_types(
    run_cli, write_labelled_file, formula
):
    columns = {"x": [0, 1, 2, 3, 4], "k": [1, 2, 1, 2, 2], "y": [1, 13, 5, 17, 19]}
    labels = {"x": {0: "None"}, "k": {1: "Low", 2: "High"}}
    path = write_labelled_file(columns, labels)
    assert run_cli(f"ols {path} --formula {formula} --save model.json").exit_status == 0
    write_labelled_file({"x": [0, 0], "k": [2, 1]}, labels)
    assert_allclose(run_cli(f"predict model.json {path}").table.prediction, [11, 1])


def write_workbook(**sheets):
    with pd.ExcelWriter("data.xlsx") as workbook:
        for name, rows in sheets.items():
            sheet = pd.DataFrame(dict(enumerate(map(pd.Series, rows)))).T
            sheet.to_excel(workbook, sheet_name=name, header=False, index=False)
    return "data.xlsx"


def test_read_table_with_one_matching_sheet_returns_rows_of_that_sheet(read_file):
    rows = [["A title"], [], [None, "x", "y"], [None, 1.234, 2], [], [None, "n/a", 3]]
    path = write_workbook(notes=[["Collected in May"]], first=rows, empty=[])
    assert_array_equal(read_file(path), [[1.234, 2], [np.nan, 3]])


def test_read_table_with_several_matching_sheets_requires_sheet_flag(read_file):
    path = write_workbook(first=[["x", "y"], [1, 2]], second=[["x", "y"], [7, 8]])
    for flags in ("", "--sheet third"):
        with pytest.raises(ValueError, match=r"--sheet.*'first', 'second'"):
            read_file(path, flags)
    assert_array_equal(read_file(path, "--sheet second"), [[7, 8]])
