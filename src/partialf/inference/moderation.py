"""Moderated tests, with empirical Bayes shrinkage of the residual variances.

The prior of the variances is a scaled inverse χ² distribution. Its scale and degrees of freedom are
estimated from the mean and variance of the log variances (Smyth 2004).
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from partialf.arrays import Floats
from partialf.inference.distribution import compute_log_pvalue
from partialf.inference.multiplicity import adjust_pvalues
from partialf.inference.quantiles import invert_log_pvalue
from partialf.inference.test_batch import TestBatch, select_significant_pairs

# Variances are clipped at this fraction of the median, to keep their logarithms finite.
_MIN_RELATIVE_VARIANCE = 1e-5
# A variance with a smaller upper tail probability under the prior is an outlier.
_OUTLIER_LEVEL = 0.002
# Variances that are outliers at this false discovery rate form additional mixture components of the
# prior.
_COMPONENT_FDR = 0.1
_MIN_OUTLIER_RATIO = 4.0
_MAX_COMPONENTS = 32


class VariancePrior(NamedTuple):
    """The scale and df of the prior. `df` is infinite if the variances are all equal."""

    scale: float
    df: float
    total_df: float
    """The summed df of the variances from which the prior was estimated."""
    outlying_variances: Floats = np.empty(0)
    """A sample of the variances that are too large for the prior, e.g. from differing units."""
    outlying_fraction: float = 0.0
    """The fraction of all variances that `outlying_variances` represents."""

    def moderate_variances(self, variances: Floats, df: Any) -> Floats:
        """Return the posterior variances, given residual `variances` on `df` degrees of freedom."""
        weight = 1 / (1 + df / self.df)
        return np.asarray(weight * self.scale + (1 - weight) * variances)

    def moderate_df(self, df: Any) -> Any:
        """Return the degrees of freedom of the posterior variances."""
        return np.minimum(df + self.df, self.total_df)

    def compute_robust_f(
        self, mean_squares: Floats, variances: Floats, df_num: Any, df: Any
    ) -> Floats:
        """Return the moderated F of the terms' `mean_squares`, limited for outlying variances.

        Shrinking a variance that is not drawn from the prior would inflate F. If one of `variances`
        is an outlier, its test is at most as significant as the unmoderated test. A non-outlying
        variance can be an underestimate of an outlying variance, so its p-value is averaged over
        the mixture components.
        """
        f = mean_squares / self.moderate_variances(variances, df)
        is_outlier = self.compute_tail_probabilities(variances, df) < _OUTLIER_LEVEL
        index = np.flatnonzero(is_outlier | (self.outlying_fraction > 0))
        if not len(index):
            return f
        df_num, df = (np.broadcast_to(x, f.shape)[index] for x in (df_num, df))
        mean_squares, variances = mean_squares[index], variances[index]
        is_outlier, moderated_df = is_outlier[index], self.moderate_df(df)
        moderated_log_pvalues = compute_log_pvalue(f[index], df_num, moderated_df)
        robust_log_pvalues = self._compute_mixture_log_pvalues(
            moderated_log_pvalues, mean_squares, variances, df_num, df
        )
        robust_log_pvalues[is_outlier] = compute_log_pvalue(
            mean_squares[is_outlier] / variances[is_outlier], df_num[is_outlier], df[is_outlier]
        )
        is_raised = robust_log_pvalues > moderated_log_pvalues * (1 - 1e-6)
        f[index[is_raised]] = invert_log_pvalue(
            robust_log_pvalues[is_raised], df_num[is_raised], moderated_df[is_raised]
        )
        return f

    def compute_tail_probabilities(self, variances: Floats, df: Any) -> Floats:
        """Return the prior probability of a residual variance on `df` above each of `variances`."""
        return np.asarray(special.fdtrc(df, min(self.df, self.total_df), variances / self.scale))

    @np.errstate(divide="ignore")
    def _compute_mixture_log_pvalues(
        self, log_pvalues: Floats, mean_squares: Floats, variances: Floats, df_num: Any, df: Any
    ) -> Floats:
        """Return ln of the posterior mean p-value, with `outlying_variances` in the prior.

        `log_pvalues` are the ln p under the prior's main component.
        """
        components = self.outlying_variances[:, None]
        if not len(components):
            return log_pvalues.copy()
        half_df, half_prior_df = df / 2, min(self.df, self.total_df) / 2
        prior_squares = half_prior_df * self.scale
        # The posterior odds of each component: a gamma density divided by the prior's F density.
        log_odds = (
            np.log(self.outlying_fraction / len(components))
            + half_df * (np.log(prior_squares / components) - variances / components)
            + special.betaln(half_df, half_prior_df)
            - special.gammaln(half_df)
            + (half_df + half_prior_df) * np.log1p(half_df * variances / prior_squares)
        )
        log_tails = np.log(special.chdtrc(df_num, df_num * mean_squares / components))
        numerators = np.logaddexp(log_pvalues, np.logaddexp.reduce(log_odds + log_tails))
        return np.asarray(numerators - np.logaddexp(0, np.logaddexp.reduce(log_odds)))


def _invert_trigamma(value: float) -> float:
    """Solve trigamma(x) = `value` by Newton's method on the reciprocal, which is nearly linear."""
    x = 0.5 + 1 / value
    for _ in range(50):
        trigamma = special.polygamma(1, x)
        step = trigamma * (1 - trigamma / value) / special.polygamma(2, x)
        x += step
        if -step < 1e-12 * x:
            break
    return float(x)


def _find_outlying_variances(prior: VariancePrior, variances: Floats, df: Floats) -> Floats:
    """Return the `variances` that are significantly too large for `prior`, in ascending order."""
    index = np.flatnonzero(variances > _MIN_OUTLIER_RATIO * prior.scale)
    pvalues = prior.compute_tail_probabilities(variances[index], df[index])
    is_outlier = adjust_pvalues(pvalues, "fdr_bh", len(variances)) <= _COMPONENT_FDR
    return np.sort(variances[index[is_outlier]])


def estimate_prior(variances: Floats, df: Floats) -> VariancePrior | None:
    """Return the prior of `variances` on `df` degrees of freedom, or None for fewer than two."""
    if len(variances) < 2:
        return None
    variances = np.maximum(variances, _MIN_RELATIVE_VARIANCE * (np.median(variances) or 1.0))
    half_dfs, df_indices = np.unique(df / 2, return_inverse=True)
    log_variances = np.log(variances) + (np.log(half_dfs) - special.digamma(half_dfs))[df_indices]
    excess_variance = log_variances.var(ddof=1) - special.polygamma(1, half_dfs)[df_indices].mean()
    if excess_variance <= 0:
        prior = VariancePrior(float(variances.mean()), np.inf, float(df.sum()))
    else:
        half_prior_df = _invert_trigamma(excess_variance)
        log_scale = log_variances.mean() + special.digamma(half_prior_df) - np.log(half_prior_df)
        prior = VariancePrior(float(np.exp(log_scale)), 2 * half_prior_df, float(df.sum()))
    outliers = _find_outlying_variances(prior, variances, df)
    sample_size = min(len(outliers), _MAX_COMPONENTS)
    sample = outliers[np.arange(sample_size) * len(outliers) // max(sample_size, 1)]
    return prior._replace(
        outlying_variances=sample, outlying_fraction=len(outliers) / len(variances)
    )


def moderate_tests(
    tests: TestBatch, calibration_threshold: float
) -> tuple[TestBatch, list[VariancePrior | None]]:
    """Return `tests` with variances moderated over the responses, and the prior of each term.

    `max_f_statistic` is lowered for a test with an outlying variance if its ln p is at most
    `calibration_threshold`.
    """
    unmoderated_tests = tests.select_tests()
    tests = tests.copy_expanded()._replace(df_resid=np.array(unmoderated_tests.df_resid, float))
    unmoderated_f, priors = tests.f, []
    for term in range(tests.effect.shape[1]):
        index = np.flatnonzero(~np.isnan(unmoderated_f[:, term])), term
        df = tests.df_resid[index]
        variances = tests.rss[index] / df
        prior = estimate_prior(variances, df)
        if prior:
            tests.variance[index] = prior.moderate_variances(variances, df)
            tests.df_resid[index] = prior.moderate_df(df)
        priors.append(prior)
    if calibration_threshold == -np.inf:
        return tests, priors
    _rescale_calibration(tests, unmoderated_f)
    pairs = select_significant_pairs(tests, calibration_threshold)
    for term, prior in enumerate(priors):
        responses = pairs.response[slice(*pairs.term.searchsorted([term, term + 1]))]
        if prior and len(responses):
            index = responses, term
            df_num, df = tests.df_num[index], unmoderated_tests.df_resid[index]
            mean_squares = np.square(tests.effect[index]) / df_num
            f = prior.compute_robust_f(mean_squares, tests.rss[index] / df, df_num, df)
            limits = np.where(f < mean_squares / tests.variance[index] * (1 - 1e-12), f, np.inf)
            tests.max_f_statistic[index] = np.minimum(tests.max_f_statistic[index], limits)
    return tests, priors


def _rescale_calibration(tests: TestBatch, unmoderated_f: Floats) -> None:
    """Preserve the ratio of the calibrated to the uncalibrated F in moderated `tests`, in place."""
    is_limited = tests.max_f_statistic < unmoderated_f
    limits = tests.max_f_statistic[is_limited]
    ratios = limits / unmoderated_f[is_limited]
    tests.max_f_statistic[:] = np.inf
    tests.max_f_statistic[is_limited] = np.where(
        ratios > 0, ratios * tests.select_tests(is_limited).f, limits
    )
