"""The driver of `best_subset`."""

from math import inf
from typing import NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, to_index_array
from partialf.errors import Option, TooFewRowsError
from partialf.inference.criteria import CRITERION_CODES, Criteria
from partialf.inference.solution import fit_full_model
from partialf.kernels.search_state import STEP_DTYPE
from partialf.linalg.absorption import absorb_wide_factors
from partialf.linalg.model import Model
from partialf.screening.responses import check_response_varies
from partialf.search.loop import Search, SearchPath, SearchPlan
from partialf.search.problem import SearchProblem
from partialf.search.reestimation import SelectedTerms, reestimate_until_convergence
from partialf.search.rules import build_criteria
from partialf.search.subsets import BranchAndBound, Subset, build_objective

MAX_CANDIDATE_TERMS = 128
MAX_CANDIDATE_COLUMNS = 1000


class BestSubsetResult(NamedTuple):
    """The optimal `terms`, and the `problem` that was searched, after any decorrelation."""

    problem: SearchProblem
    terms: list[int]
    base_model: Model
    """The model of the covariates."""
    criteria: Criteria
    path: SearchPath
    """The stop reason, with no steps."""
    subsets_by_size: list[tuple[Subset, bool]] | None
    """If requested, the best subset of each positive size and whether it spans the constant."""


def select_best_subset(
    problem: SearchProblem, criterion: str, min_terms: int, max_terms: float, each_size: bool
) -> BestSubsetResult:
    """Return the subset that minimises `criterion` and, if `each_size`, the best of every size."""
    candidates = problem.data.candidates
    column_count = len(problem.data.terms.get_columns(candidates))
    if len(candidates) > MAX_CANDIDATE_TERMS or column_count > MAX_CANDIDATE_COLUMNS:
        raise ValueError(
            f"best_subset accepts at most {MAX_CANDIDATE_TERMS} candidate terms with "
            f"{MAX_CANDIDATE_COLUMNS:,} columns; got {len(candidates):,} terms with "
            f"{column_count:,} columns. Use stepwise, which has no limit."
        )
    return reestimate_until_convergence(
        problem.decorrelate_rows(problem.data.covariates),
        lambda problem: _find_best_subset(problem, criterion, min_terms, max_terms, each_size),
        lambda result: SelectedTerms(to_index_array(result.terms)),
    )


def _find_best_subset(
    problem: SearchProblem, criterion: str, min_terms: int, max_terms: float, each_size: bool
) -> BestSubsetResult:
    """Run the exact search on a `problem` whose errors are independent."""
    candidates = problem.data.candidates
    column_count = len(problem.data.terms.get_columns(candidates))
    data = absorb_wide_factors(problem.data, problem.data.covariates, only_members=True)[0]
    absorbed_rank = data.row_set.absorbed_rank
    full_model = fit_full_model(data)
    check_response_varies(problem.data, full_model)
    criteria = build_criteria(problem.data, criterion, max_terms < inf)
    df_resid = data.row_set.df_total - full_model.rank
    if full_model.rss and df_resid > 0:
        criteria = criteria._replace(full_variance=full_model.rss / df_resid)
    base_model = Model(
        full_model.coordinates, data.terms, full_model.has_intercept, data.covariates
    )
    sizes = range(min_terms, int(min(max_terms, len(candidates))) + 1)

    def search_subsets(name: str | None) -> list[Subset]:
        """Return the optimum of the criterion `name`, or with None the minimum RSS per size."""
        max_rank = base_model.rank + column_count
        total_squares = base_model.compute_total_squares(base_model.has_intercept)
        objective = build_objective(name, criteria, absorbed_rank, max_rank, sizes, total_squares)
        greedy_search = Search(data, NO_INDICES, True, coordinates=full_model.coordinates)
        if name is not None:
            rule = criteria.build_rule(CRITERION_CODES[name])
            plan = SearchPlan(True, True, min_terms, max_terms, lambda _: (rule, -inf))
            greedy_search.run_plan(plan)
        solver = BranchAndBound(base_model, objective, greedy_search.model)
        subsets = solver.find_best_subsets(candidates)
        return [subset._replace(rank=subset.rank + absorbed_rank) for subset in subsets]

    def compute_loss(subset: Subset) -> float:
        return float(criteria.compute_loss(criterion, subset.rss, subset.rank, len(subset.terms)))

    best_by_size = search_subsets(None) if each_size else []
    # If the size determines the rank, the optimum is the minimum-RSS subset of its size.
    contains_optimum = (
        each_size and data.terms.all_single_column and not len(full_model.aliased_columns)
    )
    subsets = best_by_size if contains_optimum else search_subsets(criterion)
    best_subset = min(subsets, key=compute_loss, default=None)
    if best_subset is None or compute_loss(best_subset) == inf:
        raise TooFewRowsError(
            t"Too few rows: no model with {Option('min_terms', min_terms)} leaves a residual "
            t"degree of freedom, or the 3 that {Option('criterion', 'aicc')} requires; got "
            t"{data.row_set.n_obs:g} observations, and {base_model.rank + absorbed_rank} as the "
            t"rank of the intercept and covariates. Lower {Option('min_terms')}, or use another "
            t"{Option('criterion')}."
        )
    subsets_by_size = None
    if each_size:
        subsets_by_size = [
            (subset, bool(absorbed_rank) or _spans_constant(base_model, subset))
            for subset in best_by_size
            if subset.terms
        ]
    path = SearchPath(np.empty(0, STEP_DTYPE), "exhausted" if best_subset.rss else "perfect_fit")
    return BestSubsetResult(problem, best_subset.terms, base_model, criteria, path, subsets_by_size)


def _spans_constant(base_model: Model, subset: Subset) -> bool:
    if base_model.has_intercept:
        return True
    members = to_index_array(base_model.term_indices + subset.terms)
    return Model(base_model.coordinates, base_model.terms, False, members).has_constant
