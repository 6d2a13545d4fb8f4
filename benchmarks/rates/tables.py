"""The specification of a table of simulated rates, and the formats of its values."""

from math import ceil
from typing import NamedTuple

import numpy as np

ALPHA = 0.05
# In the tables of several procedures, power is estimated from one of every 4 runs.
POWER_RUN_DIVISOR = 4


class TableSpec(NamedTuple):
    """A table with one row for each of `tasks`.

    A task is (function, *arguments), and ``function(*arguments, run_count)`` returns the row as a
    list of strings.
    """

    header: str
    tasks: list[tuple]
    run_count: int = 400


def format_percentages(rates):
    return ["" if np.isnan(rate) else f"{100 * rate:.1f}%" for rate in rates]


def format_rate_and_power(error_rate, power):
    return f"{100 * error_rate:.1f}% ({100 * power:.0f}%)"


def estimate_rate_and_power(find_null_hits, find_effect_hits, run_count):
    """Format the share of null runs with a hit, and the share of effect runs that find term 0.

    Each function maps a generator to a set of terms.
    """
    error_rate = average_runs(lambda rng: bool(find_null_hits(rng)), run_count)
    power = average_runs(
        lambda rng: 0 in find_effect_hits(rng), ceil(run_count / POWER_RUN_DIVISOR)
    )
    return format_rate_and_power(error_rate, power)


def average_runs(simulate_run, run_count):
    """Return the mean of ``simulate_run(rng)``. A run has the same seed in every table."""
    return np.mean([simulate_run(np.random.default_rng(seed)) for seed in range(run_count)], axis=0)
