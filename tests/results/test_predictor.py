import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import partialf as pf
from partialf.results.saving import _compute_digest
from tests.oracle import make_sparse_regression

FORMAT_1_PATH = Path(__file__).parent / "format-1.json"
FORMULA = (
    "y ~ `b c` * g + C(k, contr.helmert) + poly(a, 2) + bs(s, df=4) + cr(t, df=3) + scale(u)"
    " + np.minimum(a, np.median(a)) + I(e >= 'mid') + hashed(h, levels=3) + v"
)


def build_table():
    """Return deterministic data that do not depend on a random number generator."""
    i = np.arange(60)
    names = ["y", "a", "b c", "s", "t", "u", "v"]
    data = pd.DataFrame({name: np.sin(i * i * (j + 1) / 7) for j, name in enumerate(names)})
    e = pd.Categorical.from_codes(i // 7 % 3, ["low", "mid", "high"], ordered=True)
    data = data.assign(
        g=np.array(list("pqé"))[i % 3], k=i % 4, h=np.array(list("vwxyz"))[i % 5], e=e
    )
    return data.assign(v=data.v.mask(i % 9 == 0, -999), w=1 + i % 7)


def fit_formula():
    return pf.ols(FORMULA, build_table(), weights="w", missing="mean", na_values=-999)


def test_load_with_format_1_equals_refitted_model():
    model = pf.load(FORMAT_1_PATH)
    fit = fit_formula()
    data = build_table()
    assert model.terms == fit.terms
    assert list(model.coefficients["column"]) == list(fit.coefficients["column"])
    assert_allclose(model.coefficients["pvalue"], fit.coefficients["pvalue"], rtol=1e-6)
    assert_allclose(model.predict(data), fit.fitted, atol=1e-9)
    assert_allclose(
        model.predict_interval(data, "prediction", weights="w"),
        fit.predict_interval(data, "prediction", weights="w"),
        atol=1e-9,
    )


@pytest.mark.parametrize("intercept", [True, False])
def test_save_with_stepwise_selection_preserves_predictions_and_omits_training_values(
    tmp_path, intercept
):
    X, y = make_sparse_regression(50, 30)
    labels = pd.MultiIndex.from_product([["x", "z"], range(15)])
    bins = pd.cut(y, 3)
    z = np.cos(np.arange(50))
    path = tmp_path / "model.json"
    for data in X, pd.DataFrame(X, columns=labels), pd.DataFrame(X).assign(bins=bins):
        for options in {}, {"max_terms": 0}, {"groups": np.arange(data.shape[1]) // 2}:
            selection = pf.stepwise(data, y, covariates=z, intercept=intercept, **options)
            selection.save(path)
            model = pf.load(path)
            assert model.terms == selection.fit.terms
            assert_array_equal(model.predict(data, z), selection.predict(data, z))
            assert_array_equal(
                model.predict_interval(data, covariates=z),
                selection.fit.predict_interval(data, covariates=z),
            )
            assert "ignore the search" in repr(model)
            assert not any(
                repr(value) in path.read_text() for value in np.r_[X.ravel(), y].tolist()
            )


def test_save_without_terms_predicts_constant(tmp_path, six_row_table):
    for formula, value in ("y ~ 1", 4), ("y ~ 0", 0):
        pf.ols(formula, six_row_table).save(tmp_path / "a")
        assert_allclose(pf.load(tmp_path / "a").predict({"x": 1}), [value])


def test_load_with_corrupt_or_newer_file_raises_value_error(tmp_path):
    text = FORMAT_1_PATH.read_text()
    path = tmp_path / "model.json"
    for content, message in [
        (text[: len(text) // 2], "corrupt"),
        (text.replace('"level": ', '"level": 1', 1).replace("1-", "-1", 1), "corrupt"),
        ("", "corrupt"),
        ("[1]", "not a saved model"),
        ('{"format": 1}', "lacks 'sha256'"),
        (text.replace('"format": 1', '"format": 4'), "format 4.*Upgrade"),
    ]:
        path.write_text(content)
        with pytest.raises(ValueError, match=message):
            pf.load(path)


@pytest.mark.parametrize(
    "code",
    [
        "__import__('pathlib').Path('ran').touch()",
        "a + np.save('ran', 1)",
        "a.tofile('ran')",
        "C(a, open('ran', 'w'))",
        "poly(a, degree=len([open('ran', 'w')]))",
        "np.cumsum(a)",
        "lag(a)",
    ],
)
def test_load_with_disallowed_expression_raises_without_executing_it(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    document = json.loads(FORMAT_1_PATH.read_text())
    del document["sha256"]
    variable = next(v for v in document["variables"] if v["name"].startswith("np.minimum"))
    variable.update(code=code, states=[{}] * code.count("poly"))
    Path("model.json").write_text(json.dumps({**document, "sha256": _compute_digest(document)}))
    with pytest.raises(ValueError, match="neither row-wise"):
        pf.load("model.json")
    assert os.listdir() == ["model.json"]


def test_save_with_write_error_preserves_existing_file(tmp_path, monkeypatch, six_row_table):
    path = tmp_path / "model.json"
    pf.ols("y ~ x", six_row_table).save(path)
    original_bytes = path.read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*model\.json"):
        pf.ols("y ~ z", six_row_table).save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [path])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize("mean", [0, 1e9])
def test_predict_with_violated_aliasing_raises_unless_unseen_is_nan_or_mean(
    six_row_table, tmp_path, order, mean
):
    X, new_X = (
        np.c_[six_row_table.x, 10 * six_row_table.x] + mean,
        np.array([[900, 9000], [1, 50]]) + mean,
    )
    pf.ols(X[:, order], six_row_table.y).save(tmp_path / "a")
    model = pf.load(tmp_path / "a")
    expected = pf.ols(six_row_table.x, six_row_table.y).predict([900, 3])
    with pytest.raises(ValueError, match=r'row 1.*aliased.*unseen="mean"'):
        model.predict(new_X[:, order])
    assert_allclose(model.predict(new_X[:, order], unseen="nan"), [expected[0], np.nan], rtol=1e-6)
    assert_allclose(model.predict(new_X[:, order], unseen="mean"), expected, rtol=1e-6)


def test_predict_with_unobserved_level_combination_raises_value_error():
    data = pd.DataFrame({"a": list("ppqqpp"), "b": list("uuuuvv"), "y": [1.0, 2, 4, 5, 7, 9]})
    for formula in "y ~ a * b", "y ~ a:b", "y ~ 0 + b * a":
        fit = pf.ols(formula, data)
        assert_allclose(fit.predict(data), fit.fitted)
        with pytest.raises(ValueError, match="cannot predict row 0"):
            fit.predict({"a": "q", "b": "v"})
    assert_allclose(pf.ols("y ~ a + b", data).predict({"a": "q", "b": "v"}), [11])


def test_predict_interval_with_missing_code_in_weights_raises_value_error():
    data = build_table()
    fit = pf.ols("y ~ a", data, weights="w", na_values=999)
    with pytest.raises(ValueError, match="weights must be positive; got nan"):
        fit.predict_interval(data[:2], "prediction", weights=[1, 999])
