"""The upper tail of the F distribution, for kernels and where SciPy underflows or is slow.

Arrays are float64, in any memory order.
"""

from math import exp, inf, lgamma, log, log1p

from numpy import sqrt

from partialf.arrays import Floats
from partialf.runtime.jit import helper, kernel

PIECES_PER_UNIT = 2
POLYNOMIAL_DEGREE = 9


@helper
def _compute_log_beta(a: float, b: float) -> float:
    """Return ln B(a, b). For large arguments, Stirling's series avoids cancellation in lgamma."""
    a, b = max(a, b), min(a, b)
    if a < 1000:
        return lgamma(a) + lgamma(b) - lgamma(a + b)
    series = (1 / a - 1 / (a + b)) / 12 - (1 / a**3 - 1 / (a + b) ** 3) / 360
    return lgamma(b) + b - b * log(a + b) - (a - 0.5) * log1p(b / a) + series


@helper
def _evaluate_continued_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of the incomplete beta function (DLMF 8.17.22), by Lentz's method."""
    fraction = 1.0
    numerator_ratio = 1.0
    denominator_ratio = 0.0
    for iteration in range(1, 10_000):
        m = iteration // 2
        numerator = -(a + m) * (a + b + m) if iteration % 2 else m * (b - m)
        coefficient = numerator * x / ((a + iteration - 1) * (a + iteration))
        numerator_ratio = 1 + coefficient / numerator_ratio
        denominator_ratio = 1 / (1 + coefficient * denominator_ratio)
        fraction *= numerator_ratio * denominator_ratio
        if iteration % 2 and abs(numerator_ratio * denominator_ratio - 1) < 1e-15:
            break
    return fraction


@helper
def compute_log_f_tail(f: float, df_num: float, df_resid: float) -> float:
    """Return ln P(F > f) for an F distribution with (df_num, df_resid) degrees of freedom."""
    if f == 0 or f == inf:
        return -f
    a = df_resid / 2
    b = df_num / 2
    odds = f / df_resid * df_num
    log_x = -log1p(odds) if odds < 1e300 else log(df_resid / df_num) - log(f)
    log_prefactor = a * log_x - b * log1p(1 / odds) - _compute_log_beta(a, b)
    x = 1 / (1 + odds)
    if odds * (a + 1) > b + 1:
        return log_prefactor - log(a * _evaluate_continued_fraction(a, b, x))
    # In this range the continued fraction converges faster for the lower tail.
    return log1p(-exp(log_prefactor) / (b * _evaluate_continued_fraction(b, a, odds * x)))


@kernel
def compute_log_f_tails(arguments: Floats, out: Floats) -> None:
    """Overwrite `out` (m,) with ln P(F > f).

    The rows of `arguments` (3, m) are f, df_num, df_resid.
    """
    for i in range(len(out)):
        out[i] = compute_log_f_tail(arguments[0, i], arguments[1, i], arguments[2, i])


@kernel
def interpolate_tail(values: Floats, scale: float, piece_coefficients: Floats) -> None:
    """Overwrite each v in `values` (m,) with ``s * polynomial(s)``, where s = √(scale × v).

    Row i of `piece_coefficients` (piece_count, DEGREE + 1), highest power first, covers
    i ≤ PIECES_PER_UNIT × s < i + 1, mapped to [−1, 1). Values beyond the last piece become the
    sentinel 1.0, which is not a valid log probability. NaN values are unchanged.
    """
    for i in range(len(values)):
        s = sqrt(scale * values[i])
        position = s * PIECES_PER_UNIT
        if position < len(piece_coefficients):
            piece_index = int(position)
            x = 2 * (position - piece_index) - 1
            total = 0.0
            for coefficient_index in range(POLYNOMIAL_DEGREE + 1):
                total = total * x + piece_coefficients[piece_index, coefficient_index]
            values[i] = s * total
        elif position > 0:
            values[i] = 1.0
