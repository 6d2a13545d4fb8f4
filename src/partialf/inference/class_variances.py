"""Unequal error variances among the tested classes: their detection, and Welch's test.

The F-test pools the variances of the classes, and is too liberal if a small class has a large
variance. Welch's test is valid under unequal variances, but has less power under equal variances.
It is therefore applied only where a test of the variances rejects, either pooled over the responses
or for one response.

In the far tail Welch's test is itself too liberal, since it rejects where the variance of the small
class is underestimated. For skewed data, an underestimated variance coincides with an extreme mean.
The pooled case therefore also uses a *common-ratio test*, whose variance ratios are shared by all
responses. If the responses are normal and consistent with these ratios, the common-ratio test
replaces Welch's test, and has more power.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from partialf.arrays import Flags, Floats, Ints
from partialf.inference.distribution import compute_log_pvalue
from partialf.inference.moderation import VariancePrior, estimate_prior
from partialf.inference.response_fit import ResponseFit

CLASS_VARIANCES_NOTE = "The classes have unequal variances; the calibrated p is adjusted for them."
MAX_CLASS_COUNT = 128
"""Welch's test has time and memory complexity that is cubic in the number of classes."""
VARIANCE_TEST_LEVEL = 0.005
"""The significance level of the tests for unequal variances, which bounds the loss of power."""

# A smaller ratio of the largest to the smallest pooled variance does not affect error rates.
_MIN_VARIANCE_RATIO = 1.05
# A class with fewer residual df has no variance estimate, and uses the pooled variance.
_MIN_CLASS_DF = 0.25
# Class variances are clipped at this fraction of the pooled variance, to keep them invertible.
_MIN_RELATIVE_VARIANCE = 1e-8
_RATIO_ITERATIONS = 8
# Common ratios are accepted if, over at least `_MIN_HOMOGENEOUS_RESPONSES` responses, the
# dispersion about the ratios is within `_MAX_DISPERSION_Z` standard errors of its expected value
# for normal data.
_MIN_HOMOGENEOUS_RESPONSES = 100
_MAX_DISPERSION_Z = 2.5


class ClassVariances:
    """The residual variance of each class in `fit`, given the class `codes` of the screen's rows.

    `variances` has the shape (responses, classes), and `df` the shape (classes,).
    """

    def __init__(self, fit: ResponseFit, codes: Ints, class_count: int) -> None:
        self.fit = fit
        self.row_df = fit.design.compute_row_df()
        self.squares = np.square(fit.residuals)
        self._indicators = (codes[fit.design.rows] == np.arange(class_count)[:, None]) * 1.0
        self._df_total = float(self.row_df.sum())
        self.pooled_variances = self.squares.sum(axis=1) / self._df_total
        self._codes = codes[fit.design.rows]
        class_df = self._indicators @ self.row_df
        self.is_estimated = class_df >= _MIN_CLASS_DF
        self.df = np.where(self.is_estimated, class_df, self._df_total)
        self.estimated_df = np.where(self.is_estimated, class_df, 0.0)
        self.variances = np.where(
            self.is_estimated,
            self.squares @ self._indicators.T / self.df,
            self.pooled_variances[:, None],
        )

    def estimate_scales(self, ratios: Floats) -> Floats:
        """Return each response's scale s under the model: class variances = s × `ratios`."""
        df = self.estimated_df
        return np.asarray(self.variances @ (df / ratios) / df.sum())

    def detect_departures(self, ratios: Floats) -> Flags:
        """Return a mask of the responses whose class variances are not proportional to `ratios`.

        This is Koenker's test. It is studentised by the variance of the squared residuals, so that
        heavy tails do not inflate it.
        """
        expected = self.estimate_scales(ratios)[:, None] * ratios
        inverse_df = np.divide(1, self.row_df, np.zeros(len(self.row_df)), where=self.row_df > 0)
        relative_squares = self.squares / expected[:, self._codes]
        dispersion = np.square(relative_squares) @ inverse_df / self._df_total - 1
        chi_square = np.square(self.variances / expected - 1) @ self.estimated_df
        df = max(int(self.is_estimated.sum()) - 1, 1)
        critical_value = special.chdtri(df, VARIANCE_TEST_LEVEL)
        return np.asarray(chi_square > critical_value * np.maximum(dispersion, 1.0))

    @cached_property
    def _grams(self) -> Floats:
        """The Gram matrix of the tested directions within each class, as (classes, df_num²).

        The covariance of the effects is the sum of these matrices, weighted by the class variances.
        """
        directions = self.fit.design.directions
        blocks = (directions[:, is_member > 0] for is_member in self._indicators)
        return np.array([(block @ block.T).ravel() for block in blocks])

    def compute_welch_log_pvalues(
        self, index: Flags, priors: Sequence[VariancePrior | None] = ()
    ) -> Floats:
        """Return the ln p of the Welch–James test, for the responses at `index`.

        Without covariates this is Welch's one-way ANOVA. `priors` moderate the class variances.
        """
        variances, df = self.variances[index], self.df.copy()
        for code, prior in enumerate(priors):
            if prior and self.is_estimated[code]:
                variances[:, code] = prior.moderate_variances(variances[:, code], df[code])
                df[code] += prior.df
        scales = variances.max(axis=1, keepdims=True)
        variances = np.maximum(variances / scales, _MIN_RELATIVE_VARIANCE)
        effects, df_num = self.fit.effects[index] / np.sqrt(scales), self.fit.design.df_num
        covariances = (variances @ self._grams).reshape(-1, df_num, df_num)
        precisions = 1 / covariances if df_num == 1 else np.linalg.inv(covariances)
        wald = np.vecdot(effects, np.matvec(precisions, effects))
        variance_fractions = variances * (precisions.reshape(-1, df_num**2) @ self._grams.T)
        correction = np.maximum(np.square(variance_fractions) @ (1 / df), 1e-7)
        f = wald / (df_num + 2 * correction * (df_num - 1) / (df_num + 2))
        return compute_log_pvalue(f, df_num, df_num * (df_num + 2) / (3 * correction))

    def compute_common_ratio_log_pvalues(
        self, ratios: Floats, prior: VariancePrior | None
    ) -> Floats:
        """Return the ln p of the Wald tests with class variances proportional to `ratios`."""
        effects, df_num = self.fit.effects, self.fit.design.df_num
        precision = np.linalg.inv((ratios @ self._grams).reshape(df_num, df_num))
        mean_squares = np.vecdot(effects, effects @ precision) / df_num
        scales, df = self.estimate_scales(ratios), self.estimated_df.sum()
        if prior is None:
            return compute_log_pvalue(mean_squares / scales, df_num, df)
        f = prior.compute_robust_f(mean_squares, scales, df_num, df)
        return compute_log_pvalue(f, df_num, prior.moderate_df(df))


class PooledVariances(NamedTuple):
    """The structure of unequal class variances, estimated from a sample of the responses."""

    ratios: Floats
    """The relative variance of each class."""
    is_homogeneous: bool
    """Whether the responses depart from `ratios` only by the sampling error of normal data."""
    scale_prior: VariancePrior | None
    class_priors: Sequence[VariancePrior | None]

    @classmethod
    def from_sample(cls, sample: Sequence[ClassVariances], is_moderated: bool) -> PooledVariances:
        """Estimate the ratios by maximum likelihood, and the priors if `is_moderated`."""
        variances = np.concatenate([batch.variances for batch in sample])
        df = np.concatenate(
            [np.broadcast_to(batch.estimated_df, batch.variances.shape) for batch in sample]
        )
        response_df, class_df = df.sum(axis=1), df.sum(axis=0)
        sums_of_squares, ratios = variances * df, np.ones(len(class_df))
        for _ in range(_RATIO_ITERATIONS):
            scales = sums_of_squares @ (1 / ratios) / response_df
            ratios = np.divide((1 / scales) @ sums_of_squares, class_df, ratios, where=class_df > 0)
            ratios = np.maximum(ratios, _MIN_RELATIVE_VARIANCE * ratios.max())
        scales = sums_of_squares @ (1 / ratios) / response_df
        chi_square = np.sum(df * np.square(variances / scales[:, None] / ratios - 1)) / 2
        expected = ((df > 0).sum(axis=1) - 1) @ (response_df / (response_df + 2))
        is_homogeneous = len(df) >= _MIN_HOMOGENEOUS_RESPONSES and bool(
            abs(chi_square - expected) < _MAX_DISPERSION_Z * np.sqrt(2 * expected)
        )
        if not is_moderated:
            return cls(ratios, is_homogeneous, None, ())
        class_priors = [
            estimate_prior(values[values_df > 0], values_df[values_df > 0])
            for values, values_df in zip(variances.T, df.T, strict=True)
        ]
        return cls(ratios, is_homogeneous, estimate_prior(scales, response_df), class_priors)

    def compute_log_pvalues(self, batch: ClassVariances) -> Floats:
        """Return the larger ln p of the common-ratio test and Welch's test for `batch`.

        If `is_homogeneous`, Welch's test applies only to responses that depart from `ratios`.
        """
        log_pvalues = batch.compute_common_ratio_log_pvalues(self.ratios, self.scale_prior)
        index = np.ones(len(log_pvalues), np.bool_)
        if self.is_homogeneous:
            index = batch.detect_departures(self.ratios)
        welch_log_pvalues = batch.compute_welch_log_pvalues(index, self.class_priors)
        log_pvalues[index] = np.maximum(log_pvalues[index], welch_log_pvalues)
        return log_pvalues


def compute_pooled_pvalue(sample: Iterable[ClassVariances], codes: Ints) -> float:
    """Return the p-value of equal class variances, pooled over the responses of `sample`.

    The test is an ANOVA of the rows' mean squared residuals, so correlated responses do not inflate
    its size. Each response is scaled by its variance under the null model. That scale does not
    depend on the classes, whereas a mean of log variance ratios would be biased for skewed data.
    """
    row_squares, row_df = np.zeros((2, len(codes)))
    for batch in sample:
        design = batch.fit.design
        null_squares = np.vecdot(batch.fit.effects, batch.fit.effects)
        null_squares += batch.pooled_variances * design.df_resid
        weights = (design.df_resid + design.df_num) / null_squares
        row_squares[design.rows] += weights @ batch.squares
        row_df[design.rows] += batch.row_df * (weights @ batch.pooled_variances)
    has_df = row_df > 0
    row_squares, row_df, codes = row_squares[has_df], row_df[has_df], codes[has_df]
    class_df = np.bincount(codes, row_df)
    is_observed = class_df > 0
    class_count = int(is_observed.sum())
    if not 2 <= class_count < len(codes):
        return 1.0
    ratios = np.bincount(codes, row_squares) / np.where(is_observed, class_df, 1.0)
    if ratios.max() < _MIN_VARIANCE_RATIO * ratios[is_observed].min():
        return 1.0
    between_mean_square = class_df @ np.square(ratios - 1) / (class_count - 1)
    within_mean_square = (
        row_df @ np.square(row_squares / row_df - ratios[codes]) / (len(codes) - class_count)
    )
    # The residuals of a small class are dependent, so that `within_mean_square` can approach zero.
    # Its expected value is 2 for independent normal responses.
    return float(
        special.fdtrc(
            class_count - 1,
            len(codes) - class_count,
            between_mean_square / max(float(within_mean_square), 1.0),
        )
    )
