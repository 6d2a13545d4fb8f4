import copy
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.oracle import make_sparse_regression

MARKUP_LABEL = r"<script>$\x$"


@pytest.fixture(scope="module")
def table():
    X, y = make_sparse_regression(80, 6)
    return pd.DataFrame(X, columns=[MARKUP_LABEL, *"bcdef"]).assign(
        y=y + 9 * X[:, 0], g=list("pq") * 40
    )


@pytest.fixture(scope="module")
def results(table):
    formula = f"y ~ `{MARKUP_LABEL}` + poly(b, 2) * g"
    return [
        pf.ols(table, "y"),
        pf.ols(formula, table).drop("poly(b, 2):g").add(table.c),
        pf.screen(table, ["y", "b"], permutations=19),
        pf.stepwise(formula, table, criterion="aicc"),
        pf.best_subset(table, "y", each_size=True),
    ]


def test_pickle_and_deepcopy_on_immutable_results_preserve_repr_and_predictions(results, table):
    for result in results:
        for restored_result in [pickle.loads(pickle.dumps(result)), copy.deepcopy(result)]:
            assert repr(restored_result) == repr(result)
            if hasattr(result, "predict"):
                assert_allclose(restored_result.predict(table), result.predict(table))
        with pytest.raises(AttributeError):
            result.f = 1
    with pytest.raises(ValueError, match="read-only"):
        results[0].coef[0] = 1


def test_repr_html_with_markup_in_label_escapes_it(results):
    for result in [*results, results[0].anova()]:
        assert "&lt;script&gt;" in result._repr_html_()
        assert "<script>" not in result._repr_html_()


def test_repr_with_selection_states_rule_and_post_selection_warning(table):
    selection = pf.stepwise(table, "y")
    assert "enter if calibrated p <= 0.00714, remove if calibrated p > 0.0143" in repr(selection)
    assert "enter if p <= 0.01, remove if p > 0.02" in repr(pf.stepwise(table, "y", p_enter=0.01))
    fit = selection.fit
    tests = [
        fit.coefficients,
        fit.anova(2),
        fit.anova()[:1],
        fit.test(MARKUP_LABEL),
        selection.steps,
    ]
    for result in (
        selection,
        fit,
        pf.compare(fit.drop(MARKUP_LABEL), fit),
        pf.best_subset(table, "y"),
        *tests,
    ):
        assert repr(result).count("ignore the search") == 1
        assert result._repr_html_().count("ignore the search") == 1
    assert "ignore the search" not in repr(pf.ols(table, "y").anova())


def test_repr_with_selection_includes_r2_coefficients_and_pvalues(table):
    selection = pf.stepwise(table, "y")
    for text in repr(selection), selection._repr_html_():
        assert f"R2 {selection.fit.r2:.4f}" in text
        assert all(f"{coef:.6g}" in text for coef in selection.fit.coef)
        assert all(f"{pvalue:.4g}" in text for pvalue in selection.steps["calibrated_pvalue"])
        assert "Used all 80 rows" in text


@pytest.mark.parametrize(
    "function", [pf.ols, pf.screen, pf.screen_hits, pf.stepwise, pf.best_subset]
)
def test_repr_with_excluded_rows_reports_counts_by_cause(table, function):
    incomplete_table = table.assign(
        b=table.b.mask(table.index < 7), c=table.c.mask(table.index == 0)
    )
    result = function(incomplete_table, "y", missing="drop", weights=1.0 * (table.index < 78))
    assert (
        "Used 71 of 80 rows. Excluded rows have missing values in column 'b' (7), column 'c' (1), "
        "or a zero or missing weight (2)."
    ) in repr(result)
    assert "Used 71 of 80 rows" in result._repr_html_()


def test_repr_of_selection_on_ames_reports_rows_with_missing_numeric_values(reference):
    selection = pf.stepwise(
        reference.read_table("ames.csv"), "SalePrice", missing="level", max_terms=1
    )
    assert (
        "2,274 of 2,930 rows. Excluded rows have missing values in column 'Lot Frontage' (490)"
        in repr(selection)
    )


def test_repr_of_fit_with_underflowing_pvalue_prints_exponent():
    x = np.arange(1000.0)
    assert "e-2" in repr(pf.ols(x, x + np.cos(x))).partition("F = ")[2]


def test_table_indexed_by_mask_converts_selected_rows_to_pandas_and_polars():
    table = pf.screen(*make_sparse_regression(20, 1000)).table
    significant_rows = table[table["pvalue"] < 0.01]
    assert 0 < len(significant_rows) < len(table) == 1000
    assert (
        significant_rows.to_pandas()["term"].tolist()
        == significant_rows.to_polars()["term"].to_list()
        == significant_rows["term"].tolist()
    )


def test_repr_of_table_with_1000_rows_is_truncated():
    table = pf.screen(*make_sparse_regression(20, 1000)).table
    assert len(repr(table).splitlines()) < 30
    assert "1,000 rows" in table._repr_html_()


def test_table_indexed_by_unknown_column_raises_key_error():
    table = pf.screen(*make_sparse_regression(20, 1000)).table
    with pytest.raises(KeyError, match=r"Unknown column 'p'\. The columns are: term"):
        table["p"]


def test_plot_with_ax_draws_on_it_and_returns_it(results, table):
    other_results = [pf.best_subset(table, "y"), pf.forward(table[["y", "g"]], "y")]
    plot_cases = [(result, {}) for result in results + other_results] + [
        (results[0], {"kind": "actual"}),
        (results[2], {"kind": "qq"}),
    ]
    for result, options in plot_cases:
        figure, ax = plt.subplots()
        assert result.plot(ax=ax, **options) is ax
        figure.canvas.draw()
        assert ax.lines
        plt.close(figure)


@pytest.mark.large
def test_plot_of_screen_with_300000_terms_downsamples_and_labels_top_term():
    result = pf.screen(*make_sparse_regression(20, 300_000, true_count=1))
    ax = result.plot()
    assert len(ax.lines[0].get_xdata()) < 100_000
    assert ax.texts[0].get_text() == str(result.top(1)["term"][0])
    plt.close(ax.figure)
