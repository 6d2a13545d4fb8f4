"""Estimation of error correlation by restricted maximum likelihood (REML).

The argument `vectors` is (rank + 1, n): an orthonormal basis of the model's whitened columns,
followed by the residual. If G is their Gram matrix under V⁻¹, the restricted likelihood depends
only on ln det V and the Cholesky factor of G.
"""

from functools import partial
from math import exp, inf
from typing import Any

import numpy as np
lazy from scipy.linalg import solve_triangular
lazy from scipy.optimize import minimize, minimize_scalar

from partialf.arrays import Floats
from partialf.backends.categorical import FactorLevels
from partialf.linalg.decorrelation import (
    compute_ar_log_determinant,
    compute_innovation_filters,
    truncate_eigenvalues,
)

_FINITE_DIFFERENCE_STEP = 1e-5
# A series with a partial autocorrelation of ±1 has no stationary distribution.
_MAX_CORRELATION = 1 - 1e-5
# The initial grid of ln(variance ratio × mean eigenvalue).
_LOG_RATIO_GRID = np.linspace(-14, 14, 29)
# Each extension of the grid raises the condition number of the Gram matrix by at most e¹⁰.
_GRID_EXTENSION_OFFSETS = np.arange(11.0)
# At this ratio the error standard deviation is 1e-12 of the random effect's, which is near rounding
# error.
_MAX_LOG_RATIO = 54
# Convergence tolerance of the grid search: the minimum decrease of the deviance per grid step.
_MIN_DEVIANCE_DECREASE = 1e-3


def _compute_deviance(gram: Floats, log_determinant: Any, df_resid: float) -> Any:
    """Return −2 ln(restricted likelihood), up to a constant. `gram` may have batch axes."""
    try:
        log_pivots = 2 * np.log(np.linalg.cholesky(gram).diagonal(axis1=-2, axis2=-1))
    except np.linalg.LinAlgError:
        return np.full(gram.shape[:-2], inf)
    return log_determinant + log_pivots[..., :-1].sum(axis=-1) + df_resid * log_pivots[..., -1]


def estimate_burg(series: Floats, order: int | None = None) -> Floats:
    """Return Burg's partial autocorrelations up to lag `order`, which by default minimises AIC."""
    row_count = len(series)
    forward_errors = backward_errors = series
    max_order = int(min(10 * np.log10(row_count), row_count // 8)) if order is None else order
    correlations = np.zeros(max_order)
    for lag in range(max_order):
        forward_errors, backward_errors = forward_errors[1:], backward_errors[:-1]
        correlation = (
            2
            * (forward_errors @ backward_errors)
            / (forward_errors @ forward_errors + backward_errors @ backward_errors + 1e-300)
        )
        forward_errors, backward_errors = (
            forward_errors - correlation * backward_errors,
            backward_errors - correlation * forward_errors,
        )
        correlations[lag] = correlation
    correlations = correlations.clip(-_MAX_CORRELATION, _MAX_CORRELATION)
    aic = np.append(0.0, (row_count * np.log1p(-(correlations**2)) + 2).cumsum())
    return correlations[: aic.argmin()] if order is None else correlations


def estimate_partial_autocorrelations(vectors: Floats, order: int | None) -> Floats:
    """Return the REML partial autocorrelations of AR(`order`) errors.

    If `order` is None, the selected order minimises the AIC of Burg's estimates for the residual.
    """
    initial_estimates = estimate_burg(vectors[-1], order)
    order = len(initial_estimates)
    if not order:
        return initial_estimates
    row_count = vectors.shape[1]
    df_resid = row_count + 1 - len(vectors)
    lagged_vectors = [vectors[:, order - lag : row_count - lag] for lag in range(order + 1)]
    lagged_products = np.array(
        [[left @ right.T for right in lagged_vectors] for left in lagged_vectors]
    )

    # One batch evaluates a point and its neighbours, for central differences.
    offsets = _FINITE_DIFFERENCE_STEP * np.vstack((np.zeros(order), np.eye(order), -np.eye(order)))

    def compute_deviance_and_gradient(fisher_z: Floats) -> tuple[float, Floats]:
        filters = compute_innovation_filters(np.tanh(fisher_z + offsets))
        initial_rows = np.stack(
            [filters[row][:, ::-1] @ vectors[:, : row + 1].T for row in range(order)], 1
        )
        grams = initial_rows.mT @ initial_rows + np.tensordot(
            filters[-1][:, None] * filters[-1][..., None], lagged_products
        )
        deviances = _compute_deviance(
            grams, compute_ar_log_determinant(filters, row_count), df_resid
        )
        deviances = np.minimum(deviances / row_count, 1e3)
        differences = deviances[1 : order + 1] - deviances[order + 1 :]
        return deviances[0], differences / (2 * _FINITE_DIFFERENCE_STEP)

    max_fisher_z = np.arctanh(_MAX_CORRELATION)
    result = minimize(
        compute_deviance_and_gradient,
        np.arctanh(initial_estimates),
        jac=True,
        bounds=[(-max_fisher_z, max_fisher_z)] * order,
        options={"ftol": 1e-14, "gtol": 1e-9},
    )
    return np.tanh(result.x)


def estimate_variance_ratio(
    coordinates: Floats, eigenvalues: Floats, null_components: Floats | float, df_resid: float
) -> float:
    """Return the REML estimate of the ratio in V = I + ratio × K.

    `coordinates` is (rank + 1, len(eigenvalues)), the vectors in the basis of the eigenvectors of
    K. If that basis omits the null space of K, `null_components` is (rank + 1, n), the projections
    of the vectors onto the null space. Otherwise `null_components` is 0.
    """
    scale = eigenvalues.mean() or 1.0
    eigenvalues = truncate_eigenvalues(eigenvalues) / scale
    null_vectors = np.asarray(null_components) if np.ndim(null_components) else coordinates[:, :0]
    null_gram = null_vectors @ null_vectors.T

    def compute_gram(log_ratio: float) -> Floats:
        variances = 1 + exp(log_ratio) * eigenvalues
        return np.asarray(null_gram + coordinates / variances @ coordinates.T)

    def compute_ratio_deviance(log_ratio: float) -> Any:
        log_determinant = np.log1p(exp(log_ratio) * eigenvalues).sum()
        return _compute_deviance(compute_gram(log_ratio), log_determinant, df_resid)

    grid = _LOG_RATIO_GRID
    deviances = np.array([compute_ratio_deviance(log_ratio) for log_ratio in grid])
    reference_deviance = compute_ratio_deviance(-inf)
    while grid[-1] < _MAX_LOG_RATIO and (
        deviances[-1] < deviances[:-1].min() - _MIN_DEVIANCE_DECREASE
    ):
        # Orthonormalise the vectors at the current ratio, so that the Gram matrix remains
        # well-conditioned. A triangular change of basis shifts the deviance by a constant.
        change_basis = partial(
            solve_triangular, np.linalg.cholesky(compute_gram(grid[-1])), lower=True
        )
        coordinates = change_basis(coordinates)
        null_vectors = change_basis(null_vectors)
        null_gram = null_vectors @ null_vectors.T
        grid = grid[-1] + _GRID_EXTENSION_OFFSETS
        deviances = np.array([compute_ratio_deviance(log_ratio) for log_ratio in grid])
        reference_deviance = inf  # A ratio of 0 has already been rejected.
    centre = grid[deviances.argmin()]
    result = minimize_scalar(
        compute_ratio_deviance, bounds=(centre - 1, centre + 1), options={"xatol": 1e-9}
    )
    return exp(result.x) / scale if result.fun < reference_deviance - 1e-7 else 0.0


def estimate_group_variance_ratio(vectors: Floats, levels: FactorLevels, df_resid: float) -> float:
    """Return the REML estimate of the random-intercept variance divided by the error variance."""
    level_sums = levels.sum_by_level(vectors)
    demeaned_vectors = vectors.copy()
    levels.subtract_level_values(demeaned_vectors, level_sums * levels.inverse_weights)
    return estimate_variance_ratio(
        level_sums * np.sqrt(levels.inverse_weights),
        levels.total_weights,
        demeaned_vectors,
        df_resid,
    )
