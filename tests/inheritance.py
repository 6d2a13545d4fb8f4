"""Simulate sex-linked genotypes and families, and compute their relationship matrix."""

import numpy as np

from partialf.matrix.genome import FEMALE, MALE


def draw_sex_linked_counts(rng, sex, chromosomes):
    """Return allele counts whose frequency on X differs by sex. Females have no calls on Y."""
    is_x, is_y = chromosomes == "X", chromosomes == "Y"
    is_male = (sex == MALE)[:, None]
    frequencies = rng.uniform(0.2, 0.5, len(chromosomes)) + 0.2 * (is_male & is_x)
    haplotypes = rng.random((2, *frequencies.shape)) < frequencies
    counts = np.where(is_y | (is_x & is_male), 2.0 * haplotypes[0], haplotypes.sum(axis=0))
    return np.where(is_y & (sex == FEMALE)[:, None], np.nan, counts)


def draw_family_counts(rng, family_count, family_size, chromosome_count, variants_per_chromosome):
    """Return the allele counts of full siblings, who inherit chromosomes without recombination."""
    families = np.arange(family_count).repeat(family_size)
    blocks = []
    for _ in range(chromosome_count):
        frequencies = rng.uniform(0.1, 0.9, variants_per_chromosome)
        haplotypes = rng.random((family_count, 4, variants_per_chromosome)) < frequencies
        paternal, maternal = rng.integers(2, size=(2, len(families)))
        blocks.append(1.0 * haplotypes[families, paternal] + haplotypes[families, 2 + maternal])
    return np.hstack(blocks)


def compute_relationship_matrix(counts):
    """Return the standardised relationship matrix, with missing calls at the mean."""
    means = np.nanmean(counts, axis=0)
    with np.errstate(invalid="ignore"):
        Z = np.nan_to_num((counts - means) / np.sqrt(means * (1 - means / 2)))
    return Z @ Z.T / Z.shape[1]
