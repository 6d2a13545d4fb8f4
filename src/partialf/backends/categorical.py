"""Products with the indicators of a factor, computed as sums by level."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from partialf.arrays import Floats, Ints
from partialf.backends.base import Moments, ProductBackend, create_backend
from partialf.kernels.levels import add_level_sums, subtract_level_effects
from partialf.sources.categorical import MISSING, UNSEEN, CategoricalSource
from partialf.sources.rows import RowSet


class FactorLevels:
    """The whitened indicators of a factor with `count` levels, given each row's level code."""

    def __init__(self, codes: Ints, count: int, row_set: RowSet) -> None:
        if not 0 <= codes.min() <= codes.max() < count:  # The kernels do not check bounds.
            raise IndexError(
                f"codes must be in [0, {count}); got range [{codes.min()}, {codes.max()}]."
            )
        self.codes = codes
        self.count = count
        self._row_set = row_set

    @cached_property
    def total_weights(self) -> Floats:
        """The sum of the row weights in each level."""
        return self.sum_by_level(self._row_set.sqrt_weights[None])[0]

    @cached_property
    def inverse_weights(self) -> Floats:
        """1 / `total_weights`, or 0 for a level without rows."""
        weights = self.total_weights
        return np.divide(1, weights, np.zeros(self.count), where=weights > 0)

    def sum_by_level(self, vectors: Floats) -> Floats:
        """Return the products (vectors, levels) of `vectors` with the whitened indicators."""
        sums = np.zeros((len(vectors), self.count))
        add_level_sums(np.ascontiguousarray(vectors), self.codes, self._row_set.sqrt_weights, sums)
        return sums

    def subtract_level_values(self, vectors: Floats, values: Floats) -> None:
        """Subtract in place from `vectors` the indicators times `values` (vectors, levels)."""
        values = np.ascontiguousarray(values)
        subtract_level_effects(vectors, self.codes, self._row_set.sqrt_weights, values)

    def cross_tabulate(self, other: FactorLevels) -> Any:
        """Return the sum of the row weights in each pair of levels, as a CSR matrix."""
        shape = self.count, other.count
        return sparse.csr_array((self._row_set.weights, (self.codes, other.codes)), shape)

    def build_indicator_matrix(self, scales: Floats) -> Any:
        """Return the whitened indicators times `scales`, as a CSR matrix (levels, rows)."""
        values = self._row_set.sqrt_weights * scales[self.codes]
        indptr = np.arange(len(self.codes) + 1)
        return sparse.csc_array((values, self.codes, indptr), (self.count, len(self.codes))).tocsr()


@create_backend.register(CategoricalSource)
class CategoricalBackend(ProductBackend):
    """Computes indicator products in O(rows) time per vector, for any number of levels."""

    source: CategoricalSource

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        source, first_level = self.source, self.source.first_level
        if source.codes.min() < 0:
            return super().compute_moments(V, needs_higher_moments)
        levels = FactorLevels(source.codes, source.level_count, self.row_set)
        sums = np.vstack((levels.sum_by_level(V), levels.total_weights))
        shifts = np.zeros(source.level_count)
        if self.row_set.is_centred:  # The anchor row's indicator becomes −1 in all other levels.
            anchor_level = source.codes[self.row_set.anchor_row]
            shifts[anchor_level] = 1.0
            sums[:, anchor_level] = 0.0
            sums[:, anchor_level] = -sums.sum(axis=1)
        # The shifted values are 0 and ±1, so all odd powers are equal, as are all even powers.
        odd_powers = sums[-1, first_level:]
        powers = np.array([odd_powers, abs(odd_powers)])[: 2 if needs_higher_moments else 0]
        cross_products = sums[:-1, first_level:].copy()
        return Moments(cross_products, abs(odd_powers), shifts[first_level:], powers)

    def combine_columns(self, coefficients: Floats, centre: Floats) -> Floats:
        source = self.source
        by_code = np.zeros((len(coefficients), source.level_count + 2))
        by_code[:, source.first_level : source.level_count] = coefficients
        by_code[:, UNSEEN] = coefficients @ source.unseen_indicators
        by_code[:, MISSING] = np.nan
        return (by_code - (coefficients @ centre)[:, None]).take(source.codes, axis=1)
