"""A fitted linear model."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import TooFewRowsError
from partialf.inference.error_model import ErrorModel
from partialf.inference.prediction import LinearPredictor
from partialf.inference.solution import Solution
from partialf.inputs.encoding.call import CallMetadata
from partialf.inputs.encoding.extension import encode_added_columns
from partialf.linalg.absorption import FactorAbsorber, find_wide_factors, get_absorber
from partialf.linalg.problem import MAX_COLUMNS, Problem
from partialf.linalg.retention import retain_with_absorption
from partialf.options import HC_COVARIANCE_TYPES
from partialf.results import plots, saving
from partialf.results.hypotheses import HypothesisTests
from partialf.results.predictor import Predictor, ResidualScale
from partialf.results.table import Printable, Table, format_value, make_read_only
from partialf.sources.rows import RowSet

_CLASSICAL_ERRORS = ErrorModel()

# Cached properties whose computation may read the rows, but whose values contain no row data.
_ROW_INDEPENDENT_RESULTS = (
    "coef",
    "stderr",
    "calibrated_pvalue",
    "coefficients",
    "durbin_watson",
    "_effect_covariance",
    "_explained_sums",
    "_predictor",
    "_autocorrelation_note",
)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(HypothesisTests, Printable):
    """A linear model fitted by least squares, as returned by `ols` and `Selection.fit`.

    Unless `cov` or `clusters` was specified, its tests assume independent, normal errors whose
    variance is inversely proportional to the weights. `calibrated_pvalue` relaxes these
    assumptions.
    """

    @classmethod
    def _from_problem(
        cls,
        problem: Problem,
        call: CallMetadata,
        term_ids: Ints,
        absorbed_terms: Ints,
        max_element_count: int,
        note: str = "",
        error_model: ErrorModel = _CLASSICAL_ERRORS,
    ) -> Fit:
        """Fit `problem`, whose terms have the indices `term_ids` in the encoder.

        The factors `absorbed_terms` are absorbed. Wide factors are also absorbed if the model would
        otherwise exceed `MAX_COLUMNS` columns or `max_element_count` elements. `error_model`
        specifies the sandwich estimator of all tests, and the assumptions of `calibrated_pvalue`.
        """
        column_count = problem.X.column_count - len(problem.terms.get_columns(absorbed_terms))
        factors = absorbed_terms
        if column_count > MAX_COLUMNS or column_count * problem.row_set.size > max_element_count:
            factors = np.union1d(factors, np.array(list(find_wide_factors(problem)), np.int64))
        absorbed_factors: tuple[tuple[int, int], ...] = ()
        if len(factors):
            problem, first_levels, fingerprint = retain_with_absorption(problem, factors)
            solution = Solution(problem, fingerprint=fingerprint)
            absorbed_factors = tuple(zip(term_ids[factors].tolist(), first_levels, strict=True))
            term_ids = np.delete(term_ids, factors)
        else:
            solution = Solution.from_shared_problem(problem)
        sandwich = error_model.sandwich
        if sandwich and len(absorbed_terms):
            sandwich = sandwich.discount_nested_factors(get_absorber(problem))
        # The variance test refers to the caller's data, which the caller may modify.
        return cls(
            solution,
            call,
            term_ids,
            absorbed_factors,
            _tests_absorbed_factors=bool(absorbed_factors)
            and not (len(absorbed_terms) or sandwich),
            _note=note,
            _error_model=replace(error_model, sandwich=sandwich, variance_test=None),
            _has_factor_interactions=bool(call.interaction_values),
        )

    def _copy_without_rows(self) -> Fit:
        """Return a fit without row data, which supports coefficients, tests and prediction."""
        no_rows = RowSet(0, is_centred=self._solution.model.has_intercept)
        call = self._call._replace(row_set=no_rows, row_index=None, interaction_values={})
        error_model = ErrorModel(sandwich=self._sandwich and self._sandwich.copy_without_rows())
        solution = self._solution.copy_without_rows()
        fit = replace(self, _solution=solution, _call=call, _error_model=error_model)
        vars(fit).update({name: getattr(self, name) for name in _ROW_INDEPENDENT_RESULTS})
        return fit

    @cached_property
    def residuals(self) -> Floats:
        """The response minus `fitted`, unweighted, with one value per entry of `rows`."""
        untransformed_problem = self._solution.problem.untransformed
        with self._create_context():
            if not (self.correlation and untransformed_problem):
                return self._restore_input_order(self._solution.residuals)
            predictor = self._linear_predictor
            X = untransformed_problem.X.select_columns(self._solution.columns)
            centred_fit = X.backend.combine_columns(predictor.slopes[None], predictor.centre)[0]
            residuals = untransformed_problem.y[0] - predictor.mean_response - centred_fit
            return self._restore_input_order(residuals)

    @cached_property
    def fitted(self) -> Floats:
        """The fitted values, with one value per entry of `rows`."""
        problem = self._solution.problem
        y = self._restore_input_order((problem.untransformed or problem).y[0])
        return make_read_only(y - self.residuals)

    @cached_property
    def _linear_predictor(self) -> LinearPredictor:
        return self._run_in_context(LinearPredictor.from_solution)

    @property
    def _predictor_term_ids(self) -> list[int]:
        """The encoder's indices of the model's terms, followed by the absorbed factors."""
        return self._model_term_ids + [term for term, _ in self._absorbed_factors]

    @cached_property
    def _predictor(self) -> Predictor:
        linear_predictor = self._linear_predictor
        untransformed_problem = self._solution.problem.untransformed
        transform = self._solution.problem.transform
        residual_scale = None
        if untransformed_problem and isinstance(transform, FactorAbsorber):
            first_levels = [first_level for _, first_level in self._absorbed_factors]
            with self._create_context():
                self._solution.verify_problem()
                X = untransformed_problem.X.select_columns(self._solution.columns)
                linear_predictor = linear_predictor.append_absorbed_factors(
                    untransformed_problem._replace(X=X), transform, first_levels
                )
        else:
            covariance = self._effect_covariance
            is_weighted = self._call.row_set.precision_weights is not None
            residual_scale = ResidualScale(self.rse, covariance.df, is_weighted)
            if covariance.meat is not None:
                # Omitting the negative eigenvalues of a two-way covariance widens the intervals.
                factor, signs = covariance.compute_factor()
                factor *= (signs[:, None] > 0) / self.rse
                linear_predictor = linear_predictor._replace(
                    variance_offset=factor @ linear_predictor.variance_offset,
                    variance_factor=factor @ linear_predictor.variance_factor,
                )
        return Predictor._from_call(
            self._call,
            self._predictor_term_ids,
            self._uncalibrated_table,
            linear_predictor,
            residual_scale,
        )

    def predict(self, X: Any, covariates: Any = None, *, unseen: str = "raise") -> Floats:
        """Predict the response for new rows.

        Parameters
        ----------
        X, covariates, unseen
            See `Predictor.predict`.

        Returns
        -------
        ndarray of shape (rows,)
            The predicted values.
        """
        return self._predictor.predict(X, covariates, unseen=unseen)

    def predict_interval(
        self,
        X: Any,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        covariates: Any = None,
        weights: Any = None,
        unseen: str = "raise",
    ) -> Floats:
        """Compute confidence or prediction intervals for new rows.

        Parameters
        ----------
        X, kind, level, covariates, weights, unseen
            See `Predictor.predict_interval`.

        Returns
        -------
        ndarray of shape (rows, 2)
            The lower and upper limits.
        """
        return self._predictor.predict_interval(
            X, kind, level, covariates=covariates, weights=weights, unseen=unseen
        )

    def save(self, path: saving.Destination) -> None:
        """Write the model as JSON for `load`. The file contains no training rows.

        Parameters
        ----------
        path : str, path-like or file object
            The output file. A file object may be binary or text, and is left open.
        """
        saving.save_predictor(replace(self._predictor, coefficients=self.coefficients), path)

    def add(self, columns: Any) -> Fit:
        """Add terms by updating the factorisation.

        Parameters
        ----------
        columns : array, series or table
            The new columns, with one value per input row. The columns of an array are labelled
            with the next unused column indices.

        Returns
        -------
        Fit
            A new fit with the additional terms.
        """
        self._solution.require_rows()
        with self._create_context():
            X, terms, call = encode_added_columns(columns, self._call, self._model_term_ids)
            indices = np.arange(X.column_count)
            solution = self._solution.append_untransformed_columns(
                X.read_columns(indices), X.get_epsilon(indices), terms
            )
        check_residual_df(solution)
        new_ids = len(self._call.encoder.labels) + np.arange(terms.count)
        term_ids = np.append(self._term_ids, new_ids)
        return replace(self, _solution=solution, _call=call, _term_ids=term_ids)

    def drop(self, terms: Any) -> Fit:
        """Remove terms by updating the factorisation.

        Parameters
        ----------
        terms : label or list of labels
            The terms to remove, including any interactions that contain them.

        Returns
        -------
        Fit
            A new fit of the remaining terms on the same rows.
        """
        with self._create_context():
            solution = self._solution.drop_terms(self._resolve_dropped_terms(terms))
        return replace(self, _solution=solution)

    def plot(self, kind: str = "residuals", *, ax: Any = None) -> Any:
        """Draw a diagnostic plot.

        Parameters
        ----------
        kind : {"residuals", "actual", "qq", "influence"}
            The residuals or the response against the fitted values, or the studentized residuals
            against normal quantiles or leverage.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.

        Returns
        -------
        matplotlib.axes.Axes
            The axes of the plot.
        """
        plots.check_kind(kind, ("residuals", "actual", "qq", "influence"))
        if kind == "qq":
            return plots.plot_normal_quantiles(self.studentized_residuals, ax)
        if kind == "influence":
            return plots.plot_influence(
                self.leverage, self.studentized_residuals, self.cooks_distance, self.rows, ax
            )
        return plots.plot_against_fitted(self.fitted, self.residuals, kind == "actual", ax)

    @cached_property
    def _autocorrelation_note(self) -> str:
        """A warning if the Durbin-Watson statistic contradicts independence, otherwise ""."""
        is_applicable = (
            self._solution.has_rows
            # The order of the observations is undefined for rows with frequencies.
            and self._call.row_set.frequencies is None
            and not self._absorbed_factors
            and (not self._sandwich or self._sandwich.kind in HC_COVARIANCE_TYPES)
        )
        # Under independence the statistic has mean 2 and standard deviation 2 / √n.
        max_deviation = max(0.6, 8 / sqrt(self.n_obs))
        if not (is_applicable and abs(self.durbin_watson - 2) > max_deviation):
            return ""
        return (
            f"Durbin-Watson {self.durbin_watson:.2f}: adjacent residuals are correlated. For a "
            'time series, use correlation=pf.AR() or cov="HAC". For grouped rows, use clusters=.'
        )

    def _build_sections(self) -> list[str | Table]:
        title = f"Linear model of {self._call.response}: {self.n_obs:,.10g} observations"
        lines = [
            f"Residual standard error {self.rse:.6g} on {self.df_resid:.10g} df",
            f"R2 {self.r2:.4f}, adjusted {self.adj_r2:.4f}; AIC {self.aic:.2f}, BIC {self.bic:.2f}",
        ]
        if self.df_model and np.isnan(self.f):
            lines.append("The overall test has a singular covariance.")
        elif self.df_model:
            lines.append(str(self._overall_test))
        if self._absorbed_factors:
            absorbed_rank = self._solution.row_statistics.absorbed_rank
            lines.append(f"Absorbed, on {absorbed_rank:,} df: {format_value(self.absorbed)}.")
        if self.correlation:
            lines.append(f"Correlation of the errors: {self.correlation}.")
        if self._sandwich:
            lines.append(f"Standard errors and tests: {self._sandwich.format_description()}.")
        if self._autocorrelation_note:
            lines.append(self._autocorrelation_note)
        if np.isnan(self.stderr).sum() > np.isnan(self.coef).sum():
            lines.append("Blank standard errors have no positive two-way variance.")
        if aliased_count := int(np.isnan(self.coef).sum()):
            lines.append(f"Blank coefficients ({aliased_count}) are aliased with earlier columns.")
        return [
            f"{title}\n{self._call.dropped_rows_note}".strip(),
            self.coefficients,
            "\n".join(lines),
        ]


def check_residual_df(solution: Solution) -> None:
    """Raise ValueError unless `solution` has positive residual degrees of freedom."""
    if solution.df_resid <= 0:
        statistics = solution.row_statistics
        rank = solution.model.rank + statistics.absorbed_rank
        raise TooFewRowsError(
            "Too few rows: the number of observations must exceed the rank of the model; got "
            f"{statistics.n_obs:g} observations and rank {rank}. Use fewer terms, or select terms "
            "with forward."
        )
