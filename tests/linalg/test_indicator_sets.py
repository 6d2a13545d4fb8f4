import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.linalg.indicator_sets import find_indicator_sets
from partialf.matrix.design_matrix import DesignMatrix
from partialf.search import initialization
from partialf.sources.rows import RowSet

ROW_COUNT = 400
RNG = np.random.default_rng(0)


def generate_indicators(level_count):
    return np.eye(level_count)[RNG.integers(level_count, size=ROW_COUNT)]


def test_find_indicator_sets_with_incomplete_and_numeric_columns_returns_only_complete_sets():
    broken_set = generate_indicators(2)
    broken_set[-1] = 0
    blocks = [
        generate_indicators(3),
        RNG.standard_normal((ROW_COUNT, 1)),
        generate_indicators(3)[:, 1:],
        generate_indicators(4),
        broken_set,
        generate_indicators(2),
    ]
    X = DesignMatrix.from_array(np.hstack(blocks), RowSet(ROW_COUNT))
    assert find_indicator_sets(X) == [slice(0, 3), slice(6, 10), slice(12, 14)]


@pytest.mark.parametrize(
    "options",
    [{}, {"groups": np.arange(80) // 4}, {"weights": np.linspace(1, 5, ROW_COUNT)}],
    ids=["columns", "groups", "weights"],
)
def test_backward_with_indicator_sets_equals_search_on_qr_of_rows(monkeypatch, options):
    blocks = [generate_indicators(4) for _ in range(18)]
    X = np.hstack([*blocks[:9], RNG.standard_normal((ROW_COUNT, 8)) + 50, *blocks[9:]])
    y = X[:, [3, 4, 37, 79]].sum(axis=1) + RNG.standard_normal(ROW_COUNT)
    selection = pf.backward(X, y, **options)
    monkeypatch.setattr(initialization, "find_indicator_sets", lambda _: [])
    expected = pf.backward(X, y, **options)
    assert list(selection.steps["term"]) == list(expected.steps["term"])
    for column in ("df_num", "f", "rss", "r2"):
        assert_allclose(selection.steps[column], expected.steps[column], rtol=1e-8, atol=1e-10)
