"""Least-squares fitting of one linear model."""

from typing import Any, Unpack

import numpy as np

from partialf.api.progress import ProgressBar
from partialf.inputs.design import Design
from partialf.linalg.retention import should_copy_columns
from partialf.options import FitOptions, expand_signature, parse_options
from partialf.results.fit import Fit, check_residual_df
from partialf.screening.responses import check_response_varies

# Maximum element count of the design matrix. Above this count, factors with many levels are
# absorbed, because fitting their indicator columns would take minutes.
_MAX_EXPANDED_ELEMENTS = 2**28


@expand_signature
def ols(X: Any, y: Any = None, **options: Unpack[FitOptions]) -> Fit:
    """Fit a linear model by least squares, and test it against the intercept-only model.

    The overall test is F = (ESS / df_model) / (RSS / df_resid). It assumes independent normal
    errors whose variances are equal, or inversely proportional to `weights`. With `cov` or
    `clusters`, all standard errors, intervals and tests use a robust covariance instead.
    `Fit.calibrated_pvalue` corrects each coefficient's p for few clusters, persistent or skewed
    errors, survey weights and unequal variances.

    Parameters
    ----------
    X, y
        An array or table and a response; a table and the label of its response; or a formula and
        its table.

    Returns
    -------
    Fit
        The coefficients, tests, diagnostics and predictions of the model.

    Other Parameters
    ----------------
    data : table, optional
        The table of a formula, if it is not passed as `y`.
    intercept : bool
        If False, tests and R² use the uncentred sum of squares, unless the columns span a constant.
    weights : array or column label, optional
        Precision weights. Rows with a weight of zero are excluded.
    frequencies : array or column label, optional
        Row counts, which are equivalent to repeating the rows.
    missing : {"raise", "drop", "level", "mean"}
        The missing-value policy. "raise" rejects missing values, and "drop" excludes incomplete
        rows. "level" treats a missing value in a factor as a level, and excludes other incomplete
        rows. "mean" is like "level", but imputes numeric predictors with their means. "mean"
        excludes a row in which an absorbed factor is missing.
    na_values : scalar or list, optional
        Values in `X` to treat as missing, such as -127 or ".".
    exclude : label or list, optional
        Columns to exclude.
    groups : list, optional
        A label for each column of `X`. Columns with the same label form one term.
    absorb : label, list or data, optional
        Factors to adjust for as fixed effects, without reporting their coefficients. The overall F
        tests the other terms, conditional on these factors.
    time : array or column label, optional
        The date, period or integer time of each row, in any row order. The default is a date index,
        or a date column in `exclude`.
    correlation : AR, RandomIntercept or Kinship, optional
        Fit by generalised least squares, with the parameters estimated by REML.
    cov : {"HC0", "HC1", "HC2", "HC3", "HAC"}, optional
        A covariance that is robust to unequal variances and, with "HAC", to serial correlation.
    lags : int, optional
        The maximum lag of ``cov="HAC"``. The default is 4 (n / 100)^(2/9).
    clusters : array, column label or list of two, optional
        Labels of rows whose errors may be correlated. With G clusters, tests use the CR1 covariance
        on G − 1 df. Two labels or arrays select two-way clustering, in which G is the smaller
        number of clusters.
    threads : int, optional
        The maximum number of threads. The default respects CPU affinity and worker thread limits.
    progress : bool or callable, optional
        Whether to show a progress bar, or a callback that receives (completed, total). By default,
        long calls show a bar in a terminal or notebook.

    Notes
    -----
    A large X is not copied. Residuals, diagnostics and other row-level results run another pass
    over X, and raise ValueError if X has been modified.

    Examples
    --------
    >>> fit = pf.ols([1, 2, 3, 4, 5, 6], [2, 1, 4, 3, 7, 7])
    >>> round(fit.f, 3), fit.df_model, fit.df_resid, round(fit.pvalue, 4)
    (14.824, 1, 4, 0.0183)
    """
    design = Design(X, y, parse_options(ols, options))
    design.check_row_count(1)
    error_model = design.error_model
    terms = np.arange(design.problem.terms.count)
    with design.enter_context(ProgressBar("ols", design.options.progress)):
        problem, correlation = error_model.decorrelate_problem(design.problem, terms)
        call = design.call._replace(correlation=correlation) if correlation else design.call
        fit = Fit._from_problem(
            problem, call, terms, problem.covariates, _MAX_EXPANDED_ELEMENTS, "", error_model
        )
        check_response_varies(problem, fit._solution.model)
    check_residual_df(fit._solution)
    if not should_copy_columns(problem):
        # Refined coefficients and aliasing constraints read X, which the caller may modify later.
        _ = fit._linear_predictor
    if error_model.sandwich:
        _ = fit.stderr  # Raise now if the robust covariance is undefined.
    return fit
