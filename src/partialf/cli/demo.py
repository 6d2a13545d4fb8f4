"""``partialf demo``: recover a few true predictors from thousands of simulated candidates."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

import partialf as pf

_ROW_COUNT = 1000
_COLUMN_COUNT = 10_000
_EFFECTS = (1.0, -0.8, 0.6, -0.4, 0.3, 0.2)


def _time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result and duration in milliseconds of `function`, after one warm-up call."""
    function()
    start = perf_counter()
    return function(), 1000 * (perf_counter() - start)


def run_demo() -> None:
    """Simulate a data set, and print the results of a screen and a stepwise selection."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((_ROW_COUNT, _COLUMN_COUNT))
    true_terms = rng.choice(_COLUMN_COUNT, len(_EFFECTS), replace=False).tolist()
    true_effects = dict(zip(true_terms, _EFFECTS, strict=True))
    y = X[:, true_terms] @ _EFFECTS + rng.standard_normal(_ROW_COUNT)
    print(
        f"{_ROW_COUNT:,} rows and {_COLUMN_COUNT:,} candidates, of which {len(true_terms)} are "
        "true predictors of the response."
    )
    print("The first run compiles the kernels, which takes about ten seconds.\n", flush=True)

    top_tests, milliseconds = _time_call(lambda: pf.screen(X, y).top(8))
    print(f"Screening took {milliseconds:.0f} ms. The most significant single-column tests:\n")
    columns = {name: top_tests[name] for name in ("term", "f", "pvalue")}
    indicators = ["yes" if term in true_effects else "no" for term in top_tests["term"].tolist()]
    print(pf.Table({**columns, "true predictor": indicators}))

    selection, milliseconds = _time_call(lambda: pf.stepwise(X, y))
    print(f"\nStepwise selection took {milliseconds:.0f} ms. Estimated and true effects:\n")
    estimates = dict(zip(selection.selected, selection.fit.coef[1:], strict=True))
    terms = list(estimates | true_effects)
    comparison = {
        "term": terms,
        "estimate": [estimates.get(term, np.nan) for term in terms],
        "true effect": [true_effects.get(term, 0.0) for term in terms],
    }
    print(pf.Table(comparison))
    true_positive_count = len(estimates.keys() & true_effects.keys())
    print(
        f"\nIt selected {true_positive_count} of the {len(true_terms)} true predictors, and "
        f"{len(estimates) - true_positive_count} other terms."
    )
