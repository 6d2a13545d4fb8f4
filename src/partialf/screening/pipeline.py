"""The pipeline of every screen: filter, score, recheck, calibrate and collect."""

import numpy as np

from partialf.arrays import NO_INDICES, Ints, to_index_array
from partialf.inference.distribution import compute_log_pvalue
from partialf.inference.error_model import ErrorModel
from partialf.inference.test_batch import PairTests, TestBatch, is_significant
from partialf.linalg.absorption import find_wide_factors
from partialf.linalg.problem import Problem
from partialf.runtime.log import logger
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.calibration import calibrate_pairs, deflate_f_statistics, estimate_variances
from partialf.screening.candidates import fit_base_model
from partialf.screening.collectors import FilteringCollector, TestCollector
from partialf.screening.filters.base import count_window_terms, match_windows
from partialf.screening.filters.correlation import CorrelationFilter
from partialf.screening.filters.missing_responses import (
    IneffectiveFilterError,
    MissingResponseFilter,
)
from partialf.screening.group_level import add_group_level_tests, compute_min_f_statistics
from partialf.screening.normality import mark_accurate_tests
from partialf.screening.planner import (
    FactorPlan,
    fit_testable_responses,
    partition_by_missing_pattern,
    plan_factors,
)
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.statistics.classical import ClassicalStatistic, recheck_pairs
from partialf.screening.statistics.pairwise import PairwiseStatistic
from partialf.screening.statistics.wide_factor import compute_wide_factor_tests

_MAX_BLOCK_TESTS = 2**20

type Block = tuple[Ints, Ints]
"""Candidates in ascending order, and the responses to test them against."""


def run_screen(
    problem: Problem,
    settings: ScreenSettings,
    collector: TestCollector,
    response_ids: Ints,
    windows: Ints | None = None,
) -> None:
    """Test the candidates of `problem`, whose errors are independent, and pass them to `collector`.

    `response_ids` are the collector's indices for the responses. `windows` restricts each response
    to ranges of terms, as in `match_windows`, and requires a `FilteringCollector`.
    """
    logger.debug(
        "plan: statistic=%s, collector=%s", settings.statistic.__name__, type(collector).__name__
    )
    if not isinstance(collector, FilteringCollector):
        collector.add_tests(None, response_ids, compute_tests(problem, settings))
        return

    def collect_block(block: Block) -> None:
        terms, responses = block
        edges = problem.terms.edges
        parents = edges[np.isin(edges[:, 1], terms), 0]
        members = np.union1d(terms, np.append(problem.covariates, parents))
        tests = compute_tests(problem.select_responses(responses).select_terms(members), settings)
        tests = tests.select_terms(members.searchsorted(terms))
        collector.add_tests(terms, response_ids[responses], tests)

    unfiltered_terms, blocks = _apply_filter(problem, settings, collector, response_ids, windows)
    blocks += _split_blocks(unfiltered_terms, len(problem.y), windows)
    problem.X.scheduler.map_blocks(collect_block, blocks)


def compute_tests(problem: Problem, settings: ScreenSettings) -> TestBatch:
    """Return the scored, rechecked and calibrated test of every term against every response."""
    if settings.has_missing_responses and np.isnan(problem.y).any():
        return _screen_missing_patterns(problem, settings)
    plan = plan_factors(problem, settings)
    responses, testable_problem, model = fit_testable_responses(
        plan.problem, settings.requires_testable_response
    )
    if not len(responses):
        tests = TestBatch.create_empty(0, problem.terms.count)
    elif settings.is_pairwise:
        tests = PairwiseStatistic(
            testable_problem, model, settings, _evaluate_statistic
        ).evaluate_tests()
    else:
        if len(responses) > 1:  # For one response, the single pass is faster than an upload.
            testable_problem = testable_problem._replace(X=testable_problem.X.move_to_device())
        tests = settings.statistic(testable_problem, model, settings).evaluate_tests()
    if len(responses) and plan.absorbed_factors:
        _correct_constant_flags(tests, plan, settings)
    if len(responses) and plan.tested_factors:
        tests = _add_wide_factor_tests(tests, plan, responses, settings)
    return tests.expand_responses(responses, len(problem.y))


def find_group_level_term(problem: Problem, error_model: ErrorModel, log_threshold: float) -> Ints:
    """Return the best candidate by the between-group test, if its ln p is at most `log_threshold`.

    The result is empty unless `problem` is decorrelated under a random intercept.
    """
    if error_model.groups is None:
        return NO_INDICES
    model = fit_base_model(problem)
    tests = ClassicalStatistic(
        problem, model, ScreenSettings(ClassicalStatistic, error_model)
    ).evaluate_tests()
    minima = add_group_level_tests(problem, model, tests).min_f_statistic
    f = np.broadcast_to(minima, tests.effect.shape)
    log_pvalues = np.nan_to_num(compute_log_pvalue(f, tests.df_num, tests.df_resid)[0])
    best_index = log_pvalues.argmin()
    return to_index_array([best_index]) if log_pvalues[best_index] <= log_threshold else NO_INDICES


def _evaluate_statistic(problem: Problem, settings: ScreenSettings) -> TestBatch:
    return settings.statistic(problem, fit_base_model(problem), settings).evaluate_tests()


def _impute_responses(problem: Problem) -> Problem:
    """Replace each response's missing values by its minimum, which preserves constancy."""
    minima = np.nan_to_num(np.fmin.reduce(problem.y, axis=1, keepdims=True))
    return problem._replace(y=np.where(np.isnan(problem.y), minima, problem.y))


def _screen_missing_patterns(problem: Problem, settings: ScreenSettings) -> TestBatch:
    """Screen each group of responses that have the same missing rows, on its observed rows."""
    imputed_problem = _impute_responses(problem)._replace(covariates=NO_INDICES)
    responses = fit_testable_responses(imputed_problem, settings.requires_testable_response)[0]
    testable_problem = problem.select_responses(responses)
    tests = TestBatch.create_empty(len(responses), problem.terms.count)
    for partition in partition_by_missing_pattern(testable_problem, settings):
        partition_tests = compute_tests(partition.problem, partition.settings)
        tests.assign_tests(partition.responses, partition_tests)
    return tests.cast_counts(problem.row_set.n_obs).expand_responses(responses, len(problem.y))


def _correct_constant_flags(tests: TestBatch, plan: FactorPlan, settings: ScreenSettings) -> None:
    """Distinguish constant columns from columns that absorption reduced to zero, in place."""
    flagged_terms = np.broadcast_to(tests.is_constant, tests.effect.shape)[0].nonzero()[0]
    terms = np.setdiff1d(flagged_terms, [*plan.absorbed_factors, *plan.tested_factors])
    if len(terms):
        problem = plan.narrow_problem.select_terms(terms)._replace(covariates=NO_INDICES)
        classical_settings = ScreenSettings(ClassicalStatistic, settings.error_model)
        unabsorbed_tests = _evaluate_statistic(
            problem.select_responses(slice(1)), classical_settings
        )
        tests.is_constant[terms] = unabsorbed_tests.is_constant


def _add_wide_factor_tests(
    tests: TestBatch, plan: FactorPlan, responses: Ints, settings: ScreenSettings
) -> TestBatch:
    tests, problem = tests.copy_expanded(), plan.narrow_problem.select_responses(responses)

    def add_factor(term: int) -> None:
        factor_tests = compute_wide_factor_tests(
            problem,
            list(plan.absorbed_factors.values()),
            plan.tested_factors[term],
            settings.error_model,
            settings.calibration_threshold,
        )
        tests.assign_tests(np.s_[:, term : term + 1], factor_tests)

    problem.X.scheduler.map_blocks(add_factor, list(plan.tested_factors))
    return tests


def _split_blocks(terms: Ints, response_count: int, windows: Ints | None) -> list[Block]:
    if not len(terms):
        return []
    responses = np.arange(response_count)
    if windows is None:
        ranges = split_range(response_count, _MAX_BLOCK_TESTS // len(terms))
        return [(terms, responses[response_range]) for response_range in ranges]
    term_sets = (
        np.concatenate(np.split(terms, bounds)[1::2]) for bounds in terms.searchsorted(windows)
    )
    return [block for block in zip(term_sets, responses[:, None], strict=True) if len(block[0])]


def _apply_filter(
    problem: Problem,
    settings: ScreenSettings,
    collector: FilteringCollector,
    response_ids: Ints,
    windows: Ints | None,
) -> tuple[Ints, list[Block]]:
    """Run the filter that applies, if any. Return the terms and blocks that remain to be scored."""
    if not settings.statistic.is_classical:
        return problem.candidates, []
    if problem.transform and len(problem.y) == 1:
        # Scoring transforms only the response, whereas the filter transforms every column.
        return problem.candidates, []
    if settings.has_missing_responses:
        if windows is not None or settings.requires_testable_response or find_wide_factors(problem):
            return problem.candidates, []
        return _filter_missing_responses(problem, collector)
    plan = plan_factors(problem, settings)
    responses, testable_problem, model = fit_testable_responses(
        plan.problem, settings.requires_testable_response
    )
    if len(responses):
        pair_filter = CorrelationFilter(testable_problem).bind_responses(model)
        testable_windows = None if windows is None else windows[responses]
        collect_filtered(
            pair_filter, settings, collector, response_ids[responses], testable_windows
        )
    return to_index_array(sorted(plan.tested_factors)), []


def collect_filtered(
    pair_filter: CorrelationFilter,
    settings: ScreenSettings,
    collector: FilteringCollector,
    response_ids: Ints,
    windows: Ints | None = None,
) -> None:
    """Test, calibrate and collect the pairs that pass `pair_filter` or have no error bound."""
    problem, response_count = pair_filter.problem, len(response_ids)
    filtered_pairs = collector.select_needed_pairs(pair_filter.filter_pairs(collector, windows))
    # The keys are distinct, so the order does not depend on the sorting algorithm.
    keys = filtered_pairs.term * response_count + filtered_pairs.response
    filtered_pairs = filtered_pairs.select_pairs(keys.argsort())
    variances = None
    if settings.calibration_threshold > -np.inf:
        tested_responses = None if len(pair_filter.unbounded_terms) else filtered_pairs.response
        variances = estimate_variances(
            problem, pair_filter.model, settings.error_model, tested_responses
        )

    def collect_pairs(pairs: PairTests) -> None:
        if variances and len(pairs.term):
            model = pair_filter.model
            needs_limit = is_significant(pairs.log_pvalue, settings.calibration_threshold)
            limits = deflate_f_statistics(pairs.tests.f, variances.inflation[pairs.response])
            needs_limit &= ~mark_accurate_tests(
                problem, model, settings.error_model, pairs, variances.ratios
            )
            limits[needs_limit] = calibrate_pairs(
                problem, model, settings.error_model, pairs.select_pairs(needs_limit), variances
            )
            minima = compute_min_f_statistics(problem, model, pairs)
            tests = pairs.tests._replace(max_f_statistic=limits, min_f_statistic=minima)
            pairs = pairs._replace(tests=tests)
        collector.add_pairs(pairs._replace(response=response_ids[pairs.response]))

    scored_pairs, needs_recheck = pair_filter.score_pairs(filtered_pairs)
    collect_pairs(scored_pairs)
    terms, responses = filtered_pairs.select_pairs(needs_recheck)[:2]

    def recheck_flagged_pairs(batch: Ints) -> None:
        indices = slice(*terms.searchsorted([batch[0], batch[-1] + 1]))
        collect_pairs(recheck_pairs(problem, pair_filter.model, terms[indices], responses[indices]))

    def recheck_all_responses(batch: Ints) -> None:
        rows, columns = np.divmod(np.arange(len(batch) * response_count), response_count)
        is_tested = match_windows(batch[rows], columns, windows)
        if len(rows := rows[is_tested]):
            collect_pairs(
                recheck_pairs(problem, pair_filter.model, batch[rows], columns[is_tested])
            )

    scheduler, split_batches = problem.X.scheduler, problem.terms.split_batches
    width = scheduler.get_batch_width(problem.row_set.size)
    scheduler.map_blocks(recheck_flagged_pairs, split_batches(np.unique(terms), width))
    scheduler.map_blocks(recheck_all_responses, split_batches(pair_filter.unbounded_terms, width))
    testable_terms = pair_filter.is_testable.nonzero()[0]
    if windows is None:
        collector.add_test_count(len(testable_terms) * response_count)
    else:
        collector.add_test_count(int(count_window_terms(testable_terms, windows).sum()))


def _filter_missing_responses(
    problem: Problem, collector: FilteringCollector
) -> tuple[Ints, list[Block]]:
    """Return the terms for which the filter has no bound, and the retained terms by response."""
    model = fit_base_model(_impute_responses(problem))
    if model.rank > get_block_sizes().max_fused_vectors:
        return problem.candidates, []
    pair_filter = MissingResponseFilter(problem, model)
    try:
        filtered_pairs = pair_filter.filter_pairs(collector, None)
    except IneffectiveFilterError:
        return problem.candidates, []
    bounded_count = int(pair_filter.is_bounded_term.sum())
    collector.add_test_count(bounded_count * len(problem.y) - len(filtered_pairs.term))
    order = np.lexsort((filtered_pairs.term, filtered_pairs.response))
    responses, starts = np.unique(filtered_pairs.response[order], return_index=True)
    term_sets = np.split(filtered_pairs.term[order], starts[1:])
    blocks = list(zip(term_sets, responses[:, None], strict=False))
    return problem.candidates[~pair_filter.is_bounded_term[problem.candidates]], blocks
