"""The between-group test of terms that are constant within the groups of a random intercept.

The between-group variance is estimated without the tested term, so it includes the term's effect. F
is therefore bounded by approximately the number of groups, for any effect size. A regression of the
group means estimates the variance with the term, on fewer degrees of freedom.
"""

import numpy as np

from partialf.arrays import Floats
from partialf.inference import distribution
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.linalg.decorrelation import PartialDemeaning
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem

# Minimum between-group fraction of the sum of squares of a term and of a covariate direction.
_MIN_TERM_FRACTION = 0.8
_MIN_COVARIATE_FRACTION = 0.5
# Below this between-group R² of a term, the between-group test adds little power.
_MIN_BETWEEN_R2 = 0.4


def compute_min_f_statistics(problem: Problem, model: Factorization, pairs: PairTests) -> Floats:
    """Return the F with the p-value of each pair's between-group test, or 0 if it has none.

    The pairs are classical tests of the terms of `problem` against the responses of `model`.
    """
    transform, tests = problem.transform, pairs.tests
    minima = np.zeros(len(pairs.term))
    if not isinstance(transform, PartialDemeaning):
        return minima
    _, singular_values, directions = np.linalg.svd(transform.project_on_levels(model.basis), False)
    basis = directions[singular_values**2 > _MIN_COVARIATE_FRACTION]
    residuals = transform.project_on_levels(model.residuals)
    residuals -= residuals @ basis.T @ basis
    is_eligible = (
        tests.effect**2 > _MIN_BETWEEN_R2 * np.vecdot(residuals, residuals)[pairs.response]
    )
    is_eligible &= ~problem.terms.is_interaction[pairs.term]
    for index in np.flatnonzero(is_eligible).tolist():
        columns = problem.X.read_whitened_columns(problem.terms.get_columns(pairs.term[[index]]))
        columns -= columns @ model.basis.T @ model.basis
        df_num = int(tests.df_num[index])
        term_basis = transform.project_on_levels(np.linalg.svd(columns, False)[2][:df_num])
        term_basis -= term_basis @ basis.T @ basis
        _, singular_values, term_basis = np.linalg.svd(term_basis, False)
        df_resid = basis.shape[1] - len(basis) - df_num - 1
        if df_resid > 0 and singular_values[-1] ** 2 > _MIN_TERM_FRACTION:
            f = _compute_jackknife_f(basis, term_basis, residuals[pairs.response[index]], df_resid)
            minima[index] = distribution.convert_residual_df(
                f, df_num, df_resid, tests.df_resid[index]
            )
    return minima


def _compute_jackknife_f(
    basis: Floats, term_basis: Floats, residual: Floats, df_resid: int
) -> Floats:
    """Return the minimum leave-one-group-out F, which is robust to one outlying group."""

    def compute_deleted_rss(errors: Floats, leverage: Floats) -> Floats:
        return np.asarray(errors @ errors - errors**2 / np.maximum(1 - leverage, 1e-10))

    leverage = np.square(basis).sum(axis=0)
    null_rss = compute_deleted_rss(residual, leverage)
    errors = residual - term_basis @ residual @ term_basis
    rss = compute_deleted_rss(errors, leverage + np.square(term_basis).sum(axis=0))
    rss = np.maximum(rss, 1e-15 * (residual @ residual))
    return np.asarray(((null_rss - rss) / rss).min().clip(0) * df_resid / len(term_basis))


def add_group_level_tests(problem: Problem, model: Factorization, tests: TestBatch) -> TestBatch:
    """Return `tests` (responses, terms) with their `min_f_statistic` under a random intercept."""
    if not isinstance(problem.transform, PartialDemeaning):
        return tests
    responses, terms = np.nonzero(tests.f > 1)
    pairs = PairTests(terms, responses, tests.select_tests(responses, terms))
    minima = np.zeros(tests.effect.shape)
    minima[responses, terms] = compute_min_f_statistics(problem, model, pairs)
    return tests._replace(min_f_statistic=minima)
