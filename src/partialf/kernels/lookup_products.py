"""Float64 products of vectors with columns of base-3 digits, by table lookup.

Four rows of a column have 81 possible values. A table holds the contribution of each to the
products with several vectors, so one addition replaces four multiply-adds and all decoding (the
method of Four Russians). All columns share the tables.

A *table index* is the byte d₀ + 3 d₁ + 9 d₂ + 27 d₃ of the digits in four consecutive rows. A
*word* is 8 table indices, or 32 rows.
"""

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.kernels.intrinsics import LaneTemplate, sum_rows
from partialf.runtime.jit import allocating_kernel

WORD_ROWS = 32


@allocating_kernel
def add_lookup_products(
    table_indices: NDArray[np.uint64],
    V: Floats,
    first_row: int,
    digit_values: Floats,
    lane_template: LaneTemplate,
    out: Floats,
) -> None:
    """Add Σᵢ ``digit_values[k, digit(i, j)] * V[k, first_row + i]`` to ``out[k, j]``.

    `table_indices` is (words, at least columns), with the first rows in each word's lowest byte.
    `V` is (vectors, rows), and is treated as zero beyond its last row. `digit_values` is
    (vectors, 3) and `out` is (vectors, columns). There are at most ``len(lane_template)`` vectors.
    All arrays are in C order.
    """
    lane_count = len(lane_template)
    vector_count, column_count = out.shape
    row_terms = np.zeros((3 * WORD_ROWS, lane_count))
    pair_sums = np.empty((9 * WORD_ROWS // 2, lane_count))
    tables = np.empty((81 * WORD_ROWS // 4, lane_count))
    totals = np.zeros((column_count, lane_count))
    for word_index in range(len(table_indices)):
        row_start = first_row + WORD_ROWS * word_index
        for k in range(vector_count):
            values = V[k, row_start:]
            zero_value, one_value, two_value = (
                digit_values[k, 0],
                digit_values[k, 1],
                digit_values[k, 2],
            )
            for i in range(WORD_ROWS):
                value = values[i] if i < len(values) else 0.0
                row_terms[3 * i, k] = zero_value * value
                row_terms[3 * i + 1, k] = one_value * value
                row_terms[3 * i + 2, k] = two_value * value
        for pair in range(WORD_ROWS // 2):
            for high in range(3):
                for low in range(3):
                    sum_rows(
                        pair_sums,
                        9 * pair + 3 * high + low,
                        row_terms,
                        6 * pair + 3 + high,
                        row_terms,
                        (6 * pair + low,),
                        lane_template,
                    )
        for table in range(WORD_ROWS // 4):
            for high in range(9):
                for low in range(9):
                    sum_rows(
                        tables,
                        81 * table + 9 * high + low,
                        pair_sums,
                        18 * table + 9 + high,
                        pair_sums,
                        (18 * table + low,),
                        lane_template,
                    )
        words = table_indices[word_index]
        for j in range(column_count):
            # Loads limit this loop, so shifts extract the table indices from one word.
            word = np.int64(words[j])
            table_rows = (
                word & 255,
                (word >> 8 & 255) + 81,
                (word >> 16 & 255) + 2 * 81,
                (word >> 24 & 255) + 3 * 81,
                (word >> 32 & 255) + 4 * 81,
                (word >> 40 & 255) + 5 * 81,
                (word >> 48 & 255) + 6 * 81,
                (word >> 56 & 255) + 7 * 81,
            )
            sum_rows(totals, j, totals, j, tables, table_rows, lane_template)
    for k in range(vector_count):
        for j in range(column_count):
            out[k, j] += totals[j, k]
