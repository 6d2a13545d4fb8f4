"""A least-squares solution: a triangular summary and a model, with optional rows."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import batched
from math import fsum
from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.backends.scheduler import Scheduler
from partialf.kernels.compensated import compute_weighted_products, subtract_fitted_values
from partialf.kernels.inverse import solve_coefficients, unshift_inverse_factor
from partialf.linalg.absorption import compute_absorbed_leverage
from partialf.linalg.coordinates import TriangularCoordinates, compute_triangular_coordinates
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem, check_model_width
from partialf.linalg.retention import (
    Fingerprint,
    compute_fingerprint,
    create_view,
    should_copy_columns,
)
from partialf.linalg.summary import TriangularSummary
from partialf.matrix.design_matrix import DesignMatrix, concatenate_matrices
from partialf.matrix.terms import Terms
from partialf.matrix.transformed import transform_matrix
from partialf.runtime.sizes import TASKS_PER_PASS
from partialf.sources.rows import RowSet

# Refine the coefficients if collinearity or a near-perfect fit loses three significant digits.
_REFINEMENT_THRESHOLD = 1e3
_MAX_REFINEMENTS = 8


def fit_full_model(problem: Problem) -> Model:
    """Return the model that contains all terms of `problem`."""
    all_terms = np.arange(problem.terms.count)
    return Model(
        compute_triangular_coordinates(problem),
        problem.terms,
        problem.row_set.is_centred,
        all_terms,
    )


class RowStatistics(NamedTuple):
    """The scalar attributes of a `RowSet` that tests and information criteria require."""

    row_count: int
    n_obs: float
    absorbed_rank: int
    log_precision: float

    @classmethod
    def from_row_set(cls, row_set: RowSet) -> RowStatistics:
        return cls(row_set.size, row_set.n_obs, row_set.absorbed_rank, row_set.log_precision)


class Solution:
    """The least-squares fit of `model`, by default the model of all terms of `problem`.

    Coefficients, covariances and F-tests require only `summary`, `model` and `row_statistics`.
    Residuals, leverage and iterative refinement also require the rows, and access them through
    `problem`, which raises an error if they are absent. To construct a solution without rows, pass
    None as `problem`, with both `model` and `row_statistics`. If `problem` reads the caller's array
    in place, `fingerprint` detects its modification.
    """

    def __init__(
        self,
        problem: Problem | None,
        model: Model | None = None,
        row_statistics: RowStatistics | None = None,
        fingerprint: Fingerprint | None = None,
    ) -> None:
        self._problem = problem
        self._fingerprint = fingerprint
        self.model = model or fit_full_model(self.problem)
        self.row_statistics = row_statistics or RowStatistics.from_row_set(self.row_set)
        assert isinstance(self.model.coordinates, TriangularCoordinates)
        self.coordinates = self.model.coordinates
        _, n_obs, absorbed_rank, _ = self.row_statistics
        self.df_resid = n_obs - absorbed_rank - self.model.rank

    @classmethod
    def from_shared_problem(cls, problem: Problem) -> Solution:
        """Fit all terms of `problem`, whose columns the caller may modify later."""
        if should_copy_columns(problem):
            return cls(problem.copy_terms())
        model = fit_full_model(problem)
        return cls(create_view(problem), model, None, compute_fingerprint(problem.X))

    @property
    def summary(self) -> TriangularSummary:
        return self.coordinates.summary

    @property
    def has_rows(self) -> bool:
        return self._problem is not None

    def require_rows(self) -> Problem:
        """Return the problem that contains the rows, or raise ValueError if they were removed."""
        if self._problem is None:
            raise ValueError(
                "This attribute or method requires the rows of the training data, but a pickled "
                "or copied estimator contains none. Call the estimator's fit method again, or "
                "pickle its selection_ attribute instead."
            )
        return self._problem

    @property
    def problem(self) -> Problem:
        return self.require_rows()

    def verify_problem(self) -> Problem:
        """Return `problem` for reading its columns, or raise if the columns were modified."""
        if self._fingerprint:
            self._fingerprint.verify_values()
        return self.require_rows()

    @property
    def row_set(self) -> RowSet:
        return self.require_rows().row_set

    def copy_without_rows(self) -> Solution:
        """Return the same solution without the data of any individual row."""
        if not self.has_rows:
            return self
        summary = self.summary.shift_to_means() if self.model.has_intercept else self.summary
        coordinates = TriangularCoordinates(summary)
        model = Model(coordinates, self.model.terms, self.model.has_intercept, self.term_indices)
        return Solution(None, model, self.row_statistics)

    @cached_property
    def term_indices(self) -> Ints:
        """The indices of the model's terms, in order of entry."""
        return to_index_array(self.model.term_indices)

    @cached_property
    def basis_columns(self) -> Ints:
        """The linearly independent columns in factorisation order, including the intercept."""
        return self.model.basis_columns

    @cached_property
    def columns(self) -> Ints:
        """The model's columns, in the order of the coefficients after the intercept."""
        return self.model.terms.get_columns(self.term_indices)

    @cached_property
    def coef_indices(self) -> Ints:
        """The index of each basis column in the full coefficient vector."""
        offset = int(self.model.has_intercept) - 1
        return np.searchsorted(self.columns, self.basis_columns, side="right") + offset

    def scatter_to_coefficients(self, values: Floats) -> Floats:
        """Scatter `values` (rank,) to the full coefficient vector, with NaN for aliased columns."""
        result = np.full(len(self.columns) + self.model.has_intercept, np.nan)
        result[self.coef_indices] = values
        return result

    @property
    def _predictor_columns(self) -> Ints:
        """The basis columns without the intercept."""
        return self.basis_columns[int(self.model.has_intercept) :]

    @cached_property
    def covariance_factor(self) -> Floats:
        """A matrix T with (XᵀWX)⁻¹ = TᵀT, for the unshifted basis columns."""
        factorization = self.model.factorization
        if not self.model.has_intercept:
            return factorization.inverse.copy()
        T = np.empty((factorization.rank, factorization.rank))
        unshift_inverse_factor(factorization.T, self.coordinates.shifts[self._predictor_columns], T)
        return T

    @cached_property
    def _unrefined_estimates(self) -> Floats:
        """The unrefined coefficients and their variances divided by σ², of shape (2, rank)."""
        estimates = np.empty((2, self.model.rank))
        solve_coefficients(self.covariance_factor, self.model.effects, *estimates)
        if self.model.has_intercept:
            estimates[0, 0] += self.coordinates.response_shift
        return estimates

    @property
    def unscaled_stderr(self) -> Floats:
        """The standard errors of `coef`, divided by σ."""
        return np.sqrt(self._unrefined_estimates[1])

    @cached_property
    def needs_refinement(self) -> bool:
        """Whether `coef` requires iterative refinement, which reads the rows."""
        model = self.model
        if model.rank:
            tss = model.compute_total_squares(model.has_intercept)
            if model.rss * _REFINEMENT_THRESHOLD < tss:
                return True
        return model.factorization.max_inflation > _REFINEMENT_THRESHOLD

    @cached_property
    def _extended_coef(self) -> Floats:
        """`coef` in double-double precision, with shape (2, rank): high and low components."""
        coef = np.array([self._unrefined_estimates[0], np.zeros(self.model.rank)])
        return self._refine_coefficients(coef) if self.needs_refinement else coef

    def _refine_coefficients(self, coef: Floats) -> Floats:
        """Iteratively refine `coef` (2, rank), with residuals in double-double precision."""
        T = self.covariance_factor

        def compute_gradient(rows: slice) -> Floats:
            tile, residuals = self._compute_tile_residuals(coef, rows)
            gradient = np.empty((2, len(tile)))
            compute_weighted_products(tile, self.row_set.weights[rows], residuals, gradient)
            return gradient

        previous_squared_norm = np.inf
        for _ in range(_MAX_REFINEMENTS):
            partial_sums = np.concatenate(self._map_row_ranges(compute_gradient))
            effects = T @ [fsum(summands) for summands in partial_sums.T]
            squared_norm = float(effects @ effects)
            if not squared_norm < previous_squared_norm / 4:
                break
            previous_squared_norm = squared_norm
            correction = effects @ T
            low_component = coef[1] + correction
            high_component = coef[0] + low_component
            coef = np.array([high_component, low_component - (high_component - coef[0])])
            if (np.abs(correction) <= 1e-12 * np.abs(high_component)).all():
                break
        return coef

    def _split_rows(self) -> tuple[Scheduler, list[slice]]:
        """Return the scheduler and the row ranges of a pass, after `verify_problem`."""
        X = self.verify_problem().X
        # The tiles of a remote source are large, and each has several temporary copies.
        return X.scheduler, X.scheduler.split_rows(self.model.rank * (4 if X.cost.is_remote else 1))

    def _map_row_ranges[Result](self, function: Callable[[slice], Result]) -> list[Result]:
        scheduler, row_ranges = self._split_rows()
        return scheduler.map_blocks(function, row_ranges)

    def _compute_tile_residuals(self, coef: Floats, rows: slice) -> tuple[Floats, Floats]:
        """Return the basis columns (rank, rows) and the double-double residuals (2, rows)."""
        problem = self.problem
        tile = problem.X.read_columns(self._predictor_columns, rows)
        if self.model.has_intercept:
            tile = np.concatenate((np.ones((1, tile.shape[1])), tile))
        residuals = np.zeros((2, tile.shape[1]))
        residuals[0] = problem.y[0, rows]
        subtract_fitted_values(tile, coef, residuals)
        return tile, residuals

    @property
    def coef(self) -> Floats:
        """The coefficients of the basis columns, with shape (rank,)."""
        return self._extended_coef[0] if self.needs_refinement else self._unrefined_estimates[0]

    @cached_property
    def residuals(self) -> Floats:
        """The response minus the fitted values, unweighted."""
        coef = self._extended_coef
        return np.concatenate(
            self._map_row_ranges(lambda rows: self._compute_tile_residuals(coef, rows)[1].sum(0))
        )

    @property
    def residual_variance(self) -> float:
        return self.model.rss / self.df_resid

    def compute_basis_tile(self, tile: Floats) -> Floats:
        """Return unweighted Qᵀ (rank, rows) for a raw `tile` of the non-constant basis columns."""
        T = self.model.factorization.inverse
        shifted_tile = tile - self.coordinates.shifts[self._predictor_columns, None]
        if self.model.has_intercept:
            return T[:, 1:] @ shifted_tile + T[:, :1]
        return T @ shifted_tile

    def predict_at_shifts(self) -> float:
        """Return the fitted value at the column shifts, which are the anchor row's values."""
        if not self.model.has_intercept:
            return 0.0
        tile = np.append(1.0, self.coordinates.shifts[self._predictor_columns])[:, None]
        response = self.coordinates.response_shift
        residuals = np.array([[response], [0.0]])
        subtract_fitted_values(np.ascontiguousarray(tile), self._extended_coef, residuals)
        return float(response - residuals.sum())

    def map_basis_tiles[Result](self, function: Callable[[slice, Floats], Result]) -> list[Result]:
        """Return all results of `iter_basis_tiles`."""
        return list(self.iter_basis_tiles(function))

    def iter_basis_tiles[Result](
        self, function: Callable[[slice, Floats], Result]
    ) -> Iterator[Result]:
        """Yield ``function(rows, basis_tile)`` for each row range and its unweighted Qᵀ, in order.

        Only a bounded number of results exists at a time, unless the caller stores them.
        """
        scheduler, row_ranges = self._split_rows()
        X = self.problem.X

        def process_rows(rows: slice) -> Result:
            return function(
                rows, self.compute_basis_tile(X.read_columns(self._predictor_columns, rows))
            )

        group_size = 1 if X.cost.is_remote else TASKS_PER_PASS
        for group in batched(row_ranges, group_size, strict=False):
            yield from scheduler.map_blocks(process_rows, group)

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix, per observation, including absorbed factors."""
        squared_norms = np.concatenate(
            self.map_basis_tiles(lambda _, tile: np.square(tile).sum(axis=0))
        )
        return np.asarray(
            squared_norms * self.row_set.weights / self.row_set.counts
            + compute_absorbed_leverage(self.problem)
        )

    def drop_terms(self, terms: list[int]) -> Solution:
        """Return the solution without `terms`."""
        # Refactorise if a column may become estimable, so that the basis remains in column order.
        if len(self.model.aliased_columns):
            remaining_terms = to_index_array(
                term for term in self.model.term_indices if term not in terms
            )
            model = Model(
                self.coordinates, self.model.terms, self.model.has_intercept, remaining_terms
            )
        else:
            model = self.model.copy()
            for term in terms:
                model.drop_term(term)
        return Solution(self._problem, model, self.row_statistics, self._fingerprint)

    def append_columns(self, columns: Floats, epsilon: Floats, terms: Terms) -> Solution:
        """Return the solution with additional `terms`, taking ownership of their raw `columns`."""
        original_problem = self.verify_problem()
        check_model_width(original_problem.X.column_count + len(columns))
        problem = _extend_problem(original_problem, columns, epsilon, terms)
        new_terms = range(original_problem.terms.count, problem.terms.count)
        summary = self.summary.append_columns(
            original_problem.X, original_problem.y[0], columns, epsilon
        )
        if summary is None:
            model_terms = to_index_array([*self.model.term_indices, *new_terms])
            coordinates = compute_triangular_coordinates(problem)
            model = Model(coordinates, problem.terms, self.model.has_intercept, model_terms)
        else:
            model = self.model.copy()
            model.coordinates = TriangularCoordinates(summary)
            model.append_terms(problem.terms)
            for term in new_terms:
                model.add_term(term)
        return Solution(problem, model, None, self._fingerprint)

    def append_untransformed_columns(
        self, columns: Floats, epsilon: Floats, terms: Terms
    ) -> Solution:
        """Apply the problem's row transform, if any, to `columns`, then call `append_columns`."""
        untransformed_problem = self.problem.untransformed
        transform = self.problem.transform
        if not (untransformed_problem and transform):
            return self.append_columns(columns, epsilon, terms)
        matrix = DesignMatrix.from_copy(columns, untransformed_problem.row_set, epsilon)
        transformed_matrix = transform_matrix(matrix, transform)
        extended_solution = self.append_columns(
            transformed_matrix.read_columns(np.arange(len(columns))),
            transformed_matrix.epsilon,
            terms,
        )
        untransformed_problem = _extend_problem(untransformed_problem, columns, epsilon, terms)
        return Solution(
            extended_solution.problem._replace(untransformed=untransformed_problem),
            extended_solution.model,
            None,
            self._fingerprint,
        )


def _extend_problem(problem: Problem, columns: Floats, epsilon: Floats, terms: Terms) -> Problem:
    X = concatenate_matrices([problem.X, DesignMatrix.from_copy(columns, problem.row_set, epsilon)])
    return problem._replace(X=X, terms=problem.terms.append_terms(terms))
