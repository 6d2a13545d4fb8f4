"""The window of variants of each response, from a table of positions or a phenotype BED file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partialf.arrays import Ints
from partialf.cli.columns import ColumnRequest, match_names
from partialf.cli.fields import NUMERIC_MISSING_PATTERN, detect_decimal_mark, parse_number
from partialf.cli.flags import Flags, ReadOptions
from partialf.cli.matrices import read_matrix
from partialf.cli.messages import print_note
from partialf.cli.reading import attribute_errors, read_table
from partialf.inputs.plink.chromosomes import HUMAN_AUTOSOME_COUNT, Chromosomes
from partialf.inputs.plink.windows import convert_base_pair_windows

_WINDOW_COLUMNS = ("response", "chrom", "start", "stop")
_VARIANT_COLUMNS = ("id", "chrom", "pos")
_MATRIX_EQTL_CHROMOSOME = "chr"
_DEFAULT_BED_WINDOW_SIZE = 1_000_000


def read_phenotype_bed(flags: Flags) -> tuple[Any, Any]:
    """Return the DataFrame (samples, responses) of ``--phenotype-bed``, and its windows.

    As in tensorQTL, a window spans the interval of its row and ``--window-size`` on each side.
    """
    path = str(flags.phenotype_bed)
    values, annotations = read_matrix(path, flags.read_options, _WINDOW_COLUMNS[1:])
    windows = annotations.reset_index(names="response").astype(str)
    windows = _parse_positions(windows, ["start", "stop"], f"--phenotype-bed {path}")
    windows["start"] += 1  # A BED interval is zero-based and half-open.
    window_size = _DEFAULT_BED_WINDOW_SIZE if flags.window_size is None else flags.window_size
    return values, _extend_windows(windows, window_size)


def read_windows(flags: Flags) -> Any:
    """Return the table in the file of ``--windows`` or ``--exclude-windows``, or None."""
    path = flags.windows or flags.exclude_windows
    if not path:
        return None
    source = f"{'--windows' if flags.windows else '--exclude-windows'} {path}"
    table = _read_position_table(path, _WINDOW_COLUMNS, "geneid", source)
    windows = _parse_positions(table, ["start", "stop"], source)
    if (is_reversed := windows["start"] > windows["stop"]).any():
        response, _, start, stop = windows[is_reversed].iloc[0]
        raise ValueError(
            f"{source} must have start <= stop; got {start:.0f} and {stop:.0f} for response "
            f"{response!r}. Swap the two positions."
        )
    return _extend_windows(windows, flags.window_size or 0)


def _extend_windows(windows: Any, window_size: int) -> Any:
    return windows.assign(start=windows["start"] - window_size, stop=windows["stop"] + window_size)


def _read_position_table(
    path: str, names: Sequence[str], matrix_eqtl_name: str, source: str
) -> Any:
    """Return the columns `names` of the file at `path` as text.

    MatrixEQTL identifies columns by their order. A header marks that layout if it starts with
    `matrix_eqtl_name`, or has `len(names)` columns of which the second is "chr". `source`
    identifies the file in error messages.
    """
    header_names = [*names, matrix_eqtl_name, _MATRIX_EQTL_CHROMOSOME]
    request = ColumnRequest(header_names=header_names, reads_all_as_text=True)
    with attribute_errors(source):
        table = read_table(path, request, ReadOptions())
    columns = table.columns.tolist()
    has_id_marker = len(columns) >= len(names) and columns[0].lower() == matrix_eqtl_name
    has_chr_marker = len(columns) == len(names) and columns[1].lower() == _MATRIX_EQTL_CHROMOSOME
    if has_id_marker or has_chr_marker:
        matched_names = columns[: len(names)]
    else:
        matched_names = match_names(names, columns)
    for name in matched_names:
        if name not in table:
            raise ValueError(
                f"{source} must have the columns {', '.join(names)}; got no column {name!r}. Add "
                "it to the header."
            )
    return table[matched_names].set_axis(names, axis=1).astype(str)


def _parse_positions(table: Any, names: list[str], source: str) -> Any:
    """Convert the text columns `names` of `table` to float64 in place, and return `table`."""
    # With the delimiter ";", 1.000 and 1,000 are both ambiguous unless another field determines the
    # decimal mark.
    decimal = detect_decimal_mark(table[names].stack().dropna(), ";", None)
    for name in names:
        positions = {}
        for row_index, field in table[name].dropna().items():
            positions[field] = parse_number(field, decimal)
            if positions[field] is None and not NUMERIC_MISSING_PATTERN.fullmatch(field):
                key = table.columns[0]
                raise ValueError(
                    f"{source} must have base-pair positions in column {name!r}; got {field!r} "
                    f"for {key} {table[key][row_index]!r}. Replace it with an integer without "
                    "separators."
                )
        table[name] = table[name].map(positions).astype(float)
    return table


def locate_windows(flags: Flags, genotypes: Any, windows: Any) -> tuple[Any, Ints]:
    """Return `genotypes` in position order, and the range [start, stop) of each response's columns.

    A note counts the empty ranges, which can indicate different chromosome names.
    """
    if flags.variant_positions:
        genotypes, chromosomes, positions = _sort_text_genotypes(flags, genotypes)
    else:
        frame = genotypes._create_frame()
        chromosomes, positions = frame.chromosomes, frame.positions
    option_name = "exclude_windows" if flags.exclude_windows else "windows"
    ranges = convert_base_pair_windows(windows, flags.response, chromosomes, positions, option_name)
    if empty_count := np.count_nonzero(ranges[:, 0] == ranges[:, 1]):
        names = list(dict.fromkeys(chromosomes.get_variant_names().tolist()))
        print_note(
            f"{empty_count:,} of {len(ranges):,} windows contain no variant. The genotypes have "
            f"the chromosomes {names[:30]}."
        )
    return genotypes, ranges


def _sort_text_genotypes(flags: Flags, genotypes: Any) -> tuple[Any, Chromosomes, Ints]:
    """Return the DataFrame `genotypes` in position order, with its chromosomes and positions."""
    path = str(flags.variant_positions)
    source = f"--variant-positions {path}"
    table = _read_position_table(path, _VARIANT_COLUMNS, "snpid", source)
    table = _parse_positions(table, ["pos"], source).dropna()
    row_counts = table["id"].value_counts().reindex(genotypes.columns, fill_value=0)
    if (is_invalid := row_counts != 1).any():
        variant_id = is_invalid.idxmax()
        raise ValueError(
            f"{source} must have one complete row for each variant; got {row_counts[variant_id]} "
            f"for {variant_id!r}. List that variant once, or remove it from --genotype-file."
        )
    table = table.set_index("id").loc[genotypes.columns]
    autosome_count = flags.autosome_count or HUMAN_AUTOSOME_COUNT
    chromosomes = Chromosomes.from_fields(table["chrom"].tolist(), autosome_count)
    positions = table["pos"].to_numpy(np.int64)
    order = np.lexsort((positions, chromosomes.codes))
    return genotypes.iloc[:, order], chromosomes.select_variants(order), positions[order]
