"""The frame of a lazy table: a pyarrow dataset, LazyFrame, DuckDB relation or Dask DataFrame."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as nw
lazy import pandas as pd
lazy import pyarrow as pa

from partialf.arrays import Ints
from partialf.extras import import_optional
from partialf.inputs.containers.conversion import build_dtype_error
from partialf.inputs.containers.frames import Frame, require_numeric_predictor
from partialf.inputs.containers.libraries import find_lazy_library
from partialf.inputs.containers.tables import NarwhalsFrame, PandasFrame
from partialf.inputs.containers.times import parse_dates
from partialf.inputs.factors import Column, Labels
from partialf.inputs.labels import find_labels, require_unique_labels
from partialf.inputs.missing import check_undeclared_codes
from partialf.matrix.design_matrix import DesignMatrix, concatenate_blocks, concatenate_matrices
from partialf.sources.base import get_dtype_epsilon
from partialf.sources.batch_contents import Batch
from partialf.sources.batch_readers import (
    BatchReader,
    BatchRequest,
    DaskReader,
    DatasetReader,
    DuckDBReader,
    PolarsReader,
)
from partialf.sources.batch_table import BatchTable
from partialf.sources.batches import BatchSource
from partialf.sources.rows import RowSet

_INDEX_LABEL = "<index>"
_READER_CLASSES: frozendict[str, type[BatchReader]] = frozendict(
    pyarrow=DatasetReader, polars=PolarsReader, duckdb=DuckDBReader, dask=DaskReader
)


class BatchFrame(Frame):
    """The lazy table `data`. The columns with the labels `factors` are read as declared factors.

    Numeric predictors are not loaded into memory. A column that is read individually, such as the
    response, the weights, a factor or the input of an expression, is collected and converted as in
    memory.
    """

    def __init__(self, data: Any, factors: Sequence[Hashable] = ()) -> None:
        reader_class = _READER_CLASSES[find_lazy_library(data)]
        import_optional("pyarrow", "parquet")
        self._is_dask = reader_class is DaskReader
        schema = nw.from_native(reader_class.get_prototype(data)).collect_schema()
        self.labels = require_unique_labels(schema.names())
        if not self.labels:
            raise ValueError("A lazy table must have at least one column; got 0. Select columns.")
        self._dtypes = schema.dtypes()
        self._factor_positions = set(find_labels(self.labels, list(factors), "factor").tolist())
        self._column_frames: dict[int, Frame] = {}
        self._hinted_positions: set[int] = set()
        is_numeric = [dtype.is_numeric() or dtype == nw.Boolean for dtype in self._dtypes]
        if not (self._is_dask and _is_temporal(data.index.dtype)):
            self._table = BatchTable(reader_class(data, self.labels), np.array(is_numeric))
            return
        # A date index makes the rows a time series. The index is read as an additional column.
        reader = DaskReader(data.assign(**{_INDEX_LABEL: data.index}), [*schema, _INDEX_LABEL])
        self._table = BatchTable(reader, np.array([*is_numeric, False]))
        if (dates := self._table.collect_columns([len(self.labels)])) is not None:
            self.index = pd.Index(dates.column(0).to_pandas(), name=data.index.name)

    @property
    def n_rows(self) -> int:  # type: ignore[override]
        """The row count, which costs a pass over one column unless a column has been read."""
        return self._table.edges.item(-1)

    def prefetch_columns(self, positions: Iterable[int]) -> None:
        self._hinted_positions.update(filter(self._is_readable, positions))

    def _is_readable(self, position: int) -> bool:
        dtype = self._dtypes[position]
        return not (dtype.is_nested() or dtype in (nw.Binary, nw.Object))

    def _get_column_frame(self, position: int) -> Frame:
        """Return the in-memory frame of one column. Its pass also collects the hinted columns."""
        if position not in self._column_frames:
            if not self._is_readable(position):
                raise build_dtype_error(self.labels[position], self._dtypes[position])
            positions = sorted({position, *self._hinted_positions} - self._column_frames.keys())
            table = self._table.collect_columns(positions)
            for index, j in enumerate(positions):
                column = pa.chunked_array([[]], pa.float64()) if table is None else table[index]
                self._column_frames[j] = self._wrap_column(column, self.labels[j])
        return self._column_frames[position]

    def _wrap_column(self, column: Any, label: Hashable) -> Frame:
        if self._is_dask and pa.types.is_dictionary(column.type):  # pandas orders the categories.
            return PandasFrame(column.to_pandas().to_frame(label))
        if pa.types.is_floating(column.type):  # NumPy can then share the memory of the column.
            column = column.combine_chunks()
        return NarwhalsFrame(nw.from_native(pa.table([column], names=[str(label)])))

    def _read_values(self, position: int) -> Column:
        if position in self._factor_positions:
            return self._read_labels(position)
        return self._get_column_frame(position).read_column(0)

    def _read_labels(self, position: int) -> Labels:
        return self._get_column_frame(position).read_factor(0)

    def find_converted_columns(self) -> list[int]:
        is_numeric = self._table.is_numeric[: len(self.labels)]
        return sorted({*(~is_numeric).nonzero()[0].tolist(), *self._factor_positions})

    def find_boolean_columns(self) -> list[int]:
        return [position for position, dtype in enumerate(self._dtypes) if dtype == nw.Boolean]

    def read_unconverted_column(self, position: int) -> Any:
        if self._table.is_numeric[position] or not self._is_readable(position):
            return None
        is_text = self._dtypes[position] == nw.String
        if (
            is_text
            and position not in self._column_frames
            and not self._may_contain_dates(position)
        ):
            return None
        return self._get_column_frame(position).read_unconverted_column(0)

    def _may_contain_dates(self, position: int) -> bool:
        """Return whether the first batch of a text column has only dates and missing values.

        An excluded column of identifiers would otherwise be collected to detect its type.
        """
        table = self._table
        request = BatchRequest([position], np.diff(table.edges), np.zeros(1, np.int64), 0)
        if not self.n_rows:
            return False
        with closing(table.reader.map_batches(request, lambda _: _convert_first_column)) as outputs:
            values = next(outputs)
        values = values[values.notna() & ~values.astype(object).isin(self.na_values or ())]
        return values.empty or parse_dates(values) is not None

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        positions = np.arange(len(self.labels)) if positions is None else positions
        is_converted = np.isin(positions, self.find_converted_columns())
        converted_positions, lazy_positions = positions[is_converted], positions[~is_converted]
        blocks = [
            require_numeric_predictor(self.read_column(position), self.labels[position])[:, None]
            for position in converted_positions.tolist()
        ]
        matrices = [concatenate_blocks(blocks, row_set)]
        if len(lazy_positions):
            if self.na_values is None:
                self._table.validate_batch = partial(
                    _check_batch_codes, self.labels, self.excluded_labels, self.argument_name
                )
            is_float32 = [self._dtypes[j] in (nw.Float16, nw.Float32) for j in lazy_positions]
            epsilons = map(get_dtype_epsilon, map(np.dtype, ("float32", "float64")))
            epsilon = np.where(is_float32, *epsilons)
            missing_spec = self._build_missing_spec([], self.labels)
            source = BatchSource(self._table, lazy_positions, epsilon, missing_spec)
            matrices.append(DesignMatrix.from_source(source, row_set))
        return concatenate_matrices(matrices, [converted_positions, lazy_positions])

    def collect_table(self) -> Frame:
        """Return the in-memory frame of all columns.

        The rows are paired with the rows of other inputs by position, so a second pass verifies
        that the query returns its rows in a reproducible order.
        """
        positions = list(range(len(self.labels)))
        for position in positions:
            if not self._is_readable(position):
                raise build_dtype_error(self.labels[position], self._dtypes[position])
        self._table.collect_columns(positions)
        table = self._table.collect_columns(positions)
        if table is None:
            return PandasFrame(pd.DataFrame(columns=self.labels, dtype=np.float64))
        if not self._is_dask:
            return NarwhalsFrame(nw.from_native(table.rename_columns(self.labels)))
        frame = PandasFrame(table.to_pandas().set_axis(self.labels, axis=1))
        frame.index = self.index
        return frame


def _is_temporal(dtype: Any) -> bool:
    return dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype)


def _convert_first_column(table: Any) -> Any:
    return table.column(0).to_pandas()


def _check_batch_codes(
    labels: Sequence[Hashable],
    excluded_labels: Collection[Hashable],
    argument_name: str,
    positions: Ints,
    batch: Batch,
) -> None:
    """Raise if a column of `batch` at `positions` has an undeclared missing-value code."""
    blocks = [batch.values[position][:, None] for position in positions.tolist()]
    batch_labels = [labels[position] for position in positions.tolist()]
    check_undeclared_codes(blocks, batch_labels, excluded_labels, argument_name)
