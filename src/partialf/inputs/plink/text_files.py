"""The sample files (.fam, .psam) and variant files (.bim, .pvar) of PLINK filesets."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
lazy from compression import zstd

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.inputs.plink.field_index import FieldIndex
from partialf.matrix.genome import FEMALE, MALE, UNKNOWN_SEX

_FAM_FIELDS = ("FID", "IID", "PAT", "MAT", "SEX", "PHENO1")
_NON_PHENOTYPE_FIELDS = frozenset({"FID", "IID", "SID", "PAT", "MAT", "SEX"})
_BIM_FIELDS = ("CHROM", "ID", "CM", "POS", "ALT", "REF")
_BIM_FIELDS_WITHOUT_CM = ("CHROM", "ID", "POS", "ALT", "REF")
_SEX_CODES = frozendict({"1": MALE, "M": MALE, "m": MALE, "2": FEMALE, "F": FEMALE, "f": FEMALE})
_MISSING_PHENOTYPE = -9
_BLANK_LINES_PATTERN = re.compile(rb"\n\s*\n")
_COMMENTS_PATTERN = re.compile(rb"(?:#.*\n?)+")


def _describe_line(line: bytes) -> str:
    """Return the field count and the first 80 characters of `line`, for an error message."""
    text = line.decode()
    return f"{len(text.split())} in {text[:80]!r}"


def _remove_blank_lines(content: bytes) -> bytes:
    """Return `content`, whose last byte must not be whitespace, without its blank lines."""
    codes = np.frombuffer(content, np.uint8)
    # This test is several times faster than the regular expression, which few files need.
    has_leading_space = ((codes[:-1] == ord("\n")) & (codes[1:] <= ord(" "))).any()
    return _BLANK_LINES_PATTERN.sub(b"\n", content) if has_leading_space else content


class _TextFile(ABC):
    """A file with one line of whitespace-separated fields per record, split on first use.

    Leading lines that start with "#" are comments. If the last comment line starts with one of
    `header_prefixes`, it is the header with the field names.
    """

    def __init__(self, path: Path, header_prefixes: tuple[bytes, ...]) -> None:
        self.path = path
        content = path.read_bytes()
        if path.suffix == ".zst":
            content = zstd.decompress(content)
        content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n").strip()
        content = _remove_blank_lines(content)
        comments = _COMMENTS_PATTERN.match(content)
        self._comments = comments[0].splitlines() if comments else []
        self._content = content[comments.end() :] if comments else content
        self.count = self._content.count(b"\n") + bool(self._content)
        self._header: list[str] = []
        if self._comments and self._comments[-1].startswith(header_prefixes):
            self._header = self._split_fields(self._comments[-1][1:])

    @property
    def _first_line(self) -> bytes:
        return self._content.partition(b"\n")[0]

    def _split_fields(self, content: bytes) -> list[str]:
        return self._index_fields(content).read_strings(slice(None))

    def _index_fields(self, content: bytes) -> FieldIndex:
        try:
            return FieldIndex(content)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{self.path} must be UTF-8 text; got {error.reason}. Convert it to UTF-8."
            ) from error

    @abstractmethod
    def _get_default_field_names(self, field_count: int) -> Sequence[str]:
        """Return the names of the leading fields of a file without a header."""

    def _build_field_count_error(self, constraint: str) -> ValueError:
        return ValueError(
            f"Each line of {self.path} must have {constraint} fields; got "
            f"{_describe_line(self._first_line)}. Correct that line."
        )

    @cached_property
    def _field_count(self) -> int:
        if not self.count:
            raise ValueError(f"{self.path} must have at least one record; got 0. Restore the file.")
        return len(self._split_fields(self._first_line))

    @cached_property
    def _field_names(self) -> Sequence[str]:
        if not self._header:
            return self._get_default_field_names(self._field_count)
        if self._field_count < len(self._header):
            raise self._build_field_count_error(f"the header's {len(self._header)}")
        return self._header

    @cached_property
    def _fields(self) -> FieldIndex:
        """The fields of all lines in row-major order."""
        fields = self._index_fields(self._content)
        if fields.count != self._field_count * self.count:
            lines = self._content.splitlines()
            line = next(line for line in lines if len(line.decode().split()) != self._field_count)
            raise ValueError(
                f"Each line of {self.path} must have the same number of fields; got "
                f"{_describe_line(self._first_line)} and {_describe_line(line)}. Correct the "
                "invalid line."
            )
        return fields

    def _get_field_slice(self, name: str) -> slice:
        """Return the indices in `_fields` of the field `name` of every line."""
        return slice(self._field_names.index(name), None, self._field_count)

    def read_field(self, name: str, default: str | None = None) -> list[str]:
        """Return the field `name` of every line, or `default` if the file lacks that field."""
        if name in self._field_names:
            return self._fields.read_strings(self._get_field_slice(name))
        if default is None:
            raise ValueError(
                f"The header of {self.path} must name the field {name}; got "
                f"{list(self._field_names)}. Add that field."
            )
        return [default] * self.count

    def _read_objects(self, name: str, default: str | None = None) -> NDArray[Any]:
        """Return `read_field` as an object array."""
        return np.fromiter(self.read_field(name, default), object, self.count)

    def _read_numbers(self, name: str, default: str | None = None) -> Floats:
        """Return `read_field` as float64."""
        if name in self._field_names:
            values = self._fields.parse_digits(self._get_field_slice(name))
            if values is not None:
                return values
        return self._parse_numbers(self.read_field(name, default), name)

    def _parse_numbers(self, fields: list[str], name: str) -> Floats:
        """Convert `fields`, which are the values of the field `name`, to float64."""
        try:
            return np.array(fields, np.float64)
        except ValueError as error:
            raise ValueError(
                f"Field {self._field_names.index(name) + 1} of {self.path} must contain numbers; "
                f"got non-numeric text ({error}). Correct that value."
            ) from error


class SampleFile(_TextFile):
    """A .psam file, or a .fam file, of which the fields after the sixth are ignored."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, (b"#FID", b"#IID"))

    def _get_default_field_names(self, field_count: int) -> Sequence[str]:
        if field_count < len(_FAM_FIELDS):
            raise self._build_field_count_error(f"at least {len(_FAM_FIELDS)}")
        return _FAM_FIELDS

    @cached_property
    def family_ids(self) -> NDArray[Any]:
        """The family id of each sample, which is "0" if the file omits it."""
        return self._read_objects("FID", "0")

    @cached_property
    def ids(self) -> NDArray[Any]:
        return self._read_objects("IID")

    @cached_property
    def sex(self) -> Ints:
        """`MALE`, `FEMALE` or `UNKNOWN_SEX` for each sample."""
        name = next((name for name in self._field_names if name.upper() == "SEX"), "SEX")
        fields = self.read_field(name, "0")
        return np.array([_SEX_CODES.get(field, UNKNOWN_SEX) for field in fields], np.int64)

    @cached_property
    def phenotype(self) -> Floats:
        """The first phenotype, with NaN for PLINK's missing-value codes."""
        names = [name for name in self._field_names if name.upper() not in _NON_PHENOTYPE_FIELDS]
        if not names:
            return np.full(self.count, np.nan)
        fields = ["nan" if field.upper() == "NA" else field for field in self.read_field(names[0])]
        values = self._parse_numbers(fields, names[0])
        values[values == _MISSING_PHENOTYPE] = np.nan
        is_case_control = np.isin(values[~np.isnan(values)], (0, 1, 2)).all()
        if is_case_control:
            values[values == 0] = np.nan
        return values


class VariantFile(_TextFile):
    """A .pvar file, or a .bim file, of which the third field (centimorgans) is optional."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, (b"#CHROM",))

    def _get_default_field_names(self, field_count: int) -> Sequence[str]:
        if field_count not in (len(_BIM_FIELDS_WITHOUT_CM), len(_BIM_FIELDS)):
            raise self._build_field_count_error("5 or 6")
        return _BIM_FIELDS if field_count == len(_BIM_FIELDS) else _BIM_FIELDS_WITHOUT_CM

    @property
    def autosome_count(self) -> int | None:
        """The number of autosome pairs that a ``##chrSet`` line declares, or None."""
        for line in self._comments:
            if line.startswith(b"##chrSet="):
                if match := re.search(rb"autosomePairCt=(\d+)", line):
                    return int(match[1])
                raise ValueError(
                    f"The ##chrSet line of {self.path} must describe a diploid species; got "
                    f"{line.decode()!r}. Remove that line to code the calls as 0 and 2."
                )
        return None

    @cached_property
    def ids(self) -> NDArray[Any]:
        return self._read_objects("ID")

    @cached_property
    def centimorgans(self) -> Floats:
        """The genetic positions, which are 0 if the file omits them."""
        return self._read_numbers("CM", "0")

    @cached_property
    def positions(self) -> Ints:
        """The base-pair positions. A negative position marks an excluded variant."""
        values = self._read_numbers("POS")
        is_integer = (np.floor(values) == values) & (np.abs(values) < 2.0**63)
        if not is_integer.all():
            variant = is_integer.argmin()
            raise ValueError(
                f"The base-pair positions in {self.path} must be integers; got "
                f"{values[variant]} for variant {self.ids[variant]!r}. Use 0 for an unknown "
                "position, or a negative position to exclude the variant."
            )
        return values.astype(np.int64)

    @cached_property
    def alleles(self) -> NDArray[Any]:
        """The counted allele and the other allele, of shape (variants, 2)."""
        return np.column_stack((self._read_objects("ALT"), self._read_objects("REF")))
