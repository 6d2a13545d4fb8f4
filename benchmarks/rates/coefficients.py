"""Error rates and power of the test of one coefficient, with few clusters or persistent errors."""

from functools import partial

import numpy as np

import partialf as pf
from benchmarks.rates.dependent_designs import draw_autoregression
from benchmarks.rates.tables import ALPHA, TableSpec, average_runs, format_rate_and_power


def draw_grouped_values(rng, groups):
    return rng.standard_normal(groups.max() + 1)[groups] + rng.standard_normal(len(groups))


def draw_six_clusters(rng):
    groups = np.arange(6).repeat(30)
    return draw_grouped_values(rng, groups), draw_grouped_values(rng, groups), {"clusters": groups}


def draw_three_treated_clusters(rng):
    groups = np.arange(50).repeat(10)
    return 1.0 * (groups < 3), draw_grouped_values(rng, groups), {"clusters": groups}


def draw_six_random_intercepts(rng):
    groups = np.arange(6).repeat(30)
    options = {"correlation": pf.RandomIntercept(groups)}
    return rng.standard_normal(6)[groups], draw_grouped_values(rng, groups), options


def draw_persistent_series(rng, row_count):
    x, y = draw_autoregression(rng, 0.9, (row_count, 2)).T
    return x, y, {"cov": "HAC"}


# Each value is a generator of null data, and the slope at which power is measured.
DESIGNS = frozendict(
    {
        "6 clusters": (draw_six_clusters, 1.0),
        "3 of 50 clusters treated": (draw_three_treated_clusters, 3.0),
        "6 random intercepts": (draw_six_random_intercepts, 2.0),
        "HAC, ρ = 0.9, 400 rows": (partial(draw_persistent_series, row_count=400), 0.5),
        "HAC, ρ = 0.9, 100 rows": (partial(draw_persistent_series, row_count=100), 1.0),
    }
)


def simulate_coefficient_test(design, run_count):
    draw_sample, slope = DESIGNS[design]

    def simulate_run(rng):
        x, y, options = draw_sample(rng)
        tables = [pf.ols(x, y + effect * x, **options).coefficients for effect in (0, slope)]
        return [
            [table[column][-1] <= ALPHA for table in tables]
            for column in ("pvalue", "calibrated_pvalue")
        ]

    rates = average_runs(simulate_run, run_count)
    return [design, *(format_rate_and_power(*pair) for pair in rates)]


def define_tables():
    tasks = [(simulate_coefficient_test, design) for design in DESIGNS]
    return {"coefficients": TableSpec("design | `pvalue` | `calibrated_pvalue`", tasks)}
