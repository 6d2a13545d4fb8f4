"""The column interface of all inputs, and its implementations for in-memory arrays."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from math import isfinite, isinf, isnan
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from partialf.arrays import Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.row_labels import SampleIds, check_row_labels
from partialf.inputs.factors import (
    Column,
    Labels,
    convert_to_labels,
    is_parsable_float,
    mask_missing_levels,
)
from partialf.inputs.labels import Names, convert_to_list
from partialf.inputs.missing import check_undeclared_codes
from partialf.matrix.design_matrix import DesignMatrix, concatenate_blocks, concatenate_matrices
from partialf.sources.dense import NAN_ONLY, DenseSource, MissingSpec
from partialf.sources.rows import RowSet


class Frame(ABC):
    """The columns of one input, addressed by position and copied only when necessary."""

    n_rows: int
    labels: Names
    """The column labels, which are a range for an array."""
    index: Any = None
    """The row labels: a pandas index, `SampleIds`, or None."""
    argument_name = "X"
    """The name of the input in error messages."""
    is_series = False
    na_values: Sequence[Any] | None = ()
    """The missing-value codes. With None, a conventional code among 0, 1 and 2 is an error."""
    excluded_labels: Collection[Hashable] = ()
    """The labels of the columns that are exempt from the check for undeclared codes."""

    @abstractmethod
    def _read_values(self, position: int) -> Column:
        """Return a column, to which `na_values` need not have been applied."""

    def _read_labels(self, position: int) -> Labels:
        """Return a column as labels. Override this method if `_read_values` can round integers."""
        return convert_to_labels(self._read_values(position))

    @abstractmethod
    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        """Return the numeric columns at the ascending `positions` (None for all) on `row_set`."""

    def prefetch_columns(self, positions: Iterable[int]) -> None:  # noqa: B027
        """Hint that the columns at `positions` will be read, so that one pass can collect them."""

    def find_converted_columns(self) -> list[int]:
        """Return the positions of the columns that must be converted to determine their type."""
        return []

    def find_boolean_columns(self) -> list[int]:
        """Return the positions of a table's columns that have a boolean dtype."""
        return []

    def read_unconverted_column(self, position: int) -> Any:
        """Return a column as a pandas series, or None if its dtype cannot represent dates."""
        return None

    def read_column(self, position: int) -> Column:
        """Return a column as numbers with NaN for missing values, or as labels."""
        values = self._read_values(position)
        if isinstance(values, Labels) and self.na_values:
            values = mask_missing_levels(values, self.na_values)
        if isinstance(values, Labels):
            return values
        return self._replace_missing(values[:, None], [self.labels[position]])[:, 0]

    def read_factor(self, position: int) -> Labels:
        """Return a column as labels. Integers of any magnitude remain distinct."""
        return mask_missing_levels(self._read_labels(position), self.na_values or [])

    def _build_missing_spec(self, blocks: Sequence[NDArray[Any]], labels: Names) -> MissingSpec:
        """Return the missing-value codes of `blocks`, whose columns have these `labels`."""
        if self.na_values is None:
            check_undeclared_codes(blocks, labels, self.excluded_labels, self.argument_name)
        codes = {float(code) for code in self.na_values or () if isinstance(code, Real)}
        codes |= {float(np.float32(code)) for code in codes}  # A float32 column rounds the code.
        return MissingSpec(tuple(codes)) if codes else NAN_ONLY

    def _replace_missing(self, block: Any, labels: Names) -> NDArray[Any]:
        """Return `block` (rows, columns) with NaN for masked entries and missing-value codes."""
        values = np.ma.getdata(block)
        codes = self._build_missing_spec([block], labels).codes
        if not codes and not np.ma.is_masked(block):
            return np.asarray(values)
        is_missing = np.ma.getmaskarray(block) | np.isin(values, codes)
        return np.asarray(np.where(is_missing, np.nan, values))


class FrameSource(ABC):
    """A public input type of this library, which creates a new `Frame` for each call."""

    @abstractmethod
    def _create_frame(self) -> Frame: ...


class ArrayFrame(Frame):
    """A NumPy array or masked array of real numbers.

    If `array` was converted from Python objects, `objects` contains the unrounded values.
    """

    def __init__(self, array: Any, name: str, objects: NDArray[Any] | None = None) -> None:
        if array.ndim == 1:
            array = array.reshape(-1, 1)
        if array.ndim != 2:
            raise ParameterError(
                t"{Option(name)} must have 1 or 2 dimensions; got shape {array.shape}. Reshape it "
                t"to (rows, columns)."
            )
        if array.dtype.kind not in "biuf":
            raise ParameterError(
                t"{Option(name)} must be an array of real numbers; got dtype {array.dtype}. Pass "
                t"text or categorical columns in a table."
            )
        self.array = array
        self.argument_name = name
        self.n_rows = array.shape[0]
        self.labels = range(array.shape[1])
        self._objects = None if objects is None else objects.reshape(array.shape)

    def read_array(self) -> NDArray[Any]:
        """Return the dense array (rows, columns), with NaN for missing values."""
        return self._replace_missing(load_dense_block(self.array), self.labels)

    def _load_column(self, position: int) -> NDArray[Any]:
        return load_dense_block(self.array[:, position : position + 1])

    def _read_values(self, position: int) -> Column:
        return self._replace_missing(self._load_column(position), [self.labels[position]])[:, 0]

    def _read_labels(self, position: int) -> Labels:
        if self._objects is not None:
            return convert_to_labels(self._objects[:, position])
        if self.array.dtype.kind not in "iu":
            return super()._read_labels(position)
        column = self._load_column(position)
        return convert_to_labels(convert_to_objects(column) if np.ma.is_masked(column) else column)

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        matrix = self._build_full_matrix(row_set)
        return matrix if positions is None else matrix.select_columns(positions)

    def _build_full_matrix(self, row_set: RowSet) -> DesignMatrix:
        missing_spec = self._build_missing_spec([self.array], self.labels)
        mask = np.ma.getmask(self.array)
        if mask is not np.ma.nomask:
            missing_spec = missing_spec._replace(mask=DenseSource([np.asarray(mask)]))
        source = DenseSource([np.asarray(self.array)], None, missing_spec)
        return DesignMatrix.from_source(source, row_set)


def load_dense_block(block: Any) -> NDArray[Any]:
    """Return a NumPy, Dask, SciPy sparse or PyData sparse `block` as an in-memory dense array."""
    if hasattr(block, "dask"):
        block = block.compute()
    if isinstance(block, np.ndarray):
        return block
    return np.asarray(block.toarray() if hasattr(block, "toarray") else block.todense())


def convert_to_objects(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of `array` with object dtype, and None for masked entries."""
    objects = np.array(np.ma.getdata(array), object)
    objects[np.ma.getmaskarray(array)] = None
    return objects


class ColumnFrame(Frame):
    """One converted column. `objects` contains any unrounded Python objects of the column."""

    def __init__(self, values: Column, objects: NDArray[Any] | None = None) -> None:
        self._values = values
        self._objects = objects
        self.labels = range(1)
        self.n_rows = len(values.codes if isinstance(values, Labels) else values)

    def _read_values(self, position: int) -> Column:
        return self._values

    def read_unconverted_column(self, position: int) -> Any:
        return pd.Series(self._values.to_objects()) if isinstance(self._values, Labels) else None

    def _read_labels(self, position: int) -> Labels:
        if self._objects is None or isinstance(self._values, Labels):
            return convert_to_labels(self._values)
        return convert_to_labels(self._objects)

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        return concatenate_blocks(
            [require_numeric_predictor(self.read_column(0), self.labels[0])[:, None]], row_set
        )

    def find_converted_columns(self) -> list[int]:
        return [0]


def parse_na_values(na_values: Any) -> list[Any] | None:
    """Return `na_values` as finite numbers and strings. A numeric string is listed as each type."""
    if na_values is None:
        return None
    codes: list[Any] = []
    for code in convert_to_list(na_values):
        if isinstance(na_values, Mapping) or (isinstance(code, Real) and isinf(code)):
            raise ParameterError(
                t"{Option('na_values')} must be finite numbers or strings that apply to all "
                t"columns; got {na_values!r}. Replace other values with NaN in the data."
            )
        if isinstance(code, str):
            codes.append(code)
            if is_parsable_float(code) and isfinite(float(code)):
                codes.append(float(code))
        elif isinstance(code, Real) and not isnan(code):
            codes.append(code)
    return codes


def require_numeric_predictor(column: Column, name: Hashable) -> NDArray[Any]:
    """Return the `column` of new data, which must be numeric as it was in the training data."""
    if isinstance(column, Labels):
        raise ValueError(
            f"Column {name!r} must be numeric, as in the training data; got the labels "
            f"{column.levels[:3]}. Convert it to numbers."
        )
    return column


def check_aligned(frames: dict[str, Frame]) -> Any:
    """Raise unless all `frames`, keyed by argument name, have equal row counts and row labels.

    Return the common row labels, or None if no frame has any. Assigning the labels to the `index`
    of another frame repeats the check for later inputs.
    """
    indexes = {name: frame.index for name, frame in frames.items() if frame.index is not None}
    # The error for sample ids explains how to select common samples, so it takes precedence.
    if not any(isinstance(index, SampleIds) for index in indexes.values()):
        _check_row_counts(frames)
        return check_row_labels(indexes)
    common_index = check_row_labels(indexes)
    _check_row_counts(frames)
    return common_index


def _check_row_counts(frames: dict[str, Frame]) -> None:
    first_name, first_frame = next(iter(frames.items()))
    for name, frame in frames.items():
        if frame.n_rows != first_frame.n_rows:
            raise ParameterError(
                t"{Option(first_name)} has {first_frame.n_rows:,} rows but {Option(name)} has "
                t"{frame.n_rows:,}. They must have the same length: pass one value per row."
            )


class InputColumns:
    """The concatenated columns of `frames`.

    Input i is the column at ``column_indices[i]``, or column i if `column_indices` is None.
    `times` is the `Times` of the rows, if the call has resolved them.
    """

    def __init__(
        self, frames: Sequence[Frame], column_indices: Ints | None = None, times: Any = None
    ) -> None:
        self.times = times
        self.row_labels = frames[0].index
        self._frames = frames
        self._column_indices = column_indices
        self._offsets = np.cumsum([0, *(len(frame.labels) for frame in frames)])
        self.n_rows = frames[0].n_rows

    def locate_input(self, input_index: int) -> tuple[Frame, int]:
        """Return the frame that contains an input, and the input's position in it."""
        mapping = self._column_indices
        column_index = input_index if mapping is None else mapping.item(input_index)
        frame_index = int(self._offsets.searchsorted(column_index, "right")) - 1
        return self._frames[frame_index], column_index - self._offsets.item(frame_index)

    def prefetch_inputs(self, input_indices: Iterable[int]) -> None:
        """Hint that the inputs at `input_indices` will be read individually."""
        for frame, position in map(self.locate_input, input_indices):
            frame.prefetch_columns([position])

    def read_column(self, input_index: int) -> Column:
        """Return an input as numbers with NaN for missing values, or as labels."""
        frame, position = self.locate_input(input_index)
        return frame.read_column(position)

    def read_factor(self, input_index: int) -> Labels:
        """Return an input as labels."""
        frame, position = self.locate_input(input_index)
        return frame.read_factor(position)

    def build_matrix(self, input_indices: Ints, row_set: RowSet) -> DesignMatrix:
        """Return the matrix that reads the distinct numeric `input_indices` in place."""
        mapping = self._column_indices
        columns = input_indices if mapping is None else mapping[input_indices]
        if not len(columns):
            return concatenate_blocks([], row_set)
        if len(self._frames) == 1 and not np.count_nonzero(columns[1:] <= columns[:-1]):
            return _build_frame_matrix(self._frames[0], columns, row_set)
        order = columns.argsort(kind="stable")
        runs = np.split(columns[order], columns[order].searchsorted(self._offsets[1:-1]))
        matrices = [
            _build_frame_matrix(frame, run - offset, row_set)
            for frame, offset, run in zip(self._frames, self._offsets, runs, strict=False)
            if len(run)
        ]
        return concatenate_matrices(matrices, [order])


def _build_frame_matrix(frame: Frame, positions: Ints, row_set: RowSet) -> DesignMatrix:
    return frame.build_matrix(None if len(positions) == len(frame.labels) else positions, row_set)
