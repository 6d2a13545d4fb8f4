"""Selection of the model size by prediction error on held-out rows."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.inference.splits import TrainTestSplit
from partialf.search.batch import SearchInput, SearchResult, SearchSpec, run_searches
from partialf.search.compiled_splits import fit_compiled_splits, run_compiled_splits
from partialf.search.innovations import HeldOutErrors, compute_innovations
from partialf.search.prediction import predict_nested_models, remove_held_out_effects
from partialf.search.problem import SearchProblem
from partialf.search.products import TermPair, append_products
from partialf.sources.rows import RowSet

# The initial size limit of forward searches without max_terms.
_INITIAL_SIZE_LIMIT = 32
# An MSE below this fraction of the empty model's MSE is rounding error, so such MSEs are tied.
_PERFECT_FIT_RATIO = 1e-20


class SplitPath(NamedTuple):
    """The nested models of one split's search, evaluated on its test rows."""

    split: TrainTestSplit
    order: Ints
    """The model of size k consists of the covariates and the first k terms of `order`."""
    residuals: Floats
    """The prediction errors, of shape (1 + len(order), test rows)."""
    pairs: list[TermPair]
    """The products that indices in `order` beyond the problem's terms refer to."""

    def get_residuals(self, max_size: int) -> Floats:
        """Return the residuals of sizes 0 to `max_size`, repeating those of the largest model."""
        return self.residuals[np.arange(max_size + 1).clip(max=len(self.order))]


class ErrorCurve(NamedTuple):
    """The held-out mean squared error and its standard error, indexed by model size."""

    mse: Floats
    stderr: Floats


type ErrorEstimator = Callable[[RowSet, list[SplitPath], int], ErrorCurve]
"""Maps all rows, the paths and a maximum model size to an error curve."""


def evaluate_splits(
    problem: SearchProblem,
    spec: SearchSpec,
    splits: list[TrainTestSplit],
    term_subsets: list[Ints] | None = None,
) -> list[SplitPath]:
    """Run `spec` on each split, among its entry of `term_subsets` unless that is None."""
    orders = {
        index: _order_terms(*path)
        for index, path in run_compiled_splits(problem, spec, splits, term_subsets).items()
    }
    paths = {}
    for index, fit in fit_compiled_splits(problem, splits, orders, is_nested=True).items():
        split = splits[index]
        residuals = remove_held_out_effects(problem.data, split, split.test, fit.residuals)
        paths[index] = SplitPath(split, orders[index], residuals, [])
    pending_indices = [index for index in range(len(splits)) if index not in paths]

    def evaluate_path(result: SearchResult, search_input: SearchInput) -> SplitPath:
        split = splits[pending_indices[search_input.spec_index]]
        order = _order_terms(result.selected, result.path.steps)
        train = append_products(search_input.train, result.pairs)
        test = append_products(search_input.encode_rows(split.test), result.pairs)
        residuals = test.y[0] - predict_nested_models(train, test, order)
        residuals = remove_held_out_effects(problem.data, split, split.test, residuals)
        return SplitPath(split, order, residuals, result.pairs)

    specs = [
        spec._replace(
            rows=splits[index].train, allowed_terms=term_subsets[index] if term_subsets else None
        )
        for index in pending_indices
    ]
    pending_paths = run_searches(problem, specs, evaluate_path)
    paths.update(zip(pending_indices, pending_paths, strict=True))
    return [paths[index] for index in range(len(splits))]


def _order_terms(selected_terms: Ints, steps: NDArray[Any]) -> Ints:
    """Return the `selected_terms` of a search, and then its dropped terms from last to first."""
    return np.concatenate((selected_terms, steps["term"][~steps["is_addition"]][::-1]))


def get_initial_size_limit(spec: SearchSpec) -> int:
    """Return the model size at which the search of each split first stops."""
    if spec.direction == "backward":
        return 0
    if spec.max_terms < inf:
        return int(spec.max_terms)
    return max(_INITIAL_SIZE_LIMIT, 2 * spec.min_terms, 2 * len(spec.initial_terms))


def select_model_size(
    problem: SearchProblem,
    spec: SearchSpec,
    splits: list[TrainTestSplit],
    estimate_errors: ErrorEstimator,
    term_subsets: list[Ints] | None = None,
) -> tuple[int, ErrorCurve, list[SplitPath]]:
    """Return the size with the smallest held-out error, the error curve and the paths.

    Without `max_terms`, the size limit of forward searches doubles as long as the upper half of the
    sizes reduces the error by more than 1%.
    """
    is_backward = spec.direction == "backward"
    size_limit = get_initial_size_limit(spec)
    min_size = max(spec.min_terms, 0 if is_backward else len(spec.initial_terms))
    while True:
        paths = evaluate_splits(problem, spec.fix_size(size_limit), splits, term_subsets)
        max_size = int(min(max(len(path.order) for path in paths), spec.max_terms))
        errors = estimate_errors(problem.data.row_set, paths, max(max_size, min_size))
        mse = errors.mse
        size = min_size + int(mse[min_size:].clip(_PERFECT_FIT_RATIO * mse[0]).argmin())
        is_exhausted = is_backward or spec.max_terms < inf or max_size < size_limit
        if is_exhausted or mse[size] >= 0.99 * mse[min_size : size_limit // 2 + 1].min():
            return size, errors, paths
        size_limit *= 2


def compute_fold_errors(row_set: RowSet, paths: list[SplitPath], max_size: int) -> ErrorCurve:
    """Return the mean squared error over all test rows, with its standard error across folds."""
    fold_errors = []
    fold_weights = []
    for _, weights, _, errors in _collect_errors(paths, max_size):
        fold_errors.append(errors**2 @ weights / weights.sum())
        fold_weights.append(weights.sum())
    return _average_errors(np.array(fold_errors), np.array(fold_weights))


def compute_ensemble_errors(row_set: RowSet, paths: list[SplitPath], max_size: int) -> ErrorCurve:
    """Return the out-of-bag error of the averaged models, with its standard error across rows."""
    return _average_errors(*_compute_ensemble_squares(row_set, paths, max_size))


def has_lower_ensemble_error(
    row_set: RowSet, paths: list[SplitPath], baseline_paths: list[SplitPath]
) -> bool:
    """Return whether `paths` improve on `baseline_paths` by more than one standard error.

    Both lists must come from the same splits. Each ensemble is evaluated at its best model size.
    """

    def compute_best_squares(ensemble: list[SplitPath]) -> tuple[Floats, Floats]:
        max_size = max(len(path.order) for path in ensemble)
        squares, weights = _compute_ensemble_squares(row_set, ensemble, max_size)
        return squares[:, (weights @ squares).argmin()], weights

    squares, weights = compute_best_squares(paths)
    baseline_squares, _ = compute_best_squares(baseline_paths)
    reduction = _average_errors((baseline_squares - squares)[:, None], weights)
    return bool(reduction.mse[0] > reduction.stderr[0])


def _compute_ensemble_squares(
    row_set: RowSet, paths: list[SplitPath], max_size: int
) -> tuple[Floats, Floats]:
    """Return the squared mean residuals (rows, sizes) and the weights of all rows ever held out."""
    sums = np.zeros((row_set.size, max_size + 1))
    counts = np.zeros(row_set.size)
    for indices, _, test_counts, errors in _collect_errors(paths, max_size):
        sums[indices] += (errors * test_counts).T
        counts[indices] += test_counts
    is_held_out = counts > 0
    return (sums[is_held_out] / counts[is_held_out, None]) ** 2, row_set.weights[is_held_out]


def _collect_errors(paths: list[SplitPath], max_size: int) -> list[HeldOutErrors]:
    """Return each path's errors of sizes 0 to `max_size`: one-step errors for a time series."""
    blocks = []
    for path in paths:
        indices, row_set = path.split.test
        residuals = path.get_residuals(max_size)
        blocks.append(HeldOutErrors(indices, row_set.weights, row_set.counts, residuals))
    return compute_innovations(blocks) if paths[0].split.scheme.is_series else blocks


def _average_errors(squares: Floats, weights: Floats) -> ErrorCurve:
    """Return the weighted mean of `squares` (units, sizes) over units, and its standard error."""
    mse = np.average(squares, axis=0, weights=weights)
    variance = np.average((squares - mse) ** 2, axis=0, weights=weights)
    return ErrorCurve(mse, np.sqrt(variance / (len(squares) - 1)))
