"""The columns of a wide polars or pyarrow table, located through the Arrow C stream interface.

Creating one NumPy view per column, or copying the table, takes longer than a pass over its values.
The interface exposes the addresses of all columns without any Python object per column.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Ints
from partialf.sources.dense import DenseSource, MissingSpec

# The indices of the 8-byte fields of the structs ArrowArray and ArrowArrayStream on 64-bit systems.
_LENGTH, _NULL_COUNT, _OFFSET, _BUFFERS, _CHILDREN, _RELEASE = 0, 1, 2, 5, 6, 8
_ARRAY_FIELD_COUNT = 10
_GET_NEXT = 1
_WORD_SIZE = 8

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_GetNextFunction = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_ReleaseFunction = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _MemoryRegion:
    """Read-only memory at `address`, for `np.asarray`. The array keeps `owner` alive."""

    def __init__(self, address: int, length: int, dtype: np.dtype[Any], owner: Any = None) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (length,),
            "typestr": dtype.str,
            "version": 3,
        }


def _load_fields(struct_addresses: Ints, field: int) -> Ints:
    """Return the 8-byte `field` of the struct at each of `struct_addresses`."""
    start = int(struct_addresses.min())
    indices = (struct_addresses - start) // _WORD_SIZE + field
    # The region spans the gaps between the structs, but only the structs are accessed.
    return np.asarray(_MemoryRegion(start, int(indices.max()) + 1, np.dtype(np.int64)))[indices]


def _release_array(fields: Any) -> None:
    if fields[_RELEASE]:
        _ReleaseFunction(fields[_RELEASE])(fields)


class _ExportedBatch:
    """The first record batch of `table`, whose buffers are valid while this object exists."""

    def __init__(self, table: Any) -> None:
        self.fields = (ctypes.c_int64 * _ARRAY_FIELD_COUNT)()
        capsule = table.__arrow_c_stream__()
        stream = _get_capsule_pointer(capsule, b"arrow_array_stream")
        get_next = ctypes.c_int64.from_address(stream + _GET_NEXT * _WORD_SIZE).value
        if error_code := _GetNextFunction(get_next)(stream, self.fields):
            raise OSError(error_code, "Cannot export the table through the Arrow C interface.")
        weakref.finalize(self, _release_array, self.fields).atexit = False


class _ColumnViews(Sequence[NDArray[Any]]):
    """The columns of `batch` at `addresses` as arrays (rows, 1), which are created on demand."""

    def __init__(self, batch: _ExportedBatch, addresses: Ints, dtype: np.dtype[Any]) -> None:
        self._batch = batch
        self.addresses = addresses
        self._dtype = dtype

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, index: Any) -> Any:
        address, row_count = self.addresses.item(index), self._batch.fields[_LENGTH]
        return np.asarray(_MemoryRegion(address, row_count, self._dtype, self._batch))[:, None]


class ArrowBufferSource(DenseSource):
    """The `columns` of an exported table, read in place."""

    def __init__(self, columns: _ColumnViews, missing: MissingSpec) -> None:
        super().__init__([columns[0]], None, missing)
        self.blocks = columns  # type: ignore[assignment]
        self._addresses = columns.addresses
        self.shape = self.shape[0], len(columns)

    @classmethod
    def from_table(
        cls, table: Any, positions: Ints, dtype: np.dtype[Any], missing: MissingSpec
    ) -> ArrowBufferSource | None:
        """Return the columns of `table` at `positions`, which must all have the float `dtype`.

        Return None unless each column is one aligned buffer without nulls.
        """
        if ctypes.sizeof(ctypes.c_void_p) != _WORD_SIZE:
            return None
        batch = _ExportedBatch(table)
        if not batch.fields[_RELEASE] or batch.fields[_LENGTH] != len(table):
            return None
        arrays = _load_fields(batch.fields[_CHILDREN] + _WORD_SIZE * positions, 0)
        if _load_fields(arrays, _NULL_COUNT).any():
            return None
        offsets = _load_fields(arrays, _OFFSET) + batch.fields[_OFFSET]
        # The first buffer of an array is its validity bitmap, and the second has its values.
        addresses = _load_fields(_load_fields(arrays, _BUFFERS), 1) + offsets * dtype.itemsize
        if (addresses % dtype.itemsize).any():
            return None
        return cls(_ColumnViews(batch, addresses, dtype), missing)
