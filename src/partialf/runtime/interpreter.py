"""Running a kernel as Python code, when that costs less than compiling it for a single use.

A kernel that is in the disk cache is always loaded. Any other kernel is interpreted, unless

- the process has made several calls, or a call on large data (`record_call`);
- an earlier process has interpreted the kernel, which shows that the cache is persistent;
- the kernel has exceeded its time limit, which is a fraction of its estimated compile time;
- its arguments are large or have a narrow dtype, or it raises an exception, as Python does for
  ``log(0)`` and ``1 / 0``.

In the last two cases the changes of the interpreted call are discarded, and the call is repeated
with the compiled kernel.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from partialf.runtime.log import logger
from partialf.runtime.transaction import Transaction, iterate_leaves, map_leaves

_MAX_INTERPRETED_CALLS = 3
# Above this element count, the interpreted kernels of a search would exceed their time limits.
_MAX_INTERPRETED_ELEMENTS = 2**23
# The time limit is about 2/3 of the compile time, which is linear in the size of the bytecode.
_BASE_SECONDS = 0.2
_SECONDS_PER_BYTECODE_BYTE = 1.6e-4
_ITERATIONS_PER_CLOCK_READ = 512
_MIN_SECONDS_PER_ITERATION = 5e-8
# NumPy computes in narrower types without the promotion to 64 bits that Numba applies.
_SUPPORTED_DTYPES = tuple(map(np.dtype, (np.float64, np.int64, np.bool_)))

_IMPORT_TIME = time.time()
_call_counter = count(1)
_is_enabled = os.environ.get("PARTIALF_INTERPRET") != "0"
_python_functions: dict[object, FunctionType] = {}
"""The Python function of each kernel and helper."""
_equivalents: dict[object, Callable[..., Any]] = {}
"""Maps a Python function to the replacement that `interpret_instead_of` registered."""

NOT_INTERPRETED = sentinel("NOT_INTERPRETED")


def disable_interpretation() -> None:
    """Disable the interpreter, so that all subsequent kernel calls in this process are compiled."""
    global _is_enabled
    _is_enabled = False


def record_call(element_count: int) -> None:
    """Record a call of a public function, whose data has `element_count` elements."""
    if next(_call_counter) > _MAX_INTERPRETED_CALLS or element_count > _MAX_INTERPRETED_ELEMENTS:
        disable_interpretation()


def is_compilation_avoidable(kernel: Any) -> bool:
    """Return whether `kernel` is not in the cache, in a process that may still avoid compiling."""
    interpreter = getattr(kernel, "interpreter", None)
    return interpreter is not None and interpreter.is_active and not interpreter.has_cache_index


def register_python_function(callee: object, function: Any) -> None:
    """Make interpreted kernels run `function` wherever they call the kernel or helper `callee`."""
    _python_functions[callee] = function


def interpret_instead_of[Function: Callable[..., Any]](
    *callees: object,
) -> Callable[[Function], Function]:
    """Return a decorator that makes the interpreter run its function in place of `callees`.

    The function must accept every dtype that `callees` do. It is not interrupted at a time limit.
    """

    def register_equivalent(function: Function) -> Function:
        for callee in callees:
            _equivalents[_python_functions.get(callee, callee)] = function
        return function

    return register_equivalent


def _check_dtype(dtype: np.dtype[Any]) -> None:
    """Raise TypeError unless NumPy and Numba give equal results in `dtype` or its fields."""
    if dtype.names:
        for name in dtype.names:
            _check_dtype(dtype[name].base)
    elif dtype not in _SUPPORTED_DTYPES:
        raise TypeError(f"interpreted arguments must be float64, int64 or bool; got {dtype}")


def _convert_scalar(value: Any) -> Any:
    """Convert a NumPy number to the Python number that a compiled kernel would return."""
    return value.item() if isinstance(value, np.number | np.bool_) else value


class KernelInterpreter:
    """Interprets the kernel `function`, until compiling it is preferable.

    The first call writes `source_digest` to a marker file in `cache_directory`, unless that is
    None. The marker makes later processes compile the kernel.
    """

    def __init__(self, function: Any, cache_directory: str | None, source_digest: bytes) -> None:
        self._function = function
        self._cache_directory = cache_directory
        self._source_digest = source_digest
        self._lock = threading.Lock()
        self._is_active = True
        self._timed_function: Callable[..., Any] | None = None
        self._remaining_seconds = _BASE_SECONDS
        self._deadline = 0.0
        self._iteration_count = 0

    @property
    def is_active(self) -> bool:
        """Whether the kernel may still be interpreted."""
        return _is_enabled and self._is_active

    @property
    def has_cache_index(self) -> bool:
        """Whether Numba has cached any signature of the kernel."""
        pattern = f"*.{self._function.__name__}-*.nbi"
        return self._cache_directory is not None and any(Path(self._cache_directory).glob(pattern))

    def run_kernel(self, arguments: tuple[Any, ...]) -> Any:
        """Return the kernel's result, or `NOT_INTERPRETED` with `arguments` unmodified."""
        with self._lock:
            if not self._timed_function:
                self._is_active = not self._update_marker()
                self._timed_function = self._clone_function(self._function, {})
            if not self._is_active:
                return NOT_INTERPRETED
            self._deadline = time.thread_time() + self._remaining_seconds
            try:
                if self._function not in _equivalents:
                    for leaf in iterate_leaves(arguments):
                        _check_dtype(np.asarray(0 if leaf is None else leaf).dtype)
                transaction = Transaction(arguments)
                self._check_deadline(0)
                with np.errstate(all="ignore"):
                    result = self._timed_function(*transaction.arguments)
            except Exception as error:  # The compiled kernel raises again if the input is invalid.
                logger.debug("kernel %s is not interpreted: %r", self._function.__name__, error)
                self._is_active = False
                return NOT_INTERPRETED
            transaction.commit_changes()
            self._remaining_seconds = self._deadline - time.thread_time()
            return map_leaves(_convert_scalar, result)

    def _update_marker(self) -> bool:
        """Return whether an earlier process wrote the marker file, and write it if none has."""
        if self._cache_directory is None:
            return False
        name = f"{self._function.__module__}.{self._function.__name__}.interpreted"
        path = Path(self._cache_directory, name)
        with suppress(OSError):
            if path.exists() and path.read_bytes() == self._source_digest:
                # A concurrent worker's marker does not prove persistence.
                return path.stat().st_mtime < _IMPORT_TIME
            path.write_bytes(self._source_digest)
        return False

    def _clone_function(
        self, function: FunctionType, clones: dict[FunctionType, FunctionType]
    ) -> Callable[..., Any]:
        """Copy `function` and its callees into `clones`, with a `range` that checks the deadline.

        The size of each function is added to the time limit.
        """
        if function not in clones:
            code = function.__code__
            namespace = function.__globals__ | {"range": self._create_range}
            clones[function] = FunctionType(
                code, namespace, None, function.__defaults__, function.__closure__
            )
            self._remaining_seconds += _SECONDS_PER_BYTECODE_BYTE * len(code.co_code)
            for name in code.co_names:
                if not callable(callee := namespace.get(name)):
                    continue
                if callee in _python_functions:
                    namespace[name] = self._clone_function(_python_functions[callee], clones)
                elif callee in _equivalents:
                    namespace[name] = _equivalents[callee]
        return _equivalents.get(function, clones[function])

    def _create_range(self, *bounds: int) -> range:
        """Return ``range(*bounds)``, or raise TimeoutError if the loop would pass the deadline."""
        indices = range(*bounds)
        self._iteration_count += len(indices) + 1
        if self._iteration_count > _ITERATIONS_PER_CLOCK_READ:
            self._iteration_count = 0
            self._check_deadline(len(indices))
        return indices

    def _check_deadline(self, iteration_count: int) -> None:
        if time.thread_time() + iteration_count * _MIN_SECONDS_PER_ITERATION > self._deadline:
            raise TimeoutError(
                f"a loop of {iteration_count} iterations would exceed the time limit"
            )
