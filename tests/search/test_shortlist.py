import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from partialf.search import batch, shortlist

COLUMN_COUNT = 403
KINDS = ["noise", "outliers", "ties", "near_ties", "near_collinear", "discrete", "strong_signal"]


def generate_data(seed, kind, row_count):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, COLUMN_COUNT))
    y = X[:, :3].sum(axis=1) + rng.standard_normal(row_count)
    if kind == "outliers":
        X[rng.integers(row_count, size=40), rng.integers(COLUMN_COUNT, size=40)] = 1e6
        y[1] += 50
    elif kind == "ties":
        X[:, 200:400] = -3 * X[:, :200] + 1
    elif kind == "near_ties":  # The differences are below the resolution of the int16 copy.
        X[:, 200:400] = X[:, :200] + 3e-5 * X[:, 200:400]
    elif kind == "near_collinear":
        X[:, 10:20] = X[:, :10] + 10.0 ** -np.arange(10) * X[:, 10:20]
        y += 1e4 * (X[:, 14] - X[:, 4])
    elif kind == "discrete":
        X = (X > 1.5).astype(np.float32)
        X[:, 7] = 1
    elif kind == "strong_signal":
        y += X[:, :6] @ 10.0 ** np.arange(6)
    return X, y


def record_shortlists(monkeypatch):
    """Enable shortlists on small data, and return a list that receives whether each is used."""
    outcomes = []
    covers_path = shortlist.Shortlist.covers_path

    def record_outcome(self, path):
        outcomes.append(covers_path(self, path))
        return outcomes[-1]

    monkeypatch.setattr(shortlist, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(shortlist.Shortlist, "covers_path", record_outcome)
    return outcomes


def assert_equals_float64_search(monkeypatch, selection, X, y, options):
    monkeypatch.setattr(batch, "supports_shortlist", lambda *_: False)
    expected = pf.forward(X, y, **options)
    assert selection.selected == expected.selected
    assert selection.stop_reason == expected.stop_reason
    assert selection.p_enter == expected.p_enter
    assert_allclose(selection.steps["f"], expected.steps["f"], rtol=1e-7)


@pytest.mark.large
@settings(max_examples=150)
@given(
    st.integers(0, 10**6),
    st.sampled_from(KINDS),
    st.sampled_from([15, 16, 17, 64, 201]),
    st.sampled_from([np.ascontiguousarray, np.asfortranarray, pd.DataFrame]),
    st.sampled_from(
        [
            {"p_enter": 1, "max_terms": 25},
            {"p_enter": 0.005},
            {"calibrate": False, "min_terms": 5},
            {"criterion": "ebic"},
            {"f_enter": 8, "start": [4]},
        ]
    ),
    st.sampled_from([{}, {"covariates": [1, 9]}, {"intercept": False}, {"weights": None}]),
)
def test_forward_with_compact_copy_equals_float64_search(
    seed, kind, row_count, convert_matrix, rule, data_options
):
    X, y = generate_data(seed, kind, row_count)
    X = convert_matrix(X)
    if "weights" in data_options:
        data_options = {"weights": np.resize([1.0, 0.0, 30.0, 0.1], row_count)}
    with pytest.MonkeyPatch.context() as monkeypatch:
        record_shortlists(monkeypatch)
        selection = pf.forward(X, y, **rule, **data_options)
        assert_equals_float64_search(monkeypatch, selection, X, y, rule | data_options)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.large
def test_forward_on_adversarial_data_uses_shortlist(monkeypatch, kind, order):
    X, y = generate_data(0, kind, 150)
    X = np.asarray(X, order=order)
    options = {"p_enter": 1, "max_terms": 12}
    outcomes = record_shortlists(monkeypatch)
    selection = pf.forward(X, y, **options)
    assert outcomes == [True]
    assert_equals_float64_search(monkeypatch, selection, X, y, options)


def test_forward_with_compact_copy_and_nan_raises_value_error_naming_column(monkeypatch):
    X, y = generate_data(0, "noise", 50)
    X[3, 311] = np.nan
    record_shortlists(monkeypatch)
    with pytest.raises(ValueError, match="311"):
        pf.forward(X, y, p_enter=1, max_terms=5)


@pytest.mark.parametrize("order", "CF")
def test_forward_with_threshold_stops_on_shortlist_at_same_step(monkeypatch, order):
    X, y = generate_data(1, "ties", 40)
    X = np.asarray(X, order=order)
    outcomes = record_shortlists(monkeypatch)
    selection = pf.forward(X, y, p_enter=0.001)
    assert outcomes == [True]
    assert selection.stop_reason == "threshold"
    assert_equals_float64_search(monkeypatch, selection, X, y, {"p_enter": 0.001})
