"""Tests of products of terms, each given its two parents, without storing any product."""

from itertools import combinations_with_replacement

import numpy as np

from partialf.arrays import Ints
from partialf.inference.test_batch import PairTests, select_significant_pairs
from partialf.kernels.pairs import BELOW_THRESHOLD, NEEDS_RECHECK
from partialf.linalg.problem import Problem, check_term_width
from partialf.matrix.design_matrix import concatenate_matrices
from partialf.matrix.interactions import NO_FACTOR, build_interaction_matrix
from partialf.matrix.terms import Terms
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.collectors import HitCollector
from partialf.screening.filters.products import ProductFilter
from partialf.screening.hits import limit_calibration
from partialf.screening.pipeline import compute_tests
from partialf.screening.planner import fit_testable_responses
from partialf.screening.statistics.base import ScreenSettings

_MAX_BATCH_PRODUCTS = 2**14
# The fixed cost of a recheck dominates up to this many products, so rechecks are batched across
# tiles.
_MAX_DEFERRED_PRODUCTS = 128
_NO_PAIRS = np.empty((2, 0), np.int64)


def list_product_columns(
    terms: Terms, first_terms: Ints, second_terms: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the two factor columns of each product column, and the width of each product.

    Product i multiplies the terms ``first_terms[i]`` and ``second_terms[i]``. Its first factor
    varies fastest.
    """
    first_widths = terms.widths[first_terms]
    widths = first_widths * terms.widths[second_terms]
    products = np.arange(len(first_terms)).repeat(widths)
    offsets = np.arange(len(products)) - (widths.cumsum() - widths)[products]
    second_offsets, first_offsets = np.divmod(offsets, first_widths[products])
    return (
        terms.starts[first_terms[products]] + first_offsets,
        terms.starts[second_terms[products]] + second_offsets,
        widths,
    )


def build_product_problem(problem: Problem, first_terms: Ints, second_terms: Ints) -> Problem:
    """Return the problem with the products of `first_terms` and `second_terms`, then covariates.

    Each product starts with the columns of its parents that are not covariates, and its test
    adjusts for these columns.
    """
    if problem.untransformed and problem.transform:  # Products must precede the row transform.
        products = build_product_problem(problem.untransformed, first_terms, second_terms)
        return products.transform_rows(problem.transform)
    terms, covariates = problem.terms, problem.covariates
    max_width = int((terms.widths[first_terms] * terms.widths[second_terms]).max(initial=0))
    check_term_width(max_width, problem.row_set.size)
    left, right, widths = list_product_columns(terms, first_terms, second_terms)
    product_indices = [np.arange(len(first_terms)).repeat(widths)]
    parent_widths = np.zeros(len(first_terms), np.int64)
    for parents in second_terms, first_terms:
        is_included = ~np.isin(parents, covariates)
        included_widths = terms.widths[parents[is_included]]
        left = np.append(terms.get_columns(parents[is_included]), left)
        product_indices.insert(0, is_included.nonzero()[0].repeat(included_widths))
        parent_widths[is_included] += included_widths
    right = np.append(np.full(parent_widths.sum(), NO_FACTOR), right)
    order = np.concatenate(product_indices).argsort(kind="stable")
    X = concatenate_matrices(
        [
            build_interaction_matrix(problem.X, left[order], right[order]),
            problem.X.select_columns(terms.get_columns(covariates)),
        ]
    )
    starts = np.concatenate(([0], widths + parent_widths, terms.widths[covariates])).cumsum()
    adjustment_counts = np.append(parent_widths, np.zeros_like(covariates))
    product_terms = Terms(len(starts) - 1, starts, None, adjustment_counts)
    covariate_terms = len(first_terms) + np.arange(len(covariates))
    return Problem(X, problem.y, problem.y_epsilon, product_terms, covariate_terms)


def find_filterable_terms(problem: Problem, settings: ScreenSettings) -> Ints:
    """Return the candidates whose products with each other a filter can exclude."""
    covariate_width = len(problem.terms.get_columns(problem.covariates))
    can_filter = (
        covariate_width <= get_block_sizes().max_fused_vectors
        and settings.statistic.is_classical
        and not settings.is_pairwise
        and settings.error_model.correlation is None
    )
    return problem.candidates[problem.terms.is_simple[problem.candidates] & can_filter]


def find_pair_hits(
    problem: Problem, settings: ScreenSettings, log_threshold: float
) -> HitCollector:
    """Collect the products of two candidates whose ln p is at most `log_threshold`.

    A hit has the first candidate as its `term`, and the second as its `response`.
    """
    settings = limit_calibration(settings, log_threshold)
    collector = HitCollector(log_threshold, problem.row_set.n_obs)
    filterable_terms = find_filterable_terms(problem, settings)
    problem = settings.error_model.decorrelate_problem(problem, problem.covariates)[0]
    model = fit_testable_responses(problem, True)[2] if len(filterable_terms) else None
    product_filter = ProductFilter(problem, model, log_threshold) if model else None
    terms, width = problem.terms, get_block_sizes().blas_block_length
    unfilterable_terms = np.setdiff1d(problem.candidates, filterable_terms)
    batches = [(batch, True) for batch in terms.split_batches(filterable_terms, width)]
    batches += [(batch, False) for batch in terms.split_batches(unfilterable_terms, width)]

    def screen_tile(tile: tuple[tuple[Ints, bool], ...]) -> Ints:
        """Return the pairs (2, pairs) that remain to be tested."""
        (a, is_a_filterable), (b, is_b_filterable) = tile
        if product_filter and is_a_filterable and is_b_filterable:
            classes = product_filter.classify_products(terms.starts[a], terms.starts[b])
        else:
            classes = np.full((len(a), len(b)), NEEDS_RECHECK, np.int8)
        if a is b:
            classes = np.triu(classes, 1)
        collector.add_test_count(int(np.count_nonzero(classes == BELOW_THRESHOLD)))
        rows, columns = np.nonzero(classes == NEEDS_RECHECK)
        filtered_pairs = np.sort([a[rows], b[columns]], axis=0)
        if len(rows) <= _MAX_DEFERRED_PRODUCTS:
            return filtered_pairs
        for batch in split_range(len(rows), _MAX_BATCH_PRODUCTS):
            collect_products(*filtered_pairs[:, batch])
        return _NO_PAIRS

    def collect_products(first_terms: Ints, second_terms: Ints) -> None:
        tests = compute_tests(build_product_problem(problem, first_terms, second_terms), settings)
        hits = select_significant_pairs(tests, log_threshold)
        collector.add_pairs(PairTests(first_terms[hits.term], second_terms[hits.term], hits.tests))
        collector.add_test_count(int(np.count_nonzero(~np.isnan(tests.f))))

    tiles = list(combinations_with_replacement(batches, 2))
    deferred_pairs = np.hstack(
        [_NO_PAIRS, *problem.X.scheduler.map_blocks(screen_tile, tiles, "tiles")]
    )
    if deferred_pairs.size:
        problem.X.scheduler.map_blocks(
            lambda batch: collect_products(*deferred_pairs[:, batch]),
            split_range(deferred_pairs.shape[1], _MAX_DEFERRED_PRODUCTS),
        )
    return collector
