"""The nesting check and the extra sum of squares for two fits of the same response."""

import numpy as np

from partialf.inference.solution import Solution
from partialf.matrix.terms import Terms

_FINGERPRINT_ROW_COUNT = 64


def is_nested(reduced_solution: Solution, full_solution: Solution) -> bool:
    """Return whether the columns of `full_solution` span every column of `reduced_solution`."""
    if reduced_solution.model.has_intercept and not full_solution.model.has_constant:
        return False
    # Identical columns are nested without a factorisation. Match them on a subsample, then compare
    # all rows.
    reduced_X = reduced_solution.verify_problem().X
    full_X = full_solution.verify_problem().X
    rows = slice(None, None, reduced_X.row_set.size // _FINGERPRINT_ROW_COUNT + 1)
    column_by_fingerprint = {
        values.tobytes(): column
        for column, values in zip(
            full_solution.columns, full_X.read_columns(full_solution.columns, rows), strict=True
        )
    }

    def is_shared(column: int, fingerprint: bytes) -> bool:
        return fingerprint in column_by_fingerprint and np.array_equal(
            reduced_X.read_columns(np.array([column])),
            full_X.read_columns(np.array([column_by_fingerprint[fingerprint]])),
        )

    subsample = reduced_X.read_columns(reduced_solution.columns, rows)
    is_unmatched = [
        not is_shared(column, values.tobytes())
        for column, values in zip(reduced_solution.columns, subsample, strict=True)
    ]
    unmatched_columns = reduced_solution.columns[is_unmatched]
    if not len(unmatched_columns):
        return True
    combined_solution = full_solution.append_columns(
        reduced_X.read_columns(unmatched_columns),
        reduced_X.get_epsilon(unmatched_columns),
        Terms(len(unmatched_columns)),
    )
    return combined_solution.model.rank == full_solution.model.rank


def compute_extra_sum_of_squares(reduced_solution: Solution, full_solution: Solution) -> float:
    """Return RSS(reduced) − RSS(full), as the squared distance between the fitted values."""
    if reduced_solution.df_resid == full_solution.df_resid or reduced_solution.model.rss == 0:
        return 0.0
    return float(
        full_solution.row_set.weights
        @ np.square(reduced_solution.residuals - full_solution.residuals)
    )
