"""JIT decorators: kernels compile lazily, release the GIL and are cached on disk if possible.

The first calls of a kernel that is not cached may be interpreted, as `interpreter.py` describes.
A kernel must therefore compute the same result as Python code.
"""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol, cast

import numba

from partialf.runtime.interpreter import KernelInterpreter, register_python_function
from partialf.runtime.numba_internals import (
    enable_disk_cache,
    get_entry_point_options,
    register_linked_function,
)

_cache_directories: set[str | None] = set()
"""The cache directories of the imported kernels. None denotes a kernel without a disk cache."""


class _JitDecorator(Protocol):
    """A decorator that preserves the signature of the decorated function."""

    def __call__[Function: Callable[..., Any]](self, function: Function, /) -> Function: ...


@cache
def _compute_source_digest() -> bytes:
    """Hash all kernel sources, since Numba's cache ignores changes to helpers in other files."""
    kernel_paths = sorted(Path(__file__).parent.with_name("kernels").glob("*.py"))
    return sha256(b"".join(map(Path.read_bytes, [*kernel_paths, Path(__file__)]))).digest()


def check_cache_directory() -> None:
    """Raise OSError unless kernels are cached on disk, in NUMBA_CACHE_DIR if that is set."""
    requested_directory = numba.config.CACHE_DIR
    for directory in _cache_directories:
        # Numba silently uses a default directory if the requested one is not writable.
        if directory is None or not directory.startswith(requested_directory):
            raise OSError(
                "NUMBA_CACHE_DIR must name a writable directory to store the compiled kernels; "
                f"got {requested_directory!r}. Set it before starting Python."
            )


def _create_jit_decorator(
    fastmath: set[str] | bool, *, is_entry_point: bool, allocates: bool = False
) -> _JitDecorator:
    def compile_function[Function: Callable[..., Any]](function: Function) -> Function:
        if numba.config.DISABLE_JIT:
            return function
        dispatcher: Any = function
        if is_entry_point:
            options = get_entry_point_options(allocates)
            dispatcher = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy", **options)(
                function
            )
            enable_disk_cache(dispatcher, function, _compute_source_digest())
            cache_directory = dispatcher.stats.cache_path
            _cache_directories.add(cache_directory)
            dispatcher.interpreter = KernelInterpreter(
                function, cache_directory, _compute_source_digest()
            )
        register_python_function(dispatcher, function)
        register_linked_function(dispatcher, function, fastmath, allocates)
        return cast(Function, dispatcher)

    return compile_function


# These flags let reductions vectorise. `nnan` and `ninf` would remove the NaN and infinity checks.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}

kernel = _create_jit_decorator(_FASTMATH_FLAGS, is_entry_point=True)
"""Compile an entry point that is callable from Python and does not allocate arrays."""

allocating_kernel = _create_jit_decorator(_FASTMATH_FLAGS, is_entry_point=True, allocates=True)
"""A `kernel` that may allocate arrays."""

helper = _create_jit_decorator(_FASTMATH_FLAGS, is_entry_point=False)
"""Compile a function for calls from kernels only. Omitting the wrapper reduces compile time."""

allocating_helper = _create_jit_decorator(_FASTMATH_FLAGS, is_entry_point=False, allocates=True)
"""A `helper` that may allocate arrays."""

strict_kernel = _create_jit_decorator(False, is_entry_point=True)
"""A `kernel` compiled without fastmath, for strict IEEE rounding."""

strict_helper = _create_jit_decorator(False, is_entry_point=False)
"""A `helper` compiled without fastmath, for strict IEEE rounding."""
