"""The precision of the matrix products in filters, and the bound on their rounding error."""

from typing import Any

import numpy as np

# Up to this length the float32 error bound, n / 2²⁴, is below 1/8 of a typical correlation 1 / √n.
_MAX_FLOAT32_LENGTH = 2**14


def select_filter_dtype(length: int) -> np.dtype[Any]:
    """Return the narrowest dtype in which dot products of `length` terms can filter pairs."""
    return np.dtype(np.float32 if length <= _MAX_FLOAT32_LENGTH else np.float64)


def bound_product_error(length: int, dtype: np.dtype[Any], operand_roundings: int = 4) -> float:
    """Return a bound on the error of a dot product, relative to the norms of its two vectors.

    The bound is valid for any summation order of `length` terms in `dtype`, where forming each term
    takes at most `operand_roundings` rounded operations.
    """
    return (length + operand_roundings) * float(np.finfo(dtype).epsneg)
