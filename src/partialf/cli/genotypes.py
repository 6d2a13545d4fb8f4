"""The genotypes that the flags name, and their filters."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import partialf as pf
from partialf.arrays import Ints
from partialf.cli.delimited import translate_read_errors
from partialf.cli.flags import Flags
from partialf.cli.matrices import read_matrix
from partialf.cli.messages import print_note
from partialf.cli.reading import attribute_errors
from partialf.cli.sample_ids import read_sample_ids
from partialf.errors import ParameterError


class GenotypeData(NamedTuple):
    """The genotypes after filtering.

    Attributes
    ----------
    matrix
        `Genotypes`, or the DataFrame of ``--genotype-file``, of shape (samples, variants).
    sample_ids
        A DataFrame with IID and, for PLINK files, FID of each row of `matrix`.
    unfiltered_sample_ids
        The same columns for every sample of the files, before ``--keep-samples``.
    all_chromosomes
        `matrix` before ``--chr``, from which a kinship matrix is computed.
    """

    matrix: Any
    sample_ids: Any
    unfiltered_sample_ids: Any
    all_chromosomes: Any

    @property
    def variant_ids(self) -> Any:
        """The id of each column of `matrix`."""
        is_table = isinstance(self.matrix, pd.DataFrame)
        return self.matrix.columns if is_table else self.matrix.variants["id"]

    def select_samples(self, indices: Ints) -> Any:
        """Return the rows of `matrix` at `indices`."""
        is_table = isinstance(self.matrix, pd.DataFrame)
        return self.matrix.iloc[indices] if is_table else self.matrix[indices]


def open_plink_files(flags: Flags) -> pf.Genotypes | None:
    """Return the unfiltered genotypes of ``--bfile`` or ``--pfile``, or None without them."""
    if not flags.has_plink_files:
        return None
    read_files = pf.read_bed if flags.bfile else pf.read_pgen
    return read_files(list(flags.bfile or flags.pfile), autosome_count=flags.autosome_count)


def load_genotypes(flags: Flags, plink_files: pf.Genotypes | None) -> GenotypeData | None:
    """Read ``--genotype-file``, or filter `plink_files`. Return None without genotypes.

    As in PLINK, the frequency filters use the samples that remain after ``--keep-samples``, whether
    or not the samples have phenotypes.
    """
    if flags.genotype_file:
        with attribute_errors(f"--genotype-file {flags.genotype_file}"):
            values, _ = read_matrix(flags.genotype_file, flags.read_options.select_shared_options())
        sample_ids = pd.DataFrame({"IID": values.index})
        return GenotypeData(values, sample_ids, sample_ids, values)
    if plink_files is None:
        return None
    genotypes = plink_files
    sample_ids = unfiltered_sample_ids = _tabulate_sample_ids(plink_files)
    if flags.keep_samples:
        genotypes = _keep_samples(genotypes, flags.keep_samples)
        sample_ids = _tabulate_sample_ids(genotypes)
    # Apply --chr before the frequency pass, unless a kinship matrix requires all chromosomes.
    if not flags.kinship_from_genotypes:
        genotypes = _select_chromosomes(genotypes, flags)
    all_chromosomes = _filter_variants(genotypes, flags)
    genotypes = _select_chromosomes(all_chromosomes, flags)
    if genotypes.shape[1] < plink_files.shape[1]:
        print_note(f"The filters kept {genotypes.shape[1]:,} of {plink_files.shape[1]:,} variants.")
    return GenotypeData(genotypes, sample_ids, unfiltered_sample_ids, all_chromosomes)


def _tabulate_sample_ids(genotypes: pf.Genotypes) -> Any:
    return pd.DataFrame({"FID": genotypes.families, "IID": genotypes.samples})


def _keep_samples(genotypes: pf.Genotypes, path: str) -> pf.Genotypes:
    ids = read_sample_ids(path)
    families = ids["FID"].tolist() if "FID" in ids else None
    try:
        kept_genotypes = genotypes.filter_samples(ids["IID"].tolist(), families)
    except ParameterError as error:
        raise ValueError(
            f"--keep-samples {path} must list a genotyped sample; got {ids.iloc[0].tolist()} "
            f"first, and the genotypes start with FID {genotypes.families[0]!r} and IID "
            f"{genotypes.samples[0]!r}. Use the same ids in both."
        ) from error
    print_note(
        f"--keep-samples kept {len(kept_genotypes):,} of {len(genotypes):,} samples, from a list "
        f"of {len(ids):,}."
    )
    return kept_genotypes


def _select_chromosomes(genotypes: pf.Genotypes, flags: Flags) -> pf.Genotypes:
    return genotypes.filter_variants(chromosomes=list(flags.chromosomes) or None)


def _filter_variants(genotypes: pf.Genotypes, flags: Flags) -> pf.Genotypes:
    ids = None
    if flags.extract:
        with translate_read_errors(flags.extract, None):
            ids = Path(flags.extract).read_text(encoding="utf-8-sig").split()
    return genotypes.filter_variants(
        flags.min_maf, flags.min_mac, flags.max_missing, ids=ids, threads=flags.options.threads
    )
