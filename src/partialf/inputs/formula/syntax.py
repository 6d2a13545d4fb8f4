"""Parsing, inspecting and building the syntax trees of formula expressions."""

import ast
import re
from functools import lru_cache
from typing import Any

_BY_STRING = re.compile(r"""\bby\s*=\s*(['"])(.*?)\1(?=\s*[,)])""")


class ExpressionError(ValueError):
    """An invalid formula expression. The message is a clause that includes the fix."""


def normalize_by_labels(source: str) -> str:
    """Return the expression `source` with each ``by="label"`` of `lag` as a label in backticks."""
    return _BY_STRING.sub(r"by=`\2`", source)


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> ast.expr:
    """Return the syntax tree of `text`. The tree is cached, so callers must not mutate it."""
    return ast.parse(text.strip(), mode="eval").body


def get_function_name(node: ast.AST) -> str:
    """Return the dotted name of the function that `node` calls, or "" if it is not a call."""
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def build_literal(value: Any) -> ast.expr:
    """Return a syntax tree that evaluates to `value`, a scalar or a nested list."""
    if isinstance(value, list):
        return ast.List([build_literal(item) for item in value], ast.Load())
    # A negative Constant is unparsed without parentheses, so (-2) ** 2 would become -2 ** 2.
    if isinstance(value, int | float) and value < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    return ast.Constant(value)
