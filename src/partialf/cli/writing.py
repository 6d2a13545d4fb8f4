"""Output of tables as text, or as CSV, TSV and JSON at full precision."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import groupby
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple
lazy from compression.gzip import GzipFile

lazy import msgspec
lazy import numpy as np

from partialf.cli.flags import Flags
lazy from partialf.results.table import Table

# A spreadsheet evaluates a field that starts with one of these characters, unless it is a number.
_SPREADSHEET_FORMULA_PATTERN = re.compile(r"(?![-+]?[\d.]+([eE][-+]?\d+)?$)[-=+@\t\r]")
# A text column without any of these characters needs no quotes and no escapes.
_SPECIAL_CHARACTER_PATTERN = re.compile(r'[-=+@\t\r\n,"]')
_FORMATS_BY_SUFFIX = frozendict({".json": "json", ".tsv": "tsv", ".txt": "table"})
_BINARY_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".parquet", ".pq", ".feather", ".dta", ".sav", ".zsav"),
    *(".gz", ".bgz", ".bz2", ".xz", ".zip", ".zst"),
)
# On tables of floats, level 1 is several times faster than the default, with 10% larger output.
_GZIP_LEVEL = 1
_BATCH_ROW_COUNT = 2**11


class CommandOutput(NamedTuple):
    """The library's `result` object, and the `table` or JSON `document` to write instead.

    `prints_table_note` is whether the note of `table` is a diagnostic in machine-readable formats.
    """

    result: Any
    table: Table | None = None
    document: dict[str, Any] | None = None
    prints_table_note: bool = True


class _Dialect(NamedTuple):
    """The `delimiter` of a format, its text for a missing value, and its handling of formulas."""

    delimiter: str
    missing_text: str = ""
    escapes_formulas: bool = True


_DIALECTS = frozendict(
    {"csv": _Dialect(","), "tsv": _Dialect("\t"), "gwas-ssf": _Dialect("\t", "#NA", False)}
)


def select_output_format(flags: Flags) -> str:
    """Return the value of ``--format``, or the format for the suffix of ``--output``."""
    suffix = Path((flags.output or "").lower().removesuffix(".gz")).suffix
    if suffix in _BINARY_SUFFIXES:
        raise ValueError(
            f"--output must be a text file; got {flags.output}. Use .csv, .tsv, .json or .txt, "
            "optionally followed by .gz."
        )
    default_format = "csv" if flags.output or flags.command == "predict" else "table"
    return flags.format or _FORMATS_BY_SUFFIX.get(suffix, default_format)


@contextmanager
def redirect_output(path: Path) -> Iterator[None]:
    """Redirect standard output to the file at `path`, which is compressed if it ends in .gz."""
    with path.open("wb") as file:
        # Without a name or a time in the gzip header, equal results give identical files.
        is_compressed = path.suffix.lower() == ".gz"
        binary_stream = GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) if is_compressed else file
        with (
            io.TextIOWrapper(binary_stream, encoding="utf-8", newline="") as stream,
            redirect_stdout(stream),
        ):
            yield


def write_table(table: Table, output_format: str) -> None:
    """Write all rows of `table` to standard output in `output_format`."""
    if output_format == "table":
        print(table.render(all_rows=True))
        return
    if output_format == "json":
        write_json(list(table))
        return
    dialect = _DIALECTS[output_format]
    print(dialect.delimiter.join(_format_field(name, dialect) for name in table.columns))
    for start in range(0, len(table), _BATCH_ROW_COUNT):
        columns = [table[name][start : start + _BATCH_ROW_COUNT] for name in table.columns]
        sys.stdout.write("\n".join(_format_rows(columns, dialect)) + "\n")


def _format_rows(columns: list[Any], dialect: _Dialect) -> list[str]:
    """Return one line, without a line ending, for each row of the arrays `columns`."""
    segments = []
    for is_numeric, adjacent_columns in groupby(columns, _is_json_numeric):
        if is_numeric:
            segments.append(_format_numeric_columns(list(adjacent_columns), dialect))
        else:
            segments += [_format_column(column, dialect) for column in adjacent_columns]
    # Readers skip a blank line, so a row with one missing value is written as an empty string.
    return [dialect.delimiter.join(row) or '""' for row in zip(*segments, strict=True)]


def _is_json_numeric(column: Any) -> bool:
    """Return whether `column` is numeric and has no infinity, which JSON cannot represent."""
    return column.dtype.kind in "iuf" and not np.isinf(column).any()


def _format_numeric_columns(columns: list[Any], dialect: _Dialect) -> list[str]:
    """Return the delimited fields of each row of `columns`.

    The JSON encoder writes the shortest text that round-trips, several times faster than `repr`.
    """
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    text = msgspec.json.encode(rows).decode()[2:-2].replace("null", dialect.missing_text)
    return text.replace(",", dialect.delimiter).split(f"]{dialect.delimiter}[")


def _format_column(column: Any, dialect: _Dialect) -> list[str]:
    values = column.tolist()
    if set(map(type, values)) == {str} and not _SPECIAL_CHARACTER_PATTERN.search("".join(values)):
        return values
    return [_format_field(value, dialect) for value in values]


def _format_field(value: Any, dialect: _Dialect) -> str:
    if value is None or (isinstance(value, float) and isnan(value)):
        return dialect.missing_text
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    is_text = isinstance(value, str | list)
    if is_text and dialect.escapes_formulas and _SPREADSHEET_FORMULA_PATTERN.match(text):
        text = "'" + text
    if dialect.delimiter in text or '"' in text or "\n" in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def write_json(document: Any) -> None:
    """Write `document` to standard output as JSON, with null for NaN and infinity."""
    encoded_document = msgspec.json.encode(document, enc_hook=_convert_to_builtin)
    print(msgspec.json.format(encoded_document, indent=0).decode())


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
