"""The filter for complete columns against responses with missing values.

A response's residual is zero in the rows D where the response is missing, so one product computes
xᵀr. Deleting D reduces ‖x⊥‖² by at most Σ_D x⊥² / λ, where λ is the smallest eigenvalue of the Gram
matrix of the covariates' basis on the other rows. A second product computes Σ_D x⊥².
"""

import numpy as np

from partialf.arrays import Ints
from partialf.backends.device import multiply_rows
from partialf.backends.filtering import COMPARISON_ERROR, select_large_values
from partialf.backends.float32 import bound_product_error
from partialf.inference.calibration import ProjectionBasis
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.candidates import get_product_width
from partialf.screening.collectors import FilteredPairs, FilteringCollector
from partialf.screening.filters.base import PairFilter

# With a smaller λ, or a smaller remaining fraction of ‖x⊥‖², every pair is retained.
_MIN_FRACTION = 0.01
_MAX_RETAINED_PAIRS = 2**24


class IneffectiveFilterError(Exception):
    """The bound excludes too few pairs to offset the cost of storing the retained pairs."""


class MissingResponseFilter(PairFilter):
    """Bounds the correlations of single columns. `model` is fitted to imputed responses."""

    def __init__(self, problem: Problem, model: Factorization) -> None:
        self.problem = problem
        self.response_count = len(problem.y)
        self.response_batch_size = get_block_sizes().response_batch_size
        self.is_bounded_term = np.zeros(problem.terms.count, np.bool_)
        """Whether the bound applies to each term. Set by `filter_pairs`."""
        row_set, Q, is_observed = problem.row_set, model.basis, ~np.isnan(problem.y)
        outer_products = (Q[:, None] * Q).reshape(-1, row_set.size)
        grams = (is_observed @ outer_products.T).reshape(len(problem.y), model.rank, model.rank)
        min_eigenvalues = np.linalg.eigvalsh(grams).min(axis=1, initial=1.0)
        grams[min_eigenvalues < _MIN_FRACTION] = np.eye(model.rank)
        products = (model.residuals * is_observed @ Q.T)[..., None]
        residuals = (model.residuals - np.linalg.solve(grams, products)[..., 0] @ Q) * is_observed
        norms = np.linalg.norm(residuals, axis=1)
        df_resid = is_observed @ row_set.counts - model.rank - 1
        self._has_bound = (min_eigenvalues >= _MIN_FRACTION) & (df_resid > 0)
        self._has_bound &= norms > 1e-3 * model.norms + 1e3 * model.residual_tolerances
        self._df_resid = np.where(self._has_bound, df_resid, 1)
        residuals /= np.where(self._has_bound, norms, np.inf)[:, None]
        self._basis = ProjectionBasis(Q)
        self._unit_residuals = residuals.astype(np.float32)
        self._is_missing = (~is_observed).astype(np.float32)
        self._error_bound = bound_product_error(row_set.size, np.dtype(np.float32)) + 1e-6
        amplifications = (1 + self._error_bound) / min_eigenvalues.clip(_MIN_FRACTION)
        self._deletion_amplifications = amplifications.astype(np.float32)

    def split_terms(self, has_windows: bool) -> list[Ints]:
        terms, candidates = self.problem.terms, self.problem.candidates
        width = get_product_width(self.problem, min(self.response_count, self.response_batch_size))
        return terms.split_batches(candidates[terms.is_simple[candidates]], width)

    def check_pair_count(self, collector: FilteringCollector, count: int) -> None:
        if count > _MAX_RETAINED_PAIRS:
            raise IneffectiveFilterError

    def filter_block(
        self, terms: Ints, responses: Ints | slice, collector: FilteringCollector
    ) -> FilteredPairs:
        X, row_set, columns = self.problem.X, self.problem.row_set, self.problem.terms.starts[terms]
        values = X.read_columns(columns)
        raw_squares = np.vecdot(values * row_set.weights, values)
        vectors = self._basis.project_out(
            row_set.whiten_columns(values, row_set.get_shifts(values))
        )
        squares = np.vecdot(vectors, vectors)
        # The comparison is False for a column with missing values.
        is_bounded_term = (
            squares > raw_squares * np.maximum(1e3 * X.get_epsilon(columns), 1e-8) ** 2
        )
        self.is_bounded_term[terms] = is_bounded_term
        tile = (vectors[is_bounded_term] / np.sqrt(squares[is_bounded_term, None])).astype(
            np.float32
        )
        upper_bounds = (
            np.abs(multiply_rows(tile, self._unit_residuals[responses])) + self._error_bound
        )
        deleted_squares = multiply_rows(np.square(tile), self._is_missing[responses])
        deleted_squares *= self._deletion_amplifications[responses]
        remaining_squares = 1 - self._error_bound - deleted_squares
        upper_bounds /= np.sqrt(remaining_squares)
        upper_bounds[(remaining_squares < _MIN_FRACTION) | ~self._has_bound[responses]] = np.inf
        thresholds = collector.get_thresholds(1, self._df_resid[responses])
        rows, columns, values = select_large_values(upper_bounds, thresholds - COMPARISON_ERROR)
        return FilteredPairs(terms[is_bounded_term][rows], columns, np.ones_like(rows), values)
