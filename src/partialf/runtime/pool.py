"""The thread pool, which is the only level of parallelism: BLAS is limited to one thread.

Numba's threading layers are not both thread-safe and fork-safe, and idle BLAS threads busy-wait.
Work is partitioned by its size alone, so results do not depend on the thread count.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cached_property, partial
from itertools import accumulate, count
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Protocol, Self

import numpy as np

from partialf.errors import Option, ParameterError
from partialf.runtime import blas
from partialf.runtime.cpus import count_available_cpus
from partialf.runtime.interpreter import record_call
from partialf.runtime.log import is_logging_enabled, log_duration

# BLAS is single-threaded below this element count, so smaller calls skip setting its limit.
_MIN_THREADED_BLAS_ELEMENTS = 4096


class ProgressReporter(Protocol):
    """The receiver of a call's progress updates."""

    def update(self, completed_count: int, total: int | None, unit: str) -> None:
        """Record that `completed_count` of `total` (None if unknown) units are finished."""

    def close(self, is_successful: bool) -> None:
        """Record the end of the call, which raised an exception unless `is_successful`."""


class _WorkerPool:
    """Daemon threads that all calls share.

    A `ThreadPoolExecutor` would reject jobs submitted after the main thread has exited.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        self._worker_count = 0

    def submit_jobs(self, jobs: list[Callable[[], None]]) -> list[Future[None]]:
        """Start up to one worker per job, enqueue one job per worker, and return their futures."""
        # If no thread can be started, the calling thread processes the remaining items.
        with suppress(RuntimeError):
            while self._worker_count < len(jobs):
                threading.Thread(target=self._run_worker, name="partialf", daemon=True).start()
                self._worker_count += 1
        futures: list[Future[None]] = [Future() for _ in jobs[: self._worker_count]]
        for future, job in zip(futures, jobs, strict=False):
            self._queue.put((future, job))
        return futures

    def _run_worker(self) -> None:
        blas.limit_threads(thread_local=True)
        while True:
            self._run_job(*self._queue.get())

    @staticmethod
    def _run_job(future: Future[None], job: Callable[[], None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                job()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)


def _reset_after_fork() -> None:
    """Replace the pool in a child process, which does not inherit its threads."""
    global _worker_pool
    _worker_pool = _WorkerPool()


_worker_pool = _WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class ExecutionContext:
    """A context manager that sets the thread count and progress reporter of one call.

    `threads` is the maximum thread count, or None for all available CPUs. `element_count` is the
    size of the call's data, which determines whether BLAS must be limited.
    """

    def __init__(
        self, threads: int | None, element_count: int, progress: ProgressReporter | None = None
    ) -> None:
        if threads is not None and (not isinstance(threads, Integral) or threads < 1):
            raise ParameterError(
                t"{Option('threads')} must be a positive integer; got {threads!r}. "
                t"Omit it to use all available CPUs."
            )
        self._max_threads = threads
        self.progress = progress
        if progress:  # The methods of results create contexts without a reporter.
            record_call(element_count)
        self._limits_blas = element_count >= _MIN_THREADED_BLAS_ELEMENTS

    @cached_property
    def thread_count(self) -> int:
        """The requested thread count, capped at the number of available CPUs."""
        cpu_count = count_available_cpus()
        return min(self._max_threads or cpu_count, cpu_count)

    def __enter__(self) -> Self:
        if self._limits_blas:
            self._blas_thread_counts = blas.acquire_limit()
        self._token = _current_context.set(self)
        # Invalid input propagates to the sums as NaN, where it is detected and reported.
        self._error_state = np.errstate(all="ignore")
        self._error_state.__enter__()
        return self

    def __exit__(self, exception_type: type[BaseException] | None = None, *_: Any) -> None:
        self._error_state.__exit__(None, None, None)
        _current_context.reset(self._token)
        if self._limits_blas:
            blas.release_limit(self._blas_thread_counts)
        if self.progress:
            self.progress.close(exception_type is None)


_current_context: ContextVar[ExecutionContext | None] = ContextVar("execution", default=None)


def get_thread_count() -> int:
    """Return the current call's thread count: 1 outside a context and inside `map_parallel`."""
    context = _current_context.get()
    return context.thread_count if context else 1


def report_progress(completed_count: int, total: int | None, unit: str) -> None:
    """Send a progress update to the current call's reporter, if it has one."""
    context = _current_context.get()
    if context and context.progress:
        context.progress.update(completed_count, total, unit)


def map_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    unit: str = "blocks",
    unit_counts: Sequence[int] | None = None,
    max_threads: int | None = None,
) -> list[Result]:
    """Return `function` of each item, in order, on at most `max_threads` of the call's threads.

    Progress is reported in `unit`. Item i counts as ``unit_counts[i]`` units, or one by default.

    The calling thread also processes items, so KeyboardInterrupt is raised between two items.
    """
    completed_counts = list(accumulate(unit_counts)) if unit_counts else range(1, len(items) + 1)
    if len(items) < 2 and not is_logging_enabled():
        return [function(item) for item in items]
    thread_count = min(get_thread_count(), max_threads or len(items), len(items))
    if is_logging_enabled() and _current_context.get():
        name = getattr(getattr(function, "func", function), "__qualname__", repr(function))
        name = name.replace(".<locals>", "")
        with log_duration("pass %s, tasks=%d, threads=%d", name, len(items), thread_count):
            return _map_items(function, items, unit, completed_counts, thread_count)
    return _map_items(function, items, unit, completed_counts, thread_count)


def _map_items[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    unit: str,
    completed_counts: Sequence[int],
    thread_count: int,
) -> list[Result]:
    if len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    item_indices = count()
    is_stopped = False

    def process_items(progress: ProgressReporter | None) -> None:
        while not is_stopped and (index := next(item_indices)) < len(items):
            results[index] = function(items[index])
            if progress:
                progress.update(completed_counts[index], completed_counts[-1], unit)

    context = _current_context.get()
    token = _current_context.set(None)
    try:
        # Copying the context variables propagates NumPy's error state to the workers.
        futures = _worker_pool.submit_jobs(
            [partial(copy_context().run, process_items, None) for _ in range(thread_count - 1)]
        )
        process_items(context.progress if context else None)
    finally:
        is_stopped = True
        _current_context.reset(token)
    for future in futures:
        if not future.cancel():
            future.result()
    return results


def split_range(length: int, max_size: int) -> list[slice]:
    """Partition ``range(length)`` into slices of nearly equal size, at most `max_size` each.

    A slice count above one is rounded up to an even number, to balance the load across threads.
    """
    if length <= max(max_size, 1):
        return [slice(0, length)]
    slice_count = -(-length // max(max_size, 1))
    slice_count = min(slice_count + slice_count % 2, length)
    return [
        slice(length * i // slice_count, length * (i + 1) // slice_count)
        for i in range(slice_count)
    ]
