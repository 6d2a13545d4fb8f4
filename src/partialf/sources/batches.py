"""The numeric columns of a lazy table, which is read in Arrow record batches."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property, partial

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.allocation import check_allocation
from partialf.sources.base import AccessCost, ColumnSource, ZeroSource, count_rows
from partialf.sources.batch_contents import Batch
from partialf.sources.batch_table import BatchFunction, BatchTable, RowLocator
from partialf.sources.dense import NAN_ONLY, MissingSpec
from partialf.sources.rows import RowSet


def _iter_values(
    table: BatchTable, positions: Ints, locator: RowLocator, indices: Ints
) -> Generator[tuple[int, Floats]]:
    """Return an iterator of (batch index, values (columns, rows)) for the batches `indices`."""

    def create_function(index: int) -> BatchFunction[Floats]:
        return partial(Batch.read_values, positions=positions, rows=locator.get_local_rows(index))

    transfer_size = len(positions) * locator.max_batch_rows
    return table.map_batches(positions, indices, create_function, transfer_size, validates=True)


class _Cursor:
    """One pass that serves consecutive row ranges of `source`, from the row `start` onwards.

    The cursor reads the columns at the ascending `positions`, and retains the batches of the latest
    range.
    """

    def __init__(self, source: BatchSource, positions: Ints, start: int) -> None:
        self.selection = source.selection
        self.positions = positions
        self.start = start
        self._bounds = source.locator.bounds
        indices = source.locator.batch_indices
        indices = indices[self._bounds[indices + 1] > start]
        self._outputs = _iter_values(source.table, positions, source.locator, indices)
        self._blocks: deque[tuple[int, int, Floats]] = deque()

    def close(self) -> None:
        self._outputs.close()

    def read_range(self, start: int, stop: int, positions: Ints) -> Floats:
        """Return the values (columns, rows) of [start, stop). `start` must not decrease."""
        self.start = start
        blocks = self._blocks
        while blocks and blocks[0][1] <= start:
            blocks.popleft()
        while not blocks or blocks[-1][1] < stop:
            index, block = next(self._outputs)
            if self._bounds[index + 1] > start:
                blocks.append((self._bounds.item(index), self._bounds.item(index + 1), block))
        columns = self.positions.searchsorted(positions)
        values = np.empty((len(positions), stop - start))
        for block_start, block_stop, block in blocks:
            low, high = max(block_start, start), min(block_stop, stop)
            if low < high:
                values[:, low - start : high - start] = block[
                    columns, low - block_start : high - block_start
                ]
        return values


class BatchSource(ColumnSource):
    """The input rows `selection` (None for all) of the numeric columns of `table` at `positions`.

    A read costs one pass over the requested columns. Reads of consecutive row ranges share a pass.
    """

    cost = AccessCost(is_remote=True, verifies_reads=True)

    def __init__(
        self,
        table: BatchTable,
        positions: Ints,
        epsilon: Floats,
        missing: MissingSpec = NAN_ONLY,
        selection: Ints | None = None,
    ) -> None:
        self.table = table
        self.positions = positions
        self.epsilon = epsilon
        self.missing = missing
        self.selection = selection
        self.shape = table.edges.item(-1) if selection is None else len(selection), len(positions)

    @cached_property
    def locator(self) -> RowLocator:
        """The batch of each selected row."""
        return RowLocator(self.table.edges, self.selection)

    def _get_input_rows(self, rows: Ints | slice) -> Ints:
        if self.selection is not None:
            return self.selection[rows]
        return np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows

    def request_sample(self, rows: Ints | slice, columns: Ints) -> None:
        """Make the next pass store `rows` of `columns`, for later reads without a pass."""
        if len(columns):
            self.table.request_sample(self._get_input_rows(rows), self.positions[columns])

    def reduce_batches[Result](
        self,
        create_function: Callable[[int], BatchFunction[Result]],
        add_result: Callable[[int, Result], None],
        transfer_size: int,
    ) -> None:
        """Call ``add_result(index, result)`` for each batch, as in `BatchTable.map_batches`."""
        arguments = self.positions, self.locator.batch_indices, create_function, transfer_size
        with (
            self.table.lock,
            closing(self.table.map_batches(*arguments, validates=True)) as outputs,
        ):
            for index, result in outputs:
                add_result(index, result)

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        shape = len(columns), count_rows(rows, self.shape[0])
        if 0 in shape:
            return np.empty(shape)
        check_allocation(
            shape,
            "Storing columns of the lazy table",
            "Use fewer terms or covariates. screen, and ols without correlation, store no "
            "candidate columns.",
        )
        with self.table.lock:
            values = self._read_raw_values(rows, self.positions[columns], shape[1])
        if self.missing is not NAN_ONLY:
            codes, _, fill_values = self.missing
            replacement = np.nan if fill_values is None else fill_values[columns, None]
            np.copyto(values, replacement, where=np.isnan(values) | np.isin(values, codes))
        return values

    def _read_raw_values(self, rows: Ints | slice, positions: Ints, row_count: int) -> Floats:
        table = self.table
        is_range = isinstance(rows, slice) and rows.step in (None, 1)
        if row_count == 1 or not is_range:
            input_rows = self._get_input_rows(rows)
            if (values := table.get_sample(input_rows, positions)) is not None:
                return values
            if row_count == 1:  # The anchor row is read many times, so it is stored as a sample.
                table.request_sample(input_rows, positions)
                return self._fetch_values(RowLocator(table.edges, input_rows), positions)
        if table.edges[-1] * len(table.is_numeric) <= 16 * get_block_sizes().max_copied_elements:
            return self._read_cached_values(rows, positions)
        if not is_range or (row_count < self.shape[0] and not self.locator.is_ascending):
            return self._fetch_values(
                RowLocator(table.edges, self._get_input_rows(rows)), positions
            )
        if row_count == self.shape[0]:
            return self._fetch_values(self.locator, positions)
        assert isinstance(rows, slice)
        return self._read_range(*rows.indices(self.shape[0])[:2], positions)

    def _fetch_values(self, locator: RowLocator, positions: Ints) -> Floats:
        """Read the values (columns, rows) of the rows of `locator` in one pass."""
        values = np.empty((len(positions), locator.bounds[-1]))
        with closing(_iter_values(self.table, positions, locator, locator.batch_indices)) as blocks:
            for index, block in blocks:
                values[:, locator.get_targets(index)] = block
        return values

    def _read_cached_values(self, rows: Ints | slice, positions: Ints) -> Floats:
        cache = self.table.column_cache
        if uncached_positions := sorted(set(positions.tolist()) - cache.keys()):
            locator = RowLocator(self.table.edges, None)
            values = self._fetch_values(locator, np.array(uncached_positions))
            cache.update(zip(uncached_positions, values, strict=True))
        input_rows = rows if self.selection is None else self.selection[rows]
        return np.array([cache[position][input_rows] for position in positions.tolist()])

    def _read_range(self, start: int, stop: int, positions: Ints) -> Floats:
        """Read the rows [start, stop) by continuing the table's cursor, or from a new cursor."""
        table, cursor = self.table, self.table.cursor
        is_continuation = cursor and cursor.selection is self.selection and cursor.start <= start
        if not (is_continuation and np.isin(positions, cursor.positions).all()):
            # Reads that alternate between sets of columns then share one pass.
            other_positions = cursor.positions if is_continuation else positions
            cursor = table.cursor = _Cursor(self, np.union1d(positions, other_positions), start)
        try:
            values = cursor.read_range(start, stop, positions)
        except BaseException:
            table.close_cursor()
            raise
        if stop == self.shape[0]:
            table.close_cursor()
        return values

    def select_rows(self, row_set: RowSet) -> BatchSource:
        if row_set.selection is self.selection:
            return self
        return BatchSource(
            self.table, self.positions, self.epsilon, self.missing, row_set.selection
        )

    def select_columns(self, columns: Ints) -> ColumnSource:
        if not len(columns):
            return ZeroSource((self.shape[0], 0))
        missing = self.missing
        if missing.fill_values is not None:
            missing = missing._replace(fill_values=missing.fill_values[columns])
        epsilon = self.get_epsilon(columns)
        return BatchSource(self.table, self.positions[columns], epsilon, missing, self.selection)

    def impute_missing(self, fill_values: Floats) -> BatchSource:
        missing = self.missing._replace(fill_values=np.ascontiguousarray(fill_values, np.float64))
        return BatchSource(self.table, self.positions, self.epsilon, missing, self.selection)
