"""Feature selectors for scikit-learn pipelines."""

from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted
lazy import pandas

from partialf.api.array_tests import convert_to_classes
from partialf.api.screening import screen
from partialf.api.search_rules import RULE_OPTIONS
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.detection import create_frame
from partialf.inputs.containers.frames import FrameSource
from partialf.inputs.design import Design
from partialf.inputs.factors import Labels
from partialf.inputs.labels import convert_labels_to_array
from partialf.options import Options, ScreenOptions, add_option_fields
from partialf.sklearn.base import EXCLUDED_OPTIONS, Estimator, SearchEstimator, has_mask, is_table


def _check_target(target: str | None) -> None:
    if target not in (None, "classes"):
        raise ParameterError(
            t'{Option("target")} must be None or "classes"; got {target!r}. Pass "classes" if y '
            t"holds numeric class labels, and otherwise None."
        )


class _Selector(SelectorMixin, Estimator):
    support_: NDArray[np.bool_]

    def _get_support_mask(self) -> NDArray[np.bool_]:
        check_is_fitted(self)
        return self.support_

    def _has_text_labels(self) -> bool:
        return all(isinstance(label, str) for label in self._labels)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """Return the names of the columns that `transform` keeps.

        Parameters
        ----------
        input_features : array_like of str, optional
            The names of the input columns. The default is the column names or variant ids of the
            training data, or ``x0, x1, ...`` if it has none.

        Returns
        -------
        ndarray of str
            One name per output column.
        """
        check_is_fitted(self)
        if input_features is None and self._has_text_labels():
            input_features = list(self._labels)
        return np.asarray(super().get_feature_names_out(input_features))

    def _check_variant_ids(self, X: FrameSource) -> None:
        if not self._has_text_labels():
            return
        labels = zip(self._labels, create_frame(X, "X").labels, strict=True)
        for index, (expected, actual) in enumerate(labels):
            if actual != expected:
                raise ValueError(
                    f"X must have the variants of the training data in the same order; variant "
                    f"{index} is {actual!r}, expected {expected!r}. Reorder them with "
                    "X.subset(variants=...)."
                )

    def transform(self, X: Any) -> Any:
        """Reduce `X` to the covariates and the selected columns.

        Parameters
        ----------
        X : array, sparse matrix, table or Genotypes
            Data with the columns of the training data.

        Returns
        -------
        array, sparse matrix or table
            The retained columns in input order. A table with non-numeric columns remains a table.
        """
        indices = self.get_support(indices=True).tolist()
        if isinstance(X, FrameSource):
            genotypes = self._validate_features(X, reset=False)
            self._check_variant_ids(genotypes)
            return np.asarray(genotypes[:, indices])
        if has_mask(X) or hasattr(X, "dask"):
            return self._validate_features(X, reset=False)[:, indices]
        if not is_table(X) or not indices:
            return super().transform(X)
        X = self._validate_features(X, reset=False)
        if hasattr(X, "iloc"):
            table = nw.from_native(X.iloc[:, indices])
        else:
            table = nw.from_native(X)[:, indices]
        is_numeric = all(dtype.is_numeric() for dtype in table.schema.values())
        output_format = getattr(self, "_sklearn_output_config", {}).get("transform")
        if is_numeric and (output_format or get_config()["transform_output"]) == "default":
            return table.to_numpy()
        return table.to_native()


@dataclass(repr=False, eq=False)
@add_option_fields(ScreenOptions, excluded_names=(*EXCLUDED_OPTIONS, "groups"))
class ScreenSelector(_Selector):
    """Select the columns whose partial F-test is significant, or the `k` most significant.

    Each column is tested separately. To select columns jointly, use `StepwiseSelector` on all
    columns: the search needs no prior screen, and its thresholds do not adjust for a prior screen.

    Parameters
    ----------
    k : int, optional
        The number of columns to select by calibrated p-value, excluding covariates. It overrides
        `alpha`.
    alpha : float
        The significance level for the calibrated p-values after `correction`.
    correction : {"fdr_bh", "holm", "bonferroni", None}
        The multiple-testing correction.
    covariates : list, optional
        Labels or indices of the columns that are in every model. `transform` keeps them.
    permutations : int, optional
        The number of permutations for family-wise error control. It overrides `correction`.
    weights_are_counts : bool
        Whether `sample_weight` is passed as ``frequencies=`` instead of ``weights=``.
    target : {None, "classes"}
        With "classes", a numeric `y` holds class labels. A text or categorical `y` is always
        treated as class labels.
    time, absorb, clusters : optional
        As for `partialf.screen`, given as labels or indices of columns of X. Two `clusters` give
        two-way clustering. These columns are not tested. `transform` drops `time` and `clusters`.
    cov, lags : optional
        A robust covariance type, and the maximum lag of ``cov="HAC"``.
    calibrate, moderated, interact, correlation, intercept, rng, missing, na_values, threads
        See `partialf.screen`.

    Attributes
    ----------
    scores_, pvalues_ : ndarray
        The F statistic and uncalibrated p-value of each column; NaN for covariates and untestable
        columns.
    screening_ : Screening
        The result of `partialf.screen`.
    """

    k: int | None = None
    alpha: float = 0.05
    correction: str | None = "fdr_bh"
    covariates: Any = None
    _: KW_ONLY
    target: str | None = None
    weights_are_counts: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Test each column of `X` against `y`.

        Parameters
        ----------
        X : array, sparse matrix, table or Genotypes
            The training data, of shape (rows, columns).
        y : array_like
            The response or class label of each row.
        sample_weight : array_like, optional
            The weight of each row. See `weights_are_counts`.

        Returns
        -------
        self
            The fitted selector.
        """
        if self.k is None and not 0 <= self.alpha <= 1:
            raise ParameterError(
                t"{Option('alpha')} must be in [0, 1]; got {self.alpha!r}. Pass a significance "
                t"level, such as 0.05."
            )
        _check_target(self.target)
        X, y = self._validate_inputs(X, y)
        options = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if name in ScreenOptions.__annotations__
        }
        options = self._resolve_column_options(options)
        covariates = self._resolve_labels(self.covariates) or []
        options.update(self._get_weight_option(sample_weight), covariates=covariates or None)
        if self.k is not None:
            options["permutations"] = None
        if np.isscalar(options["interact"]):
            covariates = [*covariates, *(self._resolve_labels(options["interact"]) or [])]
            options["interact"] = covariates[-1]
        screening = self.screening_ = screen(
            X, convert_to_classes(y) if self.target else y, **options
        )
        self.support_ = np.zeros(self.n_features_in_, np.bool_)
        kept_labels = [*covariates, *(options["absorb"] or [])]
        self.support_[[self._labels.index(label) for label in kept_labels]] = True
        is_tested = ~self.support_
        for label in self._get_reserved_labels():
            is_tested[self._labels.index(label)] = False
        tested_columns = np.flatnonzero(is_tested)
        self.scores_, self.pvalues_ = np.full((2, self.n_features_in_), np.nan)
        self.scores_[tested_columns] = screening.f
        self.pvalues_[tested_columns] = screening.pvalue
        if self.k is not None:
            self.support_[tested_columns[screening._rank_tests(self.k)]] = True
            return self
        if screening.fwer_pvalue is not None:
            pvalues = screening.fwer_pvalue
        elif self.correction:
            pvalues = screening.adjusted_pvalue(self.correction)
        else:
            pvalues = screening.calibrated_pvalue
        self.support_[tested_columns] = pvalues <= self.alpha
        return self


@dataclass(repr=False, eq=False, kw_only=True)
class StepwiseSelector(_Selector, SearchEstimator):
    """Select columns by a stepwise or best-subset search, and keep the covariates.

    For two classes, the response is the indicator of one class. For more classes, or without an
    intercept, there is one one-vs-rest search per class, and the union of their terms is kept. The
    default thresholds are then divided by the number of classes. Explicit thresholds, `criterion`,
    `permutations`, `min_terms` and `max_terms` apply to each search unchanged.

    Parameters
    ----------
    direction : {"both", "forward", "backward", "best_subset"}
        The search algorithm. With ``criterion="cv"``, "both" runs a forward search.
    target : {None, "classes"}
        With "classes", a numeric `y` holds class labels. A text or categorical `y` is always
        treated as class labels.
    weights_are_counts : bool
        Whether `sample_weight` is passed as ``frequencies=`` instead of ``weights=``.
    **options
        See `partialf.stepwise`. Here `covariates` must be labels or indices of columns, and
        `criterion` overrides the thresholds, with a warning. Set ``min_terms=1`` if the next step
        requires a column. With `cov` or `clusters`, the robust test decides each move. Columns
        named by `time`, `clusters` or `absorb` are not candidates, and `transform` keeps only the
        `absorb` columns.

    Attributes
    ----------
    selection_ : Selection
        The result of the search, if there is only one search.
    classes_ : ndarray
        The class labels, if `y` holds classes.
    estimators_ : list of StepwiseSelector
        The one-vs-rest searches in the order of `classes_`, if there are several searches.
    """

    target: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Run the search.

        Parameters
        ----------
        X : array, sparse matrix, table or Genotypes
            The training data, of shape (rows, columns).
        y : array_like
            The response or class label of each row.
        sample_weight : array_like, optional
            The weight of each row. See `weights_are_counts`.
        groups : array_like, optional
            The group of each row, for the splitter in `cv`. A fold count then means `GroupKFold`.

        Returns
        -------
        self
            The fitted selector.
        """
        _check_target(self.target)
        for name in ("selection_", "classes_", "estimators_"):
            self.__dict__.pop(name, None)
        X, y = self._validate_inputs(X, y)
        if self.target or isinstance(create_frame(y, "y").read_column(0), Labels):
            self._fit_classes(X, y, sample_weight, groups)
            return self
        self._run_search(X, y, sample_weight, groups)
        selection_data = self.selection_._data
        self.support_ = np.zeros(self.n_features_in_, np.bool_)
        self.support_[selection_data.call.encoder.get_input_indices(selection_data.term_ids)] = True
        return self

    def _build_class_design(self, X: Any, y: Any, sample_weight: Any) -> Design:
        """Encode the data, which determines the candidate terms and the classes of fitted rows."""
        parameters = self.get_params(deep=False)
        names = (
            "groups",
            "covariates",
            "missing",
            "na_values",
            "correlation",
            "time",
            "clusters",
            "absorb",
        )
        options = self._resolve_column_options({name: parameters[name] for name in names})
        options |= self._get_weight_option(sample_weight)
        if options["groups"] is None:
            options["covariates"] = self._resolve_labels(options["covariates"])
        return Design(
            X, convert_to_classes(y) if self.target else y, Options(**options), classes=True
        )

    def _fit_classes(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        parameters = self.get_params(deep=False) | {"target": None}
        design = self._build_class_design(X, y, sample_weight)
        labels = design.responses.classes
        assert labels is not None
        class_codes = np.unique(labels.codes[design.problem.row_set.indices])
        class_count = len(class_codes)
        row_count = design.problem.row_set.n_obs
        if not 2 <= class_count < row_count:
            raise ValueError(
                f"y must have at least 2 classes, and fewer classes than observations; got "
                f"{class_count:,} class labels in {row_count:g} observations. For a numeric "
                "response, pass numbers with target=None."
            )
        self.classes_ = convert_labels_to_array([labels.levels[code] for code in class_codes])
        if class_count == 2 and parameters["intercept"]:
            class_codes = class_codes[1:]  # Both indicators give the same tests.
        elif all(parameters[name] is None for name in RULE_OPTIONS):
            candidate_count = parameters["n_candidates"] or len(design.problem.candidates)
            parameters["n_candidates"] = class_count * candidate_count
        estimators = []
        for code in class_codes:
            indicator: Any = np.where(labels.codes < 0, np.nan, labels.codes == code)
            if hasattr(y, "iloc"):
                indicator = pandas.Series(indicator, y.index)
            # Every per-class search uses the same random state, so the order of the classes has no
            # effect.
            estimator = type(self)(**parameters | {"rng": deepcopy(parameters["rng"])})
            estimators.append(estimator.fit(X, indicator, sample_weight, groups))
        self.support_ = np.any([estimator.support_ for estimator in estimators], axis=0)
        if len(estimators) == 1:
            self.selection_ = estimators[0].selection_
        else:
            self.estimators_ = estimators
