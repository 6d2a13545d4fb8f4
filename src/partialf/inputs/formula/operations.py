"""The operators and row-wise functions of formula expressions, which propagate missing values.

A value is a constant, a float array or `Labels`. Boolean columns are `Labels`, so that they can
contain missing values. They evaluate to 0 and 1 in arithmetic.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import Any

import numpy as np
lazy from formulaic.transforms.hashed import md5_to_int

from partialf.inputs.factors import Labels, convert_to_labels, is_missing
from partialf.inputs.formula.syntax import ExpressionError
from partialf.inputs.labels import convert_to_list

# NumPy functions that handle NaN themselves, so missing values must not propagate through them.
MISSING_AWARE_FUNCTIONS = ("isnan", "isfinite", "nan_to_num", "fmax", "fmin")
# Boolean operands are converted to floats, so bitwise functions map to the logical operators.
BITWISE_FUNCTIONS = frozendict(
    invert=ast.Invert,
    bitwise_not=ast.Invert,
    bitwise_and=ast.BitAnd,
    bitwise_or=ast.BitOr,
    bitwise_xor=ast.BitXor,
)
# Element-wise functions that are available without the `np.` prefix.
UNPREFIXED_FUNCTIONS: frozendict[str, Any] = frozendict(
    {name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "exp2", "expm1")}
    | {name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "abs")}
    | {"exp10": lambda x: np.power(10.0, x)}
)
# Row-wise NumPy functions other than ufuncs, with the number of leading arguments that may be
# columns.
COLUMN_ARGUMENT_COUNTS = frozendict(
    clip=3, nan_to_num=1, round=1, around=1, sinc=1, digitize=1, interp=1
)
ROWWISE_METHODS = ("astype", "clip", "round")
CASTS: frozendict[str, Any] = frozendict(
    dict.fromkeys(("int", "int8", "int16", "int32", "int64"), np.trunc)
    | dict.fromkeys(("float", "float32", "float64"), np.positive)
    | {"bool": lambda x: np.not_equal(x, 0)}
)
LOGICAL_OPERATORS: frozendict[type, Any] = frozendict(
    {
        ast.BitAnd: np.logical_and,
        ast.BitOr: np.logical_or,
        ast.BitXor: np.logical_xor,
        ast.Invert: np.logical_not,
    }
)
OPERATORS: frozendict[type, Any] = frozendict(
    {
        ast.Add: np.add,
        ast.Sub: np.subtract,
        ast.Mult: np.multiply,
        ast.Div: np.divide,
        ast.Pow: np.power,
        ast.FloorDiv: np.floor_divide,
        ast.Mod: np.mod,
        ast.UAdd: np.positive,
        ast.USub: np.negative,
        **LOGICAL_OPERATORS,
    }
)
COMPARISONS: frozendict[type, Any] = frozendict(
    {
        ast.Eq: operator.eq,
        ast.NotEq: operator.ne,
        ast.Lt: operator.lt,
        ast.LtE: operator.le,
        ast.Gt: operator.gt,
        ast.GtE: operator.ge,
    }
)

get_signature = cache(inspect.signature)


def get_ufunc(name: str) -> Any:
    """Return the element-wise function that `name` denotes in a formula, or None."""
    if not name.startswith("np."):
        return UNPREFIXED_FUNCTIONS.get(name)
    function = getattr(np, name.removeprefix("np."), None)
    return function if isinstance(function, np.ufunc) and not function.signature else None


def check_boolean_operands(operands: list[Any]) -> None:
    """Raise if the `operands` of a logical operator have a value other than 0 or 1."""
    for operand in operands:
        numbers = np.ravel(to_numbers(operand))
        is_boolean = np.isin(np.nan_to_num(numbers), (0, 1))
        if not is_boolean.all():
            raise ExpressionError(
                "&, |, ^ and ~ require boolean operands, with the values 0 and 1; got "
                f"{numbers[is_boolean.argmin()]}. Put each comparison in parentheses, and write "
                "powers with **"
            )


def check_arguments(call: ast.Call, function: Callable[..., Any]) -> None:
    """Raise if the arguments of `call` do not match the signature of `function`."""
    signature = get_signature(function)
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    try:
        signature.bind(*call.args, **keywords)
    except TypeError as error:
        parameters = [name for name in signature.parameters if not name.startswith("_")]
        unknown_keywords = [name for name in keywords if name not in parameters]
        reason = f"unknown keyword {unknown_keywords[0]!r}" if unknown_keywords else error
        raise ExpressionError(
            f"invalid call to {ast.unparse(call.func)}: {reason}. Its parameters are "
            f"{', '.join(parameters)}"
        ) from None


def is_column(value: Any) -> bool:
    """Return whether `value` is a column rather than a constant."""
    return isinstance(value, np.ndarray | Labels)


def to_numbers(value: Any) -> Any:
    """Convert `Labels` to a float array of their levels. Other values are returned unchanged."""
    return value.to_floats() if isinstance(value, Labels) else value


def to_numpy(value: Any) -> Any:
    """Convert `Labels` to a boolean, object or float array. Other values are returned unchanged."""
    if not isinstance(value, Labels):
        return value
    if value.levels == [False, True] and value.codes.min(initial=0) >= 0:
        return value.codes > 0
    has_text = any(isinstance(level, str) for level in value.levels)
    return value.to_objects() if has_text else value.to_floats()


def compute_missing_mask(values: Iterable[Any]) -> Any:
    """Return the mask of rows in which any column of `values` is missing; False if no columns."""
    return reduce(operator.or_, (is_missing(value) for value in values if is_column(value)), False)


def propagate_missing(result: Any, *operands: Any) -> Any:
    """Convert `result` to a constant, floats or `Labels` that are missing where any operand is."""
    result = np.asarray(result)
    if not result.ndim:
        value = result.item()
        # Integral floats become int, because arguments such as `degree` require that type.
        is_integral = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_integral else value
    missing_mask = compute_missing_mask(operands)
    if result.dtype.kind in "iuf" or result.ndim > 1:
        return np.where(missing_mask, np.nan, result.T.astype(np.float64)).T
    labels = (
        Labels(result.astype(np.int64), [False, True], True)
        if result.dtype.kind == "b"
        else convert_to_labels(result)
    )
    return labels._replace(codes=np.where(missing_mask, -1, labels.codes))


def _select_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Evaluate `np.where`. A row is missing if its condition or its selected branch is missing."""
    is_true = to_numbers(condition) != 0
    is_branch_missing = np.where(
        is_true, compute_missing_mask([if_true]), compute_missing_mask([if_false])
    )
    result = np.where(is_true, to_numpy(if_true), to_numpy(if_false))
    return propagate_missing(result, condition, np.where(is_branch_missing, np.nan, 0))


def _test_membership(element: Any, test_elements: Any, invert: bool = False) -> Any:
    """Evaluate `np.isin` with one membership test per distinct value of `element`."""
    labels = convert_to_labels(element)
    test_elements = convert_to_list(test_elements)
    level_results = [(level in test_elements) != invert for level in [*labels.levels, None]]
    return propagate_missing(np.array(level_results)[labels.codes], element)


def compute_ranks(values: Any, levels: list[Any]) -> Any:
    """Return the index of each value in the ordered `levels`, or NaN if it is not a level."""
    labels = convert_to_labels(values)
    level_ranks = [levels.index(level) if level in levels else np.nan for level in labels.levels]
    return np.array([*level_ranks, np.nan])[labels.codes]


def _hash_values(data: Any, levels: int) -> Labels:
    """Hash each value of `data` into one of `levels` buckets."""
    labels = convert_to_labels(data)
    buckets = [md5_to_int(str(level)) % levels for level in labels.levels]
    return convert_to_labels(np.array([*buckets, np.nan])[labels.codes])


# Functions that accept `Labels`. The keys occur in saved models, so they must not change.
LABEL_AWARE_FUNCTIONS: frozendict[str, Any] = frozendict(
    {
        "I": lambda x: x,
        "np.where": _select_where,
        "np.isin": _test_membership,
        "hashed": _hash_values,
        "_ranks": compute_ranks,
    }
)
