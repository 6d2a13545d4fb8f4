"""`run_searches`, which runs any forward, backward or stepwise search with all options.

`compiled_searches` drives the same loop for many small searches without holding the GIL.
"""

from collections.abc import Callable, Sequence
from copy import replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Ints, to_index_array
from partialf.errors import Option, ParameterError, TooFewRowsError
from partialf.inference.error_model import ErrorModel
from partialf.inference.sandwich import Sandwich
from partialf.inference.splits import RowSelection
from partialf.linalg.absorption import absorb_factors, get_absorber
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem
from partialf.runtime.log import logger
from partialf.runtime.pool import map_parallel
from partialf.screening.responses import check_response_has_residual, check_response_varies
from partialf.search.initialization import find_absorbable_factors, find_factors, is_saturated
from partialf.search.loop import Search, SearchPath, SearchPlan
from partialf.search.problem import RowEncoder, SearchProblem
from partialf.search.products import OperandMasks, ProductCandidates, TermPair
from partialf.search.rules import (
    ResolvedRule,
    RuleFactory,
    RuleSpec,
    build_criteria,
    format_observations,
)
from partialf.search.shortlist import find_shortlist, supports_shortlist

# The typical maximum step count under a threshold. A criterion adds a fraction of the null terms.
_TYPICAL_THRESHOLD_STEPS = 30
_MIN_PARALLEL_ELEMENTS = 2**18


class SearchSpec(NamedTuple):
    """The parameters of one search. Term indices are those of `SearchProblem.data`."""

    direction: str
    """One of "forward", "backward" and "stepwise"."""
    rule: RuleSpec
    min_terms: int = 0
    max_terms: float = inf
    initial_terms: Ints = NO_INDICES
    """The initial model without the covariates. An interaction follows its parents."""
    operands: OperandMasks | None = None
    """If not None, products of the model's terms become candidates."""
    response: int = 0
    rows: RowSelection | None = None
    """The training rows, or None for all rows."""
    allowed_terms: Ints | None = None
    """The sorted terms to use, including the covariates and `initial_terms`. None means all."""
    absorbed_terms: Ints = NO_INDICES
    """The covariates that are the factors of the option `absorb`."""

    def fix_size(self, size: int) -> SearchSpec:
        """Return the search that stops at `size` terms, regardless of their p-values.

        The search is for prediction, so the classical test orders the moves under any error model.
        """
        if self.direction == "backward":
            rule = RuleSpec(p_remove=0, is_robust=False)
            return self._replace(rule=rule, min_terms=size, max_terms=size)
        return self._replace(rule=RuleSpec(p_enter=1, is_robust=False), min_terms=0, max_terms=size)

    def select_terms(self, terms: Ints) -> SearchSpec:
        """Return the search on the sorted subset `terms`, which are renumbered from zero."""
        initial_terms = self.initial_terms
        if len(initial_terms):
            initial_terms = initial_terms[np.isin(initial_terms, terms)]
        return self._replace(
            initial_terms=terms.searchsorted(initial_terms),
            absorbed_terms=terms.searchsorted(self.absorbed_terms),
            operands=self.operands and self.operands.select_terms(terms),
        )


class SearchResult(NamedTuple):
    """The outcome of one search. Term indices beyond those of the problem refer to `pairs`."""

    selected: Ints
    """The terms of the final model in order of entry, without the covariates."""
    path: SearchPath
    pairs: list[TermPair]
    """The products that became candidates."""
    rule: ResolvedRule
    model: Model
    """The final factorisation, whose term indices are positions in a subset of the terms."""
    absorbed_rank: int
    """The rank of the factors that are absorbed, and so are not part of the rank of `model`."""


class SearchInput(NamedTuple):
    """The data of one search in a batch."""

    spec_index: int
    train: Problem
    """The response and rows of the search, with all terms."""
    encode_rows: RowEncoder
    """The function that encodes other rows with the encoding of `train`."""


def run_searches[Output](
    problem: SearchProblem,
    specs: Sequence[SearchSpec],
    reduce_result: Callable[[SearchResult, SearchInput], Output],
) -> list[Output]:
    """Run each of `specs` separately, and return `reduce_result` of each in order.

    A result can hold a copy of X. The worker calls `reduce_result`, so that peak memory depends on
    the thread count and not on the number of searches.
    """

    def run_spec(index: int) -> Output:
        spec = specs[index]
        encoder = problem.create_row_encoder(spec.rows) if spec.rows else problem.select_rows

        def encode_rows(rows: RowSelection | None) -> Problem:
            data = encoder(rows) if rows else problem.data
            return data if len(data.y) == 1 else data.select_responses([spec.response])

        train = encode_rows(spec.rows)
        error_model = problem.error_model
        if spec.rows:
            if not spec.rule.is_robust:  # The steps of a split are not reported.
                error_model = replace(error_model, sandwich=None)
            error_model = error_model.select_rows(spec.rows.indices)
        result = _search_subset(
            train, spec, spec.allowed_terms, partial(_search_terms, error_model)
        )
        return reduce_result(result, SearchInput(index, train, encode_rows))

    return map_separate_fits(run_spec, range(len(specs)), problem.data, "searches")


def map_separate_fits[Output](
    function: Callable[[int], Output],
    indices: Sequence[int],
    data: Problem,
    unit: str,
    element_count: float | None = None,
) -> list[Output]:
    """Apply `function`, which fits `element_count` elements of `data` (default all), to `indices`.

    The calls are concurrent unless they are too small to release the GIL for most of their time.
    """
    X = data.X
    if X.cost.is_remote:
        return X.scheduler.map_blocks(function, indices, unit)
    if element_count is None:
        element_count = X.column_count * X.row_set.size
    max_threads = 1 if element_count < _MIN_PARALLEL_ELEMENTS else None
    return map_parallel(function, indices, unit, max_threads=max_threads)


def run_single_search(problem: SearchProblem, spec: SearchSpec) -> SearchResult:
    """Run `spec` as a batch of one, whose passes over X can use all threads."""
    return run_searches(problem, [spec], lambda result, _: result)[0]


def _search_subset(
    data: Problem,
    spec: SearchSpec,
    allowed_terms: Ints | None,
    run_search: Callable[[Problem, SearchSpec], SearchResult],
) -> SearchResult:
    """Search among `allowed_terms` (None for all), and return the result in indices of `data`."""
    if allowed_terms is None:
        return run_search(data, spec)
    result = run_search(data.select_terms(allowed_terms), spec.select_terms(allowed_terms))
    term_indices = np.append(allowed_terms, data.terms.count + np.arange(len(result.pairs)))
    steps = result.path.steps
    steps["term"] = term_indices[steps["term"]]
    pairs = [
        (allowed_terms.item(first), allowed_terms.item(second)) for first, second in result.pairs
    ]
    return result._replace(selected=term_indices[result.selected], pairs=pairs)


def _search_terms(error_model: ErrorModel, data: Problem, spec: SearchSpec) -> SearchResult:
    """Search among all terms of `data`, through a shortlist if one is valid and faster."""
    rule = spec.rule
    has_classical_steps = not (rule.is_calibrated or error_model.sandwich or rule.permutations)
    if (
        spec.direction == "forward"
        and has_classical_steps
        and not spec.operands
        and supports_shortlist(data, spec.initial_terms, spec.max_terms)
    ):
        factory = _create_rule_factory(error_model, data, spec)
        if shortlist := find_shortlist(
            data, spec.initial_terms, factory.build_rule(0)[0], spec.min_terms, spec.max_terms
        ):
            logger.debug("plan: shortlist of %d terms", len(shortlist.terms))
            run_loop = partial(_run_loop, error_model, factory=factory)
            result = _search_subset(data, spec, shortlist.terms, run_loop)
            if shortlist.covers_path(result.path):
                return result
    return _run_loop(error_model, data, spec)


def _create_rule_factory(error_model: ErrorModel, data: Problem, spec: SearchSpec) -> RuleFactory:
    criteria = build_criteria(data, spec.rule.criterion, spec.max_terms < inf, bool(spec.rows))
    return RuleFactory(spec.rule, data, error_model, criteria)


def _run_loop(
    error_model: ErrorModel, data: Problem, spec: SearchSpec, factory: RuleFactory | None = None
) -> SearchResult:
    """Run the search loop on all terms of `data`. `factory` defaults to the rule for `data`."""
    criterion = spec.rule.criterion
    has_max_terms = spec.max_terms < inf
    products = ProductCandidates(data.terms, spec.operands) if spec.operands else None
    sandwich = error_model.sandwich
    search = _create_search(data, spec, products, sandwich if spec.rule.is_robust else None)
    if sandwich:
        _check_cluster_count(sandwich)
        if len(spec.absorbed_terms):
            sandwich = _discount_nested_factors(sandwich, data, spec.absorbed_terms, search.problem)
            error_model = replace(error_model, sandwich=sandwich)
    if not spec.rows:  # A constant response in one split only makes that search select nothing.
        check_response_varies(data, search.model)
        if spec.rule.permutations is not None:
            check_response_has_residual(data)
    factory = factory or _create_rule_factory(error_model, data, spec)
    plan = SearchPlan(
        spec.direction != "backward",
        spec.direction != "forward",
        spec.min_terms,
        spec.max_terms,
        factory.build_rule,
        error_model,
        spec.rule.is_robust,
    )
    path = search.run_plan(plan)
    pairs = products.pairs if products else []
    model = search.model
    df_resid = search.problem.row_set.df_total - model.rank
    if pairs and df_resid <= 2 and criterion not in (None, "ebic") and not has_max_terms:
        raise ParameterError(
            t"{Option('criterion', criterion)} with {Option('interactions', True)} added products "
            t"until {df_resid:g} residual degrees of freedom remained. Set {Option('max_terms')}, "
            t"or use {Option('criterion', 'ebic')}."
        )
    selected_terms = to_index_array(model.term_indices[len(data.covariates) :])
    rule = factory.resolve_rule(len(pairs))
    absorbed_rank = search.problem.row_set.absorbed_rank
    return SearchResult(selected_terms, path, pairs, rule, model, absorbed_rank)


def _check_cluster_count(sandwich: Sandwich) -> None:
    """Raise if the training rows of a split have too few clusters for a robust test."""
    if sandwich.get_df(1) < 1:
        raise ParameterError(
            t"{Option('clusters')} must have at least 2 distinct labels in each training split; "
            t"got one cluster. Use more clusters, or pass other splits as {Option('cv')}."
        )


def _discount_nested_factors(
    sandwich: Sandwich, data: Problem, absorbed_terms: Ints, absorbed_data: Problem
) -> Sandwich:
    """Return `sandwich` with the nested rank of `absorbed_terms`, but of no other wide factor."""
    absorber = get_absorber(absorbed_data)
    if absorber and len(absorber.factors) > len(absorbed_terms):
        absorber = get_absorber(absorb_factors(data, find_factors(data, absorbed_terms).values()))
    return sandwich.discount_nested_factors(absorber)


def _create_search(
    data: Problem, spec: SearchSpec, products: ProductCandidates | None, sandwich: Sandwich | None
) -> Search:
    """Factorise the initial model. Raise if it leaves no residual degree of freedom."""
    members = np.concatenate((data.covariates, spec.initial_terms))
    if not is_saturated(data, members):
        expected_steps = spec.max_terms
        if not spec.rule.criterion:
            expected_steps = min(expected_steps, _TYPICAL_THRESHOLD_STEPS)
        allows_additions = spec.direction != "backward"
        factors = find_absorbable_factors(data, spec.absorbed_terms, sandwich)
        search = Search(
            data,
            spec.initial_terms,
            allows_additions,
            expected_steps,
            products,
            wide_factors=factors,
        )
        if search.model.rank < search.problem.row_set.df_total:
            return search
    raise TooFewRowsError(
        t"Too few rows: the initial model of {len(data.terms.get_columns(members)):,} columns "
        t"leaves no residual degree of freedom on {format_observations(data, bool(spec.rows))}. "
        t"Use forward or stepwise, with fewer terms in {Option('start')} and "
        t"{Option('covariates')}."
    )
