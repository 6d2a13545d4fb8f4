"""Wald tests of a search's moves under a sandwich covariance. Each equals the test in `ols`."""

from itertools import compress
from math import log
from typing import Any

import numpy as np
from scipy import special

from partialf.arrays import Flags, Floats, Ints, to_index_array
from partialf.inference.calibration import ProjectionBasis
from partialf.inference.distribution import compute_f_statistic
from partialf.inference.error_model import ErrorModel
from partialf.inference.sandwich import LeverageError, Sandwich
from partialf.kernels.rules import Move
from partialf.kernels.sandwich import MIN_LEVERAGE_COMPLEMENT, compute_wald_statistics
from partialf.kernels.scores import Scores
from partialf.linalg.absorption import compute_absorbed_leverage
from partialf.linalg.model import Model, allocate_scores
from partialf.linalg.problem import Problem
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.candidates import fit_base_model
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.statistics.sandwich import SandwichStatistic, build_meat_options
from partialf.search.model_vectors import ModelVectors

_MAX_BATCH_ELEMENTS = 2**22
# Above this fraction of the terms, two passes over X cost less than projecting each term.
_MAX_PROJECTED_FRACTION = 0.25
# The relative tolerance within which an effect is tied with the largest effect.
_TIE_TOLERANCE = 1e-5


class RobustTester:
    """Computes the robust F of additions to, and drops from, the current model of `vectors`.

    F is NaN if the covariance of the term is singular, or if the term has more df than the clusters
    provide. Under HC2 and HC3 it is also NaN if a row of the larger model has leverage 1.
    """

    def __init__(self, vectors: ModelVectors, sandwich: Sandwich) -> None:
        self._vectors = vectors
        self._model = vectors.model
        self._sandwich = sandwich
        self._row_set = vectors.problem.row_set
        self._meat_options = build_meat_options(sandwich, self._row_set, np.empty(0))
        self._absorbed_leverage: Floats | float = 0.0
        if sandwich.leverage_power:
            self._absorbed_leverage = compute_absorbed_leverage(vectors.problem)
        self.cluster_df = sandwich.get_df(0)
        """The denominator df of every test, or 0 if each test uses its residual df."""

    def test_moves(self, scores: Scores, terms: Ints, is_addition: bool) -> Floats:
        """Return the robust F of moving each of `terms`, whose classical tests are in `scores`."""
        effect = scores.effect[0, terms]
        rss = scores.rss[0, terms]
        df_num = scores.df[terms]
        df_resid = self._row_set.df_total - self._model.rank - df_num * int(is_addition)
        f = compute_f_statistic(effect, df_num, rss, df_resid)
        # A perfect fit or a zero effect has the same test under any variance.
        needs_test = (rss > 0) & (f > 0)
        if self.cluster_df:
            f[needs_test & (df_num > self.cluster_df)] = np.nan
            needs_test &= df_num <= self.cluster_df
        if needs_test.any():
            compute_f = self._compute_addition_f if is_addition else self._compute_drop_f
            f[needs_test] = compute_f(terms[needs_test], df_num[needs_test])
        return np.asarray(f)

    def replace_scores(self, scores: Scores, terms: Ints, f: Floats, is_addition: bool) -> None:
        """Overwrite `scores`, so that the kernel computes the robust `f` of each of `terms`.

        A term whose `f` is NaN cannot be added, and has a p-value of 1 as a drop.
        """
        df_num = scores.df[terms]
        df_resid = self._row_set.df_total - self._model.rank - df_num * int(is_addition)
        error_squares = scores.effect[0, terms] ** 2 / df_num / f * (self.cluster_df or df_resid)
        scores.rss[0, terms[f > 0]] = error_squares[f > 0]
        if is_addition:
            scores.df[terms[np.isnan(f)]] = 0
        else:
            scores.effect[0, terms[np.isnan(f)]] = 0.0

    def check_leverage(self) -> None:
        """Raise `LeverageError` if the sandwich is undefined for the current model."""
        if self._sandwich.leverage_power and self._model.rss:
            complements = self._compute_leverage_complements(self._vectors.update_basis())
            if complements.min() < MIN_LEVERAGE_COMPLEMENT:
                raise LeverageError(int(self._row_set.indices[complements.argmin()]))

    def _compute_leverage_complements(self, basis: ProjectionBasis) -> Floats:
        """Return 1 − each row's leverage in the model, or an empty array if it is unused."""
        if not self._sandwich.leverage_power:
            return np.empty(0)
        leverage = np.square(basis.basis).sum(axis=0) / self._row_set.counts
        return np.asarray(1 - leverage - self._absorbed_leverage)

    def _convert_to_f(self, wald_statistics: Floats, df_num: Ints, df_resid: Any) -> Floats:
        correction = self._sandwich.compute_correction(self._row_set.n_obs, df_resid)
        return np.asarray(wald_statistics / (df_num * correction))

    def _compute_addition_f(self, terms: Ints, df_num: Ints) -> Floats:
        problem = self._vectors.problem
        min_fused_count = max(
            _MAX_PROJECTED_FRACTION * problem.terms.count, 4 * get_block_sizes().min_simd_columns
        )
        # The fused pass reads tiles of rows, which a row transform does not provide.
        if len(terms) > min_fused_count and not problem.transform:
            return self._screen_all_terms()[terms]
        model = self._model
        X = problem.X
        basis = self._vectors.update_basis()
        residual = basis.project_out(self._vectors.response.copy())
        complements = self._compute_leverage_complements(basis)
        options = self._meat_options._replace(leverage_complements=complements)
        relative_error = model.factorization.rounding_error + 1e-15

        def project_batch(batch: Ints) -> Floats:
            columns = problem.terms.get_columns(batch)
            starts = problem.terms.get_bounds(batch)
            vectors = X.read_whitened_columns(columns)
            norms = np.sqrt(np.vecdot(vectors, vectors))
            tolerances = model.coordinates.tolerances[columns] + relative_error * norms
            basis.project_out(vectors)
            out = np.empty((1, len(batch)))
            compute_wald_statistics(
                vectors, tolerances, starts, starts[:-1], residual, options, out
            )
            return out.ravel()

        width = X.scheduler.get_batch_width(4 * self._row_set.size)
        statistics = X.scheduler.map_blocks(
            project_batch, problem.terms.split_batches(terms, width)
        )
        df_resid = self._row_set.df_total - model.rank - df_num
        return self._convert_to_f(np.concatenate(statistics), df_num, df_resid)

    def _screen_all_terms(self) -> Floats:
        """Return the robust F of every term, with the model's terms as covariates."""
        members = to_index_array(self._model.term_indices)
        problem = self._vectors.problem._replace(covariates=members)
        settings = ScreenSettings(SandwichStatistic, ErrorModel(sandwich=self._sandwich))
        tests = SandwichStatistic(problem, fit_base_model(problem), settings).evaluate_tests()
        return tests.f.ravel()

    def _compute_drop_f(self, terms: Ints, df_num: Ints) -> Floats:
        vectors = self._vectors
        basis = vectors.update_basis()
        assert basis.inverse is not None
        residual = basis.project_out(vectors.response.copy())
        complements = self._compute_leverage_complements(basis)
        options = self._meat_options
        statistics = np.empty((len(terms), 1, 1))
        batch_size = _MAX_BATCH_ELEMENTS // (self._row_set.size * int(df_num.max()))
        for batch in split_range(len(terms), batch_size):
            coordinates = [
                vectors.compute_term_complement(basis, term, df)
                for term, df in zip(terms[batch].tolist(), df_num[batch].tolist(), strict=True)
            ]
            all_directions = np.hstack(coordinates).T @ basis.inverse @ basis.columns
            term_directions = np.split(all_directions, df_num[batch].cumsum()[:-1])
            # The test of a drop is the test of the addition to the model without the term.
            for directions, out in zip(term_directions, statistics[batch], strict=True):
                null_residual = residual + (vectors.response @ directions.T).dot(directions)
                if len(complements):
                    term_leverage = np.square(directions).sum(axis=0) / self._row_set.counts
                    options = options._replace(leverage_complements=complements + term_leverage)
                starts = np.array([0, len(directions)])
                tolerances = np.zeros(len(directions))
                compute_wald_statistics(
                    directions, tolerances, starts, starts[:-1], null_residual, options, out
                )
        df_resid = self._row_set.df_total - self._model.rank
        return self._convert_to_f(statistics.ravel(), df_num, df_resid)


def mark_shortlist(
    scores: Scores, is_eligible: Flags, df_resid: float, log_threshold: float
) -> Flags:
    """Return the eligible additions whose classical ln p may be at most `log_threshold`.

    The best addition of each df is always included. `df_resid` is that of the current model.
    """
    squared_effects = scores.effect[0] ** 2
    # For any df, df_num × F must exceed the squared normal quantile.
    min_chi_square = special.ndtri_exp(log_threshold - log(2)) ** 2
    is_listed = squared_effects * df_resid >= min_chi_square * scores.rss[0]
    for df in np.bincount(scores.df[is_eligible]).nonzero()[0].tolist():
        has_df = is_eligible & (scores.df == df)
        min_square = (1 - _TIE_TOLERANCE) * squared_effects.max(where=has_df, initial=0.0)
        is_listed |= has_df & (squared_effects >= min_square)
    return np.asarray(is_listed & is_eligible)


def convert_to_robust_drops(
    drop_moves: list[Move], problem: Problem, model: Model, error_model: ErrorModel
) -> list[Move]:
    """Return the classical `drop_moves` from `model` with the tests of the error model's sandwich.

    A drop that has no robust test is omitted. Without a sandwich, `drop_moves` is unchanged.
    """
    if not (error_model.sandwich and drop_moves):
        return drop_moves
    if error_model.sandwich.get_df(1) < 1:
        return []
    scores = allocate_scores(1, problem.terms.count)
    terms = to_index_array(move.term for move in drop_moves)
    scores.effect[0, terms] = np.sqrt([move.rss_change for move in drop_moves])
    scores.rss[0, terms] = model.rss
    scores.df[terms] = [move.df_num for move in drop_moves]
    robust_tester = RobustTester(ModelVectors(problem, model), error_model.sandwich)
    f = robust_tester.test_moves(scores, terms, False)
    robust_tester.replace_scores(scores, terms, f, False)
    return [
        move._replace(
            df_resid=robust_tester.cluster_df or move.df_resid, rss=scores.rss.item(move.term)
        )
        for move in compress(drop_moves, ~np.isnan(f))
    ]
