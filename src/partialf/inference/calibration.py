"""Calibrated tests: the F statistic with the same tail probability under normal errors.

The far tail of the F distribution is accurate if the errors are normal or no row dominates the
term. Otherwise one outlier that coincides with one rare value can be significant at any level. The
saddlepoint kernel approximates the permutation p-value of the test. The p-value is converted to an
upper limit on F, and the calibrated p-value is the tail probability of the smaller of F and its
limit.
"""

from copy import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from partialf.arrays import Flags, Floats, Ints
from partialf.backends.categorical import FactorLevels
from partialf.inference import long_run_variance
from partialf.inference.sandwich import Sandwich
from partialf.inference.serial_filter import estimate_serial_filter
from partialf.kernels import normality
from partialf.kernels.saddlepoint import compute_log_tail_probabilities
from partialf.linalg.absorption import FactorAbsorber
from partialf.linalg.subspace import compute_cross_products, multiply_rows, subtract_product
from partialf.sources.rows import RowSet

MAX_INDICATOR_ELEMENTS = 2**19
"""The maximum element count of absorbed indicators that are expanded to estimate variances."""
MAX_FILTERED_ELEMENTS = 2**23
"""The maximum element count of absorbed indicators that are expanded for a serial filter."""


class ProjectionBasis(NamedTuple):
    """The column space of a model, as whitened vectors over the rows."""

    columns: Floats
    """The spanning vectors (rank, rows), which are orthonormal if `inverse` is None."""
    inverse: Floats | None = None
    """The matrix for which ``inverse @ columns`` is orthonormal."""
    absorber: FactorAbsorber | None = None
    """The factors that were already projected out of all vectors."""

    @property
    def rank(self) -> int:
        """The dimension of the space, without the absorbed factors."""
        return len(self.columns if self.inverse is None else self.inverse)

    @property
    def basis(self) -> Floats:
        """The orthonormal basis, of shape (rank, rows)."""
        return self.columns if self.inverse is None else multiply_rows(self.inverse, self.columns)

    def expand_factors(self, max_elements: int) -> ProjectionBasis:
        """Return the basis with vectors for the absorbed factors, if they fit in `max_elements`."""
        absorber = self.absorber
        if (
            absorber is None
            or absorber.output_rows.absorbed_rank * self.columns.shape[1] > max_elements
        ):
            return self
        return ProjectionBasis(np.vstack((absorber.basis, self.basis)))

    def compute_coefficients(self, products: Floats) -> Floats:
        """Return regression coefficients from `products`, the inner products with `columns`."""
        return products if self.inverse is None else products @ self.inverse.T @ self.inverse

    def project_out(self, vectors: Floats) -> Floats:
        """Replace each row of `vectors` by its residual on the basis, and return the array."""
        for _ in range(2):
            initial_squares = np.vecdot(vectors, vectors)
            coefficients = self.compute_coefficients(compute_cross_products(vectors, self.columns))
            subtract_product(vectors, coefficients, self.columns)
            # A second projection is needed only after cancellation.
            if not np.count_nonzero(np.vecdot(vectors, vectors) < 1e-6 * initial_squares):
                break
        return vectors


class CalibrationRequests(NamedTuple):
    """The tests to calibrate, each of one `term` against one `response`, sorted by term."""

    term: Ints
    response: Ints
    partial_r2: Floats
    df_num: Ints
    df_resid: Floats

    def select_requests(self, index: Any) -> CalibrationRequests:
        """Return the requests at `index`, which is a mask, a slice or an index array."""
        return CalibrationRequests._make(field[index] for field in self)


class Assumptions(NamedTuple):
    """The departures from exchangeable errors that calibration must account for."""

    variance_ratios: Floats
    """Each response's ratio of maximum to mean error variance: 1 if equal, infinite if unknown."""
    is_serial: bool
    sandwich: Sandwich | None
    """The estimator that specifies which errors may be correlated."""


class TailStatistics(NamedTuple):
    """The statistics that determine the ln p of each test under unequal variances."""

    permuted_log_pvalues: Floats
    flipped_log_pvalues: Floats
    mean_leverage: Floats
    """The leverage of the rows, weighted by the squared direction of the term."""
    fitted_variance_z: Floats
    """The normal score if the error variance is linear in the model's columns."""


def normalize_vectors(vectors: Floats, row_set: RowSet) -> Floats:
    """Scale whitened `vectors` to unit norm in place. Return their skewness and kurtosis."""
    moments = np.empty((len(vectors), 2))
    normality.normalize_and_compute_moments(vectors, row_set.counts, float(row_set.n_obs), moments)
    return moments


def is_nearly_normal(
    term_moments: Floats, residual_moments: Floats, partial_r2: Floats, row_set: RowSet
) -> Flags:
    """Return a mask of the tests that require no calibration, from `normalize_vectors` moments."""
    result = np.empty(len(partial_r2), np.bool_)
    n_obs = float(row_set.n_obs)
    normality.mark_nearly_normal(term_moments, residual_moments, partial_r2, n_obs, result)
    return result


def compute_max_f_statistics(
    row_set: RowSet,
    basis: ProjectionBasis,
    residuals: Floats,
    terms: tuple[Floats, Ints],
    requests: CalibrationRequests,
    assumptions: Assumptions,
) -> Floats:
    """Return the upper limit on each F. `ErrorModel.calibrate_tests` describes the arguments."""
    limits = np.full(len(requests.term), np.inf)
    residual_moments = normalize_vectors(residuals, row_set)[requests.response]
    if assumptions.is_serial:
        limits = _compute_serial_limits(row_set, basis, residuals, terms, requests, assumptions)
    directions, direction_indices = _find_fitted_directions(residuals, *terms, requests)
    term_moments = normalize_vectors(directions, row_set)[direction_indices]
    is_accurate = is_nearly_normal(term_moments, residual_moments, requests.partial_r2, row_set)
    is_accurate &= assumptions.variance_ratios[requests.response] == 1
    tests = np.flatnonzero(~is_accurate | row_set.has_unequal_weights)
    if len(tests):
        used_directions, direction_indices = np.unique(
            direction_indices[tests], return_inverse=True
        )
        used_responses, response_indices = np.unique(requests.response[tests], return_inverse=True)
        directions, residuals = directions[used_directions], residuals[used_responses]
        ratios = assumptions.variance_ratios[used_responses]
        assumptions = assumptions._replace(variance_ratios=ratios)
        pairs = np.column_stack((direction_indices, response_indices))
        if assumptions.sandwich and assumptions.sandwich.kind == "HAC":
            log_pvalues = long_run_variance.compute_log_pvalues(
                directions[pairs[:, 0]],
                residuals[pairs[:, 1]],
                basis.basis,
                assumptions.sandwich.lags,
            )
        else:
            errors = _estimate_errors(row_set, basis, residuals)
            log_pvalues = _compute_log_pvalues(
                row_set, basis, directions, errors, pairs, assumptions
            )
        f = convert_to_f_statistics(log_pvalues, requests.select_requests(tests), row_set.n_obs)
        limits[tests] = np.minimum(f, limits[tests])
    return limits


def convert_to_f_statistics(
    log_pvalues: Floats, requests: CalibrationRequests, n_obs: Any
) -> Floats:
    """Return the F of each request whose correlation has `log_pvalues` under normal errors."""
    # For normal data, Bartlett's z² = −(n − 2.5) ln(1 − R²) returns the observed R².
    z_squared = special.ndtri_exp(log_pvalues - np.log(2)) ** 2
    odds = np.expm1(z_squared / np.maximum(n_obs - 2.5, 0.5))
    return np.asarray(odds * requests.df_resid / requests.df_num)


def _compute_serial_limits(
    row_set: RowSet,
    basis: ProjectionBasis,
    residuals: Floats,
    terms: tuple[Floats, Ints],
    requests: CalibrationRequests,
    assumptions: Assumptions,
) -> Floats:
    """Return each test's calibrated F after filtering by an autoregression of its residuals."""
    columns, starts = terms
    limits = np.full(len(requests.term), np.inf)
    filtered_rows = replace(row_set, is_centred=False)
    basis = basis.expand_factors(MAX_FILTERED_ELEMENTS)
    for response in np.unique(requests.response).tolist():
        independence_assumptions = Assumptions(assumptions.variance_ratios[[response]], False, None)
        vectors = basis.basis.copy()
        serial_filter = estimate_serial_filter(filtered_rows, vectors, residuals[response])
        if serial_filter is None:
            continue
        apply_filter = serial_filter.transform_vectors
        if len(vectors):
            vectors = np.ascontiguousarray(linalg.orth(apply_filter(vectors).T).T)
        filtered_basis = ProjectionBasis(vectors, None, basis.absorber)
        residual = filtered_basis.project_out(apply_filter(residuals[[response]]))
        filtered_columns = filtered_basis.project_out(apply_filter(columns.copy()))
        is_selected = requests.response == response
        subset = requests.select_requests(is_selected)
        subset = subset._replace(response=np.zeros_like(subset.response))
        directions, indices = _find_fitted_directions(residual, filtered_columns, starts, subset)
        partial_r2 = (directions @ residual[0]) ** 2 / np.vecdot(directions, directions)
        partial_r2 /= np.vecdot(residual, residual)
        subset = subset._replace(partial_r2=partial_r2[indices].clip(max=1))
        f = subset.partial_r2 / (1 - subset.partial_r2) * subset.df_resid / subset.df_num
        filtered_limits = compute_max_f_statistics(
            filtered_rows,
            filtered_basis,
            residual,
            (filtered_columns, starts),
            subset,
            independence_assumptions,
        )
        limits[is_selected] = np.minimum(f, filtered_limits)
    return limits


def _scale_to_observations(vectors: Floats, row_set: RowSet) -> Floats:
    return vectors if row_set.frequencies is None else vectors / np.sqrt(row_set.frequencies)


def _find_fitted_directions(
    residuals: Floats, columns: Floats, starts: Ints, requests: CalibrationRequests
) -> tuple[Floats, Ints]:
    """Return the projections of the residuals on the terms, and each request's index into them."""
    if len(columns) == len(starts) - 1:
        return columns, requests.term
    directions, indices = [columns], starts[requests.term]
    for term in np.unique(requests.term[np.diff(starts)[requests.term] > 1]).tolist():
        term_columns = columns[starts[term] : starts[term + 1]]
        tests = (requests.term == term).nonzero()[0]
        rank = requests.df_num[tests[0]]
        eigenvalues, eigenvectors = np.linalg.eigh(term_columns @ term_columns.T)
        eigenvalues, eigenvectors = eigenvalues[-rank:], eigenvectors[:, -rank:]
        coordinates = residuals[requests.response[tests]] @ term_columns.T @ eigenvectors
        coordinates /= np.maximum(eigenvalues, 1e-16 * eigenvalues[-1])
        indices[tests] = sum(map(len, directions)) + np.arange(len(tests))
        directions.append(coordinates @ eigenvectors.T @ term_columns)
    return np.concatenate(directions), indices


def _estimate_errors(row_set: RowSet, basis: ProjectionBasis, residuals: Floats) -> Floats:
    """Return the residuals of a fit without the outliers, which are closer to the true errors.

    The hat matrix propagates an outlier and a rare value of a term to the other rows with the same
    weights. Permuting ordinary residuals would attribute the induced correlation to the term.
    """
    should_centre = row_set.has_constant and not row_set.has_unequal_weights
    absorber = basis.absorber
    if len(basis.columns) <= should_centre and not absorber:
        return residuals
    magnitudes = np.abs(_scale_to_observations(residuals, row_set))
    mean_magnitudes = magnitudes @ row_set.counts / row_set.n_obs
    is_outlier = magnitudes > normality.OUTLIER_THRESHOLD * mean_magnitudes[:, None]
    # Only the outliers' rows affect the coefficients, but absorption requires all rows.
    rows = slice(None) if absorber else np.flatnonzero(is_outlier.any(axis=0))
    columns, is_outlier = basis.columns[:, rows], is_outlier[:, rows]
    errors = initial_errors = residuals[:, rows]
    influence = np.zeros((len(residuals), len(basis.columns)))
    for _ in range(normality.REFIT_COUNT if is_outlier.any() else 0):
        outliers = errors * is_outlier
        influence = basis.compute_coefficients(outliers @ columns.T)
        errors = initial_errors + influence @ columns
        if absorber:
            errors += outliers - absorber.transform_vectors(outliers.copy())
    if not absorber:
        errors = residuals + influence @ basis.columns
    if should_centre:
        errors -= np.outer(errors @ row_set.unit_constant, row_set.unit_constant)
    return errors


def _run_saddlepoint(
    directions: Floats, errors: Floats, counts: Floats, pairs: Ints, *, flip_signs: bool
) -> Floats:
    """Return the ln p of each (direction, error) pair under permutations or sign flips."""
    log_pvalues = np.empty(len(pairs))
    compute_log_tail_probabilities(directions, errors, counts, pairs, flip_signs, log_pvalues)
    return log_pvalues


def _compute_log_pvalues(
    row_set: RowSet,
    basis: ProjectionBasis,
    directions: Floats,
    errors: Floats,
    pairs: Ints,
    assumptions: Assumptions,
) -> Floats:
    """Return each (direction, error) pair's largest ln p over the admissible null distributions."""
    u = _scale_to_observations(directions, row_set)
    e = _scale_to_observations(errors, row_set)
    counts, sandwich = row_set.counts, assumptions.sandwich
    permuted_log_pvalues = _run_saddlepoint(u, e, counts, pairs, flip_signs=False)
    if sandwich and sandwich.clusters is not None:
        scores = directions[pairs[:, 0]] * errors[pairs[:, 1]] / row_set.sqrt_weights
        for clusters in (sandwich.clusters, sandwich.second_clusters):
            if clusters is not None:
                permuted_log_pvalues = np.maximum(
                    permuted_log_pvalues, _flip_cluster_signs(scores, clusters, row_set)
                )
        return permuted_log_pvalues
    ratios = assumptions.variance_ratios[pairs[:, 1]]
    is_unequal = ratios > 1
    if not (is_unequal.any() or row_set.has_unequal_weights):
        return permuted_log_pvalues
    flipped_log_pvalues = _run_saddlepoint(u, e, counts, pairs, flip_signs=True)
    log_pvalues = permuted_log_pvalues
    if row_set.has_unequal_weights and not is_unequal.all():
        # Under survey weights, which are not precisions, the unweighted errors are exchangeable.
        # Sign flips are also valid under survey weights, but have no power on few rows or rare
        # values. The smaller p-value is therefore used, with a weighted Bonferroni correction of 3
        # : 1.
        unweighted_log_pvalues = _permute_unweighted_errors(u, e, pairs, row_set)
        log_pvalues = np.minimum(
            flipped_log_pvalues - np.log(0.75), unweighted_log_pvalues - np.log(0.25)
        )
    if is_unequal.any():
        squares = np.square(u)
        vectors = basis.expand_factors(MAX_INDICATOR_ELEMENTS).basis
        leverage = np.einsum("ij,ij->j", vectors, vectors) + squares * counts
        mean_leverage = np.vecdot(squares, leverage) / (squares @ counts)
        statistics = TailStatistics(
            permuted_log_pvalues,
            flipped_log_pvalues,
            mean_leverage[pairs[:, 0]],
            _score_with_fitted_variances(u, e, pairs, counts, vectors),
        )
        max_ratios = np.full(len(ratios), np.inf) if row_set.has_unequal_weights else ratios
        robust_log_pvalues = adjust_for_unequal_variances(statistics, max_ratios)
        log_pvalues = np.where(is_unequal, robust_log_pvalues, log_pvalues)
    return np.maximum(permuted_log_pvalues, np.minimum(log_pvalues, 0.0))


def adjust_for_unequal_variances(statistics: TailStatistics, ratios: Floats) -> Floats:
    """Return each test's ln p if the largest error variance is `ratios` times the mean variance."""
    # Residuals underestimate the errors, especially in the rows that dominate the term. As in HC2,
    # z² is multiplied by 1 − their leverage, and ln p is approximately proportional to z².
    log_pvalues = np.maximum(
        statistics.flipped_log_pvalues * (1 - statistics.mean_leverage).clip(0),
        np.log(2) + special.log_ndtr(-statistics.fitted_variance_z),
    )
    # A term with k nonzero values has a sign-flip p of at least 2^(1 − k). The term can still be
    # significant under the maximum variance, which divides z² by `ratios`.
    max_log_pvalues = np.where(np.isfinite(ratios), statistics.permuted_log_pvalues / ratios, 0.0)
    return np.minimum(log_pvalues, max_log_pvalues)


def _score_with_fitted_variances(
    u: Floats, e: Floats, pairs: Ints, counts: Floats, basis: Floats
) -> Floats:
    """Return each pair's normal score if the error variance is linear in the model's columns.

    Sign flips underestimate the variance of a skewed score whose rare large values are not sampled,
    as when few cases carry a rare allele. This estimate does not depend on which rows have large
    values of both `u` and `e`.
    """
    n_obs = counts.sum()

    def fit_squares(vectors: Floats) -> tuple[Floats, Floats]:
        squares = np.square(vectors)
        means = squares @ counts / n_obs
        return means, (squares - means[:, None]) * np.sqrt(counts) @ basis.T

    u_means, u_coordinates = (values[pairs[:, 0]] for values in fit_squares(u))
    e_means, e_coordinates = (values[pairs[:, 1]] for values in fit_squares(e))
    covariance = np.vecdot(u_coordinates, e_coordinates).clip(0)
    scores = (u[pairs[:, 0]] * e[pairs[:, 1]]) @ counts
    return np.asarray(np.abs(scores) / np.sqrt(n_obs * u_means * e_means + covariance + 1e-300))


def _flip_cluster_signs(scores: Floats, clusters: Ints, row_set: RowSet) -> Floats:
    """Return the ln p of each row of `scores` if only the sign of each cluster's sum is random."""
    levels = FactorLevels(clusters, int(clusters.max()) + 1, row_set)
    ones = np.ones(levels.count)
    pairs = np.outer(np.arange(len(scores)), [1, 0])
    return _run_saddlepoint(levels.sum_by_level(scores), ones[None], ones, pairs, flip_signs=True)


def _permute_unweighted_errors(u: Floats, e: Floats, pairs: Ints, row_set: RowSet) -> Floats:
    """Return each pair's ln p if the errors are exchangeable before they are weighted."""
    assert row_set.precision_weights is not None
    sqrt_precisions = np.sqrt(row_set.precision_weights)
    errors = e / sqrt_precisions
    if row_set.has_constant:
        errors -= (errors @ row_set.counts / row_set.n_obs)[:, None]
    return _run_saddlepoint(u * sqrt_precisions, errors, row_set.counts, pairs, flip_signs=False)
