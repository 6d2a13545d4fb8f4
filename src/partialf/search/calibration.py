"""Calibration of a search's moves. The model stores only coordinates, so this module reads rows."""

from collections.abc import Iterator
from math import exp

import numpy as np
from scipy import special

from partialf.arrays import Flags, Floats, Ints, to_index_array
from partialf.inference import distribution
from partialf.inference.calibration import (
    CalibrationRequests,
    ProjectionBasis,
    is_nearly_normal,
    normalize_vectors,
)
from partialf.inference.error_model import ErrorModel
from partialf.kernels.rules import Move, Rule
from partialf.kernels.scores import Scores
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem
from partialf.runtime.pool import split_range
from partialf.search.model_vectors import ModelVectors

_MAX_BATCH_ELEMENTS = 2**22


class Calibrator:
    """Computes upper limits on the F statistics of moves, caching the `vectors` of `model`."""

    def __init__(self, problem: Problem, model: Model, error_model: ErrorModel) -> None:
        self.vectors = ModelVectors(problem, model)
        self._error_model = error_model
        self._row_set = problem.row_set
        self._model = model
        self._tested_columns: list[int] | None = None
        self._variance_ratios: Floats = np.empty(0)

    def _estimate_model_ratios(self, basis: ProjectionBasis, residuals: Floats) -> Floats:
        """Return the variance ratios of `residuals` (1, rows) on the current model's `basis`.

        The result is cached, since all additions and drops of one step require the same test.
        """
        columns = self.vectors.basis_columns.tolist()
        if columns != self._tested_columns:
            self._tested_columns = columns
            estimate = self._error_model.estimate_variances(self._row_set, basis, residuals)
            self._variance_ratios = estimate.ratios
        return self._variance_ratios

    def calibrate_moves(
        self, move: Move, tests: Scores, is_pending: Flags, rule: Rule, out: Floats
    ) -> None:
        """Write F limits to `out` (terms,), from `move` until a move qualifies under `rule`.

        Further moves are taken from the `is_pending` terms, in the order of their `tests`.
        """
        threshold = exp(rule.entry_threshold if move.is_addition else rule.removal_threshold)
        iter_limits = self.iter_addition_limits if move.is_addition else self.iter_drop_limits

        def is_qualified(move: Move, max_f_statistic: float) -> bool:
            is_significant = compute_move_pvalue(move, max_f_statistic) <= threshold
            return is_significant == move.is_addition

        if move.is_addition or is_qualified(move, np.inf):
            out[move.term] = next(iter_limits([move]))
            if is_qualified(move, out[move.term]):
                return
        pending_terms = (is_pending & np.isnan(out)).nonzero()[0]
        alternatives = _rank_moves(move, tests, pending_terms, threshold, rule)
        for alternative_move, limit in zip(alternatives, iter_limits(alternatives), strict=True):
            out[alternative_move.term] = limit
            if is_qualified(alternative_move, limit):
                return

    def iter_addition_limits(self, moves: list[Move]) -> Iterator[float]:
        """Yield the F limit of each addition in `moves`, computed lazily in growing batches."""
        basis = self.vectors.update_basis()
        max_batch_size = self.vectors.problem.X.scheduler.get_batch_width(2 * self._row_set.size)
        start = 0
        while start < len(moves):
            if (
                self.vectors.problem.terms.parents
                or not self.vectors.problem.terms.all_single_column
            ):
                batch_size = 1
            elif self.vectors.problem.X.cost.is_remote:
                batch_size = max_batch_size
            else:
                batch_size = min(8 + 2 * start, max_batch_size)
            yield from self._compute_limits(basis, moves[start : start + batch_size])
            start += batch_size

    def iter_drop_limits(self, moves: list[Move]) -> Iterator[float]:
        """Yield the F limit of each drop in `moves`, computed lazily."""
        basis = self.vectors.update_basis()
        inverse = basis.inverse
        assert inverse is not None
        for batch in split_range(len(moves), _MAX_BATCH_ELEMENTS // self._row_set.size):
            normal_flags = self._mark_normal_drops(basis, moves[batch])
            for move, is_normal in zip(moves[batch], normal_flags, strict=True):
                if is_normal:
                    yield np.inf
                    continue
                complement = self.vectors.compute_term_complement(basis, move.term, move.df_num)
                rotation = np.linalg.qr(complement, "complete")[0][:, complement.shape[1] :]
                reduced_basis = basis._replace(inverse=rotation.T @ inverse)
                yield from self._compute_limits(reduced_basis, [move])

    def _compute_limits(self, basis: ProjectionBasis, moves: list[Move]) -> list[float]:
        """Return the F limits of adding `moves` to `basis`. All or none must be interactions."""
        terms = to_index_array(move.term for move in moves)
        rss_change, df_num, test_df = np.array(
            [(move.rss_change, move.df_num, move.df_resid) for move in moves]
        ).T
        # Calibration starts from the classical test, whereas `moves` may hold robust tests.
        null_rss = np.full(len(moves), self._model.rss)
        df_resid = np.full(len(moves), float(self._row_set.df_total - self._model.rank))
        if moves[0].is_addition:
            df_resid -= df_num
        else:
            null_rss += rss_change
        term_vectors = self.vectors.read_centred_columns(
            self.vectors.problem.terms.get_columns(terms)
        )
        vectors = np.concatenate((self.vectors.response, term_vectors))
        normalize_vectors(vectors, self._row_set)
        basis.project_out(vectors)
        partial_r2 = np.minimum(rss_change / null_rss, 1.0)
        responses = np.zeros(len(moves), np.int64)
        requests = CalibrationRequests(
            np.arange(len(moves)), responses, partial_r2, df_num.astype(int), df_resid
        )
        term_residuals = vectors[1:], self.vectors.problem.terms.get_bounds(terms)
        is_interaction = moves[0].term in self.vectors.problem.terms.parents
        ratios = None
        if moves[0].is_addition and not is_interaction:
            ratios = self._estimate_model_ratios(basis, vectors[:1])
        limits = self._error_model.calibrate_tests(
            self._row_set, basis, vectors[:1], term_residuals, requests, is_interaction, ratios
        )
        if self._error_model.sandwich and self._error_model.sandwich.clusters is not None:
            limits = distribution.convert_residual_df(limits, df_num, df_resid, test_df)
        return list(limits.tolist())

    def _mark_normal_drops(self, basis: ProjectionBasis, drop_moves: list[Move]) -> Flags:
        """Return which `drop_moves` are of single columns whose moments need no calibration."""
        terms = to_index_array(move.term for move in drop_moves)
        row_set = self._row_set
        if not self._error_model.is_exchangeable(row_set) or len(self._model.aliased_columns):
            return np.zeros(len(terms), np.bool_)
        model_residual = basis.project_out(self.vectors.response.copy())
        if self._estimate_model_ratios(basis, model_residual).item() > 1:
            return np.zeros(len(terms), np.bool_)
        unit_vectors = self.vectors.problem.terms.starts[terms, None] == self.vectors.basis_columns
        directions = basis.compute_coefficients(unit_vectors.astype(np.float64)) @ basis.columns
        term_moments = normalize_vectors(directions, row_set)
        residuals = directions * (directions @ self.vectors.response.T)
        residuals += model_residual
        residual_moments = normalize_vectors(residuals, row_set)
        partial_r2 = np.array(
            [move.rss_change / (move.rss_change + move.rss) for move in drop_moves]
        )
        is_normal = is_nearly_normal(term_moments, residual_moments, partial_r2, row_set)
        return is_normal & self.vectors.problem.terms.is_simple[terms]


def compute_move_pvalue(move: Move, max_f_statistic: float = np.inf) -> float:
    """Return the p-value of the F statistic of `move`, capped at `max_f_statistic`."""
    f = move.rss_change / move.rss * move.df_resid / move.df_num if move.rss else np.inf
    return float(special.fdtrc(move.df_num, move.df_resid, min(f, max_f_statistic)))


def _rank_moves(
    reference: Move, tests: Scores, terms: Ints, threshold: float, rule: Rule
) -> list[Move]:
    """Return the moves of `terms` in the direction of `reference`, in order of preference.

    Drops are sorted by descending p. Additions have p ≤ `threshold`, and are sorted by ascending p.
    """
    is_addition = reference.is_addition
    df_num = tests.df[terms]
    rss_change = tests.effect[0, terms] ** 2
    rss = tests.rss[0, terms]
    df_resid = np.full(len(terms), reference.df_resid)
    if is_addition and not rule.cluster_df:
        df_resid = df_resid + (reference.df_num - df_num)
    f = distribution.compute_f_statistic(np.sqrt(rss_change), df_num, rss, df_resid)
    log_pvalues = distribution.compute_log_pvalue(f, df_num, df_resid)
    order = np.argsort(log_pvalues if is_addition else -log_pvalues, kind="stable")
    order = order[log_pvalues[order] <= (np.log(threshold) if is_addition else 0)]
    fields = (field[order].tolist() for field in (terms, df_num, df_resid, rss_change, rss))
    return [
        Move(is_addition, *row, reference.model_size)  # type: ignore[call-arg]
        for row in zip(*fields, strict=True)
    ]
