"""Tests of selected terms on held-out rows, and their aggregation over splits."""

from copy import replace
from math import exp, log

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.inference.correlation import AR
from partialf.inference.error_model import ErrorModel
from partialf.inference.solution import fit_full_model
from partialf.kernels.rules import Move
from partialf.linalg.absorption import (
    absorb_factors,
    absorb_wide_factors,
    find_wide_factors,
    get_absorber,
    zero_term_columns,
)
from partialf.linalg.problem import Problem
from partialf.screening.candidates import fit_base_model
from partialf.screening.statistics.wide_factor import compute_wide_factor_tests
from partialf.search.calibration import Calibrator, compute_move_pvalue
from partialf.search.initialization import find_factors
from partialf.search.robust_tests import convert_to_robust_drops

# The lower bound on the quantile γ, as recommended by Meinshausen, Meier and Bühlmann (2009).
_MIN_QUANTILE = 0.05


def select_testable_terms(test: Problem, selected_terms: Ints) -> Ints:
    """Return the longest prefix of `selected_terms` whose model uses at most half the `test` rows.

    The first term is always included.
    """
    ranks = test.terms.get_bounds(selected_terms)[1:]
    if len(test.covariates):  # Levels that are absent from the test rows add no rank.
        absorbed_problem = absorb_wide_factors(test, test.covariates)[0]
        base_rank = fit_base_model(absorbed_problem).rank + absorbed_problem.row_set.absorbed_rank
        ranks = ranks + base_rank - test.row_set.is_centred
    return selected_terms[ranks <= max(test.row_set.n_obs / 2, ranks[0])]


def compute_holdout_pvalues(
    test: Problem, selected_terms: Ints, absorbed_terms: Ints, error_model: ErrorModel
) -> Floats:
    """Return the Bonferroni-adjusted calibrated p of dropping each of `selected_terms`.

    p is 1 for a term that is aliased on the `test` rows, or is a parent of a selected interaction.
    With a sandwich in `error_model`, the tests are robust, and p is 1 if that test is undefined.
    `absorbed_terms` are the covariates of the option `absorb`.
    """
    term_count = len(selected_terms)
    covariate_count = len(test.covariates)
    problem = test.copy_terms(np.concatenate((test.covariates, selected_terms)))
    wide_factors = find_wide_factors(problem)
    sandwich = error_model.sandwich
    if sandwich:  # The robust test of a factor requires its indicator columns.
        wide_factors = {
            term: factor for term, factor in wide_factors.items() if term < covariate_count
        }
        for term, factor in find_factors(test, absorbed_terms).items():
            wide_factors[test.covariates.tolist().index(term)] = factor
    elif not wide_factors:
        problem, error_model = _filter_series(problem, error_model)
    narrow_problem = zero_term_columns(problem, wide_factors)
    problem = absorb_factors(narrow_problem, wide_factors.values())
    if sandwich and len(absorbed_terms):
        sandwich = sandwich.discount_nested_factors(get_absorber(problem))
        error_model = replace(error_model, sandwich=sandwich)
    model = fit_full_model(problem)
    df_resid = problem.row_set.df_total - model.rank
    pvalues = np.ones(term_count)
    if df_resid <= 0:
        return pvalues

    drop_tests = zip(*(field.tolist() for field in model.test_drops()), strict=True)
    moves = [
        Move(False, term, df_num, df_resid, effect**2, model.rss, term_count)
        for term, effect, df_num in drop_tests
        if term >= covariate_count and df_num and effect and term not in problem.terms.children
    ]
    moves = convert_to_robust_drops(moves, problem, model, error_model)
    # Above this threshold the adjusted p exceeds 0.1, so calibration would change no decision.
    log_threshold = error_model.get_calibration_threshold(term_count)
    significant_moves = [move for move in moves if compute_move_pvalue(move) <= exp(log_threshold)]
    limits = dict.fromkeys(moves, np.inf)
    if significant_moves:
        calibrator = Calibrator(problem, model, error_model)
        limits.update(
            zip(significant_moves, calibrator.iter_drop_limits(significant_moves), strict=True)
        )

    for term, factor in wide_factors.items():
        if term < covariate_count:
            continue
        other_terms = to_index_array(
            other_term for other_term in model.term_indices if other_term != term
        )
        other_factors = [
            wide_factors[other_term] for other_term in wide_factors if other_term != term
        ]
        null_problem = narrow_problem._replace(covariates=other_terms)
        tests = compute_wide_factor_tests(
            null_problem, other_factors, factor, error_model, log_threshold
        )
        if effect := tests.effect.item():
            move = Move(False, term, int(tests.df_num), df_resid, effect**2, model.rss, term_count)
            limits[move] = np.fmin(tests.max_f_statistic, np.inf).item()

    for move, limit in limits.items():
        pvalues[move.term - covariate_count] = compute_move_pvalue(move, limit) * term_count
    return pvalues.clip(max=1)


def _filter_series(problem: Problem, error_model: ErrorModel) -> tuple[Problem, ErrorModel]:
    """Return `problem` after its REML autoregressive filter if it is a series, and its error model.

    Calibration estimates its filter from least-squares residuals, which underestimate the
    autocorrelation of a short series whose model has several persistent terms.
    """
    row_set = problem.row_set
    if not error_model.is_serial or row_set.frequencies is not None:
        return problem, error_model
    if fit_full_model(problem).rank >= row_set.df_total:
        return problem, error_model
    all_terms = np.arange(problem.terms.count)
    filtered_problem = ErrorModel(correlation=AR()).decorrelate_problem(problem, all_terms)[0]
    return filtered_problem, replace(error_model, is_serial=False)


def aggregate_pvalues(pvalues: Floats) -> Floats:
    """Reduce `pvalues` (splits, terms) to (terms,), as in Meinshausen, Meier and Bühlmann (2009).

    The γ-quantile of p / γ is a valid p-value. The factor 1 − ln γ_min corrects for minimising
    over γ.
    """
    quantiles = np.arange(1, len(pvalues) + 1) / len(pvalues)
    scaled_pvalues = np.sort(pvalues, axis=0) / quantiles[:, None]
    minima = scaled_pvalues[quantiles >= _MIN_QUANTILE].min(axis=0)
    adjustment_factor = 1 - log(max(_MIN_QUANTILE, quantiles[0]))
    return np.asarray(np.minimum(minima * adjustment_factor, 1))
