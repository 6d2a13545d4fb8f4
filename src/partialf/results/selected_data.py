"""The data that a selection retains, from which it builds its fit on demand."""

from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Ints, to_index_array
from partialf.inference.error_model import ErrorModel
from partialf.inputs.design import Design
from partialf.inputs.encoding.call import CallMetadata
from partialf.inputs.refit import RowLabels
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix, concatenate_matrices
from partialf.results.fit import Fit
from partialf.results.table import POST_SELECTION_NOTE
from partialf.runtime.pool import ExecutionContext
from partialf.search.initialization import find_factors
from partialf.search.loop import SearchPath

# Maximum element count of the design matrix. Above this count, factors with many levels are
# absorbed to limit the latency of printing.
_MAX_UNABSORBED_ELEMENTS = 2**24


class SelectedData(NamedTuple):
    """A copy of the selected model's data, with the metadata to fit and label it on demand."""

    problem: Problem | None
    """The selected model's data, or None if the training rows have been removed."""
    term_ids: Ints
    """The encoder's index for each term of `problem`: covariates first, then selected terms."""
    covariate_count: int
    call: CallMetadata
    tss_about_zero: float
    tss_about_mean: float
    absorbed_terms: Ints
    """The indices in `problem` of the factors of the option `absorb`."""
    error_model: ErrorModel
    row_labels: RowLabels
    variant_columns: dict[str, Any]
    """The `chrom`, `pos` and `allele` of each step's term if X is genotypes, otherwise empty."""

    @classmethod
    def from_design(
        cls, design: Design, model: Model | None, terms: list[int], path: SearchPath
    ) -> SelectedData:
        """Copy the covariates and the selected `terms` from `design`.

        `model` is any factorisation of the response. It may be None if the rows are untransformed.
        """
        problem = design.problem
        term_ids = np.concatenate((problem.covariates, to_index_array(terms)))
        if model and model.has_intercept:
            tss_about_zero = model.compute_total_squares(False)
            tss_about_mean = model.compute_total_squares(True)
        else:
            # If the model absorbed a factor, its response excludes that factor's effects.
            y = problem.y[0]
            weights = problem.row_set.weights
            tss_about_zero = float(weights @ y**2)
            tss_about_mean = float(weights @ (y - np.average(y, weights=weights)) ** 2)
        absorbed_terms = np.isin(problem.covariates, design.absorbed_terms).nonzero()[0]
        selected_problem = _copy_terms(problem, term_ids, absorbed_terms)
        # The variance test must not retain the columns that were not selected.
        error_model = design.error_model.bind_problem(
            selected_problem.untransformed or selected_problem
        )
        return cls(
            selected_problem,
            term_ids,
            len(problem.covariates),
            design.call,
            tss_about_zero,
            tss_about_mean,
            absorbed_terms,
            error_model,
            RowLabels.from_design(design),
            design.get_variant_columns(path.steps["term"]),
        )

    def build_fit(self, error_model: ErrorModel) -> Fit:
        """Fit the covariates and the selected terms under `error_model`."""
        problem = self.problem
        assert problem is not None, "Selection._copy_without_rows caches the fit"
        with ExecutionContext(self.call.threads, problem.X.column_count * problem.row_set.size):
            return Fit._from_problem(
                problem,
                self.call,
                self.term_ids,
                self.absorbed_terms,
                _MAX_UNABSORBED_ELEMENTS,
                POST_SELECTION_NOTE,
                error_model,
            )


def _copy_terms(problem: Problem, members: Ints, absorbed_terms: Ints) -> Problem:
    """Copy the terms `members`, and store the terms at `absorbed_terms` as level codes."""
    if not len(absorbed_terms):
        return problem.copy_terms(members)
    terms = problem.terms.select_terms(members)
    explicit_terms = np.delete(np.arange(len(members)), absorbed_terms)
    explicit_problem = problem.copy_terms(members[explicit_terms])
    factors = find_factors(problem, members[absorbed_terms]).values()
    X = concatenate_matrices(
        [
            explicit_problem.X,
            *(DesignMatrix(factor.copy_codes(), explicit_problem.row_set) for factor in factors),
        ],
        [terms.get_columns(explicit_terms), *map(terms.get_columns, absorbed_terms[:, None])],
    )
    return explicit_problem._replace(X=X, terms=terms)
