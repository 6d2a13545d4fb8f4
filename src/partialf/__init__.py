"""F-tests for linear regression: screening, selection, nested models and ANOVA."""

# SciPy imports `concurrent.futures.thread` during the first partialf call, and that import fails if
# the main thread has already exited. It is therefore imported eagerly.
import concurrent.futures.thread  # noqa: F401

lazy from partialf.api.array_tests import f_classif, f_pvalue, f_regression

# The imports are lazy, so that `partialf --help` does not load Numba and SciPy.
lazy from partialf.api.comparison import compare
lazy from partialf.api.compilation import compile_kernels
lazy from partialf.api.genotypes import Genotypes, read_bed, read_pgen
lazy from partialf.api.hits import screen_hits, screen_pairs, screen_windows
lazy from partialf.api.many_selections import select_many
lazy from partialf.api.regression import ols
lazy from partialf.api.resampling import resample
lazy from partialf.api.screening import screen
lazy from partialf.api.selection import backward, forward, stepwise
lazy from partialf.api.subsets import best_subset
lazy from partialf.inference.correlation import AR, Correlation, RandomIntercept
lazy from partialf.inference.kinship import Kinship
lazy from partialf.results.anova import FTest
lazy from partialf.results.batch_predictor import BatchPredictor
lazy from partialf.results.fit import Fit
lazy from partialf.results.predictor import Predictor
lazy from partialf.results.resampling import Resampling
lazy from partialf.results.saving import load
lazy from partialf.results.screening import Screening
lazy from partialf.results.selection import Selection
lazy from partialf.results.selection_batch import SelectionBatch
lazy from partialf.results.table import Table

__version__ = "0.4.0"

__all__ = [
    "AR",
    "BatchPredictor",
    "Correlation",
    "FTest",
    "Fit",
    "Genotypes",
    "Kinship",
    "Predictor",
    "RandomIntercept",
    "Resampling",
    "Screening",
    "Selection",
    "SelectionBatch",
    "Table",
    "backward",
    "best_subset",
    "compare",
    "compile_kernels",
    "f_classif",
    "f_pvalue",
    "f_regression",
    "forward",
    "load",
    "ols",
    "read_bed",
    "read_pgen",
    "resample",
    "screen",
    "screen_hits",
    "screen_pairs",
    "screen_windows",
    "select_many",
    "stepwise",
]
