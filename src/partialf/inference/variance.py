"""The test for unequal error variances, whose result selects the calibration method.

The F-test of a term is invalid if the error variance is correlated with the square of the term's
residual. The variance and the squared residual are correlated if both depend on a column of the
model, or on a scale that multiplies entire rows. One test per response checks these two causes,
since a test per term would have too little power.
"""

import threading
from copy import copy
from functools import cached_property
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy import linalg

from partialf.arrays import Flags, Floats, Ints
from partialf.inference.calibration import MAX_INDICATOR_ELEMENTS, ProjectionBasis
from partialf.inference.observed_calibration import ObservedVectors
from partialf.kernels.observed_rows import score_observed_variances
from partialf.kernels.variance import (
    LEVERAGE,
    MAX_SAMPLE_COLUMNS,
    MAX_Z_SQUARED,
    MIN_RESIDUAL_DF,
    MIN_ROW_SCALE_EFFECT,
    MODEL,
    NULL_REJECTION_RATE,
    ROW_SCALE,
    compute_variance_ratios,
    score_variance_tests,
    standardize_columns,
)
from partialf.linalg.problem import Problem, find_wide_terms
from partialf.runtime.sizes import BlockSizes
from partialf.sources.rows import RowSet

UNEQUAL_VARIANCES_NOTE = "The error variances are unequal; the calibrated p is adjusted for them."

_MAX_SMALL_DESIGN_COLUMNS = BlockSizes().max_small_design_columns
_MIN_POOLED_RESPONSES = 8
_POOLED_Z = 3.0
# Under weights that are not precisions, the variances are unequal even if no test rejects.
_MIN_WEIGHT_INFLATION = 1.25

# A lock per sample would prevent pickling the results that store a sample.
_counter_lock = threading.Lock()


class VarianceEstimate(NamedTuple):
    """The heteroscedasticity of each response. Both fields are 1 if the variances are equal."""

    ratios: Floats
    """The ratio of the maximum to the mean error variance, or infinity if it is unknown."""
    inflation: Floats
    """The factor by which the F of a typical term is inflated."""

    @classmethod
    def create_constant(cls, response_count: int, ratio: float) -> VarianceEstimate:
        """Return the estimate with the same `ratio`, and no inflation, for every response."""
        return cls(np.full(response_count, ratio), np.ones(response_count))


class _Scores(NamedTuple):
    """The outputs of `score_variance_tests`."""

    z_scores: Floats
    max_ratios: Floats
    row_scale_effects: Floats

    @classmethod
    def allocate_arrays(cls, test_count: int) -> _Scores:
        return cls(np.empty((test_count, 3)), np.empty((test_count, 3)), np.empty(test_count))


def _compute_row_scales(residuals: Floats, weighted_residuals: Floats, columns: Floats) -> Floats:
    """Return the sum (responses, rows) of the squared `columns` uncorrelated with each response."""
    max_squares = MAX_Z_SQUARED * np.vecdot(residuals, residuals)[:, None]
    is_included = np.square(weighted_residuals.dot(columns.T)) <= max_squares
    return np.asarray(is_included.dot(np.square(columns)))


def _score_tests(
    row_set: RowSet, rows: Ints | slice, basis: Floats, residuals: Floats, columns: Floats
) -> _Scores:
    """Run `score_variance_tests` on vectors that are already restricted to `rows`."""
    weights = row_set.precision_weights
    precisions = weights[rows] if weights is not None and row_set.has_unequal_weights else ()
    counts = np.array(row_set.counts[rows])
    weighted_residuals = residuals if row_set.frequencies is None else residuals * np.sqrt(counts)
    scores = _Scores.allocate_arrays(len(residuals))
    score_variance_tests(
        basis.copy(),
        np.ascontiguousarray(residuals),
        _compute_row_scales(residuals, weighted_residuals, columns),
        (counts, np.array(precisions, np.float64)),
        *scores,
    )
    return scores


def _sample_evenly_spaced_indices(count: int, max_count: int) -> Ints:
    """Return up to `max_count` evenly spaced indices below `count`."""
    sample_size = min(count, max_count)
    return np.arange(sample_size) * count // max(sample_size, 1)


class _CallSample:
    """A sample of the rows and columns of a call's `problem`, which is read on first use.

    All subproblems share the sample, so that a test does not depend on how a call is divided into
    blocks.
    """

    def __init__(self, problem: Problem, has_classes: bool) -> None:
        self.problem = problem
        self.has_classes = has_classes
        self.test_count = 0
        self.rejection_count = 0
        # A few columns against several responses may be screened by one pass over the responses,
        # which tests only the significant responses. The result must not depend on the orientation.
        self.allows_inflation = (
            len(problem.y) == 1 or problem.X.column_count > _MAX_SMALL_DESIGN_COLUMNS
        )
        if problem.X.cost.is_remote:
            problem.X.backend.prefetch_columns(self._select_columns())

    @cached_property
    def rows(self) -> Ints | slice:
        """The sampled rows, which a lazy table stores during its first pass."""
        return self.problem.row_set.sample_rows

    def _select_columns(self) -> Ints:
        """Return the sampled column indices of X, which are empty if `has_classes`."""
        terms = self.problem.terms
        return terms.starts[
            _sample_evenly_spaced_indices(
                terms.count, 0 if self.has_classes else MAX_SAMPLE_COLUMNS
            )
        ]

    def _read_columns(self, columns: Ints) -> Floats:
        return np.ascontiguousarray(self.problem.X.source.read_columns(self.rows, columns))

    @cached_property
    def columns(self) -> Floats:
        """Standardised candidates (columns, `rows`), whose mean square is the scale of a row."""
        columns = self._read_columns(self._select_columns())
        standardize_columns(columns, np.array(self.problem.row_set.counts[self.rows]))
        return columns

    @cached_property
    def has_pooled_evidence(self) -> bool:
        """Whether a sample of the responses jointly shows unequal variances.

        The test of one response can fail to detect a dependence that causes false positives over
        many responses.
        """
        problem, rows = self.problem, self.rows
        if len(problem.y) < _MIN_POOLED_RESPONSES:
            return False
        row_set = problem.row_set
        covariates = np.setdiff1d(problem.covariates, find_wide_terms(problem.terms))
        model = self._read_columns(problem.terms.get_columns(covariates))
        y = problem.y[_sample_evenly_spaced_indices(len(problem.y), MAX_SAMPLE_COLUMNS)][:, rows]
        vectors = np.ascontiguousarray(np.vstack((model, y)))
        standardize_columns(vectors, np.array(row_set.counts[rows]))
        sqrt_weights = row_set.sqrt_weights[rows]
        vectors = np.nan_to_num(vectors * sqrt_weights, posinf=0.0, neginf=0.0)
        basis = linalg.orth(np.vstack((sqrt_weights, vectors[: len(model)])).T).T
        residuals = vectors[len(model) :]
        residuals = residuals[residuals.any(axis=1)]
        if len(residuals) < _MIN_POOLED_RESPONSES:
            return False
        residuals -= residuals @ basis.T @ basis
        # Correlated responses have correlated scores, which increases the variance of their sum.
        correlations = np.corrcoef(np.sqrt(np.abs(residuals)))
        scores = _score_tests(row_set, rows, basis, residuals, self.columns)
        pooled_z_scores = scores.z_scores.sum(axis=0) / np.sqrt(
            max(correlations.sum(), len(residuals))
        )
        has_row_scale = (
            pooled_z_scores[ROW_SCALE] > _POOLED_Z
            and scores.row_scale_effects.mean() > MIN_ROW_SCALE_EFFECT
        )
        return bool(
            max(pooled_z_scores[MODEL], abs(pooled_z_scores[LEVERAGE])) > _POOLED_Z or has_row_scale
        )


class VarianceTest:
    """The test for unequal variances on the rows of a call's `problem`, or on a row subset."""

    def __init__(self, problem: Problem, has_classes: bool) -> None:
        self._sample = _CallSample(problem, has_classes)
        self._call_rows: Ints | None = None

    @property
    def has_rejected(self) -> bool:
        """Whether any test rejected or, with several responses, more than expected by chance."""
        sample = self._sample
        expected_count = (
            NULL_REJECTION_RATE * sample.test_count if len(sample.problem.y) > 1 else 0.0
        )
        return sample.rejection_count > expected_count + 4 * sqrt(expected_count)

    def select_rows(self, rows: Ints) -> VarianceTest:
        """Return the test for the subset `rows`, which may repeat."""
        result = copy(self)
        result._call_rows = rows if self._call_rows is None else self._call_rows[rows]
        return result

    def select_sample(self) -> tuple[Ints | slice, Floats]:
        """Return this test's sampled row indices, and the sampled columns restricted to them."""
        sample, call_rows = self._sample, self._call_rows
        if call_rows is None:
            return sample.rows, sample.columns
        if isinstance(sample.rows, slice):
            return sample.rows, sample.columns[:, call_rows]
        rows = np.flatnonzero(np.isin(call_rows, sample.rows))
        return rows, sample.columns[:, sample.rows.searchsorted(call_rows[rows])]

    def record_tests(self, test_count: int, rejection_count: int) -> None:
        """Add to the counts on which `has_rejected` depends. This method is thread-safe."""
        with _counter_lock:
            self._sample.test_count += test_count
            self._sample.rejection_count += rejection_count

    def _estimate_ratios(self, scores: _Scores) -> tuple[Floats, Flags]:
        """Return the variance ratio of each test of `scores`, and the rejection mask."""
        test_count = len(scores.z_scores)
        ratios, is_rejected = np.empty(test_count), np.empty(test_count, np.bool_)
        rejection_count = compute_variance_ratios(
            *scores, self._sample.has_pooled_evidence, ratios, is_rejected
        )
        self.record_tests(test_count, rejection_count)
        return ratios, is_rejected

    def estimate_observed_ratios(self, observed: ObservedVectors) -> Floats:
        """Return the `VarianceEstimate.ratios` of each test of `observed`, on its observed rows."""
        rows, columns = self.select_sample()
        vectors = np.ascontiguousarray(observed.vectors[..., rows])
        is_observed = np.ascontiguousarray(observed.is_observed[:, rows])
        rank = vectors.shape[1] - 2
        row_scales = _compute_row_scales(vectors[:, rank], vectors[:, rank], columns)
        scores = _Scores.allocate_arrays(len(vectors))
        score_observed_variances(vectors, is_observed, row_scales, *scores)
        has_df = np.count_nonzero(observed.is_observed, axis=1) - rank >= MIN_RESIDUAL_DF
        ratios = np.ones(len(vectors))
        ratios[has_df] = self._estimate_ratios(_Scores._make(field[has_df] for field in scores))[0]
        return ratios

    def estimate_variances(
        self, row_set: RowSet, basis: ProjectionBasis, residuals: Floats, needs_inflation: bool
    ) -> VarianceEstimate:
        """Test each of `residuals` (responses, rows), which are whitened residuals on `basis`."""
        if row_set.df_total - basis.rank < MIN_RESIDUAL_DF:
            return VarianceEstimate.create_constant(len(residuals), 1.0)
        basis = basis.expand_factors(MAX_INDICATOR_ELEMENTS)
        rows, columns = self.select_sample()
        sampled_columns = basis.columns if isinstance(rows, slice) else basis.columns.take(rows, 1)
        vectors = ProjectionBasis(sampled_columns, basis.inverse).basis
        residuals = residuals[:, rows]
        ratios, is_rejected = self._estimate_ratios(
            _score_tests(row_set, rows, vectors, residuals, columns)
        )
        estimate = VarianceEstimate(ratios, np.ones(len(residuals)))
        needs_inflation &= self._sample.allows_inflation
        if not (needs_inflation and (row_set.has_unequal_weights or np.count_nonzero(is_rejected))):
            return estimate
        responses = np.flatnonzero(is_rejected | row_set.has_unequal_weights)
        inflation = _estimate_inflation(row_set, rows, vectors, residuals[responses], columns)
        is_inflated = is_rejected[responses] | (inflation > _MIN_WEIGHT_INFLATION)
        estimate.inflation[responses[is_inflated]] = inflation[is_inflated]
        return estimate


def _estimate_inflation(
    row_set: RowSet, rows: Ints | slice, basis: Floats, residuals: Floats, columns: Floats
) -> Floats:
    """Return each response's robust/classical variance ratio: its upper quartile over `columns`."""
    counts = row_set.counts[rows]
    directions = columns * row_set.sqrt_weights[rows]
    initial_squares = np.vecdot(directions, directions)
    if len(basis):
        directions -= np.linalg.lstsq(basis @ basis.T, basis @ directions.T, 1e-10)[0].T @ basis
    squares = np.square(directions)
    squares = squares[squares.sum(axis=1) > 1e-8 * initial_squares]
    if not len(squares):
        return np.ones(len(residuals))
    residual_squares = np.square(residuals)
    robust_variances = residual_squares / counts @ squares.T / squares.sum(axis=1)
    classical_variances = residual_squares.sum(axis=1) / counts.sum() + 1e-300
    upper_quartiles = np.sort(robust_variances)[:, 3 * len(squares) // 4]
    return np.fmax(upper_quartiles / classical_variances, 1.0)
