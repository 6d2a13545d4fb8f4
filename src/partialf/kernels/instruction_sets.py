"""The uint8 × int8 → int32 micro-kernel, and its form for each instruction set.

The micro-kernel holds `TILE_COLUMNS` × 2 SIMD registers of sums. A *step* broadcasts four rows of
each column, and multiplies them by the same four rows of the vectors of one *panel*. Integer sums
are exact, so every instruction set returns the same result.

An instruction set is an empty named tuple. Kernels take it as an argument, so that its type selects
the instructions at compile time.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable
from numpy.typing import NDArray

from partialf.kernels.intrinsics import call_intrinsic
from partialf.runtime.numba_internals import get_cpu_features

TILE_COLUMNS = 6
STEP_ROWS = 4
MAX_LIMB = 127
"""The largest magnitude of an int8 operand."""
MAX_CODE = 128
"""The largest uint8 operand. Above it, a sum of two products would saturate int16."""

_PANEL_REGISTERS = 2
_INT8, _INT32, _INT64 = map(ir.IntType, (8, 32, 64))


class InstructionSet(Protocol):
    """The instructions of one step. Its operands have `STEP_ROWS` bytes per int32 lane."""

    @property
    def lane_count(self) -> int:
        """The number of int32 lanes in a SIMD register."""

    @property
    def sum_bits(self) -> int:
        """The width of the sums in registers: 32, or 16 if each lane holds two sums."""

    def emit_step(self, builder: Any, sums: Any, codes: Any, limbs: Any) -> Any:
        """Emit `sums` plus the products of the uint8 `codes` with the int8 `limbs`."""

    def emit_widening(self, builder: Any, sums: Any) -> Any:
        """Emit the int32 total of each lane of `sums`."""


class Avx512Vnni(NamedTuple):
    """One ``vpdpbusd`` instruction per step."""

    @property
    def lane_count(self) -> int:
        return 16

    @property
    def sum_bits(self) -> int:
        return 32

    def emit_step(self, builder: Any, sums: Any, codes: Any, limbs: Any) -> Any:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return call_intrinsic(builder, name, sums.type, sums, codes, limbs)

    def emit_widening(self, builder: Any, sums: Any) -> Any:
        return sums


class Avx2(NamedTuple):
    """``vpmaddubsw`` with int16 sums, which the caller must widen before they overflow."""

    @property
    def lane_count(self) -> int:
        return 8

    @property
    def sum_bits(self) -> int:
        return 16

    def emit_step(self, builder: Any, sums: Any, codes: Any, limbs: Any) -> Any:
        products = call_intrinsic(builder, "llvm.x86.avx2.pmadd.ub.sw", sums.type, codes, limbs)
        return builder.add(sums, products)

    def emit_widening(self, builder: Any, sums: Any) -> Any:
        lane_type, ones = ir.VectorType(_INT32, self.lane_count), sums.type([1] * sums.type.count)
        return call_intrinsic(builder, "llvm.x86.avx2.pmadd.wd", lane_type, sums, ones)


class Portable(NamedTuple):
    """The int16 sums of `Avx2` from generic vector operations, which any processor has."""

    @property
    def lane_count(self) -> int:
        return 4

    @property
    def sum_bits(self) -> int:
        return 16

    def emit_step(self, builder: Any, sums: Any, codes: Any, limbs: Any) -> Any:
        code_halves = _emit_halves(builder, builder.bitcast(codes, sums.type), builder.lshr)
        limb_halves = _emit_halves(builder, builder.bitcast(limbs, sums.type), builder.ashr)
        return reduce(builder.add, map(builder.mul, code_halves, limb_halves, strict=True), sums)

    def emit_widening(self, builder: Any, sums: Any) -> Any:
        lanes = builder.bitcast(sums, ir.VectorType(_INT32, self.lane_count))
        return builder.add(*_emit_halves(builder, lanes, builder.ashr))


def list_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that Numba's target CPU supports, from fastest to slowest."""
    features = set(get_cpu_features().split(","))
    requirements: list[tuple[InstructionSet, set[str]]] = [
        (Avx512Vnni(), {"+avx512vnni", "+avx512bw"}),
        (Avx2(), {"+avx2"}),
        (Portable(), set()),
    ]
    return [instruction_set for instruction_set, flags in requirements if flags <= features]


def get_panel_width(instruction_set: InstructionSet) -> int:
    """Return the number of vectors in a panel."""
    return _PANEL_REGISTERS * instruction_set.lane_count


def get_max_steps(instruction_set: InstructionSet, max_product: int) -> int:
    """Return how many steps cannot overflow a register, if no product exceeds `max_product`."""
    products_per_sum = STEP_ROWS * instruction_set.sum_bits // 32
    return ((1 << instruction_set.sum_bits - 1) - 1) // (products_per_sum * max(max_product, 1))


def add_tile_products(
    instruction_set: InstructionSet,
    codes: NDArray[np.uint8],
    panel: NDArray[np.int8],
    steps: tuple[int, int],
    out: NDArray[np.int32],
    first_column: int,
    first_vector: int,
) -> None:
    """Add the products over the nonempty range `steps` to one tile of `out` (columns, vectors).

    `codes` is (columns, 4 × all steps), and `panel` is (all steps, panel width, 4). The tile has
    `TILE_COLUMNS` columns from `first_column`, and the panel's vectors from `first_vector`. All
    arrays are in C order. The Python body defines the result, and runs when the JIT is disabled.
    """
    columns, (start, stop) = slice(first_column, first_column + TILE_COLUMNS), steps
    tile = codes[columns, STEP_ROWS * start : STEP_ROWS * stop].astype(np.int32)
    limbs = panel[start:stop].transpose(0, 2, 1).reshape(-1, panel.shape[1])
    out[columns, first_vector : first_vector + panel.shape[1]] += tile @ limbs


def _emit_halves(builder: Any, vector: Any, shift_right: Any) -> tuple[Any, Any]:
    """Emit the low and high half of each lane of `vector`, extended by `shift_right`."""
    half_width = vector.type([vector.type.element.width // 2] * vector.type.count)
    return shift_right(builder.shl(vector, half_width), half_width), shift_right(vector, half_width)


def emit_accumulation_loop(
    builder: Any,
    instruction_set: InstructionSet,
    bounds: Any,
    emit_iteration: Callable[[Any, list[Any]], list[Any]],
    output_addresses: list[Any],
) -> None:
    """Emit a loop over the nonempty range `bounds`, with one register of sums per output address.

    `emit_iteration` maps the loop index and the sums to the updated sums. After the loop, the sums
    are widened and added to the int32 vectors at `output_addresses`.
    """
    sum_bits = instruction_set.sum_bits
    sum_type = ir.VectorType(ir.IntType(sum_bits), 32 * instruction_set.lane_count // sum_bits)
    start, stop = (builder.extract_value(bounds, index) for index in (0, 1))
    entry_block = builder.block
    loop_block, exit_block = map(builder.append_basic_block, ("accumulate", "widen"))
    builder.branch(loop_block)

    builder.position_at_end(loop_block)
    index = builder.phi(_INT64)
    initial_sums = [builder.phi(sum_type) for _ in output_addresses]
    sums = emit_iteration(index, list(initial_sums))
    next_index = builder.add(index, _INT64(1))
    index.add_incoming(start, entry_block)
    index.add_incoming(next_index, loop_block)
    for initial_sum, total in zip(initial_sums, sums, strict=True):
        initial_sum.add_incoming(sum_type(None), entry_block)
        initial_sum.add_incoming(total, loop_block)
    builder.cbranch(builder.icmp_signed("<", next_index, stop), loop_block, exit_block)

    builder.position_at_end(exit_block)
    for address, total in zip(output_addresses, sums, strict=True):
        widened = instruction_set.emit_widening(builder, total)
        builder.store(builder.add(builder.load(address, align=4), widened), address, align=4)


type_callable(add_tile_products)(
    lambda _: lambda instruction_set, codes, panel, steps, out, column, vector: types.none
)


@lower_builtin(add_tile_products, types.VarArg(types.Any))
def _lower_tile_products(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `add_tile_products`."""
    instruction_set = signature.args[0].instance_class()
    codes, panel, out = (
        context.make_array(signature.args[index])(context, builder, arguments[index])
        for index in (1, 2, 4)
    )
    first_column, first_vector = arguments[5:]
    lane_count = instruction_set.lane_count
    lane_type = ir.VectorType(_INT32, lane_count)
    byte_type = ir.VectorType(_INT8, STEP_ROWS * lane_count)

    def emit_row_address(array: Any, tile_column: int) -> Any:
        row_index = builder.add(first_column, _INT64(tile_column))
        offset = builder.mul(row_index, builder.extract_value(array.shape, 1))
        return builder.bitcast(builder.gep(array.data, [offset]), _INT32.as_pointer())

    def emit_register_address(address: Any, register: int, vector_type: Any) -> Any:
        return builder.gep(builder.bitcast(address, vector_type.as_pointer()), [_INT64(register)])

    def emit_step(step: Any, sums: list[Any]) -> list[Any]:
        step_bytes = _INT64(_PANEL_REGISTERS * byte_type.count)
        limb_address = builder.gep(panel.data, [builder.mul(step, step_bytes)])
        limbs = [
            builder.load(emit_register_address(limb_address, register, byte_type), align=1)
            for register in range(_PANEL_REGISTERS)
        ]
        for column in range(TILE_COLUMNS):
            four_codes = builder.load(builder.gep(emit_row_address(codes, column), [step]), align=1)
            lanes = builder.insert_element(lane_type(None), four_codes, _INT32(0))
            broadcast = builder.shuffle_vector(lanes, lanes, lane_type(None))
            for index, register_limbs in enumerate(limbs, _PANEL_REGISTERS * column):
                operands = builder.bitcast(broadcast, byte_type), register_limbs
                sums[index] = instruction_set.emit_step(builder, sums[index], *operands)
        return sums

    output_addresses = [
        emit_register_address(
            builder.gep(emit_row_address(out, column), [first_vector]), register, lane_type
        )
        for column, register in np.ndindex(TILE_COLUMNS, _PANEL_REGISTERS)
    ]
    emit_accumulation_loop(builder, instruction_set, arguments[3], emit_step, output_addresses)
    return context.get_dummy_value()
