import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import partialf as pf
from tests.oracle import SEEDS, compute_rss_and_rank


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.uniform(1, 2, (40, 4)), columns=["y", "a", "b c", "scale"])
    return numbers.assign(g=list("pqrs") * 10, year=np.arange(1980, 2020, dtype=np.int16))


def test_ols_with_formula_labels_terms_as_written_without_backticks(table):
    fit = pf.ols("log(y) ~ a:g + log(`b c`) + `b c` + a + g + scale", data=table)
    assert fit.terms == ["log(b c)", "b c", "a", "g", "scale", "a:g"]
    assert fit.test("g:a").df_num == 3


@pytest.mark.parametrize(
    "terms",
    [
        "poly(a, 3)",
        "center(a) * g",
        "bs(a, df=4)",
        "np.exp(a) + I(a > 1.5)",
        "I(g == 'p') + scale(a)",
    ],
)
def test_ols_with_dropped_rows_estimates_transform_parameters_from_complete_rows(table, terms):
    incomplete_table = table.assign(
        y=table.y.mask(table.index < 5), a=table.a.mask(table.index == 39)
    )
    fit = pf.ols(f"y ~ {terms}", incomplete_table, missing="drop")
    assert_allclose(fit.coef, pf.ols(f"y ~ {terms}", incomplete_table.dropna()).coef)
    assert_allclose(fit.predict(table[5:8]), fit.fitted[:3])


def test_ols_with_power_of_int16_column_does_not_overflow(table):
    assert_allclose(
        pf.ols("y ~ I(year ** 3)", table).f, pf.ols(table.year.astype(float) ** 3, table.y).f
    )


def test_ols_with_unused_levels_omits_their_columns(table):
    table["g"] = pd.Categorical(table.g, list("zsrqp"))
    assert pf.ols("y ~ g", table).coefficients["column"].tolist() == [
        "Intercept",
        "g[r]",
        "g[q]",
        "g[p]",
    ]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ aa", "'aa'.*Did you mean 'a'"),
        ("y ~ log(q)", "column 'q'"),
        ("y ~ a +* b", "Cannot parse"),
        ("a + g", "response ~ terms"),
        ("y ~ log(a - 1.5)", r"log\(a - 1.5\).*log is undefined"),
        ("y ~ table(a)", "Cannot evaluate"),
        ("y ~ y + a", "both sides"),
    ],
)
def test_ols_with_invalid_formula_raises_value_error(table, formula, message):
    with pytest.raises(ValueError, match=message):
        pf.ols(formula, table)


def test_ols_with_expansion_over_limit_raises_value_error():
    table = pd.DataFrame({f"g{i}": pd.Categorical(np.arange(200) % 100) for i in range(40)}).assign(
        y=1.0
    )
    for formula in ["y ~ .^6", "y ~ " + "*".join(table.columns[:30]), "y ~ g0:g1:g2:g3"]:
        with pytest.raises(ValueError, match="limit"):
            pf.ols(formula, table)


def test_ols_with_python_code_as_label_does_not_evaluate_it(table):
    table = table.rename(columns={"a": "__import__('os').abort()"})
    assert (
        pf.ols(table, "y").terms[0] == pf.ols("y ~ .", table).terms[0] == "__import__('os').abort()"
    )


def test_fit_test_with_extra_whitespace_in_label_returns_same_result(table):
    fit = pf.ols("y ~ I(a**2) + poly(year,2) + sqrt(a)", table)
    assert fit.terms == ["I(a**2)", "poly(year,2)", "sqrt(a)"]
    assert fit.test("I(a ** 2)") == fit.test("I(a**2)")


def test_ols_with_booleans_treats_predictor_as_factor_and_response_as_numeric(table):
    table["t"] = table.index % 3 == 0
    assert_allclose(
        pf.ols("y ~ t * a", table).anova(3)["f"], pf.ols("y ~ C(t) * a", table).anova(3)["f"]
    )
    assert_allclose(pf.ols("t ~ a", table).coef, pf.ols(table.a, table.t.astype(float)).coef)


def test_predict_with_cumsum_raises_value_error(table):
    with pytest.raises(ValueError, match=r"np.cumsum\(a\).* saved"):
        pf.ols("y ~ np.cumsum(a)", table).predict(table[:3])


def test_ols_with_formula_transforms_and_frequencies_equals_repeated_rows(table):
    counts, formula = np.arange(40) % 4, "y ~ bs(a, df=5) + center(year)"
    repeated_rows_fit = pf.ols(formula, table.loc[table.index.repeat(counts)])
    assert_allclose(pf.ols(formula, table, frequencies=counts).coef, repeated_rows_fit.coef)


def test_screen_with_long_sum_and_dict_data_returns_all_terms():
    rng = np.random.default_rng(0)
    data = {f"x{j}": rng.standard_normal(9) for j in range(1200)}
    assert len(pf.screen("x0 ~ x1:x2 + " + " + ".join(list(data)[1:]), data).terms) == 1200


@pytest.fixture
def mixed_table(six_row_table):
    order = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    e = pd.Categorical(np.repeat(order.categories, 2), dtype=order)
    return six_row_table.assign(
        v=[3, 1, np.nan, 6, 2, 8], e=e, t=np.float32(2000 + six_row_table.x), C=six_row_table.h
    )


@pytest.mark.parametrize("response", ["scale(y)", "center(y)", "I(2 * `a.b`)", "`a.b`"])
def test_ols_with_dot_formula_excludes_columns_used_by_response(six_row_table, response):
    table = six_row_table[["y", "x"]].rename(columns={"y": "a.b"} if "a.b" in response else {})
    fit = pf.ols(f"{response} ~ .", table)
    assert (fit.terms, fit.f) == (["x"], pytest.approx(252 / 17))


def test_ols_with_integer_label_preserves_its_type(six_row_table):
    table = six_row_table[["y", "z", "x"]].rename(columns={"x": 2020})
    for formula in "y ~ .", "y ~ z + `2020`":
        fit = pf.ols(formula, table)
        assert (fit.terms, fit.f) == (["z", 2020], pytest.approx(5.81965, 1e-5))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y - g ~ x", r"write I\(y - g\)"),
        ("y^2 ~ x", r"write I\(y \*\* 2\)"),
        ("y / z ~ x", r"write I\(y / z\)"),
        ("y ~ x + x^2", r"write I\(x \*\* 2\)"),
        ("y ~ log(x)**2", r"write I\(log\(x\) \*\* 2\)"),
        ("y ~ x * x", r"write I\(x \* x\)"),
        ("y ~ x + x", "twice"),
        ("y ~ x - z", "not in the model"),
        ("y ~ -x", "not in the model"),
        ("y ~ x / z", r"write I\(x / z\)"),
        ("y ~ 2 * x", r"write I\(2 \* x\)"),
        ("y ~ x + 2", "the number 2"),
        ("y ~ x | z", r"operator \| is not supported"),
        ("y ~ I(x^2)", r"powers with \*\*"),
        ("y ~ log(x, 2)", "takes 1 argument"),
        ("y ~ . - Z", "Did you mean 'z'"),
        ("y ~ (x > 4).astype(int)", r"inside I\("),
        ("y ~ I(h >= 'q')", "only an ordered categorical"),
        ("y ~ I(x.mean())", "one value for each row"),
    ],
)
def test_ols_with_misused_operator_raises_error_with_correct_syntax(mixed_table, formula, message):
    with pytest.raises(ValueError, match=message):
        pf.ols(formula, mixed_table)


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ x + z + x * z", ["x", "z", "x:z"]),
        ("y ~ (x + z + g)^2 - x:g - g:z", ["x", "z", "g", "x:z"]),
        ("y ~ . - h - y - g", ["x", "z"]),
        ("y ~ -1 + x", ["x"]),
        ("y ~ 1", []),
        ("y ~ C(g) / x", ["C(g)", "C(g):x"]),
    ],
)
def test_ols_with_valid_operators_expands_formula_into_main_effects_and_interactions(
    six_row_table, formula, terms
):
    assert pf.ols(formula, six_row_table).terms == terms


@pytest.mark.parametrize(
    ("terms", "options", "f"),
    [
        ("lag(v)", {"missing": "drop"}, 0.23188),
        ("np.nan_to_num(v)", {}, 0.69785),
        ("np.nan_to_num(v)", {"missing": "mean"}, 0.69785),
        ("np.where(np.isnan(v), 0, v)", {"missing": "drop"}, 0.69785),
        ("I((g > 0) + (z > 0))", {}, 0.97087),
        ("I(e >= 'mid')", {}, 5.66038),
        ("I('low' < e)", {}, 5.66038),
        ("exp10(x)", {}, 2.90194),
        ("t + I(t**2) + I(t**3)", {}, 3.6899),
        ("I(x.astype(int) + 0 * np.pi)", {}, 252 / 17),
    ],
)
def test_ols_with_expression_returns_reference_f_statistic(mixed_table, terms, options, f):
    assert_allclose(pf.ols(f"y ~ {terms}", mixed_table, **options).f, f, rtol=2e-5)


def test_ols_with_lag_and_zero_weight_rows_shifts_all_input_rows(six_row_table):
    weights = np.array([1, 1, 0, 1, 1, 1])
    expected = pf.ols(six_row_table.x.shift(), six_row_table.y, weights=weights, missing="drop")
    for terms in "lag(x)", "lag(center(x))":
        assert_allclose(
            pf.ols(f"y ~ {terms}", six_row_table, weights=weights, missing="drop").f, expected.f
        )


def test_predict_with_quantile_uses_training_value(six_row_table):
    fit = pf.ols("y ~ np.minimum(x, np.quantile(x, 0.7))", six_row_table)
    assert_allclose(fit.predict(six_row_table.iloc[[0, 3]]), [0.85484, 5.20968], rtol=1e-5)


def test_predict_with_ordered_comparison_uses_training_level_order(mixed_table):
    fit = pf.ols("y ~ I(e >= 'mid')", mixed_table)
    assert_allclose(fit.predict([{"e": "high"}, {"e": "low"}]), fit.fitted[[5, 0]])
    as_enum = pl.from_pandas(mixed_table[["y"]]).with_columns(
        e=pl.Series(list(mixed_table.e), dtype=pl.Enum(["low", "mid", "high"]))
    )
    assert_allclose(pf.ols("y ~ I(e >= 'mid')", as_enum).f, fit.f)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_ols_with_factor_of_large_integers_keeps_levels_distinct(mixed_table, convert):
    ids = pd.array([2**60, 2**60, 2**60 + 1, 2**60 + 1, 2**60 + 2, None], "Int64")
    table = convert(mixed_table.assign(id=ids))
    fit = pf.ols("y ~ C(id)", table, missing="drop")
    assert fit.df_model == 2
    assert_allclose(fit.predict(table)[:5], [1.5, 1.5, 3.5, 3.5, 7])
    assert pf.ols("y ~ C(C)", table).f == pf.ols("y ~ h", table).f
    assert pf.ols("y ~ hashed(h, levels=1000)", table).df_model == 3


def test_ols_and_screen_with_duplicate_terms_apply_term_limit_after_deduplication():
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((9, 201))).add_prefix("x")
    with pytest.raises(ValueError, match="20,100 terms"):
        pf.screen("x0 ~ .^2", table)
    with pytest.raises(ValueError, match="19,900 columns"):
        pf.ols("x0 ~ .^2", table, exclude="x1")


def build_powers(x, degree):
    return np.column_stack([x**k for k in range(1, degree + 1)])


def build_indicators(labels):
    return np.where(
        labels.isna().to_numpy()[:, None], np.nan, pd.get_dummies(labels).to_numpy(float)
    )


# For each term, a function of the table and its training rows that returns columns with the same
# span as the term, when both include an intercept.
REFERENCE_COLUMNS = {
    "a": lambda data, training: data.a,
    "`b c`": lambda data, training: data["b c"],
    "log(`b c`)": lambda data, training: np.log(data["b c"]),
    "I(`2020` ** 2)": lambda data, training: data[2020] ** 2,
    "g": lambda data, training: build_indicators(data.g),
    "C(k, contr.sum)": lambda data, training: build_indicators(data.k),
    "I(a > 1.5)": lambda data, training: (data.a > 1.5).where(data.a.notna()).astype(float),
    "I((g == 'p') | (k > 1))": lambda data, training: (
        ((data.g == "p") | (data.k > 1)).where(data.g.notna()).astype(float)
    ),
    "poly(np, 3)": lambda data, training: build_powers(data["np"], 3),
    "I(center(a) ** 2)": lambda data, training: (data.a - training.a.mean()) ** 2,
    "np.abs(scale(`2020`))": lambda data, training: (data[2020] - training[2020].mean()).abs(),
    "I((a - a.max()) ** 3)": lambda data, training: (data.a - training.a.max()) ** 3,
    "np.clip(`b c`, None, np.median(`b c`))": lambda data, training: data["b c"].clip(
        upper=training["b c"].median()
    ),
    "np.nan_to_num(v)": lambda data, training: data.v.fillna(0),
    "np.where(k > 0, v, 0)": lambda data, training: data.v.where(data.k > 0, 0),
    "bs(s, df=3)": lambda data, training: build_powers(data.s, 3),
    "a:s": lambda data, training: data.a * data.s,
    "g:v": lambda data, training: build_indicators(data.g) * data[["v"]].to_numpy(),
    "lag(v, 2)": lambda data, training: data.v.shift(2),
    "np.cumsum(k > 0)": lambda data, training: (data.k > 0).cumsum(),
}


@given(
    SEEDS,
    st.lists(st.sampled_from(list(REFERENCE_COLUMNS)), min_size=1, max_size=4, unique=True),
    st.booleans(),
    st.sampled_from([0, 0.05]),
)
def test_ols_with_random_formula_equals_reference_columns(
    tmp_path_factory, seed, terms, weighted, missing_fraction
):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        rng.uniform(1, 2, (80, 7)), columns=["y", "a", "b c", 2020, "np", "v", "s"]
    )
    table["g"] = rng.choice(list("pqr"), 80)
    table = table.mask(rng.random(table.shape) < missing_fraction).assign(k=rng.integers(0, 3, 80))
    weights = rng.integers(0, 6, 80) if weighted else np.ones(80)

    def build_columns(training):
        return np.column_stack([REFERENCE_COLUMNS[term](table, training) for term in terms])

    is_training_row = (
        ~np.isnan(build_columns(table)).any(axis=1) & table.y.notna().to_numpy() & (weights > 0)
    )
    assume(is_training_row.sum() >= 40)
    fit = pf.ols("y ~ " + " + ".join(terms), table, weights=weights, missing="drop")
    rss, rank = compute_rss_and_rank(
        build_columns(table[is_training_row])[is_training_row],
        table.y[is_training_row].to_numpy(),
        weights[is_training_row],
    )
    assert fit.rows.tolist() == np.flatnonzero(is_training_row).tolist()
    assert_allclose([fit.rss, fit.df_resid], [rss, is_training_row.sum() - rank], rtol=1e-7)
    sampled_rows = rng.choice(is_training_row.sum(), rng.integers(1, 5))
    path = tmp_path_factory.mktemp("model") / "a.json"
    if any("lag" in term or "cumsum" in term for term in terms):
        for operation in lambda: fit.predict(table[is_training_row]), lambda: fit.save(path):
            with pytest.raises(ValueError, match=r"(lag|cumsum).* saved"):
                operation()
        return
    fit.save(path)
    for model in fit, pf.load(path):
        assert_allclose(
            model.predict(table.iloc[fit.rows[sampled_rows]]), fit.fitted[sampled_rows], rtol=1e-7
        )
