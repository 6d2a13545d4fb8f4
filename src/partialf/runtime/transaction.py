"""Copies of a kernel's arguments, whose changes are either committed or discarded.

Kernels overwrite their arguments, so an interpreted call can be abandoned only if it ran on copies.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

_MAX_COPIED_BYTES = 2**25


class _Region(NamedTuple):
    """A range of memory that starts at `address`, as three byte arrays of equal length."""

    address: int
    original: NDArray[np.uint8]
    snapshot: NDArray[np.uint8]
    working_copy: NDArray[np.uint8]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each non-tuple in the nested tuples `value`, preserving their types."""
    if not isinstance(value, tuple):
        return function(value)
    items = (map_leaves(function, item) for item in value)
    return tuple.__new__(type(value), items)


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield each non-tuple in the nested tuples `value`."""
    if isinstance(value, tuple):
        for item in value:
            yield from iterate_leaves(item)
    else:
        yield value


def _merge_byte_ranges(arrays: list[NDArray[Any]]) -> list[tuple[int, int]]:
    """Return the disjoint, ascending (start, stop) address ranges that cover `arrays`."""
    ranges: list[tuple[int, int]] = []
    for start, stop in sorted(map(byte_bounds, arrays)):
        if ranges and start < ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(stop, ranges[-1][1])
        else:
            ranges.append((start, stop))
    return ranges


def _copy_region(start: int, stop: int) -> _Region:
    memory = (ctypes.c_char * (stop - start)).from_address(start)
    original = np.frombuffer(memoryview(memory), np.uint8)
    snapshot = original.copy()
    return _Region(start, original, snapshot, snapshot.copy())


class Transaction:
    """Stores `arguments`, a copy of `original_arguments` that preserves the aliasing of views.

    The caller must keep `original_arguments` alive until `commit_changes` has returned.
    """

    def __init__(self, original_arguments: tuple[Any, ...]) -> None:
        leaves = iterate_leaves(original_arguments)
        ranges = _merge_byte_ranges(
            [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.size]
        )
        if (byte_count := sum(stop - start for start, stop in ranges)) > _MAX_COPIED_BYTES:
            raise MemoryError(
                f"arguments must occupy at most {_MAX_COPIED_BYTES} bytes; got {byte_count}"
            )
        self._regions = [_copy_region(start, stop) for start, stop in ranges]
        self._record_pairs: list[tuple[np.void, np.void]] = []
        self.arguments = map_leaves(self._copy_leaf, original_arguments)

    def _copy_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, float):
            # As in compiled code, dividing a NumPy float by zero raises no exception.
            return np.float64(leaf)
        if isinstance(leaf, np.void):
            record = np.array([leaf])[0]
            self._record_pairs.append((leaf, record))
            return record
        if not (isinstance(leaf, np.ndarray) and leaf.size):
            return leaf
        address = leaf.ctypes.data
        region = self._regions[bisect_right(self._regions, address, key=lambda r: r.address) - 1]
        offset = address - region.address
        view = np.ndarray(leaf.shape, leaf.dtype, region.working_copy, offset, leaf.strides)
        view.flags.writeable = leaf.flags.writeable
        return view

    def commit_changes(self) -> None:
        """Write the modified bytes to the originals. Other threads may own the remaining bytes."""
        for _, original, snapshot, working_copy in self._regions:
            np.copyto(original, working_copy, where=working_copy != snapshot)
        for original_record, record in self._record_pairs:
            for name in record.dtype.names or ():
                original_record[name] = record[name]
