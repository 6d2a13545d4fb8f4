"""Squared column norms of S(X − shift), for a dense X and a sparse row transform S.

S is a time-series filter or a matrix that sums rows by group. `transform` holds its CSR arrays:
indptr (int64), indices (int64) and data (float64). X (n, p) is addressed as in
`kernels.addressing`. `shift` and `out` are float64 of shape (p,).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels.addressing import (
    add_scaled_tuple,
    load_four_values,
    multiply_tuples,
    view_elements,
    view_four_vectors,
)
from partialf.runtime.jit import allocating_kernel, kernel

type CsrArrays = tuple[Ints, Ints, Floats]


@allocating_kernel
def add_squared_norms_row_major(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    shift: Floats,
    transform: CsrArrays,
    out: Floats,
) -> None:
    """Add the squared norms to `out`, in place. X must have contiguous rows."""
    indptr, indices, values = transform
    transformed = np.zeros(len(out))
    column_count = len(out)
    for k in range(len(indptr) - 1):
        entry_stop = indptr[k + 1]
        for entry_index in range(indptr[k], entry_stop, 4):
            offset_a = row_offsets[indices[entry_index]]
            offset_b = row_offsets[indices[min(entry_index + 1, entry_stop - 1)]]
            offset_c = row_offsets[indices[min(entry_index + 2, entry_stop - 1)]]
            offset_d = row_offsets[indices[min(entry_index + 3, entry_stop - 1)]]
            vectors = (
                view_elements(column_addresses[0] + offset_a, column_count, dtype_template),
                view_elements(column_addresses[0] + offset_b, column_count, dtype_template),
                view_elements(column_addresses[0] + offset_c, column_count, dtype_template),
                view_elements(column_addresses[0] + offset_d, column_count, dtype_template),
            )
            a, b, c, d = load_four_values(values, entry_index, entry_stop)
            is_last = entry_index + 4 >= entry_stop
            for j in range(column_count):
                total = (
                    transformed[j] + a * (vectors[0][j] - shift[j]) + b * (vectors[1][j] - shift[j])
                )
                total += c * (vectors[2][j] - shift[j]) + d * (vectors[3][j] - shift[j])
                transformed[j] = 0.0 if is_last else total
                if is_last:
                    out[j] += total * total


@kernel
def compute_squared_norms_column_major(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    shift: Floats,
    transform: CsrArrays,
    out: Floats,
) -> None:
    """Overwrite `out` with the squared norms. X must have contiguous columns."""
    indptr, indices, values = transform
    for j in range(0, len(out), 4):
        vectors = view_four_vectors(
            row_offsets[0], column_addresses, j, len(out) - 1, len(row_offsets), dtype_template
        )
        shifts = load_four_values(shift, j, len(out))
        squared_norms = (0.0, 0.0, 0.0, 0.0)
        for k in range(len(indptr) - 1):
            transformed = (0.0, 0.0, 0.0, 0.0)
            for entry_index in range(np.uint64(indptr[k]), np.uint64(indptr[k + 1])):
                i = np.uint64(indices[entry_index])
                x = (
                    vectors[0][i] - shifts[0],
                    vectors[1][i] - shifts[1],
                    vectors[2][i] - shifts[2],
                    vectors[3][i] - shifts[3],
                )
                transformed = add_scaled_tuple(transformed, values[entry_index], x)
            squared_norms = add_scaled_tuple(
                squared_norms, 1.0, multiply_tuples(transformed, transformed)
            )
        for offset in range(min(4, len(out) - j)):
            out[j + offset] = squared_norms[offset]
