"""PLINK 1 genotype files."""
