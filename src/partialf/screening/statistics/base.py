"""The interface of a test statistic, and the template method that evaluates it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.inference.error_model import ErrorModel
from partialf.inference.test_batch import PairTests, TestBatch, find_significant_pairs
from partialf.inference.variance import VarianceEstimate
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.screening.calibration import calibrate_pairs, deflate_f_statistics, estimate_variances
from partialf.screening.group_level import add_group_level_tests


class ScreenSettings(NamedTuple):
    """The settings that apply to every test of a screen."""

    statistic: type[TestStatistic]
    """The statistic for complete rows."""
    error_model: ErrorModel
    calibration_threshold: float = -inf
    """Tests whose ln p is at most this value are calibrated."""
    is_pairwise: bool = False
    """Whether X may contain NaN, in which case each test uses its complete rows."""
    is_moderated: bool = False
    """Whether the residual variances will be moderated afterwards."""
    requires_testable_response: bool = False
    """Whether to raise if the base model leaves no residual, instead of reporting a status."""
    has_missing_responses: bool = False
    """Whether y may contain NaN, in which case each response uses its observed rows."""

    def select_rows(self, rows: Ints) -> ScreenSettings:
        """Return the settings for a screen of the subset `rows`."""
        error_model = self.error_model.select_rows(rows)
        return self._replace(error_model=error_model, requires_testable_response=False)


type ComputeTests = Callable[[Problem, ScreenSettings], TestBatch]
"""A screen of a subproblem, which a statistic can use for its rechecks."""


class TestStatistic(ABC):
    """The test of each term of `problem` against each response of the base `model`.

    A subclass defines `score_tests`, and `recheck_tests` if it flags any test.
    """

    __test__ = False  # The name would otherwise make pytest collect the class.
    is_classical = False
    """Whether F is a function of the partial correlation alone, as the filters require."""

    def __init__(self, problem: Problem, model: Factorization, settings: ScreenSettings) -> None:
        self.problem = problem
        self.model = model
        self.settings = settings

    @classmethod
    def applies_to(cls, error_model: ErrorModel) -> bool:
        """Return whether the planner may select this statistic under `error_model`."""
        return True

    @abstractmethod
    def score_tests(self) -> tuple[TestBatch, Ints]:
        """Return all tests, computed from column moments, and the indices to recheck."""

    def recheck_tests(self, tests: TestBatch, indices: Ints) -> TestBatch:
        """Recompute the `tests` at the flagged `indices` to full accuracy, and return `tests`."""
        raise NotImplementedError(
            f"{type(self).__name__} flags tests but has no recheck_tests. Override that method."
        )

    @cached_property
    def variances(self) -> VarianceEstimate:
        """The result of the test for unequal variances, for each response of `model`."""
        return estimate_variances(self.problem, self.model, self.settings.error_model)

    def compute_limits(self, pairs: PairTests) -> Floats:
        """Return the calibrated upper limit on the F of each of the significant `pairs`."""
        return calibrate_pairs(
            self.problem, self.model, self.settings.error_model, pairs, self.variances
        )

    def evaluate_tests(self) -> TestBatch:
        """Score, recheck and calibrate all tests."""
        tests, indices = self.score_tests()
        if len(indices):
            tests = self.recheck_tests(tests, indices)
        if self.settings.calibration_threshold == -inf:
            return tests
        tests = add_group_level_tests(self.problem, self.model, tests)
        if len(responses := np.flatnonzero(self.variances.inflation > 1)):
            limits = np.full(tests.effect.shape, np.inf)
            inflation = self.variances.inflation[responses, None]
            limits[responses] = deflate_f_statistics(tests.select_tests(responses).f, inflation)
            tests = tests._replace(max_f_statistic=limits)
        terms, responses = find_significant_pairs(tests, self.settings.calibration_threshold)
        if not len(terms):
            return tests
        pairs = PairTests(terms, responses, tests.gather_tests(responses, terms))
        return tests.limit_f_statistics(pairs.response, pairs.term, self.compute_limits(pairs))
