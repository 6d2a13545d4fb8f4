"""Passes over a lazy table, each verified against the earlier passes.

A query may return other rows, or the same rows in another order, whenever it runs. The table
therefore records a checksum of each column in each batch. A pass that reads a column for the first
time also reads every recorded column. By induction, all values that are ever returned belong to the
rows of a single pass, and any other outcome raises `SourceChangedError`.
"""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa

from partialf.arrays import Flags, Floats, Ints
from partialf.runtime.log import log_duration
from partialf.runtime.pool import ExecutionContext, get_thread_count, report_progress
from partialf.sources.base import SourceChangedError
from partialf.sources.batch_contents import Batch
from partialf.sources.batch_readers import BatchReader, BatchRequest, build_row_count_error

_UNRECORDED = -1
_MAX_SAMPLE_COUNT = 8

type BatchFunction[Result] = Callable[[Batch], Result]


class RowLocator:
    """The batches that contain the input `rows`, which may repeat and have any order.

    `edges` contains the first input row of each batch, followed by the row count. `rows` is None
    for all rows.
    """

    def __init__(self, edges: Ints, rows: Ints | None) -> None:
        self._edges = edges
        self._order = None
        if rows is not None and (rows[1:] < rows[:-1]).any():
            self._order = rows.argsort(kind="stable")
            rows = rows[self._order]
        self._sorted_rows = rows
        self.bounds = edges if rows is None else rows.searchsorted(edges)
        """The number of `rows` that precede each batch, followed by their total."""
        self.batch_indices = np.diff(self.bounds).nonzero()[0]

    @property
    def is_ascending(self) -> bool:
        return self._order is None

    @property
    def max_batch_rows(self) -> int:
        return int(np.diff(self.bounds).max(initial=0))

    def get_targets(self, batch_index: int) -> Ints | slice:
        """Return the indices in `rows` of the rows of a batch."""
        targets = slice(*self.bounds[batch_index : batch_index + 2].tolist())
        return targets if self._order is None else self._order[targets]

    def get_local_rows(self, batch_index: int) -> Ints | None:
        """Return the indices within a batch of its `rows`, or None if they are all its rows."""
        if self._sorted_rows is None:
            return None
        start, stop = self._edges[batch_index : batch_index + 2]
        rows = self._sorted_rows[slice(*self.bounds[batch_index : batch_index + 2])] - start
        return None if np.array_equal(rows, np.arange(stop - start)) else rows


class _RowSample:
    """The values of a few input `rows` in the columns at `positions`, filled by other passes."""

    def __init__(self, edges: Ints, rows: Ints, positions: Ints) -> None:
        self.rows = rows
        self.positions = np.unique(positions)
        self.locator = RowLocator(edges, rows)
        self.values = np.empty((len(self.positions), len(rows)))
        self.pending_batches = set(self.locator.batch_indices.tolist())

    def contains_values(self, rows: Ints, positions: Ints) -> bool:
        return np.array_equal(rows, self.rows) and bool(np.isin(positions, self.positions).all())


class _BatchTask(NamedTuple):
    """The picklable task for one batch: its checksums, and the result of each of `functions`."""

    positions: list[int]
    is_numeric: list[bool]
    expected_row_count: int | None
    thread_count: int
    functions: list[BatchFunction[Any]]

    def run_on_table(self, table: Any) -> tuple[int, Ints, list[Any]]:
        """Return the row count, the checksums and the results for the pyarrow `table`."""
        if self.expected_row_count not in (None, len(table)):
            detail = f"{self.expected_row_count:,} rows in a partition and then {len(table):,}"
            raise build_row_count_error(detail)
        # The context has no progress reporter, since progress is reported by batch.
        with ExecutionContext(self.thread_count, len(table) * len(self.positions)):
            batch = Batch(table, self.positions, self.is_numeric)
            results = [function(batch) for function in self.functions]
            return len(table), batch.compute_checksums(), results


def _get_arrow_columns(positions: list[int], batch: Batch) -> Any:
    return pa.table([batch.columns[j] for j in positions], names=list(map(str, positions)))


class BatchTable:
    """The lazy table of `reader`. `is_numeric` marks the columns that can be read as floats.

    Callers hold `lock` while they iterate over a pass.
    """

    validate_batch: Callable[[Ints, Batch], None] | None = None
    """A picklable check of the columns at the positions that a pass reads for the first time."""

    def __init__(self, reader: BatchReader, is_numeric: Flags) -> None:
        self.reader = reader
        self.is_numeric = is_numeric
        self.lock = RLock()
        self.cursor: Any = None
        """The unfinished sequential read, if any. Every other pass first closes the cursor."""
        self.column_cache: dict[int, Floats] = {}
        """The values of entire columns by position, which only a small table stores."""
        self._edges: Ints | None = None
        self._checksums = np.empty((0, len(is_numeric)), np.int64)
        self._samples: deque[_RowSample] = deque(maxlen=_MAX_SAMPLE_COUNT)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None, "cursor": None, "column_cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=RLock())

    @property
    def edges(self) -> Ints:
        """The first row of each batch, followed by the row count."""
        with self.lock:
            if self._edges is None:  # The narrowest useful pass reads one numeric column.
                self._run_first_pass([int(self.is_numeric.argmax())], [])
            assert self._edges is not None
            return self._edges

    def _run_first_pass(self, positions: list[int], functions: list[BatchFunction[Any]]) -> Any:
        """Determine the batches, and return the results of `functions` for each batch."""
        task = _BatchTask(positions, self.is_numeric[positions].tolist(), None, 1, functions)
        request = BatchRequest(positions, None, None, 0)
        with log_duration("pass over the lazy table, columns=%d", len(positions)):
            outputs = list(self.reader.map_batches(request, lambda _: task.run_on_table))
        self._edges = np.cumsum([0, *(row_count for row_count, _, _ in outputs)])
        self._checksums = np.full((len(outputs), len(self.is_numeric)), _UNRECORDED)
        for index, (_, checksums, _) in enumerate(outputs):
            self._checksums[index, positions] = checksums
        return [results for _, _, results in outputs]

    def collect_columns(self, positions: list[int]) -> Any:
        """Return the columns at the ascending `positions` as a pyarrow table, or None if empty."""
        function = partial(_get_arrow_columns, positions)
        with self.lock:
            if self._edges is None:
                tables = [results[0] for results in self._run_first_pass(positions, [function])]
            else:
                indices = np.diff(self._edges).nonzero()[0]
                outputs = self.map_batches(np.array(positions), indices, lambda _: function)
                tables = [table for _, table in outputs]
        tables = [table for table in tables if len(table)]
        return pa.concat_tables(tables, promote_options="permissive") if tables else None

    def close_cursor(self) -> None:
        """End the unfinished sequential read, and release the buffers of its query."""
        cursor, self.cursor = self.cursor, None
        if cursor is not None:
            cursor.close()

    def request_sample(self, rows: Ints, positions: Ints) -> None:
        """Make the next pass that reads the columns at `positions` store their input `rows`."""
        with self.lock:
            if not any(sample.contains_values(rows, positions) for sample in self._samples):
                self._samples.append(_RowSample(self.edges, rows, positions))

    def get_sample(self, rows: Ints, positions: Ints) -> Floats | None:
        """Return the values (columns, rows) if a pass has stored them, otherwise None."""
        for sample in self._samples:
            if not sample.pending_batches and sample.contains_values(rows, positions):
                return sample.values[sample.positions.searchsorted(positions)]
        return None

    def map_batches[Result](
        self,
        positions: Ints,
        indices: Ints,
        create_function: Callable[[int], BatchFunction[Result]],
        transfer_size: int = 0,
        validates: bool = False,
    ) -> Generator[tuple[int, Result]]:
        """Return an iterator of (index, result) for the batches `indices`, after closing `cursor`.

        ``create_function(index)`` returns a picklable function of a batch that has the columns at
        `positions`. `transfer_size` is the maximum element count of its operands and its result.
        With `validates`, the pass applies `validate_batch`.
        """
        self.close_cursor()
        checks: list[BatchFunction[Any]] = []
        is_recorded = self._checksums != _UNRECORDED
        new_positions = positions[~is_recorded[np.ix_(indices, positions)].all(axis=0)]
        if len(new_positions):
            positions = np.append(positions, is_recorded.any(axis=0).nonzero()[0])
            if validates and self.validate_batch:
                checks.append(partial(self.validate_batch, new_positions))
        request = BatchRequest(
            np.unique(positions).tolist(), np.diff(self.edges), indices, transfer_size
        )
        return self._iter_results(request, create_function, checks)

    def _iter_results[Result](
        self,
        request: BatchRequest,
        create_function: Callable[[int], BatchFunction[Result]],
        checks: list[BatchFunction[Any]],
    ) -> Generator[tuple[int, Result]]:
        positions, lengths, indices, _ = request
        assert lengths is not None
        assert indices is not None
        if not len(indices):
            return
        is_numeric = self.is_numeric[positions].tolist()
        samples = [s for s in self._samples if np.isin(s.positions, positions).all()]

        def get_pending_samples(index: int) -> list[_RowSample]:
            return [sample for sample in samples if index in sample.pending_batches]

        def create_task(index: int) -> Callable[[Any], tuple[int, Ints, list[Any]]]:
            functions = [*checks, create_function(index)]
            for sample in get_pending_samples(index):
                rows = sample.locator.get_local_rows(index)
                functions.append(partial(Batch.read_values, positions=sample.positions, rows=rows))
            thread_count = get_thread_count() if self.reader.is_local else 1
            task = _BatchTask(positions, is_numeric, lengths.item(index), thread_count, functions)
            return task.run_on_table

        message = "pass over the lazy table, columns=%d, batches=%d"
        with (
            log_duration(message, len(positions), len(indices)),
            closing(self.reader.map_batches(request, create_task)) as outputs,
        ):
            for count, (_, checksums, results) in enumerate(outputs, 1):
                index = indices.item(count - 1)
                self._verify_checksums(index, positions, checksums)
                result, *sample_values = results[len(checks) :]
                for sample, values in zip(get_pending_samples(index), sample_values, strict=True):
                    sample.values[:, sample.locator.get_targets(index)] = values
                    sample.pending_batches.remove(index)
                report_progress(count, len(indices), "batches")
                yield index, result

    def _verify_checksums(self, index: int, positions: list[int], checksums: Ints) -> None:
        """Record the `checksums` of batch `index`, or raise if recorded checksums differ."""
        recorded_checksums = self._checksums[index, positions]
        has_changed = (recorded_checksums != _UNRECORDED) & (recorded_checksums != checksums)
        if has_changed.any():
            label = self.reader.labels[positions[has_changed.argmax()]]
            start, stop = self.edges[index : index + 2]
            raise SourceChangedError(
                "The lazy table must return the same rows in the same order in every pass; got "
                f"other values of column {label!r} in rows {start:,} to {stop - 1:,} (0-based). "
                "Sort the query by a unique key and remove any random sampling, or write its rows "
                "to Parquet files and pass pyarrow.dataset.dataset(path). If the data was "
                "modified after a fit, fit the model again."
            )
        self._checksums[index, positions] = checksums
