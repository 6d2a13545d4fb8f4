"""Conversion of windows from base-pair ranges to ranges of variant indices."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.detection import create_frame
from partialf.inputs.factors import Labels
from partialf.inputs.plink.chromosomes import Chromosomes

_COLUMN_NAMES = ("response", "chrom", "start", "stop")


def _list_column_names(table: Any) -> list[Hashable]:
    """Return the column names of a mapping or a table, and an empty list for an array."""
    if isinstance(table, dict):
        return list(table)
    return list(getattr(table, "column_names", getattr(table, "columns", ())))


def is_base_pair_table(windows: Any) -> bool:
    """Return whether `windows` is a table of base-pair ranges, which has a column `chrom`."""
    return "chrom" in _list_column_names(windows)


def convert_base_pair_windows(
    table: Any,
    responses: Sequence[Hashable],
    chromosomes: Chromosomes,
    positions: Ints,
    option_name: str = "windows",
) -> Ints:
    """Return the range [start, stop) of variant indices of each response, as (responses, 2).

    `table` has the columns `response`, `chrom`, `start` and `stop`, with inclusive base-pair
    ranges. `chromosomes` and `positions` describe the variants. Errors refer to `option_name`.
    """
    option = Option(option_name)
    names, starts, stops = _read_windows(table, responses, option)
    keys = [chromosomes.get_lookup_key(name) for name in names]
    ranges = np.zeros((len(responses), 2), np.int64)
    for key in dict.fromkeys(keys):
        variants = np.flatnonzero(chromosomes.match_variants(key))
        if not len(variants):
            continue
        sorted_positions = positions[variants]
        if np.ptp(variants) >= len(variants) or (np.diff(sorted_positions) < 0).any():
            raise ParameterError(
                t"{option} in base pairs requires the variants of each chromosome to be "
                t"consecutive and sorted by position; got chromosome {key}, which is not sorted. "
                t"Run plink2 --sort-vars."
            )
        is_on_chromosome = np.array(keys) == key
        first_indices = sorted_positions.searchsorted(starts[is_on_chromosome])
        stop_indices = sorted_positions.searchsorted(stops[is_on_chromosome], "right")
        ranges[is_on_chromosome] = variants[0] + np.column_stack((first_indices, stop_indices))
    return ranges


def _read_windows(
    table: Any, responses: Sequence[Hashable], option: Option
) -> tuple[list[Any], Floats, Floats]:
    """Return the chromosome, the start and the stop of the window of each of `responses`."""
    column_names = _list_column_names(table)
    if absent_names := [name for name in _COLUMN_NAMES if name not in column_names]:
        raise ParameterError(
            t"{option} in base pairs must have the columns {', '.join(_COLUMN_NAMES)}; got no "
            t"column {absent_names[0]!r}. Add that column."
        )
    frame = create_frame({name: np.asarray(table[name]) for name in _COLUMN_NAMES}, option.name)
    labels, names = (frame.read_factor(position).to_objects() for position in (0, 1))
    starts, stops = frame.read_column(2), frame.read_column(3)
    for name, values in ("start", starts), ("stop", stops):
        if isinstance(values, Labels):
            raise ParameterError(
                t"{option} must have base-pair positions in column {name!r}; got the text "
                t"{values.levels[:3]}. Convert it to numbers."
            )
    bounds = np.array([starts, stops], np.float64)
    is_complete = ~np.isnan(bounds).any(axis=0) & (frame.read_factor(1).codes >= 0)
    rows_by_label = defaultdict(list)
    for row in np.flatnonzero(is_complete).tolist():
        rows_by_label[str(labels[row])].append(row)
    for response in responses:
        if (row_count := len(rows_by_label[str(response)])) != 1:
            raise ParameterError(
                t"{option} must have one complete row for response {response!r}; got {row_count}. "
                t"List that response once, with a value in every column."
            )
    rows = [rows_by_label[str(response)][0] for response in responses]
    starts, stops = bounds[:, rows]
    if (is_reversed := starts > stops).any():
        index = int(is_reversed.argmax())
        raise ParameterError(
            t"{option} must have start ≤ stop; got {starts[index]:.0f} and {stops[index]:.0f} for "
            t"response {responses[index]!r}. Swap the two positions."
        )
    return names[rows].tolist(), starts, stops
