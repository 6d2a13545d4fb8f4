"""The dimensions and goodness-of-fit measures of a fit."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Ints
from partialf.inference import criteria
from partialf.inference.correlation import Correlation
from partialf.inference.solution import Solution
from partialf.inputs.encoding.call import CallMetadata
from partialf.results.table import make_read_only
from partialf.runtime.pool import ExecutionContext
from partialf.sources.allocation import AllocationContext


@dataclass(frozen=True, eq=False, repr=False)
class Measures:
    """The members of `Fit` that do not depend on the error distribution."""

    _solution: Solution
    _call: CallMetadata
    _term_ids: Ints
    """The encoder's index for each term of the solution."""
    _absorbed_factors: tuple[tuple[int, int], ...] = ()
    """For each absorbed factor, the encoder's index and the first level that has an indicator."""
    _tests_absorbed_factors: bool = False
    """Whether the overall test includes the absorbed factors, as when absorption is automatic."""

    def _create_context(self) -> ExecutionContext:
        solution = self._solution
        element_count = len(solution.coordinates.tolerances) * solution.row_statistics.row_count
        return AllocationContext(self._call.threads, element_count)

    def _run_in_context[Result](self, function: Callable[[Solution], Result]) -> Result:
        with self._create_context():
            return function(self._solution)

    @property
    def _model_term_ids(self) -> list[int]:
        return list(map(self._term_ids.item, self._solution.model.term_indices))

    @property
    def terms(self) -> list[Hashable]:
        """The labels of the terms, without the intercept."""
        return [self._call.encoder.labels[term] for term in self._model_term_ids]

    @property
    def absorbed(self) -> list[Hashable]:
        """The labels of the absorbed factors, whose coefficients are not reported."""
        return [self._call.encoder.labels[term] for term, _ in self._absorbed_factors]

    @property
    def correlation(self) -> Correlation | None:
        """The estimated parameters of ``correlation=``, or None without that option."""
        return self._call.correlation

    @property
    def rows(self) -> Ints:
        """The indices of the input rows that the fit uses, in ascending order."""
        self._solution.require_rows()
        return self._restore_input_order(self._call.row_set.indices.view())

    def _restore_input_order(self, values: NDArray[Any]) -> Any:
        """Return `values` (one per row of the solution) as a read-only array in input order."""
        row_set = self._call.row_set
        if not row_set.is_in_input_order:
            values = values[row_set.indices.argsort()]
        return make_read_only(values)

    @property
    def n_obs(self) -> float:
        """The number of rows used, or the sum of their frequencies."""
        return self._solution.row_statistics.n_obs

    @cached_property
    def _has_constant(self) -> bool:
        return self._solution.model.has_constant

    @property
    def df_model(self) -> int:
        """The rank of the model, excluding the constant and the factors in ``absorb=``."""
        df = self._solution.model.rank - self._has_constant
        if self._tests_absorbed_factors:
            df += self._solution.row_statistics.absorbed_rank - 1
        return df

    @property
    def df_resid(self) -> float:
        """The number of observations minus the rank."""
        return self._solution.df_resid

    @property
    def rss(self) -> float:
        """The residual sum of squares."""
        return self._solution.model.rss

    @cached_property
    def _explained_sums(self) -> tuple[float, float]:
        """The sums of squares explained by the absorbed factors, and then by the other terms."""
        model = self._solution.model
        fitted_coordinates = (
            model.effects if model.has_intercept else model.effects @ model.factorization.basis
        )
        term_sum = float(np.square(fitted_coordinates[int(self._has_constant) :]).sum())
        if not self._absorbed_factors:
            return 0.0, term_sum
        problem = self._solution.problem
        assert problem.untransformed is not None
        absorbed_fit = problem.untransformed.y[0] - problem.y[0]
        weights = problem.untransformed.row_set.weights
        deviations = absorbed_fit - np.average(absorbed_fit, weights=weights)
        return float(weights @ deviations**2), term_sum

    @property
    def ess(self) -> float:
        """The explained sum of squares: about the mean, or about zero if no constant is spanned.

        With ``absorb=``, `ess` excludes the sum of squares that those factors explain.
        """
        absorbed_sum, term_sum = self._explained_sums
        return absorbed_sum + term_sum if self._tests_absorbed_factors else term_sum

    @property
    def tss(self) -> float:
        """The total sum of squares: `ess` + `rss`, plus the sum explained by ``absorb=``."""
        return sum(self._explained_sums) + self.rss

    @property
    def r2(self) -> float:
        """The coefficient of determination R², 1 − `rss` / `tss`."""
        return sum(self._explained_sums) / self.tss if self.tss else np.nan

    @property
    def adj_r2(self) -> float:
        """Adjusted R², in which each sum of squares is divided by its degrees of freedom."""
        df_total = self.n_obs - (self._has_constant or bool(self._absorbed_factors))
        return float(criteria.compute_adj_r2(self.rss, self.df_resid, self.tss, df_total))

    @property
    def rse(self) -> float:
        """The residual standard error, √(`rss` / `df_resid`)."""
        return sqrt(self._solution.residual_variance)

    def _compute_criterion(self, name: str) -> float:
        evaluator = criteria.Criteria(self.n_obs, self._solution.row_statistics.log_precision)
        return float(evaluator.compute_loss(name, self.rss, self.n_obs - self.df_resid))

    @property
    def aic(self) -> float:
        """The Akaike information criterion, equal to R's ``AIC()``."""
        return self._compute_criterion("aic")

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, equal to R's ``BIC()``."""
        return self._compute_criterion("bic")
