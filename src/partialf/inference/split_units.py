"""The sets of dependent rows that a split assigns together: periods and groups."""

from itertools import pairwise
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Ints

# A random split has at least two groups in each set, as a clustered test requires.
_MIN_SAMPLED_GROUPS = 4
# Time blocks replace a grouping only if its groups permit this many blocks.
_MIN_ALIGNED_BLOCKS = 10
# One gap contains at most this fraction of the periods.
_MAX_GAP_FRACTION = 1 / 8
# The test set of a series varies in size by this fraction, so that random splits differ.
_SERIES_SIZE_VARIATION = 0.3


class Dependence(NamedTuple):
    """The periods and groups of dependent rows, which a train/test split must not divide."""

    periods: Ints | None
    """The non-decreasing rank of each row's time."""
    groupings: list[Ints]
    """The zero-based group of each row, for each of up to two groupings."""
    lags: int | None = None
    """The lags of a HAC estimator. Without `periods`, each row is then one period."""


class SplitUnits(NamedTuple):
    """A partition of the rows into units, each of which is entirely in one set of a split."""

    codes: Ints
    """The zero-based unit of each row."""
    gap: int | None = None
    """The number of unused units between the sets if the units are in time order, or None."""
    min_set_size: int = 2
    """The minimum number of units in a set on which a test is computed."""

    @property
    def unit_count(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def name(self) -> str:
        return "groups" if self.gap is None else "periods"

    @property
    def is_series(self) -> bool:
        """Whether the units are periods with a mean of fewer than two rows, unlike a panel."""
        return self.gap is not None and 2 * self.unit_count > len(self.codes)

    def draw_fold_masks(
        self, fold_count: int, rng: np.random.Generator
    ) -> list[tuple[Flags, Flags]]:
        """Return the (train, test) row masks of `fold_count` folds with disjoint test sets."""
        ranks = self._draw_ranks(rng)
        unit_count = self.unit_count
        bounds = [fold * unit_count // fold_count for fold in range(fold_count + 1)]
        return [self._mask_range(ranks, start, stop) for start, stop in pairwise(bounds)]

    def draw_random_masks(
        self, train_fraction: float, rng: np.random.Generator
    ) -> tuple[Flags, Flags]:
        """Return the (train, test) row masks of one random split.

        The test periods are one contiguous range. In a series, the range is at the start or the
        end: if set A had a range on each side of set B, the difference between the two ranges of A
        would be determined by the data of B.
        """
        unit_count = self.unit_count
        used_count = unit_count - (self.gap or 0) * (1 if self.is_series else 2)
        test_fraction = 1 - train_fraction
        if self.is_series:
            test_fraction *= 1 + _SERIES_SIZE_VARIATION * rng.uniform(-1, 1)
        test_count = round(test_fraction * used_count)
        test_count = min(max(test_count, self.min_set_size), used_count - self.min_set_size)
        last_start = unit_count - test_count
        if self.gap is None:
            start = 0
        elif self.is_series:
            start = int(rng.choice((0, last_start)))
        else:
            start = min(max(int(rng.integers(unit_count)) - test_count // 2, 0), last_start)
        return self._mask_range(self._draw_ranks(rng), start, start + test_count)

    def _draw_ranks(self, rng: np.random.Generator) -> Ints:
        """Return the rank of each row's unit: in time order for periods, and random for groups."""
        return rng.permutation(self.unit_count)[self.codes] if self.gap is None else self.codes

    def _mask_range(self, ranks: Ints, start: int, stop: int) -> tuple[Flags, Flags]:
        """Return the (train, test) row masks that hold out the `ranks` in [start, stop)."""
        gap = self.gap or 0
        return (ranks < start - gap) | (ranks >= stop + gap), (ranks >= start) & (ranks < stop)


def resolve_split_units(dependence: Dependence, row_count: int) -> list[SplitUnits]:
    """Return up to two partitions into indivisible units, or [] for independent rows.

    A grouping declares that different groups are independent, so it takes precedence over time.
    Time blocks are used instead if they divide no group, or if there are too few groups to split.
    """
    groupings = _remove_nested_grouping([_renumber_codes(codes) for codes in dependence.groupings])
    periods = dependence.periods
    if periods is None and dependence.lags is not None:
        periods = np.arange(row_count)
    if periods is None or periods[0] == periods[-1]:
        return [SplitUnits(codes) for codes in groupings]

    periods = _renumber_codes(periods)
    uses_time = not groupings
    min_set_size = 1
    partitions = []
    for codes in groupings:
        group_count = codes.max() + 1
        merged_periods = _merge_linked_periods(periods, codes)
        required_count = min(_MIN_ALIGNED_BLOCKS, group_count, periods[-1] + 1)
        if merged_periods[-1] + 1 >= max(required_count, _MIN_SAMPLED_GROUPS):
            periods = merged_periods
            min_set_size = 2
            uses_time = True
        elif group_count < _MIN_SAMPLED_GROUPS:
            uses_time = True
        else:
            partitions.append(SplitUnits(codes))
    if uses_time:
        gap = _compute_gap(int(periods[-1]) + 1, dependence.lags or 0)
        partitions.append(SplitUnits(periods, gap, min_set_size))
    return partitions


def _renumber_codes(codes: Ints) -> Ints:
    return np.asarray(np.unique(codes, return_inverse=True)[1])


def _remove_nested_grouping(groupings: list[Ints]) -> list[Ints]:
    """Return `groupings` without the finer grouping if it is nested in the coarser grouping."""
    if len(groupings) < 2:
        return groupings
    coarse_codes, fine_codes = sorted(groupings, key=np.max)
    coarse_by_fine = np.empty(fine_codes.max() + 1, np.int64)
    coarse_by_fine[fine_codes] = coarse_codes
    return [coarse_codes] if np.array_equal(coarse_by_fine[fine_codes], coarse_codes) else groupings


def _merge_linked_periods(periods: Ints, groups: Ints) -> Ints:
    """Return each row's index among the shortest ranges of `periods` that divide no group."""
    last_periods = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(last_periods, groups, periods)
    range_ends = np.maximum.accumulate(last_periods[groups])
    return np.append(0, np.cumsum(periods[1:] > range_ends[:-1]))


def _compute_gap(period_count: int, lags: int) -> int:
    """Return the gap in periods, which is unbounded but sublinear in `period_count`."""
    return min(max(ceil(sqrt(period_count) / 2), lags), int(_MAX_GAP_FRACTION * period_count))
