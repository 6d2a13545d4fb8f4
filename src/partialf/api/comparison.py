"""Partial F-tests for a sequence of nested models."""

from copy import replace
from itertools import pairwise

import numpy as np

from partialf.inference.nesting import compute_extra_sum_of_squares, is_nested
from partialf.inference.solution import Solution
from partialf.results.anova import compute_test_columns
from partialf.results.fit import Fit
from partialf.results.table import Table


def compare(*fits: Fit) -> Table:
    """Test each nested model against the preceding model, like R's ``anova(m0, m1, ...)``.

    Each F is (ss / df_num) divided by the residual mean square of the last model, where `ss` is the
    decrease in RSS. Nesting is determined by the column spaces, not by the term labels.

    Parameters
    ----------
    *fits : Fit
        Two or more fits, smallest first, with the same rows, response and weights.

    Returns
    -------
    Table
        One row per model, with columns `df_resid`, `rss`, `df_num`, `ss`, `f`, `pvalue`,
        `log10_pvalue` and `r2_change`. The test columns are NaN in the first row.

    Examples
    --------
    >>> X = np.array([[1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 1, 1]]).T
    >>> y = [2, 1, 4, 3, 7, 7]
    >>> pf.compare(pf.ols(X[:, 1], y), pf.ols(X, y))["f"].round(3)
    array([  nan, 4.263])
    """
    if len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits):
        type_names = ", ".join(type(fit).__name__ for fit in fits)
        raise ValueError(
            f"compare requires two or more fits, smallest first; got ({type_names}). For a "
            "Selection, pass its .fit attribute."
        )
    largest_fit = fits[-1]
    ss = np.full(len(fits), np.nan)
    with largest_fit._create_context():
        aligned_fits = [_match_row_order(fit, largest_fit) for fit in fits]
        for index, (reduced_fit, full_fit) in enumerate(pairwise(aligned_fits), 1):
            _check_nested(reduced_fit, full_fit, f"fits[{index - 1}] and fits[{index}]")
            ss[index] = compute_extra_sum_of_squares(reduced_fit._solution, full_fit._solution)
    df_resid = np.array([fit.df_resid for fit in fits])
    df_num = np.append(np.nan, np.round(-np.diff(df_resid)))
    return Table(
        {
            "df_resid": df_resid,
            "rss": [fit.rss for fit in fits],
            "df_num": df_num,
            "ss": ss,
            **compute_test_columns(ss, df_num, largest_fit.rss, largest_fit.df_resid),
            "r2_change": ss / (fits[0].tss or np.nan),
        },
        max(fit._classical_test_note for fit in fits),
    )


def _match_row_order(fit: Fit, reference: Fit) -> Fit:
    """Return `fit` in the row order of `reference`. The orders differ if `time` differs."""
    row_set = fit._call.row_set
    reference_rows = reference._call.row_set.indices
    if np.array_equal(row_set.indices, reference_rows) or not np.array_equal(
        fit.rows, reference.rows
    ):
        return fit
    problem = fit._solution.problem
    if np.array_equal(problem.y, reference._solution.problem.y):
        return fit  # One input was the sorted copy of the other.
    if problem.transform:
        mismatch_count = np.count_nonzero(row_set.indices != reference_rows)
        raise ValueError(
            "Fits with absorbed factors or an estimated correlation must have the same time "
            f"order; got orders that differ in {mismatch_count:,} rows. Pass the same time to "
            "every fit."
        )
    fit._solution.verify_problem()
    order = row_set.indices.argsort()[fit.rows.searchsorted(reference_rows)]
    reordered_problem = problem.select_rows(order, problem.row_set.select_rows(order))
    return replace(
        fit,
        _solution=Solution(reordered_problem.copy_terms(fit._solution.term_indices)),
        _call=fit._call._replace(row_set=row_set.select_rows(order)),
    )


def _describe_weights(fit: Fit) -> str:
    """Return the observation count of `fit` and the range of its weights, for a message."""
    weights = fit._solution.problem.row_set.weights
    return f"{fit.n_obs:g} observations with weights from {weights.min():g} to {weights.max():g}"


def _check_nested(reduced_fit: Fit, full_fit: Fit, pair_name: str) -> None:
    """Raise ValueError unless `reduced_fit` is a submodel of `full_fit` on the same data."""
    reduced_problem = reduced_fit._solution.problem
    full_problem = full_fit._solution.problem
    if not np.array_equal(reduced_problem.y, full_problem.y):
        if not np.array_equal(reduced_fit.rows, full_fit.rows):
            raise ValueError(
                f"{pair_name} use different rows "
                f"({len(reduced_fit.rows):,} and {len(full_fit.rows):,} "
                "rows). Remove the rows that have missing values in the largest model before "
                "fitting, or derive the smaller fit with Fit.drop."
            )
        mismatch_count = np.count_nonzero(reduced_problem.y != full_problem.y)
        if reduced_problem.transform or full_problem.transform:
            raise ValueError(
                f"{pair_name} must have the same response, absorbed factors and estimated "
                f"correlation; got transformed responses that differ in {mismatch_count:,} rows. "
                "Derive the smaller fit with Fit.drop, which preserves all three."
            )
        raise ValueError(
            f"{pair_name} have different responses in {mismatch_count:,} rows. Fit both models "
            "with the same y."
        )
    if reduced_fit.n_obs != full_fit.n_obs or not np.array_equal(
        reduced_problem.row_set.weights, full_problem.row_set.weights
    ):
        raise ValueError(
            f"{pair_name} have different weights or frequencies: {_describe_weights(reduced_fit)}, "
            f"and {_describe_weights(full_fit)}. Fit both models with the same values."
        )
    if reduced_fit.df_resid < full_fit.df_resid:
        raise ValueError(
            f"{pair_name} are out of order or not nested: df_resid increases from "
            f"{reduced_fit.df_resid:g} to {full_fit.df_resid:g}. Pass the smallest model first."
        )
    if not is_nested(reduced_fit._solution, full_fit._solution):
        raise ValueError(
            f"{pair_name} are not nested: the second model does not span all columns of the first. "
            "Compare their aic or bic instead."
        )
