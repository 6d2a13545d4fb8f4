"""A subset of a problem's terms, with a QR factorisation updated by each addition and removal."""

from copy import copy
from typing import NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Flags, Floats, Ints
from partialf.kernels import model as kernels
from partialf.kernels.drop_tests import score_drops
from partialf.kernels.model import (
    ALIASED_COUNT,
    INTERCEPT,
    RANK,
    TERM_COUNT,
    ColumnArrays,
    ModelTerms,
)
from partialf.kernels.qr_updates import QR, FittedResponses, compute_rounding_error
from partialf.kernels.scores import Scores
from partialf.linalg.coordinates import Coordinates, TriangularCoordinates
from partialf.linalg.factorization import Factorization
from partialf.linalg.summary import TriangularSummary
from partialf.matrix.terms import Terms
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes

# Initial column capacity of a model that will grow, so that short searches never reallocate.
_MIN_CAPACITY = 34


class DropTests(NamedTuple):
    """For each model term in index order, √(increase in RSS) and the df of dropping it."""

    terms: Ints
    effect: Floats
    df: Ints


def allocate_scores(response_count: int, term_count: int) -> Scores:
    """Return uninitialised `Scores` whose numeric fields share one buffer."""
    buffer = np.empty((2 * response_count + 3, term_count))
    effect = buffer[:response_count]
    rss = buffer[response_count:-3]
    df = buffer[-3].view(np.int64)
    return Scores(effect, rss, df, buffer[-2], buffer[-1], np.empty(term_count, np.bool_))


class Model:
    """The least-squares fit of a subset of `terms`, computed from `coordinates`.

    `initial_terms` are added in order. With `allows_additions=False`, the model may omit Q and R,
    which makes dropping terms faster.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        terms: Terms,
        intercept: bool,
        initial_terms: Ints = NO_INDICES,
        allows_additions: bool = True,
    ) -> None:
        self.coordinates = coordinates
        self.terms = terms
        self.has_intercept = intercept
        self._counts = np.zeros(3, np.int64)
        self._term_indices = np.zeros(terms.count, np.int64)
        self._basis_columns = np.array([INTERCEPT])
        self._has_aliased_dependents = np.zeros(terms.count, np.bool_)
        self._basis_positions = np.zeros(len(coordinates.tolerances), np.int64)
        self._solution: Floats | None = None
        summary = coordinates.summary if isinstance(coordinates, TriangularCoordinates) else None
        if summary and len(initial_terms) == terms.count and self._can_reuse_factor(summary):
            self._reuse_factor(summary, allows_additions)
            self._set_terms(initial_terms)
            return
        columns = terms.get_columns(initial_terms)
        capacity = max(len(columns) + 2, _MIN_CAPACITY if allows_additions else 0)
        self.factorization = Factorization(
            coordinates.response[None].copy(),
            coordinates.response_tolerance,
            min(capacity, coordinates.dimension + 1),
        )
        if intercept:
            self.factorization.add_constant(coordinates.constant, coordinates.constant_norm)
        self.factorization.update_residuals(0)
        self._counts[RANK] = self.factorization.rank
        if summary and len(columns) > get_block_sizes().max_gram_columns // 4:
            self._add_columns_householder(columns)
            self._set_terms(initial_terms)
            return
        for term in initial_terms.tolist():
            self.add_term(term)

    def _can_reuse_factor(self, summary: TriangularSummary) -> bool:
        """Return whether `summary` is a Cholesky factor of the full model without aliasing."""
        R, inverse, tolerances, _, response_index = summary
        if inverse is None or response_index != len(R) - 1 or not self.has_intercept:
            return False
        return not compute_rounding_error(inverse, tolerances, 0, response_index) >= 1

    def _reuse_factor(self, summary: TriangularSummary, allows_additions: bool) -> None:
        assert summary.inverse is not None
        self.factorization = Factorization.from_triangle(
            summary.R, summary.inverse, summary.tolerances, allows_additions
        )
        self._basis_columns = np.arange(INTERCEPT, summary.response_index)
        self._basis_positions = self._basis_columns[2:].copy()
        self._counts[RANK] = self.factorization.rank

    def _add_columns_householder(self, columns: Ints) -> None:
        factorization = self.factorization
        dimension = self.coordinates.dimension
        factorization.resize_arrays(dimension + 1)
        factorization.Q[:dimension] = np.eye(dimension)
        if self.has_intercept:  # Householder QR may have negated the constant's basis vector.
            factorization.Q[0, 0] = np.sign(self.coordinates.constant_norm)
        vectors = self.coordinates.get_vectors(columns)
        vectors[:, 0] *= factorization.Q[0, 0]
        qr, _, model_terms, column_arrays = self.arrays
        batch_size = 8 * get_block_sizes().operations_between_pauses // dimension**2
        for batch in split_range(len(columns), batch_size):
            kernels.add_columns_householder(
                qr, model_terms, column_arrays, columns, vectors, batch.start, batch.stop
            )
        self.sync_rank()
        factorization.update_residuals(int(self.has_intercept))
        self._solution = None

    def _set_terms(self, term_indices: Ints) -> None:
        self._term_indices[: len(term_indices)] = term_indices
        self._counts[TERM_COUNT] = len(term_indices)

    @property
    def arrays(self) -> tuple[QR, FittedResponses, ModelTerms, ColumnArrays]:
        """The state as kernel arguments. Call `sync_rank` after a kernel modifies the QR."""
        factorization = self.factorization
        capacity = len(factorization.T)
        if len(self._basis_columns) < capacity:
            self._basis_columns = np.resize(self._basis_columns, capacity)
        solution = self._solution
        is_stale = solution is None or solution.shape[1] != capacity
        if solution is None or is_stale:
            solution = self._solution = np.zeros((3, capacity))
        qr = factorization.qr
        responses = factorization.fitted_responses
        model_terms = ModelTerms(
            self._counts,
            self._term_indices,
            self._basis_columns,
            self._basis_positions,
            self._has_aliased_dependents,
            solution,
            np.empty(factorization.Q.shape[1]),
        )
        if is_stale:
            kernels.solve_model(qr, responses, model_terms)
        column_arrays = ColumnArrays(
            self.coordinates.matrix,
            self.coordinates.constant,
            self.coordinates.tolerances,
            self.terms.starts,
            self.terms.column_terms,
        )
        return qr, responses, model_terms, column_arrays

    def sync_rank(self) -> None:
        """Copy the rank that a kernel stored in `arrays` to the factorisation."""
        self.factorization.rank = self._counts.item(RANK)

    def append_terms(self, terms: Terms) -> None:
        """Replace `self.terms` by `terms`, which extends it with columns of `coordinates`."""
        self.terms = terms
        self._term_indices = np.resize(self._term_indices, terms.count)
        self._has_aliased_dependents = np.resize(self._has_aliased_dependents, terms.count)
        self._basis_positions = np.resize(self._basis_positions, len(self.coordinates.tolerances))

    @property
    def term_indices(self) -> list[int]:
        """The indices of the model's terms, in order of entry."""
        return list(self._term_indices[: self._counts[TERM_COUNT]].tolist())

    @property
    def basis_columns(self) -> Ints:
        """The linearly independent columns in factorisation order, including `INTERCEPT`."""
        return self._basis_columns[: self.rank].copy()

    @property
    def aliased_columns(self) -> Ints:
        """The model's columns that are linear combinations of the basis columns."""
        if not self._counts[ALIASED_COUNT]:
            return NO_INDICES
        columns = self.terms.get_columns(self._term_indices[: self._counts[TERM_COUNT]])
        return np.asarray(columns[self._basis_positions[columns] < 0])

    @property
    def rank(self) -> int:
        return self.factorization.rank

    @property
    def effects(self) -> Floats:
        """Qᵀy, with shape (rank,)."""
        return self.factorization.effects[0, : self.factorization.rank]

    @property
    def tolerance(self) -> float:
        """The norm below which a residual, or an effect in a perfect fit, is rounding error."""
        return self.factorization.residual_tolerances.item()

    @property
    def rss(self) -> float:
        """The residual sum of squares, which is exactly 0 for a perfect fit."""
        norm = self.factorization.norms.item()
        return norm * norm if norm > self.tolerance else 0.0

    @property
    def has_constant(self) -> bool:
        """Whether the model has an intercept, or columns that span the constant."""
        if self.has_intercept:
            return True
        qr, _, model_terms, column_arrays = self.arrays
        return kernels.spans_constant(qr, model_terms, column_arrays, np.empty(self.rank))

    def compute_total_squares(self, about_mean: bool) -> float:
        return self.coordinates.compute_total_squares(about_mean)

    def copy(self) -> Model:
        """Return a model with independent state that shares `coordinates` and `terms`."""
        model = copy(self)
        model.factorization = self.factorization.copy()
        model._counts = self._counts.copy()
        model._term_indices = self._term_indices.copy()
        model._basis_columns = self._basis_columns.copy()
        model._basis_positions = self._basis_positions.copy()
        model._has_aliased_dependents = self._has_aliased_dependents.copy()
        model._solution = None
        return model

    def reserve_term(self, term: int) -> None:
        """Ensure that the factorisation has capacity for the columns of `term`."""
        start, stop = self.terms.get_column_range(term)
        self.factorization.reserve_capacity(stop - start, self.coordinates.dimension)

    def add_term(self, term: int) -> None:
        self.reserve_term(term)
        kernels.add_term(*self.arrays, term)
        self.sync_rank()

    def drop_term(self, term: int) -> tuple[float, int]:
        """Remove `term`, and return the increase in RSS and the decrease in rank."""
        start, stop = self.terms.get_column_range(term)
        previous_rank = self.rank
        removed_vectors = np.empty((stop - start, self.factorization.Q.shape[1]))
        rss_increase, _ = kernels.drop_term(*self.arrays, term, removed_vectors)
        self.sync_rank()
        return rss_increase, previous_rank - self.rank

    def test_drops(self) -> DropTests:
        """Test dropping each term of the model separately."""
        term_mask: Flags = np.ones(self.terms.count, np.bool_)
        scores = allocate_scores(1, self.terms.count)
        terms = np.sort(self._term_indices[: self._counts[TERM_COUNT]])
        score_drops(*self.arrays, term_mask, scores)
        return DropTests(terms, scores.effect[0, terms], scores.df[terms])
