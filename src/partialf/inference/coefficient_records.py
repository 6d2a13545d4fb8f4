"""Structured arrays of coefficients and their unscaled standard errors."""

import numpy as np
from numpy.typing import NDArray

type Coefficients = NDArray[np.void]
"""Records of a `value` and an `unscaled_stderr`, its standard error for a unit error variance."""


def create_coefficients(shape: tuple[int, int]) -> Coefficients:
    """Return `Coefficients` of `shape` in which every field is NaN."""
    return np.full(shape, np.nan, [("value", np.float64), ("unscaled_stderr", np.float64)])
