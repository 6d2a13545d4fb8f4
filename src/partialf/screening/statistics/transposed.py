"""Tests of few terms against many responses, in one pass over the responses instead of X."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints, to_index_array
from partialf.inference.coefficient_records import Coefficients, create_coefficients
from partialf.inference.response_fit import ResponseFit, TermDesign
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.inference.variance import VarianceEstimate
from partialf.kernels.scores import CANCELLATION_THRESHOLD, compute_column_tolerances
from partialf.linalg.absorption import absorb_wide_factors, compute_absorbed_leverage
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.transformed import transform_matrix
from partialf.screening.calibration import calibrate_pairs
from partialf.screening.candidates import fit_base_model, gather_terms
from partialf.screening.statistics.base import ComputeTests, ScreenSettings, TestStatistic
from partialf.screening.statistics.pairwise import iter_complete_problems
from partialf.sources.rows import ALL_ROWS

# Minimum relative contribution to an aliased column for membership in its linear dependency.
_MIN_RELATIVE_CONTRIBUTION = 1e-6
# Above this row count, there are enough permutations to calibrate each response separately.
_MAX_POOLED_ROWS = 64
# A row dominates a term if its leverage exceeds both `_MAX_LEVERAGE`, the leverage in a class of
# three rows, and `_MAX_LEVERAGE_RATIO` times the mean leverage.
_MAX_LEVERAGE = 1 / 3
_MAX_LEVERAGE_RATIO = 2.1


class _TermBasis(NamedTuple):
    """The orthonormal directions that one term adds to the covariates."""

    vectors: Floats
    """The directions (rank, rows) of the parent terms, followed by the tested directions."""
    parent_rank: int
    inverse: Floats
    """The coefficients (tested directions, tested columns) for a unit effect in each direction."""
    is_estimable: Flags
    """Whether the coefficient of each tested column is identified."""
    relative_error: float
    is_constant: bool

    def compute_coefficients(self, products: Floats) -> Coefficients:
        """Return the coefficients (responses, tested columns) from `products` with `vectors`."""
        inverse = np.where(self.is_estimable, self.inverse, np.nan)
        coefficients = create_coefficients((products.shape[1], len(self.is_estimable)))
        if len(inverse):
            coefficients["value"] = products[self.parent_rank :].T @ inverse
            coefficients["unscaled_stderr"] = np.hypot.reduce(inverse, axis=0, initial=0.0)
        return coefficients


def _fit_covariates(problem: Problem) -> Factorization:
    return fit_base_model(
        problem._replace(y=np.zeros((1, problem.row_set.size)), y_epsilon=np.zeros(1))
    )


def _compute_term_basis(problem: Problem, base_model: Factorization, term: int) -> _TermBasis:
    vectors, tolerances, _, (parent_width,) = gather_terms(problem, to_index_array([term]))
    norms, tested_vectors = np.linalg.norm(vectors, axis=1), vectors[parent_width:].copy()
    is_constant = bool((norms <= tolerances).all()) and not problem.row_set.absorbed_rank
    model = base_model.copy(slice(None), len(vectors))
    is_kept = model.add_columns(vectors, tolerances)[parent_width:]
    start = model.rank - int(is_kept.sum())
    inverse = np.zeros((model.rank - start, len(is_kept)))
    inverse[:, is_kept] = model.inverse[start:, start:]
    # A column on which an aliased column depends is not identified either, as when the reference
    # level of a factor has no rows.
    norms, tolerances = norms[parent_width:], tolerances[parent_width:]
    is_aliased = ~is_kept & (norms > tolerances)
    contributions = np.abs(tested_vectors[is_aliased] @ model.basis[start:].T @ inverse) * norms
    is_dependent = (contributions > _MIN_RELATIVE_CONTRIBUTION * norms[is_aliased, None]).any(
        axis=0
    )
    return _TermBasis(
        model.basis[base_model.rank :],
        start - base_model.rank,
        inverse,
        is_kept & ~is_dependent,
        model.rounding_error,
        is_constant,
    )


class TransposedStatistic(TestStatistic):
    """The tests of the complete candidates of `design` against each column of Y.

    Scoring also sets `coefficients`, of shape (responses, tested columns of all candidates).
    `score_tests` flags response indices, which `compute_tests` rechecks in the untransposed
    orientation.
    """

    def __init__(
        self,
        design: Problem,
        Y: DesignMatrix,
        settings: ScreenSettings,
        compute_tests: ComputeTests,
    ) -> None:
        problem = absorb_wide_factors(design, design.covariates, True)[0]
        super().__init__(problem, _fit_covariates(problem), settings)
        self._design = design
        self._Y = Y
        self._absorbed_Y = transform_matrix(Y, problem.transform) if problem.transform else Y
        self._compute_tests = compute_tests
        self._bases = [_compute_term_basis(problem, self.model, t) for t in problem.candidates]
        self._term_designs: dict[int, TermDesign] = {}
        self.uses_pooled_permutations = settings.is_moderated and self._can_pool_permutations()
        if self.uses_pooled_permutations:
            self.settings = settings._replace(calibration_threshold=-np.inf)

    def _can_pool_permutations(self) -> bool:
        """Return whether pooled permutations can replace the calibration of each response.

        Pooling requires at most `_MAX_POOLED_ROWS` rows, none of which has high leverage in a term.
        Otherwise the effect of the term cannot be distinguished from one outlying row.
        """
        row_set = self.problem.row_set
        error_model = self.settings.error_model
        if row_set.n_obs > _MAX_POOLED_ROWS or error_model.is_serial or error_model.sandwich:
            return False
        for basis in self._bases:
            vectors = basis.vectors[basis.parent_rank :]
            leverage = np.square(vectors).sum(axis=0) / row_set.counts
            is_balanced = leverage.max() <= _MAX_LEVERAGE_RATIO * len(vectors) / row_set.n_obs
            if not is_balanced and leverage.max() > _MAX_LEVERAGE:
                return False
        return True

    @cached_property
    def variances(self) -> VarianceEstimate:
        """A variance inflation of 1. The responses are not in `model`; calibration tests them."""
        return VarianceEstimate.create_constant(1, 1.0)

    def score_tests(self) -> tuple[TestBatch, Ints]:
        row_set, Y, rank = self.problem.row_set, self._absorbed_Y, self.model.rank
        # A pass requires at least one vector.
        placeholder = np.zeros((0 if rank else 1, row_set.size))
        V = np.concatenate([self.model.basis, *(b.vectors for b in self._bases), placeholder])
        products, squares, tolerances, _ = Y.backend.compute_moments(V)
        self._is_complete = ~np.isnan(squares)
        compute_column_tolerances(
            squares, products[0] * row_set.is_centred, row_set.constant_norm, Y.epsilon, tolerances
        )
        base_rss = squares - np.square(products[:rank]).sum(axis=0)
        tests = TestBatch.create_empty(Y.column_count, self.problem.terms.count)
        self._needs_recheck = np.full(Y.column_count, not self.settings.statistic.is_classical)
        coefficients, stop = [create_coefficients((Y.column_count, 0))], rank
        for term, basis in zip(self.problem.candidates.tolist(), self._bases, strict=True):
            start, stop = stop, stop + len(basis.vectors)
            effects = products[start + basis.parent_rank : stop]
            rss = base_rss - np.square(products[start:stop]).sum(axis=0)
            is_single = basis.inverse.shape == (1, 1)
            term_tests = TestBatch(
                effects[0] if is_single else np.linalg.norm(effects, axis=0),
                rss,
                len(effects),
                row_set.df_total - rank - len(basis.vectors),
                row_set.n_obs,
                basis.inverse.item() ** -2 if is_single else np.nan,
                basis.relative_error,
                basis.is_constant,
            )
            tests.assign_tests(np.s_[:, term], term_tests)
            min_fraction = CANCELLATION_THRESHOLD + 4 * basis.relative_error**2
            self._needs_recheck |= ~(rss > min_fraction * squares + 4 * tolerances**2)
            coefficients.append(basis.compute_coefficients(products[start:stop]))
        self.coefficients = np.hstack(coefficients)
        return tests.cast_counts(row_set.n_obs), self._needs_recheck.nonzero()[0]

    def _split_responses(self, responses: Ints) -> list[Ints]:
        width = self._Y.scheduler.get_batch_width(2 * self.problem.row_set.size)
        return [responses[start : start + width] for start in range(0, len(responses), width)]

    def recheck_tests(self, tests: TestBatch, indices: Ints) -> TestBatch:
        uncalibrated_settings = self.settings._replace(calibration_threshold=-np.inf)

        def recheck_batch(responses: Ints) -> None:
            problem = _attach_responses(self._design, self._Y, responses)
            tests.assign_tests(responses, self._compute_tests(problem, uncalibrated_settings))
            if self.settings.has_missing_responses:
                for group, _, partition in iter_complete_problems(problem):
                    self.coefficients[responses[group]] = _fit_coefficients(partition)

        self._Y.scheduler.map_blocks(recheck_batch, self._split_responses(indices))
        return tests

    def compute_limits(self, pairs: PairTests) -> Floats:
        limits = np.empty(len(pairs.term))

        def calibrate_batch(responses: Ints) -> None:
            is_selected = np.isin(pairs.response, responses)
            subset = pairs.select_pairs(is_selected)
            subset = subset._replace(response=responses.searchsorted(subset.response))
            if self._needs_recheck[responses[0]]:
                problem = _attach_responses(self._design, self._Y, responses)
                tests = self._compute_tests(problem, self.settings)
                limits[is_selected] = tests.select_tests(
                    subset.response, subset.term
                ).max_f_statistic
            else:
                problem = _attach_responses(self.problem, self._absorbed_Y, responses)
                model, error_model = fit_base_model(problem), self.settings.error_model
                limits[is_selected] = calibrate_pairs(problem, model, error_model, subset)

        responses = np.unique(pairs.response)
        is_rechecked = self._needs_recheck[responses]
        batches = self._split_responses(responses[~is_rechecked])
        batches += self._split_responses(responses[is_rechecked])
        self._Y.scheduler.map_blocks(calibrate_batch, batches)
        return limits

    def iter_fits(self, term: int, responses: Ints) -> Iterator[ResponseFit]:
        """Yield the fits of `term` to the testable `responses`, in batches with the same rows."""
        if term not in self._term_designs:
            basis = self._bases[self.problem.candidates.searchsorted(term)]
            self._term_designs[term] = _build_term_design(self.problem, self.model, basis)
        is_complete = self._is_complete[responses]
        for batch in self._split_responses(responses[is_complete]):
            vectors = self._absorbed_Y.read_whitened_columns(batch)
            yield self._term_designs[term].fit_responses(batch, vectors)
        for batch in self._split_responses(responses[~is_complete]):
            problem = _attach_responses(self._design, self._Y, batch)
            for group, rows, partition in iter_complete_problems(problem):
                model = _fit_covariates(partition)
                basis = _compute_term_basis(partition, model, term)
                design = _build_term_design(partition, model, basis)._replace(rows=rows)
                yield design.fit_responses(batch[group], partition.whiten_responses()[0])


def _build_term_design(
    problem: Problem, base_model: Factorization, basis: _TermBasis
) -> TermDesign:
    return TermDesign(
        problem.row_set,
        ALL_ROWS,
        np.concatenate((base_model.basis, basis.vectors)),
        len(basis.vectors) - basis.parent_rank,
        compute_absorbed_leverage(problem),
    )


def _attach_responses(problem: Problem, Y: DesignMatrix, columns: Ints) -> Problem:
    y, epsilon = Y.read_columns(columns), Y.get_epsilon(columns)
    return problem._replace(y=y, y_epsilon=epsilon, untransformed=None)


def _fit_coefficients(problem: Problem) -> Coefficients:
    """Return the coefficients (responses, tested columns of all candidates)."""
    responses, base_model = problem.whiten_responses()[0], _fit_covariates(problem)
    bases = (_compute_term_basis(problem, base_model, term) for term in problem.candidates)
    return np.hstack([basis.compute_coefficients(basis.vectors @ responses.T) for basis in bases])
