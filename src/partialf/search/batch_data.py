"""Access to X for the kernels that run many members, which read float64 values by address."""

from itertools import product

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints, split_groups
from partialf.inference.error_model import ErrorModel
from partialf.kernels.batch_search import advance_members
from partialf.kernels.batch_state import BatchData, IndexRanges
from partialf.linalg.problem import Problem, find_wide_terms
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.interpreter import is_compilation_avoidable
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import TASKS_PER_PASS, get_block_sizes
from partialf.search.members import IndexSets
from partialf.sources.dense import NAN_ONLY, DenseSource
from partialf.sources.rows import RowSet

MAX_COPY_ELEMENTS = 2**26
"""The size of the largest float64 copy of X that a batch makes."""

CALIBRATION_COST = 2**17
"""The cost of calibrating one test, in multiplications with an operand in cache."""

# Costs count multiplications with an operand in cache. A task below `_MIN_TASK_COST` holds the GIL
# for over 5% of its time. `_MAX_TASK_COST` bounds the latency of Ctrl-C and a task's memory.
_MIN_TASK_COST = 2**24
_MAX_TASK_COST = 2**28
# On an empty cache, up to this many searches run separately, which avoids a long compilation.
_MAX_UNCOMPILED_MEMBERS = 20


def justifies_compilation(member_count: int) -> bool:
    """Return whether the batch kernels are cached, or `member_count` searches justify compiling."""
    return member_count > _MAX_UNCOMPILED_MEMBERS or not is_compilation_avoidable(advance_members)


def supports_kernels(data: Problem) -> bool:
    """Return whether the batch kernels support `data`: one untransformed column per candidate."""
    X = data.X
    terms = data.terms
    if data.transform or data.row_set.absorbed_rank or terms.parents or find_wide_terms(terms):
        return False
    if X.cost.is_remote and X.column_count * X.row_set.size > MAX_COPY_ELEMENTS:
        return False
    return X.column_count > 0 and set(terms.multi_column_terms.tolist()) <= set(data.covariates)


def supports_calibration(data: Problem, error_model: ErrorModel) -> bool:
    """Return whether `kernels.move_calibration` applies to `data` and `error_model`."""
    row_set = data.row_set
    return (
        row_set.is_centred
        and not row_set.is_weighted
        and error_model.is_exchangeable(row_set)
        and error_model.variance_test is not None
    )


def get_variance_sample(data: Problem, error_model: ErrorModel) -> tuple[Ints, Floats]:
    """Return the last two arguments of `select_variance_sample` for the call's variance test."""
    assert error_model.variance_test is not None
    rows, columns = error_model.variance_test.select_sample()
    positions = np.full(data.row_set.size, -1)
    positions[rows] = np.arange(columns.shape[1])
    return positions, np.ascontiguousarray(columns)


def split_tasks(costs: Floats) -> list[Ints]:
    """Divide members with these `costs` into ranges of about equal cost, and return the indices."""
    total_cost = costs.sum()
    task_cost = np.clip(total_cost / (2 * TASKS_PER_PASS), _MIN_TASK_COST, _MAX_TASK_COST)
    task_count = len(split_range(int(total_cost), int(task_cost)))
    return split_groups(costs.astype(np.int64), int(total_cost) // task_count + 1)


def to_ranges(sets: IndexSets) -> IndexRanges:
    """Return `sets` with the one array type for which the kernels are compiled."""
    return IndexRanges._make(np.require(field, np.int64, ["C", "W"]) for field in sets)


def _to_floats(values: Floats | None) -> Floats:
    """Return `values`, or an empty array for None, in the array type of the kernels."""
    return np.require(() if values is None else values, np.float64, ["C", "W"])


def copy_whitened_rows(X: DesignMatrix, shifts: Floats) -> Floats:
    """Return the whitened `X` as a C-ordered (rows, columns) array, copied in parallel by tiles."""
    row_count = X.row_set.size
    sizes = get_block_sizes()
    tile_elements = 2 * sizes.tile_elements
    tile_height = row_count
    if not X.cost.reads_whole_columns:
        tile_height = max(tile_elements // X.column_count, sizes.blas_block_length // 4)
    tile_width = max(tile_elements // min(tile_height, row_count), 1)
    values = np.empty((row_count, X.column_count))

    def copy_tile(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        indices = np.arange(columns.start, columns.stop)
        values[tile] = X.backend.read_whitened_rows(indices, shifts[columns], rows)

    tiles = product(split_range(row_count, tile_height), split_range(X.column_count, tile_width))
    map_parallel(copy_tile, list(tiles))
    return values


class BatchDataProvider:
    """Provides the `BatchData` of `problem` to each task.

    A dense float64 X is read in place. If `gathers_rows`, members read scattered rows in full, and
    X is first copied to row-major order if it is small enough. Any other X is copied task by task.
    """

    def __init__(self, problem: Problem, gathers_rows: bool) -> None:
        X = problem.X
        row_set = problem.row_set
        if X.cost.is_remote:
            X = DesignMatrix.from_copy(X.copy_values(), row_set, X.epsilon)
        self.X = X
        source = X.source
        is_float64 = isinstance(source, DenseSource) and source.dtype_template.dtype == np.float64
        self._source = None
        if isinstance(source, DenseSource) and is_float64 and source.missing is NAN_ONLY:
            self._source = source
        is_row_major = self._source is not None and self._source.is_row_major
        if gathers_rows and not is_row_major and X.column_count * row_set.size <= MAX_COPY_ELEMENTS:
            raw_matrix = DesignMatrix(source, RowSet(row_set.size, is_centred=False))
            self._source = DenseSource([copy_whitened_rows(raw_matrix, np.zeros(X.column_count))])
        all_columns = np.arange(X.column_count)
        self.data = BatchData(
            self._source.get_addresses(all_columns) if self._source else NO_INDICES,
            self._source.row_offsets if self._source else NO_INDICES,
            _to_floats(X.get_epsilon(all_columns)),
            _to_floats(problem.y),
            _to_floats(problem.y_epsilon),
            _to_floats(row_set.precision_weights),
            _to_floats(row_set.frequencies),
            bool(row_set.is_centred),
        )
        """The `BatchData` that all tasks share, without addresses if each task copies X."""

    def read_data(
        self, rows: IndexSets | None, columns: IndexSets, shared_columns: Ints
    ) -> tuple[BatchData, DenseSource]:
        """Return data that covers `rows` (None for all), `columns` and `shared_columns`.

        The second result owns the addressed memory, and must outlive the kernel call.
        """
        if self._source:
            return self.data, self._source
        column_indices = np.union1d(columns.concatenate_sets(), shared_columns)
        row_indices = slice(None) if rows is None else np.unique(rows.concatenate_sets())
        source = DenseSource([self.X.source.read_columns(row_indices, column_indices).T])
        addresses = np.empty(self.X.column_count, np.int64)
        addresses[column_indices] = source.get_addresses(slice(None))
        offsets = np.empty(self.X.row_set.size, np.int64)
        offsets[row_indices] = source.row_offsets
        return self.data._replace(column_addresses=addresses, row_offsets=offsets), source
