"""Missing-value tokens, ``--na-values``, and the detection of undeclared sentinels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from partialf.cli.columns import ColumnRequest
from partialf.cli.flags import ReadOptions
from partialf.cli.missing_codes import check_sentinels
from partialf.cli.reading import read_table
from tests.cli.samples import write_file


@pytest.mark.parametrize("token", [".", "NA", "N/A", "#N/A", "?", "null", "-", "None", "#DIV/0!"])
def test_ols_with_missing_token_in_numeric_column_drops_rows(run_cli, token):
    write_file("y,x\n2,1.5\n1,@\n4,@\n3,2.25\n7,@\n7,4\n".replace("@", token))
    document = run_cli("ols data.csv --response y --missing drop --format json").document
    assert (document["n_obs"], document["f"]) == (3, pytest.approx(87.48))


def test_read_table_with_missing_token_in_text_column_keeps_level(read_file):
    path = write_file("sign,kind,k,y\n+,None,None,1\n-,?,1,2\n-,None,2,3\n")
    table = read_file(path, "--factor k")
    assert table["sign"].tolist() == ["+", "-", "-"]
    assert table["kind"].tolist() == ["None", "?", "None"]
    assert table["k"].tolist() == ["None", "1", "2"]


def test_read_table_with_ames_data_keeps_none_level(reference_directory):
    table = read_table(str(reference_directory / "ames.csv"), ColumnRequest(), ReadOptions())
    assert table["Mas Vnr Type"].isna().sum() == 23


def test_read_table_with_na_values_masks_every_column(read_file):
    path = write_file("x,z,k,y\n-999.0,lost,-999,1\n2,3,a,-999\n3,-999,b,2\n")
    table = read_file(path, "--na-values -999 lost --factor k")
    expected = [[np.nan, 2, 3], [np.nan, 3, np.nan], [1, np.nan, 2]]
    assert_array_equal(table[["x", "z", "y"]].T, expected)
    assert table["k"].cat.categories.tolist() == ["a", "b"]


def test_ols_with_undeclared_sentinel_requires_na_values(run_cli):
    rng = np.random.default_rng(0)
    humidity = rng.uniform(20, 80, 200)
    temperature = 35 - 0.3 * humidity + rng.uniform(-5, 5, 200)
    table = pd.DataFrame({"humidity": humidity, "temperature": temperature})
    table.iloc[:8] = -200
    table.to_csv("data.csv", index=False)
    command = "ols data.csv --response temperature --format csv"
    assert "--na-values -200" in run_cli(command).error
    slope = run_cli(f"{command} --na-values -200 --missing drop").table.coef[1]
    assert_allclose(slope, np.polyfit(humidity[8:], temperature[8:], 1)[0])

    assert run_cli(f"{command} --na-values NA --save model.json").table.coef[1] > 0
    assert len(run_cli("predict model.json data.csv").table) == 200


@pytest.mark.parametrize(
    ("code", "low", "high"), [(-200, -5, 35), (-999, 0, 10**5), (-9, 0, 50), (999, 20, 80)]
)
def test_check_sentinels_with_code_raises_unless_column_is_excluded(code, low, high):
    table = pd.DataFrame({"x": [*np.linspace(low, high, 50), code, code, np.nan]})
    with pytest.raises(ValueError, match=f"'x' has {code} in 2 of 53 rows.*--na-values {code}"):
        check_sentinels(table, ColumnRequest())
    check_sentinels(table, ColumnRequest(excluded=["x"]))


@pytest.mark.parametrize(
    "values",
    [
        [*range(1000, 1050), *[0] * 10],
        [*range(-1050, -1000), *[0] * 10],
        [*range(18, 90), *[99] * 10],
        [*range(0, 41_000, 500), *[99_999] * 10],
        [*range(0, 50_000, 500), *[250_000] * 10],
        [*range(-8, 9), *[-9] * 10],
        [-1, 1] * 10,
    ],
    ids=["zeros", "zeros above", "age", "nines", "income", "bottom code", "contrast"],
)
def test_check_sentinels_with_zeros_or_censored_values_raises_no_error(values):
    check_sentinels(pd.DataFrame({"x": values}), ColumnRequest())


def test_read_table_with_public_data_sets_detects_no_sentinel(reference_directory):
    paths = list(reference_directory.glob("*.csv"))
    assert paths
    for path in paths:
        assert len(read_table(str(path), ColumnRequest(), ReadOptions()))
