"""Conversion of fields to numbers, factor levels and group labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.cli.samples import SURVEY, TABLE, write_file


def test_ols_with_factor_flag_keeps_level_text_in_numeric_order(run_cli):
    TABLE.assign(k=["10", "1.1", "1.10"] * 10).to_csv("data.csv", index_label=False)
    text = run_cli("ols data.csv --response y --factor k --exclude g").text
    assert text.index("k[1.10]") < text.index("k[10]")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x;y\n1,234;0,5\n", 1.234),
        ("x;y\n1.234;0,5\n", 1234),
        ("x;y\n1.234;0.5\n", 1.234),
        ("x;y\n1.5;0,5\n2;1,5\n1.234;2,5\n", 1.234),
        ("x\ty\n1,234\t0.5\n", 1234),
        ("x\ty\n1.234\t5\n", 1.234),
        ("x;y\n1\xa0234,5;2\n", 1234.5),
        ('x,y\n"1,234,567",2\n', 1234567),
        ("x;y\n" + "1;2\n" * 200 + "1.234;0,5\n", 1234),
    ],
    ids=range(9),
)
def test_read_table_with_ambiguous_field_infers_decimal_mark_from_other_fields(
    read_file, content, expected
):
    assert read_file(write_file(content))["x"].iloc[-1] == expected


@pytest.mark.parametrize(("delimiter", "mark"), [(";", ","), (";", "."), ("\t", ",")])
def test_read_table_with_ambiguous_decimal_mark_requires_flag(read_file, delimiter, mark):
    path = write_file(f"x{delimiter}y\n1{mark}234{delimiter}5\n7{delimiter}6\n")
    with pytest.raises(ValueError, match=f"'1{mark}234' in row 2.*--decimal"):
        read_file(path)
    assert read_file(path, f"--decimal {mark}")["x"].tolist() == [1.234, 7]
    assert read_file(path, f"--thousands {mark}")["x"].tolist() == [1234, 7]


@pytest.mark.parametrize("flag", ["--clusters", "--absorb", "--random-intercept"])
def test_ols_with_group_labels_differing_in_case_requires_factor_flag(run_cli, flag):
    regions = np.resize(["North", "north", "South", "East", "West"], len(SURVEY))
    SURVEY[["a", "y"]].assign(region=regions).to_csv("data.csv", index=False)
    command = f"ols data.csv --response y {flag} region --format json"
    assert "both 'North' and 'north'" in run_cli(command).error
    assert run_cli(f"{command} --factor region").document["n_obs"] == len(SURVEY)


def write_large_ids(name):
    """Write 200 rows with 40 ids above 2**53, one of them null. Return the table with small ids."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((200, 2)), columns=["x", "y"])
    table["id"] = pd.Series(np.arange(200) % 40, dtype="Int64").mask(table.index == 199)
    large_id_table = table.assign(id=table["id"] + 10**17)
    if name.endswith(".csv"):
        large_id_table.to_csv(name, index=False)
    else:
        # Without pandas metadata, Arrow converts a nullable integer to float64.
        pq.write_table(pa.table(large_id_table).replace_schema_metadata(), name)
    return table


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
@pytest.mark.parametrize(
    ("flags", "formula", "options"),
    [
        ("--clusters id", "y ~ x", {"clusters": "id"}),
        ("--absorb id", "y ~ x", {"absorb": "id"}),
        ("--factor id", "y ~ x + id", {}),
    ],
)
def test_ols_with_large_integer_ids_equals_small_ids(run_cli, name, flags, formula, options):
    table = write_large_ids(name).dropna().astype({"id": "category"})
    result = run_cli(f"ols {name} {flags} --missing drop --format json --formula", formula)
    expected = pf.ols(formula, table, **options)
    assert result.document["df_resid"] == expected.df_resid
    assert_allclose(result.document["f"], expected.f)


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_read_table_with_large_integer_term_keeps_exact_values(read_file, name):
    write_large_ids(name)
    ids = read_file(name, f"--covariates id --clusters id --na-values {10**17 + 1}")["id"]
    assert ids.dropna().unique().tolist() == [10**17 + i for i in range(40) if i != 1]


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_predict_with_keep_copies_large_integer_ids(run_cli, name):
    write_large_ids(name)
    assert run_cli(f"ols {name} --formula y~x --save model.json").text
    ids = run_cli(f"predict model.json {name} --keep id").table["id"]
    assert ids[:199].tolist() == [str(10**17 + i % 40) for i in range(199)]
    assert pd.isna(ids[199])
