"""The searches, held-out tests and fits of row splits, in kernels that do not hold the GIL.

Each function returns its results by split index, and omits the splits that its kernel does not
support. The caller processes the omitted splits separately.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import NO_INDICES, Floats, Ints, to_index_array
from partialf.inference.error_model import ErrorModel
from partialf.inference.splits import TrainTestSplit
from partialf.kernels.held_out import compute_held_out_pvalues, predict_nested_fits
from partialf.linalg.problem import Problem
from partialf.runtime.pool import map_parallel
from partialf.search.batch import SearchSpec
from partialf.search.batch_data import (
    CALIBRATION_COST,
    BatchDataProvider,
    get_variance_sample,
    justifies_compilation,
    split_tasks,
    supports_calibration,
    supports_kernels,
    to_ranges,
)
from partialf.search.compiled_searches import run_compiled_searches
from partialf.search.members import IndexSets, Members
from partialf.search.problem import SearchProblem
from partialf.search.strategies import estimate_model_cost, estimate_separate_cost


class CompiledPath(NamedTuple):
    """The `selected` terms of one split's search, and its `steps`."""

    selected: Ints
    steps: NDArray[Any]


class SplitFit(NamedTuple):
    """A fit on the training rows of one split, with the first three fields of `LinearPredictor`."""

    centre: Floats
    mean_response: float
    slopes: Floats
    residuals: Floats
    """(models, test rows): the prediction errors of each nested model, or of the largest alone."""


def run_compiled_splits(
    problem: SearchProblem,
    spec: SearchSpec,
    splits: list[TrainTestSplit],
    term_subsets: list[Ints] | None = None,
) -> dict[int, CompiledPath]:
    """Run `spec` on the training rows of each split, among its entry of any `term_subsets`."""
    members = Members(
        np.zeros(len(splits), np.int64),
        IndexSets.from_arrays([split.train.indices for split in splits]),
        IndexSets.from_arrays(term_subsets) if term_subsets else None,
    )
    result = run_compiled_searches(problem, spec, members, is_split=True)
    _record_rejections(problem.error_model, result.summaries["has_unequal_variances"])
    ranges = zip(
        result.summaries["has_model"].tolist(),
        pairwise(result.get_offsets("term_count").tolist()),
        pairwise(result.get_offsets("step_count").tolist()),
        strict=True,
    )
    return {
        index: CompiledPath(result.terms[slice(*terms)], result.steps[slice(*steps)])
        for index, (has_model, terms, steps) in enumerate(ranges)
        if has_model
    }


def _record_rejections(error_model: ErrorModel, has_unequal_variances: NDArray[np.bool_]) -> None:
    """Add the count of `has_unequal_variances` to the rejections of the variance test."""
    if error_model.variance_test and (count := int(has_unequal_variances.sum())):
        error_model.variance_test.record_tests(count, count)


def list_model_columns(data: Problem, selections: list[Ints]) -> IndexSets:
    """Return the columns of the covariates and then of each of `selections`."""
    term_sets = IndexSets.from_arrays(selections)
    terms = term_sets.indices
    starts = term_sets.starts
    if covariate_count := len(data.covariates):
        covariates = np.tile(data.covariates, len(selections))
        terms = np.insert(terms, starts.repeat(covariate_count), covariates)
        starts = starts + covariate_count * np.arange(len(selections))
    bounds = data.terms.get_bounds(terms)[np.append(starts, len(terms))]
    return IndexSets(data.terms.get_columns(terms), bounds[:-1], bounds[1:])


def _split_fit_tasks(rows: IndexSets, columns: IndexSets, column_cost: float) -> list[Ints]:
    """Return the tasks of the splits whose fit costs less in a kernel than separately."""
    costs = estimate_model_cost(rows.sizes, columns.sizes, columns.sizes, 0)
    is_cheap = costs <= estimate_separate_cost(rows.sizes, columns.sizes)
    indices = np.flatnonzero(is_cheap & (rows.sizes > 0))
    return [indices[task] for task in split_tasks((costs + column_cost * columns.sizes)[indices])]


def run_compiled_tests(
    data: Problem,
    error_model: ErrorModel,
    splits: list[TrainTestSplit],
    selections: list[Ints],
    is_ranked: bool,
) -> dict[int, Floats]:
    """Return `compute_holdout_pvalues` of each split's `selections`, which contain no products.

    If `is_ranked`, only the prefix of `select_testable_terms` is tested.
    """
    is_supported = supports_kernels(data) and supports_calibration(data, error_model)
    if not (is_supported and justifies_compilation(len(splits))):
        return {}
    rows = IndexSets.from_arrays([split.test.indices for split in splits])
    columns = list_model_columns(data, selections)
    covariate_count = len(data.terms.get_columns(data.covariates))
    if is_ranked:
        max_sizes = np.maximum(rows.sizes // 2, covariate_count + 1)
        columns = columns._replace(stops=np.minimum(columns.stops, columns.starts + max_sizes))
    test_counts = columns.sizes - covariate_count
    log_thresholds = np.array(
        list(map(error_model.get_calibration_threshold, test_counts.tolist()))
    )
    sample = get_variance_sample(data, error_model)
    reader = BatchDataProvider(data, gathers_rows=False)
    pvalues = np.ones(len(columns.indices))
    is_complete = np.zeros(len(splits), np.bool_)

    def run_task(indices: Ints) -> None:
        task_columns = columns.select_members(indices)
        batch_data, _owner = reader.read_data(None, task_columns, NO_INDICES)
        flags = np.zeros((2, len(indices)), np.bool_)
        compute_held_out_pvalues(
            batch_data,
            to_ranges(rows.select_members(indices)),
            to_ranges(task_columns),
            covariate_count,
            (log_thresholds[indices], *sample),
            pvalues,
            flags[0],
            flags[1],
        )
        _record_rejections(error_model, flags[0])
        is_complete[indices] = flags[1]

    map_parallel(run_task, _split_fit_tasks(rows, columns, CALIBRATION_COST))
    starts = (columns.starts + covariate_count).tolist()
    stops = columns.stops.tolist()
    return {
        index: pvalues[starts[index] : stops[index]] for index in is_complete.nonzero()[0].tolist()
    }


def fit_compiled_splits(
    problem: SearchProblem,
    splits: list[TrainTestSplit],
    selections: Mapping[int, Ints],
    is_nested: bool,
) -> dict[int, SplitFit]:
    """Fit the covariates and `selections[i]`, which contain no products, on each split i.

    If `is_nested`, residuals are computed for every prefix of the selection.
    """
    data = problem.data
    has_split_data = problem.encodes_each_split or data.row_set.frequencies is not None
    is_supported = selections and not has_split_data and supports_kernels(data)
    if not (is_supported and justifies_compilation(len(selections))):
        return {}
    split_indices = to_index_array(selections)
    train_rows = IndexSets.from_arrays([splits[index].train.indices for index in selections])
    test_rows = IndexSets.from_arrays([splits[index].test.indices for index in selections])
    columns = list_model_columns(data, list(selections.values()))
    covariate_count = len(data.terms.get_columns(data.covariates))
    model_counts = 1 + is_nested * (columns.sizes - covariate_count)
    reader = BatchDataProvider(data, gathers_rows=False)
    centre, slopes = np.empty((2, len(columns.indices)))

    def run_task(indices: Ints) -> dict[int, SplitFit]:
        task_columns = to_ranges(columns.select_members(indices))
        task_rows = test_rows.select_members(indices)
        batch_data, _owner = reader.read_data(None, IndexSets(*task_columns), NO_INDICES)
        residuals = np.empty((len(indices), model_counts[indices].max(), task_rows.sizes.max()))
        means = np.empty(len(indices))
        is_complete = np.zeros(len(indices), np.bool_)
        predict_nested_fits(
            batch_data,
            (to_ranges(train_rows.select_members(indices)), to_ranges(task_rows)),
            task_columns,
            covariate_count,
            residuals,
            (centre, slopes, means),
            is_complete,
        )
        fields = split_indices[indices], *task_columns[1:], model_counts[indices], task_rows.sizes
        return {
            index: SplitFit(centre[start:stop], mean, slopes[start:stop], errors[:count, :size])
            for is_fitted, errors, mean, index, start, stop, count, size in zip(
                is_complete.tolist(),
                residuals,
                means.tolist(),
                *(field.tolist() for field in fields),
                strict=True,
            )
            if is_fitted
        }

    fits: dict[int, SplitFit] = {}
    for task_fits in map_parallel(run_task, _split_fit_tasks(train_rows, columns, 0)):
        fits.update(task_fits)
    return fits
