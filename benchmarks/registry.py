"""The benchmark registry. Each entry is a factory that generates its data when called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.peers import Peer


@dataclass(frozen=True)
class Benchmark:
    """A partialf call and the peers that it is compared with.

    `targets` maps each peer to its target speedup, the minimum of peer time / partialf time.
    If `X` is set, the report also gives the time relative to ``y @ X`` and the peak memory.
    """

    call: Callable
    targets: dict[Peer, float]
    X: np.ndarray | None = None


BENCHMARK_FACTORIES = {}
NEARBY_SHAPE_BENCHMARKS = []


def format_shape(shape):
    return f"{shape[0]:,} × {shape[1]:,}"


def register_benchmark(name, shape, *, nearby_shapes=False, **parameters):
    """Return a decorator that registers ``factory(shape, **parameters)`` under `name`.

    With `nearby_shapes`, the benchmark's last peer is also timed on other shapes and seeds.
    """

    def register_factory(factory):
        key = f"{name} | {format_shape(shape)}"
        BENCHMARK_FACTORIES[key] = partial(factory, shape, **parameters)
        if nearby_shapes:
            NEARBY_SHAPE_BENCHMARKS.append(key)
        return factory

    return register_factory
