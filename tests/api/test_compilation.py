"""After `compile_kernels`, calls on other data load and compile no further kernel."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import partialf as pf
from partialf.runtime import interpreter
from tests.genotypes import draw_genotypes, write_plink_files

pytestmark = pytest.mark.skipif(numba.config.DISABLE_JIT, reason="JIT compilation is disabled")


def list_signatures():
    return {
        (function.__name__, signature)
        for function in interpreter._python_functions
        for signature in getattr(function, "signatures", ())
    }


def run_common_calls(directory):
    rng = np.random.default_rng(1)
    for row_count, column_count in (50, 1), (40, 8), (90, 700), (600, 2000), (9000, 120):
        X = rng.standard_normal((row_count, column_count))
        y = 3 * X[:, :4].sum(axis=1) + rng.standard_t(3, row_count)
        Y = y[:, None] + rng.standard_normal((row_count, 5))
        frame = pd.DataFrame(X).add_prefix("x")
        mixed_frame = frame.assign(
            count=np.arange(row_count), group=rng.choice(["a", "b", "c"], row_count)
        )
        arrays = X, X.astype(np.float32), np.asfortranarray(X), (3 * X).astype(np.int8)
        for predictors in *arrays, mixed_frame, pl.from_pandas(frame), sparse.csr_array(X):
            str(pf.screen(predictors, pd.Series(y)))
            pf.screen_hits(predictors, Y, 1e-3)
            selection = pf.stepwise(predictors, y)
            _ = str(selection), str(selection.fit), selection.predict(predictors)
        for options in {"weights": rng.uniform(1, 2, row_count)}, {"cov": "HC1"}:
            str(pf.screen(X, y, **options))
            str(pf.forward(X, y, **options))
        str(pf.forward(X, y, criterion="cv", max_terms=6, rng=0))
        pf.resample(X, y, splits=3, rng=0)
        str(pf.select_many(frame, Y).table)
        if column_count < row_count:
            str(pf.ols(np.hstack((X, X)), y).anova())
            str(pf.backward(mixed_frame, y, criterion="bic"))
            str(pf.best_subset(X[:, :10], y))
    genotypes = pf.read_bed(write_plink_files(directory / "cohort", draw_genotypes(rng, 501, 900)))
    Y = rng.standard_normal((501, 200))
    str(pf.screen(genotypes, Y[:, 0], covariates=Y[:, 1:9]))
    str(pf.stepwise(genotypes, Y[:, 0], p_enter=0.01, p_remove=0.02))
    pf.screen_hits(genotypes, Y)


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.large
def test_common_calls_after_compile_kernels_need_no_further_signature(tmp_path):
    code = f"""
from tests.api.test_compilation import Path, list_signatures, pf, run_common_calls
pf.compile_kernels()
signatures = list_signatures()
run_common_calls(Path({str(tmp_path)!r}))
print(len(signatures) > 0, list_signatures() - signatures)
"""
    process = run_python(code)
    assert (process.stderr, process.stdout.strip()) == ("", "True set()")


def test_compile_kernels_with_unwritable_cache_directory_raises_os_error(tmp_path):
    (tmp_path / "file").touch()
    process = run_python(
        "import partialf; partialf.compile_kernels()",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
    )
    assert "OSError: NUMBA_CACHE_DIR must name a writable directory" in process.stderr
