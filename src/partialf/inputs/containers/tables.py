"""Frames for pandas, polars and pyarrow tables, and for lists of records."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw
lazy import pandas as pd

from partialf.arrays import Ints
from partialf.inputs.containers.conversion import (
    build_dtype_error,
    cast_arrow_series,
    cast_arrow_table,
    convert_decimals_to_labels,
    convert_object_column,
    convert_pandas_column,
)
from partialf.inputs.containers.frames import Frame, require_numeric_predictor
from partialf.inputs.containers.matrices import SparseFrame
from partialf.inputs.factors import (
    Column,
    Labels,
    build_date_error,
    convert_to_labels,
    has_narrow_range,
    sort_levels,
)
from partialf.inputs.labels import require_unique_labels
from partialf.inputs.missing import PROBED_ROW_COUNT, mark_possible_genotypes
from partialf.matrix.design_matrix import DesignMatrix, concatenate_blocks, concatenate_matrices
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import RowSet
lazy from partialf.sources.arrow_buffers import ArrowBufferSource

# Dtype classes: an array of real numbers, a column that requires conversion, or a sparse column.
_NUMERIC_DTYPE = 0
_CONVERTED_DTYPE = -1
_SPARSE_DTYPE = -2

# On fewer columns, one NumPy view per column costs less than exporting the table.
_MIN_EXPORTED_COLUMNS = 64


class _TableFrame(Frame):
    """A `table` whose columns have the unique `column_names` and the `dtypes`."""

    def __init__(self, table: Any, column_names: list[Hashable], dtypes: list[Any]) -> None:
        self._table = table
        self._dtypes = dtypes
        self._column_cache: dict[int, Column] = {}
        self._column_names = self.labels = require_unique_labels(column_names)
        self.n_rows = len(table)

    @abstractmethod
    def _convert_column(self, position: int) -> Column:
        """Return a column as numbers or labels, without caching it."""

    def _classify_dtype(self, dtype: Any) -> int:
        """Return `_NUMERIC_DTYPE`, `_CONVERTED_DTYPE` or `_SPARSE_DTYPE`."""
        return _CONVERTED_DTYPE

    def _read_blocks(self, start: int, stop: int) -> list[NDArray[Any]]:
        """Return the columns [start, stop), which have one dtype, as blocks (rows, columns)."""
        return [
            require_numeric_predictor(self._read_values(position), self._column_names[position])[
                :, None
            ]
            for position in range(start, stop)
        ]

    def _should_read_by_column(self, start: int, stop: int) -> bool:
        """Return whether one view per column in [start, stop) is cheaper than one block."""
        if stop - start <= 3:
            return True
        has_long_columns = self.n_rows >= get_block_sizes().long_column_rows
        return has_long_columns and np.asarray(self._convert_column(start)).flags.contiguous

    def _should_convert_table(self, start: int, stop: int) -> bool:
        """Return whether converting the table is cheaper than slicing [start, stop) first."""
        return 2 * (stop - start) > len(self.labels) and self._has_one_dtype

    @cached_property
    def _has_one_dtype(self) -> bool:
        return bool(self._dtypes) and self._dtypes.count(self._dtypes[0]) == len(self._dtypes)

    @cached_property
    def _dtype_codes(self) -> Ints:
        """A non-negative id of each column's numeric dtype, or else its negative dtype class."""
        if self._has_one_dtype:
            return np.full(len(self._dtypes), self._classify_dtype(self._dtypes[0]))
        codes = {}
        for dtype_id, dtype in enumerate(set(self._dtypes)):
            dtype_class = self._classify_dtype(dtype)
            codes[dtype] = dtype_id if dtype_class == _NUMERIC_DTYPE else dtype_class
        return np.array([codes[dtype] for dtype in self._dtypes], np.int64)

    def find_converted_columns(self) -> list[int]:
        return list((self._dtype_codes == _CONVERTED_DTYPE).nonzero()[0].tolist())

    def find_boolean_columns(self) -> list[int]:
        dtypes = self._dtypes[:1] if self._has_one_dtype else set(self._dtypes)
        boolean_dtypes = {dtype for dtype in dtypes if str(dtype).lower().startswith("bool")}
        if not boolean_dtypes:
            return []
        return [position for position, dtype in enumerate(self._dtypes) if dtype in boolean_dtypes]

    def _read_values(self, position: int) -> Column:
        if position not in self._column_cache:
            self._column_cache[position] = self._convert_column(position)
        return self._column_cache[position]

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        """Read each run of adjacent columns of one dtype as a block, which is often a view."""
        positions = np.arange(len(self.labels)) if positions is None else positions
        is_run_end = (np.diff(positions) != 1) | (np.diff(self._dtype_codes[positions]) != 0)
        runs = np.split(positions, is_run_end.nonzero()[0] + 1) if len(positions) else []
        blocks = []
        for run in runs:
            if self._dtype_codes[run[0]] == _CONVERTED_DTYPE:
                blocks += [
                    require_numeric_predictor(
                        self.read_column(position), self._column_names[position]
                    )[:, None]
                    for position in run.tolist()
                ]
            else:
                blocks += self._read_blocks(int(run[0]), int(run[-1]) + 1)
        missing_spec = self._build_missing_spec(blocks, _LabelSubset(self.labels, positions))
        return concatenate_blocks(blocks, row_set, missing_spec)


class _LabelSubset(Sequence[Hashable]):
    """A lazy view of the `labels` at `positions`, which only an error message reads."""

    def __init__(self, labels: Sequence[Hashable], positions: Ints) -> None:
        self._labels = labels
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        return self._labels[self._positions[index]]


class PandasFrame(_TableFrame):
    """A pandas DataFrame. narwhals is bypassed, since its per-column cost dominates wide tables."""

    def __init__(self, table: Any) -> None:
        super().__init__(table, table.columns.tolist(), table.dtypes.tolist())
        self.index = table.index

    def _classify_dtype(self, dtype: Any) -> int:
        if getattr(dtype, "fill_value", None) == 0 and dtype.kind in "biuf":
            return _SPARSE_DTYPE
        return (
            _NUMERIC_DTYPE
            if isinstance(dtype, np.dtype) and dtype.kind in "biuf"
            else _CONVERTED_DTYPE
        )

    def _read_blocks(self, start: int, stop: int) -> list[NDArray[Any]]:
        if self._should_read_by_column(start, stop):
            return super()._read_blocks(start, stop)
        # Slicing is slow if pandas stores one array per column, as it does after read_csv.
        if self._should_convert_table(start, stop) and not self._is_slice_a_view(start, stop):
            return [self._table.to_numpy()[:, start:stop]]
        return [self._table.iloc[:, start:stop].to_numpy()]

    def _is_slice_a_view(self, start: int, stop: int) -> bool:
        """Return whether [start, stop) is a proper slice of one array in a large table."""
        is_small = self.n_rows * len(self.labels) <= get_block_sizes().tile_elements
        if is_small or stop - start == len(self.labels):
            return False
        first_column = np.asarray(self._convert_column(start))
        last_column = np.asarray(self._convert_column(stop - 1))
        return first_column.base is last_column.base

    def _get_series(self, position: int) -> Any:
        return cast_arrow_series(self._table[self._column_names[position]])

    def read_unconverted_column(self, position: int) -> Any:
        return (
            self._get_series(position) if self._dtype_codes[position] == _CONVERTED_DTYPE else None
        )

    def _convert_column(self, position: int) -> Column:
        return convert_pandas_column(self._get_series(position), self._column_names[position])

    def _read_labels(self, position: int) -> Labels:
        series = self._get_series(position)
        if series.dtype.name.startswith("decimal"):
            return convert_decimals_to_labels(series)
        if self._dtype_codes[position] >= _NUMERIC_DTYPE and has_narrow_range(series.to_numpy()):
            return convert_to_labels(series.to_numpy())
        is_period = isinstance(series.dtype, pd.PeriodDtype)
        if series.dtype.kind not in "iumM" and series.dtype != object and not is_period:
            return super()._read_labels(position)
        codes, levels = series.array.factorize()
        if series.dtype.kind in "iu":
            levels = np.asarray(levels)
        return sort_levels(codes, levels.tolist(), True)

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        positions = np.arange(len(self.labels)) if positions is None else positions
        is_sparse = self._dtype_codes[positions] == _SPARSE_DTYPE
        if not is_sparse.any():
            return super().build_matrix(positions, row_set)
        sparse_columns = self._table.iloc[:, positions[is_sparse]].sparse.to_coo()
        sparse_frame = SparseFrame(sparse_columns, self.argument_name)
        sparse_frame.na_values = self.na_values
        matrices = [sparse_frame.build_matrix(None, row_set)]
        if not is_sparse.all():
            matrices.append(super().build_matrix(positions[~is_sparse], row_set))
        return concatenate_matrices(matrices, [positions[is_sparse], positions[~is_sparse]])


class RecordsFrame(_TableFrame):
    """One mapping per row. A key that a row lacks is a missing value."""

    def __init__(self, rows: Sequence[Mapping[Hashable, Any]]) -> None:
        column_names = list(dict.fromkeys(key for row in rows for key in row))
        super().__init__(rows, column_names, [None] * len(column_names))

    def _read_objects(self, position: int) -> NDArray[Any]:
        key = self._column_names[position]
        return np.fromiter((row.get(key) for row in self._table), object, self.n_rows)

    def read_unconverted_column(self, position: int) -> Any:
        return pd.Series(self._read_objects(position))

    def _convert_column(self, position: int) -> Column:
        return convert_object_column(self._read_objects(position), self._column_names[position])

    def _read_labels(self, position: int) -> Labels:
        return convert_to_labels(self._read_objects(position))


class NarwhalsFrame(_TableFrame):
    """An eager narwhals DataFrame, such as a wrapped polars or pyarrow table."""

    def __init__(self, table: Any) -> None:
        names = table.columns
        dtypes = _get_numeric_dtypes(table, names)
        if dtypes is None and table.implementation.is_pyarrow():
            table = nw.from_native(cast_arrow_table(table.to_native()))
        super().__init__(table, names, dtypes or list(table.schema.values()))

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        positions = np.arange(len(self.labels)) if positions is None else positions
        if source := self._create_buffer_source(positions):
            return DesignMatrix.from_source(source, row_set)
        return super().build_matrix(positions, row_set)

    def _create_buffer_source(self, positions: Ints) -> ArrowBufferSource | None:
        """Return a view of the columns at `positions`, for many columns of one float dtype."""
        implementation = self._table.implementation
        if (
            len(positions) < max(_MIN_EXPORTED_COLUMNS, len(self.labels) // 2)
            or len(positions) * self.n_rows < get_block_sizes().tile_elements
            or not (implementation.is_polars() or implementation.is_pyarrow())
            or (dtype := self._dtypes[positions[0]]) not in (nw.Float64, nw.Float32)
            or np.ptp(self._dtype_codes[positions])
        ):
            return None
        source = ArrowBufferSource.from_table(
            self._table.to_native(),
            positions,
            np.dtype(np.float64 if dtype == nw.Float64 else np.float32),
            self._build_missing_spec([], self.labels),
        )
        if source is None or self.na_values is not None:
            return source
        # The scan for undeclared missing-value codes is faster on one block.
        first_rows = source.read_columns(slice(PROBED_ROW_COUNT), slice(None)).T
        return None if mark_possible_genotypes(first_rows).any() else source

    def _classify_dtype(self, dtype: Any) -> int:
        has_numpy_dtype = (dtype.is_integer() or dtype.is_float()) and "128" not in str(dtype)
        return _NUMERIC_DTYPE if has_numpy_dtype else _CONVERTED_DTYPE

    def _convert_to_numpy(self, columns: Any, position: int) -> NDArray[Any]:
        """Return `columns`, which all have the dtype at `position`, as an array."""
        values = np.asarray(columns.to_numpy())
        # Small integers with nulls convert to float32, which has a larger rounding tolerance.
        if self._dtypes[position].is_integer() and values.dtype == np.float32:
            return values.astype(np.float64)
        return values

    def _read_blocks(self, start: int, stop: int) -> list[NDArray[Any]]:
        if self._should_read_by_column(start, stop):
            return super()._read_blocks(start, stop)
        if self._should_convert_table(start, stop):
            return [self._convert_to_numpy(self._table, start)[:, start:stop]]
        return [self._convert_to_numpy(self._table[:, start:stop], start)]

    def read_unconverted_column(self, position: int) -> Any:
        dtype = self._dtypes[position]
        if dtype not in (nw.Date, nw.Datetime, nw.String, nw.Categorical, nw.Enum, nw.Unknown):
            return None
        series = self._table.get_column(self._column_names[position])
        if dtype == nw.Unknown:  # Arrow stores pandas periods as an extension type.
            is_period = "pandas.period" in str(getattr(series.to_native(), "type", ""))
            return series.to_native().to_pandas() if is_period else None
        return pd.Series((series if dtype.is_temporal() else series.cast(nw.String)).to_numpy())

    def _convert_column(self, position: int) -> Column:
        name, dtype = self._column_names[position], self._dtypes[position]
        series = self._table.get_column(name)
        is_complete_boolean = dtype == nw.Boolean and not series.null_count()
        if self._classify_dtype(dtype) == _NUMERIC_DTYPE or is_complete_boolean:
            return self._convert_to_numpy(series, position)
        if dtype.is_temporal() or dtype == nw.Time:
            raise build_date_error(name)
        if dtype.is_numeric() or dtype == nw.Boolean or series.null_count() == len(series):
            return np.asarray(series.cast(nw.Float64).to_numpy())
        if dtype not in (nw.String, nw.Categorical, nw.Enum):
            raise build_dtype_error(name, dtype)
        is_categorical = dtype != nw.String
        is_ordered = is_categorical and nw.is_ordered_categorical(series)
        levels = series.cat.get_categories().to_list() if is_ordered else None
        labels = _factorize_series(series.cast(nw.String), levels)
        return labels._replace(is_declared=is_categorical, is_ordered=is_ordered)

    def _read_labels(self, position: int) -> Labels:
        series = self._table.get_column(self._column_names[position])
        if series.dtype.is_decimal():
            return convert_decimals_to_labels(series.to_list())
        if series.dtype in (nw.Date, nw.Datetime):
            codes, levels = self.read_unconverted_column(position).factorize(sort=True)
            return Labels(codes, levels.tolist(), True)
        is_complete = self._dtype_codes[position] >= _NUMERIC_DTYPE and not series.null_count()
        if is_complete and has_narrow_range(values := series.to_numpy()):
            return convert_to_labels(values)
        if series.dtype.is_integer() and series.null_count() < len(series):
            return _factorize_series(series, None)
        return super()._read_labels(position)


def _get_numeric_dtypes(table: Any, names: list[str]) -> list[Any] | None:
    """Return the narwhals dtype of each column of `table`, or None unless all are primitive.

    Translating every column's dtype takes longer than a pass over a wide table.
    """
    native_table = table.to_native()
    if table.implementation.is_polars():
        keys = list(map(type, native_table.dtypes))
    elif table.implementation.is_pyarrow():
        keys = [arrow_type.id for arrow_type in native_table.schema.types]
    else:
        return None
    dtypes = {key: table.get_column(names[keys.index(key)]).dtype for key in set(keys)}
    if all(dtype.is_integer() or dtype.is_float() for dtype in dtypes.values()):
        return list(map(dtypes.get, keys))
    return None


def _factorize_series(series: Any, levels: list[Any] | None) -> Labels:
    """Return the narwhals `series` as labels with these `levels`, or its sorted unique values."""
    levels = levels or series.drop_nulls().unique().sort().to_list()
    codes = series.replace_strict(levels, range(len(levels)), return_dtype=nw.Int64)
    return Labels(codes.fill_null(-1).to_numpy(), levels, True)
