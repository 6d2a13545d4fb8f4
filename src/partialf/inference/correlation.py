"""The models of correlated errors that users specify, and their REML estimates."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Ints
from partialf.backends.categorical import FactorLevels
from partialf.inference import reml
from partialf.inference.kinship import Kinship
from partialf.inference.solution import Solution
from partialf.linalg.decorrelation import (
    AutoregressiveFilter,
    KinshipWhitening,
    PartialDemeaning,
    compute_ar_coefficients,
)
from partialf.linalg.problem import Problem
from partialf.matrix.transformed import RowTransform


@dataclass(frozen=True)
class AR:
    """A value for ``correlation``: the rows are a time series with autoregressive errors.

    The series is in the order of ``time=`` or of a date index, and otherwise in row order.

    Parameters
    ----------
    order : int, optional
        The number of lags. The default minimises AIC on the least-squares residuals, up to the
        smaller of 10 log₁₀ n and n / 8.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, y = rng.standard_normal((2, 300)).cumsum(axis=1)
    >>> pf.ols(x, y).pvalue < 1e-6, pf.ols(x, y, correlation=pf.AR(1)).pvalue > 0.05
    (True, True)
    """

    order: int | None = None

    def __post_init__(self) -> None:
        order = self.order
        if order is not None and (
            not isinstance(order, Integral) or isinstance(order, bool) or order < 0
        ):
            raise ValueError(
                f"order of AR must be None or a non-negative integer; got {order!r}. Pass a number "
                "of lags, or omit order to select it by AIC."
            )


@dataclass(frozen=True, eq=False)
class RandomIntercept:
    """A value for ``correlation``: rows with the same label share a random effect.

    Parameters
    ----------
    labels : column label or array
        The group of each row. A column that is named here is not a candidate.
    """

    labels: Any

    def __post_init__(self) -> None:
        if self.labels is None:
            raise ValueError(
                "labels of RandomIntercept must be a column label or one value per row; got None. "
                "Pass the group of each row."
            )


class Correlation(NamedTuple):
    """The estimated parameters of an error correlation model.

    In a screen of several responses, `coef` and `share` have a leading axis for the responses.
    In a screen under ``loco=True``, `share` has a last axis for the `chromosomes`.

    Attributes
    ----------
    kind : {"AR", "RandomIntercept", "Kinship"}
    coef : ndarray or None
        The coefficients of `AR`, starting at lag 1.
    share : float or None
        The fraction of the error variance that is due to the groups or the kinship.
    chromosomes : tuple of str
        The names of the tested chromosomes in a screen under ``loco=True``, and otherwise empty.
    """

    kind: str
    coef: Any = None
    share: Any = None
    chromosomes: tuple[str, ...] = ()

    @property
    def order(self) -> int | None:
        """The number of lags of `AR`, or None for another model."""
        return None if self.coef is None else self.coef.shape[-1]

    def __str__(self) -> str:
        if self.coef is None:
            suffix = " on average" if np.ndim(self.share) else ""
            kind = f"{self.kind} of the other chromosomes" if self.chromosomes else self.kind
            shares = np.ravel(self.share)
            shares = shares[~np.isnan(shares)]
            mean_share = shares.mean() if len(shares) else np.nan
            return f"{kind}, with a share of {mean_share:.3g} of the variance{suffix}"
        if self.coef.ndim > 1 or not self.order:
            return f"AR({self.order})"
        return f"AR({self.order}), with coefficients " + ", ".join(f"{c:.3g}" for c in self.coef)


def stack_correlations(estimates: list[Correlation]) -> Correlation:
    """Stack the `estimates` of several responses. Shorter `coef` are padded with zeros."""
    if estimates[0].coef is None:
        return estimates[0]._replace(share=np.array([estimate.share for estimate in estimates]))
    order = max(len(estimate.coef) for estimate in estimates)
    padded_coefficients = [
        np.pad(estimate.coef, (0, order - len(estimate.coef))) for estimate in estimates
    ]
    return Correlation("AR", np.array(padded_coefficients))


def estimate_correlation(
    model: AR | RandomIntercept | Kinship, groups: Ints | None, problem: Problem, terms: Ints
) -> tuple[RowTransform, Correlation]:
    """Estimate `model` by REML under the fit of `terms`. Return the transform and estimate.

    `groups` contains the level of each row for a `RandomIntercept`.
    """
    row_set, fit = problem.row_set, Solution(problem.copy_terms(terms))
    basis = np.hstack(fit.map_basis_tiles(lambda _, directions: directions))
    # A perfect fit has no information about the errors, so they are treated as independent.
    is_estimable = bool(fit.model.rss)
    unit_residuals = fit.residuals / (np.sqrt(fit.model.rss) or 1)
    vectors = np.vstack((basis, unit_residuals)) * row_set.sqrt_weights
    if isinstance(model, AR):
        if (model.order or 0) >= max(fit.df_resid / 2, 1):
            raise ValueError(
                f"order of AR must be less than half of the {fit.df_resid} residual degrees of "
                f"freedom; got {model.order}. Lower the order."
            )
        pacf = np.zeros(model.order or 0)
        if is_estimable:
            pacf = reml.estimate_partial_autocorrelations(vectors, model.order)
        estimate = Correlation("AR", compute_ar_coefficients(pacf)[-1])
        return AutoregressiveFilter(pacf, row_set), estimate
    ratio = 0.0
    transform: RowTransform
    if isinstance(model, RandomIntercept):
        assert groups is not None
        levels = FactorLevels(groups, int(groups.max()) + 1, row_set)
        if is_estimable:
            ratio = reml.estimate_group_variance_ratio(vectors, levels, fit.df_resid)
        transform = PartialDemeaning(levels, ratio, row_set)
    else:
        eigenvalues, eigenvectors = model._decompose_matrix(row_set)
        if is_estimable:
            coordinates = vectors @ eigenvectors
            ratio = reml.estimate_variance_ratio(coordinates, eigenvalues, 0.0, fit.df_resid)
        transform = KinshipWhitening(eigenvalues, eigenvectors, ratio, row_set)
    return transform, Correlation(type(model).__name__, None, ratio / (1 + ratio))
