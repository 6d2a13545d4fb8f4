"""Screens of the chromosomes X and Y, against explicit covariates and rows."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.matrix.genome import FEMALE, MALE
from tests.cohorts import write_cohort
from tests.inheritance import draw_sex_linked_counts

CHROMOSOMES = np.array(["1", "2", "X", "Y", "XY"]).repeat([6, 6, 5, 4, 1])
SEX = np.tile([1, 2, 1, 2, 2, 1, 2, 1, 0, 1], 12)
IS_X, IS_Y = CHROMOSOMES == "X", CHROMOSOMES == "Y"


def make_cohort(directory, sex=SEX):
    rng = np.random.default_rng(0)
    counts = draw_sex_linked_counts(rng, sex, CHROMOSOMES)
    return pf.read_bed(write_cohort(directory / "cohort", counts, CHROMOSOMES, sex)), rng


def iter_explicit_designs(G, z):
    """Yield (variant mask, row mask, X, covariates) of the autosomes, X and Y, as arrays."""
    values = np.asarray(G)
    for columns, rows, covariates in (
        (~IS_X & ~IS_Y, SEX >= 0, z[:, None]),
        (IS_X, SEX > 0, np.column_stack((z, SEX))),
        (IS_Y, SEX != FEMALE, z[:, None]),
    ):
        yield columns, rows, values[rows][:, columns], covariates[rows]


# With 40 responses, a screen without a correlation model has the transposed orientation.
@pytest.mark.parametrize(
    ("option", "response_count"),
    [
        *product([None, "weights", "cov", "clusters", "absorb"], [1, 40]),
        *product(["interact", "random_intercept", "kinship"], [1, 3]),
    ],
)
def test_screen_and_screen_hits_of_sex_chromosomes_equal_explicit_screens(
    tmp_path, option, response_count
):
    G, rng = make_cohort(tmp_path)
    z, exposure = rng.standard_normal((2, 120))
    labels, markers = rng.integers(12, size=120), rng.standard_normal((120, 30))
    Y = rng.standard_normal((120, response_count)) + ((SEX == MALE) + markers[:, 0])[:, None]

    def build_options(rows):
        return {
            None: {},
            "weights": {"weights": 1.0 + labels[rows]},
            "cov": {"cov": "HC3"},
            "clusters": {"clusters": labels[rows]},
            "absorb": {"absorb": labels[rows]},
            "interact": {"interact": exposure[rows]},
            "random_intercept": {"correlation": pf.RandomIntercept(labels[rows])},
            "kinship": {"correlation": pf.Kinship(markers[rows] @ markers[rows].T / 30)},
        }[option]

    result = pf.screen(G, Y, covariates=z, **build_options(slice(None)))
    for columns, rows, X, covariates in iter_explicit_designs(G, z):
        expected = pf.screen(X, Y[rows], covariates=covariates, **build_options(rows))
        for name in ("f", "coef", "df_resid"):
            actual = getattr(result, name)[columns]
            assert_allclose(actual, getattr(expected, name), rtol=1e-5, atol=1e-8)
    hits = pf.screen_hits(G, Y, 0.3, covariates=z, **build_options(slice(None)))
    terms = [int(name[1:]) for name in hits["term"]]
    assert len(terms) == np.count_nonzero(result.pvalue <= 0.3)
    assert_allclose(hits["f"], result.f[terms, hits["response"]], rtol=1e-5)


def test_screen_of_classes_on_sex_chromosomes_equals_explicit_screens(tmp_path):
    G, rng = make_cohort(tmp_path)
    z, classes = rng.standard_normal(120), rng.choice(["a", "b", "c"], 120)
    result = pf.screen(G, classes, covariates=z)
    for columns, rows, X, covariates in iter_explicit_designs(G, z):
        expected = pf.screen(X, classes[rows], covariates=covariates)
        assert_allclose(result.f[columns], expected.f)
        assert_allclose(result.effects["coef"][columns.repeat(2)], expected.effects["coef"])


def test_screen_with_permutations_returns_minima_over_all_chromosomes(tmp_path):
    G, rng = make_cohort(tmp_path)
    z, y = rng.standard_normal((2, 120))
    result = pf.screen(G, y, covariates=z, permutations=99, rng=1, calibrate=False)
    minima = [
        pf.screen(X, y[rows], covariates=covariates, permutations=99, rng=1)._permutation_minima
        for _, rows, X, covariates in iter_explicit_designs(G, z)
    ]
    assert_allclose(result._permutation_minima, np.min(minima, axis=0))


def test_screen_windows_across_chromosomes_returns_lead_variant_of_screen(tmp_path):
    G, rng = make_cohort(tmp_path)
    Y = rng.standard_normal((120, 4)) + 2 * (SEX == MALE)[:, None]
    Y[:, 3] += 2 * np.asarray(G)[:, 14]
    windows = np.array([[0, 6], [12, 17], [17, 21], [3, 22]])
    leads = pf.screen_windows(G, Y, windows, 199, rng=0)
    pvalues = pf.screen(G, Y).pvalue
    expected = [pvalues[start:stop, index].min() for index, (start, stop) in enumerate(windows)]
    assert_allclose(leads["pvalue"], expected)
    assert_array_equal(leads["n_tests"], [6, 5, 4, 19])
    assert leads["term"][3] == "v14"
    assert_array_equal(leads["window_pvalue"] < 0.001, [False, False, False, True])


@pytest.mark.parametrize("male_count", [0, 1, 2])
def test_screens_with_too_few_males_do_not_test_chromosome_y(tmp_path, male_count):
    G, rng = make_cohort(tmp_path, sex=np.where(np.arange(120) < male_count, MALE, FEMALE))
    Y = rng.standard_normal((120, 2))
    assert_array_equal(np.isnan(pf.screen(G, Y[:, 0], permutations=19).f), IS_Y)
    assert len(pf.screen_hits(G, Y, 1.0)) == 2 * np.count_nonzero(~IS_Y)
    assert_array_equal(pf.screen_windows(G, Y, [[17, 21], [15, 21]], 19)["n_tests"], [0, 2])


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_screen_of_response_observed_only_in_females_leaves_chromosome_y_untested(
    tmp_path, missing
):
    G, rng = make_cohort(tmp_path)
    Y = pd.DataFrame(rng.standard_normal((120, 2)), G.samples)
    Y.loc[SEX != FEMALE, 1] = np.nan
    result = pf.screen(G, Y, missing=missing)
    assert_array_equal(np.isnan(result.f), np.outer(IS_Y, [False, True]))
    expected = pf.screen(np.asarray(G)[SEX == FEMALE][:, IS_X], Y[1].dropna().to_numpy())
    assert_allclose(result.f[IS_X, 1], expected.f)


def test_screen_with_weights_and_no_unknown_sex_tests_chromosome_x_on_all_rows(tmp_path):
    G, rng = make_cohort(tmp_path, sex=np.tile([MALE, FEMALE], 60))
    result = pf.screen(G, rng.standard_normal(120), weights=rng.uniform(1, 2, 120))
    assert_array_equal(result.df_resid[IS_X], 117)


@pytest.mark.parametrize("contrast", [{"a": 1, "b": -1}, {"a": 1, "c": -1}])
def test_screen_of_contrast_on_chromosome_y_requires_contrast_classes_among_males(
    tmp_path, contrast
):
    G, rng = make_cohort(tmp_path)
    classes = np.where(SEX == FEMALE, rng.choice(["a", "c"], 120), rng.choice(["a", "b"], 120))
    result = pf.screen(G, classes, contrast=contrast)
    males = pf.screen(np.asarray(G)[SEX != FEMALE][:, IS_Y], classes[SEX != FEMALE])
    assert_allclose(result.f[IS_Y], np.nan if "c" in contrast else males.f)


def test_screen_of_sex_chromosomes_with_entirely_missing_response_raises_value_error(tmp_path):
    G, rng = make_cohort(tmp_path)
    with pytest.raises(ValueError, match=r"missing values .* response 1"):
        pf.screen(G, rng.standard_normal((120, 2)) * [1, np.nan])


def test_screen_with_autoregressive_errors_on_chromosome_y_raises_value_error(tmp_path):
    G, rng = make_cohort(tmp_path)
    with pytest.raises(ValueError, match=r"correlation=.* requires consecutive rows"):
        pf.screen(G, rng.standard_normal(120), correlation=pf.AR(1))


def test_screen_of_chromosome_x_with_sex_specific_trait_preserves_error_rate_and_power(tmp_path):
    rng = np.random.default_rng(0)
    sex, chromosomes = np.tile([MALE, FEMALE], 250), np.full(2000, "X")
    counts = draw_sex_linked_counts(rng, sex, chromosomes)
    G = pf.read_bed(write_cohort(tmp_path / "cohort", counts, chromosomes, sex))
    y = 2.0 * (sex == MALE) + 0.5 * counts[:, 0] + rng.standard_normal(500)
    result = pf.screen(G, y)
    assert 0.035 < np.mean(result.pvalue[1:] < 0.05) < 0.065
    assert np.flatnonzero(result.adjusted_pvalue("holm") < 0.05).tolist() == [0]
    assert np.mean(pf.screen(counts, y).pvalue < 0.05) > 0.5


def test_select_many_with_loco_and_empty_window_fits_model_without_terms(tmp_path):
    G, rng = make_cohort(tmp_path)
    Y = pd.DataFrame(rng.standard_normal((120, 2)), G.samples, ["a", "b"])
    windows = {"response": ["a", "b"], "chrom": [1, 9], "start": [0, 0], "stop": [10**9, 10**9]}
    kinship = pf.Kinship.from_genotypes(G, loco=True)
    models = pf.select_many(G, Y, windows=windows, correlation=kinship).table
    assert models["status"].tolist() == ["ok", "ok"]
    assert (models["n_obs"][1], models["n_terms"][1]) == (120, 0)
