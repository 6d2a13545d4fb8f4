"""Conversion between the labelled data of a screen and the arrays of the screening pipeline."""

from copy import replace
from typing import Any

import numpy as np

from partialf.arrays import Ints
from partialf.backends.categorical import FactorLevels
from partialf.errors import Option, ParameterError
from partialf.inference.sandwich import Sandwich
from partialf.inputs.design import Design
from partialf.inputs.plink.windows import convert_base_pair_windows, is_base_pair_table
from partialf.linalg.absorption import FactorAbsorber
from partialf.linalg.problem import Problem
from partialf.screening.pairs import build_product_problem
from partialf.screening.permutations import check_permutation_count
from partialf.screening.planner import create_settings
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.statistics.pairwise import group_missing_patterns

ALLELE_COUNT_COLUMNS = ("frequency", "mac")
"""The annotations of a variant that depend on the rows of its test."""


def resolve_settings(design: Design, test_count: int) -> ScreenSettings:
    """Return the settings of a screen of `design` with `test_count` tests per response."""
    error_model, policy, y = design.error_model, design.options.missing, design.problem.y
    is_pairwise = policy == "pairwise"
    has_missing_responses = is_pairwise or (policy == "mean" and bool(np.isnan(y).any()))
    if has_missing_responses and design.options.cov == "HAC":
        raise ParameterError(
            t"{Option('cov', 'HAC')} requires the same rows in every test, but "
            t"{Option('missing', policy)} selects different rows for each term or response. "
            t"Screen one response per call, with {Option('missing', 'mean')} or "
            t"{Option('missing', 'drop')}."
        )
    if error_model.sandwich:
        sandwich = _discount_absorbed_factors(design, error_model.sandwich)
        error_model = replace(error_model, sandwich=sandwich)
    return create_settings(error_model, test_count, is_pairwise)._replace(
        requires_testable_response=len(y) == 1, has_missing_responses=has_missing_responses
    )


def _discount_absorbed_factors(design: Design, sandwich: Sandwich) -> Sandwich:
    """Return `sandwich` with the rank of the factors of `absorb` that are nested in clusters."""
    if sandwich.clusters is None:
        return sandwich
    problem = design.problem
    starts = problem.terms.starts[design.absorbed_terms].tolist()
    factors = filter(None, map(problem.X.find_factor, starts))
    levels = [FactorLevels(factor.codes, factor.level_count, problem.row_set) for factor in factors]
    if not levels:
        return sandwich
    return sandwich.discount_nested_factors(FactorAbsorber(levels, problem.row_set))


def build_tested_problem(design: Design) -> tuple[Problem, Ints]:
    """Return the problem to screen, and the design's term for each of its candidates."""
    design.check_row_count(2)
    problem, terms = design.problem, design.problem.candidates
    if design.options.interact is None:
        return problem, terms
    check_main_effects(design, Option("interact"))
    return build_product_problem(problem, terms, np.full(len(terms), design.exposure_term)), terms


def check_main_effects(design: Design, requester: Option | str) -> None:
    """Raise if a candidate is an interaction, which `requester` does not support."""
    problem = design.problem
    interactions = problem.candidates[problem.terms.is_interaction[problem.candidates]]
    if len(interactions):
        raise ParameterError(
            t"{requester} requires every candidate to be a main effect; got the interaction "
            t"{design.labels[interactions[0]]!r}. Remove that interaction from the formula."
        )


def check_permutation_options(
    design: Design, count: Any, min_count: int, response_count: int = 1
) -> None:
    """Raise if `count` permutations are invalid, or conflict with the missing-value policy."""
    check_permutation_count(count, min_count, response_count)
    if design.options.missing == "pairwise":
        raise ParameterError(
            t"{Option('permutations')} requires the same rows in every test; got "
            t"{Option('missing', 'pairwise')}. Use {Option('missing', 'mean')} or "
            t"{Option('missing', 'drop')}."
        )


def annotate_terms(design: Design, terms: Ints, responses: Ints | None = None) -> dict[str, Any]:
    """Return the extra table columns of `terms`, such as the position of a variant.

    `frequency` and `mac` are computed on the rows of each test. They have an entry per pair if
    `responses` contains the response index of each term. Otherwise they have a leading response
    axis if the observed rows differ between responses.
    """
    problem, annotations = design.problem, design.get_annotations(terms)
    if not annotations or not np.isnan(problem.y).any():
        return annotations
    shape = len(problem.y) if responses is None else 1, len(terms)
    columns = {name: np.full(shape, np.nan) for name in ALLELE_COUNT_COLUMNS if name in annotations}
    for group, rows in group_missing_patterns(problem.y):
        is_in_group = np.ones(len(terms), bool) if responses is None else np.isin(responses, group)
        if not is_in_group.any():
            continue
        group_columns = design.get_annotations(
            terms[is_in_group], problem.row_set.select_rows(rows)
        )
        for name, values in columns.items():
            values[group if responses is None else (0, is_in_group)] = group_columns[name]
    return annotations | {
        name: values[0] if len(values) == 1 else values for name, values in columns.items()
    }


def _align_windows(design: Design, windows: Any, option: Option) -> Any:
    """Reorder the rows of a pandas table of windows to match the responses, by their labels."""
    if not hasattr(windows, "iloc") or windows.ndim != 2:
        return windows
    if set(windows.columns) == {"start", "stop"}:
        windows = windows[["start", "stop"]]
    index, labels = list(windows.index), list(design.responses.labels)
    if len(index) == len(set(index)) == len(labels) and set(index) == set(labels):
        return windows.loc[labels]
    has_default_index = index == list(range(len(index)))
    if not (has_default_index or isinstance(design.responses.labels, range) or index == labels):
        raise ParameterError(
            t"The index of {option} must have each response label once; got {index[:5]} "
            t"for the responses {labels[:5]}. Use windows.loc[responses], or windows.to_numpy() to "
            t"pair them by position."
        )
    return windows


def _locate_base_pair_windows(design: Design, windows: Any, option: Option) -> Ints:
    """Convert a table of base-pair `windows` to ranges of the columns of X."""
    frame = design.genotypes
    if frame is None:
        raise ParameterError(
            t"{option} in base pairs requires X to be Genotypes, which have positions; got another "
            t"type of X. Pass ranges [start, stop) of column indices, of shape (responses, 2)."
        )
    return convert_base_pair_windows(
        windows, design.responses.labels, frame.chromosomes, frame.positions, option.name
    )


def resolve_windows(
    design: Design, problem: Problem, windows: Any, option_name: str = "windows"
) -> Ints:
    """Return `windows` as ranges [start, stop) of the terms of `problem`, as (responses, 2).

    `windows` contains ranges of the columns of X, or is a table of base-pair ranges. `option_name`
    is the parameter name in error messages.
    """
    option = Option(option_name)
    if is_base_pair_table(windows):
        ranges = _locate_base_pair_windows(design, windows, option)
    else:
        windows = _align_windows(design, windows, option)
        try:
            ranges = np.asarray(windows)
        except ValueError:  # The rows differ in length, which the shape check reports.
            ranges = np.asarray(windows, object)
    if ranges.shape == (2,):
        ranges = ranges[None]
    if ranges.shape != (len(problem.y), 2) or ranges.dtype.kind not in "iu":
        raise ParameterError(
            t"{option} must be integers of shape ({len(problem.y)}, 2), one [start, stop) per "
            t"response; got {ranges.dtype} of shape {ranges.shape}. Pass an integer array with one "
            t"row per response, or for Genotypes a table of response, chrom, start and stop."
        )
    column_count, (starts, stops) = design.call.input_schema.width, ranges.T
    is_invalid = (starts < 0) | (starts > stops) | (stops > column_count)
    if is_invalid.any():
        raise ParameterError(
            t"{option} must lie within the {column_count:,} columns of X; got "
            t"{ranges[is_invalid.argmax()].tolist()} for response {is_invalid.argmax()}. For base "
            t"pairs, pass a table of response, chrom, start and stop."
        )
    encoder, terms = design.encoder, design.problem.candidates
    columns = (
        np.array(encoder.get_input_indices(terms)) if encoder.products else encoder.blocks[terms]
    )
    has_groups = design.options.groups is not None
    if has_groups or len(columns) != len(terms) or (np.diff(columns) < 0).any():
        actual = "grouped columns" if has_groups else "interactions or reordered columns"
        raise ParameterError(
            t"{option} requires each term to be one column of X, in column order; got {actual}. "
            t"Remove {Option('groups')} or the formula."
        )
    term_ids = np.append(problem.candidates, problem.terms.count)
    return np.asarray(term_ids[columns.searchsorted(ranges)])
