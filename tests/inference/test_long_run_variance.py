"""The test of one coefficient under serial correlation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from partialf.inference.long_run_variance import compute_log_pvalues

ROW_COUNT = 400
LAGS = 5
CONSTANT_BASIS = np.full((1, ROW_COUNT), ROW_COUNT**-0.5)


def simulate_centred_series(correlation, series_count):
    """Return two independent sets of AR(1) series, each of shape (series_count, ROW_COUNT)."""
    innovations = np.random.default_rng(0).standard_normal((2, series_count, ROW_COUNT + 100))
    series = signal.lfilter([1], [1, -correlation], innovations)[..., 100:]
    return series - series.mean(axis=-1, keepdims=True)


@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.9, 1.0])
def test_compute_log_pvalues_on_null_autoregression_controls_error_rate(correlation):
    directions, errors = simulate_centred_series(correlation, 400)
    log_pvalues = compute_log_pvalues(directions, errors, CONSTANT_BASIS, LAGS)
    assert np.mean(log_pvalues <= np.log(0.05)) <= 0.07


@pytest.mark.parametrize(("correlation", "slope"), [(0.0, 0.18), (0.9, 0.7)])
def test_compute_log_pvalues_with_nonzero_effect_rejects_null_hypothesis(correlation, slope):
    directions, errors = simulate_centred_series(correlation, 200)
    log_pvalues = compute_log_pvalues(directions, errors + slope * directions, CONSTANT_BASIS, LAGS)
    assert np.mean(log_pvalues <= np.log(0.05)) >= 0.9


def test_compute_log_pvalues_with_direction_in_basis_and_rescaling_returns_same_values():
    direction, error = simulate_centred_series(0.7, 1)
    basis = np.vstack((CONSTANT_BASIS, direction / np.linalg.norm(direction)))
    assert_allclose(
        compute_log_pvalues(direction * 1e-80, error * 1e80, basis, LAGS),
        compute_log_pvalues(direction, error, CONSTANT_BASIS, LAGS),
    )


def test_compute_log_pvalues_with_zero_vectors_returns_zero():
    directions, errors = simulate_centred_series(0.5, 2)
    directions[0] = errors[1] = 0.0
    assert compute_log_pvalues(directions, errors, CONSTANT_BASIS, LAGS).tolist() == [0.0, 0.0]


def test_compute_log_pvalues_with_perfect_fit_is_significant():
    direction = simulate_centred_series(0.0, 1)[0]
    assert compute_log_pvalues(direction, direction, CONSTANT_BASIS, LAGS) < np.log(1e-50)


def test_compute_log_pvalues_with_outlier_on_single_nonzero_row_returns_pvalue_above_1_percent():
    direction = np.eye(1, ROW_COUNT, 100) - 1 / ROW_COUNT
    error = simulate_centred_series(0.0, 1)[0] + 20 * direction
    assert compute_log_pvalues(direction, error, CONSTANT_BASIS, LAGS) > np.log(0.01)


def test_compute_log_pvalues_with_increasing_trend_slope_returns_decreasing_values():
    errors = simulate_centred_series(0.9, 1)[0]
    trends = np.tile(np.linspace(-1, 1, ROW_COUNT), (3, 1))
    slopes = np.array([[10], [100], [1000]])
    log_pvalues = compute_log_pvalues(trends, errors + slopes * trends, CONSTANT_BASIS, LAGS)
    assert (np.diff(log_pvalues) < 0).all()
    assert log_pvalues[-1] < np.log(1e-15)
