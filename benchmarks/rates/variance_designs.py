"""Simulated and real data whose error variance differs between rows."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from benchmarks.data import load_dataset

ROW_COUNT = 300
COLUMN_COUNT = 60
# The columns on which the real response is regressed.
REAL_COVARIATES = frozendict(
    Ames=["Gr Liv Area", "Overall Qual"],
    Hitters=["CRBI", "Hits"],
    wheat=["wPt.2866"],
    riboflavin=["XHLA_at"],
)


class Sample(NamedTuple):
    """Candidates `X`, and the distribution of a response that depends on none of them."""

    X: np.ndarray
    variances: np.ndarray
    """The error variance of each row."""
    draw_response: Callable
    """Maps a shift of each row's mean to a response."""
    options: dict

    def scale_signal(self, column, z_score):
        """Return the multiple of `column` whose least-squares slope has the expected `z_score`."""
        weights = self.options.get("weights", np.ones(len(column)))
        covariates = self.options.get("covariates", np.empty((len(column), 0)))
        base = np.column_stack((np.ones(len(column)), covariates))
        sqrt_weights = np.sqrt(weights)
        slopes = np.linalg.lstsq(base * sqrt_weights[:, None], column * sqrt_weights)[0]
        residuals = column - base @ slopes
        scores = weights * residuals
        return column * z_score * np.sqrt(scores**2 @ self.variances) / (scores @ residuals)


def build_normal_sample(rng, X, means, scales, **options):
    y = means + scales * rng.standard_normal(len(X))
    return Sample(X, scales**2, lambda shift: y + shift, options)


def draw_scaled_columns(rng, scales):
    return rng.standard_normal((len(scales), COLUMN_COUNT)) * scales[:, None]


def draw_equal_variances(rng):
    z = rng.standard_normal(ROW_COUNT)
    scales = np.ones(ROW_COUNT)
    return build_normal_sample(rng, draw_scaled_columns(rng, scales), z, scales, covariates=z)


def draw_monotone_variance(rng):
    z = rng.standard_normal(ROW_COUNT)
    scales = np.exp(z / 2)
    return build_normal_sample(rng, draw_scaled_columns(rng, scales), z, scales, covariates=z)


def draw_symmetric_variance(rng):
    z = rng.standard_normal(ROW_COUNT)
    scales = 0.5 + np.abs(z)
    return build_normal_sample(rng, draw_scaled_columns(rng, scales), z, scales, covariates=z)


def draw_class_variance(rng):
    z = 1.0 * (np.arange(ROW_COUNT) < ROW_COUNT // 5)
    scales = 1 + 1.5 * z
    return build_normal_sample(rng, draw_scaled_columns(rng, scales), 4 * z, scales, covariates=z)


def draw_unobserved_scale(rng):
    scales = rng.lognormal(0, 0.5, ROW_COUNT)
    return build_normal_sample(rng, draw_scaled_columns(rng, scales), 0, scales)


def draw_survey_weights(rng):
    scales = np.ones(ROW_COUNT)
    weights = rng.lognormal(0, 1.2, ROW_COUNT)
    return build_normal_sample(rng, draw_scaled_columns(rng, scales), 0, scales, weights=weights)


def draw_poisson_counts(rng):
    """Draw counts whose means are all proportional to the covariate, a sequencing depth."""
    depths = rng.lognormal(1.5, 0.8, ROW_COUNT)
    X = 1.0 * rng.poisson(depths[:, None], (ROW_COUNT, COLUMN_COUNT))
    return Sample(
        X, depths, lambda shift: 1.0 * rng.poisson(depths + shift), {"covariates": depths}
    )


def draw_binary_trait(rng):
    """Draw two populations that differ in both allele frequency and case rate."""
    is_minority = np.arange(2000) < 400
    frequencies = np.where(is_minority, 0.2, 0.02)[:, None]
    X = np.sum(rng.random((2, 2000, COLUMN_COUNT), np.float32) < frequencies, axis=0, dtype=np.int8)
    rates = np.where(is_minority, 0.3, 0.03)
    return Sample(
        X,
        rates * (1 - rates),
        lambda shift: 1.0 * (rng.random(2000) < rates + shift),
        {"covariates": 1.0 * is_minority},
    )


@cache
def fit_real_data(name):
    """Return the numeric candidates, the covariates, the fitted values and the residuals."""
    table, y = load_dataset(name)
    covariates = table[REAL_COVARIATES[name]].to_numpy(float)
    X = table.drop(columns=REAL_COVARIATES[name]).select_dtypes("number").to_numpy(float)
    base = np.column_stack((np.ones(len(y)), covariates))
    fitted_values = base @ np.linalg.lstsq(base, y)[0]
    return X, covariates, fitted_values, y.to_numpy() - fitted_values


def draw_flipped_residuals(name, rng):
    """Draw real columns in random order, with a random sign for each real residual."""
    X, covariates, fitted_values, residuals = fit_real_data(name)
    columns = rng.permutation(X.shape[1])[:COLUMN_COUNT]
    y = fitted_values + residuals * rng.choice([-1, 1], len(residuals))
    return Sample(X[:, columns], residuals**2, lambda shift: y + shift, {"covariates": covariates})


SIMULATED_DESIGNS = frozendict(
    {
        "equal variances": draw_equal_variances,
        "SD of exp(z / 2)": draw_monotone_variance,
        "SD of 0.5 + abs(z)": draw_symmetric_variance,
        "SD by class": draw_class_variance,
        "unobserved row scale": draw_unobserved_scale,
        "Poisson counts": draw_poisson_counts,
        "binary trait by population": draw_binary_trait,
        "survey weights": draw_survey_weights,
    }
)
DESIGNS = SIMULATED_DESIGNS | {
    f"{name}, flipped residuals": partial(draw_flipped_residuals, name)
    for name in REAL_COVARIATES
    if os.environ.get("PARTIALF_REFERENCE")
}
