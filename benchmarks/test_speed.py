"""pytest-benchmark entry points. They record measurements for `report` and assert no speed."""

import warnings

import numpy as np
import pytest

import partialf as pf

# Importing these modules registers their benchmarks.
from benchmarks import (  # noqa: F401
    batches,
    data,
    dependence,
    genetics,
    genotype_files,
    screening,
    selection,
    workflows,
)
from benchmarks.data import SEED, MissingReferenceDataError, generate_correlated_data
from benchmarks.out_of_core import measure_dask_calls, measure_parquet_calls
from benchmarks.parameter_sweep import run_parameter_sweep
from benchmarks.registry import BENCHMARK_FACTORIES, NEARBY_SHAPE_BENCHMARKS, format_shape
from benchmarks.timing import (
    measure_interleaved_seconds,
    measure_median_seconds,
    measure_peak_bytes,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("always:Skipping peer"),
]

# Multipliers of (row count, column count).
NEARBY_SCALES = [(0.8, 1.2), (1.2, 0.8)]
SCALING_CASES = frozendict(
    {
        "`screen`": (lambda X, y: pf.screen(X, y).pvalue, (2000, 10_000)),
        "`screen_hits`, 200 responses": (lambda X, y: pf.screen_hits(X, X[:, :200]), (500, 10_000)),
        "`forward`, 30 steps": (
            lambda X, y: pf.forward(X, y, p_enter=1, max_terms=30),
            (2000, 10_000),
        ),
        "`backward`": (pf.backward, (20_000, 100)),
        "`ols`": (lambda X, y: pf.ols(X, y).coefficients, (100_000, 50)),
    }
)


@pytest.mark.parametrize("name", BENCHMARK_FACTORIES)
def test_benchmark_with_available_peers_records_durations(benchmark, name):
    try:
        case = BENCHMARK_FACTORIES[name]()
    except MissingReferenceDataError as error:
        pytest.skip(str(error))
    case.call()
    peers = []
    for peer in case.targets:
        if peer.is_available():
            peers.append(peer)
        else:
            warnings.warn(f"Skipping peer {peer.name}: it could not be loaded.", stacklevel=1)
    seconds, *peer_durations = benchmark.pedantic(measure_interleaved_seconds, (case.call, peers))
    comparisons = [
        {"peer": peer.name, "speedup": peer_seconds / seconds, "target": case.targets[peer]}
        for peer, peer_seconds in zip(peers, peer_durations, strict=True)
    ]
    benchmark.extra_info.update(kind="peers", name=name, seconds=seconds, comparisons=comparisons)
    if case.X is not None and case.X.size >= 10**6:
        y = np.ones(len(case.X), case.X.dtype)
        benchmark.extra_info.update(
            read_seconds=measure_median_seconds(lambda: y @ case.X, min_seconds=1),
            peak_bytes=measure_peak_bytes(case.call),
        )


@pytest.mark.parametrize("name", NEARBY_SHAPE_BENCHMARKS)
def test_benchmark_with_nearby_shapes_records_speedups(benchmark, monkeypatch, name):
    factory = BENCHMARK_FACTORIES[name]
    [shape] = factory.args

    def measure_speedup(index, scales):
        monkeypatch.setattr(data, "SEED", SEED + 10 * index)
        scaled_shape = [round(size * scale) for size, scale in zip(shape, scales, strict=True)]
        case = factory.func(scaled_shape, **factory.keywords)
        peer, target = list(case.targets.items())[-1]
        benchmark.extra_info.update(peer=peer.name, target=target)
        case.call()
        seconds, peer_seconds = measure_interleaved_seconds(case.call, [peer])
        return peer_seconds / seconds

    speedups = benchmark.pedantic(
        lambda: [measure_speedup(index, scales) for index, scales in enumerate(NEARBY_SCALES, 1)]
    )
    benchmark.extra_info.update(kind="nearby", name=name, speedups=speedups, scales=NEARBY_SCALES)


@pytest.mark.parametrize("name", SCALING_CASES)
def test_scaling_with_tenfold_dimensions_records_time_and_memory(benchmark, name):
    call, (row_count, column_count) = SCALING_CASES[name]

    def measure_shape(shape):
        X, y = generate_correlated_data(*shape, 30)
        seconds = measure_median_seconds(lambda: call(X, y), min_seconds=1)
        return seconds, measure_peak_bytes(lambda: call(X, y))

    shapes = [
        (row_count, column_count),
        (10 * row_count, column_count),
        (row_count, 10 * column_count),
    ]
    results = benchmark.pedantic(lambda: [measure_shape(shape) for shape in shapes])
    benchmark.extra_info.update(
        kind="scaling", name=f"{name} | {format_shape(shapes[0])}", results=results
    )


def test_parameter_sweep_with_all_cases_records_durations(benchmark):
    results = benchmark.pedantic(lambda: list(run_parameter_sweep()))
    benchmark.extra_info.update(kind="sweep", results=results)


def test_parquet_calls_with_each_library_record_durations_and_memory(benchmark, tmp_path):
    results = benchmark.pedantic(measure_parquet_calls, (tmp_path,))
    benchmark.extra_info.update(kind="parquet", results=results)


def test_dask_calls_with_zarr_store_record_durations_and_passes(benchmark, tmp_path):
    results = benchmark.pedantic(measure_dask_calls, (tmp_path,))
    benchmark.extra_info.update(kind="dask", results=results)
