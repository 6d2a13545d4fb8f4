"""Every container gives the results of the equivalent float64 array or text labels."""

import subprocess
import sys
from decimal import Decimal

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import partialf as pf
from partialf.inputs.containers.detection import create_frame
from partialf.sources.base import ColumnSource, SourceView
from partialf.sources.rows import RowSet

X, NOISE = np.split(np.random.default_rng(0).standard_normal((200, 4)), [3], axis=1)
Y = X[:, 0] + NOISE[:, 0]
GROUPS = np.arange(200) % 40
IDS = (10**17 + GROUPS).tolist()
TEXT_LABELS = np.array(list("abcd"))[GROUPS % 4]


class ArraySource(ColumnSource):
    def __init__(self, array):
        self.array = array
        self.shape = array.shape

    def read_columns(self, rows, columns):
        return np.array(self.array[rows][:, columns].T, np.float64, order="C")


def convert_to_decimals(values):
    decimals = [None if value is None else Decimal(value) for value in values]
    return pa.array(decimals, pa.decimal128(38, 0))


ID_CONTAINERS = {
    "list": list,
    "list with NaN": lambda ids: [np.nan if value is None else value for value in ids],
    "object array": lambda ids: np.array(ids, object),
    "masked array": lambda ids: np.ma.masked_equal([value or 0 for value in ids], 0),
    "nullable pandas": lambda ids: pd.Series(ids, dtype="Int64"),
    "pandas array": lambda ids: pd.array(ids, dtype="Int64"),
    "object pandas": lambda ids: pd.Series(ids, dtype=object),
    "Arrow pandas": lambda ids: pd.Series(ids, dtype="int64[pyarrow]"),
    "decimal pandas": lambda ids: pd.Series(
        pd.arrays.ArrowExtensionArray(convert_to_decimals(ids))
    ),
    "polars": pl.Series,
    "Arrow": pa.array,
    "Arrow decimal": convert_to_decimals,
}


@pytest.mark.parametrize("container", ID_CONTAINERS)
def test_read_factor_with_large_integers_and_a_null_preserves_ids(container):
    ids = [None, *IDS[1:]]
    values = ID_CONTAINERS[container](ids)
    assert create_frame(values, "X").read_factor(0).to_objects().tolist() == ids
    assert create_frame({"id": values}, "X").read_factor(0).to_objects().tolist() == ids


def test_read_factor_from_2d_object_array_preserves_ids():
    assert (
        create_frame(np.array([Y, IDS], object).T, "X").read_factor(1).to_objects().tolist() == IDS
    )


ROLES = {
    "clusters": lambda ids: pf.screen(X, Y, clusters=ids).f,
    "clusters with na_values": lambda ids: pf.screen(X, Y, clusters=ids, na_values=-9).f,
    "absorb": lambda ids: pf.ols(X, Y, absorb=ids).residuals,
    "RandomIntercept": lambda ids: pf.screen(X, Y, correlation=pf.RandomIntercept(ids)).f,
    "classes": lambda ids: pf.f_classif(X, ids)[0],
    "factor": lambda ids: pf.screen("y ~ C(id)", data={"y": Y, "id": ids}).f,
}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("container", ["list", "object array", "nullable pandas", "Arrow"])
def test_screen_with_large_integer_labels_equals_small_labels(role, container):
    assert_allclose(ROLES[role](ID_CONTAINERS[container](IDS)), ROLES[role](GROUPS))


@pytest.mark.parametrize("role", ["clusters", "classes"])
def test_screen_with_string_dtype_labels_equals_fixed_width_strings(role):
    assert_allclose(
        ROLES[role](TEXT_LABELS.astype(np.dtypes.StringDType())), ROLES[role](TEXT_LABELS)
    )


def test_screen_with_frozendict_equals_array():
    assert_allclose(pf.screen(frozendict(x=X[:, 0], y=Y), "y").f, pf.screen(X[:, 0], Y).f)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(list("abcd"))])
def test_screen_with_arrow_table_from_polars_categorical_equals_polars(dtype):
    table = pl.DataFrame({"g": pl.Series([None, *TEXT_LABELS[1:].tolist()], dtype=dtype), "y": Y})
    expected = pf.screen(table, "y", missing="drop").f
    for converted_table in pa.table(table), pa.table(table).to_pandas(types_mapper=pd.ArrowDtype):
        assert_allclose(pf.screen(converted_table, "y", missing="drop").f, expected)


@pytest.mark.parametrize("dtype", [pa.decimal32(5, 2), pa.decimal64(9, 2), pa.decimal256(50, 2)])
def test_screen_with_arrow_decimals_equals_floats(dtype):
    table = pa.table({"x": pa.array([Decimal(int(group)) / 4 for group in GROUPS], dtype)})
    for converted_table in table, table.to_pandas(types_mapper=pd.ArrowDtype):
        assert_allclose(pf.screen(converted_table, Y).f, pf.screen(GROUPS, Y).f)


def test_screen_with_dask_query_planning_equals_array():
    # Dask reads the setting when it is imported, so this requires a new process.
    script = """
import dask
dask.config.set({"array.query-planning": True})
import dask.array as da, numpy as np, partialf as pf
X = np.random.default_rng(0).standard_normal((60, 5))
A = da.from_array(X, chunks=(30, 2)) * 2
actual = pf.screen(A[:, 1:], A[:, 0], covariates=[2]).f
np.testing.assert_allclose(actual, pf.screen(X[:, 1:], X[:, 0], covariates=[2]).f)
X[3, 4] = np.nan
actual = pf.screen(da.from_array(X[:, 1:], chunks=(30, 2)), X[:, 0], missing="mean").f
np.testing.assert_allclose(actual, pf.screen(X[:, 1:], X[:, 0], missing="mean").f)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("convert", [np.array, list, pd.Series, pl.Series])
@pytest.mark.parametrize("role", ["y", "weights", "clusters"])
def test_screen_with_na_values_in_separate_input_drops_those_rows(convert, role):
    arguments = {"y": Y, "weights": 1.0 + GROUPS, "clusters": GROUPS}
    expected = pf.screen(X[5:], **{name: values[5:] for name, values in arguments.items()})
    arguments[role] = convert(np.where(np.arange(200) < 5, -999, arguments[role]))
    assert_allclose(pf.screen(X, **arguments, na_values=-999, missing="drop").f, expected.f)


@pytest.mark.parametrize("role", ["X", "y"])
def test_screen_with_undeclared_code_names_na_values_and_not_genotypes(role):
    arguments = {"X": X, "y": Y, role: np.resize([0, 1, 2, -9], 200)}
    with pytest.raises(ValueError, match=f"In {role}, .*na_values=-9") as error:
        pf.screen(*arguments.values())
    assert "genotype" not in str(error.value)
    assert pf.screen(*arguments.values(), na_values=-9, missing="drop").table["n_obs"][0] == 150
    assert pf.screen(*arguments.values(), na_values=[]).table["n_obs"][0] == 200


def test_screen_with_imputed_constant_and_interact_reports_constant():
    y, exposure = np.random.default_rng(0).standard_normal((2, 200))
    x = np.where(np.arange(200) < 20, np.nan, 0.1)
    y[:20] += 3 * exposure[:20]
    assert pf.screen(x, y, interact=exposure, missing="mean").table["status"][0] == "constant"


def test_screen_pairs_with_imputed_constant_finds_no_pair():
    y, exposure = np.random.default_rng(0).standard_normal((2, 200))
    x = np.where(np.arange(200) < 20, np.nan, 0.1)
    y[:20] += 3 * exposure[:20]
    assert len(pf.screen_pairs(np.column_stack((x, exposure)), y, missing="mean")) == 0


def test_stepwise_with_column_source_equals_array():
    selection, expected = pf.stepwise(ArraySource(X), Y), pf.stepwise(X, Y)
    assert selection.selected == expected.selected == [0]
    assert_allclose(selection.predict(ArraySource(X)), expected.predict(X))


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
def test_screen_with_column_source_and_na_values_equals_array(missing):
    X_with_codes = np.where(X > 1.5, -999, X)
    options = {"na_values": -999, "missing": missing, "covariates": [1]}
    assert_allclose(
        pf.screen(ArraySource(X_with_codes), Y, **options).f,
        pf.screen(X_with_codes, Y, **options).f,
    )


def test_screen_with_source_view_of_reversed_rows_equals_reversed_array():
    rows = np.arange(200)[::-1]
    assert_allclose(pf.screen(SourceView(ArraySource(X), rows), Y).f, pf.screen(X[rows], Y).f)


MATRIX_CONTAINERS = {
    "C order": np.ascontiguousarray,
    "Fortran order": np.asfortranarray,
    "masked": np.ma.masked_invalid,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "CSR": sparse.csr_array,
    "CSC": sparse.csc_array,
    "Dask": lambda array: da.from_array(array, chunks=(5, 2)),
    "source": ArraySource,
}


@pytest.mark.parametrize("container", MATRIX_CONTAINERS)
@settings(max_examples=10)
@given(rows=st.lists(st.integers(0, 11), min_size=2, max_size=20).map(sorted).map(np.array))
def test_build_matrix_with_repeated_rows_equals_array_of_those_rows(container, rows):
    array = np.maximum(X[:12], 0)
    frame = create_frame(MATRIX_CONTAINERS[container](array), "X")
    view = frame.build_matrix(None, RowSet(len(rows), rows))
    assert_array_equal(view.read_columns(np.arange(3)), array[rows].T)
    moments = view.backend.compute_moments(Y[None, : len(rows)])
    shifted_values = array[rows] - moments.shifts
    assert_allclose(moments.cross_products[0], Y[: len(rows)] @ shifted_values, atol=1e-12)
    assert_allclose(moments.squares, (shifted_values**2).sum(axis=0), atol=1e-12)
