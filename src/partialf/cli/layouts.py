"""Conversion of transposed and headerless text to text with a header and one row per sample."""

import re
from collections.abc import Set
from copy import replace
from typing import Any

import numpy as np
import pandas as pd

from partialf.cli.columns import ColumnRequest, is_id_name, match_names, normalize_text
from partialf.cli.delimited import TextSource, detect_delimiter, find_header
from partialf.cli.fields import MISSING_TOKENS, parse_number
from partialf.cli.flags import ReadOptions

# Titles are assumed to occupy fewer than `_PREVIEW_ROW_COUNT` rows.
_PREVIEW_ROW_COUNT = 20
# PLINK's phenotype and covariate files start with the columns FID and IID.
_ID_COLUMN_COUNT = 2


def normalize_layout(
    source: TextSource, request: ColumnRequest, options: ReadOptions, sample_ids: Set[str]
) -> tuple[TextSource, ReadOptions]:
    """Return `source` with a header and variables in columns, and the options that read it.

    If `sample_ids` is not empty, `source` is a covariate file, whose orientation is detected from
    the location of `sample_ids`. The columns of a headerless file are named as in PLINK.
    """
    if not (options.transpose or request.has_sample_ids):
        return source, options
    delimiter, field_counts = detect_delimiter(source, options)

    def read_rows(row_count: int | None = None) -> Any:
        rows = source.read_fields(
            delimiter, max(field_counts), skipinitialspace=True, nrows=row_count
        )
        return rows[options.skip_rows :]

    is_transposed, is_headerless = options.transpose, False
    if not is_transposed:
        preview = read_rows(options.skip_rows + _PREVIEW_ROW_COUNT)
        if (header_index := find_header(preview, (), 0)) is not None:
            is_transposed = _has_ids_in_header(preview[header_index:], sample_ids)
            leading_fields = preview[:, :_ID_COLUMN_COUNT].flat
            has_id_name = any(is_id_name(normalize_text(field)) for field in leading_fields)
            is_headerless = not has_id_name and _is_data_row(preview[header_index])
    if not (is_transposed or is_headerless):
        return source, options

    rows = read_rows()[: -(options.skip_footer or 0) or None]
    if is_transposed:
        rows = _transpose_rows(rows, request)
    else:
        rows = _add_plink_header(rows, "COVAR" if sample_ids else "PHENO")
    output_delimiter = ";" if delimiter == ";" else ","
    text = pd.DataFrame(rows).to_csv(sep=output_delimiter, header=False, index=False)
    return TextSource(source.name, text.encode()), replace(
        options, delimiter=output_delimiter, skip_rows=0, skip_footer=None, transpose=False
    )


def _has_ids_in_header(rows: Any, sample_ids: Set[str]) -> bool:
    """Return whether the first of `rows` has more `sample_ids` than either leading column."""

    def count_ids(fields: Any) -> int:
        return len(sample_ids & set(map(normalize_text, fields)))

    return count_ids(rows[0]) > max(map(count_ids, rows[:, :_ID_COLUMN_COUNT].T))


def _is_data_row(row: Any) -> bool:
    """Return whether `row` consists of two ids and at least one value, instead of column names."""
    fields = [normalize_text(field) for field in row]
    ids, values = fields[:_ID_COLUMN_COUNT], fields[_ID_COLUMN_COUNT:]
    if not (all(ids) and any(values)):
        return False
    return all(value in MISSING_TOKENS or parse_number(value, ".") is not None for value in values)


def _add_plink_header(rows: Any, prefix: str) -> Any:
    """Return `rows` below the header FID, IID, `prefix`1, and so on, without empty columns."""
    rows = rows[:, (rows != "").any(axis=0)]
    names = [f"{prefix}{index + 1}" for index in range(rows.shape[1] - _ID_COLUMN_COUNT)]
    return np.vstack([np.array(["FID", "IID", *names], object), rows])


def _transpose_rows(rows: Any, request: ColumnRequest) -> Any:
    """Return the transpose of the 2-D array `rows`, without titles and footnotes."""
    value_counts = np.count_nonzero(rows != "", axis=1)
    # A title row has at most 2 non-empty fields, and a footnote row has 1.
    data_indices = np.flatnonzero(value_counts > min(2, value_counts.max(initial=0) - 2))
    if len(data_indices):
        rows = rows[(np.arange(len(rows)) >= data_indices[0]) & (value_counts > 1)]
    if len(rows) > 1 and request.has_sample_ids:
        rows = _name_id_row(rows[:, (rows != "").any(axis=0)])
        rows = _drop_unnamed_rows(rows, request)
    elif len(rows) > 1 and _is_label_row(rows[0], request):
        rows = rows[1:]
    return rows.T


def _name_id_row(rows: Any) -> Any:
    """Name the first of `rows` IID in place, unless a row has that name, and return `rows`."""
    if any(normalize_text(name).upper() in ("IID", "#IID") for name in rows[:, 0]):
        return rows
    if rows[0, 0] and not rows[0, -1]:  # R's write.table omits the field above the row names.
        rows[0] = np.roll(rows[0], 1)
    rows[0, 0] = "IID"
    return rows


def _drop_unnamed_rows(rows: Any, request: ColumnRequest) -> Any:
    """Return the `rows` that `request` uses, since transposing unused rows is slow.

    If no row has one of the `header_names`, all rows are kept for the error message.
    """
    names = request.normalize_header(rows[:, 0])
    request = request.resolve_names(names)
    if not request.ignores_unnamed or set(request.header_names).isdisjoint(names):
        return rows
    return rows[[name in request.named_columns for name in names]]


def _is_label_row(row: Any, request: ColumnRequest) -> bool:
    """Return whether `row`, the first of a transposed file, holds only observation labels."""
    name = normalize_text(row[0])
    if name in match_names(request.named_columns, [name]):
        return False
    fields = [normalize_text(field) for field in row[1:] if field]
    is_text = all(re.search(r"[^-+.,\deE]", field) for field in fields)
    return not name or (is_text and len(set(fields)) == len(fields))
