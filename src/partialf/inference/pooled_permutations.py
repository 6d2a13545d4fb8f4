"""Calibration of moderated tests by permutations that are pooled over the responses.

Small classes have too few permutations for any one response to be significant: two classes of 3
rows have 10 distinct permutations. Over thousands of responses, the same permutations sample the
far tail of the moderated test's null distribution. That tail is too heavy if the variances do not
follow the prior, as with a mixture of units, or with counts that are tied within a class.
"""

from collections.abc import Iterable

import numpy as np
from scipy import special

from partialf.arrays import Flags, Floats
from partialf.inference.distribution import compute_log_pvalue
from partialf.inference.moderation import VariancePrior
from partialf.inference.response_fit import ResponseFit, TermDesign

_MAX_PERMUTATIONS = 32
_MIN_PERMUTATIONS = 9
_MAX_DIRECTIONS = 256
# More permutations are drawn than used, since a small design has many duplicates.
_DRAW_COUNT = 96
# A permutation with a larger mean squared correlation with the term would be confounded with the
# term's effect.
_MAX_OVERLAP = 0.6
_MIN_RESIDUAL_SQUARED_NORM = 1e-6
# The number of extreme values from which the tail is extrapolated.
_TAIL_SIZE = 10
# The slope of the extrapolated ln p is divided by this factor, to account for estimation error.
_SCALE_MARGIN = 2.0
# The tail is accepted as nominal unless a count of extreme values has a Poisson p-value below this
# significance level.
_EXCESS_LEVEL = 0.01


def _draw_null_directions(design: TermDesign, rng: np.random.Generator) -> Floats:
    """Return distinct permutations of the tested directions, as (permutations, df_num, rows).

    The directions of each permutation are orthonormal, and orthogonal to the covariates. Unequally
    weighted rows need not be exchangeable, so their signs are flipped instead.
    """
    directions, df_num = design.directions, design.df_num
    covariates, row_count = design.basis[:-df_num], design.row_set.size
    uniforms = rng.random((_DRAW_COUNT, row_count))
    if design.row_set.has_unequal_weights:
        vectors = directions * np.sign(uniforms - 0.5)[:, None]
    else:
        vectors = directions[:, uniforms.argsort(axis=1)].transpose(1, 0, 2)
    vectors = vectors - vectors @ covariates.T @ covariates
    eigenvalues, eigenvectors = np.linalg.eigh(vectors @ vectors.mT)
    has_full_rank = eigenvalues[:, 0] > _MIN_RESIDUAL_SQUARED_NORM
    vectors = (eigenvectors.mT @ vectors)[has_full_rank]
    vectors /= np.sqrt(eigenvalues[has_full_rank, :, None])
    overlaps = np.square(vectors @ directions.T).sum(axis=(1, 2)) / df_num
    vectors = vectors[overlaps <= _MAX_OVERLAP]
    # Equal subspaces have equal projections of a random vector.
    keys = np.square(vectors @ rng.standard_normal(row_count)).sum(axis=1).round(9)
    distinct_indices = np.sort(np.unique(keys, return_index=True)[1])
    permutation_count = min(max(_MAX_DIRECTIONS // df_num, _MIN_PERMUTATIONS), _MAX_PERMUTATIONS)
    return np.asarray(vectors[distinct_indices[:permutation_count]])


def sample_null_tail(
    fits: Iterable[ResponseFit], prior: VariancePrior, is_significant: Flags, log_threshold: float
) -> tuple[Floats, int]:
    """Return the sorted ln p ≤ `log_threshold` of the permuted tests, and the total test count.

    A response that `is_significant` contributes its residuals without the term's effect, which
    would otherwise dominate the tail.
    """
    rng = np.random.default_rng(0)
    tails, test_count = [np.empty(0)], 0
    design, null_directions = None, np.empty((0, 0, 0))
    for fit in fits:
        if fit.design is not design:
            design = fit.design
            null_directions = _draw_null_directions(design, rng)
        df_num, df = design.df_num, design.df_resid
        effects = np.where(is_significant[fit.responses, None], 0.0, fit.effects)
        vectors = fit.residuals + effects @ design.directions
        products = null_directions.reshape(-1, vectors.shape[1]) @ vectors.T
        np.square(products, out=products)
        explained_squares = products.reshape(-1, df_num, len(vectors)).sum(axis=1)
        test_count += explained_squares.size
        # The moderated F exceeds the critical value iff `explained_squares` exceeds this bound.
        totals, moderated_df = np.vecdot(vectors, vectors), prior.moderate_df(df)
        critical_value = df_num * special.fdtri(df_num, moderated_df, -np.expm1(log_threshold))
        bounds = critical_value * prior.moderate_variances(totals / df, df)
        bounds /= 1 + critical_value / (df + prior.df)
        permutations, responses = (explained_squares > bounds).nonzero()
        explained_squares = explained_squares[permutations, responses]
        variances = (totals[responses] - explained_squares).clip(0) / df
        f = prior.compute_robust_f(explained_squares / df_num, variances, df_num, df)
        tails.append(compute_log_pvalue(f, df_num, moderated_df))
    tail = np.sort(np.concatenate(tails))
    return tail[tail <= log_threshold], test_count


def calibrate_log_pvalues(log_pvalues: Floats, null_tail: Floats, null_count: int) -> Floats:
    """Return `log_pvalues`, raised to their frequency among `null_count` permuted tests.

    `null_tail` contains the smallest permuted ln p in ascending order. Below `null_tail[0]`, ln p
    decreases at the rate of an exponential fit. Without a significant excess of small p-values,
    each p-value is only multiplied by the ratio of their observed to their expected count.
    """
    ranks = np.arange(1, len(null_tail) + 1)
    excess_pvalues = special.gammainc(ranks, null_count * np.exp(null_tail))
    if not (excess_pvalues < _EXCESS_LEVEL).any():
        observed_count = np.count_nonzero(null_count * np.exp(null_tail) <= _TAIL_SIZE)
        return np.minimum(log_pvalues + np.log(max(observed_count / _TAIL_SIZE, 1.0)), 0.0)
    extremes = null_tail[: _TAIL_SIZE + 1]
    scale = max((extremes[-1] - extremes).sum() / max(len(extremes) - 1, 1), 1.0)
    # Discrete data produces exact ties. The tolerance preserves ties under rounding error.
    frequencies = np.interp(log_pvalues * (1 - 1e-9), null_tail, np.log((ranks + 1) / null_count))
    frequencies += np.minimum(log_pvalues - null_tail[0], 0.0) / (_SCALE_MARGIN * scale)
    return np.asarray(np.maximum(log_pvalues, frequencies))
