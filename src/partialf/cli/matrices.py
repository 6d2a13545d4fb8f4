"""Numeric matrices with one column per sample: expression, text genotypes and phenotype BED."""

from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from partialf.cli.columns import ColumnRequest, normalize_text
from partialf.cli.datasets import DATASET_SUFFIXES
from partialf.cli.delimited import TextSource, detect_delimiter
from partialf.cli.fields import MISSING_TOKENS, parse_number
from partialf.cli.flags import ReadOptions
from partialf.cli.missing_codes import PLINK_MISSING_VALUE, build_plink_code_error
from partialf.cli.reading import WORKBOOK_SUFFIXES, read_table

_ROW_ID = "row id"
_FRACTION_REGEX = r"-?\d*\.\d+"


class Matrix(NamedTuple):
    """The DataFrame `values` (samples, variables), and the `annotations` of each variable."""

    values: Any
    annotations: Any


def is_candidate_matrix(path: str, request: ColumnRequest, options: ReadOptions) -> bool:
    """Return whether the transposed file at `path` has only numeric rows that have no role.

    Only the row ids and the first sample are examined. A stream cannot be examined in advance.
    """
    is_text = Path(path).suffix.lower() not in (*DATASET_SUFFIXES, *WORKBOOK_SUFFIXES)
    if not (is_text and Path(path).is_file()):
        return False
    source = TextSource(path, Path(path).absolute(), options.encoding)
    delimiter, field_counts = detect_delimiter(source, options)
    if len(field_counts) < 2 or field_counts[1] < 2:
        return False
    rows = source.read_fields(delimiter, max(field_counts), usecols=[0, 1])[1:]
    row_ids = [normalize_text(row_id) for row_id in rows[:, 0]]
    return request.resolve_names(row_ids).named_columns.isdisjoint(row_ids) and all(
        field in MISSING_TOKENS or parse_number(field, ".") is not None for field in rows[:, 1]
    )


def read_matrix(path: str, options: ReadOptions, annotation_names: Sequence[str] = ()) -> Matrix:
    """Read a file whose columns are `annotation_names`, a row id, and one column per sample.

    The numbers are parsed before the transposition, which is many times faster than transposing
    the text but requires every row to be numeric.
    """
    if not annotation_names and Path(path).suffix.lower() in DATASET_SUFFIXES:
        raise ValueError(
            f"A matrix with samples in columns must be a text file or a workbook; got {path}. "
            "Convert it to tab-separated text with the row ids in the first column."
        )
    leading_names = [*annotation_names, _ROW_ID]
    request = ColumnRequest(leading_names=leading_names)
    table = read_table(path, request, replace(options, transpose=False))
    samples = table.iloc[:, len(leading_names) :]
    layout = f"the columns {', '.join(leading_names)}, and then one numeric column per sample"
    if samples.empty:
        raise ValueError(
            f"{path} must have {layout}; got {table.shape[1]} columns and {len(table):,} rows. "
            "Check the path and the delimiter."
        )
    for name, dtype in samples.dtypes.items():
        if dtype.kind not in "iuf":
            raise ValueError(
                f"{path} must have {layout}; got text in column {name!r}. Remove that column, or "
                "replace its values with numbers."
            )
    row_ids = table[_ROW_ID].astype(str)
    if (is_invalid := row_ids.duplicated() | row_ids.isna()).any():
        raise ValueError(
            f"Each row of {path} must have a unique id in column {len(leading_names)}; got a "
            f"duplicate or missing id {row_ids[is_invalid].iloc[0]!r}. Rename or remove that row."
        )
    if row_ids.str.fullmatch(_FRACTION_REGEX).all():
        raise ValueError(
            f"{path} must have {layout}; got measurements such as {row_ids.iloc[0]} in column "
            f"{len(leading_names)}. Insert a column of row ids."
        )
    values = samples.to_numpy(np.float64)
    if options.checks_missing_codes and (has_code := (values == PLINK_MISSING_VALUE).any(1)).any():
        location = f"Row {row_ids[has_code].iloc[0]!r} of {path}"
        raise build_plink_code_error(location, PLINK_MISSING_VALUE)
    return Matrix(
        pd.DataFrame(values.T, samples.columns, row_ids.to_numpy(), copy=False),
        table[list(annotation_names)].set_axis(row_ids.to_numpy()),
    )
