"""The sums from which the search kernel scores the terms that are not in the model."""

from math import inf
from typing import Any

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.scores import ColumnSums, Scores
from partialf.kernels.search_state import CandidateArrays
from partialf.kernels.vectors import combine_rows
from partialf.linalg.factorization import CandidateTests
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem, check_term_width
from partialf.linalg.subspace import Subspace
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.candidates import NO_GROUPS, CandidateSums
from partialf.search.lookahead import predict_next_columns


class CandidateState:
    """‖x⊥‖² and xᵀr for every column x, where r is the residual of `model`.

    The constructor resets the fields of the kernel's `state` record that track pending updates.
    """

    def __init__(self, model: Model, state: Any) -> None:
        self._model = model
        self._coordinates = coordinates = model.coordinates
        check_term_width(model.terms.max_width)
        X, squares = coordinates.get_matrix_and_squares()
        self._candidates = CandidateSums(X, model.terms, squares, coordinates.tolerances)
        self._candidates.unshare_reference_norms()
        self._candidates.project_out(model.factorization.basis @ coordinates.columns)
        self._residual_products = np.zeros((1, X.column_count))
        state["additions_tested"] = state["drops_tested"] = False
        state["removed_count"] = 0
        state["applied_rank"] = model.rank
        state["has_all_axes"] = True
        state["relative_error"] = model.factorization.rounding_error
        state["recompute_rss_threshold"] = inf

    def build_arrays(self) -> CandidateArrays:
        """Return the sums and new workspace in the form that the kernel takes."""
        return CandidateArrays(
            self._candidates.sums,
            self._candidates.groups,
            self._candidates.allocate_workspace(),
            self._residual_products,
            self._coordinates.is_spanned,
            *_allocate_directions(self._model),
            np.empty(self._residual_products.shape),
        )

    def compute_cross_products(self, arrays: CandidateArrays, state: Any) -> None:
        """Run any pending pass over X, then any product that is large enough to parallelise."""
        self._coordinates.update_coordinates()
        matrix = self._coordinates.matrix
        out = arrays.direction_products[0]
        task_elements = get_block_sizes().task_elements
        state["has_all_axes"] = True
        state["has_cross_products"] = matrix.size > task_elements

        def multiply_block(columns: slice) -> None:
            combine_rows(arrays.direction, matrix, columns.start, out[columns])

        if state["has_cross_products"]:
            block_width = max(matrix.size // 8, task_elements) // len(matrix)
            map_parallel(multiply_block, split_range(len(out), block_width))

    def recheck_scores(self, scores: Scores, is_eligible: Flags) -> None:
        """Recompute by explicit projection the eligible `scores` that have `needs_recheck` set."""
        terms = (scores.needs_recheck & is_eligible).nonzero()[0]
        self._candidates.recheck_terms(scores, terms, self._test_terms)

    def _test_terms(self, terms: Ints) -> CandidateTests:
        columns = self._model.terms.get_columns(terms)
        starts = self._model.terms.get_bounds(terms)
        vectors = self._coordinates.compute_vectors(columns, starts)
        tolerances = self._coordinates.tolerances[columns]
        return self._model.factorization.test_candidates(vectors, tolerances, starts)

    def extend_subspace(
        self, term: int, scores: Scores, is_eligible: Flags, max_steps: int, min_f_statistic: float
    ) -> None:
        """Extend the coordinates by `term` and the columns from `predict_next_columns`."""
        subspace = self._coordinates
        assert isinstance(subspace, Subspace)
        terms = self._model.terms
        squared_norms = self._candidates.sums.residual_squared_norms
        if terms.all_single_column:
            effects = scores.effect[0]
        else:
            effects = self._residual_products[0] / np.sqrt(squared_norms)
            is_eligible = is_eligible[terms.column_terms]
        effects = np.where(is_eligible & (squared_norms > 0), effects, 0.0)
        subspace.extend_basis(
            predict_next_columns(subspace, self._model, effects, term, max_steps, min_f_statistic)
        )

    def append_terms(self, extended_problem: Problem, suffix: Problem) -> None:
        """Add the terms of `suffix`, the last terms of `extended_problem`, as candidates."""
        subspace = self._coordinates
        assert isinstance(subspace, Subspace)
        factorization = self._model.factorization
        subspace.append_columns(extended_problem.X, suffix.X)
        self._model.append_terms(extended_problem.terms)
        columns = slice(-suffix.X.column_count, None)
        candidates = CandidateSums(
            suffix.X, suffix.terms, subspace.squares[columns], subspace.tolerances[columns]
        )
        candidates.project_out(factorization.basis @ subspace.columns[:, columns])
        self._candidates.append_candidates(candidates, extended_problem.X, extended_problem.terms)
        new_products = factorization.residuals @ subspace.columns[:, columns]
        self._residual_products = np.hstack((self._residual_products, new_products))


def _allocate_directions(model: Model) -> tuple[Floats, Floats]:
    """Return buffers for the basis vectors of one dropped term, and for one further vector."""
    buffer = np.empty((model.terms.max_width + 1, model.factorization.Q.shape[1]))
    return buffer[1:], buffer[0]


def build_empty_arrays(model: Model) -> CandidateArrays:
    """Return the kernel argument for a search that only drops terms."""
    values = np.empty(0)
    flags = np.empty(0, np.bool_)
    matrix = np.empty((0, 0))
    sums = ColumnSums(values, values, values, values, flags)
    directions = _allocate_directions(model)
    return CandidateArrays(sums, NO_GROUPS, matrix, matrix, flags, *directions, matrix)
