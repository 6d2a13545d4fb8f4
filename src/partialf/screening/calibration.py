"""Calibration of significant tests: read their columns and pass them to the error model."""

import numpy as np

from partialf.arrays import Floats, Ints, find_distinct_indices
from partialf.inference.calibration import CalibrationRequests, ProjectionBasis, normalize_vectors
from partialf.inference.error_model import ErrorModel
from partialf.inference.observed_calibration import ObservedVectors
from partialf.inference.test_batch import PairTests
from partialf.inference.variance import VarianceEstimate
from partialf.linalg.absorption import get_absorber
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.matrix.terms import Terms
from partialf.runtime.pool import split_range
from partialf.screening.candidates import gather_terms

# Each batch of terms reprocesses the residuals. To amortise this cost, a batch of tall columns may
# exceed the cache size.
_MIN_BATCH_WIDTH = 8
_MAX_BATCH_ELEMENTS = 2**22


def deflate_f_statistics(f: Floats, inflation: Floats) -> Floats:
    """Return the upper limits on `f` for tests with ln p above the calibration threshold.

    These tests affect the false discovery rate if unequal variances inflate many F statistics.
    """
    return np.where(inflation > 1, f / inflation, np.inf)


def estimate_variances(
    problem: Problem, model: Factorization, error_model: ErrorModel, responses: Ints | None = None
) -> VarianceEstimate:
    """Test the error variances of each response of `model`, or of the subset `responses`."""
    basis = ProjectionBasis(model.basis, None, get_absorber(problem))
    response_count, scheduler = len(model.residuals), problem.X.scheduler
    if response_count == 1:
        return error_model.estimate_variances(problem.row_set, basis, model.residuals, True)
    responses = np.arange(response_count) if responses is None else np.unique(responses)
    estimate = VarianceEstimate.create_constant(response_count, 1.0)

    def estimate_batch(batch: slice) -> None:
        indices = responses[batch]
        estimate.ratios[indices], estimate.inflation[indices] = error_model.estimate_variances(
            problem.row_set, basis, model.residuals[indices], True
        )

    batch_size = max(scheduler.get_batch_width(problem.row_set.size), _MIN_BATCH_WIDTH)
    scheduler.map_blocks(estimate_batch, split_range(len(responses), batch_size))
    return estimate


def calibrate_pairs(
    problem: Problem,
    model: Factorization,
    error_model: ErrorModel,
    pairs: PairTests,
    variances: VarianceEstimate | None = None,
) -> Floats:
    """Return the upper limit on the F of each of `pairs`, which are sorted by term.

    The pairs are classical tests of the terms of `problem` against the responses of `model`.
    `variances` is the result of `estimate_variances`, and is computed if None.
    """
    if variances is None:
        variances = estimate_variances(problem, model, error_model, pairs.response)
    ratios = variances.ratios
    X, terms, row_set = problem.X, problem.terms, problem.row_set
    tests = pairs.tests
    requests = CalibrationRequests(
        pairs.term, pairs.response, tests.partial_r2, tests.df_num, tests.df_resid
    )
    limits = np.empty(len(requests.term))
    is_interaction = terms.is_interaction[requests.term]
    batch_width = max(
        X.scheduler.get_batch_width(2 * row_set.size),
        min(_MIN_BATCH_WIDTH, _MAX_BATCH_ELEMENTS // row_set.size),
    )

    def calibrate_batch(batch: Ints) -> None:
        """Calibrate the requests of several main effects, or of one interaction."""
        start, stop = requests.term.searchsorted([batch[0], batch[-1] + 1])
        has_parents = bool(terms.is_interaction[batch[0]])
        indices = start + (is_interaction[start:stop] == has_parents).nonzero()[0]
        null_model, responses = model, requests.response[indices]
        if has_parents:
            vectors, tolerances, _, (parent_width,) = gather_terms(problem, batch)
            null_model = model.copy(responses, parent_width)
            null_model.add_columns(vectors[:parent_width], tolerances[:parent_width])
            responses, columns = np.arange(len(indices)), vectors[parent_width:]
            layout = Terms(1, np.array([0, len(columns)]))
        else:
            columns = X.read_whitened_columns(terms.get_columns(batch))
            layout = Terms(len(batch), terms.get_bounds(batch))
        basis = ProjectionBasis(null_model.basis, None, get_absorber(problem))
        normalize_vectors(columns, row_set)
        basis.project_out(columns)
        for block in split_range(len(indices), max(batch_width, 64)):
            subset = requests.select_requests(indices[block])
            used_responses = find_distinct_indices(responses[block])
            local_responses = used_responses.searchsorted(responses[block])
            term_indices = batch.searchsorted(subset.term)
            used_terms = find_distinct_indices(term_indices)
            local_terms = used_terms.searchsorted(term_indices)
            limits[indices[block]] = error_model.calibrate_tests(
                row_set,
                basis,
                null_model.residuals[used_responses],
                (columns[layout.get_columns(used_terms)], layout.get_bounds(used_terms)),
                subset._replace(term=local_terms, response=local_responses),
                has_parents,
                None if has_parents else ratios[used_responses],
            )

    main_effects = terms.split_batches(
        find_distinct_indices(requests.term[~is_interaction]), batch_width
    )
    interactions = find_distinct_indices(requests.term[is_interaction])[:, None]
    X.scheduler.map_blocks(calibrate_batch, [*main_effects, *interactions])
    return limits


def calibrate_observed_pairs(
    problem: Problem, model: Factorization, error_model: ErrorModel, pairs: PairTests
) -> Floats:
    """Return `calibrate_pairs` for single columns that are each tested on their observed rows.

    The rows must be unweighted and independent, and no test may be flagged for a recheck.
    """
    X, row_set, tests = problem.X, problem.row_set, pairs.tests
    requests = CalibrationRequests(
        pairs.term, pairs.response, tests.partial_r2, tests.df_num, tests.df_resid
    )
    basis, residuals = np.ascontiguousarray(model.basis), np.ascontiguousarray(model.residuals)

    def calibrate_batch(batch: slice) -> Floats:
        subset = requests.select_requests(batch)
        terms, column_indices = np.unique(subset.term, return_inverse=True)
        columns = X.read_columns(problem.terms.starts[terms])
        if row_set.is_centred:  # Subtracting an observed value prevents cancellation.
            columns -= columns[np.arange(len(terms)), np.isnan(columns).argmin(axis=1), None]
        observed = ObservedVectors.from_columns(
            basis, residuals, columns, np.column_stack((column_indices, subset.response))
        )
        return error_model.calibrate_observed_tests(observed, subset, row_set.has_constant)

    # A batch is 4 times the cache size, to amortise the Python calls between kernels.
    batch_size = X.scheduler.get_batch_width((model.rank + 2) * row_set.size // 4)
    batches = split_range(len(pairs.term), batch_size)
    return np.concatenate(X.scheduler.map_blocks(calibrate_batch, batches))
