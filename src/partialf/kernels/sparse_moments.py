"""Column moments of a sparse X (n, p), computed from its stored entries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.runtime.jit import kernel

type CompressedArrays = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
"""The indptr, indices and data arrays of a CSR or CSC matrix: 1-D, in SciPy's dtypes."""


@kernel
def add_csr_moments(
    matrix: CompressedArrays,
    row_start: int,
    row_stop: int,
    row_multipliers: Floats,
    sums: Floats,
    include_higher_moments: bool,
) -> bool:
    """Add the unshifted moments of CSR rows [row_start, row_stop) to `sums`, in place.

    `row_multipliers` (n, 1 + vector_count) holds each row's weight, then its element of each
    vector; vector_count must be even and positive. `sums` (p, 1 + vector_count) holds each
    column's weighted sum of squares, then its products with the vectors. With
    `include_higher_moments`, `sums` has two more columns, for weighted cubes and fourth powers.
    Both arrays are float64, in any memory order (C order is fastest).

    Returns False, with `sums` partly updated, if a stored index is out of bounds.
    """
    indptr, indices, values = matrix
    for i in range(row_start, row_stop):
        for k in range(1, row_multipliers.shape[1], 2):
            weight = row_multipliers[i, 0] if k == 1 else 0.0
            first_multiplier = row_multipliers[i, k]
            second_multiplier = row_multipliers[i, k + 1]
            # Unsigned indices avoid Numba's negative-index wraparound check.
            for entry_index in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
                j = np.uint64(indices[entry_index])
                x = np.float64(values[entry_index])
                if j >= np.uint64(len(sums)):
                    return False
                sums[j, 0] += weight * x * x
                sums[j, k] += first_multiplier * x
                sums[j, k + 1] += second_multiplier * x
                if include_higher_moments:
                    sums[j, -2] += weight * x * x * x
                    sums[j, -1] += weight * x * x * x * x
    return True


@kernel
def compute_csc_moments(
    matrix: CompressedArrays,
    column_start: int,
    column_stop: int,
    row_multipliers: Floats,
    sums: Floats,
    include_higher_moments: bool,
) -> bool:
    """Overwrite ``sums[column_start:column_stop]`` with the unshifted moments of CSC columns.

    Shapes, dtypes, memory order and the return value are as for `add_csr_moments`.
    """
    indptr, indices, values = matrix
    for j in range(column_start, column_stop):
        for k in range(1, row_multipliers.shape[1], 2):
            square_sum = cube_sum = fourth_power_sum = first_product = second_product = 0.0
            for entry_index in range(np.uint64(indptr[j]), np.uint64(indptr[j + 1])):
                i = np.uint64(indices[entry_index])
                x = np.float64(values[entry_index])
                if i >= np.uint64(len(row_multipliers)):
                    return False
                weighted_square = row_multipliers[i, 0] * x * x
                square_sum = square_sum + weighted_square
                cube_sum = cube_sum + weighted_square * x
                fourth_power_sum = fourth_power_sum + weighted_square * x * x
                first_product += row_multipliers[i, k] * x
                second_product += row_multipliers[i, k + 1] * x
            sums[j, 0] = square_sum
            sums[j, k] = first_product
            sums[j, k + 1] = second_product
            if include_higher_moments:
                sums[j, -2] = cube_sum
                sums[j, -1] = fourth_power_sum
    return True
