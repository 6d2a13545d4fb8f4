"""Columns under a linear transform of the rows, which is applied as they are read.

One kind of transform decorrelates the errors, and another projects out factors. Ordinary least
squares then applies to the result. A product Xᵀv transforms only the vector v, since (Mx)ᵀv =
xᵀ(Mᵀv).
"""

from abc import ABC, abstractmethod
from copy import replace
from functools import cached_property

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.backends.base import Moments, ProductBackend, create_backend
from partialf.kernels.scores import CANCELLATION_THRESHOLD
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ColumnSource
from partialf.sources.dense import DenseSource
from partialf.sources.rows import ALL_ROWS, RowSet


class RowTransform(ABC):
    """A linear map M from vectors whitened on `input_rows` to vectors whitened on `output_rows`.

    If `output_rows` is centred, M maps the constant to the constant. If only `input_rows` is
    centred, M maps the constant to zero. In both cases the fit is invariant to a shift of a column.
    """

    input_rows: RowSet
    output_rows: RowSet
    amplification = 1.0
    """The approximate factor by which M magnifies rounding error."""
    min_epsilon = 0.0
    """A bound on the relative error that float64 arithmetic in M adds to any column."""
    is_dense = False
    """Whether M is a full matrix, which is efficient only for many vectors at once."""

    @abstractmethod
    def transform_vectors(self, vectors: Floats) -> Floats:
        """Multiply each row of `vectors` by M. The argument may be overwritten."""

    @abstractmethod
    def apply_transpose(self, vectors: Floats) -> Floats:
        """Multiply each row of `vectors` by Mᵀ. The argument may be overwritten."""

    def compute_squared_norms(self, X: DesignMatrix, input_squares: Floats) -> Floats:
        """Return ‖Mx̃‖² of each column of X, given ‖x̃‖² as `input_squares`."""

        def compute_tile_squares(columns: Ints) -> Floats:
            transformed_values = self.transform_vectors(X.read_whitened_columns(columns))
            return np.asarray(np.vecdot(transformed_values, transformed_values))

        return np.concatenate(X.backend.map_column_tiles(compute_tile_squares))


def transform_matrix(
    X: DesignMatrix, transform: RowTransform, squared_norms: Floats | None = None
) -> DesignMatrix:
    """Return a view of X under `transform`. `squared_norms` is ‖Mx̃‖² of each column, if known."""
    source = TransformedSource(X, transform, squared_norms)
    return DesignMatrix(source, source.row_set)


class TransformedSource(ColumnSource):
    """The raw values that, once whitened on `row_set`, equal the transformed columns of X."""

    def __init__(
        self, X: DesignMatrix, transform: RowTransform, squared_norms: Floats | None = None
    ) -> None:
        if X.row_set.is_centred != transform.input_rows.is_centred:
            X = X.select_rows(replace(X.row_set, is_centred=True))
        self.X = X
        self.transform = transform
        self.row_set = replace(transform.output_rows, selection=X.row_set.selection)
        self.shape = X.source.shape
        min_width = get_block_sizes().blas_block_length // 2 if transform.is_dense else 1
        self.cost = X.cost._replace(reads_whole_columns=True, min_batch_width=min_width)
        self.squared_norms = squared_norms
        """‖Mx̃‖² of each column. If None, the back end computes the values in its first pass."""
        self._absorbed_epsilon = np.full(X.column_count, np.nan)

    @property
    def epsilon(self) -> Floats:  # type: ignore[override]
        return self.get_epsilon(np.arange(self.shape[1]))

    def get_epsilon(self, columns: Ints) -> Floats:
        if not self.row_set.absorbed_rank:
            input_error = self.X.get_epsilon(columns) * self.transform.amplification
            return np.maximum(input_error, self.transform.min_epsilon)
        uncached_columns = columns[np.isnan(self._absorbed_epsilon[columns])]
        batch_width = self.X.scheduler.get_batch_width(self.row_set.size)
        for start in range(0, len(uncached_columns), batch_width):
            self.transform_columns(uncached_columns[start : start + batch_width])
        return self._absorbed_epsilon[columns]

    def record_epsilon(
        self, columns: Ints, input_squares: Floats, shifts: Floats, output_squares: Floats
    ) -> Floats:
        """Store the relative error of `columns` after absorption, and return the absolute error.

        Absorption reduces the norm of a column but not its rounding error.
        """
        input_epsilon = self.X.get_epsilon(columns)
        input_norms = np.sqrt(input_squares) + np.abs(shifts) * self.X.row_set.constant_norm
        tolerances = input_epsilon * input_norms
        is_nonzero = output_squares > 0
        ratios = np.divide(
            tolerances, np.sqrt(output_squares), np.zeros(len(columns)), where=is_nonzero
        )
        min_epsilon = input_epsilon * self.transform.amplification
        self._absorbed_epsilon[columns] = np.fmax(min_epsilon, ratios)
        return np.asarray(tolerances)

    def transform_columns(self, columns: Ints) -> Floats:
        """Return Mx̃ of `columns`. A column that absorption reduces to rounding error is zero."""
        vectors = self.X.read_whitened_columns(columns)
        if not self.row_set.absorbed_rank:
            return self.transform.transform_vectors(vectors)
        input_squares = np.vecdot(vectors, vectors)
        vectors = self.transform.transform_vectors(vectors)
        squares = np.vecdot(vectors, vectors)
        shifts = self.X.backend.get_shifts(columns)
        tolerances = self.record_epsilon(columns, input_squares, shifts, squares)
        is_rounding_error = (squares <= tolerances**2) & (tolerances < np.inf)
        vectors[is_rounding_error] = 0.0
        zeroed_columns = columns[is_rounding_error]
        self._absorbed_epsilon[zeroed_columns] = (
            self.X.get_epsilon(zeroed_columns) * self.transform.amplification
        )
        return vectors

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        values = np.ascontiguousarray(self.transform_columns(columns)[:, rows])
        if self.row_set.is_weighted:
            values /= self.row_set.sqrt_weights[rows]
        if self.row_set.is_centred:
            values += self.X.backend.get_shifts(columns)[:, None]
        return values

    @cached_property
    def _materialized_source(self) -> DenseSource:
        """A copy of all values, with each row at its index in the input."""
        values = DesignMatrix(self, self.row_set).copy_values()
        if (selection := self.row_set.selection) is not None:
            by_input_row = np.zeros((len(values), selection.max() + 1))
            by_input_row[:, selection] = values
            values = by_input_row
        return DenseSource([values.T], self.epsilon)

    def select_rows(self, row_set: RowSet) -> ColumnSource:
        """Select from a copy, since each transformed row depends on all input rows."""
        return self._materialized_source.select_rows(row_set)

    def select_columns(self, columns: Ints) -> TransformedSource:
        squared_norms = None
        if self.transform.is_dense and self.squared_norms is not None:
            squared_norms = self.squared_norms[columns]  # Recomputing one costs O(rows²).
        return TransformedSource(self.X.select_columns(columns), self.transform, squared_norms)


@create_backend.register(TransformedSource)
class TransformedBackend(ProductBackend):
    """Passes over the untransformed columns with transformed vectors."""

    source: TransformedSource

    def get_shifts(self, columns: Ints) -> Floats:
        if not self.row_set.is_centred:
            return np.zeros(len(columns))
        return self.source.X.backend.get_shifts(columns)

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        return np.ascontiguousarray(self.source.transform_columns(columns)[:, rows])

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        """Return no higher powers, since they cannot be derived from the untransformed columns."""
        source, transform = self.source, self.source.transform
        moments = source.X.backend.compute_moments(transform.apply_transpose(V.copy()))
        cross_products, input_squares, shifts, no_powers = moments
        if source.squared_norms is None:
            source.squared_norms = transform.compute_squared_norms(source.X, input_squares)
            all_columns = np.arange(self.column_count)
            source.record_epsilon(all_columns, input_squares, shifts, source.squared_norms)
        squares = source.squared_norms.copy()
        # Where the transform removes nearly all of a column, its sums lose accuracy by
        # cancellation.
        cancelled_indices = (squares < CANCELLATION_THRESHOLD * input_squares).nonzero()[0]

        def recompute_batch(batch: slice) -> None:
            tile = self.read_whitened_columns(cancelled_indices[batch])
            cross_products[:, cancelled_indices[batch]] = V @ tile.T
            squares[cancelled_indices[batch]] = np.vecdot(tile, tile)

        if len(cancelled_indices):
            batch_width = self.scheduler.get_batch_width(self.row_set.size)
            self.scheduler.map_blocks(
                recompute_batch, split_range(len(cancelled_indices), batch_width)
            )
        squares[np.isnan(input_squares)] = np.nan
        return Moments(cross_products, squares, shifts * self.row_set.is_centred, no_powers)
