"""Allele dosages, decoded on demand from a PLINK 2 .pgen file."""

import os
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.extras import import_optional
from partialf.kernels.dosages import convert_dosages
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import AccessCost, ColumnSource, count_rows
from partialf.sources.rows import ALL_ROWS, RowSet

_REFERENCE_ALLELE = 0


class PgenFile:
    """A thread-safe reader of the .pgen file at `path`.

    `allele_counts` contains the number of alleles of each variant, which the file does not store.
    """

    def __init__(self, path: Path, sample_count: int, allele_counts: Ints) -> None:
        self.path = path
        self.sample_count = sample_count
        self._allele_counts = allele_counts
        # A pgenlib reader has a buffer and a file offset, so that no two threads or forked
        # processes may share one. The key is the process id.
        self._idle_readers = {os.getpid(): [self._open_reader()]}

    def __reduce__(self) -> tuple[Any, ...]:
        return PgenFile, (self.path, self.sample_count, self._allele_counts)

    def _open_reader(self) -> Any:
        counts = self._allele_counts
        offsets = np.append(0, counts.cumsum()).astype(np.uintp) if counts.max() > 2 else None
        try:
            return import_optional("pgenlib", "pgen").PgenReader(
                os.fsencode(self.path), self.sample_count, len(counts), allele_idx_offsets=offsets
            )
        except RuntimeError as error:
            raise self._build_read_error(error) from error

    def _build_read_error(self, error: RuntimeError) -> ValueError:
        return ValueError(
            f"{self.path} must be a .pgen file with the {len(self._allele_counts):,} variants of "
            f"its .pvar and the {self.sample_count:,} samples of its .psam; got the pgenlib error "
            f"{error}. Check that no file is truncated and that all three belong to one fileset."
        )

    def read_reference_dosages(self, variants: Ints) -> NDArray[np.float32]:
        """Return the exact float32 dosages (variants, samples), with −9 for missing values."""
        dosages = np.empty((len(variants), self.sample_count), np.float32)
        idle_readers = self._idle_readers.setdefault(os.getpid(), [])
        try:
            reader = idle_readers.pop()
        except IndexError:
            reader = self._open_reader()
        try:
            reader.read_dosages_list(variants.astype(np.uint32), dosages, _REFERENCE_ALLELE)
        except RuntimeError as error:
            raise self._build_read_error(error) from error
        idle_readers.append(reader)
        return dosages


class PgenSource(ColumnSource):
    """The non-reference dosages of the `variants` of `file`, with an input row per `samples` entry.

    `samples` are indices into the file and may repeat. Variants marked in `is_swapped` count their
    reference allele.
    """

    # A tile must have enough columns to amortise loading the vectors of a pass into cache.
    cost = AccessCost(reads_whole_columns=True, min_batch_width=48)

    def __init__(self, file: PgenFile, variants: Ints, samples: Ints, is_swapped: Flags) -> None:
        self._file = file
        self._variants = variants
        self._input_samples = samples
        self._is_swapped = is_swapped
        self.fill_values = np.full(len(variants), np.nan)
        self._set_samples(samples)

    def _set_samples(self, samples: Ints) -> None:
        self._samples = samples
        self._has_all_samples = np.array_equal(samples, np.arange(self._file.sample_count))
        self.shape = len(samples), len(self._variants)
        # Reading a column caches its observed sums. Column selections share the cache.
        self._sum_cache = np.full((len(self._variants), 2), np.nan)
        self._cache_indices = np.arange(len(self._variants))

    def get_cached_sums(self) -> Floats:
        """Return the sums and counts (2, columns) of observed dosages, NaN for unread columns."""
        return self._sum_cache[self._cache_indices].T

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        reads_all_rows = isinstance(rows, slice) and rows == ALL_ROWS
        values = np.empty((len(columns), count_rows(rows, self.shape[0])))
        sums = np.empty((len(columns), 2))
        samples = None
        if not (reads_all_rows and self._has_all_samples):
            samples = np.ascontiguousarray(self._samples[rows])
        tile_width = max(get_block_sizes().tile_elements // self._file.sample_count, 1)
        for tile in split_range(len(columns), tile_width):
            dosages = self._file.read_reference_dosages(self._variants[columns[tile]])
            coding = self._is_swapped[columns[tile]], self.fill_values[columns[tile]]
            convert_dosages(dosages, samples, *coding, values[tile], sums[tile])
        if reads_all_rows:
            self._sum_cache[self._cache_indices[columns]] = sums
        return values

    def select_rows(self, row_set: RowSet) -> PgenSource:
        samples = self._input_samples[row_set.indices]
        if np.array_equal(samples, self._samples):
            return self
        result = copy(self)
        result._set_samples(samples)
        return result

    def select_columns(self, columns: Ints) -> PgenSource:
        result = copy(self)
        result._variants = self._variants[columns]
        result._is_swapped = self._is_swapped[columns]
        result.fill_values = self.fill_values[columns]
        result._cache_indices = self._cache_indices[columns]
        result.shape = self.shape[0], len(columns)
        return result

    def impute_missing(self, fill_values: Floats) -> PgenSource:
        result = copy(self)
        result.fill_values = fill_values
        return result
