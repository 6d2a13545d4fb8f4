"""The interface for arithmetic on X, with a float64 implementation that supports any source."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce, singledispatch
from math import comb
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints, concatenate_fields, split_groups
from partialf.backends.filtering import PreparedVectors, ResidualDraws
from partialf.backends.scheduler import Scheduler
from partialf.kernels.dense_copies import build_whitened_tile
from partialf.kernels.pair_products import multiply_row_pairs
from partialf.kernels.pairwise import whiten_and_zero_missing
from partialf.kernels.scores import compute_group_products
from partialf.runtime.pool import map_parallel, report_progress, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ColumnSource
from partialf.sources.rows import ALL_ROWS, RowSet

_MAX_SUMMARY_ELEMENTS = 2**24

type SummarizeTile = Callable[[Floats], Floats]
type MergeSummaries = Callable[[Sequence[Floats]], Floats]


class Moments(NamedTuple):
    """Sums over the whitened columns x̃ = √w (x − shift)."""

    cross_products: Floats
    """The products V x̃, of shape (vectors, columns)."""
    squares: Floats
    """‖x̃‖² of each column."""
    shifts: Floats
    higher_powers: Floats
    """Σ w (x − shift)³ and Σ w (x − shift)⁴ as two rows if requested, otherwise no rows."""


class ObservedMoments(NamedTuple):
    """The moments of terms, each over the rows in which none of its columns is missing."""

    cross: Floats
    squares: Floats
    shift: Floats
    products: Floats
    """The within-term products, as from `ProductBackend.compute_group_products`."""
    counts: Ints
    """The number of incomplete rows of each term."""
    rows: Ints
    """The indices of the incomplete rows, concatenated by term."""


def shift_power_sum(power_sums: Sequence[Any], offset: Floats) -> Floats:
    """Return Σ w (x + offset)ᵏ from the `power_sums` Σ w x⁰ … Σ w xᵏ, by the binomial theorem."""
    degree = len(power_sums) - 1
    total = power_sums[0]
    for power in range(1, degree + 1):
        total = total * offset + comb(degree, power) * power_sums[power]
    return total


class ProductBackend:
    """Computes with the columns of `source`, whitened by the weights of `row_set`.

    Every method works on float64 tiles from `ColumnSource.read_columns`. A subclass overrides the
    methods for which it has a fused kernel, and registers itself with `create_backend`.
    """

    def __init__(self, source: ColumnSource, row_set: RowSet) -> None:
        self.source = source
        self.row_set = row_set
        self.column_count = source.shape[1]
        self.scheduler = Scheduler(source.cost, row_set.size)

    def read_anchor_row(self, columns: Ints) -> Floats:
        """Return the raw values of `columns` in the anchor row, or zeros without an intercept."""
        if not self.row_set.is_centred:
            return np.zeros(len(columns))
        anchor_row = self.row_set.anchor_row
        return self.source.read_columns(slice(anchor_row, anchor_row + 1), columns)[:, 0]

    def get_shifts(self, columns: Ints) -> Floats:
        """Return the value that this back end subtracts when it whitens each of `columns`."""
        return self.read_anchor_row(columns)

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        """Return the whitened `columns`, of shape (columns, rows)."""
        values = self.source.read_columns(rows, columns)
        shifts = self.row_set.get_shifts(values) if rows == ALL_ROWS else self.get_shifts(columns)
        return self.row_set.whiten_columns(values, shifts, rows)

    def prefetch_columns(self, columns: Ints) -> None:
        """Hint that `columns` will be read after the next pass, which may cache them."""

    def read_whitened_rows(self, columns: Ints, shifts: Floats, rows: slice = ALL_ROWS) -> Floats:
        """Return the whitened `columns` as a C-ordered (rows, columns), given their `shifts`."""
        return np.ascontiguousarray(self.read_whitened_columns(columns, rows).T)

    def _read_row_tile(self, rows: slice) -> Floats:
        """Return the raw values (columns, rows) of all columns. The caller must not modify them."""
        return self.source.read_columns(rows, np.arange(self.column_count))

    def map_column_tiles[Result](
        self, function: Callable[[Ints], Result], copy_count: int = 1
    ) -> list[Result]:
        """Apply `function` to each batch of consecutive indices in a partition of the columns."""
        tiles = self.scheduler.split_columns(self.column_count, copy_count)
        return self.scheduler.map_blocks(lambda t: function(np.arange(t.start, t.stop)), tiles)

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        """Compute the products with V (vectors, rows) and the sums of powers in one pass."""

        def compute_tile_moments(columns: Ints) -> Moments:
            tile = self.read_whitened_columns(columns)
            powers = np.empty((2 if needs_higher_moments else 0, len(columns)))
            if needs_higher_moments:
                squared_tile = tile * tile / self.row_set.sqrt_weights
                powers[:] = np.vecdot(squared_tile, tile), np.vecdot(squared_tile, squared_tile)
            return Moments(V @ tile.T, np.vecdot(tile, tile), self.get_shifts(columns), powers)

        return Moments(*concatenate_fields(self.map_column_tiles(compute_tile_moments)))

    def compute_group_products(self, columns: Ints, bounds: Ints) -> Floats:
        """Return the products of whitened columns within each group ``columns[bounds[g]:…]``.

        The result holds the strict lower triangle of each group's Gram matrix, by rows.
        """
        scheduler = self.scheduler

        def compute_batch_products(groups: Ints) -> Floats:
            batch_bounds = bounds[groups[0] : groups[-1] + 2]
            batch_columns = columns[batch_bounds[0] : batch_bounds[-1]]

            def compute_tile_products(rows: slice) -> Floats:
                tile = self.read_whitened_columns(batch_columns, rows)
                return _multiply_within_groups(tile, batch_bounds - batch_bounds[0])

            row_tiles = scheduler.split_rows(len(batch_columns))
            return reduce(np.add, scheduler.map_blocks(compute_tile_products, row_tiles))

        batch_width = max(scheduler.get_batch_width(self.row_set.size), 64)
        batches = split_groups(np.diff(bounds), batch_width)
        return np.concatenate([np.empty(0), *scheduler.map_blocks(compute_batch_products, batches)])

    def compute_filtered_squares(self, row_filter: Any) -> Floats:
        """Return ‖S x̃‖² of each whitened column, for a CSR `row_filter` S of shape (any, rows)."""

        def compute_tile_squares(columns: Ints) -> Floats:
            filtered_values = row_filter @ self.read_whitened_columns(columns).T
            return np.asarray(np.einsum("ij,ij->j", filtered_values, filtered_values))

        return np.concatenate(self.map_column_tiles(compute_tile_squares))

    def compute_observed_moments(self, bounds: Ints, V: Floats) -> ObservedMoments:
        """Return the moments of the terms that `bounds` delimits, each on its complete rows."""
        row_set, batches = self.row_set, []
        for terms in split_groups(np.diff(bounds), self.scheduler.get_batch_width(row_set.size)):
            first_column = bounds[terms[0]]
            starts = bounds[terms[0] : terms[-1] + 2] - first_column
            tile = self.source.read_columns(ALL_ROWS, first_column + np.arange(starts[-1]))
            shifts = np.empty(len(tile))
            counts = np.empty(len(terms), np.int64)
            rows = whiten_and_zero_missing(
                tile, starts, row_set.sqrt_weights, row_set.is_centred, shifts, counts
            )
            products = _multiply_within_groups(tile, starts)
            batches.append((V @ tile.T, np.vecdot(tile, tile), shifts, products, counts, rows))
        return ObservedMoments(*concatenate_fields(batches))

    def compute_observed_sums(self) -> Floats:
        """Return Σ w x and Σ w over each column's non-missing values, of shape (2, columns)."""

        def compute_tile_sums(columns: Ints) -> Floats:
            values = self.source.read_columns(ALL_ROWS, columns)
            is_observed = ~np.isnan(values)
            summands = np.array([np.where(is_observed, values, 0.0), is_observed])
            return summands @ self.row_set.weights

        return np.hstack(self.map_column_tiles(compute_tile_sums, copy_count=4))

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        """Return the products (columns, vectors) of whitened, scaled columns with many vectors.

        The precision is at least that of V's dtype. With an intercept, V must be orthogonal to the
        constant, so that a back end may use any shift.
        """
        if self.source.cost.reads_whole_columns:
            return self._multiply_whole_columns(V, columns, scales)
        shifts = self.read_anchor_row(columns)

        def multiply_rows(rows: slice) -> NDArray[Any]:
            values = self.source.read_columns(rows, columns)
            tile = self.row_set.whiten_columns(values, shifts, rows)
            scaled_tile = np.multiply(tile, scales[:, None], out=np.empty(tile.shape, V.dtype))
            return scaled_tile @ V[:, rows].T

        row_tiles = split_range(self.row_set.size, 4 * get_block_sizes().blas_block_length)
        return reduce(np.add, map(multiply_rows, row_tiles))

    def _multiply_whole_columns(
        self, V: NDArray[Any], columns: Ints, scales: Floats
    ) -> NDArray[Any]:
        return (self.read_whitened_columns(columns) * scales[:, None]).astype(V.dtype) @ V.T

    def multiply_pairs(self, V: Floats, columns: Ints, vectors: Ints) -> Floats:
        """Return the product of each whitened column in `columns` with its row `vectors` of V."""
        products = np.empty(len(columns))
        order = columns.argsort(kind="stable")
        distinct_columns, rows = np.unique(columns[order], return_inverse=True)
        width = self.scheduler.get_batch_width(self.row_set.size)
        for start in range(0, len(distinct_columns), width):
            values = self.read_whitened_columns(distinct_columns[start : start + width])
            pairs = slice(*rows.searchsorted([start, start + width]))
            batch_products = np.empty(pairs.stop - pairs.start)
            multiply_row_pairs(
                values, rows[pairs] - start, V, vectors[order[pairs]], batch_products
            )
            products[order[pairs]] = batch_products
        return products

    def locate_columns(self, columns: Ints) -> Iterator[tuple[ProductBackend, Ints, Ints]]:
        """Yield (back end, its column indices, their indices in `columns`) for the stored columns.

        A view yields the back ends of its sources, so that each filter accesses the storage
        directly.
        """
        if len(columns):
            yield self, columns, np.arange(len(columns))

    def prepare_vectors(self, V: Floats, norms: Floats, basis: Floats) -> PreparedVectors:
        """Return the filter for residuals `V` (vectors, rows) on the orthonormal `basis`."""
        return PreparedVectors(self, V, norms)

    def prepare_draws(self, draws: ResidualDraws, basis: Floats) -> PreparedVectors:
        """Return the filter for the residuals of the null `draws` on the orthonormal `basis`."""
        V, norms = np.empty(draws.orders.shape), np.empty(len(draws.orders))

        def project_batch(batch: slice) -> None:
            vectors = draws._replace(orders=draws.orders[batch]).build_vectors()
            np.subtract(vectors, vectors @ basis.T @ basis, out=V[batch])
            norms[batch] = np.sqrt(np.vecdot(V[batch], V[batch]))

        batch_size = get_block_sizes().tile_elements // (2 * self.row_set.size)
        map_parallel(project_batch, split_range(len(V), batch_size))
        return self.prepare_vectors(V, norms, basis)

    def combine_columns(self, coefficients: Floats, centre: Floats) -> Floats:
        """Return ``coefficients @ (x − centre)`` for each raw row x, as (combinations, rows)."""

        def combine_tile(rows: slice) -> Floats:
            tile = self.source.read_columns(rows, np.arange(self.column_count))
            tile -= centre[:, None]
            return coefficients @ tile

        row_tiles = self.scheduler.split_rows(self.column_count)
        return np.hstack(self.scheduler.map_blocks(combine_tile, row_tiles))

    def reduce_rows(
        self, shifts: Floats, response: Floats, summarize: SummarizeTile, merge: MergeSummaries
    ) -> Floats:
        """Reduce [1, X, response], whitened about `shifts`, to a square summary by row batches."""
        sqrt_weights, width = self.row_set.sqrt_weights, self.column_count + 2

        def summarize_rows(rows: slice) -> Floats:
            tile = np.empty((width, rows.stop - rows.start))
            values = self._read_row_tile(rows)
            build_whitened_tile(values, response[rows], shifts, sqrt_weights[rows], tile)
            return summarize(tile)

        # Merging two summaries costs about as much as a tile with one row per column.
        min_rows = min(3 * self.column_count, _MAX_SUMMARY_ELEMENTS // width)
        tiles = self.scheduler.split_rows(self.column_count, min_rows)
        if len(tiles) == 1:
            return summarize_rows(tiles[0])
        # Merging in batches bounds both the memory and the growth of rounding error.
        merged_summaries: list[Floats] = []
        for batch in split_range(len(tiles), max(2, min(64, _MAX_SUMMARY_ELEMENTS // width**2))):
            merged_summaries = [
                merge(merged_summaries + self.scheduler.map_blocks(summarize_rows, tiles[batch]))
            ]
            report_progress(batch.stop, len(tiles), "tiles")
        return merged_summaries[0]


@singledispatch
def create_backend(source: ColumnSource, row_set: RowSet) -> ProductBackend:
    """Return the back end registered for the type of `source`, by default a `ProductBackend`."""
    return ProductBackend(source, row_set)


def _multiply_within_groups(tile: Floats, bounds: Ints) -> Floats:
    if len(bounds) == 2:  # A single term may have enough columns for BLAS to be faster.
        return (tile @ tile.T)[np.tri(len(tile), k=-1, dtype=np.bool_)]
    widths = np.diff(bounds)
    products = np.empty((widths * (widths - 1) // 2).sum())
    compute_group_products(tile, bounds, products)
    return products
