"""The time that calibration and clustered tests add on data with equal variances."""

from time import perf_counter

import numpy as np

import partialf as pf
from benchmarks.data import generate_correlated_data
from benchmarks.rates.tables import TableSpec


def measure_time_ratios(run_count):
    """Return ratios of median times. The calls alternate, so that load affects all equally."""
    X, y = generate_correlated_data(1000, 500, 5)
    calls = [
        (pf.screen, {"calibrate": False}),
        (pf.screen, {}),
        (pf.stepwise, {"calibrate": False}),
        (pf.stepwise, {}),
        (pf.stepwise, {"clusters": np.arange(1000) // 10}),
    ]
    times = np.empty((run_count, len(calls)))
    for run in range(run_count):
        for index, (function, options) in enumerate(calls):
            start = perf_counter()
            function(X, y, threads=1, **options)
            times[run, index] = perf_counter() - start
    medians = np.median(times, axis=0)
    ratios = medians[[1, 3, 4]] / medians[[0, 2, 3]]
    return ["1,000 × 500", *(f"{ratio:.2f}" for ratio in ratios)]


def define_tables():
    header = (
        "shape | `screen` / uncalibrated | `stepwise` / uncalibrated | "
        "`stepwise(clusters=)` / `stepwise`"
    )
    # With a single task, no other simulation runs during the measurement.
    return {"overhead": TableSpec(header, [(measure_time_ratios,)])}
