"""Error rates and power of screens for differences between two classes."""

from functools import partial

import numpy as np

import partialf as pf
from benchmarks.rates.tables import ALPHA, TableSpec, average_runs, format_rate_and_power

SHIFTED_COLUMN_COUNT = 10


def draw_normal_columns(rng, is_first, scale_ratio=1.0, column_count=2000):
    scales = np.where(is_first, scale_ratio, 1.0)
    return rng.standard_normal((len(is_first), column_count)) * scales[:, None]


def draw_columns_with_units(rng, is_first):
    return draw_normal_columns(rng, is_first) * 10.0 ** rng.integers(-3, 4, 2000)


def draw_log_counts(rng, is_first):
    means = rng.lognormal(2, 2, 2000)
    return np.log2(1 + rng.negative_binomial(5, 5 / (5 + means), (len(is_first), 2000)))


# Each value is a generator of null columns, the class sizes, and the shift in standard deviations.
DESIGNS = frozendict(
    {
        "equal variances": (draw_normal_columns, (15, 60), 1.5),
        "SD ratio 2": (partial(draw_normal_columns, scale_ratio=2), (15, 60), 2.5),
        "SD ratio 0.5": (partial(draw_normal_columns, scale_ratio=0.5), (15, 60), 1.5),
        "20,000 columns": (partial(draw_normal_columns, column_count=20_000), (8, 8), 20),
        "columns with different units": (draw_columns_with_units, (5, 5), 6),
        "log counts": (draw_log_counts, (5, 5), 6),
    }
)


def simulate_class_screen(design, run_count):
    """Estimate the share of null runs with an FDR hit, and the share of shifted columns found."""
    draw_columns, sizes, shift = DESIGNS[design]
    labels = np.repeat(["a", "b"], sizes)
    is_first = labels == "a"

    def find_hits(X):
        screening = pf.screen(X, labels)
        return [
            screening.adjusted_pvalue(calibrate=calibrate) <= ALPHA for calibrate in (False, True)
        ]

    def simulate_run(rng):
        X = draw_columns(rng, is_first)
        null_hits = find_hits(X)
        shifted_columns = X[:, :SHIFTED_COLUMN_COUNT]
        shifted_columns[is_first] += shift * shifted_columns.std(axis=0, ddof=1)
        return [
            (hits_under_null.any(), hits[:SHIFTED_COLUMN_COUNT].mean())
            for hits_under_null, hits in zip(null_hits, find_hits(X), strict=True)
        ]

    rates = (format_rate_and_power(*pair) for pair in average_runs(simulate_run, run_count))
    return [design, f"{sizes[0]} and {sizes[1]}", f"{shift:g} SD", *rates]


def define_tables():
    header = "design | class sizes | shift | uncalibrated | default"
    return {"classes": TableSpec(header, [(simulate_class_screen, design) for design in DESIGNS])}
