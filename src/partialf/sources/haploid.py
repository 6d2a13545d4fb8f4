"""Genotypes of haploid chromosomes, which PLINK files store as diploid calls."""

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.sources.base import ColumnSource


class HaploidSource(ColumnSource):
    """Half of the allele counts of `parent`, with NaN in the rows that `lacks_chromosome` marks."""

    def __init__(self, parent: ColumnSource, lacks_chromosome: Flags) -> None:
        self._parent = parent
        self._row_scales = np.where(lacks_chromosome, np.nan, 0.5)
        self._lacks_chromosome = lacks_chromosome
        self.shape = parent.shape
        self.cost = parent.cost

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        values = self._parent.read_columns(rows, columns)
        values *= self._row_scales[rows]
        return values

    def select_columns(self, columns: Ints) -> HaploidSource:
        return HaploidSource(self._parent.select_columns(columns), self._lacks_chromosome)
