"""Products of standardised genotypes between all pairs of samples, by table lookup.

The calls of a sample at three variants have 64 possible *codes*. For a *strip* of samples, a table
holds the three variants' contribution to the products for each code. One vector addition then
replaces three multiply-adds. Floating-point arrays are float64, and all arrays are in C order.
"""

import numpy as np
from numpy import sqrt
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats
from partialf.kernels.simd import VECTOR_WIDTH, load_vector, store_vector
from partialf.kernels.vectors import fill_vector
from partialf.runtime.jit import allocating_kernel, helper, kernel

type Offsets = NDArray[np.uint16]
"""(chunks, samples × `TABLE_COUNT`): the start index of each sample's entry in each table."""

STRIP_WIDTH = max(16, VECTOR_WIDTH)
TABLE_COUNT = 8
"""The tables of one *chunk* of variants. Their frequent entries together fit in the L1 cache."""
CHUNK_VARIANTS = 3 * TABLE_COUNT
# The padding prevents equal codes of different tables from sharing a cache set.
_TABLE_STRIDE = (64 + 5) * STRIP_WIDTH
TABLE_ELEMENTS = TABLE_COUNT * _TABLE_STRIDE

_MISSING_CALL = 3.0


@kernel
def compute_standardization(counts: Floats, means: Floats, scales: Floats, is_call: Flags) -> None:
    """Overwrite `means`, `scales` and `is_call` (variants,) for `counts` (variants, samples).

    With allele frequency p among the non-missing counts, the mean is 2p and the scale is
    1 / √(2p(1 − p)), or 0 for a monomorphic variant. `is_call` is whether all counts are integers.
    """
    for variant in range(len(counts)):
        values = counts[variant]
        total = observed_count = fractions = 0.0
        for i in range(len(values)):
            value = values[i]
            # The comparisons are false for NaN. Unlike `isnan`, they let the loop vectorise.
            observed_count += 1.0 if value >= 0 else 0.0
            value = value if value > 0 else 0.0
            total += value
            fractions += abs(value * (value - 1) * (value - 2))
        means[variant] = total / max(observed_count, 1.0)
        variance = means[variant] * (1 - means[variant] / 2)
        scales[variant] = 1 / sqrt(variance) if variance > 0 else 0.0
        is_call[variant] = fractions == 0


@allocating_kernel
def encode_calls(counts: Floats, offsets: Offsets) -> None:
    """Overwrite `offsets` from `counts` (variants, samples), whose values are 0, 1, 2 and NaN.

    A code has two bits per variant. Variants beyond the end of `counts` are encoded as call 0.
    """
    codes = np.empty(counts.shape[1])
    for index in range(len(offsets) * TABLE_COUNT):
        fill_vector(0.0, codes)
        for variant in range(3 * index, min(3 * index + 3, len(counts))):
            values, factor = counts[variant], 4.0 ** (variant % 3)
            for i in range(len(codes)):
                value = values[i]
                codes[i] += factor * (value if value >= 0 else _MISSING_CALL)
        chunk_offsets, table = offsets[index // TABLE_COUNT], index % TABLE_COUNT
        for i in range(len(codes)):
            offset = table * _TABLE_STRIDE + int(codes[i]) * STRIP_WIDTH
            chunk_offsets[i * TABLE_COUNT + table] = offset


@helper
def _build_table(values: Floats, strip_values: Floats, table: Floats) -> None:
    """Overwrite `table` (64 × STRIP_WIDTH,) for three variants.

    `values` (3, 4) are the standardised values by call, and `strip_values` (3, STRIP_WIDTH) are the
    standardised values of the strip's samples.
    """
    for lane in range(0, STRIP_WIDTH, VECTOR_WIDTH):
        first = load_vector(strip_values[0], lane, VECTOR_WIDTH)
        second = load_vector(strip_values[1], lane, VECTOR_WIDTH)
        third = load_vector(strip_values[2], lane, VECTOR_WIDTH)
        for high_code in range(16):
            high_sum = second * values[1, high_code & 3] + third * values[2, high_code >> 2]
            for call in range(4):
                start = (4 * high_code + call) * STRIP_WIDTH + lane
                store_vector(table, start, VECTOR_WIDTH, first * values[0, call] + high_sum)


@helper
def _load_entry(tables: Floats, offsets: Offsets, index: int, lane: int) -> Floats:
    """Return the vector at `lane` of the entry that starts at ``offsets[index]``."""
    return load_vector(tables, int(offsets[np.uint64(index)]) + lane, VECTOR_WIDTH)


@helper
def _sum_four_entries(tables: Floats, offsets: Offsets, index: int, lane: int) -> Floats:
    """Add the entries of four `offsets` from `index` on, in pairs to shorten the latency."""
    first = _load_entry(tables, offsets, index, lane)
    second = _load_entry(tables, offsets, index + 1, lane)
    third = _load_entry(tables, offsets, index + 2, lane)
    fourth = _load_entry(tables, offsets, index + 3, lane)
    return (first + second) + (third + fourth)


@allocating_kernel
def accumulate_strip(
    offsets: Offsets, values: Floats, first_sample: int, tables: Floats, sums: Floats
) -> None:
    """Add to `sums` the products of the strip that starts at `first_sample` with later samples.

    `values` (chunks × CHUNK_VARIANTS, 4) are the standardised values by call. `sums` is a flattened
    (samples − `first_sample`, STRIP_WIDTH). `tables` (TABLE_ELEMENTS,) is overwritten. `sums` and
    `tables` should be aligned to a cache line.
    """
    strip_values = np.zeros((3, STRIP_WIDTH))
    sample_count = len(sums) // STRIP_WIDTH
    for chunk in range(len(offsets)):
        chunk_offsets = offsets[chunk][first_sample * TABLE_COUNT :]
        for table in range(TABLE_COUNT):
            table_values = values[chunk * CHUNK_VARIANTS + 3 * table :]
            table_start = table * _TABLE_STRIDE
            for i in range(min(STRIP_WIDTH, sample_count)):
                code = (int(chunk_offsets[i * TABLE_COUNT + table]) - table_start) // STRIP_WIDTH
                for variant in range(3):
                    strip_values[variant, i] = table_values[variant, code >> 2 * variant & 3]
            _build_table(table_values, strip_values, tables[table_start:])
        for i in range(sample_count):
            for lane in range(0, STRIP_WIDTH, VECTOR_WIDTH):
                total = _sum_four_entries(tables, chunk_offsets, i * TABLE_COUNT, lane)
                total = total + _sum_four_entries(tables, chunk_offsets, i * TABLE_COUNT + 4, lane)
                start = i * STRIP_WIDTH + lane
                total = total + load_vector(sums, start, VECTOR_WIDTH)
                store_vector(sums, start, VECTOR_WIDTH, total)
