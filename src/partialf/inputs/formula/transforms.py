"""formulaic's stateful transforms, which estimate parameters from the training rows."""

import ast
from typing import Any

import numpy as np
lazy from formulaic.transforms import TRANSFORMS

from partialf.arrays import Floats, Ints
from partialf.inputs.factors import is_missing
from partialf.inputs.formula.operations import get_signature
from partialf.inputs.formula.syntax import ExpressionError, get_function_name
from partialf.runtime.sizes import get_block_sizes

_SPLINES = ("bs", "cc", "cr", "cs")
STATEFUL_TRANSFORMS = ("center", "scale", "standardize", "poly", *_SPLINES)

# A transform allocates several dense temporaries of the size of its output.
_MAX_COLUMNS = 1000
_MAX_ELEMENTS = 2**29


def find_transform_calls(tree: ast.AST) -> list[ast.AST]:
    """Return the calls to stateful transforms in `tree`, in the order of `Code.states`."""
    return [node for node in ast.walk(tree) if get_function_name(node) in STATEFUL_TRANSFORMS]


def _count_basis_columns(name: str, arguments: dict[str, Any]) -> int:
    """Return the column count that the transform's `arguments` request, to within one."""
    knots = arguments.get("knots")
    knot_count = 0 if knots is None else np.size(knots)
    if name == "poly":
        return arguments["degree"]
    if name == "bs":
        return arguments["df"] or knot_count + arguments["degree"]
    if name in _SPLINES:
        return arguments["df"] or knot_count + 2
    return 1


def _check_basis_size(name: str, arguments: dict[str, Any], row_count: int) -> None:
    """Raise if the basis that `arguments` request is too large to allocate."""
    for parameter in ("df", "degree"):
        if not isinstance(arguments.get(parameter), int | None):
            raise ExpressionError(
                f"{parameter} must be an integer; got {arguments[parameter]!r}. Write an integer "
                f"literal, as in {parameter}=4"
            )
    column_count = _count_basis_columns(name, arguments)
    is_wide = column_count > get_block_sizes().max_narrow_factor_columns
    if column_count > _MAX_COLUMNS or (is_wide and column_count * row_count > _MAX_ELEMENTS):
        parameters = " or ".join(key for key in ("df", "degree", "knots") if arguments.get(key))
        raise ExpressionError(
            f"{name} is limited to {_MAX_COLUMNS:,} columns and {_MAX_ELEMENTS:,} elements; got "
            f"{column_count:,} columns of {row_count:,} rows. Reduce {parameters}"
        )


def apply_transform(
    name: str,
    x: Floats,
    arguments: list[Any],
    keywords: dict[str, Any],
    state: dict[str, Any],
    training_rows: Ints | None,
) -> Floats:
    """Return ``name(x, *arguments, **keywords)``, with NaN in the rows where `x` is missing.

    If `training_rows` is not None, the parameters are first estimated from those rows and written
    to `state`. Otherwise they are read from `state`.
    """
    transform = TRANSFORMS[name]
    is_observed = ~is_missing(x)

    def transform_rows(rows: Any) -> Floats:
        # `_state` is the keyword of formulaic's documented protocol for stateful transforms.
        result = transform(x[rows], *arguments, **keywords, _state=state)
        if isinstance(result, dict):
            return np.column_stack(list(result.values()))
        return np.asarray(result)

    if training_rows is not None:
        bound_arguments = get_signature(transform).bind(x, *arguments, **keywords)
        bound_arguments.apply_defaults()
        _check_basis_size(name, bound_arguments.arguments, len(x))
        state["shape"] = list(transform_rows(training_rows[is_observed[training_rows]]).shape[1:])
        if name in _SPLINES:  # Rows excluded from training may lie outside the boundary knots.
            x = x.clip(np.nanmin(x[training_rows]), np.nanmax(x[training_rows]))
    values = np.full((len(x), *state["shape"]), np.nan)
    if is_observed.any():
        values[is_observed] = transform_rows(is_observed)
    return values
