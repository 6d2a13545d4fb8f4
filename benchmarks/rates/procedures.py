"""The public procedures at a 5% family-wise level, each of which returns its set of hits."""

import numpy as np

import partialf as pf
from benchmarks.rates.tables import ALPHA

PERMUTATION_COUNT = 39
SPLIT_COUNT = 4
PAIR_COLUMN_COUNT = 8


def find_holm_hits(X, y, **options):
    return _select_significant(pf.screen(X, y, **options).adjusted_pvalue("holm"))


def find_fdr_hits(X, y, **options):
    hits = pf.screen_hits(X, y, max_pvalue=0.01, **options)
    return set(hits["term"][hits["fdr"] <= ALPHA])


def find_window_hits(X, y, **options):
    windows = np.array([[0, X.shape[1]]])
    hits = pf.screen_windows(X, y[:, None], windows, PERMUTATION_COUNT, rng=0, **options)
    return set(hits["term"][hits["window_pvalue"] <= ALPHA])


def find_permutation_hits(X, y, **options):
    screening = pf.screen(X, y, permutations=PERMUTATION_COUNT, rng=0, **options)
    return _select_significant(screening.fwer_pvalue)


def find_pair_hits(X, y, **options):
    """Return the first term of each significant product among the leading columns of `X`."""
    hits = pf.screen_pairs(X[:, :PAIR_COLUMN_COUNT], y, **options)
    return set(hits["term"][hits["fdr"] <= ALPHA])


def find_stepwise_hits(X, y, **options):
    return set(pf.stepwise(X, y, **options).selected)


def find_hits_with_selected_covariates(X, y, covariates=None, **options):
    """Return the columns of `X` that `stepwise` selects if it starts from the `covariates`."""
    candidates = X if covariates is None else np.column_stack((X, covariates))
    start = list(range(X.shape[1], candidates.shape[1]))
    return find_stepwise_hits(candidates, y, start=start, **options) - set(start)


def find_resampling_hits(X, y, **options):
    table = pf.resample(X, y, splits=SPLIT_COUNT, rng=0, **options).table
    return set(table["term"][table["pvalue"] <= ALPHA])


def _select_significant(pvalues):
    return set(np.flatnonzero(pvalues <= ALPHA).tolist())
