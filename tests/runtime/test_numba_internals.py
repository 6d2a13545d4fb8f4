"""If a Numba upgrade fails these, update `runtime/numba_internals.py`, then the version cap."""

import gc

import numba
import numpy as np
import pytest
from numba.core.codegen import JitEngine
from numba.core.errors import NumbaError

from partialf.runtime.jit import allocating_kernel, helper, kernel
from partialf.runtime.numba_internals import enable_disk_cache

pytestmark = pytest.mark.skipif(numba.config.DISABLE_JIT, reason="JIT compilation is disabled")


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def double_value(x):
    return 2 * x


def allocate_zeros(length):
    return np.zeros(length)


@pytest.mark.parametrize("decorator", [helper, kernel], ids=["helper", "kernel"])
def test_kernel_with_callee_generates_machine_code_once(decorator, monkeypatch):
    @decorator
    def triple_value(x):
        return 3 * x

    @kernel
    def call_triple_value(x):
        return triple_value(x) + 1

    kernel(double_value)(1)  # The first compilation also generates Numba's runtime library.
    finalizations = []
    finalize_object = JitEngine.finalize_object

    def record_finalization(engine):
        finalizations.append(engine)
        finalize_object(engine)

    monkeypatch.setattr(JitEngine, "finalize_object", record_finalization)
    assert call_triple_value(2.0) == 7
    assert len(finalizations) == 1


def test_kernel_with_allocation_compiles_only_as_allocating_kernel():
    with pytest.raises(NumbaError, match="zeros"):
        kernel(allocate_zeros)(2)
    assert allocating_kernel(allocate_zeros)(2).tolist() == [0, 0]


def test_kernel_on_first_call_disables_garbage_collection_only_during_compilation():
    gc_states = []

    def record_gc_state():
        pass

    @numba.extending.overload(record_gc_state)
    def compile_record_gc_state():
        gc_states.append(gc.isenabled())
        return lambda: None

    @kernel
    def call_record_gc_state():
        record_gc_state()

    call_record_gc_state()
    assert set(gc_states) == {False}
    assert gc.isenabled()


def test_enable_disk_cache_with_repeated_key_hits_cache_and_with_new_key_misses():
    def count_cache_hits(key):
        dispatcher = numba.njit(double_value)
        enable_disk_cache(dispatcher, double_value, key)
        assert dispatcher(2.0) == 4
        return dispatcher.stats.cache_hits.total()

    assert [count_cache_hits(key) for key in (b"a", b"a", b"b", b"b")] == [0, 1, 0, 1]
