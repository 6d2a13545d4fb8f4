"""Two-way clustered errors, against reference values from fixest 0.14.2 and pyfixest 0.70.1."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.backends.categorical import FactorLevels
from partialf.errors import ParameterError
from partialf.inference.sandwich import Sandwich
from partialf.linalg.absorption import FactorAbsorber
from partialf.sources.rows import RowSet

CLUSTERS = ["firm", "year"]


def create_panel(seed, firm_count=12, year_count=7):
    rng = np.random.default_rng(seed)
    firm = np.repeat(np.arange(firm_count), year_count)
    year = np.tile(np.arange(year_count), firm_count)
    x, z, y = (
        rng.standard_normal((3, firm_count))[:, firm]
        + rng.standard_normal((3, year_count))[:, year]
        + rng.standard_normal((3, len(firm)))
    )
    columns = {"x": x, "z": z, "y": y, "firm": firm, "year": year}
    columns["kind"] = rng.integers(4, size=len(firm))
    columns["w"] = rng.uniform(0.5, 2, len(firm))
    return pd.DataFrame(columns)[rng.random(len(firm)) < 0.9]


@pytest.mark.parametrize(
    ("absorb", "weights", "expected_stderr", "expected_pvalue"),
    [
        (None, None, [0.12643515, 0.13035182], 0.88059748),
        (["firm"], None, [0.12182052, 0.17943489], 0.91092758),
        (["firm", "year"], "w", [0.11013401, 0.23759840], 0.81093340),
        (["year", "kind"], None, [0.13470854, 0.11018819], 0.24811278),
    ],
)
def test_ols_with_two_way_clusters_equals_fixest(absorb, weights, expected_stderr, expected_pvalue):
    fit = pf.ols("y ~ x + z", create_panel(0), clusters=CLUSTERS, absorb=absorb, weights=weights)
    assert_allclose(fit.stderr[-2:], expected_stderr, rtol=1e-6)
    assert_allclose(fit.coefficients["pvalue"][-1], expected_pvalue, rtol=1e-6)
    assert_allclose(fit.test("z").pvalue, expected_pvalue, rtol=1e-6)
    assert "two-way CR1, for 12 and 7 clusters" in str(fit)


def test_ols_with_indefinite_covariance_and_positive_variances_equals_pyfixest():
    fit = pf.ols("y ~ x + z", create_panel(1), clusters=CLUSTERS)
    assert np.linalg.eigvalsh(fit.covariance)[0] < -1e-6
    assert_allclose(fit.stderr[1:], [0.06177787, 0.14095491], rtol=1e-6)
    assert_allclose(fit.covariance.diagonal(), fit.stderr**2)
    with pytest.raises(ParameterError, match=r"not positive definite.*clusters"):
        fit.test_linear(np.eye(3))


def test_ols_with_negative_variance_equals_eigenvalue_fix_of_fixest():
    fit = pf.ols("y ~ x + C(year)", create_panel(0), clusters=CLUSTERS)
    assert_allclose(fit.stderr[:4], [0.11160589, 0.15786462, 0.18543380, 0.17492161], rtol=1e-6)


def test_ols_with_only_a_negative_variance_gives_nan_stderr_and_finite_calibrated_pvalue():
    firm, year = np.divmod(np.arange(16), 4)
    y = 1 + (-1.0) ** (firm + year)
    fit = pf.ols("y ~ 1", {"y": y, "firm": firm, "year": year}, clusters=CLUSTERS)
    assert np.isnan([fit.stderr, fit.coefficients["pvalue"]]).all()
    assert np.isfinite(fit.calibrated_pvalue).all()
    assert "no positive two-way variance" in str(fit)


def test_select_rows_with_two_way_clusters_renumbers_both_dimensions_and_recounts_nested_rank():
    firm, year = np.divmod(np.arange(20), 4)
    row_set = RowSet(20)
    absorber = FactorAbsorber([FactorLevels(firm, 5, row_set)], row_set)
    sandwich = Sandwich("CR1", clusters=year, second_clusters=firm)
    sandwich = sandwich.discount_nested_factors(absorber)
    subset = sandwich.select_rows(np.arange(8, 20))
    assert_array_equal(subset.second_clusters, firm[:12])
    assert (sandwich.nested_rank, sandwich.get_df(10)) == (4, 3)
    assert (subset.nested_rank, subset.get_df(10)) == (2, 2)
