"""The columns of one Arrow batch as arrays, and their checksums."""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from partialf.arrays import Floats, Ints
from partialf.kernels.checksum import hash_segments
from partialf.sources.dense import NAN_ONLY, DenseSource, MissingSpec
from partialf.sources.rows import ALL_ROWS

# The keys of one segment occupy 8 KB, so that they fit in the L1 cache.
_SEGMENT_WORDS = 2048


@cache
def _generate_hash_keys() -> NDArray[np.uint32]:
    keys = np.random.default_rng(0).integers(2**32, size=_SEGMENT_WORDS)
    return (keys | 1).astype(np.uint32)


def compute_array_checksum(values: NDArray[Any]) -> int:
    """Return a non-negative checksum of the contiguous float32 or float64 vector `values`."""
    words = values.view(np.uint32)
    words.flags.writeable = False  # This avoids a second signature for writable arrays.
    hashes = np.empty(-(-len(words) // _SEGMENT_WORDS), np.uint64)
    hash_segments(words, _generate_hash_keys(), hashes)
    return zlib.crc32(hashes)


def _compute_text_checksum(column: Any) -> int:
    """Return a checksum of the values of `column`, independent of its chunks and dictionary."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    array = column.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    texts = array.cast(pa.large_string())
    lengths = pc.binary_length(texts).fill_null(-1).to_numpy()
    # Concatenation copies the characters to the start of a new buffer.
    characters = pa.concat_arrays([texts.fill_null("")]).buffers()[2] or b""
    return zlib.crc32(characters[: int(lengths.clip(0).sum())], zlib.crc32(lengths))


def _convert_to_floats(column: Any) -> NDArray[Any]:
    """Return a numeric `column` as float32 or float64 with NaN for null, as a view if possible."""
    if not (pa.types.is_float64(column.type) or pa.types.is_float32(column.type)):
        column = column.cast(pa.float64(), safe=False)
    return np.ascontiguousarray(column.to_numpy())


class Batch:
    """Consecutive rows of a lazy table. The pyarrow `table` has its columns at `positions`.

    `is_numeric` has one flag for each of `positions`.
    """

    def __init__(self, table: Any, positions: Sequence[int], is_numeric: Sequence[bool]) -> None:
        self.row_count = len(table)
        self.columns = dict(zip(positions, table.columns, strict=True))
        self.values = {
            position: _convert_to_floats(self.columns[position])
            for position, has_numbers in zip(positions, is_numeric, strict=True)
            if has_numbers
        }

    def compute_checksums(self) -> Ints:
        """Return the non-negative checksum of each column."""
        checksums = [
            compute_array_checksum(self.values[position])
            if position in self.values
            else _compute_text_checksum(column)
            for position, column in self.columns.items()
        ]
        return np.array(checksums, np.int64)

    def create_source(
        self, positions: Ints, rows: Ints | None, missing: MissingSpec = NAN_ONLY
    ) -> DenseSource:
        """Return a view of the `rows` (None for all) of the numeric columns at `positions`."""
        arrays = [self.values[position] for position in positions.tolist()]
        dtype = np.result_type(*{array.dtype for array in arrays})
        blocks = [array.astype(dtype, copy=False)[:, None] for array in arrays]
        return DenseSource(blocks, None, missing, rows)

    def read_values(self, positions: Ints, rows: Ints | None) -> Floats:
        """Return a float64 copy (columns, rows) of the numeric columns at `positions`."""
        index = ALL_ROWS if rows is None else rows
        return np.array([self.values[j][index] for j in positions.tolist()], np.float64)
