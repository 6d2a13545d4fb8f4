"""The test of a factor with many levels, from the fits with and without absorbing it."""

from collections.abc import Sequence

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.inference.error_model import ErrorModel
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.linalg.absorption import absorb_factors
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.terms import Terms
from partialf.screening.calibration import calibrate_pairs
from partialf.screening.candidates import fit_base_model
from partialf.screening.statistics.base import ScreenSettings, TestStatistic
from partialf.sources.categorical import CategoricalSource


class WideFactorStatistic(TestStatistic):
    """The classical F of one `factor`, given the covariates and the `absorbed_factors`."""

    def __init__(
        self,
        problem: Problem,
        absorbed_factors: Sequence[CategoricalSource],
        factor: CategoricalSource,
        settings: ScreenSettings,
    ) -> None:
        covariates_only = problem.select_terms(np.sort(problem.covariates))
        null_problem = absorb_factors(covariates_only, absorbed_factors)
        super().__init__(null_problem, fit_base_model(null_problem), settings)
        self._full_problem = absorb_factors(covariates_only, [*absorbed_factors, factor])
        self._is_constant = np.array([np.ptp(factor.codes) == 0])

    def score_tests(self) -> tuple[TestBatch, Ints]:
        null_model, full_model = self.model, fit_base_model(self._full_problem)
        df_resid = self._full_problem.row_set.df_total - full_model.rank
        df_num = round(self.problem.row_set.df_total - null_model.rank - df_resid)
        # The change in the fitted values is the projection of the residuals on the factor.
        projection = np.subtract(null_model.residuals, full_model.residuals, full_model.residuals)
        self._projection = projection
        has_effect = (df_num > 0) & ~null_model.is_perfect_fit
        effect = np.where(has_effect, np.sqrt(np.vecdot(projection, projection)), 0.0)
        rss = np.where(full_model.is_perfect_fit, 0.0, full_model.norms**2)
        tests = TestBatch(
            effect[:, None],
            rss[:, None],
            df_num,
            df_resid,
            self.problem.row_set.n_obs,
            np.full(1, np.nan),
            np.full(1, null_model.rounding_error + full_model.rounding_error),
            self._is_constant,
        )
        return tests, NO_INDICES

    def compute_limits(self, pairs: PairTests) -> Floats:
        """Calibrate each response's projection as if it were a column of X."""
        row_set, count = self.problem.row_set, len(pairs.response)
        values = self._projection[pairs.response] / row_set.sqrt_weights
        X = DesignMatrix.from_copy(values, row_set, np.zeros(1))
        problem = self.problem._replace(X=X, terms=Terms(count), covariates=NO_INDICES)
        pairs = pairs._replace(term=np.arange(count))
        return calibrate_pairs(
            problem, self.model, self.settings.error_model, pairs, self.variances
        )


def compute_wide_factor_tests(
    problem: Problem,
    absorbed_factors: Sequence[CategoricalSource],
    factor: CategoricalSource,
    error_model: ErrorModel,
    calibration_threshold: float = -np.inf,
) -> TestBatch:
    """Return the tests (responses, 1) of `factor`, on the rows in which it is not missing."""
    if factor.codes.min() < 0:
        rows = (factor.codes >= 0).nonzero()[0]
        if not len(rows):
            return TestBatch.create_empty(len(problem.y), 1)
        row_set = problem.row_set.select_rows(rows)
        problem = problem.select_rows(rows, row_set)
        absorbed_factors = [other_factor.select_rows(row_set) for other_factor in absorbed_factors]
        factor = factor.select_rows(row_set)
        error_model = error_model.select_rows(rows)
    settings = ScreenSettings(WideFactorStatistic, error_model, calibration_threshold)
    return WideFactorStatistic(problem, absorbed_factors, factor, settings).evaluate_tests()
