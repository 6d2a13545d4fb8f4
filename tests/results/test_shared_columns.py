import pickle
import tracemalloc
from operator import attrgetter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import partialf as pf
from partialf.inference.solution import Solution
from partialf.runtime.sizes import BlockSizes, use_block_sizes

NO_COPIES = BlockSizes(max_copied_elements=0, tile_elements=128, blas_block_length=16)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 5))
    X[:, 4] = X[:, 0] + X[:, 1]
    return X, X[:, 0] + 1e-3 * rng.standard_normal(300)


def summarize_fit(fit):
    extended_fit = fit.add(np.arange(300) % 7)
    return [fit.coef, fit.stderr, fit.residuals, fit.drop([0]).residuals, extended_fit.coef]


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [
        {"weights": np.arange(300) % 3},
        {"cov": "HAC", "lags": 70, "time": np.arange(300)[::-1]},
        {"clusters": [np.arange(300) % 20, np.arange(300) // 20]},
        {"absorb": np.arange(300) % 11, "weights": np.arange(300) % 3, "intercept": False},
    ],
)
def test_ols_without_copy_equals_fit_of_copy(data, convert, options):
    X, y = data
    expected_results = summarize_fit(pf.ols(X, y, **options))
    with use_block_sizes(NO_COPIES):
        actual_results = summarize_fit(pickle.loads(pickle.dumps(pf.ols(convert(X), y, **options))))
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    "read_rows",
    [
        attrgetter("residuals"),
        attrgetter("leverage"),
        attrgetter("calibrated_pvalue"),
        lambda fit: fit.drop([2]).residuals,
        lambda fit: fit.add(np.arange(300)),
    ],
)
def test_fit_after_rows_of_x_are_swapped_predicts_but_reading_rows_raises_value_error(
    data, read_rows
):
    X, y = data
    original_X = X.copy()
    with use_block_sizes(NO_COPIES):
        fit = pf.ols(X, y)
    X[[7, 8], 2] = X[[8, 7], 2]
    assert_allclose(fit.predict(original_X), pf.ols(original_X, y).fitted)
    with pytest.raises(ValueError, match=r"X must not be modified after ols; .* 1 of 5 columns"):
        read_rows(fit)


@pytest.mark.large
@pytest.mark.parametrize("options", [{}, {"cov": "HAC"}, {"clusters": np.arange(120_000) % 50}])
def test_ols_on_large_array_allocates_less_than_half_of_array_size(options):
    X = np.random.default_rng(0).standard_normal((120_000, 61))
    pf.ols(X[:20_000, 1:], X[:20_000, 0], cov="HC0")  # Loading the kernels also allocates.
    tracemalloc.start()
    try:
        pf.ols(X[:, 1:], X[:, 0], threads=1, **options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2


def test_coefficients_of_fit_too_large_to_calibrate_omit_column_with_note(data):
    with use_block_sizes(NO_COPIES):
        fit = pf.ols(*data, cov="HC1")
        table = fit.coefficients
    assert "calibrated_pvalue" not in table.columns
    assert "calibrated_pvalue is omitted" in table.note
    assert_allclose(fit.calibrated_pvalue, pf.ols(*data, cov="HC1").calibrated_pvalue, rtol=1e-6)


def test_residuals_with_failed_allocation_raise_memory_error_with_size_and_fix(data, monkeypatch):
    fit = pf.ols(*data)
    monkeypatch.setattr(Solution, "residuals", property(lambda _: np.empty(2**57)))
    with pytest.raises(MemoryError, match=r"Unable to allocate 1\.00 EiB.*Use fewer rows or terms"):
        _ = fit.residuals
