"""Class labels in `y`, and variant ids in `X`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.sklearn import ScreenSelector, StepwiseSelector

CODES = np.arange(150) % 3


@pytest.fixture
def X():
    """Column 2 separates class 1 and is uncorrelated with the codes. Column 5 separates class 0."""
    X = np.random.default_rng(0).standard_normal((150, 20))
    X[:, 2] += 2 * (CODES == 1)
    X[:, 5] += 2 * (CODES == 0)
    return X


@pytest.mark.parametrize(
    ("labels", "target"),
    [
        (CODES, "classes"),
        (np.array([7, -1, 3])[CODES], "classes"),
        (np.array(["b", "c", "a"])[CODES], None),
        (np.array(["b", "c", "a"])[CODES].tolist(), None),
        (pd.Series(pd.Categorical(CODES, [2, 9, 0, 1])), None),
        (pl.Series(np.array(["b", "c", "a"])[CODES]), None),
    ],
)
def test_stepwise_selector_with_three_recoded_classes_selects_same_columns(X, labels, target):
    selector = StepwiseSelector(target=target).fit(X, labels)
    assert selector.get_support(indices=True).tolist() == [2, 5]
    assert len(selector.classes_) == 3
    thresholds = [estimator.selection_.p_enter for estimator in selector.estimators_]
    assert_allclose(thresholds, [0.05 / 20 / 3] * 3)


def test_stepwise_selector_with_two_text_labels_equals_regression_on_indicator(X):
    selector = StepwiseSelector().fit(X, np.where(CODES == 1, "yes", "no"))
    expected = pf.stepwise(X, (CODES == 1).astype(float))
    assert selector.classes_.tolist() == ["no", "yes"]
    assert selector.selection_.selected == expected.selected
    assert_allclose(selector.selection_.fit.coef, expected.fit.coef)
    restored_selector = pickle.loads(pickle.dumps(selector))
    assert_allclose(restored_selector.transform(X), X[:, sorted(expected.selected)])


def test_stepwise_selector_with_classes_keeps_explicit_threshold(X):
    selector = StepwiseSelector(target="classes", p_enter=0.01).fit(X, CODES)
    assert [estimator.selection_.p_enter for estimator in selector.estimators_] == [0.01] * 3


def test_stepwise_selector_with_classes_divides_p_enter_by_candidate_and_class_counts(X):
    labels = np.r_[np.nan, 3, CODES[2:]]
    weights = np.r_[1, 0, np.ones(148)]
    selector = StepwiseSelector(target="classes", covariates=[0], missing="drop")
    selector.fit(X, labels, weights)
    assert selector.classes_.tolist() == [0, 1, 2]
    assert selector.get_support(indices=True).tolist() == [0, 2, 5]
    assert_allclose(selector.estimators_[0].selection_.p_enter, 0.05 / 19 / 3)


def test_stepwise_selector_refit_on_numbers_removes_class_attributes(X):
    selector = StepwiseSelector().fit(X, np.array(list("abc"))[CODES]).fit(X, X[:, 0] + CODES)
    assert not hasattr(selector, "classes_")
    assert not hasattr(selector, "estimators_")


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"target": "labels"}, CODES, "target must be"),
        ({"target": "classes"}, np.zeros(150), "at least 2 classes"),
        ({"target": "classes"}, np.arange(150), "fewer classes than observations"),
    ],
)
def test_stepwise_selector_with_invalid_classes_raises_value_error(X, options, labels, message):
    with pytest.raises(ValueError, match=message):
        StepwiseSelector(**options).fit(X, labels)


@pytest.fixture
def genotypes(tmp_path):
    """A PLINK file of 200 samples and 8 variants, without missing calls."""
    calls = np.random.default_rng(0).choice([0, 2, 3], (8, 50, 4))
    packed_calls = (calls << [0, 2, 4, 6]).sum(axis=2).astype(np.uint8)
    (tmp_path / "cohort.bed").write_bytes(b"\x6c\x1b\x01" + packed_calls.tobytes())
    (tmp_path / "cohort.bim").write_text("".join(f"1 rs{j} 0 {j + 1} A G\n" for j in range(8)))
    (tmp_path / "cohort.fam").write_text("".join(f"f{i} s{i} 0 0 1 -9\n" for i in range(200)))
    return pf.read_bed(tmp_path / "cohort.bed")


@pytest.mark.parametrize("selector_class", [ScreenSelector, StepwiseSelector])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_selector_on_genotypes_names_output_by_variant_id(genotypes, selector_class, library):
    y = 3 * np.asarray(genotypes)[:, 5] + np.random.default_rng(2).standard_normal(200)
    selector = selector_class().set_output(transform=library)
    assert list(selector.fit_transform(genotypes, y).columns) == ["rs5"]
    assert selector.get_feature_names_out().tolist() == ["rs5"]


def test_transform_with_reordered_variants_raises_until_subset_restores_order(genotypes):
    y = 3 * np.asarray(genotypes)[:, 5] + np.random.default_rng(2).standard_normal(200)
    selector = ScreenSelector(k=1).fit(genotypes, y)
    reordered_genotypes = genotypes[:, ::-1]
    with pytest.raises(ValueError, match="variant 0 is 'rs7', expected 'rs0'"):
        selector.transform(reordered_genotypes)
    restored_genotypes = reordered_genotypes.subset(variants=genotypes.variants["id"])
    assert_allclose(selector.transform(restored_genotypes), np.asarray(genotypes)[:, [5]])
