"""One-step prediction errors of the held-out residuals of a time series.

A model of unrelated persistent series interpolates the level of the response, so its residuals are
smaller than the empty model's in any block of time, whereas its one-step errors are larger.
"""

from math import log
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from partialf.arrays import Floats, Ints

_MAX_ORDER = 4


class HeldOutErrors(NamedTuple):
    """The prediction errors of nested models on the test rows of one split."""

    indices: Ints
    """The ascending index of each test row among all rows."""
    weights: Floats
    counts: Floats
    """The number of held-out observations in each row."""
    values: Floats
    """The errors, of shape (model sizes, test rows)."""


def compute_innovations(blocks: list[HeldOutErrors]) -> list[HeldOutErrors]:
    """Return the errors of `blocks` that an autoregression on the preceding rows does not predict.

    BIC selects the order on the errors of the smallest model, and order 0 returns `blocks`. Each
    model size has its own coefficients, which all blocks share. Each block is a range of rows, and
    its first `order` rows are omitted.
    """
    max_order = min(_MAX_ORDER, (min(len(block.indices) for block in blocks) + 1) // 3)
    order = _select_order([block._replace(values=block.values[:1]) for block in blocks], max_order)
    if not order:
        return blocks
    filters = _fit_filters(_compute_lag_gram(blocks, order))
    return [
        HeldOutErrors(
            block.indices[order:],
            block.weights[order:],
            block.counts[order:],
            np.matvec(_get_windows(block, order), filters),
        )
        for block in blocks
    ]


def _get_windows(block: HeldOutErrors, order: int) -> Floats:
    """Return lags 0 to `order` of the errors, as (model sizes, rows from `order`, lags)."""
    return sliding_window_view(block.values, order + 1, axis=1)[..., ::-1]


def _compute_lag_gram(blocks: list[HeldOutErrors], order: int) -> Floats:
    """Return the weighted products of lags 0 to `order`, as (model sizes, lags, lags)."""
    gram = np.zeros((len(blocks[0].values), order + 1, order + 1))
    for block in blocks:
        windows = _get_windows(block, order)
        gram += (windows.mT * block.weights[order:]) @ windows
    return gram


def _fit_filters(gram: Floats) -> Floats:
    """Return the least-squares filter weights (model sizes, lags), which are 1 at lag 0."""
    coefficients = np.matvec(np.linalg.pinv(gram[:, 1:, 1:], hermitian=True), gram[:, 1:, 0])
    return np.hstack((np.ones((len(gram), 1)), -coefficients))


def _select_order(blocks: list[HeldOutErrors], max_order: int) -> int:
    """Return the order up to `max_order` with the smallest BIC, for `blocks` of one model size."""
    gram = _compute_lag_gram(blocks, max_order)
    scored_indices = [block.indices[max_order:] for block in blocks]
    row_count = len(np.unique(np.concatenate(scored_indices)))
    if not gram[0, 0, 0]:
        return 0
    penalized_squares = [gram[0, 0, 0]]
    for order in range(1, max_order + 1):
        leading_gram = gram[:, : order + 1, : order + 1]
        rss = np.vecdot(_fit_filters(leading_gram), leading_gram[:, 0]).item()
        penalized_squares.append(rss * np.exp(order * log(row_count) / row_count))
    return int(np.argmin(penalized_squares))
