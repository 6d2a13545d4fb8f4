"""Time the PyTorch back end, and tensorQTL if it is installed: ``python -P benchmarks/gpu.py``.

The script runs on Python 3.12 with NumPy, SciPy and PyTorch, and loads the back end's module by
its path. It times the device's part of a screen, including every transfer, but not the validation,
calibration and labelling that partialf does on the host.
"""

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from scipy import special

MODULE_PATH = Path(__file__).parents[1] / "src/partialf/backends/torch_products.py"
specification = importlib.util.spec_from_file_location("torch_products", MODULE_PATH)
backend = importlib.util.module_from_spec(specification)
specification.loader.exec_module(backend)

COVARIATE_COUNT = 20
MAX_PVALUE = 1e-5


def draw_study(row_count, variant_count, response_count):
    """Return int8 genotypes (variants, rows), responses (responses, rows) and covariates."""
    rng = np.random.default_rng(0)
    cutoffs = rng.integers(13, 128, (variant_count, 1), np.uint8)
    genotypes = np.zeros((variant_count, row_count), np.int8)
    for _ in range(2):
        genotypes += rng.integers(256, size=genotypes.shape, dtype=np.uint8) < cutoffs
    responses = rng.standard_normal((response_count, row_count))
    return genotypes, responses, rng.standard_normal((row_count, COVARIATE_COUNT))


def fit_covariates(responses, covariates):
    """Return the orthonormal basis of the intercept and `covariates`, and the residuals on it."""
    basis = np.linalg.qr(np.column_stack((np.ones(len(covariates)), covariates)))[0].T.copy()
    return basis, responses - responses @ basis.T @ basis


def filter_genotypes(device, genotypes, basis, residuals, threshold):
    """Upload `genotypes`, compute their moments, and return the correlations of the filter."""
    columns = np.arange(len(genotypes))
    stored = backend.StoredColumns(genotypes, columns)
    device_columns = backend.DeviceColumns(device, stored, genotypes[:, 0].astype(float), None)
    matrix = backend.DeviceMatrix(device, device_columns.read_columns, genotypes.shape[1])
    sums = matrix.compute_moments(basis, columns, None)
    scales = (sums[-1] - np.einsum("ij,ij->j", sums[:-1], sums[:-1])) ** -0.5
    width = residuals.get_tile_width()
    tiles = (slice(start, start + width) for start in range(0, len(columns), width))
    return np.concatenate(
        [
            residuals.filter_pairs(matrix, columns[tile], scales[tile], slice(None), threshold)[2]
            for tile in tiles
        ]
    )


def count_trans_hits(device_name, genotypes, basis, residuals):
    """Return the number of pairs whose p-value is at most `MAX_PVALUE`."""
    device, df_resid = backend.Device(device_name), genotypes.shape[1] - len(basis) - 1
    threshold = np.sqrt(special.betainccinv(0.5, df_resid / 2, MAX_PVALUE))
    norms = np.sqrt(np.vecdot(residuals, residuals))
    vectors = backend.DeviceResiduals.from_arrays(device, residuals, norms, basis)
    correlations = filter_genotypes(device, genotypes, basis, vectors, threshold)
    return np.count_nonzero(np.abs(correlations) >= threshold)


def count_window_maxima(device_name, genotypes, basis, residuals, window_size, permutations):
    """Return the number of permutation maxima over consecutive windows, one per response."""
    device, count = backend.Device(device_name), 0
    rows = np.broadcast_to(np.arange(genotypes.shape[1]), (permutations, genotypes.shape[1]))
    orders = np.random.default_rng(0).permuted(rows, axis=1)
    for index, residual in enumerate(residuals):
        draws = backend.DeviceResiduals.from_draws(device, residual, orders, False, basis)
        window = genotypes[index * window_size : (index + 1) * window_size]
        count += len(filter_genotypes(device, window, basis, draws, None))
    return count


def build_tensorqtl_calls(genotypes, responses, covariates, window_size, permutations):
    """Return the calls of `map_trans` and `map_cis` on the same study."""
    import pandas as pd
    from tensorqtl import cis, trans

    genotype_table = pd.DataFrame(genotypes, copy=False).rename(index=str)
    response_table = pd.DataFrame(responses, copy=False).rename(index=str)
    covariate_table = pd.DataFrame(covariates)
    variants = pd.DataFrame({"chrom": "1", "pos": range(len(genotypes))}, genotype_table.index)
    centres = np.arange(len(responses)) * window_size + window_size // 2
    positions = pd.DataFrame({"chr": "1", "pos": centres}, response_table.index)
    tables = genotype_table, response_table, covariate_table
    cis_tables = genotype_table, variants, response_table, positions, covariate_table
    return (
        partial(
            trans.map_trans, *tables, pval_threshold=MAX_PVALUE, maf_threshold=0, verbose=False
        ),
        partial(
            cis.map_cis, *cis_tables, nperm=permutations, window=window_size // 2, verbose=False
        ),
    )


def measure_seconds(function, repeat_count=3):
    """Return the shortest time of `function`, and its result."""
    durations = []
    for _ in range(repeat_count):
        start = perf_counter()
        result = function()
        durations.append(perf_counter() - start)
    return min(durations), result


def run_benchmarks():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="the multiplier of each size")
    arguments = parser.parse_args()
    variant_count, response_count, window_count, window_size, permutations = (
        int(size * arguments.scale) for size in (1_000_000, 20_000, 300, 6000, 10_000)
    )
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device)
    jobs = (
        ("trans", (variant_count, response_count), count_trans_hits, ()),
        (
            "cis",
            (window_count * window_size, window_count),
            count_window_maxima,
            (window_size, permutations),
        ),
    )
    for index, (name, shape, run_job, sizes) in enumerate(jobs):
        genotypes, responses, covariates = study = draw_study(840, *shape)
        call = partial(
            run_job, arguments.device, genotypes, *fit_covariates(responses, covariates), *sizes
        )
        seconds, count = measure_seconds(call)
        print(f"{name}: back end {seconds:.3f} s, {count:,} pairs")
        if importlib.util.find_spec("tensorqtl"):
            peer_call = build_tensorqtl_calls(*study, window_size, permutations)[index]
            peer_seconds, table = measure_seconds(peer_call, 2)
            print(f"{name}: tensorQTL {peer_seconds:.3f} s, {len(table):,} rows")
            print(f"{name}: ratio {peer_seconds / seconds:.1f}")


if __name__ == "__main__":
    run_benchmarks()
