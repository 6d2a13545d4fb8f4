"""Batched F-tests from sums of squares and cross products.

Let x⊥ be the residual of a candidate column on the model, and r the response residual. The
candidate's *effect* is x⊥ᵀr / ‖x⊥‖, and adding it reduces the RSS by the squared effect. A
candidate is marked `needs_recheck` if cancellation makes the sums inaccurate; the caller then tests
it by explicit projection.

Floating-point arrays are float64. Any memory order is accepted, and C order is fastest.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.vectors import dot
from partialf.runtime.jit import helper, kernel

CANCELLATION_THRESHOLD = 1e-4
"""A difference of squares below this fraction of its operands has too few accurate digits."""

# Squares of norms between these bounds can be multiplied and inverted without overflow.
MIN_NORM = 1e-100
MAX_NORM = 1e100


class ColumnSums(NamedTuple):
    """Statistics of each candidate column x. Every array has shape (columns,)."""

    squared_norms: Floats
    """‖x‖²."""
    residual_squared_norms: Floats
    """‖x⊥‖², computed by subtraction."""
    reference_squared_norms: Floats
    """The last value of ‖x⊥‖² that was computed to full accuracy."""
    tolerances: Floats
    """The norm of the rounding error in the column's data."""
    aliased: Flags


class ColumnGroups(NamedTuple):
    """The multi-column terms, in ascending order. Integer arrays have one element per group."""

    terms: Ints
    first_columns: Ints
    widths: Ints
    conditioning_counts: Ints
    """The number of leading columns that the test adjusts for. The other columns are tested."""
    offsets: Ints
    products: Floats
    """The strict lower triangle of each group's Gram matrix of x⊥, packed by rows at `offsets`."""


class Scores(NamedTuple):
    """Test results. `effect` and `rss` are (responses, terms); other arrays are (terms,)."""

    effect: Floats
    rss: Floats
    """The RSS of the model that contains the term."""
    df: Ints
    residual_squared_norms: Floats
    """‖x⊥‖² of the term's last column, adjusted for its other columns."""
    relative_errors: Floats
    """The relative error of x⊥ that rounding in the data may cause."""
    needs_recheck: Flags


type BaselineFit = tuple[Floats, Floats, float]
"""The current model's residual norms (responses,), residual tolerances (responses,) and relative
rounding error.
"""


@kernel
def compute_column_tolerances(
    squared_norms: Floats,
    constant_products: Floats,
    sqrt_total_weight: float,
    epsilon: Floats,
    shift: Floats,
) -> bool:
    """Overwrite `shift` (columns,) with `epsilon` times the norm of each unshifted column.

    `squared_norms` (columns,) holds the shifted sums of squares. `constant_products` (columns,)
    holds the products with the normalised constant, or with any unit vector if the shift is zero.
    `epsilon` is (columns,) or (1,).

    A nonzero column whose norm is not in (MIN_NORM, MAX_NORM) is assigned NaN. Returns True if no
    column is assigned NaN.
    """
    invalid_count = 0
    epsilon_stride = int(len(epsilon) > 1)
    for j in range(len(shift)):
        scaled_mean = shift[j] * sqrt_total_weight + constant_products[j]
        norm = sqrt(
            scaled_mean * scaled_mean
            + abs(squared_norms[j] - constant_products[j] * constant_products[j])
        )
        is_zero = (scaled_mean == 0) & (squared_norms[j] == 0)
        is_valid = is_zero | ((norm > MIN_NORM) & (norm < MAX_NORM))
        shift[j] = epsilon[j * epsilon_stride] * norm if is_valid else np.nan
        invalid_count += not is_valid
    return invalid_count == 0


@kernel
def downdate_residual_norms(
    residual_squared_norms: Floats, groups: ColumnGroups, cross_products: Floats, sign: float
) -> None:
    """Update `residual_squared_norms` (columns,) and `groups.products` in place for a basis change.

    `cross_products` (directions, columns) holds the products of the columns with the unit vectors
    that enter (`sign` 1) or leave (`sign` −1) the model.
    """
    for direction_products in cross_products:
        for j in range(len(residual_squared_norms)):
            residual_squared_norms[j] -= sign * direction_products[j] * direction_products[j]
        for group_index in range(len(groups.terms)):
            group_coordinates = direction_products[groups.first_columns[group_index] :]
            packed_gram = groups.products[groups.offsets[group_index] :]
            for a in range(groups.widths[group_index]):
                row = packed_gram[a * (a - 1) // 2 :]
                coefficient = sign * group_coordinates[a]
                for b in range(a):
                    row[b] -= coefficient * group_coordinates[b]


@kernel
def compute_group_products(vectors: Floats, starts: Ints, out: Floats) -> None:
    """Overwrite `out` with the within-group products of `vectors` (columns, n).

    Group g is ``vectors[starts[g]:starts[g + 1]]``. `out` is packed as `ColumnGroups.products`.
    """
    packed_index = 0
    for group_index in range(len(starts) - 1):
        for a in range(starts[group_index], starts[group_index + 1]):
            for b in range(starts[group_index], a):
                out[packed_index] = dot(vectors[a], vectors[b])
                packed_index += 1


@helper
def is_nearly_perfect_fit(
    rss_reduction: Any, rss: Any, residual_tolerance: Any, relative_error: Any
) -> Any:
    """Return whether ``rss - rss_reduction`` is too small to compute accurately by subtraction.

    The arguments are floats, or arrays that broadcast.
    """
    error_bound = (
        residual_tolerance * residual_tolerance + rss_reduction * relative_error * relative_error
    )
    return rss - rss_reduction <= CANCELLATION_THRESHOLD * rss + 4 * error_bound


@helper
def _score_columns(
    cross_products: Floats,
    sums: ColumnSums,
    baseline: BaselineFit,
    start: int,
    stop: int,
    first_column: int,
    out: Scores,
) -> None:
    """Overwrite terms ``start:stop`` of `out` with the tests of single-column terms.

    Their columns are consecutive from `first_column`. `cross_products` is (responses, columns).
    """
    norms, residual_tolerances, model_relative_error = baseline
    squared_norms, residual_squared_norms, reference_squared_norms, tolerances, aliased = sums
    for response_index in range(len(cross_products)):
        baseline_rss = norms[response_index] * norms[response_index]
        residual_tolerance = residual_tolerances[response_index]
        # Unsigned indices avoid the negative-index check, which would prevent vectorisation.
        for i in range(np.uint64(stop - start)):
            term_index = np.uint64(start) + i
            j = np.uint64(first_column) + i
            inverse_norm = 1 / sqrt(residual_squared_norms[j])
            effect = 0.0 if aliased[j] else cross_products[response_index, j] * inverse_norm
            absolute_error = tolerances[j] + model_relative_error * sqrt(squared_norms[j])
            relative_error = absolute_error * inverse_norm
            min_squared_norm = CANCELLATION_THRESHOLD * reference_squared_norms[j]
            is_accurate = (residual_squared_norms[j] > min_squared_norm) & (relative_error < 0.5)
            is_accurate &= not is_nearly_perfect_fit(
                effect * effect, baseline_rss, residual_tolerance, relative_error
            )
            out.effect[response_index, term_index] = effect
            out.rss[response_index, term_index] = baseline_rss - effect * effect
            out.df[term_index] = not aliased[j]
            out.residual_squared_norms[term_index] = residual_squared_norms[j]
            out.relative_errors[term_index] = relative_error
            was_marked = (response_index > 0) & out.needs_recheck[term_index]
            out.needs_recheck[term_index] = was_marked | (not (is_accurate | aliased[j]))


@helper
def _score_group(
    cross_products: Floats,
    product_offset: int,
    sums: ColumnSums,
    groups: ColumnGroups,
    group_index: int,
    baseline: BaselineFit,
    inverse_cholesky: Floats,
    out: Scores,
    term_index: int,
) -> None:
    """Test one group through the inverse Cholesky factor of its Gram matrix.

    Its products with the residuals start at column `product_offset` of `cross_products`. Overwrites
    term `term_index` of `out`, and the workspace `inverse_cholesky`, which is at least
    (width + 1, width).
    """
    norms, residual_tolerances, model_relative_error = baseline
    first_column = groups.first_columns[group_index]
    width = groups.widths[group_index]
    conditioning_count = groups.conditioning_counts[group_index]
    factor_row = inverse_cholesky[-1]
    df = 0
    relative_error = 0.0
    is_accurate = True
    for a in range(width):
        products = groups.products[groups.offsets[group_index] + a * (a - 1) // 2 :]
        row = inverse_cholesky[a]
        for b in range(a):
            factor_row[b] = dot(inverse_cholesky[b, : b + 1], products)
        pivot = sums.residual_squared_norms[first_column + a] - dot(factor_row[:a], factor_row)
        for b in range(a):
            row[b] = 0.0
            for c in range(b + 1):
                row[c] -= factor_row[b] * inverse_cholesky[b, c]
        row[a] = 1.0
        inverse_norm = 0.0 if sums.aliased[first_column + a] else 1 / sqrt(pivot)
        inflation = error_bound = 0.0
        for c in range(a + 1):
            row[c] *= inverse_norm
            j = first_column + c
            inflation += row[c] * row[c] * sums.reference_squared_norms[j]
            column_error = sums.tolerances[j] + model_relative_error * sqrt(sums.squared_norms[j])
            error_bound += abs(row[c]) * column_error
        df += a >= conditioning_count and not sums.aliased[first_column + a]
        relative_error = max(relative_error, error_bound)
        out.residual_squared_norms[term_index] = pivot
        is_accurate &= inflation * CANCELLATION_THRESHOLD < 1 and error_bound < 0.5
    for response_index in range(len(cross_products)):
        total_reduction = rss_reduction = effect = 0.0
        for a in range(width):
            effect = dot(
                inverse_cholesky[a, : a + 1], cross_products[response_index, product_offset:]
            )
            total_reduction += effect * effect
            rss_reduction += effect * effect if a >= conditioning_count else 0.0
        baseline_rss = norms[response_index] * norms[response_index]
        out.effect[response_index, term_index] = (
            effect if width == conditioning_count + 1 else sqrt(rss_reduction)
        )
        out.rss[response_index, term_index] = baseline_rss - total_reduction
        is_accurate &= total_reduction == 0 or not is_nearly_perfect_fit(
            total_reduction, baseline_rss, residual_tolerances[response_index], relative_error
        )
    out.df[term_index] = df
    out.relative_errors[term_index] = relative_error
    out.needs_recheck[term_index] = not is_accurate


@kernel
def score_terms(
    cross_products: Floats,
    sums: ColumnSums,
    groups: ColumnGroups,
    baseline: BaselineFit,
    inverse_cholesky: Floats,
    start: int,
    stop: int,
    out: Scores,
) -> None:
    """Overwrite terms ``start:stop`` of `out` with the tests for adding them.

    `cross_products` (responses, columns) holds xᵀr. Also overwrites the workspace
    `inverse_cholesky` (max_width + 1, max_width).
    """
    term = start
    column_offset = 0
    for group_index in range(len(groups.terms) + 1):
        next_group_term = (
            min(groups.terms[group_index], stop) if group_index < len(groups.terms) else stop
        )
        if next_group_term >= term:
            _score_columns(
                cross_products, sums, baseline, term, next_group_term, term + column_offset, out
            )
            if next_group_term == stop:
                break
            _score_group(
                cross_products,
                groups.first_columns[group_index],
                sums,
                groups,
                group_index,
                baseline,
                inverse_cholesky,
                out,
                next_group_term,
            )
            term = next_group_term + 1
        column_offset += groups.widths[group_index] - 1


@kernel
def score_groups(
    cross_products: Floats,
    sums: ColumnSums,
    groups: ColumnGroups,
    baseline: BaselineFit,
    inverse_cholesky: Floats,
    out: Scores,
) -> None:
    """Overwrite `out`, which has one term per group, with the tests of `groups`.

    `cross_products` (responses, total width) holds xᵀr for the columns of these groups only. Also
    overwrites the workspace `inverse_cholesky` (max_width + 1, max_width).
    """
    product_offset = 0
    for group_index in range(len(groups.terms)):
        _score_group(
            cross_products,
            product_offset,
            sums,
            groups,
            group_index,
            baseline,
            inverse_cholesky,
            out,
            group_index,
        )
        product_offset += groups.widths[group_index]
