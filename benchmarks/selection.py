"""Benchmarks of forward, backward, stepwise and best-subset selection."""

from functools import partial
from itertools import product

import numpy as np
from scipy import linalg
from sklearn.linear_model import LassoCV, OrthogonalMatchingPursuit, OrthogonalMatchingPursuitCV
lazy import abess
lazy from fastcan import FastCan

import partialf as pf
from benchmarks.data import (
    generate_correlated_data,
    generate_duplicate_blocks,
    generate_null_data,
    generate_response,
    generate_weak_signal,
    load_ames_table,
    load_dataset,
)
from benchmarks.peers import Peer, RPeer, select_with_statsmodels
from benchmarks.registry import Benchmark, register_benchmark


def create_fastcan_peer(X, y, step_count):
    return Peer(
        "fastcan", lambda: FastCan(step_count, verbose=0).fit(X, y), required_module="fastcan"
    )


def create_omp_peer(X, y, step_count):
    """Return OMP on data that are centred beforehand, so that its time excludes the centring."""
    centred_X, centred_y = X - X.mean(axis=0), y - y.mean()
    model = OrthogonalMatchingPursuit(n_nonzero_coefs=step_count, fit_intercept=False)
    return Peer("OMP", lambda: model.fit(centred_X, centred_y))


@register_benchmark("`stepwise`, calibrated: normal, tall", (100_000, 500), target=0.83)
@register_benchmark(
    "`stepwise`, calibrated: lognormal", (2000, 20_000), converter=np.exp, target=0.5
)
@register_benchmark("`stepwise`, calibrated: normal", (2000, 20_000), target=0.83)
def create_calibration_benchmark(shape, target, converter=np.asarray):
    X = converter(generate_correlated_data(*shape)[0])
    y = generate_response(X, 30) + converter(np.random.default_rng(9).standard_normal(shape[0]))
    peer = Peer("partialf, `calibrate=False`", lambda: pf.stepwise(X, y, calibrate=False).steps)
    return Benchmark(lambda: pf.stepwise(X, y).steps, {peer: target})


@register_benchmark(
    "`forward`, 20 steps", (500, 2000), step_count=20, omp_target=2, nearby_shapes=True
)
@register_benchmark("`forward`, 50 steps, tall", (100_000, 500), omp_target=2, nearby_shapes=True)
@register_benchmark(
    "`forward`, 50 steps, blocks of duplicate columns",
    (2000, 15_000),
    generator=generate_duplicate_blocks,
    omp_target=3,
    nearby_shapes=True,
)
@register_benchmark(
    "`forward`, 50 steps", (2000, 20_000), omp_target=5, fastcan_target=40, nearby_shapes=True
)
def create_forward_benchmark(
    shape, omp_target, fastcan_target=None, step_count=50, generator=generate_correlated_data
):
    X, y = generator(*shape, step_count)
    targets = {}
    if fastcan_target:
        targets[create_fastcan_peer(X, y, step_count)] = fastcan_target
    targets[create_omp_peer(X, y, step_count)] = omp_target
    return Benchmark(lambda: pf.forward(X, y, p_enter=1, max_terms=step_count).steps, targets, X)


@register_benchmark("`stepwise`, about 50 steps", (2000, 20_000))
def create_stepwise_benchmark(shape):
    X, y = generate_correlated_data(*shape, 50)
    return Benchmark(lambda: pf.stepwise(X, y).steps, {create_fastcan_peer(X, y, 50): 30}, X)


WEAK_SIGNAL = "a weak signal in near-duplicate columns"
DATASET_SHAPES = frozendict(
    {
        "gasoline": (60, 401),
        "riboflavin": (71, 4088),
        "wheat": (599, 1279),
        "pure noise": (120, 19_000),
        WEAK_SIGNAL: (1800, 10_000),
    }
)
DATASET_GENERATORS = frozendict(
    {"pure noise": generate_null_data, WEAK_SIGNAL: generate_weak_signal}
)


def create_dataset_benchmark(shape, dataset, order, step_count):
    generator = DATASET_GENERATORS.get(dataset)
    X, y = generator(*shape) if generator else load_dataset(dataset)
    X = np.asarray(X, float, order)
    y = np.asarray(y, float)
    targets = {}
    if step_count == 30 and dataset != WEAK_SIGNAL:
        targets[create_fastcan_peer(X, y, step_count)] = 3
    omp_target = 2 if X.nbytes > 10**7 else 1.5
    targets[create_omp_peer(X, y, step_count)] = 4 if dataset == WEAK_SIGNAL else omp_target
    return Benchmark(lambda: pf.forward(X, y, p_enter=1, max_terms=step_count).steps, targets)


for (dataset, shape), step_count, order in product(DATASET_SHAPES.items(), (10, 30), "CF"):
    suffix = ", Fortran order" if order == "F" else ""
    register_benchmark(
        f"`forward` on {dataset}, {step_count} steps{suffix}",
        shape,
        dataset=dataset,
        order=order,
        step_count=step_count,
    )(create_dataset_benchmark)


@register_benchmark("`forward`, 50 steps in 10 folds", (1000, 10_000))
def create_cross_validation_benchmark(shape):
    X, y = generate_correlated_data(*shape, 30)
    omp_peer = Peer(
        "OMP by cross-validation", lambda: OrthogonalMatchingPursuitCV(max_iter=50, cv=10).fit(X, y)
    )
    abess_peer = Peer(
        "abess",
        lambda: abess.LinearRegression(support_size=range(51), cv=10, thread=0).fit(X, y),
        required_module="abess",
    )
    lasso_peer = Peer("`LassoCV`", lambda: LassoCV(cv=10).fit(X, y))
    return Benchmark(
        lambda: pf.forward(X, y, criterion="cv", max_terms=50, rng=0).steps,
        {omp_peer: 4, abess_peer: 8, lasso_peer: 50},
        X,
    )


@register_benchmark("`backward` down to about 50", (5000, 1000), nearby_shapes=True)
def create_backward_benchmark(shape):
    X, y = generate_correlated_data(*shape, 50)
    r_peer = RPeer("R's `regsubsets`", 'regsubsets(X, y, nvmax=60, method="backward")', X=X, y=y)
    qr_peer = Peer("`scipy.linalg.qr`, R only", lambda: linalg.qr(X, mode="r"))
    return Benchmark(lambda: pf.backward(X, y).steps, {r_peer: 40, qr_peer: 1}, X)


@register_benchmark("`backward`, one-hot factors", (5000, 1000), collinearity="one_hot")
@register_benchmark("`backward`, aliased covariates", (5000, 1000), collinearity="covariates")
@register_benchmark("`backward`, near-duplicate columns", (5000, 1000), collinearity="duplicates")
def create_collinear_backward_benchmark(shape, collinearity):
    baseline_X, y = generate_correlated_data(*shape, 50)
    peer = Peer("partialf, well-conditioned X", partial(pf.backward, baseline_X, y))
    X = baseline_X.copy()
    options = {}
    if collinearity == "duplicates":
        X[:, 1::2] = X[:, ::2] + 1e-5 * X[:, 1::2]
    elif collinearity == "covariates":
        X[:, 1] = 2 * X[:, 0]
        options["covariates"] = [0, 1]
    else:
        codes = np.random.default_rng(9).integers(4, size=(shape[0], shape[1] // 4))
        X = np.eye(4)[codes].reshape(shape)
        y = generate_response(X, 50)
        options["groups"] = np.arange(shape[1]) // 4
    target = 1 / 3 if collinearity == "one_hot" else 0.2
    return Benchmark(lambda: pf.backward(X, y, **options).steps, {peer: target})


@register_benchmark("`backward` on 2 threads", (5000, 1000), function=pf.backward, target=1.35)
@register_benchmark(
    "`resample` on 2 threads", (200, 1000), function=partial(pf.resample, rng=0), target=1.7
)
def create_thread_benchmark(shape, function, target):
    X, y = generate_correlated_data(*shape, shape[0] // 100)
    peer = Peer("partialf, `threads=1`", partial(function, X, y, threads=1))
    return Benchmark(partial(function, X, y, threads=2), {peer: target})


@register_benchmark("`stepwise`, interactions, 20 terms", (2000, 20_000))
def create_interaction_benchmark(shape):
    X, y = generate_correlated_data(*shape, 20)
    peer = Peer("partialf, default options", lambda: pf.stepwise(X, y).steps)
    return Benchmark(lambda: pf.stepwise(X, y, interactions=True).steps, {peer: 0.5})


@register_benchmark("`stepwise` by AIC", (1000, 100))
def create_aic_benchmark(shape):
    X, y = generate_correlated_data(*shape)
    peer = RPeer(
        "R's `step`", "step(lm(y ~ 1, frame), reformulate(colnames(X)), trace=0)", X=X, y=y
    )
    return Benchmark(lambda: pf.stepwise(X, y, criterion="aic").steps, {peer: 300})


@register_benchmark("`stepwise` on Ames, with factors", (2930, 54))
def create_ames_benchmark(_shape):
    table = load_ames_table()
    peer = Peer("statsmodels refits", lambda: select_with_statsmodels(table, "SalePrice"))
    return Benchmark(lambda: pf.stepwise(table, "SalePrice").steps, {peer: 100})


@register_benchmark("`best_subset` by BIC", (1000, 100), each_size=False)
@register_benchmark("`best_subset`, every size", (1000, 60), each_size=True)
@register_benchmark("`best_subset`, every size", (1000, 40), each_size=True, target=400)
def create_best_subset_benchmark(shape, each_size, target=None):
    X, y = generate_correlated_data(*shape)
    targets = {}
    if target:
        targets[RPeer("R's `regsubsets`", "regsubsets(X, y, nvmax=40)", X=X, y=y)] = target
    return Benchmark(lambda: pf.best_subset(X, y, each_size=each_size).sizes, targets)
