"""Sandwich Wald tests, equal to the tests in a separate fit of each term and the covariates."""

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.inference.calibration import ProjectionBasis
from partialf.inference.distribution import convert_residual_df
from partialf.inference.error_model import ErrorModel
from partialf.inference.sandwich import LeverageError, Sandwich
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.kernels.sandwich import (
    MIN_LEVERAGE_COMPLEMENT,
    MeatOptions,
    accumulate_meat_sums,
    compute_wald_statistics,
)
from partialf.kernels.scores import CANCELLATION_THRESHOLD
from partialf.linalg.absorption import compute_absorbed_leverage
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.options import HC_COVARIANCE_TYPES
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.candidates import gather_terms
from partialf.screening.statistics.base import ScreenSettings, TestStatistic
from partialf.screening.statistics.classical import ClassicalStatistic
from partialf.sources.rows import RowSet


def build_meat_options(
    sandwich: Sandwich, row_set: RowSet, leverage_complements: Floats
) -> MeatOptions:
    """Convert `sandwich` on `row_set` to the `MeatOptions` argument of the kernels.

    `leverage_complements` (rows,) is 1 − the leverage in the model without the tested term.
    """
    row_weights = 1 / row_set.counts if sandwich.kind in HC_COVARIANCE_TYPES else np.empty(0)
    partitions = []
    cluster_weights = np.empty(0)
    for sign, codes in sandwich.compute_signed_clusterings():
        cluster_count = int(codes.max()) + 1
        # In a panel the intersection has one row per cluster, so row weights replace its cluster
        # sums.
        if sign < 0 and cluster_count == row_set.size:
            row_weights = np.full(row_set.size, -1.0)
        else:
            partitions.append(codes + len(cluster_weights))
            cluster_weights = np.append(cluster_weights, np.full(cluster_count, sign))
    return MeatOptions(
        row_weights,
        leverage_complements,
        sandwich.leverage_power,
        np.array(partitions, np.int64).reshape(-1, row_set.size),
        cluster_weights,
        sandwich.lags + 1 if sandwich.kind == "HAC" else 0,
    )


class SandwichStatistic(TestStatistic):
    """The Wald test with a sandwich variance, or NaN for an undefined or singular variance."""

    def __init__(self, problem: Problem, model: Factorization, settings: ScreenSettings) -> None:
        super().__init__(problem, model, settings)
        assert settings.error_model.sandwich
        self._sandwich = settings.error_model.sandwich
        uncalibrated_settings = settings._replace(calibration_threshold=-np.inf)
        self._classical_statistic = ClassicalStatistic(problem, model, uncalibrated_settings)
        self._meat_options = build_meat_options(
            self._sandwich, problem.row_set, self._compute_leverage_complements()
        )
        tests = self._classical_tests = self._classical_statistic.evaluate_tests()
        is_testable = (tests.df_num > 0) & (tests.df_resid > 0)
        self._is_testable = np.broadcast_to(is_testable, problem.terms.count)
        self._wald_statistics = np.full(tests.effect.shape, np.nan)

    @classmethod
    def applies_to(cls, error_model: ErrorModel) -> bool:
        return error_model.sandwich is not None

    def _compute_leverage_complements(self) -> Floats:
        """Return 1 − each row's leverage in the base model, or an empty array if it is unused."""
        if not self._sandwich.leverage_power:
            return np.empty(0)
        row_set = self.problem.row_set
        complements: Floats = 1 - np.square(self.model.basis).sum(axis=0) / row_set.counts
        complements -= compute_absorbed_leverage(self.problem)
        if complements.min() < MIN_LEVERAGE_COMPLEMENT:
            raise LeverageError(row_set.indices[complements.argmin()])
        return complements

    @property
    def _score_sum_count(self) -> int:
        """The number of running sums of scores that `accumulate_meat_sums` stores per test."""
        window_size = self._meat_options.window_size
        return window_size + 1 if window_size else len(self._meat_options.cluster_weights)

    def score_tests(self) -> tuple[TestBatch, Ints]:
        """Score single columns in a second pass, and flag other testable terms for recheck."""
        X, sizes = self.problem.X, get_block_sizes()
        needs_recheck, terms = self._is_testable.copy(), self._find_vectorizable_terms()
        sums_per_term = max(self._score_sum_count, 1) * len(self.model.residuals)
        width = max(X.scheduler.get_batch_width(sums_per_term), sizes.min_simd_columns)

        def score_block(block: slice) -> None:
            batch, classical_tests = terms[block], self._classical_tests
            variances = self._compute_variances(batch)
            self._wald_statistics[:, batch] = classical_tests.effect[:, batch] ** 2 / variances
            # An extreme ratio to the classical variance indicates cancellation or a leverage near
            # 1.
            ratios = variances / (classical_tests.rss[:, batch] / X.row_set.n_obs)
            is_accurate = (ratios > CANCELLATION_THRESHOLD) & (ratios < 1 / CANCELLATION_THRESHOLD)
            needs_recheck[batch] = ~is_accurate.all(axis=0)

        if len(terms):
            self._slopes = self._classical_tests.coef
            blocks = split_range(len(terms), min(2 * sizes.blas_block_length, width))
            X.scheduler.map_blocks(score_block, blocks)
        return self._build_tests(), needs_recheck.nonzero()[0]

    def _find_vectorizable_terms(self) -> Ints:
        """Return the single columns whose sums are accurate, if they fill the SIMD registers."""
        problem, tests, sizes = self.problem, self._classical_tests, get_block_sizes()
        if (
            problem.transform
            or problem.X.cost.is_remote
            or len(tests.rss) > sizes.max_fused_vectors
        ):
            return NO_INDICES
        squares = self._classical_statistic.moments.squares[problem.terms.starts[:-1]]
        is_eligible = problem.terms.is_simple & self._is_testable
        is_eligible &= tests.residual_squared_norm > CANCELLATION_THRESHOLD * squares
        is_eligible &= (tests.rss > CANCELLATION_THRESHOLD * self.model.norms[:, None] ** 2).all(0)
        terms = np.flatnonzero(is_eligible)
        return terms if len(terms) >= sizes.min_simd_columns else NO_INDICES

    def _compute_variances(self, terms: Ints) -> Floats:
        """Return the sandwich variance (responses, terms) of each single column's effect."""
        X, model, options = self.problem.X, self.model, self._meat_options
        columns = self.problem.terms.starts[terms]
        squares = self._classical_tests.residual_squared_norm[terms]
        coordinates = self._classical_statistic.moments.cross_products[: model.rank].take(
            columns, axis=1
        )
        fit = np.ascontiguousarray(model.basis.T), coordinates, model.residuals
        slopes = self._slopes.take(terms, axis=1)
        shifts = X.backend.get_shifts(columns)
        score_sums = np.zeros((len(slopes), self._score_sum_count, len(terms)))
        meat = np.zeros(slopes.shape)
        for rows in split_range(X.row_set.size, get_block_sizes().tile_elements // 2 // len(terms)):
            tile = X.backend.read_whitened_rows(columns, shifts, rows)
            accumulate_meat_sums(tile, rows.start, fit, slopes, squares, options, score_sums, meat)
        if len(options.cluster_weights):
            meat += options.cluster_weights @ np.square(score_sums, out=score_sums)
        return np.asarray(meat / squares)

    def recheck_tests(self, tests: TestBatch, indices: Ints) -> TestBatch:
        X, terms, model = self.problem.X, self.problem.terms, self.model
        basis, sums = ProjectionBasis(model.basis), self._classical_statistic.candidates.sums
        relative_error = model.rounding_error + 1e-15

        def project_batch(batch: Ints) -> None:
            if terms.parents:
                vectors, tolerances, starts, tested_starts = gather_terms(self.problem, batch)
                norms = np.linalg.norm(vectors, axis=1)
            else:
                columns, starts = terms.get_columns(batch), terms.get_bounds(batch)
                vectors = X.read_whitened_columns(columns)
                tolerances, norms = sums.tolerances[columns], np.sqrt(sums.squared_norms[columns])
                tested_starts = starts[:-1] + terms.get_adjustment_counts(batch)
            statistics = np.empty((len(model.residuals), len(batch)))
            compute_wald_statistics(
                basis.project_out(vectors),
                tolerances + relative_error * norms,
                starts,
                tested_starts,
                model.residuals,
                self._meat_options,
                statistics,
            )
            self._wald_statistics[:, batch] = statistics

        width = X.scheduler.get_batch_width(4 * X.row_set.size)
        X.scheduler.map_blocks(project_batch, terms.split_batches(indices, width))
        return self._build_tests()

    def _build_tests(self) -> TestBatch:
        tests, sandwich = self._classical_tests, self._sandwich
        df_resid = sandwich.get_df(tests.df_resid)
        correction = sandwich.compute_correction(self.problem.row_set.n_obs, tests.df_resid)
        variance = tests.effect**2 / self._wald_statistics * correction
        if sandwich.clusters is not None:
            variance[:, np.broadcast_to(tests.df_num > df_resid, len(self._is_testable))] = np.nan
        # A perfect fit or a zero effect has the same test under any variance.
        return tests._replace(
            variance=np.where((tests.rss == 0) | (tests.effect == 0), 0.0, variance),
            df_resid=np.where(self._is_testable, df_resid, tests.df_resid),
        )

    def compute_limits(self, pairs: PairTests) -> Floats:
        """Calibrate the classical tests, and express their limits on the sandwich's df."""
        tests = self._classical_tests.select_tests(pairs.response, pairs.term)
        limits = super().compute_limits(pairs._replace(tests=tests))
        if self._sandwich.clusters is None:
            return limits
        return convert_residual_df(limits, tests.df_num, tests.df_resid, pairs.tests.df_resid)
