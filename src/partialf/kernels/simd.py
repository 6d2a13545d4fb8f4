"""Float64 SIMD vectors that kernels hold in registers and use like arrays.

LLVM vectorises only innermost loops, so it cannot keep a block of accumulators in registers across
a loop over rows, as a fast matrix product requires. Vectors support addition, subtraction and
multiplication by a vector or a float. With the JIT disabled they are NumPy arrays of shape
(VECTOR_WIDTH,).
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.kernels.intrinsics import call_intrinsic
from partialf.runtime.numba_internals import allocate_stack_slot, get_cpu_features

VECTOR_WIDTH = 32 if "+avx512f" in get_cpu_features() else 8
"""Lanes per vector. Six vectors occupy three quarters of the SIMD registers."""


def load_vector(array: NDArray[Any], start: int, lane_count: int) -> Floats:
    """Load a float64 vector from the contiguous 1-D `array`, of any real dtype, at `start`.

    Lanes from `lane_count` on are zero.
    """
    vector = np.zeros(VECTOR_WIDTH)
    values = array[start : start + min(lane_count, VECTOR_WIDTH)]
    vector[: len(values)] = values
    return vector


def store_vector(array: Floats, start: int, lane_count: int, vector: Floats) -> None:
    """Overwrite the contiguous float64 `array` at `start` with up to `lane_count` lanes."""
    array[start : start + min(lane_count, VECTOR_WIDTH)] = vector[:lane_count]


def impute_vector(vector: Floats, missing_code: float, fill_values: Floats) -> Floats:
    """Return `vector` with NaN and `missing_code` lanes replaced from `fill_values`."""
    return np.where(np.isnan(vector) | (vector == missing_code), fill_values, vector)


def prefetch_vector(array: NDArray[Any], start: int) -> None:
    """Prefetch the vector at `start` into L2 cache. It may lie beyond the end of `array`."""


class _VectorType(types.Type):
    """The Numba type of a SIMD vector."""


_VECTOR_TYPE = _VectorType("vector")
_LLVM_VECTOR_TYPE = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)

register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_VECTOR_TYPE)
)
type_callable(load_vector)(lambda _: lambda line, start, count: _VECTOR_TYPE)
type_callable(store_vector)(lambda _: lambda line, start, count, vector: types.none)
type_callable(impute_vector)(lambda _: lambda vector, code, fill: _VECTOR_TYPE)
type_callable(prefetch_vector)(lambda _: lambda line, start: types.none)


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    """Emit a vector with `value` in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, VECTOR_WIDTH)(None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, VECTOR_WIDTH)(None))


def _emit_vector_address(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any
) -> Any:
    """Emit a vector pointer to element `start` of `array`, which is an array or a pointer."""
    if isinstance(array_type, types.Array):
        array = context.make_array(array_type)(context, builder, array).data
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), VECTOR_WIDTH)
    return builder.bitcast(builder.gep(array, [start]), vector_type.as_pointer())


def _emit_mask_branches(builder: Any, lane_count: Any) -> tuple[Any, Any]:
    """Return an if-else on ``lane_count >= VECTOR_WIDTH``, and the else branch's lane mask."""
    lane_indices = ir.VectorType(_INT64, VECTOR_WIDTH)(list(range(VECTOR_WIDTH)))
    mask = builder.icmp_signed("<", lane_indices, _broadcast_scalar(builder, lane_count))
    # Masked access is slow on most processors, so only the last vector of an array uses it.
    return builder.if_else(
        builder.icmp_signed(">=", lane_count, _INT64(VECTOR_WIDTH)), likely=True
    ), mask


@lower_builtin(load_vector, types.Any, types.Integer, types.Integer)
def _lower_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `load_vector`."""
    array_type = signature.args[0]
    array, start, lane_count = arguments
    address = _emit_vector_address(context, builder, array_type, array, start)
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), VECTOR_WIDTH)
    result_slot = allocate_stack_slot(builder, vector_type)
    branches, mask = _emit_mask_branches(builder, lane_count)
    with branches as (full_branch, masked_branch):
        with full_branch:
            builder.store(builder.load(address, align=1), result_slot)
        with masked_branch:
            intrinsic_name = (
                f"llvm.masked.load.v{VECTOR_WIDTH}{vector_type.element.intrinsic_name}.p0"
            )
            masked_values = call_intrinsic(
                builder, intrinsic_name, vector_type, address, _INT32(1), mask, vector_type(None)
            )
            builder.store(masked_values, result_slot)
    if isinstance(array_type.dtype, types.Float):
        return builder.fpext(builder.load(result_slot), _LLVM_VECTOR_TYPE)
    return (builder.sitofp if array_type.dtype.signed else builder.uitofp)(
        builder.load(result_slot), _LLVM_VECTOR_TYPE
    )


@lower_builtin(store_vector, types.Array, types.Integer, types.Integer, _VectorType)
def _lower_store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `store_vector`."""
    array, start, lane_count, vector = arguments
    address = _emit_vector_address(context, builder, signature.args[0], array, start)
    branches, mask = _emit_mask_branches(builder, lane_count)
    with branches as (full_branch, masked_branch):
        with full_branch:
            builder.store(vector, address, align=1)
        with masked_branch:
            intrinsic_name = f"llvm.masked.store.v{VECTOR_WIDTH}f64.p0"
            call_intrinsic(builder, intrinsic_name, ir.VoidType(), vector, address, _INT32(1), mask)
    return context.get_dummy_value()


@lower_builtin(impute_vector, _VectorType, types.Float, _VectorType)
def _lower_impute(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `impute_vector`."""
    vector, missing_code, fill_values = arguments
    is_missing = builder.or_(
        builder.fcmp_unordered("uno", vector, vector),
        builder.fcmp_ordered("==", vector, _broadcast_scalar(builder, missing_code)),
    )
    return builder.select(is_missing, fill_values, vector)


@lower_builtin(prefetch_vector, types.Any, types.Integer)
def _lower_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit one prefetch instruction per 512-bit cache line of the vector."""
    array_type = signature.args[0]
    base_address = builder.bitcast(
        _emit_vector_address(context, builder, array_type, *arguments), ir.IntType(8).as_pointer()
    )
    read_access, l2_locality, data_cache = map(_INT32, (0, 2, 1))
    for bit_offset in range(0, VECTOR_WIDTH * array_type.dtype.bitwidth, 512):
        address = builder.gep(base_address, [_INT64(bit_offset // 8)])
        call_intrinsic(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            address,
            read_access,
            l2_locality,
            data_cache,
        )
    return context.get_dummy_value()


def _register_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Register `operation` for a vector on the left and a vector or float64 on the right."""

    def infer_result_type(a: Any, b: Any) -> Any:
        return _VECTOR_TYPE if a == _VECTOR_TYPE and b in (_VECTOR_TYPE, types.float64) else None

    def emit_instructions(_: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b = arguments
        return getattr(builder, instruction)(
            a, b if signature.args[1] == _VECTOR_TYPE else _broadcast_scalar(builder, b)
        )

    type_callable(operation)(lambda _: infer_result_type)
    lower_builtin(operation, _VectorType, types.Any)(emit_instructions)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
