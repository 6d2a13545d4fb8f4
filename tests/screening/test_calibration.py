from math import comb

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import partialf as pf
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.sklearn import ScreenSelector
from tests.counting import CountingSource
from tests.noise import SAMPLERS, NullScenario, estimate_false_positive_rates
from tests.oracle import SEEDS, apply_small_blocks, compute_rss_and_rank, make_sparse_regression


def make_skewed_problem(seed, row_count=120, column_count=12):
    """Return (X, y, rng) with zero-inflated columns, 4 nonzero effects and lognormal errors."""
    rng = np.random.default_rng(seed)
    X = SAMPLERS["zero-inflated"](rng, (row_count, column_count))
    return X, X[:, :4] @ [2, -1.5, 1, 1] + SAMPLERS["lognormal"](rng, row_count), rng


@pytest.mark.parametrize(
    "scenario",
    [
        NullScenario("rare genotypes", "lognormal", 400, 300),
        NullScenario("rare genotypes", "5% binary", 400, 300, "10 covariates"),
        NullScenario("rare genotypes", "single outlier", 200, 300, "10 covariates"),
        NullScenario("lognormal", "lognormal", 30, 300),
        NullScenario("normal", "normal", 200, 300, "survey weights"),
        NullScenario("factors with rare levels", "Pareto", 150, 10),
    ],
    ids=lambda scenario: ", ".join(map(str, scenario)),
)
@pytest.mark.large
def test_screen_and_stepwise_on_null_data_control_familywise_error_rate(scenario):
    uncalibrated_rate, *calibrated_rates = estimate_false_positive_rates(scenario, 300)
    assert uncalibrated_rate > 0.15
    assert max(calibrated_rates) <= 0.07


@pytest.mark.large
def test_backward_on_skewed_null_data_controls_familywise_error_rate():
    rng = np.random.default_rng(0)
    X, responses = SAMPLERS["5% binary"](rng, (200, 40)), SAMPLERS["Pareto"](rng, (200, 200))
    uncalibrated_rate, calibrated_rates = (
        np.mean([bool(pf.backward(X, y, calibrate=calibrate).selected) for y in responses])
        for calibrate in (False, True)
    )
    assert uncalibrated_rate > 0.4
    assert calibrated_rates <= 0.1


@pytest.mark.large
def test_screen_on_permuted_ames_response_controls_familywise_error_rate(reference):
    ames, rng = reference.read_table("ames.csv").dropna(axis=1), np.random.default_rng(0)
    X = ames.drop(columns=["Order", "PID", "SalePrice", "Lot Area"])
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    Y = rng.permuted(np.tile(ames["Lot Area"], (300, 1)), axis=1).T
    screening = pf.screen(X, Y)
    uncalibrated_rate, calibrated_rate = (
        (
            screening.adjusted_pvalue("holm", "response", calibrate=calibrate).min(axis=0) <= 0.05
        ).mean()
        for calibrate in (False, True)
    )
    assert uncalibrated_rate > 0.3
    assert calibrated_rate <= 0.07


@pytest.mark.large
def test_screen_of_interactions_with_heteroscedastic_errors_controls_familywise_error_rate():
    rng, names = np.random.default_rng(0), [f"g{j}" for j in range(20)]
    data = pd.DataFrame(rng.binomial(2, 0.2, (400, 20)), columns=names).assign(
        e=[1.0, 0, 0, 0] * 100
    )
    responses = {f"y{j}": rng.standard_normal(400) * (1 + 2 * data.e) for j in range(200)}
    formula = f"{' + '.join(responses)} ~ ({' + '.join(names)}) * e"
    screening = pf.screen(
        formula, pd.concat([data, pd.DataFrame(responses)], axis=1), covariates=["e"]
    )
    uncalibrated_rate, calibrated_rate = (
        (
            screening.adjusted_pvalue("holm", "response", calibrate=calibrate).min(axis=0) <= 0.05
        ).mean()
        for calibrate in (False, True)
    )
    assert uncalibrated_rate > 0.4
    assert calibrated_rate <= 0.07


@pytest.mark.parametrize(
    ("carrier_count", "case_count", "overlap_count"), [(4, 10, 3), (8, 20, 5), (2, 2, 2), (1, 1, 1)]
)
def test_screen_on_binary_pair_approximates_hypergeometric_pvalue(
    carrier_count, case_count, overlap_count
):
    x, y, exact_pvalue = make_binary_pair(200, carrier_count, case_count, overlap_count)
    assert 0.8 < pf.screen(x, y).calibrated_pvalue[0] / exact_pvalue < 4


def make_binary_pair(row_count, carrier_count, case_count, overlap_count):
    """Return binary x and y, and the hypergeometric probability of at least their overlap."""
    x, y = np.zeros((2, row_count))
    x[:carrier_count], y[carrier_count - overlap_count :][:case_count] = 1, 1
    return x, y, stats.hypergeom.sf(overlap_count - 1, row_count, case_count, carrier_count)


@pytest.mark.parametrize(("x_sign", "y_sign"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_screen_with_negated_columns_approximates_hypergeometric_pvalue(x_sign, y_sign):
    x, y, exact_pvalue = make_binary_pair(150, 30, 30, 18)
    screening = pf.screen(x_sign * x, y_sign * y)
    assert screening.pvalue[0] < exact_pvalue / 10
    assert 0.8 < screening.calibrated_pvalue[0] / exact_pvalue < 4


def test_backward_with_drop_forced_by_max_terms_records_calibrated_pvalue():
    x, y, exact_pvalue = make_binary_pair(200, 8, 20, 5)
    (step,) = pf.backward(x, y, max_terms=0).steps
    assert step["pvalue"] < exact_pvalue / 10
    assert 0.8 < step["calibrated_pvalue"] / exact_pvalue < 4


def test_screen_selector_without_correction_compares_calibrated_pvalue_with_alpha():
    x, y, exact_pvalue = make_binary_pair(200, 8, 20, 5)
    for alpha, is_selected in (exact_pvalue / 5, False), (exact_pvalue * 5, True):
        selector = ScreenSelector(alpha=alpha, correction=None).fit(x[:, None], y)
        assert selector.pvalues_[0] < alpha
        assert selector.get_support().tolist() == [is_selected]


def test_backward_with_terms_failing_only_calibration_drops_lowest_f_first():
    X, y = np.eye(200, 3), np.random.default_rng(0).standard_normal(200)
    y[:3] = 30, 20, 40
    expected_order = np.argsort(
        [compute_rss_and_rank(np.delete(X, term, 1), y)[0] for term in range(3)]
    )
    selection = pf.backward(X, y, n_candidates=1000)
    assert (selection.steps["pvalue"] < selection.p_remove).all()
    assert selection.steps["term"].tolist() == expected_order.tolist()


def compute_sign_flip_pvalue(products):
    """Return the two-sided sign-flip p-value of `products.sum()`, by normal approximation."""
    return 2 * stats.norm.sf(abs(products.sum()) / np.linalg.norm(products))


@pytest.mark.parametrize("function_name", ["screen", "forward", "backward"])
def test_screen_of_interaction_with_normal_moments_matches_sign_flip_pvalue(function_name):
    a, b = np.tile([1.0, -1], 2000), np.tile([3.0, 3, -1, -1, -1, -1, -1, -1], 500)
    X, errors = np.c_[np.ones(4000), a, b, a * b], np.random.default_rng(0).standard_normal(4000)
    errors *= np.where(b > 0, 2, 1)
    y = errors - X @ np.linalg.lstsq(X, errors)[0] + 0.04 * a * b
    inputs = "y ~ a * b", pd.DataFrame({"a": a, "b": b, "y": y})
    if function_name == "screen":
        (test,) = pf.screen(*inputs, covariates=["a", "b"]).table
    else:
        term_limit = {"min_terms": 1} if function_name == "forward" else {"max_terms": 0}
        (test,) = getattr(pf, function_name)(*inputs, covariates=["a", "b"], **term_limit).steps
    expected = compute_sign_flip_pvalue(a * b * y)
    assert test["pvalue"] < expected / 10
    assert_allclose(test["calibrated_pvalue"], expected, rtol=0.1)


def test_backward_with_survey_weights_drops_term_that_fails_sign_flip_test():
    x, weights = np.tile([1.0, -1], 2000), np.tile([9.0, 9, 1, 1, 1, 1, 1, 1], 500)
    X, errors = np.c_[np.ones(4000), x], np.random.default_rng(0).standard_normal(4000)
    y = errors - X @ (weights * errors @ X / weights.sum()) + 0.055 * x
    selection = pf.backward(x, y, weights=weights, n_candidates=20)
    assert pf.ols(x, y, weights=weights).pvalue < selection.p_remove / 5
    assert selection.selected == []
    # The sign-flip test is allocated 0.75 of the significance level.
    expected = compute_sign_flip_pvalue(weights * x * y) / 0.75
    assert_allclose(selection.steps["calibrated_pvalue"], [expected], rtol=0.1)


@pytest.mark.parametrize(
    "distributions", [("lognormal", "lognormal"), ("5% binary", "t₃"), ("counts", "counts")]
)
@pytest.mark.large
def test_screen_on_skewed_data_approximates_permutation_pvalue(distributions):
    rng = np.random.default_rng(0)
    x, y = (SAMPLERS[distribution](rng, 100) for distribution in distributions)
    permuted_responses = rng.permuted(np.tile(y, (200_000, 1)), axis=1)
    statistics = np.abs(permuted_responses @ (x - x.mean()))
    tail_indices = np.argsort(-statistics)[[19, 199]]
    exact_pvalue = (statistics[:, None] >= statistics[tail_indices] - 1e-9).mean(axis=0)
    pvalues = [pf.screen(x, y).calibrated_pvalue[0] for y in permuted_responses[tail_indices]]
    ratios = pvalues / exact_pvalue
    assert 0.5 < ratios.min() <= ratios.max() < 3


@pytest.mark.parametrize("outlier_location", ["response", "term"])
def test_screen_with_single_outlier_approximates_permutation_pvalue(outlier_location):
    rng = np.random.default_rng(0)
    rare_indicator, contaminated_values = (
        1.0 * (np.arange(200) < 10),
        np.append(60, rng.standard_normal(199)),
    )
    statistics = np.abs(
        rng.permuted(np.tile(contaminated_values, (20_000, 1)), axis=1)
        @ (rare_indicator - rare_indicator.mean())
    )
    expected = (
        statistics >= abs(contaminated_values @ (rare_indicator - rare_indicator.mean()))
    ).mean()
    screening = (
        pf.screen(rare_indicator, contaminated_values)
        if outlier_location == "response"
        else pf.screen(contaminated_values, rare_indicator)
    )
    assert 0.8 < screening.calibrated_pvalue[0] / expected < 2


def test_screen_of_interaction_with_all_products_positive_is_bounded_by_sign_test_pvalue():
    x = np.tile([1.0, -1], 10)
    data = pd.DataFrame({"a": x, "b": np.tile([1.0, 1, -1, -1], 5)})
    data["y"] = data.a * data.b + 1e-3 * np.cos(np.arange(20))
    screening = pf.screen("y ~ a * b", data)
    assert 2 / 2**20 < screening.calibrated_pvalue[2] < 1e-4
    assert screening.pvalue[2] < 1 / comb(20, 10) ** 2


@pytest.mark.parametrize("row_count", [30, 200])
@pytest.mark.large
def test_screen_on_normal_data_retains_97_percent_of_uncalibrated_power(row_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(row_count)
    effect = stats.t.isf(2.5e-5, row_count - 2) / x.std() / np.sqrt(row_count)
    screening = pf.screen(x, effect * x[:, None] + rng.standard_normal((row_count, 3000)))
    uncalibrated_rate = (screening.pvalue <= 5e-5).mean()
    assert 0.3 < uncalibrated_rate < 0.7
    assert (screening.calibrated_pvalue <= 5e-5).mean() >= 0.97 * uncalibrated_rate


def test_stepwise_on_small_skewed_sample_selects_strong_term_first():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = SAMPLERS["lognormal"](rng, (50, 1000))
        assert pf.stepwise(X, X[:, 7] + 0.2 * rng.standard_normal(50)).selected[0] == 7


@given(SEEDS, st.booleans(), st.booleans(), st.booleans())
def test_screen_hits_and_searches_on_skewed_data_match_screen_calibrated_pvalues(
    seed, is_grouped, is_weighted, intercept
):
    X, y, rng = make_skewed_problem(seed)
    options = {
        "groups": np.arange(12) % 9 if is_grouped else None,
        "weights": rng.uniform(0.5, 2, len(y)) if is_weighted else None,
        "intercept": intercept,
    }
    screening, hits = pf.screen(X, y, **options), pf.screen_hits(X, y, 0.5, **options)
    assert (screening.calibrated_pvalue >= screening.pvalue).all()
    assert_allclose(
        hits["calibrated_pvalue"], screening.calibrated_pvalue[list(hits["term"])], rtol=1e-5
    )

    def compute_conditional_pvalue(term, model_terms):
        screening = pf.screen(X, y, covariates=[t for t in model_terms if t != term], **options)
        return screening.calibrated_pvalue[screening.terms.index(term)]

    for search in pf.stepwise, pf.backward:
        with apply_small_blocks(seed % 2):
            selection = search(X, y, **options)
        selected_terms = set(screening.terms if search is pf.backward else [])
        for step in selection.steps:
            pvalue = step["calibrated_pvalue"]
            assert (
                pvalue <= selection.p_enter
                if step["action"] == "add"
                else pvalue > selection.p_remove
            )
            if step["pvalue"] <= selection.p_remove:
                assert_allclose(
                    pvalue, compute_conditional_pvalue(step["term"], selected_terms), rtol=1e-5
                )
            selected_terms ^= {step["term"]}
        assert all(
            compute_conditional_pvalue(term, selected_terms) <= selection.p_remove
            for term in selected_terms
        )
        if search is pf.stepwise:
            assert all(
                compute_conditional_pvalue(t, selected_terms) > selection.p_enter
                for t in set(screening.terms) - selected_terms
            )


def test_forward_with_best_candidate_failing_calibration_selects_next_candidate():
    rng = np.random.default_rng(2)
    X = rng.standard_normal((400, 500))
    y = X[:, 9] + rng.standard_normal(400)
    X[:, 3], y[0] = np.arange(400) == 0, 40
    assert pf.forward(X, y, calibrate=False).selected == [3, 9]
    assert pf.forward(X, y).selected == pf.stepwise(X, y, start=[3]).selected == [9]
    assert pf.forward(X, y, p_enter=0.05 / 500).selected == [3, 9]
    forced_steps = pf.forward(X, y, min_terms=2).steps
    assert forced_steps["term"].tolist() == [9, 3]
    assert 0.5 / 400 < forced_steps["calibrated_pvalue"][1] < 3 / 400


@given(SEEDS)
def test_screen_with_frequencies_and_rescaled_weights_equals_repeated_rows(seed):
    X, y, rng = make_skewed_problem(seed)
    counts, weights = rng.integers(0, 4, len(y)), rng.lognormal(0, 0.5, len(y))

    def compute_calibrated_pvalues(X, y, **options):
        return pf.screen(X, y, covariates=[5], **options).calibrated_pvalue

    for row_weights in np.full(len(y), 100.0), weights:
        expected = compute_calibrated_pvalues(
            *(array.repeat(counts, 0) for array in (X, y)), weights=row_weights.repeat(counts)
        )
        actual = compute_calibrated_pvalues(X, y, frequencies=counts, weights=row_weights * 1e-4)
        assert_allclose(actual, expected, rtol=1e-5)
    assert_allclose(
        compute_calibrated_pvalues(X, y, weights=np.full(len(y), 100)),
        compute_calibrated_pvalues(X, y),
        rtol=1e-5,
    )


@given(SEEDS)
def test_screen_with_pairwise_deletion_calibrates_each_term_on_its_complete_rows(seed):
    X, y, rng = make_skewed_problem(seed)
    X[:, 1:][rng.random((len(y), 11)) < 0.05] = np.nan
    y[:3] = np.nan
    z = rng.standard_normal(len(y))
    screening = pf.screen(X, y, covariates=z, missing="pairwise")
    hits = pf.screen_hits(X, y, 0.5, covariates=z, missing="pairwise")
    assert_allclose(hits["calibrated_pvalue"], screening.calibrated_pvalue[hits["term"]])
    for term in np.flatnonzero(screening.pvalue < 0.1 / 12):
        single_term = pf.screen(X[:, term], y, covariates=z, missing="drop")
        # The variance test uses the scale of the rows, which depends on the other columns.
        assume("variances are unequal" not in f"{screening}{single_term}")
        assert_allclose(
            screening.calibrated_pvalue[term], single_term.calibrated_pvalue[0], rtol=1e-5
        )


CONVERTERS = [
    np.asarray,
    np.asfortranarray,
    sparse.csr_array,
    sparse.csc_array,
    lambda X: da.from_array(X, (350, 9)),
]


@given(
    SEEDS,
    st.sampled_from(CONVERTERS),
    st.integers(0, 3),
    st.sampled_from(["normal", "t₃", "exponential"]),
)
@pytest.mark.large
def test_screen_with_precomputed_higher_moments_equals_direct_calibration(
    seed, convert, covariate_count, errors
):
    rng = np.random.default_rng(seed)
    X = np.hstack(
        [
            SAMPLERS[name](rng, (1000, 4))
            for name in ("normal", "exponential", "20% binary", "t₃", "5% binary")
        ]
    )
    Z = SAMPLERS["t₃"](rng, (1000, covariate_count))
    X[:, ::2] += Z.sum(axis=1, keepdims=True) * rng.choice([0, 0.3, 3])
    y = X @ (rng.uniform(0, 0.25, 20) / X.std(axis=0)) + SAMPLERS[errors](rng, 1000)
    options = {
        "covariates": Z if covariate_count else None,
        "frequencies": rng.choice([1, 1 + seed % 2], 1000),
    }
    actual = pf.screen(convert(X), y, **options).calibrated_pvalue
    with use_block_sizes(BlockSizes(min_rows_for_higher_moments=10**9)):
        assert_allclose(actual, pf.screen(X, y, **options).calibrated_pvalue, rtol=1e-5)


@pytest.mark.large
def test_screen_on_significant_normal_columns_does_not_reread_columns():
    X, _ = make_sparse_regression(2000, 400)
    y = np.random.default_rng(1).standard_normal(2000)
    X[:, ::4] += 0.3 * y[:, None]
    source = CountingSource(X)
    screening = pf.screen(source, y)
    assert (screening.adjusted_pvalue("holm") <= 0.05).sum() >= 100
    assert source.pass_count == 1
    # The variance test reads a sample of 32 columns.
    assert [len(columns) for columns in source.column_reads] == [32]


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_screen_and_stepwise_with_rescaled_data_keep_calibrated_pvalues(scale):
    X, y, _ = make_skewed_problem(0, row_count=300)
    expected = pf.screen(X, y, covariates=[6]).calibrated_pvalue
    assert_allclose(
        pf.screen(X * scale, y / scale, covariates=[6]).calibrated_pvalue, expected, rtol=1e-5
    )
    assert_allclose(
        pf.stepwise(X * scale, y / scale).steps["calibrated_pvalue"],
        pf.stepwise(X, y).steps["calibrated_pvalue"],
        rtol=1e-5,
    )


def test_screen_with_calibrate_false_adjusts_uncalibrated_pvalues():
    X, y, _ = make_skewed_problem(0)
    screening, uncalibrated_screening = pf.screen(X, y), pf.screen(X, y, calibrate=False)
    assert (
        screening.adjusted_pvalue("holm") > 10 * uncalibrated_screening.adjusted_pvalue("holm")
    ).any()
    assert_array_equal(
        screening.adjusted_pvalue("holm", calibrate=False),
        uncalibrated_screening.adjusted_pvalue("holm"),
    )
    hits = pf.screen_hits(X, y, 1.0, calibrate=False)
    assert_allclose(hits["fdr"], uncalibrated_screening.adjusted_pvalue()[hits["term"]])
    assert_allclose(
        pf.screen_hits(X, y, 1.0)["fdr"], screening.adjusted_pvalue()[hits["term"]], rtol=1e-5
    )


def test_stepwise_with_n_candidates_sets_bonferroni_thresholds():
    X, y = make_sparse_regression(60, 10)
    selection = pf.stepwise(X, y, n_candidates=500)
    assert (selection.p_enter, selection.p_remove) == (1e-4, 2e-4)
    with pytest.raises(ValueError, match="n_candidates must be an integer of at least 10"):
        pf.stepwise(X, y, n_candidates=5)
    with pytest.raises(ValueError, match=r"n_candidates .* cannot be combined with p_enter"):
        pf.stepwise(X, y, n_candidates=50, p_enter=0.1)
