"""The result of a variable selection."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Floats, to_index_array
from partialf.inference.correlation import Correlation
from partialf.inference.criteria import Criteria
from partialf.inputs.refit import RowLabels
from partialf.options import Options
from partialf.results import plots, saving
from partialf.results.fit import Fit
from partialf.results.selected_data import SelectedData
from partialf.results.steps import ModelScorer, build_step_table
from partialf.results.table import (
    Printable,
    Table,
    format_value,
    to_object_array,
)
from partialf.search.loop import SearchPath
from partialf.search.subsets import Subset

_STOP_REASON_DESCRIPTIONS = frozendict(
    perfect_fit="the fit is perfect",
    max_terms="the model has max_terms terms",
    min_terms="the model has min_terms terms",
    cycle="the next move would return to an earlier model",
    threshold="no move qualifies",
    no_df="another term would leave no residual degree of freedom",
    cv="cross-validation chose this size",
    exhausted="no candidate terms remain",
)

_MAX_PRINTED_TERMS = 50


class SelectionMethod(NamedTuple):
    """The search algorithm and its selection rule."""

    name: str
    rule: str
    """A description of the rule, for printing."""
    criteria: Criteria
    criterion: str | None = None
    p_enter: float | None = None
    p_remove: float | None = None
    is_calibrated: bool = False
    cv_errors: Table | None = None
    """The cross-validation error of each model size, if cross-validation selected the size."""


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Printable):
    """The terms selected by `forward`, `backward`, `stepwise` or `best_subset`, and each step."""

    _data: SelectedData
    _method: SelectionMethod
    _path: SearchPath
    _subsets: list[tuple[Subset, bool]] | None = None
    """The best model of each size, and whether it spans a constant."""

    def _copy_without_rows(self) -> Selection:
        """Return a selection whose data and `fit` contain no training rows."""
        fit = self.fit._copy_without_rows()
        data = self._data._replace(
            problem=None, call=fit._call, error_model=fit._error_model, row_labels=RowLabels()
        )
        selection = replace(self, _data=data)
        vars(selection)["fit"] = fit
        return selection

    @property
    def selected(self) -> list[Hashable]:
        """The selected terms, without the covariates, in order of entry or otherwise of index."""
        return self._get_labels(self._data.term_ids[self._data.covariate_count :].tolist())

    def _get_labels(self, terms: list[int]) -> list[Hashable]:
        labels = self._data.call.encoder.labels
        return [labels[term] for term in terms]

    @property
    def stop_reason(self) -> str:
        """The first of these termination conditions that was true.

        ``"perfect_fit"``, ``"max_terms"``, ``"min_terms"``, ``"cycle"``, ``"threshold"`` (no tested
        move satisfies the rule), ``"no_df"``, ``"exhausted"``. With ``criterion="cv"`` it is
        ``"cv"``.
        """
        return self._path.stop_reason

    @property
    def p_enter(self) -> float | None:
        """The maximum p-value for adding a term, or None if the rule uses no p-values."""
        return self._method.p_enter

    @property
    def p_remove(self) -> float | None:
        """The p-value above which a term is removed, or None if the rule uses no p-values."""
        return self._method.p_remove

    @property
    def cv(self) -> Table | None:
        """With ``criterion="cv"``, the held-out `mse` and its `stderr` for each `size` from 0."""
        return self._method.cv_errors

    @property
    def correlation(self) -> Correlation | None:
        """The estimated parameters of ``correlation=``, or None without that option."""
        return self._data.call.correlation

    @property
    def _scorer(self) -> ModelScorer:
        method, data = self._method, self._data
        return ModelScorer(
            method.criteria, method.criterion, data.tss_about_zero, data.tss_about_mean
        )

    @cached_property
    def steps(self) -> Table:
        """Each addition or removal, with its F-test and the measures of the resulting model.

        The columns are `action`, `term`, `df_num`, `df_resid`, `f`, `pvalue`, `log10_pvalue`,
        `rss`, `r2`, `adj_r2`, `aic` and `bic`, plus the search's `criterion`. The default rule adds
        `calibrated_pvalue`, which is compared with the thresholds. With `cov` or `clusters`, the
        test is the robust Wald test in the larger of the two models. If X is `Genotypes`, `chrom`,
        `pos` and the counted `allele` follow `term`.
        """
        data = self._data
        return build_step_table(
            self._path.steps,
            data.call.encoder.labels,
            data.variant_columns,
            self._scorer,
            data.error_model.sandwich,
            self._method.is_calibrated,
        )

    @cached_property
    def sizes(self) -> Table | None:
        """The model with the minimum RSS for each size, from ``best_subset(each_size=True)``.

        The columns are `size`, `terms`, `rss`, `r2`, `adj_r2`, `cp`, `aic` and `bic`.
        """
        if self._subsets is None:
            return None
        models = [
            (subset.rss, subset.rank, len(subset.terms), has_constant)
            for subset, has_constant in self._subsets
        ]
        return Table(
            {
                "size": to_index_array(len(subset.terms) for subset, _ in self._subsets),
                "terms": to_object_array(
                    [self._get_labels(subset.terms) for subset, _ in self._subsets]
                ),
                **self._scorer.compute_measures(np.transpose(models), ["cp", "aic", "bic"]),
            }
        )

    @cached_property
    def fit(self) -> Fit:
        """The fit of the covariates and selected terms. Its p-values ignore selection bias."""
        fit = self._data.build_fit(self._data.error_model)
        # The search multiplies shifted columns, whereas the fit multiplies unshifted columns.
        steps = self._path.steps
        has_interactions = self._data.problem and self._data.problem.terms.parents
        if has_interactions and len(steps) and fit.rss > 1.01 * steps[-1]["rss_after"] > 0:
            raise ValueError(
                f"The selected interactions lose precision to rounding (rss is {fit.rss:.6g} in "
                f"the fit and {steps[-1]['rss_after']:.6g} in the search), because columns of X "
                "have means millions of times their standard deviations. Subtract the column "
                "means from X, and repeat the search."
            )
        return fit

    def refit(
        self, *, cov: str | None = None, lags: int | None = None, clusters: Any = None
    ) -> Fit:
        """Fit the selected terms on the same rows with another covariance.

        `cov`, `lags` and `clusters` replace the search's values of all three options, so the
        default is the classical covariance. The p-values ignore selection bias.

        Parameters
        ----------
        cov, lags
            See `ols`.
        clusters : array, column label or list of two, optional
            See `ols`. An array has one value per input row. A label must name a factor or an
            excluded text or integer column of the table, since the other columns are not retained.

        Returns
        -------
        Fit
            A fit with the coefficients of `fit`, and with standard errors from these options.
        """
        data = self._data
        self.fit._solution.require_rows()
        assert data.problem is not None
        correlation = data.error_model.correlation
        if correlation is not None and cov is None and lags is None and clusters is None:
            return self.fit
        options = Options(cov=cov, lags=lags, clusters=clusters, correlation=correlation)
        fit = data.build_fit(data.row_labels.build_error_model(data.call, data.problem.y, options))
        _ = fit.stderr  # Raise now if the robust covariance is undefined.
        return fit

    def predict(self, X: Any, covariates: Any = None, *, unseen: str = "raise") -> Floats:
        """Predict the response for new rows that have the original columns.

        Parameters
        ----------
        X, covariates, unseen
            See `Predictor.predict`.

        Returns
        -------
        ndarray of shape (rows,)
            The predicted values.
        """
        return self.fit.predict(X, covariates, unseen=unseen)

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
        """Compute confidence or prediction intervals for new rows. They ignore selection bias.

        Parameters
        ----------
        X, kind, level, covariates, weights, unseen
            See `Predictor.predict_interval`.

        Returns
        -------
        ndarray of shape (rows, 2)
            The lower and upper limits.
        """
        return self.fit.predict_interval(
            X, kind, level, covariates=covariates, weights=weights, unseen=unseen
        )

    def save(self, path: saving.Destination) -> None:
        """Write the selected model as JSON for `load`. See `Fit.save`.

        Parameters
        ----------
        path : str, path-like or file object
            The output file. A file object may be binary or text, and is left open.
        """
        self.fit.save(path)

    def plot(self, *, ax: Any = None) -> Any:
        """Plot the criterion, or R² without a criterion, against the step or the model size.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.

        Returns
        -------
        matplotlib.axes.Axes
            The axes of the plot.
        """
        size = len(self.selected)
        if self.cv is not None:
            return plots.plot_errors_by_size(self.cv, size, ax)
        measure = self._method.criterion or "r2"
        if self._method.name != "best_subset":
            return plots.plot_search_path(self.steps, measure, ax)
        if self.sizes is not None:
            return plots.plot_measure_by_size(
                self.sizes["size"], self.sizes[measure], size, measure, ax
            )
        fit = self.fit
        rank = round(fit.n_obs - fit.df_resid)
        values = self._scorer.compute_measures((fit.rss, rank, size, fit.df_model < rank), [])[
            measure
        ]
        return plots.plot_measure_by_size(np.array([size]), values, size, measure, ax)

    def _format_header(self) -> str:
        method = self._method
        selected_labels = self.selected
        call = self._data.call
        name = method.name.replace("_", " ").capitalize()
        title = (
            f"{name} selection chose {len(selected_labels):,} of "
            f"{method.criteria.candidate_count:,} terms"
        )
        if selected_labels:
            title += f": {format_value(selected_labels[:_MAX_PRINTED_TERMS])}"
        if len(selected_labels) > _MAX_PRINTED_TERMS:
            title += ", ..."
        lines = [title, f"Rule: {method.rule}"]
        if call.correlation:
            lines.append(f"Correlation of the errors: {call.correlation}.")
        return "\n".join([*lines, call.row_count_note])

    def _build_sections(self) -> list[str | Table]:
        sections: list[str | Table] = [self._format_header()]
        if len(self.steps):
            columns = ["action", "term", "df_num", "f", "pvalue", "calibrated_pvalue", "r2"]
            sections.append(
                self.steps._select_display_columns([*columns, self._method.criterion or "bic"])
            )
        if self.sizes is not None:
            sections.append(self.sizes)
        if self._method.name != "best_subset":
            description = _STOP_REASON_DESCRIPTIONS[self.stop_reason]
            sections.append(f"Stopped because {description} ({self.stop_reason}).")
        fit = self.fit
        summary = f"The final model has R2 {fit.r2:.4f}, adjusted {fit.adj_r2:.4f}:"
        return [*sections, summary, fit.coefficients, "For p-values that are valid, use resample."]
