"""The normality check of calibration on a device, so that the host reads fewer columns."""

import numpy as np

from partialf.arrays import Flags, Floats
from partialf.backends.device import DeviceBackend
from partialf.inference.calibration import is_nearly_normal, normalize_vectors
from partialf.inference.error_model import ErrorModel
from partialf.inference.test_batch import PairTests
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.runtime.pool import map_parallel, split_range


def mark_accurate_tests(
    problem: Problem,
    model: Factorization,
    error_model: ErrorModel,
    pairs: PairTests,
    variance_ratios: Floats,
) -> Flags:
    """Return a mask of `pairs` that need no calibration. Without a device, it is all False.

    `variance_ratios` has the result of the variance test for each response of `model`.
    """
    backend, terms, row_set = problem.X.backend, problem.terms, problem.row_set
    is_accurate = terms.is_simple[pairs.term] & (variance_ratios[pairs.response] == 1)
    if not (
        isinstance(backend, DeviceBackend)
        and error_model.is_exchangeable(row_set)
        and is_accurate.any()
    ):
        return np.zeros_like(is_accurate)
    pairs = pairs.select_pairs(is_accurate)
    distinct_terms, term_indices = np.unique(pairs.term, return_inverse=True)
    cubes, fourth_powers = backend.compute_residual_powers(
        model.basis, terms.starts[distinct_terms]
    )
    term_moments = np.abs([cubes * np.sqrt(row_set.n_obs), fourth_powers * row_set.n_obs - 3]).T
    responses, response_indices = np.unique(pairs.response, return_inverse=True)
    residual_moments = map_parallel(
        lambda batch: normalize_vectors(model.residuals[responses[batch]], row_set),
        split_range(len(responses), problem.X.scheduler.get_batch_width(row_set.size)),
    )
    is_accurate[is_accurate] = is_nearly_normal(
        term_moments[term_indices],
        np.concatenate(residual_moments)[response_indices],
        pairs.tests.partial_r2,
        row_set,
    )
    return is_accurate
