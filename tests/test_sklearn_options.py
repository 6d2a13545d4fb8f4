"""Estimator parameters that conflict, `groups` in `fit`, and several responses."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, config_context
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import partialf as pf
from partialf.errors import ParameterError, ParameterWarning
from partialf.sklearn import AveragedRegressor, StepwiseRegressor, StepwiseSelector
from tests.oracle import make_sparse_regression


@pytest.mark.parametrize("estimator_class", [StepwiseRegressor, StepwiseSelector])
@pytest.mark.parametrize(
    ("name", "value"),
    [("absorb", "unit"), ("clusters", "unit"), ("cov", "HC1"), ("interactions", True)],
)
def test_fit_with_option_unsupported_by_best_subset_names_option_in_error(
    estimator_class, name, value
):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=120), "unit": np.arange(120) % 40})
    y = 3 * X["x"] + rng.normal(size=120)
    estimator = estimator_class("best_subset", **{name: value})
    with pytest.raises(ParameterError, match=f'support {name}; got .*{value}.* direction="both"'):
        estimator.fit(X, y)
    assert "x" in estimator.set_params(direction="both").fit(X, y).selection_.selected


def test_best_subset_with_unknown_keyword_lists_parameters_in_error():
    with pytest.raises(TypeError, match=r"argument 'p_enter'\. Remove it.* each_size"):
        pf.best_subset(np.eye(5), np.arange(5), p_enter=0.1)


def test_best_subset_and_screen_windows_with_clusters_raise_value_error_with_reason():
    X, y = np.eye(5), np.arange(5)
    with pytest.raises(ValueError, match=r"support clusters, since .* Use stepwise"):
        pf.best_subset(X, y, clusters=y)
    with pytest.raises(ValueError, match=r"support clusters, since .* Use screen_hits"):
        pf.screen_windows(X, y, [0, 5], clusters=y)


@pytest.mark.parametrize("options", [{"criterion": "bic"}, {"direction": "best_subset"}])
def test_fit_with_threshold_and_criterion_warns_and_uses_criterion(options):
    X, y = make_sparse_regression(80, 10)
    with pytest.warns(ParameterWarning, match=f"p_enter=0.9 is ignored, since {min(options)}="):
        estimator = StepwiseRegressor(p_enter=0.9, **options).fit(X, y)
    assert_array_equal(estimator.coef_, StepwiseRegressor(**options).fit(X, y).coef_)


@pytest.mark.parametrize("cv", [GroupKFold(4), 4])
def test_fit_with_groups_uses_group_folds(cv):
    X, y = make_sparse_regression(80, 10)
    groups = np.arange(80) // 5
    folds = list(GroupKFold(4).split(X, y, groups))
    expected = pf.forward(X, y, criterion="cv", cv=folds).cv["mse"]
    for estimator_class in StepwiseRegressor, StepwiseSelector:
        estimator = estimator_class(criterion="cv", cv=cv).fit(X, y, groups=groups)
        assert_array_equal(estimator.selection_.cv["mse"], expected)
    averaged = AveragedRegressor(cv=cv).fit(X, y, groups=groups)
    assert_array_equal(averaged.coef_, AveragedRegressor(cv=folds).fit(X, y).coef_)


@pytest.mark.parametrize("requests_groups", [False, True])
def test_cross_validate_with_metadata_routing_passes_groups_to_splitter(requests_groups):
    X, y = make_sparse_regression(80, 10)
    groups = np.arange(80) // 5
    estimator = StepwiseRegressor(criterion="cv", cv=GroupKFold(3))
    options = {"cv": GroupKFold(2), "params": {"groups": groups}, "error_score": "raise"}
    with config_context(enable_metadata_routing=True):
        if requests_groups:
            estimator.set_fit_request(groups=True)
        pipeline = make_pipeline(StandardScaler(), estimator)
        result = cross_validate(pipeline, X, y, return_estimator=True, **options)
        cross_validate(StepwiseRegressor(), X, y, **options)  # No splitter requests groups.
    rows = next(GroupKFold(2).split(X, y, groups))[0]
    expected = clone(estimator).fit(X[rows], y[rows], groups=groups[rows]).selection_.cv["mse"]
    assert_allclose(result["estimator"][0][-1].selection_.cv["mse"], expected)


@pytest.mark.parametrize("estimator", [StepwiseRegressor(), StepwiseSelector(criterion="cv")])
def test_fit_with_groups_and_no_splitter_raises_parameter_error(estimator):
    with pytest.raises(ParameterError, match="groups in fit requires"):
        estimator.fit(*make_sparse_regression(80, 10), groups=np.arange(80) // 5)


@pytest.mark.parametrize("options", [{}, {"missing": "drop"}, {"interactions": True}])
def test_regressor_with_several_responses_equals_one_regressor_per_response(options):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((90, 3)), columns=list("abc")).assign(g=list("pqr") * 30)
    Y = pd.DataFrame({"u": X.a + X.b + X.a * X.b, "v": 3.0 * (X.g == "r")})
    Y += 0.2 * rng.standard_normal((90, 2))
    if "missing" in options:
        Y.loc[X.g == "q", "v"] = np.nan
    estimator = pickle.loads(pickle.dumps(StepwiseRegressor(**options).fit(X, Y)))
    for index, response in enumerate(Y):
        expected = StepwiseRegressor(**options).fit(X, Y[response])
        assert_allclose(estimator.predict(X)[:, index], expected.predict(X))
        assert estimator.intercept_[index] == pytest.approx(expected.intercept_)
        coef_by_name = dict(zip(expected.coef_names_, expected.coef_, strict=True))
        expected_coef = [coef_by_name.get(name, 0) for name in estimator.coef_names_]
        assert_allclose(estimator.coef_[index], expected_coef)
        assert estimator.selection_[response].selected == expected.selection_.selected
