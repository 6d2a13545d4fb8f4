"""Kernels for the allele dosages that pgenlib decodes."""

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.runtime.jit import kernel


@kernel
def convert_dosages(
    reference_dosages: NDArray[np.float32],
    samples: Ints | None,
    is_swapped: Flags,
    fill_values: Floats,
    values: Floats,
    sums: Floats,
) -> None:
    """Convert `reference_dosages` (variants, file samples), in which a negative value is missing.

    Overwrite `values` (variants, rows) with the dosages of `samples`: the reference dosage d for a
    variant in `is_swapped`, and otherwise 2 − d. A missing dosage is replaced by the variant's
    entry of `fill_values`. If `samples` is None, the rows are the file's samples. Overwrite `sums`
    (variants, 2) with the sum and the number of the observed dosages. All arrays are in C order.
    """
    for variant in range(len(values)):
        dosages, row_values = reference_dosages[variant], values[variant]
        offset, sign = (0.0, 1.0) if is_swapped[variant] else (2.0, -1.0)
        fill_value, total, count = fill_values[variant], 0.0, 0.0
        for row in range(len(row_values)):
            stored_dosage = dosages[row] if samples is None else dosages[np.uint64(samples[row])]
            is_observed = stored_dosage >= 0
            dosage = offset + sign * stored_dosage
            total += dosage if is_observed else 0.0
            count += 1.0 if is_observed else 0.0
            row_values[row] = dosage if is_observed else fill_value
        sums[variant, 0] = total
        sums[variant, 1] = count
