"""Text and categorical columns: levels, coding matrices, and checks for mistyped columns."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from formulaic.transforms.contrasts import Contrasts, CustomContrasts

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.categorical import MISSING, UNSEEN, CategoricalSource
from partialf.sources.rows import RowSet

MISSING_LEVEL = "<missing>"

_NUMBER_PATTERN = re.compile(r"\s*[-+−(]?[$€£]?\s*[.,]?\d[\d.,'\s]*(?:[eE][-+]?\d+)?\s*[%$€£)]?\s*")
_DATE_PATTERN = re.compile(
    r"\s*(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2})(?:[T ].*)?"
)
_MISSING_PATTERN = re.compile(
    r"\W*|\W*(n\W?a|nan|null|none|missing)\W*|#\S+[!?]|\.[a-z]", re.IGNORECASE
)
_FACTOR_HINT = "If it is a factor, declare it categorical (--factor on the command line)"
_MAX_DISTINCT_FRACTION = 0.9


class Labels(NamedTuple):
    """A categorical column."""

    codes: Ints
    """Each row's index into `levels`, or −1 for a missing value."""
    levels: list[Any]
    is_declared: bool
    """Whether the dtype or the call declares it a factor, as opposed to text."""
    is_ordered: bool = False
    contrasts: Any = None

    def to_objects(self) -> NDArray[Any]:
        """Return each row's level as an object, or None for a missing value."""
        return np.array([*self.levels, None], object)[self.codes]

    def to_floats(self) -> Floats:
        """Return each row's level as a float, or NaN for a missing value."""
        return np.array([*self.levels, np.nan], np.float64)[self.codes]


type Column = NDArray[Any] | Labels
"""Numbers of shape (rows,) or (rows, columns) with NaN for missing values, or labels."""


def is_missing(column: Column) -> Flags:
    """Return whether each row of `column` has a missing value."""
    if isinstance(column, Labels):
        return column.codes < 0
    return np.asarray(np.isnan(column) if column.ndim == 1 else np.isnan(column).any(axis=1))


def mask_missing_levels(labels: Labels, na_values: Sequence[Any]) -> Any:
    """Mark the levels in `na_values` as missing.

    Return numbers if `labels` is undeclared text whose remaining levels all parse as floats.
    """
    if not na_values:
        return labels
    na_strings = set(map(str, na_values))
    is_kept = [
        level not in na_values and str(level).strip() not in na_strings for level in labels.levels
    ]
    if all(is_kept) and (
        labels.is_declared or not any(isinstance(code, str) for code in na_values)
    ):
        return labels
    new_codes = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1).astype(np.int64)
    levels = list(compress(labels.levels, is_kept))
    labels = labels._replace(codes=new_codes[labels.codes], levels=levels)
    return (
        labels
        if labels.is_declared or not all(map(is_parsable_float, levels))
        else labels.to_floats()
    )


def sort_levels(codes: Ints, levels: Sequence[Any], is_declared: bool) -> Labels:
    """Return labels with sorted `levels`, so that results do not depend on the row order."""
    sort_keys: Sequence[Any] = levels
    if len(set(map(type, levels))) != 1 or not isinstance(levels[0], str | int | float):
        sort_keys = list(map(_get_sort_key, levels))
    order = sorted(range(len(levels)), key=sort_keys.__getitem__)
    new_codes = np.append(np.argsort(order), -1).astype(np.int64)
    return Labels(new_codes[codes], [levels[index] for index in order], is_declared)


def _get_sort_key(level: Any) -> tuple[bool, Any]:
    return isinstance(level, str), level if isinstance(level, int | float) else str(level)


def has_narrow_range(values: NDArray[Any]) -> bool:
    """Return whether `values` are integers for which counting is faster than sorting or hashing."""
    is_integer = values.dtype.kind in "iu" and np.can_cast(values.dtype, np.int64)
    return is_integer and bool(len(values)) and int(values.max()) - int(values.min()) <= len(values)


def convert_to_labels(values: Column) -> Labels:
    """Return any column as a declared factor. Integral floats become integer levels."""
    if isinstance(values, Labels):
        return values._replace(is_declared=True)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.dtype.kind == "O":
        code_by_level: dict[Any, int] = {}
        codes = [
            -1 if _is_null(value) else code_by_level.setdefault(value, len(code_by_level))
            for value in values
        ]
        return sort_levels(np.array(codes, np.int64), list(code_by_level), True)
    if has_narrow_range(values):
        minimum = int(values.min())
        offsets = np.subtract(values, minimum, dtype=np.int64)
        is_observed = np.bincount(offsets) > 0
        level_codes = offsets if is_observed.all() else (is_observed.cumsum() - 1)[offsets]
        return Labels(level_codes, (is_observed.nonzero()[0] + minimum).tolist(), True)
    unique_values, inverse = np.unique(values, return_inverse=True)
    levels = unique_values.tolist()
    if values.dtype.kind == "f":
        levels = [int(level) if level.is_integer() else level for level in levels if level == level]
        inverse[inverse >= len(levels)] = -1  # NaN sorts last.
    return Labels(inverse.astype(np.int64), levels, True)


def _is_null(value: Any) -> Any:
    """Return whether `value` is None, pandas.NA, NaN or NaT."""
    return value is None or str(value) == "<NA>" or value != value


def check_text_column(name: Hashable, labels: Labels) -> None:
    """Raise if undeclared text is more likely to be numbers, dates or identifiers than a factor."""
    if labels.is_declared:
        return
    counts = np.bincount(labels.codes + 1, minlength=len(labels.levels) + 1)[1:]
    texts = [str(level) for level in labels.levels]
    observed_count = counts[[not _MISSING_PATTERN.fullmatch(text) for text in texts]].sum()
    date_count = counts[[bool(_DATE_PATTERN.fullmatch(text)) for text in texts]].sum()
    if 2 * date_count > observed_count:
        raise build_date_error(name)
    numeric_counts = counts[[bool(_NUMBER_PATTERN.fullmatch(text)) for text in texts]]
    # A censored measurement can be text in most rows, but most of its distinct values are numbers.
    has_numeric_levels = len(numeric_counts) > max(4 * (len(texts) - len(numeric_counts)), 8)
    if 2 * numeric_counts.sum() > observed_count or has_numeric_levels:
        is_invalid = np.array([*(not is_parsable_float(text) for text in texts), False])[
            labels.codes
        ]
        row = int(is_invalid.argmax() if is_invalid.any() else (labels.codes >= 0).argmax())
        problem = "is not a number" if is_invalid.any() else "is stored as text"
        raise ParameterError(
            t"Column {name!r} is text but mostly numbers: {texts[labels.codes[row]]!r} in row "
            t"{row} (0-based) {problem}. List missing-value codes in {Option('na_values')}, or "
            t"correct the values and convert the column to a numeric dtype. {_FACTOR_HINT}."
        )
    distinct_count = np.count_nonzero(counts)
    if distinct_count > _MAX_DISTINCT_FRACTION * len(labels.codes):
        raise ParameterError(
            t"Column {name!r} is probably an identifier: it has {distinct_count:,} distinct values "
            t"in {len(labels.codes):,} rows. Omit it with {Option('exclude', [name])}. "
            t"{_FACTOR_HINT}."
        )


def is_parsable_float(text: Any) -> bool:
    """Return whether `float` accepts `text`."""
    try:
        float(text)
    except ValueError, TypeError:
        return False
    return True


def build_date_error(name: Hashable) -> ValueError:
    """Return the error for the column `name`, which contains dates or times."""
    return ParameterError(
        t"Column {name!r} must contain numbers or labels; got dates or times. Convert the column "
        t"to numbers, such as elapsed days, or omit it with {Option('exclude', [name])}. If it is "
        t"the time of each row, pass {Option('time', name)}. {_FACTOR_HINT}."
    )


@dataclass
class Factor:
    """The levels of a column on the training rows."""

    levels: list[Any]
    proportions: Floats
    """The fraction of the total weight in each level."""
    contrasts: tuple[Floats, list[Any]] | None = None
    """A custom coding matrix (levels, columns) and its column names."""

    @classmethod
    def from_labels(
        cls, name: Hashable, labels: Labels, rows: Ints, weights: Floats, missing_is_level: bool
    ) -> Factor:
        """Return the factor whose levels have positive total `weights` on `rows`."""
        all_levels = [*labels.levels, MISSING_LEVEL]
        totals = np.roll(np.bincount(labels.codes[rows] + 1, weights, len(all_levels)), -1)
        if not missing_is_level and totals[:-1].any():
            totals[-1] = 0.0
        observed_indices = totals.nonzero()[0]
        levels = [all_levels[index] for index in observed_indices.tolist()]
        contrasts = None
        if labels.contrasts is not None and len(levels) > 1:
            contrasts = _build_contrasts(labels.contrasts, levels, name)
        return cls(levels, totals[observed_indices] / totals.sum(), contrasts)

    @cached_property
    def code_by_level(self) -> dict[Any, int]:
        """The code of each level and of its string form, so that 1 and "1" are equivalent."""
        code_by_string = {str(level): code for code, level in enumerate(self.levels)}
        return code_by_string | {level: code for code, level in enumerate(self.levels)}

    def encode_labels(self, labels: Labels) -> Ints:
        """Return each row's index into `levels`, or UNSEEN or MISSING if it has none."""
        if labels.levels == self.levels and labels.codes.min(initial=0) >= 0:
            return labels.codes
        lookup = self.code_by_level
        new_codes = [lookup.get(level, lookup.get(str(level), UNSEEN)) for level in labels.levels]
        return np.array([*new_codes, lookup.get(MISSING_LEVEL, MISSING)])[labels.codes]

    def get_column_names(self, scheme: str) -> list[Any]:
        """Return the column names of the coding matrix for `scheme`."""
        levels = self.levels
        if scheme == "full" or len(levels) == 1:
            return levels
        if scheme == "spare":
            return [*levels[1:], levels[0]]
        return self.contrasts[1] if self.contrasts and scheme == "reduced" else levels[1:]

    def build_coding_matrix(self, scheme: str) -> NDArray[Any]:
        """Return the coding matrix (levels, columns) for `scheme`.

        "full" has one indicator per level, and "spare" moves the first indicator to the end.
        "reduced" omits the first level or applies `contrasts`, and "sum" has sum-to-zero contrasts.
        "reduced" and "sum" code a single-level factor as one zero column, so that its term is
        reported as constant.
        """
        indicators = np.eye(len(self.levels), dtype=np.uint8)
        if scheme == "full":
            return indicators
        if scheme == "spare":
            return np.roll(indicators, -1, axis=1)
        if len(indicators) == 1:
            return np.zeros_like(indicators)
        if scheme == "sum":
            return np.vstack((-np.ones(len(indicators) - 1), indicators[1:, 1:]))
        return self.contrasts[0] if self.contrasts else indicators[:, 1:]

    def build_indicator_matrix(
        self, codes: Ints, scheme: str, row_set: RowSet, average_unseen: bool
    ) -> DesignMatrix:
        """Return the indicator columns of `scheme`, stored as `codes`. `contrasts` is ignored."""
        level_count = len(self.levels)
        proportions = self.proportions
        if scheme == "spare":
            codes = np.where(codes < 0, codes, (codes - 1) % level_count)
            proportions = np.roll(proportions, -1)
        source = CategoricalSource(
            codes,
            level_count,
            int(scheme == "reduced"),
            proportions if average_unseen else None,
            row_set.selection,
        )
        return DesignMatrix(source, row_set)

    def build_columns(self, codes: Ints, scheme: str, average_unseen: bool) -> NDArray[Any]:
        """Return the coded columns (rows, columns) in Fortran order.

        An unseen level is coded as the weighted mean coding if `average_unseen`, otherwise as NaN.
        """
        coding = self.build_coding_matrix(scheme)
        if codes.min(initial=0) < 0:
            missing_row = np.full(coding.shape[1], np.nan)
            unseen_row = self.proportions @ coding if average_unseen else missing_row
            coding = np.vstack((coding, missing_row, unseen_row))
        return np.ascontiguousarray(coding.T).take(codes, axis=1).T


def _build_contrasts(spec: Any, levels: list[Any], name: Hashable) -> tuple[Floats, list[Any]]:
    """Return the coding matrix and column names for a formulaic contrast `spec`."""
    try:
        spec = spec() if isinstance(spec, type) else spec
        contrasts = spec if isinstance(spec, Contrasts) else CustomContrasts(spec)
        matrix = np.asarray(contrasts.get_coding_matrix(levels), np.float64)
        return matrix, list(contrasts.get_coding_column_names(levels))
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"The contrasts of {name} must match its levels {levels}; got {spec!r} "
            f"({str(error).rstrip('.')}). Name one of these levels as the base, pass a coding "
            f"matrix with {len(levels):,} rows, or omit the contrasts."
        ) from error
