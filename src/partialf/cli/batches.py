"""A search command with groups, windows or several responses, which calls `select_many`."""

import partialf as pf
from partialf.cli.arguments import SEARCH_DIRECTIONS
from partialf.cli.calls import CallArguments
from partialf.cli.flags import Flags
from partialf.cli.messages import print_note
from partialf.cli.writing import CommandOutput

_ATTRIBUTES_BY_TABLE = frozendict(models="table", steps="steps", coefficients="coefficients")
"""The attribute of `SelectionBatch` for each value of --table."""


def select_many_models(arguments: CallArguments, flags: Flags, output_format: str) -> CommandOutput:
    """Call `select_many`. A note counts the failed models, which have no rows in the steps."""
    if flags.plot or flags.table == "cv":
        raise ValueError(
            f"{'--plot' if flags.plot else '--table cv'} requires a single model; got --by, "
            "windows or several responses. Remove that flag, or select one model per command."
        )
    X, y, keywords, _ = arguments
    batch = pf.select_many(X, y, direction=SEARCH_DIRECTIONS[flags.command], **keywords)
    if output_format == "table" and not flags.table:
        return CommandOutput(batch)
    if failure_count := int((batch.table["status"] != "ok").sum()):
        print_note(
            f"{failure_count:,} of {len(batch):,} models could not be fitted. --table models lists "
            "the status of each model."
        )
    if output_format == "json" and not flags.table:
        document = {key: list(getattr(batch, name)) for key, name in _ATTRIBUTES_BY_TABLE.items()}
        return CommandOutput(batch, document=document)
    return CommandOutput(batch, getattr(batch, _ATTRIBUTES_BY_TABLE[flags.table or "steps"]))
