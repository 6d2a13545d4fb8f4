"""Error rates and power under non-normal errors, and under the models of `correlation=`."""

import os

import numpy as np
import pandas as pd
from scipy import stats

import partialf as pf
from benchmarks.data import load_ames_table
from benchmarks.rates.tables import TableSpec, format_percentages
from tests.noise import (
    ARMA_COEFFICIENTS,
    SAMPLERS,
    NullScenario,
    detect_false_positives,
    estimate_correlated_false_positive_rates,
    estimate_false_interaction_rates,
    estimate_false_positive_rates,
    estimate_resample_false_positive_rate,
)

NULL_SCENARIOS = [
    NullScenario("normal", "normal", 30),
    NullScenario("normal", "normal", 600),
    *(NullScenario("rare genotypes", errors, 2000) for errors in ("lognormal", "t₃", "5% binary")),
    *(NullScenario("lognormal", "lognormal", row_count) for row_count in (600, 70, 30, 20)),
    NullScenario("lognormal", "exponential", 600),
    NullScenario("rare genotypes", "lognormal", 2000, extra_option="10 covariates"),
    NullScenario("rare genotypes", "5% binary", 2000, extra_option="10 covariates"),
    NullScenario("rare genotypes", "single outlier", 500, extra_option="10 covariates"),
    NullScenario("normal", "normal", 600, extra_option="survey weights"),
    NullScenario("lognormal", "lognormal", 600, extra_option="survey weights"),
    NullScenario("rare genotypes", "5% binary", 600, extra_option="survey weights"),
    NullScenario("lognormal", "exponential", 600, extra_option="precision weights"),
    NullScenario("counts", "counts", 200),
    NullScenario("Pareto", "Pareto", 200),
    NullScenario("zero-inflated", "zero-inflated", 200),
    NullScenario("zero-inflated", "zero-inflated", 40),
    NullScenario("t₃", "single outlier", 200, 50),
    NullScenario("20% binary", "20% binary", 20, 20),
    NullScenario("20% binary", "20% binary", 100),
    NullScenario("factors with rare levels", "lognormal", 300, 40),
    NullScenario("rare genotypes", "Pareto", 20_000, 200),
    NullScenario("lognormal", "counts", 20_000, 200),
]
RESAMPLING_SCENARIOS = [
    ("normal", "normal"),
    ("normal", "lognormal"),
    ("lognormal", "lognormal"),
    ("20% binary", "Pareto"),
]
POWER_SCENARIOS = [
    *(("normal", "normal", row_count, "") for row_count in (30, 50, 100, 300, 3000)),
    *(("lognormal", "normal", row_count, "") for row_count in (30, 300)),
    *(("normal", errors, 300, "") for errors in ("exponential", "lognormal")),
    *(("normal", "normal", row_count, "precision weights") for row_count in (60, 400)),
]
PERMUTATION_SCENARIOS = [
    ("normal", "normal", 200),
    ("lognormal", "lognormal", 200),
    ("lognormal", "lognormal", 30),
    ("5% binary", "lognormal", 200),
    ("5% binary", "5% binary", 200),
    ("counts", "counts", 200),
    ("Pareto", "Pareto", 200),
    ("zero-inflated", "t₃", 200),
    ("5% binary", "single outlier", 200),
]
CORRELATION_STRUCTURES = [*ARMA_COEFFICIENTS, "groups", "families"]


def format_scenario_name(candidates, option):
    return f"{candidates}, {option}" if option else candidates


def simulate_null_scenario(scenario, run_count):
    """Estimate the family-wise error rates when no candidate is associated with the response."""
    candidates, errors, row_count, column_count, option = scenario
    rates = format_percentages(estimate_false_positive_rates(scenario, run_count))
    return [
        format_scenario_name(candidates, option),
        errors,
        f"{row_count:,} × {column_count:,}",
        *rates,
    ]


def simulate_permuted_ames(response, run_count):
    """Estimate the family-wise error rates on Ames, with the `response` column permuted."""
    table = load_ames_table()
    rng = np.random.default_rng(0)
    y = table[response].to_numpy(float)
    X = table.drop(columns=list({response, "SalePrice"}))
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    rejections = [detect_false_positives(X, rng.permutation(y), rng) for _ in range(run_count)]
    rates = format_percentages(np.mean(rejections, axis=0))
    return ["Ames", f"shuffled {response}", f"{len(X):,} × {X.shape[1]}", *rates]


def simulate_formula_interactions(run_count):
    """Estimate the family-wise error rates of interaction terms with heteroscedastic errors."""
    rng = np.random.default_rng(0)
    names = [f"g{index}" for index in range(100)]
    formula = f"y ~ ({' + '.join(names)}) * exposed"
    rejections = []
    for _ in range(run_count):
        data = pd.DataFrame(rng.binomial(2, 0.2, (600, 100)), columns=names)
        data["exposed"] = (rng.random(600) < 0.2).astype(float)
        data["y"] = rng.standard_normal(600) * (1 + data.exposed)
        screening = pf.screen(formula, data, covariates=["exposed"])
        rejections.append(
            [
                screening.adjusted_pvalue("holm", calibrate=calibrate).min() <= 0.05
                for calibrate in (False, True)
            ]
        )
    rates = format_percentages(np.mean(rejections, axis=0))
    return ["genotype × exposure", "twice as large if exposed", "600 × 200", *rates, "", ""]


def simulate_correlated_errors(structure, row_count, run_count):
    rates = estimate_correlated_false_positive_rates(structure, row_count, run_count)
    return [structure, str(row_count), *format_percentages(rates)]


def simulate_interaction_tests(errors, run_count):
    return [
        errors,
        *format_percentages(estimate_false_interaction_rates(errors, run_count)),
    ]


def simulate_resampling(candidates, errors, run_count):
    """Estimate the error rate of `resample` for each selection rule, with 0 and 3 true terms."""
    scenario = NullScenario(candidates, errors, 100, 30)
    row = [candidates, errors]
    for rule in {}, {"p_enter": 0.05}, {"criterion": "aic"}:
        null_rate, signal_rate = format_percentages(
            estimate_resample_false_positive_rate(scenario, run_count, signal_count, **rule)
            for signal_count in (0, 3)
        )
        row.append(f"{null_rate} ({signal_rate})")
    return row


def simulate_power(candidates, errors, row_count, option, run_count):
    """Estimate the power of each rule, for an effect with about 50% power without calibration."""
    candidate_count = 1000
    scenario = NullScenario(candidates, errors, row_count, 1, option)
    rng = np.random.default_rng(0)
    critical_t = stats.t.isf(0.025 / candidate_count, row_count - 2)
    rules = {"p_enter": 0.05 / candidate_count}, {"n_candidates": candidate_count}
    detections = []
    for _ in range(run_count):
        X, generate_errors, options = scenario.draw_problem(rng)
        noise = generate_errors()
        x = X[:, 0]
        weights = options.get("weights", np.ones(row_count))
        sqrt_weights = np.sqrt(weights)
        centered_norm = np.linalg.norm(sqrt_weights * (x - np.average(x, weights=weights)))
        y = noise + x * critical_t * (sqrt_weights * noise).std() / centered_norm
        detections.append([bool(pf.forward(X, y, **rule, **options).selected) for rule in rules])
    uncalibrated_power, default_power = np.mean(detections, axis=0)
    return [
        format_scenario_name(candidates, option),
        errors,
        f"{row_count:,}",
        *format_percentages([uncalibrated_power, default_power]),
        f"{default_power / uncalibrated_power:.3f}",
    ]


def simulate_permutation_test(candidates, errors, row_count, run_count):
    """Compute calibrated p / permutation p at three ranks, from 10⁴ permutations per run."""
    rng = np.random.default_rng(0)
    x = SAMPLERS[candidates](rng, row_count)
    y = SAMPLERS[errors](rng, row_count)
    centered_x = x - x.mean()
    statistics = np.empty(0)
    top_permutations = np.empty((0, row_count))
    for _ in range(run_count):
        permutations = np.r_[top_permutations, rng.permuted(np.tile(y, (10_000, 1)), axis=1)]
        batch_statistics = np.abs(permutations @ centered_x)
        statistics = np.r_[statistics, batch_statistics[len(top_permutations) :]]
        top_permutations = permutations[np.argsort(-batch_statistics)[:3000]]
    row = [candidates, errors, str(row_count)]
    for rank in (1000, 100, 10):
        permuted_y = top_permutations[rank - 1]
        permutation_pvalue = np.mean(statistics >= abs(permuted_y @ centered_x) * (1 - 1e-12))
        row.append(f"{pf.screen(x, permuted_y).calibrated_pvalue[0] / permutation_pvalue:.2g}")
    return row


def define_tables():
    ames_responses = ["SalePrice", "Lot Area"] if os.environ.get("PARTIALF_REFERENCE") else []
    return {
        "rates": TableSpec(
            "candidates | errors | shape | Holm, uncalibrated | Holm, calibrated | `stepwise` | "
            "`stepwise`, 3 true terms",
            [
                *((simulate_permuted_ames, response) for response in ames_responses),
                *((simulate_null_scenario, scenario) for scenario in NULL_SCENARIOS),
                (simulate_formula_interactions,),
            ],
            1000,
        ),
        "correlated": TableSpec(
            "errors | rows | Holm, no `correlation` | Holm, `correlation` | "
            "`stepwise`, `correlation` | `stepwise`, date index only",
            [
                (simulate_correlated_errors, structure, row_count)
                for structure in CORRELATION_STRUCTURES
                for row_count in (100, 300)
            ],
        ),
        "interactions": TableSpec(
            "errors | `interact`, uncalibrated | `interact` | `screen_pairs` | `interactions=True`",
            [(simulate_interaction_tests, errors) for errors in ("normal", "lognormal", "t₃")],
        ),
        "resample": TableSpec(
            "candidates | errors | default | `p_enter=0.05` | AIC",
            [(simulate_resampling, *scenario) for scenario in RESAMPLING_SCENARIOS],
            200,
        ),
        "power": TableSpec(
            "candidate | errors | rows | uncalibrated | default | ratio",
            [(simulate_power, *scenario) for scenario in POWER_SCENARIOS],
            4000,
        ),
        "permutations": TableSpec(
            "candidate | errors | rows | at 10⁻³ | at 10⁻⁴ | at 10⁻⁵",
            [(simulate_permutation_test, *scenario) for scenario in PERMUTATION_SCENARIOS],
            100,
        ),
    }
