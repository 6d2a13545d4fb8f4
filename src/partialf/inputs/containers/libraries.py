"""Recognition of the types of optional libraries, without importing those libraries."""

import sys
from collections.abc import Iterator
from typing import Any

_LAZY_TABLE_TYPES = (
    ("pyarrow.dataset", "Dataset"),
    ("polars", "LazyFrame"),
    ("duckdb", "DuckDBPyRelation"),
    ("dask.dataframe", "DataFrame"),
)


def is_instance(data: Any, module_name: str, *class_names: str) -> bool:
    """Return whether `data` is an instance of one of `class_names` in the module `module_name`."""
    module = sys.modules.get(module_name)
    if module is None:
        return False
    return isinstance(data, tuple(getattr(module, name) for name in class_names))


def find_lazy_library(data: Any) -> str:
    """Return the name of the library if `data` is a supported lazy table, otherwise ""."""
    for module_name, class_name in _LAZY_TABLE_TYPES:
        if is_instance(data, module_name, class_name):
            return module_name.partition(".")[0]
    return ""


def is_one_shot_stream(data: Any) -> bool:
    """Return whether `data` is an iterator. An Arrow scanner may wrap an iterator."""
    return (
        isinstance(data, Iterator)
        or is_instance(data, "pyarrow", "RecordBatchReader")
        or is_instance(data, "pyarrow.dataset", "Scanner")
    )
