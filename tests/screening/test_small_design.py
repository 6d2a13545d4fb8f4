import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.feature_selection import f_classif

import partialf as pf
from partialf.sklearn import ScreenSelector
from tests.noise import SAMPLERS
from tests.oracle import SEEDS, apply_small_blocks

LIMMA_RESULTS = [
    [5.95371145, 1.98202879, 6.66597575, 0.214212],
    [0.0112866615, 0.174486642, 0.0077217602, 0.884503363],
    [-0.26744444, -1.2151004, -0.467743301, -0.443529831],
    [0.794013291, 0.249451409, 0.648984584, 0.665872703],
]


def make_expression_data(seed=0, row_count=12, gene_count=200):
    rng = np.random.default_rng(seed)
    design = pd.DataFrame(
        {
            "group": np.array(list("abcd"))[np.arange(row_count) % 4],
            "age": rng.standard_normal(row_count),
        }
    )
    Y = rng.standard_normal((row_count, gene_count)) * np.sqrt(4 / rng.chisquare(4, gene_count)) + 8
    Y[:, :3] += 4 * (design.group == "c").to_numpy()[:, None]
    return design, Y


@given(
    SEEDS,
    st.sampled_from([np.asarray, np.asfortranarray, sparse.csr_array, pd.DataFrame]),
    st.booleans(),
)
def test_f_classif_with_any_storage_equals_sklearn(seed, convert, use_small_blocks):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((30, 20)), rng.permutation(30) % rng.integers(2, 6)
    with apply_small_blocks(use_small_blocks):
        assert_allclose(pf.f_classif(convert(X), y), f_classif(X, y), rtol=1e-9, atol=1e-13)


def test_f_classif_with_large_mean_constant_and_separating_columns_returns_f_nan_and_inf():
    y = np.arange(12) % 3
    x = np.arange(12.0) ** 2
    f, pvalue = pf.f_classif(np.c_[x + 1e12, np.full(12, 0.1), y / 10], y)
    assert_allclose(f, [f_classif(x[:, None], y)[0][0], np.nan, np.inf])
    assert pvalue[2] == 0


@given(SEEDS, st.booleans(), st.booleans(), st.booleans())
def test_screen_with_many_responses_equals_ols_of_each_response(
    seed, is_weighted, has_missing_values, use_small_blocks
):
    design, Y = make_expression_data(seed, 24, 7)
    Y[:, 5], Y[:, 6] = 2.0, 3 * (design.group == "b") + 1e-7 * Y[:, 6]
    Y[[1, 6], [0, 2]] = np.nan if has_missing_values else 0
    options = {"weights": np.arange(24) % 5 + 1.0 if is_weighted else None}
    with apply_small_blocks(use_small_blocks):
        screening = pf.screen(design, Y, covariates="age", missing="pairwise", **options)
        class_screening = pf.screen(
            Y, design.group, covariates=design.age, missing="pairwise", **options
        )
    assert_allclose(class_screening.f, screening.f[0], rtol=1e-6)
    assert_allclose(
        class_screening.calibrated_pvalue[6], screening.calibrated_pvalue[0, 6], rtol=1e-4
    )
    assert_allclose(class_screening.effects["coef"], screening.effects["coef"], atol=1e-9)
    assert screening.status[0, 5] == class_screening.status[5] == "constant"
    for gene in 0, 1, 2, 6:
        fit = pf.ols(design[["age", "group"]], Y[:, gene], missing="drop", **options)
        effects = screening.effects[screening.effects["response"] == gene]
        assert_allclose(screening.f[0, gene], fit.test("group").f, rtol=1e-6)
        assert_allclose(effects["coef"], fit.coef[2:], atol=1e-9)
        assert list(effects["column"]) == list(fit.coefficients["column"][2:])
        single_response = pf.screen(
            design, Y[:, gene], covariates="age", missing="pairwise", **options
        )
        assert_allclose(
            screening.calibrated_pvalue[0, gene], single_response.calibrated_pvalue, rtol=1e-4
        )


def test_screen_with_moderated_equals_limma():
    design, Y = make_expression_data()
    group_screening = pf.screen(design, Y, covariates="age", moderated=True)
    age_screening = pf.screen(design, Y, covariates="group", moderated=True)
    class_screening = pf.screen(Y, design.group, covariates=design.age, moderated=True)
    for f, pvalue in (
        (group_screening.f[0], group_screening.pvalue[0]),
        (class_screening.f, class_screening.pvalue),
    ):
        assert_allclose([f[:4], pvalue[:4]], LIMMA_RESULTS[:2], rtol=1e-6)
    assert_allclose(
        [(age_screening.coef / age_screening.stderr)[0, :4], age_screening.pvalue[0, :4]],
        LIMMA_RESULTS[2:],
        rtol=1e-6,
    )
    with pytest.raises(ValueError, match="moderated=True requires several responses"):
        pf.screen(design, Y[:, 0], moderated=True)


def test_screen_with_moderation_on_null_data_pools_variances_and_controls_type_one_error():
    rng = np.random.default_rng(0)
    screening = pf.screen(rng.standard_normal((6, 4000)), list("aaabbb"), moderated=True)
    assert screening.df_resid.min() > 100
    assert 0.04 < np.mean(screening.pvalue < 0.05) < 0.06


def test_screen_selector_with_integer_target_uses_classes_only_if_requested():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((90, 30)), np.arange(90) % 3
    X[:, 4] += 3 * (y == 1)
    assert not ScreenSelector().fit(X, y).support_.any()
    for selector in (
        ScreenSelector(target="classes").fit(X, y),
        ScreenSelector().fit(X, y.astype(str).astype(object) + "x"),
    ):
        assert selector.get_support(indices=True).tolist() == [4]
        assert_allclose(selector.scores_, f_classif(X, y)[0])


def screen_shifted_classes(class_sizes, errors):
    """Run a moderated screen of 5,000 columns whose first 200 are shifted in the first class."""
    rng = np.random.default_rng(0)
    labels = np.repeat(["a", "b"], class_sizes)
    Y = SAMPLERS[errors](rng, (len(labels), 5000)) * rng.lognormal(0, 0.3, 5000)
    Y[: class_sizes[0], :200] += 8 * Y.std()
    return pf.screen(Y, pd.Categorical(labels), moderated=True)


@pytest.mark.parametrize("class_sizes", [(3, 3), (4, 6)])
@pytest.mark.parametrize("errors", ["normal", "lognormal", "counts"])
@pytest.mark.large
def test_screen_with_moderation_on_small_classes_controls_fdr_with_power_above_80_percent(
    class_sizes, errors
):
    is_discovery = screen_shifted_classes(class_sizes, errors).adjusted_pvalue() <= 0.05
    assert is_discovery[200:].sum() <= 0.1 * is_discovery.sum()
    assert is_discovery[:200].mean() > 0.8


@pytest.mark.parametrize("errors", ["normal", "lognormal", "counts"])
@pytest.mark.large
def test_screen_with_moderation_and_one_row_class_has_hits_only_if_uncalibrated(errors):
    screening = screen_shifted_classes((1, 19), errors)
    # The labels have only 20 distinct permutations, so a shift in the one-row class cannot be
    # distinguished from an outlier. Calibrated p-values are too large to pass the FDR threshold.
    assert (screening.adjusted_pvalue() > 0.05).all()
    assert np.median(screening.calibrated_pvalue[:200]) < 1 / 20
    # Uncalibrated p-values have power, but control the FDR only for normal errors.
    is_discovery = screening.adjusted_pvalue(calibrate=False) <= 0.05
    assert is_discovery[:200].mean() > 0.8
    false_discovery_proportion = is_discovery[200:].sum() / is_discovery.sum()
    if errors == "normal":
        assert false_discovery_proportion <= 0.1
    else:
        assert false_discovery_proportion > 0.3
