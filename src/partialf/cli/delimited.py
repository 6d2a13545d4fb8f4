"""The reader for delimited text, which detects the delimiter, the header and row labels."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import replace
from csv import QUOTE_NONE
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from partialf.cli.columns import ColumnRequest, ParsedTable, match_names, normalize_text
from partialf.cli.fields import (
    MISSING_TOKENS,
    detect_decimal_mark,
    may_have_rounded_integers,
    parse_fields,
)
from partialf.cli.flags import ReadOptions

# `_MAX_PREVIEW_ROWS` bounds the rows that are searched for the delimiter and the header.
# `_MAX_PREVIEW_FIELDS` bounds the fields parsed per candidate delimiter, except that at least
# `_MIN_PREVIEW_ROWS` rows are parsed.
_MAX_PREVIEW_ROWS = 100
_MIN_PREVIEW_ROWS = 20
_MAX_PREVIEW_FIELDS = 100_000
_DECIMAL_SAMPLE_SIZE = 10_000

_WHITESPACE = r"\s+"
# A control character that does not occur in data. As a delimiter or decimal mark it never matches.
_UNIT_SEPARATOR = "\x1f"
_DELIMITER_ALIASES = frozendict({"\\t": "\t", "tab": "\t", "space": _WHITESPACE})
# Candidate delimiters in tie-breaking order. ";" precedes ",", which may be a decimal mark.
_DELIMITERS = ("\t", ";", ",", "|", _WHITESPACE)
_QUOTED_FIELD_PATTERN = re.compile(r'"(?<![^\s,;|]")(?:[^"]|"")*"')
_UNNAMED_PATTERN = re.compile(r"|Unnamed: 0(\.\d+)?")


@contextmanager
def translate_read_errors(file_name: str, encoding: str | None) -> Iterator[None]:
    """Convert the exceptions of parsers and decompressors to a ValueError naming `file_name`."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{file_name} is not valid {encoding or 'utf-8'} text ({error}). Pass its encoding, as "
            "in --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
        ) from error
    except pd.errors.ParserError as error:
        if "out of memory" in str(error):
            raise MemoryError from error
        raise ValueError(
            f"The rows of {file_name} must have equal numbers of fields "
            f"({str(error).split('C error:')[-1].strip()}). Quote fields that contain the "
            "delimiter, such as numbers with decimal commas, or pass --delimiter."
        ) from error
    except ImportError, MemoryError, Warning:
        raise
    except Exception as error:  # Each format and decompressor defines different exception types.
        raise ValueError(
            f"Cannot read {file_name}: {str(error).rstrip('.')}. Check that the file exists, is "
            "readable and complete, and has the suffix of its format."
        ) from error


class TextSource(NamedTuple):
    """Delimited text that can be read repeatedly. `name` identifies it in error messages."""

    name: str
    content: Path | bytes
    encoding: str | None = None

    def read_csv(self, **arguments: Any) -> Any:
        """Call `pandas.read_csv` with `arguments`, keeping blank lines."""
        file = self.content if isinstance(self.content, Path) else io.BytesIO(self.content)
        # BGZF is a valid gzip stream, but pandas does not recognize its suffix.
        if isinstance(file, Path) and file.suffix.lower() == ".bgz":
            arguments["compression"] = "gzip"
        with translate_read_errors(self.name, self.encoding):
            return pd.read_csv(file, encoding=self.encoding, skip_blank_lines=False, **arguments)

    def read_fields(self, delimiter: str, column_count: int, **arguments: Any) -> Any:
        """Return the fields as strings in an object array of shape (rows, `column_count`)."""
        return self.read_csv(
            sep=delimiter,
            names=range(column_count),
            header=None,
            dtype=object,
            na_filter=False,
            low_memory=False,
            **arguments,
        ).to_numpy()


class _Preview(NamedTuple):
    """The first `rows` of a file split at `delimiter`, and the number of fields in each line."""

    delimiter: str
    rows: Any
    header_index: int
    field_counts: list[int]


def read_delimited(source: TextSource, request: ColumnRequest, options: ReadOptions) -> ParsedTable:
    """Read the table in `source`, omitting titles, footnotes and unnamed empty columns."""
    delimiter, rows, header_index, field_counts = _read_preview(source, request, options)
    data_indices = [
        index
        for index in range(header_index + 1, len(rows))
        if any(map(normalize_text, rows[index]))
    ]
    if len(data_indices) <= options.skip_units:
        raise _make_empty_file_error(source)
    start = data_indices[options.skip_units]
    header = list(rows[header_index])
    name_count = field_counts[header_index]
    is_header_short = name_count < max(field_counts[header_index:])
    if is_header_short and _has_row_labels(rows[data_indices], name_count):
        header = ["", *header[:-1]]
    names = request.normalize_header(header)
    # Integer row labels are not used as sample ids, because they can be row numbers.
    needs_ids = request.has_sample_ids and not names[0] and "IID" not in names
    if needs_ids and not all(label.isdigit() for label in rows[data_indices, 0]):
        names[0] = "IID"
    request = request.resolve_names(names)

    is_parsed = [not (name in request.label_columns or request.is_ignored(name)) for name in names]
    sample = rows[start:, is_parsed].flat[:_DECIMAL_SAMPLE_SIZE]
    decimal = options.decimal or detect_decimal_mark(sample, delimiter, options.thousands)
    # To detect a short whitespace-delimited row or a blank prediction row, NaN must denote only
    # an absent field. `parse_fields` then converts the other missing-value tokens.
    defers_missing_tokens = delimiter == _WHITESPACE or request.is_prediction
    table = _read_body(
        source,
        names,
        request,
        sep=delimiter,
        header=start - 1,  # `skiprows` counts quoted line breaks differently, and can drop rows.
        na_values=[""] if defers_missing_tokens else MISSING_TOKENS,
        # If the decimal mark is ambiguous, fields that contain one remain text.
        decimal=decimal or ("." if delimiter == "," else _UNIT_SEPARATOR),
        thousands=options.thousands,
    )
    table.index += start + 1
    if delimiter == _WHITESPACE:
        _check_short_rows(table, names, options.skip_footer or 0)
    table, row_labels = _assign_column_names(table, names)
    table = parse_fields(table, request, options, decimal, delimiter)
    return ParsedTable(table, row_labels, request)


def _make_empty_file_error(source: TextSource) -> ValueError:
    return ValueError(
        f"{source.name} must have a header and data, but has no rows of data. Check the path, "
        "--skip-rows and --skip-units."
    )


def _read_body(
    source: TextSource, names: list[str], request: ColumnRequest, **arguments: Any
) -> Any:
    """Return the data rows as a DataFrame with integer column labels.

    Label columns, and named columns with integers that float64 would round, are read as text.
    """
    arguments |= {"names": range(len(names)), "skipinitialspace": True, "keep_default_na": False}
    dtypes = {index: str for index, name in enumerate(names) if name in request.label_columns}
    with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
        try:
            table = source.read_csv(dtype=dtypes or None, **arguments)
        except pd.errors.DtypeWarning:  # The chunks of the file have different inferred dtypes.
            arguments["low_memory"] = False
            table = source.read_csv(dtype=dtypes or None, **arguments)
    rounded_dtypes = {
        index: str
        for index, name in enumerate(names)
        if name in request.named_columns and may_have_rounded_integers(table[index])
    }
    if rounded_dtypes:
        return source.read_csv(dtype=dtypes | rounded_dtypes, **arguments)
    return table


def _read_preview_lines(source: TextSource, skip_rows: int) -> list[str]:
    """Return the first lines with quoted fields replaced, so that delimiters can be counted."""
    line_count = skip_rows + _MAX_PREVIEW_ROWS
    lines = source.read_fields(_UNIT_SEPARATOR, 1, quoting=QUOTE_NONE, nrows=line_count)[:, 0]
    return _QUOTED_FIELD_PATTERN.sub("text", "\n".join(lines)).split("\n")


def detect_delimiter(source: TextSource, options: ReadOptions) -> tuple[str, list[int]]:
    """Return the most consistent delimiter, and the field count of each of the first lines."""
    return _rank_delimiters(_read_preview_lines(source, options.skip_rows), options.delimiter)[0]


def _read_preview(source: TextSource, request: ColumnRequest, options: ReadOptions) -> _Preview:
    """Split the first rows at each candidate delimiter until one of them yields a header."""
    skip_rows = options.skip_rows
    lines = _read_preview_lines(source, skip_rows)
    header_candidates: list[Any] = []  # The row with the most values under each delimiter.
    for delimiter, field_counts in _rank_delimiters(lines, options.delimiter):
        column_count = max(field_counts)
        row_count = skip_rows + max(_MIN_PREVIEW_ROWS, _MAX_PREVIEW_FIELDS // column_count)
        rows = source.read_fields(
            delimiter, column_count, skipinitialspace=True, nrows=min(len(lines), row_count)
        )
        if (header_index := find_header(rows, request.header_names, skip_rows)) is not None:
            return _Preview(delimiter, rows, header_index, field_counts)
        header_candidates.append(max(rows[skip_rows:], key=np.count_nonzero, default=[]))

    if request.header_names and not request.requires_header_name:
        return _read_preview(source, replace(request, header_names=()), options)
    header = filter(None, map(normalize_text, header_candidates[0]))
    names = {name.casefold(): name[:40] for name in header}
    if not names or not request.header_names:
        raise _make_empty_file_error(source)
    required_name = request.header_names[0]
    if similar_keys := get_close_matches(required_name.casefold(), names):
        suggestion = f"Did you mean {', '.join(repr(names[key]) for key in similar_keys)}?"
    else:
        suggestion = f"Its first columns are {list(names.values())[:6]}."
    raise ValueError(
        f"The header of {source.name} has no column {required_name!r}. {suggestion} If the file "
        "was parsed incorrectly, see --transpose, --delimiter, --skip-rows and --encoding."
    )


def _rank_delimiters(lines: list[str], delimiter: str | None) -> list[tuple[str, list[int]]]:
    """Return each candidate delimiter with its field count per line, the most consistent first.

    An explicit `delimiter`, or the character on a leading ``sep=`` line, is the only candidate.
    """
    if not delimiter and lines[0].lower().startswith("sep="):
        delimiter = lines[0][4:5]
    candidates = [_DELIMITER_ALIASES.get(delimiter, delimiter)] if delimiter else _DELIMITERS
    ranking = [(x, [_count_fields(line, x) for line in lines]) for x in candidates]
    return sorted(ranking, key=lambda entry: _measure_longest_run(entry[1]), reverse=True)


def _count_fields(line: str, delimiter: str) -> int:
    return max(len(line.split()), 1) if delimiter == _WHITESPACE else line.count(delimiter) + 1


def _measure_longest_run(field_counts: list[int]) -> int:
    """Return the length of the longest run of equal `field_counts`, ignoring counts of 1."""
    runs = groupby(count for count in field_counts if count > 1)
    return max((len(list(run)) for _, run in runs), default=0)


def find_header(rows: Any, header_names: Sequence[str], skip_rows: int) -> int | None:
    """Return the index of the header in the 2-D array `rows`, or None if there is none.

    The header is the first row after `skip_rows` that contains one of `header_names` and has as
    many values as the data. If no such row is complete, the row with the most values is used.
    """
    rows = rows[: skip_rows + _MAX_PREVIEW_ROWS]
    value_counts = np.count_nonzero(rows != "", axis=1)
    min_value_count = max(value_counts.max(initial=0) - 1, 2)  # Row labels may be unnamed.
    best_index = None
    for index in range(skip_rows, len(rows)):
        fields = [normalize_text(field) for field in rows[index]]
        has_name = not set(fields).isdisjoint(match_names(header_names, fields))
        if has_name or (not header_names and value_counts[index]):
            if value_counts[index] >= min_value_count:
                return index
            if best_index is None or value_counts[index] > value_counts[best_index]:
                best_index = index
    return best_index


def _has_row_labels(rows: Any, name_count: int) -> bool:
    """Return whether `rows` start with labels that have no header field, as in R's write.table."""
    labels = rows[:, 0]
    if rows.shape[1] != name_count + 1 or not all(rows[:, -1]) or len(set(labels)) < len(labels):
        return False
    if all(re.fullmatch(r"[-+.\d]+", label) for label in labels):
        # Unquoted decimal commas also add fields, but then every field is an integer.
        return "." not in "".join(labels) and "." in "".join(rows.flat)
    return True


def _check_short_rows(table: Any, names: list[str], skip_footer: int) -> None:
    """Raise ValueError if a whitespace-delimited row has fewer fields than the header."""
    last_index = max(index for index, name in enumerate(names) if name)
    is_short = table[last_index][table[0].notna()].isna()
    if is_short.iloc[: len(is_short) - skip_footer].any():
        raise ValueError(
            f"Row {is_short.idxmax()} has fewer fields than the header, which has "
            f"{last_index + 1}, and a whitespace delimiter cannot mark an empty field. Write NA "
            "for missing values, quote names that contain spaces, or pass --delimiter."
        )


def _assign_column_names(table: Any, names: list[str]) -> tuple[Any, Any]:
    """Return the named columns of `table`, and its first column if that holds row labels."""
    start = next(index for index, name in enumerate(names) if not _UNNAMED_PATTERN.fullmatch(name))
    unnamed_data_indices = [
        index
        for index, name in enumerate(names)
        if not name and any(map(normalize_text, table[index].dropna()))
    ]
    if unnamed_data_indices and unnamed_data_indices[0] < start:
        del unnamed_data_indices[0]  # One leading column may hold row labels.
    if unnamed_data_indices:
        raise ValueError(
            f"Column {unnamed_data_indices[0] + 1} has data but no name. Add its name to the "
            "header, or quote fields that contain the delimiter, such as numbers with decimal "
            "commas."
        )
    row_labels = table[0] if start else None
    table = table.drop(columns=[j for j, name in enumerate(names) if j < start or not name])
    return table.set_axis([name for name in names[start:] if name], axis=1), row_labels
