"""Several filesets, chromosome names, filters and base-pair windows."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.errors import ParameterError
from tests.cohorts import write_cohort
from tests.genotypes import draw_genotypes

RNG = np.random.default_rng(0)
COUNTS = draw_genotypes(RNG, 50, 12, missing=0.05)
CHROMOSOMES = ["1"] * 4 + ["2"] * 4 + ["3"] * 4
GENES = pd.DataFrame(RNG.standard_normal((50, 3)), [f"s{i}" for i in range(50)], list("abc"))
WINDOWS = {
    "response": ["c", "unused", "a", "b"],
    "chrom": ["chr3", "1", "1", "9"],
    "start": [901, 0, 200, 0],
    "stop": [10**9, 0, 300, 500],
}


@pytest.fixture
def G(tmp_path):
    return pf.read_bed(write_cohort(tmp_path / "all", COUNTS, CHROMOSOMES))


@pytest.fixture
def first_prefix(tmp_path):
    return write_cohort(tmp_path / "first", COUNTS[:, :4], CHROMOSOMES[:4])


def read_chromosomes(directory, names, **options):
    prefix = write_cohort(directory / "names", np.zeros((2, len(names))), names)
    return pf.read_bed(prefix, **options).variants["chrom"].tolist()


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_read_bed_of_several_filesets_equals_merged_fileset(G, first_prefix, tmp_path, missing):
    order = np.random.default_rng(1).permutation(50)
    second_prefix = write_cohort(
        tmp_path / "second", COUNTS[order, 4:], CHROMOSOMES[4:], samples=order, first_variant=4
    )
    merged = pickle.loads(pickle.dumps(pf.read_bed([first_prefix, second_prefix])))
    assert_array_equal(merged[:, [9, 0, 5, 2]], COUNTS[:, [9, 0, 5, 2]])
    result, expected = (pf.screen(X, GENES, missing=missing).table for X in (merged, G))
    assert_array_equal(result["term"], expected["term"])
    for name in "f", "pos", "frequency":
        assert_allclose(result[name], expected[name], rtol=1e-9)
    assert len(merged.paths) == 6


def test_read_bed_with_different_samples_raises_parameter_error(first_prefix, tmp_path):
    other_prefix = write_cohort(tmp_path / "other", COUNTS, CHROMOSOMES, samples=range(1, 51))
    with pytest.raises(ParameterError, match="path must have the same samples; got 2 "):
        pf.read_bed([first_prefix, other_prefix])


def test_read_bed_with_repeated_fileset_raises_parameter_error(first_prefix):
    with pytest.raises(ParameterError, match=r"path must name .* each fileset once"):
        pf.read_bed([first_prefix, f"{first_prefix}.bim"])


def test_sex_of_several_filesets_merges_known_values_and_rejects_conflicts(first_prefix, tmp_path):
    male_prefix = write_cohort(tmp_path / "male", COUNTS, CHROMOSOMES, [1] * 50)
    female_prefix = write_cohort(tmp_path / "female", COUNTS, CHROMOSOMES, [2] * 50)
    assert_array_equal(pf.read_bed([first_prefix, male_prefix]).sex, 1)
    with pytest.raises(ValueError, match="sex of sample 's0'"):
        _ = pf.read_bed([male_prefix, female_prefix]).sex


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["1.5", "0", "-9", "NA"], [1.5, 0, np.nan, np.nan]),
        (["1", "0", "-9", "2"], [1, np.nan, np.nan, 2]),
    ],
)
def test_phenotype_with_missing_codes_has_nan(tmp_path, fields, expected):
    prefix = write_cohort(tmp_path / "study", COUNTS[:4], CHROMOSOMES)
    lines = (f"f s{i} 0 0 {'MF10'[i]} {field}\r\n" for i, field in enumerate(fields))
    Path(f"{prefix}.fam").write_text("".join(lines), "utf-8-sig")
    G = pf.read_bed(prefix)
    assert_array_equal(G.phenotype, expected)
    assert (G.sex.tolist(), G.families[0]) == ([1, 2, 1, 0], "f")


def test_read_bed_with_chromosome_aliases_returns_canonical_names(tmp_path):
    names = ["chr1", "01", "23", "chrX", "x", "24", "25", "PAR1", "26", "chrM", "0", "chrUn_1"]
    expected = ["1", "1", "X", "X", "X", "Y", "XY", "PAR1", "MT", "MT", "0", "chrUn_1"]
    assert read_chromosomes(tmp_path, names) == expected


def test_read_bed_with_code_above_human_range_requires_autosome_count(tmp_path):
    with pytest.raises(ParameterError, match=r"autosome_count=22.* got 30"):
        read_chromosomes(tmp_path, ["23", "29", "30"])
    assert read_chromosomes(tmp_path, ["23", "29", "30"], autosome_count=29) == ["23", "29", "X"]


@pytest.mark.parametrize("rows", [slice(None), slice(10, 30)])
def test_filter_variants_on_sample_subset_applies_inclusive_thresholds(G, rows):
    counts = COUNTS[rows]
    total = 2 * np.isfinite(counts).sum(axis=0)
    mac = np.minimum(np.nansum(counts, axis=0), total - np.nansum(counts, axis=0))
    for name, values in ("min_mac", mac), ("min_maf", mac / total):
        threshold = np.sort(values)[6]
        assert_array_equal(
            G[rows].filter_variants(**{name: threshold}), counts[:, values >= threshold]
        )
    rates = np.isnan(counts).mean(axis=0)
    threshold = np.sort(rates)[4]
    assert_array_equal(
        G[rows].filter_variants(max_missing=threshold), counts[:, rates <= threshold]
    )


def test_filter_variants_on_bed_file_allocates_less_than_packed_genotype_size(tmp_path):
    counts = np.tile(COUNTS, (400, 50))
    G = pf.read_bed(write_cohort(tmp_path / "large", counts, CHROMOSOMES * 50))
    G.filter_variants(min_maf=0.1)
    tracemalloc.start()
    G.filter_variants(min_maf=0.1, max_missing=0.1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < counts.size / 4 / 2


def test_filter_variants_by_chromosome_and_id_preserves_file_order(G):
    filtered = G.filter_variants(chromosomes=["chr2-3", "X"], ids=["v9", "absent", "v0", "v4"])
    assert filtered.variants["id"].tolist() == ["v4", "v9"]
    assert G.filter_variants(chromosomes=3).shape == (50, 4)


def test_filter_variants_with_comma_separated_chromosomes_equals_list(G):
    expected_ids = G.filter_variants(chromosomes=[1, 2, 3]).variants["id"].tolist()
    assert G.filter_variants(chromosomes="1, 2-3").variants["id"].tolist() == expected_ids


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_maf", 5),
        ("min_mac", -1),
        ("min_mac", 1000),
        ("max_missing", np.nan),
        ("chromosomes", "X"),
        ("ids", ["absent"]),
    ],
)
def test_filter_variants_with_invalid_or_empty_filter_raises_parameter_error(G, name, value):
    with pytest.raises(ParameterError) as error:
        G.filter_variants(**{name: value})
    assert error.value.parameters == [name]


def test_filter_samples_with_id_list_ignores_unknown_ids_and_matches_family_ids(G):
    assert G.filter_samples(["s7", "absent", "s2"]).samples.tolist() == ["s2", "s7"]
    assert_array_equal(G.filter_samples(["s7", "s2"], ["f7", "f3"]), COUNTS[[7]])
    with pytest.raises(ParameterError, match="ids must retain"):
        G.filter_samples(["absent"])


@pytest.mark.parametrize("create_table", [dict, pd.DataFrame, pl.DataFrame, pf.Table])
def test_screen_hits_with_base_pair_windows_tests_inclusive_ranges(G, create_table):
    hits = pf.screen_hits(G, GENES, 1, windows=create_table(WINDOWS), missing="mean")
    expected = {("a", "v1"), ("a", "v2"), ("c", "v9"), ("c", "v10"), ("c", "v11")}
    assert set(zip(hits["response"], hits["term"], strict=True)) == expected


def test_screen_windows_with_base_pair_windows_skips_covariate_variants(G):
    table = pf.screen_windows(G, GENES, WINDOWS, 19, covariates=["v10"], missing="mean")
    assert table["n_tests"].tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"response": ["c", "a", "a", "b"]}, "one complete row for response 'a'; got 2"),
        ({"start": [np.nan, 0, 0, 0]}, "one complete row for response 'c'; got 0"),
        ({"start": [0, 0, 301, 0]}, "start ≤ stop"),
        ({"stop": ["1 Mb"] * 4}, "base-pair positions in column 'stop'"),
    ],
)
def test_screen_hits_with_invalid_base_pair_windows_raises_parameter_error(G, changes, message):
    with pytest.raises(ParameterError, match=f"windows must have {message}"):
        pf.screen_hits(G, GENES, windows=WINDOWS | changes, missing="mean")


def test_screen_hits_with_base_pair_windows_requires_sorted_genotypes(G):
    with pytest.raises(ParameterError, match=r"windows .* sorted by position"):
        pf.screen_hits(G[:, ::-1], GENES, windows=WINDOWS, missing="mean")
    with pytest.raises(ParameterError, match=r"windows .* requires X to be Genotypes"):
        pf.screen_hits(COUNTS, GENES, windows=WINDOWS, missing="mean")
