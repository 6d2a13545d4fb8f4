"""The mapping from terms to columns, and the hierarchy of interactions."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from partialf.arrays import NO_INDICES, Flags, Ints, split_groups, to_index_array


class Terms:
    """Term t spans the columns ``starts[t]:starts[t + 1]``, or column t if `starts` is None.

    `parents` maps each interaction to the lower-order terms that it contains. Alternatively, an
    interaction may store those terms as its leading columns. `adjustment_counts` contains the
    number of such columns per term, and the term's test adjusts for them.
    """

    def __init__(
        self,
        count: int,
        starts: Ints | None = None,
        parents: Mapping[int, list[int]] | None = None,
        adjustment_counts: Ints | None = None,
    ) -> None:
        self.count = count
        self.parents = parents or {}
        self.adjustment_counts = adjustment_counts
        self.all_single_column = starts is None or starts[-1] == count
        if starts is not None:
            self.starts = starts

    @cached_property
    def starts(self) -> Ints:
        return np.arange(self.count + 1)

    @cached_property
    def widths(self) -> Ints:
        return np.diff(self.starts)

    @cached_property
    def column_terms(self) -> Ints:
        """The term index of each column."""
        return (
            self.starts[:-1]
            if self.all_single_column
            else np.arange(self.count).repeat(self.widths)
        )

    @cached_property
    def multi_column_terms(self) -> Ints:
        """The indices of the terms with more than one column."""
        return NO_INDICES if self.all_single_column else (self.widths > 1).nonzero()[0]

    @cached_property
    def is_interaction(self) -> Flags:
        """A mask of the terms that have parents or adjustment columns."""
        mask = (
            np.zeros(self.count, np.bool_)
            if self.adjustment_counts is None
            else self.adjustment_counts > 0
        )
        mask[list(self.parents)] = True
        return mask

    @cached_property
    def is_simple(self) -> Flags:
        """A mask of the single-column terms that are not interactions."""
        return (
            ~self.is_interaction
            if self.all_single_column
            else (self.widths == 1) & ~self.is_interaction
        )

    @cached_property
    def children(self) -> dict[int, list[int]]:
        """The interactions that contain each term."""
        children: dict[int, list[int]] = {}
        for child, parents in self.parents.items():
            for parent in parents:
                children.setdefault(parent, []).append(child)
        return children

    @cached_property
    def edges(self) -> Ints:
        """The (parent, child) pairs of the hierarchy, of shape (edge count, 2)."""
        if not self.parents:
            return NO_INDICES.reshape(0, 2)
        pairs = (
            term
            for child, parent_terms in self.parents.items()
            for parent in parent_terms
            for term in (parent, child)
        )
        return to_index_array(pairs).reshape(-1, 2)

    @cached_property
    def max_width(self) -> int:
        return 1 if self.all_single_column else int(self.widths.max())

    def get_adjustment_counts(self, terms: Ints) -> Ints:
        """Return the number of leading adjustment columns of each of `terms`."""
        return (
            np.zeros(len(terms), np.int64)
            if self.adjustment_counts is None
            else self.adjustment_counts[terms]
        )

    def get_column_range(self, term: int) -> tuple[int, int]:
        """Return the start and stop column indices of `term`."""
        return (
            (term, term + 1)
            if self.all_single_column
            else (self.starts.item(term), self.starts.item(term + 1))
        )

    def match_columns(self, term: int, columns: Ints) -> Flags:
        """Return a mask of the `columns` that belong to `term`."""
        start, stop = self.get_column_range(term)
        return (columns >= start) & (columns < stop)

    def get_columns(self, terms: Ints) -> Ints:
        """Return the column indices of `terms`, concatenated in that order."""
        if self.all_single_column:
            return terms
        bounds = self.get_bounds(terms)
        return np.arange(bounds[-1]) + (self.starts[terms] - bounds[:-1]).repeat(self.widths[terms])

    def get_bounds(self, terms: Ints) -> Ints:
        """Return the offset of each term in ``get_columns(terms)``, followed by the total width."""
        if self.all_single_column:
            return np.arange(len(terms) + 1)
        return np.concatenate(([0], self.widths[terms].cumsum()))

    def select_terms(self, terms: Ints) -> Terms:
        """Return the subset `terms`, renumbered from zero."""
        parents = {}
        if self.parents:
            new_indices = {term: i for i, term in enumerate(terms.tolist())}
            parents = {
                new_indices[child]: [
                    new_indices[term] for term in parent_terms if term in new_indices
                ]
                for child, parent_terms in self.parents.items()
                if child in new_indices
            }
        adjustment_counts = (
            None if self.adjustment_counts is None else self.adjustment_counts[terms]
        )
        return Terms(
            len(terms),
            None if self.all_single_column else self.get_bounds(terms),
            parents,
            adjustment_counts,
        )

    def append_terms(self, other: Terms) -> Terms:
        """Return these terms followed by `other`, whose parents are indices into the result."""
        count = self.count + other.count
        parents = {
            **self.parents,
            **{self.count + term: parent_terms for term, parent_terms in other.parents.items()},
        }
        starts = adjustment_counts = None
        if not (self.all_single_column and other.all_single_column):
            starts = np.concatenate((self.starts[:-1], self.starts[-1] + other.starts))
        if self.adjustment_counts is not None or other.adjustment_counts is not None:
            adjustment_counts = np.concatenate(
                [terms.get_adjustment_counts(np.arange(terms.count)) for terms in (self, other)]
            )
        return Terms(count, starts, parents, adjustment_counts)

    def split_batches(self, terms: Ints, width: int) -> list[Ints]:
        """Split `terms` into batches of about `width` columns. A wider term is a separate batch."""
        if self.all_single_column:
            return [terms[start : start + width] for start in range(0, len(terms), width)]
        return [terms[batch] for batch in split_groups(self.widths[terms], width)]
