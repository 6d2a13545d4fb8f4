"""The genetic variants that terms read: their metadata, and their lookup in new genotypes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.encoding.encoder import Encoder
from partialf.inputs.plink.chromosomes import Chromosomes
from partialf.inputs.plink.frame import UNOBSERVED_ALLELES, GenotypeFrame
from partialf.linalg.problem import Problem, find_wide_terms
from partialf.matrix.genome import MALE, NO_CHROMOSOME, UNKNOWN_SEX, Genome, has_both_sexes
from partialf.sources.rows import RowSet

_MISSING_ID = "."
_NO_VARIANT = -1
# Covariates span the indicator of sex if its residual variance is at most this fraction.
_MAX_SEX_RESIDUAL_FRACTION = 1e-10

type Locus = tuple[str, int]
"""A chromosome and a base-pair position."""


class Variant(NamedTuple):
    """A variant of the training data.

    `alleles` are the counted allele and the other allele. `locus` is set only if `id` is "." or a
    duplicate, and then replaces `id` as the lookup key. The count is in [0, 1] if `is_haploid`, and
    otherwise in [0, 2].
    """

    id: str
    alleles: list[str]
    locus: Locus | None = None
    is_haploid: bool = False

    def __str__(self) -> str:
        if self.locus is None:
            return repr(self.id)
        chromosome, position = self.locus
        return f"{self.id!r} ({chromosome}:{position}, alleles {'/'.join(self.alleles)})"


class VariantBlock(NamedTuple):
    """The variants of one genotype argument, which are the inputs from index `start` onwards."""

    start: int
    ids: Sequence[str]
    alleles: NDArray[Any]
    chromosomes: Chromosomes
    positions: Ints
    is_haploid: Flags

    @classmethod
    def from_frame(cls, frame: GenotypeFrame, start: int) -> VariantBlock:
        return cls(
            start, frame.labels, frame.alleles, frame.chromosomes, frame.positions, frame.is_haploid
        )

    def select_variants(self, input_indices: Sequence[int]) -> dict[int, Variant]:
        """Map each of `input_indices` that lies in this block to its variant."""
        stop = self.start + len(self.ids)
        columns = [index - self.start for index in input_indices if self.start <= index < stop]
        selected_ids = {self.ids[column] for column in columns}
        id_counts = Counter(filter(selected_ids.__contains__, self.ids))
        variants = {}
        for column in columns:
            variant_id = self.ids[column]
            locus = None
            if variant_id == _MISSING_ID or id_counts[variant_id] > 1:
                locus = (self.chromosomes.get_name(column), self.positions.item(column))
            variants[self.start + column] = Variant(
                variant_id, self.alleles[column].tolist(), locus, self.is_haploid.item(column)
            )
        return variants


def find_variants(
    frame: GenotypeFrame, variants: Mapping[int, Variant], training_columns: Sequence[int] | None
) -> dict[int, int]:
    """Map the input index of each of `variants` that `frame` contains to its column in `frame`.

    `training_columns` contains the column of each input in the training data, if `frame` has the
    same column count, and selects among records that are otherwise indistinguishable.
    """
    columns_by_key = _index_columns(frame, list(variants.values()))
    columns = {}
    for input_index, variant in variants.items():
        key = variant.id if variant.locus is None else _normalize_locus(frame, *variant.locus)
        candidates = _filter_candidates(frame, variant, columns_by_key[key])
        if training_columns and training_columns[input_index] in candidates:
            candidates = [training_columns[input_index]]
        if len(candidates) > 1:
            raise ValueError(
                f"Variant {variant} is ambiguous: it matches {len(candidates):,} variants in the "
                "new genotypes. Remove the duplicates with subset(variants=mask)."
            )
        if candidates:
            columns[input_index] = candidates[0]
    return columns


def _normalize_locus(frame: GenotypeFrame, chromosome: str, position: int) -> Locus:
    return frame.chromosomes.get_lookup_key(chromosome), position


def _index_columns(frame: GenotypeFrame, variants: list[Variant]) -> dict[Hashable, list[int]]:
    """Map the id or locus of each of `variants` to its matching columns of `frame`."""
    columns_by_key: dict[Hashable, list[int]] = defaultdict(list)
    if ids := {variant.id for variant in variants if variant.locus is None}:
        for column, variant_id in enumerate(frame.labels):
            if variant_id in ids:
                columns_by_key[variant_id].append(column)
    if positions := [variant.locus[1] for variant in variants if variant.locus]:
        for column in np.flatnonzero(np.isin(frame.positions, positions)).tolist():
            chromosome = frame.chromosomes.get_name(column)
            locus = _normalize_locus(frame, chromosome, frame.positions.item(column))
            columns_by_key[locus].append(column)
    return columns_by_key


def _filter_candidates(frame: GenotypeFrame, variant: Variant, candidates: list[int]) -> list[int]:
    """Reduce the columns that share a variant's lookup key to the closest matches.

    A filter that retains no candidate is skipped, so that `GenotypeFrame.set_variant_coding`
    reports the allele mismatch.
    """
    if variant.locus is None and variant.id == _MISSING_ID:
        return candidates  # Format 1 stores no locus, and alleles alone do not identify a variant.
    alleles = {column: frame.alleles[column].tolist() for column in candidates}
    candidates = [
        column
        for column in candidates
        if len({*alleles[column], *variant.alleles} - UNOBSERVED_ALLELES) <= 2
    ] or candidates
    if variant.locus is None:
        return candidates
    # An insertion and a deletion at one locus can differ only in the order of their alleles.
    candidates = [c for c in candidates if alleles[c] == variant.alleles] or candidates
    return [c for c in candidates if frame.labels[c] == variant.id] or candidates


class TermVariants:
    """The variants of the genotypes `frame` that the `terms` of `encoder` read."""

    def __init__(self, frame: GenotypeFrame, encoder: Encoder, terms: Ints) -> None:
        self._frame = frame
        self._terms = terms
        self._is_interaction = encoder.term_blocks.is_interaction[terms]
        blocks = encoder.blocks[encoder.term_blocks.get_columns(terms)]
        block_terms = np.arange(len(terms)).repeat(encoder.term_blocks.widths[terms])
        is_computed = blocks < 0
        computed_pairs = [
            (index, input_index)
            for index in np.unique(block_terms[is_computed]).tolist()
            for input_index in encoder.get_input_indices(terms[[index]])
        ]
        # Pair i states that the term at `_term_indices[i]` reads the variant `_columns[i]`.
        term_indices, inputs = np.hstack(
            [
                [block_terms[~is_computed], blocks[~is_computed]],
                np.array(computed_pairs, np.int64).reshape(-1, 2).T,
            ]
        )
        is_variant = (inputs >= 0) & (inputs < len(frame.is_haploid))
        self._term_indices = term_indices[is_variant]
        self._columns = inputs[is_variant]

    @cached_property
    def _single_columns(self) -> Ints:
        """The column of each term that is one variant, and `_NO_VARIANT` for the other terms."""
        columns = np.full(len(self._terms), _NO_VARIANT)
        columns[self._term_indices] = self._columns
        variant_counts = np.bincount(self._term_indices, minlength=len(self._terms))
        return np.where((variant_counts == 1) & ~self._is_interaction, columns, _NO_VARIANT)

    def _mask_other_terms(self, values: NDArray[Any], placeholder: Any = None) -> NDArray[Any]:
        """Return `values` with `placeholder` for each term that is not one variant."""
        is_variant = self._single_columns != _NO_VARIANT
        return values if is_variant.all() else np.where(is_variant, values, placeholder)

    def get_identity_columns(self) -> dict[str, NDArray[Any]]:
        """Return the table columns `chrom`, `pos` and `allele`, without reading any genotypes."""
        frame, columns = self._frame, self._single_columns
        chromosomes = frame.chromosomes.select_variants(columns)
        return {
            "chrom": self._mask_other_terms(chromosomes.get_variant_names()),
            "pos": self._mask_other_terms(frame.positions[columns]),
            "allele": self._mask_other_terms(frame.alleles[columns, 0]),
        }

    def compute_annotations(self, row_set: RowSet) -> dict[str, NDArray[Any]]:
        """Return the table columns of a screen, with `frequency` and `mac` on `row_set`."""
        columns, identity = self._single_columns, self.get_identity_columns()
        counts = self._frame.count_tested_alleles(columns.clip(0), row_set)
        return {
            "chrom": identity["chrom"],
            "pos": identity["pos"],
            "frequency": self._mask_other_terms(counts.frequency, np.nan),
            "allele": identity["allele"],
            "other_allele": self._mask_other_terms(self._frame.alleles[columns, 1]),
            "mac": self._mask_other_terms(counts.minor_count, np.nan),
        }

    def match_terms(self, *chromosome_names: str) -> Flags:
        """Return a mask of the terms that read a variant on any of `chromosome_names`."""
        is_match = self._frame.chromosomes.match_variants(*chromosome_names)[self._columns]
        return np.bincount(self._term_indices[is_match], minlength=len(self._terms)) > 0

    def build_genome(self) -> Genome:
        """Return the chromosome of each term and the sex of each input row."""
        chromosomes = self._frame.chromosomes
        variant_codes = chromosomes.codes[self._columns]
        codes = np.full(len(self._terms), NO_CHROMOSOME)
        codes[self._term_indices] = variant_codes
        codes[self._term_indices[codes[self._term_indices] != variant_codes]] = NO_CHROMOSOME
        is_x, is_y = self.match_terms("X"), self.match_terms("Y")
        # Parsing the sample file takes a fifth of the time of a screen of 10,000 variants.
        needs_sex = (is_x | is_y).any()
        sex = self._frame.sex if needs_sex else np.full(self._frame.n_rows, UNKNOWN_SEX)
        return Genome(chromosomes.names, codes, is_x, is_y, sex)


def check_sex_adjustment(problem: Problem, genome: Genome) -> None:
    """Raise if `problem` has candidates on X or Y and both sexes, but no covariates for sex."""
    sex_linked_count = np.count_nonzero(genome.is_x | genome.is_y)
    sex = genome.sex[problem.row_set.indices]
    if not (sex_linked_count and has_both_sexes(sex)) or _spans_sex(problem, sex):
        return
    raise ParameterError(
        t"A model of chromosome X or Y in males and females must adjust for the sex in the "
        t"genotype files; got {sex_linked_count:,} such terms and no covariate equal to sex. Add "
        t"the sex to {Option('covariates')}, or to {Option('absorb')} in ols: it is "
        t"Genotypes.sex == 1 in Python, and SEX on the command line. Or filter the variants to the "
        t"autosomes with {Option('chromosomes')}, or use screen, which adjusts for sex."
    )


def _spans_sex(problem: Problem, sex: Ints) -> bool:
    """Return whether the covariates determine `sex` linearly, in the rows where it is known."""
    is_known = sex != UNKNOWN_SEX
    terms = np.setdiff1d(problem.covariates, find_wide_terms(problem.terms))
    if not len(terms):
        return False
    covariates = problem.X.read_columns(problem.terms.get_columns(terms))[:, is_known]
    # Under missing="raise", a later pass reports any non-finite value with its label.
    if not np.isfinite(covariates).all():
        return True
    covariates -= covariates.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(covariates, axis=1)
    basis = (covariates[norms > 0] / norms[norms > 0, None]).T
    is_male = sex[is_known] == MALE
    indicator = is_male - is_male.mean()
    residuals = indicator - basis @ np.linalg.lstsq(basis, indicator)[0]
    return bool(residuals @ residuals <= _MAX_SEX_RESIDUAL_FRACTION * (indicator @ indicator))
