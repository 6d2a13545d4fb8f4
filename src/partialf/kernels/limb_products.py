"""The product of packed genotypes with one vector, which is split into int8 limbs.

The lanes of a register span the rows, so one vector fills them. A *block* is one register of
packed bytes. `limb_blocks` is int8 of shape (blocks, 4, LIMB_COUNT, register bytes) in C order.
Its element [b, s, limb, i] belongs to sample s of byte i of block b, and is zero beyond the last
sample. `kernels.genotypes` describes `packed`, `variants` and the digit kinds.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable
from numpy.typing import NDArray

from partialf.arrays import Ints
from partialf.kernels.genotypes import COUNT_FIRST_ALLELE, COUNT_MISSING, Bytes
from partialf.kernels.instruction_sets import InstructionSet, emit_accumulation_loop
from partialf.kernels.integer_products import Limbs
from partialf.kernels.simd import prefetch_vector
from partialf.runtime.jit import allocating_kernel

LIMB_COUNT = 7
"""Seven limbs have 55 bits and a sign, so they are as accurate as the vector's largest element."""

# The limbs of this many bytes stay in L1 cache while a group of variants is multiplied by them.
_CHUNK_BYTES = 512
_GROUP_VARIANTS = 16
_CACHE_LINE_BYTES = 64
_DIGITS_BY_KIND = np.array([[2, 0, 1, 0], [0, 0, 1, 2], [0, 1, 0, 0]], np.int32)


def add_block_products(
    instruction_set: InstructionSet,
    variant_bytes: Bytes,
    digit_kind: int,
    limb_blocks: Limbs,
    blocks: tuple[int, int],
    out: NDArray[np.int32],
) -> None:
    """Add the products over the nonempty range `blocks` to `out` (LIMB_COUNT, lanes).

    The Python body defines the result, and runs when the JIT is disabled.
    """
    (start, stop), block_bytes = blocks, limb_blocks.shape[3]
    calls = variant_bytes[start * block_bytes : stop * block_bytes].reshape(-1, 1, 1, block_bytes)
    digits = _DIGITS_BY_KIND[digit_kind, calls >> np.arange(0, 8, 2)[:, None, None] & 3]
    products = (digits * limb_blocks[start:stop]).sum(axis=(0, 1))
    out += products.reshape(LIMB_COUNT, -1, 4).sum(axis=2, dtype=np.int32)


def _emit_digits(builder: Any, calls: Any, digit_kind: Any) -> Any:
    """Emit the two-bit digits of the int32 vector `calls`, for the scalar `digit_kind`."""
    low_mask, one, zero = (calls.type([bits] * calls.type.count) for bits in (0x55555555, 1, 0))

    def emit_mask(kind: int) -> Any:
        is_selected = builder.icmp_signed("==", digit_kind, digit_kind.type(kind))
        return builder.select(is_selected, low_mask, zero)

    inversion, missing_mask = emit_mask(COUNT_FIRST_ALLELE), emit_mask(COUNT_MISSING)
    # Digit 1 is code 2, or code 1 for COUNT_MISSING. Digit 2 is code 3, or code 0 if inverted.
    high_bits = builder.lshr(calls, one)
    is_unequal = builder.xor(calls, high_bits)
    ones = builder.and_(builder.and_(is_unequal, low_mask), builder.xor(high_bits, missing_mask))
    is_homozygous = builder.and_(builder.not_(is_unequal), builder.xor(low_mask, missing_mask))
    twos = builder.and_(is_homozygous, builder.xor(high_bits, inversion))
    return builder.or_(ones, builder.add(twos, twos))


type_callable(add_block_products)(
    lambda _: (
        lambda instruction_set, variant_bytes, digit_kind, limb_blocks, blocks, out: types.none
    )
)


@lower_builtin(add_block_products, types.VarArg(types.Any))
def _lower_block_products(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `add_block_products`."""
    instruction_set = signature.args[0].instance_class()
    lane_count = instruction_set.lane_count
    lane_type = ir.VectorType(ir.IntType(32), lane_count)
    byte_type = ir.VectorType(ir.IntType(8), 4 * lane_count)

    def emit_pointer(argument_index: int, vector_type: Any) -> Any:
        array_type, array = signature.args[argument_index], arguments[argument_index]
        address = context.make_array(array_type)(context, builder, array).data
        return builder.bitcast(address, vector_type.as_pointer())

    call_blocks, limbs = emit_pointer(1, lane_type), emit_pointer(3, byte_type)

    def emit_block(block: Any, sums: list[Any]) -> list[Any]:
        calls = builder.load(builder.gep(call_blocks, [block]), align=1)
        digits = _emit_digits(builder, calls, arguments[2])
        block_limbs = builder.gep(limbs, [builder.mul(block, block.type(4 * LIMB_COUNT))])
        for sample in range(4):
            shifted_digits = builder.lshr(digits, lane_type([2 * sample] * lane_count))
            codes = builder.and_(shifted_digits, lane_type([0x03030303] * lane_count))
            for limb in range(LIMB_COUNT):
                address = builder.gep(block_limbs, [block.type(sample * LIMB_COUNT + limb)])
                operands = builder.bitcast(codes, byte_type), builder.load(address, align=1)
                sums[limb] = instruction_set.emit_step(builder, sums[limb], *operands)
        return sums

    out = emit_pointer(5, lane_type)
    addresses = [builder.gep(out, [ir.IntType(64)(limb)]) for limb in range(LIMB_COUNT)]
    emit_accumulation_loop(builder, instruction_set, arguments[4], emit_block, addresses)
    return context.get_dummy_value()


@allocating_kernel
def multiply_limbs(
    instruction_set: InstructionSet,
    packed: Bytes,
    variants: Ints,
    digit_kinds: Ints,
    limb_blocks: Limbs,
    max_steps: int,
    out: Ints,
) -> None:
    """Overwrite `out` (variants, LIMB_COUNT) with the exact products of the digits and each limb.

    `max_steps` comes from `get_max_steps`. The caller must ensure that the sums fit in int32.
    """
    block_count, _, _, block_bytes = limb_blocks.shape
    chunk_blocks = min(_CHUNK_BYTES // block_bytes, max_steps // 4)
    complete_count = min(block_count, packed.shape[1] // block_bytes)
    sums = np.empty((_GROUP_VARIANTS, LIMB_COUNT, block_bytes // 4), np.int32)
    flat_sums, last_bytes = sums.reshape(-1), np.zeros(block_bytes, np.uint8)
    last_limbs = limb_blocks[complete_count:]
    for first in range(0, len(variants), _GROUP_VARIANTS):
        group_size = min(_GROUP_VARIANTS, len(variants) - first)
        for index in range(len(flat_sums)):
            flat_sums[index] = 0
        for start in range(0, complete_count, chunk_blocks):
            blocks = start, min(start + chunk_blocks, complete_count)
            for j in range(group_size):
                variant_bytes, kind = packed[variants[first + j]], digit_kinds[first + j]
                for offset in range(0, _CHUNK_BYTES, _CACHE_LINE_BYTES):
                    prefetch_vector(variant_bytes, blocks[1] * block_bytes + offset)
                add_block_products(
                    instruction_set, variant_bytes, kind, limb_blocks, blocks, sums[j]
                )
        for j in range(group_size):
            if len(last_limbs):  # A full register would read beyond the end of the file.
                tail = packed[variants[first + j]][complete_count * block_bytes :]
                for index in range(len(tail)):
                    last_bytes[index] = tail[index]
                kind = digit_kinds[first + j]
                add_block_products(instruction_set, last_bytes, kind, last_limbs, (0, 1), sums[j])
            for limb in range(LIMB_COUNT):
                total = 0
                for lane in range(sums.shape[2]):
                    total += sums[j, limb, lane]
                out[first + j, limb] = total
