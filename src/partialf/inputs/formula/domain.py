"""Distinguishing domain errors, such as the logarithm of a negative number, from missing input."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from partialf.arrays import Ints
from partialf.inputs.factors import is_missing
from partialf.inputs.formula.operations import get_ufunc, is_column, to_numbers
from partialf.inputs.formula.syntax import ExpressionError, get_function_name

_OPERATOR_NAMES = frozendict(
    {
        ast.Add: "addition",
        ast.Sub: "subtraction",
        ast.Mult: "multiplication",
        ast.Div: "division",
        ast.FloorDiv: "floor division",
        ast.Mod: "modulo",
        ast.Pow: "exponentiation",
    }
)


def _select_rows(value: Any, rows: Ints) -> Any:
    """Return the numbers of `value` in `rows`, with a constant broadcast to each row."""
    return to_numbers(value)[rows] if is_column(value) else np.full(len(rows), value)


def _is_missing_in(value: Any, rows: Ints) -> Any:
    return is_missing(value)[rows] if is_column(value) else np.isnan(np.array(value, float)).any()


def check_domain(node: ast.AST, node_values: Mapping[ast.AST, Any], rows: Ints) -> None:
    """Raise if `node` is NaN in any of `rows` because an operation is undefined there.

    `node_values` contains the value of each evaluated node. NaN is traced from the root of the tree
    to its origin, so NaN that `np.where` or `np.nan_to_num` discards is not an error.
    """
    if not is_column(node_values.get(node)):
        return
    rows = rows[is_missing(node_values[node])[rows]]
    if not len(rows):
        return
    name = get_function_name(node)
    operands = [child for child in ast.iter_child_nodes(node) if child in node_values]
    if name == "np.where" and len(operands) == 3:
        condition, if_true, if_false = operands
        check_domain(condition, node_values, rows)
        selector = _select_rows(node_values[condition], rows)
        check_domain(if_true, node_values, rows[np.abs(selector) > 0])
        check_domain(if_false, node_values, rows[selector == 0])
        return
    for operand in operands:
        check_domain(operand, node_values, rows)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATOR_NAMES:
        name = _OPERATOR_NAMES[type(node.op)]
    elif get_ufunc(name) is None:
        return
    for operand in operands:
        has_missing_input = _is_missing_in(node_values[operand], rows)
        rows = rows[~np.broadcast_to(has_missing_input, rows.shape)]
    if len(rows) and not any(isinstance(node_values[operand], list) for operand in operands):
        values = " and ".join(str(_select_rows(node_values[x], rows[:1])[0]) for x in operands)
        raise ExpressionError(
            f"{name} is undefined for {values} in row {rows[0]} (zero-based; rows affected: "
            f"{len(np.unique(rows)):,}). Correct the data, or mark these rows as missing with "
            "np.where(condition, expression, np.nan)"
        )
