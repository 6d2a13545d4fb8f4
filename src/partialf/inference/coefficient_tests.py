"""Calibrated tests of the single coefficients of a least-squares solution.

The test of a coefficient is the test of its *effect*: the product of the whitened response with the
unit vector that is orthogonal to all other columns of the model.
"""

from copy import replace
from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.backends.categorical import FactorLevels
from partialf.inference import long_run_variance
from partialf.inference.calibration import CalibrationRequests, ProjectionBasis
from partialf.inference.cluster_tests import compute_cluster_pvalues
from partialf.inference.distribution import compute_pvalue
from partialf.inference.error_model import ErrorModel
from partialf.inference.solution import Solution
from partialf.linalg.absorption import get_absorber
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.allocation import check_allocation

# The information about the variance ratio is rounding error below this relative size.
_MIN_RELATIVE_INFORMATION = 1e-12
# Under a time index, the long-run test receives this fraction of the significance level.
_LONG_RUN_ALPHA_FRACTION = 1e-3
# The number of (rank, rows) arrays: the full basis, the reduced basis and its squares.
_BASIS_COPY_COUNT = 3
_MAX_CONCURRENT_ELEMENTS = 2**26


def is_calibration_affordable(solution: Solution) -> bool:
    """Return whether `compute_calibrated_pvalues` may run without an explicit request.

    Calibration stores the orthonormal basis (rank, rows), so its memory is linear in the row count
    even for a source that is read in batches.
    """
    max_elements = get_block_sizes().max_copied_elements * (
        32 if solution.problem.X.cost.is_remote else 256
    )
    return solution.model.rank * solution.row_set.size <= max_elements


class _CoefficientTests(NamedTuple):
    """The whitened vectors that define the test of each basis column's coefficient."""

    basis: ProjectionBasis
    """The orthonormal basis of the model."""
    contrasts: Floats
    """A (rank, rank) matrix whose row j is the unit direction of effect j in `basis`."""
    effects: Floats
    residuals: Floats

    @classmethod
    def from_solution(cls, solution: Solution) -> _CoefficientTests:
        sqrt_weights = solution.row_set.sqrt_weights
        shape = solution.model.rank, len(sqrt_weights)
        check_allocation(
            (_BASIS_COPY_COUNT * shape[0], shape[1]),
            "calibrated_pvalue",
            "Use the uncalibrated p-values of coefficients, or fit fewer terms.",
        )
        Q = np.empty(shape)
        solution.map_basis_tiles(
            lambda rows, tile: np.multiply(tile, sqrt_weights[rows], out=Q[:, rows])
        )
        return cls(
            ProjectionBasis(Q, None, get_absorber(solution.problem)),
            (solution.covariance_factor / solution.unscaled_stderr).T,
            solution.coef / solution.unscaled_stderr,
            solution.residuals * sqrt_weights,
        )


def compute_calibrated_pvalues(solution: Solution, error_model: ErrorModel) -> Floats:
    """Return a p-value for each basis column's coefficient that is valid under `error_model`.

    The solution must have a positive rank and nonzero residuals. A p-value may be smaller than the
    uncalibrated p-value, so the caller uses their maximum.
    """
    tests = _CoefficientTests.from_solution(solution)
    sandwich = error_model.sandwich
    if sandwich and sandwich.clusters is not None:
        return compute_cluster_pvalues(solution.row_set, *tests, sandwich)
    if sandwich and sandwich.kind == "HAC":
        return _compute_long_run_pvalues(tests, sandwich.lags)
    f = tests.effects**2 / solution.residual_variance
    f = np.minimum(f, _compute_max_f_statistics(solution, tests, error_model))
    df = np.full(len(f), float(solution.df_resid))
    if error_model.groups is not None:
        df = _compute_random_intercept_df(solution, tests, error_model.groups)
    pvalues: Floats = compute_pvalue(f, 1.0, df)
    if error_model.needs_filter:
        # The filter is estimated under the null hypothesis, so it removes a large intercept or
        # trend as if it were a random walk. The long-run test estimates the filter from the full
        # model.
        long_run_pvalues = _compute_long_run_pvalues(tests, 0)
        pvalues = np.minimum(pvalues, long_run_pvalues / _LONG_RUN_ALPHA_FRACTION)
    return pvalues


def _compute_long_run_pvalues(tests: _CoefficientTests, lags: int) -> Floats:
    """Return the p-values that account for serial correlation, with `lags` for Newey-West."""
    Q = tests.basis.columns
    directions = tests.contrasts @ Q
    null_residuals = tests.residuals + tests.effects[:, None] * directions
    return np.exp(long_run_variance.compute_log_pvalues(directions, null_residuals, Q, lags))


def _compute_max_f_statistics(
    solution: Solution, tests: _CoefficientTests, error_model: ErrorModel
) -> Floats:
    """Return the upper limit on each coefficient's F, from the model without its column."""
    model, row_set = solution.model, solution.row_set
    problem = solution.problem.select_terms(np.sort(solution.term_indices))
    error_model = error_model.bind_problem(problem)
    # The variance may depend on the tested column, which only the full model contains.
    has_unequal_variances = error_model.detect_unequal_variances(
        row_set, tests.basis, tests.residuals[None]
    ).item()

    def calibrate_coefficient(index: int) -> float:
        contrast, effect = tests.contrasts[index], tests.effects[index]
        is_intercept = model.has_intercept and index == 0
        is_interaction = not is_intercept and (
            model.terms.column_terms[solution.basis_columns[index]] in model.terms.parents
        )
        direction = contrast @ tests.basis.columns
        partial_r2 = effect**2 / (effect**2 + model.rss)
        request = CalibrationRequests(
            *(np.array([value]) for value in (0, 0, partial_r2, 1, float(solution.df_resid)))
        )
        return error_model.calibrate_tests(
            replace(row_set, is_centred=False) if is_intercept else row_set,
            tests.basis._replace(columns=_remove_direction(tests.basis.columns, contrast)),
            (tests.residuals + effect * direction)[None],
            (direction[None], np.arange(2)),
            request,
            has_unequal_variances or is_interaction,
        ).item()

    # Each concurrent task stores a reduced basis.
    batches = split_range(model.rank, _MAX_CONCURRENT_ELEMENTS // tests.basis.columns.size)
    indices = range(model.rank)
    return np.concatenate(
        [map_parallel(calibrate_coefficient, indices[batch]) for batch in batches]
    )


def _remove_direction(Q: Floats, contrast: Floats) -> Floats:
    """Return an orthonormal basis (rank − 1, rows) of the complement of ``contrast @ Q`` in `Q`.

    A Householder reflection maps the unit vector `contrast` to the last axis.
    """
    householder_vector = contrast.copy()
    householder_vector[-1] += np.copysign(1.0, contrast[-1])
    reduced_basis = np.outer(
        householder_vector[:-1] / -abs(householder_vector[-1]), householder_vector @ Q
    )
    reduced_basis += Q[:-1]
    return reduced_basis


def _compute_random_intercept_df(
    solution: Solution, tests: _CoefficientTests, groups: Ints
) -> Floats:
    """Return each coefficient's Satterthwaite df, from the expected information of REML.

    The error covariance is parametrised as a multiple of its estimate V plus a multiple of ZZᵀ,
    where Z contains the group indicators. With the REML projection P, the information depends on
    ZᵀPZ = diag(ZᵀV⁻¹Z) − BᵀB, where B contains the products of the basis with the transformed Z.
    """
    transform, df_resid = solution.problem.transform, solution.df_resid
    assert transform is not None
    input_rows = transform.input_rows
    levels = FactorLevels(groups, int(groups.max()) + 1, input_rows)
    B = levels.sum_by_level(transform.apply_transpose(tests.basis.columns.copy()))
    constant = transform.transform_vectors(input_rows.sqrt_weights[None].copy())
    diagonal = levels.sum_by_level(transform.apply_transpose(constant))[0]
    fitted_diagonal = np.square(B).sum(axis=0)
    trace = (diagonal - fitted_diagonal).sum()
    squared_norm = diagonal @ (diagonal - 2 * fitted_diagonal) + np.square(B @ B.T).sum()
    information = max(
        squared_norm - trace**2 / df_resid, _MIN_RELATIVE_INFORMATION * (diagonal @ diagonal)
    )
    gradients = np.square(tests.contrasts @ B).sum(axis=1) - trace / df_resid
    return np.asarray(1 / (1 / df_resid + gradients**2 / information))
