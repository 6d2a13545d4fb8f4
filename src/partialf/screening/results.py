"""The label-free result of a screen, and its assembly from the results of chromosome partitions."""

from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.inference.coefficient_records import Coefficients, create_coefficients
from partialf.inference.correlation import Correlation
from partialf.inference.test_batch import TestBatch
from partialf.linalg.problem import Problem
from partialf.screening.planner import Partition


class ScreenResult(NamedTuple):
    """The tests (responses, candidates) of a screen, without labels."""

    tests: TestBatch
    coefficients: Coefficients | None = None
    """The coefficients of a transposed screen, as (responses, columns) or (candidates, classes)."""
    classes: Ints = NO_INDICES
    """The codes of the classes that have a coefficient. It is empty if a contrast is tested."""
    null_minima: Floats | None = None
    """The smallest ln p of each permutation, of shape (responses, permutations)."""
    correlations: tuple[Correlation, ...] = ()
    has_unequal_class_variances: bool = False


class PartitionResult(NamedTuple):
    """The `result` of a partition, and its indices in the result of the entire screen."""

    result: ScreenResult
    responses: Ints
    candidates: Ints
    chromosome: str

    @classmethod
    def from_partition(
        cls, problem: Problem, partition: Partition, result: ScreenResult
    ) -> PartitionResult:
        """Return the `result` of `partition` with its response and term indices in `problem`."""
        terms = partition.restore_terms(partition.problem.candidates)
        candidates = problem.candidates.searchsorted(terms)
        return cls(result, partition.responses, candidates, partition.chromosome)


def order_correlations(
    estimates: dict[int, Correlation], response_count: int
) -> tuple[Correlation, ...]:
    """Return `estimates` in response order, with NaN for a response without observed rows."""
    if not estimates:
        return ()
    kind, coef = next(iter(estimates.values()))[:2]
    undefined_correlation = Correlation(kind, None if coef is None else coef * np.nan, np.nan)
    return tuple(estimates.get(index, undefined_correlation) for index in range(response_count))


def merge_numeric_results(
    problem: Problem, partitions: list[PartitionResult], is_transposed: bool, permutations: int
) -> ScreenResult:
    """Merge the results in `partitions` for a `problem` with numeric responses."""
    response_count, terms = len(problem.y), problem.terms.select_terms(problem.candidates)
    coefficients = None
    if is_transposed:
        coefficients = create_coefficients((response_count, terms.starts[-1]))
    null_minima = np.zeros((response_count, permutations)) if permutations else None
    for result, responses, candidates, _ in partitions:
        if coefficients is not None:
            coefficients[np.ix_(responses, terms.get_columns(candidates))] = result.coefficients
        if null_minima is not None and result.null_minima is not None:
            null_minima[responses] = np.minimum(null_minima[responses], result.null_minima)
    return _merge_tests(problem, partitions)._replace(
        coefficients=coefficients,
        null_minima=null_minima,
        correlations=_merge_correlations(partitions, response_count),
    )


def merge_class_results(
    problem: Problem, partitions: list[PartitionResult], classes: Ints
) -> ScreenResult:
    """Merge the results in `partitions` for a `problem` whose response is class codes.

    A partition that lacks a class has a different parametrisation, so its coefficients are NaN.
    """
    coefficients = create_coefficients((len(problem.candidates), max(len(classes), 1)))
    for result, _, candidates, _ in partitions:
        if np.array_equal(result.classes, classes):
            coefficients[candidates] = result.coefficients
    return _merge_tests(problem, partitions)._replace(coefficients=coefficients, classes=classes)


def _merge_tests(problem: Problem, partitions: list[PartitionResult]) -> ScreenResult:
    """Assemble the tests of `partitions`. A test that is in no partition has no observations."""
    tests = TestBatch.create_empty(len(problem.y), len(problem.candidates))
    for result, responses, candidates, _ in partitions:
        tests.assign_tests(np.ix_(responses, candidates), result.tests)
    return ScreenResult(
        tests.cast_counts(problem.row_set.n_obs),
        has_unequal_class_variances=any(
            partition.result.has_unequal_class_variances for partition in partitions
        ),
    )


def _merge_correlations(
    partitions: list[PartitionResult], response_count: int
) -> tuple[Correlation, ...]:
    """Return each response's estimate in its first partition, or by chromosome under LOCO."""
    estimates: dict[int, Correlation] = {}
    shares: Any = np.full((response_count, len(partitions)), np.nan)
    for index, (result, responses, _, _) in enumerate(partitions):
        for response, estimate in zip(responses.tolist(), result.correlations, strict=False):
            estimates.setdefault(response, estimate)
            shares[response, index] = estimate.share
    if partitions and partitions[0].chromosome:
        chromosomes = tuple(partition.chromosome for partition in partitions)
        return tuple(Correlation("Kinship", None, share, chromosomes) for share in shares)
    return order_correlations(estimates, response_count)
