"""Conversion of a call's arguments to the label-free inputs of the search drivers."""

from typing import Any

import numpy as np

from partialf.api.search_rules import build_rule_spec, check_rule_options, resolve_size_bounds
from partialf.arrays import NO_INDICES, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.design import Design
from partialf.inputs.encoding.encoder import Encoder
from partialf.inputs.labels import find_labels
from partialf.options import Options
from partialf.search.batch import SearchSpec
from partialf.search.problem import SplitSpec
from partialf.search.products import OperandMasks

_SEARCH_BY_DIRECTION = frozendict(both="stepwise", forward="forward", backward="backward")


def resolve_direction(direction: str, options: Options) -> str:
    """Return the name of the search that the parameter `direction` selects."""
    if direction not in _SEARCH_BY_DIRECTION:
        raise ParameterError(
            t"{Option('direction')} must be one of {', '.join(_SEARCH_BY_DIRECTION)}; got "
            t"{direction!r}."
        )
    if options.criterion == "cv" and direction == "both":
        return "forward"
    return _SEARCH_BY_DIRECTION[direction]


def prepare_search(
    direction: str, X: Any, y: Any, options: Options, uses_splits: bool
) -> tuple[Design, SearchSpec]:
    """Validate `options`, encode `X` and `y`, and return the specification of the search."""
    check_search_options(direction, options, uses_splits)
    design = Design(X, y, options)
    return design, build_search_spec(direction, design)


def check_search_options(direction: str, options: Options, uses_splits: bool) -> None:
    """Raise if `options` are invalid for the search `direction` on any data."""
    check_rule_options(options)
    if options.interactions:
        _check_interaction_options(direction, options, uses_splits)


def build_search_spec(direction: str, design: Design) -> SearchSpec:
    """Return the specification of the search `direction` under the options of `design`."""
    options = design.options
    design.check_row_count(2)
    candidate_count = design.problem.terms.count - len(design.problem.covariates)
    min_terms, max_terms = resolve_size_bounds(options, candidate_count)
    return SearchSpec(
        direction,
        build_rule_spec(options, candidate_count, design.error_model),
        min_terms,
        max_terms,
        _resolve_initial_terms(design, direction, max_terms),
        _find_operands(design.encoder) if options.interactions else None,
        absorbed_terms=design.absorbed_terms,
    )


def build_split_spec(design: Design) -> SplitSpec:
    """Return the parameters of the row splits that the options of `design` specify."""
    return SplitSpec(design.options.cv, design.responses.values[0], design.options.rng)


def _check_interaction_options(direction: str, options: Options, uses_splits: bool) -> None:
    interactions = Option("interactions", True)
    if direction == "backward":
        raise ParameterError(
            t"{interactions} creates candidates as terms are added, so it requires forward or "
            t"stepwise; got backward. Specify the interactions in a formula instead."
        )
    if options.groups is not None:
        raise ParameterError(
            t"{interactions} cannot be combined with {Option('groups')}. Pass each group as one "
            t"factor."
        )
    if options.permutations is not None:
        raise ParameterError(
            t"{Option('permutations')} requires a fixed set of candidates, so it cannot be "
            t"combined with {interactions}. Remove {Option('permutations')}."
        )
    if options.criterion == "cp":
        raise ParameterError(
            t"{Option('criterion', 'cp')} requires the model of all candidates, so it cannot be "
            t"combined with {interactions}. Use {Option('criterion', 'ebic')}."
        )
    if uses_splits and options.correlation is not None:
        raise ParameterError(
            t"{interactions} cannot be combined with {Option('correlation')} in resample or with "
            t"{Option('criterion', 'cv')}, since products cannot be formed from a subset of "
            t"decorrelated rows. Specify the interactions in a formula instead."
        )


def _resolve_initial_terms(design: Design, direction: str, max_terms: float) -> Ints:
    """Return the indices of the terms in `start`, with each interaction after its parents."""
    problem = design.problem
    if design.options.start is None:
        return problem.candidates if direction == "backward" else NO_INDICES
    terms = find_labels(design.labels, design.options.start, "term in start")
    terms = terms[~np.isin(terms, problem.covariates)]
    design.check_marginality(np.concatenate((problem.covariates, terms)), "start")
    if direction != "backward" and len(terms) > max_terms:
        raise ParameterError(
            t"{Option('start')} must have at most {Option('max_terms', max_terms)} terms; got "
            t"{len(terms)}. Increase {Option('max_terms')}."
        )
    parent_counts = [len(problem.terms.parents.get(term, ())) for term in terms.tolist()]
    return terms[np.argsort(parent_counts, kind="stable")]


def _find_operands(encoder: Encoder) -> OperandMasks:
    """Classify the terms of `encoder`, which must have no `groups`, as operands of products."""
    is_main_effect = np.ones(len(encoder.blocks), np.bool_)
    is_numeric = is_main_effect.copy()
    for term in (encoder.blocks < 0).nonzero()[0].tolist():
        variables = encoder.products[~encoder.blocks[term]].variables
        is_main_effect[term] = len(variables) == 1 and not variables[0].is_absorbed
        is_numeric[term] = not variables[0].factor
    return OperandMasks(is_main_effect, is_numeric)
