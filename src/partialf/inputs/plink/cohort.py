"""One or more filesets with the same samples, addressed as one matrix."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.plink.chromosomes import HUMAN_AUTOSOME_COUNT, Chromosomes
from partialf.inputs.plink.fileset import Fileset
from partialf.inputs.plink.text_files import SampleFile
from partialf.matrix.genome import UNKNOWN_SEX
from partialf.sources.base import ColumnSource
from partialf.sources.concatenated import concatenate_sources


class Cohort:
    """The variants of `filesets` in sequence, for the samples in the order of the first fileset.

    If `autosome_count` is None, it defaults to the count that a variant file declares, or to
    `HUMAN_AUTOSOME_COUNT`.
    """

    def __init__(self, filesets: Sequence[Fileset], autosome_count: int | None) -> None:
        self.filesets = filesets
        self.samples = filesets[0].samples
        self._variant_files = [fileset.variants for fileset in filesets]
        self._variant_offsets = np.cumsum([0, *(file.count for file in self._variant_files)])
        self._sample_indices = [_align_samples(self.samples, item.samples) for item in filesets]
        declared_counts = filter(None, (file.autosome_count for file in self._variant_files))
        self.chromosomes = Chromosomes.from_fields(
            list(chain.from_iterable(file.read_field("CHROM") for file in self._variant_files)),
            autosome_count or next(declared_counts, HUMAN_AUTOSOME_COUNT),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Cohort, (self.filesets, self.chromosomes.autosome_count)

    def read_sample_ids(self, samples: Ints) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the family ids and the sample ids at the indices `samples`."""
        return self.samples.family_ids[samples], self.samples.ids[samples]

    @cached_property
    def sex(self) -> Ints:
        """The sex of each sample, from any fileset in which it is known."""
        sex = self.samples.sex
        for fileset, indices in zip(self.filesets[1:], self._sample_indices[1:], strict=True):
            file_sex = fileset.samples.sex[indices]
            sex = np.where(sex == UNKNOWN_SEX, file_sex, sex)
            if (is_conflict := (file_sex != UNKNOWN_SEX) & (file_sex != sex)).any():
                sample = is_conflict.argmax()
                raise ValueError(
                    f"The sex of sample {self.samples.ids[sample]!r} must be equal in all "
                    f"filesets; got {file_sex[sample]} in {fileset.samples.path} and "
                    f"{sex[sample]} in an earlier fileset. Correct it with plink2 --update-sex."
                )
        return sex

    @cached_property
    def variant_ids(self) -> NDArray[Any]:
        return np.concatenate([file.ids for file in self._variant_files])

    @cached_property
    def positions(self) -> Ints:
        """The base-pair position of each variant."""
        return np.concatenate([file.positions for file in self._variant_files])

    @cached_property
    def centimorgans(self) -> Floats:
        return np.concatenate([file.centimorgans for file in self._variant_files])

    @cached_property
    def alleles(self) -> NDArray[Any]:
        """The counted allele and the other allele, of shape (variants, 2)."""
        return np.concatenate([file.alleles for file in self._variant_files])

    def create_source(self, variants: Ints, samples: Ints, is_swapped: Flags) -> ColumnSource:
        """Return the diploid allele counts, with one source for each fileset that is read."""
        file_indices = self._variant_offsets.searchsorted(variants, "right") - 1
        sources, sort_keys = [], []
        for index, fileset in enumerate(self.filesets):
            columns = np.flatnonzero(file_indices == index)
            file_variants = variants[columns] - self._variant_offsets[index]
            file_samples = self._sample_indices[index][samples]
            sources.append(fileset.create_source(file_variants, file_samples, is_swapped[columns]))
            sort_keys.append(columns)
        return concatenate_sources(sources, sort_keys)


def _list_sample_keys(file: SampleFile) -> list[tuple[str, str]]:
    return list(zip(file.family_ids.tolist(), file.ids.tolist(), strict=True))


def _align_samples(reference: SampleFile, file: SampleFile) -> Ints:
    """Return the index in `file` of each sample of `reference`, by family id and sample id."""
    if file is reference or (
        np.array_equal(file.ids, reference.ids)
        and np.array_equal(file.family_ids, reference.family_ids)
    ):
        return np.arange(file.count)
    reference_keys = _list_sample_keys(reference)
    index_by_key = {key: index for index, key in enumerate(_list_sample_keys(file))}
    if unmatched_keys := index_by_key.keys() ^ set(reference_keys):
        raise ParameterError(
            t"The filesets in {Option('path')} must have the same samples; got "
            t"{len(unmatched_keys):,} (FID, IID) pairs, such as {min(unmatched_keys)}, in only one "
            t"of {reference.path} and {file.path}. Select the common samples with plink2 --keep."
        )
    if not len(index_by_key) == file.count == reference.count:
        raise ParameterError(
            t"Filesets in {Option('path')} with different sample orders must have unique (FID, "
            t"IID) pairs; got duplicates in {reference.path} or {file.path}. Make the ids unique."
        )
    return np.array([index_by_key[key] for key in reference_keys])
