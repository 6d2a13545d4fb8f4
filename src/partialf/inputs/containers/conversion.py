"""Conversion of single pandas, Arrow and object columns to numbers or labels."""

from collections.abc import Hashable, Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd
lazy import pyarrow as pa

from partialf.errors import Option, ParameterError
from partialf.inputs.factors import Column, Labels, build_date_error, convert_to_labels, sort_levels

_MAX_DECIMAL128_PRECISION = 38


def build_dtype_error(name: Hashable, contents: object) -> ParameterError:
    """Return the error for the column `name`, whose `contents` have an unsupported type."""
    return ParameterError(
        t"Column {name!r} must contain real numbers or text; got {contents}. Convert it to one of "
        t"those types, or pass {Option('exclude', [name])}."
    )


def get_supported_arrow_type(arrow_type: Any) -> Any:
    """Return `arrow_type`, or an equivalent type if Arrow lacks the compute kernels for it."""
    if pa.types.is_dictionary(arrow_type):
        value_type = arrow_type.value_type
        if pa.types.is_string_view(value_type):
            value_type = pa.large_string()
        return pa.dictionary(pa.int32(), value_type, arrow_type.ordered)
    if pa.types.is_decimal(arrow_type):
        if arrow_type.precision > _MAX_DECIMAL128_PRECISION:
            return pa.float64()
        return pa.decimal128(arrow_type.precision, arrow_type.scale)
    return arrow_type


def cast_arrow_table(table: Any) -> Any:
    """Return the pyarrow `table` with each column cast to its supported type."""
    arrow_types = table.schema.types
    supported_types = {dtype: get_supported_arrow_type(dtype) for dtype in set(arrow_types)}
    if all(dtype == supported_type for dtype, supported_type in supported_types.items()):
        return table
    fields = zip(table.column_names, map(supported_types.get, arrow_types), strict=True)
    return table.cast(pa.schema(fields))


def cast_arrow_series(series: Any) -> Any:
    """Return the pandas `series`, cast to the supported type if it is backed by Arrow."""
    if not isinstance(series.dtype, pd.ArrowDtype):
        return series
    values = pa.array(series).cast(get_supported_arrow_type(series.dtype.pyarrow_dtype))
    return pd.Series(pd.arrays.ArrowExtensionArray(values))


def convert_decimals_to_labels(values: Iterable[Any]) -> Labels:
    """Return decimal `values` as labels: exact integers if they are integral, otherwise floats."""

    def convert_decimal(value: Any) -> int | float | None:
        if not isinstance(value, Decimal):
            return None
        return int(value) if value == value.to_integral_value() else float(value)

    return convert_to_labels(np.fromiter(map(convert_decimal, values), object))


def convert_pandas_column(series: Any, name: Hashable) -> Column:
    """Return `series` as numbers with NaN for missing values, or as labels."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return np.asarray(series.to_numpy())
    if dtype.name == "category":
        codes = series.array.codes.astype(np.int64)
        return Labels(codes, dtype.categories.tolist(), True, bool(dtype.ordered))
    if dtype.kind == "b" and not series.hasnans:
        return np.asarray(series.to_numpy(bool))
    if dtype.kind in "iuf":
        is_float32 = dtype.kind == "f" and getattr(dtype, "itemsize", 8) == 4
        return np.asarray(series.to_numpy("float32" if is_float32 else "float64", na_value=np.nan))
    if dtype.kind in "mM" or dtype.name.startswith("period"):
        raise build_date_error(name)
    try:
        codes, levels = series.array.factorize()
    except (TypeError, NotImplementedError) as error:
        raise build_dtype_error(name, "lists or other containers") from error
    is_categorical = dtype.name.startswith("dictionary")
    return _infer_column_type(sort_levels(codes, list(levels), is_categorical), name)


def convert_object_column(values: NDArray[Any], name: Hashable) -> Column:
    """Return the object array `values` as numbers with NaN for missing values, or as labels."""
    try:
        return _infer_column_type(convert_to_labels(values)._replace(is_declared=False), name)
    except TypeError as error:
        raise build_dtype_error(name, "lists or other containers") from error


def _infer_column_type(labels: Labels, name: Hashable) -> Column:
    """Return undeclared `labels` as numbers if every level is numeric, otherwise unchanged."""
    levels = labels.levels
    if any(isinstance(level, complex) for level in levels):
        raise build_dtype_error(name, "complex numbers")
    if levels and isinstance(levels[0], date | time | timedelta):
        raise build_date_error(name)
    if labels.is_declared or not all(isinstance(level, Number | np.bool_) for level in levels):
        return labels
    is_boolean = levels and all(isinstance(level, bool | np.bool_) for level in levels)
    return labels.to_floats() > 0 if is_boolean and labels.codes.min() >= 0 else labels.to_floats()
