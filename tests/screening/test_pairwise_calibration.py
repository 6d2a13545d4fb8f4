"""Batched calibration under missing="pairwise", against one calibration per term."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.screening.statistics import pairwise


@pytest.mark.parametrize(
    ("row_count", "covariate_count", "response_count", "intercept", "has_unequal_variances"),
    [
        (24, 3, 1, True, True),
        (300, 0, 1, True, False),
        (300, 0, 2, False, False),
        (300, 3, 1, True, False),
        (300, 3, 3, False, True),
        (2500, 2, 2, True, True),
    ],
)
def test_screen_with_batched_calibration_equals_calibration_of_each_term(
    monkeypatch, row_count, covariate_count, response_count, intercept, has_unequal_variances
):
    rng = np.random.default_rng(row_count)
    Z, signal = rng.standard_normal((row_count, 3)), rng.standard_normal((row_count, 1))
    noise = rng.standard_normal((row_count, response_count))
    Y = np.exp(signal + noise / 4 + has_unequal_variances * Z[:, :1] / 2)
    X = np.exp(rng.standard_normal((row_count, 30)) + signal * np.linspace(0, 3, 30))
    X[rng.random(X.shape) < 0.08] = np.nan
    Y[:2, -1] = np.nan
    covariates = Z[:, :covariate_count] if covariate_count else None
    options = {"covariates": covariates, "intercept": intercept, "missing": "pairwise"}
    # Weighted tests are calibrated one term at a time.
    expected = pf.screen(X, Y, weights=np.ones(row_count), **options)
    monkeypatch.delattr(pairwise.PairwiseStatistic, "_test_complete_rows")
    result = pf.screen(X, Y, **options)
    assert np.count_nonzero(result.calibrated_pvalue > 2 * result.pvalue) >= 3
    assert_allclose(result.log10_calibrated_pvalue, expected.log10_calibrated_pvalue, rtol=1e-7)
