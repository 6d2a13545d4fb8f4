"""The few columns that can enter a forward search on data in cache, found in a compact copy of X.

A step reads a quarter of the bytes of a float64 pass. The search loop then runs on the shortlist.
If the loop's path equals the path that the filter assumed when it excluded columns, the path is
valid for all columns. Otherwise the caller repeats the search on all columns.
"""

from typing import NamedTuple

import numpy as np

from partialf.arrays import Ints
from partialf.kernels.compact import (
    COLUMN_BLOCK,
    ROW_BLOCK,
    FilterLimits,
    UnitColumns,
    filter_candidates,
    quantize_columns,
)
from partialf.kernels.rules import Rule
from partialf.linalg.problem import Problem, compute_tolerances
from partialf.screening.candidates import fit_base_model
from partialf.search.loop import SearchPath
from partialf.sources.dense import NAN_ONLY, DenseSource

# Below `_MIN_ELEMENTS`, float64 passes cost less than a second initialisation. Above
# `_MAX_ELEMENTS`, the compact copy exceeds the cache.
_MIN_ELEMENTS = 2**17
_MAX_ELEMENTS = 2**22
# Above this row count, look-ahead is accurate enough that `_MAX_ELEMENTS` is halved.
_MIN_LOOKAHEAD_ROWS = 1024
_MIN_COLUMNS = 400
_MIN_STEPS = 4
_MAX_STEPS = 128
_MAX_INITIAL_TERMS = 32
# The maximum |mean| / standard deviation. Above it, rounding could affect the float64 recheck.
_MAX_RELATIVE_MEAN = 1e5


class Shortlist(NamedTuple):
    """The sorted `terms` that contain the best candidate at each step of `additions`."""

    terms: Ints
    additions: Ints
    """The best candidates in order, as long as they satisfy the rule."""

    def covers_path(self, path: SearchPath) -> bool:
        """Return whether the `path` of a search among `terms` is valid for all candidates."""
        has_same_steps = path.steps["term"].tolist() == self.additions.tolist()
        return has_same_steps and path.stop_reason in ("max_terms", "min_terms", "threshold")


def supports_shortlist(data: Problem, initial_terms: Ints, max_terms: float) -> bool:
    """Return whether a compact copy of `data` is possible, and faster than float64 passes."""
    X = data.X
    max_elements = _MAX_ELEMENTS // (2 if X.row_set.size > _MIN_LOOKAHEAD_ROWS else 1)
    return (
        _MIN_ELEMENTS <= X.column_count * X.row_set.size <= max_elements
        and X.column_count >= _MIN_COLUMNS
        and max_terms - len(initial_terms) >= _MIN_STEPS
        and len(data.covariates) + len(initial_terms) <= _MAX_INITIAL_TERMS
        and isinstance(X.source, DenseSource)
        and X.source.missing is NAN_ONLY
        and X.source.dtype_template.dtype.kind == "f"
        and data.terms.all_single_column
        and not (data.terms.parents or data.row_set.absorbed_rank)
    )


def find_shortlist(
    data: Problem, initial_terms: Ints, rule: Rule, min_terms: int, max_terms: float
) -> Shortlist | None:
    """Return the shortlist of a forward search, or None if the filter is inconclusive."""
    row_set = data.row_set
    source = data.X.source
    assert isinstance(source, DenseSource)
    columns = _describe_unit_columns(data, source)
    if columns is None:
        return None
    column_count = len(columns.addresses)
    block = ROW_BLOCK if columns.is_row_major else COLUMN_BLOCK
    shape = -(-row_set.size // block) * block, column_count
    copy = np.empty(shape if columns.is_row_major else shape[::-1], np.int16)
    (copy if columns.is_row_major else copy.T)[row_set.size :] = 0
    quantize_columns(columns, copy)

    members = np.concatenate((data.covariates, initial_terms))
    model = fit_base_model(data._replace(covariates=members))
    max_steps = max_terms - len(initial_terms)
    path = np.empty(int(min(max_steps, _MAX_STEPS)), np.int64)
    basis = np.empty((model.rank + len(path), row_set.size))
    basis[: model.rank] = model.basis
    limits = FilterLimits(
        bool(row_set.is_centred),
        model.rank,
        len(initial_terms),
        min_terms,
        float(row_set.df_total),
        column_count // 2,
    )
    is_retained = np.zeros(column_count, np.bool_)
    step_count = filter_candidates(
        columns, copy, basis, model.residuals[0], rule, limits, path, is_retained
    )
    if step_count < 0 or step_count == len(path) < max_steps:
        return None
    is_retained[members] = True
    return Shortlist(is_retained.nonzero()[0], path[:step_count])


def _describe_unit_columns(data: Problem, source: DenseSource) -> UnitColumns | None:
    """Return the centred unit columns of `data`, or None if centring would be inaccurate."""
    row_set = data.row_set
    products, squares, shifts, _ = data.X.backend.compute_moments(row_set.unit_constant[None])
    # This call rejects values that are not finite or are out of range.
    compute_tolerances(row_set, squares, products[0], shifts.copy(), source.epsilon)
    constant_products = products[0] * row_set.is_centred
    norms = np.sqrt(squares - np.square(constant_products))
    scales = np.where(squares > 0, 1 / norms, 0.0)
    if not np.abs(shifts * scales).max() * row_set.constant_norm <= _MAX_RELATIVE_MEAN:
        return None
    item_size = source.dtype_template.itemsize
    return UnitColumns(
        source.get_addresses(slice(None)),
        source.row_offsets,
        source.dtype_template,
        shifts + constant_products / row_set.constant_norm,
        scales,
        row_set.sqrt_weights,
        source.is_row_major and source.column_stride == item_size,
        source.selection is None and source.row_stride == item_size,
    )
