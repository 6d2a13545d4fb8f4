"""Exact products of small integers, and a correlation filter that bounds their quantisation error.

A *code* is a uint8 that represents an element of a column, and a *limb* is an int8 digit of an
element of a vector. `codes` is (columns, rows), with the columns padded to a multiple of
`TILE_COLUMNS` and the rows to a multiple of `STEP_ROWS`. `panels` holds limbs as
(panels, rows / 4, panel width, 4), with zeros in the padding. All arrays are in C order.
"""

from typing import NamedTuple

import numpy as np
from numpy import sqrt
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels.instruction_sets import (
    MAX_LIMB,
    TILE_COLUMNS,
    InstructionSet,
    add_tile_products,
)
from partialf.kernels.intrinsics import count_trailing_zeros
from partialf.runtime.jit import allocating_kernel, kernel

type Codes = NDArray[np.uint8]
type Limbs = NDArray[np.int8]

LIMB_BASE = 2 * MAX_LIMB
"""The ratio of the units of two successive limbs."""

# The size of a panel block that remains in L1 cache during its product with all columns.
_PANEL_BLOCK_BYTES = 2**14
_MASK_BITS = 64


class QuantizedColumns(NamedTuple):
    """Columns x = offset + unit × (code + error). Each array is (columns,)."""

    units: Floats
    code_means: Floats
    code_norms: Floats
    """‖code − mean‖, multiplied by the unit."""
    error_norms: Floats
    """‖error‖, multiplied by the unit."""


class QuantizedVectors(NamedTuple):
    """Vectors v = unit × (limb₀ + limb₁ / LIMB_BASE + error). Each array is (vectors,)."""

    units: Floats
    limb_sums: Floats
    """Σ (limb₀ + limb₁ / LIMB_BASE)."""
    error_norms: Floats
    """‖error‖, multiplied by the unit."""


@kernel
def quantize_columns(
    values: Floats, offsets: Floats, max_code: int, codes: Codes, out: QuantizedColumns
) -> None:
    """Round `values` (columns, rows) to `codes` in [0, `max_code`], with the units `out.units`.

    Overwrites `codes` and the other fields of `out`. NaN values make the error norm NaN.
    """
    row_count = values.shape[1]
    for j in range(len(values)):
        column, column_codes = values[j], codes[j]
        offset, scale = offsets[j], 1 / out.units[j]
        code_sum = code_squares = error_squares = 0.0
        for i in range(row_count):
            scaled_value = (column[i] - offset) * scale
            code = np.rint(scaled_value)
            code = code if code < max_code else np.float64(max_code)
            column_codes[i] = np.int32(code)
            code_sum += code
            code_squares += code * code
            error_squares += (scaled_value - code) * (scaled_value - code)
        out.code_means[j] = code_sum / row_count
        out.code_norms[j] = out.units[j] * sqrt(abs(code_squares - code_sum * out.code_means[j]))
        out.error_norms[j] = out.units[j] * sqrt(error_squares)


@kernel
def quantize_levels(
    values: Floats, counts: Ints, max_code: int, codes: Codes, out: QuantizedColumns
) -> None:
    """Round the distinct `values` (columns, levels), which occur `counts` times, to `codes`.

    This is `quantize_columns` with zero offsets, for columns that have few distinct values.
    """
    for j in range(len(values)):
        unit = out.units[j]
        row_count = code_sum = code_squares = error_squares = 0.0
        for level in range(values.shape[1]):
            count = counts[j, level]
            scaled_value = values[j, level] / unit if count else 0.0
            code = np.rint(scaled_value)
            code = max(code, 0.0) if code < max_code else np.float64(max_code)
            codes[j, level] = np.int32(code)
            row_count += count
            code_sum += count * code
            code_squares += count * code * code
            error_squares += count * (scaled_value - code) * (scaled_value - code)
        out.code_means[j] = code_sum / row_count
        out.code_norms[j] = unit * sqrt(abs(code_squares - code_sum * out.code_means[j]))
        out.error_norms[j] = unit * sqrt(error_squares)


@allocating_kernel
def quantize_vectors(
    V: Floats, row_scales: Floats, max_limb: int, limbs: Limbs, out: QuantizedVectors
) -> None:
    """Round the finite ``V * row_scales`` (vectors, rows) to `limbs` (vectors, limbs, rows).

    Overwrites `limbs` and `out`. Limbs lie within ±`max_limb`, and their base is 2 × `max_limb`.
    """
    remainders = np.empty(V.shape[1])
    # The order of non-negative floats matches their bit patterns, whose maximum vectorises.
    remainder_bits = remainders.view(np.int64)
    for k in range(len(V)):
        vector = V[k]
        for i in range(len(vector)):
            remainders[i] = abs(vector[i] * row_scales[i])
        max_bits = 0
        for i in range(len(vector)):
            max_bits = max(max_bits, remainder_bits[i])
        remainder_bits[0] = max_bits
        unit = out.units[k] = remainders[0] / max_limb
        scale = 1 / unit if unit > 1e-300 else 0.0
        for i in range(len(vector)):
            remainders[i] = vector[i] * row_scales[i] * scale
        out.limb_sums[k] = 0.0
        limb_unit = 1.0
        for limb_index in range(limbs.shape[1]):
            vector_limbs = limbs[k, limb_index]
            limb_sum = error_squares = 0.0
            for i in range(len(vector)):
                limb = np.rint(remainders[i])
                error = remainders[i] - limb
                vector_limbs[i] = np.int32(limb)
                remainders[i] = error * (2 * max_limb)
                limb_sum += limb
                error_squares += error * error
            out.limb_sums[k] += limb_unit * limb_sum
            out.error_norms[k] = unit * limb_unit * sqrt(error_squares)
            limb_unit /= 2 * max_limb


@kernel
def multiply_panels(
    instruction_set: InstructionSet,
    codes: Codes,
    panels: Limbs,
    max_steps: int,
    out: NDArray[np.int32],
) -> None:
    """Overwrite `out` (columns, at least all vectors) with the products of `codes` and `panels`.

    `max_steps` is the result of `get_max_steps`. The caller must ensure that the sums fit in int32.
    """
    panel_count, step_count, panel_width, step_rows = panels.shape
    block_steps = _PANEL_BLOCK_BYTES // (panel_width * step_rows)
    for j in range(len(codes)):
        out_row = out[j]
        for k in range(panel_count * panel_width):
            out_row[k] = 0
    for block_start in range(0, step_count, block_steps):
        block_stop = min(block_start + block_steps, step_count)
        for panel_index in range(panel_count):
            panel, first_vector = panels[panel_index], panel_index * panel_width
            for first_column in range(0, len(codes), TILE_COLUMNS):
                start = block_start
                while start < block_stop:
                    steps = start, min(start + max_steps, block_stop)
                    add_tile_products(
                        instruction_set, codes, panel, steps, out, first_column, first_vector
                    )
                    start += max_steps


@kernel
def select_large_products(
    first_products: NDArray[np.int32],
    second_products: NDArray[np.int32],
    limb_count: int,
    columns: QuantizedColumns,
    vectors: QuantizedVectors,
    lower_bounds: Floats,
    tracks_maxima: bool,
    out: Floats,
) -> int:
    """Find the pairs whose |(x − mean)ᵀv| may be ≥ `lower_bounds` (vectors,); return their count.

    `first_products` and `second_products` (at least columns, at least vectors) multiply the codes
    by the first and the second limb. By the Cauchy–Schwarz inequality, the error of a pair is at
    most the column's code norm times the vector's error norm, plus the column's error norm, which
    the caller has multiplied by the largest ‖v‖.

    Writes the column, the vector and the upper bound of each pair to a row of `out` (columns ×
    vectors, 3). If `tracks_maxima`, increases `lower_bounds` in place to the largest lower bound on
    a product of each vector.
    """
    pair_count, second_unit = 0, (limb_count - 1) / LIMB_BASE
    for start in range(0, len(lower_bounds), _MASK_BITS):
        units, limb_sums = vectors.units[start:], vectors.limb_sums[start:]
        error_norms, minima = vectors.error_norms[start:], lower_bounds[start:]
        for j in range(len(columns.units)):
            first, second = first_products[j, start:], second_products[j, start:]
            unit, mean = columns.units[j], columns.code_means[j]
            code_norm, column_error = columns.code_norms[j], columns.error_norms[j]
            mask = np.uint64(0)
            for k in range(min(_MASK_BITS, len(minima))):
                product = np.float64(first[k])
                if limb_count > 1:
                    product += second[k] * second_unit
                estimate = abs(product - mean * limb_sums[k]) * units[k] * unit
                is_retained = estimate + code_norm * error_norms[k] + column_error >= minima[k]
                mask |= np.uint64(is_retained) << np.uint64(k)
            while mask:
                k = count_trailing_zeros(mask)
                mask &= mask - np.uint64(1)
                product = first[k] + second[k] * second_unit
                estimate = abs(product - mean * limb_sums[k]) * units[k] * unit
                error_bound = code_norm * error_norms[k] + column_error
                out[pair_count, 0] = j
                out[pair_count, 1] = start + k
                out[pair_count, 2] = estimate + error_bound
                pair_count += 1
                if tracks_maxima:
                    minima[k] = max(minima[k], estimate - error_bound)
    return pair_count
