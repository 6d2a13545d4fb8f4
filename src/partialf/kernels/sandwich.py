"""Wald tests with a sandwich covariance estimator, for a tile of candidates.

Let U be an orthonormal basis of a term's residuals on the model, r the response residual without
the term, and e the residual with the term. The term's effects are b = Ur, and the bread matrix of
their sandwich estimator is the identity. The statistic is therefore bᵀM⁻¹b, where the meat matrix M
sums the outer products of the scores Uᵢeᵢ over rows, over clusters or over sliding windows of rows.
Two rows at lag k share L + 1 − k windows of L + 1 rows, which reproduces the Newey-West weights at
a cost that does not depend on L.

Floating-point arrays are float64 in C order.
"""

from typing import NamedTuple

import numpy as np
from numpy import sqrt

from partialf.arrays import Floats, Ints
from partialf.kernels.vectors import (
    add_scaled_vector,
    combine_rows,
    dot,
    fill_vector,
    forward_substitute,
    orthogonalize_vector,
    scale_vector,
)
from partialf.runtime.jit import allocating_kernel, helper

MIN_LEVERAGE_COMPLEMENT = 1e-10
"""A row with 1 − leverage below this value is fitted exactly for any response."""

SINGULARITY_TOLERANCE = 1e-13
"""The meat matrix is singular if a variance is below this fraction of the classical variance."""


class MeatOptions(NamedTuple):
    """The sums of scores whose weighted outer products form the meat matrix."""

    row_weights: Floats
    """The weight (n,) of each row's outer product, or empty if the meat has no row terms.

    If `leverage_power` is not 0, it is 1 / the number of observations that the row represents."""
    leverage_complements: Floats
    """1 − the leverage of each observation (n,) in the model without the term."""
    leverage_power: int
    """Each squared residual is divided by this power of 1 − leverage: 0, 1 or 2."""
    clusters: Ints
    """The cluster (partitions, n) of each row in each partition, as a `cluster_weights` index."""
    cluster_weights: Floats
    """The weight of each cluster's outer product. It is empty without clustering."""
    window_size: int
    """The maximum lag plus 1 for Newey-West, and otherwise 0."""


@helper
def _compute_row_weights(basis: Floats, meat_options: MeatOptions, out: Floats) -> bool:
    """Overwrite `out`, which has the shape of `row_weights`, with each squared score's weight.

    `basis` (rank, n) is the term's orthonormal basis. Returns False if any leverage is 1.
    """
    row_weights = meat_options.row_weights
    unit_leverage_count = 0
    if not meat_options.leverage_power:
        scale_vector(1.0, row_weights, out)
        return True
    scale_vector(1.0, meat_options.leverage_complements, out)
    for vector in basis:
        for i in range(len(out)):
            out[i] -= vector[i] * vector[i] * row_weights[i]
    for i in range(len(out)):
        unit_leverage_count += out[i] < MIN_LEVERAGE_COMPLEMENT
        divisor = out[i] * out[i] if meat_options.leverage_power == 2 else out[i]
        out[i] = row_weights[i] / divisor
    return not unit_leverage_count


@helper
def _advance_window(row: int, scores: Floats, window: Floats, meat: Floats) -> None:
    """Slide the window to end at `row`, and add its squared sum / size to `meat` (terms,).

    `scores` (terms,) are the scores of `row`. `window` (size + 1, terms) is a ring buffer of the
    scores in the window, followed by their sum, and is updated in place.
    """
    window_size = len(window) - 1
    oldest_scores = window[row % window_size]
    window_sums = window[window_size]
    weight = 1 / window_size
    for j in range(len(scores)):
        window_sum = window_sums[j] + (scores[j] - oldest_scores[j])
        window_sums[j] = window_sum
        oldest_scores[j] = scores[j]
        meat[j] += window_sum * window_sum * weight


@allocating_kernel
def accumulate_meat_sums(
    tile: Floats,
    row_start: int,
    model: tuple[Floats, Floats, Floats],
    slopes: Floats,
    residual_squared_norms: Floats,
    meat_options: MeatOptions,
    score_sums: Floats,
    meat: Floats,
) -> None:
    """Add the contributions of one tile of single-column terms to `score_sums` and `meat`.

    `tile` (rows, terms) holds whitened rows from `row_start` on, and is overwritten with their
    residuals x⊥. Tiles must be passed in row order. `model` is the basis (n, rank), its products
    with the terms (rank, terms), and the residuals (responses, n). `slopes` is (responses, terms)
    and `residual_squared_norms` is (terms,).

    `meat` (responses, terms) accumulates the weighted squares of the scores x⊥·e of rows and of
    windows, and is NaN if a leverage is 1. `score_sums` (responses, sums, terms) accumulates the
    scores of each cluster. For Newey-West, `score_sums` stores the `window_size` + 1 rows of a
    sliding window.
    """
    basis, coordinates, residuals = model
    row_count = residuals.shape[1]
    row_stop = row_start + len(tile)
    term_count = tile.shape[1]
    scores = np.empty(term_count)
    weights = np.empty(term_count)
    inverse_squared_norms = 1 / residual_squared_norms
    has_row_weights = len(meat_options.row_weights) > 0
    for i in range(row_start, row_stop):
        x = tile[i - row_start]
        fitted_values = scores
        combine_rows(basis[i], coordinates, 0, fitted_values)
        for j in range(term_count):
            x[j] -= fitted_values[j]
        if meat_options.leverage_power:
            row_weight = meat_options.row_weights[i]
            baseline_complement = meat_options.leverage_complements[i]
            for j in range(term_count):
                leverage_complement = (
                    baseline_complement - x[j] * x[j] * inverse_squared_norms[j] * row_weight
                )
                divisor = (
                    leverage_complement * leverage_complement
                    if meat_options.leverage_power == 2
                    else leverage_complement
                )
                weights[j] = (
                    np.nan
                    if leverage_complement < MIN_LEVERAGE_COMPLEMENT
                    else row_weight / divisor
                )
        elif has_row_weights:
            fill_vector(meat_options.row_weights[i], weights)
        for response_index in range(len(residuals)):
            residual = residuals[response_index, i]
            slope = slopes[response_index]
            response_meat = meat[response_index]
            if has_row_weights:
                for j in range(term_count):
                    response_meat[j] += (x[j] * (residual - slope[j] * x[j])) ** 2 * weights[j]
            for partition in range(len(meat_options.clusters)):
                cluster_sums = score_sums[response_index, meat_options.clusters[partition, i]]
                for j in range(term_count):
                    cluster_sums[j] += x[j] * (residual - slope[j] * x[j])
            if meat_options.window_size:
                for j in range(term_count):
                    scores[j] = x[j] * (residual - slope[j] * x[j])
                _advance_window(i, scores, score_sums[response_index], response_meat)
    if row_stop == row_count:  # The last windows extend beyond the last row.
        fill_vector(0.0, scores)
        for response_index in range(len(residuals)):
            for i in range(row_count, row_count + meat_options.window_size - 1):
                _advance_window(i, scores, score_sums[response_index], meat[response_index])


@helper
def _sum_scores(vector: Floats, residual: Floats, meat_options: MeatOptions, out: Floats) -> None:
    """Overwrite `out` with the sums of `vector` × `residual` (n,) by cluster or by window."""
    fill_vector(0.0, out)
    for clusters in meat_options.clusters:
        for i in range(len(clusters)):
            out[np.uint64(clusters[i])] += vector[i] * residual[i]
    window_size = meat_options.window_size
    if window_size:
        window_sum = 0.0
        for i in range(len(out)):
            change = vector[i] * residual[i] if i < len(vector) else 0.0
            if i >= window_size:
                change -= vector[i - window_size] * residual[i - window_size]
            window_sum += change
            out[i] = window_sum


@allocating_kernel
def compute_wald_statistics(
    columns: Floats,
    tolerances: Floats,
    starts: Ints,
    tested_starts: Ints,
    residuals: Floats,
    meat_options: MeatOptions,
    out: Floats,
) -> None:
    """Overwrite `out` (responses, terms) with bᵀM⁻¹b, or NaN where it is undefined.

    `columns` (m, n) holds the terms' residuals on the model, and is overwritten with an orthonormal
    basis of each term. Term t tests ``columns[tested_starts[t]:starts[t + 1]]``, adjusted for
    ``columns[starts[t]:tested_starts[t]]``. `tolerances` is (m,) and `residuals` is (responses, n).
    """
    n = residuals.shape[1]
    max_width = np.max(starts[1:] - starts[:-1])
    weights = np.empty(len(meat_options.row_weights))
    full_residual = np.empty(n)
    discarded_coordinates = np.empty(max_width)
    sum_weights = meat_options.cluster_weights
    if meat_options.window_size:
        sum_weights = np.empty(n + meat_options.window_size - 1)
        fill_vector(1 / meat_options.window_size, sum_weights)
    score_sums = np.empty((max_width, len(sum_weights)))
    gram = np.empty((max_width + 1, max_width))
    for term_index in range(len(tested_starts)):
        term_columns = columns[starts[term_index] : starts[term_index + 1]]
        rank = 0
        conditioning_count = 0
        for column_index in range(len(term_columns)):
            residual_norm = orthogonalize_vector(
                term_columns[:rank], term_columns[column_index], discarded_coordinates
            )
            if residual_norm > tolerances[starts[term_index] + column_index]:
                scale_vector(1 / residual_norm, term_columns[column_index], term_columns[rank])
                rank += 1
                conditioning_count += starts[term_index] + column_index < tested_starts[term_index]
        tested_basis = term_columns[conditioning_count:rank]
        effects = gram[max_width]
        is_defined = _compute_row_weights(term_columns[:rank], meat_options, weights)
        for response_index in range(len(residuals)):
            scale_vector(1.0, residuals[response_index], full_residual)
            for column_index in range(rank):
                effect = dot(term_columns[column_index], residuals[response_index])
                effects[max(column_index - conditioning_count, 0)] = effect
                add_scaled_vector(-effect, term_columns[column_index], full_residual)
            min_variance = SINGULARITY_TOLERANCE * dot(full_residual, full_residual) / n
            is_valid = is_defined
            for a in range(len(tested_basis)):
                u = tested_basis[a]
                _sum_scores(u, full_residual, meat_options, score_sums[a])
                for b in range(a + 1):
                    v = tested_basis[b]
                    total = 0.0
                    for i in range(len(sum_weights)):
                        total += score_sums[a, i] * score_sums[b, i] * sum_weights[i]
                    for i in range(len(weights)):
                        total += u[i] * v[i] * full_residual[i] * full_residual[i] * weights[i]
                    gram[a, b] = total
                pivot = gram[a, a] - forward_substitute(gram, gram[a], a)
                min_pivot = max(min_variance, SINGULARITY_TOLERANCE * gram[a, a])
                is_valid = is_valid and pivot > min_pivot
                gram[a, a] = sqrt(pivot)
            out[response_index, term_index] = (
                forward_substitute(gram, effects, len(tested_basis)) if is_valid else np.nan
            )
