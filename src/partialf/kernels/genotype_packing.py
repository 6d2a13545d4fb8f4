"""Conversion of dense allele counts to the two-bit codes that `kernels.genotypes` describes.

X is addressed as in `kernels.addressing`, and `constants` comes from `create_constants`. `out` is
uint8 of shape (columns, 8 × words) in C order. The kernels overwrite `out`, and return False as
soon as an element is not 0, 1, 2 or missing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Ints
from partialf.kernels.addressing import view_elements, view_four_vectors
from partialf.kernels.genotypes import Bytes
from partialf.runtime.jit import allocating_kernel, helper

_INVALID_CODE = 4


def create_constants(dtype: np.dtype[Any], missing_value: float) -> NDArray[Any]:
    """Return the codes of 0, 1, 2, a missing call and any other value, and then `missing_value`.

    NaN is always missing. The constants have the `dtype` of X, so that the kernels select a code at
    that width and narrow it once.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        constants = np.array([3, 2, 0, 1, _INVALID_CODE, missing_value]).astype(dtype)
    if float(constants[-1]) != missing_value:
        constants[-1] = 0  # No element equals `missing_value`, and the code of 0 takes precedence.
    return constants


@helper
def _load_constants(constants: NDArray[Any]) -> tuple[Any, ...]:
    """Return `constants` as a tuple, which stays in registers."""
    return constants[0], constants[1], constants[2], constants[3], constants[4], constants[5]


@helper
def _encode_call(value: Any, constants: tuple[Any, ...]) -> Any:
    """Return the uint8 code of the allele count `value`, or `_INVALID_CODE`."""
    zero_code, one_code, two_code, missing_code, invalid_code, missing_value = constants
    code = missing_code if (value == missing_value) | (value != value) else invalid_code
    code = two_code if value == 2 else code
    code = one_code if value == 1 else code
    code = zero_code if value == 0 else code
    return np.uint8(np.int32(code))


@allocating_kernel
def pack_by_columns(
    column_addresses: Ints,
    row_offsets: Ints,
    is_contiguous: bool,
    constants: NDArray[Any],
    out: Bytes,
) -> bool:
    """Pack one column at a time. If `is_contiguous`, the rows are consecutive in memory."""
    row_count = len(row_offsets)
    code_groups = np.zeros(out.shape[1], np.uint32)
    codes = code_groups.view(np.uint8)
    scalars = _load_constants(constants)
    for j in range(len(column_addresses)):
        if is_contiguous:
            column = view_elements(column_addresses[j] + row_offsets[0], row_count, constants)
            for i in range(row_count):
                codes[i] = _encode_call(column[i], scalars)
        else:
            for i in range(row_count):
                element = view_elements(column_addresses[j] + row_offsets[i], 1, constants)
                codes[i] = _encode_call(element[0], scalars)
        variant_bytes = out[j]
        all_bits = np.uint32(0)
        for index in range(len(code_groups)):
            group = code_groups[index]
            all_bits = np.uint32(all_bits | group)
            variant_bytes[index] = (group | group >> 6 | group >> 12 | group >> 18) & 255
        if all_bits & (_INVALID_CODE * 0x01010101):
            return False
    return True


@allocating_kernel
def pack_by_rows(
    first_address: int, row_offsets: Ints, constants: NDArray[Any], out: Bytes
) -> bool:
    """Pack 32 rows at a time. The columns are consecutive in memory from `first_address`."""
    column_count, last_row = len(out), len(row_offsets) - 1
    out_words = out.view(np.uint64)
    word_bytes = np.empty((8, column_count), np.uint8)
    words = np.empty(column_count, np.uint64)
    scalars = _load_constants(constants)
    for word_index in range(out_words.shape[1]):
        all_bits = np.uint8(0)
        for byte_index in range(8):
            first_row = 32 * word_index + 4 * byte_index
            rows = view_four_vectors(
                first_address, row_offsets, first_row, last_row, column_count, constants
            )
            row_bytes = word_bytes[byte_index]
            for j in range(column_count):
                a, b = _encode_call(rows[0][j], scalars), _encode_call(rows[1][j], scalars)
                c, d = _encode_call(rows[2][j], scalars), _encode_call(rows[3][j], scalars)
                all_bits = np.uint8(all_bits | a | b | c | d)
                row_bytes[j] = np.uint8(a | b << 2 | c << 4 | d << 6)
        if all_bits & _INVALID_CODE:
            return False
        for j in range(column_count):
            word = np.uint64(0)
            for byte_index in range(8):
                word |= np.uint64(word_bytes[byte_index, j]) << np.uint64(8 * byte_index)
            words[j] = word
        for j in range(column_count):
            out_words[j, word_index] = words[j]
    return True
