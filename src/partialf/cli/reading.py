"""The entry point for reading a data file of any supported format."""

import re
import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from copy import replace
from pathlib import Path
from typing import Any

import pandas as pd

from partialf.cli.columns import ColumnRequest, ParsedTable
from partialf.cli.datasets import DATASET_SUFFIXES, read_dataset
from partialf.cli.delimited import TextSource, find_header, read_delimited, translate_read_errors
from partialf.cli.flags import ReadOptions
from partialf.cli.layouts import normalize_layout
from partialf.cli.missing_codes import check_sentinels, mask_missing_codes
from partialf.extras import import_optional
from partialf.inputs.containers.times import parse_dates

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_LAYOUT_FLAG_PATTERN = re.compile(r"--(skip-\w+|delimiter|sheet|transpose)")


def read_table(
    file: str, request: ColumnRequest, options: ReadOptions, sample_ids: Set[str] = frozenset()
) -> Any:
    """Read `file`, or standard input if it is "-", as a DataFrame.

    The index has the file's row labels if they are all dates, and is otherwise a RangeIndex. A
    text file or a sheet is transposed if `sample_ids` are in its header instead of in a column.
    """
    table, row_labels, request = _parse_file(file, request, options, sample_ids)
    table = table.set_axis(_build_index(table, row_labels))
    mask_missing_codes(table, options.na_values, request)
    for name in request.factor_columns.intersection(table.columns):
        table[name] = _convert_to_factor(table[name])
    # A sample table is checked after the join, which can remove the rows that contain missing-value
    # codes.
    if options.checks_missing_codes and not request.has_sample_ids:
        check_sentinels(table, request)
    return table


@contextmanager
def attribute_errors(source: str) -> Iterator[None]:
    """Prefix a ValueError with `source`, the flag and the path of an input other than FILE."""
    try:
        yield
    except ValueError as error:
        message = f"In {source}: {error}"
        if flag_match := _LAYOUT_FLAG_PATTERN.search(str(error)):
            message += f" Since {flag_match[0]} applies only to FILE, edit this file instead."
        raise ValueError(message) from error


def _parse_file(
    file: str, request: ColumnRequest, options: ReadOptions, sample_ids: Set[str]
) -> ParsedTable:
    path = Path(file)
    suffix = path.suffix.lower()
    if suffix in DATASET_SUFFIXES or path.is_dir():
        return read_dataset(path, request, options)
    if suffix in WORKBOOK_SUFFIXES:
        source, options = _convert_workbook(path, request, options)
    elif file == "-":
        source = TextSource("Standard input", sys.stdin.buffer.read(), options.encoding)
    else:
        # A pipe can be read only once, so it is buffered.
        content = path.absolute() if path.is_file() else path.read_bytes()
        source = TextSource(file, content, options.encoding)
    source, options = normalize_layout(source, request, options, sample_ids)
    return read_delimited(source, request, options)


def _build_index(table: Any, row_labels: Any) -> Any:
    """Return the `row_labels` of the rows of `table` if they are all dates, or else a range."""
    if row_labels is not None:
        labels = row_labels[table.index]
        if (times := parse_dates(labels)) and not times.is_missing.any():
            return pd.Index(labels.array)
    return range(len(table))


def _convert_to_factor(column: Any) -> Any:
    """Return `column` as a categorical. Unordered levels that are all numbers sort by value."""
    factor = column.astype("category")
    if not factor.cat.ordered:
        with suppress(ValueError, TypeError):
            factor = factor.cat.reorder_categories(sorted(factor.cat.categories, key=float))
    return factor


def _convert_workbook(
    path: Path, request: ColumnRequest, options: ReadOptions
) -> tuple[TextSource, ReadOptions]:
    """Return one sheet as CSV, so that titles and footnotes are detected, and its read options."""
    import_optional("python_calamine", "excel")
    with translate_read_errors(str(path), options.encoding):
        workbook = pd.read_excel(
            path.absolute(), None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    sheet = _select_sheet(workbook, request, options)
    options = replace(options, delimiter=",")
    if any(isinstance(value, float) for value in sheet.to_numpy().flat):
        # An explicit decimal mark prevents a stored 1.234 from being parsed as grouped digits.
        decimal = options.decimal or "."
        options = replace(options, decimal=decimal)
        sheet = sheet.map(lambda x: str(x).replace(".", decimal) if isinstance(x, float) else x)
    return TextSource(str(path), sheet.to_csv(header=False, index=False).encode()), options


def _select_sheet(workbook: dict[str, Any], request: ColumnRequest, options: ReadOptions) -> Any:
    """Return the sheet that ``--sheet`` names, or the only one with a matching header."""
    nonempty_names = [name for name, sheet in workbook.items() if sheet.size]
    matching_names = []
    for name in nonempty_names:
        if options.sheet:
            is_match = name == options.sheet
        else:
            rows = (workbook[name].T if options.transpose else workbook[name]).to_numpy()
            is_match = find_header(rows, request.header_names, options.skip_rows) is not None
        if is_match:
            matching_names.append(name)
    if not (matching_names or options.sheet):
        matching_names = nonempty_names
    if len(matching_names) != 1:
        raise ValueError(
            f"--sheet must name one of the sheets with data, {nonempty_names}; got "
            f"{repr(options.sheet) if options.sheet else 'no --sheet'}. Pass one of these names as "
            "--sheet."
        )
    return workbook[matching_names[0]]
