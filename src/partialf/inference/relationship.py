"""Sums of products of standardised genotypes, from which a relationship matrix is computed."""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints, allocate_aligned_zeros
from partialf.kernels.relationship import (
    CHUNK_VARIANTS,
    STRIP_WIDTH,
    TABLE_COUNT,
    TABLE_ELEMENTS,
    accumulate_strip,
    compute_standardization,
    encode_calls,
)
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import RowSet

# The variant count of a batch, in units of `blas_block_length`. Each batch updates the entire
# matrix.
_BATCH_BLOCKS = 8


class VariantFrame(Protocol):
    """The members of a genotype frame that a relationship matrix requires."""

    n_rows: int
    chromosomes: Any
    """An object whose method `get_variant_names` returns each variant's chromosome name."""

    @property
    def sample_ids(self) -> NDArray[Any]:
        """The id of each sample."""

    @property
    def is_autosomal(self) -> Flags:
        """A mask of the variants that are not on X, Y or MT."""

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        """Return the allele counts of the variants at the indices `positions`."""


class GenotypeData(Protocol):
    """The interface of `Genotypes`, which is defined in a higher layer."""

    def _create_frame(self) -> VariantFrame:
        """Return a new frame of the selected samples and variants."""


class ChromosomeVariants(NamedTuple):
    """The `genotypes` of a relationship matrix, and the `indices` of its variants by autosome."""

    genotypes: GenotypeData
    indices: dict[str, Ints]

    def subtract_chromosome(self, matrix: Floats, chromosome: str) -> Floats:
        """Return the relationship `matrix` of all autosomes without the variants of `chromosome`.

        The products of `chromosome` are recomputed, because storing one matrix per chromosome would
        multiply the memory by the chromosome count.
        """
        indices = self.indices[chromosome]
        total_count = sum(map(len, self.indices.values()))
        products = sum_standardized_products(self.genotypes._create_frame(), indices)[0]
        return (total_count * matrix - products) / (total_count - len(indices))


def sum_standardized_products(frame: VariantFrame, variants: Ints) -> tuple[Floats, Flags]:
    """Return ZZᵀ for the standardised `variants` Z of `frame`, and their polymorphism mask.

    Z = (x − 2p) / √(2p(1 − p)), where p is the allele frequency among the non-missing calls. Z is 0
    for a missing call, and for every call of a monomorphic variant.
    """
    X = frame.build_matrix(variants, RowSet(frame.n_rows))
    products = np.zeros((frame.n_rows, frame.n_rows))
    is_polymorphic = np.empty(len(variants), np.bool_)
    for batch in split_range(len(variants), _BATCH_BLOCKS * get_block_sizes().blas_block_length):
        variant_batch = _VariantBatch(X.select_columns(np.arange(batch.start, batch.stop)))
        variant_batch.accumulate_products(products)
        is_polymorphic[batch] = variant_batch.scales > 0
    for rows, columns in _split_lower_triangle(frame.n_rows):
        tile = products[rows, columns]
        products[columns, rows] = np.tril(tile) + np.tril(tile, -1).T if rows == columns else tile.T
    return products, is_polymorphic


def _split_lower_triangle(size: int) -> list[tuple[slice, slice]]:
    """Return the (rows, columns) of the tiles that span the lower triangle of a square matrix."""
    ranges = split_range(size, get_block_sizes().blas_block_length)
    return list(combinations_with_replacement(ranges[::-1], 2))


class _VariantBatch:
    """The allele counts `X`, with the `means` and `scales` that standardise its variants."""

    def __init__(self, X: DesignMatrix) -> None:
        self._X = X
        sample_count, chunk_count = X.row_set.size, -(-X.column_count // CHUNK_VARIANTS)
        self.means, self.scales = np.empty((2, X.column_count))
        self._is_call = np.empty(X.column_count, np.bool_)
        self._offsets = np.empty((chunk_count, sample_count * TABLE_COUNT), np.uint16)
        batch_size = X.scheduler.get_batch_width(2 * sample_count * CHUNK_VARIANTS)
        X.scheduler.map_blocks(self._encode_chunks, split_range(chunk_count, batch_size))

    def _encode_chunks(self, chunks: slice) -> None:
        start = chunks.start * CHUNK_VARIANTS
        stop = min(chunks.stop * CHUNK_VARIANTS, self._X.column_count)
        counts, is_call = self._X.read_columns(np.arange(start, stop)), self._is_call[start:stop]
        compute_standardization(counts, self.means[start:stop], self.scales[start:stop], is_call)
        if is_call.all():
            encode_calls(counts, self._offsets[chunks])

    def accumulate_products(self, products: Floats) -> None:
        """Add ZZᵀ to the lower triangle of `products`. Its upper triangle becomes undefined."""
        if self._is_call.all():
            self._accumulate_calls(products)
        else:
            self._accumulate_dosages(products)

    def _accumulate_calls(self, products: Floats) -> None:
        """Accumulate by table lookup, which is about 1.7 times as fast as a matrix product."""
        values = np.zeros((len(self._offsets) * CHUNK_VARIANTS, 4))
        values[: len(self.means), :3] = (np.arange(3) - self.means[:, None]) * self.scales[:, None]

        def add_strip(first_sample: int) -> None:
            strip = products[first_sample:, first_sample : first_sample + STRIP_WIDTH]
            tables = allocate_aligned_zeros(TABLE_ELEMENTS)
            sums = allocate_aligned_zeros(len(strip) * STRIP_WIDTH)
            accumulate_strip(self._offsets, values, first_sample, tables, sums)
            strip += sums.reshape(-1, STRIP_WIDTH)[:, : strip.shape[1]]

        map_parallel(add_strip, range(0, len(products), STRIP_WIDTH))

    def _accumulate_dosages(self, products: Floats) -> None:
        Z = self._X.copy_values()
        Z -= self.means[:, None]
        Z *= self.scales[:, None]
        Z[np.isnan(Z)] = 0.0

        def add_tile(tile: tuple[slice, slice]) -> None:
            products[tile] += Z[:, tile[0]].T @ Z[:, tile[1]]

        map_parallel(add_tile, _split_lower_triangle(len(products)))
