"""State shared by the search kernel and its caller: request codes, limits and step records.

For a candidate column x, x⊥ is its residual on the model. A "wide" factor has too many levels to be
stored as explicit columns.
"""

from math import nan
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.rules import Move
from partialf.kernels.scores import ColumnGroups, ColumnSums
from partialf.kernels.vectors import fill_vector
from partialf.runtime.jit import helper, kernel

STOP_REASONS = ("perfect_fit", "max_terms", "min_terms", "cycle", "threshold", "no_df", "exhausted")
PERFECT_FIT, MAX_TERMS, MIN_TERMS, CYCLE, THRESHOLD, NO_DF, EXHAUSTED = range(7)

PAUSE = 7
"""Request: report progress, handle KeyboardInterrupt, grow the step buffer, add products."""
CROSS_PRODUCTS = 8
"""Request: compute the products of `CandidateArrays.direction` with all columns."""
TEST_ADDS = 9
TEST_DROPS = 10
"""Requests: compute the tests that read the rows: wide factors, rechecks and robust tests."""
CALIBRATE = 11
"""Request: compute the element of `TermMasks.max_f_statistics` for ``state["term"]``."""
PREPARE_TERM = 12
"""Request: extend the coordinates to span ``state["term"]``, and grow the QR buffers."""
MOVE_WIDE_FACTOR = 13
"""Request: add or drop ``state["term"]``, which is a wide factor."""

STATE_DTYPE = np.dtype(
    [
        ("term", np.int64),
        ("step_count", np.int64),
        # Multiplications since the last PAUSE.
        ("multiplication_count", np.int64),
        # XOR of `hash_term` over the moves so far, which identifies the model.
        ("model_hash", np.int64),
        # Whether the last move was an addition forced by `min_terms`.
        ("was_forced", np.bool_),
        ("drops_tested", np.bool_),
        ("additions_tested", np.bool_),
        # Whether the caller has just completed a CROSS_PRODUCTS request.
        ("has_cross_products", np.bool_),
        # Whether every column has coordinates along every axis.
        ("has_all_axes", np.bool_),
        # Number of rows of Q removed by a drop and not yet added back to ‖x⊥‖².
        ("removed_count", np.int64),
        # Number of leading rows of Q already subtracted from ‖x⊥‖².
        ("applied_rank", np.int64),
        # Relative rounding error of the subtracted rows of Q.
        ("relative_error", np.float64),
        # The products with the residual are recomputed when the RSS falls to this value.
        ("recompute_rss_threshold", np.float64),
    ],
    align=True,
)

STEP_DTYPE = np.dtype(
    [
        *zip(Move._fields, "?qqdddq", strict=True),
        ("max_f_statistic", np.float64),
        ("robust_f_statistic", np.float64),
        ("rss_after", np.float64),
        ("rank_after", np.float64),
        ("has_constant", np.bool_),
        ("previous_model_hash", np.int64),
    ],
    align=True,
)


class SearchLimits(NamedTuple):
    """Constraints on a search. `min_terms` and `max_terms` exclude covariates."""

    allows_additions: bool
    allows_drops: bool
    covariate_count: int
    """The number of terms that are always in the model."""
    min_terms: int
    max_terms: int
    calibration_threshold: float
    """A move is calibrated if its uncalibrated ln p is at most this value."""
    intercept: bool
    df_total: float
    """The observation count minus the rank of any absorbed factors."""
    max_serial_elements: int
    """Products with a larger matrix are delegated to the caller, which parallelises them."""
    multiplications_per_pause: int


class TermMasks(NamedTuple):
    """Per-term status in a search."""

    selectable: Flags
    """(terms,): False for covariates."""
    in_model: Flags
    """(terms,): whether the term is in the current model."""
    eligible: Flags
    """(terms,): whether the term can move in the direction under evaluation."""
    wide_factors: Ints
    """Term indices of the wide factors. Their columns are zero, and the caller tests them."""
    hierarchy_edges: Ints
    """(edges, 2): (parent, child) terms. A model with the child must contain the parent."""
    max_f_statistics: Floats
    """(terms,): the calibrated upper bound on F at this step, or NaN if not yet computed.

    Empty if calibration is disabled.
    """
    robust_f_statistics: Floats
    """(terms,): the Wald F under a sandwich covariance at this step, or NaN if it has no value.

    Empty without a sandwich. Otherwise the caller completes the scores at every step.
    """


class CandidateArrays(NamedTuple):
    """The arrays for scoring the terms that are not in the model."""

    sums: ColumnSums
    groups: ColumnGroups
    inverse_cholesky: Floats
    """(max_width + 1, max_width): workspace for scoring a multi-column term."""
    cross_products: Floats
    """(1, columns): the products with the residual."""
    spanned: Flags
    """(columns,): whether the coordinates span the column, which is required to add it."""
    removed_directions: Floats
    """(max_width, axes): the rows of Q that the last drop removed."""
    direction: Floats
    """(axes,): the vector to be multiplied with all columns next."""
    direction_products: Floats
    """(1, columns): the products with `direction`."""


@helper
def hash_term(term: int) -> int:
    """Return a 63-bit SplitMix64 hash of `term`. A model's hash is the XOR of term hashes."""
    x = np.uint64(term + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@kernel
def record_move(
    move: Move, model_after: tuple[float, float, bool], masks: TermMasks, steps: Any, state: Any
) -> None:
    """Append `move` to `steps`. `model_after` is the resulting (rss, rank, has_constant).

    `steps` is a 1-D STEP_DTYPE array with unused capacity, and `state` is a STATE_DTYPE record.
    Updates `steps`, `state` and `masks.in_model`, and resets the F statistics in `masks` to NaN.
    """
    step = steps[state["step_count"]]
    step["is_addition"], step["term"], step["df_num"], step["df_resid"] = move[:4]
    step["rss_change"], step["rss"], step["model_size"] = move[4:]
    step["rss_after"], step["rank_after"], step["has_constant"] = model_after
    step["max_f_statistic"] = (
        masks.max_f_statistics[move.term] if len(masks.max_f_statistics) else nan
    )
    step["robust_f_statistic"] = (
        masks.robust_f_statistics[move.term] if len(masks.robust_f_statistics) else nan
    )
    step["previous_model_hash"] = state["model_hash"]
    state["model_hash"] ^= hash_term(move.term)
    state["step_count"] += 1
    state["additions_tested"] = state["drops_tested"] = False
    masks.in_model[move.term] = move.is_addition
    fill_vector(nan, masks.max_f_statistics)
    fill_vector(nan, masks.robust_f_statistics)
