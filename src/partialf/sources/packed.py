"""Two-bit genotypes, read in place from a memory-mapped PLINK file."""

from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels import genotypes
from partialf.sources.base import ColumnSource, count_rows
from partialf.sources.rows import RowSet

FIRST_HOMOZYGOTE_CODE, MISSING_CODE, HETEROZYGOTE_CODE, SECOND_HOMOZYGOTE_CODE = range(4)
ALLELE_COUNTS = np.array([2.0, np.nan, 1.0, 0.0])
"""The number of copies of the first allele, by two-bit code."""

_VALUES_BY_ALLELE = np.array([ALLELE_COUNTS, 2 - ALLELE_COUNTS])


class SampleLayout:
    """The mapping between rows and the samples of a file with `byte_count` bytes per variant.

    Row i is the sample ``samples[i]``. All column selections of a source share one instance.
    """

    def __init__(self, samples: Ints, byte_count: int) -> None:
        self._samples = samples
        self._byte_count = byte_count

    @cached_property
    def is_identity(self) -> bool:
        """Whether row i is sample i, for every row."""
        return np.array_equal(self._samples, np.arange(len(self._samples)))

    @cached_property
    def masks(self) -> list[genotypes.Words]:
        """For each bit b, the mask of the samples whose number of rows has bit b set."""
        multiplicities = np.bincount(self._samples)
        masks = []
        for bit in range(int(multiplicities.max(initial=1)).bit_length()):
            mask_bits = np.zeros(-(-self._byte_count // 8) * 64, np.uint8)
            mask_bits[: 2 * len(multiplicities) : 2] = multiplicities >> bit & 1
            masks.append(np.packbits(mask_bits, bitorder="little").view(np.uint64))
        return masks

    @cached_property
    def row_indices(self) -> Ints:
        """The row of each sample. The entries of unused or repeated samples are arbitrary."""
        row_indices = np.zeros(4 * self._byte_count, np.int64)
        row_indices[self._samples] = np.arange(len(self._samples))
        return row_indices

    def sum_by_sample(self, V: Floats) -> Floats:
        """Return the C-ordered sums (vectors, samples) of `V` (vectors, rows) over each sample."""
        if self.is_identity:
            return np.ascontiguousarray(V, np.float64)
        return np.array([np.bincount(self._samples, vector) for vector in V])


class PackedSource(ColumnSource):
    """The `variants` of `packed` (variants, bytes), with one input row per entry of `samples`.

    `samples` are indices into the file and may repeat. Variants marked in `is_swapped` count their
    second allele.
    """

    def __init__(
        self,
        packed: genotypes.Bytes,
        variants: Ints,
        samples: Ints,
        is_swapped: Flags | None = None,
    ) -> None:
        self.packed = packed
        self.variants = variants
        self.samples = self._input_samples = samples
        self.layout = SampleLayout(samples, packed.shape[1])
        self.is_swapped = np.zeros(len(variants), np.bool_) if is_swapped is None else is_swapped
        self.fill_values = np.full(len(variants), np.nan)
        self.shape = len(samples), len(variants)
        # The back end stores the code counts here on first use. Column selections share the cache.
        self.count_cache = np.full((len(variants), 4), -1)
        self.cache_indices = np.arange(len(variants))

    def get_code_values(self, columns: Ints | slice) -> Floats:
        """Return the value (columns, 4) that each two-bit code represents."""
        values = _VALUES_BY_ALLELE.take(self.is_swapped[columns].astype(np.intp), axis=0)
        values[:, MISSING_CODE] = self.fill_values[columns]
        return values

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        values = np.empty((len(columns), count_rows(rows, self.shape[0])))
        self.decode_columns(rows, columns, self.get_code_values(columns), values)
        return values

    def decode_columns(
        self, rows: Ints | slice, columns: Ints, code_values: NDArray[Any], out: NDArray[Any]
    ) -> None:
        """Overwrite `out` (columns, at least rows) with each call's `code_values` (columns, 4)."""
        samples = np.ascontiguousarray(self.samples[rows])
        is_prefix = isinstance(rows, slice) and not rows.start and rows.step is None
        is_identity = is_prefix and self.layout.is_identity
        variants = self.variants[columns]
        genotypes.decode_genotypes(self.packed, variants, samples, is_identity, code_values, out)

    def select_rows(self, row_set: RowSet) -> PackedSource:
        samples = self._input_samples[row_set.indices]
        if np.array_equal(samples, self.samples):
            return self
        result = copy(self)
        result.samples = samples
        result.layout = SampleLayout(samples, self.packed.shape[1])
        result.shape = len(samples), self.shape[1]
        result.count_cache = np.full((self.shape[1], 4), -1)
        result.cache_indices = np.arange(self.shape[1])
        return result

    def select_columns(self, columns: Ints) -> PackedSource:
        result = copy(self)
        result.variants = self.variants[columns]
        result.is_swapped = self.is_swapped[columns]
        result.fill_values = self.fill_values[columns]
        result.cache_indices = self.cache_indices[columns]
        result.shape = self.shape[0], len(columns)
        return result

    def impute_missing(self, fill_values: Floats) -> PackedSource:
        result = copy(self)
        result.fill_values = fill_values
        return result
