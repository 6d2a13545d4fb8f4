"""The inverse of the F distribution's upper tail, for p-values that may underflow."""

from typing import Any

import numpy as np
from scipy import special

from partialf.arrays import Floats
from partialf.inference.distribution import compute_log_pvalue

# SciPy's inverse of the incomplete beta function is accurate above this ln p.
_MIN_ACCURATE_LOG_PVALUE = -200.0
_NEWTON_STEPS = 4


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def invert_log_pvalue(log_pvalues: Floats, df_num: Any, df_resid: Any) -> Floats:
    """Return the F statistics whose ln p are `log_pvalues`. The arguments are broadcast."""
    log_pvalues, df_num, df_resid = np.broadcast_arrays(log_pvalues, df_num, df_resid)
    clipped_log_pvalues = np.maximum(log_pvalues, _MIN_ACCURATE_LOG_PVALUE)
    pvalues, ratios = np.exp(clipped_log_pvalues), df_resid / df_num
    f = ratios * (1 / special.betaincinv(df_resid / 2, df_num / 2, pvalues) - 1)
    is_extreme = log_pvalues < clipped_log_pvalues
    if is_extreme.any():
        # In the far tail, ln p is nearly linear in u = ln(1 + F / ratio).
        targets, ratios = log_pvalues[is_extreme], ratios[is_extreme]
        df_num, df_resid = df_num[is_extreme], df_resid[is_extreme]
        u, current_log_pvalues = np.log1p(f[is_extreme] / ratios), clipped_log_pvalues[is_extreme]
        for _ in range(_NEWTON_STEPS):
            u += 2 * (current_log_pvalues - targets) / df_resid
            current_log_pvalues = compute_log_pvalue(ratios * np.expm1(u), df_num, df_resid)
        f[is_extreme] = np.where(np.isfinite(current_log_pvalues), ratios * np.expm1(u), np.inf)
    return np.asarray(f)
