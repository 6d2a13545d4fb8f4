"""The canonical name of a chromosome, from any of the spellings that PLINK accepts."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Flags, Ints
from partialf.errors import Option, ParameterError

HUMAN_AUTOSOME_COUNT = 22
HAPLOID_CHROMOSOMES = ("Y", "MT")

_NUMBERED_CHROMOSOMES = ("X", "Y", "XY", "MT")
"""The chromosomes whose numeric codes follow the code of the last autosome, in order."""
_NAMES_BY_SPELLING = frozendict(
    {name: name for name in (*_NUMBERED_CHROMOSOMES, "PAR1", "PAR2")}
    | {"M": "MT", "0X": "X", "0Y": "Y", "0M": "MT"}
)
_RANGE_PATTERN = re.compile(r"(?:chr)?(\d+)-(?:chr)?(\d+)", re.IGNORECASE)


def _remove_prefix(name: str) -> str:
    return name[3:] if name[:3].lower() == "chr" else name


def normalize_chromosome(name: Any, autosome_count: int) -> str:
    """Return the canonical form of `name`: "X" for "23", "x" or "chrX", and "1" for "chr01".

    A nonstandard name, such as that of a scaffold, is returned unchanged.
    """
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    code = _remove_prefix(str(name)).upper()
    if not code.isdecimal():
        return _NAMES_BY_SPELLING.get(code, str(name))
    offset = int(code) - autosome_count - 1
    if 0 <= offset < len(_NUMBERED_CHROMOSOMES):
        return _NUMBERED_CHROMOSOMES[offset]
    return str(int(code))


class Chromosomes(NamedTuple):
    """The chromosome of each variant, as an index `codes` into the distinct canonical `names`."""

    codes: Ints
    names: tuple[str, ...]
    autosome_count: int

    @classmethod
    def from_fields(cls, fields: Sequence[str], autosome_count: int) -> Chromosomes:
        """Parse the chromosome field of each variant."""
        run_lengths, run_fields = [], []
        for field, run in groupby(fields):
            run_fields.append(field)
            run_lengths.append(len(list(run)))
        names_by_field = {
            field: normalize_chromosome(field, autosome_count)
            for field in dict.fromkeys(run_fields)
        }
        codes_by_name = {
            name: code for code, name in enumerate(dict.fromkeys(names_by_field.values()))
        }
        _check_numeric_codes(list(codes_by_name), autosome_count)
        codes_by_field = {field: codes_by_name[name] for field, name in names_by_field.items()}
        run_codes = np.array([codes_by_field[field] for field in run_fields], np.int64)
        return cls(run_codes.repeat(run_lengths), tuple(codes_by_name), autosome_count)

    def select_variants(self, variants: Ints) -> Chromosomes:
        """Return the chromosomes of the variants at the indices `variants`."""
        return self._replace(codes=self.codes[variants])

    def get_name(self, variant: int) -> str:
        """Return the name of the chromosome of the variant at the index `variant`."""
        return self.names[self.codes[variant]]

    def get_variant_names(self) -> NDArray[Any]:
        """Return the name of each variant's chromosome, as an object array."""
        return np.array(self.names, object)[self.codes]

    def get_lookup_key(self, name: Any) -> str:
        """Return a key that is equal for all spellings of a standard or nonstandard `name`."""
        return _remove_prefix(normalize_chromosome(name, self.autosome_count))

    def match_variants(self, *names: Any) -> Flags:
        """Return a mask of the variants on any of the chromosomes `names`, in any spelling."""
        keys = set(map(self.get_lookup_key, names))
        is_match = np.array([_remove_prefix(name) in keys for name in self.names])
        return is_match[self.codes]


def expand_chromosome_ranges(names: Sequence[Any]) -> list[Any]:
    """Return one item per chromosome in `names`, whose strings may be lists such as "1-22,X"."""
    expanded_names: list[Any] = []
    for item in names:
        for name in item.replace(",", " ").split() if isinstance(item, str) else [item]:
            match = _RANGE_PATTERN.fullmatch(str(name))
            expanded_names += range(int(match[1]), int(match[2]) + 1) if match else [name]
    return expanded_names


def _check_numeric_codes(names: list[str], autosome_count: int) -> None:
    """Raise ParameterError if a numeric code in `names` exceeds `autosome_count`."""
    max_code = max((int(name) for name in names if name.isdecimal()), default=0)
    if max_code > autosome_count:
        raise ParameterError(
            t"With {Option('autosome_count', autosome_count)}, numeric chromosome codes must be at "
            t"most {autosome_count + len(_NUMBERED_CHROMOSOMES)}, of which the last four are X, Y, "
            t"XY and MT; got {max_code}. Set {Option('autosome_count')} to the number of autosome "
            t"pairs of the species, or to {max_code} if every number is an autosome or a scaffold."
        )
