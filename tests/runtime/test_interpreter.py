"""Tests of when uncached kernels are interpreted, and that interpretation preserves results."""

import math
import os
import pickle
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import numba
import numpy as np
import pytest

import partialf as pf
from partialf.kernels import dense_copies, dense_moments, numpy_equivalents, vectors
from partialf.runtime import interpreter
from partialf.runtime.jit import helper, kernel
from partialf.runtime.transaction import Transaction

pytestmark = pytest.mark.skipif(numba.config.DISABLE_JIT, reason="JIT compilation is disabled")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Simulate a new process with an empty cache, for the kernels that a test defines."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(interpreter, "_is_enabled", True)
    monkeypatch.setattr(interpreter, "_call_counter", count(1))


def add_to_first_element(values, increment):
    values[0] += increment
    return values[0], values[0] > 0


def increment_and_take_logarithm(values, argument):
    values[0] += 1
    return math.log(argument)


@helper
def sum_indices(length):
    total = 0
    for index in range(length):
        total += index
    return total


def increment_and_sum_indices(values, repetition_count, length):
    values[0] += 1
    total = 0
    for _ in range(repetition_count):
        total += sum_indices(length)
    return total


@pytest.mark.usefixtures("empty_cache")
class TestUncachedKernel:
    def test_first_call_is_interpreted_and_returns_python_scalars(self):
        dispatcher, values = kernel(add_to_first_element), np.ones(2)
        result = dispatcher(values, 2.0)
        assert (result, values.tolist()) == ((3, True), [3, 1])
        assert list(map(type, result)) == [float, bool]
        assert not dispatcher.signatures

    @pytest.mark.parametrize(("repetition_count", "length"), [(1, 10**9), (10**6, 1000)])
    def test_long_call_is_rolled_back_and_compiled(self, repetition_count, length):
        dispatcher, values = kernel(increment_and_sum_indices), np.zeros(1)
        total = dispatcher(values, repetition_count, length)
        assert (total, values[0]) == (repetition_count * math.comb(length, 2), 1)
        assert dispatcher.signatures

    def test_short_calls_are_compiled_after_accumulating_time_limit(self):
        dispatcher, values = kernel(increment_and_sum_indices), np.zeros(1)
        for _ in range(1000):
            dispatcher(values, 100, 1000)
        assert values[0] == 1000
        assert dispatcher.signatures

    def test_call_that_raises_in_python_is_rolled_back_and_compiled(self):
        values = np.zeros(1)
        assert kernel(increment_and_take_logarithm)(values, 0.0) == -np.inf
        assert values[0] == 1

    def test_call_with_float32_array_computes_in_float64(self):
        dispatcher, values = kernel(add_to_first_element), np.ones(1, np.float32)
        # In float32 the increment rounds to a tie, and the sum then rounds to 1.
        dispatcher(values, 2.0**-24 + 2.0**-50)
        assert values[0] > 1

    @pytest.mark.parametrize("element_counts", [[1, 1, 1, 1], [10**8]], ids=["repeated", "large"])
    def test_call_after_repeated_or_large_public_calls_is_compiled(self, element_counts):
        for element_count in element_counts:
            interpreter.record_call(element_count)
        dispatcher = kernel(add_to_first_element)
        dispatcher(np.ones(1), 1.0)
        assert dispatcher.signatures

    def test_successive_processes_interpret_then_compile_then_load(self, monkeypatch):
        def count_misses_and_hits(start_time):
            monkeypatch.setattr(interpreter, "_IMPORT_TIME", start_time)
            dispatcher = kernel(add_to_first_element)
            dispatcher(np.ones(1), 1.0)
            return dispatcher.stats.cache_misses.total(), dispatcher.stats.cache_hits.total()

        before, after = time.time() - 60, time.time() + 60
        # The second process started before the first wrote its marker, as a parallel worker does.
        counts = list(map(count_misses_and_hits, [before, before, after, before]))
        assert counts == [(0, 0), (0, 0), (1, 0), (0, 1)]


def test_transaction_with_overlapping_views_preserves_overlap_and_concurrent_writes():
    matrix = np.zeros((2, 4))
    record = np.zeros(1, [("count", np.int64)])
    transaction = Transaction((matrix[:, :2], (matrix[::-1, 1], record[0])))
    block, (reversed_column, record_copy) = transaction.arguments
    block += [[1, 2], [3, 4]]
    reversed_column *= [10, 100]
    record_copy["count"] = 5
    matrix[0, 3] = 7
    assert (matrix.sum(), record["count"].item()) == (7, 0)
    transaction.commit_changes()
    assert (matrix.tolist(), record["count"].item()) == ([[1, 200, 0, 7], [3, 40, 0, 0]], 5)


def get_addresses(X):
    return (
        X.ctypes.data + X.strides[1] * np.arange(X.shape[1]),
        X.strides[0] * np.arange(len(X)),
        np.empty(0, X.dtype),
    )


@pytest.mark.parametrize(
    ("compiled_kernel", "order", "vector_count", "dtype", "is_imputed"),
    [
        (dense_moments.add_moments_row_major, "C", 2, np.float64, False),
        (dense_moments.add_moments_tiled, "C", 9, np.int8, True),
        (dense_moments.add_moments_column_major, "F", 5, np.float32, True),
    ],
)
def test_add_moments_in_numpy_equals_kernel(
    compiled_kernel, order, vector_count, dtype, is_imputed
):
    rng = np.random.default_rng(0)
    X = np.asarray(rng.integers(-100, 100, (50, 37)), dtype, order)
    imputation = (float(X[5, 5]), rng.random(37)) if is_imputed else None
    inputs = *get_addresses(X), imputation, rng.random(37), rng.random(50)
    V = rng.standard_normal((vector_count, 50))
    actual, expected = np.ones((2, vector_count + 3, 40))
    numpy_equivalents._add_moments(*inputs, V, (3, 48), actual[:-2], actual[-2:], 2)
    compiled_kernel(*inputs, V, (3, 48), expected[:-2], expected[-2:], 2)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_gather_columns_in_numpy_equals_kernel():
    X = np.arange(60.0).reshape(6, 10)[::-2, 1::3]
    actual, expected = np.zeros((2, 3, 5))
    numpy_equivalents._gather_columns(*get_addresses(X), 2, actual, 1)
    dense_copies.gather_columns(*get_addresses(X), 2, expected, 1)
    np.testing.assert_array_equal(actual, expected)


def test_combine_rows_in_numpy_skips_rows_of_trailing_zero_coefficients():
    coefficients, rows = np.array([2.0, 0, 3, 0]), np.arange(20.0).reshape(4, 5)
    rows[-1] = np.nan
    actual, expected = np.ones((2, 3))
    numpy_equivalents._combine_rows(coefficients, rows, 1, actual)
    vectors.combine_rows(coefficients, rows, 1, expected)
    assert actual.tolist() == expected.tolist() == [35, 40, 45]


def compute_results():
    """Return the selections and statistics of calls on skewed data with tied columns."""
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(150, 60))
    X[:, 7], X[:, 8] = X[:, 1], 1.0
    y = X[:, :3].sum(axis=1) + rng.exponential(size=150)
    selection, screening = pf.stepwise(X, y), pf.screen(X, y)
    return (
        selection.steps["term"].astype(float),
        selection.steps["f"],
        selection.fit.coef,
        screening.top(10)["term"].astype(float),
        screening.top(10)["f"],
        screening.calibrated_pvalue,
        pf.ols(X[:, :3], y).stderr,
    )


def run_with_empty_cache(function, cache_directory):
    """Return the result of this module's `function` in a new process that may interpret kernels."""
    code = f"""
import pickle, sys
from tests.runtime.test_interpreter import {function.__name__} as function
pickle.dump(function(), sys.stdout.buffer)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory), "PARTIALF_INTERPRET": "1"}
    command = [sys.executable, "-c", code]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    return pickle.loads(output)


def test_public_calls_with_empty_cache_compile_nothing_and_equal_compiled_results(tmp_path):
    results = run_with_empty_cache(compute_results, tmp_path)
    assert not list(tmp_path.rglob("*.nbc"))
    for actual, expected in zip(results, compute_results(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


def cross_validate_small_search():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100, 8))
    return pf.forward(X, X[:, 0] + rng.standard_normal(100), criterion="cv", rng=0).cv["mse"]


def test_cross_validation_with_empty_cache_compiles_no_batch_kernel_and_equals_batch(tmp_path):
    errors = run_with_empty_cache(cross_validate_small_search, tmp_path)
    assert not [*tmp_path.rglob("batch_*.nbc"), *tmp_path.rglob("held_out*.nbc")]
    np.testing.assert_allclose(errors, cross_validate_small_search(), rtol=1e-12)
