import tracemalloc
from copy import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.runtime.sizes import BlockSizes, use_block_sizes


def make_grouped_table(level_count, rows_per_level):
    rng = np.random.default_rng(0)
    row_count = level_count * rows_per_level
    codes = np.arange(row_count) // rows_per_level
    table = pd.DataFrame(rng.standard_normal((row_count, 4)), columns=list("abcd"))
    table["group"] = pd.Categorical(codes)
    table["small"] = pd.Categorical(rng.integers(0, 3, row_count))
    table["y"] = 5 + table.a - table.b + 2 * rng.standard_normal(level_count)[codes]
    table["y"] += rng.standard_normal(row_count)
    return table


@pytest.mark.parametrize("criterion", [None, "cv"])
@pytest.mark.parametrize("covariates", [["group"], None])
def test_resample_with_wide_factor_allocates_no_indicator_matrix(covariates, criterion):
    table = make_grouped_table(2000, 6)
    options = {"splits": 2, "covariates": covariates, "criterion": criterion, "rng": 0}
    pf.resample(table, "y", **options)  # Compile before tracing allocations.
    tracemalloc.start()
    try:
        result = pf.resample(table, "y", **options)
        predictions = result.predict(table)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2000 * 2000 * 8 / 2
    assert np.std(table.y - predictions) < 1.1


@pytest.mark.parametrize("criterion", [None, "cv"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariates": ["group"]},
        {"covariates": ["c", "group"], "weights": np.linspace(0.5, 2, 720)},
        {"covariates": ["group"], "intercept": False},
    ],
    ids=["candidate", "covariate", "weights", "no intercept"],
)
def test_resample_with_absorbed_factor_equals_indicator_columns(options, criterion):
    table = make_grouped_table(120, 6)
    absorbed_result = pf.resample(table, "y", 4, criterion=criterion, rng=0, **options)
    with use_block_sizes(replace(BlockSizes(), max_narrow_factor_columns=1000)):
        indicator_result = pf.resample(table, "y", 4, criterion=criterion, rng=0, **options)
    assert absorbed_result.terms == indicator_result.terms
    assert_allclose(np.log(absorbed_result.pvalue), np.log(indicator_result.pvalue), rtol=1e-8)
    assert_allclose(absorbed_result.table["coef"], indicator_result.table["coef"], rtol=1e-9)
    assert_allclose(absorbed_result.predict(table), indicator_result.predict(table), rtol=1e-9)
    if criterion:
        assert_allclose(absorbed_result.cv["mse"], indicator_result.cv["mse"], rtol=1e-9)
