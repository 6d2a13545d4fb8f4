"""The commands on the manual's page about genetic studies, compared with reference results."""

import re
import shlex
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.cli import main
from tests.study import write_study_files

pytestmark = pytest.mark.large

PAGE = Path(__file__).parents[2] / "docs" / "genetic-studies.md"
# The output of the page's plink2 command (2.0.0-b.1.7), without most autosomal variants.
PLINK_RESULTS = Path(__file__).parent / "data" / "plink2_glm.tsv"
PLINK_VARIANT_COUNT = 679
# logFC and P.Value from limma 3.54.1.
LIMMA_RESULTS = {
    "t0": (2.10335, 1.27978538465e-08),
    "t2": (2.0502166666667, 1.91640015780e-06),
    "t4": (1.91965, 3.45166842643e-09),
    "t49": (0.01235, 9.49117732601e-01),
    "t199": (0.0205166666667, 9.29667836190e-01),
}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    with chdir(directory):
        write_study_files()
    return directory


@pytest.fixture
def run_documented_command(study_directory, use_temporary_directory, monkeypatch):
    monkeypatch.chdir(study_directory)

    def run_command(output_name, *extra_arguments):
        """Run the page's command that writes `output_name`, and return that table."""
        text = PAGE.read_text(encoding="utf-8").replace("\\\n", "")
        (command,) = re.findall(rf"\$ partialf (.* --output {re.escape(output_name)})\n", text)
        assert main([*shlex.split(command), *extra_arguments]) == 0
        return pd.read_table(output_name)

    return run_command


def test_documented_gwas_on_all_chromosome_types_equals_plink_to_printed_digits(
    run_documented_command,
):
    table = run_documented_command("height.tsv.gz").set_index("rsid")
    expected = pd.read_table(PLINK_RESULTS, index_col="ID")
    assert len(table) == PLINK_VARIANT_COUNT
    assert set(expected["#CHROM"]) == {"1", "2", "3", "X", "XY", "Y", "MT"}
    columns = ["effect_allele_frequency", "n", "beta", "standard_error", "p_value"]
    rounded_table = table.loc[expected.index, columns].map(lambda value: float(f"{value:.6g}"))
    assert_allclose(rounded_table, expected.drop(columns="#CHROM"), rtol=1e-12)


@pytest.mark.parametrize("chromosome", [1, 2])
def test_documented_loco_scan_on_autosome_equals_explicit_kinship(
    run_documented_command, chromosome
):
    table = run_documented_command("height_loco.tsv.gz").query(f"chromosome == {chromosome}")
    samples = pd.read_table("covariates.tsv").merge(pd.read_table("phenotypes.tsv"))
    filesets = pf.read_bed(["chr1", "chr2", "chr3", "chrX"])
    genotypes = filesets.filter_variants(0.05, max_missing=0.1, chromosomes=["1-3", "XY"])
    counts = np.asarray(genotypes.subset(samples=samples.IID))
    means = np.nanmean(counts, axis=0)
    standardized_counts = np.nan_to_num((counts - means) / np.sqrt(means * (1 - means / 2)))
    is_tested = genotypes.variants["chrom"] == str(chromosome)
    other_counts = standardized_counts[:, ~is_tested]
    expected = pf.screen(
        counts[:, is_tested],
        samples.height,
        covariates=samples[["age", "pc1"]],
        correlation=pf.Kinship(other_counts @ other_counts.T / other_counts.shape[1]),
        missing="mean",
    )
    assert_allclose(table.standard_error, expected.stderr, rtol=1e-6)
    assert_allclose(table.p_value, expected.pvalue, rtol=1e-5)


def test_documented_loco_search_on_one_chromosome_selects_causal_variant(run_documented_command):
    assert run_documented_command("height_signals.tsv").term.tolist() == ["rs400"]


def test_documented_eqtl_study_with_phenotype_bed_recovers_simulated_effects(
    run_documented_command,
):
    cis = run_documented_command("cis.tsv")
    assert set(cis.n_tests) == {21}  # Variants lie on both endpoints of every window.
    assert cis.response[cis.fdr <= 0.05].tolist() == ["gene1", "gene6"]
    signals = run_documented_command("signals.tsv")
    assert signals.groupby("response").term.agg(set).to_dict() == {
        "gene1": {"rs115", "rs124"},
        "gene6": {"rs482"},
    }
    (hit,) = run_documented_command("trans.tsv").itertuples()
    assert (hit.response, hit.term) == ("gene9", "rs50")
    assert hit.fdr == pytest.approx(hit.calibrated_pvalue * 12 * (900 - 21), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("output_name", "terms"),
    [
        ("all_pairs.tsv", {"rs50", "rs115", "rs124", "rs482"}),
        ("cis_pairs.tsv", {"rs115", "rs124", "rs482"}),
    ],
)
def test_documented_screen_of_matrix_eqtl_files_equals_ols(
    run_documented_command, output_name, terms
):
    hits = run_documented_command(output_name)
    assert set(hits.term) == terms
    X, Y, Z = (pd.read_table(f"{name}.txt", index_col=0).T for name in ("SNP", "GE", "Covariates"))
    for hit in hits.itertuples():
        assert_allclose(hit.coef, pf.ols(Z.join(X[hit.term]), Y[hit.response]).coef[-1])


@pytest.mark.parametrize("contrast", [["high", "control"], ["high=1", "control=-1"]])
def test_documented_contrast_with_batch_covariate_equals_limma(run_documented_command, contrast):
    table = run_documented_command("contrast.tsv", "--contrast", *contrast).set_index("term")
    results = table.loc[list(LIMMA_RESULTS), ["coef", "pvalue"]]
    assert_allclose(results, list(LIMMA_RESULTS.values()), rtol=1e-8)
