"""Simulate the files of a genetic study, in the formats of PLINK, tensorQTL and MatrixEQTL."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.genotypes import draw_genotypes, pack_genotypes

SAMPLE_COUNT = 400
VARIANT_COUNTS = frozendict({"1": 300, "2": 300, "3": 300, "X": 30, "XY": 4, "Y": 8, "MT": 8})
VARIANT_SPACING = 100_000
GENE_COUNT = 12


def simulate_variants():
    """Return the .bim table of the chromosomes in `VARIANT_COUNTS`."""
    counts = list(VARIANT_COUNTS.values())
    return pd.DataFrame(
        {
            "chrom": np.repeat(list(VARIANT_COUNTS), counts),
            "id": [f"rs{index}" for index in range(sum(counts))],
            "cm": 0,
            "pos": np.concatenate([1 + np.arange(count) for count in counts]) * VARIANT_SPACING,
            "allele1": "A",
            "allele2": "G",
        }
    )


def simulate_allele_counts(rng, chromosomes, is_male):
    """Return counts (samples, variants) for sibships of 4, with haploid calls coded 0 or 2."""
    shape = (SAMPLE_COUNT, len(chromosomes))
    parents = draw_genotypes(rng, SAMPLE_COUNT // 2, shape[1], min_frequency=0.02)
    maternal, paternal = (rng.random(shape) < parents[j::2].repeat(4, 0) / 2 for j in (0, 1))
    is_haploid = np.isin(chromosomes, ["Y", "MT"]) | ((chromosomes == "X") & is_male[:, None])
    counts = np.where(is_haploid, 2.0 * maternal, 1.0 * maternal + paternal)
    counts[np.ix_(~is_male, chromosomes == "Y")] = np.nan
    return counts


def write_fileset(prefix, samples, variants, allele_counts):
    Path(f"{prefix}.bed").write_bytes(b"\x6c\x1b\x01" + pack_genotypes(allele_counts).tobytes())
    samples.to_csv(f"{prefix}.fam", sep=" ", header=False, index=False)
    variants.to_csv(f"{prefix}.bim", sep="\t", header=False, index=False)


def write_expression_files(rng, covariates, variants, allele_counts):
    """Write a phenotype BED file, and the same data in the five files of MatrixEQTL.

    gene1 has two cis effects, gene6 has one, and gene9 has a trans effect.
    """
    names = [f"gene{index}" for index in range(GENE_COUNT)]
    genes = pd.DataFrame(rng.standard_normal((SAMPLE_COUNT, GENE_COUNT)), covariates.index, names)
    standardized_counts = (allele_counts - allele_counts.mean(0)) / allele_counts.std(0)
    for name, variant_index in (("gene1", 115), ("gene1", 124), ("gene6", 482), ("gene9", 50)):
        genes[name] += 0.5 * standardized_counts[:, variant_index]
    genes = genes.add(0.02 * covariates.age, axis=0).round(4).T
    starts = np.tile([6, 12, 18, 24], 3) * 1_000_000
    positions = pd.DataFrame({"#chr": np.repeat(["chr1", "chr2", "chr3"], 4)}, names)
    positions = positions.assign(start=starts - 1, end=starts, phenotype_id=names)
    positions.join(genes).to_csv("genes.bed.gz", sep="\t", index=False)

    genotypes = pd.DataFrame(allele_counts.T.astype(int), variants.id, covariates.index)
    for name, table in {"SNP": genotypes, "GE": genes, "Covariates": covariates.T}.items():
        table.to_csv(f"{name}.txt", sep="\t", index_label="id")
    variant_positions = variants[["id", "chrom", "pos"]].set_axis(["snpid", "chr", "pos"], axis=1)
    variant_positions.to_csv("snpsloc.txt", sep="\t", index=False)
    gene_positions = {"geneid": names, "chr": positions["#chr"], "left": starts, "right": starts}
    pd.DataFrame(gene_positions).to_csv("geneloc.txt", sep="\t", index=False)


def write_class_files(rng):
    """Write 200 transcripts in 18 arrays, and their sample sheet. The first 5 respond to dose."""
    samples = pd.DataFrame(
        {"group": np.repeat(["control", "low", "high"], 6), "batch": ["a", "b"] * 9},
        pd.Index([f"array{index}" for index in range(18)], name="sample"),
    )
    values = rng.standard_normal((200, 18)) * np.sqrt(1 / rng.chisquare(6, (200, 1)))
    values += 8 + 0.5 * (samples.batch == "b").to_numpy()
    values[:5] += np.repeat([0, 1, 2], 6)
    transcripts = pd.DataFrame(values, [f"t{index}" for index in range(200)], samples.index)
    transcripts.round(4).to_csv("arrays.tsv", sep="\t", index_label="transcript")
    samples.to_csv("sheet.tsv", sep="\t")


def write_study_files():
    """Write the files of the manual's page on genetic studies to the working directory."""
    rng = np.random.default_rng(0)
    variants = simulate_variants()
    ids = pd.DataFrame(
        {
            "FID": [f"f{index // 4}" for index in range(SAMPLE_COUNT)],
            "IID": [f"s{index}" for index in range(SAMPLE_COUNT)],
        }
    )
    is_male = rng.random(SAMPLE_COUNT) < 0.5
    allele_counts = simulate_allele_counts(rng, variants.chrom.to_numpy(str), is_male)
    is_autosomal = variants.chrom.str.isdecimal().to_numpy()
    autosomal_counts = allele_counts[:, is_autosomal]
    covariates = pd.DataFrame(
        {"age": rng.integers(20, 70, SAMPLE_COUNT), "pc1": rng.standard_normal(SAMPLE_COUNT)}
    ).round(4)
    height = 165 + 5 * is_male - 0.05 * covariates.age + 3 * rng.standard_normal(SAMPLE_COUNT)
    height += autosomal_counts @ rng.normal(0, 0.15, autosomal_counts.shape[1])
    height = (height + 4 * allele_counts[:, 400]).round(2)
    write_expression_files(
        rng, covariates.set_axis(ids.IID), variants[is_autosomal], autosomal_counts
    )
    write_class_files(rng)

    missing_rates = np.where(np.arange(len(variants)) % 50 == 7, 0.2, 0.005)
    allele_counts[rng.random(allele_counts.shape) < missing_rates] = np.nan
    fam = ids.assign(father=0, mother=0, sex=np.where(is_male, 1, 2), phenotype=height)
    prefixes = np.where(is_autosomal, "chr" + variants.chrom, "chrX")
    for prefix in np.unique(prefixes):
        is_included = prefixes == prefix
        write_fileset(prefix, fam, variants[is_included], allele_counts[:, is_included])
    phenotypes = ids.assign(height=height)[10:].sample(frac=1, random_state=0)
    phenotypes.to_csv("phenotypes.tsv", sep="\t", index=False)
    ids.join(covariates)[:-5].to_csv("covariates.tsv", sep="\t", index=False)
