import gc
import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.inputs.design import Design
from partialf.options import Options

ROW_COUNT = 6000
TABLE_CLASSES = [pl.DataFrame, pa.table]


@pytest.fixture
def data():
    X = np.random.default_rng(0).standard_normal((ROW_COUNT, 101))
    return X[:, 1:], X[:, 0] + X[:, 50]


def split_columns(X):
    return {f"x{index}": column.copy() for index, column in enumerate(X.T)}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("create_table", TABLE_CLASSES)
def test_screen_on_slice_of_wide_table_equals_array_result(data, create_table, dtype):
    X, y = data[0].astype(dtype), data[1]
    table = create_table({"y": y, "text": ["a"] * ROW_COUNT} | split_columns(X))[7:]
    actual = pf.screen(table, "y", exclude=["text", "x3"]).f
    assert_allclose(actual, pf.screen(X[7:], y[7:], exclude=[3]).f, rtol=1e-8)


@pytest.mark.parametrize("create_table", TABLE_CLASSES)
def test_design_of_wide_table_shares_memory_with_table_columns(data, create_table):
    X, y = data
    table = create_table(split_columns(X))
    source = Design(table, y, Options()).problem.X.source
    assert np.shares_memory(source.blocks[5], table["x5"].to_numpy())


def test_screen_on_wide_table_with_nulls_or_chunks_equals_array_result(data):
    X, y = data
    X[5, 9] = np.nan
    expected = pf.screen(X, y, missing="drop").f
    table = pl.DataFrame(split_columns(X))
    for variant in table.fill_nan(None), pl.concat([table[:99], table[99:]], rechunk=False):
        for container in variant, variant.to_arrow():
            assert_allclose(pf.screen(container, y, missing="drop").f, expected, rtol=1e-8)


def test_screen_on_wide_table_with_undeclared_code_raises_value_error(data):
    X, y = data
    X[:, 70] = np.resize([0, 1, 2, 1, -9], ROW_COUNT)
    with pytest.raises(ValueError, match="column 'x70' contains -9"):
        pf.screen(pl.DataFrame(split_columns(X)), y)


@pytest.mark.parametrize("create_table", TABLE_CLASSES)
def test_fit_of_deleted_wide_table_pickles_and_computes_residuals(data, create_table):
    X, y = data
    fit = pf.ols(create_table(split_columns(X)), y)
    gc.collect()
    expected = pf.ols(X, y).residuals
    assert_allclose(pickle.loads(pickle.dumps(fit)).residuals, expected, atol=1e-10)
    assert_allclose(fit.residuals, expected, atol=1e-10)
