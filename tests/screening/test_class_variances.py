import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import partialf as pf
from partialf.inference.class_variances import CLASS_VARIANCES_NOTE
from partialf.inference.quantiles import invert_log_pvalue


def build_labels(class_sizes):
    return np.repeat(list("abcdef")[: len(class_sizes)], class_sizes)


def draw_classes(seed, class_sizes=(15, 60), sd_ratio=2, column_count=2000, is_skewed=False):
    """Return null columns whose first class has `sd_ratio` times the SD, and the labels."""
    X = np.random.default_rng(seed).standard_normal((sum(class_sizes), column_count))
    if is_skewed:
        X = np.exp(X) - np.exp(0.5)
    X[: class_sizes[0]] *= sd_ratio
    return X, build_labels(class_sizes)


def count_hits(screening, calibrate=True):
    return np.count_nonzero(screening.adjusted_pvalue(calibrate=calibrate) <= 0.05)


@pytest.mark.parametrize("class_sizes", [(15, 60), (12, 30, 30), (5, 40)])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_screen_with_high_variance_small_class_controls_false_hit_rate(class_sizes, is_skewed):
    screenings = [
        pf.screen(*draw_classes(seed, class_sizes, is_skewed=is_skewed)) for seed in range(10)
    ]
    assert sum(count_hits(screening, calibrate=False) > 0 for screening in screenings) >= 5
    assert sum(count_hits(screening) > 0 for screening in screenings) <= 2
    assert CLASS_VARIANCES_NOTE in str(screenings[0])


def test_screen_with_noisy_small_class_has_at_least_the_power_of_hc3():
    hits = []
    for seed in range(20):
        X, y = draw_classes(seed)
        X[:15, :20] += 2.3
        screenings = pf.screen(X, y), pf.screen(X, y, cov="HC3")
        hits.append([screening.adjusted_pvalue()[:20] <= 0.05 for screening in screenings])
    default_power, hc3_power = np.mean(hits, axis=(0, 2))
    assert default_power >= max(hc3_power, 0.6)


@pytest.mark.parametrize("is_skewed", [False, True])
def test_screen_with_equal_class_variances_omits_variance_note_and_detects_shifts(is_skewed):
    X, y = draw_classes(0, sd_ratio=1, is_skewed=is_skewed)
    X[:15, :100] += 2 * X.std()
    screening = pf.screen(X, y)
    assert CLASS_VARIANCES_NOTE not in str(screening)
    assert np.mean(screening.adjusted_pvalue()[:100] <= 0.05) >= 0.95


def test_screen_with_few_heteroskedastic_columns_controls_false_hit_rate():
    screenings = []
    for seed in range(20):
        X, y = draw_classes(seed, sd_ratio=1)
        X[:15, 1:20] *= 5
        screenings.append(pf.screen(X, y))
    assert sum(count_hits(screening, calibrate=False) > 0 for screening in screenings) >= 5
    assert sum(count_hits(screening) > 0 for screening in screenings) <= 2


@pytest.mark.parametrize("class_sizes", [(12, 60), (12, 30, 30, 20)])
def test_calibrated_pvalue_with_differing_variance_ratios_equals_welch_anova(class_sizes):
    X, y = draw_classes(0, class_sizes, column_count=400)
    X[:12, :200] *= 5
    groups = np.split(X[:, :200], np.cumsum(class_sizes)[:-1])
    expected = stats.f_oneway(*groups, equal_var=False).pvalue
    ratios = pf.screen(X, y).calibrated_pvalue[:200] / expected
    assert ratios.min() > 1 - 1e-7
    assert_allclose(np.quantile(ratios, 0.5), 1, rtol=1e-7)


@pytest.mark.parametrize("missing", ["raise", "pairwise"])
@pytest.mark.parametrize("moderated", [False, True])
def test_screen_of_factor_with_unequal_variances_equals_screen_of_classes(missing, moderated):
    X, y = draw_classes(1, sd_ratio=3, column_count=500)
    rng = np.random.default_rng(1)
    age = rng.standard_normal(75) + (y == "a")
    X += age[:, None]
    if missing == "pairwise":
        X[np.arange(500) % 20, np.arange(500)] = np.nan
        X[:15, 7] = np.nan
    options = {"covariates": age, "missing": missing, "moderated": moderated}
    classes = pf.screen(X, y, **options)
    factor = pf.screen(pd.DataFrame({"group": y}), X, **options)
    assert count_hits(classes, calibrate=False) > 5
    assert count_hits(classes) == count_hits(factor) == 0
    assert CLASS_VARIANCES_NOTE in str(factor)
    # The orientations differ in which tests they calibrate by permutations.
    ratios = factor.calibrated_pvalue[0] / classes.calibrated_pvalue
    assert_allclose(np.nanmedian(ratios), 1)


def test_screen_with_unequal_class_variances_and_frequencies_equals_repeated_rows():
    X, y = draw_classes(2, column_count=300)
    frequencies = 1 + (np.arange(75) % 7 == 0)
    weighted_result = pf.screen(sparse.csc_array(X), y, frequencies=frequencies)
    repeated_rows_result = pf.screen(X.repeat(frequencies, axis=0), y.repeat(frequencies))
    assert CLASS_VARIANCES_NOTE in str(weighted_result)
    assert_allclose(
        weighted_result.calibrated_pvalue, repeated_rows_result.calibrated_pvalue, rtol=1e-5
    )


def test_screen_with_unequal_class_variances_has_nan_pvalue_only_for_constant_column():
    X, y = draw_classes(3, (15, 60, 1), column_count=300)
    X[:, 0] = 1.0
    X[:, 1] = y == "a"
    X[:15, 2] = 0.0
    screening = pf.screen(X, y, moderated=False)
    assert_array_equal(np.isnan(screening.calibrated_pvalue), np.arange(300) == 0)
    assert screening.top(1)["term"].tolist() == [1]


def test_screen_without_calibration_ignores_unequal_class_variances():
    screening = pf.screen(*draw_classes(0), calibrate=False)
    assert_array_equal(screening.calibrated_pvalue, screening.pvalue)
    assert CLASS_VARIANCES_NOTE not in str(screening)


@pytest.mark.parametrize("df_num", [1, 5])
@pytest.mark.parametrize("df_resid", [14, 300, 1e5])
def test_invert_log_pvalue_with_underflowing_pvalues_inverts_f_pvalue(df_num, df_resid):
    log_pvalues = np.array([-0.01, -5, -150, -250, -2000])
    f = invert_log_pvalue(log_pvalues, df_num, df_resid)
    actual = pf.f_pvalue(f, df_num, df_resid, log10=True) * np.log(10)
    assert_allclose(actual, log_pvalues, rtol=1e-6)
