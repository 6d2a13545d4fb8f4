"""The `Table` class, and the text and HTML formatting of results."""

import re
from collections.abc import Callable, Iterator, Mapping
from html import escape
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas
lazy from tabulate import tabulate

from partialf.errors import Option, ParameterError
from partialf.extras import import_optional

POST_SELECTION_NOTE = "These p-values ignore the search that chose the terms, and are too small."

_MAX_DISPLAY_ROWS = 60
_EDGE_ROW_COUNT = 10
# Larger floats are often integers only because their precision is limited.
_MAX_UNROUNDED_INTEGER = 1e12
# Markdown does not interpret an underscore inside a word, so such an underscore is not escaped.
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"[][\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}
)


def make_read_only[Array: NDArray[Any]](array: Array) -> Array:
    """Mark `array` as read-only, and return it."""
    array.setflags(write=False)
    return array


def to_object_array(values: Any) -> NDArray[Any]:
    """Return `values` as a 1-D object array, without expanding nested sequences into axes."""
    return np.fromiter(values, object, len(values))


def format_value(value: Any, digits: int = 6) -> str:
    """Format a table value on one line, with `digits` significant digits for a float."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.{digits}g}"
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    text = str(value)
    return text if text.isprintable() else repr(text)[1:-1]


def format_pvalue(pvalue: float, log10_pvalue: float, digits: int | None = None) -> str:
    """Format a p-value, using `log10_pvalue` if it has underflowed to 0."""
    if pvalue > 0 or not np.isfinite(log10_pvalue):
        return f"{pvalue:.{digits or 4}g}"
    # Rounding can carry the mantissa to 10, which increments the exponent.
    mantissa, carry = f"{10 ** (log10_pvalue % 1):.{(digits or 3) - 1}e}".split("e")
    return f"{float(mantissa):.15g}e{log10_pvalue // 1 + int(carry):.0f}"


class Table:
    """Named columns of equal length.

    ``table["f"]`` is a read-only NumPy array. Indexing by a mask, a slice or an array of indices
    returns a Table of those rows. ``len(table)`` is the number of rows.

    Parameters
    ----------
    columns : mapping of str to array_like
        The values of each column.
    note : str, optional
        Text to print below the rows.

    Examples
    --------
    >>> table = pf.Table({"term": ["a", "b"], "f": [0.5, 12.0]})
    >>> table[table["f"] > 4]
    term      f
    ------  ---
    b        12
    """

    __slots__ = ("_columns", "note")

    def __init__(self, columns: Mapping[str, Any], note: str = "") -> None:
        self.note = note
        self._columns: dict[str, NDArray[Any]] = {}
        for name, values in columns.items():
            self._columns[name] = make_read_only(np.asarray(values).view())

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._columns, self.note)

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield each row as a dictionary of Python values."""
        for row in zip(*(values.tolist() for values in self._columns.values()), strict=True):
            yield dict(zip(self._columns, row, strict=True))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._columns:
                raise KeyError(
                    f"Unknown column {key!r}. The columns are: {', '.join(self._columns)}."
                )
            return self._columns[key]
        if isinstance(key, list) and key and isinstance(key[0], str):
            return Table({name: self[name] for name in key}, self.note)
        rows: Any = [key] if isinstance(key, int | np.integer) else key
        return Table({name: values[rows] for name, values in self._columns.items()}, self.note)

    def _select_display_columns(self, names: list[str]) -> Table:
        """Return the columns in `names` that exist, without the note.

        The logarithm of a p-value column is included if any of its values has underflowed.
        """
        columns = {name: self[name] for name in names if name in self}
        for name in ("pvalue", "calibrated_pvalue"):
            if f"log10_{name}" in self and name in columns and not self[name].all():
                columns[f"log10_{name}"] = self[f"log10_{name}"]
        return Table(columns)

    def to_pandas(self) -> Any:
        """Convert the table to pandas.

        Returns
        -------
        pandas.DataFrame
            A copy of the columns.
        """
        return pandas.DataFrame(self._columns).infer_objects()

    def to_polars(self) -> Any:
        """Convert the table to polars.

        Returns
        -------
        polars.DataFrame
            A copy of the columns. Labels of mixed types are converted to strings.
        """
        polars = import_optional("polars", "polars")
        return polars.DataFrame(
            polars.Series(name, values.tolist() if values.dtype == object else values, strict=False)
            for name, values in self._columns.items()
        )

    def to_markdown(self, digits: int | None = None) -> str:
        """Format all rows as Markdown.

        Parameters
        ----------
        digits : int, optional
            The number of significant digits. The default is 4 for p-values and R², and otherwise
            6. Integer values, such as degrees of freedom, are not rounded.

        Returns
        -------
        str
            A pipe table with special characters escaped, followed by the note.
        """
        return self._format_markup(
            "pipe", lambda text: _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", text), digits
        )

    def to_latex(self, digits: int | None = None) -> str:
        """Format all rows as LaTeX.

        Parameters
        ----------
        digits : int, optional
            The number of significant digits, as in `to_markdown`.

        Returns
        -------
        str
            A ``tabular`` environment that requires the booktabs package, followed by the note.
        """
        text = self._format_markup("latex_raw", lambda text: text.translate(_LATEX_ESCAPES), digits)
        for rule in "top", "mid", "bottom":
            text = text.replace("\n\\hline", f"\n\\{rule}rule", 1)
        return text

    def _format_markup(
        self, style: str, escape_text: Callable[[str], str], digits: int | None
    ) -> str:
        if digits is not None and (not isinstance(digits, Integral) or digits < 1):
            raise ParameterError(
                t"{Option('digits')} must be a positive integer; got {digits!r}. "
                t"Omit {Option('digits')} to use the default precision."
            )
        rows = [[escape_text(_format_row_value(name, row, digits)) for name in row] for row in self]
        text = self._format_rows(rows, list(map(escape_text, self.columns)), style)
        return f"{text}\n\n{escape_text(self.note)}".rstrip()

    def _format_rows(self, rows: list[list[str]], header: list[str], style: str) -> str:
        alignments = ["right" if v.dtype.kind in "iuf" else "left" for v in self._columns.values()]
        return tabulate(
            rows, header, style, disable_numparse=True, colalign=alignments if rows else None
        )

    def render(self, style: str = "simple", all_rows: bool = False) -> str:
        """Format the table for display.

        Parameters
        ----------
        style : {"simple", "html"}
            The output format.
        all_rows : bool
            Whether to include all rows. By default, a table of more than 60 rows is truncated to
            its first 10 and last 10.

        Returns
        -------
        str
            The formatted rows, followed by the note.
        """
        is_truncated = len(self) > _MAX_DISPLAY_ROWS and not all_rows
        displayed_table = (
            self[np.r_[:_EDGE_ROW_COUNT, -_EDGE_ROW_COUNT:0]] if is_truncated else self
        )
        rows = [[_format_row_value(name, row) for name in row] for row in displayed_table]
        if is_truncated:
            rows.insert(_EDGE_ROW_COUNT, ["..."] * len(self._columns))
        text = self._format_rows(rows, self.columns, style)
        footers = [f"[{len(self):,} rows]"] if is_truncated else []
        if self.note:
            footers.append(self.note)
        return text + "".join(
            map(_format_html_paragraph if style == "html" else "\n{}".format, footers)
        )

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return self.render("html")


def _format_html_paragraph(text: str) -> str:
    return "<p>" + escape(text).replace("\n", "<br>") + "</p>"


def _format_row_value(name: str, row: dict[str, Any], digits: int | None = None) -> str:
    """Format ``row[name]`` with `digits` significant digits, or with the column's default."""
    value = row[name]
    if name in ("pvalue", "calibrated_pvalue") and value == 0:
        return format_pvalue(0.0, row.get(f"log10_{name}", -np.inf), digits)
    if digits is None:
        return format_value(value, 4 if name.endswith(("pvalue", "fdr", "r2")) else 6)
    if not isinstance(value, float):
        return format_value(value)
    if value.is_integer() and abs(value) < _MAX_UNROUNDED_INTEGER:
        return f"{value:.0f}"
    # Rounding before formatting prints 1234.5 as 1230, and not as 1.23e+03.
    return format_value(float(f"{value:.{digits}g}"), max(digits, 6))


class Printable:
    """A result whose text and HTML representations are a sequence of paragraphs and tables."""

    def _build_sections(self) -> list[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(str(section) for section in self._build_sections())

    def _repr_html_(self) -> str:
        return "".join(
            section.render("html")
            if isinstance(section, Table)
            else _format_html_paragraph(section)
            for section in self._build_sections()
        )
