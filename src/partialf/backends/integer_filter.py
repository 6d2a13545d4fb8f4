"""The back end for columns of small integers, which filters by int8 products."""

from copy import copy
from math import sqrt
from typing import NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Flags, Floats, Ints
from partialf.backends.base import ProductBackend
from partialf.backends.filtering import (
    COMPARISON_ERROR,
    PairProducts,
    PreparedVectors,
    ScaledColumns,
)
from partialf.backends.integer import (
    MAX_INTEGER_SUM,
    allocate_codes,
    allocate_limbs,
    multiply_codes,
    pack_panels,
)
from partialf.kernels.instruction_sets import MAX_CODE, MAX_LIMB, TILE_COLUMNS
from partialf.kernels.integer_products import (
    Codes,
    Limbs,
    QuantizedColumns,
    QuantizedVectors,
    quantize_columns,
    quantize_vectors,
    select_large_products,
)
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import ALL_ROWS

# The candidates for the largest code. A larger code is more accurate, but is widened more often.
_MAX_CODES = (2, 16, 32, MAX_CODE)
# The relative error of a column must not exceed this value or 1 / √n, the null standard deviation
# of a correlation. Larger errors retain so many pairs that a floating-point product is faster.
_MAX_COLUMN_ERROR = 0.04
# With more columns than this fraction above that limit, the next larger code is used.
_MAX_INACCURATE_FRACTION = 1 / 16
_PILOT_COLUMNS = 16
# The vector count whose products with a tile fit in L2 cache. It is a multiple of every panel
# width.
_GROUP_VECTORS = 192
# The float32 filter is as fast if the multiplication count is below this multiple of the task size.
_MIN_TASKS = 128
# In null standard deviations: a vector error that retains few additional pairs, and a threshold
# that is high enough for the rechecks to cost less than a second limb.
_NEGLIGIBLE_VECTOR_ERROR = 0.5
_MIN_EFFECTIVE_THRESHOLD = 2.7


class _CodeTile(NamedTuple):
    """Quantised columns. The filter omits columns whose `is_accurate` is False."""

    codes: Codes
    max_code: int
    columns: QuantizedColumns
    is_accurate: Flags

    @property
    def is_acceptable(self) -> bool:
        """Whether nearly all columns are accurate."""
        return bool(np.mean(~self.is_accurate) <= _MAX_INACCURATE_FRACTION)


class _VectorGroup(NamedTuple):
    """The consecutive vectors from index `start`, with the panels of each of their limbs."""

    start: int
    limb_panels: Limbs
    vectors: QuantizedVectors
    lower_bounds: Floats
    """The smallest correlation of each vector that must be retained."""


class IntegerBackend(ProductBackend):
    """Filters in integer arithmetic if a sample of the columns can be quantised accurately.

    The choice of arithmetic affects only speed, since the filter bounds the error of any column.
    """

    @property
    def has_integer_dtype(self) -> bool:
        """Whether the source stores integers. Floating-point data must lie near a coarser grid."""
        return True

    def load_columns(self, columns: Ints) -> tuple[IntegerBackend, Ints]:
        """Return the back end that reads `columns` fastest, and their indices in that back end."""
        return self, columns

    def quantize_columns(self, columns: Ints, max_code: int) -> tuple[Codes, QuantizedColumns]:
        """Return the unweighted `columns`, rounded to codes from 0 to the even `max_code`."""
        codes = allocate_codes(len(columns), self.row_set.size)
        fields = np.empty((len(QuantizedColumns._fields), len(columns)))
        for batch in self.scheduler.split_columns(len(columns), copy_count=4):
            values = self.source.read_columns(ALL_ROWS, columns[batch])
            minima = values.min(axis=1)
            spans = values.max(axis=1) - minima
            scales = max_code / np.where(spans > 0, spans, 1.0)
            quantized = QuantizedColumns(*fields[:, batch])
            # An integer scale represents integer values exactly.
            quantized.units[:] = 1 / np.where(scales < 1, scales, np.floor(scales))
            quantize_columns(values, minima, max_code, codes[batch], quantized)
        return codes, QuantizedColumns(*fields)

    def prepare_vectors(self, V: Floats, norms: Floats, basis: Floats) -> PreparedVectors:
        sizes, row_count, column_count = get_block_sizes(), self.row_set.size, self.column_count
        max_codes = [
            max_code
            for max_code in (_MAX_CODES if self.has_integer_dtype else _MAX_CODES[:-1])
            if max_code * MAX_LIMB * row_count <= MAX_INTEGER_SUM
        ]
        is_large = row_count * column_count * len(V) > _MIN_TASKS * sizes.task_elements
        if is_large and max_codes and len(V) > sizes.max_fused_vectors and self.row_set.is_centred:
            pilot_columns = np.arange(0, column_count, -(-column_count // _PILOT_COLUMNS))
            pilot = _quantize_tile(self, pilot_columns, max_codes)
            if pilot.is_acceptable:
                return IntegerVectors(self, V, norms, max_codes[max_codes.index(pilot.max_code) :])
        return super().prepare_vectors(V, norms, basis)


def _quantize_tile(backend: IntegerBackend, columns: Ints, max_codes: list[int]) -> _CodeTile:
    """Quantise `columns` with the first of `max_codes` that is acceptable, or with the last."""
    max_error = min(_MAX_COLUMN_ERROR, 1 / sqrt(backend.row_set.size))
    for max_code in max_codes:
        codes, quantized = backend.quantize_columns(columns, max_code)
        is_accurate = quantized.error_norms <= max_error * quantized.code_norms
        tile = _CodeTile(codes, max_code, quantized, is_accurate)
        if tile.is_acceptable:
            break
    return tile


class IntegerVectors(PreparedVectors):
    """Rounds each vector to one or two int8 limbs, and the columns to one of `max_codes`.

    The vectors are orthogonal to the constant, so the error bound applies to centred columns.
    """

    backend: IntegerBackend

    def __init__(
        self, backend: IntegerBackend, V: Floats, norms: Floats, max_codes: list[int]
    ) -> None:
        super().__init__(backend, V, norms)
        self._max_codes = max_codes
        self._quantized_by_limb_count = {1: self._quantize_vectors(1)}

    @property
    def vector_batch_size(self) -> int:
        return 4 * super().vector_batch_size

    @property
    def tile_width(self) -> int:
        """The codes of a tile fit in L2 cache, unless too few columns would share each panel."""
        row_count, tile_elements = self.backend.row_set.size, get_block_sizes().tile_elements
        min_width = min(10 * TILE_COLUMNS, 128 * tile_elements // row_count)
        width = max(min(2 * tile_elements // row_count, tile_elements // 256), min_width)
        return max(width // TILE_COLUMNS, 1) * TILE_COLUMNS

    def _quantize_vectors(self, limb_count: int) -> tuple[Limbs, Floats]:
        """Return the limbs, and the fields of `QuantizedVectors` for the normalised vectors."""
        V, sqrt_weights = np.ascontiguousarray(self.V), self.backend.row_set.sqrt_weights
        fields = np.empty((len(QuantizedVectors._fields), len(V)))
        limbs = allocate_limbs(limb_count, *V.shape)

        def quantize_batch(batch: slice) -> None:
            batch_fields = QuantizedVectors(*fields[:, batch])
            quantize_vectors(V[batch], sqrt_weights, MAX_LIMB, limbs[batch], batch_fields)

        batch_size = get_block_sizes().task_elements // V.shape[1]
        map_parallel(quantize_batch, split_range(len(V), batch_size))
        units, _, error_norms = fields
        units /= self.norms
        error_norms /= self.norms
        return limbs, fields

    def _select_limbs(self, threshold: float | None) -> tuple[Limbs, Floats]:
        """Return one limb, unless its error would retain too many pairs for `threshold`."""
        row_set, cache = self.backend.row_set, self._quantized_by_limb_count
        error_norms = QuantizedVectors(*cache[1][1]).error_norms
        null_errors = error_norms * row_set.size / row_set.constant_norm
        is_accurate = null_errors <= _NEGLIGIBLE_VECTOR_ERROR
        if threshold is not None:
            is_accurate |= threshold * sqrt(row_set.size) - null_errors >= _MIN_EFFECTIVE_THRESHOLD
        if np.mean(~is_accurate) <= _MAX_INACCURATE_FRACTION:
            return cache[1]
        if 2 not in cache:
            cache[2] = self._quantize_vectors(2)
        return cache[2]

    def filter_pairs(
        self, columns: ScaledColumns, vectors: Ints | slice, threshold: float | None
    ) -> PairProducts:
        task_filter = copy(self)
        task_filter.backend, indices = self.backend.load_columns(columns.indices)
        task_columns = columns._replace(indices=indices)
        return PreparedVectors.filter_pairs(task_filter, task_columns, vectors, threshold)

    def find_candidate_pairs(
        self, columns: ScaledColumns, vectors: Ints | slice, threshold: float | None
    ) -> tuple[Ints, Ints]:
        limbs, vector_fields = self._select_limbs(threshold)
        limbs, vector_fields = limbs[vectors], np.ascontiguousarray(vector_fields[:, vectors])
        lower_bounds = np.full(len(limbs), threshold or 0.0)
        groups = [
            _VectorGroup(
                start,
                pack_panels(limbs[start : start + _GROUP_VECTORS]),
                QuantizedVectors(*vector_fields[:, start : start + _GROUP_VECTORS]),
                lower_bounds[start : start + _GROUP_VECTORS],
            )
            for start in range(0, len(limbs), _GROUP_VECTORS)
        ]
        candidates, inaccurate_columns = [], [NO_INDICES]
        tile_count = -(-len(columns.indices) // self.tile_width)
        width = TILE_COLUMNS * -(-len(columns.indices) // (TILE_COLUMNS * tile_count))
        for start in range(0, len(columns.indices), width):
            batch = slice(start, start + width)
            tile = _quantize_tile(self.backend, columns.indices[batch], self._max_codes)
            inaccurate_columns.append(batch.start + np.flatnonzero(~tile.is_accurate))
            pairs = self._filter_tile(tile, columns.scales[batch], groups, threshold is None)
            pairs[:, 0] += batch.start
            candidates.append(pairs)
        pairs = np.concatenate(candidates)
        is_retained = pairs[:, 2] >= lower_bounds[pairs[:, 1].astype(np.int64)]
        column, vector = np.ascontiguousarray(pairs[is_retained, :2].T, np.int64)
        if len(remaining_columns := np.concatenate(inaccurate_columns)):
            float_column, float_vector = super().find_candidate_pairs(
                columns.select_columns(remaining_columns), vectors, threshold
            )
            column = np.append(column, remaining_columns[float_column])
            vector = np.append(vector, float_vector)
        return column, vector

    def _filter_tile(
        self, tile: _CodeTile, scales: Floats, groups: list[_VectorGroup], tracks_maxima: bool
    ) -> Floats:
        """Return the column, the vector and the upper bound (pairs, 3) of each retained pair."""
        units, code_means, code_norms, error_norms = tile.columns
        max_vector_norm = self.backend.row_set.sqrt_weights.max()
        column_errors = error_norms * scales * max_vector_norm + 2 * COMPARISON_ERROR
        column_errors[~tile.is_accurate] = -np.inf  # This excludes all pairs of a column.
        columns = QuantizedColumns(units * scales, code_means, code_norms * scales, column_errors)
        buffer, pairs = np.empty((len(scales) * len(groups[0].lower_bounds), 3)), []
        for start, limb_panels, vectors, lower_bounds in groups:
            products = [
                multiply_codes(tile.codes, panels, tile.max_code * MAX_LIMB)
                for panels in limb_panels
            ]
            count = select_large_products(
                products[0],
                products[-1],
                len(products),
                columns,
                vectors,
                lower_bounds,
                tracks_maxima,
                buffer,
            )
            buffer[:count, 1] += start
            pairs.append(buffer[:count].copy())
        return np.concatenate(pairs)
