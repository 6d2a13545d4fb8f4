"""Score tests for unequal error variances, on a sample of the rows.

The tests use a = √|e|, which is nearly symmetric even if the errors e are skewed or heavy-tailed,
and estimate each score's variance from the data. Floating-point arrays are float64 in C order.
"""

from math import isnan

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats
from partialf.kernels.vectors import add_scaled_vector, dot, scale_vector
from partialf.runtime.jit import allocating_kernel, helper, kernel

MODEL, LEVERAGE, ROW_SCALE = 0, 1, 2
"""The predictors of the variance: the model's columns, their leverage, and the row scale."""

MIN_RESIDUAL_DF = 20
"""On fewer degrees of freedom, the tests cannot distinguish an effect from unequal variances."""
MAX_SAMPLE_COLUMNS = 32
"""The number of columns of X from which the row scale is computed."""
MAX_Z_SQUARED = 4.0
"""A column with a larger squared z against the residual is excluded from the row scale, since its
square is correlated with the squared residual even under equal variances."""
MIN_ROW_SCALE_EFFECT = 1.03
"""A row scale that multiplies the variance of a term's score by less than this is ignored."""
NULL_REJECTION_RATE = 0.03
"""The rate at which the three critical normal scores below reject under equal variances."""

_MODEL_Z = 2.33
_LEVERAGE_Z = 2.8
_ROW_SCALE_Z = 1.65
# Standard deviations are the square of √|e|, so variances are its fourth power. The fifth power is
# a margin for the error of the linear fit.
_RATIO_EXPONENT = 5.0
_MIN_LEVERAGE_COMPLEMENT = 0.01


@helper
def _centre_vector(values: Floats, counts: Floats, n_obs: float) -> float:
    """Subtract from `values` (rows,) their mean weighted by `counts`, and return that mean."""
    mean = dot(values, counts) / n_obs
    for i in range(len(values)):
        values[i] -= mean
    return mean


@kernel
def standardize_columns(columns: Floats, counts: Floats) -> None:
    """Standardise `columns` (columns, rows) in place to mean 0 and variance 1 under `counts`.

    Missing values, and all values of a constant column, become 0.
    """
    for index in range(len(columns)):
        column = columns[index]  # Unlike an iterated row, an indexed row is typed as contiguous.
        total = observed_count = squares = 0.0
        for i in range(len(column)):
            total += 0.0 if isnan(column[i]) else counts[i] * column[i]
            observed_count += 0.0 if isnan(column[i]) else counts[i]
        mean = total / observed_count
        for i in range(len(column)):
            column[i] = 0.0 if isnan(column[i]) else column[i] - mean
            squares += counts[i] * column[i] * column[i]
        variance = squares / observed_count
        scale = 1 / sqrt(variance) if variance > 1e-24 * mean * mean else 0.0
        for i in range(len(column)):
            column[i] *= scale


@helper
def _find_range(values: Floats) -> tuple[float, float]:
    """Return the minimum and the maximum of the centred `values`."""
    minimum = maximum = 0.0
    for i in range(len(values)):
        minimum = values[i] if values[i] < minimum else minimum
        maximum = values[i] if values[i] > maximum else maximum
    return minimum, maximum


@helper
def _estimate_slope(e: Floats, counts: Floats, n_obs: float, step: float) -> float:
    """Return the mean derivative of √|e|, by a central difference of `step`.

    The derivative is nonzero for skewed errors. The error of the fitted values then adds to the
    score of the model's columns, whose variance becomes the variance of √|e| − slope × e (Im,
    2000).
    """
    difference = 0.0
    for i in range(len(e)):
        difference += counts[i] * (sqrt(abs(e[i] + step)) - sqrt(abs(e[i] - step)))
    return difference / (2 * step * n_obs + 1e-300)


@helper
def _test_feature(feature: Floats, a: Floats, counts: Floats, n_obs: float) -> tuple[float, float]:
    """Return the z of the centred `a` against `feature`, and the largest fitted value of `a`.

    `feature` (rows,) is centred in place.
    """
    mean = _centre_vector(feature, counts, n_obs)
    score = score_variance = squares = 0.0
    for i in range(len(a)):
        score += counts[i] * feature[i] * a[i]
        score_variance += counts[i] * (feature[i] * a[i]) ** 2
        squares += counts[i] * feature[i] * feature[i]
    if not (squares > 1e-16 * n_obs * mean * mean and score_variance > 0):
        return 0.0, 0.0
    minimum, maximum = _find_range(feature)
    return score / sqrt(score_variance), max(score * minimum, score * maximum) / squares


@allocating_kernel
def score_variance_tests(
    basis: Floats,
    residuals: Floats,
    row_scales: Floats,
    row_data: tuple[Floats, Floats],
    z_scores: Floats,
    max_ratios: Floats,
    row_scale_effects: Floats,
) -> None:
    """Test the variance of each of the whitened `residuals` (responses, rows).

    `basis` (rank, rows) holds rows of the model's orthonormal basis, and is overwritten.
    `row_scales` (responses, rows) are the rows' sums of squares over standardised columns of X.
    `row_data` are the frequencies and the precision weights, or an empty array for equal weights.

    `z_scores` (responses, 3) receives the normal score of each test, and `max_ratios` (responses,
    3) the largest fitted √|e| divided by its mean. `row_scale_effects` (responses,) receives the
    mean of e² weighted by the row scale, divided by its unweighted mean.
    """
    counts, precisions = row_data
    row_count = len(counts)
    n_obs = 0.0
    inverse_root_counts = np.empty(row_count)
    for i in range(row_count):
        n_obs += counts[i]
        inverse_root_counts[i] = 1 / sqrt(counts[i])
    leverage = np.zeros(row_count)
    complements = np.ones(row_count)
    total_squares = 0.0
    for index in range(len(basis)):
        vector = basis[index]
        for i in range(row_count):
            total_squares += vector[i] * vector[i]
            vector[i] *= inverse_root_counts[i]
            complements[i] -= vector[i] * vector[i]
        _centre_vector(vector, counts, n_obs)
        for i in range(row_count):
            leverage[i] += vector[i] * vector[i]
    # The dimension of the centred basis, which does not depend on the choice of its vectors.
    dimension = len(basis) * dot(leverage, counts) / (total_squares + 1e-300)
    df = max(dimension, 1.0) if dimension > 1e-12 else 0.0
    mean_leverage = dot(leverage, counts) / n_obs
    e = np.empty(row_count)
    a = np.empty(row_count)
    weighted = np.empty(row_count)
    feature = np.empty(row_count)
    root_leverage = np.empty(row_count)
    residual_scales = np.empty(row_count)
    for i in range(row_count):
        root_leverage[i] = sqrt(leverage[i])
        residual_scales[i] = 1 / sqrt(max(complements[i], _MIN_LEVERAGE_COMPLEMENT))
    for response in range(len(residuals)):
        residual = residuals[response]
        for i in range(row_count):
            e[i] = residual[i] * inverse_root_counts[i]
        for i in range(row_count):
            a[i] = sqrt(abs(e[i]) * residual_scales[i])
        mean_a = _centre_vector(a, counts, n_obs)
        if len(precisions):  # Calibration already adjusts for weight-dependent variance.
            for i in range(row_count):
                feature[i] = sqrt(sqrt(precisions[i]))
            _centre_vector(feature, counts, n_obs)
            for i in range(row_count):
                weighted[i] = counts[i] * feature[i]
            add_scaled_vector(-dot(weighted, a) / (dot(weighted, feature) + 1e-300), feature, a)

        slope = 0.0
        if df:
            mean_square = dot(residual, residual) / n_obs
            fitted_sd = sqrt(mean_square * mean_leverage)
            slope = _estimate_slope(e, counts, n_obs, fitted_sd)
        chi_square = expected = max_fitted = 0.0
        for i in range(row_count):
            weighted[i] = counts[i] * a[i]
            expected += leverage[i] * counts[i] * (a[i] - slope * e[i]) ** 2
            feature[i] = 0.0
        for index in range(len(basis)):
            score = dot(basis[index], weighted)
            chi_square += score * score
            add_scaled_vector(score, basis[index], feature)
        # The residuals within a small level are correlated, and so are their magnitudes.
        expected /= 1 - mean_leverage
        z = 0.0
        if df and expected > 0:  # The Wilson–Hilferty transform of χ² / df to a normal score.
            z = ((chi_square / expected) ** (1 / 3) - 1 + 2 / (9 * df)) * sqrt(4.5 * df)
            max_fitted = _find_range(feature)[1] * df / dot(leverage, counts)
        z_scores[response, MODEL] = z
        max_ratios[response, MODEL] = 1 + max_fitted / mean_a

        z_scores[response, LEVERAGE] = max_fitted = 0.0
        if df:
            scale_vector(1.0, root_leverage, feature)
            z_scores[response, LEVERAGE], max_fitted = _test_feature(feature, a, counts, n_obs)
        max_ratios[response, LEVERAGE] = 1 + max_fitted / mean_a

        row_scale = row_scales[response]
        rss = scaled_rss = 0.0
        for i in range(row_count):
            square = counts[i] * e[i] * e[i]
            rss += square
            scaled_rss += row_scale[i] * square
        row_scale_effects[response] = scaled_rss * n_obs / (rss * dot(row_scale, counts) + 1e-300)
        for i in range(row_count):
            feature[i] = sqrt(row_scale[i])
        z_scores[response, ROW_SCALE], max_fitted = _test_feature(feature, a, counts, n_obs)
        max_ratios[response, ROW_SCALE] = 1 + max_fitted / mean_a


@kernel
def compute_variance_ratios(
    z_scores: Floats,
    max_ratios: Floats,
    row_scale_effects: Floats,
    has_pooled_evidence: bool,
    ratios: Floats,
    is_rejected: Flags,
) -> int:
    """Threshold the outputs of `score_variance_tests`, and return the rejection count.

    Overwrites `is_rejected` (responses,), which is True everywhere if `has_pooled_evidence`, and
    `ratios` (responses,) with the ratio of the maximum to the mean error variance, or 1 without a
    rejection.
    """
    rejection_count = 0
    for response in range(len(ratios)):
        z = z_scores[response]
        is_rejected[response] = (
            has_pooled_evidence
            or z[MODEL] > _MODEL_Z
            or abs(z[LEVERAGE]) > _LEVERAGE_Z
            or (z[ROW_SCALE] > _ROW_SCALE_Z and row_scale_effects[response] > MIN_ROW_SCALE_EFFECT)
        )
        ratios[response] = 1.0
        if is_rejected[response]:
            rejection_count += 1
            excess = 0.0
            for test in range(3):
                excess += max_ratios[response, test] - 1
            if excess > 0:
                ratios[response] = (1 + excess) ** _RATIO_EXPONENT
    return rejection_count
