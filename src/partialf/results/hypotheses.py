"""The F-tests of a fit: the overall test, ANOVA tables and linear hypotheses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference.sandwich import EffectCovariance, Sandwich
from partialf.inference.solution import Solution
from partialf.inputs.encoding.extension import refit_with_sum_contrasts
from partialf.inputs.labels import find_labels
from partialf.options import HC_COVARIANCE_TYPES
from partialf.results import anova
from partialf.results.anova import FTest
from partialf.results.estimates import Estimates
from partialf.results.table import Table

_NOT_ROBUST_NOTE = "These tests are not robust. For robust tests, use test or anova(type=2)."


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTests(Estimates):
    """The members of `Fit` that compute F-tests."""

    _has_factor_interactions: bool = False
    """Whether a factor occurs in an interaction, so that type 3 tests must recode the rows."""

    @cached_property
    def _overall_test(self) -> FTest:
        if self._effect_covariance.meat is not None:
            return anova.test_all_terms(self._solution, self._effect_covariance)
        return anova.compute_f_test(self.ess, self.df_model, self.rss, self.df_resid)

    @property
    def f(self) -> float:
        """The overall F: (`ess` / `df_model`) / (`rss` / `df_resid`), or the robust Wald F."""
        return self._overall_test.f

    @property
    def pvalue(self) -> float:
        """The p-value of the overall test."""
        return self._overall_test.pvalue

    @property
    def log10_pvalue(self) -> float:
        """The base-10 logarithm of `pvalue`, which is finite even if `pvalue` underflows."""
        return self._overall_test.log10_pvalue

    @property
    def _classical_test_note(self) -> str:
        """The footnote of tests that use sums of squares and ignore any sandwich estimator."""
        return _NOT_ROBUST_NOTE if self._sandwich else self._note

    def anova(self, type: int = 1) -> Table:
        """Compute the analysis of variance table.

        Parameters
        ----------
        type : {1, 2, 3}
            Type 1 tests each term given the preceding terms. Type 2 tests each term given all terms
            that do not contain it. Type 3 tests each term given all other terms, with factors
            recoded to sum-to-zero contrasts. For a robust fit, types 2 and 3 are Wald tests.

        Returns
        -------
        Table
            One row per term and one for the residual, with columns `term`, `df`, `ss`, `ms`, `f`,
            `pvalue` and `log10_pvalue`.
        """
        if type not in (1, 2, 3):
            raise ValueError(f"type must be 1, 2 or 3; got {type!r}.")
        solution = self._solution
        with self._create_context():
            if type == 1:
                sums, df = anova.compute_sequential_sums(solution.model)
            elif type == 2:
                sums, df = anova.compute_marginal_sums(solution.model)
            else:
                solution, sums, df = self._compute_type_3_sums()
            if type == 1 or self._effect_covariance.meat is None:
                columns = anova.compute_test_columns(sums, df, self.rss, self.df_resid)
                note = self._classical_test_note
            else:
                covariance = self._effect_covariance
                if solution is not self._solution:
                    covariance = EffectCovariance.from_solution(solution, self._sandwich)
                columns = anova.compute_robust_columns(solution, covariance, df, type)
                note = self._note
        return anova.build_anova_table(self.terms, sums, df, self._solution, columns, note)

    def _compute_type_3_sums(self) -> tuple[Solution, Floats, Ints]:
        """Return the solution under sum-to-zero contrasts, with its sums of squares and df."""
        solution = self._solution
        model = solution.model
        recoded_solution = None
        if (
            self._has_factor_interactions
            and model.terms.select_terms(solution.term_indices).parents
        ):
            recoded_solution = refit_with_sum_contrasts(self._call, self._model_term_ids, solution)
        sums, df = anova.compute_partial_sums((recoded_solution or solution).model)
        aliased_indices = np.flatnonzero(np.isnan(self.coef))
        if len(aliased_indices) and (
            recoded_solution or (df != anova.compute_sequential_sums(model)[1]).any()
        ):
            raise ValueError(
                "type=3 requires estimable coefficients, but "
                f"{self._layout.names[aliased_indices[0]]!r} "
                "is aliased with other terms, as when a combination of factor levels has no rows. "
                "Use type=2, or remove the aliased term."
            )
        return recoded_solution or solution, sums, df

    def _resolve_dropped_terms(self, terms: Any) -> list[int]:
        """Return the indices of `terms`. Raise if one is a parent of a remaining interaction."""
        labels = self.terms
        model = self._solution.model
        model_terms = model.term_indices
        dropped_terms = [model_terms[index] for index in find_labels(labels, terms, "term")]
        remaining_terms = set(model_terms).difference(dropped_terms)
        for term in dropped_terms:
            if interactions := remaining_terms.intersection(model.terms.children.get(term, ())):
                label = labels[model_terms.index(term)]
                interaction_label = labels[model_terms.index(min(interactions))]
                raise ValueError(
                    f"terms contains {label!r} but not its interaction {interaction_label!r}, so "
                    f"the result would depend on the coding. Add {interaction_label!r} to terms."
                )
        return dropped_terms

    def test(self, terms: Any, cov: str | None = None) -> FTest:
        """Test that the coefficients of `terms` are all zero, given the other terms.

        Parameters
        ----------
        terms : label or list of labels
            The terms to test jointly.
        cov : {"HC0", "HC1", "HC2", "HC3"}, optional
            The heteroscedasticity-robust covariance for a Wald test. The default is the fit's
            covariance.

        Returns
        -------
        FTest
            The partial F-test, or the Wald F-test if the covariance is robust.
        """
        dropped_terms = self._resolve_dropped_terms(terms)
        return self._run_test(partial(anova.test_terms, self._solution, dropped_terms), cov)

    def test_linear(self, R: Any, q: Any = None, cov: str | None = None) -> FTest:
        """Test the linear hypothesis ``R @ coef == q``.

        Parameters
        ----------
        R : array of shape (constraints, coefficients)
            The constraint matrix. Its first column is the intercept, if the model has one.
        q : float or array of shape (constraints,), optional
            The right-hand side. The default is zero.
        cov : {"HC0", "HC1", "HC2", "HC3"}, optional
            See `test`.

        Returns
        -------
        FTest
            The test, whose `df_num` is the rank of `R`.
        """
        R, q = anova.parse_constraints(R, q, self._layout.names, np.isnan(self.coef))
        return self._run_test(partial(anova.test_constraints, self._solution, R, q), cov)

    def _run_test(
        self, compute_test: Callable[[EffectCovariance], FTest], cov: str | None
    ) -> FTest:
        if cov is not None and cov not in HC_COVARIANCE_TYPES:
            choices = ", ".join(HC_COVARIANCE_TYPES)
            raise ParameterError(t"{Option('cov')} must be None or one of {choices}; got {cov!r}.")
        with self._create_context():
            covariance = EffectCovariance(self.df_resid) if cov else self._effect_covariance
            result = compute_test(covariance)
            # A test with zero df does not compute a sandwich covariance, so it cannot raise
            # LeverageError.
            if cov and result.df_num:
                result = compute_test(self._estimate_covariance(Sandwich(cov)))
        return replace(result, _note=self._note)
