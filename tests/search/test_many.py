import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.api.search_inputs import prepare_search
from partialf.kernels.search_state import STOP_REASONS
from partialf.options import parse_options
from partialf.runtime.pool import ExecutionContext
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.search import batch_data, compiled_searches, compiled_splits, many
from partialf.search.members import IndexSets, Members
from partialf.search.strategies import Strategy

ROW_COUNT = 90
COLUMN_COUNT = 36
RESPONSE_COUNT = 5
RULES = [
    {},
    {"calibrate": False},
    {"p_enter": 0.15},
    {"f_enter": 3.0, "min_terms": 2},
    {"criterion": "bic", "max_terms": 6},
    {"criterion": "ebic"},
    {"p_enter": 1, "max_terms": 7},
    {"n_candidates": 100, "max_terms": 2},
]


def generate_data(seed, kind, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, COLUMN_COUNT))
    errors = rng.standard_normal((row_count, RESPONSE_COUNT))
    if kind == "skewed":
        X, errors = np.exp(X), np.exp(1.5 * errors)
    elif kind == "unequal_variances":
        errors *= np.exp(X[:, [2]])
    elif kind == "collinear":
        X[:, 5] = X[:, 2] + X[:, 3] + 0.2 * X[:, 5]
        X[:, 6] = X[:, 3] + 1e-5 * X[:, 6]
    elif kind == "duplicates":
        X[:, 9] = X[:, 2]
        X[:, 10] = 1.0
    elif kind == "large_means":
        X += 1e6
    coefficients = rng.uniform(0.3, 2, (3, RESPONSE_COUNT))
    return X, (X - X.mean(axis=0))[:, 2:5] @ coefficients + errors


def select_batch(direction, X, Y, members, threads=1, **options):
    parsed_options = parse_options(pf.stepwise, options)
    design, spec = prepare_search(direction, X, np.arange(len(Y)), parsed_options, False)
    problem = design.search_problem
    data = problem.data._replace(y=Y.T.copy(), y_epsilon=problem.data.y_epsilon.repeat(Y.shape[1]))
    with ExecutionContext(threads, 0):
        return many.select_models(problem._replace(data=data), spec, members)


def assert_member_equals_selection(result, member, selection):
    summary = result.summaries[member]
    steps = result.steps[slice(*result.get_offsets("step_count")[member : member + 2])]
    terms = result.terms[slice(*result.get_offsets("term_count")[member : member + 2])]
    expected_steps = selection._path.steps
    assert summary["has_model"]
    assert terms.tolist() == selection.selected
    assert steps["term"].tolist() == list(selection.steps["term"])
    assert STOP_REASONS[summary["stop_reason"]] == selection.stop_reason
    assert summary["n_obs"] == selection.fit.n_obs
    assert_allclose(summary["rss"], selection.fit.rss, rtol=1e-7)
    for field in ("is_addition", "df_num", "df_resid", "model_size", "rank_after", "has_constant"):
        assert_array_equal(steps[field], expected_steps[field])
    for field in ("rss_change", "rss", "rss_after", "max_f_statistic"):
        assert_allclose(steps[field], expected_steps[field], rtol=1e-6, atol=1e-9, err_msg=field)
    assert summary["has_unequal_variances"] == ("unequal" in selection._method.rule)
    tss = summary["tss_about_mean" if summary["has_constant"] else "tss_about_zero"]
    assert_allclose(1 - summary["rss"] / tss, selection.fit.r2, rtol=1e-7, atol=1e-9)


def force_strategy(monkeypatch, strategy):
    costs = {} if strategy is Strategy.COPIES else {strategy: 0.0}
    monkeypatch.setattr(compiled_searches, "estimate_product_costs", lambda *_: costs)
    monkeypatch.setattr(batch_data, "_MIN_TASK_COST", 1)
    monkeypatch.setattr(compiled_searches, "_MIN_GRAM_TASK_MEMBERS", 2)


def forbid_separate_searches(monkeypatch):
    def fail_search(*_):
        pytest.fail("A member was not run by the kernel.")

    monkeypatch.setattr(many, "run_single_search", fail_search)


DATA_KINDS = st.sampled_from(
    ["normal", "skewed", "unequal_variances", "collinear", "duplicates", "large_means"]
)
DIRECTIONS = st.sampled_from(["stepwise", "stepwise", "forward", "backward"])
DATA_OPTIONS = st.sampled_from(
    [{}, {}, {"covariates": [7, 1]}, {"intercept": False}, {"start": [8, 5]}]
)


@pytest.mark.parametrize("strategy", Strategy)
@pytest.mark.large
@settings(max_examples=25)
@given(st.integers(0, 10**6), DATA_KINDS, DIRECTIONS, st.sampled_from(RULES), DATA_OPTIONS)
def test_select_models_with_each_strategy_and_thread_count_equals_single_calls(
    strategy, seed, kind, direction, rule, data_options
):
    X, Y = generate_data(seed, kind)
    options = rule | data_options
    members = Members(np.arange(RESPONSE_COUNT))
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_strategy(monkeypatch, strategy)
        result, threaded_result = (
            select_batch(direction, X, Y, members, threads, **options) for threads in (1, 2)
        )
    for field in result.steps.dtype.names:
        assert_array_equal(result.steps[field], threaded_result.steps[field])
    for member in range(RESPONSE_COUNT):
        selection = getattr(pf, direction)(X, Y[:, member], **options)
        assert_member_equals_selection(result, member, selection)


@pytest.mark.large
@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    DATA_KINDS,
    DIRECTIONS,
    st.sampled_from(RULES),
    st.sampled_from([None, "weights", "frequencies"]),
    st.sampled_from([np.ascontiguousarray, np.asfortranarray, np.float32]),
    st.booleans(),
    st.booleans(),
)
def test_select_models_on_groups_and_windows_equals_single_calls(
    seed, kind, direction, rule, weight_option, convert_matrix, has_groups, has_windows
):
    X, Y = generate_data(seed, kind, 200)
    is_ill_conditioned = kind in ("collinear", "large_means")
    X = X if is_ill_conditioned and convert_matrix is np.float32 else convert_matrix(X)
    rng = np.random.default_rng(seed)
    rows = [np.sort(rng.choice(200, size, replace=False)) for size in (60, 150, 45, 80, 200)]
    windows = [np.arange(start, start + width) for start, width in enumerate((9, 35, 6, 20, 8))]
    members = Members(
        np.arange(RESPONSE_COUNT),
        IndexSets.from_arrays(rows) if has_groups else None,
        IndexSets.from_arrays(windows) if has_windows else None,
    )
    weights = rng.integers(1, 4, 200).astype(float)
    options = rule | {"covariates": [3, 30]}
    weight_options = {weight_option: weights} if weight_option else {}
    result = select_batch(direction, X, Y, members, 2, **options, **weight_options)
    for member in range(RESPONSE_COUNT):
        member_rows = rows[member] if has_groups else np.arange(200)
        columns = np.union1d(windows[member], [3, 30]) if has_windows else np.arange(COLUMN_COUNT)
        table = pd.DataFrame(X[np.ix_(member_rows, columns)], columns=columns)
        weight_options = {weight_option: weights[member_rows]} if weight_option else {}
        selection = getattr(pf, direction)(
            table, Y[member_rows, member], **options, **weight_options
        )
        assert_member_equals_selection(result, member, selection)


@pytest.mark.parametrize("strategy", Strategy)
@pytest.mark.parametrize("kind", ["skewed", "unequal_variances", "collinear", "duplicates"])
@pytest.mark.large
def test_select_models_with_default_rule_runs_every_member_in_kernel(monkeypatch, strategy, kind):
    X, Y = generate_data(0, kind, 2100)
    force_strategy(monkeypatch, strategy)
    forbid_separate_searches(monkeypatch)
    with use_block_sizes(BlockSizes(tile_elements=2**12, blas_block_length=16)):
        result = select_batch("stepwise", X, Y, Members(np.arange(RESPONSE_COUNT)))
    for member in range(RESPONSE_COUNT):
        assert_member_equals_selection(result, member, pf.stepwise(X, Y[:, member]))


def test_select_models_with_factor_covariate_equals_single_calls(monkeypatch):
    X, Y = generate_data(1, "unequal_variances")
    table = pd.DataFrame(X)
    table[1] = np.resize(list("abcd"), ROW_COUNT)
    forbid_separate_searches(monkeypatch)
    result = select_batch("stepwise", table, Y, Members(np.arange(RESPONSE_COUNT)), covariates=[1])
    for member in range(RESPONSE_COUNT):
        selection = pf.stepwise(table, Y[:, member], covariates=[1])
        assert_member_equals_selection(result, member, selection)


def test_select_models_with_invalid_members_fits_only_valid_members():
    X, Y = generate_data(2, "normal")
    Y[:, 1] = 3.0
    Y[5, 2] = np.nan
    X[-1, 0] = np.inf
    rows = [np.arange(size) for size in (60, 60, 60, 2, 0, ROW_COUNT, 70)]
    members = Members(np.array([0, 1, 2, 3, 3, 3, 4]), IndexSets.from_arrays(rows))
    result = select_batch("stepwise", X, Y, members)
    assert result.summaries["has_model"].tolist() == [True] + [False] * 5 + [True]
    assert_member_equals_selection(result, 6, pf.stepwise(X[:70], Y[:70, 4]))


def test_select_models_beyond_kernel_capacity_equals_single_calls(monkeypatch):
    X, Y = generate_data(3, "normal")
    Y[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    monkeypatch.setattr(compiled_searches, "_MAX_ADDED_TERMS", 2)
    result = select_batch("forward", X, Y, Members(np.arange(RESPONSE_COUNT)), p_enter=0.2)
    for member in range(RESPONSE_COUNT):
        assert_member_equals_selection(result, member, pf.forward(X, Y[:, member], p_enter=0.2))


def disable_kernels(monkeypatch):
    for module in (compiled_searches, compiled_splits):
        monkeypatch.setattr(module, "supports_kernels", lambda _: False)


@pytest.mark.large
@settings(max_examples=25)
@given(
    st.integers(0, 10**6),
    DATA_KINDS,
    st.sampled_from(["both", "forward", "backward"]),
    st.sampled_from([{}, {}, {"p_enter": 0.3}, {"criterion": "cv"}]),
    st.sampled_from([{}, {"covariates": [7, 1]}, {"intercept": False}, {"weights": None}]),
)
def test_resample_in_kernels_equals_separate_searches(seed, kind, direction, rule, data_options):
    X, Y = generate_data(seed, kind, 120)
    if "weights" in data_options:
        data_options = {"weights": np.linspace(1, 3, len(X))}
    options = rule | data_options | {"direction": direction, "splits": 6, "rng": seed}
    result = pf.resample(X, Y[:, 0], **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_kernels(monkeypatch)
        expected = pf.resample(X, Y[:, 0], **options)
    assert result._summary == expected._summary
    assert list(result.table["term"]) == list(expected.table["term"])
    for column in ("frequency", "pvalue", "coef"):
        assert_allclose(result.table[column], expected.table[column], rtol=1e-5, err_msg=column)
    assert_allclose(result.predict(X), expected.predict(X), atol=1e-6)


@pytest.mark.parametrize("search", [pf.forward, pf.backward])
def test_search_by_cross_validation_in_kernels_equals_separate_searches(monkeypatch, search):
    X, Y = generate_data(4, "skewed")
    selection = search(X, Y[:, 0], criterion="cv", covariates=[0], rng=0)
    disable_kernels(monkeypatch)
    expected = search(X, Y[:, 0], criterion="cv", covariates=[0], rng=0)
    assert selection.selected == expected.selected
    assert_allclose(selection.cv["mse"], expected.cv["mse"], rtol=1e-9)
