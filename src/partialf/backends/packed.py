"""Passes over two-bit genotypes, which are never decoded to floating point."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.backends.base import Moments, ObservedMoments, create_backend
from partialf.backends.integer import LimbVector, allocate_codes
from partialf.backends.integer_filter import IntegerBackend
from partialf.backends.lookup import multiply_digits, split_lookup_columns
from partialf.kernels import genotypes
from partialf.kernels.genotypes import COUNT_FIRST_ALLELE, COUNT_MISSING, COUNT_SECOND_ALLELE
from partialf.kernels.integer_products import Codes, QuantizedColumns, quantize_levels
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.packed import (
    FIRST_HOMOZYGOTE_CODE,
    HETEROZYGOTE_CODE,
    MISSING_CODE,
    SECOND_HOMOZYGOTE_CODE,
    PackedSource,
)
from partialf.sources.rows import ALL_ROWS


@create_backend.register(PackedSource)
class PackedBackend(IntegerBackend):
    """Multiplies one vector by limbs and several by table lookup.

    Sums of powers come from the total weight of each code.
    """

    source: PackedSource

    @cached_property
    def code_counts(self) -> Ints:
        """The number of rows that have each code, of shape (variants, 4)."""
        source = self.source
        cache, indices = source.count_cache, source.cache_indices

        def count_block(columns: slice) -> None:
            variants = source.variants[columns]
            mask_counts, counts = np.zeros((2, len(variants), 3), np.int64)
            for bit, mask in enumerate(source.layout.masks):
                genotypes.count_codes(source.packed, variants, mask, mask_counts)
                counts += mask_counts << bit
            first_counts = self.row_set.size - counts @ np.ones(3, np.int64)
            cache[indices[columns]] = np.column_stack((first_counts, counts))

        if cache[indices, 0].min(initial=0) < 0:
            width = 16 * get_block_sizes().task_elements // max(self.row_set.size, 1)
            map_parallel(count_block, split_range(self.column_count, width))
        return cache.take(indices, axis=0)

    @cached_property
    def _code_weights(self) -> Floats:
        """The total weight of the rows that have each code, of shape (variants, 4)."""
        if not self.row_set.is_weighted:
            return self.code_counts.astype(np.float64)
        weights = self.source.layout.sum_by_sample(self.row_set.weights[None]).repeat(3, axis=0)
        has_missing = self.code_counts[:, MISSING_CODE] > 0
        code_weights = np.zeros((self.column_count, 4))

        def sum_by_digit(columns: Ints, digit_kind: int) -> Floats:
            digit_kinds = np.full(len(columns), digit_kind)
            return self._multiply_digits(columns, digit_kinds, weights, np.eye(3))

        def sum_block(block: slice) -> None:
            columns = np.arange(block.start, block.stop)
            codes = [SECOND_HOMOZYGOTE_CODE, HETEROZYGOTE_CODE, FIRST_HOMOZYGOTE_CODE]
            code_weights[block, codes] = sum_by_digit(columns, COUNT_FIRST_ALLELE).T
            # Digit 0 includes the missing calls, and subtracting their weight could cancel.
            if len(columns := columns[has_missing[block]]):
                second_allele_sums = sum_by_digit(columns, COUNT_SECOND_ALLELE)
                code_weights[columns, SECOND_HOMOZYGOTE_CODE] = second_allele_sums[2]
                code_weights[columns, MISSING_CODE] = sum_by_digit(columns, COUNT_MISSING)[1]

        map_parallel(sum_block, split_lookup_columns(self.column_count))
        return code_weights

    def _multiply_digits(
        self, columns: Ints, digit_kinds: Ints, V: Floats, digit_values: Floats | None = None
    ) -> Floats:
        """Return `multiply_digits` of `columns`, for `V` (vectors, samples) in file order."""
        packed, variants = self.source.packed, self.source.variants[columns]
        encode_words = partial(genotypes.encode_table_indices, packed, variants, digit_kinds)
        return multiply_digits(encode_words, len(columns), V, digit_values)

    def _prepare_multiplication(self, V: Floats) -> Callable[[Ints, Ints], Floats]:
        """Return a function of columns and digit kinds that returns their products with `V`."""
        # On short columns, the fixed cost per variant makes limbs slower than lookup tables.
        min_samples = get_block_sizes().long_column_rows // 4
        if len(V) > 1 or not min_samples <= V.shape[1] <= LimbVector.MAX_LENGTH:
            return partial(self._multiply_digits, V=V)
        source, vector = self.source, LimbVector(V[0])
        return lambda columns, digit_kinds: vector.multiply_digits(
            source.packed, source.variants[columns], digit_kinds
        )[None]

    def _multiply_codes(self, columns: Ints, code_values: Floats, V: Floats) -> Floats:
        """Return the products (vectors, columns) of `V` with the weighted `code_values`.

        `code_values` (columns, 4) must be linear in the allele count, except for missing calls.
        """
        row_set = self.row_set
        products = np.empty((len(V), len(columns)))
        constant_count = int(not row_set.is_weighted and np.ptp(V[0]) == 0)
        if constant_count:  # The counts determine the products with a constant.
            counts = self._code_weights.take(columns, axis=0)
            products[0] = np.einsum("ij,ij->i", counts, code_values) * V[0, 0]
        V, varying_products = V[constant_count:], products[constant_count:]
        if not len(V):
            return products
        V = self.source.layout.sum_by_sample(V * row_set.sqrt_weights if row_set.is_weighted else V)
        # If a homozygote has the value zero, its digit is 0, so that no offset cancels.
        counts_second_allele = code_values[:, FIRST_HOMOZYGOTE_CODE] == 0
        digit_kinds = np.where(counts_second_allele, COUNT_SECOND_ALLELE, COUNT_FIRST_ALLELE)
        offsets = np.where(counts_second_allele, 0.0, code_values[:, SECOND_HOMOZYGOTE_CODE])
        slopes = code_values[:, HETEROZYGOTE_CODE] - offsets
        has_missing = self.code_counts[columns, MISSING_CODE] > 0
        missing_values = np.where(has_missing, code_values[:, MISSING_CODE] - offsets, 0.0)
        vector_sums = V.sum(axis=1, keepdims=True) if offsets.any() else 0.0
        multiply = self._prepare_multiplication(V)

        def multiply_block(block: slice) -> None:
            block_products = multiply(columns[block], digit_kinds[block])
            block_products *= slopes[block]
            np.add(block_products, vector_sums * offsets[block], out=varying_products[:, block])
            if len(indices := block.start + missing_values[block].nonzero()[0]):
                missing_kinds = np.full(len(indices), COUNT_MISSING)
                missing_sums = multiply(columns[indices], missing_kinds)
                varying_products[:, indices] += missing_sums * missing_values[indices]

        map_parallel(multiply_block, split_lookup_columns(len(columns)))
        return products

    def _get_shifted_values(self, columns: Ints, shifts: Floats) -> Floats:
        """Return the shifted value (columns, 4) of each code, with zero instead of NaN."""
        values = self.source.get_code_values(columns)
        values -= shifts[:, None]
        np.copyto(values, 0.0, where=np.isnan(values))
        return values

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        # Counting comes first, so that all threads share the page faults of a mapped file.
        code_weights, columns = self._code_weights, np.arange(self.column_count)
        shifts = self.get_shifts(columns)
        code_values = self._get_shifted_values(columns, shifts)
        cross_products = self._multiply_codes(columns, code_values, V)
        weighted_squares = code_weights * code_values * code_values
        squares = weighted_squares @ np.ones(4)
        powers = np.empty((2 if needs_higher_moments else 0, self.column_count))
        if needs_higher_moments:
            powers[:] = [np.einsum("ij,ij->i", weighted_squares, code_values**k) for k in (1, 2)]
        cross_products[:, squares == 0] = 0.0
        has_missing = self.code_counts[:, MISSING_CODE] > 0
        squares[has_missing & np.isnan(self.source.fill_values)] = np.nan
        return Moments(cross_products, squares, shifts, powers)

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        if len(columns) < 2 * get_block_sizes().min_simd_columns:  # Too few to share the tables.
            return super().multiply_columns(V, columns, scales)
        code_values = self._get_shifted_values(columns, self.get_shifts(columns))
        return self._multiply_codes(columns, code_values * scales[:, None], V).T

    def multiply_pairs(self, V: Floats, columns: Ints, vectors: Ints) -> Floats:
        source, products = self.source, np.empty(len(columns))
        if self.row_set.is_weighted:
            return super().multiply_pairs(V, columns, vectors)
        genotypes.multiply_genotype_pairs(
            source.packed,
            source.variants[columns],
            source.samples,
            source.layout.is_identity,
            self._get_shifted_values(columns, self.get_shifts(columns)),
            V,
            vectors,
            products,
        )
        return products

    def quantize_columns(self, columns: Ints, max_code: int) -> tuple[Codes, QuantizedColumns]:
        source = self.source
        fields = np.full((len(QuantizedColumns._fields), len(columns)), 2 / max_code)
        quantized, level_codes = QuantizedColumns(*fields), np.empty((len(columns), 4), np.uint8)
        values, counts = (
            self.source.get_code_values(columns),
            self.code_counts.take(columns, axis=0),
        )
        quantize_levels(values, counts, max_code, level_codes, quantized)
        codes = allocate_codes(len(columns), self.row_set.size)
        if source.layout.is_identity:
            variants = source.variants[columns]
            genotypes.unpack_genotypes(source.packed, variants, level_codes, codes.view(np.uint32))
        else:
            source.decode_columns(ALL_ROWS, columns, level_codes, codes)
        return codes, quantized

    def compute_observed_sums(self) -> Floats:
        code_values = self.source.get_code_values(slice(None))
        is_observed = ~np.isnan(code_values)
        summands = np.where(is_observed, code_values, 0.0), is_observed.astype(np.float64)
        return np.array([np.einsum("ij,ij->i", item, self._code_weights) for item in summands])

    def compute_observed_moments(self, bounds: Ints, V: Floats) -> ObservedMoments:
        source, layout, columns = self.source, self.source.layout, np.arange(self.column_count)
        has_wide_terms = len(bounds) <= self.column_count
        if has_wide_terms or len(layout.masks) > 1 or not np.isnan(source.fill_values).all():
            return super().compute_observed_moments(bounds, V)
        code_weights = self._code_weights
        observed_weights = code_weights * (np.arange(4) != MISSING_CODE)
        # With a homozygote as the shift, missing calls have digit 0 and require no second pass. The
        # heterozygote is the shift only where it prevents cancellation.
        observed_weights[:, HETEROZYGOTE_CODE] /= 100
        shift_codes = observed_weights.argmax(axis=1)
        shifts = source.get_code_values(columns)[columns, shift_codes] * self.row_set.is_centred
        code_values = self._get_shifted_values(columns, shifts)
        cross_products = self._multiply_codes(columns, code_values, V)
        squares = np.einsum("ij,ij->i", code_weights, code_values**2)
        missing_counts = self.code_counts[:, MISSING_CODE].copy()
        rows = np.empty(missing_counts.sum() + 2, np.int64)
        incomplete_variants = source.variants[missing_counts > 0]
        genotypes.list_missing_samples(source.packed, incomplete_variants, layout.masks[0], rows)
        rows = rows[:-2] if layout.is_identity else layout.row_indices[rows[:-2]]
        return ObservedMoments(cross_products, squares, shifts, np.empty(0), missing_counts, rows)
