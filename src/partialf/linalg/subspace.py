"""Coordinates for wide data, in a basis that grows by one block of columns per pass over X.

The basis spans the constant, the response and a subset of the columns. Every model uses only such
columns, so a search step operates on coordinates and does not read the rows.
"""

from collections.abc import Callable
from functools import reduce
from operator import isub

import numpy as np

from partialf.arrays import Floats, Ints, pad_matrix
from partialf.kernels.qr_updates import extend_basis
from partialf.linalg.coordinates import Coordinates
from partialf.linalg.problem import Problem, compute_tolerances
from partialf.linalg.summary import compute_cholesky_factor
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes

# A residual below this fraction of its vector's norm is rounding error from the projection.
_RESIDUAL_TOLERANCE = 1e-15
# Cholesky QR loses orthogonality in proportion to the variance inflation of the block.
_MAX_VARIANCE_INFLATION = 100.0


class RowBuffer:
    """A growable matrix of fixed row length, with amortised appends."""

    def __init__(self, row_length: int, capacity: int = 0) -> None:
        self._buffer = np.empty((capacity, row_length))
        self.rows = self._buffer[:0]

    @property
    def capacity(self) -> int:
        """The row count above which `append_rows` copies the rows to a larger buffer."""
        return len(self._buffer)

    def append_rows(self, count: int) -> Floats:
        """Append `count` uninitialised rows, and return a view of them."""
        row_count, row_length = self.rows.shape
        if row_count + count > len(self._buffer):
            self._buffer = np.empty(
                (max(2 * row_count, row_count + count, min(64, 2**23 // row_length)), row_length)
            )
            self._buffer[:row_count] = self.rows
        self.rows = self._buffer[: row_count + count]
        return self.rows[row_count:]

    def truncate_rows(self, count: int) -> None:
        """Keep only the first `count` rows."""
        self.rows = self._buffer[:count]


def _map_tiles[Result](function: Callable[[slice], Result], A: Floats, B: Floats) -> list[Result]:
    """Map `function` over column slices that are sized to keep both A and B in cache."""
    tiles = split_range(A.shape[1], 4 * get_block_sizes().tile_elements // (len(A) + len(B) + 1))
    return [function(slice(None))] if len(tiles) == 1 else map_parallel(function, tiles)


def compute_cross_products(A: Floats, B: Floats) -> Floats:
    """Return ``A @ B.T``, computed in cache-sized tiles."""
    return reduce(np.add, _map_tiles(lambda tile: A[:, tile] @ B[:, tile].T, A, B))


def multiply_rows(coefficients: Floats, B: Floats) -> Floats:
    """Return ``coefficients @ B``, computed in cache-sized tiles."""
    product = np.empty((len(coefficients), B.shape[1]))
    _map_tiles(lambda tile: np.matmul(coefficients, B[:, tile], out=product[:, tile]), product, B)
    return product


def subtract_product(A: Floats, coefficients: Floats, B: Floats) -> None:
    """Compute ``A -= coefficients @ B`` in cache-sized tiles."""
    product = np.multiply if len(B) == 1 else np.matmul  # matmul is slow for outer products.
    _map_tiles(lambda tile: isub(A[:, tile], product(coefficients, B[:, tile])), A, B)


def _project_out_basis(basis: Floats, block: Floats, coefficients: Floats | None = None) -> Floats:
    """Project `basis` out of the rows of `block` in place, and return the coefficients.

    A second projection is applied if the first leaves more than rounding error. `coefficients` is
    ``block @ basis.T``, if the caller has already computed it.
    """
    initial_coefficients = (
        compute_cross_products(block, basis) if coefficients is None else coefficients
    )

    def project_tile(tile: slice) -> tuple[Floats, Floats]:
        residuals, basis_tile = block[:, tile], basis[:, tile]
        residuals -= initial_coefficients @ basis_tile
        return residuals @ basis_tile.T, np.vecdot(residuals, residuals)

    corrections, squares = (
        reduce(np.add, sums) for sums in zip(*_map_tiles(project_tile, block, basis), strict=True)
    )
    if np.count_nonzero(np.vecdot(corrections, corrections) > _RESIDUAL_TOLERANCE**2 * squares):
        subtract_product(block, corrections, basis)
        return initial_coefficients + corrections
    return initial_coefficients


def _orthogonalize_block(
    basis: RowBuffer, block: Floats, min_squares: Floats, coefficients: Floats | None = None
) -> Floats:
    """Extend `basis` to span the rows of `block`, and return their coordinates.

    `block` is overwritten. A residual whose squared norm is below `min_squares` adds no basis
    vector. An ill-conditioned block is bisected and processed recursively.
    """
    previous_count = len(basis.rows)
    if block.size * (previous_count + len(block)) <= get_block_sizes().task_elements // 2:
        basis.append_rows(len(block))
        coordinates = np.zeros((len(block), previous_count + len(block)))
        basis.truncate_rows(
            extend_basis(basis.rows, previous_count, block, min_squares, coordinates)
        )
        return coordinates[:, : len(basis.rows)]
    coefficients = _project_out_basis(basis.rows, block, coefficients)
    gram = compute_cross_products(block, block)
    nonzero_rows = (gram.diagonal() > min_squares).nonzero()[0]
    if not len(nonzero_rows):
        return coefficients
    if len(nonzero_rows) < len(block):
        block, min_squares, gram = (
            block[nonzero_rows],
            min_squares[nonzero_rows],
            gram[np.ix_(nonzero_rows, nonzero_rows)],
        )
    if factors := compute_cholesky_factor(gram, _MAX_VARIANCE_INFLATION):
        new_vectors = basis.append_rows(len(block))
        _map_tiles(
            lambda tile: np.matmul(factors[1], block[:, tile], out=new_vectors[:, tile]),
            block,
            new_vectors,
        )
        coordinates = pad_matrix(coefficients, len(coefficients), len(basis.rows))
        coordinates[nonzero_rows, previous_count:] = factors[0].T
        return coordinates
    half_results = [
        (rows, _orthogonalize_block(basis, block[rows], min_squares[rows]))
        for rows in split_range(len(block), len(block) - 1)
    ]
    coordinates = pad_matrix(coefficients, len(coefficients), len(basis.rows))
    for rows, half_coordinates in half_results:
        coordinates[nonzero_rows[rows], : half_coordinates.shape[1]] += half_coordinates
    return coordinates


def _compute_min_squares(block: Floats) -> Floats:
    """Return the squared norm below which the residual of each row is rounding error."""
    return np.asarray(_RESIDUAL_TOLERANCE**2 * np.vecdot(block, block))


class Subspace(Coordinates):
    """The coordinates of all columns in a basis that spans only a subset of the columns."""

    def __init__(self, problem: Problem, columns: Ints) -> None:
        self.X = problem.X
        row_set = problem.row_set
        self._basis, self._columns = RowBuffer(row_set.size), RowBuffer(self.X.column_count)
        self._basis.append_rows(1)[0] = row_set.unit_constant
        response, response_tolerance = problem.whiten_responses()
        self._response = _orthogonalize_block(
            self._basis, response, _compute_min_squares(response)
        )[0]
        block = self.X.read_whitened_columns(columns)
        coordinates = np.empty((0, len(self.basis)))
        if len(block):
            coordinates = _orthogonalize_block(self._basis, block, _compute_min_squares(block))
        cross_products, self.squares, shift, _ = self.X.backend.compute_moments(self.basis)
        tolerances = compute_tolerances(
            row_set, self.squares, cross_products[0], shift, self.X.epsilon
        )
        self.is_spanned = np.zeros(self.X.column_count, np.bool_)
        super().__init__(
            row_set.constant_norm, cross_products, self._response, tolerances, response_tolerance
        )
        self._store_spanned_coordinates(columns, coordinates)
        self._store_unspanned_coordinates(cross_products)

    @property
    def basis(self) -> Floats:
        return self._basis.rows

    def get_matrix_and_squares(self) -> tuple[DesignMatrix, Floats]:
        return self.X, self.squares

    def extend_basis(self, columns: Ints) -> None:
        """Extend the basis to span `columns`. Other columns then require `update_coordinates`."""
        block = self.X.read_whitened_columns(columns)
        min_squares = _RESIDUAL_TOLERANCE**2 * self.squares[columns]
        self._store_spanned_coordinates(
            columns,
            _orthogonalize_block(self._basis, block, min_squares, self.get_vectors(columns)),
        )

    def update_coordinates(self) -> None:
        """Compute all columns' coordinates on any new basis vectors, in one pass over X."""
        if not self.is_complete:
            self._store_unspanned_coordinates(
                self.X.backend.compute_moments(self.basis[self._updated_dimension :]).cross_products
            )

    def _store_spanned_coordinates(self, columns: Ints, coordinates: Floats) -> None:
        """Store the `coordinates` of `columns`, which the basis now spans."""
        new_rows = self._columns.append_rows(len(self.basis) - len(self._columns.rows))
        new_rows[:, self.is_spanned.nonzero()[0]] = 0.0
        self.matrix = self._columns.rows
        self.is_complete = self.is_complete and not len(new_rows)
        self.columns = self.matrix[:, : self.X.column_count]
        self.columns[:, columns] = coordinates.T
        self.is_spanned[columns] = True
        self.response = pad_matrix(self._response[None], 1, self.dimension)[0]

    def _store_unspanned_coordinates(self, cross_products: Floats) -> None:
        """Store `cross_products` on the newest basis vectors for the unspanned columns."""
        new_rows = self.columns[-len(cross_products) :]
        spanned_columns = self.is_spanned.nonzero()[0]
        cross_products[:, spanned_columns] = new_rows[:, spanned_columns]
        new_rows[:] = cross_products
        self._updated_dimension = self.dimension
        self.is_complete = True

    def append_columns(self, combined_matrix: DesignMatrix, X: DesignMatrix) -> None:
        """Append `X`, the trailing columns of `combined_matrix`, reading only `X`."""
        cross_products, squares, shift, _ = X.backend.compute_moments(self.basis)
        tolerances = compute_tolerances(X.row_set, squares, cross_products[0], shift, X.epsilon)
        previous_count = self.X.column_count
        self.X = combined_matrix
        if self.X.column_count > self.matrix.shape[1]:
            self._columns = RowBuffer(self.X.column_count + max(self.X.column_count // 8, 1024))
            self._columns.append_rows(self.dimension)[:, :previous_count] = self.columns
        self.matrix = self._columns.rows
        self.columns = self.matrix[:, : self.X.column_count]
        self.columns[:, previous_count:] = cross_products
        self.squares = np.append(self.squares, squares)
        self.tolerances = np.append(self.tolerances, tolerances)
        self.is_spanned = np.append(self.is_spanned, np.zeros(X.column_count, np.bool_))

    def compute_vectors(self, columns: Ints, starts: Ints) -> Floats:
        """Return the coordinates of `columns`, with extra axes for components outside the basis.

        `starts` holds the offset of each term in `columns`. No other column of X is read.
        """
        unspanned_indices = (~self.is_spanned[columns]).nonzero()[0]
        dimension = self.dimension
        if not len(unspanned_indices):
            return self.get_vectors(columns)
        unspanned_columns = columns[unspanned_indices]
        block = self.X.read_whitened_columns(unspanned_columns)
        min_squares = _RESIDUAL_TOLERANCE**2 * self.squares[unspanned_columns]
        self.columns[:, unspanned_columns] = _project_out_basis(
            self.basis, block, self.get_vectors(unspanned_columns)
        ).T
        residual_squares = np.vecdot(block, block)
        self.is_spanned[unspanned_columns] = residual_squares <= min_squares
        term_offsets = np.searchsorted(unspanned_indices, starts)
        coordinates = pad_matrix(
            self.get_vectors(columns), len(columns), dimension + np.diff(term_offsets).max()
        )
        coordinates[unspanned_indices, dimension] = np.sqrt(residual_squares)
        for term in (np.diff(term_offsets) > 1).nonzero()[0]:
            rows = slice(term_offsets[term], term_offsets[term + 1])
            term_coordinates = _orthogonalize_block(
                RowBuffer(block.shape[1]), block[rows], min_squares[rows]
            )
            coordinates[unspanned_indices[rows], dimension] = 0.0
            coordinates[
                unspanned_indices[rows], dimension : dimension + term_coordinates.shape[1]
            ] = term_coordinates
        return coordinates
