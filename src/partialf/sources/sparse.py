"""SciPy sparse matrices."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.sources.base import AccessCost, ColumnSource, get_epsilon_array
from partialf.sources.rows import ALL_ROWS, RowSet


class CorruptSparseError(ValueError):
    """The index arrays of a CSR or CSC matrix are inconsistent with its shape, `args[0]`."""

    def __str__(self) -> str:
        return (
            "The indptr and indices of the sparse matrix X must be consistent with its shape "
            f"{self.args[0]}; got an unsorted indptr or an out-of-range index. Rebuild X; "
            "X.check_format() reports the invalid array."
        )


def replace_sparse_data(matrix: Any, data: NDArray[Any]) -> Any:
    """Return a CSR or CSC matrix that shares the indices of `matrix` and stores `data`."""
    return type(matrix)((data, matrix.indices, matrix.indptr), matrix.shape)


def _check_structure(matrix: Any, check_indices: bool) -> None:
    indptr = matrix.indptr
    major_length, minor_length = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    is_sorted = len(indptr) == major_length + 1 and not np.count_nonzero(indptr[1:] < indptr[:-1])
    entry_count = min(len(matrix.indices), len(matrix.data))
    if not (is_sorted and indptr[0] >= 0 and indptr[-1] <= entry_count):
        raise CorruptSparseError(matrix.shape)
    if check_indices:
        indices = matrix.indices[: indptr[-1]]
        if indices.min(initial=0) < 0 or indices.max(initial=-1) >= minor_length:
            raise CorruptSparseError(matrix.shape)


class SparseSource(ColumnSource):
    """The rows `selection` (None for all) of a sparse `matrix`."""

    cost = AccessCost(shares_reads=False)

    def __init__(self, matrix: Any, selection: Ints | None = None) -> None:
        if matrix.format not in ("csr", "csc"):
            matrix = matrix.tocsc()
        # The kernels check the indices, but SciPy's row indexing would dereference them first.
        _check_structure(matrix, check_indices=selection is not None)
        if not matrix.has_canonical_format:  # Duplicate entries must be summed before squaring.
            matrix = matrix.copy()
            matrix.sum_duplicates()
        if matrix.dtype.char in "eg":
            matrix = matrix.astype(np.float64)
        self._input_matrix = matrix
        self._selection = selection
        self.matrix = matrix if selection is None else matrix[selection]
        self.shape = self.matrix.shape
        self.epsilon = get_epsilon_array(matrix.dtype)

    @cached_property
    def csc(self) -> Any:
        """The selected rows in CSC format."""
        return self.matrix.tocsc()

    @cached_property
    def csr(self) -> Any:
        """The selected rows in CSR format."""
        return self.matrix.tocsr()

    def read_columns(self, rows: Ints | slice, columns: Ints) -> Floats:
        is_all_rows = isinstance(rows, slice) and rows == ALL_ROWS
        is_csr_sample = self.matrix.format == "csr" and not isinstance(rows, slice)
        if is_csr_sample or (len(columns) * 2 > self.shape[1] and not is_all_rows):
            block = self.csr[rows][:, columns]
        else:
            block = self.csc[:, columns][rows]
        return np.asarray(block.T.astype(np.float64).toarray(order="C"))

    def select_rows(self, row_set: RowSet) -> SparseSource:
        if row_set.selection is self._selection:
            return self
        result = SparseSource(self._input_matrix, row_set.selection)
        result.epsilon = self.epsilon
        return result

    def impute_missing(self, fill_values: Floats) -> SparseSource:
        matrix = self._input_matrix
        missing_entries = np.isnan(matrix.data).nonzero()[0]
        if not len(missing_entries):
            return self
        if matrix.format == "csr":
            columns = matrix.indices[missing_entries]
        else:
            columns = matrix.indptr.searchsorted(missing_entries, "right") - 1
        data = matrix.data.astype(np.float64)
        data[missing_entries] = fill_values[columns]
        result = SparseSource(replace_sparse_data(matrix, data), self._selection)
        result.epsilon = self.epsilon
        return result
