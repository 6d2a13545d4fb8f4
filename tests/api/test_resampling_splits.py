"""`Resampling.selections` and `held_out_predictions` against one search per split."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.sklearn import AveragedRegressor


@pytest.mark.parametrize(
    "options", [{}, {"missing": "drop"}, {"time": "day", "missing": "mean"}, {"interactions": True}]
)
def test_resample_with_explicit_splits_equals_search_on_each_training_set(options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((120, 4)), columns=list("abcd"))
    data["y"] = data.a + data.b * (1 + data.a) + 0.3 * data.c + rng.standard_normal(120)
    data["day"] = rng.permutation(120)
    if "missing" in options:
        data.loc[[3, 50], "y"] = np.nan
    rows = np.arange(120)
    test_sets = rows[:40], rows[20:70], rows[80:]
    splits = [(np.setdiff1d(rows, test), test) for test in test_sets]
    result = pf.resample(data, "y", cv=splits, p_enter=0.01, **options)
    predictions = pd.DataFrame(np.nan, rows, range(3))
    for index, (train, test) in enumerate(splits):
        expected = pf.stepwise(data.iloc[train], "y", p_enter=0.01, **options)
        assert result.selections[index] == expected.selected
        predictions.loc[test, index] = expected.predict(data.iloc[test])
    assert_allclose(result.held_out_predictions, predictions.mean(axis=1).mask(data.y.isna()))


def test_held_out_predictions_of_pickled_estimator_raises_value_error():
    X = np.random.default_rng(0).standard_normal((60, 4))
    estimator = AveragedRegressor(splits=20).fit(X[:, :3], X[:, 0] + X[:, 3])
    restored = pickle.loads(pickle.dumps(estimator))
    assert estimator.resampling_.held_out_predictions.shape == (60,)
    with pytest.raises(ValueError, match="held_out_predictions requires the training rows"):
        _ = restored.resampling_.held_out_predictions
