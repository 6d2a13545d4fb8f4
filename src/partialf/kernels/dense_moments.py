"""Column moments of a dense X, addressed as in `kernels.addressing`.

X (n, p) may have any real dtype. Arithmetic and the other floating-point arrays are float64, with
contiguous rows.

The moment kernels take `shift` (p,), `weights` w (n,), the vectors `V` (vector_count, n), and
`row_range` = (start, stop). They add in place to p columns of two arrays, from `column_offset` on.
Row 0 of `sums` (at least max(3, 1 + vector_count) rows) accumulates Σ w (x − shift)², and row 1 + k
accumulates Σ V[k] (x − shift). Unless `higher_moments` is None, its two rows accumulate Σ w
(x − shift)³ and Σ w (x − shift)⁴.

Each block of X is loaded once for the powers and the first two vectors, which suffice for a screen
without covariates. The cached block is then multiplied by the remaining vectors in batches, so that
each load is reused for several products.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels.addressing import (
    Float4,
    add_scaled_tuple,
    load_eight_values,
    load_four_values,
    multiply_tuples,
    view_elements,
    view_four_vectors,
)
from partialf.kernels.simd import (
    VECTOR_WIDTH,
    impute_vector,
    load_vector,
    prefetch_vector,
    store_vector,
)
from partialf.runtime.jit import helper, kernel

type VectorTriple = tuple[Floats, Floats, Floats]
type Imputation = tuple[float, Floats]
"""A missing-value code equivalent to NaN, and the replacement value of each column (p,)."""

# Rows per block, sized so that the vectors remain in L2 cache while all columns are processed.
_ROWS_PER_BLOCK = 2048
# A tile of _ROWS_PER_TILE SIMD vectors fits in L1 cache. Data _PREFETCH_DISTANCE columns ahead is
# prefetched explicitly, because the hardware prefetcher tracks far fewer rows.
_ROWS_PER_TILE = 48
_PREFETCH_DISTANCE = 64


@helper
def _impute_element(element: Any, missing_code: float, fill_value: float) -> float:
    """Return `element` as float64, or `fill_value` if it is NaN or `missing_code`."""
    value = np.float64(element)
    return fill_value if (value != value) | (value == missing_code) else value


@helper
def _load_imputed_vector(
    row_view: NDArray[Any], imputation: Imputation | None, start: int, lane_count: int
) -> Floats:
    """Load a SIMD vector from `row_view` at `start`, imputing unless `imputation` is None."""
    if imputation is None:
        return load_vector(row_view, start, lane_count)
    return impute_vector(
        load_vector(row_view, start, lane_count),
        imputation[0],
        load_vector(imputation[1], start, lane_count),
    )


@kernel
def add_moments_row_major(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    imputation: Imputation | None,
    shift: Floats,
    weights: Floats,
    V: Floats,
    row_range: tuple[int, int],
    sums: Floats,
    higher_moments: Floats | None,
    column_offset: int,
) -> None:
    """Add the moments to `sums` and `higher_moments`, for contiguous rows and one or two vectors.

    See the module docstring for shapes.
    """
    row_start, row_stop = row_range
    base_address = column_addresses[0]
    column_count = len(column_addresses)
    last_index = row_stop - 1
    square_sums = sums[0, column_offset:]
    products_a = sums[1, column_offset:]
    products_b = sums[2, column_offset:]
    if higher_moments is not None:
        cube_sums = higher_moments[0, column_offset:]
        fourth_power_sums = higher_moments[1, column_offset:]
    for i in range(row_start, row_stop, 8):
        first_views = view_four_vectors(
            base_address, row_offsets, i, last_index, column_count, dtype_template
        )
        views = first_views + view_four_vectors(
            base_address, row_offsets, i + 4, last_index, column_count, dtype_template
        )
        w = load_eight_values(weights, i, row_stop)
        a = load_eight_values(V[0], i, row_stop)
        b = load_eight_values(V[-1], i, row_stop)
        for j in range(column_count):
            square_sum = cube_sum = fourth_power_sum = product_a = product_b = 0.0
            for tile_row in range(8):
                x = np.float64(views[tile_row][j])
                # Calling `_impute_element` here would prevent vectorisation.
                if imputation is not None:
                    x = imputation[1][j] if (x != x) | (x == imputation[0]) else x
                x -= shift[j]
                weighted_square = w[tile_row] * x * x
                square_sum += weighted_square
                cube_sum += weighted_square * x
                fourth_power_sum += weighted_square * x * x
                product_a += a[tile_row] * x
                product_b += b[tile_row] * x
            square_sums[j] += square_sum
            products_a[j] += product_a
            products_b[j] += product_b
            if higher_moments is not None:
                cube_sums[j] += cube_sum
                fourth_power_sums[j] += fourth_power_sum


@helper
def _get_three_rows(matrix: Floats, k: int) -> VectorTriple:
    """Return rows k, k + 1 and k + 2 of `matrix`, with indices clipped to the last row."""
    last_index = np.uint64(len(matrix) - 1)
    return (
        matrix[min(np.uint64(k), last_index)],
        matrix[min(np.uint64(k + 1), last_index)],
        matrix[min(np.uint64(k + 2), last_index)],
    )


@helper
def _load_three_vectors(sums: Floats, k: int, j: int, lane_count: int) -> VectorTriple:
    """Load a SIMD vector at column j from each of three rows of `sums`, starting at row k."""
    a, b, c = _get_three_rows(sums, k)
    return (
        load_vector(a, j, lane_count),
        load_vector(b, j, lane_count),
        load_vector(c, j, lane_count),
    )


@helper
def _store_three_vectors(
    sums: Floats, k: int, j: int, lane_count: int, vectors: VectorTriple
) -> None:
    """Overwrite the elements of `sums` that `_load_three_vectors` reads with `vectors`."""
    a, b, c = _get_three_rows(sums, k)
    store_vector(a, j, lane_count, vectors[0])
    store_vector(b, j, lane_count, vectors[1])
    store_vector(c, j, lane_count, vectors[2])


@helper
def _accumulate_three_products(
    total: VectorTriple, x: Floats, V: Floats, k: int, i: int
) -> VectorTriple:
    """Return ``total[m] + x * V[k + m, i]`` for m = 0, 1, 2, with row indices clipped."""
    a, b, c = _get_three_rows(V, k)
    return total[0] + x * a[i], total[1] + x * b[i], total[2] + x * c[i]


@kernel
def add_moments_tiled(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    imputation: Imputation | None,
    shift: Floats,
    weights: Floats,
    V: Floats,
    row_range: tuple[int, int],
    sums: Floats,
    higher_moments: Floats | None,
    column_offset: int,
) -> None:
    """Add the moments to `sums` and `higher_moments`, for contiguous rows and two or more vectors.

    This case is compute-bound, so sums are accumulated in registers. See the module docstring for
    shapes.
    """
    row_start, row_stop = row_range
    base_address = column_addresses[0]
    column_count = len(column_addresses)
    for start in range(row_start, row_stop, _ROWS_PER_TILE):
        tile_rows = range(np.uint64(start), np.uint64(min(start + _ROWS_PER_TILE, row_stop)))
        for j in range(0, column_count, VECTOR_WIDTH):
            lane_count = column_count - j
            output_column = column_offset + j
            shifts = load_vector(shift, j, lane_count)
            square_sums, products_a, products_b = _load_three_vectors(
                sums, 0, output_column, lane_count
            )
            if higher_moments is not None:
                cube_sums = load_vector(higher_moments[0], output_column, lane_count)
                fourth_power_sums = load_vector(higher_moments[1], output_column, lane_count)
            for i in tile_rows:
                row_view = view_elements(
                    base_address + row_offsets[i], column_count, dtype_template
                )
                x = _load_imputed_vector(row_view, imputation, j, lane_count) - shifts
                weighted_square = x * x * weights[i]
                square_sums = square_sums + weighted_square
                products_a = products_a + x * V[0, i]
                products_b = products_b + x * V[1, i]
                if higher_moments is not None:
                    cube_sums = cube_sums + weighted_square * x
                    fourth_power_sums = fourth_power_sums + weighted_square * (x * x)
            _store_three_vectors(
                sums, 0, output_column, lane_count, (square_sums, products_a, products_b)
            )
            if higher_moments is not None:
                store_vector(higher_moments[0], output_column, lane_count, cube_sums)
                store_vector(higher_moments[1], output_column, lane_count, fourth_power_sums)
            for k in range(2, len(V), 6):
                first_products = _load_three_vectors(sums, k + 1, output_column, lane_count)
                second_products = _load_three_vectors(sums, k + 4, output_column, lane_count)
                for i in tile_rows:
                    row_view = view_elements(
                        base_address + row_offsets[i], column_count, dtype_template
                    )
                    prefetch_vector(row_view, j + _PREFETCH_DISTANCE)
                    x = _load_imputed_vector(row_view, imputation, j, lane_count) - shifts
                    first_products = _accumulate_three_products(first_products, x, V, k, i)
                    second_products = _accumulate_three_products(second_products, x, V, k + 3, i)
                _store_three_vectors(sums, k + 1, output_column, lane_count, first_products)
                _store_three_vectors(sums, k + 4, output_column, lane_count, second_products)


@helper
def _load_shifted_row(
    views: tuple[NDArray[Any], ...],
    i: int,
    shift: Float4,
    imputation: Imputation | None,
    fill_values: Float4,
) -> Float4:
    """Return element i of four column `views` minus `shift`, imputing missing values first."""
    if imputation is None:
        return (
            views[0][i] - shift[0],
            views[1][i] - shift[1],
            views[2][i] - shift[2],
            views[3][i] - shift[3],
        )
    return (
        _impute_element(views[0][i], imputation[0], fill_values[0]) - shift[0],
        _impute_element(views[1][i], imputation[0], fill_values[1]) - shift[1],
        _impute_element(views[2][i], imputation[0], fill_values[2]) - shift[2],
        _impute_element(views[3][i], imputation[0], fill_values[3]) - shift[3],
    )


@helper
def _add_four_values(sums: Floats, j: int, remaining_count: int, values: Float4) -> None:
    """Add the first min(4, `remaining_count`) of `values` to ``sums[j:]``, in place."""
    for offset in range(min(4, remaining_count)):
        sums[j + offset] += values[offset]


@kernel
def add_moments_column_major(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    imputation: Imputation | None,
    shift: Floats,
    weights: Floats,
    V: Floats,
    row_range: tuple[int, int],
    sums: Floats,
    higher_moments: Floats | None,
    column_offset: int,
) -> None:
    """Add the moments to `sums` and `higher_moments`, for contiguous columns.

    See the module docstring for shapes.
    """
    row_start, row_stop = row_range
    column_count = len(column_addresses)
    last_index = len(column_addresses) - 1
    last_vector = len(V) - 1
    for start in range(row_start, row_stop, _ROWS_PER_BLOCK):
        row_count = min(_ROWS_PER_BLOCK, row_stop - start)
        for j in range(0, column_count, 4):
            views = view_four_vectors(
                row_offsets[start], column_addresses, j, last_index, row_count, dtype_template
            )
            shifts = fill_values = load_four_values(shift, j, column_count)
            if imputation is not None:
                fill_values = load_four_values(imputation[1], j, column_count)
            w = weights[start:]
            a = V[0, start:]
            b = V[min(1, last_vector), start:]
            square_sums = cube_sums = fourth_power_sums = (0.0, 0.0, 0.0, 0.0)
            products_a = products_b = (0.0, 0.0, 0.0, 0.0)
            for i in range(row_count):
                x = _load_shifted_row(views, i, shifts, imputation, fill_values)
                x_squared = multiply_tuples(x, x)
                square_sums = add_scaled_tuple(square_sums, w[i], x_squared)
                products_a = add_scaled_tuple(products_a, a[i], x)
                products_b = add_scaled_tuple(products_b, b[i], x)
                if higher_moments is not None:
                    cube_sums = add_scaled_tuple(cube_sums, w[i], multiply_tuples(x_squared, x))
                    fourth_power_sums = add_scaled_tuple(
                        fourth_power_sums, w[i], multiply_tuples(x_squared, x_squared)
                    )
            if higher_moments is not None:
                _add_four_values(higher_moments[0], column_offset + j, column_count - j, cube_sums)
                _add_four_values(
                    higher_moments[1], column_offset + j, column_count - j, fourth_power_sums
                )
            for k, block_sums in enumerate((square_sums, products_a, products_b)):
                _add_four_values(sums[k], column_offset + j, column_count - j, block_sums)
            for k in range(2, len(V), 4):
                a = V[k, start:]
                b = V[min(k + 1, last_vector), start:]
                c = V[min(k + 2, last_vector), start:]
                d = V[min(k + 3, last_vector), start:]
                products_a = products_b = products_c = products_d = (0.0, 0.0, 0.0, 0.0)
                for i in range(row_count):
                    x = _load_shifted_row(views, i, shifts, imputation, fill_values)
                    products_a = add_scaled_tuple(products_a, a[i], x)
                    products_b = add_scaled_tuple(products_b, b[i], x)
                    products_c = add_scaled_tuple(products_c, c[i], x)
                    products_d = add_scaled_tuple(products_d, d[i], x)
                products = (products_a, products_b, products_c, products_d)
                for offset, block_sums in enumerate(products):
                    if k + offset <= last_vector:
                        _add_four_values(
                            sums[k + 1 + offset], column_offset + j, column_count - j, block_sums
                        )


@kernel
def add_observed_sums(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    missing_code: float,
    weights: Floats,
    is_row_major: bool,
    out: Floats,
) -> None:
    """Add Σ w x to row 0 and Σ w to row 1 of `out` (2, p), in place.

    `weights` w is (n,). Elements that are NaN or `missing_code` are skipped. X must have contiguous
    rows if `is_row_major`, and contiguous columns otherwise.
    """
    sums = out[0]
    weight_sums = out[1]
    column_count = len(column_addresses)
    row_count = len(row_offsets)
    for i in range(0, row_count if is_row_major else 0, 8):
        first_views = view_four_vectors(
            column_addresses[0], row_offsets, i, row_count - 1, column_count, dtype_template
        )
        views = first_views + view_four_vectors(
            column_addresses[0], row_offsets, i + 4, row_count - 1, column_count, dtype_template
        )
        w = load_eight_values(weights, i, row_count)
        for j in range(column_count):
            value_sum = weight_sum = 0.0
            for tile_row in range(8):
                x = np.float64(views[tile_row][j])
                is_observed = (x == x) & (x != missing_code)
                value_sum = value_sum + w[tile_row] * (x if is_observed else 0.0)
                weight_sum = weight_sum + (w[tile_row] if is_observed else 0.0)
            sums[j] = sums[j] + value_sum
            weight_sums[j] = weight_sums[j] + weight_sum
    for j in range(0 if is_row_major else column_count):
        column = view_elements(column_addresses[j] + row_offsets[0], row_count, dtype_template)
        value_sum = 0.0
        weight_sum = 0.0
        for i in range(row_count):
            x = np.float64(column[i])
            is_observed = (x == x) & (x != missing_code)
            value_sum = value_sum + weights[i] * (x if is_observed else 0.0)
            weight_sum = weight_sum + (weights[i] if is_observed else 0.0)
        sums[j] = sums[j] + value_sum
        weight_sums[j] = weight_sums[j] + weight_sum
