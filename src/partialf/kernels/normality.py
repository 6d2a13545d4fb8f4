"""Skewness and kurtosis checks that determine whether a test requires calibration.

Arrays may be in any memory order, and are float64 unless stated otherwise.
"""

from numpy import sqrt

from partialf.arrays import Flags, Floats
from partialf.kernels.vectors import dot, scale_vector
from partialf.runtime.jit import kernel

OUTLIER_THRESHOLD = 4.0
"""In units of the mean absolute residual. For normal errors this is 3.2 standard deviations."""
REFIT_COUNT = 10
"""The refits without outliers. Each multiplies an outlier's remaining influence by its leverage."""


@kernel
def normalize_and_compute_moments(
    vectors: Floats, frequencies: Floats, n: float, out: Floats
) -> None:
    """Scale each whitened row of `vectors` (m, rows) to unit norm, in place.

    `frequencies` (rows,) sums to the observation count `n`. Overwrites `out` (m, 2) with the
    absolute skewness and the absolute excess kurtosis of each vector, both about zero.
    """
    has_frequencies = n != len(frequencies) or dot(frequencies, frequencies) != n
    for vector_index in range(len(vectors)):
        vector = vectors[vector_index]
        third_moment = 0.0
        fourth_moment = 0.0
        scale_vector(1 / sqrt(dot(vector, vector) + 1e-300), vector, vector)
        for i in range(len(vector)):
            value = vector[i] / sqrt(frequencies[i]) if has_frequencies else vector[i]
            third_moment += vector[i] * vector[i] * value
            fourth_moment += vector[i] * vector[i] * value * value
        out[vector_index, 0] = abs(third_moment * sqrt(n))
        out[vector_index, 1] = abs(fourth_moment * n - 3)


@kernel
def mark_nearly_normal(
    term_moments: Floats, residual_moments: Floats, partial_r2: Floats, n: float, out: Flags
) -> None:
    """Overwrite `out` (tests,), bool, with whether the F distribution is accurate for each test.

    `term_moments` and `residual_moments` (tests, 2) are the output of
    `normalize_and_compute_moments`, and `partial_r2` is (tests,). The leading Edgeworth corrections
    to ln p must be at most 0.1, or a few per cent of ln p in the far tail. One standard error is
    added to each moment to account for sampling error. Upper bounds on the moments yield a
    sufficient condition.
    """
    skew_error = sqrt(6 / n)
    kurtosis_error = sqrt(24 / n)
    for test_index in range(len(out)):
        z = sqrt(n * partial_r2[test_index])
        skew = (
            (term_moments[test_index, 0] + skew_error)
            * (residual_moments[test_index, 0] + skew_error)
            / sqrt(n)
        )
        kurtosis = (
            (term_moments[test_index, 1] + kurtosis_error)
            * (residual_moments[test_index, 1] + kurtosis_error)
            / n
        )
        log_p_error = z * z * z * (skew / 6 + kurtosis * z / 24)
        out[test_index] = log_p_error <= 0.1 or log_p_error <= z * z * min(z / 400, 0.1)
