"""Coefficients and variances from T = R⁻ᵀ, where X = QR. T is lower triangular.

Arrays are float64, in any memory order.
"""

import numpy as np

from partialf.arrays import Floats
from partialf.kernels.vectors import dot
from partialf.runtime.jit import allocating_kernel, kernel


@kernel
def solve_coefficients(
    T: Floats, effects: Floats, coef: Floats, unscaled_variances: Floats
) -> None:
    """Compute the coefficients ``T.T @ effects`` and the diagonal of (XᵀX)⁻¹.

    `effects` (rank,) is Qᵀy and `T` is at least (rank, rank). Overwrites the first `rank` elements
    of `coef` and `unscaled_variances`.
    """
    for i in range(len(effects)):
        coef[i] = unscaled_variances[i] = 0.0
        for j in range(i + 1):
            coef[j] += effects[i] * T[i, j]
            unscaled_variances[j] += T[i, j] * T[i, j]


@kernel
def unshift_inverse_factor(T: Floats, shift: Floats, out: Floats) -> None:
    """Convert `T` of the design ``[1, X - shift]`` to that of ``[1, X]``.

    `shift` is (rank - 1,) and `T` is at least (rank, rank). Overwrites `out` (rank, rank).
    """
    for i in range(len(out)):
        for j in range(len(out)):
            out[i, j] = T[i, j]
        out[i, 0] -= dot(shift[:i], T[i, 1:])


@allocating_kernel
def compute_max_variance_inflation(R: Floats, T: Floats, rank: int) -> float:
    """Return the maximum variance inflation factor of the columns, or NaN if any is NaN.

    Reads the leading (rank, rank) blocks of `R` and `T`. Overwrites no argument.
    """
    squared_norms = np.zeros(rank)
    unscaled_variances = np.zeros(rank)
    for i in range(rank):
        for j in range(rank):
            squared_norms[j] += R[i, j] * R[i, j]
            unscaled_variances[j] += T[i, j] * T[i, j]
    max_inflation = 0.0
    for j in range(rank):
        max_inflation = np.maximum(max_inflation, squared_norms[j] * unscaled_variances[j])
    return max_inflation
