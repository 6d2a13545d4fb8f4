"""The kernel that drives `run_search` for a range of members without holding the GIL.

The kernel handles the loop's requests in compiled code. A member with an unsupported request (a
larger model, aliased columns, invalid data) has ``has_model`` False, and the caller runs it
separately. Floating-point arrays are float64 in C order.
"""

from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.batch_requests import (
    SharedColumns,
    multiply_through_gram,
    recheck_additions,
    sample_member_columns,
)
from partialf.kernels.batch_state import (
    CONSTANT_PRODUCTS,
    SQUARES,
    TOLERANCES,
    BatchData,
    IndexRanges,
    MemberRows,
    ModelArrays,
    fill_flags,
    get_model_size,
    initialize_model,
    load_columns,
    load_rows,
    view_matrix,
    view_model,
    view_scores,
)
from partialf.kernels.model import (
    ALIASED_COUNT,
    RANK,
    TERM_COUNT,
    ColumnArrays,
    add_term,
    copy_column,
    get_rss,
    spans_constant,
)
from partialf.kernels.move_calibration import (
    VarianceSample,
    calibrate_addition,
    calibrate_drop,
    estimate_variance_ratio,
    select_variance_sample,
)
from partialf.kernels.qr_updates import compute_rounding_error
from partialf.kernels.rules import Rule
from partialf.kernels.scores import ColumnGroups, ColumnSums
from partialf.kernels.search import run_search
from partialf.kernels.search_state import (
    CALIBRATE,
    CROSS_PRODUCTS,
    PAUSE,
    TEST_ADDS,
    CandidateArrays,
    SearchLimits,
    TermMasks,
)
from partialf.kernels.vectors import fill_vector, scale_vector
from partialf.runtime.jit import allocating_helper, allocating_kernel, helper

NOT_STARTED = -1
"""The initial value of `BatchWorkspace.requests`."""

_UNLIMITED = 2**62


class BatchPlan(NamedTuple):
    """The searches of a batch. Column indices refer to `BatchData`."""

    responses: Ints
    """The response index of each member, of shape (members,)."""
    rows: IndexRanges
    candidates: IndexRanges
    """The ascending candidate columns of each member, which are merged with the covariates."""
    thresholds: Floats
    """The entry, removal and calibration thresholds (members, 3) for `Rule` and `SearchLimits`."""
    candidate_counts: Floats
    """The candidate count of each member's `Rule`, of shape (members,)."""
    rule_kind: int
    allows_additions: bool
    allows_drops: bool
    min_terms: int
    max_terms: int
    initial_columns: Ints
    """The covariates, followed by the other columns of the initial model."""
    sorted_covariates: Ints
    is_lockstep: bool
    """Whether the caller completes the CROSS_PRODUCTS requests, for all members at once."""
    is_term_start: Flags
    """A mask (columns,) of the first column of each term of the call."""
    sample_positions: Ints
    """See `select_variance_sample`."""
    sample_columns: Floats
    """See `select_variance_sample`. If it is empty, columns are sampled per member."""


class BatchWorkspace(NamedTuple):
    """The state and the results of one task's `members`. Row i refers to ``members[i]``."""

    members: Ints
    requests: Ints
    """The last code of `run_search`, or NOT_STARTED."""
    states: Any
    """STATE_DTYPE records, initially zero."""
    buffers: Floats
    """The models: one row per member in lockstep, and otherwise one row that is reused."""
    scratch: Floats
    """The arrays that need not persist across a CROSS_PRODUCTS request."""
    directions: Floats
    """The vector of each CROSS_PRODUCTS request in lockstep, of shape (members, rows)."""
    summaries: Any
    """Records of `search.members.SUMMARY_DTYPE`, initially zero."""
    steps: Any
    """STEP_DTYPE records (members, step capacity), whose terms are columns of `BatchData`."""
    columns: Ints
    """The selected columns in order of entry, of shape (members, QR capacity)."""


def get_buffer_sizes(
    row_count: int, column_count: int, capacity: int, copies_columns: bool
) -> tuple[int, int]:
    """Return the row length of `BatchWorkspace.buffers` and the length of its `scratch`."""
    buffer_size = get_model_size(row_count, column_count, capacity) + 4 * column_count
    copy_size = (row_count + 4) * column_count if copies_columns else 0
    return buffer_size, 14 * column_count + 2 * row_count + copy_size


@allocating_helper
def _merge_columns(candidates: Ints, covariates: Ints) -> Ints:
    """Return the union of two ascending arrays."""
    columns = np.empty(len(candidates) + len(covariates), np.int64)
    count = covariate_index = 0
    for index in range(len(candidates) + 1):
        candidate = candidates[index] if index < len(candidates) else _UNLIMITED
        while covariate_index < len(covariates) and covariates[covariate_index] <= candidate:
            columns[count] = covariates[covariate_index]
            count += covariates[covariate_index] < candidate
            covariate_index += 1
        if index < len(candidates):
            columns[count] = candidate
            count += 1
    return columns[:count]


@helper
def _find_position(columns: Ints, column: int) -> int:
    """Return the index of `column` in the ascending `columns`, or −1 if it is absent."""
    low = 0
    high = len(columns)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if columns[middle] < column else (low, middle)
    return low if low < len(columns) and columns[low] == column else -1


@helper
def _start_search(
    plan: BatchPlan,
    shared: SharedColumns,
    model: ModelArrays,
    column_data: tuple[Ints, ColumnArrays, Floats],
    sums: ColumnSums,
    masks: TermMasks,
    state: Any,
) -> bool:
    """Add the initial columns to `model`, and initialise `sums`, `masks` and `state`.

    `column_data` is the member's columns of X, their arrays and their statistics. Returns False if
    the covariates are aliased.
    """
    qr, responses, model_terms = model
    member_columns, columns, statistics = column_data
    fill_flags(True, masks.selectable)
    fill_flags(False, masks.in_model)
    covariate_count = len(plan.sorted_covariates)
    base_rank = model_terms.counts[RANK] + covariate_count
    for index in range(len(plan.initial_columns)):
        term = _find_position(member_columns, plan.initial_columns[index])
        if term >= 0:
            add_term(qr, responses, model_terms, columns, term)
            masks.in_model[term] = True
            masks.selectable[term] = index >= covariate_count
        if index < covariate_count and model_terms.counts[ALIASED_COUNT]:
            return False
    if len(shared.coordinates):
        applied_rank = base_rank
        scale_vector(1.0, shared.residual_squared_norms, sums.residual_squared_norms)
    else:
        applied_rank = base_rank - covariate_count
        for j in range(len(member_columns)):
            constant_square = applied_rank * statistics[CONSTANT_PRODUCTS, j] ** 2
            sums.residual_squared_norms[j] = statistics[SQUARES, j] - constant_square
    for j in range(len(member_columns)):
        sums.reference_squared_norms[j] = sums.squared_norms[j]
        sums.aliased[j] = sums.squared_norms[j] == 0
    state["applied_rank"] = applied_rank
    state["has_all_axes"] = True
    state["recompute_rss_threshold"] = inf
    state["relative_error"] = compute_rounding_error(
        qr.inverse_factor, qr.tolerances, 0, applied_rank
    )
    return True


@helper
def _store_result(
    plan: BatchPlan,
    rows: MemberRows,
    model: ModelArrays,
    column_data: tuple[Ints, ColumnArrays, Floats],
    workspace: BatchWorkspace,
    index: int,
    is_centred: bool,
) -> None:
    """Write the final `model`, of full rank, to row `index` of the results in `workspace`."""
    qr, responses, model_terms = model
    member_columns, columns, _ = column_data
    rank = model_terms.counts[RANK]
    covariate_count = len(plan.sorted_covariates)
    terms = model_terms.terms[covariate_count : model_terms.counts[TERM_COUNT]]
    for position in range(len(terms)):
        workspace.columns[index, position] = member_columns[terms[position]]
    step_count = workspace.states[index]["step_count"]
    for step_index in range(step_count):
        step = workspace.steps[index, step_index]
        step["term"] = member_columns[step["term"]]
    summary = workspace.summaries[index]
    summary["has_model"] = True
    summary["step_count"] = step_count
    summary["term_count"] = len(terms)
    summary["candidate_count"] = len(member_columns) - covariate_count
    summary["n_obs"] = rows.n_obs
    summary["log_precision"] = rows.log_precision
    summary["rss"] = get_rss(responses)
    summary["has_constant"] = is_centred or spans_constant(
        qr, model_terms, columns, qr.inverse_factor[rank]
    )


@allocating_helper
def _advance_member(
    data: BatchData,
    plan: BatchPlan,
    shared: SharedColumns,
    workspace: BatchWorkspace,
    index: int,
    products: Floats,
) -> int:
    """Run ``workspace.members[index]`` until it stops or has a request that it cannot complete.

    Returns the last code of `run_search`, or PAUSE if the caller must run the member separately.
    """
    member = workspace.members[index]
    state = workspace.states[index]
    summary = workspace.summaries[index]
    rows = load_rows(data, plan.rows.indices[plan.rows.starts[member] : plan.rows.stops[member]])
    candidate_range = plan.candidates.starts[member], plan.candidates.stops[member]
    member_columns = plan.candidates.indices[candidate_range[0] : candidate_range[1]]
    if len(plan.sorted_covariates):
        member_columns = _merge_columns(member_columns, plan.sorted_covariates)
    row_count = len(rows.indices)
    column_count = len(member_columns)
    capacity = workspace.columns.shape[1]

    # Create the views of the member's arrays.
    buffer = workspace.buffers[index if plan.is_lockstep else 0]
    model, buffer = view_model(buffer, row_count, column_count, capacity)
    qr, responses, model_terms = model
    persistent, buffer = view_matrix(buffer, 4, column_count)
    transient, scratch = view_matrix(workspace.scratch, 14, column_count)
    vectors, scratch = view_matrix(scratch, 2, row_count)
    coordinates = shared.coordinates
    statistics = shared.statistics
    if not len(coordinates):
        coordinates, scratch = view_matrix(scratch, row_count, column_count)
        statistics, scratch = view_matrix(scratch, 4, column_count)
        if not load_columns(data, rows, member_columns, coordinates, statistics):
            return PAUSE
    flags = persistent[3].view(np.bool_).reshape(8, column_count)
    starts = np.arange(column_count + 1)
    no_indices = starts[:0]
    no_values = transient[0, :0]
    tolerances = statistics[TOLERANCES]
    columns = ColumnArrays(coordinates, rows.unit_constant, tolerances, starts, starts)
    column_data = member_columns, columns, statistics
    sums = ColumnSums(statistics[SQUARES], persistent[0], persistent[1], tolerances, flags[0])
    groups = ColumnGroups(no_indices, no_indices, no_indices, no_indices, no_indices, no_values)
    entry_threshold, removal_threshold, calibration_threshold = plan.thresholds[member]
    max_f_statistics = transient[13] if calibration_threshold > -inf else no_values
    no_edges = no_indices.reshape(0, 2)
    masks = TermMasks(
        flags[1], flags[2], flags[3], no_indices, no_edges, max_f_statistics, no_values
    )
    candidates = CandidateArrays(
        sums,
        groups,
        vectors[:0],
        persistent[2:3],
        flags[4],
        vectors[:1],
        workspace.directions[index] if plan.is_lockstep else vectors[1],
        products if plan.is_lockstep else transient[12:13],
    )
    add_scores = view_scores(transient)
    drop_scores = view_scores(transient[6:])
    rule = Rule(
        plan.rule_kind,
        entry_threshold,
        removal_threshold,
        rows.n_obs,
        rows.log_precision,
        plan.candidate_counts[member],
        nan,
        0.0,
    )
    limits = SearchLimits(
        plan.allows_additions,
        plan.allows_drops,
        len(plan.sorted_covariates),
        plan.min_terms,
        plan.max_terms,
        calibration_threshold,
        data.is_centred,
        rows.n_obs,
        0 if plan.is_lockstep or len(shared.gram) else _UNLIMITED,
        _UNLIMITED,
    )

    fill_vector(nan, max_f_statistics)
    if workspace.requests[index] == NOT_STARTED:
        mean, squares = initialize_model(data, rows, plan.responses[member], model)
        summary["tss_about_mean"] = squares
        summary["tss_about_zero"] = squares + (mean * rows.constant_norm) ** 2
        fill_flags(True, candidates.spanned)
        fill_vector(0.0, candidates.cross_products[0])
        if not (squares and _start_search(plan, shared, model, column_data, sums, masks, state)):
            return PAUSE
        if model_terms.counts[RANK] >= rows.n_obs:
            return PAUSE
    else:
        state["has_cross_products"] = True

    sample = VarianceSample(no_indices, vectors[:0], no_indices)
    variance_ratio = 1.0
    variance_step = -1  # The step at which `variance_ratio` was estimated.
    while True:
        request = run_search(
            qr,
            responses,
            model_terms,
            columns,
            candidates,
            masks,
            add_scores,
            drop_scores,
            rule,
            limits,
            workspace.steps[index],
            state,
        )
        rank = model_terms.counts[RANK]
        has_full_rank = model_terms.counts[ALIASED_COUNT] == 0
        if request == CROSS_PRODUCTS and not plan.is_lockstep:
            multiply_through_gram(shared, model, candidates, products[0], state)
            state["has_cross_products"] = True
        elif request == TEST_ADDS and rank + 2 <= capacity:
            recheck_additions(model, columns, sums, masks.eligible, add_scores)
        elif request == CALIBRATE and has_full_rank and get_rss(responses):
            if variance_step < 0:
                sample = select_variance_sample(
                    rows.indices, plan.sample_positions, plan.sample_columns
                )
                if not len(plan.sample_columns):
                    sample = sample_member_columns(
                        coordinates, member_columns, plan.is_term_start, sample
                    )
            if variance_step != state["step_count"]:
                variance_step = state["step_count"]
                variance_ratio = estimate_variance_ratio(qr.Q[:rank], responses.residuals, sample)
            term = state["term"]
            if masks.in_model[term]:
                limit = calibrate_drop(model, model_terms.positions[term], variance_ratio, sample)
            else:
                copy_column(columns, term, model_terms.workspace)
                rss_change = add_scores.effect[0, term] ** 2
                limit = calibrate_addition(model, model_terms.workspace, rss_change, variance_ratio)
            if not limit >= 0:  # The loop would repeat the request for a NaN limit.
                return PAUSE
            max_f_statistics[term] = limit
            summary["has_unequal_variances"] |= sample.rejection_count[0] > 0
        else:
            if request < PAUSE and has_full_rank:
                summary["stop_reason"] = request
                _store_result(plan, rows, model, column_data, workspace, index, data.is_centred)
            return request


@allocating_kernel
def advance_members(
    data: BatchData,
    plan: BatchPlan,
    shared: SharedColumns,
    workspace: BatchWorkspace,
    products: Floats,
) -> None:
    """Run the members of `workspace` that have not started or that wait for cross products.

    Each such member has one row of `products` (members, columns), in order. In lockstep, that row
    contains the products with the member's direction. With a Gram matrix, the row contains the
    products with the member's whitened response. Otherwise `products` has no rows. Updates
    `workspace` in place.
    """
    product_row = 0
    for index in range(len(workspace.members)):
        if workspace.requests[index] == NOT_STARTED or workspace.requests[index] == CROSS_PRODUCTS:
            member_products = products[product_row : product_row + 1]
            workspace.requests[index] = _advance_member(
                data, plan, shared, workspace, index, member_products
            )
            product_row += 1
