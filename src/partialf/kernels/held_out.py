"""Tests and predictions on the held-out rows of many splits, without holding the GIL.

Split i uses the response 0 and the columns ``columns.indices[columns.starts[i]:columns.stops[i]]``,
of which the first `covariate_count` are covariates. A split whose fit is not of full rank has False
in `is_complete` (splits,), and the caller must evaluate that split separately. Floating-point
arrays are float64 in C order.
"""

from math import exp, inf

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.addressing import view_elements
from partialf.kernels.batch_state import (
    CONSTANT_PRODUCTS,
    SHIFTS,
    BatchData,
    IndexRanges,
    fit_columns,
    load_rows,
)
from partialf.kernels.f_distribution import compute_log_f_tail
from partialf.kernels.model import RANK, get_rss
from partialf.kernels.move_calibration import (
    calibrate_drop,
    estimate_variance_ratio,
    select_variance_sample,
)
from partialf.kernels.vectors import add_scaled_vector, fill_vector, scale_vector
from partialf.runtime.jit import allocating_kernel


@allocating_kernel
def compute_held_out_pvalues(
    data: BatchData,
    test_rows: IndexRanges,
    columns: IndexRanges,
    covariate_count: int,
    calibration: tuple[Floats, Ints, Floats],
    pvalues: Floats,
    has_unequal_variances: Flags,
    is_complete: Flags,
) -> None:
    """Overwrite `pvalues` with the Bonferroni-adjusted calibrated p of each selected column.

    `pvalues` has the layout of ``columns.indices``. `calibration` holds the ln p (splits,) at or
    below which a test is calibrated, and then the last two arguments of `select_variance_sample`.
    `data` must be unweighted and have an intercept. Also overwrites the flags (splits,).
    """
    log_thresholds, sample_positions, sample_columns = calibration
    for split in range(len(is_complete)):
        rows = load_rows(data, test_rows.indices[test_rows.starts[split] : test_rows.stops[split]])
        start = columns.starts[split]
        split_columns = columns.indices[start : columns.stops[split]]
        is_valid, model, _ = fit_columns(data, rows, split_columns, 0)
        qr, responses, model_terms = model
        if not (is_valid and get_rss(responses)):
            continue
        rank = model_terms.counts[RANK]
        df_resid = rows.n_obs - rank
        sample = select_variance_sample(rows.indices, sample_positions, sample_columns)
        variance_ratio = 0.0  # The variances are tested at the first significant column.
        for position in range(1 + covariate_count, rank):
            rss_change = model_terms.solution[0, position] ** 2 / model_terms.solution[1, position]
            f_statistic = rss_change / get_rss(responses) * df_resid
            limit = inf
            if compute_log_f_tail(f_statistic, 1.0, df_resid) <= log_thresholds[split]:
                if not variance_ratio:
                    basis = qr.Q[:rank]
                    variance_ratio = estimate_variance_ratio(basis, responses.residuals, sample)
                limit = calibrate_drop(model, position, variance_ratio, sample)
            f_statistic = limit if limit < f_statistic else f_statistic
            pvalue = exp(compute_log_f_tail(f_statistic, 1.0, df_resid))
            pvalues[start + position - 1] = min(pvalue * (rank - 1 - covariate_count), 1.0)
        has_unequal_variances[split] = sample.rejection_count[0] > 0
        is_complete[split] = True


@allocating_kernel
def predict_nested_fits(
    data: BatchData,
    rows: tuple[IndexRanges, IndexRanges],
    columns: IndexRanges,
    covariate_count: int,
    residuals: Floats,
    coefficients: tuple[Floats, Floats, Floats],
    is_complete: Flags,
) -> None:
    """Fit each prefix of a split's columns on its training rows, and predict its test rows.

    `rows` holds the training rows and the test rows. ``residuals[split, k, i]`` receives the error
    at test row i of the fit of the covariates and k further columns; the last k is overwritten with
    the errors of each larger fit. `coefficients` receives the `LinearPredictor` of all columns: its
    centre and slopes in the layout of ``columns.indices``, and its mean response (splits,).
    """
    centre, slopes, mean_responses = coefficients
    train_rows, test_rows = rows
    for split in range(len(is_complete)):
        train = load_rows(
            data, train_rows.indices[train_rows.starts[split] : train_rows.stops[split]]
        )
        split_columns = columns.indices[columns.starts[split] : columns.stops[split]]
        is_valid, model, statistics = fit_columns(data, train, split_columns, 0)
        if not is_valid:
            continue
        qr, responses, model_terms = model
        test_indices = test_rows.indices[test_rows.starts[split] : test_rows.stops[split]]
        rank = model_terms.counts[RANK]
        intercept_count = int(data.is_centred)
        test_values = np.empty((rank + 1, len(test_indices)))
        fill_vector(1.0, test_values[0])
        errors = test_values[rank]
        response_shift = data.responses[0, train.anchor_row] if data.is_centred else 0.0
        for i in range(len(test_indices)):
            errors[i] = data.responses[0, test_indices[i]] - response_shift
            for j in range(len(split_columns)):
                address = data.column_addresses[split_columns[j]]
                value = view_elements(address + data.row_offsets[test_indices[i]], 1, errors)[0]
                test_values[intercept_count + j, i] = value - statistics[SHIFTS, j]
        base_rank = intercept_count + covariate_count
        for fitted_rank in range(rank + 1):
            # Each basis vector changes the coefficients by its effect times a row of R⁻ᵀ.
            for position in range(fitted_rank):
                effect = responses.effects[0, fitted_rank - 1]
                coefficient_change = effect * qr.inverse_factor[fitted_rank - 1, position]
                add_scaled_vector(-coefficient_change, test_values[position], errors)
            if fitted_rank >= base_rank:
                size = min(fitted_rank - base_rank, residuals.shape[1] - 1)
                scale_vector(1.0, errors, residuals[split, size])
        mean_scale = intercept_count / train.constant_norm
        for j in range(len(split_columns)):
            index = columns.starts[split] + j
            centre[index] = statistics[SHIFTS, j] + mean_scale * statistics[CONSTANT_PRODUCTS, j]
            slopes[index] = model_terms.solution[0, intercept_count + j]
        mean_responses[split] = response_shift
        if data.is_centred:
            mean_responses[split] += mean_scale * responses.effects[0, 0]
        is_complete[split] = True
