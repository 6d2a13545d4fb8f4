"""Errors for allocations that exceed the memory of the process."""

import os
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

from partialf.runtime.pool import ExecutionContext

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_GENERAL_ALTERNATIVE = (
    "Use fewer rows or terms, or omit options that store entire columns, such as interactions, "
    "correlation and permutations. To read a table in batches, pass it as a pyarrow dataset, a "
    "polars LazyFrame, a DuckDB relation or a Dask DataFrame."
)


class AllocationError(MemoryError):
    """An allocation does not fit in memory. The message states its size and an alternative."""


class AllocationContext(ExecutionContext):
    """Adds an alternative to a `MemoryError`. The messages of NumPy and Arrow have the size."""

    def __exit__(self, *exception_info: Any) -> None:
        super().__exit__(*exception_info)
        error = exception_info[1]
        if isinstance(error, MemoryError) and not isinstance(error, AllocationError):
            cause = str(error).rstrip(".") or "an allocation failed"
            raise AllocationError(f"Out of memory: {cause}. {_GENERAL_ALTERNATIVE}") from error


@cache
def get_memory_limit() -> float:
    """Return the smaller of the physical memory and the container's limit, in bytes."""
    limits = [inf]
    with suppress(AttributeError, ValueError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # An unlimited group has the value "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_allocation(shape: tuple[int, int], purpose: str, alternative: str) -> None:
    """Raise `AllocationError` if a float64 array of `shape` (columns, rows) cannot fit in memory.

    Linux overcommits such an allocation, and kills the process when the array is written.
    """
    byte_count = 8 * shape[0] * shape[1]
    if byte_count > get_memory_limit():
        raise AllocationError(
            f"{purpose} requires {byte_count / 1e9:,.3g} GB for {shape[0]:,} columns of "
            f"{shape[1]:,} rows, but the memory limit is {get_memory_limit() / 1e9:,.3g} GB. "
            f"{alternative}"
        )
