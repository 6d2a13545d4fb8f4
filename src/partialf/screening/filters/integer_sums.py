"""The sums of `kernels.pairs.classify_pairs` for allele counts, from integer matrix products."""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.backends.integer import (
    MAX_INTEGER_SUM,
    allocate_codes,
    allocate_limbs,
    multiply_codes,
    pack_panels,
)
from partialf.kernels.instruction_sets import MAX_LIMB, TILE_COLUMNS
from partialf.kernels.integer_products import Limbs, QuantizedVectors, quantize_vectors
from partialf.kernels.pairs import add_scaled_products
from partialf.linalg.factorization import Factorization
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import RowSet

MAX_SPAN = 2
"""The largest range of a column, which includes 0."""

# A limb of this size still fits in int8 after multiplication by an element of a column.
_MAX_VECTOR_LIMB = MAX_LIMB // MAX_SPAN
_MAX_PRODUCT = MAX_SPAN * MAX_LIMB
# Up to this error, in null standard deviations, rechecks cost less than the residual's second limb.
_MAX_ONE_LIMB_ERROR = 0.9
# A bound on the float64 rounding error in the scales and in the fit of the columns.
_ROUNDING_ERROR = 1e-10


class IntegerColumns(NamedTuple):
    """Columns of int8 `values` (columns, rows) with the reciprocals `scales` of their norms."""

    values: NDArray[np.int8]
    scales: Floats


class _RowMultiplier(NamedTuple):
    """One limb of a vector that multiplies each row in the sum `sum_index`."""

    sum_index: int
    limbs: Limbs
    unit: float


class _Operand(NamedTuple):
    """The second columns, transformed elementwise, as the int8 operand of the sum `sum_index`."""

    sum_index: int
    is_first_squared: bool
    panels: Limbs
    limb_sums: Floats
    scales: Floats


class IntegerPairSums:
    """Computes the sums for unweighted rows. Only the vectors of `model` are rounded."""

    def __init__(self, row_set: RowSet, model: Factorization) -> None:
        self._row_set = row_set
        self._sum_count = 5 + model.rank
        residual = model.residuals[0] / model.norms[0]
        self._multipliers, error = self._quantize_vector(2, residual, 1)
        if error * sqrt(row_set.size) > _MAX_ONE_LIMB_ERROR:
            self._multipliers, error = self._quantize_vector(2, residual, 2)
        self.residual_error = error + _ROUNDING_ERROR
        """The bound on the error of pᵀr, relative to ‖p‖."""
        self.relative_error = _ROUNDING_ERROR
        """The bound on the error of the other sums, relative to the norms of their vectors."""
        for index in range(int(row_set.is_centred), model.rank):
            multipliers, error = self._quantize_vector(5 + index, model.basis[index], 2)
            self._multipliers += multipliers
            self.relative_error = max(self.relative_error, error + _ROUNDING_ERROR)

    @staticmethod
    def supports_rows(row_set: RowSet) -> bool:
        """Return whether the rows are unweighted, and too few to overflow a sum."""
        return not row_set.is_weighted and _MAX_PRODUCT * (row_set.size + 3) <= MAX_INTEGER_SUM

    def _quantize_vector(
        self, sum_index: int, vector: Floats, limb_count: int
    ) -> tuple[list[_RowMultiplier], float]:
        """Return the limbs of `vector`, and the norm of their error."""
        limbs = np.empty((1, limb_count, len(vector)), np.int8)
        result = QuantizedVectors(*np.empty((3, 1)))
        V = np.ascontiguousarray(vector)[None]
        quantize_vectors(V, self._row_set.sqrt_weights, _MAX_VECTOR_LIMB, limbs, result)
        units = result.units[0] / (2 * _MAX_VECTOR_LIMB) ** np.arange(limb_count)
        multipliers = [
            _RowMultiplier(sum_index, *pair) for pair in zip(limbs[0], units, strict=True)
        ]
        return multipliers, float(result.error_norms[0])

    def _build_operands(self, columns: IntegerColumns) -> list[_Operand]:
        """Return one operand per matrix product. The product column is p = √n a b / (‖a‖ ‖b‖)."""
        (b, scales), sqrt_n = columns, self._row_set.constant_norm
        buffer = allocate_limbs(1, *b.shape)
        limbs = buffer[:, 0, : b.shape[1]]

        def pack_product(factor: Limbs | int) -> tuple[Limbs, Floats]:
            np.multiply(b, factor, out=limbs)
            return pack_panels(buffer)[0], limbs.sum(axis=1, dtype=np.int32).astype(np.float64)

        values, squares = pack_product(1), pack_product(b)
        return [
            _Operand(0, False, *values, scales),
            _Operand(1, True, *squares, (sqrt_n * scales) ** 2),
            _Operand(3, True, *values, sqrt_n * scales),
            _Operand(4, False, *squares, sqrt_n * scales**2),
            *(
                _Operand(sum_index, False, *pack_product(row_limbs), sqrt_n * unit * scales)
                for sum_index, row_limbs, unit in self._multipliers
            ),
        ]

    def compute_blocks(
        self, first: IntegerColumns, second: IntegerColumns
    ) -> Iterator[tuple[slice, slice, Floats]]:
        """Yield a range of `first`, a range of `second`, and the sums of their pairs.

        If `first` is `second`, the blocks contain only the upper triangle.
        """
        operands, (column_count, row_count) = self._build_operands(second), first.values.shape
        panel_width = operands[0].panels.shape[2]
        height = max(get_block_sizes().blas_block_length // 64, 1) * TILE_COLUMNS
        for start in range(0, column_count, height):
            rows = slice(start, start + height)
            a, a_scales = first.values[rows], first.scales[rows]
            minima = a.min(axis=1)
            codes, squared_codes = (allocate_codes(len(a), row_count) for _ in range(2))
            codes[: len(a), :row_count] = a - minima[:, None]
            squared_codes[: len(a), :row_count] = a * a
            first_panel = start // panel_width if first is second else 0
            columns = slice(first_panel * panel_width, len(second.values))
            sums = np.zeros((self._sum_count, len(a), columns.stop - columns.start))
            for sum_index, is_squared, panels, limb_sums, scales in operands:
                max_product = MAX_SPAN**4 if is_squared else _MAX_PRODUCT
                add_scaled_products(
                    multiply_codes(
                        squared_codes if is_squared else codes, panels[first_panel:], max_product
                    ),
                    np.zeros(len(a)) if is_squared else minima.astype(np.float64),
                    limb_sums[columns],
                    a_scales**2 if is_squared else a_scales,
                    scales[columns],
                    sums[sum_index],
                )
            if self._row_set.is_centred:
                sums[5] = sums[0]
            yield rows, columns, sums
