"""Benchmarks with high-cardinality factors, robust covariances and correlated errors."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
lazy import pyfixest

import partialf as pf
from benchmarks.data import SEED, generate_correlated_data
from benchmarks.genetics import read_genotypes, write_cohort
from benchmarks.peers import CommandPeer, Peer
from benchmarks.registry import Benchmark, register_benchmark
from tests.genotypes import draw_genotypes


@register_benchmark("`ols` absorbing 50,000 firms and 20 years", (1_000_000, 5))
def create_fixed_effects_benchmark(shape):
    X, y = generate_correlated_data(*shape, 3)
    rng = np.random.default_rng(SEED)
    firm = rng.integers(50_000, size=len(y))
    year = rng.integers(20, size=len(y))
    table = pd.DataFrame(X, columns=list("abcde")).assign(
        y=y + np.sin(firm) + year / 9, firm=firm, year=year
    )
    peer = Peer(
        "pyfixest",
        lambda: pyfixest.feols("y ~ a + b + c + d + e | firm + year", table, "iid").tidy(),
        required_module="pyfixest",
    )
    return Benchmark(lambda: pf.ols(table, "y", absorb=["firm", "year"]).coefficients, {peer: 3})


@register_benchmark("`screen` with a covariate of 1,000 levels", (10_000, 2500))
def create_factor_covariate_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    factor = pd.Categorical(np.random.default_rng(SEED).integers(1000, size=len(y)))
    peer = Peer("partialf, default options", lambda: pf.screen(X, y).pvalue)
    return Benchmark(lambda: pf.screen(X, y, covariates=factor).pvalue, {peer: 0.33})


@register_benchmark("`screen` of a text factor of 20,000 levels", (1_000_000, 1), dtype="str")
@register_benchmark("`screen` of a categorical of 20,000 levels", (1_000_000, 1), dtype="category")
def create_factor_candidate_benchmark(shape, dtype):
    rng = np.random.default_rng(SEED)
    levels = np.array([f"firm{index}" for index in range(20_000)])
    firm = pd.Series(levels[rng.integers(len(levels), size=shape[0])], dtype=dtype)
    table = pd.DataFrame({"firm": firm, "y": rng.standard_normal(shape[0])})
    peer = Peer("pandas' `groupby` means", lambda: table.groupby("firm", observed=True).y.mean())
    return Benchmark(lambda: pf.screen(table, "y").pvalue, {peer: 1})


# Each value is (a function from group labels to `screen` options, the target speedup).
ERROR_MODELS = frozendict(
    {
        "`AR`": (lambda groups: {"correlation": pf.AR()}, 0.33),
        "`RandomIntercept`": (lambda groups: {"correlation": pf.RandomIntercept(groups)}, 0.33),
        "HC3": (lambda groups: {"cov": "HC3"}, 0.2),
        "clusters": (lambda groups: {"clusters": groups}, 0.2),
    }
)


def create_error_model_benchmark(shape, error_model, order):
    create_options, target = ERROR_MODELS[error_model]
    X, y = generate_correlated_data(*shape)
    X = np.asarray(X, order=order)
    rng = np.random.default_rng(9)
    groups = rng.integers(200, size=len(y))
    group_effects = 2 * rng.standard_normal(200)[groups]
    serial_errors = np.convolve(rng.standard_normal(len(y)), 2 * 0.7 ** np.arange(30), "same")
    y += group_effects + serial_errors
    peer = Peer("partialf, default options", lambda: pf.screen(X, y).pvalue)
    return Benchmark(lambda: pf.screen(X, y, **create_options(groups)).pvalue, {peer: target})


for error_model, order in product(ERROR_MODELS, "CF"):
    suffix = ", Fortran order" if order == "F" else ""
    register_benchmark(
        f"`screen` with {error_model}{suffix}", (2000, 20_000), error_model=error_model, order=order
    )(create_error_model_benchmark)


@register_benchmark("`Kinship.from_genotypes`", (2000, 100_000))
def create_relationship_benchmark(shape):
    directory, _ = write_cohort(*shape, missing_rate=0.01, min_frequency=0.05)
    command = "plink2 --threads 2 --bfile x --make-rel bin --out out"
    peer = CommandPeer("`plink2 --make-rel`", command, directory)
    return Benchmark(lambda: pf.Kinship.from_genotypes(read_genotypes(directory)), {peer: 2})


class GemmaLocoPeer(CommandPeer):
    """GEMMA's kinship and scan for one chromosome, multiplied by `chromosome_count`."""

    def __init__(self, directory, chromosome_count):
        super().__init__(f"GEMMA, 1 chromosome × {chromosome_count}", "gemma", directory)
        self.chromosome_count = chromosome_count
        self.steps = [
            CommandPeer("", f"gemma -bfile loco -p y.txt {flags}", directory)
            for flags in (
                "-snps other.txt -gk 2 -o K",
                "-snps tested.txt -k output/K.sXX.txt -lmm 1 -o out",
            )
        ]

    def measure_seconds(self):
        return self.chromosome_count * sum(step.measure_seconds() for step in self.steps)


@register_benchmark("`screen` with `loco=True`, 20 chromosomes", (2000, 50_000))
def create_loco_benchmark(shape, chromosome_count=20):
    directory, traits = write_cohort(*shape, missing_rate=0.0, min_frequency=0.05)
    path, variants_per_chromosome = Path(directory.name), shape[1] // chromosome_count
    for suffix in (".bed", ".fam"):
        (path / f"x{suffix}").copy(path / f"loco{suffix}")
    ids = [f"v{index}" for index in range(shape[1])]
    bim_lines = (
        f"{1 + index // variants_per_chromosome} {name} 0 {index + 1} A G\n"
        for index, name in enumerate(ids)
    )
    (path / "loco.bim").write_text("".join(bim_lines))
    np.savetxt(path / "tested.txt", ids[:variants_per_chromosome], "%s")
    np.savetxt(path / "other.txt", ids[variants_per_chromosome:], "%s")
    y = traits.y.to_numpy() + np.asarray(read_genotypes(directory)[:, ::50]).sum(axis=1) / 30
    np.savetxt(path / "y.txt", y)

    def run_scan():
        G = pf.read_bed(path / "loco")
        return pf.screen(G, y, correlation=pf.Kinship.from_genotypes(G, loco=True)).pvalue

    return Benchmark(run_scan, {GemmaLocoPeer(directory, chromosome_count): 5})


def generate_heritable_responses(row_count, variant_count, response_count):
    """Return allele counts X, responses Y with heritability 0.5, and the `Kinship` of X."""
    rng = np.random.default_rng(SEED)
    X = draw_genotypes(rng, row_count, variant_count)
    markers = X[:, : 2 * row_count]
    Z = (markers - markers.mean(axis=0)) / markers.std(axis=0) / np.sqrt(markers.shape[1])
    genetic_values = Z @ rng.standard_normal((Z.shape[1], response_count))
    return X, genetic_values + rng.standard_normal(genetic_values.shape), pf.Kinship(Z @ Z.T)


@register_benchmark("`screen` of 20 responses with `Kinship`", (1000, 20_000))
def create_shared_kinship_benchmark(shape):
    X, Y, kinship = generate_heritable_responses(*shape, 20)
    peer = Peer("partialf, one response", lambda: pf.screen(X, Y[:, 0], correlation=kinship).pvalue)
    return Benchmark(lambda: pf.screen(X, Y, correlation=kinship).pvalue, {peer: 1 / 3})


@register_benchmark("`screen_hits` with `Kinship`, 200 windows of 200", (400, 40_000))
def create_correlated_windows_benchmark(shape):
    X, Y, kinship = generate_heritable_responses(*shape, 200)
    windows = 200 * np.arange(200)[:, None] + [0, 200]

    def find_hits(count):
        return pf.screen_hits(
            X[:, : 200 * count], Y[:, :count], windows=windows[:count], correlation=kinship
        )

    peer = Peer("partialf, 20 windows", lambda: find_hits(20))
    return Benchmark(lambda: find_hits(200), {peer: 1 / 12})


@register_benchmark("`screen`, pairwise, calibrated: lognormal, 5% non-null", (2000, 20_000))
@register_benchmark(
    "`screen`, pairwise, calibrated: lognormal, 5% non-null, 5 covariates",
    (2000, 20_000),
    covariate_count=5,
)
def create_pairwise_calibration_benchmark(shape, covariate_count=0):
    rng = np.random.default_rng(SEED)
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    X[:, ::20] += 0.25 * y[:, None]
    X = np.where(rng.random(shape) < 0.02, np.nan, np.exp(X))
    covariates = rng.standard_normal((shape[0], covariate_count)) if covariate_count else None

    def run_screen(calibrate):
        return pf.screen(
            X, np.exp(y), covariates=covariates, missing="pairwise", calibrate=calibrate
        ).pvalue

    peer = Peer("partialf, `calibrate=False`", lambda: run_screen(False))
    return Benchmark(lambda: run_screen(True), {peer: 1 / 2.5})
