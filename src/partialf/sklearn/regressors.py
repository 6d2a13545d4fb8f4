"""Regressors for scikit-learn pipelines."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from partialf.api.resampling import resample
from partialf.api.search_rules import RULE_OPTIONS
from partialf.arrays import Ints
from partialf.inputs.containers.detection import create_frame, is_record_list
from partialf.inputs.encoding.encoder import Encoder
from partialf.options import SearchOptions, add_option_fields
from partialf.results.batch_predictor import BatchPredictor
from partialf.results.fit import Fit
from partialf.results.predictor import Predictor
from partialf.results.selection_batch import SelectionBatch
from partialf.results.table import to_object_array
from partialf.sklearn.base import EXCLUDED_OPTIONS, SearchEstimator, SplittingEstimator, is_table


class _Regressor(RegressorMixin, SplittingEstimator):
    unseen: str
    groups: Any

    _predictor: Predictor | BatchPredictor
    _encoders: list[Encoder]
    """The encoder of each response."""
    coef_: NDArray[np.float64]
    intercept_: Any

    def _compute_coefficients(
        self, predictor: Predictor, encoder: Encoder, term_ids: Ints
    ) -> tuple[NDArray[np.float64], float]:
        """Return `coef_` and `intercept_` of `predictor`, a model of the encoder's `term_ids`."""
        terms = encoder.terms
        linear_predictor = predictor._linear_predictor
        coef = np.zeros(terms.starts[-1])
        coef[terms.get_columns(term_ids)] = linear_predictor.slopes
        has_intercept = predictor.coefficients["column"][:1].tolist() == ["Intercept"]
        intercept = float(
            predictor.coefficients["coef"][0]
            if has_intercept
            else linear_predictor.mean_response - linear_predictor.slopes @ linear_predictor.centre
        )
        return coef[self._compute_input_order(encoder)], intercept

    def _compute_input_order(self, encoder: Encoder) -> Any:
        """Return the index that reorders design columns from term order to input order."""
        if self.groups is None:
            return slice(None)
        input_indices = encoder.get_input_indices(range(len(encoder.labels)))
        return np.repeat(input_indices, encoder.block_widths).argsort(kind="stable")

    def _get_column_names(self, encoder: Encoder) -> NDArray[Any]:
        """Return the names of the design columns of `encoder`, in input order."""
        names = encoder.get_column_names(range(len(encoder.labels)))
        return to_object_array(names)[self._compute_input_order(encoder)]

    @property
    def coef_names_(self) -> NDArray[Any]:
        """The name of each element along the last axis of `coef_`."""
        names = list(map(self._get_column_names, self._encoders))
        return names[0] if len(names) == 1 else to_object_array(dict.fromkeys(chain(*names)))

    def _omits_reserved_columns(self, X: Any) -> bool:
        """Return whether the table `X` omits reserved training columns and no other columns."""
        reserved_labels = set(self._get_reserved_labels())
        if not (reserved_labels and is_table(X)):
            return False
        omitted_labels = set(self._labels).difference(create_frame(X, "X").labels)
        return bool(omitted_labels) and omitted_labels <= reserved_labels

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict the response.

        Parameters
        ----------
        X : array, table, mapping, series or list of mappings
            Data with the columns of the training data. A mapping or a series may be one row. A
            table may omit the columns of `time`, `clusters` and `RandomIntercept`.

        Returns
        -------
        ndarray
            One prediction per row, with one column per response if the training `y` had several.
        """
        check_is_fitted(self)
        is_row = isinstance(X, Mapping) and not hasattr(X, "shape")
        is_series = hasattr(X, "iloc") and X.ndim == 1
        if not (is_row or is_series or is_record_list(X) or self._omits_reserved_columns(X)):
            X = self._validate_features(X, reset=False)
            if is_table(X) and isinstance(self._labels, range):
                X = nw.from_native(X).to_numpy()  # A model fitted on an array ignores labels.
        return self._predictor.predict(X, unseen=self.unseen)


@dataclass(repr=False, eq=False, kw_only=True)
class StepwiseRegressor(_Regressor, SearchEstimator):
    """Least-squares regression on the terms that a search selects.

    Parameters
    ----------
    direction : {"both", "forward", "backward", "best_subset"}
        The search algorithm. See `StepwiseSelector` for its options.
    unseen : {"mean", "nan", "raise"}
        The policy for a factor level that does not occur in the training data.

    Attributes
    ----------
    selection_ : Selection or SelectionBatch
        The result of the search, or of `partialf.select_many` if `y` has several columns.
    coef_ : ndarray of shape (columns,) or (responses, columns)
        One coefficient per design column, which is 0 if its term is not selected.
    coef_names_ : ndarray
        The names of the design columns. A factor has several columns.
    intercept_ : float or ndarray of shape (responses,)
        The constant term.
    """

    unseen: str = "mean"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.direction != "best_subset"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Run the search and fit the selected terms.

        Parameters
        ----------
        X : array, sparse matrix, table or Genotypes
            The training data, of shape (rows, columns).
        y : array_like of shape (rows,) or (rows, responses)
            The responses. Each response has a separate search. Several responses require a
            `direction` other than "best_subset". A single column is treated as a vector.
        sample_weight : array_like, optional
            The weight of each row. See `weights_are_counts`.
        groups : array_like, optional
            The group of each row, for the splitter in `cv`. A fold count then means `GroupKFold`.

        Returns
        -------
        self
            The fitted regressor.
        """
        self._run_search(X, y, sample_weight, groups)
        result = self.selection_
        if isinstance(result, SelectionBatch):
            self._set_batch_attributes(result)
            return self
        fit = result.fit
        self._predictor, self._encoders = fit._predictor, [fit._call.encoder]
        self.coef_, self.intercept_ = self._get_fit_coefficients(fit)
        return self

    def _get_fit_coefficients(self, fit: Fit) -> tuple[NDArray[np.float64], float]:
        term_ids = np.array(fit._predictor_term_ids, np.int64)
        return self._compute_coefficients(fit._predictor, fit._call.encoder, term_ids)

    def _set_batch_attributes(self, batch: SelectionBatch) -> None:
        """Set the fitted attributes from `batch`. Raise if the search of any response failed."""
        # The estimator must not retain X, from which `batch` builds its selections.
        self.selection_ = batch = batch._convert_selections(lambda selection: selection)
        fits = [batch[response].fit for response in batch]
        self._predictor = batch._predictor
        self._encoders = list({id(fit._call.encoder): fit._call.encoder for fit in fits}.values())
        coefs, intercepts = zip(*map(self._get_fit_coefficients, fits), strict=True)
        self.intercept_ = np.array(intercepts)
        if len(self._encoders) == 1:
            self.coef_ = np.array(coefs)
            return
        # The responses can differ in their factor levels and in their selected interactions.
        index_by_name = {name: index for index, name in enumerate(self.coef_names_)}
        self.coef_ = np.zeros((len(fits), len(index_by_name)))
        for row, coef, fit in zip(self.coef_, coefs, fits, strict=True):
            row[[index_by_name[name] for name in self._get_column_names(fit._call.encoder)]] = coef


@dataclass(repr=False, eq=False)
@add_option_fields(
    SearchOptions,
    excluded_names=(*EXCLUDED_OPTIONS, *RULE_OPTIONS, "rng", "n_candidates", "calibrate", "start"),
)
class AveragedRegressor(_Regressor):
    """The average of forward searches on row subsamples, with the size set by held-out error.

    The estimator wraps ``partialf.resample(..., criterion="cv")``. Its prediction error is similar
    to the prediction error of the lasso.

    Parameters
    ----------
    splits : int
        The number of searches.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None
        The seed or generator for the subsamples.
    cv, min_terms, max_terms, interactions, correlation, time, absorb, cov, lags, clusters, groups,
    intercept, missing, na_values, threads
        See `partialf.resample`.
    covariates, weights_are_counts, unseen
        See `StepwiseRegressor`.

    Attributes
    ----------
    resampling_ : Resampling
        The result of `partialf.resample`.
    coef_, coef_names_, intercept_
        See `StepwiseRegressor`.
    """

    splits: int = 100
    random_state: Any = 0
    _: KW_ONLY
    weights_are_counts: bool = False
    unseen: str = "mean"

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "resampling_" in state:
            state["resampling_"] = self.resampling_._copy_without_rows()
        return state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Run the searches and average their models.

        Parameters
        ----------
        X : array, sparse matrix, table or Genotypes
            The training data, of shape (rows, columns).
        y : array_like
            The response of each row.
        sample_weight : array_like, optional
            The weight of each row. See `weights_are_counts`.
        groups : array_like, optional
            The group of each row, for the splitter in `cv`. A fold count then means `GroupKFold`.

        Returns
        -------
        self
            The fitted regressor.
        """
        X, y = self._validate_inputs(X, y)
        options = self._resolve_column_options(self.get_params(deep=False))
        options |= self._get_weight_option(sample_weight)
        seed = options.pop("random_state")
        rng = seed.randint(2**31) if isinstance(seed, np.random.RandomState) else seed
        del options["weights_are_counts"], options["unseen"]
        if self.groups is None:
            options["covariates"] = self._resolve_labels(options["covariates"])
        if groups is not None:
            options["cv"] = self._split_groups(y, groups)
        resampling = self.resampling_ = resample(X, y, criterion="cv", rng=rng, **options)
        self._predictor, self._encoders = resampling._predictor, [resampling._encoder]
        self.coef_, self.intercept_ = self._compute_coefficients(
            resampling._predictor, resampling._encoder, resampling._ids
        )
        return self
