"""The filter for the products of two columns, each tested given both of its factors."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.backends.device import evaluate_arrays, get_device
from partialf.backends.float32 import bound_product_error
from partialf.inference import distribution
from partialf.kernels.pairs import ALIASED, TileColumns, classify_pairs
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.filters.integer_sums import MAX_SPAN, IntegerColumns, IntegerPairSums
from partialf.sources.rows import RowSet

# Each term of a sum is a product of up to four rounded operands and a rounded weight.
_OPERAND_ROUNDINGS = 9
# Recently used batches are retained up to this many elements, in units of `tile_elements`.
_CACHED_TILES = 64


class _ColumnBatch(NamedTuple):
    """Columns that are centred on a median, and their `fit` on the base model."""

    values: NDArray[Any]
    """The (columns, rows) matrix: int8 allele counts, or float32 with unit mean square."""
    scales: Floats
    """The reciprocal of each column's whitened norm before scaling, or 0 if it is constant."""
    fit: TileColumns

    def convert_to_float32(self, row_set: RowSet) -> NDArray[np.float32]:
        """Return the values with unit weighted mean square."""
        if self.values.dtype == np.float32:
            return self.values
        return _scale_to_float32(self.values, self.scales, row_set)


def _scale_to_float32(values: NDArray[Any], scales: Floats, row_set: RowSet) -> NDArray[np.float32]:
    out = np.empty(values.shape, np.float32)
    np.multiply(values, row_set.constant_norm * scales[:, None], out=out)
    return out


def _select_fit(fit: TileColumns, columns: slice) -> TileColumns:
    return TileColumns._make(np.ascontiguousarray(field[..., columns]) for field in fit)


def _read_batch(problem: Problem, model: Factorization, column_bytes: bytes) -> _ColumnBatch:
    """Return the batch of the columns whose int64 indices are in `column_bytes`.

    The median of a rare variant is its common value, so most of its products are exactly zero.
    """
    columns = np.frombuffer(column_bytes, np.int64).copy()
    row_set, values = problem.row_set, problem.X.read_columns(columns)
    subsample = values[:, :: max(row_set.size // 33, 1)]
    medians = np.zeros(len(columns))
    if row_set.is_centred:
        middle_index = subsample.shape[1] // 2
        medians = np.partition(subsample, middle_index, axis=1)[:, middle_index]
        values -= medians[:, None]
    whitened_values = values * row_set.sqrt_weights if row_set.is_weighted else values
    norms = np.sqrt(np.vecdot(whitened_values, whitened_values))
    if not np.isfinite(norms).all():
        problem.read_whitened_columns(columns)  # This raises NonFiniteValueError.
    tolerances = problem.X.get_epsilon(columns) * np.abs(medians) * row_set.constant_norm
    scales = 1 / np.where(norms <= tolerances, np.inf, norms)
    coordinates = model.basis @ whitened_values.T * scales
    residual_products = whitened_values @ model.residuals[0] / model.norms[0] * scales
    inverse_norms = np.maximum(1 - np.square(coordinates).sum(axis=0), 1e-30) ** -0.5
    fit = TileColumns(coordinates * inverse_norms, inverse_norms, residual_products * inverse_norms)
    if IntegerPairSums.supports_rows(row_set) and np.abs(subsample).max() <= MAX_SPAN:
        integers = values.astype(np.int8)
        spans = integers.max(axis=1, initial=0).astype(np.int64) - integers.min(axis=1, initial=0)
        if spans.max() <= MAX_SPAN and np.array_equal(integers, values):
            return _ColumnBatch(integers, scales, fit)
    return _ColumnBatch(_scale_to_float32(values, scales, row_set), scales, fit)


def _compute_float32_sums(
    row_set: RowSet, model: Factorization, A: NDArray[np.float32], B: NDArray[np.float32]
) -> tuple[Floats, float]:
    """Return the sums (5 + rank, len(A), len(B)) of `classify_pairs`, and their relative error."""
    # The row multipliers in Σ w a b, in pᵀr, and in the products of p with the basis.
    weights = (row_set.weights / row_set.constant_norm**2).astype(np.float32)
    residual = (row_set.unit_constant * model.residuals[0] / model.norms[0]).astype(np.float32)
    basis = (row_set.unit_constant * model.basis).astype(np.float32)

    def multiply_tiles(a: Any, b: Any, weights: Any, residual: Any, basis: Any) -> list[Any]:
        weighted_a, b_squared = a * weights, b * b
        weighted_a_squared = weighted_a * a
        products = weighted_a @ b.T
        constant_products = [products] if row_set.is_centred else []
        return [
            products,
            weighted_a_squared @ b_squared.T,
            a * residual @ b.T,
            weighted_a_squared @ b.T,
            weighted_a @ b_squared.T,
            *constant_products,
            *(a * vector @ b.T for vector in basis[len(constant_products) :]),
        ]

    sums = np.zeros((5 + model.rank, len(A), len(B)))
    row_ranges = split_range(row_set.size, 4 * get_block_sizes().blas_block_length)
    for rows in row_ranges:
        operands = A[:, rows], B[:, rows], weights[rows], residual[rows], basis[:, rows]
        for total, tile_sums in zip(sums, evaluate_arrays(multiply_tiles, *operands), strict=True):
            total += tile_sums
    return sums, bound_product_error(row_ranges[0].stop, A.dtype, _OPERAND_ROUNDINGS)


class ProductFilter:
    """Excludes the products of two columns of `problem` whose ln p exceeds `log_threshold`."""

    def __init__(self, problem: Problem, model: Factorization, log_threshold: float) -> None:
        self._row_set = row_set = problem.row_set
        self._model = model
        self._integer_sums: IntegerPairSums | None = None
        sizes = get_block_sizes()
        batch_count = (
            _CACHED_TILES * sizes.tile_elements // (sizes.blas_block_length * row_set.size)
        )
        self._read_batch = lru_cache(max(batch_count, 2))(partial(_read_batch, problem, model))
        df_total = row_set.df_total - model.rank
        self._min_partial_r2 = 0.0
        if df_total > 3:
            correlation = distribution.compute_critical_correlation(log_threshold, 1, df_total - 1)
            self._min_partial_r2 = correlation**2

    def classify_products(self, first_columns: Ints, second_columns: Ints) -> NDArray[np.int8]:
        """Return the `kernels.pairs` class of each product, as (first columns, second columns).

        If the two arguments are equal, only the upper triangle is meaningful.
        """
        first = self._read_batch(first_columns.tobytes())
        second = self._read_batch(second_columns.tobytes())
        blocks, errors = self._compute_sums(first, second)
        classes = np.full((len(first_columns), len(second_columns)), ALIASED, np.int8)
        for rows, columns, sums in blocks:
            fits = _select_fit(first.fit, rows), _select_fit(second.fit, columns)
            block_classes = np.empty(sums.shape[1:], np.int8)
            classify_pairs(sums, *fits, self._min_partial_r2, *errors, block_classes)
            classes[rows, columns] = block_classes
        return classes

    def _compute_sums(
        self, first: _ColumnBatch, second: _ColumnBatch
    ) -> tuple[Iterable[tuple[slice, slice, Floats]], tuple[float, float]]:
        """Return blocks of sums, and (relative_error, residual_error) for `classify_pairs`."""
        row_set = self._row_set
        if first.values.dtype == second.values.dtype == np.int8 and get_device() is None:
            sums = self._integer_sums = self._integer_sums or IntegerPairSums(row_set, self._model)
            a = IntegerColumns(first.values, first.scales)
            b = a if first is second else IntegerColumns(second.values, second.scales)
            return sums.compute_blocks(a, b), (sums.relative_error, sums.residual_error)
        A, B = first.convert_to_float32(row_set), second.convert_to_float32(row_set)
        tile_sums, error = _compute_float32_sums(row_set, self._model, A, B)
        return [(slice(None), slice(None), tile_sums)], (error, error)
