"""Covariate files, transposed files, the phenotype of the .fam, and the genotype filters."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.cli import main
from tests.cli.samples import ALLELE_COUNTS, SURVEY, TRAITS, write_file
from tests.genotypes import write_plink_files

pytestmark = pytest.mark.usefixtures("sample_files")

COVARIATES = TRAITS.set_index("IID")[["a", "b"]][::-1]
FAMILY_IDS = [f"f{index}" for index in range(61)]
SCREEN = "screen traits.tsv --bfile cohort --response y --format csv"


def compute_sorted_f(covariates, rows=slice(None)):
    screening = pf.screen(ALLELE_COUNTS[rows], TRAITS.y[rows], covariates=covariates)
    return screening.top(99)["f"]


@pytest.mark.parametrize(
    "text",
    [
        COVARIATES.to_csv(),
        COVARIATES.to_csv(index_label="Sample ID", sep=";", decimal=","),
        "\ufeffCovariates of 2024\r\n" + COVARIATES.to_csv(index_label="#iid", sep="\t"),
        COVARIATES.reset_index().set_axis(FAMILY_IDS[::-1]).to_csv(index_label="#FID", sep=" "),
        COVARIATES.reset_index().set_axis(FAMILY_IDS[::-1]).to_csv(header=False, sep=" "),
        COVARIATES.T.to_csv(sep="\t"),
        COVARIATES.T.to_csv(sep="\t", index_label="id"),
        COVARIATES.T.to_csv(sep=" ", index_label=False),
    ],
    ids=["csv", "semicolon", "title", "plink2", "headerless", "tensorqtl", "matrixeqtl", "r"],
)
def test_screen_with_covariate_file_in_each_layout_adjusts_for_all_columns(run_cli, text):
    result = run_cli(f"{SCREEN} --covariate-file", write_file(text))
    assert_allclose(result.table.f, compute_sorted_f(TRAITS[["a", "b"]]))


@pytest.mark.parametrize(
    ("flags", "names", "variants"),
    [
        ("--covariates B", ["b"], []),
        ("--exclude a", ["b"], []),
        ("--covariates c v3", ["a", "b", "c"], [3]),
    ],
)
def test_screen_with_covariate_file_and_names_selects_columns(run_cli, flags, names, variants):
    COVARIATES.assign(y=0).to_csv("covariates.csv")
    result = run_cli(f"{SCREEN} --covariate-file covariates.csv {flags}")
    assert_allclose(result.table.f, compute_sorted_f([*variants, TRAITS[names]]))


def test_screen_with_incomplete_covariate_file_counts_omitted_samples(run_cli):
    COVARIATES[:-4].rename({"060": "unknown"}).to_csv("covariates.csv")
    result = run_cli(f"{SCREEN} --covariate-file covariates.csv")
    assert "Omitted 1 rows of covariates.csv" in result.stderr
    assert "5 samples that are not in covariates.csv" in result.stderr
    assert_allclose(result.table.f, compute_sorted_f(TRAITS[["a", "b"]][4:60], slice(4, 60)))


@pytest.mark.parametrize(
    ("covariates", "expected"),
    [
        (COVARIATES.rename("z{}".format), "No row of covariates.csv matches"),
        (COVARIATES.reset_index(drop=True), "column IID of covariates.csv"),
        (pd.concat([COVARIATES, COVARIATES[:1]]), "'060' is ambiguous"),
        (COVARIATES.assign(a=COVARIATES.a.mask(COVARIATES.a > 1, -9)), "--na-values -9"),
    ],
)
def test_screen_with_invalid_covariate_file_names_cause_in_error(run_cli, covariates, expected):
    covariates.to_csv("covariates.csv")
    assert expected in run_cli(f"{SCREEN} --covariate-file covariates.csv").error


@pytest.mark.parametrize("model_flags", ["--response y", "--formula y~c"])
def test_ols_and_predict_with_covariate_file_equal_joined_table(run_cli, model_flags):
    TRAITS[["IID", "y", "c"]].to_csv("data.csv", index=False)
    COVARIATES.to_csv("covariates.csv")
    files = "data.csv --covariate-file covariates.csv"
    assert run_cli(f"ols {files} {model_flags} --save model.json").text
    table = run_cli(f"predict model.json {files}").table
    assert table.IID.tolist() == TRAITS.IID.tolist()
    assert_allclose(table.prediction, pf.ols("y ~ a + b + c", TRAITS).predict(TRAITS))


@pytest.mark.parametrize("index_label", ["id", None, False])
def test_screen_with_transpose_and_bfile_joins_on_header(run_cli, index_label):
    table = TRAITS.set_index("IID")[["y", "a", "g"]][::-1].T
    table.to_csv("rows.tsv", sep="\t", index_label=index_label)
    flags = "--bfile cohort --response y --covariates a g --factor g --format csv"
    expected = run_cli(f"screen traits.tsv {flags}").text
    assert run_cli(f"screen rows.tsv --transpose {flags}").text == expected


def test_screen_with_transpose_and_no_response_tests_every_row(run_cli):
    TRAITS.set_index("IID")[["y", "site", "b"]].T.to_csv("rows.tsv", sep="\t")
    flags = "--transpose --bfile cohort --covariates site --factor site --format csv"
    table = run_cli(f"screen rows.tsv {flags}").table
    sites = TRAITS.site.astype("category")
    expected = pf.screen(ALLELE_COUNTS, TRAITS[["y", "b"]], covariates=sites).top(99)
    assert table.response.tolist() == expected["response"].tolist()
    assert_allclose(table.f, expected["f"])


def test_screen_without_file_uses_observed_fam_phenotypes(run_cli):
    fam = pd.read_csv("cohort.fam", sep=" ", header=None, dtype=str)
    fam[5] = TRAITS.y.mask(TRAITS.index < 3, -9)
    fam.to_csv("cohort.fam", sep=" ", header=False, index=False)
    result = run_cli("screen --bfile cohort --format csv")
    assert "Omitted 3 of 61 samples without a phenotype" in result.stderr
    assert_allclose(result.table.f, compute_sorted_f(None, slice(3, None)))


@pytest.mark.parametrize(
    ("flags", "expected"), [("", "must have a phenotype"), ("--response y", "requires FILE")]
)
def test_screen_without_file_or_fam_phenotype_names_file_in_error(run_cli, flags, expected):
    assert expected in run_cli(f"screen --bfile cohort {flags}").error


@pytest.mark.parametrize("header", ["", "#FID IID\n"])
def test_screen_with_filters_computes_frequencies_on_retained_samples(run_cli, header):
    write_file(header + "".join(f"f{i} {i:03}\n" for i in range(40, 9, -1)), "keep.txt")
    write_file("\r\n".join(f"v{index}" for index in range(5, 99)), "extract.txt")
    result = run_cli(f"{SCREEN} --keep-samples keep.txt --extract extract.txt --chr 1-2,4 --mac 20")
    counts = ALLELE_COUNTS[10:41].sum(axis=0)
    indices = [j for j in [*range(5, 20), *range(30, 40)] if 20 <= counts[j] <= 42]
    assert set(result.table.term) == {f"v{index}" for index in indices}
    assert set(result.table.n_obs) == {31}
    assert f"kept {len(indices)} of 40 variants" in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--maf 0.7", "--maf"),
        ("--chr 9", "--chr"),
        ("--extract data.csv", "--extract"),
        ("--keep-samples data.csv", "--keep-samples data.csv must list a genotyped sample"),
        ("--keep-samples data.csv --output data.csv", "would overwrite"),
    ],
)
def test_screen_with_invalid_filter_names_flag_in_error(run_cli, flags, expected):
    write_file("unknown\n")
    assert expected in run_cli(f"{SCREEN} {flags}").error


def test_screen_with_file_after_bfile_list_reads_every_fileset(run_cli):
    write_plink_files("copy", ALLELE_COUNTS, TRAITS.IID.tolist(), [f"w{j}" for j in range(40)])
    result = run_cli("screen --response y --format csv --bfile cohort.bed copy.bed traits.tsv")
    assert len(result.table) == 80


def test_screen_with_high_chromosome_code_requires_chr_set(run_cli):
    Path("cohort.bim").write_text(Path("cohort.bim").read_text().replace("4\tv", "29\tv"))
    assert "--chr-set" in run_cli(SCREEN).error
    assert set(run_cli(f"{SCREEN} --chr-set 29").table.chrom) == {1, 2, 3, 29}
    assert "22 autosomes" in run_cli(f"{SCREEN} --chr-set 29 --format gwas-ssf").error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("screen survey.csv --response y --maf 0", "--maf requires --bfile or --pfile"),
        ("screen --bfile cohort --loco", "--loco requires --kinship-from-genotypes"),
        ("screen --bfile cohort --window-size 5", "--window-size requires --windows"),
        ("screen --bfile cohort --exclude-windows", "--exclude-windows requires a file"),
        ("screen --bfile cohort --max-fdr 0.1", "--max-fdr requires --cis-results"),
        ("screen traits.tsv --bfile cohort --phenotype-bed x", "--phenotype-bed replaces FILE"),
    ],
)
def test_screen_with_invalid_flag_combination_names_flags_in_error(run_cli, arguments, expected):
    assert expected in run_cli(arguments).error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("screen traits.tsv --bfile cohort", "--response or --formula is required"),
        ("screen-windows --bfile cohort", "screen-windows requires --windows"),
        ("screen --response y", "FILE is missing"),
    ],
)
def test_main_with_missing_argument_exits_with_usage_error(capsys, arguments, expected):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert expected in capsys.readouterr().err


def test_screen_with_genotype_file_equals_bfile(run_cli):
    variant_ids = [f"v{index}" for index in range(40)]
    pd.DataFrame(np.transpose(ALLELE_COUNTS), variant_ids, TRAITS.IID).to_csv("genotypes.csv")
    flags = "traits.tsv --response y --covariates a v3 --format csv"
    table = run_cli(f"screen {flags} --genotype-file genotypes.csv").table
    expected = run_cli(f"screen {flags} --bfile cohort").table
    assert table.term.tolist() == expected.term.tolist()
    assert_allclose(table.f, expected.f)


def test_screen_with_sex_covariate_in_no_file_uses_fam_sex(run_cli):
    fam = pd.read_csv("cohort.fam", sep=" ", header=None, dtype=str)
    fam[4] = 1 + TRAITS.site % 2
    fam.to_csv("cohort.fam", sep=" ", header=False, index=False)
    assert_allclose(run_cli(f"{SCREEN} --covariates sex").table.f, compute_sorted_f(fam[4]))


@pytest.mark.parametrize("names", [["c", "d e"], ["c", "d e", "y"], ["c", "d e", "g"]])
def test_screen_with_transposed_file_and_covariate_file_equals_joined_table(run_cli, names):
    table = TRAITS.set_index("IID").assign(g=np.resize(["u", "v"], 61))
    table[names].T.to_csv("rows.csv")
    table[["y", "a"]][::-1].to_csv("covariates.csv")
    flags = "--transpose --covariate-file covariates.csv --response y --format csv"
    expected = pf.screen(table[list({*names, "y", "a"})], "y", covariates=["a"]).top(9)
    assert_allclose(run_cli(f"screen rows.csv {flags}").table.f, expected["f"])


@pytest.mark.parametrize("file", ["traits.tsv", ""])
def test_screen_with_two_covariate_files_adjusts_for_all_covariates(run_cli, file):
    TRAITS[["IID", "y", "a"]][2:].to_csv("first.csv", index=False)
    COVARIATES[["b"]][3:].to_csv("second.csv")
    flags = "--covariate-file first.csv --covariate-file second.csv --response y --format csv"
    table = run_cli(f"screen {file} --bfile cohort {flags}").table
    rows = slice(2, -3)
    assert_allclose(table.f, compute_sorted_f(TRAITS[["a", "b"]][rows], rows))


def test_screen_with_column_in_two_covariate_files_names_both_files_in_error(run_cli):
    COVARIATES.to_csv("first.csv")
    COVARIATES[["b"]].to_csv("second.csv")
    command = f"{SCREEN} --covariate-file first.csv --covariate-file second.csv"
    assert "'b' in first.csv and in second.csv" in run_cli(command).error
    assert_allclose(run_cli(f"{command} --exclude b").table.f, compute_sorted_f(TRAITS.a))


def test_screen_with_contrast_of_numeric_labels_reads_response_as_factor(run_cli):
    flags = "--response site --exclude g --contrast 2 1 --format csv"
    table = run_cli(f"screen survey.csv {flags}").table
    class_means = SURVEY.groupby("site")[table.term.tolist()].mean()
    assert_allclose(table.coef, class_means.loc[2] - class_means.loc[1])


@pytest.mark.parametrize("flag", ["--top 1", "--max-pvalue 0.1", "--adjust holm"])
def test_screen_with_effects_table_and_row_filter_names_flag_in_error(run_cli, flag):
    result = run_cli(f"screen survey.csv --response g --table effects {flag}")
    assert f"cannot be combined with {flag.split()[0]}" in result.error


def test_screen_with_response_in_psam_requires_psam_as_file(run_cli):
    table = TRAITS[["IID", "a", "y"]].rename(columns={"IID": "#IID"})
    table.to_csv("cohort.psam", sep="\t", index=False)
    flags = "--bfile cohort --response y --format csv"
    assert "the .psam if it has that column" in run_cli(f"screen {flags}").error
    assert_allclose(run_cli(f"screen cohort.psam {flags}").table.f, compute_sorted_f(None))
