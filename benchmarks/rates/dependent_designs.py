"""Simulated time series, panels and groups, whose candidates have the structure of the errors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import partialf as pf

BURN_IN = 50


class DependentDesign(NamedTuple):
    """A generator of null data, and the slope of column 0 at which power is measured."""

    draw_sample: Callable
    """Maps a generator to (X, y, options)."""
    slope: float


def draw_autoregression(rng, coefficient, shape):
    """Return AR(1) series along axis 0, with innovations of unit variance."""
    innovations = rng.standard_normal((shape[0] + BURN_IN, *shape[1:]))
    return signal.lfilter([1], [1, -coefficient], innovations, axis=0)[BURN_IN:]


def draw_series(rng, coefficient, is_dated=True, **options):
    values = draw_autoregression(rng, coefficient, (200, 31))
    index = pd.date_range("2000-01-01", periods=200) if is_dated else None
    return pd.DataFrame(values[:, 1:], index), values[:, 0], options


def draw_shuffled_walks(rng):
    """Draw random walks in random row order, with their dates in an excluded column."""
    X, y, _ = draw_series(rng, 1)
    order = rng.permutation(len(y))
    return (
        X.reset_index(names="date").iloc[order, [*range(1, 31), 0]],
        y[order],
        {"exclude": "date"},
    )


def draw_firm_panel(rng, firm_count=100, period_count=20, absorbs_firms=True):
    """Draw a panel with firm effects, and AR(0.8) values within each firm."""
    values = draw_autoregression(rng, 0.8, (period_count, firm_count, 11))
    values = (values + rng.standard_normal((firm_count, 11))).reshape(-1, 11)
    firms = np.tile(np.arange(firm_count), period_count)
    options = {"clusters": firms, "absorb": firms} if absorbs_firms else {"clusters": firms}
    return values[:, 1:], values[:, 0], options


def draw_factor_returns(rng):
    """Draw 60 dates × 50 assets. Each characteristic has a random return on each date."""
    X = rng.standard_normal((60, 50, 20))
    y = np.matvec(X, 0.2 * rng.standard_normal((60, 20))) + rng.standard_normal((60, 50))
    dates = np.arange(60).repeat(50)
    return X.reshape(3000, 20), y.ravel(), {"clusters": dates, "absorb": dates}


def draw_two_way_panel(rng):
    """Draw 40 firms × 30 dates, with an effect of each firm and of each date."""
    values = rng.standard_normal((30, 40, 21))
    values += rng.standard_normal((30, 1, 21)) + rng.standard_normal((40, 21))
    values = values.reshape(1200, 21)
    X = pd.DataFrame(values[:, 1:])
    X = X.assign(firm=np.tile(np.arange(40), 30), date=np.arange(30).repeat(40))
    return X, values[:, 0], {"clusters": ["firm", "date"]}


def draw_random_intercepts(rng):
    groups = np.arange(40).repeat(5)
    values = rng.standard_normal((200, 31)) + rng.standard_normal((40, 31))[groups]
    return values[:, 1:], values[:, 0], {"correlation": pf.RandomIntercept(groups)}


DESIGNS = frozendict(
    {
        "AR(0.5), date index": DependentDesign(partial(draw_series, coefficient=0.5), 0.4),
        "AR(0.9), date index": DependentDesign(partial(draw_series, coefficient=0.9), 0.5),
        "random walks, date index": DependentDesign(partial(draw_series, coefficient=1), 0.5),
        "random walks, excluded date column": DependentDesign(draw_shuffled_walks, 0.5),
        "random walks, `AR()`": DependentDesign(
            partial(draw_series, coefficient=1, is_dated=False, correlation=pf.AR()), 0.4
        ),
        "random walks, date index, `AR()`": DependentDesign(
            partial(draw_series, coefficient=1, correlation=pf.AR()), 0.4
        ),
        "AR(0.5), HAC": DependentDesign(partial(draw_series, coefficient=0.5, cov="HAC"), 0.6),
        "firms, `clusters`": DependentDesign(partial(draw_firm_panel, absorbs_firms=False), 0.2),
        "firms, `clusters` and `absorb`": DependentDesign(draw_firm_panel, 0.15),
        "small panel, `clusters` and `absorb`": DependentDesign(
            partial(draw_firm_panel, firm_count=40, period_count=5), 0.6
        ),
        "factor returns, `clusters` and `absorb`": DependentDesign(draw_factor_returns, 0.2),
        "firms and dates, two-way `clusters`": DependentDesign(draw_two_way_panel, 0.6),
        "40 groups, `RandomIntercept`": DependentDesign(draw_random_intercepts, 0.4),
    }
)
