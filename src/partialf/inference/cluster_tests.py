"""Small-sample t-tests under clustered errors: CR2 variances with Satterthwaite df.

A tested effect is uᵀy for a unit vector u in the column space, which has hat matrix H. For cluster
g, the loadings a_g = (I − H_gg)^(−1/2) u_g make the variance estimate Σ (a_gᵀe_g)² unbiased under
independent errors. If the scores a_gᵀe_g have covariance Γ, the estimate has expectation tr Γ and
(tr Γ)² / tr Γ² degrees of freedom. Cluster effects bias it downwards if the cluster sizes are
unequal, so it is divided by its relative expectation under a random effect per cluster. H, its
blocks and Γ are represented by low-rank factors.
"""

from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.backends.categorical import FactorLevels
from partialf.inference.calibration import ProjectionBasis
from partialf.inference.distribution import compute_pvalue
from partialf.inference.sandwich import Sandwich
from partialf.linalg.absorption import FactorAbsorber
from partialf.sources.rows import RowSet

# A direction within one cluster is fitted exactly if its leverage is within this tolerance of 1.
_MIN_LEVERAGE_COMPLEMENT = 1e-6
# Residuals contain no information about exactly fitted directions, so an effect with more than this
# fraction of its variance in such directions cannot be tested.
_MAX_UNIDENTIFIED_FRACTION = 0.01
# Above this element count of the projections, an upper bound replaces the off-diagonal elements of
# Γ, and cluster effects are ignored.
_MAX_PROJECTION_ELEMENTS = 2**24
# Upper bound on the between/within variance ratio, which is infinite if the residuals are constant
# within clusters.
_MAX_VARIANCE_RATIO = 1e6


class _VarianceEstimates(NamedTuple):
    """The `variance` and `df` of each effect, which are 0 for an unidentified effect."""

    variance: Floats
    df: Floats


class _Adjustment(NamedTuple):
    """The loadings of each test, and the components of Γ under independent errors."""

    loadings: Floats
    """The concatenated loadings a_g of each test, with shape (tests, rows)."""
    diagonals: Floats
    """The diagonal of each Γ, with shape (tests, clusters)."""
    projections: Floats | None
    """Each B = [Q_gᵀa_g], as (tests, rank, clusters), or None above `_MAX_PROJECTION_ELEMENTS`."""
    max_cross_terms: Floats
    """An upper bound on the sum of the squared off-diagonal elements of each Γ."""


def compute_cluster_pvalues(
    row_set: RowSet,
    basis: ProjectionBasis,
    contrasts: Floats,
    effects: Floats,
    residuals: Floats,
    sandwich: Sandwich,
) -> Floats:
    """Return the two-sided p of each of `effects`, or 1 if its variance is unidentified.

    `contrasts` (tests, rank) are the unit directions of the effects in the orthonormal `basis`, and
    `residuals` (rows,) are whitened. Two-way clustering uses the largest of the two one-way
    variances and the two-way variance, with the smaller of the one-way degrees of freedom.
    """
    clusterings = sandwich.compute_signed_clusterings()
    estimates = [
        _estimate_variances(row_set, basis, contrasts, residuals, codes) for _, codes in clusterings
    ]
    variances = np.array([estimate.variance for estimate in estimates])
    signed_sum = np.array([sign for sign, _ in clusterings]) @ variances
    variance = np.maximum(variances[:2].max(axis=0), signed_sum)
    df = np.min([estimate.df for estimate in estimates[:2]], axis=0)
    is_testable = (variance > 0) & (df > 0)
    pvalues = np.ones(len(effects))
    f = effects[is_testable] ** 2 / variance[is_testable]
    pvalues[is_testable] = compute_pvalue(f, 1.0, df[is_testable])
    return pvalues


def _estimate_variances(
    row_set: RowSet, basis: ProjectionBasis, contrasts: Floats, residuals: Floats, codes: Ints
) -> _VarianceEstimates:
    """Return the CR2 estimates for the one-way clustering `codes`."""
    Q = basis.basis
    clusters = FactorLevels(codes, int(codes.max()) + 1, row_set)
    adjustment = _adjust_directions(Q, contrasts, codes)
    loadings, traces = adjustment.loadings, adjustment.diagonals.sum(axis=1)
    absorbed_bias = _compute_absorbed_bias(loadings, codes, row_set, basis.absorber)
    # The trace is 1 minus the fraction of the effect's variance in exactly fitted directions.
    is_identified = traces > 1 - _MAX_UNIDENTIFIED_FRACTION
    is_identified &= traces - absorbed_bias > _MAX_UNIDENTIFIED_FRACTION
    scores = clusters.sum_by_level(loadings * (residuals / row_set.sqrt_weights))
    ratio = _estimate_variance_ratio(residuals, clusters, row_set)
    basis_sums = clusters.sum_by_level(Q)
    loading_sums = clusters.sum_by_level(loadings)
    variance, df = np.zeros((2, len(contrasts)))
    for test in np.flatnonzero(is_identified).tolist():
        diagonal = adjustment.diagonals[test]
        expectation = traces[test]
        cross_terms = adjustment.max_cross_terms[test]
        if adjustment.projections is not None:
            B = adjustment.projections[test]
            cross_terms = _sum_off_diagonal_squares(B)
            trace = expectation + ratio * _compute_effect_trace(B, loading_sums[test], basis_sums)
            effect_variance = 1 + ratio * np.square(contrasts[test] @ basis_sums).sum()
            expectation = min(expectation, trace / effect_variance)
        expectation *= 1 - absorbed_bias[test] / traces[test]
        variance[test] = scores[test] @ scores[test] / expectation
        df[test] = traces[test] ** 2 / (diagonal @ diagonal + cross_terms)
    return _VarianceEstimates(variance, np.where(is_identified, df.clip(1, clusters.count - 1), 0))


def _adjust_directions(Q: Floats, contrasts: Floats, codes: Ints) -> _Adjustment:
    """Decompose each cluster's block of `Q` (rank, rows), in batches of equal cluster size."""
    sizes = np.bincount(codes)
    starts = sizes.cumsum() - sizes
    sorted_rows = codes.argsort(kind="stable")
    loadings = np.empty((len(contrasts), len(codes)))
    diagonals = np.empty((len(contrasts), len(sizes)))
    projections = None
    if contrasts.size * len(sizes) <= _MAX_PROJECTION_ELEMENTS:
        projections = np.empty((*contrasts.shape, len(sizes)))
    max_squared_norms, mean_leverage = np.zeros((2, len(contrasts)))
    for size in np.unique(sizes).tolist():
        batch = np.flatnonzero(sizes == size)
        rows = sorted_rows[starts[batch, None] + np.arange(size)]
        U, singular_values, Vt = np.linalg.svd(Q.T[rows], full_matrices=False)
        singular_values = singular_values[..., None]
        leverage = singular_values**2
        is_estimable = 1 - leverage > _MIN_LEVERAGE_COMPLEMENT
        coordinates = singular_values * (Vt @ contrasts.T) * is_estimable
        adjusted_coordinates = coordinates / np.sqrt(np.where(is_estimable, 1 - leverage, 1.0))
        loadings.T[rows] = U @ adjusted_coordinates
        diagonals.T[batch] = np.square(coordinates).sum(axis=1)
        if projections is not None:
            projections.T[batch] = Vt.mT @ (singular_values * adjusted_coordinates)
        mean_leverage += (np.square(coordinates) * leverage).sum(axis=(0, 1))
        max_squared_norms = np.maximum(
            max_squared_norms, np.square(adjusted_coordinates).sum(axis=1).max(0)
        )
    return _Adjustment(loadings, diagonals, projections, max_squared_norms * mean_leverage)


def _estimate_variance_ratio(residuals: Floats, clusters: FactorLevels, row_set: RowSet) -> float:
    """Return a moment estimate of the ratio of between-cluster to within-cluster variance."""
    weights = clusters.total_weights
    between_squares = clusters.sum_by_level(residuals[None])[0] ** 2 / weights
    rss = residuals @ residuals
    within_df = row_set.n_obs - clusters.count
    if within_df <= 0:
        return 0.0
    within_variance = max(rss - between_squares.sum(), rss / _MAX_VARIANCE_RATIO) / within_df
    # Large clusters have approximately equal weights, since the downward bias of the estimated
    # effect increases with the cluster size.
    cluster_weights = 1 / (weights + np.median(weights))
    excess_variance = cluster_weights @ (between_squares / within_variance - 1)
    return max(float(excess_variance / (cluster_weights @ weights)), 0.0)


def _sum_off_diagonal_squares(B: Floats) -> float:
    """Return the sum of the squared off-diagonal elements of BᵀB, for B (rank, clusters)."""
    gram = B @ B.T if len(B) < B.shape[1] else B.T @ B
    return max(float(np.square(gram).sum() - np.square(np.square(B).sum(axis=0)).sum()), 0.0)


def _compute_effect_trace(B: Floats, loading_sums: Floats, F: Floats) -> float:
    """Return tr Γ for cluster effects of unit variance, which is ‖diag(`loading_sums`) − BᵀF‖².

    With the whitened cluster indicators Z, F is QᵀZ and `loading_sums` contains each a_gᵀz_g.
    """
    projection_terms = np.linalg.multi_dot((F, F.T, B)) - 2 * F * loading_sums
    return max(float(loading_sums @ loading_sums + (B * projection_terms).sum()), 0.0)


def _compute_absorbed_bias(
    loadings: Floats, codes: Ints, row_set: RowSet, absorber: FactorAbsorber | None
) -> Floats:
    """Return the reduction of tr Γ by the absorbed factors that are not nested in the clusters.

    The reduction is the squared norm of each cluster's loadings after projection on each such
    factor. The factors are treated as orthogonal, with a common scale that reproduces their joint
    rank. Nested factors are orthogonal to the loadings of every cluster, and cause no bias.
    """
    bias = np.zeros(len(loadings))
    if absorber is None:
        return bias
    level_count = 0
    for factor in absorber.factors:
        pairs, pair_codes = np.unique(codes * factor.count + factor.codes, return_inverse=True)
        observed_count = int(np.count_nonzero(factor.total_weights))
        if len(pairs) > observed_count:
            sums = FactorLevels(pair_codes, len(pairs), row_set).sum_by_level(loadings)
            bias += np.square(sums) @ factor.inverse_weights[pairs % factor.count]
            level_count += observed_count
    crossed_rank = absorber.output_rows.absorbed_rank - absorber.count_nested_rank(codes)
    return bias * crossed_rank / max(level_count, crossed_rank)
