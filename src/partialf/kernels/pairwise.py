"""Pairwise-complete F-tests: each term is tested on the rows in which it has no missing values.

Floating-point arrays are float64 in C order.
"""

from math import isnan
from typing import Any

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.addressing import add_scaled_tuple
from partialf.kernels.scores import CANCELLATION_THRESHOLD, BaselineFit, Scores
from partialf.kernels.simd import prefetch_vector
from partialf.kernels.vectors import dot, forward_substitute
from partialf.runtime.jit import allocating_kernel, helper

# Stricter than CANCELLATION_THRESHOLD, because errors compound across successive small pivots.
_MIN_RELATIVE_PIVOT = 10 * CANCELLATION_THRESHOLD
# Rows per gather block, sized so that the rows remain in L1 cache while they are transposed.
_GATHER_ROWS = 32


@helper
def _list_missing_rows(
    columns: Floats, is_missing: Flags, words: Ints, nonzero_words: Ints, rows: Ints
) -> int:
    """Write the indices of rows with a NaN in `columns` (width, n) to `rows`; return the count.

    `words` (n // 8 + 1,) is an int64 view of the bool array `is_missing`, so that complete rows are
    skipped eight at a time. The loops are branch-free because missingness is unpredictable. Also
    overwrites `words` and `nonzero_words`, of equal shape. `rows` must have one padding element.
    """
    for word_index in range(len(words)):
        words[word_index] = 0
    for column_index in range(len(columns)):
        for i in range(columns.shape[1]):
            is_missing[i] |= isnan(columns[column_index, i])
    count = 0
    for word_index in range(len(words)):
        nonzero_words[count] = word_index
        count += words[word_index] != 0
    nonzero_words = nonzero_words[:count]
    count = 0
    for word_index in nonzero_words:
        for i in range(8 * word_index, 8 * word_index + 8):
            rows[count] = i
            count += is_missing[i]
    return count


@allocating_kernel
def whiten_and_zero_missing(
    columns: Floats,
    starts: Ints,
    sqrt_weights: Floats,
    should_shift: bool,
    shift: Floats,
    missing_counts: Ints,
) -> Ints:
    """Whiten `columns` (p, n) in place, and set each term's incomplete rows to zero.

    Term t is ``columns[starts[t]:starts[t + 1]]``, and `sqrt_weights` is (n,). If `should_shift`,
    each column is shifted by its value in the term's first complete row, `anchor_row`.

    Overwrites `shift` (p,) and `missing_counts` (terms,). Returns the int64 indices of the
    incomplete rows, concatenated in term order.
    """
    n = len(sqrt_weights)
    total_missing = 0
    words = np.empty(n // 8 + 1, np.int64)
    nonzero_words = np.empty(n // 8 + 1, np.int64)
    missing_rows = np.empty(len(missing_counts) * n + 8, np.int64)
    for term_index in range(len(missing_counts)):
        term_columns = columns[starts[term_index] : starts[term_index + 1]]
        term_missing_rows = missing_rows[total_missing:]
        anchor_row = 0
        missing_counts[term_index] = _list_missing_rows(
            term_columns, words.view(np.bool_), words, nonzero_words, term_missing_rows
        )
        for row in term_missing_rows[: missing_counts[term_index]]:
            anchor_row += row == anchor_row
        for column_index in range(len(term_columns)):
            x = term_columns[column_index]
            column_shift = x[anchor_row] if should_shift and anchor_row < n else 0.0
            shift[starts[term_index] + column_index] = column_shift
            for row in term_missing_rows[: missing_counts[term_index]]:
                x[row] = column_shift
            for i in range(n):
                x[i] = (x[i] - column_shift) * sqrt_weights[i]
        total_missing += missing_counts[term_index]
    return missing_rows[:total_missing].copy()


@helper
def _gather_rows(V: Floats, rows: Ints, out: Floats) -> None:
    """Overwrite the leading columns of `out` (vectors, any) with the `rows` of V (n, vectors)."""
    last_vector = V.shape[1] - 1
    for start in range(0, len(rows), _GATHER_ROWS):
        for row in rows[start + _GATHER_ROWS : start + 2 * _GATHER_ROWS]:
            prefetch_vector(V, row * V.shape[1])
            prefetch_vector(V, row * V.shape[1] + last_vector)
        block_rows = rows[start : start + _GATHER_ROWS]
        for k in range(0, V.shape[1], 2):
            next_k = min(k + 1, last_vector)
            first_out, second_out = out[k, start:], out[next_k, start:]
            for index in range(len(block_rows)):
                values = V[np.uint64(block_rows[index])]
                first_out[index], second_out[index] = values[k], values[np.uint64(next_k)]


@helper
def _subtract_basis_products(vectors: Floats, length: int, rank: int, gram: Floats) -> None:
    """Overwrite the lower triangle of ``gram[:rank, :rank]`` with I − A Aᵀ.

    A is ``vectors[:rank, :length]``. Each pass computes a 2 × 4 block, so that its products share
    their loads. The block may also overwrite elements above the diagonal.
    """
    last = rank - 1
    for a in range(0, rank, 2):
        a_next = min(a + 1, last)
        x, y = vectors[a], vectors[a_next]
        for b in range(0, a_next + 1, 4):
            columns = b, min(b + 1, last), min(b + 2, last), min(b + 3, last)
            p, q = vectors[columns[0]], vectors[columns[1]]
            r, s = vectors[columns[2]], vectors[columns[3]]
            x_sums = y_sums = 0.0, 0.0, 0.0, 0.0
            for i in range(length):
                values = p[i], q[i], r[i], s[i]
                x_sums = add_scaled_tuple(x_sums, x[i], values)
                y_sums = add_scaled_tuple(y_sums, y[i], values)
            for index in range(4):
                gram[a, columns[index]] = (a == columns[index]) - x_sums[index]
                gram[a_next, columns[index]] = (a_next == columns[index]) - y_sums[index]


@allocating_kernel
def score_observed_terms(
    observed: Any,
    terms: tuple[Ints, Ints, Floats],
    row_data: tuple[Floats, Floats],
    rank: int,
    baseline: BaselineFit,
    out: Scores,
    missing_observations: Floats,
) -> None:
    """Test terms from `observed`, their `ObservedMoments` with the vectors V.

    V holds the model's `rank` basis vectors, then the residuals. Deleting rows subtracts their
    outer products from the Gram matrix of V, so the extra cost is proportional to the number of
    missing values.

    `terms` is the column offsets (terms + 1,), the number of leading columns that each test adjusts
    for (terms,), and the column tolerances (columns,). `row_data` is V, of shape
    (n, rank + responses), and the frequencies (n,).

    Overwrites `out` and `missing_observations` (terms,). Terms that lose rank or accuracy are
    marked `needs_recheck`, and constant terms have df 0.
    """
    starts, conditioning_counts, tolerances = terms
    V, frequencies = row_data
    norms, residual_tolerances, model_relative_error = baseline
    max_size = rank + np.max(starts[1:] - starts[:-1])
    gram = np.empty((max_size + 1, max_size))
    # An odd number of cache lines per row spreads the rows over the cache sets.
    deleted_rows = np.empty((V.shape[1], 8 * (observed.counts.max() // 8 + 1 | 1)))
    has_frequencies = False
    for frequency in frequencies:
        has_frequencies |= frequency != 1
    row_offset = packed_index = 0
    for term_index in range(len(missing_observations)):
        missing_count = observed.counts[term_index]
        column_offset = starts[term_index] - rank
        size = rank + starts[term_index + 1] - starts[term_index]
        missing_rows = observed.rows[row_offset : row_offset + missing_count]
        _gather_rows(V, missing_rows, deleted_rows)
        missing_frequency = float(missing_count)
        if has_frequencies:
            missing_frequency = 0.0
            for row_index in missing_rows:
                missing_frequency += frequencies[row_index]
        missing_observations[term_index] = missing_frequency
        _subtract_basis_products(deleted_rows, missing_count, rank, gram)
        row_offset += missing_count
        is_accurate = covariates_accurate = True
        for a in range(size):
            row = gram[a]
            squared_norm = 1.0
            tolerance = 0.0
            if a >= rank:
                for b in range(a):
                    row[b] = (
                        observed.cross[b, column_offset + a]
                        if b < rank
                        else observed.products[packed_index + b - rank]
                    )
                row[a] = squared_norm = observed.squares[column_offset + a]
                packed_index = packed_index + a - rank
                tolerance = tolerances[column_offset + a]
                covariates_accurate = is_accurate
            pivot = row[a] - forward_substitute(gram, row, a)
            out.residual_squared_norms[term_index] = pivot
            row[a] = sqrt(pivot)
            relative_error = (tolerance + model_relative_error * sqrt(squared_norm)) / row[a]
            out.relative_errors[term_index] = relative_error
            is_accurate &= pivot > _MIN_RELATIVE_PIVOT * squared_norm and relative_error < 0.01
        is_constant = (
            size == rank + 1 and covariates_accurate and observed.squares[starts[term_index]] == 0
        )
        out.df[term_index] = 0 if is_constant else size - rank - conditioning_counts[term_index]
        for response_index in range(len(norms)):
            row = gram[max_size]
            deleted_residuals = deleted_rows[rank + response_index, :missing_count]
            squared_norm = norms[response_index] * norms[response_index]
            for b in range(size):
                row[b] = (
                    -dot(deleted_residuals, deleted_rows[b])
                    if b < rank
                    else observed.cross[rank + response_index, column_offset + b]
                )
            rss = (
                squared_norm
                - dot(deleted_residuals, deleted_residuals)
                - forward_substitute(gram, row, size)
            )
            tested_effects = row[rank + conditioning_counts[term_index] : size]
            effect = (
                tested_effects[0]
                if len(tested_effects) == 1
                else sqrt(dot(tested_effects, tested_effects))
            )
            out.effect[response_index, term_index] = 0.0 if is_constant else effect
            out.rss[response_index, term_index] = 0.0 if is_constant else rss
            residual_tolerance = residual_tolerances[response_index]
            min_rss = (
                _MIN_RELATIVE_PIVOT * squared_norm + 4 * residual_tolerance * residual_tolerance
            )
            is_accurate &= rss > min_rss
        out.needs_recheck[term_index] = missing_count == len(V) or not (is_accurate or is_constant)
