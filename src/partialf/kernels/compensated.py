"""Residuals and their products in double-double precision, for iterative refinement.

The error-free transformations (Knuth's sum, Dekker's product) require strict IEEE rounding, so
these kernels are compiled without fastmath. Arrays are float64, in any memory order.
"""

from partialf.arrays import Floats
from partialf.runtime.jit import strict_helper, strict_kernel


@strict_helper
def _add_with_error(a: float, b: float) -> tuple[float, float]:
    """Return the rounded ``a + b`` and its exact rounding error."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


@strict_helper
def _split_significand(a: float) -> tuple[float, float]:
    """Split `a` into high and low parts of at most 26 significant bits each."""
    scaled = 134217729.0 * a  # 2²⁷ + 1
    high = scaled - (scaled - a)
    return high, a - high


@strict_helper
def _multiply_with_error(a: float, b: float) -> tuple[float, float]:
    """Return the rounded ``a * b`` and its exact rounding error."""
    a_high, a_low = _split_significand(a)
    b_high, b_low = _split_significand(b)
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@strict_kernel
def subtract_fitted_values(columns: Floats, coef: Floats, residual: Floats) -> None:
    """Subtract ``coef @ columns`` from `residual`, in place.

    `columns` is (k, n). `coef` (2, k) and `residual` (2, n) hold high parts in row 0 and low parts
    in row 1.
    """
    high = residual[0]
    low = residual[1]
    for j in range(len(columns)):
        column = columns[j]
        negated_coef_high = -coef[0, j]
        negated_coef_low = -coef[1, j]
        for i in range(len(high)):
            product, product_error = _multiply_with_error(column[i], negated_coef_high)
            high[i], sum_error = _add_with_error(high[i], product)
            low[i] += sum_error + product_error + column[i] * negated_coef_low


@strict_kernel
def compute_weighted_products(
    columns: Floats, weights: Floats, residual: Floats, out: Floats
) -> None:
    """Overwrite `out` (2, k) with the high and low parts of ``columns @ (weights * residual)``.

    `columns` is (k, n) and `weights` is (n,). `residual` (2, n) holds high and low parts, and is
    overwritten with ``weights * residual``.
    """
    high = residual[0]
    low = residual[1]
    for i in range(len(high)):
        value, value_error = _add_with_error(high[i], low[i])
        high[i], error = _multiply_with_error(value, weights[i])
        low[i] = error + value_error * weights[i]
    for j in range(len(columns)):
        total = total_error = 0.0
        for i in range(len(high)):
            product, product_error = _multiply_with_error(columns[j, i], high[i])
            total, sum_error = _add_with_error(total, product)
            total_error += sum_error + product_error + columns[j, i] * low[i]
        out[0, j] = total
        out[1, j] = total_error
