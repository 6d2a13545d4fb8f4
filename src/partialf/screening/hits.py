"""A screen that retains only the pairs of a term and a response below a p-value threshold."""

from partialf.arrays import Ints
from partialf.linalg.problem import Problem
from partialf.screening.collectors import HitCollector
from partialf.screening.pipeline import run_screen
from partialf.screening.planner import partition_tests
from partialf.screening.statistics.base import ScreenSettings


def limit_calibration(settings: ScreenSettings, log_threshold: float) -> ScreenSettings:
    """Return `settings` with `calibration_threshold` capped at `log_threshold` + 0.001."""
    threshold = min(settings.calibration_threshold, log_threshold + 1e-3)
    return settings._replace(calibration_threshold=threshold)


def find_hits(
    problem: Problem, settings: ScreenSettings, log_threshold: float, windows: Ints | None
) -> HitCollector:
    """Collect the pairs with ln p ≤ `log_threshold`, within any `windows` of each response."""
    settings = limit_calibration(settings, log_threshold)
    collector = HitCollector(log_threshold, problem.row_set.n_obs)
    for partition in partition_tests(problem, settings, windows=windows):
        partition_collector = HitCollector(log_threshold, problem.row_set.n_obs)
        run_screen(
            partition.problem,
            partition.settings,
            collector if partition.terms is None else partition_collector,
            partition.responses,
            partition.select_windows(windows),
        )
        if partition.terms is not None:
            hits = partition_collector.pairs
            collector.add_pairs(hits._replace(term=partition.terms[hits.term]))
            collector.add_test_count(partition_collector.test_count)
    return collector
