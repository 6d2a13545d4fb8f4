"""Prediction of the next additions of a search, so that many steps share one pass over X.

Every step still scores every candidate, so a wrong prediction costs time but changes no result.
"""

from math import log

import numpy as np

from partialf.arrays import Floats, Ints, pad_matrix, to_index_array
from partialf.kernels.lookahead import StoppingThresholds, run_approximate_selection
from partialf.linalg.model import Model
from partialf.linalg.subspace import Subspace, subtract_product
from partialf.runtime.sizes import get_block_sizes

# The memory limit of the predicted columns, and of the pilot search's columns.
_MAX_ELEMENTS = 2**23
# The minimum F statistic on the pilot rows at which sampling noise is negligible.
_STRONG_F_STATISTIC = 25
# Scattered reads cost several times as much per element as a pass. The pilot search therefore
# reads this fraction of X, or twice as much if that fits in cache.
_PILOT_FRACTION = 1 / 32
# The maximum column count of a pilot search. More columns do not reduce the number of passes.
_MAX_PILOT_COLUMNS = 1024


def predict_next_columns(
    subspace: Subspace,
    model: Model,
    effects: Floats,
    term: int,
    max_steps: int,
    min_f_statistic: float,
) -> Ints:
    """Return the columns of `term` and of up to `max_steps` − 1 predicted later additions.

    `effects` has each column's current effect, or zero if it is ineligible. The largest effects
    often belong to nearly collinear columns, so a pilot search runs on these columns until its F
    is far below `min_f_statistic`. Columns that `subspace` already spans are omitted.
    """
    X = subspace.X
    terms = model.terms
    row_count = X.row_set.size
    sizes = get_block_sizes()
    magnitudes = np.abs(effects)
    start, stop = terms.get_column_range(term)
    first_column = start + int(magnitudes[start:stop].argmax())
    magnitudes[first_column] = np.inf
    # The cross products must stay small relative to X, and the vectors must fit in memory.
    size_limit = min(row_count // 16, X.column_count // 4, _MAX_ELEMENTS // row_count)
    block_size = max(sizes.lookahead_columns, min(sizes.max_lookahead_columns, size_limit))
    step_count = min(max_steps, block_size)
    columns = np.arange(start, stop)
    if (
        step_count > 1
        and X.cost.shares_reads
        and (eligible_count := np.count_nonzero(magnitudes)) > 1
    ):
        pilot_width, rows = _plan_pilot(subspace, model, step_count, effects.item(first_column))
        pilot_width = min(pilot_width, int(eligible_count))
        pilot_columns = magnitudes.argpartition(-pilot_width)[-pilot_width:]
        pilot_columns.sort()
        vectors = _read_residual_columns(subspace, model, pilot_columns, rows)
        selected_indices = np.empty(step_count, np.int64)
        selected_indices[0] = pilot_columns.searchsorted(first_column)
        thresholds = _compute_stopping_thresholds(subspace, model, min_f_statistic, *vectors.shape)
        workspace = np.empty(vectors.shape, np.float32), np.empty((step_count + 1, pilot_width))
        selected_count = run_approximate_selection(
            vectors, effects[pilot_columns], model.rss, thresholds, workspace, selected_indices
        )
        columns = pilot_columns[selected_indices[:selected_count]]
        if not terms.all_single_column:
            next_terms = to_index_array(dict.fromkeys(terms.column_terms[columns].tolist()))
            columns = terms.get_columns(next_terms[terms.get_bounds(next_terms)[:-1] < step_count])
    return columns[~subspace.is_spanned[columns]]


def _plan_pilot(
    subspace: Subspace, model: Model, step_count: int, best_effect: float
) -> tuple[int, slice]:
    """Return the column count and the rows of a pilot search of `step_count` steps."""
    X = subspace.X
    row_count = X.row_set.size
    sizes = get_block_sizes()
    if X.cost.is_remote:
        element_budget = X.scheduler.get_batch_width(1)
    else:
        base_budget = int(row_count * X.column_count * _PILOT_FRACTION)
        cached_budget = min(2 * base_budget, sizes.tile_elements // 2)
        element_budget = min(max(base_budget, cached_budget), _MAX_ELEMENTS)
    # Sampling noise determines the order of weak candidates, and a row subset cannot reproduce it.
    # Reading all rows then justifies exceeding the budget by a small factor.
    is_weak = best_effect**2 * sizes.pilot_rows < _STRONG_F_STATISTIC * model.rss
    uses_all_rows = is_weak and 3 * step_count * row_count <= 5 * element_budget
    stride = 1 if uses_all_rows else max(row_count // sizes.pilot_rows, 1)
    # Unused earlier predictions cover some steps, and fewer new steps need fewer pilot columns.
    unused_count = subspace.dimension - model.rank - 1
    useful_width = 8 * max(step_count - unused_count, step_count // 4) ** 2
    width = min(element_budget * stride // row_count, useful_width, _MAX_PILOT_COLUMNS)
    width = max(width, 3 * step_count)
    # Projecting the pilot columns on a large model must cost less than the next pass over X.
    break_even_width = sizes.lookahead_columns * X.column_count * stride // subspace.dimension // 2
    width = min(width, max(break_even_width, 3 * sizes.lookahead_columns))
    return width, slice(0, row_count, stride)


def _compute_stopping_thresholds(
    subspace: Subspace, model: Model, min_f_statistic: float, pilot_width: int, pilot_rows: int
) -> StoppingThresholds:
    """Return the thresholds below which the steps of a pilot search of this shape are noise."""
    X = subspace.X
    df_resid = float(X.row_set.n_obs - model.rank)
    min_steps = get_block_sizes().lookahead_columns
    if X.cost.is_remote:  # A wrong prediction costs little relative to a remote read.
        return df_resid, min_f_statistic / 2, min_steps, 0.0, 0.0
    max_null_f_statistic = 2 * log(X.column_count)
    # On a row subset, each step adds sampling error to the effect of every other candidate. The
    # largest squared error is about this fraction of the explained sum of squares.
    error_fraction = 1.5 * log(pilot_width) * (1 / pilot_rows - 1 / X.row_set.size)
    return df_resid, min_f_statistic / 2, min_steps, max_null_f_statistic, error_fraction


def _read_residual_columns(subspace: Subspace, model: Model, columns: Ints, rows: slice) -> Floats:
    """Return the residuals of `columns` on `model`, restricted to `rows`."""
    vectors = subspace.X.read_whitened_columns(columns, rows)
    basis = pad_matrix(model.factorization.basis, model.rank, subspace.dimension)
    fitted_coordinates = subspace.get_vectors(columns) @ basis.T @ basis
    subtract_product(vectors, fitted_coordinates, np.ascontiguousarray(subspace.basis[:, rows]))
    return vectors
