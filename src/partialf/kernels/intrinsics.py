"""Bit counts, unaligned loads and short vector sums, which Numba does not provide.

Each function's Python body defines its result, and runs when the JIT is disabled.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.runtime.numba_internals import declare_function

type LaneTemplate = tuple[int, ...]
"""Any tuple with one element per SIMD lane. Its length is a compile-time constant."""


def count_set_bits(word: Any) -> int:
    """Return the population count of the uint64 `word`."""
    return int(word).bit_count()


def count_trailing_zeros(word: Any) -> int:
    """Return the index of the lowest set bit of the uint64 `word`, or 64 if `word` is zero."""
    return (int(word) & -int(word)).bit_length() - 1 if word else 64


def load_word(data: NDArray[np.uint8], word_index: int) -> Any:
    """Return the little-endian uint64 at byte 8 × `word_index` of `data`, at any alignment."""
    return data[8 * word_index : 8 * word_index + 8].view("<u8")[0]


def sum_rows(
    out: Floats,
    out_row: int,
    initial: Floats,
    initial_row: int,
    table: Floats,
    table_rows: tuple[Any, ...],
    lane_template: LaneTemplate,
) -> None:
    """Overwrite ``out[out_row]`` with ``initial[initial_row]`` plus the `table_rows` of `table`.

    The arrays are float64 in C order, with ``len(lane_template)`` columns. Indices are int64.
    """
    out[out_row] = initial[initial_row] + table[list(table_rows)].sum(axis=0)


def call_intrinsic(builder: Any, intrinsic_name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic `intrinsic_name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(declare_function(builder.module, function_type, intrinsic_name), arguments)


type_callable(count_set_bits)(lambda _: lambda word: types.int64)
type_callable(count_trailing_zeros)(lambda _: lambda word: types.int64)
type_callable(load_word)(lambda _: lambda data, word_index: types.uint64)
type_callable(sum_rows)(
    lambda _: lambda out, out_row, initial, initial_row, table, table_rows, lanes: types.none
)


@lower_builtin(count_set_bits, types.uint64)
def _lower_set_bits(_: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `count_set_bits`."""
    return builder.ctpop(arguments[0])


@lower_builtin(count_trailing_zeros, types.uint64)
def _lower_trailing_zeros(_: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `count_trailing_zeros`."""
    return builder.cttz(arguments[0], ir.IntType(1)(0))


@lower_builtin(load_word, types.Array, types.Integer)
def _lower_load_word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `load_word`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    words = builder.bitcast(data, ir.IntType(64).as_pointer())
    return builder.load(builder.gep(words, [arguments[1]]), align=1)


@lower_builtin(sum_rows, types.VarArg(types.Any))
def _lower_sum_rows(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `sum_rows`."""
    lane_count = len(signature.args[6])
    vector_type = ir.VectorType(ir.DoubleType(), lane_count)

    def emit_row_address(argument_index: int, row: Any) -> Any:
        array_type = signature.args[argument_index]
        data = context.make_array(array_type)(context, builder, arguments[argument_index]).data
        address = builder.gep(data, [builder.mul(row, row.type(lane_count))])
        return builder.bitcast(address, vector_type.as_pointer())

    total = builder.load(emit_row_address(2, arguments[3]), align=8)
    for index in range(len(signature.args[5])):
        address = emit_row_address(4, builder.extract_value(arguments[5], index))
        total = builder.fadd(total, builder.load(address, align=8))
    builder.store(total, emit_row_address(0, arguments[1]), align=8)
    return context.get_dummy_value()
