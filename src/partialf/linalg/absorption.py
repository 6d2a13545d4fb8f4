"""Absorption of factors: projecting out their effects without forming indicator columns.

The widest factor is removed by subtracting its level means. The Gram matrix of the other factors'
demeaned indicators is a Schur complement, which is computed from cross-tabulations.
"""

from collections.abc import Iterable, Sequence
from copy import replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from partialf.arrays import Floats, Ints, to_index_array
from partialf.backends.categorical import FactorLevels
from partialf.linalg.problem import MAX_COLUMNS, Problem, find_wide_terms
from partialf.matrix.design_matrix import DesignMatrix, concatenate_matrices
from partialf.matrix.terms import Terms
from partialf.matrix.transformed import RowTransform
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ZeroSource
from partialf.sources.categorical import CategoricalSource
from partialf.sources.rows import RowSet

# An indicator is aliased if its relative pivot is below this. Independent indicators have pivots of
# at least about 1 / rows, and the rounding error is about 1e-16 × levels.
_MIN_RELATIVE_PIVOT = 1e-10
# Below this relative pivot, the normal equations lose enough precision to require a second sweep.
_REFINEMENT_PIVOT = 1e-3


class FactorAbsorber(RowTransform):
    """The projection onto the orthogonal complement of `factors`, which span the constant."""

    def __init__(self, factors: Sequence[FactorLevels], row_set: RowSet) -> None:
        self.factors = factors
        self._widest_index = int(np.argmax([factor.count for factor in factors]))
        self._widest_factor = factors[self._widest_index]
        self._other_factors = [*factors[: self._widest_index], *factors[self._widest_index + 1 :]]
        self._level_offsets = np.cumsum([0, *(factor.count for factor in self._other_factors)])
        self._sweep_count = 1
        rank = int(np.count_nonzero(self._widest_factor.total_weights))
        if self._other_factors:
            rank += self._factorize_schur_complement()
        self.input_rows = row_set if row_set.is_centred else replace(row_set, is_centred=True)
        self.output_rows = replace(row_set, is_centred=False, absorbed_rank=rank)

    @cached_property
    def basis(self) -> Floats:
        """A dense orthonormal basis (rank, rows) of the factors' whitened indicators."""
        blocks = [
            factor.build_indicator_matrix(np.sqrt(factor.inverse_weights))
            for factor in self.factors
        ]
        indicators = sparse.vstack(blocks, "csr")
        if not self._other_factors:
            return np.asarray(indicators[self._widest_factor.total_weights > 0].toarray())
        eigenvalues, eigenvectors = np.linalg.eigh((indicators @ indicators.T).toarray())
        rank = self.output_rows.absorbed_rank
        return np.asarray((eigenvectors[:, -rank:] / np.sqrt(eigenvalues[-rank:])).T @ indicators)

    def _factorize_schur_complement(self) -> int:
        """Compute the pivoted Cholesky factor of the Schur complement, and return its rank."""
        if self._level_offsets[-1] > MAX_COLUMNS:
            raise ValueError(
                f"The absorbed factors other than the widest have {self._level_offsets[-1]:,} "
                f"levels, but the limit is {MAX_COLUMNS:,}. Pool rare levels, or remove a factor."
            )
        self._scales = np.sqrt(
            np.concatenate([factor.inverse_weights for factor in self._other_factors])
        )
        level_count = len(self._scales)
        gram = np.zeros((level_count, level_count))
        tables = []
        for factor, start in zip(self._other_factors, self._level_offsets, strict=False):
            tables.append(self._widest_factor.cross_tabulate(factor))
            for other_factor, offset in zip(self._other_factors, self._level_offsets, strict=False):
                block = (
                    sparse.diags_array(factor.total_weights)
                    if other_factor is factor
                    else factor.cross_tabulate(other_factor)
                )
                gram[start : start + factor.count, offset : offset + other_factor.count] = (
                    block.toarray()
                )
        table = sparse.hstack(tables, "csr")
        self._indicator_means = sparse.diags_array(self._widest_factor.inverse_weights) @ table
        gram -= (table.T @ self._indicator_means).toarray()
        gram *= np.outer(self._scales, self._scales)
        cholesky_factor, order, rank, _ = linalg.lapack.dpstrf(gram, _MIN_RELATIVE_PIVOT, lower=1)
        if gram.diagonal().max() <= _MIN_RELATIVE_PIVOT:
            rank = 0  # LAPACK does not apply the tolerance to the first pivot.
        self._independent_levels, self._aliased_levels = order[:rank] - 1, order[rank:] - 1
        self._cholesky_factor = np.asfortranarray(np.tril(cholesky_factor[:rank, :rank]))
        self._aliased_factor_rows = cholesky_factor[rank:, :rank]
        if self._cholesky_factor.diagonal().min(initial=1) ** 2 < _REFINEMENT_PIVOT:
            self._sweep_count = 2
        return int(rank)

    def _sweep_factors(self, vectors: Floats) -> list[Floats]:
        """Project out the factors in place. Return each factor's effects as (vectors, levels)."""
        means = self._widest_factor.sum_by_level(vectors) * self._widest_factor.inverse_weights
        self._widest_factor.subtract_level_values(vectors, means)
        if not self._other_factors:
            return [means]
        sums = (
            np.hstack([factor.sum_by_level(vectors) for factor in self._other_factors])
            * self._scales
        )
        coefficients = np.zeros(sums.shape)
        coefficients[:, self._independent_levels] = linalg.cho_solve(
            (self._cholesky_factor, True), sums[:, self._independent_levels].T, check_finite=False
        ).T
        effects = self._expand_effects(coefficients * self._scales)
        for factor, effect in zip(self.factors, effects, strict=True):
            factor.subtract_level_values(vectors, effect)
        effects[self._widest_index] += means
        return effects

    def _expand_effects(self, coefficients: Floats) -> list[Floats]:
        """Split `coefficients` by factor, and insert the widest factor's compensating effects."""
        effects = np.split(coefficients, self._level_offsets[1:-1], axis=1)
        effects.insert(self._widest_index, -(self._indicator_means @ coefficients.T).T)
        return effects

    def transform_vectors(self, vectors: Floats) -> Floats:
        for _ in range(self._sweep_count):
            self._sweep_factors(vectors)
        return vectors

    apply_transpose = transform_vectors

    def compute_effects(self, vectors: Floats) -> list[Floats]:
        """Return each factor's fitted effects, as (vectors, levels), for the whitened `vectors`."""
        vectors = vectors.copy()
        effects = self._sweep_factors(vectors)
        corrections = self._sweep_factors(vectors)
        return list(map(np.add, effects, corrections, strict=True))

    def compute_squared_norms(self, X: DesignMatrix, input_squares: Floats) -> Floats:
        if self._other_factors:
            return super().compute_squared_norms(X, input_squares)
        return input_squares - X.backend.compute_filtered_squares(
            self._widest_factor.build_indicator_matrix(np.sqrt(self._widest_factor.inverse_weights))
        )

    def find_level_dependency(self) -> list[Floats] | None:
        """Return level effects that sum to zero on every row, or None for connected factors.

        The result is a generic combination of all null vectors, so its product with a
        non-estimable combination of levels is nonzero.
        """
        if not self._other_factors or len(self._aliased_levels) <= len(self._other_factors):
            return None
        null_coefficients = np.sqrt(np.arange(len(self._aliased_levels)) + 2.5)
        coefficients = np.zeros(len(self._scales))
        coefficients[self._aliased_levels] = null_coefficients
        coefficients[self._independent_levels] = -linalg.solve_triangular(
            self._cholesky_factor, null_coefficients @ self._aliased_factor_rows, "T", True
        )
        coefficients *= self._scales
        return [
            effect[0]
            for effect in self._expand_effects(coefficients[None] / np.abs(coefficients).max())
        ]

    def compute_leverage(self) -> Floats:
        """Return the leverage of one observation of each row, in the model of only the factors."""
        row_set, widest_factor = self.output_rows, self._widest_factor
        leverage = widest_factor.inverse_weights[widest_factor.codes]
        if self._other_factors and len(self._independent_levels):
            inverse_factor = np.zeros((len(self._scales), len(self._independent_levels)))
            inverse_factor[self._independent_levels] = linalg.solve_triangular(
                self._cholesky_factor, np.diag(self._scales[self._independent_levels]), lower=True
            ).T
            for rows in split_range(
                row_set.size, 8 * get_block_sizes().tile_elements // len(self._independent_levels)
            ):
                coordinates = -(self._indicator_means[widest_factor.codes[rows]] @ inverse_factor)
                for factor, offset in zip(self._other_factors, self._level_offsets, strict=False):
                    coordinates += inverse_factor[offset + factor.codes[rows]]
                leverage[rows] += np.vecdot(coordinates, coordinates)
        return np.asarray(leverage * row_set.weights / row_set.counts)

    def count_nested_rank(self, clusters: Ints) -> int:
        """Return the rank, excluding the constant, of the factors nested within `clusters`."""
        rank = 0
        for factor in self.factors:
            level_clusters = np.empty(factor.count, np.int64)
            level_clusters[factor.codes] = clusters
            if np.array_equal(level_clusters[factor.codes], clusters):
                rank += int(np.count_nonzero(factor.total_weights)) - 1
        return min(rank, self.output_rows.absorbed_rank - 1)


def get_absorber(problem: Problem) -> FactorAbsorber | None:
    """Return the row transform of `problem` if it absorbs factors."""
    return problem.transform if isinstance(problem.transform, FactorAbsorber) else None


def compute_absorbed_leverage(problem: Problem) -> Floats | float:
    """Return each row's leverage due to absorbed factors, or 0 if there are none."""
    absorber = get_absorber(problem)
    return absorber.compute_leverage() if absorber else 0.0


def find_wide_factors(problem: Problem) -> dict[int, CategoricalSource]:
    """Return the wide factors that occur in no interaction, keyed by term index."""
    terms = problem.terms
    wide_factors = {}
    for term in find_wide_terms(terms):
        factor = problem.X.find_factor(terms.starts.item(term))
        if factor and factor.shape[1] == terms.widths[term] and term not in terms.children:
            wide_factors[term] = factor
    return wide_factors


def zero_term_columns(problem: Problem, terms: Iterable[int]) -> Problem:
    """Return `problem` with the columns of each of `terms` replaced by one zero column."""
    zeroed_terms = to_index_array(sorted(terms))
    if not len(zeroed_terms):
        return problem
    old_terms, row_set = problem.terms, problem.row_set
    widths = old_terms.widths.copy()
    widths[zeroed_terms] = 1
    new_terms = Terms(
        old_terms.count,
        np.append(0, widths.cumsum()),
        old_terms.parents,
        old_terms.adjustment_counts,
    )
    other_terms = np.delete(np.arange(old_terms.count), zeroed_terms)
    matrices = [DesignMatrix(ZeroSource((row_set.size, len(zeroed_terms))), row_set)]
    if len(other_terms):
        matrices.append(problem.X.select_columns(old_terms.get_columns(other_terms)))
    return problem._replace(
        X=concatenate_matrices(
            matrices, [new_terms.starts[zeroed_terms], new_terms.get_columns(other_terms)]
        ),
        terms=new_terms,
    )


def absorb_factors(problem: Problem, factors: Iterable[CategoricalSource]) -> Problem:
    """Return `problem` with `factors` projected out of its columns and responses."""
    levels = [FactorLevels(factor.codes, factor.level_count, problem.row_set) for factor in factors]
    return problem.transform_rows(FactorAbsorber(levels, problem.row_set)) if levels else problem


def absorb_wide_factors(
    problem: Problem, members: Ints, only_members: bool = False
) -> tuple[Problem, dict[int, CategoricalSource]]:
    """Return `problem` with the wide factors in `members` absorbed, and the other wide factors.

    Each wide factor becomes one zero column, which preserves the term indices. With
    `only_members`, the factors that are not in `members` keep their columns.
    """
    wide_factors = find_wide_factors(problem)
    if not wide_factors:
        return problem, wide_factors
    absorbed_terms = [term for term in members.tolist() if term in wide_factors]
    reduced_problem = zero_term_columns(problem, absorbed_terms if only_members else wide_factors)
    return absorb_factors(
        reduced_problem, [wide_factors.pop(term) for term in absorbed_terms]
    ), wide_factors
