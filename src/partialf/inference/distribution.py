"""The F statistic and the upper tail of its distribution."""

from functools import lru_cache
from math import exp, inf, log
from typing import Any

import numpy as np
from scipy import special

from partialf.arrays import Floats
from partialf.kernels.f_distribution import (
    PIECES_PER_UNIT,
    POLYNOMIAL_DEGREE,
    compute_log_f_tails,
    interpolate_tail,
)
from partialf.runtime.pool import ExecutionContext, map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes

LN_10 = log(10)

# SciPy has full relative accuracy for p-values above this.
_MIN_ACCURATE_PVALUE = 1e-250
_TABLE_UPPER_BOUND = 30
_TABLE_MIN_DF = 5


@np.errstate(divide="ignore", invalid="ignore")
def compute_f_statistic(effect: Any, df_num: Any, rss: Any, df_resid: Any) -> Any:
    """Return (effect² / df_num) / (rss / df_resid), or NaN where either df is not positive."""
    f = np.square(effect)
    f /= rss
    if isinstance(df_num, int) and isinstance(df_resid, int | float):
        f *= df_resid / df_num if df_num and df_resid > 0 else np.nan
    else:
        f *= np.where(
            np.greater(df_num, 0) & np.greater(df_resid, 0), np.divide(df_resid, df_num), np.nan
        )
    return f


def compute_pvalue(f: Any, df_num: Any, df_resid: Any, threads: int | None = 1) -> Any:
    """Return P(F > f). The arguments are broadcast."""
    if f.size < get_block_sizes().min_tabulated_values:
        return special.fdtrc(df_num, df_resid, f)
    values = compute_log_pvalue(f, df_num, df_resid, threads)
    return np.exp(values, out=values)


def compute_log_pvalue(f: Any, df_num: Any, df_resid: Any, threads: int | None = 1) -> Floats:
    """Return ln P(F > f), which is finite wherever `f` is. The arguments are broadcast."""
    if f.size < get_block_sizes().min_tabulated_values:
        return _compute_log_tail(f, df_num, df_resid)
    if np.size(df_num) == 1 and np.size(df_resid) == 1:
        df = np.asarray(df_resid).item()
        if np.asarray(df_num).item() == 1 and _TABLE_MIN_DF <= df < np.inf:
            with ExecutionContext(threads, 0):
                return _interpolate_log_tail(f, df)
        return _compute_log_tail(f, df_num, df_resid)
    f, df_num, df_resid = np.broadcast_arrays(f, df_num, df_resid)
    table_df = df_resid.flat[np.argmax(df_num == 1)]
    uses_table = (df_num == 1) & (df_resid == table_df)
    is_direct = ~uses_table
    result = np.empty(f.shape)
    result[uses_table] = compute_log_pvalue(f[uses_table], 1, table_df, threads)
    result[is_direct] = _compute_log_tail(f[is_direct], df_num[is_direct], df_resid[is_direct])
    return result


def compute_log10_pvalue(f: Any, df_num: Any, df_resid: Any, threads: int | None = 1) -> Floats:
    """Return log₁₀ P(F > f). The arguments are broadcast."""
    values = compute_log_pvalue(f, df_num, df_resid, threads)
    values /= LN_10
    return values


def compute_calibrated_pvalue(
    pvalues: Floats, f: Floats, max_f_statistic: Any, df_num: Any, df_resid: Any
) -> Floats:
    """Return the p-values of min(`f`, `max_f_statistic`), given the `pvalues` of `f`."""
    is_capped = max_f_statistic < f
    if not np.count_nonzero(is_capped):
        return pvalues
    max_f_statistic, df_num, df_resid = (
        np.broadcast_to(x, f.shape)[is_capped] for x in (max_f_statistic, df_num, df_resid)
    )
    result = pvalues.copy()
    result[is_capped] = np.maximum(
        special.fdtrc(df_num, df_resid, max_f_statistic), pvalues[is_capped]
    )
    return result


def convert_residual_df(f: Floats, df_num: Any, df_resid: Any, other_df_resid: Any) -> Floats:
    """Return the F statistic with the same p-value on `other_df_resid` degrees of freedom.

    The result is infinite if the p-value underflows.
    """
    beta_quantile = special.betaincinv(
        other_df_resid / 2, df_num / 2, special.fdtrc(df_num, df_resid, f)
    )
    return np.asarray((1 / beta_quantile - 1) * other_df_resid / df_num)


def compute_critical_correlation(log_p: float, df_num: float, df_resid: float) -> float:
    """Return a lower bound on √(partial R²) for any test with ln p ≤ `log_p`."""
    p = max(exp(log_p), 1e-100)  # betainccinv is inaccurate for much smaller p.
    return float(np.sqrt(special.betainccinv(df_num / 2, df_resid / 2, p)) * (1 - 1e-6))


def _compute_log_tail(f: Any, df_num: Any, df_resid: Any) -> Floats:
    """Return ln P(F > f) from SciPy, or from the log-space kernel where p is near underflow."""
    p = np.asarray(special.fdtrc(df_num, df_resid, f))
    is_near_one = p > 0.5
    is_extreme = (p < _MIN_ACCURATE_PVALUE) & (f < inf)
    with np.errstate(divide="ignore"):
        result: Floats = np.log(p, out=p)
    if np.count_nonzero(is_near_one | is_extreme):
        f, df_num, df_resid = np.broadcast_arrays(f, df_num, df_resid)
        result[is_near_one] = (
            np.log1p(-special.fdtr(df_num[is_near_one], df_resid[is_near_one], f[is_near_one]))
            + 0.0
        )
        if is_extreme.any():
            result[is_extreme] = _compute_extreme_log_tail(
                f[is_extreme], df_num[is_extreme], df_resid[is_extreme]
            )
    return result


def _compute_extreme_log_tail(f: Any, df_num: Any, df_resid: Any) -> Floats:
    arguments = np.array([f, df_num, df_resid], np.float64)
    values = np.empty(arguments.shape[1])
    compute_log_f_tails(arguments, values)
    return values


@lru_cache(maxsize=64)
def _build_interpolation_table(df_resid: float) -> Floats:
    """Return piecewise polynomial coefficients of ln p / s, for df_num = 1.

    The ratio is smooth in s = √(df_resid × ln(1 + F / df_resid)).
    """
    nodes = np.polynomial.chebyshev.chebpts1(POLYNOMIAL_DEGREE + 1)
    s = (
        np.arange(_TABLE_UPPER_BOUND * PIECES_PER_UNIT)[:, None] + (nodes + 1) / 2
    ) / PIECES_PER_UNIT
    values = _compute_log_tail(df_resid * np.expm1(s * s / df_resid), 1, df_resid) / s
    return np.ascontiguousarray(np.linalg.solve(np.vander(nodes), values.T).T)


def _interpolate_log_tail(f: Floats, df_resid: float) -> Floats:
    coefficients = _build_interpolation_table(df_resid)
    flat_f = f.ravel()
    results = np.empty(flat_f.shape)

    def interpolate_chunk(chunk: slice) -> None:
        values = np.multiply(flat_f[chunk], 1 / df_resid, out=results[chunk])
        interpolate_tail(np.log1p(values, out=values), float(df_resid), coefficients)
        out_of_range = (values > 0).nonzero()[0]
        if len(out_of_range):
            values[out_of_range] = _compute_log_tail(flat_f[chunk][out_of_range], 1, df_resid)

    map_parallel(interpolate_chunk, split_range(len(flat_f), get_block_sizes().task_values))
    return results.reshape(f.shape)
