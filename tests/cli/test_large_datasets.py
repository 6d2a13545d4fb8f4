"""Parquet tables that are read in batches, compared with the same tables in memory."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from partialf.cli import datasets, large_datasets
from tests.cli.samples import SURVEY

TABLE = SURVEY.assign(g="level " + SURVEY.g)


@pytest.fixture
def assert_batched_output_equal(run_cli, monkeypatch):
    def assert_same_output(command):
        expected = run_cli(command).table
        monkeypatch.setattr(large_datasets, "MAX_COLLECTED_ELEMENTS", 0)
        monkeypatch.delattr(datasets, "_read_arrow")
        pd.testing.assert_frame_equal(run_cli(command).table, expected, rtol=1e-9)

    return assert_same_output


@pytest.mark.parametrize(
    "command",
    [
        "screen data.parquet --response Y --factor site --covariates A",
        "stepwise data.parquet --response y --absorb site --exclude c",
        "stepwise data.parquet --response y --by g --p-enter 0.2",
        "ols data.parquet --formula y~a*b+g --clusters site",
        "ols data.parquet --response y --na-values 3 'level x' --missing drop",
    ],
)
def test_cli_with_large_parquet_file_equals_table_in_memory(assert_batched_output_equal, command):
    TABLE.sample(frac=1, random_state=0).to_parquet("data.parquet", row_group_size=16)
    assert_batched_output_equal(f"{command} --format csv")


def test_ols_with_large_partitioned_directory_equals_table_in_memory(assert_batched_output_equal):
    TABLE.to_parquet("partitions", partition_cols=["g"], index=False)
    assert_batched_output_equal("ols partitions --response y --format csv")


def test_screen_with_date_index_in_large_parquet_file_uses_time(assert_batched_output_equal):
    walks = np.random.default_rng(0).standard_normal((200, 10)).cumsum(axis=0)
    table = pd.DataFrame(walks, pd.date_range("2020-01-01", periods=200)).add_prefix("x")
    table.to_parquet("data.parquet")
    assert_batched_output_equal("screen data.parquet --response x0 --format csv")


@pytest.mark.parametrize("flags", ["", "--keep SITE g --interval"])
def test_predict_with_large_parquet_file_equals_table_in_memory(
    run_cli, assert_batched_output_equal, flags
):
    TABLE.to_parquet("data.parquet", row_group_size=16)
    assert run_cli("ols data.parquet --formula y~a+g --save model.json").text
    assert_batched_output_equal(f"predict model.json data.parquet {flags}")


def test_ols_with_failed_arrow_allocation_suggests_fix(run_cli, monkeypatch):
    def raise_memory_error(*_):
        raise pa.ArrowMemoryError("malloc of size 64 failed")

    TABLE.to_feather("data.feather")
    monkeypatch.setattr(datasets, "_read_arrow", raise_memory_error)
    assert "Save FILE as Parquet" in run_cli("ols data.feather --response y").error
