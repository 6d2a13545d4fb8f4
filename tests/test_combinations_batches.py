"""`select_many` with each pair of options, against single calls on the rows of a float64 array."""

import io
from itertools import combinations, count

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.errors import ParameterError
from tests.genotypes import draw_genotypes
from tests.input_formats import (
    CONVERTERS,
    apply_block_sizes,
    build_windows,
    convert_input,
    parse_column_indices,
    restrict_values,
)

ROW_COUNT = 110
RNG = np.random.default_rng(0)
COUNTS = draw_genotypes(RNG, ROW_COUNT, 9, min_frequency=0.35)
IS_MISSING = RNG.random(COUNTS.shape) < 0.02
COVARIATE = RNG.standard_normal(ROW_COUNT)
RESPONSES = 2 * COUNTS[:, [2, 6]] + COUNTS[:, [4, 3]] + RNG.lognormal(0, 0.5, (ROW_COUNT, 2))
GROUPS = RNG.choice(["a", "b"], ROW_COUNT)
CLUSTERS = RNG.integers(20, size=ROW_COUNT)
WEIGHTS = RNG.integers(1, 4, ROW_COUNT)
WINDOWS = [(0, 5), (3, 9)]
SEARCHES = frozendict(both=pf.stepwise, forward=pf.forward, backward=pf.backward)
OPTIONS = frozendict(
    by={"by": GROUPS},
    windows={"windows": WINDOWS},
    weights={"weights": WEIGHTS},
    frequencies={"frequencies": WEIGHTS},
    drop={"missing": "drop"},
    mean={"missing": "mean"},
    time={"time": RNG.permutation(ROW_COUNT)},
    HC3={"cov": "HC3"},
    HAC={"cov": "HAC", "lags": 2},
    clusters={"clusters": CLUSTERS},
    absorb={"absorb": RNG.integers(4, size=ROW_COUNT)},
    covariates={"covariates": COVARIATE},
    AR={"correlation": pf.AR(1)},
    bic={"criterion": "bic"},
)
INVALID_PAIRS = frozendict(
    {
        ("frequencies", "HAC"): "one row per observation",
        ("frequencies", "AR"): "one row per observation",
        ("drop", "HAC"): "requires consecutive rows",
        ("drop", "AR"): "requires consecutive rows",
        ("HC3", "clusters"): "cannot be combined with cov",
        ("HC3", "AR"): "cannot be combined with cov",
        ("HC3", "bic"): "cannot be combined with cov",
        ("HAC", "clusters"): "cannot be combined with cov",
        ("HAC", "AR"): "cannot be combined with cov",
        ("HAC", "bic"): "cannot be combined with cov",
        ("clusters", "AR"): "cannot be combined with clusters",
        ("clusters", "bic"): "cannot be combined with clusters",
        ("absorb", "AR"): "cannot be combined with absorb",
    }
)
VALID_PAIRS = [
    (first, second)
    for first, second in combinations(OPTIONS, 2)
    if OPTIONS[first].keys().isdisjoint(OPTIONS[second]) and (first, second) not in INVALID_PAIRS
]


def list_batch_cases():
    """Return each valid pair of options, with input formats and directions in rotation.

    Each format also has one case with `by` and `windows`, and one with `missing` as well.
    """
    formats, directions = list(CONVERTERS), list(SEARCHES)
    option_sets = [
        *[("by", "windows")] * len(formats),
        *[("by", "windows", "mean")] * len(formats),
        *VALID_PAIRS,
    ]
    return [
        pytest.param(
            names,
            formats[index % len(formats)],
            directions[index % len(directions)],
            index % 5 == 0,
            id=f"{'+'.join(names)}-{formats[index % len(formats)]}",
        )
        for index, names in enumerate(option_sets)
    ]


def merge_options(names):
    return {key: value for name in names for key, value in OPTIONS[name].items()}


def build_counts(options):
    """Return the counts, with missing values if `options` has a policy for them."""
    return np.where(IS_MISSING, np.nan, COUNTS) if "missing" in options else COUNTS


def select_option_rows(options, rows):
    return {
        name: value[rows] if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }


def save_and_load(batch):
    file = io.BytesIO()
    batch.save(file)
    return pf.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("option_names", "input_format", "direction", "use_small_blocks"), list_batch_cases()
)
def test_select_many_with_valid_options_equals_single_calls(
    tmp_path, option_names, input_format, direction, use_small_blocks
):
    options = merge_options(option_names)
    by, windows = options.pop("by", None), options.pop("windows", None)
    counts = restrict_values(build_counts(options), input_format)
    X, input_options = convert_input(counts, input_format, tmp_path)
    updates = []
    with apply_block_sizes(input_format, use_small_blocks):
        batch = pf.select_many(
            X,
            RESPONSES,
            by,
            windows and build_windows(X, windows),
            direction,
            progress=lambda *update: updates.append(update),
            **options | input_options,
        )
    assert updates[-1] == (len(batch), len(batch))
    assert (np.diff(updates, axis=0) >= 0).all()

    expected_selections = []
    for key in batch.keys():  # noqa: SIM118
        response, rows = (key, slice(None)) if by is None else (key[0], by == key[1])
        columns = np.arange(*windows[response]) if windows else np.arange(counts.shape[1])
        expected = SEARCHES[direction](
            counts[rows][:, columns], RESPONSES[rows, response], **select_option_rows(options, rows)
        )
        expected_selections.append(expected)
        selection = batch[key]
        assert parse_column_indices(selection.selected) == columns[expected.selected].tolist()
        assert_allclose(selection.fit.coef, expected.fit.coef, rtol=1e-6)
        assert_allclose(selection.fit.stderr, expected.fit.stderr, rtol=1e-6)
    expected_f = np.concatenate([selection.steps["f"] for selection in expected_selections])
    assert_allclose(batch.steps["f"], expected_f, rtol=1e-6, atol=1e-9)
    expected_r2 = [selection.fit.r2 for selection in expected_selections]
    assert_allclose(batch.table["r2"], expected_r2, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("by", [None, GROUPS], ids=["responses", "groups"])
@pytest.mark.parametrize("option_names", INVALID_PAIRS, ids="+".join)
def test_select_many_with_incompatible_options_raises_parameter_error(option_names, by):
    options = merge_options(option_names)
    with pytest.raises(ParameterError, match=INVALID_PAIRS[option_names]):
        pf.select_many(build_counts(options), RESPONSES, by, **options)


@pytest.mark.parametrize("input_format", CONVERTERS)
def test_predict_of_loaded_batch_equals_weighted_least_squares(tmp_path, input_format):
    counts = restrict_values(COUNTS, input_format)
    X, _ = convert_input(counts, input_format, tmp_path)
    batch = pf.select_many(X, RESPONSES, GROUPS, build_windows(X, WINDOWS), weights=WEIGHTS)
    predictions = save_and_load(batch).predict(X, by=GROUPS)
    for response, group in batch.keys():  # noqa: SIM118
        rows = group == GROUPS
        columns = parse_column_indices(batch[response, group].selected)
        A = np.column_stack([np.ones(rows.sum()), counts[rows][:, columns]])
        sqrt_weights = np.sqrt(WEIGHTS[rows])
        coef, *_ = np.linalg.lstsq(
            A * sqrt_weights[:, None], RESPONSES[rows, response] * sqrt_weights
        )
        assert_allclose(predictions[rows, response], A @ coef, rtol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        pd.to_datetime(["2020-01-01", "2020-02-01"]),
        pd.period_range("2020Q1", periods=2, freq="Q"),
        pd.interval_range(0, 2),
    ],
    ids=["date", "period", "interval"],
)
@pytest.mark.parametrize("y", [RESPONSES, RESPONSES[:, 0]], ids=["responses", "one response"])
def test_loaded_batch_with_keys_saved_as_strings_accepts_original_keys(labels, y):
    batch = pf.select_many(COUNTS, y, by=pd.Series(labels[(GROUPS == "b") * 1]))
    loaded_batch = save_and_load(batch)
    for key in batch.keys():  # noqa: SIM118
        assert_allclose(loaded_batch[key].predict(COUNTS), batch[key].predict(COUNTS))


@pytest.mark.parametrize("convert_table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "options", [{"exclude": ["unit", "site"]}, {"clusters": ["site", "unit"]}], ids=str
)
def test_refit_of_group_with_cluster_label_equals_ols(convert_table, options):
    columns = {"x": COUNTS[:, 2], "y": RESPONSES[:, 0], "group": GROUPS, "unit": CLUSTERS}
    table = convert_table(columns | {"site": np.arange(ROW_COUNT) % 15})
    fit = pf.select_many(table, "y", by="group", **options)["b"].refit(clusters="unit")
    rows = GROUPS == "b"
    expected = pf.ols(COUNTS[rows, 2:3], RESPONSES[rows, 0], clusters=CLUSTERS[rows])
    assert_allclose(fit.stderr, expected.stderr)


@pytest.mark.parametrize(
    "option_names", [(), ("by",), ("windows",), ("HC3",), ("AR",), ("by", "mean")], ids="+".join
)
def test_select_many_with_raising_progress_callback_propagates_value_error(option_names):
    call_indices = count()

    def cancel_first_update(completed_count, total):
        if next(call_indices) == 0:
            raise ValueError("cancelled by the callback")

    with pytest.raises(ValueError, match="cancelled by the callback"):
        pf.select_many(
            COUNTS, RESPONSES, progress=cancel_first_update, **merge_options(option_names)
        )
