"""The indicator columns of a factor, stored as one level code per row."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.sources.base import ColumnSource
from partialf.sources.rows import RowSet

UNSEEN = -1
"""The code of a level that was not in the fitted rows."""
MISSING = -2
"""The code of a missing value."""


class CategoricalSource(ColumnSource):
    """The indicators of the levels from `first_level` up to `level_count`.

    `input_codes` contains the level of each input row, and `selection` the row indices (None for
    all). The indicators of an `UNSEEN` level equal `level_shares`, or NaN if `level_shares` is
    None.
    """

    def __init__(
        self,
        input_codes: Ints,
        level_count: int,
        first_level: int,
        level_shares: Floats | None = None,
        selection: Ints | None = None,
    ) -> None:
        self._input_codes = input_codes
        self._level_shares = level_shares
        self.level_count = level_count
        self.first_level = first_level
        self.codes = input_codes if selection is None else input_codes[selection]
        self.shape = len(self.codes), level_count - first_level

    @property
    def unseen_indicators(self) -> Floats:
        """The row of indicator values for an `UNSEEN` level."""
        if self._level_shares is None:
            return np.full(self.shape[1], np.nan)
        return self._level_shares[self.first_level :]

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        codes = self.codes[rows]
        values = (codes == columns[:, None] + self.first_level).astype(np.float64)
        if codes.min(initial=0) < 0:
            values[:, codes == MISSING] = np.nan
            values[:, codes == UNSEEN] = self.unseen_indicators[columns, None]
        return values

    def select_rows(self, row_set: RowSet) -> CategoricalSource:
        return CategoricalSource(
            self._input_codes,
            self.level_count,
            self.first_level,
            self._level_shares,
            row_set.selection,
        )

    def find_factor(self, column: int) -> CategoricalSource | None:
        return self if column == 0 else None

    def copy_codes(self) -> CategoricalSource:
        """Return a source that owns a copy of the selected rows' codes."""
        return CategoricalSource(self.codes.copy(), self.level_count, self.first_level)
