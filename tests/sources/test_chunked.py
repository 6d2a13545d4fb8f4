import os
import time

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import partialf as pf
from tests.oracle import make_sparse_regression


@pytest.fixture(scope="module")
def zarr_problem(tmp_path_factory):
    X, y = make_sparse_regression(600, 3000, true_count=30)
    store_path = tmp_path_factory.mktemp("store") / "X.zarr"
    zarr.create_array(store_path, data=X, chunks=(200, 1000))
    return X, y, da.from_zarr(store_path)


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def threaded_scheduler():
    with dask.config.set(scheduler="threads"):
        yield


@pytest.mark.large
def test_public_functions_on_dask_cluster_equal_dense_results(zarr_problem, cluster):
    X, y, zarr_array = zarr_problem
    for function in [
        lambda X: pf.screen(X, y, covariates=[5]).f,
        lambda X: pf.screen_hits(X, np.c_[y, y[::-1]], 1e-3)["f"],
        lambda X: pf.stepwise(X, y).steps["f"],
        lambda X: pf.backward(X[:, :40], y).steps["f"],
    ]:
        assert_allclose(function(zarr_array), function(X), rtol=1e-8, atol=1e-12)


@pytest.mark.large
def test_forward_with_worker_exit_during_search_equals_dense_selection(
    zarr_problem, cluster, tmp_path
):
    X, y, zarr_array = zarr_problem

    def exit_worker_once(chunk):
        (tmp_path / f"{os.getpid()}-{time.time_ns()}").touch()
        if len(list(tmp_path.iterdir())) > 14:
            try:
                (tmp_path / "exited").touch(exist_ok=False)
                os._exit(1)
            except FileExistsError:
                pass
        return chunk

    selection = pf.forward(
        zarr_array.map_blocks(exit_worker_once, meta=X[:0]), y, p_enter=1, max_terms=30
    )
    cluster.wait_for_workers(2, timeout=120)  # Wait for the replacement worker to start.
    assert (tmp_path / "exited").exists()
    assert selection.selected == pf.forward(X, y, p_enter=1, max_terms=30).selected


@pytest.mark.parametrize("chunks", [(100, -1), (-1, 500), (200, 1000)])
@pytest.mark.large
@pytest.mark.usefixtures("threaded_scheduler")
def test_screen_and_forward_on_dask_array_read_x_once_and_at_most_ten_times(zarr_problem, chunks):
    X, y, _ = zarr_problem
    chunk_sizes = []
    instrumented_array = da.from_array(X, chunks).map_blocks(
        lambda chunk: chunk_sizes.append(chunk.size) or chunk, meta=X[:0]
    )
    pf.screen(instrumented_array, y, covariates=np.arange(600))
    assert sum(chunk_sizes) == X.size
    chunk_sizes.clear()
    pf.forward(instrumented_array, y, p_enter=1, max_terms=30)
    assert sum(chunk_sizes) <= 10 * X.size
