"""Default splits keep dependent rows together."""

import numpy as np
import pytest

from partialf.errors import ParameterError
from partialf.inference.splits import Dependence, draw_random_splits, resolve_cv_splits
from partialf.sources.rows import RowSet

DATES = np.arange(40).repeat(12)
FIRMS = np.tile(np.arange(12), 40)
ROWS = RowSet(480)


def draw_folds(dependence, cv=None, row_set=ROWS):
    return resolve_cv_splits(cv, row_set, np.zeros(480), np.random.default_rng(0), dependence)


def draw_halves(dependence, row_set=ROWS):
    return draw_random_splits(row_set, 30, 0.5, np.random.default_rng(0), dependence)


def compute_distance(split, codes):
    """Return the smallest difference between a training code and a test code."""
    return np.abs(codes[split.train.indices, None] - codes[split.test.indices]).min()


@pytest.mark.parametrize("draw_splits", [draw_folds, draw_halves])
@pytest.mark.parametrize(
    ("dependence", "separated_codes", "distance"),
    [
        (Dependence(DATES, []), [DATES], 5),
        (Dependence(DATES, [DATES]), [DATES], 5),
        (Dependence(DATES, [DATES // 3]), [DATES // 3], 2),
        (Dependence(DATES, [FIRMS]), [FIRMS], 1),
        (Dependence(DATES, [FIRMS % 2]), [DATES], 5),
        (Dependence(None, [FIRMS]), [FIRMS], 1),
        (Dependence(None, [FIRMS, FIRMS // 2]), [FIRMS // 2], 1),
        (Dependence(None, [FIRMS, DATES]), [FIRMS, DATES], 1),
        (Dependence(DATES, [FIRMS, DATES]), [FIRMS, DATES], 1),
        (Dependence(None, [], lags=30), [np.arange(480)], 31),
    ],
)
def test_cv_and_random_splits_with_dependent_rows_separate_training_and_test_units(
    draw_splits, dependence, separated_codes, distance
):
    splits = draw_splits(dependence)
    for codes in separated_codes:
        assert min(compute_distance(split, codes) for split in splits) >= distance
    test_rows = np.concatenate([split.test.indices for split in splits])
    assert len(np.unique(test_rows)) > 470
    if draw_splits is draw_folds:
        assert np.array_equal(np.sort(test_rows), np.arange(480))


def test_resolve_cv_splits_with_frequencies_and_groups_keeps_entire_rows():
    row_set = RowSet(480, frequencies=np.full(480, 3.0))
    for split in draw_folds(Dependence(None, [FIRMS]), 4, row_set):
        assert (split.train.row_set.n_obs, split.test.row_set.n_obs) == (1080, 360)


def test_resolve_cv_splits_with_six_groups_defaults_to_one_fold_per_group():
    assert len(draw_folds(Dependence(None, [FIRMS // 2]))) == 6


@pytest.mark.parametrize("cv", [1, 13])
def test_resolve_cv_splits_with_fold_count_outside_group_range_raises_parameter_error(cv):
    with pytest.raises(ParameterError, match=r"cv.*groups \(12\)"):
        draw_folds(Dependence(None, [FIRMS]), cv)


def test_draw_random_splits_with_three_groups_raises_parameter_error():
    with pytest.raises(ParameterError, match="at least 4 groups; got 3"):
        draw_halves(Dependence(None, [FIRMS % 3]))


def test_resolve_cv_splits_with_dependent_rows_keeps_explicit_splits():
    train, test = np.arange(0, 480, 2), np.arange(1, 480, 2)
    (split,) = draw_folds(Dependence(DATES, [FIRMS]), [(train, test)])
    assert np.array_equal(split.train.indices, train)
    assert np.array_equal(split.test.indices, test)
