"""Calibration of a batch of unweighted tests, each on the rows in which its term is observed.

`vectors` (tests, rank + 2, rows) holds each test's orthonormal basis of the covariates, then its
unit-norm residual, then the unit-norm residual of its term. All are zero in the rows where
`is_observed` (tests, rows) is false. Floating-point arrays are float64 in C order.
"""

from math import isnan, nan

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.normality import mark_nearly_normal, normalize_and_compute_moments
from partialf.kernels.saddlepoint import compute_log_tail_probabilities
from partialf.kernels.variance import score_variance_tests
from partialf.kernels.vectors import add_scaled_vector, dot, fill_vector, scale_vector
from partialf.runtime.jit import allocating_helper, allocating_kernel, helper, kernel

PERMUTED, FLIPPED, MEAN_LEVERAGE, FITTED_VARIANCE_Z = 0, 1, 2, 3
"""The rows of the output of `compute_observed_tails`."""


@helper
def _orthonormalize_vector(vectors: Floats, index: int, rank: int) -> None:
    """Replace ``vectors[index]`` by its unit residual on the orthonormal ``vectors[:rank]``."""
    vector = vectors[index]
    for basis_index in range(rank):
        add_scaled_vector(-dot(vectors[basis_index], vector), vectors[basis_index], vector)
    scale_vector(1 / sqrt(dot(vector, vector) + 1e-300), vector, vector)


@kernel
def restrict_vectors(
    basis: Floats,
    residuals: Floats,
    columns: Floats,
    pairs: Ints,
    vectors: Floats,
    is_observed: Flags,
) -> None:
    """Overwrite `vectors` and `is_observed` for each of `pairs` (tests, 2).

    A pair is an index into `columns` (terms, rows), which have NaN for missing values, and an index
    into `residuals` (responses, rows). The orthonormal `basis` (rank, rows) must be well
    conditioned on the observed rows of each term.
    """
    rank, row_count = basis.shape
    for test in range(len(pairs)):
        column = columns[pairs[test, 0]]
        test_vectors = vectors[test]
        for index in range(rank + 2):
            source = column
            if index <= rank:
                source = basis[index] if index < rank else residuals[pairs[test, 1]]
            target = test_vectors[index]
            for i in range(row_count):
                value = source[i]
                target[i] = 0.0 if isnan(column[i]) else value
            _orthonormalize_vector(test_vectors, index, min(index, rank))
        for i in range(row_count):
            is_observed[test, i] = not isnan(column[i])


@allocating_helper
def _list_observed_rows(is_observed: Flags) -> Ints:
    """Return the indices at which `is_observed` (n,) is true, without a branch per row."""
    rows = np.empty(len(is_observed), np.int64)
    count = 0
    for i in range(len(is_observed)):
        rows[count] = i
        count += is_observed[i]
    return rows[:count]


@allocating_helper
def _gather_rows(vectors: Floats, rows: Ints) -> Floats:
    """Return ``vectors[:, rows]``."""
    result = np.empty((len(vectors), len(rows)))
    for index in range(len(vectors)):
        for i in range(len(rows)):
            result[index, i] = vectors[index, np.uint64(rows[i])]
    return result


@allocating_kernel
def score_observed_variances(
    vectors: Floats,
    is_observed: Flags,
    row_scales: Floats,
    z_scores: Floats,
    max_ratios: Floats,
    inflation: Floats,
) -> None:
    """Run `score_variance_tests` on each test's observed rows, with `row_scales` (tests, rows).

    Overwrites `z_scores` (tests, 3), `max_ratios` (tests, 3) and `inflation` (tests,).
    """
    rank, row_count = vectors.shape[1] - 2, vectors.shape[2]
    counts = np.ones(row_count)
    for test in range(len(vectors)):
        rows = _list_observed_rows(is_observed[test])
        observed_vectors = _gather_rows(vectors[test][: rank + 1], rows)
        score_variance_tests(
            observed_vectors[:rank],
            observed_vectors[rank:],
            _gather_rows(row_scales[test : test + 1], rows),
            (counts[: len(rows)], counts[:0]),
            z_scores[test : test + 1],
            max_ratios[test : test + 1],
            inflation[test : test + 1],
        )


@allocating_helper
def _remove_outlier_influence(
    basis: Floats, residual: Floats, threshold: float, refit_count: int
) -> None:
    """Replace `residual` (n,) by the residual of a fit on `basis` (rank, n) without the outliers.

    An outlier exceeds `threshold` times the mean absolute residual.
    """
    total_magnitude = 0.0
    for i in range(len(residual)):
        total_magnitude += abs(residual[i])
    outlier_rows = np.nonzero(np.abs(residual) > threshold * total_magnitude / len(residual))[0]
    outlier_basis = _gather_rows(basis, outlier_rows)
    errors = np.empty(len(outlier_rows))
    influence = np.zeros(len(basis))
    for _ in range(refit_count):
        for i in range(len(outlier_rows)):
            errors[i] = residual[outlier_rows[i]]
        for index in range(len(basis)):
            add_scaled_vector(influence[index], outlier_basis[index], errors)
        for index in range(len(basis)):
            influence[index] = dot(outlier_basis[index], errors)
    for index in range(len(basis)):
        add_scaled_vector(influence[index], basis[index], residual)


@helper
def _summarize_unequal_variances(basis: Floats, u: Floats, e: Floats) -> tuple[float, float]:
    """Return the leverage weighted by u², and the z of uᵀe under variances linear in `basis`.

    `u` (n,) has unit norm, and `basis` (rank, n) is orthonormal.
    """
    n = len(u)
    e_mean = dot(e, e) / n
    mean_leverage = covariance = 0.0
    for i in range(n):
        mean_leverage += u[i] ** 4
    for index in range(len(basis)):
        vector = basis[index]
        u_coordinate = e_coordinate = 0.0
        for i in range(n):
            mean_leverage += (u[i] * vector[i]) ** 2
            u_coordinate += (u[i] * u[i] - 1 / n) * vector[i]
            e_coordinate += (e[i] * e[i] - e_mean) * vector[i]
        covariance += u_coordinate * e_coordinate
    return mean_leverage, abs(dot(u, e)) / sqrt(e_mean + max(covariance, 0.0) + 1e-300)


@allocating_kernel
def compute_observed_tails(
    vectors: Floats,
    is_observed: Flags,
    tests: tuple[Floats, Flags],
    has_constant: bool,
    outlier_rule: tuple[float, int],
    out: Floats,
) -> None:
    """Overwrite `out` (4, tests) with the statistics that determine each calibrated ln p.

    `tests` holds the partial R² of each test, and whether its error variances are unequal.
    `outlier_rule` is the threshold and the refit count of `_remove_outlier_influence`.

    The row `PERMUTED` is the ln p under permutations, or NaN if the F distribution is accurate. The
    other rows are NaN unless the variances are unequal: `FLIPPED` is the ln p under sign flips, and
    `MEAN_LEVERAGE` and `FITTED_VARIANCE_Z` are from `_summarize_unequal_variances`.
    """
    partial_r2, is_unequal = tests
    rank, row_count = vectors.shape[1] - 2, vectors.shape[2]
    all_counts = np.ones(row_count)
    moments = np.empty((2, 2))
    is_accurate = np.empty(1, np.bool_)
    pair = np.zeros((1, 2), np.int64)
    for index in range(len(out)):
        fill_vector(nan, out[index])
    for test in range(len(vectors)):
        rows = _list_observed_rows(is_observed[test])
        counts, n = all_counts[: len(rows)], float(len(rows))
        pair_vectors = _gather_rows(vectors[test][rank:], rows)
        normalize_and_compute_moments(pair_vectors, counts, n, moments)
        mark_nearly_normal(moments[1:], moments[:1], partial_r2[test : test + 1], n, is_accurate)
        if is_accurate[0] and not is_unequal[test]:
            continue
        basis = _gather_rows(vectors[test][:rank], rows)
        errors, direction = pair_vectors[0], pair_vectors[1]
        if rank > has_constant:
            _remove_outlier_influence(basis, errors, outlier_rule[0], outlier_rule[1])
            add_scaled_vector(-dot(errors, counts) / n * has_constant, counts, errors)
        for index in range(FLIPPED + 1 if is_unequal[test] else PERMUTED + 1):
            log_pvalue = out[index][test : test + 1]
            compute_log_tail_probabilities(
                pair_vectors[1:], pair_vectors[:1], counts, pair, index == FLIPPED, log_pvalue
            )
        if is_unequal[test]:
            out[MEAN_LEVERAGE, test], out[FITTED_VARIANCE_Z, test] = _summarize_unequal_variances(
                basis, direction, errors
            )
