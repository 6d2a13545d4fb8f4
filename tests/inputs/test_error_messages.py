"""Input errors state the actual value and a fix that works."""

import numpy as np
import pandas as pd
import pytest

import partialf as pf


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"y": rng.normal(size=30), "x": np.arange(30.0), "g": list("abc") * 10})


@pytest.mark.parametrize(
    ("term", "expected_message", "corrected_term"),
    [
        (
            "C(g, contr.treatment('q'))",
            r"contrasts .* got .*base='q'.* Name one of these levels",
            "C(g, contr.treatment('b'))",
        ),
        ("C(g, 3)", r"contrasts .* got 3 .* with 3 rows", "C(g, [[0, 0], [1, 0], [0, 1]])"),
        ("I(x ^ 1)", r"boolean operands.* got 2\.0\..* powers with \*\*\.$", "I(x ** 1)"),
        ("lag(x, 1.5)", r"offset .* got 1\.5\..* lag\(x, 2\)\.$", "lag(x, 2)"),
        ("I(x + 'a')", r"Cannot evaluate .* Correct the expression", "I(x + 1)"),
    ],
)
def test_ols_with_invalid_term_states_value_and_fix_in_error(
    table, term, expected_message, corrected_term
):
    with pytest.raises(ValueError, match=expected_message):
        pf.ols(f"y ~ {term}", table, missing="drop")
    assert pf.ols(f"y ~ {corrected_term}", table, missing="drop").df_resid > 0


@pytest.mark.parametrize(("scale", "exponent"), [(1e90, r"e\+9"), (1e-90, "e-[89]")])
def test_screen_with_interactions_outside_float64_states_column_norms_in_error(scale, exponent):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 4))
    with pytest.raises(ValueError, match=rf"float64; got .* norms from \S+{exponent}.* Rescale"):
        pf.screen(X * scale, rng.normal(size=40), interact=rng.normal(size=40) * scale)
