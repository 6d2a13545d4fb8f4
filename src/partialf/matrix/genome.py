"""The chromosomes of the candidate terms and the sex of the rows, without labels."""

from typing import NamedTuple

from partialf.arrays import Flags, Ints

UNKNOWN_SEX = 0
MALE = 1
FEMALE = 2

NO_CHROMOSOME = -1


class Genome(NamedTuple):
    """The genetic metadata of a problem. Per-term arrays are in candidate order."""

    chromosome_names: tuple[str, ...]
    """The canonical names, such as "1", "X" and "MT"."""
    chromosomes: Ints
    """Each candidate's index in `chromosome_names`.

    It is `NO_CHROMOSOME` for a term without variants, or with variants of several chromosomes.
    """
    is_x: Flags
    """Whether each candidate has a variant on chromosome X."""
    is_y: Flags
    """Whether each candidate has a variant on chromosome Y."""
    sex: Ints
    """`MALE`, `FEMALE` or `UNKNOWN_SEX` for each input row. Index it with `RowSet.indices`.

    Every element is `UNKNOWN_SEX` if no candidate is on X or Y.
    """


def has_both_sexes(sex: Ints) -> bool:
    """Return whether the codes `sex` include both `MALE` and `FEMALE`."""
    return bool((sex == MALE).any() and (sex == FEMALE).any())
