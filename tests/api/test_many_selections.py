"""Compare each model of `select_many` with the single call on the same rows and candidates."""

import io
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import KFold

import partialf as pf
from partialf.errors import ParameterError
from partialf.inputs import row_subsets
from tests.genotypes import draw_genotypes, write_plink_files

SEARCH_FUNCTIONS = {"both": pf.stepwise, "forward": pf.forward, "backward": pf.backward}
FORMAT_3_PATH = Path(__file__).parents[1] / "results" / "format-3.json"


def assert_tables_equal(actual, expected):
    for name in expected.columns:
        if expected[name].dtype.kind == "f":
            assert_allclose(actual[name], expected[name], rtol=1e-7, atol=1e-11, err_msg=name)
        else:
            assert actual[name].tolist() == expected[name].tolist(), name


def assert_model_equals_single_call(batch, key, expected):
    actual = batch[key]
    row = list(batch.table)[batch.keys().index(key)]
    assert actual.selected == expected.selected
    assert (row["status"], row["stop_reason"]) == ("ok", expected.stop_reason)
    assert (row["n_obs"], row["n_terms"]) == (expected.fit.n_obs, len(expected.selected))
    assert row["r2"] == pytest.approx(expected.fit.r2, rel=1e-8, abs=1e-11)
    assert (actual.p_enter, actual._method.rule) == (expected.p_enter, expected._method.rule)
    assert actual.steps.columns == expected.steps.columns
    assert_tables_equal(actual.steps, expected.steps)
    is_model = np.ones(len(batch.steps), bool)
    for name in {"response", "group"} & set(row):
        is_model &= batch.steps[name] == row[name]
    assert_tables_equal(batch.steps[is_model], expected.steps)
    assert_tables_equal(actual.fit.coefficients, expected.fit.coefficients)
    assert_array_equal(actual.fit.rows, expected.fit.rows)


def make_table(seed=0, has_missing_values=False):
    """Return 3 unsorted stores, of which "north" lacks the level "r" of `kind`."""
    rng = np.random.default_rng(seed)
    store = rng.permutation(np.repeat(["east", "north", "west"], [70, 45, 125]))
    row_count = len(store)
    data = pd.DataFrame(rng.standard_normal((row_count, 5)), columns=list("abcde"))
    kind = rng.choice(list("pqr"), row_count)
    kind[(store == "north") & (kind == "r")] = "p"
    data = data.assign(kind=kind, store=store, w=rng.integers(0, 4, row_count))
    data["unit"] = rng.integers(12, size=row_count)
    data["day"] = data.groupby("store").cumcount(ascending=False)
    noise = rng.standard_normal((2, row_count))
    data["y"] = np.where(store == "east", 2 * data.a, data.b) + 2 * (kind == "q") + noise[0]
    data["z"] = data.c * (1 + data.d) + np.exp(data.c / 2) * noise[1]
    if has_missing_values:
        for name in "abyz":
            data.loc[rng.random(row_count) < 0.07, name] = np.nan
    return data


NUMERIC_COLUMNS = list("abcde")
OPTION_CASES = {
    "default": (NUMERIC_COLUMNS, {}),
    "factor": ([*NUMERIC_COLUMNS, "kind"], {}),
    "covariates": ([*NUMERIC_COLUMNS, "kind"], {"covariates": ["e", "kind"], "criterion": "bic"}),
    "weights": ([*NUMERIC_COLUMNS, "w"], {"weights": "w", "start": ["e"]}),
    "frequencies": ([*NUMERIC_COLUMNS, "w"], {"frequencies": "w", "f_enter": 4}),
    "no_intercept": (NUMERIC_COLUMNS, {"intercept": False, "min_terms": 2}),
    "backward": (NUMERIC_COLUMNS, {"direction": "backward", "criterion": "aic"}),
    "cp": (NUMERIC_COLUMNS, {"criterion": "cp"}),
    "column_groups": (NUMERIC_COLUMNS, {"groups": dict(zip("abcde", "uvuwv", strict=True))}),
    "drop": (NUMERIC_COLUMNS, {"missing": "drop"}),
    "mean": ([*NUMERIC_COLUMNS, "kind"], {"missing": "mean", "covariates": "b"}),
    "cv": (NUMERIC_COLUMNS, {"direction": "forward", "criterion": "cv", "cv": KFold(3)}),
    "permutations": (NUMERIC_COLUMNS, {"permutations": 19, "rng": 1}),
    "interactions": (NUMERIC_COLUMNS, {"interactions": True}),
    "hc3": (NUMERIC_COLUMNS, {"cov": "HC3"}),
    "hac": (NUMERIC_COLUMNS, {"cov": "HAC"}),
    "clusters": ([*NUMERIC_COLUMNS, "unit"], {"clusters": "unit"}),
    "absorb": ([*NUMERIC_COLUMNS, "unit"], {"absorb": "unit"}),
    "time": ([*NUMERIC_COLUMNS, "day"], {"time": "day"}),
    "ar": (NUMERIC_COLUMNS, {"correlation": pf.AR(1)}),
    "random_intercept": ([*NUMERIC_COLUMNS, "unit"], {"correlation": pf.RandomIntercept("unit")}),
}


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("case", OPTION_CASES)
def test_select_many_with_option_equals_single_calls(case, is_grouped):
    columns, options = OPTION_CASES[case]
    data = make_table(has_missing_values="missing" in options)
    by = "store" if is_grouped else None
    table = data[[*columns, "y", "z", *["store"] * is_grouped]]
    batch = pf.select_many(table, ["y", "z"], by, **options)
    options = dict(options)
    search = SEARCH_FUNCTIONS[options.pop("direction", "both")]
    assert len(batch) == (6 if is_grouped else 2)
    for key in batch:
        response, rows = (key[0], data.store == key[1]) if is_grouped else (key, slice(None))
        expected = search(data.loc[rows, [*columns, response]], response, **options)
        assert_model_equals_single_call(batch, key, expected)


@settings(max_examples=15, deadline=None)
@given(
    st.integers(0, 2**16),
    st.booleans(),
    st.booleans(),
    st.sampled_from([{}, {"p_enter": 0.3, "max_terms": 4}, {"criterion": "ebic"}]),
    st.sampled_from([1, 2]),
)
def test_select_many_with_random_groups_and_windows_equals_single_calls(
    seed, is_grouped, has_windows, options, threads
):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(4, (150, 50))
    Y = X[:, :12] @ (rng.random((12, 4)) < 0.2) + rng.standard_t(3, (150, 4))
    by = rng.choice(3, 150, p=[0.2, 0.3, 0.5]) if is_grouped else None
    windows = np.column_stack((rng.integers(5, size=4), rng.integers(8, 51, size=4)))
    batch = pf.select_many(X, Y, by, windows if has_windows else None, threads=threads, **options)
    for key in batch:
        response, rows = (key[0], by == key[1]) if is_grouped else (key, slice(None))
        columns = range(*windows[response]) if has_windows else range(50)
        candidates = pd.DataFrame(X[rows][:, columns], columns=columns)
        expected = pf.stepwise(candidates, Y[rows, response], **options)
        assert_model_equals_single_call(batch, key, expected)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a + b + c",
        "y ~ 0 + kind * a + b",
        "scale(y) ~ a + b",
        "y + z ~ poly(c, 2) + kind * b + lag(a)",
    ],
)
def test_select_many_with_formula_fits_transforms_within_each_group(formula):
    data = make_table()
    batch = pf.select_many(formula, data, by="store", missing="drop")
    for key in batch:
        response, store = key if isinstance(key, tuple) else (formula.split(" ~")[0], key)
        subset = data[data.store == store]
        expected = pf.stepwise(f"{response} ~{formula.split('~')[1]}", subset, missing="drop")
        assert_model_equals_single_call(batch, key, expected)
        predictions = batch.predict(data).reshape(len(data), -1)[data.store == store]
        assert_allclose(predictions[:, int(response == "z")], expected.predict(subset))


@pytest.mark.parametrize("missing", ["raise", "mean"])
@pytest.mark.parametrize(
    "convert",
    [sparse.csr_array, lambda X: da.from_array(X, (50, 3)), pl.DataFrame, np.float32],
    ids=["sparse", "dask", "polars", "float32"],
)
def test_select_many_with_source_equals_single_calls(convert, missing, monkeypatch):
    monkeypatch.setattr(row_subsets, "_MAX_COPIED_SUBSET_ELEMENTS", 400)
    data = make_table()
    X, y, by = data[NUMERIC_COLUMNS].to_numpy(), data.y.to_numpy(), data.store.to_numpy()
    covariate = data.z.to_numpy()
    batch = pf.select_many(convert(X), y, by, covariates=covariate, missing=missing)
    predictions = batch.predict(convert(X), by, covariate)
    for store in batch:
        rows = by == store
        expected = pf.stepwise(convert(X[rows]), y[rows], covariates=covariate[rows])
        assert_model_equals_single_call(batch, store, expected)
        assert_allclose(predictions[rows], expected.fit.fitted, atol=1e-10)


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_select_many_with_windows_ignores_missing_values_outside_each_window(missing):
    data = make_table(has_missing_values=True)
    X, Y = data[NUMERIC_COLUMNS], data[["y", "z"]].assign(copy=data.z)
    batch = pf.select_many(X, Y, windows=[[0, 2], [2, 4], [3, 3]], covariates="e", missing=missing)
    for response, columns in ("y", ["a", "b", "e"]), ("z", ["c", "d", "e"]), ("copy", ["e"]):
        expected = pf.stepwise(X[columns], Y[response], covariates="e", missing=missing)
        assert_model_equals_single_call(batch, response, expected)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_select_many_with_genotypes_and_base_pair_windows_equals_single_calls(tmp_path, is_grouped):
    rng = np.random.default_rng(0)
    counts = draw_genotypes(rng, 200, 40, missing=0.02, min_frequency=0.3)
    G = pf.read_bed(f"{write_plink_files(tmp_path / 'study', counts)}.bed")
    signal = 2 * np.nan_to_num(counts[:, [3, 14, 16]], nan=1)
    Y = pd.DataFrame(signal + rng.standard_normal((200, 3)), G.samples, ["g1", "g2", "g3"])
    Y.iloc[:9, 2] = np.nan
    covariates = pd.DataFrame({"age": rng.standard_normal(200)}, G.samples)
    windows = pd.DataFrame({"response": Y.columns, "chrom": [1, 2, 2], "start": 0, "stop": 10**6})
    by = np.arange(200) % 2 if is_grouped else None
    batch = pf.select_many(G, Y, by, windows, covariates=covariates, missing="mean")
    predictions = batch.predict(G, by, covariates)
    for key in batch:
        gene, rows = (key[0], by == key[1]) if is_grouped else (key, np.ones(200, bool))
        subset = G.subset(samples=rows, variants=np.arange(40) // 10 == (gene != "g1"))
        expected = pf.stepwise(subset, Y[gene][rows], covariates=covariates[rows], missing="mean")
        assert_model_equals_single_call(batch, key, expected)
        actual = predictions[rows, Y.columns.get_loc(gene)]
        assert_allclose(actual, expected.predict(subset, covariates[rows]))
    first_step = next(iter(batch.steps))
    assert [first_step[name] for name in ("term", "chrom", "pos", "allele")] == [
        "v3",
        "1",
        301,
        "A",
    ]


def test_select_many_with_kinship_uses_block_of_each_group():
    data = make_table()[[*NUMERIC_COLUMNS, "y", "store"]]
    Z = np.random.default_rng(1).standard_normal((len(data), 20))
    K = Z @ Z.T / 20
    batch = pf.select_many(data, "y", "store", correlation=pf.Kinship(K))
    for store in batch:
        rows = data.store == store
        kinship = pf.Kinship(K[np.ix_(rows, rows)])
        expected = pf.stepwise(data[rows], "y", exclude="store", correlation=kinship)
        assert_model_equals_single_call(batch, store, expected)


def test_select_many_with_generator_starts_each_model_from_initial_rng_state():
    data = make_table()[[*NUMERIC_COLUMNS, "y", "z"]]
    batch = pf.select_many(data, ["y", "z"], criterion="cv", rng=np.random.default_rng(3))
    expected = pf.forward(data.drop(columns="y"), "z", criterion="cv", rng=3)
    assert_tables_equal(batch["z"].cv, expected.cv)


def make_failing_groups():
    data = make_table()[[*NUMERIC_COLUMNS, "y", "store"]]
    data.loc[:1, "store"] = "tiny"
    data.loc[2:20, ["store", "y"]] = "constant", 1.5
    data.loc[21:40, ["store", "y"]] = "empty", np.nan
    return data


@pytest.mark.parametrize("missing", ["raise", "drop", "mean"])
def test_select_many_with_unfittable_groups_reports_status_and_continues(missing):
    data = make_failing_groups()
    batch = pf.select_many(data, "y", "store", missing=missing)
    assert batch.table.columns == ["group", "n_obs", "n_terms", "r2", "stop_reason", "status"]
    assert dict(zip(batch.keys(), batch.table["status"], strict=True)) == {
        **dict.fromkeys(["east", "north", "west"], "ok"),
        "constant": "constant_response",
        "empty": "missing_values",
        "tiny": "too_few_rows",
    }
    with pytest.raises(ValueError, match=r"'tiny' has the status 'too_few_rows'.* n_samples = 2"):
        batch["tiny"]
    assert set(batch.coefficients["group"]) == {"east", "north", "west"}
    assert_array_equal(np.isnan(batch.predict(data)), np.arange(len(data)) <= 40)
    assert "3 ok" in repr(batch)


def test_steps_and_coefficients_of_batch_stack_tables_of_each_key():
    data = make_table()[[*NUMERIC_COLUMNS, "kind", "y", "z", "store"]]
    batch = pf.select_many(data, ["y", "z"], "store")
    assert batch.keys()[:2] == [("y", "east"), ("y", "north")]
    for response, store in batch:
        selection = batch[response, store]
        pairs = (batch.steps, selection.steps), (batch.coefficients, selection.fit.coefficients)
        for table, expected in pairs:
            assert table.columns == ["response", "group", *expected.columns]
            is_model = (table["response"] == response) & (table["group"] == store)
            assert_tables_equal(table[is_model], expected)


def test_predict_with_unseen_group_follows_policy():
    data = make_table()[[*NUMERIC_COLUMNS, "y", "store"]]
    batch = pf.select_many(data, "y", "store")
    new_rows = data[:2].assign(store=["south", "west"])
    with pytest.raises(ParameterError, match="by has the group 'south'"):
        batch.predict(new_rows)
    predictions = np.array([batch[store].predict(new_rows) for store in batch])
    assert_allclose(batch.predict(new_rows, unseen="nan"), [np.nan, predictions[2, 1]])
    mean = np.average(predictions[:, 0], weights=[70, 45, 125])
    assert_allclose(batch.predict(new_rows, unseen="mean"), [mean, predictions[2, 1]])
    assert_allclose(batch.predict(new_rows.iloc[1].to_dict()), predictions[2, 1:])
    with pytest.raises(ParameterError, match="by is required"):
        batch.predict(new_rows.drop(columns="store"))


@pytest.mark.parametrize(
    "convert", [str, len, lambda store: pd.Timestamp(2020, 1, ord(store[0]) % 28)]
)
def test_load_with_saved_batch_preserves_keys_and_predictions(convert):
    data = make_failing_groups().assign(z=make_table().z, kind=make_table().kind)
    data["store"] = data.store.map(convert)
    batch = pf.select_many(data, ["y", "z"], "store", missing="drop")
    file = io.BytesIO()
    batch.save(file)
    loaded = pf.load(io.BytesIO(file.getvalue()))
    assert (len(loaded), loaded.by, loaded.responses) == (len(batch), "store", ["y", "z"])
    expected = batch.predict(data, unseen="nan")
    assert np.isfinite(expected).mean() > 0.8
    assert_array_equal(loaded.predict(data, unseen="nan"), expected)
    assert_array_equal(loaded.coefficients["coef"], batch.coefficients["coef"])


def build_fixture_table():
    """Return deterministic data that do not depend on a random number generator."""
    i = np.arange(81)
    data = pd.DataFrame({name: np.sin(i * i * (j + 1) / 7) for j, name in enumerate("abyz")})
    data = data.assign(store=np.where(i == 80, 9, i % 2), kind=np.array(list("pqr"))[i % 3])
    return data.assign(y=data.y + 3 * data.a, z=data.z + 3 * (data.kind == "q"))


def test_predict_with_named_series_as_by_matches_groups_by_string_form():
    data = build_fixture_table()
    batch = pf.select_many(data[["a", "b"]], data.y, data.store)
    expected = batch.predict(data, data.store.to_numpy())
    assert_array_equal(batch.predict(data.astype({"store": str})), expected)


def test_load_with_format_3_equals_refitted_batch():
    data = build_fixture_table()
    batch = pf.select_many(data, ["y", "z"], "store")
    loaded = pf.load(FORMAT_3_PATH)
    assert loaded.keys() == batch.keys()
    assert (loaded["y", 0].terms[0], loaded["z", 1].terms[0]) == ("a", "kind")
    assert_allclose(loaded.predict(data), batch.predict(data), atol=1e-9)
    with pytest.raises(ValueError, match=r"key must identify a fitted model; got \('y', 9\)"):
        loaded["y", 9]


def test_batch_lookup_after_overwriting_inputs_or_pickling_equals_single_call():
    data = make_table()
    X, Y = data[NUMERIC_COLUMNS].to_numpy(copy=True), data[["y", "z"]].to_numpy(copy=True)
    expected = pf.stepwise(X, Y[:, 1])
    batch = pf.select_many(X, Y)
    X[:], Y[:] = 0, 0
    assert_model_equals_single_call(batch, 1, expected)
    assert_model_equals_single_call(pickle.loads(pickle.dumps(batch)), 1, expected)


def test_batch_lookup_after_overwriting_large_array_raises_value_error(monkeypatch):
    monkeypatch.setattr("partialf.api.many_selections._MAX_COPIED_ELEMENTS", 0)
    data = make_table()
    X = data[NUMERIC_COLUMNS].to_numpy(copy=True)
    batch = pf.select_many(X, data[["y", "z"]].to_numpy())
    X[:] = X[::-1]
    with pytest.raises(ValueError, match="X and y must not be modified"):
        batch[0]


def test_select_many_with_progress_callback_reports_increasing_model_counts():
    counts = []
    pf.select_many(make_failing_groups(), "y", "store", progress=lambda *pair: counts.append(pair))
    assert counts == sorted(counts)
    assert counts[-1] == (6, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": "up"}, "direction must be one of"),
        ({"covariates": "absent"}, "term in covariates 'absent'"),
        ({"start": ["absent"]}, "term in start 'absent'"),
        ({"cov": "HC9"}, "cov must be one of"),
        ({"missing": "pairwise"}, "missing must be one of"),
        ({"criterion": "cv", "cv": [([0], [1])]}, "With by, cv must be"),
        ({"by": [None, *"a" * 239], "exclude": "store"}, "by has 1 missing"),
        ({"by": [1, 2]}, "by has 2"),
        ({"windows": [[0, 99]]}, "windows must lie within"),
    ],
)
def test_select_many_with_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        pf.select_many(make_failing_groups(), "y", **{"by": "store"} | options)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"y": ["y", "y"]}, "y must have distinct labels.*got 'y'"),
        ({"y": "y", "by": ["g"]}, "by must be one column label"),
        ({"y": ["y", "g"], "windows": [[0, 1], [1]]}, "windows must be integers of shape"),
    ],
)
def test_select_many_with_malformed_argument_names_argument_in_error(
    six_row_table, arguments, pattern
):
    with pytest.raises(ValueError, match=pattern):
        pf.select_many(six_row_table, **arguments)
