"""Kernels for PLINK's packed genotypes: one row of bytes per variant, two bits per sample.

Codes 0, 2 and 3 mean two, one and zero copies of the first allele, and 1 is a missing call. The
first sample of a byte is in its lowest bits. A *word* is 8 bytes, or 32 samples.

`packed` is uint8 of shape (all variants, bytes) with contiguous rows, and `variants` holds int64
indices of its rows. `mask` is uint64 of shape (words,), with the low bit of each included sample
set. Floating-point arrays are float64 in C order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels.intrinsics import count_set_bits, count_trailing_zeros, load_word
from partialf.kernels.simd import prefetch_vector
from partialf.kernels.vectors import dot
from partialf.runtime.jit import allocating_kernel, helper, kernel

type Bytes = NDArray[np.uint8]
type Words = NDArray[np.uint64]

COUNT_FIRST_ALLELE, COUNT_SECOND_ALLELE, COUNT_MISSING = range(3)
"""The digit of a call: the copies of one allele (0 if it is missing), or 1 if it is missing."""

_ONE = np.uint64(1)
_TWO = np.uint64(2)
_LOW_BITS = np.uint64(0x5555555555555555)
_LOW_PAIRS = np.uint64(0x3333333333333333)
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_LOW_BYTE_BITS = 0x01010101
_CACHE_LINE_BYTES = 64
# Variants are far apart in memory, so the hardware does not prefetch the next one.
_PREFETCH_DISTANCE = 4


@helper
def _read_partial_word(variant_bytes: Bytes, word_index: int) -> Any:
    """Return the word at `word_index`, with zeros for the bytes beyond `variant_bytes`."""
    word = np.uint64(0)
    for byte in range(min(len(variant_bytes) - 8 * word_index, 8)):
        word |= np.uint64(variant_bytes[8 * word_index + byte]) << np.uint64(8 * byte)
    return word


@kernel
def count_codes(packed: Bytes, variants: Ints, mask: Words, out: Ints) -> None:
    """Overwrite `out` (variants, 3), int64, with the sample counts of codes 1, 2 and 3."""
    last_index = len(mask) - 1
    pair_count = last_index // 2
    for j in range(len(variants)):
        variant_bytes = packed[variants[j]]
        later_bytes, later_mask = variant_bytes[8 * pair_count :], mask[pair_count:]
        low_count = high_count = both_count = 0
        # The masked bits of two words interleave, which halves the number of population counts.
        for index in range(pair_count):
            first, second = load_word(variant_bytes, index), load_word(later_bytes, index)
            low_bits = (first & mask[index]) | (second & later_mask[index]) << _ONE
            high_bits = (first >> _ONE & mask[index]) | (second & later_mask[index] << _ONE)
            low_count += count_set_bits(low_bits)
            high_count += count_set_bits(high_bits)
            both_count += count_set_bits(low_bits & high_bits)
        for index in range(2 * pair_count, last_index + 1):
            word = _read_partial_word(variant_bytes, index)
            low_bits, high_bits = word & mask[index], word >> _ONE & mask[index]
            low_count += count_set_bits(low_bits)
            high_count += count_set_bits(high_bits)
            both_count += count_set_bits(low_bits & high_bits)
        out[j, 0] = low_count - both_count
        out[j, 1] = high_count - both_count
        out[j, 2] = both_count


@allocating_kernel
def list_missing_samples(packed: Bytes, variants: Ints, mask: Words, out: Ints) -> None:
    """Overwrite the 1-D int64 `out` with the sample indices of missing calls, in variant order.

    `out` must have two extra elements, and indices that exceed its capacity are omitted. The loops
    avoid branches on individual calls, because missingness is unpredictable.
    """
    words = np.empty(len(mask), np.uint64)
    nonzero_words = np.empty(len(mask) + 1, np.uint64)
    missing_count, last_index = 0, len(mask) - 1
    for variant in variants:
        variant_bytes = packed[variant]
        for word_index in range(last_index):
            word = load_word(variant_bytes, word_index)
            words[word_index] = word & ~(word >> _ONE) & mask[word_index]
        word = _read_partial_word(variant_bytes, last_index)
        words[last_index] = word & ~(word >> _ONE) & mask[last_index]
        nonzero_count = np.uint64(0)
        for word_index in range(len(mask)):
            nonzero_words[nonzero_count] = word_index
            nonzero_count += np.uint64(words[word_index] != 0)
        for nonzero_word in nonzero_words[:nonzero_count]:
            bits, first_sample = words[nonzero_word], 32 * np.int64(nonzero_word)
            stop = missing_count + count_set_bits(bits)
            if stop + 2 > len(out):
                return
            while bits:
                out[np.uint64(missing_count)] = first_sample + (count_trailing_zeros(bits) >> 1)
                bits &= bits - _ONE
                out[np.uint64(missing_count + 1)] = first_sample + (count_trailing_zeros(bits) >> 1)
                bits &= bits - np.uint64(bits != 0)
                missing_count += 2
            missing_count = stop


@helper
def _encode_word(word: Any, digit_kind: int) -> Any:
    """Return the 8 table indices of the 32 calls in `word`."""
    low_bits, high_bits = word & _LOW_BITS, word >> _ONE & _LOW_BITS
    inversion = _LOW_BITS if digit_kind == COUNT_FIRST_ALLELE else np.uint64(0)
    homozygous_bits = (low_bits ^ inversion) & (high_bits ^ inversion)
    digits = (high_bits & ~low_bits) | homozygous_bits << _ONE
    if digit_kind == COUNT_MISSING:
        digits = low_bits & ~high_bits
    # Convert from base 4 to base 3: first within each nibble, then within each byte.
    nibbles = digits - (digits >> _TWO & _LOW_PAIRS)
    high_nibbles = nibbles >> np.uint64(4) & _LOW_NIBBLES
    return nibbles - np.uint64(7) * high_nibbles


@allocating_kernel
def encode_table_indices(
    packed: Bytes, variants: Ints, digit_kinds: Ints, first_word: int, out: Words
) -> None:
    """Overwrite `out` (words, at least variants) with the table indices from `first_word` on.

    `kernels.lookup_products` defines the indices. `digit_kinds` (variants,) holds one of the
    ``COUNT_`` constants. The last word may end beyond `packed`, where its digits are arbitrary.
    """
    words = np.empty(len(out), np.uint64)
    complete_count = min(len(out), packed.shape[1] // 8 - first_word)
    first_byte = 8 * first_word
    for j in range(len(variants)):
        upcoming_bytes = packed[variants[min(j + _PREFETCH_DISTANCE, len(variants) - 1)]]
        for offset in range(0, 8 * len(out) + _CACHE_LINE_BYTES, _CACHE_LINE_BYTES):
            prefetch_vector(upcoming_bytes, first_byte + offset)
        variant_bytes, digit_kind = packed[variants[j]][first_byte:], digit_kinds[j]
        for word_index in range(complete_count):
            words[word_index] = _encode_word(load_word(variant_bytes, word_index), digit_kind)
        if complete_count < len(words):
            word = _read_partial_word(variant_bytes, complete_count)
            words[complete_count] = _encode_word(word, digit_kind)
        for word_index in range(len(words)):
            out[word_index, j] = words[word_index]


@kernel
def decode_genotypes(
    packed: Bytes,
    variants: Ints,
    samples: Ints,
    is_identity: bool,
    values: NDArray[Any],
    out: NDArray[Any],
) -> None:
    """Overwrite `out` (variants, samples) with ``values[j, code]`` for each variant j.

    `values` is (variants, 4) with the dtype of `out`, and `samples` holds int64 sample indices. If
    `is_identity`, `samples` must be 0, 1, 2 and so on, and each byte is read only once.
    """
    byte_count = len(samples) // 4 if is_identity else 0
    for j in range(len(variants)):
        variant_bytes = packed[variants[j]]
        lookup_table = values[j]
        output_row = out[j]
        for index in range(np.uint64(byte_count)):
            byte = np.uint64(variant_bytes[index])
            for offset in range(np.uint64(4)):
                code = byte >> _TWO * offset & np.uint64(3)
                output_row[np.uint64(4) * index + offset] = lookup_table[code]
        for i in range(np.uint64(4 * byte_count), np.uint64(len(samples))):
            sample = np.uint64(samples[i])
            code = variant_bytes[sample >> _TWO] >> (_TWO * (sample & np.uint64(3)))
            output_row[i] = lookup_table[code & np.uint64(3)]


@kernel
def unpack_genotypes(packed: Bytes, variants: Ints, values: Bytes, out: NDArray[np.uint32]) -> None:
    """Decode the leading samples as in `decode_genotypes`, four at a time, for uint8 `values`.

    `out` (at least variants, bytes) is a view of the uint8 output.
    """
    for j in range(len(variants)):
        variant_bytes, output_row = packed[variants[j]], out[j]
        a, b = np.int64(values[j, 0]), np.int64(values[j, 1])
        c, d = np.int64(values[j, 2]), np.int64(values[j, 3])
        for index in range(len(output_row)):
            byte = np.int64(variant_bytes[index])
            spread = byte | byte << 6 | byte << 12 | byte << 18
            low_bits, high_bits = spread & _LOW_BYTE_BITS, spread >> 1 & _LOW_BYTE_BITS
            output_row[index] = (
                a * _LOW_BYTE_BITS
                + (b - a) * low_bits
                + (c - a) * high_bits
                + (a - b - c + d) * (low_bits & high_bits)
            )


@allocating_kernel
def multiply_genotype_pairs(
    packed: Bytes,
    variants: Ints,
    samples: Ints,
    is_identity: bool,
    values: Floats,
    V: Floats,
    vectors: Ints,
    out: Floats,
) -> None:
    """Overwrite ``out[k]`` with the product of the variant ``variants[k]`` and ``V[vectors[k]]``.

    `values` is (pairs, 4), and the first five arguments are as in `decode_genotypes`. The sums have
    the order of `multiply_row_pairs`, so the result is identical to the product with a dense copy.
    """
    column = np.empty((1, len(samples)))
    for k in range(len(out)):
        if k == 0 or variants[k] != variants[k - 1]:
            decode_genotypes(packed, variants[k : k + 1], samples, is_identity, values[k:], column)
        out[k] = dot(column[0], V[vectors[k]])
