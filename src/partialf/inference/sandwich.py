"""Sandwich covariance estimators, for heteroscedastic or correlated errors.

The covariances are computed for the effects Qᵀy. Since Q is orthonormal, the bread matrix is the
identity, and the covariance equals the meat matrix.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.backends.categorical import FactorLevels
from partialf.errors import Option, ParameterError
from partialf.inference.solution import Solution
from partialf.kernels.levels import add_level_sums
from partialf.kernels.sandwich import MIN_LEVERAGE_COMPLEMENT
from partialf.linalg.absorption import FactorAbsorber
from partialf.options import HC_COVARIANCE_TYPES
from partialf.sources.rows import RowSet

MIN_RELATIVE_VARIANCE = 1e-13
"""A robust variance below this multiple of the classical variance is zero to within rounding."""

_LEVERAGE_POWERS = frozendict(HC2=1, HC3=2)
# A negative eigenvalue of the meat matrix is rounding error below this fraction of the largest.
_EIGENVALUE_TOLERANCE = 1e-12


class LeverageError(ParameterError):
    """The row at `row_index` has leverage 1, so HC2 and HC3 would divide by zero."""

    def __init__(self, row_index: int) -> None:
        self.row_index = row_index
        super().__init__(
            t"{Option('cov', 'HC2')} and {Option('cov', 'HC3')} require every leverage to be below "
            t"1, but row {row_index} has a leverage of 1 or more, as the only row of a factor "
            t"level does. Merge that level with another, or use {Option('cov', 'HC1')}."
        )

    def __reduce__(self) -> tuple[type[LeverageError], tuple[int]]:
        return LeverageError, (self.row_index,)


class Sandwich(NamedTuple):
    """The specification of a sandwich estimator."""

    kind: str
    """One of `HC_COVARIANCE_TYPES`, "HAC" (with `lags`) or "CR1" (with `clusters`)."""
    lags: int = 0
    clusters: Ints | None = None
    """The zero-based cluster index of each row."""
    nested_rank: int = 0
    """The rank of the absorbed factors nested in clusters, which the CR1 correction excludes."""
    second_clusters: Ints | None = None
    """The zero-based cluster index of each row in the second dimension of two-way clustering."""
    absorbed_codes: tuple[Ints, ...] = ()
    """Each row's level of each absorbed factor, which determine `nested_rank` on a subset."""

    @property
    def leverage_power(self) -> int:
        """The power of 1 − leverage by which each squared residual is divided."""
        return _LEVERAGE_POWERS.get(self.kind, 0)

    @property
    def cluster_dimensions(self) -> list[Ints]:
        """The cluster indices of each dimension. The list has 0, 1 or 2 entries."""
        return [codes for codes in (self.clusters, self.second_clusters) if codes is not None]

    @property
    def cluster_counts(self) -> list[int]:
        """The number of clusters in each dimension."""
        return [int(codes.max()) + 1 for codes in self.cluster_dimensions]

    def compute_signed_clusterings(self) -> list[tuple[int, Ints]]:
        """Return the (sign, cluster indices) pairs whose signed one-way meat matrices are summed.

        Two-way clustering adds both dimensions and subtracts their intersection.
        """
        clusterings = [(1, codes) for codes in self.cluster_dimensions]
        if len(clusterings) == 2:
            first_clusters, second_clusters = self.cluster_dimensions
            clusterings.append(
                (
                    -1,
                    _renumber_clusters(
                        first_clusters * (second_clusters.max() + 1) + second_clusters
                    ),
                )
            )
        return clusterings

    def select_rows(self, rows: Ints) -> Sandwich:
        """Return the estimator for the subset `rows`, with consecutive cluster indices."""
        clusters, second_clusters = (
            None if codes is None else _renumber_clusters(codes[rows])
            for codes in (self.clusters, self.second_clusters)
        )
        subset = self._replace(clusters=clusters, second_clusters=second_clusters)
        if not self.absorbed_codes:
            return subset
        row_set = RowSet(len(rows))
        factors = [
            FactorLevels(codes[rows], int(codes.max()) + 1, row_set)
            for codes in self.absorbed_codes
        ]
        return subset.discount_nested_factors(FactorAbsorber(factors, row_set))

    def copy_without_rows(self) -> Sandwich:
        """Return an estimator with the same `cluster_counts`, but without any row's cluster."""
        clusters, second_clusters = (
            None if codes is None else np.unique(codes)
            for codes in (self.clusters, self.second_clusters)
        )
        return self._replace(clusters=clusters, second_clusters=second_clusters, absorbed_codes=())

    def discount_nested_factors(self, absorber: FactorAbsorber | None) -> Sandwich:
        """Return the estimator with the `nested_rank` of the factors of ``absorb=``.

        A factor counts once if it is nested in either dimension of the clusters.
        """
        if absorber is None or self.clusters is None:
            return self
        rank = sum(
            sign * absorber.count_nested_rank(codes)
            for sign, codes in self.compute_signed_clusterings()
        )
        return self._replace(
            nested_rank=min(rank, absorber.output_rows.absorbed_rank - 1),
            absorbed_codes=tuple(factor.codes for factor in absorber.factors),
        )

    def get_df(self, df_resid: Any) -> Any:
        """Return the denominator df: `df_resid`, or G − 1 for the smallest cluster count G."""
        return df_resid if self.clusters is None else min(self.cluster_counts) - 1

    def compute_correction(self, n_obs: float, df_resid: Any) -> Any:
        """Return the small-sample correction factor of the meat matrix."""
        if self.clusters is not None:
            cluster_correction = 1 + np.divide(1, self.get_df(df_resid))
            return cluster_correction * (n_obs - 1) / (df_resid + self.nested_rank)
        return n_obs / df_resid if self.kind == "HC1" else 1.0

    def format_description(self) -> str:
        if self.clusters is not None:
            counts = " and ".join(f"{count:,}" for count in self.cluster_counts)
            name = "CR1" if self.second_clusters is None else "two-way CR1"
            return f"{name}, for {counts} clusters"
        return f"Newey-West, with {self.lags:,} lags" if self.kind == "HAC" else self.kind

    def compute_meat(self, solution: Solution) -> Floats:
        """Return the estimated covariance of the effects, with shape (rank, rank)."""
        row_set = solution.row_set
        correction = self.compute_correction(row_set.n_obs, solution.df_resid)
        if self.kind in HC_COVARIANCE_TYPES:
            return np.asarray(self._compute_hc_meat(solution) * correction)
        scales = row_set.weights * solution.residuals
        scores = solution.iter_basis_tiles(lambda rows, tile: (rows, tile * scales[rows]))
        if self.clusters is not None:
            return np.asarray(self._compute_cluster_meat(solution, scores) * correction)
        return _compute_hac_meat((tile for _, tile in scores), solution.model.rank, self.lags)

    def _compute_cluster_meat(
        self, solution: Solution, scores: Iterable[tuple[slice, Floats]]
    ) -> Floats:
        """Return the uncorrected meat from the `scores` (rank, rows) of each row range."""
        rank, row_count = solution.model.rank, solution.row_set.size
        meat = np.zeros((rank, rank))
        clusterings = self.compute_signed_clusterings()
        # In a panel the intersection has one row per cluster, so the scores are used without
        # cluster sums.
        cluster_counts = [int(codes.max()) + 1 for _, codes in clusterings]
        sums = [None if count == row_count else np.zeros((rank, count)) for count in cluster_counts]
        for rows, tile in scores:
            for (sign, codes), cluster_sums in zip(clusterings, sums, strict=True):
                if cluster_sums is None:
                    meat += sign * (tile @ tile.T)
                else:
                    add_level_sums(tile, codes[rows], np.ones(tile.shape[1]), cluster_sums)
        for (sign, _), cluster_sums in zip(clusterings, sums, strict=True):
            if cluster_sums is not None:
                meat += sign * (cluster_sums @ cluster_sums.T)
        if self.second_clusters is None:
            return meat
        return _repair_negative_variances(meat, solution.covariance_factor)

    def _compute_hc_meat(self, solution: Solution) -> Floats:
        row_set = solution.row_set
        variances = row_set.weights**2 / row_set.counts * solution.residuals**2
        if self.leverage_power:
            leverage_complement = 1 - solution.leverage
            if leverage_complement.min() < MIN_LEVERAGE_COMPLEMENT:
                raise LeverageError(int(leverage_complement.argmin()))
            variances /= leverage_complement**self.leverage_power

        def compute_tile_meat(rows: slice, basis_tile: Floats) -> Floats:
            basis_tile *= np.sqrt(variances[rows])
            return basis_tile @ basis_tile.T

        return np.asarray(sum(solution.iter_basis_tiles(compute_tile_meat)))


def _compute_hac_meat(score_tiles: Iterable[Floats], rank: int, lags: int) -> Floats:
    """Return the Newey-West meat from the consecutive `score_tiles`, each of shape (rank, rows).

    Two rows at lag k share lags + 1 − k sliding windows, which reproduces Bartlett's weights.
    """
    window_size = lags + 1
    meat = np.zeros((rank, rank))
    preceding_scores = np.zeros((rank, window_size))
    for tile in chain(score_tiles, [np.zeros((rank, lags))]):
        scores = np.hstack((preceding_scores, tile))
        preceding_scores = scores[:, -window_size:]
        prefix_sums = scores.cumsum(axis=1)
        window_sums = prefix_sums[:, window_size:] - prefix_sums[:, :-window_size]
        meat += window_sums @ window_sums.T
    return meat / window_size


def _renumber_clusters(codes: Ints) -> Ints:
    return np.unique(codes, return_inverse=True)[1]


def _repair_negative_variances(meat: Floats, T: Floats) -> Floats:
    """Return `meat`, adjusted if the coefficients' covariance Tᵀ `meat` T has a negative variance.

    The adjustment sets the negative eigenvalues of that covariance to zero. The adjustment depends
    on the units of the columns, so it is not applied to an indefinite matrix with a positive
    diagonal.
    """
    covariance = T.T @ meat @ T
    if covariance.diagonal().min() >= 0:
        return meat
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    adjustment = np.linalg.solve(T.T, eigenvectors * np.sqrt(-eigenvalues.clip(max=0)))
    return np.asarray(meat + adjustment @ adjustment.T)


class EffectCovariance(NamedTuple):
    """The covariance of the effects, with the denominator `df` of tests that use it.

    The covariance is the `meat` matrix of the sandwich estimator `kind`, or σ²I if `meat` is None.
    """

    df: float
    meat: Floats | None = None
    kind: str = ""
    is_two_way: bool = False

    @classmethod
    def from_solution(cls, solution: Solution, sandwich: Sandwich | None) -> EffectCovariance:
        if sandwich is None or solution.model.rss == 0 or not solution.model.rank:
            return cls(solution.df_resid)
        return cls(
            sandwich.get_df(solution.df_resid),
            sandwich.compute_meat(solution),
            sandwich.kind,
            sandwich.second_clusters is not None,
        )

    def compute_factor(self) -> tuple[Floats, Floats]:
        """Return a matrix L and a vector of signs s such that Lᵀ diag(s) L equals `meat`.

        Only two-way clustering can produce a negative sign.
        """
        assert self.meat is not None
        eigenvalues, eigenvectors = np.linalg.eigh(self.meat)
        signs = np.where(eigenvalues < -_EIGENVALUE_TOLERANCE * eigenvalues[-1], -1.0, 1.0)
        return np.sqrt((signs * eigenvalues).clip(0))[:, None] * eigenvectors.T, signs
