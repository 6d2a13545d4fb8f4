"""Missing-value codes: masking those in ``--na-values``, and detecting undeclared ones."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from partialf.arrays import Floats
from partialf.cli.columns import ID_COLUMNS, ColumnRequest
from partialf.cli.fields import FLOAT_INTEGER_LIMIT, INTEGER_PATTERN, parse_number

PLINK_MISSING_VALUE = -9
_PLINK_MISSING_CODES = (PLINK_MISSING_VALUE, "-9", "-9.0", "NONE")
_NINES_PATTERN = re.compile(r"-9+|99+")
_MIN_SENTINEL_COUNT = 2
# With fewer than `_MIN_DISTINCT_COUNT` distinct values, the range of a column does not indicate its
# scale.
_MIN_DISTINCT_COUNT = 5
# Minimum distance from a sentinel to the nearest other value, divided by the range of the other
# values. `_MIN_GAP_RATIO` exceeds 1 so that a top-coded maximum in a sparse tail is not flagged.
_MIN_GAP_RATIO = 2


def expand_missing_codes(na_values: Sequence[str]) -> list[str | float]:
    """Return `na_values`, followed by the numeric value of each code that is a number."""
    codes: list[str | float] = [*na_values]
    for code in na_values:
        if INTEGER_PATTERN.fullmatch(code):
            codes.append(int(code))
        elif (number := parse_number(code, "," if "," in code else ".")) is not None:
            codes.append(number)
    return codes


def mask_missing_codes(table: Any, na_values: Sequence[str], request: ColumnRequest) -> None:
    """Set the `na_values` in `table` to missing in place, except in id and verbatim columns."""
    if not na_values:
        return
    is_code = table.isin(expand_missing_codes(na_values))
    exempt_names = [*ID_COLUMNS, *request.leading_names, *request.verbatim]
    for name in table.columns[is_code.any()].difference(exempt_names):
        column = table[name]
        # Masking converts NumPy integers to float64, which would alter labels and large values.
        if column.dtype.kind in "iu" and (
            name in request.label_columns or column.abs().max() >= FLOAT_INTEGER_LIMIT
        ):
            column = column.convert_dtypes()
        table[name] = column.mask(is_code[name])


def check_sentinels(table: Any, request: ColumnRequest) -> None:
    """Raise ValueError if a numeric column in use appears to have an undeclared sentinel."""
    for name, column in table.items():
        if column.dtype.kind not in "if" or name in request.label_columns:
            continue
        if request.is_ignored(name):
            continue
        values = column.to_numpy(np.float64)
        if (code := _find_sentinel(values)) is not None:
            valid_values = values[values != code]
            raise ValueError(
                f"Column {name!r} has {code} in {np.count_nonzero(values == code):,} of "
                f"{len(values):,} rows, and its other values are between "
                f"{np.nanmin(valid_values):g} and {np.nanmax(valid_values):g}. Pass --na-values "
                f"{code} if it is a missing-value code, or --na-values NA if it is a valid value."
            )


def _find_sentinel(values: Floats) -> int | None:
    """Return the minimum or maximum of `values` if it appears to be a missing-value code.

    A sentinel is a repeated integer that is negative or consists of nines, and is separated from
    the other values by `_MIN_GAP_RATIO` times their range. A code such as -9 or -99 requires
    no separation if all other values are nonnegative.
    """
    minimum = float(np.fmin.reduce(values, initial=np.inf))
    maximum = float(np.fmax.reduce(values, initial=-np.inf))
    for extreme_value in (minimum, maximum):
        if not extreme_value.is_integer():
            continue
        code = int(extreme_value)
        is_nines = bool(_NINES_PATTERN.fullmatch(str(code)))
        is_candidate = code < 0 if extreme_value == minimum else is_nines
        if not is_candidate or np.count_nonzero(values == extreme_value) < _MIN_SENTINEL_COUNT:
            continue
        other_values = np.unique(values[np.isfinite(values) & (values != extreme_value)])
        if len(other_values) < _MIN_DISTINCT_COUNT:
            continue
        gap = np.abs(other_values - extreme_value).min()
        is_only_negative = code < 0 <= other_values[0]
        if gap > _MIN_GAP_RATIO * np.ptp(other_values) or (is_nines and is_only_negative):
            return code
    return None


def build_plink_code_error(location: str, code: object) -> ValueError:
    """Return the error for the undeclared missing-value `code` in the column or row `location`."""
    return ValueError(
        f"{location} has {code}, which is PLINK's missing-value code. Pass --na-values {code} to "
        "treat it as missing, or --na-values NA if it is a valid value."
    )


def check_plink_codes(table: Any, request: ColumnRequest, responses: Collection[str]) -> None:
    """Raise ValueError if a column in use has a value that PLINK reads as missing."""
    for name in table.columns:
        if request.is_ignored(name) or name in request.id_columns or name in request.verbatim:
            continue
        column = table[name].dropna()
        is_fractional = column.dtype.kind == "f" and (column != column.round()).any()
        values = set((column[column == PLINK_MISSING_VALUE] if is_fractional else column).unique())
        for code in _PLINK_MISSING_CODES:
            if code in values:
                raise build_plink_code_error(f"Column {name!r}", code)
        if name in responses and values in ({0, 1, 2}, {"0", "1", "2"}):
            raise ValueError(
                f"Column {name!r} has only 0, 1 and 2, which PLINK reads as missing, control and "
                "case. Replace 0 with NA if it is missing, or pass --na-values NA if it is a "
                "valid value."
            )
