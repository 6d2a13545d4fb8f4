"""The keys of a batch of models, and prediction with the model of each row and response."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.batch import index_groups
from partialf.inputs.containers.detection import create_additional_frame
from partialf.inputs.containers.frames import Frame, check_aligned
from partialf.inputs.factors import Factor
from partialf.inputs.labels import Names, convert_labels_to_array, find_label
from partialf.inputs.plink.frame import GenotypeFrame
from partialf.inputs.row_subsets import FrameSplitter
from partialf.results.model_schema import convert_to_json, deserialize_label
from partialf.results.predictor import Predictor, check_unseen_policy
from partialf.results.table import Printable, Table, to_object_array
from partialf.results.variant_index import VariantIndex

_MAX_LISTED_KEYS = 5

type _RowPredictor = Callable[[Predictor, Ints | None], Floats]
"""Returns the predictions of a model for the specified rows of new data (None for all rows)."""


def _convert_to_column(labels: Sequence[Any]) -> Any:
    """Return `labels` as an integer array if they are all int64 values, otherwise as objects."""
    if set(map(type, labels)) == {int} and max(map(abs, labels)) < 2**63:
        return np.array(labels, np.int64)
    return convert_labels_to_array(labels)


class KeyedTable(NamedTuple):
    """A `table`, and the index in the batch of the model of each row, or of all rows."""

    models: Ints | int
    table: Table


@dataclass(frozen=True, eq=False)
class BatchKeys:
    """The keys of the models of a batch, which are ordered by response and then by group."""

    responses: Names
    groups: list[Any] | None
    has_response_axis: bool
    by: Hashable
    """The label of the column of groups, or None."""

    @property
    def group_count(self) -> int:
        return 1 if self.groups is None else len(self.groups)

    def __len__(self) -> int:
        return len(self.responses) * self.group_count

    def __iter__(self) -> Iterator[Hashable]:
        if self.groups is None:
            return iter(self.responses)
        return product(self.responses, self.groups) if self.has_response_axis else iter(self.groups)

    @cached_property
    def index_by_key(self) -> dict[Hashable, int]:
        return {key: index for index, key in enumerate(self)}

    def find_index(self, key: Hashable) -> int:
        """Return the index of the model with this `key`, or with the form of `key` in a file."""
        if key in self.index_by_key:
            return self.index_by_key[key]
        saved_key = deserialize_label(convert_to_json(key))
        if saved_key not in self.index_by_key:
            raise KeyError(
                f"key must be one of keys(), which start with "
                f"{list(self.index_by_key)[:_MAX_LISTED_KEYS]}; got {key!r}."
            )
        return self.index_by_key[saved_key]

    def build_columns(self) -> dict[str, Any]:
        """Return the table columns `response` and/or `group`, with one row per model."""
        columns = {}
        if self.groups is None or self.has_response_axis:
            columns["response"] = _convert_to_column(self.responses).repeat(self.group_count)
        if self.groups is not None:
            columns["group"] = np.tile(_convert_to_column(self.groups), len(self.responses))
        return columns

    def concatenate_tables(self, keyed_tables: Iterable[KeyedTable]) -> Table:
        """Stack `keyed_tables` in the order of the models, preceded by the key columns.

        A column is NaN in the rows of a table that lacks it.
        """
        tables, row_models = [], [NO_INDICES]
        for models, table in keyed_tables:
            tables.append(table)
            row_models.append(np.broadcast_to(models, len(table)))
        models = np.concatenate(row_models)
        columns = {name: values[models] for name, values in self.build_columns().items()}
        for name in dict.fromkeys(name for table in tables for name in table.columns):
            columns[name] = np.concatenate(
                [table[name] if name in table else np.full(len(table), np.nan) for table in tables]
            )
        return Table(columns, tables[0].note if tables else "")[models.argsort(kind="stable")]


@dataclass(frozen=True, eq=False, repr=False)
class BatchPredictor(Printable):
    """The models of a `SelectionBatch` without their training data, as returned by `load`.

    ``predictor[key]`` is the `Predictor` of one model, and ``len(predictor)`` is the model count.
    """

    _keys: BatchKeys
    _predictors: list[Predictor | None]
    """The predictor of each key, or None if its model could not be fitted."""
    _observation_counts: Floats

    @property
    def responses(self) -> list[Hashable]:
        """The label of each response, in the order of the columns of `predict`."""
        return list(self._keys.responses)

    @property
    def groups(self) -> list[Any] | None:
        """The label of each group, or None if the batch was fitted without `by`."""
        return None if self._keys.groups is None else list(self._keys.groups)

    @property
    def by(self) -> Hashable:
        """The label of the column of groups, or None unless `by` was a label or a named series."""
        return self._keys.by

    @cached_property
    def coefficients(self) -> Table:
        """The key columns and the `Predictor.coefficients` of every model."""
        return self._keys.concatenate_tables(
            KeyedTable(model, predictor.coefficients)
            for model, predictor in enumerate(self._predictors)
            if predictor
        )

    def keys(self) -> list[Hashable]:
        """List the keys of the models.

        Returns
        -------
        list
            The response, the group, or the pair (response, group) of each model.
        """
        return list(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._keys)

    def __getitem__(self, key: Hashable) -> Predictor:
        predictor = self._predictors[self._keys.find_index(key)]
        if predictor is None:
            raise ValueError(
                f"key must identify a fitted model; got {key!r}, whose search failed. Read the "
                "cause from the status column of SelectionBatch.table."
            )
        return predictor

    def predict(
        self, X: Any, by: Any = None, covariates: Any = None, *, unseen: str = "raise"
    ) -> Floats:
        """Predict each response for new rows, with the model of each row's group.

        Parameters
        ----------
        X, covariates
            See `Predictor.predict`.
        by : column label or array, optional
            The group of each row. The default is the column of `X` that `by` named in training.
        unseen : {"raise", "nan", "mean"}
            The policy for a group that is missing or absent from the training rows: raise, predict
            NaN, or average the predictions of all groups, weighted by their `n_obs`. The policy
            also applies to factor levels within each model.

        Returns
        -------
        ndarray of shape (rows, responses), or (rows,) for one response
            The predictions. The prediction of a model that could not be fitted is NaN, except that
            with ``unseen="mean"`` its group is treated as unseen.
        """
        check_unseen_policy(unseen)
        first_predictor = next(filter(None, self._predictors), None)
        if first_predictor is None:
            raise ValueError(
                f"predict requires at least one fitted model; all {len(self):,} searches failed. "
                "Read the causes from the status column of SelectionBatch.table."
            )
        matcher = first_predictor._matcher
        frame = matcher.build_frame(X)
        covariate_frames = matcher._build_covariate_frames(covariates)
        predict_rows = self._bind_data(frame, covariate_frames, unseen)
        predictions = np.full((frame.n_rows, len(self._keys.responses)), np.nan)
        if self._keys.groups is not None:
            codes = self._encode_groups([frame, *covariate_frames], by, unseen)
            self._predict_groups(predict_rows, codes, unseen == "mean", predictions)
        elif by is not None:
            raise ParameterError(
                t"{Option('by')} must be None, since the batch was fitted without groups; got "
                t"{type(by).__name__}. Remove {Option('by')}, and pass any covariates by keyword."
            )
        else:
            for response, predictor in enumerate(self._predictors):
                if predictor:
                    predictions[:, response] = predict_rows(predictor, None)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def _bind_data(self, frame: Frame, covariate_frames: list[Frame], unseen: str) -> _RowPredictor:
        """Return the function that applies a model to rows of `frame` and `covariate_frames`."""
        splitter, *covariate_splitters = map(FrameSplitter, (frame, *covariate_frames))
        variant_index = None
        if isinstance(frame, GenotypeFrame):
            matchers = (predictor._matcher for predictor in self._predictors if predictor)
            variant_index = VariantIndex(frame, matchers)

        def predict_rows(predictor: Predictor, rows: Ints | None) -> Floats:
            X_splitter = splitter
            if variant_index:
                X_splitter = FrameSplitter(variant_index.select_variants(predictor._matcher))
            X, *covariates = (
                item.frame if rows is None else item.select_rows(rows)
                for item in (X_splitter, *covariate_splitters)
            )
            return predictor.predict(X, covariates, unseen=unseen)

        return predict_rows

    def _encode_groups(self, frames: list[Frame], by: Any, unseen: str) -> Ints:
        """Return the index of each row's group, or −1 for an unseen or missing group."""
        frame = frames[0]
        if by is None:
            by = self.by
            if by is None or by not in frame.labels:
                source = "an array" if by is None else f"the column {by!r}, which X lacks"
                raise ParameterError(
                    t"{Option('by')} is required, since the training groups were {source}. Pass "
                    t"the group of each row, or the label of that column, as {Option('by')}."
                )
        if np.isscalar(by) or (isinstance(by, tuple) and by in frame.labels):
            by_frame, position = frame, find_label(frame.labels, by, "column for by")
        else:
            by_frame, position = create_additional_frame(by, "by", frame.na_values), 0
            if len(by_frame.labels) != 1:
                raise ParameterError(
                    t"{Option('by')} must be one column; got {len(by_frame.labels):,}. Pass one "
                    t"value for each row."
                )
        covariate_frames = {f"covariates[{i}]": item for i, item in enumerate(frames[1:])}
        check_aligned({"X": frame, "by": by_frame} | covariate_frames)
        labels = by_frame.read_factor(position)
        codes = self._group_factor.encode_labels(labels).clip(-1)
        if unseen == "raise" and (codes < 0).any():
            raise ParameterError(
                t"{Option('by')} has the group {labels.to_objects()[codes.argmin()]!r}, which is "
                t"absent from the training rows. Pass {Option('unseen', 'mean')} to average the "
                t"models of all groups, or {Option('unseen', 'nan')} to predict NaN."
            )
        return codes

    @cached_property
    def _group_factor(self) -> Factor:
        groups = self._keys.groups or []
        return Factor(groups, np.full(len(groups), 1 / len(groups)))

    def _predict_groups(
        self, predict_rows: _RowPredictor, codes: Ints, averages_unseen: bool, predictions: Floats
    ) -> None:
        """Fill `predictions` (rows, responses), using for each row the group in `codes`."""
        group_count = self._keys.group_count
        group_rows = index_groups(codes, group_count)
        for response, column in enumerate(predictions.T):
            models = slice(response * group_count, (response + 1) * group_count)
            predictors = {
                group: predictor
                for group, predictor in enumerate(self._predictors[models])
                if predictor
            }
            for group, predictor in predictors.items():
                if len(rows := group_rows.get_indices(group)):
                    column[rows] = predict_rows(predictor, rows)
            if not (averages_unseen and predictors):
                continue
            if len(rows := np.flatnonzero(~np.isin(codes, list(predictors)))):
                weights = self._observation_counts[models][list(predictors)]
                column[rows] = sum(
                    weight * predict_rows(predictor, rows)
                    for weight, predictor in zip(
                        weights / weights.sum(), predictors.values(), strict=True
                    )
                )

    def _build_sections(self) -> list[str | Table]:
        terms = [predictor and predictor.terms for predictor in self._predictors]
        table = Table(self._keys.build_columns() | {"terms": to_object_array(terms)})
        return [f"Predictors of {len(self):,} models", table]
