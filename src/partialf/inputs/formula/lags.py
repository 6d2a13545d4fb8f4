"""The formula function `lag`, and other expressions whose value depends on the row order."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from partialf.arrays import Ints
from partialf.inputs.containers.times import Times
from partialf.inputs.factors import Column, Labels, convert_to_labels
from partialf.inputs.formula.operations import check_arguments, is_column, propagate_missing
from partialf.inputs.formula.syntax import ExpressionError, get_function_name, parse_expression

_DEFAULT_OFFSET = ast.Constant(1)


def _get_lag_operands(
    data: ast.expr, offset: ast.expr = _DEFAULT_OFFSET, *, by: ast.expr | None = None
) -> tuple[ast.expr, ast.expr, ast.expr | None]:
    """Return the operands of a call to `lag`, whose signature this function defines."""
    return data, offset, by


def parse_lag_call(call: ast.Call) -> tuple[ast.expr, ast.expr, ast.expr | None]:
    """Return the nodes `data`, `offset` and `by` of `call`. `by` is None if it is omitted."""
    check_arguments(call, _get_lag_operands)
    return _get_lag_operands(*call.args, **{str(item.arg): item.value for item in call.keywords})


def find_lag_calls(text: str) -> list[ast.Call]:
    """Return the calls to `lag` in the expression `text`."""
    calls = (node for node in ast.walk(parse_expression(text)) if isinstance(node, ast.Call))
    return [call for call in calls if get_function_name(call) == "lag"]


def has_by_argument(call: ast.Call) -> bool:
    """Return whether the `call` to `lag` specifies `by`, even as None."""
    return any(keyword.arg == "by" for keyword in call.keywords)


def compute_lag(data: Column, offset: Any, times: Times, groups: Labels | None) -> Column:
    """Return in each row the value of `data` from `offset` periods earlier in the same group.

    With discrete `times`, the lag of a period without a row is missing. With dates, the periods are
    the group's rows in time order. A row with a missing time or group has no lag.
    """
    if not is_column(data):
        raise ExpressionError(
            f"the first argument of lag must be a column; got {data!r}. Write the column label "
            "without quotes, as in lag(x)"
        )
    if not isinstance(offset, int):
        raise ExpressionError(
            f"offset must be an integer; got {offset!r}. Pass a number of periods, as in lag(x, 2)"
        )
    source_rows = _find_source_rows(offset, times, groups)
    if isinstance(data, Labels):
        return data._replace(codes=np.where(source_rows < 0, -1, data.codes[source_rows]))
    lagged_values: Column = propagate_missing(
        data[source_rows], np.where(source_rows < 0, np.nan, 0)
    )
    return lagged_values


def _find_source_rows(offset: int, times: Times, groups: Labels | None) -> Ints:
    """Return the row that precedes each row by `offset` periods, or −1 if there is none."""
    group_codes = np.zeros(len(times.values), np.int64) if groups is None else groups.codes
    rows = np.flatnonzero(~times.is_missing & (group_codes >= 0))
    rows = rows[np.lexsort((times.values[rows], group_codes[rows]))]
    codes = group_codes[rows]
    periods = times.values[rows]
    is_tied = (codes[1:] == codes[:-1]) & (periods[1:] == periods[:-1])
    if groups is not None and is_tied.any():
        index = is_tied.argmax()
        raise ExpressionError(
            f"lag requires distinct times within each group of by; rows {rows[index]} and "
            f"{rows[index + 1]} (zero-based) of group {groups.levels[codes[index]]!r} have the "
            "same time. Aggregate those rows, or use a finer time resolution"
        )
    if is_tied.any() or not times.is_discrete:
        periods = np.arange(len(rows))
    keys = pd.MultiIndex.from_arrays([codes, periods])
    matches = keys.get_indexer(pd.MultiIndex.from_arrays([codes, periods - offset]))
    source_rows = np.full(len(group_codes), -1)
    source_rows[rows] = np.where(matches < 0, -1, rows[matches])
    return source_rows


def evaluate_in_time_order(evaluate_rows: Callable[[Any], NDArray[Any]], times: Times) -> Any:
    """Return ``evaluate_rows(rows)`` for all rows in time order, rearranged into input order.

    This defines functions such as `np.diff` and `np.cumsum`. In a panel such functions would
    combine different units, so the result for a panel must not depend on the row order.
    """
    order = times.compute_order()
    order = np.concatenate((order[~times.is_missing[order]], order[times.is_missing[order]]))
    result = evaluate_rows(order)[order.argsort()]
    if not times.is_one_series and not _are_equal(result, evaluate_rows(slice(None))):
        raise ExpressionError(
            "the expression depends on the row order, but most times are repeated, as in a panel. "
            "Write it with lag(x, by=unit), or add its values to the table as a column"
        )
    return result


def _are_equal(first_array: NDArray[Any], second_array: NDArray[Any]) -> bool:
    """Return whether two results are equal, up to the rounding error of a reordered sum."""
    if first_array.dtype.kind != "f":
        return np.array_equal(
            convert_to_labels(first_array).codes, convert_to_labels(second_array).codes
        )
    scale = np.abs(first_array[np.isfinite(first_array)]).max(initial=0)
    return np.allclose(first_array, second_array, atol=1e-8 * scale, equal_nan=True)
