"""Error rates and power of screens, searches and row splits on time series, panels and groups."""

from math import ceil

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

import partialf as pf
from benchmarks.rates import procedures
from benchmarks.rates.dependent_designs import DESIGNS, draw_autoregression
from benchmarks.rates.tables import (
    ALPHA,
    POWER_RUN_DIVISOR,
    TableSpec,
    average_runs,
    estimate_rate_and_power,
    format_rate_and_power,
)

PERMUTATION_DESIGNS = ["AR(0.9), date index", "random walks, date index"]
SPLIT_DESIGNS = [
    "random walks, date index",
    "random walks, `AR()`",
    "small panel, `clusters` and `absorb`",
    "40 groups, `RandomIntercept`",
]


def draw_responses(design, rng):
    """Return X, a null response, a response with an effect of column 0, and the options."""
    X, y, options = DESIGNS[design].draw_sample(rng)
    column = X[0].to_numpy() if isinstance(X, pd.DataFrame) else X[:, 0]
    return X, y, y + DESIGNS[design].slope * column, options


def simulate_procedure(design, find_hits, run_count):
    def find_null_hits(rng):
        X, y, _, options = draw_responses(design, rng)
        return find_hits(X, y, **options)

    def find_effect_hits(rng):
        X, _, y, options = draw_responses(design, rng)
        return find_hits(X, y, **options)

    return estimate_rate_and_power(find_null_hits, find_effect_hits, run_count)


def simulate_procedures(design, run_count):
    functions = procedures.find_holm_hits, procedures.find_stepwise_hits
    row = [design, *(simulate_procedure(design, find_terms, run_count) for find_terms in functions)]
    if design not in PERMUTATION_DESIGNS:
        return [*row, ""]
    return [*row, simulate_procedure(design, procedures.find_permutation_hits, run_count)]


def simulate_splits(design, run_count):
    """Estimate the rates of `resample`, and the size, R² and power of cross-validation."""

    def select_by_cv(X, y, options):
        return pf.forward(X, y, criterion="cv", cv=5, max_terms=5, rng=0, **options)

    def simulate_null_run(rng):
        X, y, _, options = draw_responses(design, rng)
        selection = select_by_cv(X, y, options)
        mse = selection.cv["mse"]
        return len(selection.selected), 1 - mse.min() / mse[0]

    def simulate_effect_run(rng):
        X, _, y, options = draw_responses(design, rng)
        return 0 in select_by_cv(X, y, options).selected

    mean_term_count, r2 = average_runs(simulate_null_run, run_count)
    power = average_runs(simulate_effect_run, ceil(run_count / POWER_RUN_DIVISOR))
    rates = simulate_procedure(design, procedures.find_resampling_hits, run_count)
    return [design, rates, f"{mean_term_count:.2f}", f"{r2:.3f}", f"{100 * power:.0f}%"]


def simulate_overlapping_returns(run_count):
    def simulate_run(rng):
        X = draw_autoregression(rng, 0.95, (2519, 20))
        noise = rng.standard_normal(2519)
        null_hits, hits = (
            procedures.find_holm_hits(
                X[:2500], sliding_window_view(returns, 20).sum(axis=1), cov="HAC", lags=40
            )
            for returns in (noise, noise + 0.05 * X[:, 0])
        )
        return bool(null_hits), 0 in hits

    rates = format_rate_and_power(*average_runs(simulate_run, run_count))
    return ['20-step returns, `screen(cov="HAC", lags=40)`', rates]


def simulate_reversed_lags(run_count):
    """Test lag(x, 1) on descending dates. The null response depends on the next value of x."""
    dates = pd.date_range("2000-01-01", periods=200)

    def simulate_run(rng):
        x = rng.standard_normal(202)
        noise = rng.standard_normal(200)
        tables = (
            pd.DataFrame({"x": x[1:-1], "y": 0.25 * shifted_series + noise}, dates)[::-1]
            for shifted_series in (x[2:], x[:-2])
        )
        return [pf.ols("y ~ lag(x, 1)", table, missing="drop").pvalue <= ALPHA for table in tables]

    rates = format_rate_and_power(*average_runs(simulate_run, run_count))
    return ["`lag` on descending dates", rates]


def simulate_strong_term(search_name, options, run_count):
    """Count null terms beside one strong term, whose omission would bias the AR estimate."""

    def simulate_run(rng):
        values = draw_autoregression(rng, 0.9, (200, 21))
        X = values[:, 1:]
        X[:, 0] = rng.standard_normal(200)
        y = 20 * X[:, 0] + values[:, 0]
        selected_terms = set(
            getattr(pf, search_name)(X, y, correlation=pf.AR(), **options).selected
        )
        return bool(selected_terms - {0}), 0 in selected_terms, len(selected_terms - {0})

    error_rate, power, false_count = average_runs(simulate_run, run_count)
    arguments = "".join(f", {name}={value}" for name, value in options.items())
    return [
        f"one strong term, `{search_name}(correlation=AR(){arguments})`",
        f"{format_rate_and_power(error_rate, power)}; {false_count:.2f} false terms",
    ]


def simulate_group_level_candidates(run_count):
    groups = np.arange(12).repeat(10)

    def simulate_run(rng):
        X = rng.standard_normal((12, 200))[groups]
        y = rng.standard_normal(12)[groups] + rng.standard_normal(120)
        options = {"correlation": pf.RandomIntercept(groups)}
        null_hits = procedures.find_stepwise_hits(X, y, **options)
        return bool(null_hits), 0 in procedures.find_stepwise_hits(X, y + 10 * X[:, 0], **options)

    rates = format_rate_and_power(*average_runs(simulate_run, run_count))
    return ["12 groups and 200 group-level candidates, `stepwise`, `RandomIntercept`", rates]


def define_tables():
    return {
        "dependence": TableSpec(
            "design | `screen`, Holm | `stepwise` | `fwer_pvalue`",
            [(simulate_procedures, design) for design in DESIGNS],
        ),
        "dependence-splits": TableSpec(
            "design | `resample` | cv: null terms | cv: null held-out R² | cv: power",
            [(simulate_splits, design) for design in SPLIT_DESIGNS],
        ),
        "dependence-cases": TableSpec(
            "case | false hits (power)",
            [
                (simulate_overlapping_returns,),
                (simulate_reversed_lags,),
                (simulate_strong_term, "stepwise", {"p_enter": 0.0025}),
                (simulate_strong_term, "best_subset", {}),
                (simulate_group_level_candidates,),
            ],
        ),
    }
