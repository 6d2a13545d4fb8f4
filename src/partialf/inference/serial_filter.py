"""The autoregressive filter that removes serial correlation for calibration and permutations."""

import numpy as np

from partialf.arrays import Floats
from partialf.inference.reml import estimate_burg, estimate_partial_autocorrelations
from partialf.linalg.decorrelation import AutoregressiveFilter
from partialf.sources.rows import RowSet

# The cost of REML is cubic in the number of vectors.
_MAX_REML_RANK = 200


def estimate_serial_filter(
    row_set: RowSet, basis: Floats, residual: Floats
) -> AutoregressiveFilter | None:
    """Return the filter for the whitened `residual` on the orthonormal `basis`, or None for AR(0).

    The weighted errors are autoregressive if the weights are precisions, and the unweighted errors
    if they are survey weights. The filter is estimated from the series with the higher serial
    correlation.
    """
    pacf, row_scales = estimate_burg(residual), None
    if row_set.is_weighted:
        unweighted_pacf = estimate_burg(residual / row_set.sqrt_weights)
        if np.prod(1 - unweighted_pacf**2) < np.prod(1 - pacf**2):
            pacf, row_scales = unweighted_pacf, row_set.sqrt_weights
    if not len(pacf):
        return None
    # Least-squares residuals underestimate the autocorrelation. REML corrects this bias.
    if 1 < len(basis) <= _MAX_REML_RANK and len(pacf) < (row_set.size - len(basis)) / 2:
        vectors = np.vstack((basis, residual / np.linalg.norm(residual)))
        if row_scales is not None:
            vectors /= row_scales
        pacf = estimate_partial_autocorrelations(vectors, len(pacf))
    return AutoregressiveFilter(pacf, row_set, row_scales)
