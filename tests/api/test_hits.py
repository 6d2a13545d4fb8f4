import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import partialf as pf
from tests.oracle import apply_small_blocks, generate_problems, make_sparse_regression


def assert_hits_equal_screen(X, Y, max_pvalue, **options):
    hits = pf.screen_hits(X, Y, max_pvalue=max_pvalue, **options)
    all_tests = pf.screen(X, Y, **options).table
    expected = {
        (row["term"], row["response"]): row for row in all_tests[all_tests["pvalue"] <= max_pvalue]
    }
    assert sorted(zip(hits["term"], hits["response"], strict=True)) == sorted(expected)
    for row in hits:
        column_names = ["f", "df_num", "df_resid", "pvalue", "coef", "stderr"]
        expected_row = expected[row["term"], row["response"]]
        assert_allclose(
            [row[name] for name in column_names],
            [expected_row[name] for name in column_names],
            rtol=1e-7,
        )
    assert (np.diff(hits["log10_calibrated_pvalue"]) > -1e-9).all()


@given(generate_problems(columns=(1, 25)), st.sampled_from([1e-3, 0.05, 1.0]), st.booleans())
def test_screen_hits_on_random_problems_equals_filtered_screen(
    problem, max_pvalue, use_small_blocks
):
    Y = problem.y[:, None] + np.random.default_rng(0).standard_normal((len(problem.y), 7))
    with apply_small_blocks(use_small_blocks):
        assert_hits_equal_screen(problem.X, Y, max_pvalue, **problem.options)


@pytest.mark.parametrize("mean", [0, 1e6])
@pytest.mark.parametrize("row_count", [300, 20_000])
@pytest.mark.large
def test_screen_hits_with_threshold_adjacent_to_pvalue_returns_exact_count(mean, row_count):
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((row_count, 200)) + mean, rng.standard_normal((row_count, 30)) + mean
    X[:, 50:60] = X[:, :1] + 0.02 * X[:, 50:60]
    sorted_pvalues = np.sort(pf.screen(X, Y, covariates=[0]).pvalue.ravel())
    for rank in range(1, 12):
        for threshold_factor, expected_count in [(1 + 1e-10, rank), (1 - 1e-10, rank - 1)]:
            assert (
                len(
                    pf.screen_hits(
                        X, Y, sorted_pvalues[rank - 1] * threshold_factor, covariates=[0]
                    )
                )
                == expected_count
            )


def test_screen_hits_with_factors_interactions_and_missing_values_equals_screen():
    X, y = make_sparse_regression(80, 5)
    table = pd.DataFrame(X, columns=list("abcde")).assign(y=y, z=y[::-1], g=list("pqrs") * 20)
    assert_hits_equal_screen("y + z ~ a * g + b + c", table, 0.5)
    table.loc[::7, ["a", "z"]] = np.nan
    assert_hits_equal_screen(table, ["y", "z"], 0.5, missing="pairwise")


def test_screen_hits_with_two_responses_adjusts_fdr_for_all_tests():
    X, y = make_sparse_regression(100, 50)
    hits = pf.screen_hits(X, np.c_[y, y[::-1]], 1e-3)
    scaled_pvalues = hits["pvalue"] * 100 / np.arange(1, len(hits) + 1)
    assert len(hits) > 1
    assert_allclose(hits["fdr"], np.minimum.accumulate(scaled_pvalues[::-1])[::-1])


def test_screen_hits_with_covariates_and_constant_columns_excludes_them_from_fdr():
    X, y = make_sparse_regression(100, 10)
    X = np.c_[X, np.ones((100, 3))]
    hits = pf.screen_hits(X, y, 1.0, covariates=[0, 1], calibrate=False)
    assert len(hits) == 8
    assert_allclose(hits["fdr"], stats.false_discovery_control(hits["pvalue"]))


def test_screen_hits_without_hits_returns_empty_table():
    X, y = make_sparse_regression(30, 10)
    hits = pf.screen_hits(X, y, 1e-200)
    assert len(hits) == 0
    assert "fdr" in repr(hits)


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"correlation": pf.AR(1)}], ids=str)
@pytest.mark.parametrize("windows", [None, [[2, 30], [0, 12], [20, 25]]])
def test_screen_hits_with_exclude_windows_tests_and_counts_only_other_pairs(windows, options):
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((60, 30)), rng.standard_normal((60, 3))
    excluded_ranges = np.array([[0, 10], [10, 20], [7, 7]])
    hits = pf.screen_hits(X, Y, 1, windows=windows, exclude_windows=excluded_ranges, **options)
    expected_pairs = {
        (term, response)
        for response, excluded_range in enumerate(excluded_ranges)
        for term in range(*(windows[response] if windows else [30]))
        if term not in range(*excluded_range)
    }
    assert set(zip(hits["term"], hits["response"], strict=True)) == expected_pairs
    assert_allclose(hits["f"], pf.screen(X, Y, **options).f[hits["term"], hits["response"]])
    assert_allclose(hits["fdr"], stats.false_discovery_control(hits["calibrated_pvalue"]))


@pytest.mark.parametrize(
    "options", [{"cov": "HC3"}, {"clusters": np.arange(20) // 2}, {"missing": "pairwise"}], ids=str
)
def test_screen_hits_with_device_and_unsupported_option_raises_value_error(options):
    X = np.random.default_rng(0).standard_normal((20, 5))
    with pytest.raises(ValueError, match=f"device computes only.*got {next(iter(options))}"):
        pf.screen_hits(X[:, :3], X[:, 3:], device="cpu", **options)


def test_screen_with_device_and_one_response_raises_value_error():
    X = np.random.default_rng(0).standard_normal((20, 5))
    with pytest.raises(ValueError, match="device requires several numeric responses"):
        pf.screen(X[:, 1:], X[:, 0], device="cpu")


def test_screen_hits_with_device_and_no_torch_names_extra_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    X = np.random.default_rng(0).standard_normal((20, 5))
    with pytest.raises(ImportError, match=r"partialf\[torch\]"):
        pf.screen_hits(X[:, :3], X[:, 3:], device="cuda")
