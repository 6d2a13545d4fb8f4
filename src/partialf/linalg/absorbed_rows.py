"""Reading row ranges of columns from which factors are absorbed, without a copy of the columns."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.linalg.absorption import FactorAbsorber
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.transformed import TransformedSource
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ColumnSource

# The number of temporary arrays per column while its level effects are computed.
_COPY_COUNT = 4


class AbsorbedSource(ColumnSource):
    """The columns of `X` minus their fitted level effects under `absorber`.

    The constructor reads each column once, and stores only its effects.
    """

    def __init__(self, X: DesignMatrix, absorber: FactorAbsorber) -> None:
        self._source = X.source
        self._factors = absorber.factors
        self.shape = X.source.shape
        self.cost = X.cost
        self.epsilon = np.empty(X.column_count)
        self._shifts = np.empty(X.column_count)
        self._is_zero = np.empty(X.column_count, np.bool_)
        self._effects = [np.empty((X.column_count, factor.count)) for factor in self._factors]

        def fit_level_effects(columns: Ints) -> None:
            tile = DesignMatrix.from_copy(
                X.read_columns(columns), X.row_set, X.get_epsilon(columns)
            )
            indices = np.arange(len(columns))
            absorbed_tile = TransformedSource(tile, absorber)
            self._is_zero[columns] = ~absorbed_tile.transform_columns(indices).any(axis=1)
            self.epsilon[columns] = absorbed_tile.epsilon
            self._shifts[columns] = tile.backend.get_shifts(indices)
            tile_effects = absorber.compute_effects(tile.read_whitened_columns(indices))
            for effects, values in zip(self._effects, tile_effects, strict=True):
                effects[columns] = values

        X.backend.map_column_tiles(fit_level_effects, _COPY_COUNT)

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        values = self._source.read_columns(rows, columns)
        values -= self._shifts[columns, None]
        for factor, effects in zip(self._factors, self._effects, strict=True):
            codes = factor.codes[rows]
            for column, column_values in zip(columns.tolist(), values, strict=True):
                column_values -= effects[column].take(codes)
        values[self._is_zero[columns]] = 0.0
        return values


def is_too_large_to_copy(X: DesignMatrix) -> bool:
    """Return whether the memory that `AbsorbedSource` saves justifies its slower reads."""
    return X.column_count * X.row_set.size > 16 * get_block_sizes().max_copied_elements


def enable_row_reads(X: DesignMatrix) -> DesignMatrix:
    """Return a matrix with the values of `X`, of which a range of rows can be read efficiently."""
    source = X.source
    if (
        isinstance(source, TransformedSource)
        and isinstance(source.transform, FactorAbsorber)
        and not source.X.cost.reads_whole_columns
        and is_too_large_to_copy(X)
    ):
        return DesignMatrix(AbsorbedSource(source.X, source.transform), X.row_set.reset_indices())
    return X.materialize_row_tiles()
