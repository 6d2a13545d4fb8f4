"""The parameters that prediction requires, which contain no training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats
from partialf.inference.solution import Solution
from partialf.linalg.absorption import FactorAbsorber
from partialf.linalg.problem import Problem


class AliasingConstraints(NamedTuple):
    """Linear constraints ``matrix @ (x − centre) = 0`` that every training row satisfies.

    The prediction is not estimable for a row that violates a constraint, such as a row with an
    unobserved combination of two factor levels.
    """

    matrix: Floats
    """The coefficients of the constraints, of shape (constraints, columns)."""
    tolerances: Floats
    """The tolerance of each constraint: its largest training residual, with a safety factor."""
    column_scales: Floats
    """The root mean square of each column about its centre, with 0 replaced by 1."""

    def find_violations(self, centred_values: Floats) -> Flags:
        """Return the violation mask (constraints, rows) of `centred_values` (columns, rows)."""
        magnitudes = np.abs(centred_values / self.column_scales[:, None]).max(axis=0, initial=1)
        return np.asarray(
            np.abs(self.matrix @ centred_values) > self.tolerances[:, None] * magnitudes
        )

    def project_rows(self, centred_values: Floats) -> Floats:
        """Project `centred_values` (columns, rows) onto the constraints, in column-scale units."""
        scaled_matrix = self.matrix * self.column_scales
        norms = np.linalg.norm(scaled_matrix, axis=1, keepdims=True)
        correction = np.linalg.pinv(scaled_matrix / norms) @ (self.matrix @ centred_values / norms)
        return np.asarray(centred_values - self.column_scales[:, None] * correction)


class LinearPredictor(NamedTuple):
    """The prediction ``mean_response + slopes @ (x − centre)``, over all columns of a model.

    Its variance divided by σ² is ``‖variance_offset + variance_factor @ (x − centre)‖²``. With an
    intercept, `centre` is the column means, which avoids cancellation. Without an intercept,
    `centre` is zero.
    """

    centre: Floats
    mean_response: float
    slopes: Floats
    variance_offset: Floats
    variance_factor: Floats
    constraints: AliasingConstraints | None

    @property
    def projected_coefficients(self) -> Floats:
        """The slopes that are equivalent to first projecting each row onto the constraints."""
        if self.constraints is None:
            return self.slopes
        return self.slopes @ self.constraints.project_rows(np.eye(len(self.slopes)))

    @classmethod
    def from_solution(cls, solution: Solution) -> LinearPredictor:
        model = solution.model
        start = int(model.has_intercept)
        estimable_indices = solution.coef_indices[start:] - start
        column_count = len(solution.columns)
        centre = shifts = solution.coordinates.shifts[solution.columns]
        if model.has_intercept:
            centre = shifts + solution.coordinates.shifted_means[solution.columns]
        slopes = np.zeros(column_count)
        slopes[estimable_indices] = solution.coef[start:]
        variance_factor = np.zeros((model.rank, column_count))
        variance_factor[start:, estimable_indices] = model.factorization.inverse[start:, start:]
        variance_offset = np.zeros(model.rank)
        variance_offset[:start] = model.factorization.inverse.diagonal()[:start]
        mean_response = solution.predict_at_shifts() + float(slopes @ (centre - shifts))
        constraints = None
        if len(model.aliased_columns):
            constraints = _compute_constraints(solution, centre, variance_factor[start:])
        return cls(centre, mean_response, slopes, variance_offset, variance_factor, constraints)

    def append_absorbed_factors(
        self, untransformed_problem: Problem, absorber: FactorAbsorber, first_levels: Sequence[int]
    ) -> LinearPredictor:
        """Return the predictor extended by the indicator columns of the absorbed factors.

        `untransformed_problem` is the problem before absorption, and `first_levels` contains each
        factor's first level that has an indicator. The result has no variance information.
        """
        row_set = untransformed_problem.row_set
        backend = untransformed_problem.X.backend
        total_weight = row_set.constant_norm**2
        moments = backend.compute_moments(row_set.unit_constant[None])
        means = moments.shifts + moments.cross_products[0] / row_set.constant_norm
        mean_response = float(untransformed_problem.y[0] @ (row_set.weights / total_weight))

        # Row 0 contains the slopes, and each further row contains one constraint.
        combinations = self.slopes[None]
        tolerances = np.empty(0)
        column_scales = np.ones(len(self.slopes))
        if self.constraints:
            constraint_matrix, tolerances, column_scales = self.constraints
            combinations = np.vstack((combinations, constraint_matrix))
        residuals = -backend.combine_columns(combinations, means)
        residuals[0] += untransformed_problem.y[0] - mean_response
        effects = absorber.compute_effects(residuals * row_set.sqrt_weights)
        if dependency := absorber.find_level_dependency():
            effects = [np.vstack(pair) for pair in zip(effects, dependency, strict=True)]
            combinations = np.vstack((combinations, np.zeros(len(self.slopes))))
            tolerances = np.append(tolerances, 0.0)
        contrasts = np.hstack(
            [
                level_effects[:, 1:] - level_effects[:, :1] if first_level else level_effects
                for level_effects, first_level in zip(effects, first_levels, strict=True)
            ]
        )
        level_proportions = [
            factor.total_weights[first_level:] / total_weight
            for factor, first_level in zip(absorber.factors, first_levels, strict=True)
        ]
        combinations = np.hstack((combinations, contrasts))
        constraints = None
        if len(tolerances):
            constraints = AliasingConstraints(
                combinations[1:],
                tolerances + 1e-7 * np.abs(contrasts[1:]).max(axis=1),
                np.append(column_scales, np.ones(contrasts.shape[1])),
            )
        centre = np.concatenate((means, *level_proportions))
        return _create_point_predictor(centre, mean_response, combinations[0], constraints)


def _create_point_predictor(
    centre: Floats, mean_response: float, slopes: Floats, constraints: AliasingConstraints | None
) -> LinearPredictor:
    """Return a predictor without variance information."""
    variance_factor = np.empty((0, len(slopes)))
    return LinearPredictor(centre, mean_response, slopes, np.empty(0), variance_factor, constraints)


def _compute_constraints(
    solution: Solution, centre: Floats, variance_factor: Floats
) -> AliasingConstraints:
    """Express each aliased column as a linear combination of the basis columns."""
    model = solution.model
    X = solution.verify_problem().X
    constant_norm = solution.row_set.constant_norm
    start = int(model.has_intercept)
    columns = solution.columns
    vectors = solution.coordinates.get_vectors(columns)[:, start:]
    aliased_indices = columns.searchsorted(model.aliased_columns)
    basis = model.factorization.basis[start:, start:]
    matrix = -(vectors[aliased_indices, : basis.shape[1]] @ basis.T) @ variance_factor
    matrix[np.arange(len(aliased_indices)), aliased_indices] = 1.0
    norms = np.linalg.norm(vectors, axis=1)
    tolerances = solution.coordinates.tolerances[columns]
    column_scales = np.where(norms > tolerances, norms / constant_norm, 1.0)

    def compute_max_residuals(rows: slice) -> Floats:
        return np.abs(matrix @ (X.read_columns(columns, rows) - centre[:, None])).max(axis=1)

    row_ranges = X.scheduler.split_rows(len(columns))
    max_residuals = np.max(X.scheduler.map_blocks(compute_max_residuals, row_ranges), axis=0)
    rounding_error = np.abs(matrix) @ (tolerances / constant_norm)
    # New rows may have been rounded to float32, even if the training rows were not.
    magnitudes = np.minimum(np.abs(centre) + column_scales, 1e3 * column_scales)
    float32_error = np.finfo(np.float32).eps * np.abs(matrix) @ magnitudes
    return AliasingConstraints(
        matrix, 10 * (max_residuals + rounding_error + float32_error), column_scales
    )
