"""The files that ``--kinship`` reads."""

from compression import gzip, zstd

import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.cli.kinship import read_kinship
from tests.cli.samples import ALLELE_COUNTS, TRAITS, write_file

pytestmark = pytest.mark.usefixtures("sample_files")

KINSHIP = np.corrcoef(ALLELE_COUNTS)
TRIANGLE = [row[: index + 1] for index, row in enumerate(KINSHIP)]
PAIRS = [(i + 1, j + 1, 40, KINSHIP[i, j]) for i, j in zip(*np.tril_indices(61), strict=True)]


def format_rows(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("square.rel", format_rows(KINSHIP)),
        ("triangle.rel", format_rows(TRIANGLE)),
        ("square0.rel.zst", zstd.compress(format_rows(np.tril(KINSHIP)))),
        ("square.rel.bin", KINSHIP.tobytes()),
        ("square4.rel.bin", KINSHIP.astype("<f4").tobytes()),
        ("triangle.grm.bin", np.concatenate(TRIANGLE).astype("<f4").tobytes()),
        ("list.grm.gz", gzip.compress(format_rows(PAIRS))),
        ("triangle.king", format_rows(row[:-1] / 2 for row in TRIANGLE[1:])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_kinship_with_each_plink_layout_returns_symmetric_matrix(name, content):
    assert_allclose(read_kinship(write_file(content, name), 61), KINSHIP, atol=1e-7)


@pytest.mark.parametrize("has_genotypes", [True, False])
def test_screen_with_kinship_id_file_joins_by_id(run_cli, has_genotypes):
    order = np.arange(60, 4, -1)
    write_file(format_rows(KINSHIP[np.ix_(order, order)]), "plink2.rel")
    write_file("#FID\tIID\n" + "".join(f"f{i}\t{i:03}\n" for i in order), "plink2.rel.id")
    TRAITS[["IID", "y", "a", "b"]].to_csv("data.csv", index=False)
    flags = "--bfile cohort" if has_genotypes else ""
    result = run_cli(f"screen data.csv --response y --kinship plink2.rel --format csv {flags}")
    assert "5 samples that are not in plink2.rel.id" in result.stderr
    X = ALLELE_COUNTS[5:] if has_genotypes else TRAITS[["a", "b"]][5:]
    expected = pf.screen(X, TRAITS.y[5:], correlation=pf.Kinship(KINSHIP[5:, 5:]))
    assert_allclose(result.table.f, expected.top(99)["f"], rtol=1e-5)


def test_screen_with_unlabelled_kinship_and_keep_samples_uses_fam_order(run_cli):
    write_file(format_rows(KINSHIP), "kinship.txt")
    write_file("\n".join(TRAITS.IID[20:]), "keep.txt")
    flags = "--bfile cohort --response y --kinship kinship.txt --keep-samples keep.txt --format csv"
    correlation = pf.Kinship(KINSHIP[20:, 20:])
    expected = pf.screen(ALLELE_COUNTS[20:], TRAITS.y[20:], correlation=correlation)
    assert_allclose(run_cli(f"screen traits.tsv {flags}").table.f, expected.top(99)["f"], rtol=1e-5)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (format_rows(KINSHIP[1:, 1:]), "shape (61, 61)"),
        (format_rows(KINSHIP[1:]), "square matrix or a lower triangle"),
        (b"a b\n1 0\n0 1\n", "only numbers"),
    ],
    ids=["size", "shape", "labels"],
)
def test_screen_with_invalid_kinship_names_cause_in_error(run_cli, content, expected):
    command = "screen traits.tsv --bfile cohort --response y --kinship"
    assert expected in run_cli(command, write_file(content, "kinship.txt")).error


@pytest.mark.parametrize("path", ["study", "study.grm.N.bin"])
def test_screen_with_gcta_prefix_or_variant_counts_names_matrix_file_in_error(run_cli, path):
    np.full(61 * 62 // 2, 40, "<f4").tofile("study.grm.N.bin")
    error = run_cli("screen traits.tsv --bfile cohort --response y --kinship", path).error
    assert "--kinship must" in error
    assert ".grm.bin" in error
