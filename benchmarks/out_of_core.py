"""Data larger than memory: a 4 GB Parquet data set, and an 8 GB Zarr store on two Dask workers."""

import resource
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import dask.array as da
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from distributed import Client, LocalCluster

import partialf as pf
from benchmarks.data import generate_response
from benchmarks.timing import measure_call_seconds

SHAPE = (20_000, 50_000)
CHUNK_SHAPE = (2000, 2500)

PARQUET_SHAPE = (5_000_000, 100)
ROWS_PER_FILE = 100_000
MAX_SCAN_RATIOS = frozendict(screen=1.5, ols=3, stepwise=3)
"""The target of each function, as a multiple of the time of one bare scan."""

LAZY_TABLES = frozendict(
    pyarrow=(ds.dataset, lambda table: table.to_batches()),
    polars=(pl.scan_parquet, lambda table: table.collect_batches()),
    DuckDB=(lambda path: duckdb.read_parquet(f"{path}/*"), lambda table: table.to_arrow_reader()),
)
"""For each library, the functions that open a directory and that iterate over its batches."""


def write_parquet_files(directory, shape):
    """Write normal predictors, and a response `y` that depends on the first five predictors."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(-(-shape[0] // ROWS_PER_FILE)):
        X = rng.standard_normal((shape[1], ROWS_PER_FILE))
        y = [1, 0.5, 0.3, 0.2, 0.1] @ X[:5] + rng.standard_normal(ROWS_PER_FILE)
        table = pa.table({f"x{j}": column for j, column in enumerate(X)} | {"y": y})
        pq.write_table(table, directory / f"{index:04}.parquet", use_dictionary=False)


def run_parquet_call(library, function_name, directory, warm_up_directory):
    """Return the seconds and peak GB of `function_name`, or of a bare scan for None."""
    open_table, iterate_batches = LAZY_TABLES[library]

    def run_call(path):
        if function_name is None:
            return sum(map(len, iterate_batches(open_table(path))))
        return getattr(pf, function_name)(open_table(path), "y")

    run_call(warm_up_directory)
    seconds = measure_call_seconds(lambda: run_call(directory))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_parquet_calls(directory, shape=PARQUET_SHAPE, libraries=tuple(LAZY_TABLES)):
    """Return {benchmark name: (seconds, multiple of a bare scan, target, peak GB)}.

    Each call runs in a new process, after a call on one file has loaded the kernels.
    """
    paths = directory / "table", directory / "warm-up"
    write_parquet_files(paths[0], shape)
    write_parquet_files(paths[1], (ROWS_PER_FILE, shape[1]))
    results = {}
    # A spawned process would inherit the peak memory of the parent process.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as executor:
        for library in libraries:
            scan_seconds, _ = executor.submit(run_parquet_call, library, None, *paths).result()
            for name, target in MAX_SCAN_RATIOS.items():
                seconds, peak = executor.submit(run_parquet_call, library, name, *paths).result()
                results[f"`{name}`, {library}"] = seconds, seconds / scan_seconds, target, peak
    shutil.rmtree(paths[0])
    return results


def measure_dask_calls(directory):
    """Return {benchmark name: (seconds, passes over X)}. The store is written in `directory`."""
    log_path = directory / "reads"
    store_path = directory / "X.zarr"

    def log_chunk_read(chunk):
        """Append one byte to the log, so that its size counts the reads of all workers."""
        with log_path.open("a") as file:
            file.write(".")
        return chunk

    results = {}
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "1GB"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        values = da.random.default_rng(0).standard_normal(SHAPE, chunks=CHUNK_SHAPE)
        values.to_zarr(store_path, compressors=None)
        y = generate_response(da.from_zarr(store_path), 30).compute()
        X = da.from_zarr(store_path).map_blocks(log_chunk_read, meta=np.empty((0, 0)))
        calls = {
            "`screen`": lambda: pf.screen(X, y).pvalue,
            "`forward`, 30 steps": lambda: pf.forward(X, y, p_enter=1, max_terms=30),
        }
        for name, call in calls.items():
            log_path.write_text("")
            seconds = measure_call_seconds(call)
            results[name] = seconds, log_path.stat().st_size / X.npartitions
    shutil.rmtree(store_path)
    return results
