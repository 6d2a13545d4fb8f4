"""The error model of a refit, from the row labels that a selection retains."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Floats
from partialf.errors import Option, ParameterError
from partialf.inference.error_model import ErrorModel
from partialf.inputs.arguments import CLUSTER_GROUPINGS, Arguments
from partialf.inputs.containers.frames import ArrayFrame, ColumnFrame
from partialf.inputs.containers.tables import NarwhalsFrame, PandasFrame
from partialf.inputs.containers.times import Times
from partialf.inputs.design import Design
from partialf.inputs.encoding.call import CallMetadata
from partialf.inputs.error_options import (
    RowStructure,
    check_correlation_options,
    resolve_error_model,
)
from partialf.inputs.factors import Labels
from partialf.inputs.row_subsets import RowSubsetFrame
from partialf.options import Options

# These limits bound the time and memory for a wide or tall table.
_MAX_COPIED_COLUMNS = 16
_MAX_RETAINED_ELEMENTS = 2**24


def _copy_unused_columns(design: Design, max_count: int) -> dict[Hashable, Any]:
    """Return up to `max_count` columns of a table X that are neither terms nor floats.

    The columns in the option `exclude` have priority.
    """
    frame, rows = design._arguments.frame, None
    if isinstance(frame, RowSubsetFrame):
        rows = frame.rows
        frame = frame.parent
    if not isinstance(frame, PandasFrame | NarwhalsFrame):
        return {}
    is_unused = np.ones(len(frame.labels), np.bool_)
    is_unused[design._origins.term_columns] = False
    positions = is_unused.nonzero()[0].tolist()
    positions.sort(key=lambda position: frame.labels[position] not in frame.excluded_labels)
    columns = {}
    for position in positions[:max_count]:
        if not str(frame._dtypes[position]).lower().startswith("float"):
            series = frame._table[frame.labels[position]]
            is_pandas = isinstance(frame, PandasFrame)
            if rows is not None:
                series = series.iloc[rows] if is_pandas else series[rows]
            columns[frame.labels[position]] = series.copy() if is_pandas else series.to_native()
    return columns


class RowLabels(NamedTuple):
    """The `times` of a call's input rows, and the `columns` that are valid as `clusters`."""

    times: Times | None = None
    columns: dict[Hashable, Any] | None = None
    na_values: Sequence[Any] | None = None
    """The missing-value codes of the call, which also apply to the `clusters` of a refit."""

    @classmethod
    def from_design(cls, design: Design) -> RowLabels:
        """Retain the clusters, unused columns and factors of `design`, up to a size limit."""
        arguments = design._arguments
        max_count = max(_MAX_RETAINED_ELEMENTS // arguments.frame.n_rows, 1)
        columns = _copy_unused_columns(design, min(max_count, _MAX_COPIED_COLUMNS))
        for variable, values in design._values.items():
            if isinstance(values, Labels) and len(columns) < max_count:
                columns[variable.name] = values
        clusters = design.options.clusters
        cluster_columns = clusters if isinstance(clusters, list | tuple) else [clusters]
        if len(cluster_columns) <= len(CLUSTER_GROUPINGS):
            for label, grouping in zip(cluster_columns, CLUSTER_GROUPINGS, strict=False):
                if isinstance(label, str):
                    columns[label] = arguments.groupings[grouping]
        return cls(arguments.times, columns, arguments.frame.na_values)

    def _resolve_column(self, column: Any) -> Any:
        """Return the values of `column` if it is a label, and otherwise `column` itself."""
        if not np.isscalar(column):
            return column
        if not self.columns or column not in self.columns:
            raise ParameterError(
                t"A label in {Option('clusters')} must name a column that the selection retains, "
                t"one of {list(self.columns or ())}; got {column!r}. Pass the values of that "
                t"column, with one per input row."
            )
        values = self.columns[column]
        return ColumnFrame(values) if isinstance(values, Labels) else values

    def build_error_model(self, call: CallMetadata, y: Floats, options: Options) -> ErrorModel:
        """Return the error model that `options` specify for the rows of `call` and response `y`."""
        check_correlation_options(options)
        clusters = options.clusters
        if isinstance(clusters, list | tuple) and len(clusters) != call.input_row_count:
            clusters = clusters if len(clusters) > 2 else list(map(self._resolve_column, clusters))
        elif clusters is not None:
            clusters = self._resolve_column(clusters)
        frame = ArrayFrame(np.empty((call.input_row_count, 0)), "X")
        frame.index = call.row_index
        cluster_options = Options(clusters=clusters, na_values=self.na_values)
        arguments = Arguments(frame, np.zeros(frame.n_rows), cluster_options)
        cluster_codes = []
        for labels in arguments.groupings.values():
            codes = labels.codes[call.row_set.indices]
            if missing_count := np.count_nonzero(codes < 0):
                raise ParameterError(
                    t"{Option('clusters')} must have a label in each fitted row; got "
                    t"{missing_count:,} missing values. Impute the labels, or search again with "
                    t"{Option('clusters')} and {Option('missing', 'drop')}."
                )
            cluster_codes.append(np.unique(codes, return_inverse=True)[1])
        rows = RowStructure(
            call.row_set, call.input_row_count, call.row_index, self.times, cluster_codes, None
        )
        return resolve_error_model(options, rows, y)
