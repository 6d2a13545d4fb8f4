"""An unlabelled regression problem: a design matrix, its terms and the responses."""

from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.kernels.scores import compute_column_tolerances
from partialf.matrix.design_matrix import DesignMatrix, concatenate_matrices
from partialf.matrix.terms import Terms
from partialf.matrix.transformed import RowTransform, transform_matrix
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.allocation import check_allocation
from partialf.sources.rows import RowSet

MAX_COLUMNS = 10_000
"""The maximum column count of one model. Its factorisation then allocates about 5 GB."""

_MAX_TERM_ELEMENTS = 2**27


class NonFiniteValueError(ValueError):
    """A value is non-finite or out of range. The API layer reports its label and row."""


def check_model_width(column_count: int) -> None:
    """Raise ValueError if a model of `column_count` columns exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"The model has {column_count:,} columns, but the limit is {MAX_COLUMNS:,}. Use "
            "screen, forward or stepwise, which accept any number of candidates, or pool rare "
            "levels."
        )


def check_term_width(column_count: int, row_count: int = 0) -> None:
    """Raise ValueError if a term is too wide to materialise on `row_count` rows."""
    if column_count > MAX_COLUMNS or (
        column_count > get_block_sizes().max_narrow_factor_columns
        and column_count * row_count > _MAX_TERM_ELEMENTS
    ):
        raise ParameterError(
            t"A term has {column_count:,} columns, but the limit is {MAX_COLUMNS:,} columns, and "
            t"for classes and interactions {_MAX_TERM_ELEMENTS:,} elements (rows × columns). "
            t"A wider factor is supported only as a main effect without {Option('cov')}, "
            t"{Option('clusters')} or {Option('correlation')}. Pool rare levels, or "
            t"exclude the term."
        )


def find_wide_terms(terms: Terms) -> list[int]:
    """Return the terms with more than `max_narrow_factor_columns` columns."""
    if terms.all_single_column:
        return []
    indices = terms.multi_column_terms
    return list(
        indices[terms.widths[indices] > get_block_sizes().max_narrow_factor_columns].tolist()
    )


def compute_tolerances(
    row_set: RowSet, squares: Floats, constant_products: Floats, shift: Floats, epsilon: Floats
) -> Floats:
    """Return a bound on the norm of each column's rounding error, computed from its moments.

    The result overwrites `shift`, because for a very wide X allocation costs more than the sums.
    """
    if not compute_column_tolerances(
        squares, constant_products, row_set.constant_norm, epsilon, shift
    ):
        raise NonFiniteValueError
    return shift


def whiten_with_tolerances(
    row_set: RowSet, raw_values: Floats, epsilon: Floats
) -> tuple[Floats, Floats]:
    """Whiten `raw_values` (columns, rows) in place. Return the array and its column tolerances."""
    shift = row_set.get_shifts(raw_values)
    vectors = row_set.whiten_columns(raw_values, shift)
    squares = np.vecdot(vectors, vectors)
    constant_products = vectors.dot(row_set.unit_constant)
    return vectors, compute_tolerances(row_set, squares, constant_products, shift, epsilon)


class Problem(NamedTuple):
    """The candidate and covariate columns `X`, and the raw responses `y` as (responses, rows)."""

    X: DesignMatrix
    y: Floats
    y_epsilon: Floats
    terms: Terms
    covariates: Ints = NO_INDICES
    untransformed: Problem | None = None
    """The problem before `transform_rows`, if it was applied."""
    transform: RowTransform | None = None
    """The row transform that maps `untransformed` to this problem."""

    @property
    def response_matrix(self) -> DesignMatrix:
        """The responses as the columns of a matrix."""
        return DesignMatrix.from_array(self.y.T, self.row_set.reset_indices(), self.y_epsilon)

    @property
    def row_set(self) -> RowSet:
        return self.X.row_set

    @property
    def candidates(self) -> Ints:
        is_candidate = np.ones(self.terms.count, np.bool_)
        is_candidate[self.covariates] = False
        return is_candidate.nonzero()[0]

    def read_whitened_columns(self, columns: Ints) -> tuple[Floats, Floats]:
        """Return the whitened `columns` and their tolerances."""
        return whiten_with_tolerances(
            self.row_set, self.X.read_columns(columns), self.X.get_epsilon(columns)
        )

    def whiten_responses(self) -> tuple[Floats, Floats]:
        """Return a whitened copy of the responses and their tolerances."""
        return whiten_with_tolerances(self.row_set, self.y.copy(), self.y_epsilon)

    def select_responses(self, indices: Any) -> Problem:
        """Return the problem restricted to the responses at `indices`."""
        untransformed_problem = self.untransformed and self.untransformed.select_responses(indices)
        return self._replace(
            y=self.y[indices],
            y_epsilon=self.y_epsilon[indices],
            untransformed=untransformed_problem,
        )

    def select_terms(self, terms: Ints) -> Problem:
        """Return the problem restricted to `terms`, which are sorted and include the covariates."""
        X = self.X.select_columns(self.terms.get_columns(terms))
        covariates = terms.searchsorted(self.covariates)
        untransformed_problem = self.untransformed and self.untransformed.select_terms(terms)
        return Problem(
            X,
            self.y,
            self.y_epsilon,
            self.terms.select_terms(terms),
            covariates,
            untransformed_problem,
            self.transform,
        )

    def select_rows(self, indices: Ints, row_set: RowSet) -> Problem:
        """Return the problem restricted to the rows at `indices`, which `row_set` describes."""
        return self._replace(
            X=self.X.select_rows(row_set),
            y=self.y.take(indices, axis=1),
            untransformed=None,
            transform=None,
        )

    def append_covariate(self, input_values: Floats) -> Problem:
        """Return the problem with a last term that is a covariate, with one value per input row."""
        column = DesignMatrix.from_array(input_values[:, None], self.row_set)
        return self._replace(
            X=concatenate_matrices([self.X, column]),
            terms=self.terms.append_terms(Terms(1)),
            covariates=np.append(self.covariates, self.terms.count),
        )

    def transform_rows(
        self, transform: RowTransform, squared_norms: Floats | None = None
    ) -> Problem:
        """Return the problem with `transform` applied to the columns and the responses.

        `squared_norms` are the precomputed squared norms of the transformed whitened columns, or
        None.
        """
        responses = transform_matrix(self.response_matrix, transform)
        y = responses.read_columns(np.arange(len(self.y)))
        return self._replace(
            X=transform_matrix(self.X, transform, squared_norms),
            y=y,
            y_epsilon=responses.epsilon,
            untransformed=self,
            transform=transform,
        )

    def copy_terms(self, members: Ints | None = None) -> Problem:
        """Return a problem that owns a copy of the terms `members`, renumbered from zero.

        The default is all terms. A wide factor that is stored as codes is copied as codes.
        """
        terms = self.terms
        columns = np.arange(self.X.column_count)
        if members is not None:
            terms, columns = terms.select_terms(members), terms.get_columns(members)
        factor_matrices, factor_columns = [], []
        is_dense = np.ones(len(columns), np.bool_)
        for term in find_wide_terms(terms):
            start, stop = terms.get_column_range(term)
            factor = self.X.find_factor(columns.item(start))
            if factor and factor.shape[1] == stop - start:
                factor_matrices.append(
                    DesignMatrix(factor.copy_codes(), self.row_set.reset_indices())
                )
                factor_columns.append(np.arange(start, stop))
                is_dense[start:stop] = False
        dense_columns = columns[is_dense] if factor_matrices else columns
        check_model_width(len(dense_columns))
        check_allocation(
            (len(dense_columns), self.row_set.size),
            "Copying the columns of the model",
            "Use fewer terms. screen, and ols without correlation, copy no columns.",
        )
        X = DesignMatrix.from_copy(
            self.X.read_columns(dense_columns),
            self.row_set.reset_indices(),
            self.X.get_epsilon(dense_columns),
        )
        if factor_matrices:
            X = concatenate_matrices(
                [X, *factor_matrices], [is_dense.nonzero()[0], *factor_columns]
            )
        untransformed_problem = self.untransformed and self.untransformed.copy_terms(members)
        return Problem(
            X, self.y, self.y_epsilon, terms, NO_INDICES, untransformed_problem, self.transform
        )
