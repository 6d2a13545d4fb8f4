import os
import pickle
from collections import Counter

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import partialf as pf
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.sources import allocation, batch_readers

ROW_COUNT = 1200
NUMERIC_COLUMNS = ["y", "a", "b", "c", "single", "count", "flag"]
# Batches have about 100 rows, and no table is small enough for its columns to be cached or copied.
SMALL_BATCHES = BlockSizes(tile_elements=128, blas_block_length=16, max_copied_elements=0)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("partialf.backends.scheduler._REMOTE_BATCH_ELEMENTS", 2**14)
    with use_block_sizes(SMALL_BATCHES), dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    a, b, c, noise = rng.standard_normal((4, ROW_COUNT))
    groups = rng.choice(list("pqrstuvwxy"), ROW_COUNT)
    groups[-3:] = "z"  # This level occurs only in the last batch.
    return pd.DataFrame(
        {
            "y": a + 0.5 * b + (groups == "q") + np.exp(noise),
            "a": a,
            "b": b + 1e6,
            "c": np.exp(c),
            "single": rng.standard_normal(ROW_COUNT).astype(np.float32),
            "count": rng.poisson(3, ROW_COUNT),
            "flag": rng.random(ROW_COUNT) < 0.3,
            "group": groups,
            "weight": rng.integers(0, 4, ROW_COUNT) * (np.arange(ROW_COUNT) > 150.0),
            "unit": rng.integers(40, size=ROW_COUNT),
            "period": rng.permutation(ROW_COUNT),
            "incomplete": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, a + noise),
        }
    )


def write_files(table, directory):
    for index, start in enumerate(range(0, len(table), 500)):
        rows = pa.table(table.iloc[start : start + 500].reset_index(drop=True))
        pq.write_table(rows, directory / f"{index}.parquet", row_group_size=230)
    return directory


@pytest.fixture(scope="module")
def directory(table, tmp_path_factory):
    return write_files(table, tmp_path_factory.mktemp("table"))


OPENERS = {
    "pyarrow": ds.dataset,
    "filtered pyarrow": lambda path: ds.dataset(path).filter(ds.field("a") > -np.inf),
    "polars": lambda path: pl.scan_parquet(path),
    "duckdb": lambda path: duckdb.connect().read_parquet(f"{path}/*.parquet"),
    "dask": dd.read_parquet,
}
OTHER_COLUMNS = ["weight", "unit", "period", "incomplete"]


def exclude_unused_columns(**options):
    return options | {"exclude": [name for name in OTHER_COLUMNS if name not in options.values()]}


def summarize_screen(data, y="y", **options):
    screening = pf.screen(data, y, **options)
    return [screening.f, screening.pvalue, screening.calibrated_pvalue]


def summarize_fit(*arguments, **options):
    fit = pf.ols(*arguments, **options)
    return [fit.coef, fit.stderr, fit.residuals, fit.leverage, fit.anova()["f"]]


def summarize_search(function, data, **options):
    selection = function(data, "y", **options)
    return [selection.steps["f"], selection.fit.coef, selection.predict(data)]


def predict_training_rows(data):
    fit = pf.ols(data, "y", **exclude_unused_columns())
    return [fit.predict(data), fit.predict_interval(data), fit.calibrated_pvalue]


FORMULA = "np.log(y + 9) ~ a * group + poly(c, 2) + flag + single"
COMMON_CALLS = {
    "screen": lambda data: summarize_screen(data, **exclude_unused_columns()),
    "weighted ols": lambda data: summarize_fit(
        data, "y", **exclude_unused_columns(weights="weight")
    ),
    "stepwise": lambda data: summarize_search(pf.stepwise, data, **exclude_unused_columns()),
    "formula": lambda data: summarize_fit(FORMULA, data),
    "drop": lambda data: summarize_screen(data, missing="drop"),
}
OTHER_CALLS = {
    "mean": lambda data: summarize_fit(data, "y", missing="mean"),
    "pairwise": lambda data: summarize_screen(data, missing="pairwise"),
    "missing code": lambda data: summarize_screen(data, missing="drop", na_values=[7, "p"]),
    "covariates": lambda data: summarize_screen(
        data, **exclude_unused_columns(), covariates=["a", "group"]
    ),
    "frequencies": lambda data: summarize_screen(
        data, **exclude_unused_columns(frequencies="weight")
    ),
    "robust screen": lambda data: summarize_screen(data, **exclude_unused_columns(cov="HC3")),
    "time": lambda data: summarize_screen(
        data, **exclude_unused_columns(time="period", weights="weight")
    ),
    "classes": lambda data: summarize_screen(data, "group", **exclude_unused_columns()),
    "interact": lambda data: summarize_screen(data, **exclude_unused_columns(interact="a")),
    "HC3": lambda data: summarize_fit(data, "y", **exclude_unused_columns(cov="HC3")),
    "HAC": lambda data: summarize_fit(
        data, "y", **exclude_unused_columns(cov="HAC", time="period")
    ),
    "clusters": lambda data: summarize_fit(data, "y", **exclude_unused_columns(clusters="unit")),
    "absorb": lambda data: summarize_fit(data, "y", **exclude_unused_columns(absorb="unit")),
    "AR": lambda data: summarize_fit(data, "y", **exclude_unused_columns(correlation=pf.AR())),
    "lag": lambda data: summarize_fit("y ~ lag(a) + b", data, missing="drop"),
    "backward": lambda data: summarize_search(
        pf.backward, data, **exclude_unused_columns(absorb="unit")
    ),
    "interactions": lambda data: summarize_search(
        pf.forward, data, **exclude_unused_columns(interactions=True)
    ),
    "cv": lambda data: summarize_search(
        pf.forward, data, **exclude_unused_columns(criterion="cv", cv=3, rng=0)
    ),
    "predict": predict_training_rows,
    "hits": lambda data: [pf.screen_hits(data, ["y", "c"], 0.01, **exclude_unused_columns())["f"]],
}


def assert_equal_to_collected(call, lazy_table, table):
    actual_results = call(lazy_table)
    with use_block_sizes(BlockSizes()):
        expected_results = call(table)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.large
@pytest.mark.parametrize("call", COMMON_CALLS)
@pytest.mark.parametrize("library", OPENERS)
def test_call_on_each_lazy_table_equals_collected_result(table, directory, library, call):
    assert_equal_to_collected(COMMON_CALLS[call], OPENERS[library](directory), table)


@pytest.mark.large
@pytest.mark.parametrize("call", OTHER_CALLS)
def test_option_on_dataset_equals_collected_result(table, directory, call):
    assert_equal_to_collected(OTHER_CALLS[call], ds.dataset(directory), table)


@pytest.mark.large
def test_stepwise_on_small_dataset_with_cached_columns_equals_collected_result(table, directory):
    with use_block_sizes(BlockSizes()):
        assert_equal_to_collected(COMMON_CALLS["stepwise"], ds.dataset(directory), table)


def test_ols_on_partitioned_dataset_with_absent_column_equals_collected_result(table, tmp_path):
    ds.write_dataset(
        pa.table(table[["y", "a", "count", "group"]]),
        tmp_path,
        format="parquet",
        partitioning=["group"],
        partitioning_flavor="hive",
    )
    pq.write_table(pa.table({"y": [1, 2], "a": [3, 5]}), tmp_path / "group=q" / "other.parquet")
    dataset = ds.dataset(tmp_path, partitioning=ds.HivePartitioning.discover(infer_dictionary=True))
    assert_equal_to_collected(
        lambda data: summarize_fit(data, "y", missing="mean"), dataset, dataset.to_table()
    )


def test_ols_on_categorical_columns_uses_level_order_of_collected_table(table):
    levels = list("zyxwvutsrqp")
    data = table[["y", "a"]].assign(group=pd.Categorical(table["group"], levels))
    polars_table = pl.from_pandas(table[["y", "a", "group"]]).cast({"group": pl.Enum(levels)})
    expected = list(pf.ols(data, "y").coefficients["column"])
    for lazy_table in dd.from_pandas(data, npartitions=3), polars_table.lazy():
        assert list(pf.ols(lazy_table, "y").coefficients["column"]) == expected


@pytest.mark.large
def test_screen_on_dask_dataframe_with_date_index_and_series_response_equals_pandas(table):
    data = table[["y", "a", "c"]].cumsum().set_axis(pd.date_range("2000", periods=ROW_COUNT))
    assert_equal_to_collected(
        lambda data: summarize_screen(data[["a", "c"]], data["y"]), dd.from_pandas(data, 4), data
    )


def test_screen_with_excluded_identifiers_and_dates_equals_collected_result(table):
    dates = pd.date_range("2000", periods=ROW_COUNT).strftime("%Y-%m-%d")
    data = table[["y", "a"]].cumsum().assign(id=[f"id{i}" for i in range(ROW_COUNT)], date=dates)
    assert_equal_to_collected(
        lambda data: summarize_screen(data, exclude=["id", "date"]),
        ds.dataset(pa.table(data)),
        data,
    )


@pytest.fixture
def read_counts(monkeypatch):
    """Return a counter of the values that have been read from each column of a dataset."""
    counts = Counter()
    iter_tables = batch_readers.DatasetReader._iter_tables

    def count_values(reader, names, row_count):
        for rows in iter_tables(reader, names, row_count):
            counts.update(dict.fromkeys(names, len(rows)))
            yield rows

    monkeypatch.setattr(batch_readers.DatasetReader, "_iter_tables", count_values)
    return counts


@pytest.mark.large
@pytest.mark.parametrize(("function", "max_passes"), [(pf.screen, 1), (pf.ols, 1.1)])
def test_call_on_normal_dataset_reads_each_predictor_once(read_counts, function, max_passes):
    X = np.random.default_rng(1).standard_normal((4, 5000))
    columns = {"y": 0.1 * X[1] + X[0], "a": X[1], "b": X[2], "c": X[3]}
    function(ds.dataset(pa.table(columns)), "y")
    assert all(5000 <= read_counts[name] <= max_passes * 5000 for name in "abc")


@pytest.mark.parametrize("function", [pf.screen, pf.ols, pf.stepwise])
@pytest.mark.parametrize("clause", ["order by random()", "where random() < 0.9"])
def test_call_on_irreproducible_query_raises_value_error(directory, function, clause):
    query = f"select y, a, b from read_parquet('{directory}/*.parquet') {clause}"
    with pytest.raises(ValueError, match="lazy table must return the same rows"):
        function(duckdb.connect().sql(query), "y")


def test_screen_with_separate_shuffled_response_raises_value_error(table, directory):
    query = f"select y from read_parquet('{directory}/*.parquet') order by random()"
    with pytest.raises(ValueError, match="other values of column 'y'"):
        pf.screen(table[["a"]], duckdb.connect().sql(query))


def test_fit_after_file_is_rewritten_predicts_but_residuals_raise_value_error(table, tmp_path):
    data = table[["y", "a", "c"]].copy()
    expected = pf.ols(data, "y").predict(data)
    fit = pf.ols(ds.dataset(write_files(data, tmp_path)), "y")
    modified_data = data.copy()
    modified_data.loc[[700, 701], "c"] = data.loc[[701, 700], "c"].to_numpy()
    write_files(modified_data, tmp_path)
    assert_allclose(fit.predict(data), expected)
    with pytest.raises(ValueError, match="other values of column 'c'"):
        _ = fit.residuals


def test_pickled_fit_of_dataset_reads_residuals_from_the_files(table, directory):
    fit = pickle.loads(pickle.dumps(pf.ols("y ~ a + c", ds.dataset(directory))))
    assert_allclose(fit.residuals, pf.ols("y ~ a + c", table).residuals, atol=1e-12)


@pytest.mark.parametrize(
    "create_stream",
    [pa.Table.to_reader, lambda rows: iter(rows.to_batches()), lambda r: ds.dataset(r).scanner()],
)
def test_screen_on_one_shot_iterator_raises_value_error(table, create_stream):
    with pytest.raises(ValueError, match="X must be readable more than once"):
        pf.screen(create_stream(pa.table(table)), "y")


def test_screen_on_relation_of_one_shot_reader_raises_value_error(table):
    relation = duckdb.connect().from_arrow(pa.table(table[["y", "a"]]).to_reader())
    with pytest.raises(ValueError, match="Cannot read the DuckDB relation"):
        pf.screen(relation, "y")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1.0, None, 3, 4, 6]}, r"missing values .* column 'x' \(1\)"),
        ({"x": [1.0, 2, np.inf, 4, 6]}, "infinite value in column 'x', row 2"),
        ({"x": [0, 1, 2, -9, 1]}, "column 'x' contains -9"),
        ({"x": [[1]] * 5}, "Column 'x' must contain real numbers or text"),
    ],
)
def test_ols_on_dataset_with_invalid_column_raises_value_error_naming_column(columns, message):
    with pytest.raises(ValueError, match=message):
        pf.ols(ds.dataset(pa.table(columns | {"y": [1.5, 2, 5, 3, 4]})), "y")


@pytest.mark.parametrize("library", OPENERS)
def test_ols_on_empty_lazy_table_raises_value_error(table, tmp_path, library):
    pq.write_table(pa.table(table).slice(0, 0), tmp_path / "empty.parquet")
    with pytest.raises(ValueError, match="at least one row"):
        pf.ols(OPENERS[library](tmp_path), "y")


def test_ols_with_correlation_above_memory_limit_raises_memory_error(directory, monkeypatch):
    monkeypatch.setattr(allocation, "get_memory_limit", lambda: 30_000)
    with pytest.raises(MemoryError, match=r"GB for 5 columns of 1,200 rows.*Use fewer terms"):
        pf.ols("y ~ a + b + c + single + count", ds.dataset(directory), correlation=pf.AR())


@pytest.mark.large
def test_calls_on_cluster_with_worker_exit_equal_collected_results(table, directory, tmp_path):
    def exit_worker_once(partition):
        if "a" in partition and len(partition) == 200:
            (tmp_path / f"{len(list(tmp_path.iterdir()))}").touch()
            if (tmp_path / "1").exists() and not (tmp_path / "exited").exists():
                (tmp_path / "exited").touch()
                os._exit(1)
        return partition

    data = dd.read_parquet(directory)[NUMERIC_COLUMNS]
    data = data.map_partitions(exit_worker_once, meta=data)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        dask.config.set(scheduler=client.get),
    ):
        assert_equal_to_collected(
            lambda data: [pf.screen(data, "y").f, pf.ols(data, "y").coef],
            data,
            table[NUMERIC_COLUMNS],
        )
    assert (tmp_path / "exited").exists()
