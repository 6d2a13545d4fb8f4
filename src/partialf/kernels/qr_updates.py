"""Updates to the QR factorisation of a model as columns are added and dropped.

Floating-point arrays are float64 in C order. Vectors have length n: the number of rows, or of
coordinate axes. The *effects* of a response y are its coordinates Qy in the basis.
"""

from math import hypot
from typing import NamedTuple

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.vectors import (
    add_scaled_vector,
    dot,
    fill_vector,
    orthogonalize_vector,
    scale_vector,
)
from partialf.runtime.jit import allocating_kernel, helper, kernel

MAX_PERFECT_FIT_RESIDUAL = 1e-4
"""The maximum residual norm of a perfect fit, relative to the norm of the response.

The rounding bound can far exceed the actual error, as for integers stored in float32, and
misclassifying a fit as perfect would invalidate every test.
"""


class QR(NamedTuple):
    """A factorisation of rank k, in the first k rows of C-ordered arrays. Other rows are workspace.

    A well-conditioned model that only drops columns requires only T; its Q and R have zero-length
    rows.
    """

    Q: Floats
    """(capacity, n): the orthonormal basis, one vector per row."""
    R: Floats
    """(capacity, capacity), upper triangular: model column j is Σᵢ R[i, j] Q[i]."""
    inverse_factor: Floats
    """(capacity, capacity), lower triangular, R⁻ᵀ: row i expresses Q[i] in the model columns."""
    tolerances: Floats
    """(capacity,): the norm of the rounding error in each column's data."""
    workspace: Floats
    """(capacity,): temporary storage."""


class FittedResponses(NamedTuple):
    """Responses regressed on a `QR`."""

    residuals: Floats
    """(responses, n): the residual of each response."""
    effects: Floats
    """(responses, capacity): the coordinates along each Q[i]."""
    tolerances: Floats
    """(responses,): the norm of the rounding error in the response's data."""
    residual_norms: Floats
    """(responses,): the Euclidean norm of each residual."""
    residual_tolerances: Floats
    """(responses,): the residual norm at or below which the fit is perfect."""


@kernel
def extend_basis(
    basis: Floats, basis_size: int, block: Floats, min_squared_norms: Floats, coordinates: Floats
) -> int:
    """Append the normalised residual of each row of `block` (m, n) to ``basis[:basis_size]``.

    Residuals with squared norm at most `min_squared_norms` (m,) are skipped. Returns the new size.
    Overwrites `block` and the new rows of `basis` (capacity, n). `coordinates` (m, capacity) must
    be zero on entry, and receives the coordinates of the rows of `block`.
    """
    for row_index in range(len(block)):
        residual_norm = orthogonalize_vector(
            basis[:basis_size], block[row_index], coordinates[row_index]
        )
        if residual_norm * residual_norm > min_squared_norms[row_index]:
            scale_vector(1 / residual_norm, block[row_index], basis[basis_size])
            coordinates[row_index, basis_size] = residual_norm
            basis_size += 1
    return basis_size


@helper
def compute_aliasing_tolerance(
    qr: QR, coordinates: Floats, vector_tolerance: float, coef: Floats
) -> float:
    """Return the residual norm at or below which a vector is aliased with the model.

    This is the root sum of squares of `vector_tolerance` and of each column's tolerance times its
    coefficient. `coordinates` (rank,) is the vector in the basis Q. Overwrites ``coef[:rank]`` with
    its regression coefficients.
    """
    fill_vector(0.0, coef[: len(coordinates)])
    for i in range(len(coordinates)):
        add_scaled_vector(coordinates[i], qr.inverse_factor[i, : i + 1], coef)
    squared_tolerance = vector_tolerance * vector_tolerance
    for j in range(len(coordinates)):
        squared_tolerance += (coef[j] * qr.tolerances[j]) * (coef[j] * qr.tolerances[j])
    return sqrt(squared_tolerance)


@kernel
def compute_residual_tolerance(
    qr: QR, effects: Floats, residual_norm: float, response_tolerance: float
) -> float:
    """Return the maximum residual norm of a perfect fit, for a response with `effects` (rank,).

    Overwrites `qr.workspace`.
    """
    response_norm = sqrt(dot(effects, effects) + residual_norm * residual_norm)
    return min(
        compute_aliasing_tolerance(qr, effects, response_tolerance, qr.workspace),
        MAX_PERFECT_FIT_RESIDUAL * response_norm,
    )


@kernel
def compute_rounding_error(T: Floats, tolerances: Floats, start: int, stop: int) -> float:
    """Return a bound on the relative rounding error in the span of ``Q[start:stop]``.

    `T` and `tolerances` are the fields of a `QR`. Overwrites no argument.
    """
    squared_error = 0.0
    for i in range(start, stop):
        row = T[i]
        for j in range(i + 1):
            squared_error += (row[j] * tolerances[j]) * (row[j] * tolerances[j])
    return sqrt(squared_error)


@helper
def append_factor_column(
    qr: QR, coordinates: Floats, residual_norm: float, tolerance: float
) -> bool:
    """Extend R, T and the tolerances of `qr` in place by a column with `coordinates` (rank,) in Q.

    Returns False if the column is aliased or `qr` is full. Row `rank` of T then holds the column's
    regression coefficients.
    """
    R = qr.R
    T = qr.inverse_factor
    rank = len(coordinates)
    aliasing_tolerance = compute_aliasing_tolerance(qr, coordinates, tolerance, T[rank])
    if not residual_norm > aliasing_tolerance or rank + 1 == len(T):
        return False
    scale_vector(-1 / residual_norm, T[rank, :rank], T[rank])
    for i in range(rank):
        R[i, rank] = coordinates[i]
        R[rank, i] = T[i, rank] = 0.0
    R[rank, rank] = residual_norm
    T[rank, rank] = 1 / residual_norm
    qr.tolerances[rank] = tolerance
    return True


@helper
def add_column(qr: QR, rank: int, tolerance: float) -> bool:
    """Append the column stored in ``qr.Q[rank]`` by Gram–Schmidt, in place.

    Returns False if the column is aliased.
    """
    coordinates = qr.workspace[:rank]
    basis_vector = qr.Q[rank]
    fill_vector(0.0, coordinates)
    residual_norm = orthogonalize_vector(qr.Q[:rank], basis_vector, coordinates)
    scale_vector(1 / residual_norm, basis_vector, basis_vector)
    return append_factor_column(qr, coordinates, residual_norm, tolerance)


@kernel
def add_columns(
    qr: QR, rank: int, columns: Floats, tolerances: Floats, is_independent: Flags
) -> int:
    """Append the non-aliased rows of `columns` (m, n) to `qr` in place, and return the new rank.

    `tolerances` is (m,). Overwrites the bool array `is_independent` (m,).
    """
    for column_index in range(len(columns)):
        scale_vector(1.0, columns[column_index], qr.Q[rank])
        is_independent[column_index] = add_column(qr, rank, tolerances[column_index])
        rank += is_independent[column_index]
    return rank


@kernel
def regress_responses(qr: QR, previous_rank: int, rank: int, responses: FittedResponses) -> None:
    """Orthogonalise each residual against ``qr.Q[:rank]``, updating `responses` in place.

    Effects from `previous_rank` on are reset first. Overwrites `qr.workspace`.
    """
    for response_index in range(len(responses.residuals)):
        effects = responses.effects[response_index, :rank]
        fill_vector(0.0, effects[previous_rank:])
        residual_norm = orthogonalize_vector(
            qr.Q[:rank], responses.residuals[response_index], effects
        )
        responses.residual_norms[response_index] = residual_norm
        responses.residual_tolerances[response_index] = compute_residual_tolerance(
            qr, effects, residual_norm, responses.tolerances[response_index]
        )


@allocating_kernel
def score_terms_by_projection(
    qr: QR,
    rank: int,
    responses: FittedResponses,
    terms: tuple[Floats, Floats, Ints, Ints],
    pairs: tuple[Ints, Ints],
    is_independent: Flags,
    term_results: Floats,
    pair_results: Floats,
) -> None:
    """Test each term by appending it to the model in the workspace rows of `qr`.

    `terms` is (columns, tolerances, starts, tested_starts), where `columns` is (m, n). Term t tests
    ``columns[tested_starts[t]:starts[t + 1]]``, adjusted for
    ``columns[starts[t]:tested_starts[t]]``. `pairs` is (pair_offsets, response_indices): term t is
    tested against ``response_indices[pair_offsets[t]:pair_offsets[t + 1]]``.

    Overwrites `is_independent` (m,), `term_results` (4, terms) and `pair_results` (2, pairs). The
    rows of `term_results` are the rank increase, the rank of the larger model and, if the rank
    increases, the residual norm and relative error of the last independent column. The rows of
    `pair_results` are the effect, ±√(RSS reduction), and the RSS of the larger model, which is
    exactly 0 for a perfect fit.
    """
    columns, tolerances, starts, tested_starts = terms
    pair_offsets, response_indices = pairs
    residual = np.empty(qr.Q.shape[1])
    coordinates = np.empty(len(qr.Q))
    for term_index in range(len(tested_starts)):
        start = starts[term_index]
        tested_start = tested_starts[term_index]
        stop = starts[term_index + 1]
        reduced_rank = add_columns(
            qr,
            rank,
            columns[start:tested_start],
            tolerances[start:tested_start],
            is_independent[start:tested_start],
        )
        full_rank = add_columns(
            qr,
            reduced_rank,
            columns[tested_start:stop],
            tolerances[tested_start:stop],
            is_independent[tested_start:stop],
        )
        term_results[0, term_index] = full_rank - reduced_rank
        term_results[1, term_index] = full_rank
        if full_rank > reduced_rank:
            term_results[2, term_index] = qr.R[full_rank - 1, full_rank - 1]
            term_results[3, term_index] = compute_rounding_error(
                qr.inverse_factor, qr.tolerances, full_rank - 1, full_rank
            )
        for pair_index in range(pair_offsets[term_index], pair_offsets[term_index + 1]):
            response_index = response_indices[pair_index]
            scale_vector(1.0, responses.residuals[response_index], residual)
            scale_vector(1.0, responses.effects[response_index, :rank], coordinates)
            fill_vector(0.0, coordinates[rank:])
            residual_norm = orthogonalize_vector(qr.Q[rank:full_rank], residual, coordinates[rank:])
            tested_effects = coordinates[reduced_rank:full_rank]
            effect = sqrt(dot(tested_effects, tested_effects))
            tolerance = compute_residual_tolerance(
                qr, coordinates[:full_rank], residual_norm, responses.tolerances[response_index]
            )
            if residual_norm <= tolerance:
                effect = effect if hypot(effect, residual_norm) > tolerance else 0.0
                residual_norm = 0.0
            is_negative = full_rank > reduced_rank and coordinates[full_rank - 1] < 0
            pair_results[0, pair_index] = -effect if is_negative else effect
            pair_results[1, pair_index] = residual_norm * residual_norm


@helper
def _rotate_vectors(a: Floats, b: Floats, cos: float, sin: float) -> None:
    """Apply a Givens rotation to the vectors `a` and `b`, in place."""
    for j in range(len(a)):
        a[j], b[j] = cos * a[j] + sin * b[j], cos * b[j] - sin * a[j]


@helper
def _rotate_and_shift(a: Floats, b: Floats, cos: float, sin: float) -> None:
    """Apply `_rotate_vectors` and then ``delete_first_element(a)``, in a single pass."""
    b[0] = cos * b[0] - sin * a[0]
    for j in range(len(a) - 1):
        a[j], b[j + 1] = cos * a[j + 1] + sin * b[j + 1], cos * b[j + 1] - sin * a[j + 1]


@helper
def delete_first_element(row: Floats) -> None:
    """Move the elements of `row` down by one index, in place. The last element is unchanged."""
    for j in range(len(row) - 1):
        row[j] = row[j + 1]


@helper
def drop_column(qr: QR, rank: int, responses: FittedResponses, position: int) -> None:
    """Remove the column at `position` by Givens rotations, updating `qr` and response 0 in place.

    The removed direction ends at index ``rank - 1`` of Q, T and the effects, and its component is
    added back to the residual. That row of T retains an element for the dropped column.
    """
    Q = qr.Q
    R = qr.R
    T = qr.inverse_factor
    effects = responses.effects[0]
    for i in range(position if R.size else 0):
        delete_first_element(R[i, position:rank])
    for i in range(position, rank - 1):
        # The rotation that retriangularises R also zeroes the column in T. Computing the rotation
        # from R is more accurate.
        a, b = (R[i, i + 1], R[i + 1, i + 1]) if R.size else (T[i + 1, position], -T[i, position])
        norm = sqrt(a * a + b * b)
        cos = a / norm
        sin = b / norm
        if R.size:
            _rotate_and_shift(R[i, i:rank], R[i + 1, i:rank], cos, sin)
            _rotate_vectors(Q[i], Q[i + 1], cos, sin)
            R[i + 1, i] = 0.0
        _rotate_vectors(T[i, :position], T[i + 1, :position], cos, sin)
        _rotate_and_shift(T[i, position : i + 2], T[i + 1, position : i + 2], cos, sin)
        _rotate_vectors(effects[i : i + 1], effects[i + 1 : i + 2], cos, sin)
        T[i, i + 1] = 0.0
    add_scaled_vector(effects[rank - 1], Q[rank - 1], responses.residuals[0])
    responses.residual_norms[0] = hypot(responses.residual_norms[0], effects[rank - 1])
    delete_first_element(qr.tolerances[position:rank])
