"""The driver of `select_many`: one independent selection per response, group or window."""

import numpy as np

from partialf.inference.splits import RowSelection
from partialf.kernels.search_state import STOP_REASONS
from partialf.search.batch import SearchSpec, map_separate_fits, run_single_search
from partialf.search.compiled_searches import run_compiled_searches
from partialf.search.members import NO_MODEL, SUMMARY_DTYPE, BatchResult, Members, merge_results
from partialf.search.problem import SearchProblem


def select_models(problem: SearchProblem, spec: SearchSpec, members: Members) -> BatchResult:
    """Select one model per member, as a single call on its response, rows and candidates would.

    All members share the encoding of `problem`, which has no correlation model. `spec` has no
    `operands`, and its criterion is not "cv". A member omits the initial terms that are not among
    its candidates.
    """

    def run_member(member: int) -> BatchResult:
        try:
            return _select_member(problem, spec, members, member)
        except ValueError:
            return NO_MODEL

    compiled_result = run_compiled_searches(problem, spec, members)
    pending_members = np.flatnonzero(~compiled_result.summaries["has_model"])
    data = problem.data
    row_count = members.rows.sizes.mean() if members.rows else data.row_set.size
    column_count = members.candidates.sizes.mean() if members.candidates else data.X.column_count
    results = map_separate_fits(
        run_member, pending_members.tolist(), data, "searches", row_count * column_count
    )
    all_members = np.arange(len(members.responses))
    pending_results = zip(pending_members[:, None], results, strict=True)
    result = compiled_result
    if results:
        result = merge_results(len(all_members), [(all_members, result), *pending_results])
    if spec.direction != "backward":
        return result
    term_members = all_members.repeat(result.summaries["term_count"])
    return result._replace(terms=result.terms[np.lexsort((result.terms, term_members))])


def _select_member(
    problem: SearchProblem, spec: SearchSpec, members: Members, member: int
) -> BatchResult:
    """Run the single call of `member`, and return its result as a batch of one."""
    data = problem.data.select_responses(members.responses[member : member + 1])
    error_model = problem.error_model
    if members.rows is not None:
        rows = RowSelection.from_indices(members.rows.get_indices(member), data.row_set)
        if rows.row_set.n_obs - rows.row_set.is_centred <= 1:
            return NO_MODEL
        data = data.select_rows(*rows)
        error_model = error_model.select_rows(rows.indices)
    term_ids = np.arange(data.terms.count)
    if members.candidates is not None:
        term_ids = np.union1d(members.candidates.get_indices(member), data.covariates)
        data = data.select_terms(term_ids)
        spec = spec.select_terms(term_ids)
    if spec.min_terms > len(term_ids) - len(data.covariates):
        return NO_MODEL
    error_model = error_model.bind_problem(data)
    search = run_single_search(SearchProblem(data, error_model), spec)
    steps = search.path.steps.copy()
    steps["term"] = term_ids[steps["term"]]
    y = data.y[0]
    weights = data.row_set.weights
    summary = (
        True,
        STOP_REASONS.index(search.path.stop_reason),
        len(steps),
        len(search.selected),
        search.rule.criteria.candidate_count,
        data.row_set.n_obs,
        data.row_set.log_precision,
        search.model.rss,
        bool(search.absorbed_rank) or search.model.has_constant,
        weights @ y**2,
        weights @ (y - np.average(y, weights=weights)) ** 2,
        error_model.has_detected_unequal_variances,
    )
    summaries = np.array([summary], SUMMARY_DTYPE)
    return BatchResult(summaries, steps, term_ids[search.selected])
