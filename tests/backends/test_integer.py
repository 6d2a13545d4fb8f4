import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import ir
from numpy.testing import assert_array_equal

from partialf.backends.integer import (
    MAX_INTEGER_SUM,
    allocate_codes,
    allocate_limbs,
    multiply_codes,
    pack_panels,
    use_instruction_set,
)
from partialf.kernels import instruction_sets
from partialf.kernels.instruction_sets import (
    MAX_CODE,
    MAX_LIMB,
    TILE_COLUMNS,
    Avx2,
    Avx512Vnni,
    Portable,
    list_instruction_sets,
)
from tests.adversarial import EmulatedVnni, sample_boundary_sizes
from tests.oracle import SEEDS


def multiply_matrices(codes, limbs, max_product):
    padded_codes, padded_limbs = allocate_codes(*codes.shape), allocate_limbs(1, *limbs.shape)
    padded_codes[: len(codes), : codes.shape[1]] = codes
    padded_limbs[:, 0, : limbs.shape[1]] = limbs
    products = multiply_codes(padded_codes, pack_panels(padded_limbs)[0], max_product)
    return products[: len(codes), : len(limbs)]


@pytest.fixture(
    scope="module", params=[*list_instruction_sets(), EmulatedVnni()], ids=lambda x: repr(x)[:-2]
)
def instruction_set(request):
    return request.param


@given(
    SEEDS,
    sample_boundary_sizes(4, 32, 256, 512, 1024, 2048),
    sample_boundary_sizes(1, TILE_COLUMNS, 2 * TILE_COLUMNS),
    sample_boundary_sizes(1, 8, 16, 32),
    st.sampled_from([1, 2, 3, 16, 32, MAX_CODE]),
)
def test_multiply_codes_near_tile_boundaries_equals_int64_product(
    instruction_set, seed, row_count, column_count, vector_count, max_code
):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, max_code + 1, (column_count, row_count))
    limbs = rng.integers(-MAX_LIMB, MAX_LIMB + 1, (vector_count, row_count))
    codes[0], limbs[0], limbs[-1] = max_code, MAX_LIMB, -MAX_LIMB
    with use_instruction_set(instruction_set):
        assert_array_equal(multiply_matrices(codes, limbs, max_code * MAX_LIMB), codes @ limbs.T)


@pytest.mark.parametrize("max_code", [16, MAX_CODE])
def test_multiply_codes_is_exact_at_row_limit_and_raises_overflow_error_above_limit(
    instruction_set, max_code
):
    max_product = max_code * MAX_LIMB
    row_count = MAX_INTEGER_SUM // max_product // 4 * 4
    codes = np.full((1, row_count + 1), max_code)
    limbs = np.array([[MAX_LIMB], [-MAX_LIMB]]).repeat(row_count + 1, axis=1)
    with use_instruction_set(instruction_set):
        products = multiply_matrices(codes[:, 1:], limbs[:, 1:], max_product)
        assert products.tolist() == [[max_product * row_count, -max_product * row_count]]
        with pytest.raises(OverflowError, match="max_product"):
            multiply_matrices(codes, limbs, max_product)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx2,+avx512bw,+avx512f,+avx512vnni", [Avx512Vnni, Avx2, Portable]),
        ("+avx2,+avx512bw,+avx512f,-avx512vnni", [Avx2, Portable]),
        ("-avx2,+sse2", [Portable]),
        ("", [Portable]),
    ],
)
def test_list_instruction_sets_for_cpu_features_returns_the_fastest_first(
    monkeypatch, features, expected
):
    monkeypatch.setattr(instruction_sets, "get_cpu_features", lambda: features)
    assert list(map(type, list_instruction_sets())) == expected


@pytest.mark.skipif(
    not llvm.get_process_triple().startswith("x86_64") or numba.config.DISABLE_JIT,
    reason="requires LLVM's x86 target",
)
def test_avx512_vnni_step_compiles_to_vpdpbusd_with_the_codes_as_unsigned_operand():
    lane_count = Avx512Vnni().lane_count
    sum_type = ir.VectorType(ir.IntType(32), lane_count)
    byte_type = ir.VectorType(ir.IntType(8), 4 * lane_count)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(sum_type, [sum_type, byte_type, byte_type]), "f")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(Avx512Vnni().emit_step(builder, *function.args))
    parsed_module = llvm.parse_assembly(str(module))
    parsed_module.verify()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple("x86_64-unknown-linux-gnu")
    assembly = target.create_target_machine(cpu="cascadelake").emit_assembly(parsed_module)
    # The arguments are passed in zmm0 to zmm2. AT&T syntax lists the signed operand first.
    assert "vpdpbusd\t%zmm2, %zmm1, %zmm0" in assembly
