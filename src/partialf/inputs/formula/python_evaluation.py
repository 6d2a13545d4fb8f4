"""The evaluation by `eval` of the nodes that the interpreter of expressions does not implement.

Callers must require the training rows first, so that the code of a loaded model is never run.
"""

import ast
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
lazy from formulaic.transforms import TRANSFORMS

from partialf.arrays import Ints
from partialf.inputs.containers.times import Times
from partialf.inputs.formula.code import find_missing_aware_calls
from partialf.inputs.formula.lags import evaluate_in_time_order
from partialf.inputs.formula.operations import (
    UNPREFIXED_FUNCTIONS,
    compute_missing_mask,
    is_column,
    propagate_missing,
    to_numpy,
)
from partialf.inputs.formula.syntax import ExpressionError, build_literal, get_function_name

# Reductions whose output size is set by their arguments after the first.
_VECTOR_REDUCTIONS = (
    "np.quantile",
    "np.nanquantile",
    "np.percentile",
    "np.nanpercentile",
    "np.histogram_bin_edges",
)


def run_python(node: ast.AST, namespace: dict[str, Any]) -> Any:
    """Return the value of `node` in `namespace`, extended by the functions of formulas."""
    return eval(ast.unparse(node), {**TRANSFORMS, **UNPREFIXED_FUNCTIONS, **namespace})


class PythonEvaluator:
    """Evaluates nodes on `row_count` rows, which `times` orders.

    `evaluate_operand` is the interpreter, and `references_columns` tests whether a node reads a
    column. The literal of each summary statistic of `training_rows` is stored in `replacements`.
    """

    def __init__(
        self,
        evaluate_operand: Callable[[ast.AST], Any],
        references_columns: Callable[[ast.AST], bool],
        row_count: int,
        training_rows: Ints,
        times: Times,
        replacements: dict[ast.AST, ast.AST],
    ) -> None:
        self._evaluate_operand = evaluate_operand
        self._references_columns = references_columns
        self._row_count = row_count
        self._training_rows = training_rows
        self._times = times
        self._replacements = replacements

    def evaluate_node(self, node: ast.AST) -> Any:
        """Evaluate `node` with `eval`: a column on all rows, any other value on the training rows.

        Only a summary statistic is stored in the fitted code. Any other collection, such as
        ``x[z > 0]`` or ``np.unique(x)``, would copy training data into a saved model.
        """
        training_rows = self._training_rows
        operands: dict[str, Any] = {}
        substituted_node = deepcopy(node, self._substitute_operands(node, operands))
        if any(getattr(value, "ordered", False) for value in operands.values()):
            raise ExpressionError(
                "an ordered categorical cannot be passed to a function that ignores its level "
                f"order; got {ast.unparse(node)}. Compare it with < or >"
            )

        def evaluate_rows(rows: Any) -> Any:
            namespace = {name: np.array(to_numpy(value)[rows]) for name, value in operands.items()}
            return np.asarray(run_python(substituted_node, namespace))

        def has_nan(array: Any) -> bool:
            return array.dtype.kind == "f" and np.isnan(array).any()

        result = evaluate_rows(training_rows)
        if result.shape[:1] == training_rows.shape:
            if operands:
                result = evaluate_in_time_order(evaluate_rows, self._times)
            else:
                result = evaluate_rows(slice(None))
            if find_missing_aware_calls(node) or has_nan(result):
                return propagate_missing(result)
            return propagate_missing(result, *operands.values())
        if has_nan(result):
            missing_mask = np.broadcast_to(compute_missing_mask(operands.values()), self._row_count)
            result = evaluate_rows(training_rows[~missing_mask[training_rows]])
        value = result.tolist()
        if np.isscalar(value) or self._is_summary(node):
            self._replacements[node] = build_literal(value)
        return value

    def _is_summary(self, node: ast.AST) -> bool:
        """Return whether `node` depends on columns only through scalars and vector reductions."""
        if not self._references_columns(node):
            return True
        if isinstance(node, ast.Name):
            return False
        if isinstance(node, ast.Call) and get_function_name(node) in _VECTOR_REDUCTIONS:
            return not any(map(self._references_columns, [*node.args[1:], *node.keywords]))
        children = ast.iter_child_nodes(node)
        return all(self._is_summary(child) or self._is_scalar(child) for child in children)

    def _is_scalar(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
            return False
        try:
            return np.isscalar(self._evaluate_operand(node))
        except NameError, ValueError:  # `node` uses a comprehension variable or is ragged.
            return False

    def _substitute_operands(self, node: ast.AST, operands: dict[str, Any]) -> dict[int, Any]:
        """Evaluate the column operands of `node` into `operands`, under generated identifiers.

        Return a `deepcopy` memo that replaces each operand with its identifier or constant value.
        """
        memo: dict[int, Any] = {}
        for child in ast.iter_child_nodes(node):
            is_callee = child is getattr(node, "func", None)
            is_operand = isinstance(child, ast.Name | ast.BinOp | ast.UnaryOp | ast.Compare)
            is_operand |= isinstance(getattr(child, "func", None), ast.Name)
            if not is_operand:
                memo |= self._substitute_operands(child, operands)
            elif not is_callee and self._references_columns(child):
                if is_column(value := self._evaluate_operand(child)):
                    identifier = f"_operand_{len(operands)}"
                    operands[identifier] = value
                    memo[id(child)] = ast.Name(identifier)
                else:
                    memo[id(child)] = build_literal(value)
        return memo
