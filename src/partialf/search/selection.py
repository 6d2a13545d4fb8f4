"""The driver of `forward`, `backward` and `stepwise`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partialf.inference.splits import format_folds
from partialf.kernels.rules import P_VALUE
from partialf.screening.responses import check_response_has_residual
from partialf.search.batch import SearchResult, SearchSpec, run_single_search
from partialf.search.cross_validation import ErrorCurve, compute_fold_errors, select_model_size
from partialf.search.problem import SearchProblem, SplitSpec
from partialf.search.reestimation import SelectedTerms, reestimate_until_convergence


class SelectionResult(NamedTuple):
    """The final `search`, and the `problem` that it ran on, after any decorrelation."""

    problem: SearchProblem
    search: SearchResult
    errors: ErrorCurve | None = None
    """The cross-validation errors, or None if cross-validation did not select the model size."""
    fold_description: str = ""

    def get_terms(self) -> SelectedTerms:
        """Return the terms from which the error correlation is re-estimated."""
        rule = self.search.rule
        has_threshold = rule.kind == P_VALUE and self.errors is None
        p_enter = rule.entry_threshold if has_threshold else 0.0
        return SelectedTerms(self.search.selected, self.search.pairs, p_enter)


def select_model(
    problem: SearchProblem, spec: SearchSpec, split_spec: SplitSpec | None = None
) -> SelectionResult:
    """Run `spec` on all rows. With `split_spec`, cross-validation determines the model size."""
    problem = problem.decorrelate_rows(problem.data.covariates)
    if split_spec is None:
        return search_until_convergence(problem, spec)
    check_response_has_residual(problem.data)
    cv = list(split_spec.cv) if isinstance(split_spec.cv, Iterator) else split_spec.cv
    rng = np.random.default_rng(split_spec.rng)
    initial_rng_state = rng.bit_generator.state

    def cross_validate_size(problem: SearchProblem) -> SelectionResult:
        # Every estimate of the correlation uses the same folds, with different row weights.
        rng.bit_generator.state = initial_rng_state
        folds = problem.error_model.resolve_folds(
            problem.data.row_set, cv, split_spec.input_response, rng
        )
        size, errors, _ = select_model_size(problem, spec, folds, compute_fold_errors)
        result = run_single_search(problem, spec.fix_size(size))
        result = result._replace(path=result.path._replace(stop_reason="cv"))
        return SelectionResult(problem, result, errors, format_folds(folds))

    return reestimate_until_convergence(problem, cross_validate_size, SelectionResult.get_terms)


def search_until_convergence(problem: SearchProblem, spec: SearchSpec) -> SelectionResult:
    """Alternate between `spec` and re-estimating any error correlation, until the terms repeat."""

    def run_search(problem: SearchProblem) -> SelectionResult:
        return SelectionResult(problem, run_single_search(problem, spec))

    return reestimate_until_convergence(problem, run_search, SelectionResult.get_terms)
