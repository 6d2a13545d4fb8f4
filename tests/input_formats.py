"""Convert a matrix of allele counts, with NaN for missing values, to every input format."""

import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset as ds
from scipy import sparse

import partialf as pf
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from tests.cohorts import write_cohort, write_pgen_files
from tests.oracle import apply_small_blocks

_MISSING_CODE = -128
_LAZY_FORMATS = ("pyarrow", "polars", "DuckDB", "Dask table")
# Each batch of a lazy table has a fixed cost, so these sizes give only a few batches per pass.
_SMALL_BATCHES = BlockSizes(tile_elements=256, blas_block_length=32, max_copied_elements=0)


def _convert_to_int8(X):
    return np.nan_to_num(X, nan=_MISSING_CODE).astype(np.int8)


def _convert_to_boolean(X):
    is_missing = np.isnan(X)
    return np.ma.masked_array(X > 0, is_missing) if is_missing.any() else X > 0


def _read_one_fileset(X, directory):
    return pf.read_bed(write_cohort(directory / "x", X, ["1"] * X.shape[1]))


def _read_two_filesets(X, directory):
    """Store the columns from index 4 in a second fileset, whose samples are in reverse order."""
    chromosomes = ["1"] * X.shape[1]
    samples = range(len(X))[::-1]
    first = write_cohort(directory / "first", X[:, :4], chromosomes[:4])
    second = write_cohort(
        directory / "second", X[::-1, 4:], chromosomes[4:], samples=samples, first_variant=4
    )
    return pf.read_bed([first, second])


def _read_filtered_view(X, directory):
    """Store the samples in reverse order, with 3 more samples and a monomorphic variant."""
    counts = np.pad(X, ((0, 3), (1, 0)))[::-1]
    samples = range(len(counts))[::-1]
    chromosomes = ["1"] * counts.shape[1]
    prefix = write_cohort(directory / "x", counts, chromosomes, samples=samples, first_variant=-1)
    G = pf.read_bed(prefix).subset(samples=[f"s{index}" for index in range(len(X))])
    return G.filter_variants(min_mac=1)


def _write_parquet(X, directory):
    path = directory / "x.parquet"
    pd.DataFrame(X).add_prefix("v").to_parquet(path, row_group_size=32)
    return str(path)


CONVERTERS = frozendict(
    {
        "C": lambda X, _: X,
        "Fortran": lambda X, _: np.asfortranarray(X),
        "int8": lambda X, _: _convert_to_int8(X),
        "Fortran int8": lambda X, _: np.asfortranarray(_convert_to_int8(X)),
        "boolean": lambda X, _: _convert_to_boolean(X),
        "pandas": lambda X, _: pd.DataFrame(X),
        "sparse": lambda X, _: sparse.csc_array(X),
        "Dask array": lambda X, _: da.from_array(X, (40, 5)),
        "bed": _read_one_fileset,
        "bed filesets": _read_two_filesets,
        "bed view": _read_filtered_view,
        "pgen": lambda X, directory: pf.read_pgen(write_pgen_files(directory / "x", X)),
        "pyarrow": lambda X, directory: ds.dataset(_write_parquet(X, directory)),
        "polars": lambda X, directory: pl.scan_parquet(_write_parquet(X, directory)),
        "DuckDB": lambda X, directory: duckdb.connect().read_parquet(_write_parquet(X, directory)),
        "Dask table": lambda X, directory: dd.read_parquet(_write_parquet(X, directory)),
    }
)


def restrict_values(counts, input_format):
    """Return `counts`, reduced to the values that `input_format` can store."""
    return np.minimum(counts, 1) if input_format == "boolean" else counts


def convert_input(X, input_format, directory):
    """Return `X` in `input_format`, and the options that declare its missing-value code.

    Files are written to `directory`. In a format with names, column j has the name vj.
    """
    has_code = input_format.endswith("int8") and np.isnan(X).any()
    return CONVERTERS[input_format](X, directory), {"na_values": _MISSING_CODE} if has_code else {}


def apply_block_sizes(input_format, use_small_blocks):
    """Return a context that, if `use_small_blocks`, divides `input_format` into several blocks."""
    if use_small_blocks and input_format in _LAZY_FORMATS:
        return use_block_sizes(_SMALL_BATCHES)
    return apply_small_blocks(use_small_blocks)


def parse_column_indices(labels):
    """Return the column index of each of the term `labels` of a converted input."""
    return [int(str(label).removeprefix("v")) for label in labels]


def build_windows(X, column_ranges):
    """Return the [start, stop) `column_ranges` as `windows`, in base pairs if X is `Genotypes`."""
    if not isinstance(X, pf.Genotypes):
        return column_ranges
    starts, stops = np.transpose(column_ranges)
    positions = X.variants["pos"]
    return {
        "response": np.arange(len(starts)),
        "chrom": X.variants["chrom"][starts],
        "start": positions[starts],
        "stop": positions[stops - 1],
    }
