"""A dense source that records how a call reads it, for tests of the number of passes."""

import numpy as np

from partialf.backends.base import create_backend
from partialf.backends.dense import DenseBackend
from partialf.sources.dense import DenseSource


class CountingSource(DenseSource):
    """Wraps an array `X` of shape (rows, columns), and is passed to a public function as X.

    `vector_counts` has one entry per pass over all columns: the number of vectors multiplied.
    `column_reads` has one entry per call of `read_columns`: the indices of the columns copied.
    Row selections of this source append to the same two lists.
    """

    def __init__(self, X):
        super().__init__([X])
        self.vector_counts = []
        self.column_reads = []

    def __copy__(self):
        result = object.__new__(CountingSource)
        vars(result).update(vars(self))
        return result

    @property
    def pass_count(self):
        return len(self.vector_counts)

    def read_columns(self, rows, columns):
        self.column_reads.append(np.arange(self.shape[1])[columns])
        return super().read_columns(rows, columns)


@create_backend.register(CountingSource)
class CountingBackend(DenseBackend):
    """Runs the dense kernels, and records each pass in the source."""

    def compute_moments(self, V, needs_higher_moments=False):
        self.source.vector_counts.append(len(V))
        return super().compute_moments(V, needs_higher_moments)
