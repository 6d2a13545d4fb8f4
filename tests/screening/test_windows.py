import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import partialf as pf
from partialf.inference.multiplicity import adjust_pvalues
from tests.genotypes import draw_genotypes
from tests.noise import SAMPLERS
from tests.oracle import SEEDS, apply_small_blocks

MATRIX_EQTL_RESULTS = [
    [5.0, 4.0, 1.06648773, 1.01121761e-08, 5.35945332e-07],
    [12.0, 0.0, 1.0966326, 6.83381792e-07, 1.81096175e-05],
    [9.0, 5.0, 0.962980061, 1.31186722e-05, 0.000181561029],
    [9.0, 2.0, 0.923666198, 1.37027192e-05, 0.000181561029],
    [4.0, 1.0, 0.927040507, 1.96194537e-05, 0.000207966209],
    [29.0, 3.0, 0.899911241, 5.78896321e-05, 0.000511358417],
]


def make_eqtl_data(seed=0, row_count=60, variant_count=40, gene_count=6):
    rng = np.random.default_rng(seed)
    X, Z = (
        draw_genotypes(rng, row_count, variant_count, min_frequency=0.2),
        rng.standard_normal((row_count, 2)),
    )
    windows = np.sort(rng.integers(variant_count + 1, size=(gene_count, 2)))
    return (
        X,
        X[:, windows.sum(axis=1) // 2 % variant_count]
        + rng.standard_normal((row_count, gene_count)),
        Z,
        windows,
    )


@given(SEEDS, st.sampled_from(["raise", "pairwise"]), st.booleans())
def test_screen_hits_with_windows_equals_filtered_screen(seed, missing, use_small_blocks):
    X, Y, Z, windows = make_eqtl_data(seed)
    X[:, 7], X[:, 12] = 1, Z[:, 0] + 1e-5 * X[:, 12]
    Y[3, 1] = X[5, 20] = np.nan if missing == "pairwise" else 0
    options = {"covariates": [2, Z], "exclude": [4], "missing": missing}
    table = pf.screen(X, Y, **options).table
    bounds = windows[table["response"]].T
    table = table[
        (bounds[0] <= table["term"]) & (table["term"] < bounds[1]) & (table["status"] == "ok")
    ]
    with apply_small_blocks(use_small_blocks):
        hits = pf.screen_hits(X, Y, 0.1, windows=windows, calibrate=False, **options)
    expected = np.sort(table["pvalue"][table["pvalue"] <= 0.1])
    assert_allclose(hits["pvalue"], expected, rtol=1e-6)
    assert_allclose(hits["fdr"], adjust_pvalues(expected, "fdr_bh", len(table)), rtol=1e-6)


def test_screen_hits_with_windows_equals_matrix_eqtl():
    X, Y, Z, windows = make_eqtl_data()
    hits = pf.screen_hits(X, Y, 0.01, windows=windows, covariates=Z, calibrate=False)
    assert_allclose(
        np.transpose([hits[name] for name in ("term", "response", "coef", "pvalue", "fdr")]),
        MATRIX_EQTL_RESULTS,
        rtol=1e-6,
    )


@given(SEEDS, st.booleans())
def test_screen_windows_per_response_returns_top_term_and_approximate_permutation_pvalue(
    seed, use_small_blocks
):
    X, Y, Z, windows = make_eqtl_data(seed, gene_count=3)
    Y[:, 0], windows[2] = np.random.default_rng(seed).standard_normal(60), 5
    with apply_small_blocks(use_small_blocks):
        table = pf.screen_windows(X, Y, windows, 400, rng=0, covariates=Z)
    assert table["n_tests"].tolist() == np.diff(windows).ravel().tolist()
    for row, y, (start, stop) in zip(table, Y.T, windows, strict=True):
        if start == stop:
            assert row["term"] is None
            assert np.isnan([row["f"], row["window_pvalue"], row["fdr"]]).all()
            continue
        (top_row,) = pf.screen(X[:, start:stop], y, covariates=Z, permutations=2000, rng=1).top(1)
        assert row["term"] == start + top_row["term"]
        assert_allclose([row["f"], row["coef"]], [top_row["f"], top_row["coef"]])
        # The variance test samples the columns of each call, and may reject in only one of them.
        screenings = (pf.screen(columns, y, covariates=Z) for columns in (X, X[:, start:stop]))
        assume(not any("variances are unequal" in str(screening) for screening in screenings))
        assert abs(row["window_pvalue"] - top_row["fwer_pvalue"]) < 0.1


@pytest.mark.parametrize(("min_frequency", "errors"), [(0.1, "normal"), (0.01, "lognormal")])
@pytest.mark.large
def test_screen_windows_on_null_data_with_correlated_variants_gives_uniform_pvalues(
    min_frequency, errors
):
    rng = np.random.default_rng(0)
    X = draw_genotypes(rng, 100, 200, min_frequency=min_frequency).repeat(5, axis=1)
    X = np.where(rng.random(X.shape) < 0.05, np.roll(X, 1, axis=0), X)
    starts = rng.integers(900, size=600)
    table = pf.screen_windows(
        X,
        SAMPLERS[errors](rng, (100, 600)),
        np.c_[starts, starts + 100],
        300,
        rng=0,
        covariates=rng.standard_normal((100, 3)),
    )
    assert stats.kstest(table["window_pvalue"], "uniform").statistic < 0.07
    assert np.mean(table["window_pvalue"] < 0.05) < 0.075
    assert table["fdr"].min() > 0.05


@pytest.mark.parametrize(
    ("windows", "pattern"),
    [
        ([[0, 5]], r"windows must be .* shape \(6, 2\).* got int64 of shape \(1, 2\)"),
        ([[0.0, 5.0]] * 6, "windows must be integers .* got float64"),
        ([[0, 41]] * 6, "within the 40 columns"),
        ([[3, 2]] * 6, "response 0"),
    ],
)
def test_screen_hits_and_screen_windows_with_invalid_windows_raise_value_error(windows, pattern):
    X, Y, _, _ = make_eqtl_data()
    for function in pf.screen_hits, pf.screen_windows:
        with pytest.raises(ValueError, match=pattern):
            function(pd.DataFrame(X), Y, windows=windows)


def test_screen_windows_with_outlier_at_rare_variant_reports_true_effect():
    rng = np.random.default_rng(0)
    X = np.c_[rng.binomial(2, 0.3, (600, 60)), np.eye(600, 40)]
    y = 0.8 * X[:, 5] + rng.standard_normal(600) + 14 * X[:, 70]
    table = pf.screen_windows(X, y[:, None], [[0, 100]], rng=0)
    assert pf.screen(X, y, calibrate=False).top(1)["term"] == 70
    assert table["term"] == 5
    assert table["window_pvalue"] < 1e-8
