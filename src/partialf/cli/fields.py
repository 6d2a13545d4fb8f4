"""Conversion of text fields to numbers, missing values and factor levels."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import pandas as pd

from partialf.cli.columns import ColumnRequest, normalize_text
from partialf.cli.flags import ReadOptions

MISSING_TOKENS = ("", "NA", "NaN")
# These tokens denote missing values only in a numeric column. In a text column, "None" or "-" is a
# level.
NUMERIC_MISSING_PATTERN = re.compile(
    r"[-–—.?*]+|\.[a-z]|#?n[./]?a\.?|nan|<na>|null|none|missing|\\n|#\S+[!?]", re.IGNORECASE
)
INTEGER_PATTERN = re.compile(r"[-+]?\d+")
# At or above `FLOAT_INTEGER_LIMIT`, distinct integers can round to the same float64.
FLOAT_INTEGER_LIMIT = 2**53

_SUMMARY_PATTERN = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
# Matches digits in groups of three, with an optional fraction after a different separator.
_GROUPED_DIGITS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
# Matches printable ASCII text without spaces, which `normalize_text` does not change.
_NORMALIZED_TOKEN_REGEX = "[!-~]+"
_NON_NUMERIC_PATTERN = re.compile(r"[^-+.,\d]")
_BOOLEAN_VALUES = frozendict({"true": 1.0, "false": 0.0})


def parse_number(text: str, decimal: str | None) -> float | None:
    """Return the value of `text` with the decimal mark `decimal`, or None if it is not a number.

    If `decimal` is None, text whose value depends on the decimal mark also returns None.
    """
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if (grouped_match := _GROUPED_DIGITS_PATTERN.fullmatch(text)) and grouped_match[1] != decimal:
        if decimal is None and grouped_match[1] in ".,":
            return None
        text = text.replace(grouped_match[1], "")
    if "_" in text or ("." in text and decimal != "."):
        return None
    try:
        return float(text.replace(decimal or ".", "."))
    except ValueError:
        return None


def detect_decimal_mark(fields: Iterable[str], delimiter: str, thousands: str | None) -> str | None:
    """Return the decimal mark that parses more of `fields`, or None if the mark is ambiguous."""
    if thousands in (".", ","):
        return "," if thousands == "." else "."
    punctuated_fields = [normalize_text(field) for field in fields if "." in field or "," in field]
    dot_numbers = [field for field in punctuated_fields if parse_number(field, ".") is not None]
    comma_numbers = [field for field in punctuated_fields if parse_number(field, ",") is not None]
    if len(dot_numbers) != len(comma_numbers):
        return "." if len(dot_numbers) > len(comma_numbers) else ","
    # 1.234 is a fraction unless the delimiter is a semicolon, which suggests decimal commas.
    has_comma = "," in "".join(dot_numbers + comma_numbers)
    return "." if dot_numbers and delimiter != ";" and not has_comma else None


def may_have_rounded_integers(column: Any) -> bool:
    """Return whether the Series `column` is floating point and reaches `FLOAT_INTEGER_LIMIT`."""
    return column.dtype.kind == "f" and bool(column.abs().max() >= FLOAT_INTEGER_LIMIT)


def parse_fields(
    table: Any,
    request: ColumnRequest,
    options: ReadOptions,
    decimal: str | None = None,
    delimiter: str = ",",
) -> Any:
    """Convert the text columns of `table` that hold numbers, and drop blank and footer rows.

    If `decimal` is None, the decimal mark is detected from the fields and the `delimiter`.
    """
    text_columns = [
        name
        for name, dtype in table.dtypes.items()
        if dtype.kind == "O" and dtype != "category" and name not in request.verbatim
    ]
    for name in text_columns:
        table[name] = _normalize_column(table[name])
    table = _drop_empty_rows(table)
    for name in text_columns:
        table[name] = table[name].mask(table[name].isin(MISSING_TOKENS))
    if not request.is_prediction:
        table = _drop_empty_rows(table)

    footer_row_count = options.skip_footer
    if footer_row_count is None:
        footer_row_count = _count_footnote_rows(table, request.is_prediction)
        _check_summary_row(table, text_columns, footer_row_count)
    table = table.iloc[: -footer_row_count or None].copy(deep=False)

    parsed_columns = []
    for name in text_columns:
        if name in request.label_columns:
            if name in request.groups and name not in {*request.factors, *request.id_columns}:
                levels = table[name].dropna().unique()
                _check_level_spellings(name, [x for x in levels if x not in options.na_values])
        elif not request.is_ignored(name):
            parsed_columns.append(name)
    fields = (field for name in parsed_columns for field in table[name].dropna().unique())
    decimal = decimal or detect_decimal_mark(fields, delimiter, options.thousands)
    for name in parsed_columns:
        column = table[name].mask(table[name].isin(options.na_values))
        table[name] = _parse_column(name, column, decimal)
    return table if request.is_prediction else _drop_empty_rows(table)


def _normalize_column(column: Any) -> Any:
    """Apply `normalize_text` to the Series `column`. A blank field becomes a missing value."""
    # The vectorized test avoids a Python call per row in a column of ids.
    if column.dtype == "str" and column.dropna().str.fullmatch(_NORMALIZED_TOKEN_REGEX).all():
        return column
    fields = column.dropna().unique().tolist()
    return column.map({field: text for field in fields if (text := normalize_text(field))})


def _drop_empty_rows(table: Any) -> Any:
    return table.dropna(how="all").copy(deep=False) if table.iloc[:, 0].hasnans else table


def _parse_column(name: str, column: Any, decimal: str | None) -> Any:
    """Return the text Series `column` as numbers, or unchanged if it holds factor levels."""
    fields = list(column.dropna().unique())
    if decimal == "," and detect_decimal_mark(fields, ";", None) == ".":
        decimal = "."  # Values such as 1.5 and 2.25 are unambiguous, regardless of other columns.
    numbers = {x: value for x in fields if (value := parse_number(x, decimal)) is not None}
    if not numbers:
        numbers = {x: _BOOLEAN_VALUES[x.lower()] for x in fields if x.lower() in _BOOLEAN_VALUES}
    unparsed_fields = [
        x for x in fields if x not in numbers and not NUMERIC_MISSING_PATTERN.fullmatch(x)
    ]
    if not unparsed_fields:
        return _convert_to_numbers(column, numbers) if numbers or not fields else column

    numeric_fields = {
        field for field in fields if any(parse_number(field, mark) is not None for mark in ".,")
    }
    if (
        column.isin(numeric_fields).sum()
        <= column.isin(set(unparsed_fields) - numeric_fields).sum()
    ):
        _check_level_spellings(name, fields)
        return column
    invalid_field = unparsed_fields[0]
    row_number = (column == invalid_field).idxmax()
    if invalid_field in numeric_fields:
        fix = "Pass --decimal ',' if the decimal mark is a comma, or --decimal '.' if it is a dot"
    elif row_number == column.index[0]:
        fix = "If that row holds units, pass --skip-units. Otherwise correct the value"
    else:
        fix = "Correct the value, or list it in --na-values if it is a missing-value code"
    raise ValueError(
        f"Column {name!r} is mostly numeric, but has {invalid_field!r} in row {row_number}. "
        f"{fix}. If the column is categorical, pass --factor {name!r}."
    )


def _convert_to_numbers(column: Any, numbers: dict[str, float]) -> Any:
    """Map `column` through `numbers`. Integers that float64 would round stay integers."""
    is_large = max(map(abs, numbers.values()), default=0) >= FLOAT_INTEGER_LIMIT
    if is_large and all(map(INTEGER_PATTERN.fullmatch, numbers)):
        integers = [int(field) if field in numbers else None for field in column]
        return pd.Series(pd.array(integers), column.index)
    return column.map(numbers).astype(float)


def _count_footnote_rows(table: Any, is_prediction: bool) -> int:
    """Count the trailing rows that have text in the first column and no other value."""
    end = len(table)
    while end > 1 and table.shape[1] > 1 and table.iloc[end - 1, 1:].isna().all():
        first_field = str(table.iat[0, 0])
        last_field = str(table.iat[end - 1, 0])
        # A row that has only an id needs a prediction, so it is not a footnote.
        is_id = (
            is_prediction
            and first_field.count(" ") >= last_field.count(" ")
            and _NON_NUMERIC_PATTERN.search(first_field)
        )
        if is_id or not _NON_NUMERIC_PATTERN.search(last_field):
            break
        end -= 1
    return len(table) - end


def _check_summary_row(table: Any, text_columns: list[str], footnote_count: int) -> None:
    """Raise ValueError if the last row above the footnotes has a unique label such as "Total"."""
    if table.empty:
        return
    for name in text_columns:
        label = str(table[name].iloc[-1 - footnote_count])
        if _SUMMARY_PATTERN.fullmatch(label) and (table[name] == label).sum() == 1:
            raise ValueError(
                f"The last row appears to be a summary: it has {label!r} in column {name!r}. Pass "
                f"--skip-footer {footnote_count + 1} to omit it, or --skip-footer "
                f"{footnote_count} if it is data."
            )


def _check_level_spellings(name: str, levels: list[str]) -> None:
    """Raise ValueError if two `levels` of column `name` differ only in case or a final dot."""
    spellings: dict[str, str] = {}
    for level in levels:
        key = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        # Codes of one repeated letter, such as the genotypes AA, Aa and aa, are case-sensitive.
        if len(set(key)) > 1 and spellings.setdefault(key, level) != level:
            raise ValueError(
                f"Column {name!r} has both {spellings[key]!r} and {level!r}. Use one spelling if "
                f"they are the same level, or pass --factor {name!r} if they are distinct."
            )
