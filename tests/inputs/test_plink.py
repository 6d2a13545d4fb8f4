"""Validation of PLINK files, and the alignment of genotypes with other inputs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from tests.genotypes import write_plink_files

COUNTS = np.random.default_rng(0).integers(0, 3, (30, 4)).astype(float)
Y = np.random.default_rng(1).standard_normal(30)


@pytest.fixture(scope="module")
def genotypes(tmp_path_factory):
    return pf.read_bed(write_plink_files(tmp_path_factory.mktemp("plink") / "cohort", COUNTS))


def write_edited_fileset(directory, suffix, edit_records):
    path = write_plink_files(directory / "cohort", COUNTS).with_suffix(suffix)
    records = edit_records([line.split() for line in path.read_text().splitlines()])
    path.write_text("".join(" ".join(fields) + "\n" for fields in records))
    return path


def replace_position(position):
    return lambda records: [records[0], [*records[1][:3], position, "A", "G"], *records[2:]]


def test_read_bed_with_negative_position_excludes_the_variant(tmp_path):
    X = pf.read_bed(write_edited_fileset(tmp_path, ".bim", replace_position("-101")))
    assert pf.screen(X, Y).table["term"].tolist() == ["v0", "v2", "v3"]
    assert_array_equal(np.asarray(X), COUNTS[:, [0, 2, 3]])


@pytest.mark.parametrize("position", ["nan", "inf", "1.5", "1e30"])
def test_read_bed_with_non_integer_position_raises_value_error(tmp_path, position):
    with pytest.raises(ValueError, match=r"positions in .*\.bim must be integers.*'v1'"):
        pf.read_bed(write_edited_fileset(tmp_path, ".bim", replace_position(position)))


def test_read_bed_with_truncated_fam_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match=r"\.fam must list every sample.*padding"):
        pf.read_bed(write_edited_fileset(tmp_path, ".fam", lambda records: records[:-1]))


def test_read_bed_with_seven_fam_fields_reads_sample_ids(tmp_path, genotypes):
    path = write_edited_fileset(tmp_path, ".fam", lambda rows: [[*row, "1.5"] for row in rows])
    assert_array_equal(pf.read_bed(path).samples, genotypes.samples)


def test_read_bed_with_five_bim_fields_reads_variants(tmp_path, genotypes):
    path = write_edited_fileset(tmp_path, ".bim", lambda rows: [row[:2] + row[3:] for row in rows])
    assert list(pf.read_bed(path).variants) == list(genotypes.variants)


def test_screen_with_repeated_samples_counts_each_row(tmp_path):
    X = pf.read_bed(write_plink_files(tmp_path / "cohort", np.array([[0, 1, 2, np.nan, 1, 0]]).T))
    y = [0.1, 1.2, 1.9, 5, 5, 0.8, -0.2]
    table = pf.screen(X[[0, 1, 2, 3, 3, 4, 5]], y, missing="pairwise").table
    assert table["n_obs"][0] == 5
    assert_allclose(table["f"], pf.screen([0, 1, 2, 1, 0], [0.1, 1.2, 1.9, 0.8, -0.2]).f)
    assert table["f"][0] == pytest.approx(62.1, abs=0.05)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 29), max_size=20), st.sampled_from(["mean", "pairwise"]))
def test_screen_with_row_view_equals_array_of_those_rows(tmp_path_factory, repeats, missing):
    counts = np.where(np.eye(30, 4), np.nan, COUNTS)
    X = pf.read_bed(write_plink_files(tmp_path_factory.mktemp("view") / "cohort", counts))
    rows = [*repeats, *range(15)]
    y = np.random.default_rng(2).standard_normal(len(rows))
    expected = pf.screen(counts[rows], y, missing=missing)
    assert_allclose(pf.screen(X[rows], y, missing=missing).f, expected.f)


@pytest.mark.parametrize("role", ["y", "covariates", "interact", "weights", "clusters"])
@pytest.mark.parametrize("is_reference_pandas", [False, True])
@pytest.mark.parametrize("is_permuted_pandas", [False, True])
@settings(max_examples=3)
@given(order=st.permutations(range(30)))
def test_screen_with_labelled_input_raises_value_error_iff_row_order_differs(
    genotypes, role, is_reference_pandas, is_permuted_pandas, order
):
    table = pd.DataFrame(COUNTS, genotypes.samples, genotypes.variants["id"])
    X = table.iloc[:, :3] if is_reference_pandas else genotypes[:, :3]
    column = table.iloc[order, 3:] if is_permuted_pandas else genotypes[order, 3:]
    if order == sorted(order):
        expected = pf.screen(COUNTS[:, :3], **{"y": Y, role: COUNTS[:, 3:]})
        assert_allclose(pf.screen(X, **{"y": Y, role: column}).f, expected.f)
    else:
        with pytest.raises(ValueError, match=f"indexes of (X and {role}|{role} and X)"):
            pf.screen(X, **{"y": Y, role: column})


def test_screen_with_unlabelled_x_and_covariates_misaligned_with_y_raises_value_error(genotypes):
    with pytest.raises(ValueError, match=r"covariates\.subset\(samples=ids\)"):
        pf.screen(COUNTS[:, :3], pd.Series(Y, genotypes.samples), covariates=genotypes[::-1, 3])


def test_screen_with_duplicate_sample_ids_and_reversed_family_ids_raises_value_error(tmp_path):
    X = pf.read_bed(write_plink_files(tmp_path / "cohort", COUNTS, ["1"] * 30))
    with pytest.raises(ValueError, match="family id"):
        pf.screen(X[:, :3], Y, covariates=X[::-1, 3])


def test_add_with_reversed_genotypes_raises_value_error(genotypes):
    with pytest.raises(ValueError, match=r"indexes of .*columns"):
        pf.ols(genotypes[:, :3], Y).add(genotypes[::-1, 3])
