"""The frame for a subset of the samples and variants of PLINK filesets."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.frames import Frame
from partialf.inputs.containers.row_labels import SampleIds
from partialf.inputs.factors import Column
from partialf.inputs.plink.allele_counts import AlleleCounts, sum_observed_calls
from partialf.inputs.plink.chromosomes import HAPLOID_CHROMOSOMES
from partialf.inputs.plink.cohort import Cohort
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.genome import FEMALE, MALE, UNKNOWN_SEX, has_both_sexes
from partialf.sources.base import ColumnSource
from partialf.sources.concatenated import concatenate_sources
from partialf.sources.haploid import HaploidSource
from partialf.sources.rows import RowSet

UNOBSERVED_ALLELES = frozenset({"0", "."})
"""The codes that PLINK writes for the absent allele of a monomorphic variant."""


class GenotypeFrame(Frame):
    """The allele counts at the indices `samples` (rows) and `variants` (columns) of `cohort`.

    The counts are in [0, 2], or in [0, 1] for the variants that `is_haploid` marks. Females have
    no call on chromosome Y.
    """

    def __init__(self, cohort: Cohort, samples: Ints, variants: Ints) -> None:
        self._cohort = cohort
        self._samples = samples
        self._variants = variants
        self._source: ColumnSource | None = None
        self._cached_matrix: DesignMatrix | None = None
        self._is_swapped = np.zeros(len(variants), np.bool_)
        self.n_rows = len(samples)
        self.index = SampleIds(partial(cohort.read_sample_ids, samples))
        self.chromosomes = cohort.chromosomes.select_variants(variants)
        self.is_haploid = self.chromosomes.match_variants(*HAPLOID_CHROMOSOMES)

    @cached_property
    def labels(self) -> list[str]:  # type: ignore[override]
        labels: list[str] = self._cohort.variant_ids[self._variants].tolist()
        return labels

    @property
    def sample_ids(self) -> NDArray[Any]:
        return self._cohort.samples.ids[self._samples]

    @cached_property
    def sex(self) -> Ints:
        """`MALE`, `FEMALE` or `UNKNOWN_SEX` for each row."""
        return self._cohort.sex[self._samples]

    @property
    def is_autosomal(self) -> Flags:
        """A mask of the variants that are not on X, Y or MT."""
        return ~self.chromosomes.match_variants("X", *HAPLOID_CHROMOSOMES)

    @cached_property
    def positions(self) -> Ints:
        """The base-pair position of each variant."""
        return self._cohort.positions[self._variants]

    @cached_property
    def alleles(self) -> NDArray[Any]:
        """The counted allele and the other allele, of shape (variants, 2)."""
        return self._cohort.alleles.take(self._variants, axis=0)

    def select_rows(self, rows: Ints) -> GenotypeFrame:
        """Return the frame of the same variants for the rows at the indices `rows`."""
        frame = GenotypeFrame(self._cohort, self._samples[rows], self._variants)
        frame.na_values = self.na_values
        return frame

    def select_variants(self, positions: Ints | slice) -> GenotypeFrame:
        """Return the frame of the same rows for the variants at `positions`."""
        frame = GenotypeFrame(self._cohort, self._samples, self._variants[positions])
        frame.na_values = self.na_values
        return frame

    def set_variant_coding(
        self, position: int, training_alleles: list[str], is_haploid: bool
    ) -> None:
        """Code a variant as in the training data: as the count of ``training_alleles[0]``."""
        alleles = self.alleles[position].tolist()
        if len({*alleles, *training_alleles} - UNOBSERVED_ALLELES) > 2:
            raise ValueError(
                f"Variant {self.labels[position]!r} has the alleles {alleles}, but must have "
                f"{training_alleles} as in the training data. Convert both filesets to the same "
                "strand and genome build."
            )
        self._is_swapped[position] = (
            alleles[0] != training_alleles[0] and alleles[1] != training_alleles[1]
        )
        self.is_haploid[position] = is_haploid
        self._source = self._cached_matrix = None

    def _read_values(self, position: int) -> Column:
        matrix = self.build_matrix(np.array([position]), RowSet(self.n_rows))
        return np.asarray(matrix.read_columns(np.arange(1))[0])

    def _create_source(self) -> ColumnSource:
        """Return the source of all columns. Diploid variants use their file's source unwrapped."""

        def create_diploid_source(columns: Ints) -> ColumnSource:
            variants, is_swapped = self._variants[columns], self._is_swapped[columns]
            return self._cohort.create_source(variants, self._samples, is_swapped)

        column_groups = [np.flatnonzero(~self.is_haploid)]
        sources = [create_diploid_source(column_groups[0])]
        if self.is_haploid.any():
            is_y = self.chromosomes.match_variants("Y")
            for is_selected, lacks_chromosome in (
                (is_y, self.sex == FEMALE),
                (~is_y, np.zeros(self.n_rows, np.bool_)),
            ):
                columns = np.flatnonzero(self.is_haploid & is_selected)
                column_groups.append(columns)
                sources.append(HaploidSource(create_diploid_source(columns), lacks_chromosome))
        return concatenate_sources(sources, column_groups)

    def build_matrix(self, positions: Ints | None, row_set: RowSet) -> DesignMatrix:
        if any(code in (0, 1, 2) for code in self.na_values or ()):
            raise ParameterError(
                t"{Option('na_values')} must not contain 0, 1 or 2 for genotypes; got "
                t"{self.na_values}. Remove those codes: the genotype file encodes missing calls."
            )
        if self._source is None:
            self._source = self._create_source()
        if self._cached_matrix is None or self._cached_matrix.row_set is not row_set:
            self._cached_matrix = DesignMatrix.from_source(self._source, row_set)
        matrix = self._cached_matrix
        return matrix if positions is None else matrix.select_columns(positions)

    def _sum_calls(self, positions: Ints, row_set: RowSet) -> Floats:
        """Return the sum and the number of the calls at `positions`, which may repeat."""
        if not (len(positions) and row_set.size):
            return np.zeros((2, len(positions)))
        distinct_positions, inverse = np.unique(positions, return_inverse=True)
        return sum_observed_calls(self.build_matrix(distinct_positions, row_set))[:, inverse]

    def count_tested_alleles(self, positions: Ints, row_set: RowSet) -> AlleleCounts:
        """Count the alleles at `positions` in the rows of their tests, as plink2 --glm does.

        A test on chromosome X counts two alleles for a male, and omits the rows of unknown sex if
        it adjusts for sex.
        """
        sums = self._sum_calls(positions, row_set)
        is_x = self.chromosomes.select_variants(positions).match_variants("X")
        if is_x.any() and has_both_sexes(self.sex):
            unknown_rows = np.flatnonzero(self.sex[row_set.indices] == UNKNOWN_SEX)
            if len(unknown_rows):
                sums[:, is_x] -= self._sum_calls(positions[is_x], row_set.select_rows(unknown_rows))
        return AlleleCounts(sums[0], sums[1] * np.where(self.is_haploid[positions], 1, 2))

    def compute_variant_statistics(self) -> tuple[AlleleCounts, Floats]:
        """Return the allele counts and missing-call rates that PLINK's variant filters use.

        A male has one allele on chromosome X. The missing-call rate on chromosome Y is computed
        over males.
        """
        row_set = RowSet(self.n_rows)
        counted, call_counts = self._sum_calls(np.arange(len(self._variants)), row_set)
        total = call_counts * np.where(self.is_haploid, 1, 2)
        missing_rates = (self.n_rows - call_counts) / max(self.n_rows, 1)
        x_columns, y_columns = (np.flatnonzero(self.chromosomes.match_variants(c)) for c in "XY")
        if len(x_columns) or len(y_columns):
            males = row_set.select_rows(np.flatnonzero(self.sex == MALE))
            male_sums, male_call_counts = self._sum_calls(x_columns, males)
            counted[x_columns] -= male_sums / 2
            total[x_columns] -= male_call_counts
            male_missing_counts = males.size - self._sum_calls(y_columns, males)[1]
            missing_rates[y_columns] = male_missing_counts / max(males.size, 1)
        return AlleleCounts(counted, total), missing_rates
