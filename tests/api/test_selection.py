import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import partialf as pf
from tests import oracle
from tests.counting import CountingSource
from tests.oracle import apply_small_blocks, generate_problems, make_sparse_regression

parametrize_block_sizes = pytest.mark.parametrize(
    "use_small_blocks", [False, True], ids=["default_blocks", "small_blocks"]
)


def assert_steps_equal(selection, expected):
    steps = selection.steps
    assert list(zip(steps["action"], steps["term"], strict=True)) == [step[:2] for step in expected]
    assert_allclose(steps["f"], [step[2] for step in expected], rtol=1e-8, atol=1e-9)
    assert steps["df_num"].tolist() == [step[3] for step in expected]


@given(
    generate_problems(),
    st.sampled_from(["forward", "backward", "stepwise"]),
    st.sampled_from([0.01, 0.3, 0.6]),
    st.booleans(),
)
def test_forward_backward_and_stepwise_on_random_problems_equal_brute_force_steps(
    problem, method, threshold, use_small_blocks
):
    with apply_small_blocks(use_small_blocks):
        result = getattr(pf, method)(
            problem.X, problem.y, p_enter=threshold, p_remove=threshold, **problem.options
        )
    assert_steps_equal(result, oracle.run_reference_search(problem, method, threshold, threshold))
    assert_allclose(result.fit.rss, problem.refit_terms(result.selected)[0], rtol=1e-9)
    if len(result.steps):
        for name in ["rss", "r2", "adj_r2", "aic", "bic"]:
            assert_allclose(
                result.steps[name][-1], getattr(result.fit, name), rtol=1e-9, atol=1e-12
            )


@given(generate_problems(rows=(15, 25), columns=(25, 45), copies=6), st.booleans())
def test_stepwise_with_more_columns_than_rows_equals_brute_force_steps(problem, use_small_blocks):
    with apply_small_blocks(use_small_blocks):
        result = pf.stepwise(
            problem.X, problem.y, p_enter=0.02, p_remove=0.02, max_terms=4, **problem.options
        )
    assume(result.fit.df_resid > 2)
    assert_steps_equal(
        result, oracle.run_reference_search(problem, "stepwise", 0.02, 0.02, max_terms=4)
    )


@pytest.mark.large
def test_stepwise_with_pilot_rows_multiplies_at_most_15_vectors():
    X, y = make_sparse_regression(60_000, 300, true_count=5)
    source = CountingSource(X)
    result = pf.stepwise(source, y)
    assert len(result.selected) == 5
    assert 0 < sum(source.vector_counts) <= 15


def test_forward_with_one_step_makes_one_pass():
    X, y = make_sparse_regression(50, 400)
    source = CountingSource(X)
    result = pf.forward(source, y, p_enter=1, max_terms=1)
    assert source.pass_count == 1
    assert_allclose(result.steps["f"], pf.screen(X, y).f.max(), rtol=1e-12)


@pytest.mark.parametrize("shape", [(300, 4000), (9000, 300)])
@pytest.mark.large
def test_forward_with_40_steps_equals_explicit_projection_in_at_most_12_passes(shape):
    X, y = make_sparse_regression(*shape, true_count=30)
    source = CountingSource(X)
    result = pf.forward(source, y, p_enter=1, max_terms=40)
    assert 0 < source.pass_count <= 12
    assert_array_equal(
        pf.forward(X, y, p_enter=1, max_terms=40, threads=1).steps["f"], result.steps["f"]
    )
    assert (
        pf.forward(np.asfortranarray(X) * 1e-7 + 1, y, p_enter=1, max_terms=40).selected
        == result.selected
    )
    residual_X, residual = X - X.mean(axis=0), y - y.mean()
    for term, rss in zip(result.selected, result.steps["rss"], strict=True):
        squared_norms = (residual_X**2).sum(axis=0)
        assert (
            term
            == (
                (residual @ residual_X) ** 2 / np.where(squared_norms > 1e-9, squared_norms, np.inf)
            ).argmax()
        )
        q = residual_X[:, term] / np.sqrt(squared_norms[term])
        residual_X, residual = (
            residual_X - np.outer(q, q @ residual_X),
            residual - q * (q @ residual),
        )
        assert_allclose(rss, residual @ residual, rtol=1e-10)


@pytest.mark.parametrize(
    ("case_group", "index"),
    [
        (case_group, index)
        for case_group, count in [("selection", 6), ("selection_with_factors", 5), ("criteria", 3)]
        for index in range(count)
    ],
)
@parametrize_block_sizes
@pytest.mark.large
def test_forward_backward_and_stepwise_on_reference_data_equal_r_steps(
    reference, case_group, index, use_small_blocks
):
    case, data = reference.load_case(case_group, index)
    arguments = (case["formula"], data) if case.get("formula") else (data, case["response"])
    with apply_small_blocks(use_small_blocks):
        result = getattr(pf, case["method"])(*arguments, **case["options"])
    assert result.selected == case["selected"]
    assert_allclose(result.fit.rss, case["rss"], rtol=1e-10)
    if case_group == "criteria":
        assert_allclose(
            [result.steps["aic"][-1], result.steps["bic"][-1]], [case["aic"], case["bic"]]
        )
    else:
        assert_steps_equal(
            result,
            [(step["action"], step["term"], step["f"], step["df_num"]) for step in case["steps"]],
        )
        for name in ["df_resid", "log10_pvalue"]:
            assert_allclose(result.steps[name], [step[name] for step in case["steps"]], rtol=1e-8)


def test_forward_backward_and_stepwise_on_textbook_data_equal_published_steps(reference):
    hald, surgical_table = (
        reference.read_table("hald_cement.csv"),
        reference.read_table("surgical.csv"),
    )
    result = pf.stepwise(hald, "y", p_enter=0.06, p_remove=0.1)
    assert result.steps["f"].round(4).tolist() == [22.7985, 108.2239, 5.0259, 1.8633]
    assert [f"{coef:.5g}" for coef in result.fit.coef] == ["52.577", "1.4683", "0.66225"]
    assert pf.stepwise(hald, "y", p_enter=0.05).selected == ["x4", "x1"]
    result = pf.forward(surgical_table, "y", p_enter=0.3)
    assert result.selected == ["liver_test", "alc_heavy", "enzyme_test", "pindex", "bcs"]
    assert result.steps["aic"].round(3).tolist() == [771.875, 761.439, 750.509, 735.715, 730.620]
    assert round(pf.backward(surgical_table, "y", p_remove=0.3).fit.f, 3) == 34.217


def test_forward_backward_and_best_subset_on_hitters_select_published_seven_term_models(reference):
    hitters = reference.read_table("hitters.csv").drop(columns="Player").dropna()
    common_terms = {"Hits", "Walks", "Division", "PutOuts"}
    forward_result = pf.forward(hitters, "Salary", p_enter=1, max_terms=7)
    backward_result = pf.backward(hitters, "Salary", p_remove=0, min_terms=7)
    best_terms = pf.best_subset(hitters, "Salary", each_size=True).sizes["terms"][6]
    assert (set(forward_result.selected), forward_result.stop_reason) == (
        common_terms | {"AtBat", "CRBI", "CWalks"},
        "max_terms",
    )
    assert (set(backward_result.selected), backward_result.stop_reason) == (
        common_terms | {"AtBat", "CRuns", "CWalks"},
        "min_terms",
    )
    assert set(best_terms) == common_terms | {"CAtBat", "CHits", "CHmRun"}


def test_backward_and_forward_without_eligible_move_return_initial_model(
    six_row_table,
):
    u, v = np.tile([1, -1], 6), np.tile([1, 1, -1, -1], 3)
    result = pf.backward(np.c_[u, v], 5 * u + 4 * v + u * v / 2)
    assert (result.selected, result.stop_reason, len(result.steps)) == ([0, 1], "threshold", 0)
    assert_allclose(result.fit.anova(3)["f"][:2], [900, 576])
    empty_result = pf.forward(six_row_table[["y", "z"]], "y")
    assert empty_result.selected == []
    assert_allclose(empty_result.predict(six_row_table), 4)


@parametrize_block_sizes
@pytest.mark.parametrize("search", [pf.forward, pf.stepwise])
def test_forward_and_stepwise_at_each_stopping_condition_set_stop_reason(
    six_row_table, search, use_small_blocks
):
    with apply_small_blocks(use_small_blocks):
        perfect_fit_result = search(six_row_table[["x", "g", "z"]], 2 * six_row_table.x + 1)
        no_df_result = search(*make_sparse_regression(4, 6), p_enter=1)
        exhausted_result = search(six_row_table[["x", "g"]], six_row_table.y, p_enter=1)
        min_terms_result = search(six_row_table[["z"]], six_row_table.y, min_terms=1)
    assert (
        perfect_fit_result.selected,
        perfect_fit_result.stop_reason,
        perfect_fit_result.steps["f"][0],
    ) == (
        ["x"],
        "perfect_fit",
        np.inf,
    )
    assert (len(no_df_result.selected), no_df_result.stop_reason) == (2, "no_df")
    assert (len(exhausted_result.selected), exhausted_result.stop_reason) == (2, "exhausted")
    assert (min_terms_result.selected, min_terms_result.stop_reason) == (["z"], "min_terms")


def test_backward_with_perfect_fit_retains_only_required_terms(six_row_table):
    result = pf.backward(six_row_table[["g", "x", "z"]], 2 * six_row_table.x + 1)
    assert (result.selected, result.stop_reason) == (["x"], "perfect_fit")


def test_backward_with_aliased_term_drops_it_first(six_row_table):
    result = pf.backward("y ~ g + h + z", six_row_table, p_remove=0.1)
    assert (result.steps["term"][0], result.steps["df_num"][0]) == ("g", 0)
    assert np.isnan(result.steps["f"][0])
    assert len(result.steps) > 1


@parametrize_block_sizes
def test_stepwise_with_redundant_term_drops_it_in_any_column_order(use_small_blocks):
    a, b, c = np.tile([1, -1], 4), np.tile([1, 1, -1, -1], 2), np.repeat([1, -1], 4)
    X, y = pd.DataFrame({"a": a, "b": b, "s": a + b + c / 2}), 4 * a + 3 * b + a * b / 4
    with apply_small_blocks(use_small_blocks):
        result = pf.stepwise(X, y, covariates=a * c, p_enter=0.2, p_remove=0.25)
        reordered_results = [
            pf.forward(X[list(order)], y, p_enter=1, max_terms=2) for order in ["abs", "sba", "bsa"]
        ]
    assert result.steps["term"].tolist() == list("sabs")
    assert_allclose(result.steps["f"], [33.15, 3.054, 86.4, 0], rtol=2e-4, atol=1e-20)
    assert_allclose(result.predict(X, covariates=a * c), 4 * a + 3 * b)
    for reordered_result in reordered_results:
        assert (reordered_result.selected, round(reordered_result.fit.rss, 9)) == (["s", "a"], 14.9)


@pytest.mark.parametrize("column_count", [10, 3001])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
@pytest.mark.large
def test_forward_with_duplicate_columns_selects_only_first(column_count, order, dtype):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = rng.integers(0, 3, (400, column_count)) + rng.random((400, column_count))
        X = np.array(X, dtype, order=order)
        X[:, 7], X[:, -1] = X[:, 3], 2 - X[:, 3]
        y = X[:, 3] + 2.0 * X[:, 5] + rng.standard_normal(400)
        selected_terms = pf.forward(X, y, p_enter=1, max_terms=8).selected
        assert selected_terms[:2] == [5, 3]
        assert not {7, column_count - 1} & set(selected_terms)
        assert pf.screen(X, y).top(4)["term"].tolist() == [5, 3, 7, column_count - 1]


@pytest.mark.parametrize("column_count", [8, 2000])
@pytest.mark.large
def test_stepwise_with_nearly_collinear_true_predictors_selects_both(column_count):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, perturbation = rng.standard_normal((200, column_count)), rng.standard_normal(200)
        X[:, 1] = X[:, 0] + 1e-8 * perturbation
        y = 10 * X[:, 0] + 3 * perturbation + X[:, 2] + 0.1 * rng.standard_normal(200)
        selected_terms = pf.stepwise(X, y).selected
        assert (set(selected_terms[:2]), selected_terms[2]) == ({0, 1}, 2)


def test_backward_after_dropping_near_duplicate_returns_accurate_f():
    X, y = make_sparse_regression(100, 8)
    X[:, 7] = X[:, 0] + 1e-9 * X[:, 7]
    result = pf.backward(X, y, p_remove=0, min_terms=2)
    last_term = result.steps["term"][-1]
    assert_allclose(result.steps["f"][-1], result.fit.add(X[:, last_term]).test(8).f, rtol=1e-11)


@pytest.mark.parametrize("column_count", [8, 5000])
@pytest.mark.large
def test_stepwise_with_default_rule_on_noise_has_5_percent_error_rate(column_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, column_count))
    error_rate = np.mean(
        [bool(pf.stepwise(X, rng.standard_normal(50)).selected) for _ in range(800)]
    )
    assert 0.025 < error_rate < 0.075


@pytest.mark.large
def test_forward_with_permutations_on_skewed_response_has_5_percent_error_rate():
    rng = np.random.default_rng(0)
    X, responses = rng.random((200, 100)) < 0.05, rng.lognormal(0, 1.5, (400, 200))
    uncalibrated_rate = np.mean(
        [bool(pf.forward(X, y, max_terms=1, calibrate=False).selected) for y in responses]
    )
    permutation_rate = np.mean(
        [bool(pf.forward(X, y, permutations=99, rng=rng).selected) for y in responses]
    )
    assert uncalibrated_rate > 0.3
    assert 0.02 < permutation_rate < 0.08


@pytest.mark.parametrize("permutations", [19, 38, 39, 59])
def test_forward_with_permutations_adds_term_iff_fwer_pvalue_is_at_most_5_percent(
    permutations,
):
    rng, options = np.random.default_rng(0), {"permutations": permutations, "rng": 1}
    X = rng.standard_normal((30, 4))
    responses = 0.5 * X[:, 0] + rng.standard_normal((40, 30))
    min_fwer_pvalues = np.array([pf.screen(X, y, **options).fwer_pvalue.min() for y in responses])
    has_selection = [bool(pf.forward(X, y, **options).selected) for y in responses]
    assert 0 < sum(has_selection) < len(has_selection)
    assert_array_equal(has_selection, min_fwer_pvalues <= 0.05)


def test_stepwise_with_one_pvalue_threshold_sets_p_remove_to_twice_p_enter():
    X, y = make_sparse_regression(60, 10)
    for options, expected in [
        ({}, (0.005, 0.01)),
        ({"p_enter": 0.7}, (0.7, 1)),
        ({"p_remove": 0.2}, (0.1, 0.2)),
    ]:
        result = pf.stepwise(X, y, **options)
        assert (result.p_enter, result.p_remove) == expected
    steps = pf.stepwise(X, y, f_enter=4, start=range(5)).steps
    assert_array_equal(steps["f"] >= 4, steps["action"] == "add")
    assert set(steps["action"]) == {"add", "drop"}


def compute_criterion(problem, terms, criterion):
    row_count, candidate_count, term_count = len(problem.y), len(problem.candidates), len(terms)
    (rss, rank), (full_rss, full_rank) = (
        problem.refit_terms(terms),
        problem.refit_terms(problem.candidates),
    )
    deviance = row_count * np.log(rss)
    return {
        "aic": deviance + 2 * rank,
        "aicc": deviance + 2 * rank + 2 * (rank + 1) * (rank + 2) / (row_count - rank - 2),
        "bic": deviance + np.log(row_count) * rank,
        "ebic": deviance
        + np.log(row_count) * rank
        + 2 * np.log(special.comb(candidate_count, term_count)),
        "adj_r2": rss / (row_count - rank),
        "cp": rss / full_rss * (row_count - full_rank) + 2 * rank,
    }[criterion]


CRITERIA = st.sampled_from(["aic", "aicc", "bic", "ebic", "adj_r2", "cp"])


@given(generate_problems(copies=0), CRITERIA, st.sampled_from(["forward", "backward", "stepwise"]))
def test_forward_backward_and_stepwise_with_criterion_take_best_single_move(
    problem, criterion, method
):
    result = getattr(pf, method)(problem.X, problem.y, criterion=criterion, **problem.options)
    model_terms = set(problem.candidates if method == "backward" else [])
    for term in [*result.steps["term"], None]:
        eligible_terms = [
            candidate
            for candidate in problem.candidates
            if method == "stepwise" or (candidate in model_terms) == (method == "backward")
        ]
        assert term == min(
            [None, *eligible_terms],
            key=lambda candidate: compute_criterion(
                problem, (model_terms ^ {candidate}) - {None}, criterion
            ),
        )
        model_terms ^= {term}
    assert criterion in result.steps.columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p_enter": 0.2, "p_remove": 0.1}, "p_enter must not exceed p_remove"),
        ({"f_enter": 2, "f_remove": 4}, "f_remove must not exceed f_enter"),
        ({"p_enter": 0.1, "f_remove": 4}, "p_enter cannot be combined with f_remove"),
        ({"criterion": "aic", "p_enter": 0.1}, "p_enter cannot be combined with criterion"),
        ({"permutations": 99, "p_enter": 0.1}, "p_enter cannot be combined with permutations"),
        ({"permutations": 5}, "at least 19"),
        ({"p_enter": 2}, "from 0 to 1"),
        ({"criterion": "gcv"}, "must be one of"),
        ({"criterion": "aic"}, "max_terms"),
        ({"criterion": "cp", "max_terms": 3}, 'criterion="cp" requires a residual degree'),
        ({"min_terms": 3, "max_terms": 2}, "min_terms must not exceed max_terms"),
        ({"min_terms": 99}, "min_terms must not exceed the 30 candidate terms"),
        ({"start": [30]}, "Unknown term in start 30"),
        ({"threads": 0}, "threads"),
        ({"missing": "pairwise"}, "missing must be"),
    ],
)
def test_stepwise_with_invalid_options_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        pf.stepwise(*make_sparse_regression(20, 30), **options)


@pytest.mark.large
def test_backward_without_residual_df_raises_error_that_suggests_forward():
    for shape in [(10, 9), (10, 500_000)]:
        with pytest.raises(ValueError, match="forward"):
            pf.backward(*make_sparse_regression(*shape))


def test_forward_with_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="p_entry"):
        pf.forward(*make_sparse_regression(20, 5), p_entry=0.1)


@pytest.mark.large
def test_stepwise_on_raw_ames_data_raises_until_missing_and_unseen_are_set(reference):
    ames = reference.read_table("ames.csv")
    train, test = ames[ames.index % 3 > 0], ames[ames.index % 3 == 0]
    with pytest.raises(ValueError, match=r"'Pool QC'.*0 of 1,953 rows.*missing=\"level\""):
        pf.stepwise(train, "SalePrice")
    with pytest.raises(ValueError, match=r"Only 0 of 1,953 rows are complete.*with exclude"):
        pf.stepwise(train, "SalePrice", missing="drop")
    result = pf.stepwise(train, "SalePrice", missing="level", exclude=["Order", "PID"])
    with pytest.raises(ValueError, match='unseen="mean"'):
        result.predict(test)
    errors = result.predict(test, unseen="mean") - test.SalePrice
    assert errors.abs().median() < 15_000


@pytest.mark.large
def test_stepwise_with_sparse_start_term_drops_and_adds_it_again():
    rng = np.random.default_rng(0)
    X = (rng.random((200, 300)) < 0.3).astype(float)
    X[:, 0] = rng.normal(50, 10, 200)
    y = 10 * X[:, 1] + 0.02 * X[:, 0] + 0.1 * rng.standard_normal(200)
    result = pf.stepwise(sparse.csr_array(X), y, start=[0])
    assert result.selected == [1, 0]
    assert_allclose(result.steps["f"], pf.stepwise(X, y, start=[0]).steps["f"])


def test_screen_forward_and_ols_with_large_float32_mean_report_no_perfect_fit():
    rng = np.random.default_rng(0)
    X, year = rng.standard_normal((500, 5)), rng.integers(1990, 2021, 500).astype(np.float32)
    y = np.float32(1e6 + X[:, :2] @ [0.2, 0.1] + 0.2 * rng.standard_normal(500))
    assert_allclose(pf.screen(X, y).f, pf.screen(X, y.astype(float)).f)
    assert pf.forward(X, y).selected == [0, 1]
    powers, y = np.c_[year, year**2], 0.01 * (year - 2005.0) ** 2 + 0.02 * X[:, 0]
    assert_allclose(pf.ols(powers, y).f, pf.ols(powers.astype(float), y).f)


def test_backward_with_duplicate_columns_drops_highest_index_first():
    X, y = make_sparse_regression(100, 20)
    steps = pf.backward(X.repeat(2, axis=1), y, p_remove=1).steps
    assert list(steps["term"]) == list(range(39, 0, -2))


def test_backward_with_unsorted_start_drops_later_duplicate():
    X, y = make_sparse_regression(100, 3, 3)
    result = pf.backward(X[:, [0, 1, 0, 2]], y, p_remove=1, start=[2, 1, 3, 0])
    assert result.selected == [0, 1, 3]


@pytest.mark.parametrize("search", [pf.forward, pf.backward])
@pytest.mark.parametrize("integer_type", [np.int8, np.uint8, np.uint32, np.uint64])
def test_forward_and_backward_with_numpy_integer_bounds_equal_python_integers(search, integer_type):
    X, y = make_sparse_regression(400, 140, 8)
    for min_terms, max_terms, start in (1, 3, None), (1, 100, None), (1, 100, list(range(20))):
        result = search(
            X, y, min_terms=integer_type(min_terms), max_terms=integer_type(max_terms), start=start
        )
        expected = search(X, y, min_terms=min_terms, max_terms=max_terms, start=start)
        assert result.selected == expected.selected
