"""The coordinates of the columns and the response in an orthonormal basis.

Least squares depends only on norms and inner products, so a `Model` can use any such basis.
"""

from functools import cached_property

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.linalg.problem import Problem, compute_tolerances
from partialf.linalg.summary import TriangularSummary
from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.rows import RowSet


class Coordinates:
    """The constant, the columns and the response as vectors, by default with the constant first.

    `columns` has shape (dimension, columns). The tolerances bound the norms of rounding errors.
    """

    is_complete = True
    """Whether `columns` is up to date for every basis vector."""

    constant = np.ones(1)
    """The leading coordinates of the unit-norm constant. The remaining coordinates are zero."""

    def __init__(
        self,
        constant_norm: float,
        columns: Floats,
        response: Floats,
        tolerances: Floats,
        response_tolerance: Floats,
    ) -> None:
        self.constant_norm = constant_norm
        self.columns = columns
        self.response = response
        self.tolerances = tolerances
        self.response_tolerance = response_tolerance

    @cached_property
    def matrix(self) -> Floats:
        """`columns` as a C-ordered array, which may have additional trailing columns."""
        return np.ascontiguousarray(self.columns)

    @property
    def dimension(self) -> int:
        return len(self.columns)

    def compute_total_squares(self, about_mean: bool) -> float:
        """Return the response's sum of squares about its mean, or otherwise about zero."""
        return float(np.square(self.response[int(about_mean) :]).sum())

    @cached_property
    def is_spanned(self) -> Flags:
        """A mask of the columns that are in the span of the basis."""
        return np.ones(self.columns.shape[1], np.bool_)

    def get_vectors(self, columns: Ints) -> Floats:
        """Return coordinates (columns, dimension) of `columns` in the span of the basis."""
        return np.ascontiguousarray(self.columns.T[columns])

    def compute_vectors(self, columns: Ints, starts: Ints) -> Floats:
        """Return coordinates of any `columns`, valid within each group delimited by `starts`."""
        return self.get_vectors(columns)

    def update_coordinates(self) -> None:
        """Compute the coordinates of all columns for newly added basis vectors."""

    def get_matrix_and_squares(self) -> tuple[DesignMatrix, Floats]:
        """Return a matrix with the same Gram matrix as the columns, and their squared norms."""
        matrix = DesignMatrix.from_array(self.columns, RowSet(self.dimension, is_centred=False))
        return matrix, np.einsum("ij,ij->j", self.columns, self.columns)


class TriangularCoordinates(Coordinates):
    """The columns of the R factor of a `TriangularSummary` as coordinates, for tall data."""

    def __init__(self, summary: TriangularSummary) -> None:
        R, _, tolerances, shifts, response_index = summary
        x_indices: slice | Ints = slice(1, -1)
        if response_index != len(tolerances) - 1:
            x_indices = np.delete(np.arange(len(tolerances)), [0, response_index])
        self.summary = summary
        self.shifts = shifts[x_indices]
        self.response_shift = shifts[response_index]
        super().__init__(
            R.item(0),
            R[:, x_indices],
            R[:, response_index],
            tolerances[x_indices],
            tolerances[response_index : response_index + 1],
        )

    @property
    def shifted_means(self) -> Floats:
        """The weighted mean of each column minus its shift."""
        return np.asarray(self.columns[0] / self.constant_norm)


class RowCoordinates(Coordinates):
    """The whitened values as coordinates, for wide data that is small enough to copy."""

    def __init__(self, problem: Problem) -> None:
        X = self._X = problem.X
        row_set = problem.row_set
        self.constant = row_set.unit_constant
        products, self._squared_norms, shifts, _ = X.backend.compute_moments(self.constant[None])
        columns = X.backend.read_whitened_rows(np.arange(X.column_count), shifts)
        responses, response_tolerance = problem.whiten_responses()
        tolerances = compute_tolerances(
            row_set, self._squared_norms, products[0], shifts, X.epsilon
        )
        super().__init__(
            row_set.constant_norm, columns, responses[0], tolerances, response_tolerance
        )

    def compute_total_squares(self, about_mean: bool) -> float:
        deviations = self.response
        if about_mean:
            deviations = deviations - (deviations @ self.constant) * self.constant
        return float(deviations @ deviations)

    def get_matrix_and_squares(self) -> tuple[DesignMatrix, Floats]:
        return self._X, self._squared_norms


def compute_triangular_coordinates(problem: Problem) -> TriangularCoordinates:
    """Factorise all columns of `problem`, and return their coordinates in the basis Q."""
    return TriangularCoordinates(TriangularSummary.from_problem(problem))
