"""The metadata of an API call that its result retains."""

from typing import Any, NamedTuple

from partialf.inference.correlation import Correlation
from partialf.inputs.encoding.encoder import Encoder, VariableValues
from partialf.inputs.encoding.matching import InputSchema
from partialf.sources.rows import RowSet


class CallMetadata(NamedTuple):
    """The encoding, row metadata and options required to print, extend and predict from a fit."""

    encoder: Encoder
    input_schema: InputSchema
    response: str
    threads: int | None
    input_row_count: int
    """The number of input rows, including dropped rows."""
    dropped_rows_note: str
    """A sentence with the count and causes of dropped rows, or "" if none were dropped."""
    row_set: RowSet
    row_index: Any
    """The labels of the input rows (a pandas index or sample ids), or None."""
    interaction_values: VariableValues
    """The coded training values, for type 3 tests. Empty unless an interaction has a factor."""
    correlation: Correlation | None

    @property
    def row_count_note(self) -> str:
        """A sentence with the number of training rows."""
        return self.dropped_rows_note or f"Used all {self.input_row_count:,} rows."
