"""Packing blocks of a dense matrix of allele counts or booleans for the two-bit kernels."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from partialf.arrays import Ints
from partialf.backends.packed import PackedBackend
from partialf.kernels.genotype_packing import create_constants, pack_by_columns, pack_by_rows
from partialf.kernels.lookup_products import WORD_ROWS
from partialf.runtime.pool import get_thread_count, map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.dense import DenseSource
from partialf.sources.packed import PackedSource
from partialf.sources.rows import RowSet

_PILOT_SIZE = 16
# Minimum column count for efficient packing and lookups, in units of `min_simd_columns`.
_MIN_BLOCK_WIDTH = 16
# The number of elements in a packed block, in units of `tile_elements`. A block occupies 4 MB.
_BLOCK_TILES = 128
_ALLELE_COUNTS = (0, 1, 2)


class DenseGenotypes:
    """Packs the columns of `source` whose values are all 0, 1, 2 or missing.

    A source that fits in one block is packed once. A larger source is repacked in each pass, so
    that each thread stores one block.
    """

    def __init__(self, source: DenseSource, row_set: RowSet) -> None:
        self._source = source
        self._row_set = row_set
        sizes = get_block_sizes()
        self._min_width = _MIN_BLOCK_WIDTH * sizes.min_simd_columns
        self._block_width = max(_BLOCK_TILES * sizes.tile_elements // row_set.size, self._min_width)
        self._is_single_block = source.shape[1] <= self._block_width

    @classmethod
    def detect_genotypes(cls, source: DenseSource, row_set: RowSet) -> DenseGenotypes | None:
        """Return an instance if `source` is large, and a sample of it has only allele counts."""
        sizes, (row_count, column_count) = get_block_sizes(), source.shape
        codes = source.missing.codes
        if (
            row_count * column_count <= sizes.task_elements
            or column_count < _MIN_BLOCK_WIDTH * sizes.min_simd_columns
            or source.missing.mask
            or len(codes) > 1
            or any(code in _ALLELE_COUNTS for code in codes)
        ):
            return None
        columns = np.arange(0, column_count, -(-column_count // _PILOT_SIZE))
        pilot = source.read_columns(slice(_PILOT_SIZE), columns)
        is_valid = np.isnan(pilot) | (pilot == pilot.clip(0, 2).round())
        if source.missing.fill_values is not None:
            is_valid |= pilot == source.missing.fill_values[columns, None]
        return cls(source, row_set) if is_valid.all() else None

    def load_columns(self, columns: Ints) -> tuple[PackedBackend, Ints] | None:
        """Return a packed back end that contains `columns`, and their indices in it, or None."""
        if self._is_single_block:
            return (self._all_columns, columns) if self._all_columns else None
        start, stop = int(columns.min()), int(columns.max()) + 1
        if stop - start > 4 * max(len(columns), self._min_width):
            return None
        backend = self._pack_columns(slice(start, stop))
        return (backend, columns - start) if backend else None

    def map_blocks[Result](
        self, function: Callable[[PackedBackend], Result]
    ) -> list[Result] | None:
        """Apply `function` to consecutive packed blocks. Return None if packing fails."""
        if self._is_single_block:
            return [function(self._all_columns)] if self._all_columns else None
        results: dict[int, Result] = {}
        failed_blocks: list[slice] = []

        def process_block(block: slice) -> None:
            if not failed_blocks and (backend := self._pack_columns(block)):
                results[block.start] = function(backend)
            else:
                failed_blocks.append(block)

        blocks = split_range(self._source.shape[1], self._block_width)
        map_parallel(process_block, blocks)
        return None if failed_blocks else [results[block.start] for block in blocks]

    @cached_property
    def _all_columns(self) -> PackedBackend | None:
        return self._pack_columns(slice(0, self._source.shape[1]))

    def _pack_columns(self, columns: slice) -> PackedBackend | None:
        """Return the back end of a packed copy of `columns`, or None for non-genotype values."""
        source, row_count = self._source, self._row_set.size
        template, addresses = source.dtype_template, source.get_addresses(columns)
        constants = create_constants(template.dtype, next(iter(source.missing.codes), np.nan))
        is_by_rows = source.is_row_major and source.column_stride == template.itemsize
        is_contiguous = source.selection is None and source.row_stride == template.itemsize
        offsets = source.row_offsets
        packed = np.empty((len(addresses), 8 * -(-row_count // WORD_ROWS)), np.uint8)

        def pack_range(indices: slice) -> bool:
            out = packed[indices]
            if is_by_rows:
                return pack_by_rows(int(addresses[indices.start]), offsets, constants, out)
            return pack_by_columns(addresses[indices], offsets, is_contiguous, constants, out)

        width = min(-(-len(addresses) // get_thread_count()), 16 * self._min_width)
        if not all(map_parallel(pack_range, split_range(len(addresses), width))):
            return None
        packed.flags.writeable = False  # Mapped files are read-only, so they share compiled code.
        packed_source = PackedSource(packed, np.arange(len(packed)), np.arange(row_count))
        if source.missing.fill_values is not None:
            packed_source = packed_source.impute_missing(source.missing.fill_values[columns])
        return PackedBackend(packed_source, self._row_set)
