"""Partitioning of a pass over X into blocks, and scheduling of the blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import AccessCost

_REMOTE_BATCH_ELEMENTS = 2**24


class Scheduler(NamedTuple):
    """The blocking policy for a source with this access `cost` and `row_count` rows."""

    cost: AccessCost
    row_count: int

    def get_batch_width(self, elements_per_column: int) -> int:
        """Return the column count of a batch that allocates `elements_per_column` per column."""
        if self.cost.is_remote:
            budget = _REMOTE_BATCH_ELEMENTS
        else:
            budget = 2 * get_block_sizes().tile_elements
        return max(self.cost.min_batch_width, budget // max(elements_per_column, 1))

    def split_columns(self, column_count: int, copy_count: int = 1) -> list[slice]:
        """Return column ranges, sized so that `copy_count` copies of a range fit in one batch."""
        return split_range(column_count, self.get_batch_width(copy_count * self.row_count))

    def split_rows(self, column_count: int, min_rows: int = 0) -> list[slice]:
        """Return the ranges of rows in which to read `column_count` columns."""
        if self.cost.reads_whole_columns:
            return [slice(0, self.row_count)]
        min_rows = max(2 * get_block_sizes().blas_block_length, min_rows)
        return split_range(self.row_count, max(self.get_batch_width(2 * column_count), min_rows))

    def map_blocks[Block, Result](
        self, function: Callable[[Block], Result], blocks: Sequence[Block], unit: str = "blocks"
    ) -> list[Result]:
        """Apply `function` to each block: on the thread pool, or serially if reads are remote."""
        if self.cost.is_remote:
            return [function(block) for block in blocks]
        return map_parallel(function, blocks, unit)
