"""The kinship model of correlated errors, and the eigendecomposition of its matrix."""

from collections import Counter
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.errors import Option, ParameterError
from partialf.inference.relationship import (
    ChromosomeVariants,
    GenotypeData,
    sum_standardized_products,
)
from partialf.runtime.pool import ExecutionContext
from partialf.sources.rows import RowSet

MAX_KINSHIP_ROWS = 15_000
"""The maximum row count of K. Its eigendecomposition then allocates about 7 GB."""

# PLINK averages each pair of samples over the variants that are called in both samples. A fraction
# m of missing calls then lowers the eigenvalues by about m times their mean. A matrix is rejected
# if the sum of its negative eigenvalues exceeds this fraction of its trace,
_MAX_NEGATIVE_TRACE_FRACTION = 0.3
# or if a negative eigenvalue exceeds this fraction of the largest eigenvalue.
_MAX_NEGATIVE_EIGENVALUE_RATIO = 0.1
# Up to this fraction of the largest eigenvalue, a negative eigenvalue is rounding error.
_ROUNDING_TOLERANCE = 1e-10

type Eigendecomposition = tuple[Floats, Floats]
"""The ascending eigenvalues of a matrix, and its eigenvectors as columns."""


class Kinship:
    """A value for ``correlation``: the error covariance is `share` × K + (1 − `share`) × I.

    Reusing the object reuses the most recent eigendecomposition.

    Parameters
    ----------
    K : array or pandas.DataFrame
        A symmetric matrix. If K is slightly indefinite, as the output of ``plink2 --make-rel`` is
        with missing calls, the nearest positive semidefinite matrix is used. If K is a DataFrame
        and the data has row labels, the rows of K are selected by label. Otherwise K must have one
        row per row of the data.
    """

    _row_indices: Ints | None = None
    """The index in K of each input row of a call, or None before the rows are aligned."""
    _chromosome_variants: ChromosomeVariants | None = None
    """The source of K if ``loco=True``."""
    _is_loco = False
    """Whether ``loco=True`` and no chromosome has been selected."""
    _excluded_chromosome: str | None = None

    def __init__(self, K: Any) -> None:
        shape = np.shape(K)
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(
                f"K of Kinship must be a square matrix; got shape {shape}. Pass one row and one "
                "column per row of the data."
            )
        _check_row_count("K of Kinship", shape[0])
        self._labels = list(map(str, K.index)) if hasattr(K, "iloc") else None
        if self._labels and self._labels != list(map(str, K.columns)):
            raise ValueError(
                "K of Kinship must have equal row and column labels; got "
                f"{_describe_mismatch(self._labels, K.columns)}. Use K.loc[ids, ids]."
            )
        self._matrix = np.array(K.toarray() if hasattr(K, "toarray") else K, np.float64)
        _check_entries(self._matrix)
        # The cache has at most one entry. It is shared by the shallow copies of this object.
        self._decompositions: dict[tuple[Any, ...], Eigendecomposition] = {}

    @classmethod
    def from_genotypes(
        cls, G: GenotypeData, loco: bool = False, *, threads: int | None = None
    ) -> Kinship:
        """Compute the standardised relationship matrix of the autosomes.

        K = ZZᵀ / m for m polymorphic variants, where Z = (x − 2p) / √(2p(1 − p)) and p is the
        allele frequency among the samples of `G`. A missing call is replaced by 2p. K equals the
        output of ``plink2 --make-rel meanimpute``, which also omits the chromosomes X, Y and MT.

        Parameters
        ----------
        G : Genotypes
            The genotypes. Their sample ids become the labels of K.
        loco : bool
            Whether to leave one chromosome out: each variant is tested under the matrix of the
            other chromosomes of `G`. A fit or a search then requires candidates on one chromosome.
        threads : int, optional
            The maximum thread count. The default is all available CPUs.

        Returns
        -------
        Kinship
            A value for ``correlation``.

        Examples
        --------
        >>> G = pf.read_bed("cohort.bed")
        >>> y = np.random.default_rng(0).standard_normal(len(G))
        >>> kinship = pf.Kinship.from_genotypes(G, loco=True)
        >>> pf.screen(G, y, correlation=kinship, missing="mean").correlation.chromosomes
        ('1', '2', '3', '4')
        """
        if not hasattr(G, "_create_frame"):
            raise TypeError(
                f"G of Kinship.from_genotypes must be Genotypes; got {type(G).__name__}. Open the "
                "files with read_bed or read_pgen, or pass a relationship matrix to Kinship."
            )
        frame = G._create_frame()
        _check_row_count("G of Kinship.from_genotypes", frame.n_rows)
        variants = np.flatnonzero(frame.is_autosomal)
        with ExecutionContext(threads, frame.n_rows * len(variants)):
            products, is_polymorphic = sum_standardized_products(frame, variants)
        variants = variants[is_polymorphic]
        chromosomes = frame.chromosomes.get_variant_names()[variants]
        names = list(dict.fromkeys(chromosomes.tolist()))
        if not names:
            raise ValueError(
                "G of Kinship.from_genotypes must have a polymorphic variant on an autosome; got "
                f"none among {len(frame.is_autosomal):,} variants. Include the autosomes in G."
            )
        if loco and len(names) < 2:
            raise ParameterError(
                t"{Option('loco', True)} requires variants on at least 2 autosomes; got only "
                t"chromosome {names[0]}. Compute the kinship from the genotypes of all chromosomes."
            )
        products /= len(variants)
        kinship = cls(products)
        kinship._labels = frame.sample_ids.tolist()
        if loco:
            indices = {name: variants[chromosomes == name] for name in names}
            kinship._chromosome_variants, kinship._is_loco = ChromosomeVariants(G, indices), True
        return kinship

    def _get_lookup_labels(self, row_labels: Any) -> list[str] | None:
        """Return `row_labels` as text if they select rows of K, or None to pair by position."""
        if self._labels is None or row_labels is None:
            return None
        labels = list(map(str, row_labels))
        return None if labels == self._labels else labels

    def _get_positional_indices(self, row_count: int) -> Ints:
        """Return the index in K of each of `row_count` input rows that are paired by position."""
        indices = np.arange(len(self._matrix)) if self._row_indices is None else self._row_indices
        if row_count != len(indices):
            raise ValueError(
                f"K of Kinship must have one row per row of the data; got {len(indices):,} rows "
                f"for {row_count:,}. Select the same samples in K and in the data, or label K "
                "and the data with sample ids."
            )
        return indices

    def _copy_with_rows(self, row_indices: Ints) -> Kinship:
        kinship = copy(self)
        kinship._labels, kinship._row_indices = None, row_indices
        return kinship

    def _select_rows(self, row_labels: Any, row_count: int, rows: Ints) -> Kinship:
        """Return the model for a call on the subset `rows` of `row_count` input rows."""
        if self._get_lookup_labels(row_labels) is not None:
            return self
        return self._copy_with_rows(self._get_positional_indices(row_count)[rows])

    def _align_rows(self, row_labels: Any, row_count: int, row_set: RowSet) -> Kinship:
        """Return the model for `row_count` input rows with `row_labels` (None if unlabelled).

        Only the labels of the rows in `row_set` must be in K.
        """
        labels = self._get_lookup_labels(row_labels)
        if labels is None or self._labels is None:
            return self._copy_with_rows(self._get_positional_indices(row_count))
        row_indices = np.zeros(row_count, np.int64)
        row_indices[row_set.indices] = _find_label_indices(
            self._labels, [labels[row] for row in row_set.indices.tolist()]
        )
        return self._copy_with_rows(row_indices)

    def _exclude_chromosome(self, chromosome: str) -> Kinship:
        """Return the model under which ``loco=True`` tests the variants of `chromosome`."""
        assert self._chromosome_variants is not None
        kinship = copy(self)
        kinship._is_loco = False
        if chromosome in self._chromosome_variants.indices:
            kinship._excluded_chromosome = chromosome
        return kinship

    def _copy_with_decomposition(self, row_set: RowSet) -> Kinship:
        """Return a copy whose private cache has the decomposition on `row_set`."""
        kinship = copy(self)
        kinship._decompositions = {}
        kinship._decompose_matrix(row_set)
        return kinship

    @cached_property
    def _remaining_matrix(self) -> Floats:
        """The matrix without `_excluded_chromosome`."""
        if self._chromosome_variants is None or self._excluded_chromosome is None:
            return self._matrix
        return self._chromosome_variants.subtract_chromosome(
            self._matrix, self._excluded_chromosome
        )

    def _decompose_matrix(self, row_set: RowSet) -> Eigendecomposition:
        """Return the eigendecomposition of the whitened matrix on the rows of `row_set`."""
        indices = row_set.indices
        if self._row_indices is not None:
            indices = self._row_indices[indices]
        key = self._excluded_chromosome, indices.tobytes(), row_set.sqrt_weights.tobytes()
        if decomposition := self._decompositions.get(key):
            return decomposition
        self._decompositions.clear()
        matrix = self._remaining_matrix
        if not np.array_equal(indices, np.arange(len(matrix))):
            matrix = matrix[np.ix_(indices, indices)]
        decomposition = self._decompositions[key] = _decompose_projection(matrix, row_set)
        return decomposition


def _decompose_projection(matrix: Floats, row_set: RowSet) -> Eigendecomposition:
    """Decompose the nearest positive semidefinite matrix to `matrix`, whitened on `row_set`."""

    def decompose_whitened_matrix(K: Floats) -> Eigendecomposition:
        if row_set.is_weighted:
            K = K * row_set.sqrt_weights * row_set.sqrt_weights[:, None]
        return np.linalg.eigh(K)

    eigenvalues, eigenvectors = decompose_whitened_matrix(matrix)
    if row_set.is_weighted and eigenvalues[0] < -_ROUNDING_TOLERANCE * eigenvalues[-1]:
        # The projection must not depend on the weights, so it precedes the whitening.
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        _check_eigenvalues(eigenvalues)
        projection = eigenvectors * eigenvalues.clip(0) @ eigenvectors.T
        eigenvalues, eigenvectors = decompose_whitened_matrix(projection)
    _check_eigenvalues(eigenvalues)
    return eigenvalues.clip(0), eigenvectors


def _check_eigenvalues(eigenvalues: Floats) -> None:
    """Raise if the ascending `eigenvalues` are too negative to result from missing calls."""
    negative_sum, trace = eigenvalues.clip(max=0).sum(), eigenvalues.sum()
    if (
        -negative_sum > _MAX_NEGATIVE_TRACE_FRACTION * trace
        or -eigenvalues[0] > _MAX_NEGATIVE_EIGENVALUE_RATIO * eigenvalues[-1]
    ):
        raise ValueError(
            "K of Kinship must be positive semidefinite, within a tolerance; got eigenvalues from "
            f"{eigenvalues[0]:.3g} to {eigenvalues[-1]:.3g}. The negative eigenvalues sum to "
            f"{negative_sum:.3g}. Use Kinship.from_genotypes, or plink2 --make-rel meanimpute."
        )


def _check_row_count(parameter: str, row_count: int) -> None:
    if row_count > MAX_KINSHIP_ROWS:
        raise ValueError(
            f"{parameter} has {row_count:,} rows, and the limit is {MAX_KINSHIP_ROWS:,}. Use the "
            "leading principal components as covariates, or RandomIntercept for families."
        )


def _check_entries(K: Floats) -> None:
    """Raise unless the square matrix `K` is finite and symmetric."""
    if not np.isfinite(K).all():
        raise ValueError(
            f"K of Kinship must be finite; got {np.count_nonzero(~np.isfinite(K)):,} missing "
            "or infinite values. Impute those elements."
        )
    asymmetry = np.abs(K - K.T)
    if asymmetry.max() > 1e-5 * np.abs(K.diagonal()).max():
        i, j = np.unravel_index(asymmetry.argmax(), K.shape)
        raise ValueError(
            f"K of Kinship must be symmetric; got K[{i}, {j}] = {K[i, j]:g} and K[{j}, {i}] = "
            f"{K[j, i]:g}. If the difference is rounding error, pass (K + K.T) / 2."
        )


def _describe_mismatch(labels: list[str], other_labels: Any) -> str:
    """Return the first pair of labels that differ as text, and its index, for a message."""
    pairs = list(zip(labels, map(str, other_labels), strict=True))
    index = next(index for index, (first, second) in enumerate(pairs) if first != second)
    return f"{pairs[index][0]!r} and {pairs[index][1]!r} at index {index}"


def _find_label_indices(matrix_labels: list[str], row_labels: list[str]) -> Ints:
    """Return the index of the unique match in `matrix_labels` for each of `row_labels`."""
    label_counts = Counter(matrix_labels)
    for label in row_labels:
        if label_counts[label] != 1:
            raise ValueError(
                "The labels of K in Kinship must contain each row label of the data once; got "
                f"{label_counts[label]} occurrences of {label!r}. Label K and the data with the "
                "same unique sample ids, or pass K.to_numpy() to pair rows by position."
            )
    index_by_label = {label: index for index, label in enumerate(matrix_labels)}
    return to_index_array(index_by_label[label] for label in row_labels)
