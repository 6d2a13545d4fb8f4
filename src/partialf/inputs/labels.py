"""Lookup of column and term labels, and generation of unique labels for additional columns."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from difflib import get_close_matches
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Ints, to_index_array

type Names = Sequence[Hashable]
"""An ordered sequence of labels. The labels of an array's columns are a range."""

_MAX_FUZZY_CANDIDATES = 5000
_MAX_LISTED_LABELS = 8
# Maximum lookup count for linear search. Above this count, building a dictionary is faster.
_MAX_LINEAR_SEARCHES = 16


def is_boolean(value: Any) -> bool:
    """Return whether `value` is a Python or NumPy boolean."""
    return isinstance(value, bool | np.bool_)


def find_label(labels: Names, label: Any, description: str) -> int:
    """Return the position of the unique `label`. `description` is its noun in error messages."""
    position = _find_first_position(labels, label)
    if position is None:
        raise ValueError(f"Unknown {description} {label!r}. {_suggest_labels(labels, label)}")
    if isinstance(labels, list) and labels[position] in labels[position + 1 :]:
        raise build_ambiguity_error(labels[position], labels.count(labels[position]), description)
    return position


def build_ambiguity_error(label: Hashable, match_count: int, description: str) -> ValueError:
    """Return the error for a `label` that occurs `match_count` times."""
    return ValueError(
        f"The {description} {label!r} is ambiguous: it has {match_count:,} matches. Make the "
        "labels unique, or select with a boolean mask."
    )


def _find_first_position(labels: Names, label: Any) -> int | None:
    try:
        position = labels.index(label.item() if isinstance(label, np.integer) else label)
    except ValueError:
        return None
    # True and 1.0 compare equal to the label 1, but indicate data passed in place of a label.
    is_coerced = isinstance(labels[position], int) and (
        is_boolean(label) or isinstance(label, float)
    )
    return None if is_coerced and labels[position] is not label else position


def _suggest_labels(labels: Names, unknown_label: Any) -> str:
    """Return an error hint that lists close matches to `unknown_label`, or the first `labels`."""
    if isinstance(labels, range):
        return f"Array columns are labelled by position, from {labels.start} to {labels.stop - 1}."
    if isinstance(unknown_label, str):
        label_by_key = {str(label).casefold(): label for label in labels[:_MAX_FUZZY_CANDIDATES]}
        if keys := get_close_matches(unknown_label.casefold(), label_by_key, 3):
            return f"Did you mean {', '.join(repr(label_by_key[key]) for key in keys)}?"
    suffix = ", …" if len(labels) > _MAX_LISTED_LABELS else ""
    return f"Valid labels: {', '.join(map(repr, labels[:_MAX_LISTED_LABELS]))}{suffix}."


def require_unique_labels(labels: list[Hashable]) -> list[Hashable]:
    """Return the column `labels`, or raise if they contain a duplicate."""
    if len(set(labels)) < len(labels):
        duplicate, duplicate_count = Counter(labels).most_common(1)[0]
        raise ValueError(
            f"Column labels must be unique; got {duplicate_count} columns named {duplicate!r}. "
            "Rename or remove the duplicates in the table argument, such as X, y or covariates."
        )
    return labels


def convert_to_list(value: Any) -> list[Any]:
    """Return None, a scalar or a collection as a list. A string is a scalar."""
    if value is None:
        return []
    return [value] if isinstance(value, str) or not np.iterable(value) else list(value)


def find_labels(labels: Names, selector: Any, description: str) -> Ints:
    """Return the distinct positions selected by a label, a collection of labels or a mask.

    The variables of an interaction label may be in any order.
    """
    requested_labels = (
        [selector]
        if isinstance(selector, tuple) and selector in labels
        else convert_to_list(selector)
    )
    if requested_labels and all(map(is_boolean, requested_labels)):
        _check_mask(labels, selector, len(requested_labels), description)
        return np.flatnonzero(requested_labels)
    position_by_label = {}
    if len(requested_labels) > _MAX_LINEAR_SEARCHES:
        position_by_label = {label: position for position, label in enumerate(labels)}
    has_complete_lookup = len(position_by_label) == len(labels)
    positions = []
    for label in requested_labels:
        if isinstance(label, str) and label not in position_by_label and label not in labels:
            label = _find_equivalent_term(labels, label)
        if has_complete_lookup and isinstance(label, str) and label in position_by_label:
            positions.append(position_by_label[label])
        else:
            positions.append(find_label(labels, label, description))
    return to_index_array(dict.fromkeys(positions))


def _check_mask(labels: Names, mask: Any, length: int, description: str) -> None:
    if length != len(labels):
        raise ValueError(
            f"A mask must have one value per {description}, {len(labels):,} in total; got "
            f"{length:,}. Pass a list of labels instead."
        )
    if hasattr(mask, "iloc") and list(mask.keys()) not in (list(labels), list(range(length))):
        raise ValueError(
            f"The index of a mask must list each {description} in order; got an index starting "
            f"with {list(mask.keys())[:3]}. Pass a list of labels instead."
        )


def _find_equivalent_term(labels: Names, term: str) -> str:
    """Return the unique label that has the same variables as `term`, otherwise `term`."""
    variables = _split_term(term)
    matches = [
        label for label in labels if isinstance(label, str) and _split_term(label) == variables
    ]
    return matches[0] if len(matches) == 1 else term


def _split_term(term: str) -> list[str]:
    """Return the sorted variables of `term`, without backticks or spaces around operators."""
    return sorted(re.sub(r"`|\s+(?=\W)|(?<=\W)\s+", "", term).split(":"))


def concatenate_labels(sequences: Sequence[Names]) -> Names:
    """Concatenate label `sequences`. Consecutive ranges from 0 are merged into one range."""
    if len(sequences) == 1:
        return sequences[0]
    offsets = list(accumulate(map(len, sequences), initial=0))
    if list(sequences) == [range(start, stop) for start, stop in pairwise(offsets)]:
        return range(offsets[-1])
    return [label for labels in sequences for label in labels]


def convert_labels_to_array(labels: Names) -> NDArray[Any]:
    """Return `labels` as an integer array for a range, otherwise as an object array."""
    if isinstance(labels, range):
        return np.arange(labels.start, labels.stop)
    return np.fromiter(labels, object, len(labels))


def generate_unique_labels(
    labels: Names, existing_labels: Names, offset: int, keep_integers: bool
) -> Names:
    """Return labels, distinct from `existing_labels`, for columns after `offset` other inputs.

    A numeric suffix is appended to a duplicate label, and unlabelled columns are labelled by the
    range of the next positions. Integer labels are retained only with `keep_integers`, since they
    are the default labels of a table.
    """
    labels = list(labels)
    reserved_labels = (
        existing_labels if isinstance(existing_labels, range) else set(existing_labels)
    )
    is_numbered = all(isinstance(label, int) or label == "" for label in labels)
    is_default = labels in (list(range(len(labels))), [""])
    if is_numbered and (
        is_default or not keep_integers or any(x in reserved_labels for x in labels)
    ):
        if not isinstance(existing_labels, range):
            offset = max(
                [offset, *(label + 1 for label in existing_labels if isinstance(label, int))]
            )
        return range(offset, offset + len(labels))

    def add_suffix(label: Hashable) -> Hashable:
        candidates = (f"{label} ({number})" for number in count(2))
        return next(
            name for name in candidates if name not in reserved_labels and name not in labels
        )

    return [add_suffix(label) if label in reserved_labels else label for label in labels]
