"""Tests of one coefficient that are valid under serial correlation and unequal variances.

The Newey-West variance is too small when the scores x⊥·e are persistent, and its sampling error
makes the far tail of the t statistic much heavier than the tail of the reference t distribution.

This test first prewhitens. An autoregression of the residuals defines a triangular filter A with
innovations ε = Ae. With the loadings z = A⁻ᵀx⊥, the effect x⊥ᵀe equals zᵀε for any A, so a
misspecified filter does not bias the effect. Two variance estimators account for the dependence
that remains in ε:

- Newey-West on z·ε is robust to unequal variances and to dependence up to the maximum lag.
- The smoothed cosine spectrum of ε is robust to stationary dependence at any lag.

Each estimator is corrected for leverage and has Satterthwaite degrees of freedom, which are small
if a few rows or a few frequencies dominate z. The result is the larger of the two p-values.
"""

from typing import Any

import numpy as np
from scipy import linalg
lazy from scipy import fft, ndimage

from partialf.arrays import Floats
from partialf.inference.distribution import compute_log_pvalue
from partialf.inference.reml import estimate_burg
from partialf.linalg.decorrelation import compute_innovation_filters

# The range of rows × (1 − ρ) over which the unit-root weight decreases to zero. A centred random
# walk is below the lower value in over 99% of samples.
_UNIT_ROOT_DISTANCES = (30.0, 60.0)
# A spurious fit multiplies the residuals' distance from a unit root by up to about this factor.
_SPURIOUS_FIT_RATIO = 3
# The maximum effect that is added back to the residual, in residual norms. Without this limit, a
# larger true effect would make the filter more persistent, and could be less significant.
_MAX_RESTORED_EFFECT = 1.5


def compute_log_pvalues(directions: Floats, residuals: Floats, basis: Floats, lags: int) -> Floats:
    """Return the two-sided ln p of each test. All vectors are whitened and in time order.

    `directions` (tests, rows) are the residuals x⊥ of the tested columns on the null model, and
    `residuals` (tests, rows) are the residuals of the responses. Both arrays may have any scale.
    `basis` (rank, rows) is an orthonormal basis of the model, with or without the tested direction.
    `lags` is the maximum lag of the Newey-West estimator.
    """
    cosine_basis = fft.dct(basis, norm="ortho") if len(basis) else basis
    row_leverage = np.square(basis).sum(axis=0)
    cosine_leverage = np.square(cosine_basis).sum(axis=0)
    f, df = np.empty((2, len(directions), 2))
    with np.errstate(divide="ignore", invalid="ignore"):
        for test, (column, null_residual) in enumerate(zip(directions, residuals, strict=True)):
            direction = column / np.linalg.norm(column)
            effect = direction @ null_residual
            residual = null_residual - effect * direction
            correlations = _estimate_partial_autocorrelations(residual, direction, effect)
            loadings, innovations = _prewhiten_vectors(direction, residual, correlations)
            # `extension` is zero if `basis` spans the direction, whose leverage is then already
            # counted.
            extension = direction - basis @ direction @ basis
            estimates = (
                _estimate_lag_variance(loadings, innovations, row_leverage + extension**2, lags),
                _estimate_spectral_variance(
                    loadings, innovations, cosine_leverage + fft.dct(extension, norm="ortho") ** 2
                ),
            )
            variances, df[test] = np.transpose(estimates)
            f[test] = effect**2 / variances
    # An undefined variance, as for a row with leverage 1, is no evidence against the null.
    is_defined = f >= 0
    log_pvalues = np.zeros(f.shape)
    log_pvalues[is_defined] = compute_log_pvalue(f[is_defined], 1, df[is_defined])
    return log_pvalues.max(axis=1)


def _compute_unit_root_weight(partial_correlations: Floats, row_count: float) -> float:
    """Return 1 if an autoregression on `row_count` rows may have a unit root, decreasing to 0."""
    # For an AR(1) this is about row_count × (1 − ρ).
    unit_root_distance = (
        2 * row_count * np.prod((1 - partial_correlations) / (1 + partial_correlations))
    )
    return float(np.interp(unit_root_distance, _UNIT_ROOT_DISTANCES, (1.0, 0.0)))


def _estimate_partial_autocorrelations(residual: Floats, direction: Floats, effect: Any) -> Floats:
    """Return the partial autocorrelations of the errors, after a fit of `effect` × `direction`.

    The estimates use `residual`, so that a true effect does not bias them. Near a unit root,
    however, a spurious fit removes the lowest few frequencies from `residual`, and smoothing cannot
    restore these frequencies. The estimates are then interpolated towards the estimates from the
    null model's residual.
    """
    correlations = estimate_burg(residual)
    persistence = _compute_unit_root_weight(correlations, len(residual) / _SPURIOUS_FIT_RATIO)
    if not (len(correlations) and persistence):
        return correlations
    max_effect = _MAX_RESTORED_EFFECT * np.linalg.norm(residual)
    null_correlations = estimate_burg(residual + effect.clip(-max_effect, max_effect) * direction)
    null_weight = persistence * _compute_unit_root_weight(null_correlations, len(residual))
    if not null_weight:
        return correlations
    estimates = np.zeros(max(len(correlations), len(null_correlations)))
    estimates[: len(correlations)] = (1 - null_weight) * correlations
    estimates[: len(null_correlations)] += null_weight * null_correlations
    return estimates


def _prewhiten_vectors(
    direction: Floats, residual: Floats, partial_correlations: Floats
) -> tuple[Floats, Floats]:
    """Return A⁻ᵀ`direction` and A`residual`, for the filter A of `partial_correlations`."""
    filters = compute_innovation_filters(partial_correlations)
    order, row_count = len(filters) - 1, len(residual)
    if not order:
        return direction, residual
    innovations = np.convolve(residual, filters[-1])[:row_count]
    bands = np.repeat(filters[-1][::-1, None], row_count, axis=1)
    for row in range(order):
        bands[order - row :, row] = filters[row][::-1]
        innovations[row] = filters[row][::-1] @ residual[: row + 1]
    return linalg.solve_banded((0, order), bands, direction, check_finite=False), innovations


def _compute_bartlett_form(values: Floats, lags: int) -> float:
    """Return Σ Kₛₜ·valuesₛ·valuesₜ, where Kₛₜ = max(1 − |s − t| / (`lags` + 1), 0)."""
    window_size = lags + 1
    prefix_sums = np.pad(values, (window_size, lags)).cumsum()
    window_sums = prefix_sums[window_size:] - prefix_sums[:-window_size]
    return float(window_sums @ window_sums / window_size)


def _estimate_lag_variance(
    loadings: Floats, innovations: Floats, leverage: Floats, lags: int
) -> tuple[Any, Any]:
    """Return the Newey-West variance of `loadings` @ `innovations`, and its degrees of freedom.

    The variance is clipped below at the variance for zero lags, since a lower value is mostly
    sampling error.
    """
    scores = loadings * innovations
    loading_fractions = loadings**2 / (loadings @ loadings)
    row_bias = loading_fractions @ leverage
    row_variance = scores @ scores / (1 - row_bias)
    row_concentration = loading_fractions @ loading_fractions
    # Σ Kₛₜ·shareₛ·shareₜ over distinct rows, for Bartlett's kernel K, is the relative bias that
    # fitting the effect causes. The same sum with K², which is about 2/3 as large, is 1 / df.
    lag_concentration = _compute_bartlett_form(loading_fractions, lags) - row_concentration
    variance = _compute_bartlett_form(scores, lags) / (1 - row_bias - lag_concentration)
    if 0 <= variance <= row_variance:
        return row_variance, 1 / row_concentration
    # The sampling error of the lagged products is weighted by their fraction of the variance.
    lag_fraction = 1 - row_variance / variance
    return variance, 1 / (row_concentration + lag_fraction * lag_concentration * 2 / 3)


def _estimate_spectral_variance(
    loadings: Floats, innovations: Floats, leverage: Floats
) -> tuple[Any, Any]:
    """Return the variance of the effect under stationary errors, and its degrees of freedom.

    The cosine coefficients of a stationary series are nearly uncorrelated, and their variances vary
    smoothly. `leverage` contains the leverage of each cosine in the model.
    """
    # This bandwidth, in cosines, balances the bias and the variance of a spectral estimate in a
    # test.
    bandwidth = 2 * int(0.2 * len(loadings) ** (2 / 3)) + 1
    weights = ndimage.uniform_filter1d(fft.dct(loadings, norm="ortho") ** 2, bandwidth)
    weighted_df = weights @ (1 - leverage)
    variance = weights @ fft.dct(innovations, norm="ortho") ** 2 * weights.sum() / weighted_df
    return variance, weighted_df**2 / (weights**2 @ (1 - leverage))
