"""The R factor of [1, X, y], which is a sufficient statistic for least squares.

R has the same column norms and inner products as the whitened data. One pass over batches of
rows computes it, and fitting any subset of the columns then requires no rows.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from partialf.arrays import Floats, pad_matrix
from partialf.kernels.inverse import compute_max_variance_inflation
from partialf.linalg.absorbed_rows import enable_row_reads
from partialf.linalg.factorization import invert_triangle
from partialf.linalg.problem import Problem, check_model_width, compute_tolerances
from partialf.matrix.design_matrix import DesignMatrix

# A Cholesky factor loses log10 of the largest variance inflation factor in significant digits.
_MAX_INFLATION = 1e5
_QR_BLOCK_SIZE = 32


def compute_cholesky_factor(gram: Floats, max_inflation: float) -> tuple[Floats, Floats] | None:
    """Return the upper Cholesky factor R of `gram`, and R⁻ᵀ.

    Return None if `gram` is not positive definite or a variance inflation factor exceeds
    `max_inflation`. The check uses the inverse, because pivots do not reveal ill-conditioning.
    """
    cholesky_factor, error_code = lapack.dpotrf(gram.T, lower=1)
    if error_code:
        return None
    R = cholesky_factor.T
    T = invert_triangle(R)
    return (R, T) if compute_max_variance_inflation(R, T, len(R)) <= max_inflation else None


def _compute_gram(tile: Floats) -> Floats:
    return np.asarray(tile.dot(tile.T))


def _merge_grams(grams: Sequence[Floats]) -> Floats:
    return reduce(np.add, grams)


def _compute_r_factor(tile: Floats) -> Floats:
    return np.asarray(np.linalg.qr(tile.T, mode="r"))


def _merge_r_factors(factors: Sequence[Floats]) -> Floats:
    """Return the R factor of the vertically stacked `factors`, by triangular-pentagonal QR."""
    column_count = factors[0].shape[1]
    merged_factor = pad_matrix(factors[0], column_count, column_count)
    for factor in factors[1:]:
        merged_factor = lapack.dtpqrt(
            len(factor), min(column_count, _QR_BLOCK_SIZE), merged_factor, factor
        )[0]
    return np.ascontiguousarray(merged_factor)


class TriangularSummary(NamedTuple):
    """The R factor of the whitened columns [1, X, y], with their shifts and tolerances."""

    R: Floats
    """The upper triangular factor, with columns for the constant, X and the response."""
    inverse: Floats | None
    """R⁻ᵀ if R is a well-conditioned Cholesky factor, otherwise None."""
    tolerances: Floats
    """For each column of R, a bound on the norm of its rounding error."""
    shifts: Floats
    """For each column of R, the value that was subtracted from the data before weighting."""
    response_index: int
    """The column of R that contains the response. Only appended columns follow it."""

    @classmethod
    def from_problem(cls, problem: Problem) -> TriangularSummary:
        """Factorise by row batches: by Cholesky if well-conditioned, otherwise by QR."""
        column_count = problem.X.column_count
        check_model_width(column_count)
        X = enable_row_reads(problem.X)
        y = problem.y[0]
        row_set = problem.row_set
        shifts = np.zeros(column_count + 2)
        if row_set.is_centred:
            shifts[1:-1] = X.backend.read_anchor_row(np.arange(column_count))
            shifts[-1] = y.item(row_set.anchor_row)
        epsilon = np.zeros(column_count + 2)
        epsilon[1:-1] = X.epsilon
        epsilon[-1:] = problem.y_epsilon
        gram = X.backend.reduce_rows(shifts, y, _compute_gram, _merge_grams)
        constant_products = gram[0] / row_set.constant_norm
        tolerances = compute_tolerances(
            row_set, gram.diagonal().copy(), constant_products, shifts.copy(), epsilon
        )
        R, inverse = compute_cholesky_factor(gram, _MAX_INFLATION) or (None, None)
        if R is None:
            R = X.backend.reduce_rows(shifts, y, _compute_r_factor, _merge_r_factors)
        return cls(R, inverse, tolerances, shifts, column_count + 1)

    def append_columns(
        self, X: DesignMatrix, y: Floats, columns: Floats, epsilon: Floats
    ) -> TriangularSummary | None:
        """Return the summary of `X` and `y` extended by the raw `columns` (columns, rows).

        This is a block Cholesky update. The method returns None if the result would be
        ill-conditioned.
        """
        if self.inverse is None:
            return None
        row_set = X.row_set
        shifts = row_set.get_shifts(columns)
        vectors = row_set.whiten_columns(columns.copy(), shifts)
        products = np.column_stack(
            (vectors @ row_set.sqrt_weights, X.backend.compute_moments(vectors).cross_products)
        )
        whitened_y = (y - self.shifts[self.response_index]) * row_set.sqrt_weights
        products = np.insert(products, self.response_index, vectors @ whitened_y, axis=1)
        upper_block = self.inverse @ products.T
        gram = _compute_gram(vectors)
        tolerances = compute_tolerances(
            row_set, gram.diagonal().copy(), upper_block[0].copy(), shifts.copy(), epsilon
        )
        schur_factors = compute_cholesky_factor(gram - upper_block.T @ upper_block, _MAX_INFLATION)
        if schur_factors is None:
            return None
        schur_factor, schur_inverse = schur_factors
        old_size = len(self.R)
        size = old_size + len(columns)
        R = pad_matrix(self.R, size, size)
        R[:old_size, old_size:] = upper_block
        R[old_size:, old_size:] = schur_factor
        inverse = pad_matrix(self.inverse, size, size)
        inverse[old_size:, :old_size] = -schur_inverse @ upper_block.T @ self.inverse
        inverse[old_size:, old_size:] = schur_inverse
        if not compute_max_variance_inflation(R, inverse, size) <= _MAX_INFLATION:
            return None
        tolerances = np.append(self.tolerances, tolerances)
        shifts = np.append(self.shifts, shifts)
        return TriangularSummary(R, inverse, tolerances, shifts, self.response_index)

    def shift_to_means(self) -> TriangularSummary:
        """Return the summary with the column means as shifts, for a model with an intercept.

        The initial shifts are the values of the anchor row, so this removes that row's data.
        """
        R = self.R.copy()
        shifts = self.shifts.copy()
        shifts[1:] += R[0, 1:] / R[0, 0]
        R[0, 1:] = 0.0
        return self._replace(R=R, inverse=None, shifts=shifts)
