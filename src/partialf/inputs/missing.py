"""Detection and reporting of missing, infinite and out-of-range values."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from string.templatelib import Template
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags
from partialf.errors import Option, ParameterError
from partialf.kernels.scores import MAX_NORM, MIN_NORM, compute_column_tolerances
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.pool import map_parallel, split_range

# Missing-value codes of genotype formats and libraries. Survey data uses some of the same codes.
_CONVENTIONAL_CODES = (-9, -99, -127, -128, -999, -32767, -32768, 255)
# A block of more than `_MAX_SCANNED_ELEMENTS` elements, each wider than 2 bytes, is subsampled by
# rows to approximately that element count.
_MAX_SCANNED_ELEMENTS = 2**19
_MAX_REPORTED_COLUMNS = 5
PROBED_ROW_COUNT = 4
"""The number of leading rows that can rule out a missing-value code in a column."""


class InputDescription(str):
    """The description of an input that has no column label, such as "the response"."""


def _describe_input(name: Hashable) -> str:
    return name if isinstance(name, InputDescription) else f"column {name!r}"


def suggest_missing_policies(is_screening: bool) -> Template:
    """Return the alternatives to dropping rows, as part of a `ParameterMessage`."""
    pairwise_fix = t""
    if is_screening:
        pairwise_fix = t"{Option('missing', 'pairwise')} to use the complete rows of each test, "
    return (
        t"Pass {pairwise_fix}{Option('missing', 'mean')} to impute missing predictors, or "
        t"{Option('missing', 'level')} to treat a missing factor value as a level. Or omit "
        t"columns with {Option('exclude')}."
    )


class MissingValues(NamedTuple):
    """The missing values on the rows of a `RowSet`."""

    is_incomplete: Flags
    """Whether each row is incomplete."""
    counts: dict[Hashable, int]
    """The number of missing values in each incomplete column."""

    @classmethod
    def merge_reports(cls, row_count: int, reports: Iterable[MissingValues]) -> MissingValues:
        """Return the union of `reports` on the same `row_count` rows."""
        is_incomplete = np.zeros(row_count, np.bool_)
        counts = {}
        for report in reports:
            is_incomplete |= report.is_incomplete
            counts.update(report.counts)
        return cls(is_incomplete, counts)

    def format_column_counts(self) -> str:
        """Return a list of the columns with the highest counts, for a message."""
        sorted_counts = sorted(self.counts.items(), key=lambda item: -item[1])
        text = ", ".join(
            f"{_describe_input(name)} ({count:,})"
            for name, count in sorted_counts[:_MAX_REPORTED_COLUMNS]
        )
        omitted_count = len(sorted_counts) - _MAX_REPORTED_COLUMNS
        return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text

    def build_error(self, is_screening: bool) -> ValueError:
        """Return the error for ``missing="raise"``."""
        drop_fix = t""
        if not self.is_incomplete.all():
            drop_fix = t" Or pass {Option('missing', 'drop')} to use only the complete rows."
        return ParameterError(
            t"There are missing values (NaN or null) in {self.format_column_counts()}; "
            t"{self.format_row_count()}. "
            t"{suggest_missing_policies(is_screening)}{drop_fix}"
        )

    def format_row_count(self) -> str:
        """Return a clause that states the number of complete rows."""
        complete_count = np.count_nonzero(~self.is_incomplete)
        return f"{complete_count:,} of {len(self.is_incomplete):,} rows are complete"


def summarize_missing_mask(name: Hashable, is_missing: Flags) -> MissingValues:
    """Return the report for one column `name` from its mask `is_missing`."""
    return MissingValues(is_missing, {name: int(is_missing.sum())} if is_missing.any() else {})


def find_missing_values(X: DesignMatrix, get_name: Callable[[int], Hashable]) -> MissingValues:
    """Locate the NaN in `X`, reading only the columns whose moments are not finite.

    `get_name` maps a column index to its name. Raise for an infinite value, and for a column whose
    squared norm would overflow or underflow.
    """
    row_set = X.row_set
    cross_products, squares, tolerances, _ = X.backend.compute_moments(row_set.unit_constant[None])
    compute_column_tolerances(
        squares, cross_products[0], row_set.constant_norm, np.ones(1), tolerances
    )
    invalid_columns = np.isnan(tolerances).nonzero()[0]
    batch_width = X.scheduler.get_batch_width(row_set.size)

    def scan_batch(start: int) -> MissingValues:
        columns = invalid_columns[start : start + batch_width]
        names = list(map(get_name, columns.tolist()))
        values = X.read_columns(columns)
        magnitudes = np.fmax.reduce(np.abs(values), axis=1)
        if np.isinf(magnitudes).any():
            index = np.isinf(magnitudes).argmax()
            row = row_set.indices[np.isinf(values[index]).argmax()]
            raise ValueError(
                f"There is an infinite value in {_describe_input(names[index])}, row {row} "
                "(0-based). Values must be finite: correct the value, or replace it with NaN to "
                "mark it missing."
            )
        is_missing = np.isnan(values)
        counts = is_missing.sum(axis=1)
        if not counts.all():
            index = counts.argmin()
            raise ValueError(
                f"The weighted norm of {_describe_input(names[index])} must be between "
                f"{MIN_NORM:g} and {MAX_NORM:g}; got values of magnitude up to "
                f"{magnitudes[index]:.3g}. Rescale that input; the tests are scale-invariant."
            )
        return MissingValues(is_missing.any(axis=0), dict(zip(names, counts.tolist(), strict=True)))

    reports = X.scheduler.map_blocks(scan_batch, range(0, len(invalid_columns), batch_width))
    return MissingValues.merge_reports(row_set.size, reports)


def check_undeclared_codes(
    blocks: Sequence[NDArray[Any]],
    labels: Sequence[Hashable],
    excluded_labels: Collection[Hashable],
    argument_name: str,
) -> None:
    """Raise if a column contains only 0, 1, 2 and conventional missing-value codes.

    `labels` names the concatenated columns of `blocks`. Columns in `excluded_labels` are not
    checked.
    """
    offset = 0
    for block in blocks:
        for column in _find_candidate_columns(np.ma.getdata(block)):
            label = labels[offset + column]
            values = np.ma.compressed(block[:, column])
            is_small = np.isin(values, (0, 1, 2))
            codes = np.unique(values[~is_small & ~np.isnan(values)]).tolist()
            has_only_codes = codes and set(codes) <= set(_CONVENTIONAL_CODES)
            if has_only_codes and len(set(values[is_small])) > 1 and label not in excluded_labels:
                na_values = int(codes[0]) if len(codes) == 1 else list(map(int, codes))
                raise ParameterError(
                    t"In {argument_name}, {_describe_input(label)} contains {na_values}, a "
                    t"conventional missing-value code, and otherwise only values in {{0, 1, 2}}. "
                    t"If it marks missing values, pass {Option('na_values', na_values)} and a "
                    t"policy such as {Option('missing', 'drop')}. If it is a valid value, pass "
                    t"{Option('na_values', [])}."
                )
        offset += block.shape[1]


def mark_possible_genotypes(first_rows: NDArray[Any]) -> Flags:
    """Return a mask of the `first_rows` columns with only 0, 1, 2, conventional codes and NaN."""
    is_fractional = (
        first_rows.dtype.kind == "f" and (np.floor(first_rows[:1]) < first_rows[:1]).all()
    )
    if first_rows.dtype.kind == "b" or not first_rows.size or is_fractional:
        return np.zeros(first_rows.shape[1], np.bool_)
    is_plausible = (
        ((first_rows >= 0) & (first_rows <= 2))
        | np.isin(first_rows, _CONVENTIONAL_CODES)
        | np.isnan(first_rows)
    )
    if first_rows.dtype.kind == "f":
        is_plausible &= ~(np.floor(first_rows) < first_rows)
    return np.asarray(is_plausible.all(axis=0))


def _find_candidate_columns(block: NDArray[Any]) -> list[int]:
    """Return the indices of columns of `block` that may be genotypes with a missing-value code.

    The minimum or maximum of such a column is in `_CONVENTIONAL_CODES`, and the column passes
    `mark_possible_genotypes`.
    """
    is_candidate = mark_possible_genotypes(block[:PROBED_ROW_COUNT])
    if not is_candidate.any():
        return []
    if block.itemsize > 2:
        block = block[:: block.size // _MAX_SCANNED_ELEMENTS + 1]
    reduce_extreme = np.fmax.reduce if block.dtype.kind == "u" else np.fmin.reduce
    row_major = block if block.strides[0] >= block.strides[1] else block.T
    row_ranges = split_range(len(row_major), 16 * _MAX_SCANNED_ELEMENTS // row_major.shape[1])
    extremes = map_parallel(lambda rows: reduce_extreme(row_major[rows], axis=None), row_ranges)
    if -9 < reduce_extreme(extremes) < 255:  # No conventional code is in this interval.
        return []
    is_candidate &= np.isin(reduce_extreme(block), _CONVENTIONAL_CODES)
    return list(is_candidate.nonzero()[0].tolist())
