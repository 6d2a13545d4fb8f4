"""The columns that a fit retains: a copy of small data, or a verified view of the input."""

from typing import NamedTuple

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.linalg.absorbed_rows import enable_row_reads, is_too_large_to_copy
from partialf.linalg.absorption import absorb_factors
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import ColumnSource, SourceChangedError, SourceView
from partialf.sources.dense import CopiedSource
from partialf.sources.rows import RowSet

# The rounding error of a product with a unit vector, relative to the column's norm. It is nonzero
# only if the order of summation changes, as it can after unpickling.
_FINGERPRINT_TOLERANCE = 1e-14


class Fingerprint(NamedTuple):
    """The product of each column with a pseudo-random vector, which detects modification."""

    source: ColumnSource
    """The back end is not stored, since pickling can change the memory order of the source."""
    row_set: RowSet
    products: Floats
    tolerances: Floats

    @classmethod
    def from_matrix(cls, X: DesignMatrix) -> Fingerprint:
        """Compute the fingerprint in one pass over `X`."""
        # The entries are distinct and far from zero, so that swapped rows also change a product.
        probe = np.random.default_rng(0).uniform(-1, 1, X.row_set.size)
        probe += np.copysign(1.0, probe)
        probe /= np.linalg.norm(probe)
        products, squares, shifts, _ = X.backend.compute_moments(probe[None])
        unshifted_products = products[0] + shifts * (probe @ X.row_set.sqrt_weights)
        tolerances = _FINGERPRINT_TOLERANCE * (np.sqrt(squares) + np.abs(unshifted_products))
        return cls(X.source, X.row_set, unshifted_products, tolerances)

    def verify_values(self) -> None:
        """Make one pass over `source`, and raise `SourceChangedError` if it has been modified."""
        current = Fingerprint.from_matrix(DesignMatrix(self.source, self.row_set))
        differences = np.abs(current.products - self.products)
        if changed_count := np.count_nonzero(~(differences <= self.tolerances)):
            raise SourceChangedError(
                "This attribute or method reads the training data, so X must not be modified after "
                f"ols; got other values in {changed_count:,} of {len(differences):,} columns. "
                "Restore X or fit the model again, and pass X.copy() if X will be modified."
            )


def should_copy_columns(problem: Problem) -> bool:
    """Return whether a fit stores a copy of the columns, as for small or transformed data.

    A row transform requires entire columns, whereas a fit reads ranges of rows.
    """
    element_count = problem.X.column_count * problem.row_set.size
    return bool(problem.transform) or 2 * element_count <= get_block_sizes().max_copied_elements


def create_view(problem: Problem) -> Problem:
    """Return the equivalent of `Problem.copy_terms` that reads the columns in place."""
    X = DesignMatrix(SourceView(problem.X.source, None), problem.row_set.reset_indices())
    return problem._replace(X=X, covariates=NO_INDICES)


def retain_with_absorption(
    problem: Problem, factors: Ints
) -> tuple[Problem, list[int], Fingerprint | None]:
    """Return the other terms of `problem` with the terms `factors` absorbed.

    Also return each factor's `first_level`, and the fingerprint of any columns read in place.
    """
    other_terms = np.delete(np.arange(problem.terms.count), factors)
    other_problem = problem._replace(covariates=NO_INDICES).select_terms(other_terms)
    fingerprint = None
    if problem.transform or not is_too_large_to_copy(other_problem.X):
        other_problem = problem.copy_terms(other_terms)
    else:
        fingerprint = compute_fingerprint(other_problem.X)
        other_problem = create_view(other_problem)
    sources = [problem.X.find_factor(start) for start in problem.terms.starts[factors].tolist()]
    copies = [factor.copy_codes() for factor in sources if factor]
    absorbed_problem = absorb_factors(other_problem, copies)
    absorbed_problem = absorbed_problem._replace(X=enable_row_reads(absorbed_problem.X))
    return absorbed_problem, [factor.first_level for factor in copies], fingerprint


def compute_fingerprint(X: DesignMatrix) -> Fingerprint | None:
    """Return the fingerprint of `X`, or None if `X` is a copy or its source verifies reads."""
    if X.cost.verifies_reads or isinstance(X.source, CopiedSource):
        return None
    return Fingerprint.from_matrix(X)
