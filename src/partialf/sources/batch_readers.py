"""The streaming interfaces of pyarrow, polars, DuckDB and Dask, as Arrow record batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
lazy import dask
lazy import duckdb
lazy import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq
lazy from dask.dataframe.dispatch import make_meta

from partialf.arrays import Ints
from partialf.runtime.pool import get_thread_count
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import SourceChangedError
from partialf.sources.chunked import compute_tasks

# The read buffer of each Parquet column. Without a buffer, Arrow loads a complete row group.
_PARQUET_BUFFER_BYTES = 2**16
# The float64 elements that one Dask computation may transfer between the client and the workers.
_MAX_TRANSFERRED_ELEMENTS = 2**24


class BatchRequest(NamedTuple):
    """The columns and batches of one pass."""

    positions: list[int]
    """The ascending positions of the columns."""
    lengths: Ints | None
    """The row count of every batch, or None in the first pass, which determines them."""
    indices: Ints | None
    """The ascending indices of the batches to process, or None in the first pass."""
    transfer_size: int
    """The maximum element count of one task's operands and result."""


def build_row_count_error(detail: str) -> SourceChangedError:
    """Return the error for a pass whose row count differs from the first pass's row count."""
    return SourceChangedError(
        f"The lazy table must return the same rows in every pass; got {detail}. A one-shot stream "
        "or a changing query cannot be read again: write its rows to Parquet files, and pass "
        "pyarrow.dataset.dataset(path)."
    )


class BatchReader(ABC):
    """A re-readable lazy table `data`, whose columns have the `labels`."""

    is_local = True
    """Whether the tasks run one at a time in the calling thread, so that they may use the pool."""

    def __init__(self, data: Any, labels: Sequence[Hashable]) -> None:
        self.data = data
        self.labels = labels

    @staticmethod
    def get_prototype(data: Any) -> Any:
        """Return a table that narwhals supports and that has the schema of `data`."""
        return data

    @abstractmethod
    def map_batches[Result](
        self, request: BatchRequest, create_task: Callable[[int], Callable[[Any], Result]]
    ) -> Generator[Result]:
        """Yield ``create_task(index)(batch)`` for each requested batch, a pyarrow table, in order.

        A task must be picklable, since it may run in another process.
        """


class _StreamReader(BatchReader):
    """A table that is read sequentially in the calling process."""

    # The batch size in units of `tile_elements`. A query engine buffers many batches, whereas short
    # batches increase the overhead per column.
    _TILES_PER_BATCH = 16

    @abstractmethod
    def _iter_tables(self, names: list[Any], row_count: int) -> Generator[Any]:
        """Yield the columns `names` as pyarrow tables of at most about `row_count` rows."""

    def map_batches[Result](
        self, request: BatchRequest, create_task: Callable[[int], Callable[[Any], Result]]
    ) -> Generator[Result]:
        sizes = get_block_sizes()
        row_count = self._TILES_PER_BATCH * sizes.tile_elements // len(self.labels)
        row_count = max(min(row_count, sizes.tile_elements), 2 * sizes.blas_block_length)
        names = [self.labels[position] for position in request.positions]
        with closing(self._iter_tables(names, row_count)) as tables:
            if request.lengths is None or request.indices is None:
                for index, batch in enumerate(_merge_short_tables(tables, row_count // 4)):
                    yield create_task(index)(batch)
                return
            is_requested = np.bincount(request.indices)
            batches = _regroup_tables(tables, request.lengths)
            for index, batch in zip(range(len(is_requested)), batches, strict=False):
                if is_requested[index]:
                    yield create_task(index)(batch)


def _merge_short_tables(tables: Iterable[Any], min_row_count: int) -> Iterator[Any]:
    """Yield `tables`, concatenating consecutive tables until they have `min_row_count` rows."""
    pending_tables, row_count = [], 0
    for table in tables:
        pending_tables.append(table)
        row_count += len(table)
        if row_count >= max(min_row_count, 1):
            yield pa.concat_tables(pending_tables)
            pending_tables, row_count = [], 0
    if row_count:
        yield pa.concat_tables(pending_tables)


def _regroup_tables(tables: Iterator[Any], lengths: Ints) -> Iterator[Any]:
    """Yield the rows of `tables` in batches of `lengths` rows. Raise if the totals differ."""
    pending_tables, pending_count = [], 0
    for index, length in enumerate(lengths.tolist()):
        while pending_count < length:
            table = next(tables, None)
            if table is None:
                row_count = lengths[:index].sum() + pending_count
                raise build_row_count_error(f"{lengths.sum():,} rows and then {row_count:,}")
            pending_tables.append(table)
            pending_count += len(table)
        rows = pa.concat_tables(pending_tables)
        pending_count -= length
        pending_tables = [rows.slice(length)] if pending_count else []
        if index == len(lengths) - 1 and (pending_count or any(map(len, tables))):
            raise build_row_count_error(f"{lengths.sum():,} rows and then more")
        yield rows.slice(0, length)


class DatasetReader(_StreamReader):
    """A `pyarrow.dataset.Dataset`.

    Arrow's scanner buffers up to 1 GB whenever it is faster than its consumer. Parquet files are
    therefore decoded on demand, unless the dataset has a filter, which only the scanner applies.
    """

    _TILES_PER_BATCH = 48

    @staticmethod
    def get_prototype(data: Any) -> Any:
        return data.schema.empty_table()

    def _iter_tables(self, names: list[Any], row_count: int) -> Generator[Any]:
        use_threads = get_thread_count() > 1
        fragments = self._list_parquet_fragments()
        if fragments is None:
            batches = self.data.to_batches(
                columns={name: ds.field(name) for name in names},
                batch_size=row_count,
                batch_readahead=1,
                fragment_readahead=1,
                use_threads=use_threads,
            )
            yield from map(pa.table, batches)
            return
        schema = pa.schema(map(self.data.schema.field, names))
        tables = _iter_parquet_tables(fragments, schema, row_count, use_threads)
        with closing(tables):
            yield from _read_ahead(tables) if use_threads else tables

    def _list_parquet_fragments(self) -> list[Any] | None:
        """Return the fragments of an unfiltered Parquet dataset, or None for any other dataset."""
        if not isinstance(getattr(self.data, "format", None), ds.ParquetFileFormat):
            return None
        try:
            return list(self.data.get_fragments())
        except ValueError:  # A filtered dataset does not list its fragments.
            return None


def _read_ahead(tables: Iterator[Any]) -> Iterator[Any]:
    """Yield `tables`, while another thread decodes the next table."""
    with ThreadPoolExecutor(1, "partialf-reader") as executor:
        future = executor.submit(next, tables, None)
        while (table := future.result()) is not None:
            future = executor.submit(next, tables, None)
            yield table


def _iter_parquet_tables(fragments: list[Any], *arguments: Any) -> Generator[Any]:
    for fragment in fragments:
        yield from _iter_fragment_tables(fragment, *arguments)


def _iter_fragment_tables(
    fragment: Any, schema: Any, row_count: int, use_threads: bool
) -> Iterator[Any]:
    """Yield the rows of a Parquet `fragment` with the fields of `schema`."""
    partition_values = ds.get_partition_keys(fragment.partition_expression)
    with fragment.open() as stream:
        file = pq.ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        stored_names = set(file.schema_arrow.names)
        row_groups = [row_group.id for row_group in fragment.row_groups]
        if not set(row_groups) <= set(range(file.num_row_groups)):
            raise build_row_count_error(f"fewer row groups in {fragment.path} than it had")
        names = [name for name in schema.names if name in stored_names]
        for batch in file.iter_batches(row_count, row_groups, names, use_threads):
            columns = [
                batch.column(name)
                if name in stored_names
                else pa.repeat(partition_values.get(name), len(batch))
                for name in schema.names
            ]
            columns = list(map(_cast_array, columns, schema.types, strict=True))
            yield pa.Table.from_arrays(columns, schema=schema)


def _cast_array(array: Any, arrow_type: Any) -> Any:
    """Return `array` with the dataset's `arrow_type`, which may differ from the type in a file."""
    if array.type == arrow_type:
        return array
    if pa.types.is_dictionary(arrow_type) and not pa.types.is_dictionary(array.type):
        array = array.cast(arrow_type.value_type).dictionary_encode()
    return array.cast(arrow_type)


class PolarsReader(_StreamReader):
    """A polars `LazyFrame`, executed by the streaming engine."""

    def _iter_tables(self, names: list[Any], row_count: int) -> Generator[Any]:
        query = self.data
        # Each operator of a query buffers row groups, so `select` is added only for a column
        # subset.
        if len(names) < len(self.labels):
            query = query.select(pl.selectors.by_name(names))
        for table in query.collect_batches(chunk_size=row_count, engine="streaming"):
            if pl.Int128 in table.dtypes:  # Arrow has no 128-bit integers.
                table = table.cast({pl.Int128: pl.Float64})
            yield table.to_arrow()


class DuckDBReader(_StreamReader):
    """A DuckDB relation. Its connection supports one open result at a time."""

    def _iter_tables(self, names: list[Any], row_count: int) -> Generator[Any]:
        columns = (duckdb.SQLExpression('"' + name.replace('"', '""') + '"') for name in names)
        try:
            batches = self.data.select(*columns).to_arrow_reader(row_count)
        except duckdb.InvalidInputException as error:  # The query scans a consumed Arrow stream.
            raise ValueError(f"Cannot read the DuckDB relation. {error}") from error
        with batches:
            yield from map(pa.table, batches)


class DaskReader(BatchReader):
    """A Dask DataFrame. Each partition is one batch, which is processed on a worker."""

    is_local = False

    @staticmethod
    def get_prototype(data: Any) -> Any:
        return make_meta(data)

    def map_batches[Result](
        self, request: BatchRequest, create_task: Callable[[int], Callable[[Any], Result]]
    ) -> Generator[Result]:
        labels = [self.labels[position] for position in request.positions]
        # Tuning would merge the partitions of a narrow projection, and so change the batches.
        with dask.config.set({"optimization.tune.active": False}):
            partitions = self.data[labels].to_delayed()
        if request.lengths is not None and len(partitions) != len(request.lengths):
            detail = f"{len(request.lengths):,} partitions and then {len(partitions):,}"
            raise build_row_count_error(detail)
        indices = range(len(partitions)) if request.indices is None else request.indices.tolist()
        group_size = max(_MAX_TRANSFERRED_ELEMENTS // max(request.transfer_size, 1), 1)
        for group in batched(indices, group_size, strict=False):
            tasks = [
                dask.delayed(_run_on_partition)(create_task(index), partitions[index])
                for index in group
            ]
            yield from compute_tasks(tasks)


def _run_on_partition[Result](task: Callable[[Any], Result], partition: Any) -> Result:
    arrays = [pa.array(series, from_pandas=True) for _, series in partition.items()]
    return task(pa.table(arrays, names=list(map(str, range(len(arrays))))))
