"""Inputs that stress low-precision products and their bounds, and an emulated instruction set."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from partialf.kernels.instruction_sets import Avx512Vnni
from partialf.sources.packed import PackedSource
from tests.genotypes import draw_genotypes, pack_genotypes

COLUMN_KINDS = ("genotypes", "rare", "all_twos", "boolean", "full_int8", "full_uint8", "ties")
GENOTYPE_KINDS = ("genotypes", "rare", "all_twos", "boolean", "ties")
VECTOR_KINDS = ("normal", "outlier", "skewed", "equal_magnitudes", "adverse_rounding", "ties")


class EmulatedVnni(NamedTuple):
    """The tile of `Avx512Vnni`, with ``vpdpbusd`` replaced by generic operations."""

    lane_count = Avx512Vnni.lane_count
    sum_bits = Avx512Vnni.sum_bits
    emit_widening = Avx512Vnni.emit_widening

    def emit_step(self, builder, sums, codes, limbs):
        """Add the products of bytes 4 i to 4 i + 3 to lane i, without saturation."""
        for byte in range(4):
            indices = sums.type(list(range(byte, codes.type.count, 4)))
            code = builder.zext(builder.shuffle_vector(codes, codes, indices), sums.type)
            limb = builder.sext(builder.shuffle_vector(limbs, limbs, indices), sums.type)
            sums = builder.add(sums, builder.mul(code, limb))
        return sums


def sample_boundary_sizes(*tile_sizes, minimum=1):
    """Return a strategy for the sizes within 1 of each of `tile_sizes`, from `minimum` on."""
    sizes = {size + offset for size in tile_sizes for offset in (-1, 0, 1)}
    return st.sampled_from(sorted(size for size in sizes if size >= minimum))


def create_packed_source(counts, is_swapped=None):
    """Return the source of the allele `counts` (samples, variants), with NaN for missing calls."""
    sample_count, variant_count = counts.shape
    packed = np.ascontiguousarray(pack_genotypes(counts.astype(float)))
    packed.flags.writeable = False
    return PackedSource(packed, np.arange(variant_count), np.arange(sample_count), is_swapped)


def draw_integer_columns(rng, kind, row_count, column_count):
    """Return an integer or boolean matrix (rows, columns) of one of the `COLUMN_KINDS`."""
    shape = row_count, column_count
    match kind:
        case "genotypes":
            return draw_genotypes(rng, *shape).astype(np.int8)
        case "rare":  # Each column has a single carrier, which is in row 0 for the first column.
            X = np.zeros(shape, np.int8)
            X[np.append(0, rng.integers(row_count, size=column_count - 1)), range(column_count)] = 1
            return np.where(np.arange(column_count) % 2, 2 - X, X)
        case "all_twos":  # Sums reach their maximum. Even columns are constant.
            X = np.full(shape, 2, np.int8)
            X[rng.integers(row_count, size=2), 1::2] = 0
            return X
        case "boolean":
            return rng.random(shape) < rng.uniform(0.05, 0.95, column_count)
        case "full_int8":
            return draw_extreme_integers(rng, np.int8, shape)
        case "full_uint8":
            return draw_extreme_integers(rng, np.uint8, shape)
        case "ties":  # Duplicated and complemented columns have equal F statistics.
            X = draw_genotypes(rng, row_count, 2, min_frequency=0.3).astype(np.int8)
            return np.column_stack((X, 2 - X))[:, rng.integers(4, size=column_count)]
    raise ValueError(f"kind must be one of {COLUMN_KINDS}; got {kind!r}.")


def draw_extreme_integers(rng, dtype, shape):
    """Return uniform values of `dtype`, of which half are replaced by its minimum or maximum."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    extremes = rng.choice(np.array([limits.min, limits.max], dtype), shape)
    return np.where(rng.random(shape) < 0.5, extremes, values)


def draw_vectors(rng, kind, X, vector_count):
    """Return float64 vectors (vectors, rows) of one of the `VECTOR_KINDS`, for the matrix `X`."""
    shape = vector_count, len(X)
    V = rng.standard_normal(shape)
    columns = X[:, rng.integers(X.shape[1], size=vector_count)].T.astype(float)
    signs = np.where(columns > columns.mean(axis=1, keepdims=True), 1.0, -1.0)
    match kind:
        case "normal":
            return V
        case "outlier":
            outliers = 10 ** rng.uniform(1, 9, vector_count)
            V[range(vector_count), rng.integers(len(X), size=vector_count)] = outliers
            return V
        case "skewed":
            return np.exp(2 * V)
        case "equal_magnitudes":  # Long runs of the largest limb overflow narrow accumulators.
            return np.where(np.arange(len(X)) < len(X) // 2, 1.0, -1.0) * np.sign(V[:, :1])
        case "adverse_rounding":  # On an 8-bit grid, each rounding error is parallel to a column.
            V = np.round(10 * V) + 0.49 * signs
            V[:, :2] = 127, -127
            return V
        case "ties":
            return rng.integers(2, size=shape).astype(float)[
                rng.integers(vector_count, size=len(V))
            ]
    raise ValueError(f"kind must be one of {VECTOR_KINDS}; got {kind!r}.")
