import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import partialf as pf
from partialf.cli import main
from partialf.sklearn import AveragedRegressor
from tests.noise import NullScenario, estimate_resample_false_positive_rate

RNG = np.random.default_rng(0)
X = RNG.standard_normal((90, 12))
Y = X[:, :3] @ [2, -1, 0.7] + RNG.standard_normal(90)
WEIGHTS = RNG.uniform(0.5, 2, 90)
TABLE = pd.DataFrame(X[:, :5], columns=list("abcde")).assign(
    g=["rare", *RNG.choice(list("pqr"), 89)], y=Y
)
TABLE["y"] += 2 * (TABLE.g == "q")
INCOMPLETE_TABLE = TABLE.assign(a=TABLE.a.where(RNG.random(90) > 0.2))
FOLDS = list(KFold(4, shuffle=True, random_state=0).split(X))


def build_fixed_size_options(search, term_count):
    if search is pf.forward:
        return {"p_enter": 1, "max_terms": term_count}
    return {"p_remove": 0, "min_terms": term_count}


@pytest.mark.parametrize("search", [pf.forward, pf.backward])
@pytest.mark.parametrize(
    ("table", "formula", "options"),
    [
        (TABLE, None, {}),
        (TABLE, None, {"covariates": ["e"], "intercept": False, "exclude": "g"}),
        (TABLE.assign(w=WEIGHTS), None, {"weights": "w"}),
        (INCOMPLETE_TABLE, None, {"missing": "mean"}),
        (TABLE, "y ~ a * b + poly(c, 2) + I(d > d.mean())", {}),
    ],
    ids=["factor", "covariate", "weights", "mean_imputation", "formula"],
)
def test_forward_and_backward_with_explicit_cv_folds_equal_loop_over_folds(
    search, table, formula, options
):
    def run_search(rows, **rule):
        return search(*((formula, rows) if formula else (rows, "y")), **options, **rule)

    result = run_search(table, criterion="cv", cv=FOLDS)
    weights = table.get("w", pd.Series(np.ones(90)))
    expected = np.zeros(len(result.cv))
    for term_count in range(len(expected)):
        for train, test in FOLDS:
            model = run_search(table.iloc[train], **build_fixed_size_options(search, term_count))
            errors = table.y[test] - model.predict(table.iloc[test], unseen="mean")
            expected[term_count] += weights[test] @ errors**2 / weights.sum()
    assert_allclose(result.cv["mse"], expected, rtol=1e-9)
    assert (
        result.selected
        == run_search(table, **build_fixed_size_options(search, expected.argmin())).selected
    )


def test_forward_with_cv_splitter_and_dropped_rows_indexes_input_rows():
    is_missing = np.arange(90) % 7 == 0
    splitter = TimeSeriesSplit(3)
    result = pf.forward(
        X, np.where(is_missing, np.nan, Y), criterion="cv", cv=splitter, missing="drop"
    )
    retained_index = np.cumsum(~is_missing) - 1
    splits = [
        [retained_index[rows[~is_missing[rows]]] for rows in split] for split in splitter.split(X)
    ]
    assert_allclose(
        result.cv["mse"],
        pf.forward(X[~is_missing], Y[~is_missing], criterion="cv", cv=splits).cv["mse"],
    )


def test_resample_with_explicit_folds_equals_loop_over_folds():
    result = pf.resample(X, Y, cv=FOLDS, p_enter=0.2)
    coef, selection_counts, expected_predictions = np.zeros(12), np.zeros(12), np.zeros(90)
    for train, _ in FOLDS:
        selection = pf.stepwise(X[train], Y[train], p_enter=0.2)
        coef[selection.selected] += selection.fit.coefficients["coef"][1:] / 4
        selection_counts[selection.selected] += 1
        expected_predictions += selection.predict(X) / 4
    assert set(result.terms) == set(selection_counts.nonzero()[0])
    assert_allclose(result.table["frequency"], selection_counts[result.terms] / 4)
    assert_allclose(result.table["coef"], coef[result.terms])
    assert_allclose(result.predict(X), expected_predictions)


def test_resample_with_one_split_returns_bonferroni_adjusted_holdout_pvalues():
    train, test = np.arange(45), np.arange(45, 90)
    result = pf.resample(X, Y, cv=[(train, test)], p_enter=0.3)
    bonferroni_pvalues = pf.ols(X[test][:, result.terms], Y[test]).coefficients["pvalue"][1:] * len(
        result.terms
    )
    assert (result.pvalue >= np.minimum(bonferroni_pvalues, 1) * (1 - 1e-9)).all()
    assert_allclose(
        result.pvalue[bonferroni_pvalues > 0.2],
        np.minimum(bonferroni_pvalues, 1)[bonferroni_pvalues > 0.2],
    )
    assert result.pvalue[result.terms.index(0)] < 1e-4


@pytest.mark.large
@pytest.mark.parametrize("rule", [{}, {"p_enter": 0.05}, {"criterion": "aic"}], ids=str)
@pytest.mark.parametrize(
    ("distribution", "true_term_count"), [("normal", 0), ("lognormal", 0), ("lognormal", 3)]
)
def test_resample_with_null_terms_controls_family_wise_error_rate(
    distribution, true_term_count, rule
):
    assert (
        estimate_resample_false_positive_rate(
            NullScenario(distribution, distribution, 80, 15), 20, true_term_count, **rule
        )
        <= 0.05
    )


@pytest.mark.parametrize("rule", [{}, {"criterion": "cv"}, {"permutations": 40}], ids=str)
def test_resample_with_fixed_seed_is_independent_of_thread_count(rule):
    wide_X = np.c_[X, np.random.default_rng(1).standard_normal((90, 3000))]
    serial_result, parallel_result, other_seed_result = (
        pf.resample(wide_X, Y, splits=8, rng=seed, threads=threads, **rule)
        for seed, threads in [(0, 1), (0, 2), (1, 2)]
    )
    assert_array_equal(serial_result.predict(wide_X), parallel_result.predict(wide_X))
    assert_array_equal(serial_result.pvalue, parallel_result.pvalue)
    assert (serial_result.predict(wide_X) != other_seed_result.predict(wide_X)).all()


@pytest.mark.parametrize("convert_input", [sparse.csr_array, np.asfortranarray, pd.DataFrame])
def test_resample_with_other_input_formats_equals_array(convert_input):
    result, expected = (pf.resample(data, Y, splits=5, rng=0) for data in (convert_input(X), X))
    assert_allclose(result.predict(X), expected.predict(X))
    assert_allclose(result.pvalue, expected.pvalue, rtol=1e-6)


def test_resample_after_save_and_load_predicts_like_averaged_regressor(tmp_path):
    result = pf.resample(INCOMPLETE_TABLE, "y", splits=10, criterion="cv", missing="mean", rng=0)
    result.save(tmp_path / "model.json")
    loaded_model, table = pf.load(tmp_path / "model.json"), INCOMPLETE_TABLE.drop(columns="y")
    estimator = AveragedRegressor(10, missing="mean").fit(table, INCOMPLETE_TABLE.y)
    assert_array_equal(loaded_model.predict(table), result.predict(table))
    assert_allclose(estimator.predict(table), result.predict(table))
    assert np.isnan(result.pvalue).all()
    with pytest.raises(ValueError, match="no intervals"):
        loaded_model.predict_interval(table)


def test_averaged_regressor_with_many_small_effects_has_lower_mse_than_stepwise():
    rng = np.random.default_rng(0)
    wide_X = rng.standard_normal((1100, 10)).repeat(30, axis=1) + 2 * rng.standard_normal(
        (1100, 300)
    )
    y = wide_X[:, :150].mean(axis=1) + 0.3 * rng.standard_normal(1100)
    models = AveragedRegressor(30).fit(wide_X[:100], y[:100]), pf.stepwise(wide_X[:100], y[:100])
    averaged_mse, stepwise_mse = (
        np.mean((model.predict(wide_X[100:]) - y[100:]) ** 2) for model in models
    )
    assert averaged_mse < 0.8 * stepwise_mse


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (91, r"cv must be .* at most the number of observations \(90\); got 91"),
        (1, r"cv must be at least 2.*; got 1\."),
        ([], "cv is empty"),
        ([(range(50), [])], "Split 0 of cv must have at least one test row"),
        ([(range(50), range(49, 90))], "cv must contain each row at most once.*row 49"),
        ([(range(50), [90])], "Split 0 of cv must be .* row indices from 0 to 89"),
        ([([0, 1], [2])], "Too few rows"),
        (GroupKFold(3), r"cv=list\(splitter.split\(X, y, groups\)\)"),
        ("five", "cv must be a fold count, a splitter"),
    ],
)
def test_forward_with_invalid_cv_raises_value_error(cv, message):
    with pytest.raises(ValueError, match=message):
        pf.forward(X, Y, criterion="cv", cv=cv)


def test_plot_of_resampling_and_cv_selection_draws_table_values():
    result, selection = pf.resample(X, Y, splits=5, rng=0), pf.forward(X, Y, criterion="cv", rng=0)
    assert_allclose([bar.get_width() for bar in result.plot().patches], result.table["frequency"])
    assert_allclose(selection.plot().lines[0].get_ydata(), selection.cv["mse"])
    plt.close("all")


def test_cli_resample_and_forward_cv_with_fixed_seed_equal_library_results(tmp_path, capsys):
    TABLE.to_csv(tmp_path / "data.csv", index=False)

    def run_command(command, *flags):
        arguments = [str(tmp_path / "data.csv"), "--response=y", "--rng=0", "--format=json"]
        assert main([command, *arguments, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    pvalues = [row["pvalue"] for row in run_command("resample", "--splits=5")]
    assert_allclose(pvalues, pf.resample(TABLE, "y", splits=5, rng=0).pvalue, rtol=1e-6)
    mse = [row["mse"] for row in run_command("forward", "--criterion=cv", "--cv=3")["cv"]]
    assert_allclose(mse, pf.forward(TABLE, "y", criterion="cv", cv=3, rng=0).cv["mse"])


def test_resample_and_cv_with_frequencies_split_observations_instead_of_rows():
    observations = pd.DataFrame(
        np.random.default_rng(0).integers(0, 2, (400, 5)), columns=list("abcdy")
    )
    frequency_table = observations.value_counts().reset_index()
    assert (
        pf.resample(frequency_table, "y", 20, frequencies="count", min_terms=2, rng=0).pvalue.min()
        > 0.05
    )
    mse = pf.forward(frequency_table, "y", frequencies="count", criterion="cv", rng=0).cv["mse"]
    assert_allclose(mse, observations.y.var(), rtol=0.05)


def test_resample_with_covariate_levels_absent_from_training_rows_does_not_reject_null_term():
    rng, pair_ids = np.random.default_rng(3), np.arange(200) // 2
    x, y = rng.standard_normal(100)[pair_ids] + 0.5 * rng.standard_normal((2, 200))
    table = pd.DataFrame({"pair": pd.Categorical(pair_ids), "x": x, "y": y})
    assert pf.resample(table, "y", 20, covariates=["pair"], min_terms=1, rng=0).pvalue[0] > 0.05


@pytest.mark.parametrize("formula", ["y ~ 0 + g", "y ~ g + center(a) * b + poly(c, 2)"])
def test_resample_with_formula_predicts_mean_of_per_split_models(formula):
    table, rule = TABLE.assign(y=TABLE.y + 1000), {"p_enter": 1}
    models = (pf.forward(formula, table.iloc[train], **rule) for train, _ in FOLDS)
    expected = np.mean([model.predict(table, unseen="mean") for model in models], axis=0)
    result = pf.resample(formula, table, direction="forward", cv=FOLDS, **rule)
    assert_allclose(result.predict(table), expected, rtol=1e-11)


@pytest.mark.parametrize("expression", ["scale(k)", "poly(k, 2)"])
def test_resample_with_transform_undefined_on_one_split_selects_other_terms(expression):
    table = TABLE.assign(k=[0] * 89 + [1] if "scale" in expression else [0] * 88 + [1, 2])
    assert pf.resample(f"y ~ a + {expression}", table, splits=20, rng=0).terms[0] == "a"


def test_backward_with_cv_on_perfect_fit_selects_only_true_terms():
    assert pf.backward(X, 2 * X[:, 0] - X[:, 1], criterion="cv", rng=0).selected == [0, 1]


def test_resample_with_covariate_levels_absent_from_test_rows_detects_true_terms():
    rng, groups = np.random.default_rng(0), np.arange(600) // 6
    X = rng.standard_normal((600, 5))
    y = X[:, 0] + X[:, 1] + rng.standard_normal(600)
    folds = [
        (np.flatnonzero(groups % 5 != fold), np.flatnonzero(groups % 5 == fold))
        for fold in range(5)
    ]
    result = pf.resample(X, y, covariates=pd.Categorical(groups), cv=folds)
    assert result.table["pvalue"][:2].max() < 1e-6
