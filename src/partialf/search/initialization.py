"""The choice of a search's coordinate system, and the saturation check of its initial model."""

from math import inf

from partialf.arrays import Ints
from partialf.inference.sandwich import Sandwich
from partialf.inference.solution import Solution
from partialf.linalg.absorption import find_wide_factors
from partialf.linalg.coordinates import (
    Coordinates,
    RowCoordinates,
    TriangularCoordinates,
    compute_triangular_coordinates,
)
from partialf.linalg.indicator_sets import find_indicator_sets, summarize_with_indicator_sets
from partialf.linalg.problem import Problem, check_model_width
from partialf.linalg.subspace import Subspace
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.categorical import CategoricalSource

# A Gram matrix costs as much as the passes of a search at a column count of
# _GRAM_BASE_COLUMNS + _GRAM_COLUMNS_PER_ADDITION × (columns added).
_GRAM_BASE_COLUMNS = 48
_GRAM_COLUMNS_PER_ADDITION = 3
_MIN_ASPECT_RATIO = 32
"""The minimum rows per column at which a remote source's Gram matrix saves memory."""
# For a copy of X that exceeds the cache, products are slower than even inaccurate look-ahead.
_MAX_COPIED_ELEMENTS = 3 * 2**20
# Above this row count, computing the rank of a wide model would noticeably delay the error.
_MAX_RANK_CHECK_ROWS = 512


def create_coordinates(
    problem: Problem, members: Ints, expected_steps: float, appends_columns: bool
) -> Coordinates:
    """Return the cheapest coordinates for a search of `expected_steps` from the terms `members`.

    A search that `appends_columns` requires a `Subspace`, which alone can project new columns.
    """
    X = problem.X
    row_count = problem.row_set.size
    columns = problem.terms.get_columns(members)
    sizes = get_block_sizes()
    if not appends_columns:
        added_column_count = expected_steps * max(X.column_count, 1) / max(problem.terms.count, 1)
        break_even_columns = _GRAM_BASE_COLUMNS + _GRAM_COLUMNS_PER_ADDITION * added_column_count
        max_gram_columns = max(min(break_even_columns, sizes.max_gram_columns), 4 * len(columns))
        if X.cost.is_remote and _MIN_ASPECT_RATIO * X.column_count < row_count:
            # A `Subspace` would make several passes, and store dozens of whole columns.
            max_gram_columns = max(max_gram_columns, 8 * sizes.max_gram_columns)
        if X.column_count < row_count and X.column_count <= max_gram_columns:
            return _factorize_columns(problem)
        has_lookahead = row_count > sizes.min_lookahead_rows
        max_elements = sizes.max_copied_elements // 4 if has_lookahead else _MAX_COPIED_ELEMENTS
        is_copy_cheap = X.cost.shares_reads and not X.cost.is_remote
        if is_copy_cheap and X.column_count * row_count <= max_elements:
            return RowCoordinates(problem)
    check_model_width(len(columns))
    return Subspace(problem, columns)


def _factorize_columns(problem: Problem) -> TriangularCoordinates:
    """Return the triangular coordinates of all columns, exploiting complete sets of indicators."""
    X = problem.X
    is_wide = X.column_count > get_block_sizes().max_gram_columns // 4
    is_applicable = is_wide and problem.row_set.is_centred and not X.cost.is_remote
    if is_applicable and (sets := find_indicator_sets(X)):
        return TriangularCoordinates(summarize_with_indicator_sets(problem, sets))
    return compute_triangular_coordinates(problem)


def find_absorbable_factors(
    problem: Problem, absorbed_terms: Ints, sandwich: Sandwich | None
) -> dict[int, CategoricalSource]:
    """Return the factors that a search absorbs while they are in its model, keyed by term.

    The result has the `absorbed_terms` and the wide factors. A robust test needs explicit columns,
    so with a `sandwich` a wide candidate is included only if it has too many df for a robust test.
    """
    factors = find_wide_factors(problem)
    if sandwich:
        max_df = sandwich.get_df(inf)
        factors = {
            term: factor
            for term, factor in factors.items()
            if term in problem.covariates or factor.shape[1] > max_df
        }
    return factors | find_factors(problem, absorbed_terms)


def find_factors(problem: Problem, terms: Ints) -> dict[int, CategoricalSource]:
    """Return the `terms` that are stored as the codes of a factor, keyed by term."""
    return {
        term: factor
        for term in terms.tolist()
        if (factor := problem.X.find_factor(problem.terms.starts.item(term)))
    }


def is_saturated(problem: Problem, members: Ints) -> bool:
    """Return whether the model of the terms `members` leaves no residual degree of freedom."""
    row_set = problem.row_set
    column_count = len(problem.terms.get_columns(members))
    if column_count + row_set.is_centred < row_set.df_total:
        return False
    if row_set.size > _MAX_RANK_CHECK_ROWS or column_count > 4 * _MAX_RANK_CHECK_ROWS:
        return True
    return Solution(problem.copy_terms(members)).df_resid <= 0
