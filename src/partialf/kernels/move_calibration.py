"""Calibration of single-column tests in a model whose QR is stored over unweighted rows.

This is the compiled form of `search.calibration.Calibrator` for independent errors and a model with
an intercept. `inference.calibration` and `inference.variance` explain the method. Floating-point
arrays are float64 in C order.
"""

from math import erfc, exp, expm1, inf, log, pi
from typing import NamedTuple

import numpy as np
from numpy import sqrt

from partialf.arrays import Floats, Ints
from partialf.kernels.batch_state import ModelArrays
from partialf.kernels.model import RANK, get_rss
from partialf.kernels.normality import (
    OUTLIER_THRESHOLD,
    REFIT_COUNT,
    mark_nearly_normal,
    normalize_and_compute_moments,
)
from partialf.kernels.saddlepoint import compute_log_tail_probabilities
from partialf.kernels.variance import (
    MAX_Z_SQUARED,
    MIN_RESIDUAL_DF,
    compute_variance_ratios,
    score_variance_tests,
)
from partialf.kernels.vectors import (
    add_scaled_vector,
    combine_rows,
    dot,
    fill_vector,
    orthogonalize_vector,
    scale_vector,
)
from partialf.runtime.jit import allocating_helper, helper

# Above this z, erfc is close to underflow and its asymptotic series is accurate to 10⁻¹².
_MAX_ERFC_Z = 35.0


class VarianceSample(NamedTuple):
    """The part of X that the test for unequal variances uses."""

    rows: Ints
    """The indices of the sampled rows among the rows of the model."""
    columns: Floats
    """(columns, sampled rows): standardised columns."""
    rejection_count: Ints
    """(1,): incremented by each test that rejects."""


@allocating_helper
def select_variance_sample(
    row_indices: Ints, sample_positions: Ints, columns: Floats
) -> VarianceSample:
    """Return the part of a call's sample that is in the rows at `row_indices`.

    `sample_positions` (rows of the call,) holds each row's position in `columns` (columns, sampled
    rows), or −1 if the row is not sampled.
    """
    rows = np.empty(len(row_indices), np.int64)
    positions = np.empty(len(row_indices), np.int64)
    row_count = 0
    for i in range(len(row_indices)):
        rows[row_count] = i
        positions[row_count] = sample_positions[row_indices[i]]
        row_count += positions[row_count] >= 0
    sampled_columns = _take_columns(columns, positions[:row_count])
    return VarianceSample(rows[:row_count], sampled_columns, np.zeros(1, np.int64))


@allocating_helper
def _take_columns(matrix: Floats, indices: Ints) -> Floats:
    """Return ``matrix[:, indices]``."""
    result = np.empty((len(matrix), len(indices)))
    for k in range(len(matrix)):
        for i in range(len(indices)):
            result[k, i] = matrix[k, np.uint64(indices[i])]
    return result


@allocating_helper
def _create_ones(length: int) -> Floats:
    ones = np.empty(length)
    fill_vector(1.0, ones)
    return ones


@allocating_helper
def estimate_variance_ratio(basis: Floats, residuals: Floats, sample: VarianceSample) -> float:
    """Return the largest error variance over the mean, or 1 if the test does not reject.

    `residuals` (1, rows) is orthogonal to the orthonormal `basis` (rank, rows).
    """
    if basis.shape[1] - len(basis) < MIN_RESIDUAL_DF:
        return 1.0
    row_count = len(sample.rows)
    sampled_residuals = _take_columns(residuals, sample.rows)
    residual = sampled_residuals[0]
    max_square = MAX_Z_SQUARED * dot(residual, residual)
    row_scales = np.empty((1, row_count))
    row_scale = row_scales[0]
    fill_vector(0.0, row_scale)
    for k in range(len(sample.columns)):
        column = sample.columns[k]
        if dot(residual, column) ** 2 <= max_square:
            for i in range(row_count):
                row_scale[i] += column[i] * column[i]
    scores = np.empty((1, 3)), np.empty((1, 3)), np.empty(1)
    row_data = _create_ones(row_count), np.empty(0)
    sampled_basis = _take_columns(basis, sample.rows)
    score_variance_tests(
        sampled_basis, sampled_residuals, row_scales, row_data, scores[0], scores[1], scores[2]
    )
    ratios = np.empty(1)
    is_rejected = np.empty(1, np.bool_)
    sample.rejection_count[0] += compute_variance_ratios(
        scores[0], scores[1], scores[2], False, ratios, is_rejected
    )
    return float(ratios[0])


@helper
def _compute_log_normal_tail(z: float) -> float:
    """Return ln P(|Z| > z) for a standard normal Z."""
    if z < _MAX_ERFC_Z:
        return log(erfc(z / sqrt(2)))
    x = 1 / (z * z)
    series = 1 - x * (1 - 3 * x * (1 - 5 * x * (1 - 7 * x)))
    return log(series * sqrt(2 / pi) / z) - z * z / 2


@helper
def _invert_log_normal_tail(log_pvalue: float) -> float:
    """Return the z with ln P(|Z| > z) = `log_pvalue`, by Newton's method."""
    # The function is concave and this bound exceeds the root, so the iterates decrease to the root.
    z = sqrt(-2 * log_pvalue)
    for _ in range(50 if z < inf else 0):
        log_tail = _compute_log_normal_tail(z)
        step = (log_pvalue - log_tail) * exp(log_tail + z * z / 2) * sqrt(pi / 2)
        z -= step
        if step <= 1e-9 * z:
            break
    return z


@allocating_helper
def _estimate_errors(basis: Floats, residual: Floats) -> Floats:
    """Return (1, rows): the centred residuals of a fit without the outliers of `residual`."""
    row_count = len(residual)
    total_magnitude = 0.0
    for i in range(row_count):
        total_magnitude += abs(residual[i])
    outliers = np.empty(row_count, np.int64)
    outlier_count = 0
    for i in range(row_count):
        outliers[outlier_count] = i
        outlier_count += abs(residual[i]) > OUTLIER_THRESHOLD * total_magnitude / row_count
    outlier_basis = _take_columns(basis, outliers[:outlier_count])
    outlier_errors = np.empty(outlier_count)
    influence = np.empty(len(basis))
    fill_vector(0.0, influence)
    for _ in range(REFIT_COUNT if outlier_count else 0):
        combine_rows(influence, outlier_basis, 0, outlier_errors)
        for i in range(outlier_count):
            outlier_errors[i] += residual[outliers[i]]
        for k in range(len(basis)):
            influence[k] = dot(outlier_basis[k], outlier_errors)
    result = np.empty((1, row_count))
    errors = result[0]
    combine_rows(influence, basis, 0, errors)
    total = 0.0
    for i in range(row_count):
        errors[i] += residual[i]
        total += errors[i]
    for i in range(row_count):
        errors[i] -= total / row_count
    return result


@helper
def _adjust_for_unequal_variances(
    basis: Floats, u: Floats, e: Floats, flipped_log_pvalue: float
) -> float:
    """Return the maximum of the leverage-adjusted sign-flip ln p and the fitted-variance ln p.

    The term's direction `u` (rows,) has unit norm, and `e` (rows,) holds the errors.
    """
    row_count = len(u)
    mean_error_square = dot(e, e) / row_count
    mean_leverage = covariance = 0.0
    for i in range(row_count):
        mean_leverage += (u[i] * u[i]) * (u[i] * u[i])
    for k in range(len(basis)):
        vector = basis[k]
        u_coordinate = e_coordinate = 0.0
        for i in range(row_count):
            mean_leverage += (u[i] * vector[i]) * (u[i] * vector[i])
            u_coordinate += (u[i] * u[i] - 1 / row_count) * vector[i]
            e_coordinate += (e[i] * e[i] - mean_error_square) * vector[i]
        covariance += u_coordinate * e_coordinate
    z = abs(dot(u, e)) / sqrt(mean_error_square + max(covariance, 0.0))
    return max(flipped_log_pvalue * max(1 - mean_leverage, 0.0), _compute_log_normal_tail(z))


@allocating_helper
def _compute_limit(basis: Floats, vectors: Floats, variance_ratio: float) -> float:
    """Return the F limit of the unit `vectors` (direction, residual), orthogonal to `basis`."""
    row_count = basis.shape[1]
    errors = _estimate_errors(basis, vectors[1])
    counts = _create_ones(row_count)
    pairs = np.zeros((1, 2), np.int64)
    log_pvalues = np.empty(2)
    for index in range(1 + (variance_ratio > 1)):
        compute_log_tail_probabilities(
            vectors, errors, counts, pairs, index == 1, log_pvalues[index:]
        )
    log_pvalue = log_pvalues[0]
    if variance_ratio > 1:
        robust_log_pvalue = _adjust_for_unequal_variances(
            basis, vectors[0], errors[0], log_pvalues[1]
        )
        max_log_pvalue = log_pvalue / variance_ratio if variance_ratio < inf else 0.0
        log_pvalue = max(log_pvalue, min(robust_log_pvalue, max_log_pvalue))
    z = _invert_log_normal_tail(log_pvalue)
    return expm1(z * z / max(row_count - 2.5, 0.5)) * (row_count - len(basis) - 1)


@allocating_helper
def _normalize_and_check_moments(vectors: Floats, partial_r2: float) -> bool:
    """Scale `vectors` (direction, residual) to unit norm. Return whether their F is accurate."""
    row_count = vectors.shape[1]
    moments = np.empty((2, 2))
    normalize_and_compute_moments(vectors, _create_ones(row_count), float(row_count), moments)
    partial_r2_values = np.empty(1)
    partial_r2_values[0] = min(partial_r2, 1.0)
    is_normal = np.empty(1, np.bool_)
    mark_nearly_normal(moments[:1], moments[1:], partial_r2_values, float(row_count), is_normal)
    return bool(is_normal[0])


@allocating_helper
def calibrate_addition(
    model: ModelArrays, column: Floats, rss_change: float, variance_ratio: float
) -> float:
    """Return the F limit for adding the whitened `column` (rows,), which reduces the RSS.

    `variance_ratio` is the `estimate_variance_ratio` of `model`. Overwrites the QR's workspace.
    """
    qr, responses, model_terms = model
    basis = qr.Q[: model_terms.counts[RANK]]
    vectors = np.empty((2, len(column)))
    scale_vector(1.0, column, vectors[0])
    scale_vector(1.0, responses.residuals[0], vectors[1])
    orthogonalize_vector(basis, vectors[0], qr.workspace)
    is_normal = _normalize_and_check_moments(vectors, rss_change / get_rss(responses))
    if is_normal and variance_ratio == 1:
        return inf
    return _compute_limit(basis, vectors, variance_ratio)


@allocating_helper
def calibrate_drop(
    model: ModelArrays, position: int, variance_ratio: float, sample: VarianceSample
) -> float:
    """Return the F limit for dropping the column at `position` of a model of full rank.

    `variance_ratio` is the `estimate_variance_ratio` of `model`.
    """
    qr, responses, model_terms = model
    rank = model_terms.counts[RANK]
    basis = qr.Q[:rank]
    # A column of the inverse factor is orthogonal to the coordinates of all other columns.
    coordinates = np.empty(rank)
    for k in range(rank):
        coordinates[k] = qr.inverse_factor[k, position] if k >= position else 0.0
    scale_vector(1 / sqrt(dot(coordinates, coordinates)), coordinates, coordinates)
    effect = dot(coordinates, responses.effects[0])
    vectors = np.empty((2, basis.shape[1]))
    combine_rows(coordinates, basis, 0, vectors[0])
    scale_vector(1.0, responses.residuals[0], vectors[1])
    add_scaled_vector(effect, vectors[0], vectors[1])
    partial_r2 = effect * effect / (effect * effect + get_rss(responses))
    is_normal = _normalize_and_check_moments(vectors, partial_r2)
    if is_normal and variance_ratio == 1:
        return inf

    # The Householder reflection that maps the direction to the last basis vector maps the other
    # basis vectors to a basis of the reduced model.
    sign = 1.0 if coordinates[rank - 1] >= 0 else -1.0
    factor = -1 / (1 + abs(coordinates[rank - 1]))
    reduced_basis = np.empty((rank - 1, basis.shape[1]))
    for k in range(rank - 1):
        scale_vector(1.0, basis[k], reduced_basis[k])
        add_scaled_vector(factor * coordinates[k], vectors[0], reduced_basis[k])
        add_scaled_vector(factor * coordinates[k] * sign, basis[rank - 1], reduced_basis[k])
    reduced_ratio = estimate_variance_ratio(reduced_basis, vectors[1:], sample)
    if is_normal and reduced_ratio == 1:
        return inf
    return _compute_limit(reduced_basis, vectors, reduced_ratio)
