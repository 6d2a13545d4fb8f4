"""The execution of a batch of selections.

Models whose single calls would encode the data identically share one `Design`, and their searches
run without labels in `select_models`. Every other model, and every model for which `select_models`
fails, runs as a single call on a separate `Design`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.api.progress import ProgressBar
from partialf.api.search_inputs import build_search_spec
from partialf.api.selection import run_selection
from partialf.api.shared_searches import SharedSearches, get_total_squares
from partialf.arrays import Ints
from partialf.errors import ParameterError, TooFewRowsError
from partialf.inference.criteria import compute_r2
from partialf.inputs.batch import BatchInputs, index_groups
from partialf.inputs.design import Design
from partialf.kernels.search_state import STOP_REASONS
from partialf.runtime.log import logger
from partialf.runtime.pool import ExecutionContext, map_parallel
from partialf.screening.planner import NothingToExplainError
from partialf.search.many import select_models
from partialf.search.members import IndexSets, Members

# The fixed overhead of a single call, in units of the time to compute one column mean.
_SINGLE_CALL_COLUMNS = 5000
# Minimum elements of X per model for concurrent calls. Below this, GIL contention dominates.
_MIN_PARALLEL_ELEMENTS = 2**19
# In a model without terms, rss and tss are computed separately, and differ by rounding error.
_R2_ROUNDING_ERROR = 1e-13


def _classify_error(error: ValueError) -> str:
    """Return the `status` of a model whose single call raised `error`."""
    if isinstance(error.__context__, NothingToExplainError):
        return "constant_response"
    if isinstance(error, TooFewRowsError):
        return "too_few_rows"
    if isinstance(error, ParameterError) and "missing" in error.parameters:
        return "missing_values"
    return "error"


class _BatchProgress:
    """A `ProgressReporter` that accumulates the search counts of successive stages."""

    def __init__(self, bar: ProgressBar, model_count: int) -> None:
        self._bar = bar
        self._model_count = model_count
        self._reported_count = 0
        self.finished_count = 0
        """The number of models that earlier stages have fitted."""
        self.is_updating = False
        """True during an update, and after one in which the user's callback raised."""

    def update(self, completed_count: int, total: int | None, unit: str) -> None:
        # A search that fails is repeated in a later stage, and must not decrease the count.
        if unit == "searches" and self.finished_count + completed_count > self._reported_count:
            self._reported_count = self.finished_count + completed_count
            self.is_updating = True
            self._bar.update(self._reported_count, self._model_count, "models")
            self.is_updating = False

    def close(self, is_successful: bool) -> None:
        """Leave the bar open for the next stage."""


class BatchRunner:
    """Runs the search `search_name` for each model of `inputs`.

    `sources` contains the `ModelSource` of each model, in the order of the batch.
    """

    def __init__(self, inputs: BatchInputs, search_name: str) -> None:
        self._inputs = inputs
        self._search_name = search_name
        model_count = len(inputs.response_labels) * inputs.group_count
        self.sources = np.full(model_count, None, object)
        self._is_pending = np.ones(model_count, np.bool_)
        self._observation_counts = np.zeros(model_count)
        self._term_counts = np.zeros(model_count, np.int64)
        self._r2 = np.full(model_count, np.nan)
        self._stop_reasons = np.full(model_count, "", object)
        self._statuses = np.full(model_count, "ok", object)
        self._bar = ProgressBar("select_many", inputs.options.progress)
        self._progress = _BatchProgress(self._bar, model_count)

    def run_searches(self) -> None:
        """Run all searches. Raise if all fail because of an invalid option or a missing value."""
        threads = self._inputs.options.threads
        element_count = self._inputs.arguments.frame.n_rows * len(self.sources)
        with ExecutionContext(threads, element_count, self._bar):
            if self._can_share_design():
                self._run_shared_stages()
            models = self._is_pending.nonzero()[0].tolist()
            logger.debug("select_many: %d of %d are single calls", len(models), len(self.sources))
            is_parallel = self._inputs.mean_element_count >= _MIN_PARALLEL_ELEMENTS
            with ExecutionContext(threads if is_parallel else 1, 0, self._progress):
                map_parallel(self._run_single_call, models, "searches")
            statuses = self._statuses.tolist()
            if "ok" not in statuses and "error" in statuses:
                raise self.sources[statuses.index("error")]
            if set(statuses) == {"missing_values"}:
                raise self.sources[0]
            # A stage that consists of one task sends no update.
            self._progress.update(len(models), len(models), "searches")

    def build_columns(self) -> dict[str, NDArray[Any]]:
        """Return the columns of `SelectionBatch.table` that follow the keys."""
        counts = self._observation_counts
        return {
            "n_obs": counts if (counts % 1).any() else counts.astype(np.int64),
            "n_terms": self._term_counts,
            "r2": np.where(np.abs(self._r2) < _R2_ROUNDING_ERROR, 0.0, self._r2),
            "stop_reason": self._stop_reasons,
            "status": self._statuses,
        }

    def _can_share_design(self) -> bool:
        """Return whether the options leave the terms and rows independent of each search."""
        options = self._inputs.options
        depends_on_window = options.start is not None or options.missing in ("drop", "level")
        return not (
            options.interactions
            or options.criterion in ("cv", "cp")
            or options.permutations is not None
            or options.correlation is not None
            or (self._inputs.windows is not None and depends_on_window)
        )

    def _can_share_across_groups(self) -> bool:
        """Return whether the options require no state that is estimated from a group's rows."""
        inputs = self._inputs
        return not (
            inputs.has_computed_response
            or inputs.options.missing == "mean"
            or inputs.options.cov == "HAC"
            or inputs.arguments.times is not None
            or inputs.arguments.groupings
        )

    def _should_share_design(self, responses: list[int]) -> bool:
        """Return whether one design for `responses` costs less than a design for each."""
        inputs = self._inputs
        if inputs.windows is None or inputs.options.missing != "mean" or len(responses) < 2:
            return len(responses) > 1
        # A shared design computes the mean of every column, including columns outside the windows.
        window_columns = np.diff(inputs.windows[responses]).sum()
        single_call_cost = window_columns + _SINGLE_CALL_COLUMNS * len(responses)
        return bool(single_call_cost >= len(inputs.arguments.frame.labels))

    def _run_shared_stages(self) -> None:
        """Run the models that share a design: first across groups, then within each group."""
        inputs = self._inputs
        is_grouped = inputs.group_labels is not None
        if is_grouped and self._can_share_across_groups():
            for responses in inputs.partition_responses(None):
                self._run_shared_searches(responses, None)
        is_pending = self._is_pending.reshape(-1, inputs.group_count)
        for index in np.flatnonzero(is_pending.sum(axis=0) > 1).tolist():
            group = index if is_grouped else None
            for partition in inputs.partition_responses(group):
                responses = [response for response in partition if is_pending[response, index]]
                if self._should_share_design(responses):
                    self._run_shared_searches(responses, group)

    def _run_shared_searches(self, responses: list[int], group: int | None) -> None:
        """Run the searches of `responses` in `group`, or in every group if `group` is None.

        A model remains pending if it cannot use the shared design, or if its search fails.
        """
        inputs = self._inputs
        spans_groups = group is None and inputs.group_labels is not None
        response_indices = np.array(responses)
        try:
            design = inputs.build_design(responses, group)
            groups = (
                inputs.find_identical_groups(design) if spans_groups else np.array([group or 0])
            )
            if not len(groups):
                return
            spec = build_search_spec(self._search_name, design)
            members = self._build_members(
                design, response_indices, groups if spans_groups else None
            )
            with design.enter_context(self._progress):
                result = select_models(design.search_problem, spec, members)
        except ValueError as error:
            if self._progress.is_updating:
                raise  # An exception of the callback cancels the call.
            logger.debug("select_many: the models cannot share a design: %s", error)
            return
        models = np.add.outer(response_indices * inputs.group_count, groups).ravel()
        searches = SharedSearches(inputs, design, spec, result, models, spans_groups)
        has_model = result.summaries["has_model"]
        summaries, models = result.summaries[has_model], models[has_model]
        self.sources[models] = searches
        self._is_pending[models] = False
        self._progress.finished_count += len(models)
        self._observation_counts[models] = summaries["n_obs"]
        self._term_counts[models] = summaries["term_count"]
        self._r2[models] = compute_r2(summaries["rss"], get_total_squares(summaries))
        self._stop_reasons[models] = np.array(STOP_REASONS, object)[summaries["stop_reason"]]

    def _build_members(self, design: Design, responses: Ints, groups: Ints | None) -> Members:
        """Return the members of `responses` in each of `groups`, or on all rows of `design`."""
        inputs = self._inputs
        repeat_count = 1 if groups is None else len(groups)
        rows = candidates = None
        if groups is not None:
            rows = inputs.group_rows
            if (selection := design.problem.row_set.selection) is not None:
                rows = index_groups(inputs.group_codes[selection], inputs.group_count)
            member_groups = np.tile(groups, len(responses))
            rows = IndexSets(rows.indices, rows.starts[member_groups], rows.stops[member_groups])
        if inputs.windows is not None:
            starts, stops = inputs.windows[responses].T.repeat(repeat_count, axis=1)
            candidates = IndexSets(np.arange(design.problem.terms.count), starts, stops)
        return Members(np.arange(len(responses)).repeat(repeat_count), rows, candidates)

    def _run_single_call(self, model: int) -> None:
        """Run the search of `model` on a separate design, and record its selection or its error."""
        try:
            design = self._inputs.build_model_design(model)
            self._observation_counts[model] = design.problem.row_set.n_obs
            selection, r2 = run_selection(design, build_search_spec(self._search_name, design))
        except ValueError as error:
            self._statuses[model] = _classify_error(error)
            # The frames of a traceback would retain the model's design.
            error.__context__ = error.__cause__ = None
            self.sources[model] = error.with_traceback(None)
            return
        self.sources[model] = selection
        self._term_counts[model] = len(selection.selected)
        self._r2[model] = r2
        self._stop_reasons[model] = selection.stop_reason
