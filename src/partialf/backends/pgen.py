"""Passes over a .pgen file that decode each variant once."""

import numpy as np

from partialf.arrays import Floats, Ints, concatenate_fields
from partialf.backends.base import Moments, ProductBackend, create_backend
from partialf.backends.dense import CopiedBackend
from partialf.sources.dense import CopiedSource
from partialf.sources.pgen import PgenSource
from partialf.sources.rows import ALL_ROWS


@create_backend.register(PgenSource)
class PgenBackend(ProductBackend):
    """Runs the dense kernels on decoded tiles, and reuses the sums that decoding computes."""

    source: PgenSource

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        def compute_tile_moments(columns: Ints) -> Moments:
            tile = CopiedSource(self.source.read_columns(ALL_ROWS, columns), self.source.epsilon)
            return CopiedBackend(tile, self.row_set).compute_moments(V, needs_higher_moments)

        return Moments(*concatenate_fields(self.map_column_tiles(compute_tile_moments)))

    def compute_observed_sums(self) -> Floats:
        if self.row_set.is_weighted or not np.isnan(self.source.fill_values).all():
            return super().compute_observed_sums()
        unread_columns = np.flatnonzero(np.isnan(self.source.get_cached_sums()).any(axis=0))

        def fill_cache(tile: slice) -> None:
            self.source.read_columns(ALL_ROWS, unread_columns[tile])

        self.scheduler.map_blocks(fill_cache, self.scheduler.split_columns(len(unread_columns)))
        return self.source.get_cached_sums()
