"""Benchmarks of model fitting, prediction, the scikit-learn estimators and process startup."""

import tempfile

import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LassoCV, LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import partialf as pf
from benchmarks.data import generate_correlated_data, generate_factor_table, load_dataset
from benchmarks.peers import Peer, run_python
from benchmarks.registry import Benchmark, register_benchmark
from partialf.sklearn import AveragedRegressor, ScreenSelector, StepwiseRegressor, StepwiseSelector


@register_benchmark(
    "`ols` with its coefficient table, small", (100, 5), target=1, nearby_shapes=True
)
@register_benchmark("`ols` with its coefficient table", (1_000_000, 50), target=10)
def create_ols_benchmark(shape, target):
    X, y = generate_correlated_data(*shape, min(5, shape[1]))
    peer = Peer("statsmodels", lambda: sm.OLS(y, sm.add_constant(X)).fit().pvalues)
    return Benchmark(lambda: pf.ols(X, y).coefficients, {peer: target}, X)


@register_benchmark("`anova(type=2)` from a formula", (200_000, 4), target=10)
@register_benchmark("`anova(type=2)` from a formula", (500, 4), target=2)
def create_anova_benchmark(shape, target):
    table = generate_factor_table(shape[0])
    formula = "y ~ x + z + g * h"
    peer = Peer("statsmodels", lambda: sm.stats.anova_lm(smf.ols(formula, table).fit(), typ=2))
    return Benchmark(lambda: pf.ols(formula, table).anova(2), {peer: target})


@register_benchmark("`predict` of one row, from a mapping", (500, 4))
def create_prediction_benchmark(shape):
    table = generate_factor_table(shape[0])
    X = table.drop(columns="y")
    fit = pf.ols(table, "y")
    encoder = make_column_transformer((OneHotEncoder(), ["g", "h"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, LinearRegression()).fit(X, table.y)
    row_mapping = X.iloc[0].to_dict()
    row_frame = X[:1]
    peer = Peer("a scikit-learn pipeline", lambda: pipeline.predict(row_frame))
    return Benchmark(lambda: fit.predict(row_mapping), {peer: 10})


@register_benchmark("`Fit.drop`", (100_000, 200))
def create_drop_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    fit = pf.ols(X, y)
    peer = Peer("partialf, refit", lambda: pf.ols(X[:, 1:], y).coefficients)
    return Benchmark(lambda: fit.drop(0).coefficients, {peer: 10})


@register_benchmark("`AveragedRegressor.fit` on wheat", (599, 1279), dataset="wheat")
@register_benchmark("`AveragedRegressor.fit` on riboflavin", (71, 4088), dataset="riboflavin")
def create_averaged_regressor_benchmark(_shape, dataset):
    X, y = load_dataset(dataset)
    peer = Peer("`LassoCV`", lambda: make_pipeline(StandardScaler(), LassoCV()).fit(X, y))
    return Benchmark(lambda: AveragedRegressor().fit(X, y), {peer: 5})


@register_benchmark(
    "`StepwiseRegressor.fit`", (2000, 20_000), estimator=StepwiseRegressor, function=pf.stepwise
)
@register_benchmark(
    "`StepwiseSelector.fit`", (2000, 20_000), estimator=StepwiseSelector, function=pf.stepwise
)
@register_benchmark(
    "`ScreenSelector.fit`",
    (2000, 20_000),
    estimator=ScreenSelector,
    function=lambda X, y: pf.screen(X, y).pvalue,
)
def create_estimator_benchmark(shape, estimator, function):
    X, y = generate_correlated_data(*shape)
    peer = Peer("partialf, function API", lambda: function(X, y))
    return Benchmark(lambda: estimator().fit(X, y), {peer: 0.83}, X)


@register_benchmark("`StepwiseSelector.fit`, 10 steps", (500, 50))
def create_sequential_selector_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    selector = StepwiseSelector("forward", p_enter=1, max_terms=10)
    peer_selector = SequentialFeatureSelector(LinearRegression(), n_features_to_select=10)
    peer = Peer("`SequentialFeatureSelector`", lambda: peer_selector.fit(X, y))
    return Benchmark(lambda: selector.fit(X, y), {peer: 2})


@register_benchmark(
    "script with `screen`, empty cache",
    (600, 3000),
    function="screen",
    empty_cache=True,
    target=0.33,
)
@register_benchmark(
    "script with `stepwise`, empty cache", (600, 3000), empty_cache=True, target=0.25
)
@register_benchmark("script with `stepwise`, warm cache", (600, 3000), empty_cache=False, target=1)
def create_startup_benchmark(shape, empty_cache, target, function="stepwise"):
    setup = (
        f"import numpy as np; rng = np.random.default_rng(0); X = rng.standard_normal({shape}); "
        "y = X[:, :5].sum(axis=1) + rng.standard_normal(len(X))"
    )
    script = f"import partialf; {setup}; print(partialf.{function}(X, y))"
    if empty_cache:  # Restore the default, which conftest.py overrides.
        script = f"import os; os.environ.pop('PARTIALF_INTERPRET', None); {script}"
    peer_script = f"from sklearn.feature_selection import f_regression; {setup}; f_regression(X, y)"
    peer = Peer("script with `f_regression`", lambda: run_python("-c", peer_script))
    return Benchmark(lambda: run_python("-c", script, empty_cache=empty_cache), {peer: target})


@register_benchmark("`partialf stepwise` on a 200 MB CSV", (10_000, 1000))
def create_cli_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    directory = tempfile.TemporaryDirectory()

    # The closure keeps `directory` alive until the benchmark is garbage collected.
    def get_csv_path():
        return f"{directory.name}/data.csv"

    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(get_csv_path(), index=False)
    peer = Peer(
        "script with only `pandas.read_csv`",
        lambda: run_python("-c", f"import pandas; pandas.read_csv({get_csv_path()!r})"),
    )
    return Benchmark(
        lambda: run_python("-m", "partialf", "stepwise", get_csv_path(), "--response", "y"),
        {peer: 0.5},
    )
