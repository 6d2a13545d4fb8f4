"""The null distribution of the smallest p-value of a screen.

The residuals on the covariates are permuted, as in Freedman and Lane (1983), and each permutation
is screened as a further response. The error model decides how the residuals are filtered first, and
whether their signs are flipped as well.
"""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.backends.filtering import ResidualDraws
from partialf.errors import Option, ParameterError
from partialf.inference.calibration import MAX_FILTERED_ELEMENTS, ProjectionBasis
from partialf.inference.error_model import ErrorModel
from partialf.inference.serial_filter import estimate_serial_filter
from partialf.kernels.sandwich import MIN_LEVERAGE_COMPLEMENT
from partialf.linalg.absorption import compute_absorbed_leverage, find_wide_factors, get_absorber
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.screening.candidates import fit_base_model
from partialf.screening.collectors import MinimumCollector
from partialf.screening.filters.correlation import CorrelationFilter
from partialf.screening.pipeline import collect_filtered
from partialf.screening.planner import plan_factors
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.statistics.classical import ClassicalStatistic
from partialf.screening.statistics.wide_factor import compute_wide_factor_tests
from partialf.sources.rows import RowSet

MAX_OBSERVATIONS = 10**6
"""The limit on the sum of `frequencies`, since the rows are repeated in order to be permuted."""

MAX_NULL_MINIMA = 10**8
"""The limit on permutations × responses, whose minima are all stored."""

_SETTINGS = ScreenSettings(ClassicalStatistic, ErrorModel())

type DrawOrders = Callable[[RowSet], Iterable[Ints]]
"""Yields batches (permutations, rows) of row orders. The orders depend only on the row count."""


def check_permutation_count(count: Any, min_count: int, response_count: int = 1) -> None:
    """Raise unless `count` is an integer from `min_count` to `MAX_NULL_MINIMA` / responses."""
    max_count = MAX_NULL_MINIMA // response_count
    is_integer = isinstance(count, Integral) and not isinstance(count, bool)
    if not (is_integer and min_count <= int(count) <= max_count):
        raise ParameterError(
            t"{Option('permutations')} must be an integer of at least {min_count}, and the limit "
            t"is {max_count:,}; got {count!r}. A typical value is 999."
        )


def _expand_frequencies(problem: Problem, error_model: ErrorModel) -> tuple[Problem, ErrorModel]:
    """Return `problem` and `error_model` with one row per observation, the exchangeable unit."""
    frequencies = problem.row_set.frequencies
    if frequencies is None:
        return problem, error_model
    if (frequencies % 1).any():
        raise ParameterError(
            t"{Option('permutations')} requires integer {Option('frequencies')}; got "
            t"{frequencies[(frequencies % 1).argmax()]:g}. Use the calibrated p-values instead."
        )
    if frequencies.sum() > max(MAX_OBSERVATIONS, 2 * len(frequencies)):
        raise ParameterError(
            t"With {Option('permutations')}, the limit on the sum of {Option('frequencies')} is "
            t"{MAX_OBSERVATIONS:,}; got {frequencies.sum():,.0f}. Use the calibrated p-values "
            t"instead."
        )
    rows = np.arange(len(frequencies)).repeat(frequencies.astype(np.int64))
    expanded_problem = problem.select_rows(rows, problem.row_set.repeat_rows(rows))
    return expanded_problem, error_model.select_rows(rows)


def create_shared_filter(problem: Problem, error_model: ErrorModel) -> CorrelationFilter | None:
    """Return a filter whose pass is shared by the classical tests and `compute_permuted_minima`.

    The result is None if the permutations use other rows or columns than `problem`.
    """
    has_frequencies = problem.row_set.frequencies is not None
    if error_model.compares_calibrated_tests or has_frequencies or find_wide_factors(problem):
        return None
    return CorrelationFilter(problem)


def compute_permuted_minima(
    problem: Problem,
    error_model: ErrorModel,
    draw_orders: DrawOrders,
    pair_filter: CorrelationFilter | None = None,
) -> Floats:
    """Return the smallest ln p (responses, permutations) under the null hypothesis.

    If `error_model.compares_calibrated_tests`, the minima are computed on the filtered series.
    `pair_filter` is the result of `create_shared_filter`, or None.
    """
    if not error_model.compares_calibrated_tests:
        return _screen_null_responses(problem, error_model, draw_orders, pair_filter)
    absorbed_problem = plan_factors(problem, _SETTINGS).problem
    model = fit_base_model(absorbed_problem)
    basis = ProjectionBasis(model.basis, None, get_absorber(absorbed_problem))
    vectors = basis.expand_factors(MAX_FILTERED_ELEMENTS).basis
    minima = []
    for response, residual in enumerate(model.residuals):
        single_response_problem = problem.select_responses([response])
        if serial_filter := estimate_serial_filter(problem.row_set, vectors, residual):
            single_response_problem = single_response_problem.transform_rows(serial_filter)
        minima.append(_screen_null_responses(single_response_problem, error_model, draw_orders))
    return np.vstack(minima)


def _screen_null_responses(
    problem: Problem,
    error_model: ErrorModel,
    draw_orders: DrawOrders,
    shared_filter: CorrelationFilter | None = None,
) -> Floats:
    """Return `compute_permuted_minima` for a `problem` whose errors are independent."""
    problem, error_model = _expand_frequencies(problem, error_model)
    plan = plan_factors(problem, _SETTINGS)
    pair_filter = shared_filter or CorrelationFilter(plan.problem)
    model = pair_filter.base_model if len(problem.y) == 1 else fit_base_model(plan.problem)
    absorbed_factors = list(plan.absorbed_factors.values())

    def screen_draws(response: int, draws: ResidualDraws) -> Floats:
        """Return the smallest ln p of each of the null `draws` of `response`."""
        draw_count, tolerance = len(draws.orders), model.residual_tolerances[response]
        collector, indices = MinimumCollector(draw_count), np.arange(draw_count)
        for term, factor in plan.tested_factors.items():
            null_problem = plan.narrow_problem._replace(
                y=draws.build_vectors() / problem.row_set.sqrt_weights,
                y_epsilon=problem.y_epsilon[response].repeat(draw_count),
            )
            tests = compute_wide_factor_tests(null_problem, absorbed_factors, factor, ErrorModel())
            collector.add_tests(np.array([term]), indices, tests)
        if absorbed_factors and plan.problem.transform:
            vectors = plan.problem.transform.transform_vectors(draws.build_vectors())
            null_filter = pair_filter.bind_responses(model.refit_responses(vectors, tolerance))
        else:
            null_filter = pair_filter.bind_draws(draws, tolerance)
        collect_filtered(null_filter, _SETTINGS, collector, indices)
        return collector.minima

    row_set = plan.problem.row_set
    needs_flips = row_set.has_unequal_weights | error_model.detect_unequal_variances(
        row_set, ProjectionBasis(model.basis, None, get_absorber(plan.problem)), model.residuals
    )
    scales = _compute_residual_scales(plan.problem, model) if needs_flips.any() else None
    permuted_batches: list[Floats] = []
    flipped_batches: list[Floats] = []
    for orders in draw_orders(row_set):
        permuted_batches.append(np.zeros((len(problem.y), len(orders))))
        flipped_batches.append(np.zeros_like(permuted_batches[-1]))
        for response in (~model.is_perfect_fit).nonzero()[0].tolist():
            residual = model.residuals[response]
            permuted_batches[-1][response] = screen_draws(response, ResidualDraws(residual, orders))
            if needs_flips[response]:
                flipped_draws = ResidualDraws(residual * scales, orders, flips_signs=True)
                flipped_batches[-1][response] = screen_draws(response, flipped_draws)
    minima = np.hstack(permuted_batches)
    # Permutations account for skewness, and sign flips for unequal variances. At each quantile, the
    # more extreme of the two distributions is used.
    flipped_minima = np.sort(np.hstack(flipped_batches)[needs_flips])
    ranks = minima[needs_flips].argsort().argsort()
    minima[needs_flips] = np.minimum(
        minima[needs_flips], np.take_along_axis(flipped_minima, ranks, 1)
    )
    return minima


def _compute_residual_scales(problem: Problem, model: Factorization) -> Floats:
    """Return the factor that scales each row's residual to the variance of its error, as in HC2."""
    leverage = np.square(model.basis).sum(axis=0) + compute_absorbed_leverage(problem)
    return np.asarray(np.maximum(1 - leverage, MIN_LEVERAGE_COMPLEMENT) ** -0.5)


def compute_null_minima(
    problem: Problem, error_model: ErrorModel, count: int, rng: np.random.Generator
) -> Floats:
    """Return `compute_permuted_minima` for `count` permutations, which all responses share."""
    initial_state = rng.bit_generator.state

    def draw_orders(row_set: RowSet) -> Iterable[Ints]:
        rng.bit_generator.state = initial_state
        return error_model.draw_permutations(row_set, count, rng)

    return compute_permuted_minima(problem, error_model, draw_orders)
