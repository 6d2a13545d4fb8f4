"""Resolution of a call's arguments into column labels and separate, aligned inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.detection import (
    create_additional_frame,
    create_frame,
    find_stored_index,
)
from partialf.inputs.containers.frames import ArrayFrame, Frame, check_aligned, parse_na_values
from partialf.inputs.containers.times import (
    Times,
    read_column_dates,
    read_column_times,
    read_index_times,
)
from partialf.inputs.factors import Labels
from partialf.inputs.labels import Names, find_label, find_labels, is_boolean
from partialf.inputs.missing import InputDescription
from partialf.inputs.responses import RESPONSE, Responses, require_numeric_column
from partialf.options import Options
from partialf.sources.base import get_epsilon_array

CLUSTER_GROUPINGS = ("clusters", "clusters[1]")
"""The keys of `Arguments.groupings` for the first and second dimension of `clusters`."""


def _is_label(value: Any) -> bool:
    return isinstance(value, (str, int, np.integer))


class Arguments:
    """The main `frame` and the other inputs, each a column of that frame or separate data.

    Attributes
    ----------
    formula
        The formula, or None. With a formula, `responses` is not set.
    precision_weights, frequencies
        One value per input row, or None.
    groupings
        The row labels of each of `CLUSTER_GROUPINGS` and of "RandomIntercept", if present.
    covariate_names
        The covariates and the exposure that were passed as labels.
    additional_frames
        The covariates, absorbed factors and exposure that were passed as data, in that order.
    absorbed_positions, absorbed_frames
        The factors to absorb: their positions in `frame`, and their frames in `additional_frames`.
    times, time_position
        The time of each input row, or None, and its position if it is a column of `frame`.
    index
        The row labels that all labelled inputs share, or None.
    """

    response_indices: list[int] | None = None
    """In a batch of models, the indices of the responses to encode. Otherwise None."""

    def __init__(self, X: Any, y: Any, options: Options) -> None:
        self.formula = X if isinstance(X, str) else None
        self.frame = (
            create_frame(X, "X") if self.formula is None else _wrap_formula_data(y, options)
        )
        if self.formula is None and options.data is not None:
            raise ParameterError(
                t"{Option('data')} requires a formula as X; got {type(X).__name__}. Without a "
                t'formula, pass (table, "response").'
            )
        self.frame.na_values = parse_na_values(options.na_values)
        self._frames = {"X": self.frame}
        labels = self.frame.labels
        # The positions of the columns that have a role other than candidate.
        self._reserved_positions = find_stored_index(labels)
        if self.formula is None:
            self.responses = self._read_responses(y)
        self.precision_weights = self._read_weights("weights", options.weights)
        self.frequencies = self._read_weights("frequencies", options.frequencies)
        self.covariate_names: list[Any] = []
        self.additional_frames: list[Frame] = []
        if options.covariates is not None:
            self.covariate_names = self._split_labels_and_data("covariates", options.covariates)
        self.absorbed_positions: list[int] = []
        covariate_frame_count = len(self.additional_frames)
        absorbed_labels = []
        if options.absorb is not None:
            absorbed_labels = self._split_labels_and_data("absorb", options.absorb)
        self.absorbed_frames = self.additional_frames[covariate_frame_count:]
        if options.interact is not None:
            self._add_exposure(options.interact)
        self._reserve_absorbed_columns(absorbed_labels)
        self.groupings = self._read_groupings(options)
        excluded_positions = []
        if options.exclude is not None:
            excluded_positions = find_labels(labels, options.exclude, "column in exclude").tolist()
            self.frame.excluded_labels = {labels[position] for position in excluded_positions}
            self._reserved_positions += excluded_positions
        self.times: Times | None = None
        self.time_position: int | None = None
        if options.time is not None:
            frame, position = self._locate_row_labels("time", options.time)
            self.times = read_column_times(frame, position)
            self.time_position = position if frame is self.frame else None
        self.index = check_aligned(self._frames)
        if options.time is None:
            self._detect_times([*find_stored_index(labels), *excluded_positions])

    def _detect_times(self, positions: list[int]) -> None:
        """Read the times from the index, or else from the first date column among `positions`.

        A column with missing dates is skipped, because an excluded column must not remove rows.
        """
        self.times = read_index_times(self.index)
        if self.times is not None:
            return
        for position in positions:
            times = read_column_dates(self.frame, position)
            if times is not None and not times.is_missing.any():
                self.times = times
                self.time_position = position
                return

    def _reserve_absorbed_columns(self, absorbed_labels: list[Any]) -> None:
        positions = find_labels(self.frame.labels, absorbed_labels, "column in absorb").tolist()
        for position in positions:
            if (label := self.frame.labels[position]) in self.covariate_names:
                raise ParameterError(
                    t"Column {label!r} is in {Option('absorb')}, so it cannot also be in "
                    t"{Option('covariates')} or {Option('interact')}. Remove the column from one "
                    t"of these options, or absorb a copy of the column."
                )
        self.absorbed_positions = positions
        self._reserved_positions += positions

    def _reserve_column(self, label: Any, description: str) -> int:
        """Remove the column `label` from the candidates, and return its position."""
        position = find_label(self.frame.labels, label, description)
        self._reserved_positions.append(position)
        return position

    def _register_frame(self, data: Any, name: str) -> Frame:
        """Return the frame of the separate input `name`, and include it in the alignment check."""
        self._frames[name] = create_additional_frame(data, name, self.frame.na_values)
        return self._frames[name]

    def _read_responses(self, y: Any) -> Responses:
        if y is None:
            raise ValueError(
                'y is required; got None. Pass (X, y), (table, "response") or a formula.'
            )
        if _is_label(y) or self._is_tuple_label(y):
            return self._read_response_columns([y], False)
        if isinstance(y, (list, tuple)) and self._is_label_list(y):
            return self._read_response_columns(list(y), True)
        frame = self._register_frame(y, "y")
        if not frame.labels:
            raise ValueError(
                "y must have at least one column; got no columns. Pass the response as a vector "
                "or a column label."
            )
        has_response_axis = len(frame.labels) != 1 or len(getattr(y, "shape", ())) == 2
        names = frame.labels if has_response_axis else [RESPONSE]
        if isinstance(frame, ArrayFrame):
            epsilon = get_epsilon_array(frame.array.dtype).repeat(len(names))
            responses = Responses(names, frame.read_array().T, epsilon, has_response_axis)
        else:
            columns = [frame.read_column(position) for position in range(len(names))]
            responses = Responses.from_columns(list(names), columns, has_response_axis)
        if frame.is_series and frame.labels != [""]:  # An unnamed polars series has the name "".
            return responses._replace(vector_labels=frame.labels)
        return responses

    def _read_response_columns(self, labels: list[Any], has_response_axis: bool) -> Responses:
        positions = [self._reserve_column(label, "response") for label in labels]
        self.frame.prefetch_columns(positions)
        columns = list(map(self.frame.read_column, positions))
        return Responses.from_columns(labels, columns, has_response_axis)

    def _is_tuple_label(self, value: Any) -> bool:
        """Return whether `value` is a column label of a pandas MultiIndex."""
        return (
            isinstance(value, tuple) and all(map(np.isscalar, value)) and value in self.frame.labels
        )

    def _is_label_list(self, y: Sequence[Any]) -> bool:
        """Return whether `y` lists response labels, as opposed to the values of one response."""
        labels = self.frame.labels
        if not y or isinstance(labels, range):
            return False
        if not (_is_label(y[0]) or self._is_tuple_label(y[0])):
            return False
        if len(y) != self.frame.n_rows:
            return y[0] in labels or not isinstance(y[0], int | np.integer)
        return isinstance(y[0], str | tuple) and y[0] in labels and len(set(y)) == len(y)

    def _read_weights(self, option: str, argument: Any) -> Floats | None:
        if argument is None:
            return None
        labels = self.frame.labels
        is_number = np.isscalar(argument) and not isinstance(argument, str)
        if is_number and list(labels[:2]) == [0, 1][: len(labels)]:
            raise ParameterError(
                t"{Option(option, argument)} is ambiguous: it could be a constant or a position. "
                t"Pass one value per row. If the values are a column of X, list that column in "
                t"{Option('exclude')}."
            )
        frame, position = self._locate_column(option, argument)
        values = np.array(
            require_numeric_column(InputDescription(option), frame.read_column(position)),
            np.float64,
        )
        is_invalid = (values < 0) | np.isinf(values)
        if is_invalid.any():
            row = is_invalid.argmax()
            raise ParameterError(
                t"{Option(option)} must be finite and non-negative; got {values[row]} in row {row} "
                t"(0-based). Correct that value, or set it to 0 to omit the row."
            )
        return values

    def _read_groupings(self, options: Options) -> dict[str, Labels]:
        columns = {}
        if options.clusters is not None:
            cluster_columns = self._locate_clusters(options.clusters)
            if len(cluster_columns) not in (1, 2):
                raise ParameterError(
                    t"{Option('clusters')} must be one column, or two for two-way clustering; got "
                    t"{len(cluster_columns):,} columns. Pass one or two column labels or arrays."
                )
            columns = dict(zip(CLUSTER_GROUPINGS, cluster_columns, strict=False))
        if (groups := getattr(options.correlation, "labels", None)) is not None:
            columns["RandomIntercept"] = self._locate_row_labels("RandomIntercept", groups)
        return {name: frame.read_factor(position) for name, (frame, position) in columns.items()}

    def _locate_clusters(self, clusters: Any) -> list[tuple[Frame, int]]:
        """Return the frame and position of each column of `clusters`."""
        if _is_label(clusters) or self._is_tuple_label(clusters):
            return [self._locate_row_labels("clusters", clusters)]
        if not self._is_column_list(clusters):
            frame = self._register_frame(clusters, "clusters")
            return [(frame, position) for position in range(len(frame.labels))]
        return [
            self._locate_row_labels(f"clusters[{index}]" if index else "clusters", column)
            for index, column in enumerate(clusters)
        ]

    def _is_column_list(self, value: Any) -> bool:
        """Return whether `value` lists labels or columns, as opposed to one value per row."""
        if not isinstance(value, list | tuple) or len(value) == self.frame.n_rows:
            return False
        if len(value) <= len(CLUSTER_GROUPINGS):
            return True
        # A longer `value` is invalid both as columns and as row data. The result determines only
        # which error message the caller raises.
        if isinstance(value[0], str):
            return value[0] in self.frame.labels
        return np.shape(value[0]) == (self.frame.n_rows,)

    def _locate_row_labels(self, option: str, argument: Any) -> tuple[Frame, int]:
        """Locate a column of groups or times. A column that is also a covariate remains a term."""
        frame, position = self._locate_column(option, argument)
        if frame is self.frame and frame.labels[position] in self.covariate_names:
            self._reserved_positions.remove(position)
        return frame, position

    def _locate_column(self, option: str, argument: Any) -> tuple[Frame, int]:
        """Return the frame and position of an `argument` that is a label or one column of data."""
        if _is_label(argument) or self._is_tuple_label(argument):
            return self.frame, self._reserve_column(argument, f"column for {option}")
        is_list = isinstance(argument, list) and len(argument) > 0
        if is_list and len(argument) != self.frame.n_rows and isinstance(argument[0], str):
            raise ParameterError(
                t"{Option(option)} must be one column label, or one value for each of the "
                t"{self.frame.n_rows:,} rows; got {len(argument):,} strings starting with "
                t"{argument[:3]}. Pass one label as a string, or a list with one value per row."
            )
        return self._register_column(argument, option), 0

    def _register_column(self, data: Any, option: str) -> Frame:
        frame = self._register_frame(data, option)
        if len(frame.labels) != 1:
            raise ParameterError(
                t"{Option(option)} must be one column; got {len(frame.labels):,}. Pass one value "
                t"for each row."
            )
        return frame

    def _add_exposure(self, exposure: Any) -> None:
        if _is_label(exposure):
            self.covariate_names.append(exposure)
        else:
            self.additional_frames.append(self._register_column(exposure, "interact"))

    def _split_labels_and_data(self, option: str, argument: Any) -> list[Any]:
        """Return the labels in `argument`, and append its data to `additional_frames`."""
        is_boolean_array = isinstance(argument, np.ndarray) and argument.dtype.kind == "b"
        if is_boolean_array and argument.shape == (len(self.frame.labels),):
            argument = argument.tolist()  # `argument` is a column mask.
        is_collection = self._is_item_collection(option, argument)
        labels = []
        for item in argument if is_collection else [argument]:
            if np.isscalar(item) or self._is_tuple_label(item):
                labels.append(item)
            else:
                name = f"{option}[{len(self.additional_frames)}]" if is_collection else option
                self.additional_frames.append(self._register_frame(item, name))
        return labels

    def _is_item_collection(self, option: str, argument: Any) -> bool:
        """Return whether `argument` lists labels or inputs, as opposed to being one input."""
        is_index = type(argument).__name__ == "Index"
        if not (is_index or isinstance(argument, list | tuple | range | set)):
            return False
        if len(argument) != self.frame.n_rows or not all(map(np.isscalar, argument)):
            return True
        # An `argument` with one scalar per row is data, unless the scalars are distinct column
        # labels or a mask.
        if all(map(is_boolean, argument)) and len(argument) == len(self.frame.labels):
            raise ParameterError(
                t"{Option(option)} is ambiguous: its {len(argument):,} booleans could be a mask or "
                t"data. Pass column labels, or a data array of shape (rows, 1)."
            )
        return len(set(argument)) == len(argument) and all(
            item in self.frame.labels and not isinstance(item, float) for item in argument
        )

    def get_candidate_columns(self) -> tuple[Ints, Names]:
        """Return the positions and labels of the columns that have no other role."""
        positions = np.arange(len(self.frame.labels))
        if not self._reserved_positions:
            return positions, self.frame.labels
        labels = list(self.frame.labels)
        for position in sorted(set(self._reserved_positions), reverse=True):
            del labels[position]
        return np.delete(positions, self._reserved_positions), labels


def _wrap_formula_data(second_argument: Any, options: Options) -> Frame:
    """Return the frame of a formula's table, which is `second_argument` or ``options.data``."""
    if (second_argument is None) == (options.data is None):
        actual = "neither" if second_argument is None else "both"
        raise ParameterError(
            t"A formula requires one table, as {Option('data')} or as the second argument; got "
            t'{actual}. Pass the table once, as in ("y ~ x", table).'
        )
    if options.groups is not None:
        raise ParameterError(
            t"{Option('groups')} must be None when X is a formula, which defines the terms; got "
            t"{type(options.groups).__name__}. Remove {Option('groups')}."
        )
    data = second_argument if options.data is None else options.data
    frame = create_frame(data, "data")
    if isinstance(frame.labels, range):
        raise ParameterError(
            t"{Option('data')} must have named columns for a formula; got {type(data).__name__}. "
            t"Pass a pandas, polars or pyarrow table."
        )
    return frame
