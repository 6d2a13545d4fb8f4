"""The number of CPUs available to this process."""

import os
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# The files that contain the CPU time quota and its period, in cgroup v2 and in cgroup v1.
_QUOTA_FILENAMES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
# Process pools such as joblib's set these environment variables in their workers.
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")


@cache
def _read_cpu_quota(cgroup_directory: Path) -> float:
    """Return the cgroup's quota in CPUs, rounded up, or infinity if it has no quota."""
    for filenames in _QUOTA_FILENAMES:
        with suppress(OSError, ValueError):  # The file does not exist, or the quota is "max".
            text = " ".join((cgroup_directory / filename).read_text() for filename in filenames)
            quota, period = map(int, text.split())
            if quota > 0:
                return ceil(quota / period)
    return inf


def count_available_cpus() -> int:
    """Return the minimum of the process's CPU count, cgroup quota and thread limit variables.

    `os.process_cpu_count` accounts for the CPU affinity and for PYTHON_CPU_COUNT.
    """
    settings = (os.environ.get(name, "") for name in _THREAD_LIMIT_VARIABLES)
    thread_limits = [int(setting) for setting in settings if setting.isdigit()]
    cpu_count = min(os.process_cpu_count() or 1, _read_cpu_quota(_CGROUP_DIRECTORY), *thread_limits)
    return max(1, int(cpu_count))
