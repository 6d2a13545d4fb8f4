import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import f_classif

import partialf as pf


def build_labels(class_sizes):
    return np.repeat(list("abc")[: len(class_sizes)], class_sizes)


def draw_mixed_units(rng, shape):
    return rng.standard_normal(shape) * 10 ** rng.uniform(-3, 3, shape[1])


def draw_outlying_scales(rng, shape):
    return rng.standard_normal(shape) * np.where(np.arange(shape[1]) < 20, 10, 1)


def draw_log_counts(rng, shape):
    means = rng.lognormal(2, 2, shape[1])
    return np.log2(1.0 + rng.poisson(means * rng.gamma(10, 0.1, shape)))


def draw_sparse_log_counts(rng, shape):
    return np.log2(1.0 + rng.poisson(rng.lognormal(-1, 1, shape[1]), shape))


@pytest.mark.parametrize("class_sizes", [(8, 8), (3, 3), (5, 9), (3, 12), (4, 4, 4)])
def test_screen_with_small_classes_finds_columns_shifted_by_20_sd(class_sizes):
    X = np.random.default_rng(0).standard_normal((sum(class_sizes), 20_000))
    X[: class_sizes[0], :10] += 20
    screening = pf.screen(X, build_labels(class_sizes))
    assert (screening.adjusted_pvalue("holm")[:10] <= 0.05).all()
    assert sorted(screening.top(10)["term"]) == list(range(10))
    assert "moderated, since a class has fewer than 10 rows" in str(screening)


@pytest.mark.parametrize("class_sizes", [(3, 3), (3, 12)])
@pytest.mark.parametrize(
    "draw_columns",
    [draw_mixed_units, draw_outlying_scales, draw_log_counts, draw_sparse_log_counts],
)
def test_screen_with_small_classes_on_null_data_controls_false_hit_rate(class_sizes, draw_columns):
    rng, labels = np.random.default_rng(0), build_labels(class_sizes)
    screenings = (pf.screen(draw_columns(rng, (len(labels), 2000)), labels) for _ in range(40))
    assert sum((screening.adjusted_pvalue() <= 0.05).any() for screening in screenings) <= 5


@pytest.mark.parametrize(
    ("class_sizes", "column_count", "options", "is_moderated"),
    [
        ((9, 30), 100, {}, True),
        ((10, 30), 100, {}, False),
        ((9, 30), 99, {}, False),
        ((9, 30), 100, {"frequencies": np.full(39, 2)}, False),
        ((9, 30), 100, {"cov": "HC3"}, False),
        ((9, 30), 100, {"clusters": np.arange(39) % 13}, False),
    ],
)
def test_screen_with_default_options_moderates_only_many_columns_against_a_small_class(
    class_sizes, column_count, options, is_moderated
):
    labels = build_labels(class_sizes)
    X = np.random.default_rng(0).standard_normal((len(labels), column_count))
    screening = pf.screen(X, labels, **options)
    expected = pf.screen(X, labels, moderated=is_moderated, **options)
    assert_array_equal(screening.pvalue, expected.pvalue)
    assert ("moderated" in str(screening)) == is_moderated


def test_f_classif_and_unmoderated_screen_with_small_classes_equal_sklearn():
    X, labels = np.random.default_rng(0).standard_normal((8, 200)), build_labels((4, 4))
    expected = f_classif(X, labels)
    assert_allclose(pf.f_classif(X, labels), expected, rtol=1e-7)
    assert_allclose(pf.screen(X, labels, moderated=False).pvalue, expected[1], rtol=1e-7)
