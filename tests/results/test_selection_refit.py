"""`Selection.refit`, `Selection.predict_interval`, and saving to file objects."""

import io
import json
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.errors import ParameterError
from partialf.results.saving import _compute_digest


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((120, 4)), columns=list("abcd"))
    table = table.assign(firm=np.arange(120) % 15, region=rng.choice(list("pqrstuvw"), 120))
    return table.assign(day=rng.permutation(120), y=table.a - table.c + rng.standard_normal(120))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov": "HC3"},
        {"cov": "HAC", "lags": 3},
        {"clusters": "firm"},
        {"clusters": ["firm", "region"]},
        {"clusters": np.arange(120) // 6},
    ],
)
def test_refit_with_covariance_options_equals_ols_of_selected_terms(data, options, convert):
    selection = pf.stepwise(convert(data), "y", exclude="firm", time="day", cov="HC1")
    actual = selection.refit(**options)
    expected = pf.ols(f"y ~ {' + '.join(selection.selected)}", data, time="day", **options)
    assert len(actual.terms) == 2
    for name in ("coef", "stderr", "pvalue", "calibrated_pvalue"):
        assert_allclose(actual.coefficients[name], expected.coefficients[name], rtol=1e-8)


def test_refit_with_dropped_rows_and_absorbed_factor_equals_ols(data):
    data = data.drop(columns=["day", "region"]).assign(y=data.y.mask(data.index % 11 == 0))
    actual = pf.stepwise(data, "y", absorb="firm", missing="drop").refit(clusters="firm")
    formula = f"y ~ {' + '.join(actual.terms)}"
    expected = pf.ols(formula, data, absorb="firm", clusters="firm", missing="drop")
    assert_allclose(actual.stderr, expected.stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": "b"}, "label in clusters must name"),
        ({"clusters": [1, 2, 3]}, "clusters has 3"),
        ({"clusters": np.r_[np.nan, np.arange(119) % 9]}, "clusters must have a label"),
        ({"lags": 2}, "lags=2 requires"),
    ],
)
def test_refit_with_invalid_option_raises_parameter_error(data, options, message):
    with pytest.raises(ParameterError, match=message):
        pf.stepwise(data, "y").refit(**options)


@pytest.mark.parametrize("is_label", [True, False])
def test_refit_with_na_values_code_in_clusters_raises_parameter_error(data, is_label):
    data.loc[:9, "firm"] = -9
    selection = pf.stepwise(data, "y", exclude="firm", na_values=[-9])
    with pytest.raises(ParameterError, match=r"clusters must have a label.* 10 missing"):
        selection.refit(clusters="firm" if is_label else data.firm.to_numpy())


def test_refit_with_correlation_and_cov_raises_parameter_error(data):
    with pytest.raises(ParameterError, match=r"correlation=pf.AR.* combined with cov"):
        pf.stepwise(data, "y", correlation=pf.AR(1)).refit(cov="HC1")


def test_predict_interval_of_selection_equals_ols_of_selected_terms(data):
    selection = pf.stepwise(data, "y")
    expected = pf.ols("y ~ a + c", data).predict_interval(data, "prediction", 0.9)
    assert_allclose(selection.predict_interval(data, "prediction", 0.9), expected)


@pytest.mark.parametrize(
    "create_file", [io.BytesIO, io.StringIO, tempfile.SpooledTemporaryFile], ids=str
)
def test_save_with_file_object_leaves_file_open_for_load(data, create_file):
    for result in pf.ols(data, "y"), pf.stepwise(data, "y"), pf.resample(data, "y", 4, rng=0):
        with create_file() as file:
            result.save(file)
            file.seek(0)
            assert_array_equal(pf.load(file).predict(data), result.predict(data))


def test_load_with_null_parameter_names_key_in_error(data):
    file = io.StringIO()
    pf.ols(data, "y").save(file)
    document = json.loads(file.getvalue())
    del document["sha256"]
    document["model"]["slopes"][0] = None
    text = json.dumps(document | {"sha256": _compute_digest(document)})
    with pytest.raises(ValueError, match=r"model\.slopes must be finite; got 1 null"):
        pf.load(io.StringIO(text))
