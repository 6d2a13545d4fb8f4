"""Calibration of a batch of unweighted tests of single columns that have missing values.

The limits equal the output of `compute_max_f_statistics` on each column's observed rows. One call
per column would be dominated by interpreter overhead, so kernels loop over the tests instead.
"""

from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.inference import calibration
from partialf.inference.calibration import CalibrationRequests
from partialf.kernels import observed_rows
from partialf.kernels.normality import OUTLIER_THRESHOLD, REFIT_COUNT


class ObservedVectors(NamedTuple):
    """The `vectors` and the `is_observed` mask of each test, as in `kernels.observed_rows`."""

    vectors: Floats
    is_observed: Flags

    @classmethod
    def from_columns(
        cls, basis: Floats, residuals: Floats, columns: Floats, pairs: Ints
    ) -> ObservedVectors:
        """Refit `residuals` on `basis` for each (column, response) of `pairs` (tests, 2)."""
        rank, row_count = basis.shape
        vectors = np.empty((len(pairs), rank + 2, row_count))
        is_observed = np.empty((len(pairs), row_count), np.bool_)
        observed_rows.restrict_vectors(basis, residuals, columns, pairs, vectors, is_observed)
        return cls(vectors, is_observed)


def compute_observed_limits(
    observed: ObservedVectors,
    requests: CalibrationRequests,
    variance_ratios: Floats,
    has_constant: bool,
) -> Floats:
    """Return the upper limit on the F of each test, or infinity for an uncalibrated test.

    `observed`, `requests` and `variance_ratios` have one entry per test.
    """
    is_unequal = variance_ratios > 1
    statistics = np.empty((4, len(is_unequal)))
    observed_rows.compute_observed_tails(
        *observed,
        (requests.partial_r2, is_unequal),
        has_constant,
        (OUTLIER_THRESHOLD, REFIT_COUNT),
        statistics,
    )
    log_pvalues = statistics[observed_rows.PERMUTED]
    if is_unequal.any():
        robust_log_pvalues = calibration.adjust_for_unequal_variances(
            calibration.TailStatistics(*statistics), variance_ratios
        )
        log_pvalues = np.where(is_unequal, np.maximum(log_pvalues, robust_log_pvalues), log_pvalues)
    n_obs = np.count_nonzero(observed.is_observed, axis=1)
    limits = calibration.convert_to_f_statistics(log_pvalues, requests, n_obs)
    return np.where(np.isnan(log_pvalues), np.inf, limits)
