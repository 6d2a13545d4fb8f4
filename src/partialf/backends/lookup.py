"""Float64 products of vectors with columns of base-3 digits, in cache-sized blocks."""

from collections.abc import Callable

import numpy as np

from partialf.arrays import Floats
from partialf.kernels.genotypes import Words
from partialf.kernels.lookup_products import WORD_ROWS, add_lookup_products
from partialf.runtime.pool import get_thread_count, split_range

type EncodeWords = Callable[[int, Words], None]
"""Overwrites its argument (words, at least columns) with the table indices from a word index on."""

# Building the tables costs as much as the lookups of about this many columns.
_MIN_BLOCK_COLUMNS = 128
# Maximum columns per block, sized so that the totals fit in L2 cache.
_MAX_BLOCK_COLUMNS = 2048
_BLOCK_WORDS = 64
# Each lane count is compiled separately, so only two lane counts are used.
_NARROW_LANES, _WIDE_LANES = (0,) * 4, (0,) * 12


def split_lookup_columns(column_count: int) -> list[slice]:
    """Return the column ranges for `multiply_digits`. The products do not depend on the ranges."""
    width = max(-(-column_count // get_thread_count()), _MIN_BLOCK_COLUMNS)
    return split_range(column_count, min(width, _MAX_BLOCK_COLUMNS))


def multiply_digits(
    encode_words: EncodeWords, column_count: int, V: Floats, digit_values: Floats | None = None
) -> Floats:
    """Return the products (vectors, columns) of the C-ordered `V` with the encoded digits.

    For vector k, digit d has the value ``digit_values[k, d]``, which defaults to d.
    """
    if digit_values is None:
        digit_values = np.tile(np.arange(3.0), (len(V), 1))
    products = np.zeros((len(V), column_count))
    word_count = -(-V.shape[1] // WORD_ROWS)
    # An odd number of cache lines per row spreads a column's words over all cache sets.
    row_length = 8 * (-(-column_count // 8) | 1)
    buffer = np.empty((min(word_count, _BLOCK_WORDS), row_length), np.uint64)
    for first_word in range(0, word_count, _BLOCK_WORDS):
        table_indices = buffer[: word_count - first_word]
        encode_words(first_word, table_indices)
        start = 0
        while start < len(V):
            lanes = _WIDE_LANES if len(V) - start > 2 * len(_NARROW_LANES) else _NARROW_LANES
            panel = slice(start, start + len(lanes))
            add_lookup_products(
                table_indices,
                V[panel],
                WORD_ROWS * first_word,
                digit_values[panel],
                lanes,
                products[panel],
            )
            start = panel.stop
    return products
