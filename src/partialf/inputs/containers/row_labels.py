"""Comparison of row labels, which are a pandas index or the sample ids of genotypes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.errors import Option, ParameterError


class SampleIds:
    """The row labels of genotypes, which equal any index with the same text.

    `read_ids` returns the family ids and the sample ids. The function is called only for a
    comparison or an iteration, so an analysis without other labelled inputs does not parse the .fam
    file.
    """

    def __init__(self, read_ids: Callable[[], tuple[NDArray[Any], NDArray[Any]]]) -> None:
        self._read_ids = read_ids

    def __iter__(self) -> Iterator[str]:
        return iter(self._read_ids()[1].tolist())

    def __getitem__(self, rows: NDArray[Any]) -> SampleIds:
        return SampleIds(partial(self._read_subset, rows))

    def _read_subset(self, rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        family_ids, sample_ids = self._read_ids()
        return family_ids[rows], sample_ids[rows]

    def equals(self, other: Any) -> bool:
        """Return whether the index `other` identifies the same samples in the same order."""
        sample_ids = list(self)
        if sample_ids != list(map(str, other)):
            return False
        if isinstance(other, SampleIds) and len(set(sample_ids)) < len(sample_ids):
            # PLINK requires a sample id to be unique only within its family.
            return np.array_equal(self._read_ids()[0], other._read_ids()[0])
        return True


def check_row_labels(indexes: Mapping[str, Any]) -> Any:
    """Raise unless all `indexes`, keyed by argument name, are equal.

    Return the first pandas index, otherwise the `SampleIds`, or None if `indexes` is empty.
    """
    genotype_names = [name for name, index in indexes.items() if isinstance(index, SampleIds)]
    pandas_names = [name for name in indexes if name not in genotype_names]
    if not indexes:
        return None
    # Sample ids are compared as text, so they are the reference in any order of the arguments.
    reference_name, *other_names = *genotype_names, *pandas_names
    for name in other_names:
        if not indexes[reference_name].equals(indexes[name]):
            raise _build_mismatch_error(indexes, reference_name, name)
    return indexes[pandas_names[0] if pandas_names else reference_name]


def _build_mismatch_error(
    indexes: Mapping[str, Any], reference_name: str, name: str
) -> ParameterError:
    reference, index = indexes[reference_name], indexes[name]
    if isinstance(index, SampleIds):
        fix = (
            f"Align the genotypes with {name}.subset(samples={reference_name}.samples), or pass "
            f"np.asarray({name}) to pair rows by position."
        )
    elif isinstance(reference, SampleIds):
        fix = (
            f"Index {name} by sample id, compute ids = {name}.index[{name}.index.astype(str)"
            f".isin({reference_name}.samples)], and pass {reference_name}.subset(samples=ids) and "
            f"{name}.loc[ids]. Or pass {name}.to_numpy() to pair rows by position."
        )
    else:
        fix = "Align them with .loc or .reindex, or call .to_numpy() to pair rows by position."
    return ParameterError(
        t"The indexes of {Option(reference_name)} and {Option(name)} must be equal; got "
        t"{_describe_difference(list(map(str, reference)), list(map(str, index)))}. {fix}"
    )


def _describe_difference(first_labels: list[str], second_labels: list[str]) -> str:
    for row, (first, second) in enumerate(zip(first_labels, second_labels, strict=False)):
        if first != second:
            return f"{first} and {second} at row index {row}"
    if len(first_labels) != len(second_labels):
        return f"{len(first_labels):,} and {len(second_labels):,} labels"
    return "labels that differ in dtype or in PLINK family id"
