"""Benchmarks against PLINK, GEMMA, MatrixEQTL and limma."""

import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_selection import f_classif

import partialf as pf
from benchmarks.data import SEED
from benchmarks.peers import CommandPeer, Peer, RPeer, run_python
from benchmarks.registry import Benchmark, register_benchmark
from tests.genotypes import draw_genotypes, pack_genotypes, write_fam_and_bim

BED_SHAPE = (50_000, 10_000)
COVARIATES = [f"z{index}" for index in range(10)]
PLINK_FLAGS = "--threads 2 --bfile x --pheno traits.tsv --pheno-name y"
COVARIATE_FLAGS = f"--covar traits.tsv --covar-name {' '.join(COVARIATES)} --glm hide-covar"


@lru_cache(maxsize=1)
def write_cohort(sample_count, variant_count, missing_rate, min_frequency):
    """Write x.bed, x.bim, x.fam and traits.tsv, and return (TemporaryDirectory, traits).

    Ten variants affect y. After the first 2,000 variants, each block of 2,000 repeats them
    with the samples rotated.
    """
    rng = np.random.default_rng(SEED)
    directory = tempfile.TemporaryDirectory()
    y = rng.standard_normal(sample_count)
    blocks = []
    for _ in range(10):
        allele_counts = draw_genotypes(rng, sample_count, 200, missing_rate, min_frequency)
        blocks.append(pack_genotypes(allele_counts))
        causal_counts = allele_counts[:, 0]
        centered_counts = np.nan_to_num(causal_counts - np.nanmean(causal_counts))
        y += centered_counts * 8 / np.nanstd(causal_counts) / sample_count**0.5
    packed_variants = np.concatenate(blocks)
    with Path(directory.name, "x.bed").open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for start in range(0, variant_count, 2000):
            block = packed_variants[: variant_count - start]
            file.write(np.roll(block, start // 2000, axis=1).tobytes())
    sample_ids = [f"s{index}" for index in range(sample_count)]
    family_ids = [f"f{index}" for index in range(sample_count)]
    variant_ids = [f"v{index}" for index in range(variant_count)]
    write_fam_and_bim(Path(directory.name, "x"), sample_ids, variant_ids)
    covariates = pd.DataFrame(rng.standard_normal((sample_count, 10)), columns=COVARIATES)
    traits = pd.DataFrame({"FID": family_ids, "IID": sample_ids, "y": y}).join(covariates)
    traits.to_csv(Path(directory.name, "traits.tsv"), sep="\t", index=False)
    return directory, traits


def read_genotypes(directory):
    return pf.read_bed(Path(directory.name, "x"))


def create_plink2_peer(directory, model_flags, name="`plink2 --glm`"):
    return CommandPeer(name, f"plink2 {PLINK_FLAGS} --out out {model_flags}", directory)


@register_benchmark(
    "`screen` of a .bed, common variants, 10 covariates",
    BED_SHAPE,
    has_covariates=True,
    min_frequency=0.05,
)
@register_benchmark("`screen` of a .bed, common variants", BED_SHAPE, min_frequency=0.05)
@register_benchmark(
    "`screen` of a .bed, 1% missing, 10 covariates",
    BED_SHAPE,
    has_covariates=True,
    missing_rate=0.01,
    target=4,
)
@register_benchmark("`screen` of a .bed, 1% missing", BED_SHAPE, missing_rate=0.01, target=4)
@register_benchmark("`screen` of a .bed, 10 covariates", BED_SHAPE, has_covariates=True)
@register_benchmark("`screen` of a .bed", BED_SHAPE)
def create_gwas_benchmark(
    shape, has_covariates=False, missing_rate=0.0, min_frequency=0.005, target=5
):
    directory, traits = write_cohort(*shape, missing_rate, min_frequency)
    y = traits.y.to_numpy()
    options = {
        "covariates": traits[COVARIATES].to_numpy() if has_covariates else None,
        "missing": "pairwise" if missing_rate else "raise",
    }
    peer = create_plink2_peer(
        directory, COVARIATE_FLAGS if has_covariates else "--glm allow-no-covars"
    )
    return Benchmark(
        lambda: pf.screen(read_genotypes(directory), y, **options).pvalue, {peer: target}
    )


@register_benchmark("`screen` of a .bed, an exposure and 9 more covariates", BED_SHAPE)
def create_exposure_benchmark(shape):
    directory, traits = write_cohort(*shape, missing_rate=0.0, min_frequency=0.005)
    y = traits.y.to_numpy()
    Z = traits[COVARIATES].to_numpy()
    model_flags = f"{COVARIATE_FLAGS} interaction --parameters 1-12"
    peer = create_plink2_peer(directory, model_flags, "`plink2 --glm interaction`")
    options = {"interact": Z[:, 0], "covariates": Z[:, 1:]}
    return Benchmark(lambda: pf.screen(read_genotypes(directory), y, **options).pvalue, {peer: 20})


@register_benchmark("`partialf screen --bfile`, 10 covariates, to a file", (50_000, 100_000))
def create_cli_benchmark(shape):
    directory, _ = write_cohort(*shape, missing_rate=0.0, min_frequency=0.005)
    bed_prefix = Path(directory.name, "x")
    traits_path = Path(directory.name, "traits.tsv")
    output_path = Path(directory.name, "out.csv")

    def run_command():
        output_path.unlink(missing_ok=True)
        flags = ["--bfile", bed_prefix, "--response", "y", "--covariates", *COVARIATES]
        run_python("-m", "partialf", "screen", traits_path, *flags, "--output", output_path)

    return Benchmark(run_command, {create_plink2_peer(directory, COVARIATE_FLAGS): 3})


@register_benchmark("`screen_pairs`", (1800, 3000))
def create_epistasis_benchmark(shape):
    directory, traits = write_cohort(*shape, missing_rate=0.0, min_frequency=0.05)
    command = f"plink1.9 {PLINK_FLAGS} --allow-no-sex --epistasis --epi1 2e-7"
    peer = CommandPeer("`plink --epistasis`", command, directory)
    return Benchmark(
        lambda: pf.screen_pairs(read_genotypes(directory), traits.y.to_numpy()), {peer: 8}
    )


@register_benchmark("`screen` with `Kinship`", (1800, 10_000))
def create_mixed_model_benchmark(shape):
    directory, traits = write_cohort(*shape, missing_rate=0.0, min_frequency=0.05)
    allele_counts = np.asarray(read_genotypes(directory))
    allele_counts -= allele_counts.mean(axis=0)
    K = allele_counts @ allele_counts.T / shape[1]
    y = traits.y.to_numpy() + allele_counts[:, ::5].sum(axis=1) / 30
    np.savetxt(Path(directory.name, "K.txt"), K, delimiter="\t")
    np.savetxt(Path(directory.name, "y.txt"), y)
    peer = CommandPeer(
        "`gemma -lmm 1`", "gemma -bfile x -p y.txt -k K.txt -lmm 1 -o out", directory
    )
    return Benchmark(
        lambda: pf.screen(read_genotypes(directory), y, correlation=pf.Kinship(K)).pvalue, {peer: 8}
    )


def generate_expression_data(sample_count, variant_count, gene_count):
    """Return genotypes X, expression Y and 10 covariates Z. Every fifth gene has an eQTL."""
    rng = np.random.default_rng(SEED)
    X = draw_genotypes(rng, sample_count, variant_count, 0.0, 0.005)
    Y = rng.standard_normal((sample_count, gene_count))
    Y[:, ::5] += 0.4 * X[:, :: variant_count // gene_count][:, :gene_count:5]
    return X, Y, rng.standard_normal((sample_count, 10))


@register_benchmark("`screen_windows`, 300 windows of 4,000, 1,000 permutations", (500, 30_000))
def create_cis_scan_benchmark(shape):
    X, Y, Z = generate_expression_data(*shape, 300)
    starts = np.linspace(0, shape[1] - 4000, 300).astype(int)
    windows = np.c_[starts, starts + 4000]
    variants = np.ascontiguousarray(X.T, np.float32)
    responses = np.random.default_rng(9).standard_normal((shape[0], 1000), np.float32)
    peer = Peer(
        "float32 matrix products",
        lambda: [(variants[start:stop] @ responses)[0, 0] for start, stop in windows],
    )
    return Benchmark(lambda: pf.screen_windows(X, Y, windows, rng=0, covariates=Z), {peer: 1.5})


@register_benchmark("`screen_hits` of int8 genotypes, 4,800 responses", (840, 16_000))
def create_integer_filter_benchmark(shape):
    X, Y, Z = generate_expression_data(*shape, 4800)
    genotypes, responses = X.astype(np.int8), Y.astype(np.float32)
    variants = np.ascontiguousarray(X.T, np.float32)
    peer = Peer("float32 matrix product", lambda: variants @ responses)
    return Benchmark(lambda: pf.screen_hits(genotypes, Y, covariates=Z), {peer: 2})


@register_benchmark("`screen_hits` of genotypes, 1,000 responses, 10 covariates", (500, 20_000))
def create_trans_scan_benchmark(shape):
    X, Y, Z = generate_expression_data(*shape, 1000)
    setup = (
        "data <- lapply(list(X, Y, Z), function(m) SlicedData$new(t(m))); "
        "data[[1]]$ResliceCombined(2000)"
    )
    expression = "Matrix_eQTL_engine(data[[1]], data[[2]], data[[3]], NULL, 1e-5, verbose=FALSE)"
    peer = RPeer("MatrixEQTL", expression, library="MatrixEQTL", setup=setup, X=X, Y=Y, Z=Z)
    return Benchmark(lambda: pf.screen_hits(X, Y, covariates=Z), {peer: 7})


@register_benchmark("`f_classif`, 4 classes", (2000, 20_000))
def create_classification_benchmark(shape):
    X = np.random.default_rng(SEED).standard_normal(shape)
    y = np.arange(shape[0]) % 4
    peer = Peer("scikit-learn", lambda: f_classif(X, y))
    return Benchmark(lambda: pf.f_classif(X, y), {peer: 8}, X)


@register_benchmark("`screen` of a 4-level factor, moderated, by responses", (120, 40_000))
def create_differential_expression_benchmark(shape):
    rng = np.random.default_rng(SEED)
    groups = np.arange(shape[0]) % 4
    Y = rng.standard_normal(shape) * np.sqrt(4 / rng.chisquare(4, shape[1]))
    Y[:, :400] += groups[:, None] == 1
    setup = "Y <- t(Y); design <- model.matrix(~ factor(groups))"
    expression = 'topTable(eBayes(lmFit(Y, design)), 2:4, Inf, sort.by="none")'
    peer = RPeer("limma", expression, library="limma", setup=setup, Y=Y, groups=groups)
    design = pd.Categorical(groups)
    return Benchmark(lambda: pf.screen(design, Y, moderated=True).adjusted_pvalue(), {peer: 10})
