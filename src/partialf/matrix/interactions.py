"""Products of columns, which are formed as they are read and never stored."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.backends.base import Moments, ProductBackend, create_backend, shift_power_sum
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ColumnSource
from partialf.sources.rows import ALL_ROWS, RowSet

NO_FACTOR = -1
"""The sentinel for a second factor that is the constant 1."""

# Up to this many distinct second factors, one pass per pair of second factors is faster than
# forming the products.
_MAX_FUSED_FACTORS = 12


def build_interaction_matrix(
    X: DesignMatrix, first: Ints, second: Ints, is_shifted: bool = True
) -> DesignMatrix:
    """Return the matrix of the products of the columns `first` and `second` of X."""
    return DesignMatrix(InteractionSource(X, first, second, is_shifted), X.row_set)


class InteractionSource(ColumnSource):
    """Column j is the product of the columns ``first[j]`` and ``second[j]`` of X.

    If `is_shifted`, each factor's shift is subtracted first. Shifting avoids cancellation from
    large means, and does not change the test of a product given its factors and an intercept.
    """

    def __init__(self, X: DesignMatrix, first: Ints, second: Ints, is_shifted: bool) -> None:
        self.X = X
        self.first = first
        self.second = second
        self.is_shifted = is_shifted
        self.shape = X.row_set.size, len(first)
        self.cost = X.cost
        self._factor_epsilon = np.full(X.column_count, np.nan)

    def get_origins(self, factors: Ints) -> Floats:
        """Return the value that is subtracted from each of the columns `factors` of X."""
        if not self.is_shifted:
            return np.zeros(len(factors))
        return np.nan_to_num(self.X.backend.get_shifts(factors))

    def record_epsilon(self, factors: Ints, origins: Floats, squares: Floats) -> None:
        """Store the relative error of `factors`, given Σ w (x − origin)² as `squares`.

        Subtracting the origin reduces the norm of a factor but not its rounding error. Therefore
        the products of a factor that is constant up to rounding have a relative error of at least
        1.
        """
        origin_norms = np.abs(origins) * self.X.row_set.constant_norm
        growth = np.divide(
            origin_norms, np.sqrt(squares), np.zeros(len(factors)), where=squares > 0
        )
        self._factor_epsilon[factors] = self.X.get_epsilon(factors) * np.fmax(growth, 1.0)

    def _measure_factors(self, factors: Ints) -> None:
        values, origins = self.X.read_columns(factors), self.get_origins(factors)
        whitened_values = self.X.row_set.whiten_columns(values, origins)
        whitened_values[np.isnan(whitened_values)] = 0.0
        self.record_epsilon(factors, origins, np.vecdot(whitened_values, whitened_values))

    @property
    def epsilon(self) -> Floats:  # type: ignore[override]
        return self.get_epsilon(np.arange(self.shape[1]))

    def get_epsilon(self, columns: Ints) -> Floats:
        is_product = self.second[columns] != NO_FACTOR
        factors = np.array([self.first[columns[is_product]], self.second[columns[is_product]]])
        if len(uncached_factors := factors[np.isnan(self._factor_epsilon[factors])]):
            uncached_factors, width = (
                np.unique(uncached_factors),
                self.X.scheduler.get_batch_width(self.shape[0]),
            )
            batches = [
                uncached_factors[start : start + width]
                for start in range(0, len(uncached_factors), width)
            ]
            self.X.scheduler.map_blocks(self._measure_factors, batches)
        epsilon = self.X.get_epsilon(self.first[columns])
        epsilon[is_product] = self._factor_epsilon[factors].max(axis=0)
        return epsilon

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        first, second = self.first[columns], self.second[columns]
        products = (second != NO_FACTOR).nonzero()[0]
        factors = np.unique(np.concatenate((first, second[products])))
        factor_values = self.X.source.read_columns(rows, factors)
        values = factor_values[factors.searchsorted(first)]
        factor_values -= self.get_origins(factors)[:, None]
        left, right = (factors.searchsorted(side[products]) for side in (first, second))
        values[products] = factor_values[left] * factor_values[right]
        return values

    def select_rows(self, row_set: RowSet) -> InteractionSource:
        X = self.X.select_rows(row_set)
        return InteractionSource(X, self.first, self.second, self.is_shifted)

    def select_columns(self, columns: Ints) -> InteractionSource:
        result = InteractionSource(
            self.X, self.first[columns], self.second[columns], self.is_shifted
        )
        result._factor_epsilon = self._factor_epsilon
        return result


class _FusedLayout(NamedTuple):
    """Products with few distinct second factors, which can be folded into the vectors of a pass."""

    first_columns: Ints
    """The distinct first factors, as columns of X."""
    first_matrix: DesignMatrix
    first_indices: Ints
    """For each product, the index of its first factor in `first_matrix`."""
    second_values: Floats
    """The shifted values (factors, rows) of the distinct second factors."""
    second_indices: Ints


@create_backend.register(InteractionSource)
class InteractionBackend(ProductBackend):
    """Computes (x ∘ z)ᵀv as xᵀ(z ∘ v) for at most `_MAX_FUSED_FACTORS` second factors z."""

    source: InteractionSource

    def __init__(self, source: InteractionSource, row_set: RowSet) -> None:
        super().__init__(source, row_set)
        self._first_moments: Moments | None = None
        self._squares_cache: dict[bytes, Floats] = {}

    def get_shifts(self, columns: Ints) -> Floats:
        shifts = np.zeros(len(columns))
        is_single = self.source.second[columns] == NO_FACTOR
        if is_single.any():
            shifts[is_single] = self.source.get_origins(self.source.first[columns[is_single]])
        return shifts

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        values = self.source.read_columns(rows, columns)
        return self.row_set.whiten_columns(values, self.get_shifts(columns), rows)

    @cached_property
    def _layout(self) -> _FusedLayout | None:
        """The layout for fused passes, or None if forming the products is faster."""
        source, row_count = self.source, self.row_set.size
        first_columns, first_indices = np.unique(source.first, return_inverse=True)
        second_columns, second_indices = np.unique(source.second, return_inverse=True)
        is_large = len(first_columns) * row_count > get_block_sizes().task_elements
        if not (source.is_shifted and is_large and len(second_columns) <= _MAX_FUSED_FACTORS):
            return None
        second_values = np.ones((len(second_columns), row_count))
        is_factor = second_columns != NO_FACTOR
        factors = second_columns[is_factor]
        origins = source.get_origins(factors)
        second_values[is_factor] = source.X.read_columns(factors) - origins[:, None]
        first_matrix = source.X.select_columns(first_columns)
        return _FusedLayout(
            first_columns, first_matrix, first_indices, second_values, second_indices
        )

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        if self._layout is None or needs_higher_moments:
            return super().compute_moments(V, needs_higher_moments)
        first_columns, first_matrix, first, second_values, second = self._layout
        vectors = (second_values[:, None] * V).reshape(-1, V.shape[1])
        moments = self._first_moments = first_matrix.backend.compute_moments(vectors)
        self.source.record_epsilon(first_columns, moments.shifts, moments.squares)
        self._squares_cache[np.ones(V.shape[1]).tobytes()] = moments.squares
        cross_products = moments.cross_products.reshape(len(second_values), len(V), -1)[
            second, :, first
        ].T.copy()
        squares = np.array([self._compute_scaled_squares(values**2) for values in second_values])
        shifts = np.where(self.source.second == NO_FACTOR, moments.shifts[first], 0.0)
        return Moments(
            cross_products, squares[second, first], shifts, moments.higher_powers[:, first]
        )

    def _compute_scaled_squares(self, scales: Floats) -> Floats:
        """Return Σ w × scales × (x − shift)² of each first factor x, by a reweighted pass."""
        assert self._layout is not None
        assert self._first_moments is not None
        row_set, key = self.row_set, scales.tobytes()
        if key not in self._squares_cache:
            offset = min(scales.min(), 0.0)  # Weights must not be negative.
            total = offset * self._first_moments.squares
            if scales.max() > offset:
                weights = row_set.weights * (scales - offset)
                reweighted_rows = RowSet(
                    row_set.size, row_set.selection, weights, is_centred=row_set.is_centred
                )
                backend = self._layout.first_matrix.select_rows(reweighted_rows).backend
                cross_products, squares, shifts, _ = backend.compute_moments(
                    reweighted_rows.sqrt_weights[None]
                )
                power_sums = [reweighted_rows.constant_norm**2, cross_products[0], squares]
                total += shift_power_sum(power_sums, shifts - self._first_moments.shifts)
            self._squares_cache[key] = np.abs(total) if offset == 0 else total
        return self._squares_cache[key]

    def compute_group_products(self, columns: Ints, bounds: Ints) -> Floats:
        widths = np.diff(bounds)
        if self._layout is None or self._first_moments is None or np.ptp(widths):
            return super().compute_group_products(columns, bounds)
        shares_first_factor = not np.ptp(
            self.source.first[columns].reshape(len(widths), -1), 1
        ).any()
        if not shares_first_factor:
            return super().compute_group_products(columns, bounds)
        second_values = self._layout.second_values[
            self._layout.second_indices[columns[: widths[0]]]
        ]
        first = self._layout.first_indices[columns[bounds[:-1]]]
        products = [
            self._compute_scaled_squares(second_values[a] * second_values[b])[first]
            for a, b in zip(*np.tril_indices(widths[0], -1), strict=True)
        ]
        return np.column_stack(products).ravel()

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        return self._multiply_whole_columns(V, columns, scales)
