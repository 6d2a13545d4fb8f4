"""The base classes of the estimators: input validation and search parameters."""

import reprlib
import warnings
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import GroupKFold
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.validation import validate_data

from partialf.api.many_selections import select_many
from partialf.api.selection import backward, forward, stepwise
from partialf.api.subsets import best_subset
from partialf.errors import Option, ParameterError, ParameterWarning
from partialf.inputs.containers.detection import check_no_stored_index, create_frame
from partialf.inputs.containers.frames import FrameSource
from partialf.inputs.labels import Names, convert_to_list, find_labels, is_boolean
from partialf.options import Options, SearchOptions, add_option_fields

_SEARCH_FUNCTIONS: frozendict[str, Any] = frozendict(
    forward=forward, backward=backward, both=stepwise, best_subset=best_subset
)
_THRESHOLD_OPTIONS = (
    "p_enter",
    "p_remove",
    "f_enter",
    "f_remove",
    "permutations",
    "n_candidates",
    "calibrate",
)
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def is_table(X: Any) -> bool:
    return bool(nw.dependencies.is_into_dataframe(X))


def has_mask(X: Any) -> bool:
    """Return whether `X` has masked values. scikit-learn's validation would discard the mask."""
    return any(map(np.ma.is_masked, X if isinstance(X, list | tuple) else [X]))


def _is_column_reference(value: Any) -> bool:
    """Return whether `value` is one or two column labels or indices, as opposed to row data."""
    if isinstance(value, list | tuple):
        return len(value) <= 2 and all(map(np.isscalar, value))
    return bool(np.isscalar(value))


class Estimator(BaseEstimator):
    """The base of all estimators, which validates X and y and resolves column labels."""

    missing: str
    weights_are_counts: bool
    _labels: Names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Validate the shape and feature names of `X`, and record them if `reset` is true.

        During `fit`, the first pass over the data detects non-finite values instead.
        """
        requires_finite = not reset and self.missing == "raise"
        if has_mask(X):
            X = np.ma.array(X)
        elif not (
            is_table(X) or hasattr(X, "dask") or hasattr(X, "indexes") or isinstance(X, FrameSource)
        ):
            X = check_array(
                X, accept_sparse=["csr", "csc"], ensure_all_finite=requires_finite, estimator=self
            )
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _validate_inputs(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Record the column labels of `X`, and return the validated `X` and `y`.

        `y` is 1-D, unless it has several columns and the estimator has the tag `multi_output`.
        """
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. Call "
                "fit(X, y)."
            )
        if hasattr(X, "iloc") and is_table(X) and X.columns.inferred_type == "string":
            # For a wide table, extracting names with validate_data is slower than the screen.
            self.feature_names_in_ = np.array(X.columns, object)
            self.n_features_in_ = X.shape[1]
            self._labels = self.feature_names_in_.tolist()
        else:
            X = self._validate_features(X, reset=True)
            has_labels = is_table(X) or isinstance(X, FrameSource)
            self._labels = create_frame(X, "X").labels if has_labels else range(X.shape[1])
        check_no_stored_index(self._labels, "X")
        if is_table(y) and y.shape[1] == 1:
            y = nw.from_native(y)[:, 0].to_native()
        elif hasattr(y, "dask"):
            y = y.compute()
        if has_mask(y):
            y = np.ma.array(y, float).filled(np.nan)
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        is_multi_output = self.__sklearn_tags__().target_tags.multi_output
        if is_multi_output and len(shape) == 2 and shape[1] > 1:
            return X, y if is_table(y) else check_array(y, ensure_all_finite=False, input_name="y")
        if len(getattr(y, "shape", ())) != 1:
            y = column_or_1d(y, warn=not is_multi_output)
        return X, y

    def _get_weight_option(self, sample_weight: Any) -> dict[str, Any]:
        """Return `sample_weight` as the `frequencies` or `weights` option."""
        return {"frequencies" if self.weights_are_counts else "weights": sample_weight}

    def _resolve_labels(self, columns: Any) -> list[Hashable] | None:
        """Convert `columns`, which contains labels, indices or a Boolean mask, to labels."""
        if columns is None:
            return None
        labels = self._labels
        keys = convert_to_list(columns)
        if not all(map(np.isscalar, keys)):
            raise ValueError(
                "In an estimator, covariates, absorb, interact and start must be column labels or "
                f"indices of X; got {type(columns).__name__} with non-scalar elements. Add that "
                "data to X, and pass its labels."
            )
        if keys and all(map(is_boolean, keys)):
            return [labels[index] for index in find_labels(labels, columns, "column")]
        valid_indices = range(len(labels))
        return [
            labels[int(key)]
            if key not in labels and isinstance(key, int | np.integer) and key in valid_indices
            else key
            for key in keys
        ]

    def _resolve_column_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with the column indices in time, clusters and absorb as labels."""
        resolved_options: dict[str, Any] = {}
        if options.get("absorb") is not None:
            resolved_options["absorb"] = self._resolve_labels(options["absorb"])
        if _is_column_reference(options.get("clusters")):
            resolved_options["clusters"] = self._resolve_labels(options["clusters"])
        if np.isscalar(options.get("time")):
            resolved_options["time"] = convert_to_list(self._resolve_labels(options["time"]))[0]
        return options | resolved_options

    def _get_reserved_labels(self) -> list[Hashable]:
        """Return the labels of the columns that specify times, clusters or groups of rows."""
        options = self._resolve_column_options(self.get_params(deep=False))
        references = (
            options["time"],
            options["clusters"],
            getattr(options["correlation"], "labels", None),
        )
        labels = convert_to_list(options["absorb"])
        for reference in filter(_is_column_reference, references):
            labels += convert_to_list(reference)
        return labels


class SplittingEstimator(Estimator):
    """The base of the estimators whose `fit` passes the row labels `groups` to `cv`."""

    cv: Any
    # The splitter requests the groups that it needs, in `get_metadata_routing`.
    __metadata_request__fit: ClassVar = {"groups": False}

    def get_metadata_routing(self) -> Any:
        """Return the metadata that `fit` requests, including the `groups` of a splitter in `cv`.

        Returns
        -------
        MetadataRequest or MetadataRouter
            The routing information for scikit-learn's meta-estimators.
        """
        if not hasattr(self.cv, "get_metadata_routing"):
            return super().get_metadata_routing()
        mapping = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=mapping)

    def _split_groups(self, y: Any, groups: Any) -> list[Any]:
        """Return the (train, test) pairs of `cv` for the row labels `groups`."""
        splitter = GroupKFold(self.cv) if isinstance(self.cv, Integral) else self.cv
        if not hasattr(splitter, "split"):
            raise ParameterError(
                t"groups in fit requires a splitter or a fold count as {Option('cv')}; got "
                t"{reprlib.repr(self.cv)}. Set {Option('cv')} to GroupKFold(), or pass the groups "
                t"as {Option('clusters')}."
            )
        return list(splitter.split(np.empty((y.shape[0], 1)), np.asarray(y), groups))


# Options that are not estimator parameters: `fit` receives the data, and progress is not shown.
EXCLUDED_OPTIONS = ("data", "weights", "frequencies", "exclude", "progress")


@dataclass(repr=False, eq=False)
@add_option_fields(SearchOptions, excluded_names=EXCLUDED_OPTIONS)
class SearchEstimator(SplittingEstimator):
    """The base of the stepwise estimators, which inherit its dataclass fields as parameters."""

    direction: str = "both"
    _: KW_ONLY
    weights_are_counts: bool = False

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "selection_" in state:
            state["selection_"] = self.selection_._copy_without_rows()
        return state

    def _get_search_options(self) -> dict[str, Any]:
        """Return the non-None parameters that apply to `direction` and `criterion`."""
        options = self._resolve_column_options(self.get_params(deep=False))
        ignored_options = {"direction", "unseen", "weights_are_counts"}
        if options["criterion"] != "cv":
            ignored_options.add("cv")
        if options["criterion"] or self.direction == "best_subset":
            self._warn_about_thresholds(options)
            ignored_options.update(_THRESHOLD_OPTIONS)
        if self.direction == "best_subset":
            ignored_options.update(("rng", "start"))
            if not options["interactions"]:
                ignored_options.add("interactions")
        if options["groups"] is None:
            options.update(
                {name: self._resolve_labels(options[name]) for name in ("covariates", "start")}
            )
        return {
            name: value
            for name, value in options.items()
            if value is not None and name not in ignored_options
        }

    def _warn_about_thresholds(self, options: dict[str, Any]) -> None:
        """Warn about each threshold in `options` that a search by a criterion does not use.

        This is not an error, so that one parameter grid can contain thresholds and criteria.
        """
        cause = Option("criterion", options["criterion"])
        if not options["criterion"]:
            cause = Option("direction", self.direction)
        for name in _THRESHOLD_OPTIONS:
            if options[name] != getattr(Options, name):
                message = (
                    t"{Option(name, options[name])} is ignored, since {cause} uses no thresholds. "
                    t"Remove {Option(name)} or {Option(cause.name)}."
                )
                warnings.warn(ParameterWarning(message), skip_file_prefixes=(_PACKAGE_DIRECTORY,))

    def _check_supported_options(self, search_function: Any, options: dict[str, Any]) -> None:
        """Raise if `options` has a key that is not a parameter of `search_function`."""
        for name, value in options.items():
            if name not in search_function.__signature__.parameters:
                raise ParameterError(
                    t"{Option('direction', self.direction)} does not support {Option(name)}; got "
                    t"{reprlib.repr(value)}. Remove {Option(name)}, or use "
                    t"{Option('direction', 'both')}."
                )

    def _run_search(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        """Run the search, and store its result in `selection_`."""
        if self.direction not in _SEARCH_FUNCTIONS:
            raise ValueError(
                f"direction must be one of {', '.join(_SEARCH_FUNCTIONS)}; got {self.direction!r}. "
                "Omit direction to use a stepwise search."
            )
        X, y = self._validate_inputs(X, y)
        options = self._get_search_options()
        if groups is not None:
            if options.get("criterion") != "cv":
                raise ParameterError(
                    t"groups in fit requires {Option('criterion', 'cv')}; got "
                    t"{Option('criterion', options.get('criterion'))}. Remove groups, or pass "
                    t"them as {Option('clusters')} to select by a cluster-robust test."
                )
            options["cv"] = self._split_groups(y, groups)
        search_function = _SEARCH_FUNCTIONS[self.direction]
        if len(y.shape) == 2:
            search_function = select_many
            options["direction"] = self.direction
        elif self.direction == "both" and options.get("criterion") == "cv":
            search_function = forward
        self._check_supported_options(search_function, options)
        self.selection_ = search_function(X, y, **options, **self._get_weight_option(sample_weight))
