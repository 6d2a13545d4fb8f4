"""The members of a batch of searches, and their results as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import NO_INDICES, Ints, concatenate_fields, to_index_array
from partialf.kernels.search_state import STEP_DTYPE

SUMMARY_DTYPE = np.dtype(
    [
        # False if the single call raises ValueError. All other fields are then 0.
        ("has_model", np.bool_),
        # An index into `kernels.search_state.STOP_REASONS`.
        ("stop_reason", np.int64),
        # The lengths of the member's ranges in the ragged arrays of `BatchResult`.
        ("step_count", np.int64),
        ("term_count", np.int64),
        ("candidate_count", np.int64),
        ("n_obs", np.float64),
        ("log_precision", np.float64),
        # The fit statistics of the final model.
        ("rss", np.float64),
        ("has_constant", np.bool_),
        ("tss_about_zero", np.float64),
        ("tss_about_mean", np.float64),
        ("has_unequal_variances", np.bool_),
    ],
    align=True,
)


class IndexSets(NamedTuple):
    """One set per member: ``indices[starts[member]:stops[member]]``, in ascending order.

    The ranges may overlap, so that members share a group of rows or part of a window.
    """

    indices: Ints
    starts: Ints
    stops: Ints

    @classmethod
    def from_arrays(cls, arrays: Sequence[Ints]) -> IndexSets:
        """Return the `IndexSets` with one set per element of `arrays`."""
        sizes = to_index_array(map(len, arrays))
        stops = sizes.cumsum()
        return cls(np.concatenate([NO_INDICES, *arrays]), stops - sizes, stops)

    @classmethod
    def repeat_range(cls, length: int, member_count: int) -> IndexSets:
        """Return `member_count` sets that each equal ``range(length)``."""
        starts = np.zeros(member_count, np.int64)
        return cls(np.arange(length), starts, starts + length)

    @property
    def sizes(self) -> Ints:
        return self.stops - self.starts

    def get_indices(self, member: int) -> Ints:
        """Return the index array of `member`."""
        return self.indices[self.starts[member] : self.stops[member]]

    def select_members(self, members: Ints) -> IndexSets:
        """Return the `IndexSets` restricted to `members`."""
        return IndexSets(self.indices, self.starts[members], self.stops[members])

    def concatenate_sets(self) -> Ints:
        """Return the elements of all sets, in the order of the members."""
        sizes = self.sizes
        offsets = self.starts - sizes.cumsum() + sizes
        return self.indices[np.arange(sizes.sum()) + offsets.repeat(sizes)]


class Members(NamedTuple):
    """The response, rows and candidates of each search in a batch on one `Problem`."""

    responses: Ints
    """(members,): indices into `Problem.y`."""
    rows: IndexSets | None = None
    """Indices into the rows of the problem. None means all rows."""
    candidates: IndexSets | None = None
    """Term indices. Indices of covariates are ignored. None means all terms."""


class BatchResult(NamedTuple):
    """The outcome of every member. The ragged arrays are concatenated in the order of members."""

    summaries: NDArray[Any]
    """(members,): records of `SUMMARY_DTYPE`."""
    steps: NDArray[Any]
    """Records of `kernels.search_state.STEP_DTYPE`, ``step_count`` per member."""
    terms: Ints
    """The selected terms in the order of `Selection.selected`, ``term_count`` per member."""

    def get_offsets(self, count_field: str) -> Ints:
        """Return the (members + 1,) boundaries in the array whose lengths are `count_field`."""
        return np.append(0, self.summaries[count_field].cumsum())


NO_MODEL = BatchResult(np.zeros(1, SUMMARY_DTYPE), np.empty(0, STEP_DTYPE), NO_INDICES)
"""The result of one member that has no model."""


def merge_results(member_count: int, results: Sequence[tuple[Ints, BatchResult]]) -> BatchResult:
    """Return the batch in which each of the (members, result) pairs supplies its members.

    A later pair may replace a member that has no model. A member absent from `results` has none.
    """
    summaries = np.zeros(member_count, SUMMARY_DTYPE)
    for members, result in results:
        summaries[members] = result.summaries
    arrays = []
    for field, count_field in (("steps", "step_count"), ("terms", "term_count")):
        fields = [(NO_INDICES, getattr(NO_MODEL, field))]
        for members, result in results:
            fields.append((members.repeat(result.summaries[count_field]), getattr(result, field)))
        element_members, values = concatenate_fields(fields)
        arrays.append(values.take(element_members.argsort(kind="stable")))
    return BatchResult(summaries, *arrays)
