"""The updatable QR factorisation that underlies all models and tests."""

from copy import copy
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from partialf.arrays import Flags, Floats, Ints, pad_matrix
from partialf.kernels import qr_updates
from partialf.kernels.inverse import compute_max_variance_inflation
from partialf.kernels.scores import BaselineFit
from partialf.linalg.problem import MAX_COLUMNS, check_model_width
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes

# The initial column capacity. Allocating it is faster than two reallocations.
_MIN_CAPACITY = 32


class CandidateTests(NamedTuple):
    """The result of adding each term separately. See `qr_updates.score_terms_by_projection`."""

    is_independent: Flags
    df: Ints
    rank: Ints
    residual_norm: Floats
    relative_error: Floats
    effect: Floats
    rss: Floats


def invert_triangle(R: Floats) -> Floats:
    """Return the transposed inverse of the upper triangular, C-ordered `R`, in C order."""
    return np.ascontiguousarray(lapack.dtrtri(R.T, lower=1)[0])


class Factorization:
    """The resizable arrays of `qr_updates.QR` and `qr_updates.FittedResponses`.

    The vectors may be whitened columns, or their coordinates in any orthonormal basis.
    """

    def __init__(self, responses: Floats, tolerances: Floats, capacity: int) -> None:
        """Allocate an empty model of `capacity` columns, which takes ownership of `responses`."""
        self.rank = 0
        self.Q = np.zeros((capacity, responses.shape[1]))
        self.R, self.T = np.zeros((capacity, capacity)), np.zeros((capacity, capacity))
        self.tolerances = np.zeros(capacity)
        self._set_responses(responses, tolerances)

    def _set_responses(self, responses: Floats, tolerances: Floats) -> None:
        self.residuals, self.response_tolerances = responses, tolerances
        self.effects = np.zeros((len(responses), len(self.T)))
        self.norms, self.residual_tolerances = np.zeros(len(responses)), np.zeros(len(responses))

    @classmethod
    def from_triangle(
        cls, triangle: Floats, inverse: Floats, tolerances: Floats, with_basis: bool
    ) -> Factorization:
        """Return the fit of the last column of `triangle` on all other columns.

        `triangle` must be well-conditioned. If `with_basis` is false, only T is stored: removing a
        column then costs a third as much, and columns cannot be added.
        """
        self = cls.__new__(cls)
        rank = len(triangle) - 1
        self.rank = rank
        self.T = inverse.copy()
        self.tolerances = tolerances.copy()
        self.R = self.Q = np.zeros((rank + 1, rank + 1 if with_basis else 0))
        if with_basis:
            self.R = triangle.copy()
            self.Q.ravel()[:: rank + 2] = 1.0
        # The last row of the triangle has only the response's residual.
        self.residuals, self.response_tolerances = self.R[rank:].copy(), tolerances[rank:]
        self.effects, self.norms = triangle[None, :, rank].copy(), triangle[rank, rank:].copy()
        effects = self.effects[0, :rank]
        tolerance = tolerances.item(rank)
        self.residual_tolerances = np.array(
            [qr_updates.compute_residual_tolerance(self.qr, effects, self.norms.item(), tolerance)]
        )
        return self

    @property
    def qr(self) -> qr_updates.QR:
        return qr_updates.QR(self.Q, self.R, self.T, self.tolerances, np.empty(len(self.T)))

    @property
    def fitted_responses(self) -> qr_updates.FittedResponses:
        return qr_updates.FittedResponses(
            self.residuals,
            self.effects,
            self.response_tolerances,
            self.norms,
            self.residual_tolerances,
        )

    @property
    def baseline(self) -> BaselineFit:
        return self.norms, self.residual_tolerances, self.rounding_error

    @property
    def basis(self) -> Floats:
        return self.Q[: self.rank]

    @property
    def inverse(self) -> Floats:
        return self.T[: self.rank, : self.rank]

    @property
    def is_perfect_fit(self) -> Flags:
        """A mask of the responses that lie in the span of the model."""
        return self.norms <= self.residual_tolerances

    @property
    def max_inflation(self) -> float:
        """The largest variance inflation of a column."""
        return compute_max_variance_inflation(self.R, self.T, self.rank)

    @property
    def rounding_error(self) -> float:
        """A bound on the relative rounding error in any direction of the model."""
        return qr_updates.compute_rounding_error(self.T, self.tolerances, 0, self.rank)

    def copy(self, responses: Ints | slice = slice(None), extra_capacity: int = 0) -> Factorization:
        """Return an independent copy for `responses`, with `extra_capacity` unused columns."""
        result = copy(self)
        result.residuals, result.effects = self.residuals[responses], self.effects[responses]
        result.norms = self.norms[responses].copy()
        result.residual_tolerances = self.residual_tolerances[responses].copy()
        result.response_tolerances = self.response_tolerances[responses]
        result.resize_arrays(self.rank + extra_capacity + 1)
        return result

    def refit_responses(self, responses: Floats, tolerance: float) -> Factorization:
        """Return the fit of the same columns to `responses`, overwriting them with residuals."""
        result = copy(self)
        result._set_responses(responses, np.full(len(responses), tolerance))
        result.update_residuals(0)
        return result

    def update_residuals(self, previous_rank: int) -> None:
        """Project the basis vectors from index `previous_rank` onwards out of the residuals."""
        responses = self.fitted_responses
        batch_size = get_block_sizes().task_elements // (self.rank * self.Q.shape[1] + 1)
        if len(self.residuals) <= max(batch_size, 1):
            qr_updates.regress_responses(self.qr, previous_rank, self.rank, responses)
            return

        def regress_batch(batch: slice) -> None:
            subset = qr_updates.FittedResponses._make(field[batch] for field in responses)
            qr_updates.regress_responses(self.qr, previous_rank, self.rank, subset)

        map_parallel(regress_batch, split_range(len(self.residuals), batch_size))

    def resize_arrays(self, capacity: int, dimension: int = 0) -> None:
        """Reallocate the arrays for `capacity` columns and at least `dimension` coordinates."""
        rank = self.rank
        dimension = max(dimension, self.Q.shape[1])
        self.Q = pad_matrix(self.basis, capacity, dimension)
        self.R = pad_matrix(self.R[:rank, :rank], capacity, capacity)
        self.T = pad_matrix(self.inverse, capacity, capacity)
        self.tolerances = pad_matrix(self.tolerances[None, :rank], 1, capacity)[0]
        self.residuals = pad_matrix(self.residuals, len(self.residuals), dimension)
        self.effects = pad_matrix(self.effects[:, :rank], len(self.effects), capacity)

    def reserve_capacity(self, count: int, dimension: int) -> None:
        """Ensure capacity for `count` more vectors of length `dimension`."""
        required_capacity = min(self.rank + count, dimension) + 1
        if required_capacity > len(self.Q) or dimension > self.Q.shape[1]:
            check_model_width(required_capacity - 2)
            amortized_capacity = min(max(2 * self.rank, _MIN_CAPACITY), dimension + 1, MAX_COLUMNS)
            self.resize_arrays(max(required_capacity, amortized_capacity), dimension)

    def add_constant(self, constant: Floats, signed_norm: float) -> None:
        """Set the first column to the unit vector `constant` times `signed_norm`."""
        self.Q[0, : len(constant)] = constant if signed_norm > 0 else -constant
        self.R[0, 0] = abs(signed_norm)
        self.T[0, 0] = 1 / abs(signed_norm)
        self.rank = 1

    def add_columns(self, vectors: Floats, tolerances: Floats) -> Flags:
        """Append the rows of `vectors` that are not aliased, and return a mask of those rows."""
        self.reserve_capacity(*vectors.shape)
        previous_rank = self.rank
        is_independent = np.empty(len(vectors), np.bool_)
        for batch in split_range(
            len(vectors), get_block_sizes().operations_between_pauses // (self.Q.size + 1)
        ):
            self.rank = qr_updates.add_columns(
                self.qr, self.rank, vectors[batch], tolerances[batch], is_independent[batch]
            )
        self.update_residuals(previous_rank)
        return is_independent

    def test_candidates(
        self,
        vectors: Floats,
        tolerances: Floats,
        starts: Ints,
        tested_starts: Ints | None = None,
        pairs: tuple[Ints, Ints] | None = None,
    ) -> CandidateTests:
        """Test terms by explicit projection, against all responses unless `pairs` is specified.

        See `qr_updates.score_terms_by_projection` for `starts`, `tested_starts` and `pairs`.
        """
        term_count, response_count = len(starts) - 1, len(self.residuals)
        if pairs is None:
            pairs = (
                np.arange(term_count + 1) * response_count,
                np.tile(np.arange(response_count), term_count),
            )
        capacity = self.rank + int(np.diff(starts).max()) + 1
        dimension = vectors.shape[1]
        workspace = qr_updates.QR(
            pad_matrix(self.basis, capacity, dimension),
            np.empty((capacity, capacity)),
            pad_matrix(self.inverse, capacity, capacity),
            pad_matrix(self.tolerances[None, : self.rank], 1, capacity)[0],
            np.empty(capacity),
        )
        fitted_responses = self.fitted_responses
        if self.residuals.shape[1] < dimension:
            fitted_responses = fitted_responses._replace(
                residuals=pad_matrix(self.residuals, response_count, dimension)
            )
        is_independent = np.empty(len(vectors), np.bool_)
        term_results = np.zeros((4, term_count))
        pair_results = np.empty((2, len(pairs[1])))
        terms = vectors, tolerances, starts, starts[:-1] if tested_starts is None else tested_starts
        qr_updates.score_terms_by_projection(
            workspace,
            self.rank,
            fitted_responses,
            terms,
            pairs,
            is_independent,
            term_results,
            pair_results,
        )
        df, rank = term_results[:2].astype(np.int64)
        return CandidateTests(
            is_independent,
            df,
            rank,
            term_results[2],
            term_results[3],
            pair_results[0],
            pair_results[1],
        )
