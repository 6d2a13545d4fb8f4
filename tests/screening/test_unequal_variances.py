import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import partialf as pf
from tests.noise import SAMPLERS


def draw_scaled_problem(rng, cause, effect=0.0, row_count=300, column_count=200):
    """Return (X, y, options), in which the scale of each row of X and of y depends on `cause`."""
    X = rng.standard_normal((row_count, column_count))
    errors, z = rng.standard_normal((2, row_count))
    scale = {"none": np.ones(row_count), "magnitude": np.abs(z) + 0.3}.get(cause, np.exp(z / 2))
    X *= scale[:, None]
    y = scale * errors + effect * X[:, 1]
    if cause == "row scale":
        return X, y, {}
    return X, y + z, {"covariates": z}


def draw_stratified_trait(rng, column_count):
    """Return null genotypes, a binary trait, and the population on which both depend."""
    is_first = np.arange(1000) < 200
    X = rng.binomial(2, np.where(is_first, 0.2, 0.02)[:, None], (1000, column_count))
    return X, (rng.random(1000) < np.where(is_first, 0.3, 0.03)) * 1.0, is_first * 1.0


def draw_random_walks(rng):
    dates = pd.date_range("2020-01-01", periods=200)
    walks = pd.DataFrame(rng.standard_normal((200, 31)).cumsum(axis=0), dates)
    return walks.iloc[:, 1:], walks[0]


def find_holm_hits(screening):
    return screening.adjusted_pvalue("holm") < 0.05


@pytest.mark.parametrize("cause", ["covariate", "magnitude", "row scale"])
@pytest.mark.large
def test_screen_and_stepwise_with_unequal_variances_control_familywise_error_rate(cause):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(200):
        X, y, options = draw_scaled_problem(rng, cause)
        screening = pf.screen(X, y, **options)
        is_selected = bool(pf.stepwise(X, y, **options).selected)
        outcomes.append(
            [screening.pvalue.min() < 0.05 / 200, find_holm_hits(screening).any(), is_selected]
        )
    classical_rate, *calibrated_rates = np.mean(outcomes, axis=0)
    assert classical_rate > 0.5
    assert max(calibrated_rates) <= 0.07


@pytest.mark.parametrize("cause", ["covariate", "weights"])
@pytest.mark.large
def test_screen_with_unequal_variances_deflates_tests_above_calibration_threshold(cause):
    X, y, options = draw_permutation_problem(np.random.default_rng(0), cause, 0.0, 2000)
    screening = pf.screen(X, y, **options)
    assert np.mean(screening.pvalue < 0.05) > 0.12
    assert 0.01 < np.mean(screening.calibrated_pvalue < 0.05) <= 0.07
    hits = pf.screen_hits(X, y, 0.05, **options)
    assert_allclose(
        hits["calibrated_pvalue"], screening.calibrated_pvalue[hits["term"].astype(int)], 1e-6
    )


@pytest.mark.parametrize(
    ("cause", "effect", "reference_options", "max_loss"),
    [("none", 0.25, {"calibrate": False}, 0.02), ("covariate", 0.4, {"cov": "HC3"}, 0.0)],
)
@pytest.mark.large
def test_screen_with_unequal_variances_has_power_within_tolerance_of_reference(
    cause, effect, reference_options, max_loss
):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(200):
        X, y, options = draw_scaled_problem(rng, cause, effect)
        outcomes.append(
            [
                find_holm_hits(pf.screen(X, y, **options, **extra_options))[1]
                for extra_options in ({}, reference_options)
            ]
        )
    power, reference_power = np.mean(outcomes, axis=0)
    assert reference_power > 0.4
    assert power >= reference_power - max_loss


@pytest.mark.large
def test_screen_with_case_rate_by_population_controls_familywise_error_rate():
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(60):
        X, y, population = draw_stratified_trait(rng, 300)
        screening = pf.screen(X, y, covariates=population)
        outcomes.append([screening.pvalue.min() < 0.05 / 300, find_holm_hits(screening).any()])
    classical_rate, calibrated_rate = np.mean(outcomes, axis=0)
    assert classical_rate > 0.8
    assert calibrated_rate <= 0.07


@pytest.mark.parametrize("function", [pf.screen, pf.stepwise])
@pytest.mark.parametrize(
    ("cause", "min_rate", "max_rate"), [("none", 0, 0.15), ("covariate", 1, 1), ("row scale", 1, 1)]
)
def test_screen_and_stepwise_with_unequal_variances_print_note(function, cause, min_rate, max_rate):
    rng = np.random.default_rng(0)
    problems = (draw_scaled_problem(rng, cause, 1.0) for _ in range(40))
    notes = [
        "variances are unequal" in str(function(X, y, **options)) for X, y, options in problems
    ]
    assert min_rate <= np.mean(notes) <= max_rate


@pytest.mark.parametrize(
    ("errors", "option"),
    [("lognormal", "covariates"), ("5% binary", "covariates"), ("lognormal", "absorb")],
)
def test_screen_with_skewed_errors_of_equal_variance_prints_note_in_at_most_15_percent(
    errors, option
):
    rng, notes = np.random.default_rng(0), []
    for _ in range(40):
        X = rng.standard_normal((300, 40))
        value = rng.standard_normal((300, 3)) if option == "covariates" else np.arange(300) // 30
        notes.append(
            "variances are unequal"
            in str(pf.screen(X, SAMPLERS[errors](rng, 300), **{option: value}))
        )
    assert np.mean(notes) <= 0.15


@pytest.mark.parametrize("option", ["weights", "absorb"])
@pytest.mark.large
def test_stepwise_on_dated_random_walks_with_weights_or_absorb_controls_error_rate(option):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(40):
        value = rng.lognormal(0, 0.5, 200) if option == "weights" else np.arange(200) // 20
        outcomes.append(bool(pf.stepwise(*draw_random_walks(rng), **{option: value}).selected))
    assert np.mean(outcomes) <= 0.1


@pytest.mark.parametrize("row_count", [300, 9000])
def test_screen_hits_and_sparse_screen_with_row_scale_equal_dense_screen(row_count):
    X, y, _ = draw_scaled_problem(np.random.default_rng(1), "row scale", 0.1, row_count, 100)
    expected = pf.screen(X, y)
    hits = pf.screen_hits(X, y, 1e-3)
    assert (hits["calibrated_pvalue"] > 2 * hits["pvalue"]).any()
    assert_allclose(
        hits["calibrated_pvalue"], expected.calibrated_pvalue[hits["term"].astype(int)], 1e-6
    )
    assert_allclose(
        pf.screen(sparse.csc_array(X), y).calibrated_pvalue, expected.calibrated_pvalue, 1e-6
    )


@pytest.mark.large
def test_screen_with_many_mildly_heteroscedastic_responses_controls_false_hit_count():
    rng = np.random.default_rng(0)
    z = rng.standard_normal(100)
    X, Y = (rng.standard_normal((100, 500)) * np.exp(z / 4)[:, None] for _ in range(2))
    screening = pf.screen(X, Y, covariates=z)
    assert (screening.pvalue < 1e-4).sum() > 75  # The expected count is 25.
    assert (screening.calibrated_pvalue < 1e-4).sum() <= 35


def test_screen_with_unequal_variances_finds_strong_effect_of_rare_value():
    X, y, options = draw_scaled_problem(np.random.default_rng(0), "covariate", row_count=1000)
    X[:, 0] = np.arange(1000) < 8
    assert find_holm_hits(pf.screen(X, y + 30 * X[:, 0], **options))[0]


def draw_permutation_problem(rng, cause, effect, column_count=50):
    if cause == "time":
        X, y = draw_random_walks(rng)
        return X, y + 5 * effect * X.iloc[:, 1], {}
    if cause == "weights":
        X, y, _ = draw_scaled_problem(rng, "none", effect, column_count=column_count)
        return X, y, {"weights": rng.lognormal(0, 1.2, len(y))}
    return draw_scaled_problem(rng, cause, effect, column_count=column_count)


@pytest.mark.parametrize("cause", ["weights", "covariate", "time"])
@pytest.mark.parametrize("effect", [0.0, 1.0])
@pytest.mark.large
def test_screen_and_forward_with_permutations_of_nonexchangeable_errors_control_error_rate(
    cause, effect
):
    rng, outcomes = np.random.default_rng(0), []
    for seed in range(20 if effect else 150):
        X, y, options = draw_permutation_problem(rng, cause, effect)
        options |= {"permutations": 99, "rng": seed}
        windows = pf.screen_windows(X, y, [0, X.shape[1]], **options)
        outcomes.append(
            [
                pf.screen(X, y, **options).fwer_pvalue.min() <= 0.05,
                windows["window_pvalue"][0] <= 0.05,
                bool(pf.forward(X, y, **options).selected),
            ]
        )
    rates = np.mean(outcomes, axis=0)
    if effect:
        assert rates.min() >= 0.9
    else:
        assert rates.max() <= (0.1 if cause == "time" else 0.07)
