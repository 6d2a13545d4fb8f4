"""Tests of candidates with missing values, each on its complete rows."""

from collections.abc import Iterator

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.kernels.pairwise import score_observed_terms
from partialf.linalg.factorization import Factorization
from partialf.linalg.model import allocate_scores
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.screening.calibration import calibrate_observed_pairs
from partialf.screening.statistics.base import ComputeTests, ScreenSettings, TestStatistic

# The columns of a batch share the lookup tables that the back end of packed genotypes builds.
_MIN_BATCH_WIDTH = 1024


def group_missing_patterns(y: Floats) -> list[tuple[list[int], Ints]]:
    """Return each group of responses with the same missing rows, and its observed rows, if any."""
    responses_by_pattern: dict[bytes, list[int]] = {}
    for response, is_missing in enumerate(np.isnan(y)):
        responses_by_pattern.setdefault(is_missing.tobytes(), []).append(response)
    groups = (
        (responses, np.flatnonzero(~np.isnan(y[responses[0]])))
        for responses in responses_by_pattern.values()
    )
    return [(responses, rows) for responses, rows in groups if len(rows)]


def iter_complete_problems(problem: Problem) -> Iterator[tuple[list[int], Ints, Problem]]:
    """Yield each item of `group_missing_patterns`, with `problem` restricted to that item."""
    for responses, rows in group_missing_patterns(problem.y):
        row_set = problem.row_set.select_rows(rows)
        yield responses, rows, problem.select_responses(responses).select_rows(rows, row_set)


class PairwiseStatistic(TestStatistic):
    """Downdates the classical sums for each term's missing rows. The responses are complete.

    A recheck evaluates `settings.statistic` on a copy of the term's complete rows.
    """

    def __init__(
        self,
        problem: Problem,
        model: Factorization,
        settings: ScreenSettings,
        compute_tests: ComputeTests,
    ) -> None:
        super().__init__(problem, model, settings)
        self._compute_tests = compute_tests
        self._needs_recheck = np.ones(problem.terms.count, np.bool_)
        self._covariates = problem.X.read_columns(problem.terms.get_columns(problem.covariates))

    def score_tests(self) -> tuple[TestBatch, Ints]:
        X, terms, row_set, model = (
            self.problem.X,
            self.problem.terms,
            self.problem.row_set,
            self.model,
        )
        tests = TestBatch.create_empty(len(model.residuals), terms.count).cast_counts(row_set.n_obs)
        if not self.settings.statistic.is_classical:
            return tests, self.problem.candidates
        V = np.concatenate((model.basis, model.residuals))
        row_data = np.ascontiguousarray(V.T), row_set.counts
        needs_recheck = self._needs_recheck

        def score_batch(batch: Ints) -> None:
            columns, bounds = terms.get_columns(batch), terms.get_bounds(batch)
            adjustment_counts = terms.get_adjustment_counts(batch)
            moments = X.select_columns(columns).backend.compute_observed_moments(bounds, V)
            norms = np.sqrt(moments.squares) + np.abs(moments.shift) * row_set.constant_norm
            layout = bounds, adjustment_counts, X.get_epsilon(columns) * norms
            scores = allocate_scores(len(model.residuals), len(batch))
            missing_counts = np.empty(len(batch))
            score_observed_terms(
                moments, layout, row_data, model.rank, model.baseline, scores, missing_counts
            )
            n_obs = row_set.n_obs - missing_counts
            is_single = terms.widths[batch] == adjustment_counts + 1
            batch_tests = TestBatch(
                scores.effect,
                scores.rss,
                scores.df,
                n_obs - model.rank - scores.df - adjustment_counts,
                n_obs,
                np.where(is_single, scores.residual_squared_norms, np.nan),
                scores.relative_errors,
                scores.df == 0,
            )
            tests.assign_tests(np.s_[:, batch], batch_tests)
            needs_recheck[batch] = scores.needs_recheck

        width = max(X.scheduler.get_batch_width(row_set.size // 64 + 64), _MIN_BATCH_WIDTH)
        X.scheduler.map_blocks(score_batch, terms.split_batches(self.problem.candidates, width))
        needs_recheck[list(terms.parents)] = True
        needs_recheck[self.problem.covariates] = False
        return tests, needs_recheck.nonzero()[0]

    def recheck_tests(self, tests: TestBatch, indices: Ints) -> TestBatch:
        def recheck_term(term: int) -> None:
            tests.assign_tests(np.s_[:, term : term + 1], self._test_complete_rows(term, -np.inf))

        self.problem.X.scheduler.map_blocks(recheck_term, indices.tolist())
        return tests

    def compute_limits(self, pairs: PairTests) -> Floats:
        limits = np.empty(len(pairs.term))
        uses_all_rows = pairs.tests.n_obs == self.problem.row_set.n_obs
        uses_all_rows &= self.settings.statistic.is_classical
        limits[uses_all_rows] = super().compute_limits(pairs.select_pairs(uses_all_rows))
        problem, error_model = self.problem, self.settings.error_model
        is_batched = ~uses_all_rows & (problem.terms.is_simple & ~self._needs_recheck)[pairs.term]
        is_batched &= not (problem.row_set.is_weighted or error_model.is_serial)
        if is_batched.any():
            limits[is_batched] = calibrate_observed_pairs(
                problem, self.model, error_model, pairs.select_pairs(is_batched)
            )

        def calibrate_term(term: int) -> None:
            tests = self._test_complete_rows(term, self.settings.calibration_threshold)
            indices = slice(*pairs.term.searchsorted([term, term + 1]))
            limits[indices] = tests.select_tests(pairs.response[indices], 0).max_f_statistic

        terms = np.unique(pairs.term[~(uses_all_rows | is_batched)]).tolist()
        self.problem.X.scheduler.map_blocks(calibrate_term, terms)
        return limits

    def _test_complete_rows(self, term: int, calibration_threshold: float) -> TestBatch:
        """Return the tests (responses, 1) of `term`, on a copy of its complete rows."""
        problem, terms = self.problem, self.problem.terms
        family = to_index_array([*terms.parents.get(term, ()), term])
        family = family[~np.isin(family, problem.covariates)]
        values = problem.X.read_columns(terms.get_columns(family))
        rows = np.flatnonzero(~np.isnan(values).any(axis=0))
        if not len(rows):
            return TestBatch.create_empty(len(problem.y), 1)
        members = np.concatenate((problem.covariates, family))
        X = DesignMatrix.from_copy(
            np.concatenate((self._covariates, values)).take(rows, axis=1),
            problem.row_set.select_rows(rows),
            problem.X.get_epsilon(terms.get_columns(members)),
        )
        y, covariates = problem.y.take(rows, axis=1), np.arange(len(members) - 1)
        subproblem = Problem(X, y, problem.y_epsilon, terms.select_terms(members), covariates)
        settings = self.settings.select_rows(rows)._replace(
            calibration_threshold=calibration_threshold, is_pairwise=False
        )
        return self._compute_tests(subproblem, settings).select_terms(slice(-1, None))
