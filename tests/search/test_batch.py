import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.errors import ParameterError
from partialf.inference.splits import RowSelection
from partialf.inputs.design import Design
from partialf.options import Options
from partialf.runtime.pool import ExecutionContext
from partialf.search.batch import SearchSpec, run_searches
from partialf.search.problem import SearchProblem
from partialf.search.rules import RuleSpec
from partialf.search.selection import select_model

RNG = np.random.default_rng(0)
X = RNG.standard_normal((120, 10))
Y = X[:, [1, 7]] * 2 + X[:, [4, 9]] + RNG.standard_normal((120, 2))


def test_run_searches_with_mixed_specs_equals_separate_calls():
    data = Design(X, Y, Options(), screening=True).problem
    rows = np.arange(0, 120, 2)
    columns = np.array([1, 2, 7, 9])
    rule = RuleSpec(p_enter=0.2)
    specs = [
        SearchSpec("forward", rule),
        SearchSpec("stepwise", rule, response=1, initial_terms=np.array([9])),
        SearchSpec("forward", rule, response=1, rows=RowSelection.from_indices(rows, data.row_set)),
        SearchSpec("forward", rule, response=1, allowed_terms=columns),
    ]
    with ExecutionContext(2, 0):
        results = run_searches(SearchProblem(data), specs, lambda r, _: r)
    expected = [
        pf.forward(X, Y[:, 0], p_enter=0.2),
        pf.stepwise(X, Y[:, 1], p_enter=0.2, start=[9]),
        pf.forward(X[rows], Y[rows, 1], p_enter=0.2),
        pf.forward(pd.DataFrame(X)[columns], Y[:, 1], p_enter=0.2),
    ]
    for result, selection in zip(results, expected, strict=True):
        assert result.selected.tolist() == selection.selected
        assert result.path.steps["term"].tolist() == list(selection.steps["term"])
        assert_allclose(result.path.steps["rss_after"], selection.steps["rss"], rtol=1e-10)


def test_select_model_with_correlation_leaves_design_unchanged():
    design = Design(X, Y[:, 0], Options(correlation=pf.AR(1)))
    with design.enter_context():
        result = select_model(
            design.search_problem, SearchSpec("stepwise", RuleSpec(is_calibrated=True))
        )
    assert result.problem.correlation.order == 1
    assert design.correlation is None
    assert_array_equal(design.problem.y[0], Y[:, 0])


@pytest.mark.parametrize(
    ("options", "parameter", "fix"),
    [
        ({"p_enter": 0.1, "f_enter": 2}, "f_enter", {"f_enter": None}),
        ({"p_enter": 0.1, "permutations": 99}, "permutations", {"permutations": None}),
        ({"p_enter": 0.1, "p_remove": 0.01}, "p_remove", {"p_remove": 0.2}),
        ({"p_enter": 0.1, "n_candidates": 50}, "n_candidates", {"n_candidates": None}),
        ({"n_candidates": 5}, "n_candidates", {"n_candidates": 50}),
        ({"cv": 3}, "cv", {"cv": None}),
        ({"start": [0, 1], "max_terms": 1}, "max_terms", {"max_terms": 2}),
        ({"interactions": True, "criterion": "cp"}, "criterion", {"criterion": "ebic"}),
        ({"interactions": True, "permutations": 99}, "permutations", {"permutations": None}),
    ],
    ids=str,
)
def test_forward_with_invalid_options_raises_parameter_error_naming_parameter(
    options, parameter, fix
):
    with pytest.raises(ParameterError) as error:
        pf.forward(X, Y[:, 0], **options)
    assert parameter in error.value.parameters
    assert 1 in pf.forward(X, Y[:, 0], **options | fix).selected
