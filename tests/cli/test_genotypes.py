"""Commands with ``--bfile``."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.cli.samples import ALLELE_COUNTS, TRAITS, write_file

pytestmark = pytest.mark.usefixtures("sample_files")


def test_screen_with_bfile_joins_by_id_and_counts_omitted_rows(run_cli):
    table = TRAITS.iloc[:4:-1].assign(FID=[f"f{i}" for i in range(60, 4, -1)])
    table.loc[60, "FID"] = "other"
    table.rename(columns={"FID": "#FID"}).to_csv("subset.tsv", sep="\t", index=False)
    result = run_cli(
        "screen subset.tsv --bfile cohort --response y --covariates a v3 --interact b "
        "--adjust holm --format csv"
    )
    assert "1 rows of FILE without genotypes, and 6 samples" in result.stderr
    traits = TRAITS[5:60]
    expected = pf.screen(ALLELE_COUNTS[5:60], traits.y, covariates=[3, traits.a], interact=traits.b)
    assert_allclose(result.table.f, expected.top(99)["f"])
    expected_pvalues = np.sort(expected.adjusted_pvalue("holm"))
    assert_allclose(result.table.adjusted_pvalue, expected_pvalues, rtol=1e-6)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (TRAITS.drop(columns="IID"), "column IID"),
        (TRAITS.assign(IID="z" + TRAITS.IID), "No row"),
        (pd.concat([TRAITS, TRAITS[:1]]), "'000' is ambiguous"),
    ],
)
def test_screen_with_invalid_sample_ids_names_cause_in_error(run_cli, table, expected):
    table.to_csv("data.csv", index=False)
    assert expected in run_cli("screen data.csv --bfile cohort --response y").error


@pytest.mark.parametrize(
    ("values", "flags", "code"),
    [
        ([1, 2, 3, -9], "--covariates k", "-9"),
        ([1, 2, 3, -9], "--covariates k --factor k", "-9"),
        (["red", "blue", "green", "-9"], "--covariates k --factor k", "-9"),
        (["red", "blue", "green", "NONE"], "--covariates k", "NONE"),
        (["red", "blue", "green", "NONE"], "--covariates k --factor k", "NONE"),
    ],
)
def test_screen_with_plink_missing_code_requires_na_values(run_cli, values, flags, code):
    TRAITS.assign(k=np.resize(values, 61)).to_csv("data.csv", index=False)
    command = f"screen data.csv --bfile cohort --response y {flags} --format csv"
    assert f"--na-values {code}" in run_cli(command).error
    assert set(run_cli(f"{command} --na-values {code} --missing drop").table.n_obs) == {46}
    assert set(run_cli(f"{command} --na-values NA").table.n_obs) == {61}


@pytest.mark.parametrize("flags", ["", "--factor y"])
def test_screen_with_case_control_zeros_requires_na_values(run_cli, flags):
    TRAITS.assign(y=TRAITS.site % 3).to_csv("data.csv", index=False)
    command = f"screen data.csv --bfile cohort --response y {flags} --format csv"
    assert "missing, control and case" in run_cli(command).error
    assert set(run_cli(f"{command} --na-values NA").table.n_obs) == {61}


def test_predict_with_bfile_equals_library_in_file_order(run_cli):
    kinship = np.corrcoef(ALLELE_COUNTS)
    np.savetxt("kinship.txt", kinship)
    flags = "--bfile cohort --response y --covariates a --kinship kinship.txt --save model.json"
    assert run_cli(f"stepwise traits.tsv {flags}").text
    covariates = TRAITS[["a"]]
    expected = pf.stepwise(
        ALLELE_COUNTS, TRAITS.y, covariates=covariates, correlation=pf.Kinship(kinship)
    )
    assert expected.selected == [7]
    table = run_cli("predict model.json traits.tsv --bfile cohort").table
    assert table.IID.tolist() == TRAITS.sample(frac=1, random_state=0).IID.tolist()
    expected_predictions = expected.predict(ALLELE_COUNTS, covariates)
    assert_allclose(table.sort_values("IID").prediction, expected_predictions)


def test_screen_hits_and_screen_windows_with_base_pair_windows_equal_index_windows(run_cli):
    write_file("Response,chrom,start,stop\na,chr2,1101,1401\ny,1,0,9999\nb,X,0,9\n", "windows.csv")
    Y = TRAITS[["y", "a", "b"]].to_numpy()
    windows = [[0, 10], [11, 15], [0, 0]]
    flags = "traits.tsv --bfile cohort --response y a b --windows windows.csv --format csv"
    table = run_cli(f"screen-windows {flags} --seed 1").table
    expected = pf.screen_windows(ALLELE_COUNTS, Y, windows, rng=1)
    assert_allclose(table.window_pvalue, expected["window_pvalue"], rtol=1e-4)
    expected = pf.screen_hits(ALLELE_COUNTS, Y, 1, windows=windows)
    assert_allclose(run_cli(f"screen {flags}").table.f, expected["f"])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("y,1,abc,100", "column 'start'; got 'abc' for response 'y'"),
        ("a,1,1,9\nb,1,1,9\ny,1,1,1Mb", "column 'stop'; got '1Mb' for response 'y'"),
        ("y,1,1,1.000", "column 'stop'; got '1.000'"),
        ("y,1,,100", "response 'y'; got 0"),
        ("y,1,1,9\ny,1,20,30", "response 'y'; got 2"),
    ],
)
def test_screen_with_invalid_window_names_value_in_error(run_cli, rows, expected):
    write_file(f"response,chrom,start,stop\n{rows}\n", "windows.csv")
    error = run_cli("screen traits.tsv --bfile cohort --response y --windows windows.csv").error
    assert "--windows" in error
    assert expected in error
