"""Compiled handlers for the requests of `run_search`, for the members of a batch.

Every term is one column, and the coordinates are the whitened rows. `state` is a STATE_DTYPE
record. Floating-point arrays are float64 in C order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.addressing import load_four_values
from partialf.kernels.batch_state import CONSTANT_PRODUCTS, SQUARES, ModelArrays
from partialf.kernels.model import INTERCEPT, RANK, ColumnArrays, copy_column
from partialf.kernels.move_calibration import VarianceSample
from partialf.kernels.qr_updates import score_terms_by_projection
from partialf.kernels.scores import ColumnSums, Scores
from partialf.kernels.search_state import CandidateArrays
from partialf.kernels.variance import MAX_SAMPLE_COLUMNS, standardize_columns
from partialf.kernels.vectors import add_scaled_vector, combine_rows, fill_vector, scale_vector
from partialf.runtime.jit import allocating_helper, helper

# A combination of rows of the Gram matrix loses log10 of its cancellation in significant digits.
_MAX_CANCELLATION = 300.0


class SharedColumns(NamedTuple):
    """The columns of a batch whose members differ only in their response.

    All arrays are empty if each member copies its own rows and columns.
    """

    coordinates: Floats
    """(rows, columns): the whitened values."""
    statistics: Floats
    """(4, columns): the column statistics, with the layout of `kernels.batch_state`."""
    residual_squared_norms: Floats
    """(columns,): ‖x⊥‖² in the model of the intercept and the covariates."""
    gram: Floats
    """``coordinates.T @ coordinates``, or an empty matrix if it is not used."""


@helper
def multiply_through_gram(
    shared: SharedColumns,
    model: ModelArrays,
    candidates: CandidateArrays,
    response_products: Floats,
    state: Any,
) -> None:
    """Complete a CROSS_PRODUCTS request in O(rank × columns), by combining rows of the Gram matrix.

    `response_products` (columns,) holds the products of the columns with the whitened response.
    A direction that is not an accurate combination of the model's columns and the response is
    multiplied with the rows instead. Overwrites `candidates.direction_products`.
    """
    qr, responses, model_terms = model
    out = candidates.direction_products[0]
    rank = model_terms.counts[RANK]
    applied_rank = state["applied_rank"]
    is_residual = applied_rank == rank
    coefficients = model_terms.solution[0, :rank]
    if not is_residual:
        coefficients = qr.inverse_factor[applied_rank, : applied_rank + 1]
    magnitude = 0.0
    for position in range(len(coefficients)):
        column = model_terms.basis_columns[position]
        norm = qr.R[0, 0] if column == INTERCEPT else sqrt(shared.statistics[SQUARES, column])
        magnitude += abs(coefficients[position]) * norm
    direction_norm = responses.residual_norms[0] if is_residual else 1.0
    if state["removed_count"] or not magnitude <= _MAX_CANCELLATION * direction_norm:
        combine_rows(candidates.direction, shared.coordinates, 0, out)
        return
    if is_residual:
        scale_vector(1.0, response_products, out)
    else:
        fill_vector(0.0, out)
    sign = -1.0 if is_residual else 1.0
    first_position = int(rank > 0 and model_terms.basis_columns[0] == INTERCEPT)
    if first_position:
        constant_factor = sign * coefficients[0] * qr.R[0, 0]
        add_scaled_vector(constant_factor, shared.statistics[CONSTANT_PRODUCTS], out)
    columns = model_terms.basis_columns[first_position : len(coefficients)]
    _add_rows(sign, coefficients[first_position:], shared.gram, columns, out)


@helper
def _add_rows(sign: float, coefficients: Floats, matrix: Floats, rows: Ints, out: Floats) -> None:
    """Add ``sign * coefficients @ matrix[rows]`` to `out`, four rows per pass."""
    last_index = len(rows) - 1
    for k in range(0, len(rows), 4):
        a = matrix[rows[k]]
        b = matrix[rows[min(k + 1, last_index)]]
        c = matrix[rows[min(k + 2, last_index)]]
        d = matrix[rows[min(k + 3, last_index)]]
        p, q, r, s = load_four_values(coefficients, k, len(rows))
        for j in range(len(out)):
            out[j] += sign * (p * a[j] + q * b[j] + r * c[j] + s * d[j])


@allocating_helper
def recheck_additions(
    model: ModelArrays, columns: ColumnArrays, sums: ColumnSums, eligible: Flags, scores: Scores
) -> None:
    """Test by explicit projection each `eligible` (terms,) term that has `needs_recheck` set.

    Updates `scores` and `sums` in place. Overwrites one of the two unused rows of the QR.
    """
    qr, responses, model_terms = model
    vectors = np.empty((1, qr.Q.shape[1]))
    bounds = np.arange(2)
    is_independent = np.empty(1, np.bool_)
    term_results = np.empty((4, 1))
    pair_results = np.empty((2, 1))
    for term in range(len(eligible)):
        if not (eligible[term] and scores.needs_recheck[term]):
            continue
        copy_column(columns, term, vectors[0])
        term_results[2, 0] = term_results[3, 0] = 0.0
        score_terms_by_projection(
            qr,
            model_terms.counts[RANK],
            responses,
            (vectors, columns.tolerances[term:], bounds, bounds[:1]),
            (bounds, bounds[:1]),
            is_independent,
            term_results,
            pair_results,
        )
        scores.effect[0, term] = pair_results[0, 0]
        scores.rss[0, term] = pair_results[1, 0]
        scores.df[term] = is_independent[0]
        scores.relative_errors[term] = term_results[3, 0]
        sums.residual_squared_norms[term] = term_results[2, 0] ** 2
        sums.reference_squared_norms[term] = term_results[2, 0] ** 2
        sums.aliased[term] = not is_independent[0]


@allocating_helper
def sample_member_columns(
    coordinates: Floats, columns: Ints, is_term_start: Flags, sample: VarianceSample
) -> VarianceSample:
    """Return `sample` with evenly spaced terms of a member, as in an unbatched search.

    `coordinates` (rows, columns) holds the member's `columns` of X, and `is_term_start` marks the
    columns of X that are the first of a term.
    """
    term_starts = np.empty(len(columns), np.int64)
    term_count = 0
    for j in range(len(columns)):
        term_starts[term_count] = j
        term_count += is_term_start[columns[j]]
    sample_size = min(term_count, MAX_SAMPLE_COLUMNS)
    sampled_columns = np.empty((sample_size, len(sample.rows)))
    for k in range(sample_size):
        j = term_starts[k * term_count // sample_size]
        for i in range(len(sample.rows)):
            sampled_columns[k, i] = coordinates[sample.rows[i], j]
    counts = np.empty(len(sample.rows))
    fill_vector(1.0, counts)
    standardize_columns(sampled_columns, counts)
    return VarianceSample(sample.rows, sampled_columns, sample.rejection_count)
