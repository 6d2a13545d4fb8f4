"""The input rows that a computation uses, and their weights."""

from copy import copy, replace
from functools import cached_property
from math import sqrt
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints

ALL_ROWS = slice(None)

MAX_SAMPLE_ROWS = 2048
"""The size of `RowSet.sample_rows`."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class RowSet:
    """A selection of input rows, with their weights and whether the model has an intercept.

    To *whiten* a column is to subtract its value in the anchor row (its *shift*) and multiply by
    the square roots of the weights, which reduces weighted to ordinary least squares. The shift is
    exact for a constant column, and removes a large mean before it causes cancellation. Only a
    model with an intercept is invariant to the shift, so the shift is zero unless `is_centred`.

    Parameters
    ----------
    size
        The number of rows.
    selection
        The input indices of the rows, which may repeat, or None for all input rows in order.
    precision_weights, frequencies
        One value per row, or None.
    is_centred
        Whether the model has an intercept.
    """

    absorbed_rank = 0
    """The rank of the factors that a row transform has projected out."""

    def __init__(
        self,
        size: int,
        selection: Ints | None = None,
        precision_weights: Floats | None = None,
        frequencies: Floats | None = None,
        is_centred: bool = True,
    ) -> None:
        self.size = size
        self.selection = selection
        self.precision_weights = precision_weights
        self.frequencies = frequencies
        self.is_centred = is_centred
        self.is_weighted = precision_weights is not None or frequencies is not None
        if self.is_weighted:
            factors = [values for values in (precision_weights, frequencies) if values is not None]
            self.weights = np.prod(factors, axis=0)
            self.sqrt_weights = np.sqrt(self.weights)
            self.anchor_row = int(self.weights.argmax())
            self.constant_norm = sqrt(self.weights.sum())
        else:
            self.weights = self.sqrt_weights = np.empty(size)
            self.weights.fill(1.0)
            self.anchor_row = 0
            self.constant_norm = sqrt(size)
        self.n_obs: float = size
        if frequencies is not None:
            total = float(frequencies.sum())
            self.n_obs = int(total) if total.is_integer() else total

    def __replace__(self, **changes: Any) -> RowSet:
        """Support `copy.replace` for any attribute except the weights."""
        result = copy(self)
        vars(result).update(changes)
        return result

    @property
    def indices(self) -> Ints:
        """The index of each row in the input."""
        return np.arange(self.size) if self.selection is None else self.selection

    @property
    def is_in_input_order(self) -> bool:
        """Whether `indices` is ascending. Rows that are sorted by time may not be."""
        return self.selection is None or bool((self.selection[1:] >= self.selection[:-1]).all())

    @property
    def df_total(self) -> float:
        """The residual degrees of freedom of a model without columns."""
        return self.n_obs - self.absorbed_rank

    @property
    def has_constant(self) -> bool:
        """Whether every model spans the constant, through an intercept or an absorbed factor."""
        return self.is_centred or self.absorbed_rank > 0

    @cached_property
    def unit_constant(self) -> Floats:
        """The whitened column of ones, scaled to unit norm."""
        return self.sqrt_weights / self.constant_norm

    @cached_property
    def counts(self) -> Floats:
        """The number of observations that each row represents."""
        if self.frequencies is not None:
            return self.frequencies
        return np.ones(self.size) if self.is_weighted else self.weights

    @cached_property
    def has_unequal_weights(self) -> bool:
        """Whether the precision weights differ by more than rounding error."""
        weights = self.precision_weights
        return weights is not None and bool(np.ptp(weights) > 1e-9 * weights[0])

    @cached_property
    def log_precision(self) -> float:
        """Σ ln w over the observations, which is a term of the log-likelihood."""
        if self.precision_weights is None:
            return 0.0
        return float(np.log(self.precision_weights) @ self.counts)

    @property
    def sample_rows(self) -> Ints | slice:
        """One row per stratum, at a low-discrepancy offset that no periodic layout matches."""
        if self.size <= MAX_SAMPLE_ROWS:
            return ALL_ROWS
        strata = np.arange(MAX_SAMPLE_ROWS)
        starts = strata * self.size // MAX_SAMPLE_ROWS
        offsets = strata * _GOLDEN_RATIO % 1
        return starts + (offsets * np.diff(starts, append=self.size)).astype(np.int64)

    def select_rows(self, rows: Ints) -> RowSet:
        """Return the subset at the indices `rows` of this set."""
        precision_weights, frequencies = (
            None if values is None else values[rows]
            for values in (self.precision_weights, self.frequencies)
        )
        return RowSet(
            len(rows), self.indices[rows], precision_weights, frequencies, self.is_centred
        )

    def sort_rows(self, keys: Ints) -> RowSet:
        """Return the rows stably sorted by `keys`, which has one value per input row."""
        keys = keys[self.indices]
        if (keys[1:] >= keys[:-1]).all():
            return self
        return self.select_rows(keys.argsort(kind="stable"))

    def repeat_rows(self, rows: Ints) -> RowSet:
        """Return a set with one observation per entry of `rows`, and no frequencies."""
        weights = None if self.precision_weights is None else self.precision_weights[rows]
        return RowSet(len(rows), self.indices[rows], weights, None, self.is_centred)

    def reset_indices(self) -> RowSet:
        """Return the same set for data that contains only its rows."""
        return self if self.selection is None else replace(self, selection=None)

    def get_shifts(self, columns: Floats) -> Floats:
        """Return the shift of each of the raw `columns`, which have shape (columns, size)."""
        return columns[:, self.anchor_row].copy() if self.is_centred else np.zeros(len(columns))

    def whiten_columns(self, columns: Floats, shifts: Floats, rows: slice = ALL_ROWS) -> Floats:
        """Whiten in place `columns` (columns, rows), which contain the range `rows` of this set."""
        columns -= shifts[:, None]
        if self.is_weighted:
            columns *= self.sqrt_weights[rows]
        return columns
