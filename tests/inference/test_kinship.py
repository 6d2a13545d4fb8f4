"""Kinship matrices: computed from genotypes, without one chromosome, projected and labelled."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.linalg.decorrelation import KinshipWhitening
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from tests.cohorts import draw_dosages, write_cohort, write_pgen_files
from tests.inheritance import compute_relationship_matrix, draw_family_counts

CHROMOSOMES = np.array(["1", "2", "3", "X"]).repeat(40)
SEX = np.tile([1, 2], 45)


@pytest.fixture
def cohort(tmp_path):
    """Return (G, counts, Y), with missing calls, a monomorphic variant and heritable responses."""
    rng = np.random.default_rng(0)
    counts = draw_family_counts(rng, 15, 6, 4, 40)
    Y = counts @ rng.standard_normal((160, 3)) / 6 + rng.standard_normal((90, 3))
    counts[rng.random(counts.shape) < 0.03] = np.nan
    counts[:, 7] = 2
    return pf.read_bed(write_cohort(tmp_path / "cohort", counts, CHROMOSOMES, SEX)), counts, Y


def compute_explicit_matrix(counts, excluded_chromosome="X"):
    is_included = ~np.isin(CHROMOSOMES, ["X", excluded_chromosome]) & (np.arange(160) != 7)
    return compute_relationship_matrix(counts[:, is_included])


def screen_with_kinship(X, y, K, **options):
    return pf.screen(X, y, correlation=pf.Kinship(K), missing="mean", **options)


@pytest.mark.parametrize("block_length", [8, 512])
def test_from_genotypes_returns_standardised_matrix_of_polymorphic_autosomes(cohort, block_length):
    G, counts, _ = cohort
    with use_block_sizes(BlockSizes(tile_elements=512, blas_block_length=block_length)):
        matrices = [pf.Kinship.from_genotypes(G, threads=count)._matrix for count in (1, 2)]
    assert_allclose(matrices[0], compute_explicit_matrix(counts), atol=1e-13)
    assert_array_equal(*matrices)


def test_from_genotypes_with_dosages_returns_standardised_matrix(tmp_path):
    dosages = draw_dosages(np.random.default_rng(0), 50, 100, 0.05)
    dosages[:, :70] = dosages[:, :70].round()
    G = pf.read_pgen(write_pgen_files(tmp_path / "cohort", dosages))
    with use_block_sizes(BlockSizes(blas_block_length=8)):
        matrix = pf.Kinship.from_genotypes(G)._matrix
    assert_allclose(matrix, compute_relationship_matrix(dosages), atol=1e-13)


def test_screen_with_loco_equals_separate_screens_with_explicit_matrices(cohort):
    G, counts, Y = cohort
    Y[:5, 1] = np.nan
    kinship = pickle.loads(pickle.dumps(pf.Kinship.from_genotypes(G, loco=True)))
    result = pf.screen(G, Y, correlation=kinship, missing="mean", permutations=19, rng=0)
    assert result.correlation.chromosomes == ("1", "2", "3", "X")
    minima = []
    for index, chromosome in enumerate(result.correlation.chromosomes):
        columns, covariates = chromosome == CHROMOSOMES, SEX if chromosome == "X" else None
        K = compute_explicit_matrix(counts, chromosome)
        expected = screen_with_kinship(
            counts[:, columns], Y, K, covariates=covariates, permutations=19, rng=0
        )
        assert_allclose(result.f[columns], expected.f, rtol=1e-5, atol=1e-8)
        assert_allclose(result.correlation.share[:, index], expected.correlation.share, atol=1e-6)
        minima.append(expected._permutation_minima)
    assert_allclose(result._permutation_minima, np.min(minima, axis=0), rtol=1e-5)


def test_screen_hits_and_screen_windows_with_loco_return_tests_of_the_screen(cohort):
    G, _, Y = cohort
    options = {"correlation": pf.Kinship.from_genotypes(G, loco=True), "missing": "mean"}
    pvalues = pf.screen(G, Y, **options).pvalue
    windows = np.array([[100, 150], [10, 30], [20, 90]])
    hits = pf.screen_hits(G, Y, 1.0, windows=windows, **options)
    terms = [int(name[1:]) for name in hits["term"]]
    expected_pairs = [(term, index) for index in range(3) for term in range(*windows[index])]
    assert sorted(zip(terms, hits["response"], strict=True)) == sorted(expected_pairs)
    assert_allclose(hits["pvalue"], pvalues[terms, hits["response"]], rtol=1e-6)
    leads = pf.screen_windows(G, Y, windows, 19, **options)
    expected = [pvalues[start:stop, index].min() for index, (start, stop) in enumerate(windows)]
    assert_allclose(leads["pvalue"], expected, rtol=1e-6)
    assert_array_equal(leads["n_tests"], [50, 20, 70])


@pytest.mark.parametrize(
    ("function", "get_statistic"),
    [
        (pf.ols, lambda fit: fit.f),
        (pf.stepwise, lambda selection: selection.fit.coef),
        (pf.best_subset, lambda selection: selection.fit.coef),
        (pf.screen_pairs, lambda table: table["f"]),
    ],
)
def test_joint_model_with_loco_requires_candidates_on_one_chromosome(
    cohort, function, get_statistic
):
    G, counts, Y = cohort
    options = {"correlation": pf.Kinship.from_genotypes(G, loco=True), "missing": "mean"}
    y = Y[:, 0] + 2 * np.nan_to_num(counts[:, 41]) * np.nan_to_num(counts[:, 42])
    with pytest.raises(ValueError, match=r"loco=True.* one chromosome; got 2 .* filter_variants"):
        function(G[:, 36:44], y, **options)
    kinship = pf.Kinship(compute_explicit_matrix(counts, "2"))
    expected = get_statistic(function(counts[:, 40:46], y, correlation=kinship, missing="mean"))
    assert np.size(expected)
    assert_allclose(get_statistic(function(G[:, 40:46], y, **options)), expected, rtol=1e-5)


def test_kinship_with_invalid_genotypes_raises_type_or_value_error(cohort):
    G, counts, Y = cohort
    with pytest.raises(TypeError, match=r"G of Kinship.from_genotypes must be Genotypes"):
        pf.Kinship.from_genotypes(counts)
    with pytest.raises(ValueError, match=r"G of .* variant on an autosome"):
        pf.Kinship.from_genotypes(G[:, 120:])
    with pytest.raises(ValueError, match="loco=True requires variants on at least 2 autosomes"):
        pf.Kinship.from_genotypes(G[:, :40], loco=True)
    options = {"correlation": pf.Kinship.from_genotypes(G, loco=True), "missing": "mean"}
    with pytest.raises(ValueError, match=r"loco=True .* X must be Genotypes"):
        pf.screen(counts, Y, **options)
    with pytest.raises(ValueError, match=r"loco=True .* exactly one chromosome; got 1 "):
        pf.screen(G[:, 38:42], Y, groups=["a", "b", "b", "c"], **options)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_screen_with_slightly_indefinite_kinship_equals_screen_with_psd_projection(
    cohort, is_weighted
):
    _, counts, Y = cohort
    is_called = 1.0 * ~np.isnan(counts[:, 40:80])
    K = 40 * compute_relationship_matrix(counts[:, 40:80]) / (is_called @ is_called.T)
    eigenvalues, eigenvectors = np.linalg.eigh(K)
    assert eigenvalues[0] < -0.02
    projection = eigenvectors * eigenvalues.clip(0) @ eigenvectors.T
    weights = np.arange(1, 91) / 45 if is_weighted else None
    actual, expected = (
        screen_with_kinship(counts, Y, matrix, weights=weights).f for matrix in (K, projection)
    )
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-8)


def test_screen_with_labelled_kinship_selects_matrix_rows_by_label(cohort):
    G, counts, Y = cohort
    K, rows = compute_explicit_matrix(counts), np.random.default_rng(1).permutation(90)[:70]
    expected = screen_with_kinship(counts[rows, :120], Y[rows], K[np.ix_(rows, rows)])
    table = pd.DataFrame(K, G.samples, G.samples)
    for kinship in pf.Kinship(table), pf.Kinship.from_genotypes(G):
        result = pf.screen(G[rows, :120], Y[rows], correlation=kinship, missing="mean")
        assert_allclose(result.f, expected.f, rtol=1e-5, atol=1e-8)
    with pytest.raises(ValueError, match=r"labels of K in Kinship .* 0 occurrences of 's0'"):
        screen_with_kinship(G, Y, table.iloc[1:, 1:])


def test_screens_of_several_responses_multiply_x_by_the_eigenvectors_once(cohort, monkeypatch):
    _, counts, Y = cohort
    column_counts, compute_norms = [], KinshipWhitening.compute_shared_squared_norms

    def record_call(X, transforms):
        column_counts.append(X.column_count)
        return compute_norms(X, transforms)

    monkeypatch.setattr(KinshipWhitening, "compute_shared_squared_norms", staticmethod(record_call))
    options = {"correlation": pf.Kinship(compute_explicit_matrix(counts)), "missing": "mean"}
    pf.screen(counts, Y, **options)
    pf.screen_hits(counts, Y, 0.01, **options)
    pf.screen_hits(counts, Y, 0.01, windows=[[0, 10], [5, 20], [100, 110]], **options)
    assert column_counts == [160, 160, 30]


def test_screen_with_loco_controls_error_rate_in_families_and_increases_power(tmp_path):
    rng = np.random.default_rng(0)
    counts = draw_family_counts(rng, 30, 10, 10, 60)
    G = pf.read_bed(write_cohort(tmp_path / "cohort", counts, np.arange(1, 11).repeat(60)))
    # Chromosome 1 has no effect. Variant 60 + i has a large effect on response i.
    Y = counts[:, 120:] @ rng.standard_normal((480, 40)) / 12 + rng.standard_normal((300, 40))
    Y += 0.8 * counts[:, 60:100]
    ordinary, whole_genome, loco = (
        pf.screen(G[:, :120], Y, correlation=model).pvalue
        for model in (None, pf.Kinship.from_genotypes(G), pf.Kinship.from_genotypes(G, loco=True))
    )
    assert np.mean(ordinary[:60] < 0.05) > 0.15
    assert 0.03 < np.mean(loco[:60] < 0.05) < 0.07
    whole_genome_power, loco_power = (
        np.mean(pvalues[60:100].diagonal() < 1e-4) for pvalues in (whole_genome, loco)
    )
    assert loco_power > whole_genome_power + 0.05
