"""Addition and removal of model terms, whose columns may be aliased.

Columns are represented by their coordinates along orthonormal axes. A position is an index into the
columns of the `QR`. Functions use the first response of `responses`, and all floating-point arrays
are float64 in C order.
"""

from typing import NamedTuple

from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.inverse import solve_coefficients
from partialf.kernels.qr_updates import (
    QR,
    FittedResponses,
    add_column,
    append_factor_column,
    compute_aliasing_tolerance,
    compute_residual_tolerance,
    delete_first_element,
    drop_column,
    regress_responses,
)
from partialf.kernels.vectors import (
    add_scaled_vector,
    dot,
    fill_vector,
    orthogonalize_vector,
    scale_vector,
)
from partialf.runtime.jit import helper, kernel

INTERCEPT = -1
"""The sentinel column index of the intercept."""

RANK, TERM_COUNT, ALIASED_COUNT = range(3)

# Drops cause cancellation in T. A column of T is recomputed once its squared norm falls to this
# fraction of its last recomputed value.
_RECOMPUTE_RATIO = 1e-5
# An aliased column does not depend on a column whose relative contribution is below this value.
_MIN_RELATIVE_CONTRIBUTION = 1e-12


class ColumnArrays(NamedTuple):
    """All columns of a problem. Term t has the columns ``starts[t]:starts[t + 1]``."""

    coordinates: Floats
    """(axes, at least columns), in C order."""
    constant: Floats
    """The coordinates of the normalised constant vector. Omitted trailing elements are zero."""
    tolerances: Floats
    """(columns,): the norm of the rounding error in each column's data."""
    starts: Ints
    column_terms: Ints
    """(columns,): the term index of each column."""


class ModelTerms(NamedTuple):
    """The terms of a model and the positions of their columns in its `QR`."""

    counts: Ints
    """(3,): indexed by RANK, TERM_COUNT and ALIASED_COUNT (aliased columns)."""
    terms: Ints
    """The term indices, in order of entry."""
    basis_columns: Ints
    """The column index at each position of the factorisation."""
    positions: Ints
    """(columns,): the position of each model column, or −1 if it is aliased."""
    has_aliased_dependents: Flags
    """(terms,): whether an aliased column of another term may depend on the term."""
    solution: Floats
    """(3, capacity), by position: coefficients, diag((XᵀX)⁻¹), and its last recomputed value."""
    workspace: Floats
    """(axes,): temporary storage."""


@helper
def get_rss(responses: FittedResponses) -> float:
    """Return the RSS of the first response, or exactly 0 for a perfect fit."""
    residual_norm = responses.residual_norms[0]
    tolerance = responses.residual_tolerances[0]
    return residual_norm * residual_norm if residual_norm > tolerance else 0.0


@helper
def copy_column(columns: ColumnArrays, column: int, out: Floats) -> None:
    """Overwrite `out` (axes,) with the coordinates of `column`, padded with zeros."""
    for axis in range(len(out)):
        out[axis] = columns.coordinates[axis, column] if axis < len(columns.coordinates) else 0.0


@helper
def _register_column(
    qr: QR, model_terms: ModelTerms, column_terms: Ints, column: int, is_independent: bool
) -> None:
    """Update `model_terms` with the result of `append_factor_column` for `column`.

    For an aliased column, mark the terms that it depends on. Overwrites `qr.workspace`.
    """
    rank = model_terms.counts[RANK]
    model_terms.positions[column] = rank if is_independent else -1
    model_terms.counts[RANK if is_independent else ALIASED_COUNT] += 1
    if is_independent:
        model_terms.basis_columns[rank] = column
        return
    coef = qr.inverse_factor[rank]
    squared_norms = qr.workspace[:rank]
    total = 0.0
    fill_vector(0.0, squared_norms)
    for i in range(rank):
        row = qr.R[i, i:rank]
        trailing_norms = squared_norms[i:]
        for j in range(len(row)):
            trailing_norms[j] += row[j] * row[j]
        total += coef[i] * coef[i] * squared_norms[i]
    for j in range(rank):
        basis_column = model_terms.basis_columns[j]
        is_dependency = (
            coef[j] * coef[j] * squared_norms[j]
            > _MIN_RELATIVE_CONTRIBUTION * _MIN_RELATIVE_CONTRIBUTION * total
        )
        if (
            is_dependency
            and basis_column != INTERCEPT
            and column_terms[basis_column] != column_terms[column]
        ):
            model_terms.has_aliased_dependents[column_terms[basis_column]] = True


@helper
def _add_model_column(qr: QR, model_terms: ModelTerms, columns: ColumnArrays, column: int) -> None:
    """Append `column` to `qr` unless it is aliased, and update `model_terms` in place."""
    rank = model_terms.counts[RANK]
    copy_column(columns, column, qr.Q[rank])
    is_independent = add_column(qr, rank, columns.tolerances[column])
    _register_column(qr, model_terms, columns.column_terms, column, is_independent)


@kernel
def solve_model(qr: QR, responses: FittedResponses, model_terms: ModelTerms) -> None:
    """Overwrite `model_terms.solution` with values from the inverse factor and the effects."""
    rank = model_terms.counts[RANK]
    solution = model_terms.solution
    solve_coefficients(qr.inverse_factor, responses.effects[0, :rank], solution[0], solution[1])
    scale_vector(1.0, solution[1, :rank], solution[2])


@kernel
def add_term(
    qr: QR, responses: FittedResponses, model_terms: ModelTerms, columns: ColumnArrays, term: int
) -> float:
    """Append `term` and return the RSS reduction.

    Updates `qr`, `responses` and `model_terms` in place.
    """
    counts = model_terms.counts
    previous_rank = model_terms.counts[RANK]
    model_terms.terms[counts[TERM_COUNT]] = term
    model_terms.has_aliased_dependents[term] = False
    counts[TERM_COUNT] += 1
    for column in range(columns.starts[term], columns.starts[term + 1]):
        _add_model_column(qr, model_terms, columns, column)
    regress_responses(qr, previous_rank, counts[RANK], responses)
    solve_model(qr, responses, model_terms)
    effects = responses.effects[0, previous_rank : counts[RANK]]
    return dot(effects, effects)


@kernel
def add_columns_householder(
    qr: QR,
    model_terms: ModelTerms,
    columns: ColumnArrays,
    column_indices: Ints,
    vectors: Floats,
    start: int,
    stop: int,
) -> None:
    """Append the columns ``column_indices[start:stop]`` by Householder QR.

    Row i of `vectors` (len(column_indices), axes) holds the coordinates of column
    ``column_indices[i]`` in the basis `qr.Q`, which must be square. If `vectors` is triangular,
    each reflector has only one more element than there are aliased columns.

    Overwrites `vectors`, and updates `qr` and `model_terms` in place.
    """
    Q = qr.Q
    reflector_products = model_terms.workspace
    for vector_index in range(start, stop):
        rank = model_terms.counts[RANK]
        vector = vectors[vector_index]
        nonzero_stop = len(vector)
        while nonzero_stop > rank and vector[nonzero_stop - 1] == 0:
            nonzero_stop -= 1
        reflector = vector[rank:nonzero_stop]
        residual_norm = sqrt(dot(reflector, reflector))
        column = column_indices[vector_index]
        is_independent = append_factor_column(
            qr, vector[:rank], residual_norm, columns.tolerances[column]
        )
        _register_column(qr, model_terms, columns.column_terms, column, is_independent)
        if not is_independent:
            continue
        sign = -1.0 if reflector[0] > 0 else 1.0
        reflector[0] -= sign * residual_norm
        scale_vector(sqrt(2 / dot(reflector, reflector)), reflector, reflector)
        for later_index in range(vector_index + 1, len(vectors)):
            later_vector = vectors[later_index, rank:]
            add_scaled_vector(-dot(reflector, later_vector), reflector, later_vector)
            vectors[later_index, rank] *= sign
        fill_vector(0.0, reflector_products)
        for i in range(len(reflector)):
            add_scaled_vector(reflector[i], Q[rank + i], reflector_products)
        for i in range(len(reflector)):
            add_scaled_vector(-reflector[i], reflector_products, Q[rank + i])
        scale_vector(sign, Q[rank], Q[rank])


@helper
def _recompute_inverse_column(
    qr: QR, responses: FittedResponses, solution: Floats, rank: int, position: int
) -> None:
    """Recompute column `position` of R⁻ᵀ from R, and of `solution` (3, capacity), in place."""
    column = qr.workspace[:rank]
    fill_vector(0.0, column)
    column[position] = 1.0
    for i in range(position, rank):
        column[i] = qr.inverse_factor[i, position] = column[i] / qr.R[i, i]
        add_scaled_vector(-column[i], qr.R[i, i + 1 : rank], column[i + 1 :])
    solution[0, position] = dot(column, responses.effects[0])
    solution[1, position] = solution[2, position] = dot(column, column)


@helper
def _drop_position(
    qr: QR, responses: FittedResponses, model_terms: ModelTerms, position: int
) -> float:
    """Remove the column at `position` and return its effect.

    Updates `qr`, `responses` and `model_terms` in place.
    """
    solution = model_terms.solution
    basis_columns = model_terms.basis_columns
    rank = model_terms.counts[RANK] - 1
    drop_column(qr, rank + 1, responses, position)
    model_terms.counts[RANK] = rank
    effect = responses.effects[0, rank]
    row = qr.inverse_factor[rank]
    was_recomputed = False
    for j in range(rank + 1):
        solution[0, j] -= effect * row[j]
        solution[1, j] -= row[j] * row[j]
    for solution_row in range(3):
        delete_first_element(solution[solution_row, position : rank + 1])
    for j in range(position, rank):
        basis_columns[j] = basis_columns[j + 1]
        model_terms.positions[basis_columns[j]] = j
    for j in range(rank if qr.R.size else 0):
        if not solution[1, j] > _RECOMPUTE_RATIO * solution[2, j]:
            _recompute_inverse_column(qr, responses, solution, rank, j)
            was_recomputed = True
    if was_recomputed:
        tolerance = compute_residual_tolerance(
            qr, responses.effects[0, :rank], responses.residual_norms[0], responses.tolerances[0]
        )
        responses.residual_tolerances[0] = min(responses.residual_tolerances[0], tolerance)
    return effect


@helper
def _restore_aliased_columns(
    qr: QR, responses: FittedResponses, model_terms: ModelTerms, columns: ColumnArrays
) -> None:
    """Append the aliased columns that are independent of the reduced model.

    Updates `qr`, `responses` and `model_terms` in place.
    """
    counts = model_terms.counts
    previous_rank = model_terms.counts[RANK]
    counts[ALIASED_COUNT] = 0
    for term in model_terms.terms[: counts[TERM_COUNT]]:
        model_terms.has_aliased_dependents[term] = False
    for term in model_terms.terms[: counts[TERM_COUNT]]:
        for column in range(columns.starts[term], columns.starts[term + 1]):
            if model_terms.positions[column] < 0:
                _add_model_column(qr, model_terms, columns, column)
    regress_responses(qr, previous_rank, counts[RANK], responses)
    solve_model(qr, responses, model_terms)


@kernel
def drop_term(
    qr: QR,
    responses: FittedResponses,
    model_terms: ModelTerms,
    columns: ColumnArrays,
    term: int,
    removed_directions: Floats,
) -> tuple[float, int]:
    """Remove `term`. Return the RSS increase and the number of basis vectors removed.

    Aliased columns that become independent are appended to the QR. Updates `qr`, `responses` and
    `model_terms` in place, and writes the removed basis vectors to the leading rows of
    `removed_directions` (at least the term's width, axes).
    """
    counts = model_terms.counts
    terms = model_terms.terms
    write_index = 0
    for model_term in terms[: counts[TERM_COUNT]]:
        terms[write_index] = model_term
        write_index += model_term != term
    counts[TERM_COUNT] = write_index
    start = columns.starts[term]
    stop = columns.starts[term + 1]
    was_perfect = get_rss(responses) == 0
    residual_change = model_terms.workspace
    rss_change = 0.0
    removed_count = 0
    scale_vector(1.0, responses.residuals[0], residual_change)
    for position in range(counts[RANK] - 1, -1, -1):
        if start <= model_terms.basis_columns[position] < stop:
            rss_change += _drop_position(qr, responses, model_terms, position) ** 2
            scale_vector(1.0, qr.Q[counts[RANK]], removed_directions[removed_count])
            removed_count += 1
    counts[ALIASED_COUNT] -= stop - start - removed_count
    if removed_count and counts[ALIASED_COUNT] and model_terms.has_aliased_dependents[term]:
        _restore_aliased_columns(qr, responses, model_terms, columns)
        add_scaled_vector(-1.0, responses.residuals[0], residual_change)
        rss_change = dot(residual_change, residual_change)
    remains_perfect = was_perfect and sqrt(rss_change) <= responses.residual_tolerances[0]
    return (0.0 if remains_perfect else rss_change), removed_count


@kernel
def spans_constant(qr: QR, model_terms: ModelTerms, columns: ColumnArrays, coef: Floats) -> bool:
    """Return whether the constant vector lies in the column space of the model.

    Overwrites `coef` (at least rank,), `qr.workspace` and `model_terms.workspace`.
    """
    rank = model_terms.counts[RANK]
    constant = model_terms.workspace
    coordinates = qr.workspace[:rank]
    fill_vector(0.0, constant)
    fill_vector(0.0, coordinates)
    scale_vector(1.0, columns.constant, constant)
    residual_norm = orthogonalize_vector(qr.Q[:rank], constant, coordinates)
    return residual_norm <= compute_aliasing_tolerance(qr, coordinates, 1e-14, coef)
