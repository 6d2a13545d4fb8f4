from math import inf
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from partialf.arrays import NO_INDICES
from partialf.inference.criteria import Criteria
from partialf.inputs.design import Design
from partialf.kernels.rules import F_VALUE
from partialf.options import Options
from partialf.search import loop
from partialf.search.loop import Search, SearchPlan
from tests.oracle import SEEDS, apply_small_blocks, make_problem, make_sparse_regression

RULES = [{}, {"p_enter": 1}, {"p_enter": 0.1}, {"p_remove": 0}, {"f_enter": 2}] + [
    {"criterion": name} for name in ("aic", "aicc", "bic", "ebic", "adj_r2", "cp")
]


def test_run_plan_with_cyclic_rule_stops_with_reason_cycle():
    problem = Design(*make_sparse_regression(20, 5), Options()).problem
    accept_all = Criteria(20, 0).build_rule(F_VALUE, entry_threshold=0, removal_threshold=inf)
    path = Search(problem, NO_INDICES, True).run_plan(
        SearchPlan(True, True, 0, 5, lambda _: (accept_all, -inf))
    )
    assert (len(path.steps), path.stop_reason) == (1, "cycle")


@given(
    SEEDS,
    st.sampled_from([pf.forward, pf.backward, pf.stepwise]),
    st.sampled_from(RULES),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.tuples(st.integers(0, 5), st.sampled_from([None, 5, 9])),
    st.tuples(st.booleans(), st.booleans()),
)
def test_forward_backward_and_stepwise_with_small_blocks_equal_steps_with_default_blocks(
    seed, search, rule, extra_column_counts, bounds, flags
):
    problem = make_problem(seed, 40, 18, False, *flags, *extra_column_counts)
    options = problem.options | rule | dict(zip(("min_terms", "max_terms"), bounds, strict=True))
    expected = search(problem.X, problem.y, **options)
    with apply_small_blocks():
        actual = search(problem.X, problem.y, **options)
    assert (actual.selected, actual.stop_reason) == (expected.selected, expected.stop_reason)
    assert list(actual.steps["term"]) == list(expected.steps["term"])
    assert_allclose(actual.steps["f"], expected.steps["f"], rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    ("search", "rule"), [(pf.forward, {"p_enter": 1}), (pf.backward, {"p_remove": 0})]
)
@pytest.mark.parametrize("mean", [0, 10])
@pytest.mark.parametrize("covariates", [None, [0]])
def test_forward_and_backward_without_intercept_centre_r2_while_model_has_constant_column(
    search, rule, mean, covariates
):
    X, y = make_sparse_regression(60, 12)
    X[:, 0], y = 1, y - y.mean() + mean
    steps = search(X, y, intercept=False, covariates=covariates, **rule).steps
    has_moved = np.cumsum(steps["term"] == 0) > 0
    is_centred = (has_moved if search is pf.forward else ~has_moved) | bool(covariates)
    assert_allclose(
        steps["r2"], 1 - steps["rss"] / np.where(is_centred, 60 * y.var(), y @ y), atol=1e-12
    )


@pytest.mark.parametrize("search", [pf.forward, pf.backward, pf.stepwise])
@pytest.mark.parametrize("rule", [{"calibrate": False}, {"criterion": "bic"}])
def test_forward_backward_and_stepwise_with_factor_call_kernel_at_most_four_times(search, rule):
    X, y = make_sparse_regression(400, 60, 20)
    table = pd.DataFrame(X).assign(g=pd.Categorical(np.digitize(y, [-2, 0, 2])))
    with patch.object(loop, "run_search", side_effect=loop.run_search) as kernel_spy:
        steps = search(table, y, **rule).steps
    assert len(steps) >= 15
    assert kernel_spy.call_count <= 4
