"""The triangular summary of a design that has an intercept and complete sets of indicators.

The Gram matrix of such a design is singular, which forces a QR factorisation of the rows at several
times the cost of Cholesky. The last column of each set is exactly 1 minus the sum of its other
columns, so it can be omitted from the factorisation and its coordinates restored afterwards.
"""

import numpy as np

from partialf.arrays import to_index_array
from partialf.linalg.problem import Problem, compute_tolerances
from partialf.linalg.summary import TriangularSummary
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.pool import split_range

# The leading rows that rule out most other columns before any column is read in full.
_SAMPLE_ROWS = 16
# A read of several tiles runs in parallel.
_TILES_PER_BATCH = 4


def find_indicator_sets(X: DesignMatrix) -> list[slice]:
    """Return disjoint ranges of at least two columns whose values sum to 1 in every row."""
    sample = X.read_columns(np.arange(X.column_count), slice(0, min(_SAMPLE_ROWS, X.row_set.size)))
    binary_columns = np.flatnonzero(((sample == 0) | (sample == 1)).all(axis=1))
    if len(binary_columns) < 2:
        return []
    ranges = []
    totals = np.zeros(X.row_set.size)
    start = stop = 0
    batch_width = _TILES_PER_BATCH * X.scheduler.get_batch_width(X.row_set.size)
    for batch in split_range(len(binary_columns), batch_width):
        columns = binary_columns[batch]
        for column, values in zip(columns.tolist(), X.read_columns(columns), strict=True):
            totals += values
            if column != stop or totals.max() != 1:
                start = column
                totals = values
            stop = column + 1
            if stop - start > 1 and totals.min() == 1:
                ranges.append(slice(start, stop))
                start = stop
                totals.fill(0.0)
    return ranges


def summarize_with_indicator_sets(problem: Problem, sets: list[slice]) -> TriangularSummary:
    """Return the summary of `problem`, whose R has no row for the last column of each of `sets`."""
    X = problem.X
    kept_columns = np.delete(np.arange(X.column_count), to_index_array(s.stop - 1 for s in sets))
    summary = TriangularSummary.from_problem(problem._replace(X=X.select_columns(kept_columns)))
    indices = np.concatenate(([0], kept_columns + 1, [X.column_count + 1]))
    R = np.zeros((len(summary.R), X.column_count + 2))
    shifts = np.zeros(X.column_count + 2)
    R[:, indices] = summary.R
    shifts[indices] = summary.shifts
    # Column j of X is column j + 1 of R. The shifted columns of a set sum to 0.
    for columns in sets:
        other_indices = slice(columns.start + 1, columns.stop)
        R[:, columns.stop] = -R[:, other_indices].sum(axis=1)
        shifts[columns.stop] = 1 - shifts[other_indices].sum()
    epsilon = np.concatenate(([0.0], X.get_epsilon(np.arange(X.column_count)), problem.y_epsilon))
    squares = np.einsum("ij,ij->j", R, R)
    constant_products = R[0] * np.sign(R[0, 0])
    tolerances = compute_tolerances(X.row_set, squares, constant_products, shifts.copy(), epsilon)
    return TriangularSummary(R, None, tolerances, shifts, X.column_count + 1)
