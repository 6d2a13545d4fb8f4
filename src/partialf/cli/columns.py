"""The columns that a command requests from a file, and the matching of their names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

ID_COLUMNS = frozendict({"FID": "FID", "#FID": "FID", "IID": "IID", "#IID": "IID"})
"""Maps each uppercase spelling of a PLINK sample id column to its canonical name."""
_ID_NAME_PATTERN = re.compile(r"#?((sample|subject|individual)[-_. ]?)?id|sample", re.IGNORECASE)


def normalize_text(text: object) -> str:
    """Return `text` in Unicode form NFC, stripped, with each run of whitespace as one space."""
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def match_names(
    names: Iterable[str], columns: Sequence[str], splits_at_commas: bool = True
) -> list[str]:
    """Return `names` with the spelling that they have in `columns`, ignoring case.

    If `splits_at_commas`, a name that matches no column is split at commas. A name that then
    matches no column, or several, is returned with only its text normalized.
    """
    normalized_names = [normalize_text(name) for name in names]
    if not normalized_names:
        return []
    spellings = defaultdict(list)
    for column in columns:
        spellings[column.casefold()].append(column)
    matched_names = []
    for name in normalized_names:
        matches = spellings.get(name.casefold(), [])
        if splits_at_commas and not matches and "," in name:
            matched_names += match_names(name.split(","), columns)
        else:
            matched_names.append(matches[0] if len(matches) == 1 else name)
    return matched_names


def is_id_name(name: str) -> bool:
    """Return whether `name` is a conventional name for a column of sample ids."""
    return name.upper() in ID_COLUMNS or bool(_ID_NAME_PATTERN.fullmatch(name))


def match_name(name: str, columns: Sequence[str]) -> str:
    """Apply `match_names` to the value of a flag that takes a single name."""
    return ",".join(match_names([name], columns))


def require_columns(table: Any, names: Iterable[str], flag: str) -> None:
    """Raise ValueError if one of `names`, which are the values of `flag`, is not in `table`."""
    for name in names:
        if name not in table:
            raise ValueError(
                f"{flag} must name a column, but the file has no column {name!r}. Its first "
                f"columns are {table.columns[:6].tolist()}. Pass one of its column names."
            )


@dataclass(frozen=True, kw_only=True)
class ColumnRequest:
    """The role of each column that a command names, which determines how it is parsed.

    Attributes
    ----------
    header_names
        Names that identify the header row, which must contain at least one of them.
    requires_header_name
        Whether a file without any of `header_names` is an error. Otherwise, its header is its
        first complete row.
    terms
        Formula terms and covariates.
    groups
        Columns of group labels. A column that is not also in `terms` is read as a factor.
    factors
        The values of ``--factor``.
    text
        Columns whose text is not converted to numbers.
    numeric
        Columns whose value labels are not applied.
    verbatim
        Columns that are copied to the output, without normalization or missing-value codes.
    excluded
        Columns that are not parsed or validated.
    other_names
        Named columns with no other role, such as weights.
    leading_names
        Names that replace the first names of the header. These columns are read as text.
    reads_all_as_text
        Whether every column is in `text`.
    ignores_unnamed
        Whether a column without a role is treated as `excluded`.
    defaults_to_all_columns
        Whether `ignores_unnamed` applies only if the file has one of `terms`.
    has_sample_ids
        Whether the file is joined to another on its sample ids.
    is_prediction
        Whether every row needs an output, even if all of its values are missing.
    """

    header_names: Sequence[str] = ()
    requires_header_name: bool = True
    terms: Sequence[str] = ()
    groups: Sequence[str] = ()
    factors: Sequence[str] = ()
    text: Sequence[str] = ()
    numeric: Sequence[str] = ()
    verbatim: Sequence[str] = ()
    excluded: Sequence[str] = ()
    other_names: Sequence[str] = ()
    leading_names: Sequence[str] = ()
    reads_all_as_text: bool = False
    ignores_unnamed: bool = False
    defaults_to_all_columns: bool = False
    has_sample_ids: bool = False
    is_prediction: bool = False

    @property
    def _names_by_role(self) -> dict[str, Sequence[str]]:
        attributes = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {role: names for role, names in attributes.items() if not isinstance(names, bool)}

    @cached_property
    def id_columns(self) -> frozenset[str]:
        """The names of the sample id columns, if the file has them."""
        return frozenset(ID_COLUMNS if self.has_sample_ids else ())

    @cached_property
    def named_columns(self) -> frozenset[str]:
        """The names of all columns that have a role."""
        return self.id_columns.union(*self._names_by_role.values())

    @cached_property
    def factor_columns(self) -> frozenset[str]:
        """The columns to convert to factors. Group labels such as 1.1 and 1.10 are distinct."""
        return frozenset(self.factors) | (frozenset(self.groups) - frozenset(self.terms))

    @cached_property
    def label_columns(self) -> frozenset[str]:
        """The columns whose values are labels, which must not be converted to floating point."""
        return self.factor_columns | self.id_columns | {*self.text, *self.leading_names}

    def is_ignored(self, name: str) -> bool:
        """Return whether the values of column `name` are unused."""
        return name in self.excluded or (self.ignores_unnamed and name not in self.named_columns)

    def normalize_header(self, header: Iterable[object]) -> list[str]:
        """Return the normalized column names in `header`. Raise ValueError on a duplicate."""
        columns = [normalize_text(name) for name in header]
        columns[: len(self.leading_names)] = self.leading_names[: len(columns)]
        if self.has_sample_ids:
            columns = self._rename_id_columns(columns)
        for name, count in Counter(filter(None, columns)).items():
            if count > 1:
                raise ValueError(
                    f"Column names must be unique; got {count} columns named {name!r}. Rename the "
                    "duplicates in the header of the file."
                )
        return columns

    def _rename_id_columns(self, columns: list[str]) -> list[str]:
        """Return `columns` with the names FID and IID for the sample id columns.

        In a file without IID, a single column with a name such as "sample_id" and no role is IID.
        """
        columns = [ID_COLUMNS.get(name.upper(), name) for name in columns]
        id_names = list(filter(_ID_NAME_PATTERN.fullmatch, columns))
        if "IID" in columns or len(id_names) != 1:
            return columns
        if id_names[0] not in match_names(self.named_columns, id_names):
            columns[columns.index(id_names[0])] = "IID"
        return columns

    def resolve_names(self, columns: Sequence[str]) -> ColumnRequest:
        """Return a copy in which every name has its spelling in `columns`."""
        names_by_role: dict[str, Any] = {
            role: match_names(names, columns) for role, names in self._names_by_role.items()
        }
        if self.reads_all_as_text:
            names_by_role["text"] = columns
        if self.defaults_to_all_columns and set(names_by_role["terms"]).isdisjoint(columns):
            return replace(self, **names_by_role, ignores_unnamed=False)
        return replace(self, **names_by_role)


class ParsedTable(NamedTuple):
    """The result of a format's reader.

    `table` is a DataFrame indexed by one-based row number in the file, for error messages.
    `row_labels` is a Series with the same numbering, or None if the file has no row labels.
    `request` has the names as the header spells them.
    """

    table: Any
    row_labels: Any
    request: ColumnRequest
