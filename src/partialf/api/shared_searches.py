"""The labelled results of searches that ran together on one design."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np

from partialf.api.selection import describe_rule
from partialf.arrays import Ints
from partialf.inference.criteria import Criteria
from partialf.inputs.batch import BatchInputs, index_groups, select_responses
from partialf.inputs.design import Design
from partialf.kernels.search_state import STOP_REASONS
from partialf.results.batch_predictor import KeyedTable
from partialf.results.selected_data import SelectedData
from partialf.results.selection import Selection
from partialf.results.steps import ModelScorer, build_step_table
from partialf.search.batch import SearchSpec
from partialf.search.loop import SearchPath
from partialf.search.members import BatchResult
from partialf.search.rules import RuleFactory

# The final fit and the search agree to rounding error. A difference in rss above this fraction of
# the total sum of squares indicates that the data has changed.
_MAX_RSS_DIFFERENCE = 1e-5


def get_total_squares(summaries: Any) -> Any:
    """Return the total sum of squares of the final model of each record in `summaries`."""
    return np.where(
        summaries["has_constant"], summaries["tss_about_mean"], summaries["tss_about_zero"]
    )


def _build_criteria(summary: Any) -> Criteria:
    n_obs = float(summary["n_obs"])
    return Criteria(
        int(n_obs) if n_obs.is_integer() else n_obs,
        float(summary["log_precision"]),
        int(summary["candidate_count"]),
    )


class SharedSearches:
    """The `result` of the search `spec` on `design`, as `DeferredSelections`.

    `models` contains the ascending index in the batch of each member of `result`. If
    `spans_groups`, `design` has the rows of all groups.
    """

    def __init__(
        self,
        inputs: BatchInputs,
        design: Design,
        spec: SearchSpec,
        result: BatchResult,
        models: Ints,
        spans_groups: bool,
    ) -> None:
        self._inputs = inputs
        self._design = design
        self._spec = spec
        self._result = result
        self._models = models
        self._spans_groups = spans_groups
        self._step_offsets = result.get_offsets("step_count")
        self._term_offsets = result.get_offsets("term_count")

    def build_step_tables(self) -> Iterator[KeyedTable]:
        """Yield the steps of all members, in one table per distinct set of criteria."""
        design = self._design
        summaries = self._result.summaries
        constants = summaries[["n_obs", "log_precision", "candidate_count"]]
        _, first_members, codes = np.unique(constants, return_index=True, return_inverse=True)
        step_members = np.arange(len(summaries)).repeat(summaries["step_count"])
        step_sets = index_groups(codes[step_members], len(first_members))
        for code, summary in enumerate(summaries[first_members]):
            if not summary["has_model"]:
                continue
            indices = step_sets.get_indices(code)
            steps, members = self._result.steps[indices], step_members[indices]
            scorer = ModelScorer(
                _build_criteria(summary),
                self._spec.rule.criterion,
                summaries["tss_about_zero"][members],
                summaries["tss_about_mean"][members],
            )
            table = build_step_table(
                steps,
                design.labels,
                design.get_variant_columns(steps["term"]),
                scorer,
                design.error_model.sandwich,
                self._spec.rule.is_calibrated,
            )
            yield KeyedTable(self._models[members], table)

    def build_selection(self, model: int) -> Selection:
        """Return the selection of the model at index `model` of the batch."""
        member = int(self._models.searchsorted(model))
        summary = self._result.summaries[member]
        steps = self._result.steps[slice(*self._step_offsets[member : member + 2])].copy()
        terms = self._result.terms[slice(*self._term_offsets[member : member + 2])]
        if (windows := self._inputs.windows) is not None:
            window = np.arange(*windows[model // self._inputs.group_count])
            member_terms = np.union1d(window, self._design.problem.covariates)
            steps["term"] = member_terms.searchsorted(steps["term"])
            terms = member_terms.searchsorted(terms)
        path = SearchPath(steps, STOP_REASONS[summary["stop_reason"]])
        design = self._build_member_design(model, member)
        with design.enter_context():
            error_model = design.error_model
            factory = RuleFactory(
                self._spec.rule, design.problem, error_model, _build_criteria(summary)
            )
            method = describe_rule(
                self._spec.direction,
                factory.resolve_rule(0),
                error_model,
                bool(summary["has_unequal_variances"]),
            )
            data = SelectedData.from_design(design, None, terms.tolist(), path)
        selection = Selection(data, method, path)
        rss = selection.fit.rss
        if not abs(rss - summary["rss"]) <= _MAX_RSS_DIFFERENCE * get_total_squares(summary):
            raise ValueError(
                f"X and y must not be modified after select_many; the selected terms have rss "
                f"{rss:.6g}, but had {summary['rss']:.6g} in the search. Pass a copy of the data."
            )
        return selection

    def _build_member_design(self, model: int, member: int) -> Design:
        """Return the design of the single call of `model`, which is `member` of the result."""
        if self._spans_groups or self._inputs.windows is not None:
            return self._inputs.build_model_design(model)
        design = copy(self._design)
        design.problem = design.problem.select_responses([member])
        design.responses = select_responses(design.responses, [member])
        return design
