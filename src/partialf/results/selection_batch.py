"""The result of many selections."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from partialf.arrays import Floats
from partialf.results import saving
from partialf.results.batch_predictor import BatchKeys, BatchPredictor, KeyedTable
from partialf.results.predictor import Predictor
from partialf.results.selection import Selection
from partialf.results.table import Printable, Table


class DeferredSelections(Protocol):
    """Models of a batch whose searches have finished, but whose selections are built on demand."""

    def build_selection(self, model: int) -> Selection:
        """Return the selection of the model at index `model` of the batch."""

    def build_step_tables(self) -> Iterator[KeyedTable]:
        """Yield the steps of all these models, without reading the data."""


type ModelSource = Selection | ValueError | DeferredSelections
"""The selection of a model, the error of its search, or the object that builds the selection."""


@dataclass(frozen=True, eq=False, repr=False)
class SelectionBatch(Printable):
    """The selections of `select_many`, one per response, group, or (response, group).

    ``batch[key]`` is the `Selection` of one model. The lookup raises ValueError, with the cause, if
    the model's status is not "ok". ``len(batch)`` is the number of models, and iteration yields the
    keys.
    """

    table: Table
    """One row per model, with the columns `response` and/or `group`, `n_obs`, `n_terms`, `r2`,
    `stop_reason` and `status`.

    `status` is "ok", "too_few_rows", "constant_response", "missing_values" or "error".
    """
    _keys: BatchKeys
    _sources: Sequence[ModelSource]
    _search_name: str

    def keys(self) -> list[Hashable]:
        """List the keys of the models, in the order of `table`.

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

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys.index_by_key

    def __getitem__(self, key: Hashable) -> Selection:
        index = self._keys.find_index(key)
        result = self._resolve_source(index)
        if isinstance(result, ValueError):
            status = self.table["status"][index]
            raise ValueError(f"The model {key!r} has the status {status!r}. {result}") from result
        return result

    def _resolve_source(self, index: int) -> Selection | ValueError:
        source = self._sources[index]
        return (
            source if isinstance(source, Selection | ValueError) else source.build_selection(index)
        )

    def _map_selections[Output](
        self, function: Callable[[Selection], Output]
    ) -> list[Output | None]:
        """Return `function` of each model's selection, or None for a failed model."""
        results = map(self._resolve_source, range(len(self)))
        return [function(result) if isinstance(result, Selection) else None for result in results]

    def _convert_selections(self, function: Callable[[Selection], Selection]) -> SelectionBatch:
        """Return a batch that stores `function` of each selection, and no reference to X."""
        selections = self._map_selections(function)
        pairs = zip(selections, self._sources, strict=True)
        return replace(self, _sources=[selection or source for selection, source in pairs])

    def _copy_without_rows(self) -> SelectionBatch:
        """Return a batch whose selections contain no training rows."""
        return self._convert_selections(Selection._copy_without_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        sources = self._convert_selections(lambda selection: selection)._sources
        return SelectionBatch, (self.table, self._keys, sources, self._search_name)

    @cached_property
    def steps(self) -> Table:
        """The key columns and the `Selection.steps` of every model."""
        tables = []
        deferred_sources: dict[DeferredSelections, None] = {}
        for model, source in enumerate(self._sources):
            if isinstance(source, Selection):
                tables.append(KeyedTable(model, source.steps))
            elif not isinstance(source, ValueError):
                deferred_sources[source] = None
        for source in deferred_sources:
            tables += source.build_step_tables()
        return self._keys.concatenate_tables(tables)

    @cached_property
    def coefficients(self) -> Table:
        """The key columns and the `Fit.coefficients` of every model."""
        tables = self._map_selections(lambda result: result.fit.coefficients)
        return self._keys.concatenate_tables(
            KeyedTable(model, table) for model, table in enumerate(tables) if table is not None
        )

    def _build_predictor(self, get_predictor: Callable[[Selection], Predictor]) -> BatchPredictor:
        observation_counts = np.asarray(self.table["n_obs"], np.float64)
        return BatchPredictor(self._keys, self._map_selections(get_predictor), observation_counts)

    @cached_property
    def _predictor(self) -> BatchPredictor:
        return self._build_predictor(lambda result: result.fit._predictor)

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
            The predictions. The prediction of a model whose status is not "ok" is NaN, except that
            with ``unseen="mean"`` its group is treated as unseen.
        """
        return self._predictor.predict(X, by, covariates, unseen=unseen)

    def save(self, path: saving.Destination) -> None:
        """Write all models as one JSON file for `load`. The file contains no training rows.

        Parameters
        ----------
        path : str, path-like or file object
            The output file. A file object may be binary or text, and is left open.
        """

        def get_predictor(selection: Selection) -> Predictor:
            return replace(selection.fit._predictor, coefficients=selection.fit.coefficients)

        saving.save_batch(self._build_predictor(get_predictor), path)

    def _build_sections(self) -> list[str | Table]:
        counts = Counter(self.table["status"].tolist())
        statuses = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        title = f"{self._search_name.capitalize()} selections: {statuses}"
        sections: list[str | Table] = [title, self.table]
        for key, source in zip(self._keys, self._sources, strict=True):
            if isinstance(source, ValueError):
                return [*sections, f"The first model that failed is {key!r}. {source}"]
        return sections
