import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from tests.noise import SAMPLERS
from tests.oracle import apply_small_blocks, generate_problems

COVARIANCE_TYPES = st.sampled_from(["HC0", "HC1", "HC2", "HC3", "clusters"])


def make_covariance_options(covariance_type, row_count):
    return (
        {"clusters": np.arange(row_count) % 11}
        if covariance_type == "clusters"
        else {"cov": covariance_type}
    )


@given(
    generate_problems(rows=(30, 60), columns=(2, 9)), COVARIANCE_TYPES, st.booleans(), st.booleans()
)
def test_screen_with_robust_covariance_equals_ols(
    problem, covariance_type, has_frequencies, use_small_blocks
):
    X, y, options = (
        problem.X,
        problem.y,
        problem.options | make_covariance_options(covariance_type, len(problem.y)),
    )
    options["frequencies"] = np.arange(len(y)) % 3 + 1 if has_frequencies else None
    with apply_small_blocks(use_small_blocks):
        screening = pf.screen(X, np.c_[y**2, y], **options)
        hits = pf.screen_hits(X, np.c_[y**2, y], 0.3, **options)
    assert_allclose(np.sort(hits["f"]), np.sort(screening.f[screening.pvalue <= 0.3]))
    covariates = options.pop("covariates") or []
    for index, term in enumerate(screening.terms):
        columns = np.concatenate([np.flatnonzero(problem.groups == t) for t in [*covariates, term]])
        fit = pf.ols(X[:, columns], y, **options | {"groups": problem.groups[columns]})
        test = fit.test(term)
        assert_allclose(
            [screening.f[index, 1], screening.pvalue[index, 1]], [test.f, test.pvalue], rtol=1e-6
        )
        if test.df_num and (problem.groups == term).sum() == 1:
            assert_allclose(screening.stderr[index, 1], fit.stderr[-1], rtol=1e-6)


@pytest.mark.parametrize("covariance_type", ["HC3", "clusters"])
def test_screen_with_robust_covariance_interactions_and_pairwise_deletion_equals_ols(
    covariance_type,
):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((80, 3)), columns=list("xzy")).assign(
        g=rng.choice(list("abc"), 80)
    )
    table.loc[:5, "x"] = np.nan
    table.loc[70:, "y"] = np.nan
    options = make_covariance_options(covariance_type, 80)
    screening = pf.screen("y ~ x * g + z", table, missing="pairwise", **options)
    formulas = {"x": "x", "g": "g", "z": "z", "x:g": "x * g"}
    assert_allclose(
        screening.f,
        [
            pf.ols(f"y ~ {formulas[term]}", table, missing="drop", **options).test(term).f
            for term in screening.terms
        ],
    )


def test_screen_with_hc3_and_unit_leverage_reports_singular_candidate_and_rejects_covariate():
    rng = np.random.default_rng(0)
    X, y = np.c_[np.arange(40) == 3, rng.standard_normal(40)], rng.standard_normal(40)
    assert pf.screen(X, y, cov="HC3").status.tolist() == ["singular", "ok"]
    with pytest.raises(ValueError, match="row 3 has a leverage of 1"):
        pf.screen(X, y, cov="HC3", covariates=[0])


@pytest.mark.parametrize("covariance_type", ["HC0", "HC3", "clusters"])
@pytest.mark.parametrize(
    ("candidates", "errors"), [("rare genotypes", "5% binary"), ("lognormal", "lognormal")]
)
@pytest.mark.large
def test_screen_with_robust_covariance_on_skewed_null_data_controls_familywise_error_rate(
    covariance_type, candidates, errors
):
    rng, groups = np.random.default_rng(0), np.arange(300) // 10
    X, false_positive_count = SAMPLERS[candidates](rng, (300, 200)), 0
    for _ in range(100):
        y = SAMPLERS[errors](rng, 300) * (1 + groups % 3)
        screening = pf.screen(
            X,
            y,
            **{"clusters": groups} if covariance_type == "clusters" else {"cov": covariance_type},
        )
        false_positive_count += np.nanmin(screening.adjusted_pvalue("holm")) <= 0.05
    assert false_positive_count <= 9
