"""Population of the kernel cache, by running each common call once on simulated data.

Numba compiles a kernel for each combination of argument types, and only a call determines the
types.
"""

import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from partialf.api.array_tests import f_classif, f_regression
from partialf.api.comparison import compare
from partialf.api.genotypes import read_bed
from partialf.api.hits import screen_hits, screen_pairs, screen_windows
from partialf.api.many_selections import select_many
from partialf.api.regression import ols
from partialf.api.resampling import resample
from partialf.api.screening import screen
from partialf.api.selection import backward, forward, stepwise
from partialf.api.subsets import best_subset
from partialf.arrays import Floats
from partialf.inference.correlation import AR, RandomIntercept
from partialf.inference.kinship import Kinship
from partialf.kernels.dosages import convert_dosages
from partialf.runtime.interpreter import disable_interpretation
from partialf.runtime.jit import check_cache_directory
from partialf.runtime.log import log_duration
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from partialf.sources.batch_contents import compute_array_checksum

_ROW_COUNT = 240
_COLUMN_COUNT = 300
_NARROW_COLUMN_COUNT = 12
_RESPONSE_COUNT = 60
_DTYPES = (np.float64, np.float32, np.int64, np.int32, np.int8, np.uint8, np.bool_)

# With these sizes, the simulated data takes the code paths of large data.
_SMALL_BLOCKS = BlockSizes(
    tile_elements=2**12,
    task_elements=2**13,
    max_copied_elements=0,
    long_column_rows=64,
    min_tabulated_values=64,
    pilot_rows=64,
)

_BED_HEADER = b"\x6c\x1b\x01"
_BED_CODES = np.array([3, 2, 0, 1], np.uint8)
"""The two-bit codes of 0, 1 and 2 alleles, and of a missing call."""


def compile_kernels() -> None:
    """Compile the kernels of all common calls into the disk cache, as in an image build.

    Compilation takes a few minutes with an empty cache. Otherwise the kernels load in seconds. The
    compiled signatures are for dense data in float64, float32, int64, int32, int8, uint8 and bool,
    tables, sparse matrices and genotypes. ``NUMBA_CACHE_DIR`` sets the location of the cache.

    Raises
    ------
    OSError
        If ``NUMBA_CACHE_DIR`` is not writable, or is unset and no default directory is writable.

    Examples
    --------
    >>> pf.compile_kernels()  # doctest: +SKIP
    """
    check_cache_directory()
    disable_interpretation()
    rng = np.random.default_rng(0)
    counts = rng.binomial(2, 0.3, (_ROW_COUNT, _COLUMN_COUNT))
    X = counts.astype(np.float64)
    # Skewed errors trigger the calibration of the significant tests.
    Y = X[:, :3].sum(axis=1, keepdims=True) + rng.lognormal(size=(_ROW_COUNT, _RESPONSE_COUNT))
    for sizes in BlockSizes(), _SMALL_BLOCKS:
        with use_block_sizes(sizes), log_duration("compile_kernels"):
            _run_fits(X[:, :_NARROW_COLUMN_COUNT], Y[:, 0])
            _run_screens(X, Y)
            _run_searches(X, Y)
            _run_error_models(X, Y[:, 0])
            _run_matrix_types(X, Y)
            _run_genotypes(counts, Y)
    _run_file_kernels()


def _create_codes(level_count: int) -> Any:
    """Return a factor with `level_count` string levels."""
    return np.array([f"level{row % level_count}" for row in range(_ROW_COUNT)])


def _create_table(X: Floats) -> dict[str, Any]:
    """Return the first columns of `X` and two factors, of which one is wide."""
    columns = {f"x{index}": X[:, index].copy() for index in range(_NARROW_COLUMN_COUNT)}
    return columns | {"narrow": _create_codes(4), "wide": _create_codes(_ROW_COUNT // 2 - 1)}


def _run_fits(X: Floats, y: Floats) -> None:
    table = _create_table(X) | {"y": y}
    # An offset makes the design ill-conditioned, and a repeated column makes it singular.
    for predictors in X, X + 1e-4 * X[:, :1] ** 2 + 1e4 * X[:, :1], np.hstack((X, X)):
        fit = ols(predictors, y)
        _ = str(fit), fit.calibrated_pvalue, fit.cooks_distance, fit.predict_interval(predictors)
    _ = ols(X, y).vif
    fit = ols("y ~ x0 + x1 * narrow", table)
    for anova_type in 1, 2, 3:
        fit.anova(anova_type)
    compare(fit.drop("x0"), fit)
    fit.test("x0")
    fit.predict(table)
    ols(X[:, :3], y).add({"extra": X[:, 3]})
    str(ols("y ~ x0 + x1", table, absorb="wide"))
    _ = ols(X, X[:, 0] + 1e-6 * y).log10_pvalue  # The p-value underflows.


def _run_screens(X: Floats, Y: Floats) -> None:
    y, narrow_X = Y[:, 0], X[:, :_NARROW_COLUMN_COUNT]
    table, windows = _create_table(X), np.tile([0, _COLUMN_COUNT // 2], (4, 1))
    str(screen(table, y))
    screen_hits(table, Y)
    str(screen(table, y, absorb="wide"))
    str(screen(X, y, permutations=100, rng=0))
    str(screen(X[:, 1:], y, interact=X[:, 0]))
    str(screen(X, _create_codes(3)))
    str(screen(narrow_X, Y))
    str(screen(narrow_X, np.where(X[:, : Y.shape[1]] > 1, np.nan, Y), missing="pairwise"))
    screen_pairs(X[:, :40], y, 0.01)
    screen_windows(X, Y[:, :4], windows, permutations=100, rng=0)
    f_regression(X, y)
    f_classif(X, _create_codes(3))


def _run_searches(X: Floats, Y: Floats) -> None:
    y, narrow_X = Y[:, 0], X[:, :_NARROW_COLUMN_COUNT]
    for predictors in narrow_X, _create_table(X):
        selection = stepwise(predictors, y)
        _ = str(selection), selection.predict(predictors)
        str(backward(predictors, y))
    str(stepwise(narrow_X, y, interactions=True))
    str(forward(X, y, criterion="cv", cv=3, max_terms=5, rng=0))
    str(backward(np.hstack((X[:, :40], X[:, :40])), y))
    for dtype in np.float64, np.float32:  # A wider X is scanned through an int16 copy.
        forward(np.hstack((X, X**2), dtype=dtype), y, p_enter=1, max_terms=5)
    str(best_subset(narrow_X, y))
    resample(X, y, splits=4, rng=0).predict(X)
    groups, windows = _create_codes(3), np.tile([0, _NARROW_COLUMN_COUNT], (_RESPONSE_COUNT, 1))
    select_many(X, Y).predict(X)
    select_many(X, Y, windows=windows)
    select_many(narrow_X, y, by=groups).predict(narrow_X, by=groups)


def _run_error_models(X: Floats, y: Floats) -> None:
    groups, time = _create_codes(30), np.arange(_ROW_COUNT)
    error_options: list[Any] = [
        {"weights": 1 + X[:, -1]},
        {"frequencies": 1 + X[:, -1]},
        {"cov": "HC3"},
        {"cov": "HAC", "time": time},
        {"clusters": groups},
        {"time": time},
        {"correlation": AR(1)},
        {"correlation": RandomIntercept(groups)},
        {"correlation": Kinship(np.cov(X))},
    ]
    for options in error_options:
        str(ols(X[:, :3], y, **options))
        for predictors in X, np.asfortranarray(X):
            str(screen(predictors, y, **options))
        str(stepwise(X, y, **options))


def _run_passes(X: Any, Y: Floats, **options: Any) -> None:
    """Run each kind of pass over `X`: with few or many vectors, and with or without moments."""
    y, covariates = Y[:, 0], np.random.default_rng(0).standard_normal((_ROW_COUNT, 3))
    for calibrate in True, False:
        str(screen(X, y, calibrate=calibrate, **options))
        str(screen(X, y, covariates=covariates, calibrate=calibrate, **options))
    str(screen(X, Y[:, :_NARROW_COLUMN_COUNT], calibrate=False, **options))
    screen_hits(X, Y, **options)
    if options.get("missing") != "pairwise":
        str(stepwise(X, y, **options))


def _run_matrix_types(X: Floats, Y: Floats) -> None:
    is_missing = np.random.default_rng(0).random(X.shape) < 0.02
    for convert_array in np.ascontiguousarray, np.asfortranarray:
        for dtype in _DTYPES:
            _run_passes(convert_array(X, dtype), Y)
            # Large matrices of allele counts are dispatched to other kernels than general values.
            _run_passes(convert_array(3 * X, dtype), Y)
            narrow_X = convert_array(X[:, :_NARROW_COLUMN_COUNT], dtype)
            ols(narrow_X, Y[:, 0]).predict(narrow_X)
        for dtype, code in (np.float64, None), (np.float32, None), (np.int8, -1):
            for values, missing in product((X, 3 * X), ("mean", "pairwise")):
                incomplete_X = convert_array(np.where(is_missing, code or np.nan, values), dtype)
                _run_passes(incomplete_X, Y, missing=missing, na_values=code)
    for sparse_type in sparse.csr_array, sparse.csc_array:
        for dtype in np.float64, np.float32:
            _run_passes(sparse_type(X.astype(dtype)), Y)


def _write_plink_files(prefix: Path, counts: Any) -> None:
    """Write the allele `counts` (samples, variants), in which 3 is missing, as a PLINK fileset."""
    sample_count, variant_count = counts.shape
    codes = _BED_CODES[counts.T].reshape(variant_count, -1, 4)
    packed = (codes << np.arange(0, 8, 2)).sum(axis=2).astype(np.uint8)
    prefix.with_suffix(".bed").write_bytes(_BED_HEADER + packed.tobytes())
    prefix.with_suffix(".fam").write_text(
        "".join(f"f{index} s{index} 0 0 0 -9\n" for index in range(sample_count))
    )
    prefix.with_suffix(".bim").write_text(
        "".join(f"1 v{index} 0 {index + 1} A G\n" for index in range(variant_count))
    )


def _run_genotypes(counts: Any, Y: Floats) -> None:
    is_missing = np.random.default_rng(0).random(counts.shape) < 0.02
    # Windows cannot delete a file that is still memory-mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        prefix = Path(directory, "genotypes")
        _write_plink_files(prefix, np.where(is_missing, 3, counts))
        genotypes = read_bed(prefix)
        for missing in "mean", "pairwise":
            _run_passes(genotypes, Y, missing=missing)
        str(screen(genotypes, Y[:, 0], weights=Y[:, 1], missing="mean"))
        screen_pairs(genotypes, Y[:, 0], missing="mean")
        screen_pairs(counts, Y[:, 0])
        screen_hits(genotypes.subset(samples=genotypes.samples[::-1]), Y, missing="mean")
        kinship = Kinship.from_genotypes(genotypes)
        str(screen(genotypes, Y[:, 0], correlation=kinship, missing="mean"))


def _run_file_kernels() -> None:
    """Call the kernels of lazy tables and PLINK 2 files, whose readers are optional packages."""
    compute_array_checksum(np.zeros(4))
    dosages, is_swapped = np.zeros((1, 1), np.float32), np.zeros(1, np.bool_)
    for samples in None, np.zeros(1, np.int64):
        convert_dosages(
            dosages, samples, is_swapped, np.zeros(1), np.empty((1, 1)), np.empty((1, 2))
        )
