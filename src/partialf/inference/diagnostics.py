"""Regression diagnostics: scaled residuals, influence, serial correlation and collinearity."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.inference.solution import Solution
from partialf.kernels.sandwich import MIN_LEVERAGE_COMPLEMENT
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.terms import Terms
from partialf.sources.base import ColumnSubset, get_epsilon_array
from partialf.sources.rows import RowSet


def _compute_pearson_residuals(solution: Solution) -> Floats:
    """Return the residuals times the square roots of the precision weights, or NaN if RSS = 0."""
    row_set = solution.row_set
    scale = np.sqrt(row_set.weights / row_set.counts) if solution.model.rss else np.nan
    return np.asarray(solution.residuals * scale)


def _compute_standardized_residuals(solution: Solution) -> Floats:
    leverage_complement = 1 - solution.leverage
    leverage_complement[leverage_complement < MIN_LEVERAGE_COMPLEMENT] = np.nan
    stderr = np.sqrt(solution.residual_variance * leverage_complement)
    return np.asarray(_compute_pearson_residuals(solution) / stderr)


def compute_studentized_residuals(solution: Solution) -> Floats:
    standardized_residuals = _compute_standardized_residuals(solution)
    df = solution.df_resid
    deleted_df = df - 1 if df > 1 else np.nan
    return np.asarray(
        standardized_residuals * np.sqrt(deleted_df / (df - standardized_residuals**2).clip(0))
    )


def compute_cooks_distance(solution: Solution) -> Floats:
    standardized_residuals = _compute_standardized_residuals(solution)
    leverage = solution.leverage
    rank = solution.model.rank + solution.row_statistics.absorbed_rank
    return np.asarray(standardized_residuals**2 * leverage / (1 - leverage) / rank)


def compute_durbin_watson(solution: Solution) -> float:
    rss = solution.model.rss
    if not rss:
        return np.nan
    return float(np.square(np.diff(_compute_pearson_residuals(solution))).sum() / rss)


def fit_squared_residuals(solution: Solution) -> Solution:
    """Regress the squared Pearson residuals on the model's columns and an intercept."""
    X = solution.verify_problem().X
    columns = solution.columns
    row_set = RowSet(solution.row_set.size, frequencies=solution.row_set.frequencies)
    response = _compute_pearson_residuals(solution) ** 2 / solution.residual_variance
    matrix = DesignMatrix(ColumnSubset(X.source, columns), row_set)
    return Solution(
        Problem(matrix, response[None], get_epsilon_array(response.dtype), Terms(len(columns)))
    )


def compute_standardization_factors(solution: Solution) -> Floats:
    """Return sd(column) / sd(response) for each basis column, with NaN for the intercept."""
    model = solution.model
    centred_coordinates = solution.coordinates.get_vectors(
        model.basis_columns[int(model.has_intercept) :]
    )[:, 1:]
    factors = np.linalg.norm(centred_coordinates, axis=1) / np.sqrt(
        model.compute_total_squares(True)
    )
    return np.append(np.nan, factors) if model.has_intercept else factors


def compute_variance_inflation(solution: Solution) -> tuple[Floats, Ints]:
    """Return each term's generalised VIF (Fox and Monette 1992), and its partial-test df.

    The VIF is det(XᵀX) of the term's centred columns, times the determinant of the term's diagonal
    block in the full model's (XᵀX)⁻¹.
    """
    model = solution.model
    start = int(model.has_intercept)
    df = model.test_drops().df
    gvif = np.full(len(model.term_indices), np.inf)
    for index, term in enumerate(model.term_indices):
        column_mask = model.terms.match_columns(term, model.basis_columns)
        if len(model.aliased_columns):
            term_columns = np.arange(*model.terms.get_column_range(term))
            vectors = solution.coordinates.get_vectors(term_columns)[:, start:]
            if df[index] < max(np.linalg.matrix_rank(vectors, rtol=1e-7), column_mask.sum(), 1):
                continue
        centred_coordinates = solution.coordinates.get_vectors(model.basis_columns[column_mask])[
            :, start:
        ].T
        inverse_block = model.factorization.inverse[start:, column_mask]
        gram_diagonal = np.linalg.qr(centred_coordinates, mode="r").diagonal()
        inverse_diagonal = np.linalg.qr(inverse_block, mode="r").diagonal()
        gvif[index] = np.prod(gram_diagonal * inverse_diagonal) ** 2
    return gvif, df
