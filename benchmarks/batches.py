"""Benchmarks of `select_many`, each timed from the call to its table."""

import numpy as np
import pandas as pd
from sklearn.linear_model import orthogonal_mp

import partialf as pf
from benchmarks.data import SEED, generate_correlated_data
from benchmarks.peers import Peer
from benchmarks.registry import Benchmark, register_benchmark

STEP_COUNT = 10
GROUP_STEP_COUNT = 5


def generate_responses(shape, response_count):
    """Return (X, Y). Each response has `STEP_COUNT` effects and standard normal noise."""
    X = generate_correlated_data(*shape)[0]
    rng = np.random.default_rng(SEED + 2)
    Y = rng.standard_normal((len(X), response_count))
    for y in Y.T:
        columns = rng.choice(X.shape[1], STEP_COUNT, replace=False)
        y += X[:, columns] @ rng.uniform(0.5, 1.5, STEP_COUNT)
    return X, Y


@register_benchmark(
    "`select_many`, 100 responses, 10 steps", (1000, 20_000), response_count=100, target=8
)
@register_benchmark(
    "`select_many`, 1,000 responses, 10 steps", (600, 1300), response_count=1000, target=15
)
def create_response_benchmark(shape, response_count, target):
    X, Y = generate_responses(shape, response_count)
    uses_gram = response_count > X.shape[1] / STEP_COUNT
    normalized_X = X / np.linalg.norm(X, axis=0)
    peer = Peer(
        "`orthogonal_mp`, Gram matrix" if uses_gram else "`orthogonal_mp`",
        lambda: orthogonal_mp(normalized_X, Y, n_nonzero_coefs=STEP_COUNT, precompute=uses_gram),
    )
    options = {"direction": "forward", "p_enter": 1, "max_terms": STEP_COUNT}
    return Benchmark(lambda: pf.select_many(X, Y, **options).table, {peer: target})


@register_benchmark("`select_many`, 1,000 responses, default rule", (600, 1300))
def create_default_rule_benchmark(shape):
    X, Y = generate_responses(shape, 1000)
    peer = Peer("loop over `stepwise`", lambda: [pf.stepwise(X, y).selected for y in Y.T])
    return Benchmark(lambda: pf.select_many(X, Y).table, {peer: 8})


@register_benchmark("`select_many`, 5,000 unsorted groups, 5 steps", (1_000_000, 20))
def create_group_benchmark(shape):
    X, y = generate_correlated_data(*shape, GROUP_STEP_COUNT)
    groups = np.random.default_rng(SEED + 2).integers(5000, size=len(y))
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, store=groups)
    group_rows = table.groupby("store").indices.values()
    arrays = [(X[rows] / np.linalg.norm(X[rows], axis=0), y[rows]) for rows in group_rows]
    peer = Peer(
        "loop over `orthogonal_mp`",
        lambda: [orthogonal_mp(*pair, n_nonzero_coefs=GROUP_STEP_COUNT) for pair in arrays],
    )
    options = {"direction": "forward", "p_enter": 1, "max_terms": GROUP_STEP_COUNT}
    return Benchmark(lambda: pf.select_many(table, "y", "store", **options).table, {peer: 15})
