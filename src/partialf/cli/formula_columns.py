"""The columns that a formula reads, which must be known before the file is parsed."""

import ast
from typing import NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Token
from formulaic.utils.code import sanitize_variable_names

from partialf.inputs.formula.syntax import normalize_by_labels

_NAMESPACES = ("np", "contr")


class FormulaColumns(NamedTuple):
    """The column names on each side of a formula, and whether "." selects all other columns."""

    responses: list[str]
    terms: list[str]
    has_wildcard: bool


def find_formula_columns(formula: str) -> FormulaColumns:
    """Return the columns that `formula` names. Raise ValueError if it has no response."""
    sides: list[list[str]] = [[]]
    has_wildcard = False
    try:
        for token in tokenize(formula):
            if token.kind is Token.Kind.NAME:
                sides[-1].append(token.token)
            elif token.kind is Token.Kind.PYTHON:
                sides[-1] += _find_expression_columns(token.token)
            else:
                has_wildcard |= token.token == "."
                # Adjacent operators, as in "y ~ -1", form a single token.
                if token.kind is Token.Kind.OPERATOR and "~" in token.token:
                    sides.append([])
    except (FormulaicError, SyntaxError, RecursionError) as error:
        raise ValueError(
            f"Cannot parse --formula {formula!r}: {str(error).splitlines()[0].rstrip('.')}. Put "
            "names with spaces or symbols in `backticks`, and arithmetic inside I(...)."
        ) from error
    if len(sides) != 2 or not sides[0]:
        raise ValueError(
            f'--formula must have the form "response ~ terms"; got {formula!r}. Put the response '
            "before a single ~."
        )
    return FormulaColumns(sides[0], sides[1], has_wildcard)


def _find_expression_columns(expression: str) -> list[str]:
    """Return the variable names in a Python `expression`, including names quoted by Q(...).

    `Token.required_variables` omits columns that have the name of a transform, such as `scale`.
    """
    aliases: dict[str, str] = {}
    tree = ast.parse(
        sanitize_variable_names(normalize_by_labels(expression), {}, aliases).strip(), mode="eval"
    )
    functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                names.append(name)
            case ast.Name(id=name) if node not in functions and name not in _NAMESPACES:
                names.append(aliases.get(name, name))
    return names
