"""Zero-copy access to a dense X by memory address, and arithmetic on 4-tuples.

Element (i, j) is at the byte address ``column_addresses[j] + row_offsets[i]``; both arrays are
int64. This scheme supports C order, Fortran order, strided views, row subsets and tables with a
separate array per column. `dtype_template` is any array with the dtype of X. No function here
overwrites an argument.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.runtime.jit import helper

type Float4 = tuple[float, float, float, float]


def view_elements(address: int, element_count: int, dtype_template: NDArray[Any]) -> NDArray[Any]:
    """Return a view of `element_count` contiguous elements that start at `address`.

    In compiled code the result is a raw pointer, which supports only indexing.
    """
    buffer = (ctypes.c_char * (element_count * dtype_template.itemsize)).from_address(int(address))
    return np.frombuffer(memoryview(buffer), dtype_template.dtype)


@intrinsic
def _cast_to_pointer(_: Any, address: Any, dtype_template: Any) -> Any:
    """Cast an integer `address` to a pointer to the dtype of `dtype_template`."""
    pointer_type = numba.types.CPointer(dtype_template.dtype)

    def emit_instructions(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(address, dtype_template), emit_instructions


@overload(view_elements)
def _overload_view_elements(address, element_count, dtype_template):  # type: ignore[no-untyped-def]
    """Return the compiled implementation of `view_elements`."""
    return lambda address, element_count, dtype_template: _cast_to_pointer(address, dtype_template)


@helper
def load_four_values(values: Floats, start: int, stop: int) -> Float4:
    """Return ``values[start : start + 4]`` (float64), with zeros at indices from `stop` on."""
    return (
        values[start] if start < stop else 0.0,
        values[start + 1] if start + 1 < stop else 0.0,
        values[start + 2] if start + 2 < stop else 0.0,
        values[start + 3] if start + 3 < stop else 0.0,
    )


@helper
def load_eight_values(values: Floats, start: int, stop: int) -> tuple[float, ...]:
    """Return ``values[start : start + 8]`` (float64), with zeros at indices from `stop` on."""
    return load_four_values(values, start, stop) + load_four_values(values, start + 4, stop)


@helper
def add_scaled_tuple(total: Float4, factor: float, x: Float4) -> Float4:
    """Return ``total + factor * x``, elementwise."""
    return (
        total[0] + factor * x[0],
        total[1] + factor * x[1],
        total[2] + factor * x[2],
        total[3] + factor * x[3],
    )


@helper
def multiply_tuples(a: Float4, b: Float4) -> Float4:
    """Return ``a * b``, elementwise."""
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


@helper
def view_four_vectors(
    base_address: int,
    offsets: Ints,
    start: int,
    last_index: int,
    element_count: int,
    dtype_template: NDArray[Any],
) -> tuple[NDArray[Any], ...]:
    """Return views of four contiguous rows or columns, each of `element_count` elements.

    View k starts at ``base_address + offsets[min(start + k, last_index)]``.
    """
    return (
        view_elements(
            base_address + offsets[min(start, last_index)], element_count, dtype_template
        ),
        view_elements(
            base_address + offsets[min(start + 1, last_index)], element_count, dtype_template
        ),
        view_elements(
            base_address + offsets[min(start + 2, last_index)], element_count, dtype_template
        ),
        view_elements(
            base_address + offsets[min(start + 3, last_index)], element_count, dtype_template
        ),
    )
