"""Fits on training rows and their predictions. Wide factors are absorbed, and never expanded."""

from itertools import pairwise

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.backends.categorical import FactorLevels
from partialf.inference.prediction import LinearPredictor
from partialf.inference.solution import Solution
from partialf.inference.splits import RowSelection, TrainTestSplit
from partialf.linalg.absorption import (
    FactorAbsorber,
    absorb_factors,
    find_wide_factors,
    get_absorber,
    zero_term_columns,
)
from partialf.linalg.problem import Problem


class _AbsorbedFactors:
    """The wide factors among the `members` of a training problem."""

    def __init__(self, train: Problem, members: Ints) -> None:
        factors = find_wide_factors(train)
        self._factors = {term: factors[term] for term in sorted(factors) if term in members}
        self.terms = to_index_array(self._factors)
        self.narrow_problem = zero_term_columns(train, self._factors)
        """`train` with one zero column in place of each factor."""
        self.absorbed_problem = absorb_factors(self.narrow_problem, self._factors.values())

    def fit_levels(self, values: Floats) -> tuple[Floats, Floats]:
        """Regress raw `values` (vectors, rows) on the factors.

        Return the intercepts (vectors,) and the coefficients (vectors, indicator columns). The
        intercepts are zero if a factor has an indicator for every level.
        """
        absorber = get_absorber(self.absorbed_problem)
        assert absorber is not None
        effects = absorber.compute_effects(values * self.narrow_problem.row_set.sqrt_weights)
        first_levels = [factor.first_level for factor in self._factors.values()]
        intercepts = np.zeros(len(values))
        for index, first_level in enumerate(first_levels):
            if first_level:
                intercepts += effects[index][:, 0]
                effects[index] = effects[index][:, 1:] - effects[index][:, :1]
        if 0 in first_levels:
            effects[first_levels.index(0)] += intercepts[:, None]
            intercepts[:] = 0.0
        return intercepts, np.hstack(effects)

    def combine_levels(self, problem: Problem, coefficients: Floats) -> Floats:
        """Return the factors' indicators in `problem` times `coefficients`, as (vectors, rows)."""
        indicators = problem.X.select_columns(problem.terms.get_columns(self.terms))
        return indicators.backend.combine_columns(coefficients, np.zeros(indicators.column_count))


def fit_predictor(problem: Problem, members: Ints) -> LinearPredictor:
    """Return the least-squares predictor from the columns of `members`, in that order."""
    factors = _AbsorbedFactors(problem, members)
    if not len(factors.terms):
        return LinearPredictor.from_solution(Solution(problem.copy_terms(members)))
    narrow_problem = factors.narrow_problem.copy_terms(members)
    within_fit = Solution(factors.absorbed_problem.copy_terms(members))
    within_slopes = np.nan_to_num(within_fit.scatter_to_coefficients(within_fit.coef))
    narrow_values = narrow_problem.X.read_columns(np.arange(len(within_slopes)))
    level_slopes = factors.fit_levels(problem.y - within_slopes @ narrow_values)[1]
    # This fit assigns the constant to the intercept, or to the narrow columns that span it.
    remainder = problem.y - factors.combine_levels(problem, level_slopes)
    narrow_fit = LinearPredictor.from_solution(Solution(narrow_problem._replace(y=remainder)))

    slopes = np.zeros(problem.X.column_count)
    centre = np.zeros(problem.X.column_count)
    is_narrow = ~np.isin(members, factors.terms)
    narrow_columns = problem.terms.get_columns(members[is_narrow])
    is_narrow_column = is_narrow.repeat(narrow_problem.terms.widths)
    slopes[narrow_columns] = narrow_fit.projected_coefficients[is_narrow_column]
    centre[narrow_columns] = narrow_fit.centre[is_narrow_column]
    slopes[problem.terms.get_columns(factors.terms)] = level_slopes[0]
    columns = problem.terms.get_columns(members)
    no_variances = np.empty(0), np.empty((0, len(columns)))
    return LinearPredictor(
        centre[columns], narrow_fit.mean_response, slopes[columns], *no_variances, None
    )


def predict_rows(predictor: LinearPredictor, problem: Problem, members: Ints) -> Floats:
    """Apply a `predictor` of the columns of `members` to the rows of `problem`."""
    columns = problem.terms.get_columns(members)
    if not len(columns):
        return np.full(problem.row_set.size, predictor.mean_response)
    order = columns.argsort()
    X = problem.X.select_columns(columns[order])
    slopes = predictor.projected_coefficients[order]
    return (
        predictor.mean_response
        + X.backend.combine_columns(slopes[None], predictor.centre[order])[0]
    )


def remove_held_out_effects(
    data: Problem, split: TrainTestSplit, rows: RowSelection, residuals: Floats
) -> Floats:
    """Return `residuals` (vectors, `rows`) without the fixed effects that `split` cannot estimate.

    The effects belong to each covariate factor of `data` that is nested in the groups or periods
    of the split, so that none of its test levels occurs in the training rows.
    """
    if not split.scheme.has_entire_units:
        return residuals
    levels = []
    for term in data.covariates.tolist():
        factor = data.X.find_factor(data.terms.starts.item(term))
        if factor is None or factor.shape[1] != data.terms.widths[term]:
            continue
        if not np.isin(factor.codes[split.test.indices], factor.codes[split.train.indices]).any():
            levels.append(
                FactorLevels(factor.codes[rows.indices], factor.level_count, rows.row_set)
            )
    if not levels:
        return residuals
    sqrt_weights = rows.row_set.sqrt_weights
    absorber = FactorAbsorber(levels, rows.row_set)
    return absorber.transform_vectors(residuals * sqrt_weights) / sqrt_weights


def predict_nested_models(train: Problem, test: Problem, order: Ints) -> Floats:
    """Return the predictions (1 + len(order), test rows) of nested fits on `train`.

    Row k is from the model of the covariates and the first k terms of `order`.
    """
    members = np.concatenate((train.covariates, order))
    wide_factors = find_wide_factors(train)
    # Each wide factor in `order` starts a range of model sizes that absorb the same factors.
    first_size = len(train.covariates)
    starts = [
        size for size, term in enumerate(order.tolist(), first_size + 1) if term in wide_factors
    ]
    ranges = pairwise([first_size, *starts, len(members) + 1])
    return np.vstack(
        [_predict_prefixes(train, test, members[: stop - 1], start) for start, stop in ranges]
    )


def _predict_prefixes(train: Problem, test: Problem, members: Ints, min_size: int) -> Floats:
    """Return the predictions of each prefix of `members` with at least `min_size` terms.

    Each column adds an orthogonal direction to the fit, so all prefixes share one factorisation.
    """
    factors = _AbsorbedFactors(train, members)
    solution = Solution(factors.absorbed_problem.copy_terms(members))
    model = solution.model
    intercept_count = int(model.has_intercept)
    basis_columns = model.basis_columns[intercept_count:]
    columns = factors.narrow_problem.terms.get_columns(members)[basis_columns]
    test_values = zero_term_columns(test, factors.terms.tolist()).X.read_columns(columns)
    baseline: Floats | float = solution.coordinates.response_shift
    if len(factors.terms):
        train_values = np.vstack((train.y, factors.narrow_problem.X.read_columns(columns)))
        intercepts, coefficients = factors.fit_levels(train_values)
        level_values = intercepts[:, None] + factors.combine_levels(test, coefficients)
        baseline = level_values[0]
        test_values = test_values - level_values[1:]
    partial_sums = np.zeros((1 + model.rank, test.row_set.size))
    contributions = model.effects[:, None] * solution.compute_basis_tile(test_values)
    np.cumsum(contributions, axis=0, out=partial_sums[1:])
    ranks = intercept_count + basis_columns.searchsorted(model.terms.starts[min_size:])
    return np.asarray(partial_sums[ranks] + baseline)
