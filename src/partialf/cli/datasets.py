"""Readers for formats with typed columns: Parquet, Feather, Stata, SPSS and SAS."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from partialf.cli.columns import ColumnRequest, ParsedTable, match_names, normalize_text
from partialf.cli.delimited import translate_read_errors
from partialf.cli.fields import may_have_rounded_integers, parse_fields
from partialf.cli.flags import ReadOptions
from partialf.cli.missing_codes import expand_missing_codes
from partialf.extras import import_optional

_ARROW_MODULES = frozendict(
    {".parquet": "pyarrow.parquet", ".pq": "pyarrow.parquet", ".feather": "pyarrow.feather"}
)
DATASET_SUFFIXES = (*_ARROW_MODULES, ".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")

type ValueLabels = Mapping[Any, str]
"""The label of each code of one variable."""


def read_dataset(path: Path, request: ColumnRequest, options: ReadOptions) -> ParsedTable:
    """Read the file at `path`, whose suffix is in `DATASET_SUFFIXES`, or a Parquet directory."""
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    if options.transpose:
        raise ValueError(
            f"--transpose requires a text file or a workbook; got a {suffix} file, which has its "
            "variables in columns. Remove --transpose."
        )
    labels_by_column: Mapping[str, ValueLabels] = {}
    # pandas expands a leading "~" in a relative path, and would open a different file.
    with translate_read_errors(str(path), options.encoding):
        if suffix in _ARROW_MODULES:
            table = _read_arrow(path.absolute(), suffix, request)
        else:
            table, labels_by_column = _read_codes(path.absolute(), suffix, options.encoding)

    columns = request.normalize_header(table.columns)
    normalized_names = dict(zip(table.columns, columns, strict=True))
    request = request.resolve_names(columns)
    row_labels = table.index.to_series().set_axis(range(1, len(table) + 1))
    table = table.set_axis(columns, axis=1).set_axis(row_labels.index)
    for stored_name, value_labels in labels_by_column.items():
        name = normalized_names[stored_name]
        table[name] = _apply_value_labels(table[name], value_labels, request, options)
    for name in request.label_columns.intersection(columns):
        table[name] = _convert_to_integers(table[name])
    if suffix not in _ARROW_MODULES:
        table = parse_fields(table, request, options)
    return ParsedTable(table, row_labels, request)


def _read_arrow(path: Path, suffix: str, request: ColumnRequest) -> Any:
    """Read a Parquet or Feather file. Index levels that `request` names become columns."""
    arrow_table = import_optional(_ARROW_MODULES[suffix], "parquet").read_table(path)
    table = arrow_table.to_pandas()
    index_levels = {
        normalize_text(name): name
        for name in table.index.names
        if name is not None and name not in table
    }
    if index_levels:
        names = match_names(request.named_columns, [*map(normalize_text, table), *index_levels])
        if named_levels := [level for name, level in index_levels.items() if name in names]:
            table = table.reset_index(named_levels)
    # Arrow converts an integer column with a null to float64, which rounds large values.
    for name, column in zip(arrow_table.column_names, arrow_table.columns, strict=True):
        is_nullable_integer = column.null_count and str(column.type) in ("int64", "uint64")
        if is_nullable_integer and name in table and may_have_rounded_integers(table[name]):
            table[name] = pd.array(column.to_pylist())
    return table


def _read_codes(
    path: Path, suffix: str, encoding: str | None
) -> tuple[Any, Mapping[str, ValueLabels]]:
    """Return the stored values of a Stata, SPSS or SAS file, and each variable's value labels."""
    if suffix == ".dta":
        with pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
            table = reader.read()
            label_sets = reader.value_labels()
            # pandas has no public accessor for the name of each variable's label set.
            set_names = zip(table.columns, reader._lbllist, strict=True)
        return table, {name: label_sets[key] for name, key in set_names if key in label_sets}
    if suffix in (".sav", ".zsav"):
        table, metadata = import_optional("pyreadstat", "spss").read_sav(path)
        return table, metadata.variable_value_labels
    # pandas.read_sas decodes the zeros of a transport file as 5e-79.
    pyreadstat = import_optional("pyreadstat", "sas")
    read_file = pyreadstat.read_xport if suffix == ".xpt" else pyreadstat.read_sas7bdat
    table, _ = read_file(path, encoding=encoding)
    return table, {}


def _apply_value_labels(
    column: Any, value_labels: ValueLabels, request: ColumnRequest, options: ReadOptions
) -> Any:
    """Return the Series of codes `column` as a factor if every observed code has a label.

    The levels are in code order. ``--na-values`` matches both codes and labels, and is applied
    first. A column that `request` uses as labels is a factor even if only some codes have labels.
    """
    labels = {code: normalize_text(label) for code, label in value_labels.items()}
    if column.name not in request.verbatim:
        missing_codes = [code for code, label in labels.items() if label in options.na_values]
        missing_values = ["", *missing_codes, *expand_missing_codes(options.na_values)]
        column = column.mask(column.isin(missing_values))
    codes = sorted(column.dropna().unique().tolist())
    is_labelled = [code in labels for code in codes]
    is_factor = all(is_labelled) or column.name in request.label_columns
    if not (is_factor and any(is_labelled)) or column.name in request.numeric:
        return column

    code_texts = [str(code).removesuffix(".0") for code in codes]
    levels = [labels.get(code, text) for code, text in zip(codes, code_texts, strict=True)]
    level_counts = Counter(levels)
    unique_levels = [
        level if level_counts[level] == 1 else f"{level} ({text})"
        for level, text in zip(levels, code_texts, strict=True)
    ]
    level_indices = pd.Index(codes).get_indexer(column)
    return pd.Categorical.from_codes(level_indices, unique_levels, ordered=True)


def _convert_to_integers(column: Any) -> Any:
    """Return a floating-point Series of integral values as Int64, so that 7.0 has the label 7."""
    if column.dtype.kind != "f":
        return column
    values = column.dropna()
    is_integral = ((values.round() == values) & (values.abs() < 2.0**63)).all()
    return column.astype("Int64") if is_integral else column
