"""An int16 copy of X, and a filter on that copy for the candidates of a forward search.

The copy x̂ of a centred unit column x has ‖x̂ − x‖ ≤ δ = √n / (2 × 32,000). For the residual r and
the orthogonal projection P on the model, |x̂ᵀr − xᵀr| ≤ δ‖r‖ and |‖Px̂‖ − ‖Px‖| ≤ δ. The rounding
errors of the float32 products are added to these bounds, which yields an upper bound on each
column's RSS reduction. A column is rechecked in float64 if its bound is at least the largest
reduction.

X is addressed as in `kernels.addressing`. Other arrays are in C order, and float64 unless stated.
"""

from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy import sqrt
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.addressing import view_elements
from partialf.kernels.ranking import MAX_TIE_ANGLE
from partialf.kernels.rules import Move, Rule, evaluate_move
from partialf.kernels.vectors import (
    add_scaled_vector,
    dot,
    fill_vector,
    orthogonalize_vector,
    scale_vector,
)
from partialf.runtime.jit import allocating_kernel, helper, kernel

ROW_BLOCK = 8
"""The row count of a row-major copy is a multiple of this, with zeros in the additional rows."""
COLUMN_BLOCK = 16
"""The row count of a column-major copy is a multiple of this, to fill entire SIMD registers."""

_SCALE = 32_000.0
_FLOAT32_EPSILON = 2.0**-24
# A unit column with a smaller squared residual may be aliased, so it is retained for the search.
_MIN_RESIDUAL_SQUARE = 1e-10
# Below this value, 1 − ‖Px‖² is inaccurate due to cancellation, so the residual of x is computed
# explicitly.
_MIN_SUBTRACTED_SQUARE = 1e-3
# The filter stops at this fraction of the initial RSS, below which the fit may be perfect.
_MIN_RSS_FRACTION = 1e-14


class UnitColumns(NamedTuple):
    """Column j is ``(X[:, j] - centres[j]) * scales[j] * sqrt_weights``."""

    addresses: Ints
    row_offsets: Ints
    dtype_template: NDArray[Any]
    centres: Floats
    scales: Floats
    """The inverse norms, or 0 for a column that is zero after centring."""
    sqrt_weights: Floats
    is_row_major: bool
    """Whether X has contiguous rows. The copy is then (rows, p), and otherwise (p, rows)."""
    has_contiguous_columns: bool


class FilterLimits(NamedTuple):
    """The initial model of the filter, and the conditions at which it stops."""

    is_centred: bool
    rank: int
    model_size: int
    """The number of initial terms that are not covariates."""
    min_terms: int
    df_total: float
    max_rechecks: int


@helper
def _round_to_int16(value: float) -> np.int16:
    """Round `value`, whose magnitude is below 2¹⁵, in a form that the compiler vectorises."""
    return np.int16(np.int32(value + 32768.5) - 32768)


@kernel
def quantize_columns(columns: UnitColumns, out: NDArray[np.int16]) -> None:
    """Overwrite the int16 copy `out` with the scaled `columns`, except for its additional rows."""
    addresses, row_offsets, template, centres, scales, sqrt_weights = columns[:6]
    row_count = len(row_offsets)
    for i in range(row_count if columns.is_row_major else 0):
        row_view = view_elements(addresses[0] + row_offsets[i], len(addresses), template)
        output = out[i]
        scale = _SCALE * sqrt_weights[i]
        for j in range(len(addresses)):
            output[j] = _round_to_int16((row_view[j] - centres[j]) * scales[j] * scale)
    for j in range(0 if columns.is_row_major else len(addresses)):
        output = out[j]
        centre = centres[j]
        scale = _SCALE * scales[j]
        if columns.has_contiguous_columns:
            column_view = view_elements(addresses[j], row_count, template)
            for i in range(row_count):
                output[i] = _round_to_int16((column_view[i] - centre) * scale * sqrt_weights[i])
        else:
            for i in range(row_count):
                value = view_elements(addresses[j] + row_offsets[i], 1, template)[0]
                output[i] = _round_to_int16((value - centre) * scale * sqrt_weights[i])


@helper
def _multiply_column_major(
    copy: NDArray[np.int16], factors: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """Overwrite `out` (p,) with ``copy @ factors``, for `copy` (p, rows)."""
    last_column = len(out) - 1
    for j in range(0, len(out), 4):
        j1, j2, j3 = min(j + 1, last_column), min(j + 2, last_column), min(j + 3, last_column)
        x0, x1, x2, x3 = copy[j], copy[j1], copy[j2], copy[j3]
        sum0 = sum1 = sum2 = sum3 = np.float32(0)
        for i in range(len(factors)):
            sum0 += factors[i] * np.float32(x0[i])
            sum1 += factors[i] * np.float32(x1[i])
            sum2 += factors[i] * np.float32(x2[i])
            sum3 += factors[i] * np.float32(x3[i])
        out[j], out[j1], out[j2], out[j3] = sum0, sum1, sum2, sum3


@helper
def _multiply_row_major(
    copy: NDArray[np.int16], factors: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """Overwrite `out` (p,) with ``factors @ copy``, for `copy` (rows, p)."""
    for j in range(len(out)):
        out[j] = 0
    for start in range(0, len(copy), ROW_BLOCK):
        rows = copy[start : start + ROW_BLOCK]
        x0, x1, x2, x3 = rows[0], rows[1], rows[2], rows[3]
        x4, x5, x6, x7 = rows[4], rows[5], rows[6], rows[7]
        f = factors[start : start + ROW_BLOCK]
        f0, f1, f2, f3, f4, f5, f6, f7 = f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]
        for j in range(len(out)):
            out[j] += (
                f0 * np.float32(x0[j])
                + f1 * np.float32(x1[j])
                + f2 * np.float32(x2[j])
                + f3 * np.float32(x3[j])
                + f4 * np.float32(x4[j])
                + f5 * np.float32(x5[j])
                + f6 * np.float32(x6[j])
                + f7 * np.float32(x7[j])
            )


@helper
def _read_column(columns: UnitColumns, column: int, out: Floats) -> None:
    """Overwrite `out` (n,) with the unit `column` in float64."""
    address = columns.addresses[column]
    centre = columns.centres[column]
    scale = columns.scales[column]
    for i in range(len(out)):
        value = view_elements(address + columns.row_offsets[i], 1, columns.dtype_template)[0]
        out[i] = (value - centre) * scale * columns.sqrt_weights[i]


@helper
def _compute_exact_effect(
    vector: Floats, basis: Floats, residual: Floats, workspace: Floats
) -> float:
    """Return √(RSS reduction) of the unit `vector`, or −1 if it is nearly in the span of `basis`.

    Overwrites `vector` and `workspace` (at least rank,).
    """
    residual_square = dot(vector, vector)
    for k in range(len(basis)):
        residual_square -= dot(basis[k], vector) ** 2
    if residual_square < _MIN_SUBTRACTED_SQUARE:
        residual_square = orthogonalize_vector(basis, vector, workspace) ** 2
    if residual_square < _MIN_RESIDUAL_SQUARE:
        return -1.0
    return abs(dot(vector, residual)) / sqrt(residual_square)


@helper
def _bound_reductions(
    products: Floats, squares: Floats, product_error: float, square_error: float, out: Floats
) -> int:
    """Overwrite `out` (p,) with the upper bound on each RSS reduction. Return its argmax.

    `products` approximates xᵀr, and `squares` approximates ‖x⊥‖² or is infinite for an excluded x.
    """
    for j in range(len(out)):
        max_product = abs(products[j]) + product_error
        min_square = squares[j] - square_error
        out[j] = max_product * max_product / (min_square if min_square > 1e-30 else 1e-30)
    best_column = 0
    max_bound = 0.0
    for j in range(len(out)):
        if out[j] > max_bound:
            best_column = j
            max_bound = out[j]
    return best_column


@allocating_kernel
def filter_candidates(
    columns: UnitColumns,
    copy: NDArray[np.int16],
    basis: Floats,
    residual: Floats,
    rule: Rule,
    limits: FilterLimits,
    path: Ints,
    is_retained: Flags,
) -> int:
    """Simulate forward selection under `rule`, and mark each column that a step can select.

    `basis` (rank + len(path), n) starts with the orthonormal basis of the initial model, and
    `residual` (n,) is orthogonal to that basis. `path` receives the additions, and `is_retained`
    (p,) is set for the added columns, for their ties and for nearly aliased columns. Overwrites
    `basis` and `residual`. Returns the number of additions, or −1 if the filter is inconclusive.
    """
    row_count = len(residual)
    column_count = len(is_retained)
    # The centre of a column is rounded, which adds at most a thousandth to the error of the copy.
    copy_error = 1.001 * sqrt(row_count) / (2 * _SCALE)
    rounding_error = 1.1 * (row_count + 2) * _FLOAT32_EPSILON
    direction_products = np.empty(column_count, np.float32)
    factors = np.zeros(len(copy) if columns.is_row_major else copy.shape[1], np.float32)
    products = np.empty(column_count)
    squares = np.empty(column_count)
    bounds = np.empty(column_count)
    vector = np.empty(row_count)
    workspace = np.empty(len(basis))
    rechecked_columns = np.empty(limits.max_rechecks, np.int64)
    effects = np.empty(limits.max_rechecks)
    fill_vector(0.0, products)
    for j in range(column_count):
        squares[j] = 1.0 if columns.scales[j] else inf
    initial_rss = dot(residual, residual)
    rank = limits.rank
    applied_rank = int(limits.is_centred)
    recheck_count = 0
    last_effect = 0.0
    product_rounding = inf
    for step in range(len(path)):
        rss = dot(residual, residual)
        residual_norm = sqrt(rss)
        df_resid = limits.df_total - rank - 1
        if not (rss > _MIN_RSS_FRACTION * initial_rss and df_resid > 0):
            return -1

        # Update the approximate sums. Recompute the products if rounding dominates their error.
        product_rounding += rounding_error * abs(last_effect)
        needs_products = product_rounding > 4 * max(copy_error, rounding_error) * residual_norm
        for k in range(applied_rank, rank + needs_products):
            direction = residual if k == rank else basis[k]
            scale = 1 / (_SCALE * (residual_norm if k == rank else 1.0))
            for i in range(row_count):
                factors[i] = scale * direction[i]
            if columns.is_row_major:
                _multiply_row_major(copy, factors, direction_products)
            else:
                _multiply_column_major(copy, factors, direction_products)
            for j in range(column_count if k < rank else 0):
                product = np.float64(direction_products[j])
                squares[j] -= product * product
                products[j] -= last_effect * product
        applied_rank = rank
        if needs_products:
            product_rounding = rounding_error * residual_norm
            for j in range(column_count):
                products[j] = residual_norm * direction_products[j]
        product_error = copy_error * residual_norm + product_rounding
        norm_error = copy_error + sqrt(rank) * rounding_error
        square_error = (2 + 3 * norm_error) * norm_error
        first_column = _bound_reductions(products, squares, product_error, square_error, bounds)

        # Recheck the column with the largest bound, and then each column that can tie with the
        # maximum.
        tie_radius = 8 * MAX_TIE_ANGLE * residual_norm
        first_recheck = recheck_count
        best_effect = min_bound = 0.0
        for index in range(-1, column_count):
            column = first_column if index < 0 else index
            if bounds[np.uint64(column)] <= min_bound:
                continue
            if recheck_count == limits.max_rechecks:
                return -1
            bounds[column] = 0.0
            _read_column(columns, column, vector)
            effect = _compute_exact_effect(vector, basis[:rank], residual, workspace)
            rechecked_columns[recheck_count] = column
            effects[recheck_count] = effect
            recheck_count += 1
            best_effect = max(best_effect, effect)
            min_bound = max(best_effect - tie_radius, 0.0) ** 2
        if best_effect <= tie_radius:
            return -1
        best_column = column_count
        for index in range(first_recheck, recheck_count):
            column = rechecked_columns[index]
            is_retained[column] |= effects[index] < 0 or effects[index] >= best_effect - tie_radius
            if effects[index] < 0:
                squares[column] = inf
            elif effects[index] >= best_effect - 1e-12 * residual_norm:
                best_column = min(best_column, column)

        model_size = limits.model_size + step
        reduction = best_effect * best_effect
        move = Move(True, 0, 1, df_resid, reduction, max(rss - reduction, 0.0), model_size + 1)
        if model_size >= limits.min_terms and not evaluate_move(rule, move, inf)[0]:
            return step
        path[step] = best_column
        squares[best_column] = inf
        direction = basis[rank]
        _read_column(columns, best_column, direction)
        scale_vector(
            1 / orthogonalize_vector(basis[:rank], direction, workspace), direction, direction
        )
        rank += 1
        last_effect = dot(direction, residual)
        add_scaled_vector(-last_effect, direction, residual)
        if dot(residual, residual) < _MIN_SUBTRACTED_SQUARE * initial_rss:
            orthogonalize_vector(basis[:rank], residual, workspace)
    return len(path)
