"""All uses of Numba's private API.

That API can change in any release, so pyproject.toml caps Numba's version and tests check each use.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from numba.core import cgutils, codegen, compiler, config, cpu, types
from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.types.misc import VarArg, unliteral
from numba.core.typing import templates
from numba.extending import lower_builtin

from partialf.runtime.interpreter import NOT_INTERPRETED, KernelInterpreter
from partialf.runtime.log import log_duration

declare_function = cgutils.get_or_insert_function
allocate_stack_slot = cgutils.alloca_once


def get_cpu_features() -> str:
    """Return the feature string of Numba's target CPU, such as "+avx2,-avx512f"."""
    return codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def get_entry_point_options(allocates: bool) -> dict[str, bool]:
    """Return `njit` options that omit the C wrapper and, unless `allocates`, reference counting."""
    return {"no_cfunc_wrapper": True, "_nrt": allocates}


class _LinkOnlyLibrary(codegen.JITCodeLibrary):
    """LLVM code that is only linked into callers, and is optimised with each caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CacheMissError(Exception):
    """Stops a dispatcher between its lookup in the disk cache and compilation."""


_requires_cache_hit = ContextVar("requires_cache_hit", default=False)


class _KernelDispatcher(CPUDispatcher):
    _numba_type_ = None
    interpreter: KernelInterpreter | None = None
    uncached_signatures: frozenset[Any] = frozenset()

    def compile(self, sig: Any) -> Any:
        """Return the callable for the argument types `sig`, which may be the interpreter.

        Numba calls this method only if no loaded overload matches, so warm calls bypass the method.
        """
        if not (self.interpreter and self.interpreter.is_active):
            return self._load_or_compile(sig)
        if self.stats.cache_path and sig not in self.uncached_signatures:
            with suppress(_CacheMissError), _requires_cache_hit.set(True):
                return self._load_or_compile(sig)
            self.uncached_signatures |= {sig}
        return self._interpret_call

    def _interpret_call(self, *arguments: Any) -> Any:
        assert self.interpreter
        result = self.interpreter.run_kernel(arguments)
        return self(*arguments) if result is NOT_INTERPRETED else result

    def _load_or_compile(self, sig: Any) -> Any:
        """Load or compile `sig` without garbage collection, which takes 1/6 of the compile time."""
        gc_was_enabled = gc.isenabled()
        gc.disable()
        try:
            with log_duration("kernel %s loaded or compiled", self.__name__):
                return super().compile(sig)
        finally:
            if gc_was_enabled:
                gc.enable()


def register_linked_function(
    key: Any, function: Callable[..., Any], fastmath: Any, allocates: bool
) -> None:
    """Make calls to `key` from compiled code link the LLVM IR of `function` into the caller.

    Numba otherwise repeats optimisation and code generation for an `njit` callee at every level of
    the call graph, which makes the first search about 50% slower.
    """
    flags, compile_results = compiler.Flags(), {}
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.fastmath, flags.error_model, flags.nrt = cpu.FastMathOptions(fastmath), "numpy", allocates
    flags.boundscheck = bool(config.BOUNDSCHECK)

    def compile_overload(arguments: Any) -> Any:
        if (arguments := tuple(map(unliteral, arguments))) not in compile_results:
            target = cpu_target.target_context
            library = _LinkOnlyLibrary(target.codegen(), function.__name__)
            compile_results[arguments] = compiler.compile_extra(
                cpu_target.typing_context, target, function, arguments, None, flags, {}, library
            )
        return compile_results[arguments]

    class CallTemplate(templates.AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            return compile_overload(arguments).signature

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compile_overload(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    CallTemplate.key = function
    if isinstance(key, CPUDispatcher):
        key.__class__ = _KernelDispatcher
    key._numba_type_ = types.Function(CallTemplate)
    lower_builtin(function, VarArg(types.Any))(emit_call)


class _BestEffortCache(FunctionCache):
    """A disk cache that treats read errors as cache misses and ignores write errors."""

    def __init__(self, function: Callable[..., Any], key: bytes) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = self._cache_file._source_stamp, key

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        result = self._load_valid_overload(sig, target_context)
        if result is None and _requires_cache_hit.get():
            raise _CacheMissError
        return result

    def _load_valid_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            result = super().load_overload(sig, target_context)
        except Exception:  # A corrupt pickle can raise any exception type.
            with suppress(OSError):
                self.flush()
            return None
        # Concurrent writes by two processes can store an overload under the wrong signature.
        return result if result and result.signature.args == tuple(sig) else None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def enable_disk_cache(dispatcher: Any, function: Callable[..., Any], key: bytes) -> None:
    """Cache machine code on disk until `key` changes. No-op if no cache directory is writable."""
    with suppress(RuntimeError):
        dispatcher._cache = _BestEffortCache(function, key)
