"""Phenotype BED files, and the responses that windows select."""

import pandas as pd
import pytest

from tests.cli.samples import ALLELE_COUNTS, TRAITS, write_file

pytestmark = pytest.mark.usefixtures("sample_files")

# The variants v0 to v9 are on chromosome 1, at positions 1, 101, and so on.
BED = pd.DataFrame({"#chr": "chr1", "start": [300, 301], "end": [301, 502], "gene_id": ["y", "a"]})
BED = BED.join(TRAITS.set_index("IID")[["y", "a"]].T, on="gene_id")
SCREEN = "screen --bfile cohort --format csv"


def list_tested_variants(result):
    return (
        result.table.groupby("response").term.agg(lambda terms: " ".join(sorted(terms))).to_dict()
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--window-size 0", {"y": "v3", "a": "v4 v5"}),
        ("--window-size 100", {"y": "v2 v3 v4", "a": "v3 v4 v5 v6"}),
        ("--window-size 0 --response A", {"a": "v4 v5"}),
        (
            "--window-size 200 --chr 1 --exclude-windows --max-pvalue 1 --exclude a",
            {"y": "v0 v6 v7 v8 v9"},
        ),
    ],
)
def test_screen_with_phenotype_bed_converts_zero_based_intervals(run_cli, flags, expected):
    BED.to_csv("genes.bed", sep="\t", index=False)
    assert list_tested_variants(run_cli(f"{SCREEN} --phenotype-bed genes.bed {flags}")) == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (BED.assign(gene_id="y"), "duplicate or missing id 'y'"),
        (BED.drop(columns="gene_id"), "Insert a column of row ids"),
        (BED.assign(strand="+"), "text in column 'strand'"),
        (BED.assign(**{"007": [1, -9]}), "Row 'a' of genes.bed has -9"),
        (BED.rename(columns="x{}".format), "No row of genes.bed matches"),
    ],
)
def test_screen_with_invalid_phenotype_bed_names_cause_in_error(run_cli, table, expected):
    table.to_csv("genes.bed", sep="\t", index=False)
    assert expected in run_cli(f"{SCREEN} --phenotype-bed genes.bed").error


@pytest.mark.parametrize("file", ["traits.tsv", "rows.csv --transpose"])
def test_screen_with_windows_and_no_response_tests_responses_with_window(run_cli, file):
    TRAITS.set_index("IID")[["y", "a", "b", "c"]].T.to_csv("rows.csv")
    write_file("response,chrom,start,stop\nY,1,1,101\nb,2,1001,1001\nc,9,1,5\nother,1,1,5\n")
    result = run_cli(f"{SCREEN} --windows data.csv {file}")
    assert list_tested_variants(result) == {"y": "v0 v1", "b": "v10"}
    assert "1 of 3 windows contain no variant" in result.stderr
    assert "1 windows that are incomplete or have no response" in result.stderr


def test_stepwise_with_no_significant_cis_result_names_max_fdr_in_error(run_cli):
    BED.to_csv("genes.bed", sep="\t", index=False)
    write_file("response,fdr\ny,0.1\na,\n")
    command = "stepwise --bfile cohort --phenotype-bed genes.bed --cis-results data.csv"
    assert "--max-fdr" in run_cli(command).error
    models = run_cli(f"{command} --max-fdr 0.1 --table models --format csv").table
    assert models.response.tolist() == ["y"]


@pytest.mark.parametrize(
    ("variant_header", "gene_header"),
    [("snp chr pos", "gene chr left right"), ("snpid chromosome bp", "geneid chromosome s1 s2")],
)
def test_screen_with_matrix_eqtl_positions_reads_columns_by_order(
    run_cli, variant_header, gene_header
):
    genotypes = pd.DataFrame(ALLELE_COUNTS[:, :3], TRAITS.IID, ["v0", "v1", "v2"])
    genotypes.T.to_csv("genotypes.csv")
    write_file(f"{variant_header}\nv0 chr1 10\nv1 chr1 20\nv2 chr2 20\n", "variants.txt")
    write_file(f"{gene_header}\ny chr1 15 25\n", "genes.txt")
    flags = "--genotype-file genotypes.csv --variant-positions variants.txt --windows genes.txt"
    assert list_tested_variants(run_cli(f"screen traits.tsv {flags} --format csv")) == {"y": "v1"}
