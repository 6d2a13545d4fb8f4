"""The error distribution that a call assumes, and the procedures that depend on it."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from math import inf, log
from typing import Any

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference import calibration, splits
from partialf.inference.calibration import CalibrationRequests, ProjectionBasis
from partialf.inference.correlation import AR, Correlation, RandomIntercept, estimate_correlation
from partialf.inference.kinship import Kinship
from partialf.inference.observed_calibration import ObservedVectors, compute_observed_limits
from partialf.inference.sandwich import Sandwich
from partialf.inference.split_units import Dependence
from partialf.inference.splits import TrainTestSplit
from partialf.inference.variance import VarianceEstimate, VarianceTest
from partialf.linalg.problem import Problem
from partialf.matrix.genome import Genome
from partialf.matrix.transformed import RowTransform
from partialf.runtime.pool import report_progress, split_range
from partialf.sources.rows import RowSet

MAX_PERMUTED_ELEMENTS = 2**24
"""The maximum element count (permutations × rows) of one batch of permutations."""


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """The assumptions about the errors, resolved once per call from its options and data.

    Screens and searches use this model for decorrelation, calibration, permutations and row splits,
    and make no other assumptions. The default is the classical model: independent normal errors.
    """

    is_calibrated: bool = False
    """Whether significant tests are calibrated for non-normal errors."""
    is_serial: bool = False
    """Whether the rows are a time series, so calibration accounts for serial correlation."""
    sandwich: Sandwich | None = None
    correlation: AR | RandomIntercept | Kinship | None = None
    groups: Ints | None = None
    """The level of each row under a `RandomIntercept`."""
    periods: Ints | None = None
    """The rank of each row's time among the distinct times. The rows are in time order."""
    variance_test: VarianceTest | None = None
    """The test for unequal variances. If None, the variances are assumed to be equal."""
    genome: Genome | None = None
    """The chromosome of each candidate and the sex of each input row, if X is genotypes."""

    def bind_problem(self, problem: Problem, has_classes: bool = False) -> ErrorModel:
        """Return the model that tests for unequal variances with the columns of `problem`."""
        return replace(self, variance_test=VarianceTest(problem, has_classes))

    @property
    def has_detected_unequal_variances(self) -> bool:
        """Whether the test for unequal variances has rejected during this call."""
        return self.variance_test is not None and self.variance_test.has_rejected

    def select_rows(self, rows: Ints) -> ErrorModel:
        """Return the model for the subset `rows` of the call's rows, after any decorrelation."""
        groups = self.groups
        if groups is not None:
            groups = np.unique(groups[rows], return_inverse=True)[1]
        return replace(
            self,
            sandwich=self.sandwich and self.sandwich.select_rows(rows),
            variance_test=self.variance_test and self.variance_test.select_rows(rows),
            groups=groups,
            periods=None if self.periods is None else self.periods[rows],
        )

    @property
    def is_loco(self) -> bool:
        """Whether each chromosome is tested under the kinship of the other chromosomes."""
        return isinstance(self.correlation, Kinship) and self.correlation._is_loco

    def select_chromosome(self, chromosome: int) -> ErrorModel:
        """Return the model, without a `genome`, for the chromosome at the index `chromosome`."""
        assert self.genome is not None
        correlation = self.correlation
        if isinstance(correlation, Kinship) and correlation._is_loco:
            correlation = correlation._exclude_chromosome(self.genome.chromosome_names[chromosome])
        return replace(self, correlation=correlation, genome=None)

    def decompose_kinship(self, row_set: RowSet) -> ErrorModel:
        """Return the model with its kinship decomposed on `row_set`. This is thread-safe."""
        assert isinstance(self.correlation, Kinship)
        return replace(self, correlation=self.correlation._copy_with_decomposition(row_set))

    def _select_only_chromosome(self) -> ErrorModel:
        """Return the model for the chromosome of all candidates, which a joint model requires.

        Without candidates, as in an empty window, the kinship includes every chromosome.
        """
        assert self.genome is not None
        chromosomes = np.unique(self.genome.chromosomes).tolist()
        if len(chromosomes) > 1:
            raise ParameterError(
                t"With {Option('loco', True)}, a fit, a search or screen_pairs requires all "
                t"candidates on one chromosome; got {len(chromosomes)} chromosomes. Keep the "
                t"kinship and make one call per chromosome, selected with "
                t"{Option('chromosomes')} of filter_variants, or use screen."
            )
        return self.select_chromosome(chromosomes[0]) if chromosomes else self

    def estimate_transform(self, problem: Problem, terms: Ints) -> tuple[RowTransform, Correlation]:
        """Return the whitening transform and the `correlation` estimate under the fit of `terms`.

        `problem` must have one response.
        """
        model = self._select_only_chromosome() if self.is_loco else self
        assert model.correlation is not None
        return estimate_correlation(model.correlation, self.groups, problem, terms)

    def decorrelate_problem(
        self, problem: Problem, terms: Ints, fitted_problem: Problem | None = None
    ) -> tuple[Problem, Correlation | None]:
        """Return `problem` with independent errors, and the estimate of their correlation.

        The correlation is estimated from the fit of `terms` to the single response of
        `fitted_problem`, which defaults to `problem`. Without a correlation model, `problem` is
        returned unchanged.
        """
        if self.correlation is None:
            return problem, None
        transform, estimate = self.estimate_transform(fitted_problem or problem, terms)
        return problem.transform_rows(transform), estimate

    def get_calibration_threshold(self, test_count: int) -> float:
        """Return the ln p at or below which one of `test_count` tests is calibrated."""
        return log(max(0.001, 0.1 / max(test_count, 1))) if self.is_calibrated else -inf

    @property
    def needs_filter(self) -> bool:
        """Whether serial correlation is removed by an autoregressive filter of the residuals."""
        return self.is_serial and not (self.sandwich and self.sandwich.kind == "HAC")

    @property
    def compares_calibrated_tests(self) -> bool:
        """Whether permutations are of filtered series, and comparable only to calibrated tests."""
        return self.is_calibrated and self.needs_filter

    def is_exchangeable(self, row_set: RowSet) -> bool:
        """Return whether calibration may treat the whitened errors as exchangeable."""
        return not (self.is_serial or self.sandwich or row_set.has_unequal_weights)

    def estimate_variances(
        self,
        row_set: RowSet,
        basis: ProjectionBasis,
        residuals: Floats,
        needs_inflation: bool = False,
    ) -> VarianceEstimate:
        """Test for unequal variances, given the `residuals` (responses, rows) on `basis`."""
        if self.sandwich or self.variance_test is None:
            return VarianceEstimate.create_constant(len(residuals), inf if self.sandwich else 1.0)
        return self.variance_test.estimate_variances(row_set, basis, residuals, needs_inflation)

    def detect_unequal_variances(
        self, row_set: RowSet, basis: ProjectionBasis, residuals: Floats
    ) -> Flags:
        """Return a mask of the `residuals` (responses, rows) that may have unequal variances."""
        return self.estimate_variances(row_set, basis, residuals).ratios > 1

    def calibrate_tests(
        self,
        row_set: RowSet,
        basis: ProjectionBasis,
        residuals: Floats,
        terms: tuple[Floats, Ints],
        requests: CalibrationRequests,
        is_interaction: bool = False,
        ratios: Floats | None = None,
    ) -> Floats:
        """Return the upper limit on the F of each requested test, or infinity if uncalibrated.

        `residuals` (responses, rows) are the residuals of the responses on `basis`. `terms` are the
        residuals of the terms' unit-norm columns, and the index at which each term starts. Both
        arrays are overwritten. The test of an interaction always accounts for unequal variances.
        `ratios` are the variance ratios from `estimate_variances`, and are computed if None.
        """
        if is_interaction:
            ratios = np.full(len(residuals), inf)
        elif ratios is None:
            ratios = self.estimate_variances(row_set, basis, residuals).ratios
        assumptions = calibration.Assumptions(ratios, self.needs_filter, self.sandwich)
        return calibration.compute_max_f_statistics(
            row_set, basis, residuals, terms, requests, assumptions
        )

    def calibrate_observed_tests(
        self, observed: ObservedVectors, requests: CalibrationRequests, has_constant: bool
    ) -> Floats:
        """Return `calibrate_tests` for unweighted, independent tests on their observed rows."""
        ratios = np.ones(len(requests.term))
        if self.variance_test is not None:
            ratios = self.variance_test.estimate_observed_ratios(observed)
        return compute_observed_limits(observed, requests, ratios, has_constant)

    def draw_permutations(
        self, row_set: RowSet, count: int, rng: np.random.Generator
    ) -> Iterator[Ints]:
        """Yield `count` row orders under the null hypothesis, in batches (permutations, rows)."""
        rows = np.arange(row_set.size)
        for batch in split_range(count, MAX_PERMUTED_ELEMENTS // row_set.size):
            yield rng.permuted(np.broadcast_to(rows, (batch.stop - batch.start, len(rows))), axis=1)
            report_progress(batch.stop, count, "permutations")

    @property
    def _dependence(self) -> Dependence:
        groupings = [] if self.groups is None else [self.groups]
        sandwich = self.sandwich
        if sandwich is None:
            return Dependence(self.periods, groupings)
        lags = sandwich.lags if sandwich.kind == "HAC" else None
        return Dependence(self.periods, sandwich.cluster_dimensions, lags)

    def draw_splits(
        self, row_set: RowSet, count: Any, train_share: float, rng: np.random.Generator
    ) -> list[TrainTestSplit]:
        """Return `count` random splits that each train on `train_share` of the observations."""
        return splits.draw_random_splits(row_set, count, train_share, rng, self._dependence)

    def resolve_folds(
        self, row_set: RowSet, cv: Any, y: Floats, rng: np.random.Generator
    ) -> list[TrainTestSplit]:
        """Return the splits that the option `cv` specifies. `y` has all input rows."""
        return splits.resolve_cv_splits(cv, row_set, y, rng, self._dependence)
