"""The public interface for genotypes in PLINK files."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.frames import FrameSource
from partialf.inputs.labels import build_ambiguity_error, convert_to_list, is_boolean
from partialf.inputs.plink.chromosomes import expand_chromosome_ranges
from partialf.inputs.plink.cohort import Cohort
from partialf.inputs.plink.fileset import BedFileset, Fileset, PgenFileset
from partialf.inputs.plink.frame import GenotypeFrame
from partialf.results.table import Table, make_read_only
from partialf.runtime.pool import ExecutionContext
from partialf.sources.rows import RowSet

type FilePath = str | os.PathLike[str]

# A variant exactly at a threshold passes the filter, despite the rounding of its frequency.
_THRESHOLD_TOLERANCE = 1e-12


def read_bed(
    path: FilePath | Iterable[FilePath], *, autosome_count: int | None = None
) -> Genotypes:
    """Open PLINK 1 ``.bed`` files with their ``.bim`` and ``.fam`` files.

    The genotypes are memory-mapped and remain bit-packed, so they may be larger than memory. As in
    PLINK, variants with a negative base-pair position are excluded, the ``.bim`` may omit the
    centimorgan field, and fields after the sixth of the ``.fam`` are ignored.

    Parameters
    ----------
    path : path or list of paths
        The path of any of the three files, or their common prefix. The filesets of a list must have
        the same samples, and their variants are concatenated.
    autosome_count : int, optional
        The number of autosome pairs of the species, as for PLINK's ``--chr-set``. The next four
        numeric codes are X, Y, XY and MT. The default is 22.

    Returns
    -------
    Genotypes
        A matrix of shape (samples, variants).

    Examples
    --------
    >>> X = pf.read_bed("cohort.bed")
    >>> X.shape, X.variants["id"][:2]
    ((1000, 2000), array(['v0', 'v1'], dtype=object))
    """
    return _open_filesets(BedFileset, path, autosome_count)


def read_pgen(
    path: FilePath | Iterable[FilePath], *, autosome_count: int | None = None
) -> Genotypes:
    """Open PLINK 2 ``.pgen`` files with their ``.pvar`` (or ``.pvar.zst``) and ``.psam`` files.

    The values are the dosages of the ALT allele, or the hard calls where there is no dosage. For a
    multiallelic variant, they are the total of its ALT alleles. Variants are decoded on demand, so
    the files may be larger than memory. This function requires the extra ``pgen``.

    Parameters
    ----------
    path : path or list of paths
        As for `read_bed`.
    autosome_count : int, optional
        As for `read_bed`. The default is the count in a ``##chrSet`` line of the ``.pvar``, or 22.

    Returns
    -------
    Genotypes
        A matrix of shape (samples, variants).

    Examples
    --------
    >>> pf.read_pgen("imputed").shape
    (100, 50)
    """
    return _open_filesets(PgenFileset, path, autosome_count)


def _open_filesets(
    fileset_type: type[Fileset], path: FilePath | Iterable[FilePath], autosome_count: int | None
) -> Genotypes:
    if autosome_count is not None and not (
        isinstance(autosome_count, Integral) and autosome_count > 0
    ):
        raise ParameterError(
            t"{Option('autosome_count')} must be a positive integer; got {autosome_count!r}. Pass "
            t"the number of autosome pairs, such as 19 for mice."
        )
    filesets = [fileset_type(Path(item).absolute()) for item in convert_to_list(path)]
    genotype_paths = [str(fileset.paths[0].resolve()) for fileset in filesets]
    if not filesets or len(set(genotype_paths)) < len(filesets):
        raise ParameterError(
            t"{Option('path')} must name at least one fileset, and each fileset once; got "
            t"{genotype_paths}. Pass one path per fileset."
        )
    cohort = Cohort(filesets, autosome_count)
    variants = np.flatnonzero(cohort.positions >= 0)
    if not len(variants):
        raise ValueError(
            f"{filesets[0].variants.path} must have a variant with a non-negative position; got "
            "only negative positions, which exclude a variant. Use 0 for an unknown position."
        )
    return Genotypes(cohort, np.arange(cohort.samples.count), variants)


class Genotypes(FrameSource):
    """A matrix (samples, variants) from `read_bed` or `read_pgen`, accepted as X by all functions.

    The terms are the variant ids. The values count the first allele of a ``.bim``, or the ALT
    allele of a ``.pvar``: from 0 to 1 on chromosomes Y and MT, and otherwise from 0 to 2. A missing
    call is a missing value, as is the value of every female sample on Y. The sample ids are row
    labels, which must equal the row labels of every other labelled input. ``np.asarray`` returns a
    float64 copy.
    """

    def __init__(self, cohort: Cohort, samples: Ints, variants: Ints) -> None:
        self._cohort = cohort
        self._samples = samples
        self._variants = variants

    def _create_frame(self) -> GenotypeFrame:
        return GenotypeFrame(self._cohort, self._samples, self._variants)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of samples and the number of variants."""
        return len(self._samples), len(self._variants)

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def paths(self) -> list[Path]:
        """The genotype file, variant file and sample file of each fileset."""
        return [path for fileset in self._cohort.filesets for path in fileset.paths]

    @cached_property
    def samples(self) -> NDArray[Any]:
        """The id of each sample (IID)."""
        return make_read_only(self._cohort.samples.ids[self._samples])

    @cached_property
    def families(self) -> NDArray[Any]:
        """The family id of each sample (FID), which is "0" if a ``.psam`` omits it."""
        return make_read_only(self._cohort.samples.family_ids[self._samples])

    @cached_property
    def sex(self) -> Ints:
        """The sex of each sample in PLINK's coding: 1 for male, 2 for female and 0 for unknown."""
        return make_read_only(self._cohort.sex[self._samples])

    @cached_property
    def phenotype(self) -> Floats:
        """The first phenotype of the first sample file, with NaN for −9 and NA.

        If every value is 0, 1 or 2, it is a case-control status, and 0 is also missing.
        """
        return make_read_only(self._cohort.samples.phenotype[self._samples])

    @cached_property
    def variants(self) -> Table:
        """A table with `id`, `chrom`, `pos`, `cm`, `allele1` (the counted allele) and `allele2`.

        `chrom` has canonical names: "1" for ``chr1``, and "X" for ``23`` or ``chrX``.
        """
        cohort = self._cohort
        columns = {
            "id": cohort.variant_ids,
            "chrom": cohort.chromosomes.get_variant_names(),
            "pos": cohort.positions,
            "cm": cohort.centimorgans,
            "allele1": cohort.alleles[:, 0],
            "allele2": cohort.alleles[:, 1],
        }
        return Table({name: values[self._variants] for name, values in columns.items()})

    @cached_property
    def is_autosomal(self) -> Flags:
        """A mask of the variants not on X, Y or MT, including pseudo-autosomal variants."""
        return make_read_only(self._create_frame().is_autosomal)

    def filter_variants(
        self,
        min_maf: float | None = None,
        min_mac: float | None = None,
        max_missing: float | None = None,
        chromosomes: Any = None,
        ids: Any = None,
        *,
        threads: int | None = None,
    ) -> Genotypes:
        """Select the variants that pass every filter, without copying any genotypes.

        The thresholds are inclusive, and apply to the current samples. As in PLINK 2, a male has
        one allele on X, and the missing-call rate on Y is computed over male samples.

        Parameters
        ----------
        min_maf : float, optional
            The minimum frequency of the minor allele among the observed calls.
        min_mac : float, optional
            The minimum count of the minor allele.
        max_missing : float, optional
            The maximum proportion of missing calls.
        chromosomes : str, int or list, optional
            Chromosomes in any spelling, or PLINK's lists and ranges such as ``"1-22,X"``.
        ids : collection of str, optional
            The ids to retain. Unlike `subset`, this filter ignores unknown ids and preserves the
            order.
        threads : int, optional
            The maximum thread count. The default is the number of available cores.

        Returns
        -------
        Genotypes
            A view of the same files.

        Examples
        --------
        >>> pf.read_bed("cohort").filter_variants(chromosomes="2-3").shape
        (1000, 1000)
        """
        _check_threshold("min_maf", min_maf, 0.5)
        _check_threshold("min_mac", min_mac, inf)
        _check_threshold("max_missing", max_missing, 1)
        genotypes = self
        if chromosomes is not None:
            names = expand_chromosome_ranges(convert_to_list(chromosomes))
            is_retained = self._cohort.chromosomes.match_variants(*names)[self._variants]
            available_names = list(self._cohort.chromosomes.names[:30])
            genotypes = genotypes._retain_variants(
                is_retained, Option("chromosomes"), f"The files have {available_names}"
            )
        if ids is not None:
            variant_ids = self._cohort.variant_ids[genotypes._variants]
            genotypes = genotypes._retain_variants(
                _match_ids(variant_ids.tolist(), map(str, convert_to_list(ids))),
                Option("ids"),
                f"The first ids are {variant_ids[:3].tolist()}",
            )
        if (min_maf, min_mac, max_missing) == (None, None, None):
            return genotypes
        with ExecutionContext(threads, genotypes.shape[0] * genotypes.shape[1]):
            counts, missing_rates = genotypes._create_frame().compute_variant_statistics()
        is_retained = np.ones(genotypes.shape[1], np.bool_)
        for option, statistics, sign in (
            (Option("max_missing", max_missing), missing_rates, -1),
            (Option("min_maf", min_maf), counts.minor_frequency, 1),
            (Option("min_mac", min_mac), counts.minor_count, 1),
        ):
            if option.value is not None:
                is_retained &= sign * (statistics - option.value) >= -_THRESHOLD_TOLERANCE
                _check_retained_count(is_retained, option, "variant", "Relax the threshold")
        return Genotypes(self._cohort, self._samples, genotypes._variants[is_retained])

    def _retain_variants(self, is_retained: Flags, option: Option, advice: str) -> Genotypes:
        _check_retained_count(is_retained, option, "variant", advice)
        return Genotypes(self._cohort, self._samples, self._variants[is_retained])

    def filter_samples(self, ids: Any, families: Any = None) -> Genotypes:
        """Select the samples in `ids`. Unlike `subset`, ignore unknown ids and preserve the order.

        Parameters
        ----------
        ids : collection of str
            The sample ids to retain.
        families : collection of str, optional
            The family id of each of `ids`, which must then also match.

        Returns
        -------
        Genotypes
            A view of the same files.
        """
        keys: list[Any] = self.samples.tolist()
        requested_keys: list[Any] = list(map(str, convert_to_list(ids)))
        if families is not None:
            family_ids = list(map(str, convert_to_list(families)))
            if len(family_ids) != len(requested_keys):
                raise ParameterError(
                    t"{Option('families')} must have one entry for each of the "
                    t"{len(requested_keys):,} {Option('ids')}; got {len(family_ids):,}. Pass the "
                    t"family id of every sample."
                )
            keys = list(zip(self.families.tolist(), keys, strict=True))
            requested_keys = list(zip(family_ids, requested_keys, strict=True))
        is_retained = _match_ids(keys, requested_keys)
        _check_retained_count(is_retained, Option("ids"), "sample", f"The first ids are {keys[:3]}")
        return Genotypes(self._cohort, self._samples[is_retained], self._variants)

    def subset(self, samples: Any = None, variants: Any = None) -> Genotypes:
        """Select samples and variants without copying any genotypes.

        Parameters
        ----------
        samples, variants
            Ids in the output order, a boolean mask, a slice, or None for all.

        Returns
        -------
        Genotypes
            A view of the same files.
        """
        rows, columns = self._samples, self._variants
        if samples is not None:
            rows = rows[_resolve_selector(self.samples, samples, "sample")]
        if variants is not None:
            columns = columns[_resolve_selector(self.variants["id"], variants, "variant")]
        return Genotypes(self._cohort, rows, columns)

    def __getitem__(self, key: Any) -> Genotypes:
        """Select rows, or rows and columns, by position, as scikit-learn's splitters require."""
        if isinstance(key, str):
            raise TypeError(
                f"Genotypes must be indexed by position; got {key!r}. To select by id, call "
                f"subset(variants=[{key!r}])."
            )
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        return Genotypes(
            self._cohort, np.atleast_1d(self._samples[rows]), np.atleast_1d(self._variants[columns])
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        matrix = self._create_frame().build_matrix(None, RowSet(len(self)))
        return np.asarray(matrix.read_columns(np.arange(self.shape[1])).T, dtype)

    def __repr__(self) -> str:
        sample_count, variant_count = self.shape
        first_fileset, *other_filesets = self._cohort.filesets
        suffix = f" and {len(other_filesets):,} more" if other_filesets else ""
        return (
            f"Genotypes of {sample_count:,} samples at {variant_count:,} variants, from "
            f"{first_fileset.paths[0]}{suffix}"
        )


def _check_threshold(name: str, value: Any, maximum: float) -> None:
    is_number = isinstance(value, Real) and not is_boolean(value)
    if value is not None and not (is_number and 0 <= value <= maximum):
        raise ParameterError(
            t"{Option(name)} must be a number in [0, {maximum}]; got {value!r}. Pass a value in "
            t"that range, or omit the filter."
        )


def _check_retained_count(is_retained: Flags, option: Option, axis_name: str, advice: str) -> None:
    if not is_retained.any():
        raise ParameterError(
            t"{option} must retain at least one {axis_name}; got 0 of {len(is_retained):,}. "
            t"{advice}."
        )


def _match_ids(ids: list[Any], requested_ids: Iterable[Any]) -> Flags:
    """Return a mask of the `ids` that are among `requested_ids`."""
    return np.fromiter(map(set(requested_ids).__contains__, ids), np.bool_, len(ids))


def _resolve_selector(ids: NDArray[Any], selector: Any, axis_name: str) -> Any:
    """Return the NumPy index into `ids` for a slice, a boolean mask or a collection of ids."""
    if isinstance(selector, slice):
        return selector
    if np.asarray(selector).dtype == bool:
        if np.shape(selector) != ids.shape:
            raise ValueError(
                f"A mask for {axis_name}s must have shape {ids.shape}; got {np.shape(selector)}. "
                f"Pass one value per {axis_name}."
            )
        return np.asarray(selector)
    requested_ids = list(map(str, convert_to_list(selector)))
    id_counts = Counter(ids.tolist())
    for requested_id, request_count in Counter(requested_ids).items():
        if not id_counts[requested_id]:
            raise ValueError(
                f"Unknown {axis_name} {requested_id!r} in {axis_name}s. The first ids are "
                f"{ids[:3].tolist()}. To select by position, pass a mask."
            )
        if id_counts[requested_id] > 1:
            raise build_ambiguity_error(requested_id, id_counts[requested_id], axis_name)
        if request_count > 1:
            raise ValueError(
                f"{axis_name}s must be unique; got {requested_id!r} {request_count} times. Remove "
                "the duplicates."
            )
    index_by_id = {name: index for index, name in enumerate(ids.tolist())}
    return np.array([index_by_id[name] for name in requested_ids], np.int64)
