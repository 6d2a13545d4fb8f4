"""Chromosomes X, Y and MT, against the output of PLINK 2."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.errors import ParameterError
from tests.cohorts import CHROMOSOMES, draw_sexed_cohort, write_cohort, write_pgen_files

COUNTS, SEX, AGE, TRAIT = draw_sexed_cohort()
IS_MALE = SEX == 1

# The output of PLINK v2.0.0-b.1.7-dev for --glm omit-ref with the covariate AGE.
GLM_COLUMNS = ("n_obs", "mac", "frequency", "coef", "stderr", "pvalue")
GLM_OUTPUT = np.array(
    [
        [114, 100, 0.561404, -0.141518, 0.183184, 0.441431],
        [117, 58, 0.752137, 0.248425, 0.211448, 0.242494],
        [101, 63, 0.311881, 0.182073, 0.120884, 0.135271],
        [104, 64, 0.692308, 0.110324, 0.137514, 0.424296],
        [115, 80, 0.652174, 0.117012, 0.175324, 0.505887],
        [62, 26.5, 0.427419, 0.700360, 0.459728, 0.132996],
        [62, 25, 0.596774, -0.798559, 0.422366, 0.063581],
        [112, 49, 0.562500, -0.376956, 0.400956, 0.349224],
        [112, 36.5, 0.674107, 0.539619, 0.385052, 0.163930],
    ]
)
# The rows of X and Y in the same output if every female has the sex code 0.
GLM_OUTPUT_WITHOUT_FEMALES = np.array(
    [
        [113, 67, 0.296460, 0.324185, 0.156776, 0.041002],
        [117, 75, 0.679487, 0.217160, 0.184718, 0.242190],
        [62, 26.5, 0.427419, 0.700360, 0.459728, 0.132996],
        [114, 43.5, 0.618421, -0.209893, 0.353326, 0.553688],
    ]
)
# The output of --freq counts and --missing.
ALT_COUNTS = np.array([128, 176, 49, 122.5, 150, 26.5, 37, 63, 75.5])
ALLELE_TOTALS = np.array([228, 234, 175, 183, 230, 62, 62, 112, 112])
MISSING_RATES = np.array([6, 3, 7, 3, 5, 4, 4, 8, 8]) / [120, 120, 120, 120, 120, 53, 53, 120, 120]


@pytest.fixture
def G(tmp_path):
    return pf.read_bed(write_cohort(tmp_path / "study", COUNTS, CHROMOSOMES, SEX))


@pytest.fixture
def complete_genotypes(tmp_path):
    """Genotypes whose only missing calls are those of females on Y."""
    counts = np.nan_to_num(COUNTS)
    counts[SEX == 2, 5:7] = np.nan
    return pf.read_bed(write_cohort(tmp_path / "complete", counts, CHROMOSOMES, SEX))


def assert_equals_glm_output(table, expected):
    for name, values in zip(GLM_COLUMNS, expected.T, strict=True):
        if name in table.columns:
            assert_allclose(table[name], values, rtol=0, atol=5.1e-7, err_msg=name)


@pytest.mark.parametrize("file_format", ["bed", "pgen"])
def test_screen_of_all_chromosome_types_equals_plink(G, tmp_path, file_format):
    if file_format == "pgen":
        G = pf.read_pgen(write_pgen_files(tmp_path / "study", COUNTS, CHROMOSOMES, SEX))
    table = pf.screen(G, TRAIT, covariates=AGE, missing="pairwise").table
    assert_equals_glm_output(table, GLM_OUTPUT)
    assert (set(table["allele"]), set(table["other_allele"])) == ({"A"}, {"G"})


def test_screen_hits_of_all_chromosome_types_equals_plink(G):
    hits = pf.screen_hits(G, TRAIT, 1, covariates=AGE, missing="pairwise")
    assert_equals_glm_output(hits[hits["pos"].argsort()], GLM_OUTPUT)


def test_screen_without_known_females_equals_plink(tmp_path):
    G = pf.read_bed(write_cohort(tmp_path / "study", COUNTS, CHROMOSOMES, IS_MALE * 1))
    table = pf.screen(G, TRAIT, covariates=AGE, missing="pairwise").table
    assert_equals_glm_output(table[np.array([2, 3, 5, 6])], GLM_OUTPUT_WITHOUT_FEMALES)


def test_screen_without_known_males_skips_chromosome_y(tmp_path):
    G = pf.read_bed(write_cohort(tmp_path / "study", COUNTS, CHROMOSOMES))
    result = pf.screen(G, TRAIT, covariates=AGE, missing="pairwise")
    assert_array_equal(np.isnan(result.f), G.variants["chrom"] == "Y")


@pytest.mark.parametrize("missing", ["raise", "drop", "mean"])
def test_screen_with_missing_female_calls_on_y_retains_females_on_other_chromosomes(
    complete_genotypes, missing
):
    result = pf.screen(complete_genotypes, TRAIT, covariates=AGE, missing=missing)
    expected = pf.screen(complete_genotypes, TRAIT, covariates=AGE, missing="pairwise")
    assert result.n_obs[0] == 120
    assert_allclose(result.f, expected.f, rtol=1e-9)


def test_screen_windows_on_each_chromosome_equals_screen(complete_genotypes):
    Y = np.column_stack([TRAIT] * 3)
    windows = {"response": [0, 1, 2], "chrom": [23, 24, 26], "start": [0] * 3, "stop": [999] * 3}
    leads = pf.screen_windows(complete_genotypes, Y, windows, 19, covariates=AGE)
    table = pf.screen(complete_genotypes, TRAIT, covariates=AGE).table
    assert leads["chrom"].tolist() == ["X", "Y", "MT"]
    for name in GLM_COLUMNS:
        assert_allclose(leads[name], table[name][leads["pos"] // 100 - 1], rtol=1e-9)


def test_filter_variants_on_sex_chromosomes_uses_statistics_of_plink(G):
    minor_counts = np.minimum(ALT_COUNTS, ALLELE_TOTALS - ALT_COUNTS)
    for name, values, is_retained in (
        ("min_mac", minor_counts, np.greater_equal),
        ("min_maf", minor_counts / ALLELE_TOTALS, np.greater_equal),
        ("max_missing", MISSING_RATES, np.less_equal),
    ):
        for threshold in values:
            expected = G.variants["id"][is_retained(values, threshold)]
            assert_array_equal(G.filter_variants(**{name: threshold}).variants["id"], expected)


@pytest.mark.parametrize(
    ("function", "option"),
    [
        (pf.ols, "absorb"),
        (pf.stepwise, "covariates"),
        (pf.best_subset, "covariates"),
        (pf.screen_pairs, "covariates"),
    ],
)
@pytest.mark.parametrize("chromosome", ["X", "Y"])
def test_joint_model_of_sex_chromosome_requires_sex_covariate(G, function, option, chromosome):
    G = G.filter_variants(chromosomes=[1, chromosome])
    with pytest.raises(ParameterError, match=f"must adjust for the sex.*{option}"):
        function(G, TRAIT, missing="mean", **{option: AGE > 40})
    function(G, TRAIT, missing="mean", **{option: np.where(IS_MALE, "male", "other")})
    function(G[IS_MALE], TRAIT[IS_MALE], missing="mean")
    function(G[:, G.is_autosomal], TRAIT, missing="mean")


def test_saved_model_of_haploid_variants_predicts_with_the_same_coding(G, tmp_path):
    options = {"covariates": IS_MALE, "missing": "mean", "max_terms": 4, "p_enter": 1}
    fit = pf.forward(G[:, 5:], TRAIT, **options).fit
    values = COUNTS[:, 5:] / 2
    values[SEX == 2, :2] = np.nan
    expected = pf.forward(values, TRAIT, **options).fit
    assert_allclose(fit.coef, expected.coef, rtol=1e-9)
    fit.save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 3
    predictions = pf.load(tmp_path / "model.json").predict(G, covariates=IS_MALE)
    assert_allclose(predictions, expected.predict(values, covariates=IS_MALE), rtol=1e-9)


def test_saved_diploid_model_on_haploid_chromosome_predicts_with_diploid_coding(G, tmp_path):
    unplaced_genotypes = pf.read_bed(write_cohort(tmp_path / "unplaced", COUNTS, ["0"] * 9))
    fit = pf.ols(unplaced_genotypes[:, 6:], TRAIT, missing="mean")
    fit.save(tmp_path / "model.json")
    assert_allclose(pf.load(tmp_path / "model.json").predict(G), fit.predict(unplaced_genotypes))
