"""Array type aliases, and small array functions that all layers use."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Flags = NDArray[np.bool_]

NO_INDICES: Ints = np.empty(0, np.int64)

_CACHE_LINE_BYTES = 64


def allocate_aligned_zeros(length: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return zeros that start at a cache line, since a load across two lines is twice as slow."""
    byte_count = length * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype)


def to_index_array(indices: Iterable[int]) -> Ints:
    """Return `indices` as an int64 array."""
    return np.fromiter(indices, np.int64)


def is_consecutive(indices: Ints) -> bool:
    """Return whether `indices` is a non-empty ascending range with step 1."""
    return len(indices) > 0 and not np.count_nonzero(np.diff(indices) != 1)


def find_distinct_indices(indices: Ints) -> Ints:
    """Return ``np.unique(indices)`` without sorting, in time linear in the largest index."""
    return np.bincount(indices).nonzero()[0]


def pad_matrix(matrix: Floats, row_count: int, column_count: int) -> Floats:
    """Return a copy of `matrix`, padded with zeros to (row_count, column_count)."""
    padded_matrix = np.zeros((row_count, column_count))
    padded_matrix[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded_matrix


def split_groups(widths: Ints, batch_width: int) -> list[Ints]:
    """Return the indices of groups of these `widths`, in batches of about `batch_width` columns.

    A wider group forms its own batch.
    """
    if not len(widths):
        return []
    starts = widths.cumsum() - widths
    is_boundary = (np.diff(starts // batch_width) > 0) | (widths[1:] >= batch_width)
    return np.split(np.arange(len(widths)), is_boundary.nonzero()[0] + 1)


def concatenate_fields(records: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Concatenate each field of `records`, which are tuples of arrays, along its last axis."""
    return [np.concatenate(arrays, axis=-1) for arrays in zip(*records, strict=True)]
