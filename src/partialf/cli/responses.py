"""The responses of a command, selected by windows or by ``--cis-results`` instead of by name."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from partialf.cli.columns import ColumnRequest
from partialf.cli.flags import Flags, ReadOptions
from partialf.cli.messages import print_note
from partialf.cli.reading import attribute_errors, read_table

_DEFAULT_MAX_FDR = 0.05
_RESULT_COLUMNS = ("response", "fdr")


def select_responses_with_windows(windows: Any, columns: list[str]) -> list[str]:
    """Return the `columns` that have a complete row in `windows`, and count the omissions."""
    labels = windows.dropna()["response"].unique().tolist()
    label_set = set(labels)
    responses = [name for name in columns if name in label_set]
    if not responses:
        raise ValueError(
            f"Without --response, a window must name a response; got windows for {labels[:3]} "
            f"and the columns {columns[:6]}. Use the same names in both files, and pass "
            "--transpose if the responses are in rows."
        )
    if len(responses) < max(len(windows), len(columns)):
        print_note(
            f"Using {len(responses):,} responses. Omitted {len(columns) - len(responses):,} "
            f"columns without a window, and {len(windows) - len(responses):,} windows that are "
            "incomplete or have no response."
        )
    return responses


def select_significant_responses(responses: Sequence[str], flags: Flags) -> list[str]:
    """Return the `responses` whose `fdr` in ``--cis-results`` is at most ``--max-fdr``."""
    path = str(flags.cis_results)
    request = ColumnRequest(header_names=_RESULT_COLUMNS, text=["response"], ignores_unnamed=True)
    with attribute_errors(f"--cis-results {path}"):
        table = read_table(path, request, ReadOptions())
    if not set(_RESULT_COLUMNS).issubset(table.columns):
        raise ValueError(
            f"--cis-results {path} must have the columns response and fdr; got "
            f"{table.columns[:6].tolist()}. Pass the CSV or TSV output of screen-windows."
        )
    max_fdr = flags.max_fdr or _DEFAULT_MAX_FDR
    labels = set(table["response"][pd.to_numeric(table["fdr"]) <= max_fdr].astype(str))
    significant_responses = [name for name in responses if name in labels]
    if not significant_responses:
        raise ValueError(
            f"--cis-results {path} must have a response with fdr <= {max_fdr}; got none among the "
            f"{len(responses):,} responses. Raise --max-fdr, or check that the response column "
            f"of {path} has the names of the responses."
        )
    print_note(
        f"Using the {len(significant_responses):,} of {len(responses):,} responses with fdr <= "
        f"{max_fdr} in {path}."
    )
    return significant_responses
