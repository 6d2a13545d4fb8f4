"""Encoding for an existing fit: the columns of `Fit.add`, and contrasts for type 3 tests."""

from copy import replace
from typing import Any

import numpy as np

from partialf.arrays import to_index_array
from partialf.errors import Option, ParameterError
from partialf.inference.solution import Solution
from partialf.inputs.containers.detection import create_additional_frame
from partialf.inputs.containers.frames import ArrayFrame, InputColumns, check_aligned
from partialf.inputs.encoding.call import CallMetadata
from partialf.inputs.encoding.terms import build_column_encoder
from partialf.inputs.labels import concatenate_labels, generate_unique_labels
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix, concatenate_blocks, concatenate_matrices
from partialf.matrix.terms import Terms


def encode_added_columns(
    columns: Any, call: CallMetadata, members: list[int]
) -> tuple[DesignMatrix, Terms, CallMetadata]:
    """Encode the data `columns` on the training rows of a fit of the terms `members`.

    Return the new columns, their terms, and a copy of `call` that includes them.
    """
    _check_is_data(columns, call.input_row_count)
    fitted_encoder = call.encoder
    row_set = call.row_set
    frame = create_additional_frame(columns, "columns", call.input_schema.na_values)
    if not frame.labels:
        raise ValueError("columns must have at least one column; got 0. Pass the data to add.")
    # The fit does not retain its input frames, so a placeholder supplies their shape and labels.
    placeholder = ArrayFrame(
        np.broadcast_to(0.0, (call.input_row_count, len(fitted_encoder.input_names))), "the fit"
    )
    placeholder.index = call.row_index
    row_index = check_aligned({"the fit's input": placeholder, "columns": frame})

    reserved_names = [
        *(fitted_encoder.labels[term] for term in members),
        *(fitted_encoder.input_names[index] for index in fitted_encoder.get_input_indices(members)),
    ]
    names = generate_unique_labels(
        frame.labels,
        reserved_names,
        len(fitted_encoder.input_names),
        not call.input_schema.is_array,
    )
    all_names = concatenate_labels([fitted_encoder.input_names, names])
    encoder = replace(
        build_column_encoder(frame, np.arange(len(names)), names, all_names, row_set.is_centred),
        missing=fitted_encoder.missing,
        means=None if fitted_encoder.means is None else np.zeros(len(all_names)),
    )
    inputs = InputColumns([placeholder, frame])
    numeric_matrix = encoder.select_numeric_inputs(inputs, row_set)
    values = encoder.evaluate_variables(inputs, row_set)
    missing_values = encoder.find_missing_values(
        numeric_matrix, values, None, encoder.missing != "level"
    )
    if missing_values.counts and encoder.missing != "mean":
        raise ParameterError(
            t"columns must be complete on the training rows, but has missing values (NaN or null) "
            t"in {missing_values.format_column_counts()}. Fit the larger model with "
            t"{Option('missing', 'drop')}, "
            t"and then call drop on that fit."
        )
    encoder.fit(numeric_matrix, values)
    X = encoder.build_matrix(numeric_matrix, encoder.encode_factors(values, row_set))
    extended_call = call._replace(
        encoder=fitted_encoder.append_terms(encoder),
        input_schema=call.input_schema.append_frame(frame, names),
        row_index=row_index,
    )
    return X, encoder.terms, extended_call


def _check_is_data(columns: Any, row_count: int) -> None:
    """Reject column names. A list with one string per row is data, namely a factor."""
    items = [columns] if isinstance(columns, str) else columns
    if isinstance(items, list) and items and isinstance(items[0], str) and len(items) != row_count:
        raise ValueError(
            f"columns must be data, not names; got {columns!r}. Pass table[{columns!r}]."
        )


def refit_with_sum_contrasts(
    call: CallMetadata, members: list[int], solution: Solution
) -> Solution | None:
    """Refit `solution` with sum-to-zero contrasts, or None if no test depends on the coding.

    `members` contains the encoder's index of each term of `solution`.
    """
    encoder = call.encoder
    problem = solution.problem.untransformed or solution.problem
    if not call.interaction_values or not problem.terms.select_terms(solution.term_indices).parents:
        return None
    solution.verify_problem()
    matrices: list[DesignMatrix] = []
    for member, term in zip(members, solution.model.term_indices, strict=True):
        block = encoder.blocks.item(member)
        product = encoder.products[~block] if block < 0 else None
        if product and product.variables[0] in call.interaction_values:
            codings = tuple("sum" if coding == "reduced" else coding for coding in product.codings)
            values = product._replace(codings=codings).compute_columns(call.interaction_values)
            matrix = concatenate_blocks([values], problem.row_set, epsilons=[product.epsilon])
        else:
            matrix = problem.X.select_columns(problem.terms.get_columns(to_index_array([term])))
        matrices.append(matrix)
    terms = Terms(len(members), np.cumsum([0, *(matrix.column_count for matrix in matrices)]))
    recoded_problem = Problem(concatenate_matrices(matrices), problem.y, problem.y_epsilon, terms)
    transform = solution.problem.transform
    return Solution(
        recoded_problem.transform_rows(transform).copy_terms() if transform else recoded_problem
    )
