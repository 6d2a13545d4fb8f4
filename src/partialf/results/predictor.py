"""Predictions and intervals from a fitted model that stores no training rows."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference.prediction import LinearPredictor
from partialf.inputs.containers.detection import create_additional_frame
from partialf.inputs.containers.frames import check_aligned
from partialf.inputs.encoding.call import CallMetadata
from partialf.inputs.encoding.encoder import Encoder
from partialf.inputs.encoding.matching import Matcher
from partialf.inputs.labels import find_label
from partialf.matrix.design_matrix import DesignMatrix
from partialf.results.table import Printable, Table
from partialf.runtime.pool import split_range
from partialf.sources.allocation import AllocationContext
from partialf.sources.rows import RowSet

_UNSEEN_POLICIES = ("raise", "nan", "mean")
_MAX_BATCH_ELEMENTS = 2**22
_MAX_REPORTED_COLUMNS = 5


def compute_t_critical_value(level: float, df_resid: float) -> float:
    """Return the two-sided critical value of Student's t for the confidence `level`."""
    if not 0 < level < 1:
        raise ParameterError(
            t"{Option('level')} must be between 0 and 1, such as 0.95; got {level!r}."
        )
    return float(-special.stdtrit(df_resid, (1 - level) / 2))


def check_unseen_policy(unseen: str) -> None:
    """Raise if `unseen` is not a valid policy for levels that are absent from the training rows."""
    if unseen not in _UNSEEN_POLICIES:
        raise ParameterError(
            t'{Option("unseen")} must be "raise", "nan" or "mean"; got {unseen!r}.'
        )


class ResidualScale(NamedTuple):
    """The residual standard error, its degrees of freedom, and whether the fit was weighted."""

    rse: float
    df_resid: float
    is_weighted: bool


@dataclass(frozen=True, eq=False, repr=False)
class Predictor(Printable):
    """A fitted model without its training data, as returned by `load`. It is thread-safe."""

    response: str
    """The response name."""
    coefficients: Table
    """The table of `Fit.coefficients`. An averaged model has only `column` and `coef`."""
    _encoder: Encoder
    _matcher: Matcher
    _linear_predictor: LinearPredictor
    _residual_scale: ResidualScale | None
    _threads: int | None = None

    @classmethod
    def _from_call(
        cls,
        call: CallMetadata,
        terms: list[int],
        coefficients: Table,
        linear_predictor: LinearPredictor,
        residual_scale: ResidualScale | None = None,
    ) -> Predictor:
        """Build the predictor of `terms`, which are indices in the encoder of `call`."""
        used_inputs = call.encoder.get_input_indices(terms)
        inputs, matcher = call.input_schema.build_matcher(call.encoder.input_names, used_inputs)
        encoder = call.encoder.select_terms(terms, inputs)
        return cls(
            call.response,
            coefficients,
            encoder,
            matcher,
            linear_predictor,
            residual_scale,
            call.threads,
        )

    @property
    def terms(self) -> list[Hashable]:
        """The term labels, excluding the intercept."""
        return list(self._encoder.labels)

    def predict(self, X: Any, covariates: Any = None, *, unseen: str = "raise") -> Floats:
        """Predict the response for new rows.

        Parameters
        ----------
        X : array, table, mapping, series or list of mappings
            The new rows. A table is matched by column label, and an array must have the training
            columns. A mapping or a pandas Series is one row.
        covariates : array, table or list of these, optional
            New values of the inputs that were supplied through `covariates` or `Fit.add`.
        unseen : {"raise", "nan", "mean"}
            The policy for a factor level that is absent from the training rows, and for a row that
            violates their linear dependencies: raise, predict NaN, or use the average effect.

        Returns
        -------
        ndarray of shape (rows,)
            The predictions.

        Notes
        -----
        A missing value raises an error if the fit used ``missing="raise"``, is imputed if the fit
        used ``"mean"``, and otherwise results in a NaN prediction.

        A ``lag`` in the formula reads the earlier rows of `X`, so `X` must include those rows, with
        their time and ``by`` columns. A lag whose source row is absent is a missing value.
        """
        has_fast_path = type(X) is dict and covariates is None and unseen in _UNSEEN_POLICIES
        if has_fast_path and (prediction := self._predict_single_row(X)) is not None:
            return np.array([prediction])
        return np.asarray(self._predict_rows(X, covariates, unseen, include_variances=False)[0])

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
        X, covariates, unseen
            See `predict`.
        kind : {"confidence", "prediction"}
            Whether the interval is for the mean response or for a new observation.
        level : float
            The coverage probability, between 0 and 1.
        weights : float, array or column label, optional
            The precision weights of the new rows. They are required for prediction intervals of a
            weighted fit.

        Returns
        -------
        ndarray of shape (rows, 2)
            The lower and upper bounds.
        """
        if kind not in ("confidence", "prediction"):
            raise ParameterError(
                t'{Option("kind")} must be "confidence" or "prediction"; got {kind!r}.'
            )
        scale = self._residual_scale
        if scale is None:
            raise ValueError(
                "predict_interval requires a single fit without absorbed factors; got a model that "
                "has no intervals, because it has absorbed factors or is an average of models. "
                "Refit the model with ols, with any absorbed factors as terms."
            )
        multiplier = compute_t_critical_value(level, scale.df_resid) * scale.rse
        predictions, variances = self._predict_rows(X, covariates, unseen, include_variances=True)
        if kind == "prediction":
            if weights is None and scale.is_weighted:
                raise ParameterError(
                    t"A prediction interval of a weighted fit requires {Option('weights')} for "
                    t"the new rows; got None. Pass a number, an array or a column label."
                )
            variances = variances + 1 / self._read_weights(X, weights, len(predictions))
        return np.asarray(predictions[:, None] + np.outer(np.sqrt(variances), [-1, 1]) * multiplier)

    def _read_weights(self, X: Any, weights: Any, row_count: int) -> Floats:
        frame = self._matcher.build_frame(X)
        if np.ndim(weights):
            weights_frame = create_additional_frame(weights, "weights", self._matcher.na_values)
            check_aligned({"X": frame, "weights": weights_frame})
            if np.ndim(weights) == 1:
                weights = weights_frame.read_column(0)
        elif isinstance(weights, str):
            weights = frame.read_column(find_label(frame.labels, weights, "column for weights"))
        values = np.asarray(1 if weights is None else weights, np.float64)
        if values.shape not in ((), (row_count,)):
            raise ParameterError(
                t"{Option('weights')} must be a scalar or have one value for each of {row_count:,} "
                t"rows; got the shape {values.shape}. Pass a number, or a vector of that length."
            )
        if not (values > 0).all():
            raise ParameterError(
                t"{Option('weights')} must be positive; got {values.min()}. Correct that weight, "
                t"or remove its row."
            )
        return values

    def _predict_rows(
        self, X: Any, covariates: Any, unseen: str, include_variances: bool
    ) -> Floats:
        """Return a (2, rows) array: the predictions, and their variances / σ² or zeros."""
        check_unseen_policy(unseen)
        encoder = self._encoder
        linear_predictor = self._linear_predictor
        inputs = self._matcher.match_inputs(X, covariates)
        if not inputs.n_rows:
            return np.empty((2, 0))
        row_set = RowSet(inputs.n_rows, is_centred=False)
        variance_rank = len(linear_predictor.variance_factor) if include_variances else 0
        vectors = np.vstack(
            (linear_predictor.slopes, linear_predictor.variance_factor[:variance_rank])
        )
        with AllocationContext(self._threads, inputs.n_rows * len(linear_predictor.slopes)):
            numeric_matrix = encoder.select_numeric_inputs(inputs, row_set)
            values = encoder.evaluate_variables(inputs)
            coded_values = encoder.encode_factors(values, row_set, unseen)
            matrix = encoder.build_matrix(numeric_matrix, coded_values, unseen == "mean")
            products = self._multiply_rows(matrix, vectors, unseen)
            variances = np.square(
                products[1:] + linear_predictor.variance_offset[:variance_rank, None]
            ).sum(axis=0)
            result = np.array([products[0] + linear_predictor.mean_response, variances])
            if np.isfinite(result).all():
                return result
            # The missing-value scan also raises the error for an infinite input value.
            missing_values = encoder.find_missing_values(numeric_matrix, values)
        if missing_values.counts and encoder.missing == "raise":
            raise ParameterError(
                t"The new data has missing values (NaN or null) in "
                t"{missing_values.format_column_counts()}. "
                t"Impute or remove those rows, or refit with {Option('missing', 'mean')} to impute "
                t"the column means, or with {Option('missing', 'drop')} to predict NaN."
            )
        return result

    def _multiply_rows(self, matrix: DesignMatrix, vectors: Floats, unseen: str) -> Floats:
        """Return ``vectors @ (x − centre)`` for each row x, with shape (len(vectors), rows)."""
        linear_predictor = self._linear_predictor
        products = matrix.backend.combine_columns(vectors, linear_predictor.centre)
        if not linear_predictor.constraints:
            return products
        # A row within the unscaled tolerances cannot violate a constraint, so it is not rechecked.
        deviations = np.abs(
            matrix.backend.combine_columns(
                linear_predictor.constraints.matrix, linear_predictor.centre
            )
        )
        recheck_rows = np.flatnonzero(
            (deviations > linear_predictor.constraints.tolerances[:, None]).any(axis=0)
        )
        if not len(recheck_rows):
            return products
        columns = np.arange(len(linear_predictor.slopes))
        for batch in split_range(len(recheck_rows), _MAX_BATCH_ELEMENTS // len(columns)):
            rows = recheck_rows[batch]
            values = matrix.select_rows(matrix.row_set.select_rows(rows)).read_columns(columns)
            centred_values = values - linear_predictor.centre[:, None]
            products[:, rows] = vectors @ self._apply_unseen_policy(centred_values, rows, unseen)
        return products

    def _apply_unseen_policy(
        self, centred_values: Floats, row_indices: Ints, unseen: str
    ) -> Floats:
        """Apply `unseen` to rows that violate the fit's aliasing constraints.

        `centred_values` has the shape (columns, rows), and is overwritten and returned.
        """
        aliases = self._linear_predictor.constraints
        if aliases is None or not (violations := aliases.find_violations(centred_values)).any():
            return centred_values
        is_invalid = violations.any(axis=0)
        if unseen == "raise":
            row = is_invalid.argmax()
            constraint = aliases.matrix[violations[:, row].argmax()]
            magnitudes = np.abs(constraint * aliases.column_scales)
            columns = np.flatnonzero(magnitudes > 1e-6 * magnitudes.max())
            all_names = self._encoder.get_column_names(range(len(self.terms)))
            names = [all_names[column] for column in columns[-_MAX_REPORTED_COLUMNS:]]
            raise ParameterError(
                t"The fit cannot predict row {row_indices[row]} (zero-based). The columns {names} "
                t"were aliased in the training rows, for example by an unobserved combination of "
                t"levels, and this row violates that dependency. Pass {Option('unseen', 'mean')} "
                t"to use the average effect, or {Option('unseen', 'nan')} to predict NaN."
            )
        if unseen == "mean":
            centred_values[:, is_invalid] = aliases.project_rows(centred_values[:, is_invalid])
        else:
            centred_values[:, is_invalid] = np.nan
        return centred_values

    @cached_property
    def _input_effects(self) -> list[tuple[Hashable, Any]] | None:
        """Each input's label, with its (centre, slope) or a mapping from level to effect.

        The list is None unless every term is a numeric column or a factor from X.
        """
        encoder = self._encoder
        linear_predictor = self._linear_predictor
        if (
            linear_predictor.constraints
            or self._matcher.additional_inputs
            or self._matcher.na_values
        ):
            return None
        input_effects: list[tuple[Hashable, Any]] = []
        start = 0
        for block, width in zip(
            encoder.blocks.tolist(), encoder.block_widths.tolist(), strict=True
        ):
            centre = linear_predictor.centre[start : start + width]
            slopes = linear_predictor.slopes[start : start + width]
            start += width
            if block >= 0:
                input_effects.append((encoder.input_names[block], (centre.item(), slopes.item())))
                continue
            product = encoder.products[~block]
            variable = product.variables[0]
            coding = product.codings[0]
            factor = variable.factor
            if len(product.variables) > 1 or variable.code or not factor:
                return None
            if product.categorical_factor:
                level_rows = RowSet(len(factor.levels))
                indicators = factor.build_indicator_matrix(
                    level_rows.indices, coding, level_rows, False
                )
                effects = indicators.backend.combine_columns(slopes[None], centre)[0]
            else:
                effects = (factor.build_coding_matrix(coding) - centre) @ slopes
            level_effects = dict(zip(factor.levels, effects.tolist(), strict=True))
            input_effects.append((variable.name, level_effects))
        return input_effects

    def _predict_single_row(self, row: dict[Hashable, Any]) -> float | None:
        """Predict `row` without allocating arrays, or return None to use `_predict_rows`."""
        if not self._input_effects:
            return None
        prediction = self._linear_predictor.mean_response
        for label, effect in self._input_effects:
            value = row.get(label)
            if isinstance(effect, dict) and isinstance(value, str | int) and value in effect:
                prediction += effect[value]
            elif isinstance(effect, tuple) and isinstance(value, float | int):
                centre, slope = effect
                prediction += (value - centre) * slope
            else:
                return None
        return prediction if isfinite(prediction) else None

    def _build_sections(self) -> list[str | Table]:
        return [f"Predictor of {self.response}", self.coefficients]
