"""F-tests for dropping each term of a model, computed from the inverse factor T = R⁻ᵀ.

Floating-point arrays are float64 in C order. Only the first response is tested.
"""

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.model import (
    ALIASED_COUNT,
    RANK,
    TERM_COUNT,
    ColumnArrays,
    ModelTerms,
    copy_column,
    get_rss,
)
from partialf.kernels.qr_updates import QR, FittedResponses, compute_aliasing_tolerance
from partialf.kernels.scores import Scores
from partialf.kernels.vectors import dot, fill_vector, orthogonalize_vector, scale_vector
from partialf.runtime.jit import allocating_helper, allocating_kernel, helper

# The relative accuracy of T after many rotations. A column with a smaller relative residual remains
# aliased after a drop.
_MIN_RELATIVE_RESIDUAL = 1e-10

type AliasedColumns = tuple[Floats, Floats, Ints]
"""Coordinates in Q (count, rank), tolerances (count,) and term indices (count,)."""


@allocating_helper
def _collect_aliased_columns(
    qr: QR, model_terms: ModelTerms, columns: ColumnArrays, aliased_count: int
) -> AliasedColumns:
    """Return the first `aliased_count` aliased columns.

    Overwrites `qr.workspace` and `model_terms.workspace`.
    """
    rank = model_terms.counts[RANK]
    vector = model_terms.workspace
    aliased_index = 0
    aliased_coordinates = np.empty((aliased_count, rank))
    tolerances = np.empty(aliased_count)
    column_terms = np.empty(aliased_count, np.int64)
    for term in model_terms.terms[: model_terms.counts[TERM_COUNT]]:
        for column in range(columns.starts[term], columns.starts[term + 1]):
            if model_terms.positions[column] < 0 and aliased_index < aliased_count:
                copy_column(columns, column, vector)
                for i in range(rank):
                    aliased_coordinates[aliased_index, i] = dot(qr.Q[i], vector)
                column_tolerance = sqrt(
                    columns.tolerances[column] ** 2
                    + _MIN_RELATIVE_RESIDUAL**2 * dot(vector, vector)
                )
                tolerances[aliased_index] = compute_aliasing_tolerance(
                    qr, aliased_coordinates[aliased_index], column_tolerance, qr.workspace
                )
                column_terms[aliased_index] = term
                aliased_index += 1
    return aliased_coordinates, tolerances, column_terms


@helper
def _test_columns_jointly(
    T: Floats,
    effects: Floats,
    positions: Ints,
    aliased: AliasedColumns,
    term: int,
    scratch: tuple[Floats, Floats],
) -> tuple[float, int]:
    """Return √(RSS increase) and the rank reduction from dropping the columns at `positions`.

    The columns of `T` at `positions` span the subspace that only `term` contributes, but `aliased`
    columns of other terms may restore part of that subspace. `effects` is (rank,), and negative
    `positions` are skipped. Overwrites `scratch`, whose shapes are (max_width, rank) and (max_width
    + 2, max_width).
    """
    aliased_coordinates, tolerances, column_terms = aliased
    basis, restored_basis = scratch
    basis_size = 0
    restored_rank = 0
    discarded_coordinates = restored_basis[-1]
    for position in positions:
        if position >= 0:
            fill_vector(0.0, basis[basis_size, :position])
            for i in range(position, len(effects)):
                basis[basis_size, i] = T[i, position]
            basis_vector = basis[basis_size]
            norm = orthogonalize_vector(basis[:basis_size], basis_vector, discarded_coordinates)
            scale_vector(1 / norm, basis_vector, basis_vector)
            basis_size += 1
    # Express the aliased columns, then the response, in `basis`.
    for aliased_index in range(len(column_terms) + 1):
        is_column = aliased_index < len(column_terms)
        vector = aliased_coordinates[aliased_index] if is_column else effects
        projection = restored_basis[restored_rank]
        for basis_index in range(restored_basis.shape[1]):
            projection[basis_index] = (
                dot(basis[basis_index], vector) if basis_index < basis_size else 0.0
            )
        residual_norm = orthogonalize_vector(
            restored_basis[:restored_rank], projection, discarded_coordinates
        )
        if (
            is_column
            and column_terms[aliased_index] != term
            and restored_rank < basis_size
            and residual_norm > tolerances[aliased_index]
        ):
            scale_vector(1 / residual_norm, projection, projection)
            restored_rank += 1
    return residual_norm if restored_rank < basis_size else 0.0, basis_size - restored_rank


@allocating_kernel
def score_drops(
    qr: QR,
    responses: FittedResponses,
    model_terms: ModelTerms,
    columns: ColumnArrays,
    requested: Flags,
    out: Scores,
) -> None:
    """Test the removal of each model term that is True in `requested` (terms,).

    Dropping a single column j increases the RSS by βⱼ² / [(XᵀX)⁻¹]ⱼⱼ. Overwrites the effect, RSS,
    df and relative error of those terms in `out`, and the workspaces of `qr` and `model_terms`.
    """
    rank = model_terms.counts[RANK]
    terms = model_terms.terms[: model_terms.counts[TERM_COUNT]]
    starts = columns.starts
    max_width = 1
    aliased_count = 0
    rss = get_rss(responses)
    for term in terms:
        if requested[term]:
            max_width = max(max_width, starts[term + 1] - starts[term])
            aliased_count = max(
                aliased_count,
                model_terms.counts[ALIASED_COUNT] * model_terms.has_aliased_dependents[term],
            )
    aliased_coordinates, tolerances, column_terms = _collect_aliased_columns(
        qr, model_terms, columns, aliased_count
    )
    scratch = np.empty((max_width, rank)), np.empty((max_width + 2, max_width))
    for term in terms:
        if not requested[term]:
            continue
        positions = model_terms.positions[starts[term] : starts[term + 1]]
        effect = 0.0
        df = 0
        relative_error = 0.0
        for position in positions:
            if position >= 0:
                unscaled_std_error = sqrt(model_terms.solution[1, position])
                effect = abs(model_terms.solution[0, position]) / unscaled_std_error
                df += 1
                relative_error = max(relative_error, qr.tolerances[position] * unscaled_std_error)
        dependent_count = aliased_count * model_terms.has_aliased_dependents[term]
        if df > 1 or dependent_count:
            aliased = aliased_coordinates, tolerances, column_terms[:dependent_count]
            effect, df = _test_columns_jointly(
                qr.inverse_factor, responses.effects[0, :rank], positions, aliased, term, scratch
            )
        out.effect[0, term] = effect if rss or effect > responses.residual_tolerances[0] else 0.0
        out.rss[0, term] = rss
        out.df[term] = df
        out.relative_errors[term] = relative_error


@helper
def find_last_redundant_term(model_terms: ModelTerms, starts: Ints, requested: Flags) -> int:
    """Return the highest `requested` term that adds no rank, or −1 if that requires a test.

    An aliased column depends only on terms that entered before it. Consider the last term with an
    aliased column: dropping any later term reduces the rank, and dropping that term preserves the
    rank if all its columns are aliased. `starts` (terms + 1,) holds column offsets and `requested`
    is (terms,). Overwrites no argument.
    """
    redundant_term = -1
    entry_count = model_terms.counts[TERM_COUNT] if model_terms.counts[ALIASED_COUNT] else 0
    for entry_index in range(entry_count - 1, -1, -1):
        term = model_terms.terms[entry_index]
        independent_count = 0
        if redundant_term >= 0:
            if term > redundant_term and requested[term]:
                return -1
            continue
        for column in range(starts[term], starts[term + 1]):
            independent_count += model_terms.positions[column] >= 0
        if independent_count < starts[term + 1] - starts[term]:
            if independent_count or not requested[term]:
                return -1
            redundant_term = term
    return redundant_term
