"""The time of each row, from dates, periods, numbers or ISO 8601 text."""

import re
from datetime import date
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from partialf.arrays import Flags, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.frames import Frame
from partialf.inputs.containers.row_labels import SampleIds
from partialf.inputs.factors import Labels, is_parsable_float

_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d(-\d\d|$)")
_MAX_INTEGER_TIME = 2**62


class Times(NamedTuple):
    """The time of each input row."""

    values: Ints
    """Integers that have the order of the times. They are arbitrary where `is_missing`."""
    is_missing: Flags
    is_discrete: bool = False
    """Whether consecutive periods differ by 1 in `values`, as integers and periods do."""

    @classmethod
    def from_row_order(cls, row_count: int) -> Times:
        """Return the times of `row_count` consecutive rows."""
        return cls(np.arange(row_count), np.zeros(row_count, np.bool_))

    @property
    def has_duplicates(self) -> bool:
        """Whether two rows have the same time."""
        observed_times = self.values[~self.is_missing]
        return len(np.unique(observed_times)) < len(observed_times)

    @property
    def is_one_series(self) -> bool:
        """Whether the rows with a non-missing time are one series, as opposed to a panel."""
        observed_times = self.values[~self.is_missing]
        return has_mostly_distinct_times(len(np.unique(observed_times)), len(observed_times))

    def compute_order(self) -> Ints:
        """Return the row indices in ascending time. Ties keep their input order."""
        return self.values.argsort(kind="stable")

    def compute_ranks(self, rows: Ints) -> Ints:
        """Return the dense zero-based rank of the time of each of `rows`, which are sorted."""
        values = self.values[rows]
        return np.append(0, (values[1:] != values[:-1]).cumsum())


def has_mostly_distinct_times(time_count: int, row_count: int) -> bool:
    """Return whether `row_count` rows with `time_count` distinct times count as one series."""
    return 2 * time_count > row_count


def parse_dates(values: Any) -> Times | None:
    """Return the pandas series or index `values` as times, or None unless it contains dates.

    Dates are timestamps in any time zone, `datetime.date` objects, periods and ISO 8601 text.
    """
    if values.dtype.kind in "biufcm":
        return None
    is_missing = np.asarray(values.isna())
    if is_missing.all():
        return None
    first_value = values.array[is_missing.argmin()]
    if isinstance(first_value, pd.Period):
        periods = pd.PeriodIndex(values.array)
        return Times(periods.asi8 // periods.freq.n, is_missing, True)
    is_iso_text = isinstance(first_value, str) and _ISO_DATE_PATTERN.match(first_value)
    if not (is_iso_text or isinstance(first_value, date | np.datetime64)):
        return None
    dates = values.array
    if not isinstance(dates, pd.arrays.DatetimeArray):
        dates = pd.to_datetime(np.asarray(dates), format="ISO8601", errors="coerce", utc=True)
        if (dates.isna() != is_missing).any():
            return None
    return Times(dates.asi8, is_missing)


def read_index_times(index: Any) -> Times | None:
    """Return the dates of the row labels `index`, or of its first date level. Else return None."""
    if index is None or isinstance(index, SampleIds):
        return None
    levels = map(index.get_level_values, range(index.nlevels))
    return next(filter(None, map(parse_dates, levels)), None)


def read_column_dates(frame: Frame, position: int) -> Times | None:
    """Return a column of `frame` as times, or None unless it contains dates."""
    values = frame.read_unconverted_column(position)
    if values is None:
        return None
    if frame.na_values:
        values = values.mask(values.astype(object).isin(frame.na_values))
    return parse_dates(values)


def read_column_times(frame: Frame, position: int) -> Times:
    """Return a column of `frame` that has dates, periods, numbers or ordered levels as times."""
    return read_column_dates(frame, position) or _convert_labels(frame.read_factor(position))


def _convert_labels(labels: Labels) -> Times:
    """Return the times of `labels`, whose levels must be numbers or have a declared order."""
    is_missing = labels.codes < 0
    levels = [_parse_number(level) for level in labels.levels]
    if all(isinstance(level, int) and abs(level) < _MAX_INTEGER_TIME for level in levels):
        return Times(np.array([*levels, 0], np.int64)[labels.codes], is_missing, True)
    if labels.is_ordered:
        return Times(labels.codes, is_missing)
    if None in levels:
        raise ParameterError(
            t"{Option('time')} must contain dates, periods or finite numbers; got "
            t"{labels.levels[levels.index(None)]!r}. Write every date as in 2024-12-31, or convert "
            t"the column with pandas.to_datetime."
        )
    ranks = np.unique(np.array(levels, np.float64), return_inverse=True)[1]
    return Times(ranks[labels.codes], is_missing)


def _parse_number(level: Any) -> int | float | None:
    """Return `level` as a finite number, which is an int if it is integral, or else None."""
    if isinstance(level, bool | np.bool_):
        return None
    if isinstance(level, int | np.integer):
        return int(level)
    if not (is_parsable_float(level) and np.isfinite(number := float(level))):
        return None
    return int(number) if number.is_integer() else number
