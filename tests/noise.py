"""Null simulations that estimate false positive rates when F-test assumptions are violated."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import partialf as pf


def _draw_rare_genotypes(rng, shape):
    frequency = np.exp(rng.uniform(np.log(0.002), np.log(0.05), shape[1]))
    return (rng.random(shape) < frequency).astype(np.int8) + (rng.random(shape) < frequency)


def _draw_normal_with_outlier(rng, shape):
    values = rng.standard_normal(shape)
    values[rng.integers(len(values))] = 1000
    return values


def _draw_factors(rng, shape):
    level_weights = 0.5 ** np.arange(8)
    codes = rng.choice(8, shape, p=level_weights / level_weights.sum())
    return pd.DataFrame({f"g{j}": pd.Categorical(codes[:, j]) for j in range(shape[1])})


SAMPLERS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 1, shape),
    "exponential": lambda rng, shape: rng.exponential(1, shape),
    "t₃": lambda rng, shape: rng.standard_t(3, shape),
    "5% binary": lambda rng, shape: 1.0 * (rng.random(shape) < 0.05),
    "20% binary": lambda rng, shape: 1.0 * (rng.random(shape) < 0.2),
    "counts": lambda rng, shape: 1.0 * rng.negative_binomial(0.5, 0.3, shape),
    "Pareto": lambda rng, shape: rng.pareto(1.5, shape),
    "zero-inflated": lambda rng, shape: rng.lognormal(0, 1, shape) * (rng.random(shape) < 0.2),
    "single outlier": _draw_normal_with_outlier,
    "rare genotypes": _draw_rare_genotypes,
    "factors with rare levels": _draw_factors,
}


class NullScenario(NamedTuple):
    """A null scenario in which the errors are independent of every candidate.

    `candidates` and `errors` are distribution names. `extra_option` adds covariates,
    frequencies or weights.
    """

    candidates: str
    errors: str
    row_count: int
    column_count: int = 2000
    extra_option: str = ""

    def draw_problem(self, rng):
        """Return (X, draw_response, options), where `draw_response()` samples a non-constant y."""
        row_count = self.row_count
        options = {}
        scale = 1.0
        X = SAMPLERS[self.candidates](rng, (row_count, self.column_count))
        if self.extra_option == "10 covariates":
            options["covariates"] = rng.standard_normal((row_count, 10))
        elif self.extra_option == "frequencies":
            options["frequencies"] = np.where(rng.random(row_count) < 0.02, 2, 1)
        elif self.extra_option:
            options["weights"] = rng.lognormal(0, 1.2, row_count)
            scale = options["weights"] ** -0.5 if self.extra_option == "precision weights" else 1.0

        def draw_response():
            y = SAMPLERS[self.errors](rng, row_count) * scale
            return y if np.ptp(y) else draw_response()

        return X, draw_response, options


def detect_false_positives(X, errors, rng, **options):
    """Return, for each of four procedures, whether it selects a null column of `X`.

    The procedures are Holm's correction of uncalibrated and of calibrated p-values, `stepwise`,
    and `stepwise` starting from three true terms.
    """
    screening = pf.screen(X, errors, **options)
    true_columns = rng.standard_normal((len(errors), 3))
    y = errors + true_columns @ [8, 4, 2] * errors.std()
    if isinstance(X, pd.DataFrame):
        combined_X = X.assign(**{f"true{j}": true_columns[:, j] for j in range(3)})
        true_terms = set(combined_X.columns[-3:])
    else:
        combined_X, true_terms = np.c_[true_columns, X], {0, 1, 2}
    selected_terms = pf.stepwise(combined_X, y, start=sorted(true_terms), **options).selected
    return [
        np.nanmin(screening.adjusted_pvalue("holm", calibrate=False)) <= 0.05,
        np.nanmin(screening.adjusted_pvalue("holm")) <= 0.05,
        bool(pf.stepwise(X, errors, **options).selected),
        bool(set(selected_terms) - true_terms),
    ]


def estimate_false_positive_rates(scenario, run_count, seed=0):
    """Return the mean of `detect_false_positives`, redrawing X after every 25 responses."""
    rng, outcomes = np.random.default_rng(seed), []
    while len(outcomes) < run_count:
        X, draw_response, options = scenario.draw_problem(rng)
        outcomes += [detect_false_positives(X, draw_response(), rng, **options) for _ in range(25)]
    return np.mean(outcomes, axis=0)


def estimate_resample_false_positive_rate(scenario, run_count, true_count=0, **stopping_rule):
    """Return the fraction of runs in which `resample` reports a null term at p <= 0.05.

    The first `true_count` columns have nonzero coefficients; the remaining columns are null.
    """
    rng = np.random.default_rng(0)
    failure_count = 0
    for _ in range(run_count):
        X, draw_response, options = scenario.draw_problem(rng)
        errors, signal = draw_response(), X[:, :true_count]
        y = errors + (signal / signal.std(axis=0)).sum(axis=1) * errors.std()
        table = pf.resample(X, y, splits=20, rng=rng, **stopping_rule, **options).table
        failure_count += any(table["term"][table["pvalue"] <= 0.05] >= true_count)
    return failure_count / run_count


ARMA_COEFFICIENTS = {
    "AR(1) at 0.5": ([1], [1, -0.5]),
    "AR(1) at 0.9": ([1], [1, -0.9]),
    "random walk": ([1], [1, -1]),
    "AR(2)": ([1], [1, -0.5, -0.3]),
    "MA(1)": ([1, 0.8], [1]),
}


def estimate_correlated_false_positive_rates(case, rows, run_count, columns=2000):
    """Return four false positive rates when candidates and errors have correlation `case`.

    The rates are for Holm's correction without and with `correlation=`, for `stepwise` with
    `correlation=`, and for `stepwise` with only a DatetimeIndex (NaN for grouped rows).
    """
    rng, outcomes, groups = np.random.default_rng(0), [], np.arange(rows) // 5
    kinship = (1.0 * (groups == groups[:, None]) + np.eye(rows)) / 2
    model = {"groups": pf.RandomIntercept(groups), "families": pf.Kinship(kinship)}.get(
        case, pf.AR()
    )
    for _ in range(run_count):
        values = rng.standard_normal((rows + 50, columns + 1))
        if case in ARMA_COEFFICIENTS:
            values = signal.lfilter(*ARMA_COEFFICIENTS[case], values, axis=0)[50:]
        else:
            values = values[:rows] + rng.standard_normal(values.shape)[groups] * (
                1 if case == "groups" else 0.8
            )
        X, y = values[:, 1:], values[:, 0]
        dated_response = pd.Series(y, pd.date_range("2000-01-01", periods=rows))
        outcomes.append(
            [
                *(
                    pf.screen(X, y, correlation=correlation).adjusted_pvalue("holm").min() <= 0.05
                    for correlation in (None, model)
                ),
                bool(pf.stepwise(X, y, correlation=model).selected),
                bool(pf.stepwise(X, dated_response).selected)
                if case in ARMA_COEFFICIENTS
                else np.nan,
            ]
        )
    return np.mean(outcomes, axis=0)


def estimate_false_interaction_rates(errors, run_count):
    """Return four false interaction rates when exposure doubles the error standard deviation.

    The rates are for `screen(interact=)` with uncalibrated and with calibrated FDR, for
    `screen_pairs`, and for `stepwise(interactions=True)`.
    """
    rng, hits = np.random.default_rng(0), []
    for _ in range(run_count):
        X, is_exposed = rng.binomial(2, 0.2, (400, 300)), rng.random(400) < 0.2
        y = SAMPLERS[errors](rng, 400) * (1 + is_exposed)
        screening = pf.screen(X, y, interact=is_exposed)
        X_subset = np.c_[is_exposed, X[:, :30]]
        selection = pf.stepwise(
            X_subset, y + X_subset[:, :4].sum(axis=1) * y.std(), interactions=True
        )
        hits.append(
            [
                *(
                    screening.adjusted_pvalue(calibrate=calibrate).min() <= 0.05
                    for calibrate in (False, True)
                ),
                (pf.screen_pairs(X_subset, y)["fdr"] <= 0.05).any(),
                any(isinstance(term, str) for term in selection.selected),
            ]
        )
    return np.mean(hits, axis=0)
