"""The stored form of a formula expression, and the static analysis of its identifiers."""

import ast
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

lazy from formulaic.transforms import TRANSFORMS

from partialf.inputs.formula.operations import CASTS, MISSING_AWARE_FUNCTIONS
from partialf.inputs.formula.syntax import get_function_name, normalize_by_labels, parse_expression

_QUOTED_LABEL = re.compile(r"`([^`]*)`|\bQ\((?:'([^']*)'|\"([^\"]*)\")\)")


class Code(NamedTuple):
    """An expression in which columns are identifiers, and the state of each stateful transform."""

    text: str
    states: list[dict[str, Any]]


def parse_code(
    source: str, find_column: Callable[[str], int], has_column: Callable[[Hashable], bool]
) -> tuple[Code, dict[str, int]]:
    """Return the unfitted `Code` of `source`, and the column index of each identifier in it."""
    identifiers: dict[str, str] = {}

    def replace_quoted_label(match: re.Match[str]) -> str:
        label = match.group(match.lastindex or 0)
        return identifiers.setdefault(label, f"_column_{len(identifiers)}")

    tree = parse_expression(_QUOTED_LABEL.sub(replace_quoted_label, normalize_by_labels(source)))
    nodes = list(ast.walk(tree))
    labels = {identifier: label for label, identifier in identifiers.items()}
    non_column_nodes = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        if has_column(label := ast.unparse(node)) and node not in non_column_nodes:
            raise ValueError(
                f"In the formula expression {source}, the column label {label!r} is not a Python "
                f"identifier. Put it in backticks: `{label}`."
            )
        if getattr(node.value, "id", "") in ("np", "contr"):
            non_column_nodes.add(node.value)
    reserved_names = {*TRANSFORMS, *CASTS, "str"}
    column_indices = {
        node.id: find_column(labels.get(node.id, node.id))
        for node in nodes
        if isinstance(node, ast.Name)
        and node not in non_column_nodes
        and (has_column(node.id) or node.id not in reserved_names)
    }
    return Code(ast.unparse(tree), []), column_indices


def find_missing_aware_calls(tree: ast.AST) -> list[ast.AST]:
    """Return the calls in `tree` to functions that handle NaN themselves."""
    calls = ((node, get_function_name(node).removeprefix("np.")) for node in ast.walk(tree))
    return [
        node for node, name in calls if name in MISSING_AWARE_FUNCTIONS or name.startswith("nan")
    ]


def find_missing_aware_names(code: Code) -> set[str]:
    """Return the identifiers passed to functions that handle NaN, which must not be imputed."""
    calls = find_missing_aware_calls(parse_expression(code.text))
    return {node.id for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)}
