"""Limiting BLAS to one thread during a call, and restoring its thread counts afterwards."""

import os
import threading
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from threadpoolctl import ThreadpoolController

type ThreadCounts = list[tuple[Any, int]]
"""Pairs of a threadpoolctl library controller and a thread count."""


@cache
def _find_libraries(thread_local: bool) -> list[Any]:
    """Return the BLAS libraries whose thread count is thread-local, or else process-wide."""
    return [
        library
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
        if thread_local
        == (library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp")
    ]


def _set_thread_counts(thread_counts: ThreadCounts) -> None:
    for library, thread_count in thread_counts:
        library.set_num_threads(thread_count)
        # threadpoolctl ignores changes from every thread except its controlling thread. The thread
        # that restores a count may differ from the thread that set it.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


def limit_threads(thread_local: bool) -> ThreadCounts:
    """Set the thread-local or the process-wide libraries to one thread.

    Return the original thread counts of the libraries that changed.
    """
    original_counts = [
        (library, library.get_num_threads()) for library in _find_libraries(thread_local)
    ]
    _set_thread_counts([(library, 1) for library, count in original_counts if count != 1])
    return [
        (library, count) for library, count in original_counts if library.get_num_threads() != count
    ]


class _ProcessLimit:
    """The reference-counted limit on the process-wide libraries, shared by concurrent calls."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.original_counts: ThreadCounts = []


def acquire_limit() -> ThreadCounts:
    """Limit BLAS to one thread until the calling thread passes the result to `release_limit`."""
    with _process_limit.lock:
        if not _process_limit.reference_count:
            _process_limit.original_counts = limit_threads(thread_local=False)
        _process_limit.reference_count += 1
    return limit_threads(thread_local=True)


def release_limit(thread_local_counts: ThreadCounts) -> None:
    """Restore `thread_local_counts`, and the process-wide counts if no other call is active."""
    _set_thread_counts(thread_local_counts)
    with _process_limit.lock:
        _process_limit.reference_count -= 1
        if not _process_limit.reference_count:
            _set_thread_counts(_process_limit.original_counts)


def _reset_after_fork() -> None:
    """Release the limit in a child process, which inherits neither the active calls nor threads."""
    global _process_limit
    if _process_limit.reference_count:
        _set_thread_counts(_process_limit.original_counts)
    _process_limit = _ProcessLimit()


_process_limit = _ProcessLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
