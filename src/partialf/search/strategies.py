"""The choice of how a compiled batch multiplies the columns of X with each search's directions.

The choice affects no result. Costs count multiplications with an operand in cache.
"""

from enum import Enum
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from partialf.arrays import Floats
from partialf.kernels.batch_requests import SharedColumns
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem, compute_tolerances
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.search.batch_data import MAX_COPY_ELEMENTS, copy_whitened_rows

NO_SHARED_COLUMNS = SharedColumns(np.empty((0, 0)), np.empty((0, 0)), np.empty(0), np.empty((0, 0)))

# The relative cost of a multiplication inside a large matrix product.
_MATRIX_PRODUCT_COST = 0.25
# Below this vector count, a matrix product with X is limited by memory bandwidth.
_MIN_LOCKSTEP_VECTORS = 10
# Below this size, returning to Python at every step costs more than the matrix product saves.
_MIN_LOCKSTEP_ELEMENTS = 2**17
_SCORE_COST = 25
# The approximate Python overhead of a separate search, and its number of passes over X.
_SEPARATE_SEARCH_COST = 2**24
_SEPARATE_SEARCH_PASSES = 5


class Strategy(Enum):
    """The source of the products of a direction with all columns."""

    COPIES = "each search copies its rows and columns"
    DIRECT = "each search multiplies a shared copy of X"
    GRAM = "each search combines rows of a shared Gram matrix"
    LOCKSTEP = "one matrix product serves a step of many searches"


def estimate_model_cost(rows: Any, columns: Any, initial_rank: Any, steps: Any) -> Any:
    """Return the cost of the QR updates and the scores of a search, for scalars or arrays."""
    return 4.0 * (initial_rank + steps + 1) ** 2 * rows + _SCORE_COST * (steps + 1) * columns


def estimate_separate_cost(rows: Any, columns: Any) -> Any:
    """Return the cost of a search outside a batch, for scalars or arrays."""
    return np.maximum(_SEPARATE_SEARCH_COST, _SEPARATE_SEARCH_PASSES * rows * columns)


def estimate_product_costs(
    row_count: int, column_count: int, step_count: float, member_count: int
) -> dict[Strategy, float]:
    """Return the cost per member of each strategy that is feasible with shared rows and columns."""
    element_count = row_count * column_count
    if element_count > MAX_COPY_ELEMENTS:
        return {}
    costs = {Strategy.DIRECT: (step_count + 1) * element_count}
    if 2 * column_count**2 <= MAX_COPY_ELEMENTS:
        vectors_per_member = 1 + column_count / 2 / member_count
        costs[Strategy.GRAM] = _MATRIX_PRODUCT_COST * vectors_per_member * element_count
    if element_count >= _MIN_LOCKSTEP_ELEMENTS:
        overhead = 1 + _MIN_LOCKSTEP_VECTORS / member_count
        costs[Strategy.LOCKSTEP] = _MATRIX_PRODUCT_COST * overhead * costs[Strategy.DIRECT]
    return costs


def build_shared_columns(data: Problem, strategy: Strategy) -> SharedColumns:
    """Copy the whitened X, and compute the sums that the searches of all responses share."""
    X = data.X
    row_set = data.row_set
    base_model = Factorization(np.empty((0, row_set.size)), np.empty(0), 2)
    if row_set.is_centred:
        base_model.add_constant(row_set.unit_constant, row_set.constant_norm)
    if len(data.covariates):
        base_model.add_columns(*data.read_whitened_columns(data.terms.get_columns(data.covariates)))
    vectors = np.vstack((row_set.unit_constant, base_model.basis[int(row_set.is_centred) :]))
    products, squares, shifts, _ = X.backend.compute_moments(vectors)
    tolerances = compute_tolerances(row_set, squares, products[0], shifts.copy(), X.epsilon)
    coordinates = copy_whitened_rows(X, shifts)
    base_products = products[len(products) - base_model.rank :]
    return SharedColumns(
        coordinates,
        np.array([shifts, squares, products[0], tolerances]),
        squares - np.square(base_products).sum(axis=0),
        _compute_gram(coordinates) if strategy is Strategy.GRAM else NO_SHARED_COLUMNS.gram,
    )


def _compute_gram(matrix: Floats) -> Floats:
    """Return ``matrix.T @ matrix``, computed in parallel by pairs of column blocks."""
    column_count = matrix.shape[1]
    gram = np.empty((column_count, column_count))

    def multiply_blocks(blocks: tuple[slice, slice]) -> None:
        first, second = blocks
        np.matmul(matrix[:, first].T, matrix[:, second], out=gram[first, second])
        if first != second:
            gram[second, first] = gram[first, second].T

    blocks = split_range(column_count, get_block_sizes().blas_block_length)
    # The blocks on the diagonal cost half as much, so they are scheduled last for load balancing.
    pairs = sorted(combinations_with_replacement(blocks, 2), key=lambda pair: pair[0] == pair[1])
    map_parallel(multiply_blocks, pairs)
    return gram


def multiply_directions(directions: Floats, coordinates: Floats, out: Floats) -> None:
    """Overwrite `out` with ``directions @ coordinates``, in parallel by column blocks."""

    def multiply_block(columns: slice) -> None:
        np.matmul(directions, coordinates[:, columns], out=out[:, columns])

    column_count = coordinates.shape[1]
    block_width = max(column_count // 32, get_block_sizes().blas_block_length // 2)
    map_parallel(multiply_block, split_range(column_count, block_width))
