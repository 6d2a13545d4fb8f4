"""Expanding the syntax tree from formulaic's parser into responses and terms.

Formula operators are not arithmetic, and other libraries ignore an operation that has no effect:
they fit ``y - g ~ x^2`` as ``y ~ x``. Here such an operation raises ValueError.
"""

from collections.abc import Hashable
from functools import lru_cache
from itertools import combinations
from math import comb
from typing import Any, NamedTuple

lazy from formulaic.errors import FormulaicError
lazy from formulaic.parser import DefaultOperatorResolver
lazy from formulaic.parser.algos import tokenize, tokens_to_ast
lazy from formulaic.parser.types import Token

from partialf.inputs.formula.code import Code, parse_code
from partialf.inputs.labels import Names, find_label

_MAX_TERMS = 20_000
_MAX_PRODUCTS = 10**6

type Term = tuple[int, ...]
"""The variable indices of a term. Columns are numbered first, followed by expressions."""

type TermSet = dict[Term, Term]
"""An ordered set of terms, keyed by their sorted indices. The empty term is the intercept."""


@lru_cache(maxsize=32)
def _parse_formula(formula: str) -> Any:
    """Return the syntax tree of `formula`, whose root is the binary operator ~."""
    try:
        tokens = list(tokenize(formula))
        for token in tokens:
            if token.token == "." and token.kind is not Token.Kind.NAME:
                token.kind = Token.Kind.OPERATOR
        tree = tokens_to_ast(tokens, DefaultOperatorResolver())
    except FormulaicError as error:
        raise _build_syntax_error(formula, error) from error
    if _get_operator(tree) != "~" or len(tree.args) != 2:
        raise ValueError(
            f'A formula must have the form "response ~ terms"; got {formula!r}. Put the response '
            "before a single ~."
        )
    return tree


def _build_syntax_error(formula: str, error: Exception) -> ValueError:
    return ValueError(
        f"Cannot parse the formula {formula!r}: {str(error).splitlines()[0]} Put labels with "
        "spaces or symbols in `backticks`, and Python expressions inside I(...)."
    )


def _build_arithmetic_error(reason: str, expression: str) -> ValueError:
    """Return the error for a formula operator that was probably intended as arithmetic."""
    return ValueError(
        f"Invalid formula: {reason}. For arithmetic, write I({expression.replace('^', '**')})."
    )


def _get_operator(node: Any) -> str:
    """Return the operator symbol of `node`, or "" if it is a leaf token."""
    return node.operator.symbol if hasattr(node, "operator") else ""


def _is_literal(node: Any) -> bool:
    return not _get_operator(node) and node.kind is Token.Kind.VALUE


def _flatten_sum(node: Any) -> list[tuple[str, Any]]:
    """Return the (sign, node) pairs of a sum. A long sum would exceed the recursion limit."""
    summands = []
    while _get_operator(node) in ("+", "-") and len(node.args) == 2:
        summands.append((_get_operator(node), node.args[1]))
        node = node.args[0]
    symbol = _get_operator(node)
    summands.append((symbol, node.args[0]) if symbol in ("+", "-") else ("+", node))
    return summands[::-1]


def _format_node(node: Any) -> str:
    """Return the formula text of `node`, with nested binary operations in parentheses."""
    symbol = _get_operator(node)
    if not symbol:
        return str(node.token)
    operands = [
        f"({_format_node(child)})" if len(getattr(child, "args", ())) > 1 else _format_node(child)
        for child in node.args
    ]
    return f" {symbol} ".join(operands) if len(operands) > 1 else symbol + "".join(operands)


def _check_expansion_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(
            f"The formula expands to {count:,} {unit}, which exceeds the limit of {limit:,}. "
            "To test interactions without expanding them, use screen(interact=...), screen_pairs "
            "or stepwise(interactions=True)."
        )


def _merge_terms(*term_sets: TermSet) -> TermSet:
    """Return the union of `term_sets`, keeping the first occurrence of each term."""
    merged_terms: TermSet = {}
    for term_set in term_sets:
        merged_terms |= {key: term for key, term in term_set.items() if key not in merged_terms}
    return merged_terms


def _multiply_terms(left: TermSet, right: TermSet) -> TermSet:
    """Return the interaction of each term in `left` with each term in `right`."""
    _check_expansion_size(len(left) * len(right), _MAX_PRODUCTS, "products")
    products: TermSet = {}
    for left_term in left.values():
        for right_term in right.values():
            term = tuple(dict.fromkeys(left_term + right_term))
            products.setdefault(tuple(sorted(term)), term)
    _check_expansion_size(len(products), _MAX_TERMS, "terms")
    return products


class FormulaVariable(NamedTuple):
    """A column or a Python expression in a formula."""

    name: Hashable
    inputs: dict[str, int]
    """The input index of each name in the expression. A column has the single key ""."""
    code: Code | None = None


class Formula:
    """The `responses` and `terms` of `formula` on a table with the column `labels`.

    Terms are sorted by interaction order. "." expands to the `available_columns` that no response
    uses. `expression_variables` maps the index of each expression to its variable.
    """

    def __init__(self, formula: str, labels: Names, available_columns: list[int]) -> None:
        self._formula = formula
        self._labels = labels
        self._outer_names_by_nesting: dict[str, set[Hashable]] = {}
        self._column_indices = {label: j for j, label in enumerate(labels)}
        self._expression_indices: dict[tuple[Any, ...], int] = {}
        self.expression_variables: dict[int, FormulaVariable] = {}
        left, right = _parse_formula(formula).args
        self.responses = self._resolve_responses(left)
        response_columns = {
            j for variable in self.response_variables for j in variable.inputs.values()
        }
        self._dot_terms = [(j,) for j in available_columns if j not in response_columns]
        terms = self._expand_sum(right, {(): ()})
        for response in self.responses:
            if (response,) in terms:
                raise ValueError(
                    f"The response {self._get_variable_name(response)} is on both sides of the "
                    "formula. Remove it from the right-hand side."
                )
        self.has_intercept = terms.pop((), None) is not None
        self.terms = sorted(terms.values(), key=len)
        if self._has_interactions():
            _check_expansion_size(len(terms), _MAX_TERMS, "terms")

    @property
    def response_variables(self) -> list[FormulaVariable]:
        """The variable of each response."""
        return [
            self.expression_variables.get(j) or FormulaVariable(self._labels[j], {"": j})
            for j in self.responses
        ]

    def check_nesting(self, factor_names: set[Hashable]) -> None:
        """Raise ValueError for a nesting operator with no outer variable in `factor_names`."""
        for text, outer_names in self._outer_names_by_nesting.items():
            if not outer_names & factor_names:
                raise _build_arithmetic_error(
                    f"{text} nests terms within a factor, but its outer variables are numeric", text
                )

    def find_parent_terms(self) -> dict[int, list[int]]:
        """Map each interaction's index to the indices of the lower-order terms that it contains."""
        if not self._has_interactions():
            return {}
        term_indices = {tuple(sorted(term)): index for index, term in enumerate(self.terms)}
        parent_indices = {
            index: sorted(
                term_indices[subset]
                for subset_size in range(1, len(term))
                for subset in combinations(term, subset_size)
                if subset in term_indices
            )
            for term, index in term_indices.items()
        }
        return {index: parents for index, parents in parent_indices.items() if parents}

    def _has_interactions(self) -> bool:
        return bool(self.terms) and len(self.terms[-1]) > 1

    def _get_variable_name(self, index: int) -> Hashable:
        return (
            self.expression_variables[index].name
            if index in self.expression_variables
            else self._labels[index]
        )

    def _resolve_responses(self, left_side: Any) -> list[int]:
        responses = []
        for sign, node in _flatten_sum(left_side):
            if sign == "-" or _get_operator(node) or _is_literal(node):
                text = _format_node(left_side)
                raise _build_arithmetic_error(
                    f"responses must be columns or expressions joined by +; got {text}", text
                )
            responses.append(self._resolve_variable(node))
        return responses

    def _find_column(self, name: str) -> int:
        if name not in self._column_indices:  # A non-string label is matched by its `str`.
            string_indices = {str(label): j for label, j in self._column_indices.items()}
            self._column_indices = string_indices | self._column_indices
        if name in self._column_indices:
            return self._column_indices[name]
        return find_label(self._labels, name, "column")

    def _resolve_variable(self, token: Any) -> int:
        """Return the variable index of `token`. Equivalent expressions share one index."""
        if token.kind is Token.Kind.NAME:
            return self._find_column(token.token)
        try:
            code, inputs = parse_code(
                token.token, self._find_column, self._column_indices.__contains__
            )
        except (SyntaxError, RecursionError) as error:
            raise _build_syntax_error(self._formula, error) from error
        index = self._expression_indices.setdefault(
            (code.text, *inputs.values()), len(self._labels) + len(self.expression_variables)
        )
        self.expression_variables.setdefault(
            index, FormulaVariable(token.token.strip().replace("`", ""), inputs, code)
        )
        return index

    def _expand_sum(self, node: Any, terms: TermSet) -> TermSet:
        """Add the summands of `node` to `terms` or remove them, in place, and return `terms`."""
        explicit_terms: set[Term] = set()
        has_dot = False
        for sign, summand in _flatten_sum(node):
            if _is_literal(summand) and summand.token == "0":
                sign = "-" if sign == "+" else "+"
                summand = Token("1", kind=Token.Kind.VALUE)
            summand_terms = self._expand_node(summand)
            has_dot |= _get_operator(summand) == "."
            if sign == "-":
                for term in summand_terms:
                    # "." omits columns such as the weights, and removing them again is allowed.
                    is_column = len(term) == 1 and term[0] not in self.expression_variables
                    if terms.pop(term, None) is None and not (has_dot and is_column):
                        text = _format_node(summand)
                        raise _build_arithmetic_error(
                            f"'- {text}' removes a term that is not in the model", f"… - {text}"
                        )
                explicit_terms -= set(summand_terms)
                continue
            is_single_term = len(summand_terms) == 1 and () not in summand_terms
            if is_single_term and _get_operator(summand) != ".":
                if explicit_terms & summand_terms.keys():
                    text = _format_node(summand)
                    raise _build_arithmetic_error(f"the term {text} occurs twice", f"2 * {text}")
                explicit_terms |= summand_terms.keys()
            terms |= {key: term for key, term in summand_terms.items() if key not in terms}
        return terms

    def _expand_node(self, node: Any) -> TermSet:
        match _get_operator(node):
            case "" if not _is_literal(node):
                term = (self._resolve_variable(node),)
                return {term: term}
            case "" if node.token == "1":
                return {(): ()}
            case "":
                raise _build_arithmetic_error(
                    f"the number {node.token} is not a term", f"… {node.token} …"
                )
            case ".":
                return {term: term for term in self._dot_terms}
            case "+" | "-":
                return self._expand_sum(node, {})
            case "^" | "**":
                return self._expand_power(node)
            case ":" | "*" | "/" | "in":
                return self._expand_interaction(node)
            case symbol:
                raise ValueError(
                    f"Invalid formula: the operator {symbol} is not supported in terms. "
                    "Use +, -, :, *, /, ^ or in, or put a Python expression inside I(...)."
                )

    def _expand_interaction(self, node: Any) -> TermSet:
        symbol = _get_operator(node)
        if any(map(_is_literal, node.args)):
            text = _format_node(node)
            raise _build_arithmetic_error(
                f"an interaction cannot contain a number; got {text}", text.replace(":", "*")
            )
        left, right = map(self._expand_node, reversed(node.args) if symbol == "in" else node.args)
        if len(left) == 1 and left.keys() == right.keys():
            text = _format_node(node)
            raise _build_arithmetic_error(
                f"{text} is equivalent to {_format_node(node.args[0])}", text.replace(":", "*")
            )
        if symbol == ":":
            return _multiply_terms(left, right)
        if symbol == "*":
            return _merge_terms(left, right, _multiply_terms(left, right))
        outer_term = tuple(dict.fromkeys(index for term in left.values() for index in term))
        outer_names = set(map(self._get_variable_name, outer_term))
        self._outer_names_by_nesting[_format_node(node)] = outer_names
        return left | _multiply_terms({outer_term: outer_term}, right)

    def _expand_power(self, node: Any) -> TermSet:
        """Expand ``(a + b + ...)^k`` into all interactions of order at most k."""
        base = self._expand_node(node.args[0])
        exponent = getattr(node.args[1], "token", "")
        has_multiple_terms = len(base.keys() - {()}) > 1 or _get_operator(node.args[0]) == "."
        if not (exponent.isdigit() and int(exponent) >= 2 and has_multiple_terms):
            text = _format_node(node)
            raise _build_arithmetic_error(
                f"^ expands interactions, and requires at least two terms and an integer exponent "
                f"of at least 2; got {text}",
                text,
            )
        max_order = min(int(exponent), len(base))
        if all(len(term) == 1 for term in base):
            term_count = sum(comb(len(base), order) for order in range(1, max_order + 1))
            _check_expansion_size(term_count, _MAX_TERMS, "terms")
        terms = base
        for _ in range(max_order - 1):
            terms = _merge_terms(terms, _multiply_terms(terms, base))
        return terms
