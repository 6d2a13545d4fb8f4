"""Parquet files and directories that are passed to the library unread, as a pyarrow dataset."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from partialf.cli.columns import match_names
from partialf.cli.delimited import translate_read_errors
from partialf.cli.flags import Flags
from partialf.cli.missing_codes import expand_missing_codes
from partialf.extras import import_optional

MAX_COLLECTED_ELEMENTS = 2**24
"""Maximum rows × columns of a Parquet table that is read into memory: 128 MiB as float64."""

_PARQUET_SUFFIXES = (".parquet", ".pq")


def open_large_dataset(flags: Flags) -> Any:
    """Return FILE as a pyarrow dataset if it is Parquet above `MAX_COLLECTED_ELEMENTS`, or None."""
    path = Path(flags.file)
    is_parquet = path.suffix.lower() in _PARQUET_SUFFIXES or path.is_dir()
    if not (flags.file and is_parquet) or flags.read_options.transpose:
        return None
    open_dataset = import_optional("pyarrow.dataset", "parquet").dataset
    with translate_read_errors(flags.file, None):
        dataset = open_dataset(path.absolute(), format="parquet", partitioning="hive")
        element_count = dataset.count_rows() * len(dataset.schema)
    return dataset if element_count > MAX_COLLECTED_ELEMENTS else None


def list_index_columns(dataset: Any) -> list[str]:
    """Return the columns of `dataset` in which pandas stored an index."""
    metadata = dataset.schema.pandas_metadata or {}
    return [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]


def list_missing_codes(flags: Flags) -> list[str | float]:
    """Return ``--na-values`` as the library's `na_values`."""
    return expand_missing_codes([code for code in flags.read_options.na_values if code != "NA"])


def collect_columns(dataset: Any, names: Iterable[str]) -> Any:
    """Return a DataFrame of the columns of `dataset` that match one of `names`."""
    matched_names = match_names(names, dataset.schema.names)
    columns = [name for name in dataset.schema.names if name in matched_names]
    if not columns:
        return pd.DataFrame()
    return dataset.to_table(columns).to_pandas(ignore_metadata=True, integer_object_nulls=True)
