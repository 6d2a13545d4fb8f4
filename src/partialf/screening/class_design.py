"""Designs whose only candidate is a categorical response, or a contrast of its class means."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.linalg.problem import Problem, check_term_width
from partialf.matrix.design_matrix import DesignMatrix, concatenate_matrices
from partialf.matrix.terms import Terms


def find_coefficient_classes(problem: Problem) -> Ints:
    """Return the class codes in `problem.y`, without the reference class if there is one."""
    return np.unique(problem.y[0])[int(problem.row_set.is_centred) :].astype(np.int64)


def build_class_design(problem: Problem, contrast: Floats | None) -> Problem:
    """Return the covariates of `problem`, then terms for the class codes in `problem.y`.

    Only the last term is a candidate. It has an indicator for each class except the reference. If
    `contrast` has a weight for each class code, the term is instead one column, whose coefficient
    is the weighted sum of the class means.
    """
    codes, covariates = problem.y[0], problem.copy_terms(problem.covariates)
    if contrast is None:
        classes = find_coefficient_classes(problem)
        check_term_width(len(classes), len(codes))
        columns = (codes == classes[:, None]).astype(np.float64)
        starts = np.array([0, len(columns)])
    else:
        columns = _build_contrast_columns(codes, contrast, problem.row_set.is_centred)
        starts = np.unique([0, len(columns) - 1, len(columns)])
    class_matrix = DesignMatrix.from_copy(columns, covariates.row_set, problem.y_epsilon)
    terms = covariates.terms.append_terms(Terms(len(starts) - 1, starts))
    X = concatenate_matrices([covariates.X, class_matrix])
    return Problem(X, problem.y, problem.y_epsilon, terms, np.arange(terms.count - 1))


def _build_contrast_columns(codes: Floats, contrast: Floats, has_intercept: bool) -> Floats:
    """Return columns (columns, rows) that span the class means. The last one estimates `contrast`.

    The other columns span the means at which `contrast` is zero. The last column is therefore
    aliased if a class with a nonzero weight has no rows.
    """
    pivot = np.abs(contrast).argmax()
    classes = np.union1d(codes, np.flatnonzero(contrast)).astype(np.int64)
    # The columns of all other classes sum to the constant, so an intercept replaces one of them.
    other_classes = classes[classes != pivot][int(has_intercept) :]
    check_term_width(len(other_classes), len(codes))
    tested_column = (codes == pivot) / contrast[pivot]
    null_columns = (codes == other_classes[:, None]) - contrast[other_classes, None] * tested_column
    return np.vstack([null_columns, tested_column])
