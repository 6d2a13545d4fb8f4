"""Validation of `groups`, and the array layouts that prediction accepts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.errors import ParameterError


@pytest.mark.parametrize("groups", ["store", "abcde", 3])
def test_screen_with_scalar_groups_raises_parameter_error(groups):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((20, 6)), columns=[*"abcd", "store", "y"])
    with pytest.raises(ParameterError, match="one label per column") as error:
        pf.screen(table, "y", groups=groups)
    assert error.value.parameters == ["groups", "clusters", "absorb"]


@pytest.mark.parametrize("entry_order", [[0, 5], [5, 0]])
def test_predict_with_only_selected_columns_raises_in_any_entry_order(entry_order):
    X = np.random.default_rng(0).standard_normal((50, 8))
    y = X[:, entry_order] @ [10, 1]
    selection = pf.forward(X, y, max_terms=2)
    assert selection.selected == entry_order
    with pytest.raises(ValueError, match=r"X has 2 columns.*all training columns"):
        selection.predict(X[:, selection.selected])
    assert_allclose(selection.predict(X), y)
