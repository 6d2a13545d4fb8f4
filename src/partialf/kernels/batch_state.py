"""The inputs and the per-member arrays of the kernels that run many small fits in one call.

A *member* is one response on a subset of the rows and columns of a float64 X, which is addressed as
in `kernels.addressing`. Every column is a separate term. A member's arrays are views of a buffer
that the caller allocates once, and its coordinates are its whitened rows. Arrays are in C order.
"""

from math import log
from typing import NamedTuple

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.addressing import view_elements
from partialf.kernels.dense_copies import whiten_rows
from partialf.kernels.model import (
    ALIASED_COUNT,
    INTERCEPT,
    RANK,
    TERM_COUNT,
    ColumnArrays,
    ModelTerms,
    add_term,
    solve_model,
)
from partialf.kernels.qr_updates import QR, FittedResponses, regress_responses
from partialf.kernels.scores import Scores, compute_column_tolerances
from partialf.kernels.simd import prefetch_vector
from partialf.kernels.vectors import dot, fill_vector, scale_vector
from partialf.runtime.jit import allocating_helper, helper

SHIFTS, SQUARES, CONSTANT_PRODUCTS, TOLERANCES = range(4)
"""The rows of a `statistics` array (4, columns) of whitened columns."""

# The hardware prefetcher detects the accesses to a row only if the row has more columns.
_MAX_PREFETCHED_COLUMNS = 64
_CACHE_LINE_ELEMENTS = 8

type ModelArrays = tuple[QR, FittedResponses, ModelTerms]


class BatchData(NamedTuple):
    """The data from which every member takes its rows, columns and response."""

    column_addresses: Ints
    row_offsets: Ints
    epsilon: Floats
    """The relative rounding error of each column, of shape (columns,)."""
    responses: Floats
    """The raw response values, of shape (responses, rows)."""
    response_epsilon: Floats
    precisions: Floats
    """The precision weights (rows,). Like `frequencies`, the array is empty if unspecified."""
    frequencies: Floats
    is_centred: bool


class IndexRanges(NamedTuple):
    """Member i has the elements ``indices[starts[i]:stops[i]]``."""

    indices: Ints
    starts: Ints
    stops: Ints


class MemberRows(NamedTuple):
    """The rows of one member. The fields are defined as in `RowSet`."""

    indices: Ints
    sqrt_weights: Floats
    unit_constant: Floats
    constant_norm: float
    anchor_row: int
    """An index into the rows of `BatchData`."""
    n_obs: float
    log_precision: float


@allocating_helper
def load_rows(data: BatchData, indices: Ints) -> MemberRows:
    """Return the weights and counts of the rows at `indices`, which must not be empty."""
    sqrt_weights = np.empty(len(indices))
    unit_constant = np.empty(len(indices))
    fill_vector(1.0, sqrt_weights)
    total_weight = n_obs = float(len(indices))
    log_precision = 0.0
    anchor_row = indices[0]
    if len(data.precisions) or len(data.frequencies):
        total_weight = n_obs = max_weight = 0.0
        for i in range(len(indices)):
            frequency = data.frequencies[indices[i]] if len(data.frequencies) else 1.0
            precision = data.precisions[indices[i]] if len(data.precisions) else 1.0
            weight = precision * frequency
            if weight > max_weight:
                max_weight = weight
                anchor_row = indices[i]
            sqrt_weights[i] = sqrt(weight)
            total_weight += weight
            n_obs += frequency
            log_precision += frequency * log(precision)
    constant_norm = sqrt(total_weight)
    scale_vector(1 / constant_norm, sqrt_weights, unit_constant)
    return MemberRows(
        indices, sqrt_weights, unit_constant, constant_norm, anchor_row, n_obs, log_precision
    )


@allocating_helper
def load_columns(
    data: BatchData, rows: MemberRows, columns: Ints, coordinates: Floats, statistics: Floats
) -> bool:
    """Overwrite `coordinates` (rows, columns) with the whitened `columns`, and their `statistics`.

    Returns False if a value is not finite or is out of range.
    """
    addresses = np.empty(len(columns), np.int64)
    offsets = np.empty(len(rows.indices), np.int64)
    epsilon = np.empty(len(columns))
    template = data.epsilon
    anchor_offset = data.row_offsets[rows.anchor_row]
    is_row_major = len(columns) > 0
    for j in range(len(columns)):
        addresses[j] = data.column_addresses[columns[j]]
        epsilon[j] = data.epsilon[columns[j]]
        is_row_major &= addresses[j] == addresses[0] + j * template.itemsize
        shift = view_elements(addresses[j] + anchor_offset, 1, template)[0]
        statistics[SHIFTS, j] = statistics[TOLERANCES, j] = shift if data.is_centred else 0.0
        statistics[SQUARES, j] = statistics[CONSTANT_PRODUCTS, j] = 0.0
    for i in range(len(offsets)):
        offsets[i] = data.row_offsets[rows.indices[i]]
    if is_row_major and len(columns) <= _MAX_PREFETCHED_COLUMNS:
        for offset in offsets:
            row_view = view_elements(addresses[0] + offset, len(columns), template)
            for j in range(0, len(columns), _CACHE_LINE_ELEMENTS):
                prefetch_vector(row_view, j)
    shifts = statistics[SHIFTS]
    whiten_rows(addresses, offsets, template, is_row_major, shifts, rows.sqrt_weights, coordinates)
    squares = statistics[SQUARES]
    constant_products = statistics[CONSTANT_PRODUCTS]
    _add_column_sums(coordinates, rows.unit_constant, squares, constant_products)
    return compute_column_tolerances(
        squares, constant_products, rows.constant_norm, epsilon, statistics[TOLERANCES]
    )


@helper
def _add_column_sums(matrix: Floats, vector: Floats, squares: Floats, products: Floats) -> None:
    """Add the columns' sums of squares to `squares`, and ``vector @ matrix`` to `products`."""
    last_row = len(matrix) - 1
    # Two rows share each load and store of the sums.
    for i in range(0, len(matrix), 2):
        a = matrix[i]
        b = matrix[min(i + 1, last_row)]
        has_second_row = 1.0 if i < last_row else 0.0
        a_factor = vector[i]
        b_factor = has_second_row * vector[min(i + 1, last_row)]
        for j in range(len(squares)):
            squares[j] += a[j] * a[j] + has_second_row * b[j] * b[j]
            products[j] += a_factor * a[j] + b_factor * b[j]


@allocating_helper
def view_matrix(buffer: Floats, row_count: int, column_count: int) -> tuple[Floats, Floats]:
    """Return a matrix at the start of `buffer`, and the remainder of `buffer`."""
    size = row_count * column_count
    return buffer[:size].reshape(row_count, column_count), buffer[size:]


@allocating_helper
def view_scores(matrix: Floats) -> Scores:
    """Return the scores of one response, as views of the first 6 rows of `matrix` (rows, terms)."""
    needs_recheck = matrix[5].view(np.bool_)[: matrix.shape[1]]
    df = matrix[2].view(np.int64)
    return Scores(matrix[0:1], matrix[1:2], df, matrix[3], matrix[4], needs_recheck)


def get_model_size(row_count: int, column_count: int, capacity: int) -> int:
    """Return the number of buffer elements that `view_model` uses."""
    return (capacity + 2) * row_count + (2 * capacity + 11) * capacity + 3 * column_count


@allocating_helper
def view_model(
    buffer: Floats, row_count: int, column_count: int, capacity: int
) -> tuple[ModelArrays, Floats]:
    """Return the arrays of a model at the start of `buffer`, and the remainder of `buffer`.

    `capacity` is at least 3, and exceeds the largest rank.
    """
    vectors, buffer = view_matrix(buffer, capacity + 2, row_count)
    R, buffer = view_matrix(buffer, capacity, capacity)
    inverse_factor, buffer = view_matrix(buffer, capacity, capacity)
    by_position, buffer = view_matrix(buffer, 11, capacity)
    by_column, buffer = view_matrix(buffer, 3, column_count)
    qr = QR(vectors[2:], R, inverse_factor, by_position[0], by_position[1])
    responses = FittedResponses(
        vectors[0:1], by_position[2:3], by_position[3, :1], by_position[4, :1], by_position[5, :1]
    )
    model_terms = ModelTerms(
        by_position[6].view(np.int64),
        by_column[0].view(np.int64),
        by_position[7].view(np.int64),
        by_column[1].view(np.int64),
        by_column[2].view(np.bool_),
        by_position[8:],
        vectors[1],
    )
    return (qr, responses, model_terms), buffer


@allocating_helper
def initialize_model(
    data: BatchData, rows: MemberRows, response: int, model: ModelArrays
) -> tuple[float, float]:
    """Overwrite `model` with the fit of `response` on the intercept alone, or on no column.

    Returns the response's weighted mean and its sum of squares about that mean. The sum is 0 if the
    response is constant or is not finite.
    """
    qr, responses, model_terms = model
    values = data.responses[response]
    residual = responses.residuals[0]
    shift = values[rows.anchor_row] if data.is_centred else 0.0
    for i in range(len(residual)):
        residual[i] = (values[rows.indices[i]] - shift) * rows.sqrt_weights[i]
    constant_product = dot(residual, rows.unit_constant)
    squares_about_mean = 0.0
    for i in range(len(residual)):
        squares_about_mean += (residual[i] - constant_product * rows.unit_constant[i]) ** 2
    sums = qr.workspace
    sums[0] = dot(residual, residual)
    sums[1] = constant_product
    responses.tolerances[0] = shift
    epsilon = data.response_epsilon[response : response + 1]
    compute_column_tolerances(sums[:1], sums[1:], rows.constant_norm, epsilon, responses.tolerances)

    rank = int(data.is_centred)
    model_terms.counts[RANK] = rank
    model_terms.counts[TERM_COUNT] = model_terms.counts[ALIASED_COUNT] = 0
    model_terms.basis_columns[0] = INTERCEPT
    scale_vector(1.0, rows.unit_constant, qr.Q[0])
    qr.R[0, 0] = rows.constant_norm
    qr.inverse_factor[0, 0] = 1 / rows.constant_norm
    qr.tolerances[0] = 0.0
    regress_responses(qr, 0, rank, responses)
    solve_model(qr, responses, model_terms)
    has_variance = sqrt(squares_about_mean) > responses.tolerances[0]
    mean = shift + constant_product / rows.constant_norm
    return mean, squares_about_mean if has_variance else 0.0


@allocating_helper
def fit_columns(
    data: BatchData, rows: MemberRows, columns: Ints, response: int
) -> tuple[bool, ModelArrays, Floats]:
    """Regress `response` on `columns` in their order, which become the terms 0, 1, and so on.

    Returns whether the fit has finite data, a varying response, full rank and a residual df; the
    model; and the `statistics` of the columns.
    """
    row_count = len(rows.indices)
    column_count = len(columns)
    capacity = column_count + 3
    buffer = np.empty((2 * capacity + 2) * row_count + (2 * capacity + 18) * capacity)
    model, buffer = view_model(buffer, row_count, column_count, capacity)
    coordinates, buffer = view_matrix(buffer, row_count, column_count)
    statistics, buffer = view_matrix(buffer, 4, column_count)
    if not (
        load_columns(data, rows, columns, coordinates, statistics)
        and initialize_model(data, rows, response, model)[1]
    ):
        return False, model, statistics
    starts = np.arange(column_count + 1)
    column_arrays = ColumnArrays(
        coordinates, rows.unit_constant, statistics[TOLERANCES], starts, starts
    )
    qr, responses, model_terms = model
    for term in range(column_count):
        add_term(qr, responses, model_terms, column_arrays, term)
    is_valid = model_terms.counts[ALIASED_COUNT] == 0 and model_terms.counts[RANK] < rows.n_obs
    return is_valid, model, statistics


@helper
def fill_flags(value: bool, out: Flags) -> None:
    """Overwrite every element of `out` (n,) with `value`."""
    for i in range(len(out)):
        out[i] = value
