"""The rows of a search's model, for the tests that its coordinates cannot provide."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.inference.calibration import ProjectionBasis
from partialf.linalg.absorption import get_absorber
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem
from partialf.linalg.subspace import RowBuffer

_MAX_COPIED_ELEMENTS = 2**25


class ModelVectors:
    """A cache of the whitened, centred response and basis columns of `model`, as it changes."""

    def __init__(self, problem: Problem, model: Model) -> None:
        self.problem = problem
        """The problem of `model`. A replacement must start with the same terms."""
        self.model = model
        row_set = problem.row_set
        self.response = self._centre_vectors(problem.whiten_responses()[0])
        """The whitened, centred response, of shape (1, rows)."""
        intercept_count = int(model.has_intercept)
        self.basis_columns = model.basis_columns[:intercept_count]
        """The column indices of the basis that `update_basis` last returned."""
        self._basis_vectors = RowBuffer(row_set.size)
        self._basis_vectors.append_rows(intercept_count)[:] = row_set.unit_constant
        self._cached_columns: list[int] = []
        self._cached_vectors: Floats = np.empty(0)
        X = problem.X
        if X.cost.is_remote and X.column_count <= X.scheduler.get_batch_width(row_set.size):
            X.read_columns(np.arange(X.column_count))  # One fetch fills the source's cache.

    def _centre_vectors(self, vectors: Floats) -> Floats:
        if self.model.has_intercept:
            unit_constant = self.problem.row_set.unit_constant
            vectors -= (vectors @ unit_constant)[:, None] * unit_constant
        return vectors

    def read_centred_columns(self, columns: Ints) -> Floats:
        """Return whitened, centred `columns`. The result for the last `columns` is cached."""
        if columns.tolist() != self._cached_columns:
            self._cached_columns = columns.tolist()
            vectors = self.problem.X.read_whitened_columns(columns)
            self._cached_vectors = self._centre_vectors(vectors)
        return self._cached_vectors

    def update_basis(self) -> ProjectionBasis:
        """Read the model columns that changed since the last call, and return the basis."""
        columns = self.model.basis_columns
        length = min(len(self.basis_columns), len(columns))
        is_unchanged = columns[:length] == self.basis_columns[:length]
        prefix_length = int(np.append(is_unchanged, False).argmin())
        row_count = self.problem.row_set.size
        is_full = len(columns) > self._basis_vectors.capacity
        if is_full and prefix_length * row_count > _MAX_COPIED_ELEMENTS:
            # The columns are read again, since a copy would double the peak memory.
            prefix_length = int(self.model.has_intercept)
            self._basis_vectors = RowBuffer(row_count, 3 * len(columns) // 2)
            self._basis_vectors.append_rows(prefix_length)[:] = self.problem.row_set.unit_constant
        self._basis_vectors.truncate_rows(prefix_length)
        batch_width = max(_MAX_COPIED_ELEMENTS // 4 // row_count, 1)
        for start in range(prefix_length, len(columns), batch_width):
            new_vectors = self.read_centred_columns(columns[start : start + batch_width])
            self._basis_vectors.append_rows(len(new_vectors))[:] = new_vectors
        self.basis_columns = columns
        inverse = self.model.factorization.inverse.copy()
        if self.model.has_intercept:  # The columns are centred, and the constant has unit norm.
            inverse[:, 0] = 0.0
            inverse[0, 0] = 1.0
        return ProjectionBasis(self._basis_vectors.rows, inverse, get_absorber(self.problem))

    def compute_term_complement(self, basis: ProjectionBasis, term: int, df: int) -> Floats:
        """Return the coordinates (rank, `df`) of the subspace that only `term` adds to the model.

        The coordinate vectors are orthonormal, and refer to the orthonormal form of `basis`.
        """
        assert basis.inverse is not None
        terms = self.problem.terms
        # A term's columns of the inverse span the complement of all other basis columns.
        complement = basis.inverse[:, terms.match_columns(term, self.basis_columns)]
        if complement.shape[1] == 1:
            return np.asarray(complement / np.linalg.norm(complement))
        complement = np.linalg.qr(complement)[0]
        if complement.shape[1] == df:
            return complement
        # Without the term, the aliased columns of other terms span some of these directions.
        aliased_columns = self.model.aliased_columns
        vectors = self.read_centred_columns(
            aliased_columns[~terms.match_columns(term, aliased_columns)]
        )
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        coordinates = vectors @ basis.columns.T @ basis.inverse.T / np.where(norms, norms, 1.0)
        return np.asarray(complement @ np.linalg.svd(coordinates @ complement)[2][-df:].T)
