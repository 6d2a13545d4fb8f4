"""A screen that retains every test, against numeric responses or against classes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.inference.moderation import moderate_tests
from partialf.inference.test_batch import TestBatch
from partialf.linalg.problem import Problem
from partialf.screening.class_design import build_class_design, find_coefficient_classes
from partialf.screening.collectors import AllTestsCollector
from partialf.screening.permutations import compute_null_minima
from partialf.screening.pipeline import run_screen
from partialf.screening.planner import (
    Partition,
    partition_by_chromosome,
    partition_by_response,
    should_transpose,
)
from partialf.screening.results import (
    PartitionResult,
    ScreenResult,
    merge_class_results,
    merge_numeric_results,
    order_correlations,
)
from partialf.screening.small_design import screen_small_design
from partialf.screening.statistics.base import ScreenSettings


def screen_responses(
    problem: Problem, settings: ScreenSettings, is_2d: bool, permutations: int | None, rng: Any
) -> ScreenResult:
    """Test every candidate against every numeric response. `is_2d` is whether y was a matrix."""
    is_transposed = is_2d and should_transpose(problem, settings)
    draw_minima = _create_minima_sampler(permutations, rng) if permutations else None
    results = []
    for partition in partition_by_chromosome(problem, settings):
        result = _screen_numeric_responses(
            partition.problem, partition.settings, is_transposed, permutations or 0, draw_minima
        )
        if partition.problem is problem and not partition.chromosome:
            return result
        results.append(PartitionResult.from_partition(problem, partition, result))
    return merge_numeric_results(problem, results, is_transposed, permutations or 0)


def _create_minima_sampler(permutations: int, rng: Any) -> Callable[[Partition], Floats]:
    """Return `compute_null_minima` of a partition. All partitions share their `permutations`."""
    generator = np.random.default_rng(rng)
    initial_state = generator.bit_generator.state

    def draw_minima(partition: Partition) -> Floats:
        generator.bit_generator.state = initial_state
        error_model = partition.settings.error_model
        return compute_null_minima(partition.problem, error_model, permutations, generator)

    return draw_minima


def _screen_numeric_responses(
    problem: Problem,
    settings: ScreenSettings,
    is_transposed: bool,
    permutations: int,
    draw_minima: Callable[[Partition], Floats] | None,
) -> ScreenResult:
    """Screen a `problem` whose candidates all have the same rows, covariates and error model."""
    response_count = len(problem.y)
    collector = AllTestsCollector(response_count, problem.row_set.n_obs)
    coefficients, has_unequal_variances = None, False
    if is_transposed:
        tests, coefficients, has_unequal_variances = screen_small_design(
            problem, problem.response_matrix, settings
        )
        collector.add_tests(None, np.arange(response_count), tests)
    null_minima = np.zeros((response_count, permutations)) if permutations else None
    correlations = {}
    all_responses = Partition(np.arange(response_count), problem, settings)
    for partition in partition_by_response(all_responses, bool(permutations)):
        if not is_transposed:
            run_screen(partition.problem, partition.settings, collector, partition.responses)
        if draw_minima and null_minima is not None:
            null_minima[partition.responses] = draw_minima(partition)
        if partition.correlation:
            correlations[partition.responses.item()] = partition.correlation
    tests = collector.tests
    if len(problem.covariates):
        tests = tests.select_terms(convert_to_slice(problem.candidates))
    if settings.is_moderated and not is_transposed:
        tests = moderate_tests(tests, settings.calibration_threshold)[0]
    estimates = order_correlations(correlations, response_count)
    return ScreenResult(
        tests, coefficients, NO_INDICES, null_minima, estimates, has_unequal_variances
    )


def screen_classes(
    problem: Problem, settings: ScreenSettings, contrast: Floats | None = None
) -> ScreenResult:
    """Compute the ANOVA F of each single-column candidate across the class codes in `problem.y`.

    The classes are the one term of a transposed screen, and the candidates are its responses. If
    `contrast` has a weight for each class code, only that combination of class means is tested.
    """
    results = []
    for partition in partition_by_chromosome(problem, settings):
        if partition.problem is problem:
            return _screen_class_partition(problem, settings, contrast)
        if np.ptp(partition.problem.y):
            result = _screen_class_partition(partition.problem, partition.settings, contrast)
            results.append(PartitionResult.from_partition(problem, partition, result))
    classes = find_coefficient_classes(problem) if contrast is None else NO_INDICES
    return merge_class_results(problem, results, classes)


def _screen_class_partition(
    problem: Problem, settings: ScreenSettings, contrast: Floats | None
) -> ScreenResult:
    """Return `screen_classes` for candidates that all have the same rows and covariates."""
    design = build_class_design(problem, contrast)
    Y = problem.X.select_columns(problem.terms.get_columns(problem.candidates))
    class_codes = None if contrast is None else np.unique_inverse(problem.y[0]).inverse_indices
    transposed_tests, coefficients, has_unequal_variances = screen_small_design(
        design, Y, settings, class_codes
    )
    tests = TestBatch._make(field[None, :, -1] for field in transposed_tests)
    classes = find_coefficient_classes(problem) if contrast is None else NO_INDICES
    return ScreenResult(
        tests, coefficients, classes, has_unequal_class_variances=has_unequal_variances
    )


def convert_to_slice(indices: Ints) -> Any:
    """Return ascending `indices` as a slice if they are 0, 1, 2, …, to avoid a copy."""
    if not len(indices) or indices[-1] == len(indices) - 1:
        return slice(len(indices))
    return indices
