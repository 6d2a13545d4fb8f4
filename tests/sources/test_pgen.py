"""Dosages in PLINK 2 files give the results of the same values in an array."""

import pickle
from compression import zstd
from pathlib import Path

import numpy as np
import pgenlib
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from tests.cohorts import draw_dosages, write_cohort, write_pgen_files

RNG = np.random.default_rng(0)
DOSAGES = draw_dosages(RNG, 90, 40, missing=0.03)
DOSAGES[:, 7] = 2
AGE = RNG.standard_normal(90)
TRAIT = 2 * np.nan_to_num(DOSAGES[:, 3], nan=1) + AGE + RNG.standard_normal(90)


@pytest.fixture
def prefix(tmp_path):
    return write_pgen_files(tmp_path / "study.v1", DOSAGES)


def replace_text(path, old_text, new_text):
    path = Path(path)
    path.write_text(path.read_text().replace(old_text, new_text))


def test_read_pgen_with_valid_fileset_returns_alt_dosages_and_metadata(prefix):
    G = pf.read_pgen(f"{prefix}.pgen")
    assert_array_equal(G, DOSAGES)
    assert [G.variants[name][1] for name in G.variants.columns] == ["v1", "1", 200, 0, "A", "G"]
    assert (G.samples[2], G.families[2], G.sex[2]) == ("s2", "0", 0)
    assert np.isnan(G.phenotype).all()


def test_read_pgen_view_with_repeated_rows_is_equal_after_pickling(prefix):
    rows, columns = [5, 2, 2, 80], [9, 1]
    view = pickle.loads(pickle.dumps(pf.read_pgen(prefix)[rows, columns]))
    assert_array_equal(view, DOSAGES[np.ix_(rows, columns)])


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
@pytest.mark.parametrize("weights", [None, np.arange(90) % 4])
def test_screen_of_pgen_equals_screen_of_array(prefix, missing, weights):
    options = {"covariates": AGE, "missing": missing, "weights": weights}
    with use_block_sizes(BlockSizes(tile_elements=256)):
        result = pf.screen(pf.read_pgen(prefix), TRAIT, **options)
    expected = pf.screen(DOSAGES, TRAIT, **options)
    assert_array_equal(result.status, expected.status)
    for name in "f", "coef", "n_obs", "calibrated_pvalue":
        assert_allclose(getattr(result, name), getattr(expected, name), rtol=1e-9)
    used_dosages = DOSAGES if weights is None else DOSAGES[weights > 0]
    assert_allclose(result.table["frequency"], np.nanmean(used_dosages, axis=0) / 2)


def test_screen_hits_of_pgen_equals_hits_of_array(prefix):
    Y = np.column_stack([TRAIT, np.random.default_rng(1).standard_normal((90, 60))])
    hits = pf.screen_hits(pf.read_pgen(prefix), Y, 0.01, missing="mean")
    assert_allclose(hits["f"], pf.screen_hits(DOSAGES, Y, 0.01, missing="mean")["f"], rtol=1e-9)


def test_screen_of_pgen_with_missing_dosages_and_no_policy_raises_value_error(prefix):
    with pytest.raises(ValueError, match="missing"):
        pf.screen(pf.read_pgen(prefix), TRAIT)


def test_stepwise_on_pgen_predicts_from_swapped_alleles(prefix, tmp_path):
    selection = pf.stepwise(pf.read_pgen(prefix), TRAIT, missing="mean")
    assert "v3" in selection.selected
    swapped_prefix = write_pgen_files(tmp_path / "swapped", 2 - DOSAGES)
    replace_text(f"{swapped_prefix}.pvar", "G\tA", "A\tG")
    expected = pf.stepwise(DOSAGES, TRAIT, missing="mean").predict(DOSAGES)
    assert_allclose(selection.predict(pf.read_pgen(swapped_prefix)), expected)


def test_filter_variants_of_pgen_counts_dosages(prefix):
    frequency = np.nanmean(DOSAGES, axis=0) / 2
    expected = np.flatnonzero(np.minimum(frequency, 1 - frequency) >= 0.2)
    assert_array_equal(pf.read_pgen(prefix).filter_variants(min_maf=0.2), DOSAGES[:, expected])


def test_read_pgen_with_compressed_pvar_reads_autosome_count_from_header(prefix):
    pvar_path = Path(f"{prefix}.pvar")
    text = "##chrSet=<ID=1,autosomePairCt=19,X,Y>\n" + pvar_path.read_text()
    Path(f"{prefix}.pvar.zst").write_bytes(zstd.compress(text.replace("\n1\t", "\n20\t").encode()))
    pvar_path.unlink()
    assert set(pf.read_pgen(prefix).variants["chrom"]) == {"X"}


def test_read_pgen_with_multiallelic_variant_counts_all_alt_alleles(tmp_path):
    prefix = write_pgen_files(tmp_path / "study", np.zeros((4, 1)))
    replace_text(f"{prefix}.pvar", "G\tA", "G\tA,T")
    with pgenlib.PgenWriter(f"{prefix}.pgen".encode(), 4, 1, allele_ct_limit=3) as writer:
        writer.append_alleles(np.array([0, 0, 0, 2, 1, 2, 0, 1], np.int32), allele_ct=3)
    G = pf.read_pgen(prefix)
    assert_array_equal(np.ravel(G), [0, 1, 2, 1])
    assert G.variants["allele1"][0] == "A,T"


def test_read_pgen_with_too_few_samples_raises_value_error(prefix):
    replace_text(f"{prefix}.psam", "s89\tNA\n", "")
    with pytest.raises(ValueError, match=r"89 samples of its \.psam"):
        pf.read_pgen(prefix)


def test_read_pgen_of_plink_1_fileset_names_missing_file_in_error(tmp_path):
    prefix = write_cohort(tmp_path / "study", np.zeros((4, 1)), ["1"])
    with pytest.raises(FileNotFoundError, match=r"study\.pgen does not exist"):
        pf.read_pgen(prefix)
