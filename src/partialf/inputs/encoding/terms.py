"""Building an unfitted `Encoder` from a table's columns, from `groups`, or from a formula."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Ints, to_index_array
from partialf.errors import Option, ParameterError
from partialf.inputs.arguments import Arguments
from partialf.inputs.containers.frames import Frame
from partialf.inputs.encoding.encoder import Encoder
from partialf.inputs.encoding.matching import InputSchema
from partialf.inputs.encoding.variables import TIME_INPUT, Product, Variable
from partialf.inputs.factors import Labels
from partialf.inputs.labels import Names, concatenate_labels, find_labels, generate_unique_labels
from partialf.matrix.terms import Terms
from partialf.options import Options
lazy from partialf.inputs.formula.grammar import Formula
lazy from partialf.inputs.formula.lags import find_lag_calls, has_by_argument


class TermSpecification(NamedTuple):
    """The terms of a call. `covariates` are term indices, and include the absorbed factors."""

    encoder: Encoder
    formula: Formula | None
    intercept: bool
    covariates: Ints
    input_schema: InputSchema


def specify_terms(arguments: Arguments, options: Options) -> TermSpecification:
    """Specify the terms of X, followed by the absorbed factors and the additional inputs."""
    frame = arguments.frame
    intercept = bool(options.intercept)
    formula = None
    term_columns, labels = arguments.get_candidate_columns()
    if arguments.formula is None:
        encoder = build_column_encoder(frame, term_columns, labels, frame.labels, intercept)
        if options.groups is not None:
            encoder = _group_terms(encoder, term_columns, options.groups)
    else:
        formula = Formula(arguments.formula, frame.labels, term_columns.tolist())
        intercept &= formula.has_intercept
        encoder = _build_formula_encoder(formula, frame, intercept)
        _check_lag_groups(formula, arguments, options)
        for variable in encoder.variables:
            if variable.source_code and find_lag_calls(variable.source_code.text):
                _set_time_source(variable, arguments)
        variable_inputs = [j for variable in encoder.variables for j in variable.inputs.values()]
        term_columns = np.union1d(
            encoder.blocks[encoder.blocks >= 0], np.array(variable_inputs, np.int64)
        )
    covariates = NO_INDICES
    if arguments.covariate_names:
        covariates = find_labels(encoder.labels, arguments.covariate_names, "term in covariates")
    first_appended_term = len(encoder.labels)
    if arguments.absorbed_positions:
        encoder = encoder.append_terms(
            _build_absorbed_encoder(arguments.absorbed_positions, frame.labels)
        )
        term_columns = np.union1d(term_columns, arguments.absorbed_positions)
    schema = InputSchema.from_frame(frame, term_columns)
    for additional_frame in arguments.additional_frames:
        reserved_names = encoder.labels
        if encoder.labels is not encoder.input_names and not isinstance(encoder.labels, range):
            column_names = [encoder.input_names[j] for j in term_columns.tolist()]
            reserved_names = concatenate_labels([encoder.labels, column_names])
        labels = generate_unique_labels(
            additional_frame.labels, reserved_names, len(encoder.input_names), not schema.is_array
        )
        schema = schema.append_frame(additional_frame, labels)
        names = concatenate_labels([encoder.input_names, labels])
        if additional_frame not in arguments.absorbed_frames:
            columns = np.arange(len(labels))
            appended_encoder = build_column_encoder(
                additional_frame, columns, labels, names, intercept
            )
        else:
            appended_encoder = _build_absorbed_encoder(
                range(len(encoder.input_names), len(names)), names
            )
        encoder = encoder.append_terms(appended_encoder)
    if first_appended_term < len(encoder.labels):
        covariates = np.append(covariates, np.arange(first_appended_term, len(encoder.labels)))
    encoder.missing = options.missing
    encoder.means = np.zeros(len(encoder.input_names)) if options.missing == "mean" else None
    return TermSpecification(encoder, formula, intercept, covariates, schema)


def _check_lag_groups(formula: Formula, arguments: Arguments, options: Options) -> None:
    """Raise for a `lag` without `by` if the rows are grouped and have no times.

    Evaluating the lag rejects repeated times.
    """
    if arguments.times is not None or not (arguments.groupings or options.absorb is not None):
        return
    option = Option("correlation", type(options.correlation))
    if options.clusters is not None or options.absorb is not None:
        option = Option("absorb" if options.clusters is None else "clusters")
    for variable in formula.expression_variables.values():
        if variable.code and not all(map(has_by_argument, find_lag_calls(variable.code.text))):
            raise ParameterError(
                t"{variable.name} requires by, because {option} groups the rows and the lag could "
                t"cross groups. For a panel, write lag(x, by=unit). For one series, write "
                t"lag(x, by=None), or pass {Option('time')}."
            )


def _set_time_source(variable: Variable, arguments: Arguments) -> None:
    """Record in `variable` the source of new data's times. A time column becomes an input."""
    if arguments.time_position is None:
        variable.time_source = "rows" if arguments.times is None else "index"
    else:
        variable.time_source = "column"
        variable.inputs = variable.inputs | {TIME_INPUT: arguments.time_position}


def _build_absorbed_encoder(inputs: Sequence[int], names: Names) -> Encoder:
    """Build one factor term for each of `inputs`, regardless of its dtype."""
    variables = [Variable(names[j], {"": j}, is_factor=True, is_absorbed=True) for j in inputs]
    products = [Product((variable,), ("full",)) for variable in variables]
    return Encoder(
        names, [names[j] for j in inputs], ~np.arange(len(inputs)), Terms(len(inputs)), products
    )


def build_column_encoder(
    frame: Frame, columns: Ints, labels: Names, names: Names, intercept: bool
) -> Encoder:
    """Build one term for each of the `columns` of `frame`, with the term labels `labels`.

    `names` are the names of all inputs, of which the columns of `frame` are the last.
    """
    first_input = len(names) - len(frame.labels)
    non_numeric_columns = frame.find_converted_columns()
    blocks = columns + first_input if first_input or non_numeric_columns else columns
    encoder = Encoder(names, labels, blocks, Terms(len(columns)))
    if not non_numeric_columns:
        return encoder
    non_numeric_terms = np.flatnonzero(np.isin(columns, non_numeric_columns))
    frame.prefetch_columns(columns[non_numeric_terms].tolist())
    for term in non_numeric_terms.tolist():
        if isinstance(frame.read_column(columns.item(term)), Labels):
            variable = Variable(labels[term], {"": encoder.blocks.item(term)})
            encoder.blocks[term] = ~len(encoder.products)
            encoder.products.append(Product((variable,), ("reduced" if intercept else "full",)))
    return encoder


def _group_terms(encoder: Encoder, columns: Ints, groups: Any) -> Encoder:
    """Merge the terms of `columns` that have the same label in `groups`."""
    terms_by_group: dict[Hashable, list[int]] = {}
    for term, group in enumerate(_parse_groups(encoder, columns, groups)):
        terms_by_group.setdefault(group, []).append(term)
    term_order = to_index_array(term for terms in terms_by_group.values() for term in terms)
    starts = np.cumsum([0, *map(len, terms_by_group.values())])
    return Encoder(
        encoder.input_names,
        list(terms_by_group),
        encoder.blocks[term_order],
        Terms(len(terms_by_group), starts),
        encoder.products,
    )


def _parse_groups(encoder: Encoder, columns: Ints, groups: Any) -> list[Hashable]:
    """Validate the option `groups`, and return the group label of each term of `encoder`."""
    labels = encoder.labels
    if isinstance(groups, str | bytes | Number):
        raise ParameterError(
            t"{Option('groups')} merges columns into terms, so it must be a list with one label "
            t"per column or a mapping from column to label; got {groups!r}. For groups of rows, "
            t"use {Option('clusters')} or {Option('absorb')}."
        )
    if isinstance(groups, Mapping) or set(labels) <= set(getattr(groups, "keys", list)()):
        for label in labels:
            if label not in groups:
                raise ParameterError(
                    t"{Option('groups')} must map every candidate column to a group label, but "
                    t"lacks the column {label!r}. Add that key."
                )
        return [groups[label] for label in labels]
    group_labels: list[Hashable] = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if len(group_labels) == len(encoder.input_names) > len(labels):
        return [group_labels[column] for column in columns]
    if len(group_labels) != len(labels):
        raise ParameterError(
            t"{Option('groups')} has {len(group_labels):,} labels, but X has {len(labels):,} "
            t"columns. Pass one label per column. For groups of rows, use {Option('clusters')} or "
            t"{Option('absorb')}."
        )
    return group_labels


def _build_formula_encoder(formula: Formula, frame: Frame, intercept: bool) -> Encoder:
    """Build the terms of `formula`, coded so that no term's span depends on the selected model.

    A factor uses reduced coding in a term only if the formula also has the term without that
    factor.
    """
    names = frame.labels
    variables = {index: Variable(*fields) for index, fields in formula.expression_variables.items()}
    # Boolean columns are factors in a formula, as in R.
    non_numeric_columns = {*frame.find_boolean_columns(), *frame.find_converted_columns()}
    # The inputs of expressions also become variables, which are read in float64.
    computed_inputs = {*non_numeric_columns, *variables}
    computed_inputs |= {j for variable in variables.values() for j in variable.inputs.values()}
    parents = formula.find_parent_terms()
    frame.prefetch_columns({j for term in formula.terms for j in term} & non_numeric_columns)
    term_sets = {frozenset(term) for term in formula.terms} if parents else set()
    blocks = []
    labels = []
    products: list[Product] = []
    for term in formula.terms:
        if len(term) == 1 and term[0] not in computed_inputs:
            blocks.append(term[0])
            labels.append(names[term[0]])
            continue
        codings = []
        for j in term:
            if j not in variables:
                is_boolean = (
                    j in non_numeric_columns
                    and getattr(frame.read_column(j), "dtype", None) == np.bool_
                )
                variables[j] = Variable(names[j], {"": j}, is_factor=is_boolean)
            is_reduced = frozenset(term) - {j} in term_sets if len(term) > 1 else intercept
            codings.append("reduced" if is_reduced else "full")
        product = Product(tuple(variables[j] for j in term), tuple(codings))
        blocks.append(~len(products))
        products.append(product)
        labels.append(
            ":".join(str(variable.name) for variable in product.variables)
            if len(term) > 1
            else variables[term[0]].name
        )
    term_blocks = Terms(len(blocks), None, parents)
    return Encoder(names, labels, to_index_array(blocks), term_blocks, products)
