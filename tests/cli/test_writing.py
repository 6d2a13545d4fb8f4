"""Delimited output, compression and GWAS-SSF."""

import csv
import gzip
import io
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import partialf as pf
from partialf.cli.writing import write_table
from tests.cli.samples import ALLELE_COUNTS, TRAITS
from tests.genotypes import write_plink_files

pytestmark = pytest.mark.usefixtures("sample_files")

SCREEN = "screen traits.tsv --bfile cohort --response y"


@pytest.mark.parametrize(("output_format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_write_table_with_special_values_round_trips_exactly(capsys, output_format, delimiter):
    floats = np.random.default_rng(0).bytes(8 * 5000)
    floats = np.r_[np.frombuffer(floats), np.nan, 5e-324, -0.0, 1e22, -np.inf]
    texts = np.resize(["null", "],[", 'a"b', "a,b\tc", "a\r\nb"], len(floats))
    integers = np.arange(len(floats)) + 2**62
    write_table(pf.Table({"x": floats, "n": integers, "a,b": texts}), output_format)
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out, ""), delimiter=delimiter)
    assert header == ["x", "n", "a,b"]
    np.testing.assert_array_equal([float(row[0] or "nan") for row in rows], floats)
    assert [int(row[1]) for row in rows] == integers.tolist()
    assert [row[2] for row in rows] == texts.tolist()


@pytest.mark.parametrize("output_format", ["csv", "tsv", "json"])
def test_screen_with_gz_output_compresses_format_of_inner_suffix(run_cli, output_format):
    assert run_cli(f"{SCREEN} --output result.{output_format}.gz").text == ""
    text = gzip.decompress(Path(f"result.{output_format}.gz").read_bytes()).decode()
    assert text == run_cli(f"{SCREEN} --format {output_format}").text


def read_gwas_ssf(text):
    return pd.read_csv(io.StringIO(text), sep="\t", dtype=str, na_filter=False)


def test_screen_with_gwas_ssf_format_omits_untested_and_unmapped_variants(run_cli):
    counts = np.where(np.arange(40) == 2, 1, ALLELE_COUNTS)
    write_plink_files("cohort", counts, TRAITS.IID.tolist(), ["rs5", *map(str, range(1, 40))])
    bim = Path("cohort.bim")
    bim.write_text(bim.read_text().replace("\n2\t", "\n0\t").replace("\n3\t", "\nchrM\t"))
    result = run_cli(f"{SCREEN} --format gwas-ssf")
    assert "omit 1 variants that could not be tested, and 10 on unplaced" in result.stderr
    table = read_gwas_ssf(result.text)
    assert table.columns[:8].tolist() == [
        *("chromosome", "base_pair_location", "effect_allele", "other_allele", "beta"),
        *("standard_error", "effect_allele_frequency", "p_value"),
    ]
    assert table.chromosome.tolist() == ["1"] * 9 + ["4"] * 10 + ["25"] * 10
    assert table.base_pair_location[:3].tolist() == ["1", "101", "301"]
    assert table.rsid[:2].tolist() == ["rs5", "#NA"]


def test_screen_with_gwas_ssf_format_writes_underflowed_pvalue_as_text(run_cli):
    y = ALLELE_COUNTS[:, 0] + 1e-7 * TRAITS.a
    TRAITS.assign(y=y).to_csv("traits.tsv", sep="\t", index=False)
    pvalue = read_gwas_ssf(run_cli(f"{SCREEN} --format gwas-ssf").text).p_value[0]
    expected = pf.screen(ALLELE_COUNTS, y).log10_pvalue[0]
    assert expected < -330
    assert float(Decimal(pvalue).log10()) == pytest.approx(expected)


@pytest.mark.filterwarnings("always")
def test_screen_with_gwas_ssf_format_and_invalid_allele_warns(run_cli):
    Path("cohort.bim").write_text(Path("cohort.bim").read_text().replace("\tG", "\t-", 1))
    result = run_cli(f"{SCREEN} --format gwas-ssf")
    assert "warning: GWAS-SSF requires" in result.stderr
    assert read_gwas_ssf(result.stdout).other_allele[0] == "-"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("survey.csv --response y --factor g", "--bfile or --pfile"),
        ("traits.tsv --bfile cohort --response y a", "one response"),
        ("traits.tsv --bfile cohort --response y --interact a", "--interact"),
        ("traits.tsv --bfile cohort --response g --factor g", "numeric response"),
    ],
)
def test_screen_with_gwas_ssf_format_and_unsupported_model_names_cause_in_error(
    run_cli, arguments, expected
):
    assert expected in run_cli(f"screen {arguments} --format gwas-ssf").error
