"""Threading, forking, JIT caching and interrupts, mostly tested in subprocesses."""

import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info

import partialf as pf
from partialf.errors import ParameterError
from partialf.runtime import cpus
from partialf.runtime.pool import ExecutionContext, get_thread_count
from tests.oracle import make_sparse_regression

SETUP_CODE = """
import numpy as np, partialf as pf
X = np.random.default_rng(0).standard_normal((500, 4000))
def find_top_terms(_=None):
    return pf.screen(X, X[:, 3] + X[:, 9] / 2).top(2)["term"].tolist()
"""


def start_python(code, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | environment, **pipes)


def read_output(process):
    stdout, stderr = process.communicate(timeout=200)
    assert process.returncode == 0, stderr
    return stdout.strip()


@pytest.mark.large
def test_stepwise_in_concurrent_threads_equals_serial_and_restores_blas_threads():
    X, y = make_sparse_regression(400, 5000)
    expected, original_state = pf.stepwise(X, y).steps["f"].tolist(), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda _: pf.stepwise(X, y).steps["f"].tolist(), range(12)))
            == [expected] * 12
        )
    with pytest.raises(ValueError, match="missing"):
        pf.stepwise(X * np.nan, y)
    assert threadpool_info() == original_state


@pytest.mark.large
def test_screen_with_threads_and_forks_returns_terms_of_first_call():
    code = """
import multiprocessing, multiprocessing.pool
find_top_terms()
threaded = multiprocessing.pool.ThreadPool(2).map(find_top_terms, "ab")
print(threaded, multiprocessing.get_context("fork").Pool(2).map(find_top_terms, "ab"))
"""
    assert (
        read_output(start_python(SETUP_CODE + code, NUMBA_THREADING_LAYER="workqueue"))
        == "[[3, 9], [3, 9]] [[3, 9], [3, 9]]"
    )


def test_get_thread_count_with_omp_num_threads_returns_that_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with ExecutionContext(None, 0):
        assert get_thread_count() == 1


def test_screen_with_python_cpu_count_of_one_starts_no_worker_threads():
    code = """
import threading
from partialf.runtime.pool import ExecutionContext, get_thread_count
find_top_terms()
with ExecutionContext(8, 0):
    print(get_thread_count(), threading.active_count())
"""
    assert read_output(start_python(SETUP_CODE + code, PYTHON_CPU_COUNT="1")) == "1 1"


@pytest.mark.parametrize("threads", [0, -1, 1.5])
def test_screen_with_invalid_threads_raises_parameter_error(threads):
    with pytest.raises(ParameterError, match="threads must be a positive integer"):
        pf.screen([1, 2, 4], [1, 3, 4], threads=threads)


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_get_thread_count_with_cgroup_quota_returns_quota_rounded_up(
    tmp_path, monkeypatch, files, quota
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    with ExecutionContext(None, 0):
        assert get_thread_count() == quota


@pytest.mark.large
def test_blas_thread_limit_with_overlapping_contexts_is_released_on_last_exit():
    code = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
from partialf.runtime.pool import ExecutionContext
def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info()}
original_state = get_blas_thread_counts()
first_thread, last_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
first_context = ExecutionContext(None, 10**6)
last_context = ExecutionContext(None, 10**6)
first_thread.submit(first_context.__enter__).result()
last_thread.submit(last_context.__enter__).result()
first_thread.submit(first_context.__exit__).result()
active_counts = get_blas_thread_counts()
last_thread.submit(last_context.__exit__).result()
print(active_counts, get_blas_thread_counts() == original_state)
"""
    assert read_output(start_python(code, OPENBLAS_NUM_THREADS="2")) == "{1} True"


def test_ols_with_formula_in_concurrent_threads_preserves_warning_filters():
    table = pd.DataFrame(np.abs(make_sparse_regression(20_000, 3, 1)[0]), columns=list("aby"))
    expected, original_state = pf.ols("y ~ log(a) + poly(b, 3)", table).f, list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        f_statistics = set(
            pool.map(lambda _: pf.ols("y ~ log(a) + poly(b, 3)", table).f, range(40))
        )
    assert (f_statistics, warnings.filters) == ({expected}, original_state)


@pytest.mark.parametrize("warmup_code", ["", "find_top_terms()"])
@pytest.mark.large
def test_screen_after_main_thread_exits_returns_true_terms(warmup_code):
    code = f"""
import threading
{warmup_code}
threading.Thread(target=lambda: (threading.main_thread().join(), print(find_top_terms()))).start()
"""
    assert read_output(start_python(SETUP_CODE + code)) == "[3, 9]"


@pytest.mark.large
def test_kernel_with_modified_helper_in_another_file_is_recompiled(tmp_path):
    shutil.copytree(
        Path(pf.__file__).parent,
        tmp_path / "partialf",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    code = """
import numpy as np
from partialf.kernels.normality import normalize_and_compute_moments as normalize
vectors = np.ones((1, 1))
normalize(vectors, np.ones(1), 1.0, np.zeros((1, 2)))
print(vectors.item())
"""
    assert read_output(start_python(code, PYTHONPATH=str(tmp_path))) == "1.0"
    helper = tmp_path / "partialf" / "kernels" / "vectors.py"
    helper.write_text(
        helper.read_text("utf-8").replace("] = factor * x", "] = 2 * factor * x"), "utf-8"
    )
    assert read_output(start_python(code, PYTHONPATH=str(tmp_path))) == "2.0"


@pytest.mark.skipif("NUMBA_DISABLE_JIT" in os.environ, reason="nothing is compiled")
def test_screen_with_empty_shared_or_corrupt_cache_returns_true_terms(tmp_path):
    def start_screen():
        return start_python(SETUP_CODE + "print(find_top_terms())", NUMBA_CACHE_DIR=str(tmp_path))

    assert [
        read_output(process) for process in [start_screen(), start_screen(), start_screen()]
    ] == ["[3, 9]"] * 3
    for pattern in ["*.nbc", "*.nbi"]:
        files = list(tmp_path.rglob(pattern))
        assert files
        for file in files:
            file.write_bytes(file.read_bytes()[:40])
        assert read_output(start_screen()) == "[3, 9]"


@pytest.mark.large
def test_screen_without_writable_cache_directory_returns_true_terms():
    read_only_code = """
import tempfile
def raise_permission_error(*args, **options):
    raise PermissionError
tempfile.TemporaryFile = raise_permission_error
"""
    assert (
        read_output(start_python(read_only_code + SETUP_CODE + "print(find_top_terms())"))
        == "[3, 9]"
    )


def test_import_in_new_process_compiles_no_kernels_and_loads_no_optional_dependencies():
    code = """
import sys, numba.core.event as event
with event.install_recorder("numba:compile") as compiled:
    from partialf import *
slow_modules = {"pandas", "sklearn", "matplotlib", "dask", "scipy.stats"}
print(len(compiled.buffer), slow_modules & set(sys.modules))
"""
    assert read_output(start_python(code)) == "0 set()"


def test_import_optional_with_missing_dependency_raises_error_naming_its_extra():
    code = """
import sys
sys.modules.update(sklearn=None, matplotlib=None, polars=None)
import partialf as pf
fit = pf.ols([1, 2, 4], [1, 3, 4])
for operation in [fit.plot, fit.coefficients.to_polars, lambda: __import__("partialf.sklearn")]:
    try:
        operation()
    except ImportError as error:
        print(str(error).split()[-1])
"""
    assert read_output(start_python(code)).split() == [
        "'partialf[plot]'",
        "'partialf[polars]'",
        "'partialf[sklearn]'",
    ]


@pytest.mark.large
def test_best_subset_on_sigint_raises_keyboard_interrupt():
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
pf.best_subset(X[:, :9], X[:, -1])
print(flush=True)
pf.best_subset(X[:150, :128], X[:150, -1], each_size=True)
"""
    process = start_python(SETUP_CODE + code)
    process.stdout.readline()
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]


def test_forward_with_progress_option_displays_bar_iff_true_or_default_on_terminal(
    capsys, monkeypatch
):
    X, y = make_sparse_regression(50, 20)
    monkeypatch.setattr("partialf.api.progress._DISPLAY_DELAY_SECONDS", 0)
    for is_terminal, progress, is_displayed in [
        (False, None, False),
        (False, True, True),
        (True, None, True),
        (True, False, False),
    ]:
        monkeypatch.setattr(sys.stderr, "isatty", lambda is_terminal=is_terminal: is_terminal)
        pf.forward(X, y, progress=progress)
        assert ("forward" in capsys.readouterr().err) == is_displayed


@pytest.mark.large
@pytest.mark.parametrize("width", [8, 32])
def test_compute_moments_at_each_simd_width_equals_numpy(width, tmp_path):
    """LLVM splits a vector that is wider than the registers, so any host can run both."""
    code = f"""
from partialf.runtime import numba_internals
numba_internals.get_cpu_features = lambda: "+avx512f" * {width == 32}
import numpy as np
from partialf.kernels import simd
from partialf.matrix.design_matrix import DesignMatrix
from partialf.sources.rows import RowSet
X, V = np.random.default_rng(0).standard_normal((2, 301, 301))
X, V = X[:, :77].copy(), V[:11]
backend = DesignMatrix.from_array(X, RowSet(301)).backend
cross, squares, shift, powers = backend.compute_moments(V, True)
expected = V @ (X - shift), *(((X - shift) ** k).sum(axis=0) for k in (2, 3, 4))
print(simd.VECTOR_WIDTH, all(map(np.allclose, (cross, squares, *powers), expected)))
"""
    assert read_output(start_python(code, NUMBA_CACHE_DIR=str(tmp_path))) == f"{width} True"
