"""A conservative filter for pairwise interactions, from sums over a tile of column pairs.

For columns a and b, let p be their whitened product, and u and v their residuals on the covariates,
normalised to unit length. The interaction test uses the residual of p on the covariates, u and v.
Below, w is the row weights and r is the normalised response residual.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import sqrt
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.runtime.jit import allocating_kernel, kernel

ALIASED, BELOW_THRESHOLD, NEEDS_RECHECK = range(3)


class TileColumns(NamedTuple):
    """The columns x along one axis of a tile, with unit whitened norm. Arrays are float64."""

    coordinates: Floats
    """(rank, columns): products with the covariate basis, divided by ‖x⊥‖."""
    inverse_residual_norms: Floats
    """(columns,): 1 / ‖x⊥‖, where x⊥ is the residual of x on the covariates."""
    effect: Floats
    """(columns,): uᵀr."""


@kernel
def add_scaled_products(
    products: NDArray[Any],
    code_offsets: Floats,
    limb_sums: Floats,
    a_scales: Floats,
    b_scales: Floats,
    out: Floats,
) -> None:
    """Add the scaled products of offset codes with limbs to `out` (columns of a, columns of b).

    `products` is int32, and at least as large as `out`. Column i of a equals its codes plus
    ``code_offsets[i]``, and the limbs of column j of b sum to ``limb_sums[j]``.
    """
    for i in range(len(out)):
        row_products, out_row, offset, scale = products[i], out[i], code_offsets[i], a_scales[i]
        for j in range(len(out_row)):
            out_row[j] += (row_products[j] + offset * limb_sums[j]) * scale * b_scales[j]


@allocating_kernel
def classify_pairs(
    sums: Floats,
    a: TileColumns,
    b: TileColumns,
    min_partial_r2: float,
    relative_error: float,
    residual_error: float,
    out: NDArray[Any],
) -> None:
    """Overwrite `out` with ALIASED, BELOW_THRESHOLD or NEEDS_RECHECK for each pair.

    `out` is an integer array of shape (columns of a, columns of b). `sums` is float64 of shape
    (5 + rank, *out.shape), and holds Σ w a b, pᵀp, pᵀr, Σ w a² b, Σ w a b², then the product of p
    with each basis vector. All arrays are in C order.

    The error of each sum is at most `relative_error` times the norms of its two vectors, and the
    error of pᵀr is at most `residual_error` times ‖p‖. A pair is BELOW_THRESHOLD only if the upper
    bound on its partial R² is less than `min_partial_r2`.
    """
    rank, column_count = b.coordinates.shape
    # The loop over the basis is outside the loops over j, so that the inner loops vectorise.
    adjusted = np.empty((4, column_count))
    cosines, products_with_a, products_with_b, residual_squares = (
        adjusted[0],
        adjusted[1],
        adjusted[2],
        adjusted[3],
    )
    for i in range(len(a.inverse_residual_norms)):
        a_inverse_norm, effect_u = a.inverse_residual_norms[i], a.effect[i]
        for j in range(column_count):
            cosines[j] = sums[0, i, j] * a_inverse_norm * b.inverse_residual_norms[j]
            products_with_b[j] = sums[4, i, j] * b.inverse_residual_norms[j]
        for j in range(column_count):
            products_with_a[j] = sums[3, i, j] * a_inverse_norm
            residual_squares[j] = sums[1, i, j]
        for k in range(rank):
            a_coordinate, b_coordinates = a.coordinates[k, i], b.coordinates[k]
            basis_products = sums[5 + k, i]
            for j in range(column_count):
                cosines[j] -= a_coordinate * b_coordinates[j]
                products_with_b[j] -= b_coordinates[j] * basis_products[j]
            for j in range(column_count):
                products_with_a[j] -= a_coordinate * basis_products[j]
                residual_squares[j] -= basis_products[j] * basis_products[j]
        for j in range(column_count):
            squared_norm, p_dot_residual = sums[1, i, j], sums[2, i, j]
            cosine, residual_squared_norm = cosines[j], residual_squares[j]
            p_dot_u, p_dot_v = products_with_a[j], products_with_b[j]
            # Orthogonalise v against u (Gram–Schmidt).
            sine = sqrt(max(1 - cosine * cosine, 1e-30))
            p_dot_v = (p_dot_v - cosine * p_dot_u) / sine
            effect_v = (b.effect[j] - cosine * effect_u) / sine
            residual_squared_norm -= p_dot_u * p_dot_u + p_dot_v * p_dot_v
            rss = 1 - effect_u * effect_u - effect_v * effect_v
            cross_product = abs(p_dot_residual - p_dot_u * effect_u - p_dot_v * effect_v)
            # Errors grow as the residual norms of a and b shrink, and as u and v become collinear.
            error_amplification = (a_inverse_norm + b.inverse_residual_norms[j]) / sine
            error_bound = (
                relative_error
                * (2 + sqrt(rank))
                * (1 + error_amplification)
                * (1 + error_amplification)
            )
            fitted_norm = sqrt(max(1 - rss, 0.0))
            cross_product += (residual_error + error_bound * fitted_norm) * sqrt(squared_norm)
            residual_squared_norm = residual_squared_norm - error_bound * squared_norm
            rss = rss - error_bound * fitted_norm * fitted_norm
            is_below_threshold = (
                (residual_squared_norm > 0)
                & (rss > 0)
                & (cross_product * cross_product < min_partial_r2 * residual_squared_norm * rss)
                & (error_bound < 0.5)
            )
            status = BELOW_THRESHOLD if is_below_threshold else NEEDS_RECHECK
            out[i, j] = ALIASED if squared_norm == 0 else status
