import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import partialf as pf
from partialf.inference.distribution import compute_critical_correlation


def test_f_pvalue_with_log10_beyond_underflow_equals_closed_form():
    assert_allclose(
        pf.f_pvalue([4000, 9000], 2, 1000, log10=True) * np.log(10),
        [-1098.6122887, -1472.2194896],
        rtol=1e-10,
    )


@pytest.mark.parametrize("df_num", [1, 3, 40])
@pytest.mark.parametrize("df_resid", [1, 7, 500, 20_000])
def test_f_pvalue_with_log10_over_full_range_equals_mpmath(df_num, df_resid):
    f = 10.0 ** np.array([-12, -3, 0, 1, 3.3, 5, 30, 300])
    with mpmath.workdps(400):
        beta_quantiles = [df_resid / (df_resid + df_num * mpmath.mpf(value)) for value in f]
        expected = [
            float(
                mpmath.log10(
                    mpmath.betainc(df_resid / 2, df_num / 2, 0, quantile, regularized=True)
                )
            )
            for quantile in beta_quantiles
        ]
    assert_allclose(pf.f_pvalue(f, df_num, df_resid, log10=True), expected, rtol=1e-11)
    assert_allclose(
        pf.f_pvalue(np.tile(f, 500), df_num, df_resid, log10=True)[:8], expected, rtol=1e-11
    )


@pytest.mark.parametrize("df_resid", [5, 5.5, 98, 1998, 10**7])
def test_f_pvalue_with_interpolation_table_equals_scipy(df_resid):
    f = np.geomspace(1e-10, 1200, 20_000)
    assert_allclose(pf.f_pvalue(f, 1, df_resid), stats.f.sf(f, 1, df_resid), rtol=1e-10)


@pytest.mark.parametrize("repeats", [1, 1000])
def test_f_pvalue_with_boundary_arguments_returns_limits_and_nan_where_undefined(repeats):
    f = np.tile([0, -1, np.inf, np.nan], repeats)
    assert_array_equal(pf.f_pvalue(f, 1, 10)[:4], [1, 1, 0, np.nan])
    assert_array_equal(
        pf.f_pvalue(f, [[1], [2]], 10, log10=True)[:, :4], [[0, 0, -np.inf, np.nan]] * 2
    )
    assert np.isnan(pf.f_pvalue(f + 2, 1, 0)).all()
    assert_allclose(pf.f_pvalue(3, 2, np.inf), np.exp(-3))


@pytest.mark.parametrize(("p", "f"), [(1e-12, 1250.94322), (1e-20, 49995)])
def test_compute_critical_correlation_for_small_pvalue_is_tight_lower_bound(p, f):
    assert_allclose(pf.f_pvalue(f, 2, 10), p, rtol=1e-7)
    assert 1 - 1e-5 < compute_critical_correlation(np.log(p), 2, 10) / np.sqrt(f / (f + 5)) < 1
