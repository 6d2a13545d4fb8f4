"""Exact matrix products of small integers, on the fastest instruction set of the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints, allocate_aligned_zeros
from partialf.kernels.genotypes import Bytes
from partialf.kernels.instruction_sets import (
    MAX_LIMB,
    STEP_ROWS,
    TILE_COLUMNS,
    InstructionSet,
    get_max_steps,
    get_panel_width,
    list_instruction_sets,
)
from partialf.kernels.integer_products import (
    LIMB_BASE,
    Codes,
    Limbs,
    QuantizedVectors,
    multiply_panels,
    quantize_vectors,
)
from partialf.kernels.limb_products import LIMB_COUNT, multiply_limbs

MAX_INTEGER_SUM = 2**31 - 1

_FASTEST_INSTRUCTION_SET = list_instruction_sets()[0]
_current_instruction_set = ContextVar("instruction_set", default=_FASTEST_INSTRUCTION_SET)


def get_instruction_set() -> InstructionSet:
    """Return the instruction set of the current context."""
    return _current_instruction_set.get()


@contextmanager
def use_instruction_set(instruction_set: InstructionSet) -> Iterator[None]:
    """Select `instruction_set` within a ``with`` block, also for the tasks that it starts."""
    token = _current_instruction_set.set(instruction_set)
    try:
        yield
    finally:
        _current_instruction_set.reset(token)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate_codes(column_count: int, row_count: int) -> Codes:
    """Return zero codes (columns, rows), padded as `kernels.integer_products` requires."""
    shape = _round_up(column_count, TILE_COLUMNS), _round_up(row_count, STEP_ROWS)
    return np.zeros(shape, np.uint8)


def allocate_limbs(limb_count: int, vector_count: int, row_count: int) -> Limbs:
    """Return zero limbs (vectors, limbs, rows), with the rows padded for `pack_panels`."""
    return np.zeros((vector_count, limb_count, _round_up(row_count, STEP_ROWS)), np.int8)


def pack_panels(limbs: Limbs) -> Limbs:
    """Return the panels of each limb, for `limbs` (vectors, limbs, padded rows)."""
    vector_count, limb_count, row_count = limbs.shape
    width, step_count = get_panel_width(get_instruction_set()), row_count // STEP_ROWS
    full_count, remainder = divmod(vector_count, width)
    shape = limb_count, full_count + bool(remainder), step_count, width
    panels = allocate_aligned_zeros(STEP_ROWS * prod(shape), np.int8)
    panel_steps = panels.view(np.int32).reshape(shape).transpose(0, 1, 3, 2)
    steps = limbs.view(np.int32).transpose(1, 0, 2)
    full_shape = limb_count, full_count, width, step_count
    panel_steps[:, :full_count] = steps[:, : full_count * width].reshape(full_shape)
    panel_steps[:, -1, :remainder] = steps[:, full_count * width :]
    return panels.reshape(*shape, STEP_ROWS)


def multiply_codes(codes: Codes, panels: Limbs, max_product: int) -> NDArray[Any]:
    """Return the exact int32 products (padded columns, padded vectors) of `codes` and `panels`.

    `max_product` bounds the magnitude of a code times a limb, and is at most 128 × 127.
    """
    if max_product * codes.shape[1] > MAX_INTEGER_SUM:
        raise OverflowError(
            f"max_product × rows must be at most {MAX_INTEGER_SUM}; got {max_product} × "
            f"{codes.shape[1]}. Multiply ranges of rows separately."
        )
    instruction_set = get_instruction_set()
    products = np.empty((len(codes), len(panels) * panels.shape[2]), np.int32)
    max_steps = get_max_steps(instruction_set, max_product)
    multiply_panels(instruction_set, codes, panels, max_steps, products)
    return products


class LimbVector:
    """A float64 `vector` (samples,) in fixed point, for its products with packed genotypes.

    Each element is rounded to 2⁻⁵⁵ of the largest, and the products are then exact.
    """

    MAX_LENGTH = MAX_INTEGER_SUM // (2 * MAX_LIMB)
    """The largest number of samples whose sums cannot overflow."""

    def __init__(self, vector: Floats) -> None:
        self._instruction_set = get_instruction_set()
        block_bytes = STEP_ROWS * self._instruction_set.lane_count
        padded_vector = np.zeros(_round_up(len(vector), 4 * block_bytes))
        padded_vector[: len(vector)] = vector
        # Reordering the samples first makes each register of limbs contiguous.
        V = padded_vector.reshape(-1, block_bytes, 4).transpose(0, 2, 1).reshape(1, -1)
        limbs = np.empty((1, LIMB_COUNT, V.size), np.int8)
        fields = QuantizedVectors(*np.empty((3, 1)))
        quantize_vectors(V, np.ones(V.size), MAX_LIMB, limbs, fields)
        self._limb_units = fields.units[0] / float(LIMB_BASE) ** np.arange(LIMB_COUNT)
        buffer = allocate_aligned_zeros(limbs.size, np.int8)
        self._blocks = buffer.reshape(-1, 4, LIMB_COUNT, block_bytes)
        self._blocks[:] = limbs.reshape(LIMB_COUNT, -1, 4, block_bytes).transpose(1, 2, 0, 3)

    def multiply_digits(self, packed: Bytes, variants: Ints, digit_kinds: Ints) -> Floats:
        """Return the product of the vector with the digits of each of `variants`."""
        instruction_set = self._instruction_set
        sums = np.empty((len(variants), LIMB_COUNT), np.int64)
        max_steps = get_max_steps(instruction_set, 2 * MAX_LIMB)
        multiply_limbs(
            instruction_set, packed, variants, digit_kinds, self._blocks, max_steps, sums
        )
        return np.asarray((sums * self._limb_units).sum(axis=1))
