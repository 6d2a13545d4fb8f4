"""A parameter sweep over input types, options and result methods, to detect slow code paths.

Each case is compared with a baseline, by default the same call on a C-order float64 array.
``python -m benchmarks.parameter_sweep PATTERN`` times the cases whose names match PATTERN.
"""

import inspect
import re
import sys
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse

import partialf as pf
from benchmarks.data import generate_correlated_data, generate_duplicate_blocks, generate_response
from benchmarks.registry import format_shape
from benchmarks.timing import measure_call_seconds
from partialf.sklearn import ScreenSelector, StepwiseRegressor

SMALL_WIDE_SHAPE = (130, 370)
LARGE_WIDE_SHAPE = (1700, 9100)
SMALL_TALL_SHAPE = (230, 17)
LARGE_TALL_SHAPE = (170_000, 43)
FUNCTION_SHAPES = frozendict(
    screen=[SMALL_WIDE_SHAPE, LARGE_WIDE_SHAPE, LARGE_TALL_SHAPE],
    screen_hits=[LARGE_WIDE_SHAPE],
    stepwise=[SMALL_WIDE_SHAPE, LARGE_WIDE_SHAPE, LARGE_TALL_SHAPE],
    backward=[SMALL_TALL_SHAPE, LARGE_TALL_SHAPE],
    best_subset=[SMALL_TALL_SHAPE],
    ols=[SMALL_TALL_SHAPE, LARGE_TALL_SHAPE],
)
# These result attributes are computed lazily, so the timed call must access them.
RESULT_ATTRIBUTES = frozendict(
    screen="pvalue", stepwise="steps", backward="steps", ols="coefficients"
)


def call_function(function_name, *arguments, **options):
    result = getattr(pf, function_name)(*arguments, **options)
    if function_name in RESULT_ATTRIBUTES:
        getattr(result, RESULT_ATTRIBUTES[function_name])


def measure_min_seconds(call):
    """Return the minimum duration of 2 to 30 calls, after one warm-up call."""
    call()
    durations = []
    while len(durations) < 2 or (sum(durations) < 0.1 and len(durations) < 30):
        durations.append(measure_call_seconds(call))
    return min(durations)


def split_columns(X):
    return {f"x{index}": np.ascontiguousarray(column) for index, column in enumerate(X.T)}


def convert_to_pandas(X):
    return pd.DataFrame(split_columns(X))


def insert_missing_values(X):
    """Return a copy of X with one NaN in every 50th row."""
    X = X.copy()
    row_indices = np.arange(0, len(X), 50)
    X[row_indices, row_indices % X.shape[1]] = np.nan
    return X


def append_factors(X):
    """Return a DataFrame with the columns of X and three 4-level factors."""
    codes = np.random.default_rng(0).integers(0, 4, (3, len(X)))
    labels = np.array(list("abcd"))[codes]
    factors = {f"g{index}": column for index, column in enumerate(labels)}
    return pd.DataFrame(split_columns(X) | factors)


CONVERTERS = frozendict(
    {
        "Fortran": np.asfortranarray,
        "float32": np.float32,
        "int8": lambda X: (X * 10).astype(np.int8),
        "int64": lambda X: (X * 10).astype(np.int64),
        "bool": lambda X: X > 0,
        "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
        "pandas": convert_to_pandas,
        "pandas, one block per column": lambda X: pd.DataFrame(split_columns(X), copy=False),
        "polars": lambda X: pl.DataFrame(split_columns(X)),
        "pyarrow": lambda X: pa.table(split_columns(X)),
        "CSR, 2% nonzero": lambda X: sparse.csr_array(X * (X > 2)),
        "CSC, 2% nonzero": lambda X: sparse.csc_array(X * (X > 2)),
        "3 factors": append_factors,
        "large means": lambda X: X + 1e8,
    }
)


def generate_variants(X, y):
    """Yield (variant name, positional arguments, options) for each input type and option."""
    row_count, column_count = X.shape
    rng = np.random.default_rng(0)
    weights = rng.uniform(1, 2, row_count)
    frequencies = rng.choice(3, row_count, p=[0.1, 0.85, 0.05])
    groups = rng.integers(0, max(row_count // 50, 12), row_count)
    for name, converter in CONVERTERS.items():
        yield name, (converter(X), y), {}
    option_sets = {
        "weights": {"weights": weights},
        "frequencies with zeros": {"frequencies": frequencies},
        "no intercept": {"intercept": False},
        "groups of 4": {"groups": np.arange(column_count) // 4},
        "missing=drop, none missing": {"missing": "drop"},
        "AR": {"correlation": pf.AR()},
        "RandomIntercept": {"correlation": pf.RandomIntercept(groups)},
        "HC3": {"cov": "HC3"},
        "clusters": {"clusters": groups},
        "high-cardinality covariate": {"covariates": pd.Categorical(groups)},
        "absorb": {"absorb": groups},
        "interact": {"interact": rng.standard_normal(row_count)},
        "interactions": {"interactions": True},
        "5 covariates": {"covariates": [0, 1, rng.standard_normal((row_count, 3))]},
    }
    for name, options in option_sets.items():
        yield name, (X, y), options
    for name in ["Fortran", "pandas"]:
        yield f"{name}, weights", (CONVERTERS[name](X), y), {"weights": weights}
    for name, converter in [("C", np.asarray), ("Fortran", np.asfortranarray)]:
        yield f"{name}, missing=drop", (converter(insert_missing_values(X)), y), {"missing": "drop"}
    yield "factors, missing=level", (append_factors(X), y), {"missing": "level"}
    yield "response by label", (convert_to_pandas(X).assign(y=y), "y"), {}
    yield "pure noise", (X, rng.standard_normal(row_count)), {}
    yield "near-duplicate columns", generate_duplicate_blocks(row_count, column_count, 5), {}
    yield "near-zero residuals", (X, X[:, :5].sum(axis=1) + 1e-7 * y[::-1]), {}
    if column_count < 100:
        formula = "y ~ " + " + ".join(split_columns(X))
        yield "formula", (formula, convert_to_pandas(X).assign(y=y)), {}


def accepts_options(function_name, options):
    if function_name == "backward" and "interactions" in options:
        return False
    return options.keys() <= inspect.signature(getattr(pf, function_name)).parameters.keys()


def render_plot(result):
    figure = result.plot().figure
    figure.canvas.draw()
    plt.close(figure)


def generate_screening_method_cases():
    """Yield (name, call, baseline name, baseline call) for results with 10⁶ terms."""
    X, y = generate_correlated_data(40, 1_000_000)
    methods = {
        "repr": repr,
        "top": lambda screening: screening.top(100),
        "table": lambda screening: screening.table,
        "to_pandas": lambda screening: screening.table.to_pandas(),
        "adjusted_pvalue": lambda screening: screening.adjusted_pvalue("fdr_bh"),
        "plot": render_plot,
    }
    for name, method in methods.items():
        yield (
            f"screen and {name}, 10⁶ terms",
            lambda method=method: method(pf.screen(X, y)),
            "`screen`",
            lambda: pf.screen(X, y).pvalue,
        )
    selection = pf.forward(X, y, p_enter=1, max_terms=5)
    yield "predict, 10⁶ terms", lambda: selection.predict(X), "`y @ X`", lambda: y @ X


def generate_fit_method_cases():
    """Yield (name, call, baseline name, baseline call) for the methods of a fitted model."""
    X, y = generate_correlated_data(*LARGE_TALL_SHAPE)
    fit = pf.ols(X, y)
    regressor = StepwiseRegressor().fit(X, y)
    calls = {
        "predict": lambda: fit.predict(X),
        "predict_interval": lambda: fit.predict_interval(X),
        "anova(3)": lambda: fit.anova(3),
        "test": lambda: fit.test([1, 2]),
        "test with HC3": lambda: fit.test([1, 2], "HC3"),
        "add": lambda: fit.add(y[::-1]).coefficients,
        "drop and residuals": lambda: fit.drop(1).residuals,
        "drop and compare": lambda: pf.compare(fit.drop(1), fit),
        "plot": lambda: render_plot(fit),
        "estimator's predict": lambda: regressor.predict(X),
    }
    for name, call in calls.items():
        yield f"Fit: {name}", call, "`ols`", lambda: pf.ols(X, y).coefficients


def generate_large_output_cases():
    """Yield (name, call, baseline name, baseline call) for calls with many steps or responses."""
    X, y = generate_correlated_data(*LARGE_WIDE_SHAPE)
    Y = np.random.default_rng(0).standard_normal((len(y), 200))
    dense_signal_y = generate_response(X, 300)
    table = convert_to_pandas(X)
    yield (
        "stepwise at p = 0.05 to saturation, 1,700 rows",
        lambda: pf.stepwise(X, y, p_enter=0.05),
        "`X.T @ X`",
        lambda: X.T @ X,
    )
    yield "screen, 200 responses", lambda: pf.screen(X, Y).pvalue, "`Y.T @ X`", lambda: Y.T @ X
    yield (
        "forward, 300 steps",
        lambda: pf.forward(X, dense_signal_y, p_enter=1, max_terms=300),
        "`X[:, :300].T @ X`",
        lambda: X[:, :300].T @ X,
    )
    yield (
        "ScreenSelector.fit_transform, pandas",
        lambda: ScreenSelector().fit_transform(table, y),
        "`screen`",
        lambda: pf.screen(table, y).pvalue,
    )


def measure_case(name, call, baseline_name, baseline_seconds):
    seconds = measure_min_seconds(call)
    return {
        "name": name,
        "seconds": seconds,
        "baseline": baseline_name,
        "ratio": seconds / baseline_seconds,
    }


def run_parameter_sweep(pattern=""):
    """Yield the `measure_case` result of each case whose name matches the regex `pattern`."""
    plt.switch_backend("Agg")
    for function_name, shapes in FUNCTION_SHAPES.items():
        for shape in shapes:
            X, y = generate_correlated_data(*shape, 5)
            baseline_seconds = measure_min_seconds(partial(call_function, function_name, X, y))
            for variant, arguments, options in generate_variants(X, y):
                name = f"{function_name}, {format_shape(shape)}: {variant}"
                if re.search(pattern, name) and accepts_options(function_name, options):
                    call = partial(call_function, function_name, *arguments, **options)
                    yield measure_case(name, call, "float64 array", baseline_seconds)
    for generate_cases in (
        generate_screening_method_cases,
        generate_fit_method_cases,
        generate_large_output_cases,
    ):
        for name, call, baseline_name, baseline_call in generate_cases():
            if re.search(pattern, name):
                yield measure_case(name, call, baseline_name, measure_min_seconds(baseline_call))


if __name__ == "__main__":
    for result in run_parameter_sweep(*sys.argv[1:]):
        print("{ratio:6.1f} × {baseline:18} {seconds:9.5f} s  {name}".format(**result), flush=True)
