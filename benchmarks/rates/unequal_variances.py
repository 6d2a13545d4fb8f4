"""Error rates and power if the error variance differs between rows, or values are missing."""

import numpy as np

import partialf as pf
from benchmarks.rates import procedures
from benchmarks.rates.tables import (
    TableSpec,
    average_runs,
    estimate_rate_and_power,
    format_percentages,
    format_rate_and_power,
)
from benchmarks.rates.variance_designs import DESIGNS, SIMULATED_DESIGNS

# The expected z-score of the true term, which gives about 70% power among 60 candidates.
Z_SCORE = 4.0
# `resample` selects on half of the rows, and tests on the other half.
RESAMPLING_Z_SCORE = 6.0
# The designs for the procedures that take longest.
SHORT_DESIGN_LIST = [
    "SD of exp(z / 2)",
    "unobserved row scale",
    "survey weights",
    "Hitters, flipped residuals",
]


def simulate_procedures(design, functions, run_count):
    return [
        design,
        *(simulate_procedure(design, find_terms, run_count) for find_terms in functions),
    ]


def simulate_procedure(design, find_hits, run_count):
    def find_null_hits(rng):
        sample = DESIGNS[design](rng)
        return find_hits(sample.X, sample.draw_response(0), **sample.options)

    def find_effect_hits(rng):
        sample = DESIGNS[design](rng)
        column = sample.X[:, 0].astype(float)
        if find_hits is procedures.find_pair_hits:
            column = (column - column.mean()) * (sample.X[:, 1] - sample.X[:, 1].mean())
        z_score = RESAMPLING_Z_SCORE if find_hits is procedures.find_resampling_hits else Z_SCORE
        y = sample.draw_response(sample.scale_signal(column, z_score))
        return find_hits(sample.X, y, **sample.options)

    return estimate_rate_and_power(find_null_hits, find_effect_hits, run_count)


def simulate_alternatives(design, run_count):
    """Compare the default screen with the classical test, HC3 and weighted least squares."""

    def simulate_run(rng):
        sample = DESIGNS[design](rng)
        null_y = sample.draw_response(0)
        y = sample.draw_response(sample.scale_signal(sample.X[:, 0].astype(float), Z_SCORE))
        variants = [{"calibrate": False}, {}, {"cov": "HC3"}]
        if design in SIMULATED_DESIGNS:
            variants.append({"weights": 1 / sample.variances, "calibrate": False})
        return [
            (
                bool(procedures.find_holm_hits(sample.X, null_y, **sample.options | variant)),
                0 in procedures.find_holm_hits(sample.X, y, **sample.options | variant),
            )
            for variant in variants
        ]

    row = [format_rate_and_power(*rates) for rates in average_runs(simulate_run, run_count)]
    return [design, *row] if design in SIMULATED_DESIGNS else [design, *row, ""]


def simulate_ranking(run_count):
    """Count the true terms in `top(5)`, among 1,995 rare null columns under lognormal errors."""

    def simulate_run(rng):
        frequencies = np.r_[np.full(5, 0.3), rng.uniform(0.002, 0.02, 1995)]
        X = (rng.random((1000, 2000), np.float32) < frequencies).astype(np.int8)
        y = 0.65 * X[:, :5].sum(axis=1) + rng.lognormal(0, 1, 1000)
        return np.count_nonzero(pf.screen(X, y).top(5)["term"] < 5)

    return ["true terms in `top(5)`, of 5", f"{average_runs(simulate_run, run_count):.1f}"]


def simulate_imputed_confounder(run_count):
    def simulate_run(rng):
        z = rng.standard_normal(1000)
        X = z[:, None] + rng.standard_normal((1000, 100))
        y = z + rng.standard_normal(1000)
        z[rng.random(1000) < 0.1] = np.nan
        null_hits = procedures.find_holm_hits(X, y, covariates=z, missing="mean")
        hits = procedures.find_holm_hits(X, y + 0.13 * X[:, 0], covariates=z, missing="mean")
        return bool(null_hits), 0 in hits

    rates = format_rate_and_power(*average_runs(simulate_run, run_count))
    return ['false hits (power) with 10% of a confounder missing, `missing="mean"`', rates]


def simulate_incomplete_responses(run_count):
    def simulate_run(rng):
        Y = rng.standard_normal((400, 30))
        Y[rng.random(Y.shape) < 0.02] = np.nan
        return np.mean(pf.screen(rng.standard_normal((400, 5)), Y, missing="mean").n_obs) / 400

    return [
        'rows used with 2% of each of 30 responses missing, `missing="mean"`',
        *format_percentages([average_runs(simulate_run, run_count)]),
    ]


def define_tables():
    single_pass_functions = [
        procedures.find_fdr_hits,
        procedures.find_stepwise_hits,
        procedures.find_hits_with_selected_covariates,
    ]
    repeated_functions = [
        procedures.find_window_hits,
        procedures.find_permutation_hits,
        procedures.find_pair_hits,
        procedures.find_resampling_hits,
    ]
    return {
        "variance-searches": TableSpec(
            "design | `screen_hits` | `stepwise` | `stepwise`, covariates in `start`",
            [(simulate_procedures, design, single_pass_functions) for design in DESIGNS],
        ),
        "variance-resampling": TableSpec(
            "design | `screen_windows` | `fwer_pvalue` | `screen_pairs` | `resample`",
            [
                (simulate_procedures, design, repeated_functions)
                for design in SHORT_DESIGN_LIST
                if design in DESIGNS
            ],
        ),
        "variance-screens": TableSpec(
            'design | uncalibrated | default | `cov="HC3"` | true weights, uncalibrated',
            [(simulate_alternatives, design) for design in DESIGNS],
        ),
        "ranking-and-missing": TableSpec(
            "measure | value",
            [(simulate_ranking,), (simulate_imputed_confounder,), (simulate_incomplete_responses,)],
        ),
    }
