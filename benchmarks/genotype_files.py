"""Benchmarks of dosages and variant filters against PLINK 2."""

import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

import partialf as pf
from benchmarks.data import SEED
from benchmarks.genetics import COVARIATE_FLAGS, COVARIATES, read_genotypes, write_cohort
from benchmarks.peers import CommandPeer
from benchmarks.registry import Benchmark, register_benchmark
from tests.cohorts import draw_dosages, write_pgen_files

PGEN_SHAPE = (20_000, 5000)
DISTINCT_VARIANT_COUNT = 250
TRAIT_FLAGS = "--pheno traits.tsv --pheno-name y"


@lru_cache(maxsize=1)
def write_dosages(sample_count, variant_count, missing_rate):
    """Write x.pgen, x.pvar, x.psam and traits.tsv, and return (TemporaryDirectory, traits).

    Each block of `DISTINCT_VARIANT_COUNT` variants is the first block with rotated samples.
    """
    rng = np.random.default_rng(SEED)
    directory = tempfile.TemporaryDirectory()
    block = draw_dosages(rng, sample_count, DISTINCT_VARIANT_COUNT, missing_rate).astype(np.float32)
    blocks = [np.roll(block.T, shift, 1) for shift in range(variant_count // block.shape[1])]
    write_pgen_files(Path(directory.name, "x"), np.concatenate(blocks).T)
    traits = pd.DataFrame(rng.standard_normal((sample_count, 11)), columns=["y", *COVARIATES])
    traits["y"] += np.nan_to_num(block[:, :10]).sum(axis=1) * 12 / sample_count**0.5
    traits.insert(0, "#IID", [f"s{index}" for index in range(sample_count)])
    traits.to_csv(Path(directory.name, "traits.tsv"), sep="\t", index=False)
    return directory, traits


@register_benchmark(
    "`screen` of a .pgen with dosages, 1% missing, 10 covariates",
    PGEN_SHAPE,
    has_covariates=True,
    missing_rate=0.01,
)
@register_benchmark(
    "`screen` of a .pgen with dosages, 10 covariates", PGEN_SHAPE, has_covariates=True
)
@register_benchmark("`screen` of a .pgen with dosages", PGEN_SHAPE)
def create_dosage_benchmark(shape, has_covariates=False, missing_rate=0.0):
    directory, traits = write_dosages(*shape, missing_rate)
    y = traits.y.to_numpy()
    options = {
        "covariates": traits[COVARIATES].to_numpy() if has_covariates else None,
        "missing": "pairwise" if missing_rate else "raise",
    }
    model_flags = COVARIATE_FLAGS if has_covariates else "--glm allow-no-covars"
    command = f"plink2 --threads 2 --pfile x {TRAIT_FLAGS} --out out {model_flags}"
    return Benchmark(
        lambda: pf.screen(pf.read_pgen(Path(directory.name, "x")), y, **options).pvalue,
        {CommandPeer("`plink2 --glm`", command, directory): 1},
    )


@register_benchmark("`filter_variants` of a .bed, 1% missing", (50_000, 10_000))
def create_filter_benchmark(shape):
    directory, _ = write_cohort(*shape, 0.01, 0.005)
    command = "plink2 --threads 2 --bfile x --maf 0.01 --geno 0.02 --write-snplist --out out"
    return Benchmark(
        lambda: read_genotypes(directory).filter_variants(min_maf=0.01, max_missing=0.02),
        {CommandPeer("`plink2 --maf --geno`", command, directory): 1},
    )
