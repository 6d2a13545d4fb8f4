"""The result of a search repeated on row splits."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference.correlation import Correlation
from partialf.inputs.design import Design
from partialf.inputs.encoding.encoder import Encoder
from partialf.results import plots, saving
from partialf.results.predictor import Predictor
from partialf.results.table import Printable, Table, make_read_only, to_object_array
from partialf.search.cross_validation import ErrorCurve
from partialf.search.resampling import EnsembleSize, ResamplingResult

_MAX_DISPLAYED_TERMS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Resampling(Printable):
    """The selection frequency and p-value of each term, and the average of the selected models.

    `resample` returns this class. Its only per-row attribute is `held_out_predictions`.
    """

    table: Table
    """The `term`, `frequency`, `coef` and `pvalue` of each selected term, by descending frequency.

    `coef` is the mean over all splits, with 0 where the term was not selected. It is NaN for a term
    of several columns.
    """
    cv: Table | None
    """With ``criterion="cv"``, the averaged model's held-out `mse` and its `stderr`, by `size`."""
    correlation: Correlation | None
    """The estimated parameters of the `correlation` option, or None if it was not set."""
    selections: list[list[Hashable]]
    """For each split, the labels of the selected terms in order of entry, without covariates."""
    _held_out_predictions: Floats | None
    _predictor: Predictor
    _summary: str
    _encoder: Encoder
    _ids: Ints
    """The index in `_encoder` of each term of `_predictor`."""

    @property
    def terms(self) -> list[Hashable]:
        """The labels of the terms that at least one search selected, in the order of `table`."""
        return list(self.table["term"])

    @property
    def pvalue(self) -> Floats:
        """The family-wise held-out p-value of each of `terms`, or NaN with ``criterion="cv"``."""
        return np.asarray(self.table["pvalue"])

    @property
    def held_out_predictions(self) -> Floats:
        """For each input row, the mean prediction of the models for which that row is a test row.

        The value is NaN for a row that is in no test set, or that the call excluded.
        """
        if self._held_out_predictions is None:
            raise ValueError(
                "held_out_predictions requires the training rows, which a pickled or copied "
                "estimator omits. Read this attribute before pickling, or fit the estimator again."
            )
        return self._held_out_predictions

    def _copy_without_rows(self) -> Resampling:
        """Return a result that has no value per training row."""
        return replace(self, _held_out_predictions=None)

    def predict(self, X: Any, covariates: Any = None, *, unseen: str = "raise") -> Floats:
        """Predict the response with the averaged model.

        Parameters
        ----------
        X : array, table, mapping, series or list of mappings
            The new rows. A table is matched by column label, and an array by position.
        covariates : array, table or list of these, optional
            New values of the covariates that were passed separately from `X`.
        unseen : {"raise", "nan", "mean"}
            The policy for a level that is absent from the fitted rows. See `Predictor.predict`.

        Returns
        -------
        ndarray of shape (rows,)
            The predicted values.
        """
        return self._predictor.predict(X, covariates, unseen=unseen)

    def save(self, path: saving.Destination) -> None:
        """Write the averaged model as JSON for `load`. The loaded model has no intervals.

        Parameters
        ----------
        path : str, path-like or file object
            The output file. A file object may be binary or text, and is left open.
        """
        saving.save_predictor(self._predictor, path)

    def plot(self, kind: str = "frequency", *, ax: Any = None) -> Any:
        """Plot the selection frequencies or the held-out errors.

        Parameters
        ----------
        kind : {"frequency", "cv"}
            "frequency" shows the 20 most frequent terms. "cv" shows the error by model size, and
            requires a result of ``criterion="cv"``.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.

        Returns
        -------
        matplotlib.axes.Axes
            The axes of the plot.
        """
        plots.check_kind(kind, ("frequency", "cv"))
        if kind == "frequency":
            return plots.plot_selection_frequencies(self.table[:_MAX_DISPLAYED_TERMS], ax)
        if self.cv is None:
            raise ParameterError(
                t"{Option('kind', 'cv')} requires held-out errors; got a result whose attribute "
                t"cv is None. Pass {Option('criterion', 'cv')} to resample."
            )
        return plots.plot_errors_by_size(self.cv, None, ax)

    def _build_sections(self) -> list[str | Table]:
        if not len(self.table):
            return [self._summary, "No search selected a term."]
        title = f"Terms selected at least once: {len(self.table):,}. Highest frequencies:"
        table = self.table[:_MAX_DISPLAYED_TERMS]
        if self.cv is not None:
            return [
                self._summary,
                title,
                table._select_display_columns(["term", "frequency", "coef"]),
            ]
        note = (
            "The p-values are from held-out rows, and are adjusted for selection and multiplicity."
        )
        return [self._summary, title, table, note]


def build_error_table(errors: ErrorCurve) -> Table:
    """Return `errors` as a table of `size`, `mse` and `stderr`."""
    return Table({"size": np.arange(len(errors.mse)), "mse": errors.mse, "stderr": errors.stderr})


def build_resampling(design: Design, result: ResamplingResult, summary: str) -> Resampling:
    """Attach the labels of `design`, which includes all selected products, to `result`."""
    call = design.call
    problem = design.problem
    terms = result.terms
    average = result.predictor
    members = np.concatenate((problem.covariates, terms))
    first_columns = problem.terms.get_bounds(members)[len(problem.covariates) : -1]
    columns = {
        "term": to_object_array([design.labels[term] for term in terms.tolist()]),
        "frequency": result.frequencies,
        "coef": np.where(problem.terms.widths[terms] == 1, average.slopes[first_columns], np.nan),
        "pvalue": result.pvalues,
    }
    table = Table(columns, call.dropped_rows_note)[np.argsort(-result.frequencies, kind="stable")]
    names = call.encoder.get_column_names(members)
    values = average.slopes.copy()
    if problem.row_set.is_centred:
        names = ["Intercept", *names]
        values = np.append(average.mean_response - average.slopes @ average.centre, values)
    coefficients = Table({"column": to_object_array(names), "coef": values})
    predictor = Predictor._from_call(call, members.tolist(), coefficients, average)
    evaluation = result.evaluation
    cv = build_error_table(evaluation.errors) if isinstance(evaluation, EnsembleSize) else None
    summary = f"{summary}\n{call.row_count_note}"
    selections = [[design.labels[term] for term in terms.tolist()] for terms in result.selections]
    predictions = np.full(call.input_row_count, np.nan)
    predictions[call.row_set.indices] = result.held_out_predictions
    return Resampling(
        table,
        cv,
        call.correlation,
        selections,
        make_read_only(predictions),
        predictor,
        summary,
        call.encoder,
        members,
    )
