"""Alternation between a search and the estimation of the error correlation from its terms.

A strong term that is omitted from the fit biases the estimated correlation towards zero. After that
term enters, the residuals are still correlated, which would produce false positives.
"""

from collections.abc import Callable, Sequence
from math import log
from typing import NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Ints
from partialf.inference.correlation import AR
from partialf.screening.pipeline import find_group_level_term
from partialf.search.problem import SearchProblem
from partialf.search.products import TermPair, append_products

# The selected terms nearly always converge within two iterations, plus one per masked term.
_MAX_ITERATIONS = 8


class SelectedTerms(NamedTuple):
    """The outcome of a search. Indices in `terms` beyond those of the problem refer to `pairs`."""

    terms: Ints
    pairs: Sequence[TermPair] = ()
    p_enter: float = 0.0
    """The entry threshold of a rule on p-values, and 0 for any other rule."""

    def build_keys(self, term_count: int) -> set[int | TermPair]:
        """Return the terms with each product as its operands, since product indices vary."""
        return {
            term if term < term_count else self.pairs[term - term_count]
            for term in self.terms.tolist()
        }


def reestimate_until_convergence[Result](
    problem: SearchProblem,
    run_search: Callable[[SearchProblem], Result],
    get_terms: Callable[[Result], SelectedTerms],
) -> Result:
    """Repeat `run_search`, re-estimating the correlation each time, until its terms are stable.

    `problem` is decorrelated under the fit of its covariates. Without a correlation model, the
    search runs once.
    """
    result = run_search(problem)
    term_count = problem.data.terms.count
    previous_keys: set[int | TermPair] = set()
    tried_terms: set[int] = set()
    for _ in range(_MAX_ITERATIONS if problem.correlation else 0):
        selection = get_terms(result)
        if selection.build_keys(term_count) == previous_keys:
            group_level_term = _find_masked_term(problem, selection)
            if tried_terms.issuperset(group_level_term.tolist()):
                break
            tried_terms.update(group_level_term.tolist())
            selection = selection._replace(terms=np.append(selection.terms, group_level_term))
        previous_keys = selection.build_keys(term_count)
        members = np.concatenate((problem.data.covariates, selection.terms))
        if not _can_estimate_correlation(problem, members, selection.pairs):
            break
        problem = problem.decorrelate_rows(members, selection.pairs)
        result = run_search(problem)
    return result


def _find_masked_term(problem: SearchProblem, selection: SelectedTerms) -> Ints:
    """Return at most one group-level candidate whose effect was estimated as a random intercept.

    Such a term is not significant until the correlation is estimated from a fit that contains it.
    """
    if not selection.p_enter or problem.error_model.groups is None:
        return NO_INDICES
    data = append_products(problem.data, selection.pairs, is_shifted=True)
    data = data._replace(covariates=np.concatenate((data.covariates, selection.terms)))
    return find_group_level_term(data, problem.error_model, log(selection.p_enter))


def _can_estimate_correlation(
    problem: SearchProblem, members: Ints, pairs: Sequence[TermPair]
) -> bool:
    """Return whether the fit of `members` leaves over 2 residual df per correlation parameter."""
    data = append_products(problem.data, pairs)
    correlation = problem.error_model.correlation
    parameter_count = (correlation.order or 1) if isinstance(correlation, AR) else 1
    column_count = len(data.terms.get_columns(members)) + data.row_set.is_centred
    return data.row_set.n_obs - column_count > 2 * parameter_count
