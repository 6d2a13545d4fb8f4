"""The average of the models of many splits, and their predictions for held-out rows."""

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.inference.prediction import LinearPredictor
from partialf.inference.splits import RowSelection, TrainTestSplit
from partialf.linalg.problem import Problem
from partialf.runtime.pool import split_range
from partialf.search.batch import map_separate_fits
from partialf.search.compiled_splits import SplitFit, fit_compiled_splits, list_model_columns
from partialf.search.prediction import fit_predictor, predict_rows, remove_held_out_effects
from partialf.search.problem import SearchProblem
from partialf.search.products import TermPair, append_products

_TYPICAL_MODEL_COLUMNS = 16


def estimate_model_elements(data: Problem) -> int:
    """Return the typical number of elements of `data` that the model of one split reads."""
    return data.row_set.size * _TYPICAL_MODEL_COLUMNS


def average_fits(
    problem: SearchProblem,
    pairs: list[TermPair],
    terms: Ints,
    splits: list[TrainTestSplit],
    selections: list[Ints],
) -> tuple[LinearPredictor, Floats]:
    """Fit each split's `selections` on its training rows, and return two averages of the fits.

    The first result is the mean predictor, on the columns of the covariates and then of `terms`,
    without variance information. The second result is each row's mean prediction over the splits
    that hold out the row, or NaN if no split does.

    Term indices beyond those of `problem` refer to `pairs`.
    """
    data = append_products(problem.data, pairs)
    input_data = data.untransformed or data
    fits = {} if pairs else fit_compiled_splits(problem, splits, dict(enumerate(selections)), False)

    def fit_split(index: int) -> None:
        members = np.concatenate((data.covariates, selections[index]))
        fits[index] = _fit_split(problem, pairs, data, splits[index], members)

    pending_indices = [index for index in range(len(splits)) if index not in fits]
    map_separate_fits(fit_split, pending_indices, data, "fits", estimate_model_elements(data))
    centres, mean_responses, slopes, residuals = zip(
        *(fits[index] for index in range(len(splits))), strict=True
    )

    columns = data.terms.get_columns(np.concatenate((data.covariates, terms)))
    centre = _compute_centre(data, columns)
    output_indices = np.zeros(data.X.column_count, np.int64)
    output_indices[columns] = np.arange(len(columns))
    indices = output_indices[list_model_columns(data, selections).indices]
    all_slopes = np.concatenate(slopes)
    # A term that a selection omits has a slope of zero.
    mean_slopes = np.bincount(indices, all_slopes, len(columns)) / len(splits)
    centre_correction = all_slopes @ (centre[indices] - np.concatenate(centres))
    mean_response = float(sum(mean_responses) + centre_correction) / len(splits)
    no_variances = np.empty(0), np.empty((0, len(columns)))
    predictor = LinearPredictor(centre, mean_response, mean_slopes, *no_variances, None)

    test_rows = np.concatenate([split.test.indices for split in splits])
    row_count = input_data.row_set.size
    residual_sums = np.bincount(test_rows, np.concatenate(residuals, axis=1)[0], row_count)
    return predictor, input_data.y[0] - residual_sums / np.bincount(test_rows, None, row_count)


def _compute_centre(data: Problem, columns: Ints) -> Floats:
    """Return the weighted means of `columns`, or zeros if the model has no intercept."""
    row_set = data.row_set
    centre = np.zeros(len(columns))
    if row_set.is_centred:
        total_weight = row_set.constant_norm**2
        for batch in split_range(len(columns), data.X.scheduler.get_batch_width(row_set.size)):
            centre[batch] = data.X.read_columns(columns[batch]) @ row_set.weights / total_weight
    return centre


def _fit_split(
    problem: SearchProblem,
    pairs: list[TermPair],
    data: Problem,
    split: TrainTestSplit,
    members: Ints,
) -> SplitFit:
    """Fit the terms `members` of `data`, which is `problem` with the products of `pairs`."""
    encode_rows = problem.create_row_encoder(split.train)
    predictor = fit_predictor(append_products(encode_rows(split.train), pairs), members)
    if problem.encodes_each_split:
        # The split has different levels, knots and means. Regressing its predictions on `data`
        # converts its coefficients to the common encoding.
        all_rows = RowSelection(np.arange(data.row_set.size), data.row_set)
        split_data = append_products(encode_rows(all_rows), pairs)
        residuals = data.y - predict_rows(predictor, split_data, members)
        remainder = remove_held_out_effects(data, split, all_rows, residuals)
        predictor = fit_predictor(data._replace(y=data.y - remainder), members)
    else:
        input_data = data.untransformed or data
        residuals = input_data.y - predict_rows(predictor, input_data, members)
    test_residuals = residuals[:, split.test.indices]
    slopes = predictor.projected_coefficients
    return SplitFit(predictor.centre, predictor.mean_response, slopes, test_residuals)
