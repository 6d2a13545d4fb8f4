"""Splits of the rows into a training set for a search and a test set for its evaluation."""

import reprlib
from collections.abc import Iterable
from itertools import product
from math import ceil
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError, TooFewRowsError
from partialf.inference.split_units import Dependence as Dependence
from partialf.inference.split_units import SplitUnits, resolve_split_units
from partialf.sources.rows import RowSet

_DEFAULT_FOLD_COUNT = 10
# With two partitions, every pair of their folds is a split.
_DEFAULT_TWO_WAY_FOLD_COUNT = 4
# NumPy's multivariate hypergeometric sampler requires a smaller population.
_MAX_HYPERGEOMETRIC_POPULATION = 10**9


class RowSelection(NamedTuple):
    """Ascending `indices` into a parent row set, and the `row_set` of those rows."""

    indices: Ints
    row_set: RowSet

    @classmethod
    def from_indices(cls, indices: Ints, parent: RowSet) -> RowSelection:
        """Return the rows of `parent` at `indices`."""
        return cls(indices, parent.select_rows(indices))


class SplitScheme(NamedTuple):
    """The method by which rows were assigned to the training set and the test set."""

    description: str
    """A noun phrase for printed results."""
    has_entire_units: bool = False
    """Whether groups or periods were assigned to the sets, instead of rows."""
    is_series: bool = False
    """Whether the test rows are one range of a time series."""


_RANDOM_ROWS = SplitScheme("shuffled rows")
_EXPLICIT_ROWS = SplitScheme("user-specified rows")


class TrainTestSplit(NamedTuple):
    """Two disjoint sets of observations. A row with a frequency above 1 can be in both sets."""

    train: RowSelection
    test: RowSelection
    scheme: SplitScheme = _EXPLICIT_ROWS


def format_folds(folds: list[TrainTestSplit]) -> str:
    """Return the number and the scheme of `folds`, for a printed result."""
    return f"{len(folds):,} folds of {folds[0].scheme.description}"


def draw_random_splits(
    row_set: RowSet,
    count: Any,
    train_fraction: float,
    rng: np.random.Generator,
    dependence: Dependence,
) -> list[TrainTestSplit]:
    """Return `count` random splits that each train on `train_fraction` of the observations.

    Under `dependence`, the fraction applies to the groups or periods of each partition.
    """
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
        raise ParameterError(
            t"{Option('splits')} must be a positive integer; got {count!r}. Omit "
            t"{Option('splits')} to use the default."
        )
    if partitions := resolve_split_units(dependence, row_set.size):
        splits = _draw_unit_splits(partitions, row_set, int(count), train_fraction, rng)
    else:
        counts = _count_observations(row_set)
        total = int(counts.sum())
        test_size = max(total - round(train_fraction * total), 1)
        splits = [
            _create_split(_sample_observations(counts, test_size, rng), row_set)
            for _ in range(int(count))
        ]
    _check_train_sizes(splits, row_set)
    return splits


def resolve_cv_splits(
    cv: Any, row_set: RowSet, y: Floats, rng: np.random.Generator, dependence: Dependence
) -> list[TrainTestSplit]:
    """Return the splits of `cv`: a fold count, a splitter, or (train, test) pairs of input rows.

    None is the default fold count. Only a fold count depends on `dependence`. `y` is the response
    on all input rows.
    """
    if cv is None or (isinstance(cv, Integral) and not isinstance(cv, bool)):
        fold_count = None if cv is None else int(cv)
        if partitions := resolve_split_units(dependence, row_set.size):
            splits = _draw_unit_folds(partitions, row_set, fold_count, rng)
        else:
            splits = _draw_folds(row_set, _DEFAULT_FOLD_COUNT if cv is None else int(cv), rng)
    else:
        if hasattr(cv, "get_n_splits"):
            cv = _run_splitter(cv, y)
        if isinstance(cv, str) or not np.iterable(cv):
            raise ParameterError(
                t"{Option('cv')} must be a fold count, a splitter or a list of (train, test); got "
                t"{cv!r}. For 5 folds, pass {Option('cv', 5)}."
            )
        row_by_input = np.full(len(y), -1)
        row_by_input[row_set.indices] = np.arange(row_set.size)
        splits = [_parse_split(index, pair, row_by_input, row_set) for index, pair in enumerate(cv)]
    if not splits:
        raise ParameterError(
            t"{Option('cv')} is empty: got 0 splits. Pass at least one (train, test) pair."
        )
    _check_train_sizes(splits, row_set)
    return splits


def _draw_unit_splits(
    partitions: list[SplitUnits],
    row_set: RowSet,
    count: int,
    train_fraction: float,
    rng: np.random.Generator,
) -> list[TrainTestSplit]:
    for units in partitions:
        _check_unit_count(units, 2 * units.min_set_size)
    masks = (
        [units.draw_random_masks(train_fraction, rng) for units in partitions] for _ in range(count)
    )
    return _intersect_masks(masks, partitions, row_set)


def _draw_unit_folds(
    partitions: list[SplitUnits], row_set: RowSet, fold_count: int | None, rng: np.random.Generator
) -> list[TrainTestSplit]:
    """Return `fold_count` folds per partition. None is the default, limited by the unit count."""
    default_count = _DEFAULT_FOLD_COUNT if len(partitions) == 1 else _DEFAULT_TWO_WAY_FOLD_COUNT
    masks = []
    for units in partitions:
        _check_unit_count(units, units.min_set_size + 1)
        unit_count = units.unit_count
        resolved_fold_count = min(default_count, unit_count) if fold_count is None else fold_count
        min_count = ceil(unit_count / (unit_count - units.min_set_size))
        if not min_count <= resolved_fold_count <= unit_count:
            raise ParameterError(
                t"{Option('cv')} must be at least {min_count}, and at most the number of "
                t"{units.name} ({unit_count:,}), since each fold consists of entire {units.name}; "
                t"got {resolved_fold_count}. Pass a fold count in that range."
            )
        masks.append(units.draw_fold_masks(resolved_fold_count, rng))
    return _intersect_masks(product(*masks), partitions, row_set)


def _check_unit_count(units: SplitUnits, min_count: int) -> None:
    if units.unit_count < min_count:
        raise ParameterError(
            t"Splits into entire {units.name} require at least {min_count} {units.name}; got "
            t"{units.unit_count}. Pass the grouping as a factor in {Option('covariates')} instead."
        )


def _intersect_masks(
    masks: Iterable[Iterable[tuple[Flags, Flags]]], partitions: list[SplitUnits], row_set: RowSet
) -> list[TrainTestSplit]:
    """Return a split for each element of `masks`, which has one (train, test) per partition.

    A row is in a set only if every partition assigns the row to that set, so that the sets share no
    unit of any partition. A split with an empty set is omitted.
    """
    scheme = _build_scheme(partitions)
    splits = []
    for pairs in masks:
        is_train, is_test = np.all(list(pairs), axis=0)
        if is_train.any() and is_test.any():
            train = RowSelection.from_indices(np.flatnonzero(is_train), row_set)
            test = RowSelection.from_indices(np.flatnonzero(is_test), row_set)
            splits.append(TrainTestSplit(train, test, scheme))
    if not splits:
        raise ParameterError(
            t"Two-way {Option('clusters')} requires a split whose training and test rows differ in "
            t"both dimensions; got 0 such splits. Cluster by one dimension, or pass (train, test) "
            t"pairs as {Option('cv')}."
        )
    return splits


def _build_scheme(partitions: list[SplitUnits]) -> SplitScheme:
    descriptions = []
    for units in partitions:
        if units.gap is None:
            descriptions.append("entire groups")
        elif units.gap:
            descriptions.append(f"time blocks with a gap of {units.gap:,}")
        else:
            descriptions.append("time blocks")
    is_series = len(partitions) == 1 and partitions[0].is_series
    return SplitScheme(" crossed with ".join(descriptions), True, is_series)


def _count_observations(row_set: RowSet) -> Ints:
    """Return the sampling units per row. A fractional frequency is divided into equal units."""
    return np.ceil(row_set.counts).astype(np.int64)


def _sample_observations(counts: Ints, size: int, rng: np.random.Generator) -> Ints:
    """Draw `size` observations without replacement, and return the number from each row."""
    total = counts.sum()
    if total >= _MAX_HYPERGEOMETRIC_POPULATION:  # At this scale an approximate size suffices.
        return rng.binomial(counts, size / total)
    method: Any = "count" if total <= 10 * len(counts) else "marginals"
    return np.asarray(rng.multivariate_hypergeometric(counts, size, method=method))


def _create_split(test_counts: Ints, row_set: RowSet) -> TrainTestSplit:
    """Return the split that holds out `test_counts` observations of each row.

    Rows of a frequency table differ by their response, so assigning entire rows would be biased.
    """
    total_counts = _count_observations(row_set)

    def select_observations(counts: Ints) -> RowSelection:
        indices, subset = RowSelection.from_indices(counts.nonzero()[0], row_set)
        if subset.frequencies is not None:
            frequencies = subset.frequencies / total_counts[indices] * counts[indices]
            subset = RowSet(
                subset.size,
                subset.selection,
                subset.precision_weights,
                frequencies,
                subset.is_centred,
            )
        return RowSelection(indices, subset)

    train = select_observations(total_counts - test_counts)
    return TrainTestSplit(train, select_observations(test_counts), _RANDOM_ROWS)


def _draw_folds(row_set: RowSet, fold_count: int, rng: np.random.Generator) -> list[TrainTestSplit]:
    remaining_counts = _count_observations(row_set)
    if not 2 <= fold_count <= remaining_counts.sum():
        raise ParameterError(
            t"{Option('cv')} must be at least 2, and at most the number of observations "
            t"({remaining_counts.sum():,}); got {fold_count}. Pass a fold count in that range."
        )
    splits = []
    for remaining_folds in range(fold_count, 0, -1):
        test_size = int(remaining_counts.sum()) // remaining_folds
        test_counts = _sample_observations(remaining_counts, test_size, rng)
        remaining_counts = remaining_counts - test_counts
        splits.append(_create_split(test_counts, row_set))
    return splits


def _run_splitter(splitter: Any, y: Floats) -> list[Any]:
    """Return the (train, test) pairs of a scikit-learn `splitter`."""
    try:
        return list(splitter.split(np.empty((len(y), 1)), y))
    except ValueError as error:
        fix = t"Adjust the parameters of the splitter, or pass a fold count as {Option('cv')}."
        if "groups" in str(error):
            fix = t"Pass cv=list(splitter.split(X, y, groups))."
        raise ParameterError(
            t"The splitter in {Option('cv')} failed on {len(y):,} rows: {str(error).rstrip('.')}. "
            t"{fix}"
        ) from error


def _parse_split(index: int, pair: Any, row_by_input: Ints, row_set: RowSet) -> TrainTestSplit:
    """Validate element `index` of cv, and convert its input rows to rows of `row_set`.

    `row_by_input` contains the index in `row_set` of each input row, or −1 for an excluded row.
    """
    input_count = len(row_by_input)

    def parse_rows(rows: Any) -> Ints | None:
        rows = np.asarray(rows)
        if rows.dtype == bool and rows.shape == (input_count,):
            return np.flatnonzero(rows)
        if rows.ndim != 1:
            return None
        if rows.size and (
            rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= input_count
        ):
            return None
        return np.asarray(rows, np.int64)

    parsed_rows = [parse_rows(rows) for rows in pair] if np.iterable(pair) else []
    input_rows = [rows for rows in parsed_rows if rows is not None]
    if not len(parsed_rows) == len(input_rows) == 2:
        raise ParameterError(
            t"Split {index} of {Option('cv')} must be a (train, test) pair of Boolean masks, or of "
            t"row indices from 0 to {input_count - 1}; got {reprlib.repr(pair)}. Pass two masks of "
            t"length {input_count:,}, or two integer arrays in that range."
        )
    occurrences = np.bincount(np.concatenate(input_rows))
    if occurrences.max(initial=0) > 1:
        raise ParameterError(
            t"Split {index} of {Option('cv')} must contain each row at most once, in train or in "
            t"test; row {occurrences.argmax()} occurs {occurrences.max()} times. Remove its "
            t"duplicates."
        )
    selections: list[RowSelection] = []
    for name, rows in zip(("train", "test"), input_rows, strict=True):
        indices = np.sort(row_by_input[rows])
        indices = indices[indices >= 0]
        if not len(indices):
            raise ParameterError(
                t"Split {index} of {Option('cv')} must have at least one {name} row that is not "
                t"excluded by a missing value or a zero weight; got none. Add such a row, or "
                t"remove that split."
            )
        selections.append(RowSelection.from_indices(indices, row_set))
    train, test = selections
    return TrainTestSplit(train, test)


def _check_train_sizes(splits: list[TrainTestSplit], row_set: RowSet) -> None:
    min_size = 2 + row_set.is_centred
    for index, split in enumerate(splits):
        train = split.train
        if train.row_set.n_obs < min_size:
            raise TooFewRowsError(
                t"Too few rows: a search requires {min_size} training observations; split {index} "
                t"has {train.row_set.n_obs:g} of n_samples = {row_set.n_obs:g}. Use more rows, or "
                t"larger training sets in {Option('cv')}."
            )
