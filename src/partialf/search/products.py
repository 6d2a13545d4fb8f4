"""Products of terms, which become candidates once both operands are in the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Ints
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix, concatenate_matrices
from partialf.matrix.interactions import build_interaction_matrix
from partialf.matrix.terms import Terms
from partialf.matrix.transformed import transform_matrix
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.pairs import list_product_columns

type TermPair = tuple[int, int]
"""Two term indices in ascending order. Equal indices denote a square."""


class OperandMasks(NamedTuple):
    """Which terms consist of a single variable, and which of those are numeric."""

    is_main_effect: Flags
    is_numeric: Flags

    def select_terms(self, terms: Ints) -> OperandMasks:
        """Return the masks of the subset `terms`."""
        return OperandMasks(self.is_main_effect[terms], self.is_numeric[terms])


class ProductCandidates:
    """The `pairs` of terms whose products have become candidates in one search.

    Any two main effects except wide factors are multiplied, and single numeric columns are squared.
    """

    def __init__(self, terms: Terms, masks: OperandMasks) -> None:
        self.pairs: list[TermPair] = []
        is_narrow = terms.widths <= get_block_sizes().max_narrow_factor_columns
        self._is_operand = masks.is_main_effect & ~terms.is_interaction & is_narrow
        self._has_square = masks.is_numeric & (terms.widths == 1)
        self._existing_pairs = {tuple(sorted(parents)) for parents in terms.parents.values()}

    def register_pairs(self, members: list[int], problem: Problem) -> Problem | None:
        """Record the new pairs among `members`. Return the problem of their products, if any."""
        term_count = len(self._is_operand)
        operands = sorted(term for term in members if term < term_count and self._is_operand[term])
        new_pairs = [
            (first, second)
            for index, first in enumerate(operands)
            for second in operands[index if self._has_square[first] else index + 1 :]
            if (first, second) not in self._existing_pairs
        ]
        self._existing_pairs.update(new_pairs)
        self.pairs += new_pairs
        return _build_product_problem(problem, new_pairs, is_shifted=True) if new_pairs else None

    def extend_problem(self, problem: Problem) -> Problem:
        """Return `problem` followed by all registered products."""
        return append_products(problem, self.pairs, is_shifted=True)


def _build_product_problem(
    problem: Problem, pairs: Sequence[TermPair], is_shifted: bool
) -> Problem:
    first, second, widths = list_product_columns(problem.terms, *np.transpose(pairs))

    def build_matrix(problem: Problem) -> DesignMatrix:
        # A row transform mixes rows, so it applies to the products and not to their operands.
        if problem.untransformed and problem.transform:
            return transform_matrix(build_matrix(problem.untransformed), problem.transform)
        return build_interaction_matrix(problem.X, first, second, is_shifted)

    terms = Terms(len(pairs), np.append(0, widths.cumsum()))
    return problem._replace(X=build_matrix(problem), terms=terms)


def append_products(
    problem: Problem, pairs: Sequence[TermPair], is_shifted: bool = False
) -> Problem:
    """Return `problem` followed by one product term for each of `pairs`.

    If `is_shifted`, each operand's shift is subtracted before multiplying, to avoid cancellation.
    """
    if not pairs:
        return problem
    products = _build_product_problem(problem, pairs, is_shifted)
    products.terms.parents = {index: sorted(set(pair)) for index, pair in enumerate(pairs)}
    untransformed_problem = problem.untransformed
    return problem._replace(
        X=concatenate_matrices([problem.X, products.X]),
        terms=problem.terms.append_terms(products.terms),
        untransformed=untransformed_problem
        and append_products(untransformed_problem, pairs, is_shifted),
    )
