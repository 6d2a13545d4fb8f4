"""Saddlepoint approximation to the permutation distribution of a correlation.

Let u be a term's direction and e the errors, both with mean square 1 over n observations, and ρ
their correlation. Permuting e preserves Σ eᵢ², so a permutation has correlation at least ρ if and
only if

    Σ (uᵢ eᵢ − ρ eᵢ² / 2)  ≥  n ρ / 2.

If each row instead draws its error independently, the cumulant generating function K(s) of that sum
is additive over rows, and Barndorff-Nielsen's r* approximates its tail probability from one
saddlepoint. The squared term penalises drawing an outlier twice, which is impossible in a
permutation. With this term, the tail decays at the rate of the F distribution if either u or e is
normal.

Both u and e are first reduced to histograms, which is the only O(n) step. Floating-point arrays are
float64 in C order.
"""

from math import erfc, exp, expm1, inf, log, log1p, pi

import numpy as np
from numpy import sqrt

from partialf.arrays import Floats, Ints
from partialf.kernels.vectors import dot
from partialf.runtime.jit import allocating_helper, allocating_kernel, helper

type Histogram = tuple[Floats, Floats, float]
"""Ascending bin values with mean square 1, their counts, and their minimum spacing.

The spacing is 0 unless binning is lossless.
"""

# Histogram bin width, in mean absolute deviations. Binning reduces a normal variance by about 1%.
_BIN_WIDTH = 0.4987
_MAX_BINS = 4096


@allocating_helper
def _build_histogram(values: Floats, frequencies: Floats, should_centre: bool) -> Histogram:
    """Return the `Histogram` of `values` (rows,) with `frequencies` (rows,).

    Each bin is represented by its mean. The minimum and the maximum have separate bins.
    """
    n = 0.0
    mean = 0.0
    deviation = 0.0
    min_value = inf
    max_value = -inf
    for i in range(len(values)):
        n = n + frequencies[i]
        mean = mean + frequencies[i] * values[i]
    mean /= n
    for i in range(len(values)):
        deviation += frequencies[i] * abs(values[i] - mean)
    for value in values:
        min_value = min(min_value, value)
        max_value = max(max_value, value)
    scale = 1 / max(_BIN_WIDTH * deviation / n, (max_value - min_value) / _MAX_BINS, 1e-300)
    last_bin = int((max_value - min_value) * scale) + 2
    margin = 1e-9 * (max_value - min_value)
    bins = np.zeros((last_bin + 1, 2))
    shift = mean if should_centre else 0.0
    sum_of_squares = 0.0
    for i in range(len(values)):
        value = values[i]
        frequency = frequencies[i]
        bin_index = (
            int((value - min_value) * scale)
            + (value > min_value + margin)
            + (value >= max_value - margin)
        )
        bins[np.uint64(min(bin_index, last_bin)), 0] += frequency
        bins[np.uint64(min(bin_index, last_bin)), 1] += frequency * (value - shift)
        sum_of_squares += frequency * (value - shift) ** 2
    bin_means = np.empty(last_bin + 1)
    bin_counts = np.empty(last_bin + 1)
    bin_count = 0
    binned_sum_of_squares = 0.0
    spacing = inf
    for bin_index in range(last_bin + 1):
        if bins[bin_index, 0] > 0:
            bin_means[bin_count] = bins[bin_index, 1] / bins[bin_index, 0]
            bin_counts[bin_count] = bins[bin_index, 0]
            binned_sum_of_squares += bin_counts[bin_count] * bin_means[bin_count] ** 2
            spacing = (
                min(spacing, bin_means[bin_count] - bin_means[bin_count - 1]) if bin_count else inf
            )
            bin_count += 1
    scale = sqrt(n / binned_sum_of_squares)
    for bin_index in range(bin_count):
        bin_means[bin_index] *= scale
    is_lossless = bin_count > 1 and binned_sum_of_squares > (1 - 1e-9) * sum_of_squares
    return bin_means[:bin_count], bin_counts[:bin_count], spacing * scale if is_lossless else 0.0


@helper
def _approximate_exp(x: float) -> float:
    """Return exp(x) for x ≤ 0, to within 10⁻¹², using only vectorisable arithmetic."""
    x = (x if x > -40.0 else -40.0) / 256
    x = 1 + x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    for _ in range(8):
        x *= x
    return x


@helper
def _compute_cumulants(
    s: float, summands: Floats, u: Histogram, e: Histogram, n: float, tilt_factors: Floats
) -> tuple[float, float, float]:
    """Return K(s), K′(s) and K″(s).

    ``summands[i, j]`` is the contribution of a row in bin i of `u` with an error in bin j of `e`.
    Overwrites `tilt_factors`, of the same shape, with ``exp(s * summands)``.
    """
    row_counts = u[1]
    error_counts = e[1]
    for flat_index in range(tilt_factors.size):
        tilt_factors.flat[flat_index] = _approximate_exp(s * summands.flat[flat_index])
    cgf = mean = variance = 0.0
    for i in range(len(row_counts)):
        total = first_moment = second_moment = 0.0
        for j in range(len(error_counts)):
            weight = tilt_factors[i, j] * error_counts[j]
            total += weight
            first_moment += weight * summands[i, j]
            second_moment += weight * summands[i, j] * summands[i, j]
        cgf += row_counts[i] * log(total / n)
        mean += row_counts[i] * first_moment / total
        variance += row_counts[i] * max(second_moment / total - (first_moment / total) ** 2, 0.0)
    return cgf, mean, variance


@allocating_helper
def _compute_log_count_correction(
    tilt_factors: Floats, u: Histogram, e: Histogram, n: float
) -> float:
    """Return the correction to ln p for conditioning on the observed count of each error value.

    A count with variance v equals its mean with probability about 1 / √(1 + 2πv), and the tilted
    counts have lower variance than the untilted counts. `tilt_factors` is the output of
    `_compute_cumulants`.
    """
    row_counts = u[1]
    error_counts = e[1]
    variances = np.zeros(len(e[1]))
    total = 0.0
    for i in range(len(row_counts)):
        scale = 1 / dot(tilt_factors[i], error_counts)
        for j in range(len(error_counts)):
            probability = tilt_factors[i, j] * error_counts[j] * scale
            variances[j] += row_counts[i] * probability * (1 - probability)
    for j in range(len(error_counts)):
        total += log(
            (1 + 2 * pi * error_counts[j] * (1 - error_counts[j] / n)) / (1 + 2 * pi * variances[j])
        )
    return max(total / 2, 0.0)


@helper
def _compute_log_normal_tail(z: float) -> float:
    """Return ln P(Z > z) for a standard normal Z."""
    return log(erfc(z / sqrt(2)) / 2) if z < 35 else -z * z / 2 - log(z * sqrt(2 * pi))


@allocating_helper
def _compute_log_one_sided_tail(
    u: Histogram, e: Histogram, rho: float, sign: float, is_permutation: bool
) -> float:
    """Return ln P(sign × correlation ≥ rho).

    For `sign` 1 the event was observed, so its probability is never reported as zero.
    """
    directions, row_counts, u_spacing = u
    errors, error_counts, e_spacing = e
    summands = np.empty((len(row_counts), len(error_counts)))
    tilt_factors = np.empty((len(row_counts), len(error_counts)))
    n = target = max_summand = 0.0
    for i in range(len(row_counts)):
        row_max = -inf
        for j in range(len(error_counts)):
            summands[i, j] = (sign * directions[i] - rho / 2 * errors[j]) * errors[j]
            row_max = max(row_max, summands[i, j])
        for j in range(len(error_counts)):
            # Subtracting the maximum prevents overflow in the exponential.
            summands[i, j] -= row_max
        n = n + row_counts[i]
        target = target + row_counts[i] * (rho / 2 - row_max)
        max_summand = max(max_summand, row_max)
    if target > 1e-9 * n and sign < 0:
        return -inf
    target = min(target, -1e-9 * n)
    # Solve K′(s) = target by Newton's method, bracketed because outliers make K′ nearly a step
    # function.
    low = 0.0
    high = inf
    s = min(rho / (1.01 - rho * rho), log(n + 1) / max_summand)
    for _ in range(100):
        cgf, mean, variance = _compute_cumulants(s, summands, u, e, n, tilt_factors)
        low, high = (s, high) if mean < target else (low, s)
        step = (target - mean) / variance
        if abs(step) < 1e-7 * s or high - low < 1e-7 * s:
            break
        s = s + step if low < s + step < min(high, 4 * s) else min((low + high) / 2, 4 * s)
    w = sqrt(max(2 * (s * target - cgf), 1e-6))
    v = s * sqrt(variance)
    # Continuity correction: a lattice-valued sum's tail includes the full mass of the observed
    # value.
    # Outliers also make the sum discrete, indicated by v > w, and r* would omit part of that mass.
    step = s * u_spacing * e_spacing
    v = min(v * -expm1(-step) / step if step else v, w * w / v)
    # Near the maximum possible sum r* is inaccurate, and the Chernoff bound is tight.
    log_p = min(_compute_log_normal_tail(w + log(v / w) / w), -w * w / 2) if v > 0 else -w * w / 2
    return log_p + _compute_log_count_correction(tilt_factors, u, e, n) if is_permutation else log_p


@helper
def _compute_outlier_probability(u: Histogram, e: Histogram, rho: float, n: float) -> float:
    """Return the two-sided p if one value has over half the variance of u or e, otherwise 0.

    The sum is then a multimodal mixture, with a component for each value that the outlier can be
    paired with, and the saddlepoint approximation fails. Each component is approximated as normal.
    """
    directions, row_counts, _ = u
    errors, error_counts, _ = e
    row_probability = error_probability = 0.0
    for i in range(len(row_counts)):
        for j in range(len(error_counts)):
            u_remaining_ss = n - directions[i] ** 2
            e_remaining_ss = n - errors[j] ** 2
            if min(u_remaining_ss, e_remaining_ss) < n / 2:
                conditional_mean = directions[i] * errors[j] * n / (n - 1)
                erfc_scale = sqrt(2 * max(u_remaining_ss * e_remaining_ss, 1e-12) / (n - 1))
                upper_tail = erfc((n * rho - conditional_mean) / erfc_scale)
                lower_tail = erfc((n * rho + conditional_mean) / erfc_scale)
                probability = row_counts[i] * error_counts[j] / n * (upper_tail + lower_tail) / 2
                row_probability += probability * (u_remaining_ss < n / 2)
                error_probability += probability * (e_remaining_ss < n / 2)
    return max(row_probability, error_probability)


@allocating_helper
def _compute_log_two_sided_tail(
    u: Histogram, e: Histogram, rho: float, n: float, is_permutation: bool
) -> float:
    """Return ln P(abs(correlation) ≥ rho)."""
    log_upper_tail = _compute_log_one_sided_tail(u, e, rho, 1.0, is_permutation)
    log_lower_tail = _compute_log_one_sided_tail(u, e, rho, -1.0, is_permutation)
    log_p = max(log_upper_tail, log_lower_tail) + log1p(exp(-abs(log_upper_tail - log_lower_tail)))
    outlier_probability = _compute_outlier_probability(u, e, rho, n) if is_permutation else 0.0
    return max(log_p, log(outlier_probability)) if outlier_probability > 0 else log_p


@allocating_kernel
def compute_log_tail_probabilities(
    directions: Floats,
    errors: Floats,
    frequencies: Floats,
    pairs: Ints,
    use_sign_flips: bool,
    out: Floats,
) -> None:
    """Overwrite `out` (pairs,) with the two-sided ln p of each (direction, error) pair.

    `pairs` (pairs, 2) holds int64 row indices into `directions` and `errors`, which have one vector
    per row. Element i of a vector represents ``frequencies[i]`` observations. With
    `use_sign_flips`, the null distribution randomises the sign of each product uᵢeᵢ instead of
    permuting e, which is valid under heteroskedasticity.
    """
    values = np.empty(len(frequencies))
    n = frequencies.sum()
    cached_error_index = -1
    e: Histogram = np.array([-1.0, 1.0]), np.full(2, n / 2), 2.0
    for pair_index in range(len(pairs)):
        direction = directions[pairs[pair_index, 0]]
        error = errors[pairs[pair_index, 1]]
        product = u_squared_norm = e_squared_norm = product_squared_norm = 0.0
        for i in range(len(frequencies)):
            product += frequencies[i] * direction[i] * error[i]
            u_squared_norm += frequencies[i] * direction[i] ** 2
            e_squared_norm += frequencies[i] * error[i] ** 2
            product_squared_norm += frequencies[i] * (direction[i] * error[i]) ** 2
        for i in range(len(frequencies)):
            values[i] = (
                abs(direction[i] * error[i]) if use_sign_flips else direction[i] * np.sign(product)
            )
        if not use_sign_flips and pairs[pair_index, 1] != cached_error_index:
            e = _build_histogram(error, frequencies, True)
            cached_error_index = pairs[pair_index, 1]
        rho = abs(product) / sqrt(
            n * product_squared_norm if use_sign_flips else u_squared_norm * e_squared_norm
        )
        if not rho > 1e-9:
            out[pair_index] = 0.0
        # Constant errors have a degenerate permutation distribution.
        elif len(e[0]) < 2:
            out[pair_index] = -inf
        else:
            u = _build_histogram(values, frequencies, False)
            out[pair_index] = min(
                _compute_log_two_sided_tail(u, e, min(rho, 1.0), n, not use_sign_flips), 0.0
            )
