"""Products with the whitened indicator columns of a factor, stored as one level code per row.

The indicator of a level is `sqrt_weights` in the rows of that level and 0 elsewhere. `codes` is
int64 and must be in [0, level_count); it is not bounds-checked. Other arrays are float64, in any
memory order (C order is fastest).
"""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.runtime.jit import kernel


@kernel
def add_level_sums(vectors: Floats, codes: Ints, sqrt_weights: Floats, out: Floats) -> None:
    """Add the products of `vectors` with each whitened indicator to `out`, in place.

    `vectors` is (vector_count, n), `codes` and `sqrt_weights` are (n,), and `out` is
    (vector_count, level_count).
    """
    for k in range(len(vectors)):
        vector = vectors[k]
        level_sums = out[k]
        for i in range(len(codes)):
            level_sums[np.uint64(codes[i])] += sqrt_weights[i] * vector[i]


@kernel
def subtract_level_effects(
    vectors: Floats, codes: Ints, sqrt_weights: Floats, coefficients: Floats
) -> None:
    """Subtract ``coefficients[:, codes] * sqrt_weights`` from `vectors`, in place.

    `vectors` is (vector_count, n), `codes` and `sqrt_weights` are (n,), and `coefficients` is
    (vector_count, level_count).
    """
    for k in range(len(vectors)):
        vector = vectors[k]
        level_coefficients = coefficients[k]
        for i in range(len(codes)):
            vector[i] -= sqrt_weights[i] * level_coefficients[np.uint64(codes[i])]
