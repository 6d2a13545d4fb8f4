import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import partialf as pf
from partialf.sklearn import AveragedRegressor, ScreenSelector, StepwiseRegressor, StepwiseSelector
from tests.oracle import make_sparse_regression


def get_expected_failures(estimator):
    checks = [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")]
    uses_cv = (
        getattr(estimator, "criterion", "cv" if hasattr(estimator, "splits") else None) == "cv"
    )
    return dict.fromkeys(
        [] if estimator.weights_are_counts or uses_cv else checks, "weights are not counts"
    )


@parametrize_with_checks(
    [
        ScreenSelector(k=1, weights_are_counts=True),
        AveragedRegressor(splits=10),
        StepwiseRegressor(criterion="cv", cv=3, rng=0),
        *(
            estimator_class(weights_are_counts=are_counts)
            for estimator_class in (ScreenSelector, StepwiseSelector, StepwiseRegressor)
            for are_counts in (False, True)
        ),
    ],
    expected_failed_checks=get_expected_failures,
)
@pytest.mark.filterwarnings("ignore:No features were selected")
def test_estimator_under_each_sklearn_check_raises_no_error(estimator, check):
    check(estimator)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((90, 4)), columns=list("abcd")).assign(g=list("pqr") * 30)
    return X, 3 * X.b + 2 * (X.g == "q") + 0.3 * rng.standard_normal(90)


def test_grid_search_with_selectors_in_parallel_has_best_r2_above_80_percent():
    pipeline = make_pipeline(StepwiseSelector(p_enter=0.01, min_terms=1), Ridge())
    grid = [
        {
            "stepwiseselector__criterion": [None, "bic"],
            "stepwiseselector__direction": ["both", "backward", "best_subset"],
        },
        {"stepwiseselector": [ScreenSelector(k=2), SelectKBest(pf.f_regression, k=3)]},
    ]
    search = GridSearchCV(pipeline, grid, n_jobs=2, error_score="raise").fit(
        *make_sparse_regression(150, 20)
    )
    assert search.best_score_ > 0.8


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    "selector", [ScreenSelector(alpha=0.01, covariates=[3]), StepwiseSelector(covariates=["d"])]
)
def test_selector_with_categorical_column_returns_named_table(data, library, selector):
    X, y = data
    X = X if library == "pandas" else pl.from_pandas(X)
    selector = clone(selector).set_output(transform=library).fit(X, y)
    assert (
        selector.get_feature_names_out().tolist()
        == list(selector.transform(X).columns)
        == ["b", "d", "g"]
    )
    assert (
        cross_val_score(make_pipeline(selector, StepwiseRegressor()), X, y.to_numpy()).min() > 0.9
    )


def test_regressor_coef_with_factor_has_one_entry_per_design_column(data):
    X, y = data
    model = pickle.loads(pickle.dumps(StepwiseRegressor().fit(X, y)))
    design = pd.get_dummies(X, drop_first=True).to_numpy(float)
    assert_allclose(design @ model.coef_ + model.intercept_, model.predict(X))
    assert np.count_nonzero(model.coef_) == 3
    assert np.isfinite(model.predict(X.assign(g="new"))).all()


@pytest.mark.parametrize("estimator_class", [ScreenSelector, StepwiseSelector])
@pytest.mark.parametrize("weight", [100, 1 / 60])
def test_selector_get_support_with_rescaled_sample_weight_returns_same_mask(
    estimator_class, weight
):
    X, y = make_sparse_regression(60, 50, true_count=2)
    expected = estimator_class().fit(X, y).get_support()
    assert 0 < expected.sum() < 10
    assert (
        estimator_class().fit(X, y, sample_weight=np.full(60, weight)).get_support() == expected
    ).all()


@pytest.mark.parametrize("estimator_class", [ScreenSelector, StepwiseSelector])
def test_selector_with_outlier_in_singleton_column_selects_nothing(estimator_class):
    X, y = np.eye(200), np.random.default_rng(0).standard_normal(200)
    y[5] = 30
    assert not estimator_class().fit(X, y).get_support().any()
    assert estimator_class(calibrate=False).fit(X, y).get_support()[5]


def test_pipeline_with_routed_count_weights_equals_repeated_rows():
    X, y = make_sparse_regression(60, 10)
    counts = np.arange(60) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        steps = [
            step.set_fit_request(sample_weight=True)
            for step in (
                ScreenSelector(k=6, weights_are_counts=True),
                StepwiseRegressor(weights_are_counts=True),
            )
        ]
        weighted_pipeline = make_pipeline(*steps).fit(sparse.csr_array(X), y, sample_weight=counts)
    repeated_rows_pipeline = clone(weighted_pipeline).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted_pipeline[0].scores_, repeated_rows_pipeline[0].scores_)
    assert_allclose(weighted_pipeline.predict(X), repeated_rows_pipeline.predict(X))


def test_screen_selector_selects_by_fwer_with_permutations_and_top_k_with_missing_values():
    X, y = make_sparse_regression(200, 30, true_count=2)
    selector = ScreenSelector(permutations=99, rng=0).fit(X, y)
    assert selector.get_support().tolist() == (selector.screening_.fwer_pvalue <= 0.05).tolist()
    X[::9, 0] = np.nan
    assert ScreenSelector(k=2, missing="pairwise").fit_transform(X, y).shape == (200, 2)


def test_regressor_coef_with_interleaved_groups_is_in_input_order():
    X, y = make_sparse_regression(60, 5)
    model = StepwiseRegressor(groups=list("uvuwv"), p_enter=1).fit(X, y)
    assert_allclose(X @ model.coef_ + model.intercept_, model.predict(X))


def test_pickle_with_fitted_regressor_omits_training_rows(data):
    X, y = data
    weights = np.random.default_rng(0).uniform(1, 2, 90)
    model = StepwiseRegressor().fit(X, y, sample_weight=weights)
    content = pickle.dumps(model)
    assert not any(value.tobytes() in content for value in np.r_[y, X.b, weights])
    restored_model = pickle.loads(pickle.dumps(pickle.loads(content)))
    assert_allclose(restored_model.predict(X), model.predict(X))
    assert repr(restored_model.selection_) == repr(model.selection_)
    assert_allclose(restored_model.selection_.fit.anova(2)["f"], model.selection_.fit.anova(2)["f"])
    assert_allclose(
        restored_model.selection_.fit.drop("g").coef, model.selection_.fit.drop("g").coef
    )
    for name in "residuals", "fitted", "rows":
        assert len(getattr(model.selection_.fit, name)) == 90
        with pytest.raises(ValueError, match="requires the rows"):
            getattr(restored_model.selection_.fit, name)


@pytest.mark.parametrize("estimator_class", [ScreenSelector, StepwiseSelector, StepwiseRegressor])
def test_pickle_with_estimator_fitted_on_100_times_more_rows_grows_under_200_bytes(estimator_class):
    small_size, large_size = (
        len(pickle.dumps(estimator_class().fit(*make_sparse_regression(rows, 6, 6))))
        for rows in (300, 30_000)
    )
    assert large_size < small_size + 200


def test_regressor_fitted_on_table_names_coef_and_predicts_from_mapping(data):
    X, y = data
    model = StepwiseRegressor().fit(X, y)
    assert model.coef_names_.tolist() == [*"abcd", "g[q]", "g[r]"]
    assert_allclose(model.predict(X.iloc[4].to_dict()), model.predict(X[4:5]))
    grouped_model = StepwiseRegressor(groups=list("uvuwv")).fit(X, y)
    assert grouped_model.coef_names_.tolist() == model.coef_names_.tolist()


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_with_mixed_dtypes_preserves_dtypes(library):
    X, y = make_sparse_regression(60, 3, 3)
    table = pd.DataFrame(
        {"a": X[:, 0].astype("f4"), "b": (9 * X[:, 1]).astype("i1"), "c": X[:, 2] > 0}
    )
    table = table if library == "pandas" else pl.from_pandas(table)
    for columns in ["a", "b"], ["a", "b", "c"]:
        selector = ScreenSelector(k=3).set_output(transform=library)
        assert list(selector.fit_transform(table[columns], y).dtypes) == list(table[columns].dtypes)


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_regressor_fitted_on_array_matches_table_columns_by_index():
    X, y = make_sparse_regression(60, 4, 2)
    model = StepwiseRegressor().fit(X, y)
    for labels in [1, 2, 3, 4], [3, 2, 1, 0], list("dcba"):
        assert_allclose(model.predict(pd.DataFrame(X, columns=labels)), model.predict(X))


def test_estimator_with_masked_array_treats_masked_values_as_missing():
    X, y = make_sparse_regression(60, 4, 2)
    masked_X = np.ma.array(np.where(np.eye(60, 4), 1e6, X), mask=np.eye(60, 4))
    expected = StepwiseRegressor().fit(X[4:], y[4:])
    for masked_input in masked_X, list(masked_X):
        model = StepwiseRegressor(missing="drop").fit(masked_input, y)
        assert_allclose(model.coef_, expected.coef_)
        assert np.isnan(model.predict(masked_input)).sum() == len(model.selection_.selected)
        with pytest.raises(ValueError, match="missing values"):
            ScreenSelector().fit(masked_input, y)
    assert ScreenSelector(k=4, missing="mean").fit_transform(masked_X, y).mask.sum() == 4
