"""Dask arrays whose selected rows are not in input order."""

from typing import Any

from partialf.arrays import Floats, Ints
from partialf.sources.chunked import DaskSource
from partialf.sources.rows import RowSet


class ReorderedDaskSource(DaskSource):
    """The rows `selection`, in any order, of a Dask `array`. The workers reorder the chunks."""

    def __init__(self, array: Any, selection: Ints | None, epsilon: Floats | None = None) -> None:
        super().__init__(array if selection is None else array[selection], None, epsilon)
        self._input_source = DaskSource(array, None, epsilon)
        self._input_selection = selection

    def select_rows(self, row_set: RowSet) -> ReorderedDaskSource:
        return ReorderedDaskSource(self._input_source.array, row_set.selection, self.epsilon)

    def impute_missing(self, fill_values: Floats) -> ReorderedDaskSource:
        imputed_source = self._input_source.impute_missing(fill_values)
        return ReorderedDaskSource(imputed_source.array, self._input_selection, self.epsilon)
