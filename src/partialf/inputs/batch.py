"""The inputs of a batch of models, and the design of any of its groups and responses."""

from collections import Counter
from collections.abc import Sequence
from copy import copy, deepcopy, replace
from itertools import compress
from typing import Any

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference.kinship import Kinship
from partialf.inputs.arguments import Arguments
from partialf.inputs.containers.frames import check_aligned
from partialf.inputs.design import Design
from partialf.inputs.factors import Labels
from partialf.inputs.labels import Names, find_labels
from partialf.inputs.plink.frame import GenotypeFrame
from partialf.inputs.responses import Responses, require_numeric_column
from partialf.inputs.row_subsets import FrameSplitter
from partialf.kernels.grouping import sort_by_code
from partialf.options import Options
from partialf.search.members import IndexSets
lazy from partialf.inputs.formula.grammar import Formula


def index_groups(codes: Ints, group_count: int) -> IndexSets:
    """Return the indices at which `codes` equals each group. The code −1 is in no group."""
    bounds, order = np.zeros(group_count + 2, np.int64), np.empty(len(codes), np.int64)
    sort_by_code(np.require(codes, np.int64, ["C", "W"]), bounds, order)
    return IndexSets(order, bounds[:-2], bounds[1:-1])


def select_responses(responses: Responses, indices: Sequence[int]) -> Responses:
    """Return the `responses` at the distinct, ascending `indices`."""
    if len(indices) == len(responses.names):
        return responses
    return responses._replace(
        names=[responses.names[index] for index in indices],
        values=responses.values[list(indices)],
        epsilon=responses.epsilon[list(indices)],
    )


class _BatchArguments(Arguments):
    """Arguments with the row labels `by`, whose candidates can be restricted to a window.

    `by_label` is None unless `by` is a column of the main frame, or a named series.
    """

    window: Ints | None = None
    """If not None, the positions of the candidate columns, including the covariates."""

    def __init__(self, X: Any, y: Any, options: Options, by: Any) -> None:
        super().__init__(X, y, options)
        self.by: Labels | None = None
        self.by_label: Any = None
        if by is not None:
            frame, position = self._locate_row_labels("by", by)
            self.index = check_aligned(self._frames)
            self.by = frame.read_factor(position)
            is_named = frame is self.frame or (frame.is_series and isinstance(frame.labels, list))
            self.by_label = frame.labels[position] if is_named else None
        self._candidate_columns = super().get_candidate_columns()

    def set_window(self, positions: Ints) -> None:
        """Restrict the terms to the columns at the ascending `positions`."""
        self.window = positions
        has_only_terms = not self.absorbed_positions and self.time_position is None
        if isinstance(self.frame, GenotypeFrame) and has_only_terms:
            # A model then stores no value per variant of the genome. It matches variants by id.
            self.frame = self.frame.select_variants(positions)
            self.window = np.arange(len(positions))

    def get_candidate_columns(self) -> tuple[Ints, Names]:
        if self.window is None:
            positions, labels = self._candidate_columns
            return positions.copy(), labels  # The encoder overwrites the positions of factors.
        labels = self.frame.labels
        return self.window.copy(), [labels[position] for position in self.window.tolist()]


class BatchInputs:
    """The data of a batch. Its models are ordered by response, and then by group.

    Attributes
    ----------
    response_labels, has_response_axis
        The label of each response, and whether `y` has an axis for the responses.
    group_labels, group_codes, group_rows
        The label of each group, the group of each input row (−1 for none), and the input rows of
        each group. Without `by`, `group_labels` is None and `group_codes` and `group_rows` are not
        set.
    windows
        None, or the range [start, stop) of each response's candidates among the terms of a design
        without windows, with shape (responses, 2).
    """

    def __init__(self, X: Any, y: Any, options: Options, by: Any) -> None:
        self.options = options
        self.arguments = arguments = _BatchArguments(X, y, options, by)
        self.windows: Ints | None = None
        self.group_labels: list[Any] | None = None
        if arguments.formula is None:
            responses = arguments.responses
            if responses.classes:
                require_numeric_column(responses.names[0], responses.classes)
            self.response_labels = responses.labels
            self.has_response_axis = responses.has_response_axis
            self.has_computed_response = False
        else:
            candidates = arguments.get_candidate_columns()[0].tolist()
            formula = Formula(arguments.formula, arguments.frame.labels, candidates)
            self.response_labels = [variable.name for variable in formula.response_variables]
            self.has_response_axis = len(self.response_labels) > 1
            self.has_computed_response = any(
                response in formula.expression_variables for response in formula.responses
            )
        if repeated_labels := [
            label for label, count in Counter(self.response_labels).items() if count > 1
        ]:
            raise ParameterError(
                t"The responses in {Option('y')} must have distinct labels, which are the keys of "
                t"their models; got {repeated_labels[0]!r} more than once. List each response once."
            )
        if arguments.by is not None:
            self._read_groups(arguments.by)
            frames = (arguments.frame, *arguments.additional_frames)
            self._splitters = {frame: FrameSplitter(frame) for frame in frames}

    def _read_groups(self, by: Labels) -> None:
        """Set the attributes of the groups. A level of `by` without rows is not a group."""
        rows = index_groups(by.codes, len(by.levels))
        is_observed = rows.sizes > 0
        missing_count = len(by.codes) - rows.sizes.sum()
        if not is_observed.any():
            raise ParameterError(
                t"{Option('by')} must have at least one label that is not missing; got "
                t"{missing_count:,} missing values in {len(by.codes):,} rows. Pass the group of "
                t"each row."
            )
        if missing_count and self.options.missing == "raise":
            raise ParameterError(
                t"{Option('by')} has {missing_count:,} missing values (NaN or null). Pass "
                t"{Option('missing', 'drop')} to exclude those rows."
            )
        self.group_labels = list(compress(by.levels, is_observed.tolist()))
        self.group_codes = by.codes
        if not is_observed.all():
            self.group_codes = np.append(is_observed.cumsum() - 1, -1)[by.codes]
        self.group_rows = IndexSets(rows.indices, rows.starts[is_observed], rows.stops[is_observed])

    @property
    def group_count(self) -> int:
        """The number of models per response."""
        return 1 if self.group_labels is None else len(self.group_labels)

    @property
    def mean_element_count(self) -> float:
        """The mean number of elements of X that one model reads."""
        frame = self.arguments.frame
        column_count = len(frame.labels) if self.windows is None else np.diff(self.windows).mean()
        return float(frame.n_rows / self.group_count * column_count)

    def build_window_design(self) -> Design:
        """Return a design of all responses that excludes no row for a missing candidate."""
        options = replace(self.options, missing="pairwise", correlation=None)
        return Design(self.arguments, None, options, screening=True)

    def set_windows(self, windows: Ints) -> None:
        """Restrict the candidates to `windows`, which has term ranges of shape (responses, 2)."""
        self.windows = windows
        self._term_positions, labels = self.arguments.get_candidate_columns()
        covariates = find_labels(labels, self.arguments.covariate_names, "term in covariates")
        self._covariate_positions = self._term_positions[covariates]
        self.arguments.covariate_names = [labels[term] for term in covariates.tolist()]

    def partition_responses(self, group: int | None) -> list[list[int]]:
        """Return the sets of responses that have the same complete rows in `group`."""
        responses = list(range(len(self.response_labels)))
        if self.arguments.formula is not None:
            return [[response] for response in responses]
        if self.options.missing == "raise":
            return [responses]
        values = self.arguments.responses.values
        if group is not None:
            values = values[:, self.group_rows.get_indices(group)]
        responses_by_pattern: dict[bytes, list[int]] = {}
        for response, pattern in enumerate(np.packbits(np.isnan(values), axis=1)):
            responses_by_pattern.setdefault(pattern.tobytes(), []).append(response)
        return list(responses_by_pattern.values())

    def find_identical_groups(self, design: Design) -> Ints:
        """Return the groups whose separate encoding equals the all-group encoding of `design`.

        Such a group has every level of every factor. No group qualifies if a term is a formula
        expression, since an expression can depend on the other rows.
        """
        variables = design.encoder.variables
        if any(variable.source_code for variable in variables):
            return NO_INDICES
        is_identical = np.ones(self.group_count, np.bool_)
        for variable in variables:
            if not variable.factor:
                continue
            level_count = len(variable.factor.levels)
            rows = design.problem.row_set.indices
            rows = rows[self.group_codes[rows] >= 0]
            if level_count * self.group_count > len(rows):
                return NO_INDICES
            pairs = self.group_codes[rows] * level_count + design._coded_values[variable][rows]
            group_level_counts = np.bincount(pairs, None, self.group_count * level_count).reshape(
                -1, level_count
            )
            # A single call rejects a text column that has a distinct value in nearly every row.
            is_identical &= group_level_counts.all(axis=1) & (
                group_level_counts.sum(axis=1) >= 2 * level_count
            )
        return is_identical.nonzero()[0]

    def build_model_design(self, model: int) -> Design:
        """Return the design of the single call of the model at index `model`."""
        response, group = divmod(model, self.group_count)
        return self.build_design([response], None if self.group_labels is None else group, True)

    def build_design(
        self, responses: list[int], group: int | None, uses_window: bool = False
    ) -> Design:
        """Return the design of a call on `responses` and the rows of `group` (None for all rows).

        With `uses_window`, the candidates are the window of the only response.
        """
        arguments = copy(self.arguments)
        arguments.response_indices = responses
        if arguments.formula is None:
            arguments.responses = select_responses(arguments.responses, responses)
        if uses_window and self.windows is not None:
            start, stop = self.windows[responses[0]]
            positions = self._term_positions[start:stop]
            arguments.set_window(np.union1d(positions, self._covariate_positions))
        # Each model starts from the same random state, as a single call would.
        options = replace(self.options, rng=deepcopy(self.options.rng))
        if group is not None:
            rows = self.group_rows.get_indices(group)
            if isinstance(kinship := options.correlation, Kinship):
                row_count = arguments.frame.n_rows
                options.correlation = kinship._select_rows(arguments.index, row_count, rows)
            self._restrict_rows(arguments, rows)
        return Design(arguments, None, options)

    def _restrict_rows(self, arguments: Arguments, rows: Ints) -> None:
        """Replace every per-row attribute of `arguments` by its values at `rows`."""

        def select_weights(weights: Floats | None) -> Floats | None:
            return None if weights is None else weights[rows]

        frames = {
            frame: (self._splitters.get(frame) or FrameSplitter(frame)).select_rows(rows)
            for frame in (arguments.frame, *arguments.additional_frames)
        }
        arguments.frame = frames[arguments.frame]
        arguments.additional_frames = [frames[frame] for frame in arguments.additional_frames]
        arguments.absorbed_frames = [frames[frame] for frame in arguments.absorbed_frames]
        if arguments.formula is None:
            responses = arguments.responses
            arguments.responses = responses._replace(values=responses.values[:, rows])
        arguments.precision_weights = select_weights(arguments.precision_weights)
        arguments.frequencies = select_weights(arguments.frequencies)
        arguments.groupings = {
            name: labels._replace(codes=labels.codes[rows])
            for name, labels in arguments.groupings.items()
        }
        if (times := arguments.times) is not None:
            arguments.times = times._replace(
                values=times.values[rows], is_missing=times.is_missing[rows]
            )
        if arguments.index is not None:
            arguments.index = arguments.index[rows]
