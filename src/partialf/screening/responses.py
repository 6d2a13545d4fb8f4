"""Checks that a single response has nonzero total and residual variance."""

from math import sqrt

import numpy as np

from partialf.linalg.absorption import absorb_wide_factors
from partialf.linalg.model import Model
from partialf.linalg.problem import Problem
from partialf.screening.planner import NothingToExplainError, fit_testable_responses


def check_response_varies(problem: Problem, model: Model) -> None:
    """Raise `NothingToExplainError` if the response of `problem`, fitted by `model`, is constant.

    `model` may have absorbed factors, but `problem` must not.
    """
    total_norm = sqrt(model.compute_total_squares(model.has_intercept))
    if total_norm > model.coordinates.response_tolerance.item(0):
        return
    # A response that is constant only within the levels of an absorbed factor is a perfect fit.
    response, tolerance = problem.whiten_responses()
    if np.linalg.norm(response) <= tolerance.item() or problem.transform:
        raise NothingToExplainError(True)


def check_response_has_residual(problem: Problem) -> None:
    """Raise `NothingToExplainError` if the intercept and the covariates fit the response."""
    fit_testable_responses(absorb_wide_factors(problem, problem.covariates)[0], is_required=True)
