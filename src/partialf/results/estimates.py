"""The coefficients of a fit, and their covariance."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats
from partialf.inference import distribution
from partialf.inference.coefficient_tests import (
    compute_calibrated_pvalues,
    is_calibration_affordable,
)
from partialf.inference.diagnostics import compute_standardization_factors
from partialf.inference.error_model import ErrorModel
from partialf.inference.sandwich import (
    MIN_RELATIVE_VARIANCE,
    EffectCovariance,
    LeverageError,
    Sandwich,
)
from partialf.inputs.encoding.variables import RedundantColumnName
from partialf.results.diagnostics import Diagnostics
from partialf.results.predictor import compute_t_critical_value
from partialf.results.table import Table, make_read_only, to_object_array

_OMITTED_CALIBRATION_NOTE = (
    "The column calibrated_pvalue is omitted, because it requires all columns in memory. Read "
    "the attribute calibrated_pvalue to compute it."
)


class _CoefficientLayout(NamedTuple):
    """The names of the reported coefficients, and their selection from all model columns."""

    names: list[Hashable]
    is_reported: Flags | slice


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Diagnostics):
    """The members of `Fit` that report coefficients."""

    _note: str = ""
    """The footnote of every table and test of this fit."""
    _error_model: ErrorModel = field(default_factory=ErrorModel)

    @property
    def _sandwich(self) -> Sandwich | None:
        return self._error_model.sandwich

    def _estimate_covariance(self, sandwich: Sandwich | None) -> EffectCovariance:
        try:
            with self._create_context():
                return EffectCovariance.from_solution(self._solution, sandwich)
        except LeverageError as error:
            raise LeverageError(int(self._call.row_set.indices[error.row_index])) from None

    @cached_property
    def _effect_covariance(self) -> EffectCovariance:
        if self._sandwich:
            return self._estimate_covariance(self._sandwich)
        return EffectCovariance(self.df_resid)

    @cached_property
    def _layout(self) -> _CoefficientLayout:
        model = self._solution.model
        names = self._call.encoder.get_column_names(self._model_term_ids)
        if model.has_intercept:
            names = ["Intercept", *names]
        is_reported: Flags | slice = slice(None)
        if len(model.aliased_columns):
            is_reported = np.array([not isinstance(name, RedundantColumnName) for name in names])
            is_reported[self._solution.coef_indices] = True
            names = list(compress(names, is_reported))
        names = [str(name) if type(name) is RedundantColumnName else name for name in names]
        return _CoefficientLayout(names, is_reported)

    def _align_with_coefficients(self, values: Floats) -> Floats:
        """Map `values` (rank,) to the reported coefficients, with NaN for aliased columns."""
        if len(self._solution.model.aliased_columns):
            values = self._solution.scatter_to_coefficients(values)[self._layout.is_reported]
        return make_read_only(values)

    @cached_property
    def coef(self) -> Floats:
        """The coefficients, intercept first, with NaN for a column aliased with earlier columns."""
        if not self._solution.needs_refinement:
            return self._align_with_coefficients(self._solution.coef)
        with self._create_context():
            return self._align_with_coefficients(self._solution.coef)

    @cached_property
    def stderr(self) -> Floats:
        """The standard errors of `coef`. NaN if aliased, or if a two-way variance is zero."""
        classical_stderr = self._solution.unscaled_stderr * self.rse
        if self._effect_covariance.meat is None:
            return self._align_with_coefficients(classical_stderr)
        factor, signs = self._compute_covariance_factor()
        variances = signs @ np.square(factor)
        if self._effect_covariance.is_two_way:
            variances[variances <= MIN_RELATIVE_VARIANCE * classical_stderr**2] = np.nan
        return self._align_with_coefficients(np.sqrt(variances))

    def _compute_covariance_factor(self) -> tuple[Floats, Floats]:
        """Return L and signs s such that the basis coefficients have covariance Lᵀ diag(s) L."""
        T = self._solution.covariance_factor
        if self._effect_covariance.meat is None:
            return T * self.rse, np.ones(len(T))
        factor, signs = self._effect_covariance.compute_factor()
        return factor @ T, signs

    @cached_property
    def covariance(self) -> Floats:
        """The covariance matrix of `coef`, with NaN for aliased columns."""
        is_estimable = ~np.isnan(self.coef)
        factor, signs = self._compute_covariance_factor()
        padded_factor = np.full((len(factor), len(is_estimable)), np.nan)
        padded_factor[:, is_estimable] = factor[:, self._solution.coef_indices.argsort()]
        positive_factor, negative_factor = padded_factor[signs > 0], padded_factor[signs < 0]
        return make_read_only(
            positive_factor.T @ positive_factor - negative_factor.T @ negative_factor
        )

    @cached_property
    def standardized_coef(self) -> Floats:
        """`coef` times sd(column) / sd(response), with NaN for the intercept."""
        factors = self._run_in_context(compute_standardization_factors)
        return make_read_only(self.coef * self._align_with_coefficients(factors))

    @cached_property
    def calibrated_pvalue(self) -> Floats:
        """The p-value of each of `coef`, calibrated to the nominal error rate. NaN if aliased.

        Calibration accounts for skewed errors, unequal variances, survey weights and a time index.
        With `clusters` it uses CR2 standard errors and Satterthwaite degrees of freedom, with
        `RandomIntercept` Satterthwaite degrees of freedom, and with ``cov="HAC"`` prewhitening. The
        result is at least the table's `pvalue`, and is 1 if the clusters cannot identify the
        variance, as for the indicator of one cluster. Calibration does not correct for selection.
        """
        pvalue = self._uncalibrated_table["pvalue"]
        if not (self.rss and self._solution.model.rank):
            return make_read_only(pvalue)
        calibrated_pvalues = self._align_with_coefficients(
            self._run_in_context(partial(compute_calibrated_pvalues, error_model=self._error_model))
        )
        return make_read_only(np.fmax(calibrated_pvalues, pvalue))

    @cached_property
    def coefficients(self) -> Table:
        """The coefficient table, with columns `column`, `coef`, `stderr`, `t` and `pvalue`.

        The table also has `calibrated_pvalue` if the fit has `cov`, `clusters`, `correlation`,
        unequal weights or a time index, unless X is too large to store.
        """
        table = self._uncalibrated_table
        if not self._solution.has_rows or (
            self._error_model.is_exchangeable(self._call.row_set) and not self.correlation
        ):
            return table
        columns = {name: table[name] for name in table.columns}
        if not is_calibration_affordable(self._solution):
            return Table(columns, f"{self._note} {_OMITTED_CALIBRATION_NOTE}".strip())
        return Table(columns | {"calibrated_pvalue": self.calibrated_pvalue}, self._note)

    @cached_property
    def _uncalibrated_table(self) -> Table:
        """The columns of `coefficients` other than `calibrated_pvalue`."""
        coef = self.coef
        if self.rss:
            t = coef / self.stderr
        else:
            unscaled_stderr = self._align_with_coefficients(self._solution.unscaled_stderr)
            is_nonzero = np.abs(coef) > unscaled_stderr * self._solution.model.tolerance
            t = np.where(is_nonzero, np.copysign(np.inf, coef), np.nan)
        pvalue = distribution.compute_pvalue(t * t, 1.0, float(self._effect_covariance.df))
        names = to_object_array(self._layout.names)
        return Table(
            {"column": names, "coef": coef, "stderr": self.stderr, "t": t, "pvalue": pvalue},
            self._note,
        )

    def conf_int(self, level: float = 0.95) -> Floats:
        """Compute confidence intervals for `coef`.

        Parameters
        ----------
        level : float
            The confidence level, between 0 and 1.

        Returns
        -------
        ndarray of shape (coefficients, 2)
            The lower and upper limits.
        """
        half_widths = self.stderr * compute_t_critical_value(level, self._effect_covariance.df)
        return self.coef[:, None] + np.outer(half_widths, [-1, 1])

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        """Build the coefficient table with confidence intervals.

        Parameters
        ----------
        level : float
            The confidence level, between 0 and 1.

        Returns
        -------
        Table
            The columns of `coefficients`, followed by `lower` and `upper` from `conf_int`.
        """
        lower, upper = self.conf_int(level).T
        table = self.coefficients
        columns = {name: table[name] for name in table.columns}
        return Table(columns | {"lower": lower, "upper": upper}, table.note)
