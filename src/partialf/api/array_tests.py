"""Functions that return arrays: scikit-learn's two F-tests, and the tail of the F distribution."""

from typing import Any

import numpy as np

from partialf.arrays import Floats
from partialf.inference import distribution
from partialf.inference.error_model import ErrorModel
from partialf.inference.test_batch import TestBatch
from partialf.inputs.containers.detection import create_frame
from partialf.inputs.containers.frames import ColumnFrame, Frame
from partialf.inputs.design import Design
from partialf.options import Options
from partialf.screening.pipeline import compute_tests
from partialf.screening.planner import create_settings
from partialf.screening.screen import screen_classes


def f_regression(
    X: Any, y: Any, *, center: bool = True, force_finite: bool = True
) -> tuple[Floats, Floats]:
    """Test each column separately. This is a drop-in replacement for scikit-learn's function.

    Parameters
    ----------
    X, y
        The columns, in any form that `screen` accepts, and one numeric response.
    center : bool
        Whether to fit an intercept.
    force_finite : bool
        If True, return F = 0 and p = 1 for a constant column or response, and the largest float and
        p = 0 for a perfect fit. If False, F is NaN and infinity respectively.

    Returns
    -------
    f, pvalue : ndarray
        The F statistic and the classical p-value of each column.

    Examples
    --------
    >>> f, pvalue = pf.f_regression(np.arange(1, 7)[:, None] + 1e9, [2, 1, 4, 3, 7, 7])
    >>> f.round(3)
    array([14.824])
    """
    design = Design(X, y, Options(intercept=center, na_values=[]))
    with design.enter_context():
        tests = compute_tests(design.problem, create_settings(ErrorModel(), 1))
        f, pvalue = _compute_f_and_pvalue(tests)
    if force_finite and not np.isfinite(f).all():
        return np.nan_to_num(f), np.nan_to_num(pvalue, nan=1.0)
    return f, pvalue


def f_classif(X: Any, y: Any) -> tuple[Floats, Floats]:
    """Test each column by one-way ANOVA. This is a drop-in replacement for scikit-learn's function.

    Parameters
    ----------
    X, y
        The columns, in any form that `screen` accepts, and the class label of each row.

    Returns
    -------
    f, pvalue : ndarray
        The F statistic and the classical p-value of each column. F is NaN for a constant column,
        and infinite for a column that is constant within each class.

    Examples
    --------
    >>> f, pvalue = pf.f_classif(np.array([[2, 1, 4, 3, 7, 7]]).T + 1e9, [0, 0, 0, 1, 1, 1])
    >>> f.round(3)
    array([4.348])
    """
    design = Design(X, convert_to_classes(y), Options(na_values=[]), classes=True)
    with design.enter_context():
        result = screen_classes(design.problem, create_settings(ErrorModel(), 1))
        return _compute_f_and_pvalue(result.tests)


def _compute_f_and_pvalue(tests: TestBatch) -> tuple[Floats, Floats]:
    f = tests.f
    return f[0], distribution.compute_pvalue(f, tests.df_num, tests.df_resid, None)[0]


def convert_to_classes(y: Any) -> Frame:
    """Return `y` as class labels, even if it is numeric."""
    frame = create_frame(y, "y")
    if len(frame.labels) != 1:
        raise ValueError(
            f"y must be one column of class labels; got {len(frame.labels)} columns. Pass a vector "
            "with one label per row."
        )
    classes = ColumnFrame(frame.read_factor(0))
    classes.index = frame.index
    return classes


def f_pvalue(f: Any, df_num: Any, df_resid: Any, log10: bool = False) -> Any:
    """Compute the upper tail probability P(F > f) of the F distribution.

    Parameters
    ----------
    f, df_num, df_resid : array_like
        The statistics and their degrees of freedom, which are broadcast together.
    log10 : bool
        Return the base-10 logarithm, which is finite where the p-value underflows.

    Returns
    -------
    ndarray or float
        The p-values. They are NaN where the degrees of freedom are not positive.

    Examples
    --------
    >>> float(pf.f_pvalue(9000, 2, 1000, log10=True).round(3))
    -639.377
    """
    f, df_num, df_resid = (np.asarray(x, np.float64) for x in (f, df_num, df_resid))
    # 1e13 degrees of freedom are effectively infinite, and a larger value would overflow the tail
    # series.
    df_num, df_resid = np.minimum(df_num, 1e13), np.minimum(df_resid, 1e13)
    tail = distribution.compute_log10_pvalue if log10 else distribution.compute_pvalue
    pvalues = tail(np.maximum(f, 0), df_num, df_resid, None)
    return pvalues.reshape(np.broadcast_shapes(f.shape, df_num.shape, df_resid.shape))[()]
