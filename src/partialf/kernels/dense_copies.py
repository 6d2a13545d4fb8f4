"""Gathering and whitening of a dense X (n, p) into float64 arrays.

X is addressed as in `kernels.addressing` and may have any real dtype. The other floating-point
arrays are float64, with contiguous rows.
"""

from typing import Any

from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels.addressing import view_elements
from partialf.kernels.simd import VECTOR_WIDTH, prefetch_vector
from partialf.runtime.jit import kernel


@kernel
def gather_columns(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    rows_per_block: int,
    out: Floats,
    output_offset: int,
) -> None:
    """Overwrite ``out[j, output_offset + i]`` with X[i, j], in blocks of `rows_per_block` rows.

    X may have any memory order. `out` is (p, at least output_offset + n).
    """
    column_count = len(column_addresses)
    has_contiguous_rows = column_count > 1 and (
        column_addresses[-1] - column_addresses[0] == (column_count - 1) * dtype_template.itemsize
    )
    for start in range(0, len(row_offsets), rows_per_block):
        offsets = row_offsets[start : start + rows_per_block]
        prefetch_offsets = row_offsets[start + 2 * rows_per_block : start + 3 * rows_per_block]
        for j in range(column_count):
            column_address = column_addresses[j]
            output_row = out[j, output_offset + start :]
            # The row segments are too short for the hardware prefetcher to detect.
            if has_contiguous_rows and j % VECTOR_WIDTH < len(prefetch_offsets):
                prefetch_address = column_address + prefetch_offsets[j % VECTOR_WIDTH]
                prefetch_vector(view_elements(prefetch_address, VECTOR_WIDTH, dtype_template), 0)
            for i in range(len(offsets)):
                output_row[i] = view_elements(column_address + offsets[i], 1, dtype_template)[0]


@kernel
def whiten_rows(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    is_row_major: bool,
    shift: Floats,
    sqrt_weights: Floats,
    out: Floats,
) -> None:
    """Overwrite `out` (n, p) with ``(X - shift) * sqrt_weights[:, None]``.

    `shift` is (p,) and `sqrt_weights` is (n,). X must have contiguous rows if `is_row_major`.
    """
    for i in range(len(row_offsets) if is_row_major else 0):
        row_view = view_elements(
            column_addresses[0] + row_offsets[i], len(column_addresses), dtype_template
        )
        output_row = out[i]
        for j in range(len(column_addresses)):
            output_row[j] = (row_view[j] - shift[j]) * sqrt_weights[i]
    # Blocks of 32 columns keep their cache lines resident across rows.
    for column_start in range(0, 0 if is_row_major else len(column_addresses), 32):
        block_addresses = column_addresses[column_start : column_start + 32]
        block_shifts = shift[column_start:]
        for i in range(len(row_offsets)):
            output_row = out[i, column_start:]
            for j in range(len(block_addresses)):
                element = view_elements(block_addresses[j] + row_offsets[i], 1, dtype_template)[0]
                output_row[j] = (element - block_shifts[j]) * sqrt_weights[i]


@kernel
def build_whitened_tile(
    raw_columns: Floats, response: Floats, shift: Floats, sqrt_weights: Floats, out: Floats
) -> None:
    """Overwrite `out` (p + 2, n) with the whitened intercept, columns and response, as rows.

    `raw_columns` is (p, n), and `response` and `sqrt_weights` are (n,). Row 0 is `sqrt_weights`,
    and each later row j is ``(x - shift[j]) * sqrt_weights``.
    """
    for i in range(len(sqrt_weights)):
        out[0, i] = sqrt_weights[i]
    for j in range(1, len(out)):
        source = raw_columns[j - 1] if j <= len(raw_columns) else response
        output_row = out[j]
        column_shift = shift[j]
        for i in range(len(sqrt_weights)):
            output_row[i] = (source[i] - column_shift) * sqrt_weights[i]
