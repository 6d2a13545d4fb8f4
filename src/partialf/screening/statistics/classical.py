"""The classical partial F-test of every term, from one pass over X."""

from math import inf
from typing import Any

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.backends.base import shift_power_sum
from partialf.inference.calibration import is_nearly_normal, normalize_vectors
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.kernels.scores import Scores
from partialf.linalg.factorization import CandidateTests, Factorization
from partialf.linalg.problem import Problem, check_term_width, compute_tolerances
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.candidates import CandidateSums, gather_terms, get_product_width
from partialf.screening.statistics.base import ScreenSettings, TestStatistic

# The number of columns that are sampled to estimate whether significant terms are common.
_PILOT_COLUMNS = 16


class ClassicalStatistic(TestStatistic):
    """F = (ΔRSS / df_num) / (RSS / df_resid), where ΔRSS = (xᵀr)² / ‖x⊥‖² for one column."""

    is_classical = True

    def __init__(self, problem: Problem, model: Factorization, settings: ScreenSettings) -> None:
        super().__init__(problem, model, settings)
        X, terms, rank = problem.X, problem.terms, model.rank
        check_term_width(terms.max_width)
        vector_count = rank + len(model.residuals)
        is_fused = vector_count <= get_block_sizes().max_fused_vectors or X.cost.is_remote
        V = np.concatenate((model.basis, model.residuals)) if is_fused else model.basis
        self.moments = X.backend.compute_moments(
            V if len(V) else model.residuals[:1], self._should_compute_higher_moments()
        )
        products, squares, shifts, _ = self.moments
        constant_products = products[0] if rank else np.zeros(X.column_count)
        # The tolerances overwrite `self.moments.shifts`.
        tolerances = compute_tolerances(
            problem.row_set, squares, constant_products, shifts, X.epsilon
        )
        self.candidates = CandidateSums(X, terms, squares, tolerances)
        self.candidates.project_out(products[:rank])
        if len(problem.covariates):
            self.candidates.sums.aliased[terms.get_columns(problem.covariates)] = True
        self._residual_products = (
            np.ascontiguousarray(products[rank:]) if is_fused else self._multiply_residuals()
        )

    def _multiply_residuals(self) -> Floats:
        """Return xᵀr (responses, columns) by matrix products, for too many responses to fuse."""
        X, residuals = self.problem.X, self.model.residuals
        products = np.empty((len(residuals), X.column_count))

        def multiply_block(block: slice) -> None:
            columns = np.arange(block.start, block.stop)
            scales = np.ones(len(columns))
            products[:, block] = X.backend.multiply_columns(residuals, columns, scales).T

        width = get_product_width(self.problem, len(residuals))
        X.scheduler.map_blocks(multiply_block, split_range(X.column_count, width))
        return products

    def compute_scores(self) -> Scores:
        """Return the scores from sums. A term with parents always requires a recheck."""
        scores = self.candidates.score_terms(self._residual_products, self.model)
        if self.problem.terms.parents:
            scores.needs_recheck[list(self.problem.terms.parents)] = True
            scores.needs_recheck[self.problem.covariates] = False
        return scores

    def score_tests(self) -> tuple[TestBatch, Ints]:
        terms, sums = self.problem.terms, self.candidates.sums
        scores = self._scores = self.compute_scores()
        self._is_constant = sums.squared_norms == 0
        self._added_ranks = scores.df
        if not terms.all_single_column:
            self._is_constant = np.logical_and.reduceat(self._is_constant, terms.starts[:-1])
            self._added_ranks = np.add.reduceat(~sums.aliased, terms.starts[:-1], dtype=np.int64)
        elif terms.parents:
            self._added_ranks = scores.df.copy()
        has_flags = np.count_nonzero(scores.needs_recheck)
        return self._build_tests(), scores.needs_recheck.nonzero()[0] if has_flags else NO_INDICES

    def recheck_tests(self, tests: TestBatch, indices: Ints) -> TestBatch:
        projections = self.candidates.recheck_terms(self._scores, indices, self._project_terms)
        for batch, candidate_tests in projections:
            self._added_ranks[batch] = candidate_tests.rank - self.model.rank
        return self._build_tests()

    def _build_tests(self) -> TestBatch:
        terms, row_set, scores = self.problem.terms, self.problem.row_set, self._scores
        df_num: Any = scores.df
        added_ranks: Any = self._added_ranks
        if not terms.all_single_column:
            tested_widths = terms.widths - terms.get_adjustment_counts(np.arange(terms.count))
            scores.residual_squared_norms[tested_widths > 1] = np.nan
        # `added_ranks` is `df_num` only if every term has one column and no parents.
        elif added_ranks is df_num and np.count_nonzero(df_num) == len(df_num):
            df_num = added_ranks = 1  # Scalars avoid array arithmetic on the degrees of freedom.
        return TestBatch(
            scores.effect,
            scores.rss,
            df_num,
            row_set.df_total - self.model.rank - added_ranks,
            row_set.n_obs,
            scores.residual_squared_norms,
            scores.relative_errors,
            self._is_constant,
        )

    def _project_terms(self, batch: Ints) -> CandidateTests:
        """Test the terms `batch` by explicit projection, and record which are constant."""
        row_set = self.problem.row_set
        vectors, tolerances, starts, tested_starts = gather_terms(self.problem, batch)
        tests = self.model.test_candidates(vectors, tolerances, starts, tested_starts)
        if row_set.is_centred and not tests.df.all():
            vectors -= np.outer(vectors @ row_set.unit_constant, row_set.unit_constant)
        is_constant = np.vecdot(vectors, vectors) <= tolerances**2
        self._is_constant[batch] = np.logical_and.reduceat(is_constant, starts[:-1])
        return tests

    def compute_limits(self, pairs: PairTests) -> Floats:
        """Skip the terms whose higher moments prove that the F distribution is accurate."""
        if not len(self.moments.higher_powers):
            return super().compute_limits(pairs)
        terms, row_set = self.problem.terms, self.problem.row_set
        term_moments = self._bound_residual_moments(terms.starts[pairs.term])
        residual_moments = normalize_vectors(self.model.residuals.copy(), row_set)[pairs.response]
        is_normal = is_nearly_normal(
            term_moments, residual_moments, pairs.tests.partial_r2, row_set
        )
        is_normal &= self.variances.ratios[pairs.response] == 1
        needs_limit = ~(is_normal & terms.is_simple[pairs.term])
        limits = np.full(len(needs_limit), np.inf)
        if needs_limit.any():
            limits[needs_limit] = super().compute_limits(pairs.select_pairs(needs_limit))
        return limits

    def _should_compute_higher_moments(self) -> bool:
        """Return whether to compute higher moments, which adds ≥ 20% but avoids a second pass."""
        problem, model, X, row_set = self.problem, self.model, self.problem.X, self.problem.row_set
        if (
            self.settings.calibration_threshold == -inf
            or row_set.n_obs < get_block_sizes().min_rows_for_higher_moments
            or not self.settings.error_model.is_exchangeable(row_set)
            or problem.transform
            or problem.terms.adjustment_counts is not None
            or not problem.terms.count
        ):
            return False
        if X.cost.is_remote or not X.cost.shares_reads or X.column_count < 512 * _PILOT_COLUMNS:
            return True
        columns = np.arange(_PILOT_COLUMNS) * (X.column_count // _PILOT_COLUMNS)
        pilot = X.read_whitened_columns(columns)
        residual_squares = np.vecdot(pilot, pilot) - np.square(pilot @ model.basis.T).sum(axis=1)
        partial_r2 = (pilot @ model.residuals[0] / model.norms[0]) ** 2 / residual_squares
        return bool((row_set.n_obs * partial_r2 > 10).any())

    def _bound_residual_moments(self, columns: Ints) -> Floats:
        """Return upper bounds (columns, 2) on the absolute skewness and excess kurtosis of x⊥.

        A centred column is x⊥ + f, where f lies in the span of the covariates. Hölder's and
        Minkowski's inequalities bound the difference between the moments of x⊥ and of the column,
        which is small for small f. The bound is NaN where the sums have cancellation error.
        """
        row_set, model = self.problem.row_set, self.model
        n, first_covariate = row_set.n_obs, int(row_set.is_centred)
        products, squares, _, higher_powers = self.moments
        sums = products[0, columns] * row_set.constant_norm * row_set.is_centred
        power_sums = [n, sums, squares[columns], *higher_powers[:, columns]]
        variance = self.candidates.sums.residual_squared_norms[columns] / n
        third_moment = shift_power_sum(power_sums[:4], -sums / n) / (
            n * variance * np.sqrt(variance)
        )
        fourth_moment = shift_power_sum(power_sums, -sums / n) / (n * variance**2)
        # The 2-norm of f and a bound on the 4-norm of x⊥, in standard deviations of x⊥.
        fitted_norm = np.linalg.norm(products[first_covariate : model.rank, columns], axis=0)
        fitted_norm /= np.sqrt(n * variance)
        leverage = np.square(model.basis[first_covariate:]).sum(axis=0) / row_set.counts
        norm_bound = np.sqrt(np.sqrt(fourth_moment))
        norm_bound += fitted_norm * (n * leverage**2 @ row_set.counts) ** 0.25
        skewness = abs(third_moment) + 3 * norm_bound**2 * fitted_norm
        kurtosis = abs(fourth_moment - 3) + (norm_bound**2) ** 2 - fourth_moment
        skewness[~((squares[columns] < 1e3 * n * variance) & (variance > 1e-60))] = np.nan
        return np.column_stack((skewness, kurtosis))


def recheck_pairs(
    problem: Problem, model: Factorization, terms: Ints, responses: Ints
) -> PairTests:
    """Test the pairs of `terms` (ascending) and `responses` by explicit projection."""
    batch, indices = np.unique(terms, return_inverse=True)
    pair_starts = indices.searchsorted(np.arange(len(batch) + 1))
    candidate_tests = model.test_candidates(*gather_terms(problem, batch), (pair_starts, responses))
    is_single = problem.terms.widths[batch] == problem.terms.get_adjustment_counts(batch) + 1
    tests = TestBatch(
        candidate_tests.effect,
        candidate_tests.rss,
        candidate_tests.df[indices],
        problem.row_set.df_total - candidate_tests.rank[indices],
        problem.row_set.n_obs,
        np.where(is_single, candidate_tests.residual_norm**2, np.nan)[indices],
        candidate_tests.relative_error[indices],
        False,
    )
    return PairTests(terms, responses, tests.select_tests())
