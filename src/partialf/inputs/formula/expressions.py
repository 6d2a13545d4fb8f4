"""The interpreter for the Python expressions in a formula.

Each node of an expression's syntax tree is in one of four categories:

- *Row-wise*: operators, comparisons, NumPy's ufuncs and a few other functions.
- *Fitted*: a stateful transform such as `poly`, or a summary statistic of columns. Its parameters
  are estimated from the training rows and stored in the fitted `Code`.
- *Lags*, which read other rows of the same table in time order.
- Any other node, such as ``x[z > 0]``. Such a node supports fitting, but not prediction or saving.

`eval` is called only during fitting, so a `Code` loaded from a file cannot run arbitrary Python.
"""

import ast
import operator
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
lazy from formulaic.transforms import TRANSFORMS

from partialf.arrays import Ints
from partialf.inputs.containers.times import Times
from partialf.inputs.factors import Column, Labels, convert_to_labels, is_missing
from partialf.inputs.formula.code import Code
from partialf.inputs.formula.domain import check_domain
from partialf.inputs.formula.lags import compute_lag, parse_lag_call
from partialf.inputs.formula.operations import (
    BITWISE_FUNCTIONS,
    CASTS,
    COLUMN_ARGUMENT_COUNTS,
    COMPARISONS,
    LABEL_AWARE_FUNCTIONS,
    LOGICAL_OPERATORS,
    MISSING_AWARE_FUNCTIONS,
    OPERATORS,
    ROWWISE_METHODS,
    check_arguments,
    check_boolean_operands,
    compute_ranks,
    get_ufunc,
    is_column,
    propagate_missing,
    to_numbers,
    to_numpy,
)
from partialf.inputs.formula.python_evaluation import PythonEvaluator, run_python
from partialf.inputs.formula.syntax import (
    ExpressionError,
    build_literal,
    get_function_name,
    parse_expression,
)
from partialf.inputs.formula.transforms import (
    STATEFUL_TRANSFORMS,
    apply_transform,
    find_transform_calls,
)

_FACTOR_FUNCTIONS = ("C", "factor")


class NotRowwiseError(ValueError):
    """A node that is neither row-wise nor fitted was evaluated outside training."""


def _get_factor_options(data: Any, contrasts: Any = None, *, levels: Any = ()) -> tuple[Any, Any]:
    """Return the options of a call to `C`, whose signature this function defines."""
    return contrasts, levels


class Evaluation:
    """The evaluation of `code` on `row_count` rows. The result is `value`.

    ``read_column(name, as_factor)`` returns a column, or None if `name` is not a column. Parameters
    are estimated from `training_rows`, or read from `code` if that is None. `times` orders the
    rows, and is required for training and for `lag`.
    """

    def __init__(
        self,
        code: Code,
        read_column: Callable[[str, bool], Column | None],
        row_count: int,
        training_rows: Ints | None = None,
        times: Times | None = None,
    ) -> None:
        self._tree = parse_expression(code.text)
        self._read_column = read_column
        self._row_count = row_count
        self._training_rows = training_rows
        self._times = times
        transform_calls = find_transform_calls(self._tree)
        self._states = dict(zip(transform_calls, code.states, strict=training_rows is None))
        self._replacements: dict[ast.AST, ast.AST] = {}
        self._node_values: dict[ast.AST, Any] = {}
        with np.errstate(all="ignore"):
            value = self._evaluate_node(self._tree)
        if isinstance(value, list):
            self._require_training_rows()
            value = propagate_missing(value)
        if not is_column(value) or len(is_missing(value)) != row_count:
            actual = f"{len(is_missing(value)):,} values" if is_column(value) else "a scalar"
            raise ExpressionError(
                f"the expression must return one value for each row ({row_count:,}); got {actual}. "
                "Write an element-wise expression of the table's columns"
            )
        if training_rows is not None:
            check_domain(self._tree, self._node_values, training_rows)
        self.value: Column = value

    @property
    def fitted_code(self) -> Code:
        """The code with summary statistics replaced by literals, and with the transform states."""
        memo: dict[int, Any] = {id(node): copy for node, copy in self._replacements.items()}
        tree = deepcopy(self._tree, memo)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and get_function_name(node) in _FACTOR_FUNCTIONS:
                # The fitted `Factor` stores the levels and contrasts.
                node.args = node.args[:1]
                node.keywords = []
        states = {memo.get(id(node)): state for node, state in self._states.items()}
        return Code(ast.unparse(tree), [states.get(c, {}) for c in find_transform_calls(tree)])

    def _require_training_rows(self) -> Ints:
        """Return the training rows. Every node that does not support prediction calls this."""
        if self._training_rows is None:
            raise NotRowwiseError
        return self._training_rows

    def _require_times(self) -> Times:
        if self._times is None:
            raise NotRowwiseError
        return self._times

    def _references_columns(self, node: ast.AST) -> bool:
        names = (child.id for child in ast.walk(node) if isinstance(child, ast.Name))
        return any(self._read_column(name, False) is not None for name in names)

    def _evaluate_node(self, node: ast.AST) -> Any:
        value = self._dispatch_node(node)
        if self._training_rows is not None:
            self._node_values[node] = value
        return value

    def _dispatch_node(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if (column := self._read_column(name, False)) is not None:
                return column
            case ast.Attribute(ast.Name("np"), "pi" | "e" | "inf" | "nan" as name):
                return getattr(np, name)
            case ast.List(items) | ast.Tuple(items) if not self._references_columns(node):
                return [self._evaluate_node(item) for item in items]
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return self._apply_operator(type(op), [operand])
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self._apply_operator(type(op), [left, right])
            case ast.Compare(_, [op], [_]) if type(op) in COMPARISONS:
                return self._evaluate_comparison(node, COMPARISONS[type(op)])
            case ast.Call() if (value := self._evaluate_call(node)) is not None:
                return value
        return self._evaluate_with_python(node)

    def _apply_rowwise(self, function: Any, values: list[Any], missing_aware: bool = False) -> Any:
        """Apply `function` in floating point. Missing values propagate unless `missing_aware`."""
        if any(isinstance(value, list) for value in values):  # A list has one element per row.
            self._require_training_rows()
            values = [np.array(v, float) if isinstance(v, list) else v for v in values]
        result = function(*(float(v) if isinstance(v, int) else to_numbers(v) for v in values))
        return propagate_missing(result) if missing_aware else propagate_missing(result, *values)

    def _apply_operator(self, operator_type: type, operands: list[ast.expr]) -> Any:
        values = [self._evaluate_node(operand) for operand in operands]
        if operator_type in LOGICAL_OPERATORS:
            check_boolean_operands(values)
        return self._apply_rowwise(OPERATORS[operator_type], values)

    def _evaluate_comparison(self, node: ast.Compare, comparison_function: Any) -> Any:
        """Compare numbers by value, labels by equality, and ordered factors by level index."""
        operands = [node.left, *node.comparators]
        values = [self._evaluate_node(operand) for operand in operands]
        factors = [value for value in values if isinstance(value, Labels)]
        is_ordering = comparison_function not in (operator.eq, operator.ne)
        if is_ordering and (ordered_factors := [factor for factor in factors if factor.is_ordered]):
            levels = ordered_factors[0].levels
            if all(
                v.levels == levels if isinstance(v, Labels) else not is_column(v) and v in levels
                for v in values
            ):
                # The fitted code stores the level order, because new data may be unordered text.
                left, right = (
                    parse_expression(f"_ranks({ast.unparse(operand)}, {levels!r})")
                    if is_column(value)
                    else build_literal(levels.index(value))
                    for operand, value in zip(operands, values, strict=True)
                )
                self._replacements[node] = ast.Compare(left, node.ops, [right])
                ranks = [
                    compute_ranks(v, levels) if is_column(v) else levels.index(v) for v in values
                ]
                return self._apply_rowwise(comparison_function, ranks)
        strings = [value for value in values if isinstance(value, str)]
        if is_ordering and strings:
            raise ExpressionError(
                "only an ordered categorical can be compared with one of its levels by <, <=, > "
                f"or >=; got the string {strings[0]!r}. List the levels in np.isin(...)"
            )
        if is_ordering or not (strings or factors):
            return self._apply_rowwise(comparison_function, values)
        result = comparison_function(*(np.asarray(to_numpy(value), object) for value in values))
        return propagate_missing(result.astype(bool), *values)

    def _evaluate_call(self, node: ast.Call) -> Any:
        """Evaluate a call to a function that the interpreter implements, or else return None."""
        name, arguments = get_function_name(node), node.args
        is_method = name.count(".") > 1 or not name.startswith("np.")
        if is_method and isinstance(node.func, ast.Attribute) and node.func.attr in ROWWISE_METHODS:
            name = f"np.{node.func.attr}"
            arguments = [node.func.value, *arguments]
        if name == "lag":
            return self._evaluate_lag(node)
        if not arguments:
            return None
        if name in _FACTOR_FUNCTIONS:
            return self._evaluate_factor(node)
        numpy_name = name.removeprefix("np.") if name.startswith("np.") else ""
        if numpy_name == "astype" and len(arguments) == 2:
            numpy_name = ast.unparse(arguments[1]).strip("'").removeprefix("np.")
            arguments = arguments[:1]
        if numpy_name == "str":
            labels = self._evaluate_as_labels(arguments[0])
            return labels._replace(levels=list(map(str, labels.levels)))
        if numpy_name in CASTS and len(arguments) == 1:
            return self._apply_rowwise(CASTS[numpy_name], [self._evaluate_node(arguments[0])])
        if numpy_name in BITWISE_FUNCTIONS:
            return self._apply_operator(BITWISE_FUNCTIONS[numpy_name], arguments)
        return self._evaluate_function(node, name, arguments)

    def _evaluate_function(self, node: ast.Call, name: str, arguments: list[ast.expr]) -> Any:
        """Evaluate a ufunc, row-wise function or transform. Return None for any other call."""
        numpy_name = name.removeprefix("np.")
        if function := get_ufunc(name):
            column_count = getattr(function, "nin", 1)
            if len(arguments) != column_count or node.keywords:
                raise ExpressionError(
                    f"{name} takes {column_count} argument{'' if column_count == 1 else 's'} and "
                    f"no keywords; got {len(arguments)} positional and {len(node.keywords)} "
                    f"keyword arguments. Pass exactly {column_count} by position"
                )
        elif name.startswith("np.") and numpy_name in COLUMN_ARGUMENT_COUNTS:
            function = getattr(np, numpy_name)
            column_count = COLUMN_ARGUMENT_COUNTS[numpy_name]
        elif name in LABEL_AWARE_FUNCTIONS or name in STATEFUL_TRANSFORMS:
            function = LABEL_AWARE_FUNCTIONS.get(name) or TRANSFORMS[name]
            column_count = 3 if name == "np.where" else 1
            check_arguments(node, function)
        else:
            return None
        # Large integer identifiers would lose precision as floats, so `hashed` reads labels.
        evaluate_data = self._evaluate_as_labels if name == "hashed" else self._evaluate_node
        values: list[Any] = [evaluate_data(arguments[0]), *map(self._evaluate_node, arguments[1:])]
        keywords = {str(item.arg): self._evaluate_node(item.value) for item in node.keywords}
        columns, constants = values[:column_count], values[column_count:]
        if any(map(is_column, [*constants, *keywords.values()])):
            return None
        if name in STATEFUL_TRANSFORMS:
            state = self._states.setdefault(node, {})
            x = to_numbers(values[0])
            return apply_transform(name, x, constants, keywords, state, self._training_rows)
        if name in LABEL_AWARE_FUNCTIONS:
            return function(*values, **keywords)
        return self._apply_rowwise(
            lambda *x: function(*x, *constants, **keywords),
            columns,
            numpy_name in MISSING_AWARE_FUNCTIONS,
        )

    def _evaluate_lag(self, node: ast.Call) -> Column:
        times = self._require_times()
        data, offset, by = parse_lag_call(node)
        groups = None
        if by is None:
            if times.has_duplicates:
                raise ExpressionError(
                    "lag requires by if times are repeated. For a panel, write "
                    "lag(x, by=unit). For one series, write lag(x, by=None)"
                )
        elif ast.unparse(by) != "None":
            if isinstance(by, ast.Constant | ast.List | ast.Tuple):
                raise ExpressionError(
                    f"by must be one column or None; got {ast.unparse(by)}. Write the column label "
                    "without quotes, as in lag(x, by=unit)"
                )
            groups = self._evaluate_as_labels(by)
        return compute_lag(self._evaluate_node(data), self._evaluate_node(offset), times, groups)

    def _evaluate_as_labels(self, node: ast.AST) -> Labels:
        labels = self._read_column(node.id, True) if isinstance(node, ast.Name) else None
        return convert_to_labels(self._evaluate_node(node) if labels is None else labels)

    def _evaluate_factor(self, node: ast.Call) -> Labels:
        """Evaluate a call to `C`, with the levels in `levels=` first."""
        check_arguments(node, _get_factor_options)
        labels = self._evaluate_as_labels(node.args[0])
        if len(node.args) == 1 and not node.keywords:
            return labels
        call = ast.Call(ast.Name("C"), [ast.Constant(None), *node.args[1:]], node.keywords)
        self._require_training_rows()
        contrasts, levels = run_python(call, {"C": _get_factor_options})
        levels = list(dict.fromkeys([*levels, *labels.levels]))
        level_indices = {level: index for index, level in enumerate(levels)}
        codes = np.array([*map(level_indices.get, labels.levels), -1])[labels.codes]
        return labels._replace(codes=codes, levels=levels, contrasts=contrasts)

    def _evaluate_with_python(self, node: ast.AST) -> Any:
        evaluator = PythonEvaluator(
            self._evaluate_node,
            self._references_columns,
            self._row_count,
            self._require_training_rows(),
            self._require_times(),
            self._replacements,
        )
        return evaluator.evaluate_node(node)
