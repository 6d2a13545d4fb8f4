"""Measurement of elapsed time and peak memory."""

import time
import tracemalloc

import numpy as np

# OpenBLAS threads spin for about 0.1 s after a product and would slow the next measurement.
COOLDOWN_SECONDS = 0.2
ROUND_COUNT = 3
# A call that takes at least this long is measured in one round only.
SINGLE_ROUND_SECONDS = 4


def measure_call_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_median_seconds(call, min_seconds=1 / ROUND_COUNT):
    """Repeat `call` for at least `min_seconds` and return its median duration.

    The first call is a warm-up and is excluded, unless it is the only call.
    """
    time.sleep(COOLDOWN_SECONDS)
    durations = []
    total_seconds = 0.0
    while total_seconds < min_seconds or (len(durations) < 6 and total_seconds < 4 * min_seconds):
        durations.append(measure_call_seconds(call))
        total_seconds += durations[-1]
    return float(np.median(durations[1:] or durations))


def measure_interleaved_seconds(call, peers):
    """Return the minimum duration over all rounds for `call`, then for each of `peers`.

    Interleaving exposes every implementation to the same drift in machine speed.
    """
    timers = [lambda: measure_median_seconds(call), *(peer.measure_seconds for peer in peers)]
    durations_by_timer = [[] for _ in timers]
    for _ in range(ROUND_COUNT):
        for timer, durations in zip(timers, durations_by_timer, strict=True):
            if not durations or durations[0] < SINGLE_ROUND_SECONDS:
                durations.append(timer())
    return [min(durations) for durations in durations_by_timer]


def measure_peak_bytes(call):
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes
