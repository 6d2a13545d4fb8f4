"""Fused passes over dense arrays in their stored dtype and memory order."""

from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints, concatenate_fields, is_consecutive
from partialf.backends.base import Moments, ObservedMoments, ProductBackend, create_backend
from partialf.backends.dense_genotypes import DenseGenotypes
from partialf.backends.integer_filter import IntegerBackend
from partialf.kernels import dense_copies, dense_moments, transformed_norms
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import MAX_TASK_ELEMENTS, TASKS_PER_PASS, get_block_sizes
from partialf.sources.dense import NAN_ONLY, CopiedSource, DenseSource, get_column_addresses
from partialf.sources.rows import ALL_ROWS, RowSet

# Hardware prefetching is much less effective on shorter contiguous runs of a row.
_MIN_RUN_LENGTH = 1280
_PAGE_ELEMENTS = 512
# The fixed cost of a pass over packed genotypes, in units of one vector of a dense pass.
_LOOKUP_OVERHEAD_VECTORS = 3


@create_backend.register(DenseSource)
class DenseBackend(IntegerBackend):
    """Runs the row-wise or column-wise kernels, whichever reads the source contiguously."""

    source: DenseSource

    def __init__(self, source: DenseSource, row_set: RowSet) -> None:
        super().__init__(source, row_set)
        item_size = source.dtype_template.itemsize
        # The kernels handle one missing-value code and no mask.
        is_supported = not source.missing.mask and len(source.missing.codes) <= 1
        self._is_by_columns = (
            is_supported and source.selection is None and source.row_stride == item_size
        )
        self._is_by_rows = (
            is_supported
            and not self._is_by_columns
            and source.is_row_major
            and source.column_stride == item_size
        )
        self._is_contiguous = self._is_by_columns or self._is_by_rows

    @property
    def has_integer_dtype(self) -> bool:
        return self.source.dtype_template.dtype.kind != "f"

    @cached_property
    def _genotypes(self) -> DenseGenotypes | None:
        return DenseGenotypes.detect_genotypes(self.source, self.row_set)

    def load_columns(self, columns: Ints) -> tuple[IntegerBackend, Ints]:
        return (self._genotypes and self._genotypes.load_columns(columns)) or (self, columns)

    def _get_kernel_input(self, columns: Ints | slice, rows: slice = ALL_ROWS) -> tuple[Any, ...]:
        """Return the column addresses, row offsets and dtype template that the kernels read."""
        source = self.source
        return source.get_addresses(columns), source.row_offsets[rows], source.dtype_template

    def _read_row_tile(self, rows: slice) -> Floats:
        return self.source.read_columns(rows, slice(0, self.column_count))

    def read_whitened_rows(self, columns: Ints, shifts: Floats, rows: slice = ALL_ROWS) -> Floats:
        if self.source.missing is not NAN_ONLY:
            return super().read_whitened_rows(columns, shifts, rows)
        sqrt_weights = self.row_set.sqrt_weights[rows]
        values = np.empty((len(sqrt_weights), len(columns)))
        by_rows = self._is_by_rows and is_consecutive(columns)
        addresses, offsets, template = self._get_kernel_input(columns, rows)
        dense_copies.whiten_rows(
            addresses, offsets, template, by_rows, shifts, sqrt_weights, values
        )
        return values

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        row_set = self.row_set
        if V.shape[1] != row_set.size or not len(V):
            raise IndexError(f"V must have shape (1 or more, {row_set.size}); got {V.shape}.")
        # Packing costs about as much as one vector per byte of an element.
        if (
            len(V) > _LOOKUP_OVERHEAD_VECTORS + self.source.dtype_template.itemsize
            and self._genotypes
        ):
            blocks = self._genotypes.map_blocks(
                lambda block: block.compute_moments(V, needs_higher_moments)
            )
            if blocks:
                return Moments(*concatenate_fields(blocks))
            self._genotypes = None
        if row_set.is_weighted:
            V = V * row_set.sqrt_weights
        row_ranges, column_ranges = self._split_grid(len(V))
        kernel = dense_moments.add_moments_column_major
        if self._is_by_rows:
            kernel = (
                dense_moments.add_moments_tiled
                if len(V) > 2
                else dense_moments.add_moments_row_major
            )
        # Each row range has a buffer whose rows are the shifts, squares, products and powers.
        powers_start = 2 + max(len(V), 2)
        buffer_length = powers_start + (2 if needs_higher_moments else 0)
        # A page of padding between the buffers prevents false sharing among threads.
        padding = _PAGE_ELEMENTS // max(self.column_count, 1) if len(row_ranges) > 1 else 0
        buffers = np.empty((len(row_ranges), buffer_length + padding, self.column_count))

        def accumulate_block(block: tuple[int, slice]) -> None:
            index, columns = block
            rows, buffer = row_ranges[index], buffers[index, :buffer_length]
            buffer[:, columns] = 0.0
            addresses, offsets, template = self._get_kernel_input(columns)
            if row_set.is_centred:
                self._store_shifts(addresses, columns, buffer)
            shifts, sums = buffer[0, columns], buffer[1:powers_start]
            powers = buffer[powers_start:] if needs_higher_moments else None
            if self._is_contiguous:
                elements = addresses, offsets, template, self._get_imputation(columns)
                limits = rows.start, rows.stop
                kernel(*elements, shifts, row_set.weights, V, limits, sums, powers, columns.start)
            else:
                self._accumulate_copies(rows, columns, shifts, V, sums, powers)

        map_parallel(accumulate_block, list(product(range(len(row_ranges)), column_ranges)))
        total = buffers[0]
        for index in range(1, len(row_ranges)):
            total[1:buffer_length] += buffers[index, 1:buffer_length]
        return Moments(total[2 : 2 + len(V)], total[1], total[0], total[powers_start:buffer_length])

    def _store_shifts(self, addresses: Ints, columns: slice, buffer: Floats) -> None:
        """Write the anchor row of `columns` into the first row of `buffer`."""
        source, anchor = self.source, slice(self.row_set.anchor_row, self.row_set.anchor_row + 1)
        if source.missing is NAN_ONLY:  # The anchor row is gathered as if it were a column.
            offset, template = source.row_offsets[anchor], source.dtype_template
            dense_copies.gather_columns(
                offset, addresses, template, len(addresses) + 1, buffer, columns.start
            )
        else:
            buffer[0, columns] = source.read_columns(anchor, columns)[:, 0]

    @property
    def _missing_code(self) -> float:
        return next(iter(self.source.missing.codes), np.nan)

    def _get_imputation(self, columns: slice) -> dense_moments.Imputation | None:
        """Return the missing-value code and the fill values, or None without imputation."""
        missing_spec = self.source.missing
        if missing_spec is NAN_ONLY:
            return None
        if missing_spec.fill_values is None:
            return self._missing_code, np.full(columns.stop - columns.start, np.nan)
        return self._missing_code, missing_spec.fill_values[columns]

    def compute_observed_moments(self, bounds: Ints, V: Floats) -> ObservedMoments:
        def compute_block_moments(block: ProductBackend) -> ObservedMoments:
            return block.compute_observed_moments(np.arange(block.column_count + 1), V)

        has_single_columns = len(bounds) > self.column_count
        genotypes = self._genotypes if has_single_columns else None
        if genotypes and (blocks := genotypes.map_blocks(compute_block_moments)):
            return ObservedMoments(*concatenate_fields(blocks))
        return super().compute_observed_moments(bounds, V)

    def compute_observed_sums(self) -> Floats:
        if not self._is_contiguous or self.source.missing.fill_values is not None:
            return super().compute_observed_sums()
        row_ranges, column_ranges = self._split_grid(1)

        def sum_block(block: tuple[slice, slice]) -> Floats:
            rows, columns = block
            sums = np.zeros((2, columns.stop - columns.start))
            addresses, offsets, template = self._get_kernel_input(columns, rows)
            code, weights = self._missing_code, self.row_set.weights[rows]
            dense_moments.add_observed_sums(
                addresses, offsets, template, code, weights, self._is_by_rows, sums
            )
            return sums

        block_sums = map_parallel(sum_block, list(product(row_ranges, column_ranges)))
        return np.hstack(block_sums).reshape(2, len(row_ranges), self.column_count).sum(axis=1)

    def compute_filtered_squares(self, row_filter: Any) -> Floats:
        if not self._is_contiguous or self.source.missing is not NAN_ONLY:
            return super().compute_filtered_squares(row_filter)
        kernel = (
            transformed_norms.add_squared_norms_row_major
            if self._is_by_rows
            else transformed_norms.compute_squared_norms_column_major
        )
        entries = (
            row_filter.indptr.astype(np.int64),
            row_filter.indices.astype(np.int64),
            row_filter.data * self.row_set.sqrt_weights[row_filter.indices],
        )
        shifts = self.get_shifts(np.arange(self.column_count))
        squares = np.zeros(self.column_count)

        def filter_columns(columns: slice) -> None:
            addresses, offsets, template = self._get_kernel_input(columns)
            kernel(addresses, offsets, template, shifts[columns], entries, squares[columns])

        width = get_block_sizes().task_elements // self.row_set.size
        if self._is_by_rows:
            width = _MIN_RUN_LENGTH
        map_parallel(filter_columns, split_range(self.column_count, max(width, 4)))
        return squares

    def _split_grid(self, vector_count: int) -> tuple[list[slice], list[slice]]:
        """Return column ranges and a small number of row ranges, which require one buffer each."""
        sizes, n, p = get_block_sizes(), self.row_set.size, self.column_count
        is_light = vector_count <= 2 and self._is_contiguous
        min_elements = sizes.task_elements if is_light else sizes.task_elements // 2
        task_elements = min(max(n * p // TASKS_PER_PASS, min_elements), MAX_TASK_ELEMENTS)
        if self._is_by_rows:
            # Long contiguous reads improve prefetching, provided that the range's sums fit in
            # cache.
            width = sizes.tile_elements // max(2 * (vector_count + 2), 24)
            if vector_count > 2:  # A second column range then costs less than a second buffer.
                width = min(width, max(task_elements // n, _MIN_RUN_LENGTH))
            column_ranges = split_range(p, width)
            if len(column_ranges) >= 4:
                task_elements = MAX_TASK_ELEMENTS
        else:
            column_ranges = split_range(p, max(task_elements // n, 32))
        row_ranges = split_range(n, max(task_elements // max(column_ranges[0].stop, 1), 4))
        return row_ranges, column_ranges

    def _accumulate_copies(
        self,
        rows: slice,
        columns: slice,
        shifts: Floats,
        V: Floats,
        sums: Floats,
        powers: Floats | None,
    ) -> None:
        """Run the column-wise kernel on cache-sized copies of a block that is not contiguous."""
        column_indices = np.arange(columns.start, columns.stop)
        for local_rows in split_range(rows.stop - rows.start, 2048):
            tile_rows = slice(rows.start + local_rows.start, rows.start + local_rows.stop)
            row_count = tile_rows.stop - tile_rows.start
            offsets = np.arange(row_count) * 8
            vectors = np.ascontiguousarray(V[:, tile_rows])
            tile_width = get_block_sizes().tile_elements // 2 // row_count
            for tile_columns in split_range(len(column_indices), tile_width):
                tile = self.source.read_columns(tile_rows, column_indices[tile_columns])
                dense_moments.add_moments_column_major(
                    get_column_addresses(tile.T),
                    offsets,
                    np.empty(0),
                    None,
                    shifts[tile_columns],
                    self.row_set.weights[tile_rows],
                    vectors,
                    (0, row_count),
                    sums,
                    powers,
                    columns.start + tile_columns.start,
                )


@create_backend.register(CopiedSource)
class CopiedBackend(ProductBackend):
    """Shares the memory of copied columns, and uses the dense kernels for their moments."""

    source: CopiedSource

    def read_anchor_row(self, columns: Ints) -> Floats:
        return self.row_set.get_shifts(self.source.values)[columns]

    def _read_row_tile(self, rows: slice) -> Floats:
        return np.ascontiguousarray(self.source.values[:, rows])

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        return DenseBackend(self.source.to_dense(), self.row_set).compute_moments(
            V, needs_higher_moments
        )
