"""Approximate forward selection on a candidate subset, to predict the next selected columns."""

import numpy as np
from numpy import sqrt
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels.vectors import add_scaled_vector, dot
from partialf.runtime.jit import kernel

type StoppingThresholds = tuple[float, float, int, float, float]
"""(df_resid, min_f, block_size, min_f_after_block, min_relative_reduction).

Each step requires F ≥ `min_f`, and after `block_size` steps also F ≥ `min_f_after_block`. Its RSS
reduction must be at least `min_relative_reduction` times the total of the earlier steps.
"""


@kernel
def run_approximate_selection(
    candidate_residuals: Floats,
    effects: Floats,
    rss: float,
    thresholds: StoppingThresholds,
    scratch: tuple[NDArray[np.float32], Floats],
    selected: Ints,
) -> int:
    """Run forward selection from candidate ``selected[0]``, and return the number of steps.

    `candidate_residuals` (candidates, n) is orthogonal to the model, and `effects` (candidates,)
    holds xᵀr / ‖x‖ for each of its rows x; both are float64. `scratch` is a float32 array
    (candidates, n), which is precise enough for a prediction, and a float64 array
    (1 + max_steps, candidates). C order is fastest.

    Overwrites `effects`, `scratch` and `selected` (max_steps,), which receives the int64 candidate
    indices in order of entry.
    """
    df_resid, min_f, block_size, min_f_after_block, min_relative_reduction = thresholds
    vectors, workspace = scratch
    explained_ss = 0.0
    residual_squared_norms = workspace[0]
    cholesky_factor = workspace[1:]
    for j in range(len(residual_squared_norms)):
        residual_squared_norms[j] = 1.0
        inverse_norm = 1 / sqrt(dot(candidate_residuals[j], candidate_residuals[j]) + 1e-300)
        for i in range(vectors.shape[1]):
            vectors[j, i] = inverse_norm * candidate_residuals[j, i]
    current = selected[0]
    for step in range(len(selected)):
        selected[step] = current
        inverse_norm = 1 / sqrt(residual_squared_norms[current])
        effect = effects[current] * inverse_norm
        best_index = -1
        max_reduction = 0.0
        residual_squared_norms[current] = 0.0
        products = cholesky_factor[step]
        for j in range(len(residual_squared_norms)):
            product_float32 = np.float32(0)
            for i in range(vectors.shape[1]):
                product_float32 += vectors[j, i] * vectors[current, i]
            products[j] = product_float32
        for previous_step in range(step):
            add_scaled_vector(
                -cholesky_factor[previous_step, current], cholesky_factor[previous_step], products
            )
        for j in range(len(residual_squared_norms)):
            products[j] *= inverse_norm
            residual_squared_norms[j] -= products[j] * products[j]
            effects[j] -= effect * products[j]
            if (
                residual_squared_norms[j] > 1e-5
                and effects[j] * effects[j] > max_reduction * residual_squared_norms[j]
            ):
                best_index = j
                max_reduction = effects[j] * effects[j] / residual_squared_norms[j]
        explained_ss += effect * effect
        if step + 1 == block_size:
            min_f = max(min_f, min_f_after_block)
        min_partial_r2 = min_f / (min_f + max(df_resid - step - 1, 1.0))
        min_reduction = max(
            (rss - explained_ss) * min_partial_r2, explained_ss * min_relative_reduction
        )
        if best_index < 0 or max_reduction < min_reduction:
            return step + 1
        current = best_index
    return len(selected)
