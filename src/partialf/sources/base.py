"""The interface for reading X, and the generic views that wrap any source."""

from abc import ABC, abstractmethod
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints, is_consecutive
from partialf.sources.rows import RowSet


class SourceChangedError(ValueError):
    """The values of X differ between two passes."""


class AccessCost(NamedTuple):
    """The properties of a source that determine how its reads are scheduled."""

    is_remote: bool = False
    """Whether any read costs a full pass, so that reads should be few and large."""
    shares_reads: bool = True
    """Whether one pass with many vectors costs much less than one pass per vector."""
    reads_whole_columns: bool = False
    """Whether a range of rows costs as much to read as all rows."""
    min_batch_width: int = 1
    """The minimum column count of an efficient read."""
    verifies_reads: bool = False
    """Whether a read raises `SourceChangedError` if values changed since an earlier read."""


def get_dtype_epsilon(dtype: np.dtype[Any]) -> float:
    """Return the relative error that the aliasing test allows in data stored as `dtype`."""
    return 2.4e-7 if dtype.kind == "f" and dtype.itemsize <= 4 else 1e-14


@cache
def get_epsilon_array(dtype: np.dtype[Any]) -> Floats:
    """Return the `ColumnSource.epsilon` of columns that are all stored as `dtype`."""
    return np.array([get_dtype_epsilon(dtype)])


class ColumnSource(ABC):
    """A matrix of raw values. A subclass must define `shape` and `read_columns`.

    The other methods have generic implementations, which a subclass may override for speed.
    """

    shape: tuple[int, int]
    """The row count and the column count."""
    epsilon: Floats = get_epsilon_array(np.dtype(np.float64))
    """The relative rounding error of each column, or one entry for all columns."""
    cost = AccessCost()

    @abstractmethod
    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        """Return a new C-ordered float64 array (columns, rows), with NaN for missing values."""

    def get_epsilon(self, columns: Ints) -> Floats:
        """Return the `epsilon` of each of `columns`."""
        if len(self.epsilon) == 1:
            return self.epsilon.repeat(len(columns))
        return self.epsilon[columns]

    def select_rows(self, row_set: RowSet) -> ColumnSource:
        """Return a view of the input rows in `row_set`, replacing any earlier row selection."""
        return self if row_set.selection is None else SourceView(self, row_set.selection)

    def select_columns(self, columns: Ints) -> ColumnSource:
        """Return a view of the distinct `columns`, in their order."""
        if len(columns) == self.shape[1] and is_consecutive(columns):
            return self
        return ColumnSubset(self, columns)

    def impute_missing(self, fill_values: Floats) -> ColumnSource:
        """Return a view in which each column's missing values equal its entry of `fill_values`."""
        return SourceView(self, None, fill_values)

    def find_factor(self, column: int) -> Any:
        """Return the `CategoricalSource` whose indicators start at `column`, or None."""
        return None


class SourceView(ColumnSource):
    """The rows `selection` of another source (None for all), with optional `fill_values`."""

    def __init__(
        self, source: ColumnSource, selection: Ints | None, fill_values: Floats | None = None
    ) -> None:
        self._source = source
        self._selection = selection
        self._fill_values = fill_values
        self.shape = source.shape if selection is None else (len(selection), source.shape[1])
        self.epsilon = source.epsilon
        self.cost = source.cost

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        input_rows = rows if self._selection is None else self._selection[rows]
        values = self._source.read_columns(input_rows, columns)
        if self._fill_values is not None:
            np.copyto(values, self._fill_values[columns, None], where=np.isnan(values))
        return values

    def select_rows(self, row_set: RowSet) -> SourceView:
        return SourceView(self._source, row_set.selection, self._fill_values)

    def impute_missing(self, fill_values: Floats) -> SourceView:
        return SourceView(self._source, self._selection, fill_values)


class ColumnSubset(ColumnSource):
    """The `columns` of a `parent` source, in any order."""

    def __init__(self, parent: ColumnSource, columns: Ints) -> None:
        self.parent = parent
        self.columns = columns
        self.shape = parent.shape[0], len(columns)
        self.cost = parent.cost

    @cached_property
    def epsilon(self) -> Floats:  # type: ignore[override]
        return self.parent.get_epsilon(self.columns)

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        return self.parent.read_columns(rows, self.columns[columns])

    def select_rows(self, row_set: RowSet) -> ColumnSource:
        return self.parent.select_rows(row_set).select_columns(self.columns)

    def select_columns(self, columns: Ints) -> ColumnSource:
        return self.parent.select_columns(self.columns[columns])

    def impute_missing(self, fill_values: Floats) -> ColumnSource:
        parent_values = np.zeros(self.parent.shape[1])
        parent_values[self.columns] = fill_values
        return self.parent.impute_missing(parent_values).select_columns(self.columns)


class ZeroSource(ColumnSource):
    """Columns of zeros, which replace the columns of an absorbed term."""

    epsilon = np.zeros(1)

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        return np.zeros((len(columns), count_rows(rows, self.shape[0])))

    def select_rows(self, row_set: RowSet) -> ZeroSource:
        return ZeroSource((row_set.size, self.shape[1]))


def count_rows(rows: Ints | slice, row_count: int) -> int:
    """Return the number of rows that the index `rows` selects among `row_count` rows."""
    return len(range(row_count)[rows]) if isinstance(rows, slice) else len(rows)
