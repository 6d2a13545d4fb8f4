"""The option `time`, date indexes and excluded date columns."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import partialf as pf
from partialf.inputs.design import Design
from partialf.options import Options
from partialf.sklearn import AveragedRegressor, StepwiseRegressor
from tests.genotypes import draw_genotypes, write_plink_files

ROW_COUNT = 60
DATES = pd.date_range("2020-01-01", periods=ROW_COUNT)
ROW_PERMUTATION = np.random.default_rng(1).permutation(ROW_COUNT)
SERIES_OPTIONS = [{"correlation": pf.AR(1)}, {"cov": "HAC"}]


@pytest.fixture
def series():
    values = np.random.default_rng(0).standard_normal((ROW_COUNT, 3)).cumsum(axis=0)
    return pd.DataFrame(values, columns=["a", "b", "y"])


@pytest.fixture
def shuffled_table(series):
    return series.assign(date=DATES).iloc[ROW_PERMUTATION].reset_index(drop=True)


def build_design(X, y="y", **options):
    return Design(X, y, Options(**options), screening=True)


@pytest.mark.parametrize(
    "times",
    [
        DATES,
        DATES.to_numpy(),
        DATES.to_numpy("datetime64[D]"),
        DATES.tz_localize("Asia/Tokyo"),
        DATES.to_period("D"),
        DATES.date,
        DATES.strftime("%Y-%m-%d"),
        pd.Categorical(DATES),
        np.arange(ROW_COUNT) + 2**60,
        np.arange(ROW_COUNT) / 4,
    ],
    ids=lambda times: f"{type(times).__name__}-{times.dtype}",
)
def test_design_with_shuffled_time_array_sorts_rows(series, times):
    for time in times[ROW_PERMUTATION], list(times[ROW_PERMUTATION]):
        design = build_design(series, time=time)
        assert_array_equal(design.problem.row_set.indices, ROW_PERMUTATION.argsort())
        assert_array_equal(design.error_model.periods, np.arange(ROW_COUNT))
        assert design.error_model.is_serial


@pytest.mark.parametrize("options", [{"time": "date"}, {"exclude": ["date"]}])
@pytest.mark.parametrize(
    "dates",
    [DATES, DATES.tz_localize("US/Eastern"), DATES.date, DATES.strftime("%Y-%m-%d")],
    ids=["naive", "zoned", "date", "text"],
)
@pytest.mark.parametrize(
    "convert_table",
    [
        pd.DataFrame,
        pl.from_pandas,
        pa.table,
        lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
        lambda table: table.to_dict("records"),
    ],
    ids=["pandas", "polars", "arrow", "arrow-backed", "records"],
)
def test_design_with_date_column_sorts_rows_and_omits_column(series, convert_table, dates, options):
    design = build_design(convert_table(series.assign(date=dates[ROW_PERMUTATION])), **options)
    assert list(design.labels) == ["a", "b"]
    assert_array_equal(design.problem.row_set.indices, ROW_PERMUTATION.argsort())


def test_design_with_arrow_period_column_sorts_rows(series):
    design = build_design(
        pa.table(series.assign(period=DATES.to_period("D")[ROW_PERMUTATION])), time="period"
    )
    assert_array_equal(design.problem.row_set.indices, ROW_PERMUTATION.argsort())


def test_design_with_sorted_times_has_row_selection_none(series):
    assert build_design(series.set_axis(DATES)).problem.row_set.selection is None


def test_design_with_panel_index_sorts_stably_and_repeats_periods(series):
    index = pd.MultiIndex.from_product([list("abc"), DATES[:20]])
    design = build_design(series.set_axis(index))
    assert design.problem.row_set.indices[:4].tolist() == [0, 20, 40, 1]
    assert_array_equal(design.error_model.periods, np.arange(20).repeat(3))
    assert not design.error_model.is_serial


def test_design_with_incomplete_excluded_dates_keeps_all_rows(shuffled_table):
    shuffled_table.loc[3, "date"] = pd.NaT
    design = build_design(shuffled_table, exclude="date", missing="drop")
    assert design.problem.row_set.selection is None
    assert design.error_model.periods is None


def test_design_with_time_as_covariate_keeps_term(series):
    design = build_design(series.assign(year=ROW_PERMUTATION), time="year", covariates="year")
    assert [design.labels[term] for term in design.problem.covariates] == ["year"]


@pytest.mark.parametrize("convert_table", [pd.DataFrame, pl.from_pandas])
def test_stepwise_with_excluded_dates_on_random_walks_selects_nothing(convert_table):
    walks = np.random.default_rng(0).standard_normal((200, 31)).cumsum(axis=0)
    table = pd.DataFrame(walks).add_prefix("x")
    assert pf.stepwise(table, "x0").selected
    dated_table = table.assign(date=pd.date_range("2020", periods=200)).sample(
        frac=1, random_state=0
    )
    assert pf.stepwise(convert_table(dated_table), "x0", exclude=["date"]).selected == []


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cov": "HC3"}, *SERIES_OPTIONS])
def test_ols_with_shuffled_times_equals_sorted_fit_in_input_order(shuffled_table, options):
    shuffled_table["w"] = np.linspace(1, 2, ROW_COUNT)
    shuffled_table.loc[shuffled_table.date == DATES[0], "a"] = np.nan
    table = shuffled_table.sort_values("date").drop(columns="date")
    expected = pf.ols("y ~ a", table, missing="drop", **options).add(table.b)
    fit = pf.ols("y ~ a", shuffled_table, time="date", missing="drop", **options).add(
        shuffled_table.b
    )
    assert_allclose(fit.stderr, expected.stderr)
    assert_allclose(fit.durbin_watson, expected.durbin_watson)
    input_rows = table.index[expected.rows]
    assert_array_equal(fit.rows, input_rows.sort_values())
    for name in "leverage", "studentized_residuals", "cooks_distance", "residuals", "fitted":
        assert_allclose(getattr(fit, name), getattr(expected, name)[input_rows.argsort()])


def test_ols_with_shuffled_times_reports_input_row_of_unit_leverage(shuffled_table):
    shuffled_table["b"] = np.arange(ROW_COUNT) == 7
    with pytest.raises(ValueError, match="row 7 has a leverage"):
        pf.ols(shuffled_table, "y", time="date", cov="HC3")


@pytest.mark.parametrize("container", ["dense", "sparse", "dask", "packed"])
def test_screen_with_shuffled_times_equals_sorted_array(container, series, tmp_path):
    counts = draw_genotypes(np.random.default_rng(0), ROW_COUNT, 8, missing=0.05)
    X = counts[ROW_PERMUTATION]
    if container == "packed":
        write_plink_files(tmp_path / "cohort", X)
        X = pf.read_bed(tmp_path / "cohort")
    elif container != "dense":
        X = sparse.csr_array(X) if container == "sparse" else da.from_array(X, (25, 3))
    y = series.y.to_numpy()
    for options in {"missing": "mean", "correlation": pf.AR(1)}, {"missing": "pairwise"}:
        expected = pf.screen(counts, y, **options)
        assert_allclose(
            pf.screen(X, y[ROW_PERMUTATION], time=ROW_PERMUTATION, **options).f,
            expected.f,
            rtol=1e-6,
        )


def test_forward_with_shuffled_times_reads_cv_indices_as_input_rows(shuffled_table):
    cv = [(np.arange(40), np.arange(40, ROW_COUNT))]
    expected = pf.forward(shuffled_table.drop(columns="date"), "y", criterion="cv", cv=cv).cv
    actual = pf.forward(shuffled_table, "y", time="date", criterion="cv", cv=cv).cv
    assert_allclose(actual[actual.columns[-2]], expected[expected.columns[-2]])


def test_compare_with_different_time_orders_equals_comparison_without_time(shuffled_table):
    expected = pf.compare(pf.ols("y ~ a", shuffled_table), pf.ols("y ~ a + b", shuffled_table))["f"]
    for reduced_time, full_time in ("date", None), (None, "date"):
        reduced_fit = pf.ols("y ~ b + a", shuffled_table, time=reduced_time).drop("b")
        full_fit = pf.ols("y ~ a + b", shuffled_table, time=full_time)
        assert_allclose(pf.compare(reduced_fit, full_fit)["f"], expected)


def test_ols_with_missing_time_raises_by_default_and_drops_row_under_other_policies(shuffled_table):
    shuffled_table.loc[5, "date"] = pd.NaT
    with pytest.raises(ValueError, match=r"the time \(1\)"):
        pf.ols(shuffled_table, "y", time="date")
    for missing in "drop", "level", "mean":
        rows = pf.ols(shuffled_table, "y", time="date", missing=missing).rows
        assert_array_equal(rows, np.delete(np.arange(ROW_COUNT), 5))


@pytest.mark.parametrize("time", [["31/12/2020"] * 60, [True, False] * 30, [np.inf] * 60])
def test_ols_with_invalid_time_raises_value_error(series, time):
    with pytest.raises(ValueError, match="time must contain dates"):
        pf.ols(series, "y", time=time)


@pytest.mark.parametrize("options", SERIES_OPTIONS)
def test_ols_with_series_option_and_panel_raises_value_error(series, options):
    with pytest.raises(ValueError, match=r"one time series.*clusters"):
        pf.ols(series, "y", time=np.tile(np.arange(20), 3), **options)


@pytest.mark.parametrize("options", SERIES_OPTIONS)
def test_ols_with_series_option_and_few_tied_times_keeps_input_order(series, options):
    fit = pf.ols(series, "y", time=np.arange(ROW_COUNT) * 9 // 10, **options)
    assert_allclose(fit.stderr, pf.ols(series, "y", **options).stderr)


@pytest.mark.parametrize("options", SERIES_OPTIONS)
@pytest.mark.parametrize("column", ["a", "date"])
def test_ols_with_series_option_and_gap_reports_input_row(shuffled_table, options, column):
    row = int(np.flatnonzero(ROW_PERMUTATION == 30)[0])
    shuffled_table.loc[row, column] = None
    with pytest.raises(ValueError, match=f"consecutive rows, but row {row} "):
        pf.ols(shuffled_table, "y", time="date", missing="drop", **options)


@pytest.mark.parametrize(
    "estimator", [StepwiseRegressor(min_terms=1), AveragedRegressor(splits=3)], ids=type
)
@pytest.mark.parametrize("time", ["date", 2])
def test_regressor_predict_with_time_column_omitted_returns_same_predictions(
    shuffled_table, estimator, time
):
    X = shuffled_table.drop(columns="y")
    model = pickle.loads(pickle.dumps(estimator.set_params(time=time).fit(X, shuffled_table.y)))
    expected = X[["a", "b"]] @ model.coef_ + model.intercept_
    assert_allclose(model.predict(X), expected)
    assert_allclose(model.predict(X.drop(columns="date")), expected)
