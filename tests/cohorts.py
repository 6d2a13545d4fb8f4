"""Write cohorts with sex chromosomes as PLINK 1 filesets, and dosages as PLINK 2 filesets."""

from pathlib import Path

import numpy as np
import pgenlib

from tests.genotypes import draw_genotypes, write_plink_files

CHROMOSOMES = ["1", "1", "X", "X", "XY", "Y", "Y", "MT", "MT"]


def write_cohort(prefix, counts, chromosomes, sex=None, samples=None, first_variant=0):
    """Write a PLINK 1 fileset, in which variant j has the id vj and the position 100 (j + 1)."""
    samples = range(len(counts)) if samples is None else samples
    sex = np.zeros(len(counts), int) if sex is None else sex
    write_plink_files(prefix, counts)
    Path(f"{prefix}.fam").write_text(
        "".join(f"f{i} s{i} 0 0 {code} -9\n" for i, code in zip(samples, sex, strict=True))
    )
    Path(f"{prefix}.bim").write_text(
        "".join(
            f"{name} v{j} 0 {100 * (j + 1)} A G\n"
            for j, name in enumerate(chromosomes, first_variant)
        )
    )
    return prefix


def draw_sexed_cohort():
    """Return the counts at `CHROMOSOMES`, the sex, an age and a trait of 120 samples.

    The cohort has samples of unknown sex, missing calls, heterozygous calls on haploid chromosomes,
    and female calls at the second variant on Y.
    """
    rng = np.random.default_rng(31)
    sex = rng.choice([1, 2, 0], 120, p=[0.45, 0.45, 0.1])
    counts = draw_genotypes(rng, 120, len(CHROMOSOMES), 0.05, 0.25)
    male_x_counts = counts[sex == 1, 2]
    counts[sex == 1, 2] = np.where(male_x_counts == 1, 2, male_x_counts)
    counts[sex == 2, 5] = np.nan
    age = rng.integers(20, 70, 120).astype(float)
    trait = 0.02 * age + 2 * (sex == 1) + rng.standard_normal(120)
    return counts, sex, age, trait.round(3)


def draw_dosages(rng, sample_count, variant_count, missing=0.0):
    """Return dosages (samples, variants) that the 16-bit format of a .pgen file stores exactly."""
    counts = draw_genotypes(rng, sample_count, variant_count, missing)
    dosages = np.clip(counts + rng.normal(0, 0.1, counts.shape), 0, 2)
    return np.round(dosages * 16384) / 16384


def write_pgen_files(prefix, dosages, chromosomes=None, sex=None):
    """Write the ALT `dosages` (samples, variants) as a PLINK 2 fileset, and return `prefix`."""
    sample_count, variant_count = dosages.shape
    path = f"{prefix}.pgen".encode()
    with pgenlib.PgenWriter(path, sample_count, variant_count, dosage_present=True) as writer:
        writer.append_dosages_batch(np.ascontiguousarray(np.nan_to_num(dosages.T, nan=-9)))
    sex = ["NA"] * sample_count if sex is None else sex
    sample_lines = (f"s{i}\t{code}\n" for i, code in enumerate(sex))
    Path(f"{prefix}.psam").write_text("#IID\tSEX\n" + "".join(sample_lines))
    variant_lines = (
        f"{name}\t{100 * (j + 1)}\tv{j}\tG\tA\n"
        for j, name in enumerate(chromosomes or ["1"] * variant_count)
    )
    header = "##fileformat=PVARv1.0\n#CHROM\tPOS\tID\tREF\tALT\n"
    Path(f"{prefix}.pvar").write_text(header + "".join(variant_lines))
    return prefix
