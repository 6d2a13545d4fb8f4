"""Conversion of the weights and frequencies of a call to its row set."""

import numpy as np

from partialf.arrays import Floats
from partialf.errors import Option, ParameterError
from partialf.sources.rows import RowSet


def select_weighted_rows(
    row_count: int,
    weights: Floats | None,
    frequencies: Floats | None,
    has_intercept: bool,
    missing: str,
) -> RowSet:
    """Return the input rows whose `weights` and `frequencies` are positive.

    A NaN in either array excludes its row, or is an error if the policy `missing` is "raise".
    """
    if not row_count:
        raise ValueError(
            "X must have at least one row; got no rows. Check the filter or query that produced X."
        )
    if weights is None and frequencies is None:
        return RowSet(row_count, is_centred=has_intercept)
    is_included = np.ones(row_count, np.bool_)
    for name, values in (("weights", weights), ("frequencies", frequencies)):
        if values is None:
            continue
        if missing == "raise" and np.isnan(values).any():
            raise ParameterError(
                t"{Option(name)} has {np.isnan(values).sum():,} missing values (NaN or null). Pass "
                t"{Option('missing', 'drop')} to exclude those rows."
            )
        is_included &= values > 0
    if not is_included.any():
        raise ParameterError(
            t"{Option('weights')} and {Option('frequencies')} must be positive in at least one "
            t"row; all {row_count:,} rows have a zero or missing value. Pass a positive value for "
            t"each row to include."
        )
    return RowSet(
        int(is_included.sum()),
        None if is_included.all() else is_included.nonzero()[0],
        None if weights is None else weights[is_included],
        None if frequencies is None else frequencies[is_included],
        has_intercept,
    )
