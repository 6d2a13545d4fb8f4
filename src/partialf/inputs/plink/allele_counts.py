"""Allele counts and frequencies of genotypes."""

from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats
from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.rows import RowSet


class AlleleCounts(NamedTuple):
    """The `counted` and `total` allele counts of each variant, over its observed calls."""

    counted: Floats
    total: Floats

    @property
    def frequency(self) -> Floats:
        """The frequency of the counted allele, which is NaN without any observed call."""
        return self.counted / np.where(self.total > 0, self.total, np.nan)

    @property
    def minor_frequency(self) -> Floats:
        return np.minimum(self.frequency, 1 - self.frequency)

    @property
    def minor_count(self) -> Floats:
        return np.minimum(self.counted, self.total - self.counted)


def sum_observed_calls(matrix: DesignMatrix) -> Floats:
    """Return the unweighted sum and the number of each column's calls, of shape (2, columns)."""
    unweighted_rows = RowSet(matrix.row_set.size, matrix.row_set.selection)
    return DesignMatrix(matrix.source, unweighted_rows).backend.compute_observed_sums()
