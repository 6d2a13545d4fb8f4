"""The diagnostics of a fit."""

from functools import cached_property

import numpy as np

from partialf.arrays import Floats
from partialf.inference import diagnostics
from partialf.results.anova import FTest, compute_f_test
from partialf.results.measures import Measures
from partialf.results.table import Table, to_object_array


class Diagnostics(Measures):
    """The diagnostic members of `Fit`. Arrays have one value per `rows` entry, and ignore `cov`."""

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix. With frequencies, it is the value per observation."""
        return self._restore_input_order(self._run_in_context(lambda solution: solution.leverage))

    @cached_property
    def studentized_residuals(self) -> Floats:
        """Each residual divided by its leave-one-out standard error, equal to R's ``rstudent``."""
        return self._restore_input_order(
            self._run_in_context(diagnostics.compute_studentized_residuals)
        )

    @cached_property
    def cooks_distance(self) -> Floats:
        """Cook's distance for each observation, or NaN where `leverage` is 1."""
        return self._restore_input_order(self._run_in_context(diagnostics.compute_cooks_distance))

    @cached_property
    def durbin_watson(self) -> float:
        """The Durbin-Watson statistic, in time order: about 2 (1 − ρ) for autocorrelation ρ."""
        return self._run_in_context(diagnostics.compute_durbin_watson)

    @cached_property
    def vif(self) -> Table:
        """The generalised variance inflation factors, with columns `term`, `df` and `gvif`.

        `gvif` is infinite for a term that is aliased with other terms.
        """
        gvif, df = self._run_in_context(diagnostics.compute_variance_inflation)
        return Table({"term": to_object_array(self.terms), "df": df, "gvif": gvif})

    def breusch_pagan(self) -> FTest:
        """Test for heteroscedasticity by regressing the squared residuals on the model's columns.

        Returns
        -------
        FTest
            The overall F-test of that auxiliary regression.
        """
        if not self.rss:
            raise ValueError(
                "breusch_pagan requires nonzero residuals; got a fit with rss = 0. Remove the "
                "terms that determine the response exactly."
            )
        auxiliary_fit = self._run_in_context(diagnostics.fit_squared_residuals)
        model = auxiliary_fit.model
        ess = float(np.square(model.effects[1:]).sum())
        if ess <= model.tolerance**2:
            ess = 0.0
        return compute_f_test(ess, model.rank - 1, model.rss, auxiliary_fit.df_resid)
