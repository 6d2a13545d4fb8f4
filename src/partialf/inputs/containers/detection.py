"""Selection of the `Frame` class for each supported container type."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw
lazy import pandas as pd
lazy import pyarrow as pa

from partialf.errors import Option, ParameterError
from partialf.inputs.containers.conversion import convert_object_column
from partialf.inputs.containers.frames import (
    ArrayFrame,
    ColumnFrame,
    Frame,
    FrameSource,
    convert_to_objects,
)
from partialf.inputs.containers.libraries import find_lazy_library, is_instance, is_one_shot_stream
from partialf.inputs.containers.matrices import DaskFrame, SourceFrame, SparseFrame
from partialf.inputs.containers.tables import NarwhalsFrame, PandasFrame, RecordsFrame
from partialf.inputs.labels import Names
from partialf.sources.base import ColumnSource
lazy from partialf.inputs.containers.batches import BatchFrame

_MAX_EXACT_INTEGER = 2**53 - 1
"""Above this magnitude, distinct integers can round to the same float64."""
_MAX_INDEX_LEVELS = 8


def is_record_list(data: Any) -> bool:
    """Return whether `data` is a non-empty sequence of mappings, named tuples or pandas rows."""
    return (
        isinstance(data, list | tuple)
        and bool(data)
        and all(
            isinstance(row, Mapping)
            or hasattr(row, "_asdict")
            or (is_instance(row, "pandas", "Series") and row.index.inferred_type == "string")
            for row in data
        )
    )


def create_frame(data: Any, name: str) -> Frame:
    """Return the frame of any supported container. Error messages call the argument `name`."""
    frame = _dispatch_container(data, name)
    frame.argument_name = name
    return frame


def _dispatch_container(data: Any, name: str) -> Frame:
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return ArrayFrame(data if np.ma.isMaskedArray(data) else np.asarray(data), name)
    if isinstance(data, Frame):
        return data
    if isinstance(data, FrameSource):
        return data._create_frame()
    if isinstance(data, ColumnSource):
        return SourceFrame(data)
    if is_instance(data, "pandas", "DataFrame"):
        return PandasFrame(data)
    is_extension_array = is_instance(data, "pandas.api.extensions", "ExtensionArray")
    if is_extension_array or is_instance(data, "pandas", "Series", "Index"):
        return _wrap_pandas_vector(data, name)
    if is_instance(data, "scipy.sparse", "sparray", "spmatrix"):
        return SparseFrame(data, name)
    if is_instance(data, "xarray", "DataArray"):
        frame = create_frame(data.data, name)
        frame.index = data.indexes.get(data.dims[0])
        return frame
    if is_instance(data, "xarray", "Dataset"):
        raise ValueError(
            f"{name} must be an array or a table; got an xarray Dataset. Pass one of its arrays, "
            f"or {name}.to_dataframe()."
        )
    if is_instance(data, "dask.array", "Array"):
        return DaskFrame(data, name)
    if find_lazy_library(data):
        return BatchFrame(data)
    if is_instance(data, "dask.dataframe", "Series"):
        frame = BatchFrame(data.to_frame()).collect_table()
        frame.is_series = True
        return frame
    if is_one_shot_stream(data):
        raise ParameterError(
            t"{Option(name)} must be readable more than once; got a one-shot iterator "
            t"({type(data).__name__}). Write its rows to Parquet files and pass "
            t"pyarrow.dataset.dataset(path), or collect them into a table."
        )
    if isinstance(data, Mapping):
        columns = {key: _preserve_large_integers(values, name) for key, values in data.items()}
        return PandasFrame(pd.DataFrame(columns))
    if is_record_list(data):
        rows = [row._asdict() if hasattr(row, "_asdict") else dict(row) for row in data]
        return RecordsFrame(rows)
    if isinstance(data, np.ndarray | list | tuple | range):
        return _wrap_array_like(data, name)
    return _wrap_narwhals(data, name) or _wrap_array_like(data, name)


def find_stored_index(labels: Names) -> list[int]:
    """Return the positions of the trailing columns in which pyarrow stored a pandas index."""
    if isinstance(labels, range):
        return []
    positions = range(max(len(labels) - _MAX_INDEX_LEVELS, 0), len(labels))
    return [j for j in positions if re.fullmatch(r"__index_level_\d+__", str(labels[j]))]


def check_no_stored_index(labels: Names, name: str) -> None:
    """Raise if the argument `name`, whose columns have these `labels`, stores a pandas index."""
    if positions := find_stored_index(labels):
        raise ParameterError(
            t"{Option(name)} must not contain the row labels of a pandas table; got the column "
            t"{labels[positions[0]]!r}. Drop that column."
        )


def create_additional_frame(data: Any, name: str, na_values: Sequence[Any] | None) -> Frame:
    """Return the in-memory frame of an input that is separate from X and shares its `na_values`."""
    frame = create_frame(
        BatchFrame(data).collect_table() if find_lazy_library(data) else data, name
    )
    check_no_stored_index(frame.labels, name)
    frame.na_values = na_values
    return frame


def _wrap_pandas_vector(data: Any, name: str) -> Frame:
    series = data if isinstance(data, pd.Series) else pd.Series(data)
    frame: Frame
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        frame = ArrayFrame(series.to_numpy(), name)
    else:
        frame = PandasFrame(series.to_frame(name if series.name is None else str(series.name)))
    frame.labels = range(1) if series.name is None else [series.name]
    frame.index = series.index if series is data else None
    frame.is_series = True
    return frame


def _wrap_narwhals(data: Any, name: str) -> Frame | None:
    """Return the frame of a table or series that narwhals supports, otherwise None."""
    if is_instance(data, "pyarrow", "RecordBatch"):
        data = pa.table(data)
    elif is_instance(data, "pyarrow", "Array"):
        data = pa.chunked_array([data])
    table = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise ValueError(
            f"{name} must be an eager table, a pyarrow dataset, a polars LazyFrame, a DuckDB "
            f"relation or a Dask DataFrame; got {type(data).__name__}. Convert it to one of these."
        )
    if isinstance(table, nw.Series):
        frame = NarwhalsFrame(table.to_frame())
        frame.is_series = True
        return frame
    return NarwhalsFrame(table) if isinstance(table, nw.DataFrame) else None


def _wrap_array_like(data: Any, name: str) -> Frame:
    is_sequence = isinstance(data, list | tuple)
    is_masked = any(map(np.ma.isMaskedArray, data if is_sequence else [data]))
    try:
        array = np.ma.array(data) if is_masked else np.asarray(data)
    except ValueError as error:
        raise ParameterError(
            t"The rows of {Option(name)} must have equal lengths; got a ragged sequence. Pad short "
            t"rows with NaN."
        ) from error
    if array.ndim == 0:
        raise ParameterError(
            t"{Option(name)} must be an array or a table; got {type(data).__name__}. Pass a "
            t"sequence, array or table with one element per row."
        )
    if array.ndim == 1 and not is_masked and _contains_dates(array):
        return _wrap_pandas_vector(array, name)
    if array.dtype.kind not in "OUST":
        # NumPy converts a list of integers to float64 if it also contains a float such as NaN.
        may_be_rounded = is_sequence and array.dtype.kind == "f" and _has_large_values(array)
        use_objects = may_be_rounded and not is_masked
        return ArrayFrame(array, name, np.array(data, object) if use_objects else None)
    objects = convert_to_objects(array)
    if array.size == len(array):
        return ColumnFrame(convert_object_column(objects.ravel(), name), objects.ravel())
    if array.dtype.kind != "O":
        return ArrayFrame(array, name)
    try:
        values = objects.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ParameterError(
            t"{Option(name)} must be an array of real numbers; got an object array of shape "
            t"{array.shape} with a non-numeric element ({error}). Pass text or categorical columns "
            t"in a table."
        ) from error
    return ArrayFrame(values, name, objects if _has_large_values(values) else None)


def _contains_dates(vector: NDArray[Any]) -> bool:
    """Return whether `vector` has a datetime64 dtype, or starts with a date or period object."""
    if vector.dtype.kind != "O":
        return vector.dtype.kind == "M"
    first_value = next((value for value in vector if value is not None), None)
    return isinstance(first_value, date | np.datetime64) or is_instance(
        first_value, "pandas", "Period"
    )


def _has_large_values(array: NDArray[Any]) -> bool:
    """Return whether `array` is numeric and exceeds the range of exact float64 integers."""
    return array.dtype.kind in "iuf" and bool((np.abs(array) > np.int64(_MAX_EXACT_INTEGER)).any())


def _preserve_large_integers(values: Any, name: str) -> Any:
    """Return a column of a mapping, as objects if `pd.DataFrame` could round its integers."""
    if type(values) is np.ndarray or np.isscalar(values):
        return values
    if isinstance(values, pd.Series):
        # Aligning unequal indexes inserts NaN, which converts a NumPy integer dtype to float64.
        is_large = values.dtype.kind in "iu" and _has_large_values(np.asarray(values))
        return values.astype(object) if is_large else values
    if isinstance(values, list | tuple):
        is_large = any(
            isinstance(value, int | np.integer) and abs(int(value)) > _MAX_EXACT_INTEGER
            for value in values
        )
        return np.fromiter(values, object) if is_large else values
    if isinstance(values, pd.Categorical) or not _has_large_values(np.asarray(values)):
        return values
    return create_frame(values, name).read_factor(0).to_objects()
