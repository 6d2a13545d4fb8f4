"""Passes over sparse matrices, which are centred implicitly and never converted to dense."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.backends.base import Moments, ProductBackend, create_backend
from partialf.kernels.sparse_moments import add_csr_moments, compute_csc_moments
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import ALL_ROWS
from partialf.sources.sparse import CorruptSparseError, SparseSource, replace_sparse_data


@create_backend.register(SparseSource)
class SparseBackend(ProductBackend):
    """Uses a shift of zero, which preserves sparsity. The model projects out the constant."""

    source: SparseSource

    def get_shifts(self, columns: Ints) -> Floats:
        return np.zeros(len(columns))

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        values = self.source.read_columns(rows, columns)
        return self.row_set.whiten_columns(values, self.get_shifts(columns), rows)

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        matrix, row_set = self.source.matrix, self.row_set
        is_csr = matrix.format == "csr"
        # The kernels process the vectors in pairs, after the weights in column 0.
        row_factors = np.zeros((row_set.size, 1 + len(V) + len(V) % 2))
        row_factors[:, 0] = row_set.weights
        row_factors[:, 1 : 1 + len(V)] = (V * row_set.sqrt_weights).T
        # Each range of rows allocates a buffer for all columns, so CSR uses few tasks.
        task_count = matrix.nnz // (get_block_sizes().task_elements // 4) + 1
        task_count = min(task_count, 4 if is_csr else 64)
        major_length = len(matrix.indptr) - 1
        ranges = split_range(major_length, (major_length - 1) // task_count + 1)
        sum_count = row_factors.shape[1] + (2 if needs_higher_moments else 0)
        buffers = np.zeros((len(ranges) if is_csr else 1, self.column_count, sum_count))
        kernel = add_csr_moments if is_csr else compute_csc_moments
        arrays = matrix.indptr, matrix.indices, matrix.data

        def accumulate_range(index: int) -> bool:
            start, stop = ranges[index].start, ranges[index].stop
            return kernel(
                arrays,
                start,
                stop,
                row_factors,
                buffers[index if is_csr else 0],
                needs_higher_moments,
            )

        if not all(map_parallel(accumulate_range, range(len(ranges)))):
            raise CorruptSparseError(matrix.shape)
        total = np.ascontiguousarray(reduce(np.add, buffers).T)
        powers = total[row_factors.shape[1] :]
        return Moments(total[1 : 1 + len(V)], total[0], np.zeros(self.column_count), powers)

    def compute_filtered_squares(self, row_filter: Any) -> Floats:
        filtered_matrix = (row_filter * self.row_set.sqrt_weights).tocsr() @ self.source.csr
        return np.bincount(
            filtered_matrix.indices, filtered_matrix.data**2, self.column_count
        ).astype(np.float64)

    def compute_observed_sums(self) -> Floats:
        matrix, weights = self.source.matrix, self.row_set.weights
        is_missing = np.isnan(matrix.data)
        missing_weights = weights @ replace_sparse_data(matrix, is_missing)
        sums = weights @ replace_sparse_data(matrix, np.where(is_missing, 0, matrix.data))
        return np.array([sums, weights.sum() - missing_weights])

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        block = self.source.csc[:, columns].astype(np.float64)
        entry_scales = np.repeat(scales, np.diff(block.indptr))
        block.data *= self.row_set.sqrt_weights[block.indices] * entry_scales
        return np.asarray(block.astype(V.dtype).T @ V.T)
