"""Batches of searches that run inside one kernel per task, and so scale with the thread count.

The kernel supports classical tests of single-column candidates. `run_searches` runs every other
search, and any member that the kernel does not finish.
"""

from copy import replace
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import NO_INDICES, Flags, Floats, Ints
from partialf.inference.criteria import Criteria
from partialf.kernels.batch_search import (
    NOT_STARTED,
    BatchPlan,
    BatchWorkspace,
    advance_members,
    get_buffer_sizes,
)
from partialf.kernels.search_state import CROSS_PRODUCTS, STATE_DTYPE, STEP_DTYPE
from partialf.runtime.log import logger
from partialf.runtime.pool import map_parallel, report_progress, split_range
from partialf.runtime.sizes import TASKS_PER_PASS
from partialf.search.batch import SearchSpec
from partialf.search.batch_data import (
    CALIBRATION_COST,
    BatchDataProvider,
    get_variance_sample,
    justifies_compilation,
    split_tasks,
    supports_calibration,
    supports_kernels,
    to_ranges,
)
from partialf.search.members import SUMMARY_DTYPE, BatchResult, IndexSets, Members, merge_results
from partialf.search.problem import SearchProblem
from partialf.search.rules import RuleFactory
from partialf.search.strategies import (
    NO_SHARED_COLUMNS,
    Strategy,
    build_shared_columns,
    estimate_model_cost,
    estimate_product_costs,
    estimate_separate_cost,
    multiply_directions,
)
from partialf.sources.rows import MAX_SAMPLE_ROWS

# The assumed step count of a search that is likely to stop by its rule before `max_terms`.
_TYPICAL_STEPS = 8
# The maximum terms added in the kernel. A longer search is repeated by `run_searches`.
_MAX_ADDED_TERMS = 128
# The cost of copying a member's submatrix, in matrix-vector products with that submatrix.
_COPY_COST = 3
# The memory limit of the searches that advance in lockstep, in float64 elements.
_MAX_LOCKSTEP_ELEMENTS = 2**25
# The minimum responses per task at which BLAS multiplies them with X at peak throughput.
_MIN_GRAM_TASK_MEMBERS = 64
_MAX_GRAM_TASK_MEMBERS = 256

type MemberResults = list[tuple[Ints, BatchResult]]


def run_compiled_searches(
    problem: SearchProblem, spec: SearchSpec, members: Members, is_split: bool = False
) -> BatchResult:
    """Run `spec` for each of `members` that the kernel supports. Other members have no model.

    If `is_split`, the rows are training rows of the call: all members use the call's sample for
    the variance test, and no step needs a robust test. Otherwise each member equals a single call.
    """
    if is_split and not spec.rule.is_robust:
        problem = problem._replace(error_model=replace(problem.error_model, sandwich=None))
    results: MemberResults = []
    member_count = len(members.responses)
    if (
        member_count
        and justifies_compilation(member_count)
        and _is_supported(problem, spec, is_split)
    ):
        results = _CompiledBatch(problem, spec, members, is_split).run_members()
    return merge_results(member_count, results)


def _is_supported(problem: SearchProblem, spec: SearchSpec, is_split: bool) -> bool:
    """Return whether the kernel implements the terms, the rule and the batch's error model."""
    data = problem.data
    # A split can have a separate encoding, and a fraction of each row's frequency.
    has_split_data = is_split and (
        problem.encodes_each_split or data.row_set.frequencies is not None
    )
    rule = spec.rule
    return (
        not (has_split_data or spec.operands or len(spec.absorbed_terms))
        and rule.permutations is None
        and rule.criterion != "cp"
        and problem.error_model.sandwich is None
        and supports_kernels(data)
        and (not rule.is_calibrated or supports_calibration(data, problem.error_model))
    )


class _CompiledBatch:
    """The plan of one batch, and the tasks that execute it."""

    def __init__(
        self, problem: SearchProblem, spec: SearchSpec, members: Members, is_split: bool
    ) -> None:
        self._problem = problem
        self._data = data = problem.data
        self._spec = spec
        self._members = members
        self._is_split = is_split
        member_count = len(members.responses)
        self._rows = members.rows or IndexSets.repeat_range(data.row_set.size, member_count)
        candidates = members.candidates or IndexSets.repeat_range(data.terms.count, member_count)
        self._columns = candidates._replace(indices=data.terms.starts[candidates.indices])
        is_candidate = np.ones(data.terms.count, np.bool_)
        is_candidate[data.covariates] = False
        cumulative_counts = np.append(0, is_candidate[candidates.indices].cumsum())
        self._candidate_counts = (
            cumulative_counts[candidates.stops] - cumulative_counts[candidates.starts]
        )
        self._covariate_columns = data.terms.get_columns(data.covariates)
        self._column_counts = self._candidate_counts + len(self._covariate_columns)
        initial_counts = np.minimum(len(spec.initial_terms), self._candidate_counts)
        self._initial_ranks = len(self._covariate_columns) + initial_counts

    def run_members(self) -> MemberResults:
        """Choose the strategy, and run the members that are slower as separate searches."""
        strategy, costs = self._choose_strategy()
        separate_costs = estimate_separate_cost(self._rows.sizes, self._column_counts)
        members = np.flatnonzero(self._mark_supported_members() & (costs <= separate_costs))
        logger.debug(
            "plan: %d of %d searches are compiled; %s", len(members), len(costs), strategy.value
        )
        if not len(members):
            return []
        self._strategy = strategy
        self._plan = self._build_plan()
        self._reader = BatchDataProvider(self._data, gathers_rows=self._members.rows is not None)
        self._shared = NO_SHARED_COLUMNS
        if strategy is not Strategy.COPIES:
            self._shared = build_shared_columns(replace(self._data, X=self._reader.X), strategy)
        if strategy is Strategy.LOCKSTEP:
            return self._run_lockstep_blocks(members)
        if strategy is Strategy.GRAM:
            task_size = len(members) // TASKS_PER_PASS + 1
            task_size = min(max(task_size, _MIN_GRAM_TASK_MEMBERS), _MAX_GRAM_TASK_MEMBERS)
            tasks = [members[task] for task in split_range(len(members), task_size)]
        else:
            calibration_cost = _TYPICAL_STEPS * CALIBRATION_COST * self._spec.rule.is_calibrated
            tasks = [members[task] for task in split_tasks(costs[members] + calibration_cost)]
        return map_parallel(self._run_task, tasks, "searches", list(map(len, tasks)))

    def _choose_strategy(self) -> tuple[Strategy, Floats]:
        """Return the cheapest strategy, and the estimated cost of each member under it."""
        spec = self._spec
        row_counts = self._rows.sizes
        column_counts = self._column_counts
        step_count = 0.0
        if spec.direction != "backward":
            step_count = min(spec.max_terms, max(_TYPICAL_STEPS, spec.min_terms))
            if spec.rule.p_enter == 1 or spec.rule.f_enter == 0:
                step_count = spec.max_terms
        step_counts = np.minimum(step_count, np.minimum(self._candidate_counts, row_counts))
        costs = estimate_model_cost(row_counts, column_counts, self._initial_ranks, step_counts)
        if self._members.rows is None and self._members.candidates is None:
            shape = row_counts.item(0), column_counts.item(0)
            if product_costs := estimate_product_costs(*shape, step_counts.item(0), len(costs)):
                if spec.direction == "backward":  # A backward search computes no products.
                    return Strategy.DIRECT, costs
                strategy = min(product_costs, key=product_costs.__getitem__)
                return strategy, costs + product_costs[strategy]
        product_counts = step_counts + self._initial_ranks * (step_count > 0) + _COPY_COST
        return Strategy.COPIES, costs + product_counts * row_counts * column_counts

    def _mark_supported_members(self) -> Flags:
        """Return a mask of the members that the kernel supports. Many other members are invalid."""
        spec = self._spec
        row_counts = self._rows.sizes
        is_supported = (row_counts > 2) & (self._candidate_counts >= max(spec.min_terms, 1))
        if spec.rule.criterion not in (None, "ebic") and spec.max_terms == inf:
            is_supported &= self._column_counts + 1 < row_counts
        frequencies = self._data.row_set.frequencies
        if frequencies is not None and frequencies.min() < 1:  # The row count exceeds the df.
            is_supported[:] = False
        if spec.rule.is_calibrated and self._members.rows is not None and not self._is_split:
            is_supported &= row_counts <= MAX_SAMPLE_ROWS
        return is_supported

    def _build_plan(self) -> BatchPlan:
        """Resolve the rule for each number of candidates, and return the kernel's argument."""
        data = self._data
        spec = self._spec
        error_model = self._problem.error_model
        counts, count_indices = np.unique(self._candidate_counts, return_inverse=True)
        rules = [
            RuleFactory(spec.rule, data, error_model, Criteria(0, 0, count)).build_rule(0)
            for count in counts.tolist()
        ]
        thresholds = np.array(
            [(rule.entry_threshold, rule.removal_threshold, limit) for rule, limit in rules], float
        )
        sample_positions, sample_columns = NO_INDICES, np.empty((0, 0))
        if spec.rule.is_calibrated and (self._is_split or self._members.rows is None):
            sample_positions, sample_columns = get_variance_sample(data, error_model)
            if self._members.candidates is not None and not self._is_split:
                sample_columns = sample_columns[:0]
        elif spec.rule.is_calibrated:
            sample_positions = np.zeros(data.row_set.size, np.int64)
        is_term_start = np.zeros(data.X.column_count, np.bool_)
        is_term_start[data.terms.starts[:-1]] = True
        return BatchPlan(
            np.array(self._members.responses, np.int64),
            to_ranges(self._rows),
            to_ranges(self._columns),
            thresholds[count_indices],
            self._candidate_counts.astype(np.float64),
            rules[0][0].kind,
            spec.direction != "backward",
            spec.direction != "forward",
            int(spec.min_terms),
            int(min(spec.max_terms, 2**62)),
            np.append(self._covariate_columns, data.terms.starts[spec.initial_terms]),
            np.sort(self._covariate_columns),
            self._strategy is Strategy.LOCKSTEP,
            is_term_start,
            sample_positions,
            sample_columns,
        )

    def _measure_members(self, members: Ints) -> tuple[int, int, int]:
        """Return the largest row count, column count and QR capacity that `members` need."""
        row_count = int((self._rows.stops[members] - self._rows.starts[members]).max())
        column_count = int(self._column_counts[members].max())
        max_rank = int(self._initial_ranks[members].max())
        if self._spec.direction != "backward":
            max_rank += int(min(self._spec.max_terms, _MAX_ADDED_TERMS, row_count))
        # The intercept and the workspace of a recheck need three more rows.
        return row_count, column_count, min(max_rank, column_count) + 3

    def _allocate_workspace(self, members: Ints) -> BatchWorkspace:
        row_count, column_count, capacity = self._measure_members(members)
        buffer_size, scratch_size = get_buffer_sizes(
            row_count, column_count, capacity, self._strategy is Strategy.COPIES
        )
        member_count = len(members)
        is_lockstep = self._strategy is Strategy.LOCKSTEP
        step_capacity = capacity * (3 if self._spec.direction == "stepwise" else 1)
        return BatchWorkspace(
            members,
            np.full(member_count, NOT_STARTED),
            np.zeros(member_count, STATE_DTYPE),
            np.empty((member_count if is_lockstep else 1, buffer_size)),
            np.empty(scratch_size),
            np.empty((member_count if is_lockstep else 0, row_count)),
            np.zeros(member_count, SUMMARY_DTYPE),
            np.zeros((member_count, step_capacity), STEP_DTYPE),
            np.empty((member_count, capacity), np.int64),
        )

    def _run_task(self, members: Ints) -> tuple[Ints, BatchResult]:
        """Run `members` to completion in one kernel call."""
        workspace = self._allocate_workspace(members)
        batch_data = self._reader.data
        products = np.empty((0, 0))
        if self._strategy is Strategy.GRAM:
            responses = self._data.y[self._plan.responses[members]]
            row_set = self._data.row_set
            row_set.whiten_columns(responses, row_set.get_shifts(responses))
            products = responses @ self._shared.coordinates
        elif self._strategy is Strategy.COPIES:
            batch_data, _owner = self._reader.read_data(
                self._members.rows and self._rows.select_members(members),
                self._columns.select_members(members),
                self._covariate_columns,
            )
        advance_members(batch_data, self._plan, self._shared, workspace, products)
        return self._collect_results(workspace)

    def _run_lockstep_blocks(self, members: Ints) -> MemberResults:
        """Run `members` in lockstep, in blocks whose size is limited by their memory."""
        row_count, column_count, capacity = self._measure_members(members)
        member_size = get_buffer_sizes(row_count, column_count, capacity, False)[0] + column_count
        results = []
        for block in split_range(len(members), _MAX_LOCKSTEP_ELEMENTS // member_size):
            results += self._run_lockstep(members[block])
            report_progress(block.stop, len(members), "searches")
        return results

    def _run_lockstep(self, members: Ints) -> MemberResults:
        """Alternate between advancing all `members` and one product with their directions."""
        coordinates = self._shared.coordinates
        tasks = split_range(len(members), -(-len(members) // TASKS_PER_PASS))
        workspaces = [self._allocate_workspace(members[task]) for task in tasks]
        products = np.empty((len(members), coordinates.shape[1]))
        offsets = np.zeros(len(tasks) + 1, np.int64)

        def advance_task(index: int) -> Floats:
            workspace = workspaces[index]
            task_products = products[offsets[index] : offsets[index + 1]]
            advance_members(self._reader.data, self._plan, self._shared, workspace, task_products)
            return workspace.directions[workspace.requests == CROSS_PRODUCTS]

        while True:
            directions = map_parallel(advance_task, range(len(tasks)))
            offsets[1:] = np.cumsum([len(task_directions) for task_directions in directions])
            if not offsets[-1]:
                return list(map(self._collect_results, workspaces))
            multiply_directions(np.concatenate(directions), coordinates, products[: offsets[-1]])

    def _collect_results(self, workspace: BatchWorkspace) -> tuple[Ints, BatchResult]:
        """Return the members of `workspace` and their results, with terms in place of columns."""
        summaries = workspace.summaries
        summaries[~summaries["has_model"]] = 0
        column_terms = self._data.terms.column_terms
        steps = _take_prefixes(workspace.steps, summaries["step_count"])
        steps["term"] = column_terms[steps["term"]]
        terms = column_terms[_take_prefixes(workspace.columns, summaries["term_count"])]
        return workspace.members, BatchResult(summaries, steps, terms)


def _take_prefixes(matrix: NDArray[Any], lengths: Ints) -> NDArray[Any]:
    """Return the concatenation of the first ``lengths[i]`` elements of each row i of `matrix`."""
    return matrix.take(np.flatnonzero(np.arange(matrix.shape[1]) < lengths[:, None]))
