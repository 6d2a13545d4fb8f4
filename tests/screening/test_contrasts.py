"""Contrasts of class means, and the tests of `Screening.effects`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import partialf as pf
from partialf.errors import ParameterError

RNG = np.random.default_rng(7)
CLASSES = np.repeat(["a", "b", "c", "d"], [3, 4, 5, 4])
AGE = RNG.standard_normal(16).round(2)
GENES = (RNG.standard_normal((16, 200)) * RNG.lognormal(0, 0.4, 200) + AGE[:, None]).round(3)
GENES[CLASSES == "c", 0] += 8
WEIGHTS = {"a": -0.5, "b": -0.5, "c": 1}

# The output of limma 3.54.1 for the first three genes, with the covariate AGE.
LIMMA_CONTRAST = {
    "coef": [7.61244768, 2.205724499, 0.6969863564],
    "stderr": [0.8119066066, 1.241709649, 0.7169614093],
    "pvalue": [5.862237964e-08, 0.0944043474, 0.3452354939],
    "df_resid": [16.24426706] * 3,
}
LIMMA_UNMODERATED_STDERR = [0.9064145632, 1.45775268, 0.7792458285]
# The moderated tests of the classes b, c and d against a, for the first gene.
LIMMA_EFFECTS = {
    "stderr": [1.041287328, 0.948698806, 0.9844011737],
    "pvalue": [0.7487660679, 6.451516752e-07, 0.4133073567],
}


def test_screen_with_contrast_equals_limma():
    result = pf.screen(GENES, CLASSES, covariates=AGE, contrast=WEIGHTS, moderated=True)
    for name, expected in LIMMA_CONTRAST.items():
        assert_allclose(getattr(result, name)[:3], expected, rtol=1e-9)
    result = pf.screen(GENES, CLASSES, covariates=AGE, contrast=WEIGHTS, moderated=False)
    assert_allclose(result.stderr[:3], LIMMA_UNMODERATED_STDERR, rtol=1e-9)


def test_effects_with_moderation_equal_limma():
    effects = pf.screen(GENES, CLASSES, covariates=AGE, moderated=True).effects
    for name, expected in LIMMA_EFFECTS.items():
        assert_allclose(effects[name][:3], expected, rtol=1e-9)


def fit_class_means(values, **options):
    indicators = pd.get_dummies(CLASSES, dtype=float).assign(age=AGE)
    return pf.ols(indicators, values, intercept=False, missing="drop", **options)


@pytest.mark.parametrize(
    "options", [{}, {"cov": "HC3"}, {"weights": np.arange(16) % 3 + 1.0}, {"missing": "pairwise"}]
)
def test_screen_with_contrast_equals_linear_hypothesis_of_ols(options):
    genes = GENES[:, :4].copy()
    if "missing" in options:
        genes[[0, 8], 1] = np.nan
    result = pf.screen(genes, CLASSES, covariates=AGE, contrast=WEIGHTS, **options)
    constraint = np.array([[-0.5, -0.5, 1, 0, 0]])
    for column, values in enumerate(genes.T):
        fit = fit_class_means(values, **{k: v for k, v in options.items() if k != "missing"})
        assert_allclose(result.f[column], fit.test_linear(constraint).f, rtol=1e-9)
        assert_allclose(result.coef[column], constraint @ fit.coef, rtol=1e-9)
        assert result.df_resid[column] == fit.df_resid
    for name in "coef", "stderr", "pvalue":
        assert_allclose(result.effects[name], getattr(result, name), rtol=1e-9)
    assert result.effects["column"][0] == "c - 0.5 * a - 0.5 * b"


@pytest.mark.parametrize(
    "contrast",
    [("c", "b"), "c - b", "(2*c - 2*b) / 2", [0, -1, 1, 0], pd.Series({"b": -1, "c": 1})],
)
@pytest.mark.parametrize("intercept", [True, False])
def test_screen_with_any_form_of_contrast_estimates_difference_of_means(contrast, intercept):
    result = pf.screen(GENES, CLASSES, contrast=contrast, intercept=intercept)
    expected = GENES[CLASSES == "c"].mean(axis=0) - GENES[CLASSES == "b"].mean(axis=0)
    assert_allclose(result.coef, expected, atol=1e-12)
    assert "contrast c - b" in str(result)


def test_screen_with_contrast_of_two_classes_equals_default_test():
    classes = pd.Categorical(CLASSES < "c").rename_categories([1, 2])
    result, expected = pf.screen(GENES, classes, contrast=(1, 2)), pf.screen(GENES, classes)
    assert_allclose(result.calibrated_pvalue, expected.calibrated_pvalue)
    assert_allclose(result.coef, -expected.coef)


def test_screen_with_contrast_is_untested_only_where_a_weighted_class_is_missing():
    genes = GENES[:, :4].copy()
    for column, label in enumerate("abcd"):
        genes[label == CLASSES, column] = np.nan
    result = pf.screen(genes, CLASSES, contrast=WEIGHTS, missing="pairwise")
    assert_array_equal(np.isnan(result.f), [True, True, True, False])
    assert_array_equal(np.isnan(result.effects["coef"]), [True, True, True, False])


def test_screen_with_contrast_calibrates_for_small_variance_of_another_class():
    classes = np.repeat(["a", "b", "c"], [12, 12, 60])
    X = np.random.default_rng(0).standard_normal((84, 2000))
    X[classes == "c"] /= 5
    result = pf.screen(X, classes, contrast=("b", "a"))
    assert result.adjusted_pvalue("holm", calibrate=False).min() < 1e-4
    assert result.adjusted_pvalue("holm").min() > 0.05


@pytest.mark.parametrize(
    "contrast",
    [("a", "z"), ("a", "a"), ("a", "b", "c"), [1, -1], {"a": 1}, "b - z", "b - a - 1", "a * b", ""],
)
def test_screen_with_invalid_contrast_raises_parameter_error(contrast):
    with pytest.raises(ParameterError, match="contrast must"):
        pf.screen(GENES, CLASSES, contrast=contrast)


@pytest.mark.parametrize(
    "contrasts",
    [
        np.array([[1, -1, 0, 0], [0, 1, -1, 0]]),
        [[1, -1, 0, 0], [1, -1]],
        {"a": [1, 0], "b": [-1, 1], "c": [0, -1]},
    ],
)
def test_screen_with_several_contrasts_raises_parameter_error(contrasts):
    with pytest.raises(ParameterError, match="contrast must"):
        pf.screen(GENES, CLASSES, contrast=contrasts)


def test_screen_with_contrast_of_numeric_response_or_empty_class_raises_parameter_error():
    with pytest.raises(ParameterError, match="contrast requires class labels"):
        pf.screen(GENES, AGE, contrast=("b", "a"))
    with pytest.raises(ParameterError, match="class in contrast must have at least one row"):
        pf.screen(GENES, CLASSES, contrast=("b", "a"), weights=(CLASSES != "a") * 1.0)


@pytest.mark.parametrize("is_class_response", [True, False])
def test_effects_with_missing_values_equal_coefficient_tests_of_ols(is_class_response):
    genes = GENES[:, :3].copy()
    genes[5, 1] = np.nan
    design = pd.DataFrame({"class": CLASSES})
    arguments = (genes, CLASSES) if is_class_response else (design, genes)
    effects = pf.screen(*arguments, covariates=AGE, missing="pairwise").effects
    for column, values in enumerate(genes.T):
        expected = pf.ols(design.assign(age=AGE), values, missing="drop").coefficients[1:4]
        for name in "coef", "stderr", "pvalue":
            assert_allclose(effects[name][3 * column : 3 * column + 3], expected[name], rtol=1e-9)


def test_effects_of_robust_joint_test_have_no_stderr():
    effects = pf.screen(GENES[:, :3], CLASSES, cov="HC3").effects
    assert np.isfinite(effects["coef"]).all()
    assert np.isnan(effects["stderr"]).all()


def test_inflation_of_several_responses_has_one_value_per_response():
    Y = np.column_stack([AGE, np.arange(16), np.ones(16)])
    result = pf.screen(GENES, Y)
    expected = np.median(stats.chi2.isf(result.pvalue[:199], 1), axis=0) / stats.chi2.median(1)
    assert_allclose(pf.screen(GENES[:, :199], Y).inflation, expected)
    assert_allclose(result.inflation[1], pf.screen(GENES, Y[:, 1]).inflation)
    assert "by response" in str(result)
