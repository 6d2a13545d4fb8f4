"""Finding the large products of columns with many vectors: in low precision, then in float64."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints, concatenate_fields
from partialf.backends.float32 import bound_product_error, select_filter_dtype
from partialf.backends.scheduler import Scheduler
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import RowSet

COMPARISON_ERROR = 1e-7
"""A bound on the error of a correlation from float64 moments, or of a float32 threshold."""


class ColumnMultiplier(Protocol):
    """The members of `ProductBackend` that `PreparedVectors` uses."""

    row_set: RowSet
    scheduler: Scheduler

    def multiply_pairs(self, V: Floats, columns: Ints, vectors: Ints) -> Floats: ...

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]: ...


class ResidualDraws(NamedTuple):
    """Null vectors that are derived from one whitened `residual`, one per row of `orders`."""

    residual: Floats
    orders: Ints
    """Permutations of the rows, of shape (draws, rows)."""
    flips_signs: bool = False
    """Whether the parity of each index sets an element's sign, instead of selecting the element."""

    def build_vectors(self) -> Floats:
        """Return the vectors as a new array (draws, rows)."""
        if self.flips_signs:
            return np.where(self.orders & 1, self.residual, -self.residual)
        return self.residual.take(self.orders)


class ScaledColumns(NamedTuple):
    """Distinct whitened columns x̃ of a back end, with the factors that normalise their x⊥."""

    indices: Ints
    scales: Floats
    """1 / ‖x⊥‖ of each column."""
    error_growth: float
    """The largest ‖x̃‖ / ‖x⊥‖, which multiplies a relative bound on a product's error."""

    def select_columns(self, index: Any) -> ScaledColumns:
        """Return the columns at `index`, which is a slice or an index array."""
        return ScaledColumns(self.indices[index], self.scales[index], self.error_growth)


class PairProducts(NamedTuple):
    """Pairs of a column and a vector, as indices into the arguments of a filter."""

    column: Ints
    vector: Ints
    value: NDArray[Any]


def select_large_values(magnitudes: NDArray[Any], minima: Any) -> PairProducts:
    """Return the `magnitudes` (columns, vectors) that are ≥ `minima`, a scalar or (vectors,)."""
    is_large = magnitudes >= np.asarray(minima, magnitudes.dtype)
    columns, vectors = np.divmod(np.flatnonzero(is_large), magnitudes.shape[1])
    return PairProducts(columns, vectors, magnitudes[columns, vectors])


class PreparedVectors:
    """Residual vectors `V` (vectors, rows) with their `norms`, converted once for `backend`.

    The vectors are whitened and orthogonal to the base model, so their normalised products with
    `ScaledColumns` are partial correlations. An infinite norm makes a vector's correlations zero.
    This class filters in float32. A subclass overrides `find_candidate_pairs` for a narrower type.
    """

    def __init__(self, backend: ColumnMultiplier, V: Floats, norms: Floats) -> None:
        self.backend = backend
        self.V = V
        self.norms = norms

    @property
    def vector_batch_size(self) -> int:
        """The maximum number of vectors in one call of `filter_pairs`."""
        return get_block_sizes().response_batch_size

    @property
    def tile_width(self) -> int:
        """The number of columns in one matrix product."""
        scheduler = self.backend.scheduler
        vector_count = min(len(self.norms), self.vector_batch_size)
        return scheduler.get_batch_width(vector_count if scheduler.cost.is_remote else 1024)

    def filter_pairs(
        self, columns: ScaledColumns, vectors: Ints | slice, threshold: float | None
    ) -> PairProducts:
        """Return the signed float64 correlations whose magnitude is at least `threshold`.

        If `threshold` is None, the result includes the largest magnitude of each of `vectors`. The
        result may also include other pairs.
        """
        column_indices, vector_indices = self.find_candidate_pairs(columns, vectors, threshold)
        selected_vectors = np.arange(len(self.norms))[vectors][vector_indices]
        selected_columns = columns.indices[column_indices]
        correlations = self.backend.multiply_pairs(self.V, selected_columns, selected_vectors)
        correlations *= columns.scales[column_indices] / self.norms[selected_vectors]
        pairs = PairProducts(column_indices, vector_indices, correlations)
        if threshold is None:
            return pairs
        is_retained = np.abs(correlations) >= threshold - COMPARISON_ERROR
        return PairProducts._make(field[is_retained] for field in pairs)

    def find_candidate_pairs(
        self, columns: ScaledColumns, vectors: Ints | slice, threshold: float | None
    ) -> tuple[Ints, Ints]:
        """Return the column and vector indices of a superset of the pairs of `filter_pairs`."""
        tiles, lower_bounds = [], 0.0 if threshold is None else threshold
        for tile, magnitudes, error_bound in self.estimate_tiles(columns, vectors):
            error_bound += COMPARISON_ERROR
            if threshold is None:
                lower_bounds = np.maximum(lower_bounds, magnitudes.max(axis=0) - error_bound)
            column, vector, value = select_large_values(magnitudes, lower_bounds - error_bound)
            tiles.append((column + tile.start, vector, value + error_bound))
        column, vector, upper_bounds = concatenate_fields(tiles)
        if threshold is None:
            may_be_largest = upper_bounds >= np.take(lower_bounds, vector)
            return column[may_be_largest], vector[may_be_largest]
        return column, vector

    def estimate_tiles(
        self, columns: ScaledColumns, vectors: Ints | slice
    ) -> Iterator[tuple[slice, NDArray[Any], float]]:
        """Yield ranges of `columns`, their approximate absolute correlations, and the error."""
        V = self._rounded_vectors[vectors]
        error_bound = bound_product_error(V.shape[1], V.dtype) * columns.error_growth
        for tile in split_range(len(columns.indices), self.tile_width):
            products = self.backend.multiply_columns(V, columns.indices[tile], columns.scales[tile])
            yield tile, np.abs(products, out=products), error_bound

    @cached_property
    def _rounded_vectors(self) -> NDArray[Any]:
        unit_vectors = np.empty(self.V.shape, select_filter_dtype(self.V.shape[1]))
        return np.divide(self.V, self.norms[:, None], out=unit_vectors)
