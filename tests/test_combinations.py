"""Combinations of options and input formats, against explicit generalised least squares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import partialf as pf
from tests.cases import COLUMN_COUNT, CORRELATION_MODELS, MAX_TERMS, PVALUE_THRESHOLD, Case
from tests.input_formats import (
    CONVERTERS,
    apply_block_sizes,
    build_windows,
    convert_input,
    parse_column_indices,
)

RULE_OPTIONS = frozendict(p_enter=PVALUE_THRESHOLD, p_remove=PVALUE_THRESHOLD, max_terms=MAX_TERMS)
WINDOW = (1, 7)


@pytest.fixture(scope="module", autouse=True)
def limit_blas_threads():
    """Use one BLAS thread, since synchronisation dominates the reference's small factorisations."""
    with threadpool_limits(1, "blas"):
        yield


def generate_cases(error_models, missing_policies, has_exposure):
    return st.builds(
        Case,
        seed=st.integers(0, 10**6),
        input_format=st.sampled_from(list(CONVERTERS)),
        error_model=st.sampled_from([None, *error_models]),
        missing=st.sampled_from(missing_policies),
        weight_option=st.sampled_from([None, "weights", "frequencies"]),
        has_factor=st.booleans(),
        has_exposure=has_exposure,
    )


SCREEN_CASES = generate_cases(
    ["HC1", "HC3", "clusters", *CORRELATION_MODELS], ["raise", "mean", "pairwise"], st.booleans()
)
SEARCH_CASES = generate_cases(CORRELATION_MODELS, ["raise", "mean"], st.just(False))


def format_label(term):
    """Return the label of `term` in the steps of a search on an array."""
    if len(term) == 1:
        return term[0]
    first_term, second_term = term
    return f"{first_term}^2" if first_term == second_term else f"{first_term}:{second_term}"


@given(SCREEN_CASES, st.booleans())
def test_screen_and_screen_hits_with_options_equal_refits_if_valid_and_raise_otherwise(
    tmp_path_factory, case, use_small_blocks
):
    X, input_options = convert_input(case.X, case.input_format, tmp_path_factory.mktemp("input"))
    options = case.options | input_options
    with apply_block_sizes(case.input_format, use_small_blocks):
        if case.expected_error:
            with pytest.raises(ValueError, match=case.expected_error):
                pf.screen(X, case.y, **options)
            return
        result = pf.screen(X, case.y, **options)
        hits = pf.screen_hits(X, case.y, 0.3, **options)
        windows = build_windows(X, [WINDOW])
        outside_hits = pf.screen_hits(X, case.y[:, None], 1, exclude_windows=windows, **options)
    parameter = case.verify_parameter(result, case.estimate_parameter([]))
    expected = np.array([case.compute_wald_f(j, parameter) for j in range(COLUMN_COUNT)])
    assert_allclose(result.f, expected, rtol=1e-7, atol=1e-9)
    assert_allclose(np.sort(hits["f"]), np.sort(expected[result.pvalue <= 0.3]), rtol=1e-7)
    outside_columns = parse_column_indices(outside_hits["term"])
    assert set(outside_columns) == set(range(COLUMN_COUNT)) - set(range(*WINDOW))
    assert_allclose(outside_hits["f"], expected[outside_columns], rtol=1e-7, atol=1e-9)


@given(SEARCH_CASES, st.booleans(), st.booleans())
def test_stepwise_with_options_equals_refits_if_valid_and_raises_otherwise(
    tmp_path_factory, case, use_small_blocks, interactions
):
    X, input_options = convert_input(case.X, case.input_format, tmp_path_factory.mktemp("input"))
    options = case.options | input_options | RULE_OPTIONS | {"interactions": interactions}
    if case.expected_error:
        with pytest.raises(ValueError, match=case.expected_error):
            pf.stepwise(X, case.y, **options)
        return
    with apply_block_sizes(case.input_format, use_small_blocks):
        result = pf.stepwise(X, case.y, **options)
        dense_result = pf.stepwise(case.X, case.y, **options)
        parameter = case.verify_parameter(result, case.estimate_search_parameter(interactions))
        expected_steps, _ = case.run_stepwise(interactions, parameter)
    actions, terms, f, df_num = map(list, zip(*expected_steps, strict=True))
    assert result.steps["action"].tolist() == actions
    assert result.steps["df_num"].tolist() == df_num
    assert_allclose(result.steps["f"], f, rtol=1e-7)
    assert dense_result.steps["term"].tolist() == list(map(format_label, terms))
    assert_allclose(result.steps["f"], dense_result.steps["f"], rtol=1e-5)


@given(SEARCH_CASES, st.booleans())
def test_select_many_with_window_and_options_equals_refits_if_valid_and_raises_otherwise(
    tmp_path_factory, case, use_small_blocks
):
    X, input_options = convert_input(case.X, case.input_format, tmp_path_factory.mktemp("input"))
    case.candidate_columns = range(*WINDOW)
    Y = np.column_stack([case.y, -case.y])
    options = case.options | input_options | RULE_OPTIONS
    options["windows"] = build_windows(X, [WINDOW, WINDOW])
    if case.expected_error:
        with pytest.raises(ValueError, match=case.expected_error):
            pf.select_many(X, Y, **options)
        return
    with apply_block_sizes(case.input_format, use_small_blocks):
        batch = pf.select_many(X, Y, **options)
        parameter = case.verify_parameter(batch[1], case.estimate_search_parameter(False))
        expected_steps, _ = case.run_stepwise(False, parameter)
    actions, terms, f, _ = map(list, zip(*expected_steps, strict=True))
    assert batch.steps["action"].tolist() == actions * 2
    assert parse_column_indices(batch.steps["term"]) == [column for (column,) in terms] * 2
    assert_allclose(batch[1].steps["f"], f, rtol=1e-7)
