"""Simulate genotypes and write them as PLINK 1 binary files."""

from pathlib import Path

import numpy as np


def draw_genotypes(rng, sample_count, variant_count, missing=0.0, min_frequency=0.05):
    """Return allele counts of shape (sample_count, variant_count), with NaN for missing calls.

    Minor allele frequencies are log-uniform in [min_frequency, 0.5]. The counted allele is the
    minor allele with probability 0.5.
    """
    frequency = np.exp(rng.uniform(np.log(min_frequency), np.log(0.5), variant_count))
    frequency = np.where(rng.random(variant_count) < 0.5, frequency, 1 - frequency)
    counts = (rng.random((2, sample_count, variant_count)) < frequency).sum(axis=0).astype(float)
    return np.where(rng.random(counts.shape) < missing, np.nan, counts)


def pack_genotypes(counts):
    """Encode `counts` as .bed bytes of shape (variant_count, ceil(sample_count / 4))."""
    codes = np.array([3, 2, 0, 1], np.uint8)[np.nan_to_num(counts, nan=3).astype(np.uint8)].T
    codes = np.pad(codes, ((0, 0), (0, -len(counts) % 4)))
    return codes[:, ::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6


def write_fam_and_bim(prefix, samples, variants):
    """Write the .fam and .bim files for the IDs `samples` and `variants`, on 4 chromosomes."""
    Path(f"{prefix}.fam").write_text(
        "".join(f"f{i} {name} 0 0 0 -9\n" for i, name in enumerate(samples))
    )
    lines = (
        f"{1 + 4 * j // len(variants)}\t{name}\t0\t{100 * j + 1}\tA\tG\n"
        for j, name in enumerate(variants)
    )
    Path(f"{prefix}.bim").write_text("".join(lines))


def write_plink_files(prefix, counts, samples=None, variants=None):
    """Write the .bed, .bim and .fam files and return `prefix`. IDs default to s0, … and v0, …."""
    Path(f"{prefix}.bed").write_bytes(b"\x6c\x1b\x01" + pack_genotypes(counts).tobytes())
    sample_count, variant_count = counts.shape
    write_fam_and_bim(
        prefix,
        samples or [f"s{i}" for i in range(sample_count)],
        variants or [f"v{j}" for j in range(variant_count)],
    )
    return prefix
