"""Parsing of delimited text."""

import csv
import gzip
import io
import sys
import unicodedata

import pytest

from tests.cli.samples import CSV_TEXT, TABLE, write_file

HEADER, *ROWS = CSV_TEXT.splitlines()


def join_lines(*lines):
    return "\n".join(lines) + "\n"


EQUIVALENT_FILES = {
    "tabs": CSV_TEXT.replace(",", "\t"),
    "semicolons": CSV_TEXT.replace(",", ";"),
    "byte-order mark": "\ufeff" + CSV_TEXT,
    "Windows": CSV_TEXT.replace("\n", "\r\n"),
    "blank rows": join_lines(
        "", ",,,,,,", HEADER, "", *ROWS[:5], ",,,,,,", "  ", *ROWS[5:], " , ,,,,,"
    ),
    "spaces": CSV_TEXT.replace(",", " , ").replace("\n", " \n"),
    "quotes": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "decomposed accents": unicodedata.normalize("NFD", CSV_TEXT),
    "pandas row labels": TABLE.to_csv(),
    "R row labels": TABLE.to_csv(index_label=False),
    "trailing delimiters": CSV_TEXT.replace("\n", ",\n"),
    "trailing delimiters in rows": join_lines(HEADER, *(row + "," for row in ROWS)),
    "blank rows first, with CR": "\r\r" + CSV_TEXT.replace("\n", "\r"),
    "a title": join_lines("Survey of y, all sites", "", HEADER, *ROWS),
    "notes that name the response": join_lines("Response,y", '"On two\nlines"', HEADER, *ROWS),
    "a title above tabs": "On b, y, and others\n" + CSV_TEXT.replace(",", "\t"),
    "footnotes": join_lines(HEADER, *ROWS, "", "Source: a survey", "(c) 2020"),
    "a row of dashes": join_lines(HEADER, "-,-,-,-,-,,-", *ROWS),
    "a sep line": "sep=:\n" + CSV_TEXT.replace(",", ":"),
    "decimal commas and semicolons": TABLE.to_csv(index=False, sep=";", decimal=","),
    "decimal commas and tabs": TABLE.to_csv(index=False, sep="\t", decimal=","),
    "decimal commas in quotes": TABLE.to_csv(index=False, decimal=","),
    "minus signs": CSV_TEXT.replace("-", "−"),
    "R's write.table": TABLE.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "R row labels under a blank row": TABLE.to_csv(index_label=False).replace("\n", "\n\n", 1),
    "spaces and tabs mixed": join_lines(
        *(
            "  " + row.replace(",", "\t", i % 4).replace(",", "   ").replace("x y", '"x y"')
            for i, row in enumerate([HEADER, *ROWS])
        )
    ),
}
FILES_BY_REQUIRED_FLAG = {
    "--skip-units": join_lines(HEADER, "m,m,kg,s,s,,m", *ROWS),
    "--skip-footer 1": join_lines(HEADER, *ROWS, "1,2,3,4,5,Total,6"),
    "--encoding cp1252": CSV_TEXT.encode("cp1252"),
    "--encoding utf-16": CSV_TEXT.encode("utf-16"),
}


@pytest.fixture
def expected_output(run_cli):
    return run_cli("ols --response y", write_file(CSV_TEXT, "expected.csv")).text


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_ols_with_other_csv_dialect_prints_output_of_standard_csv(
    run_cli, expected_output, variant
):
    result = run_cli("ols --response y", write_file(EQUIVALENT_FILES[variant]))
    assert (result.text, result.stderr) == (expected_output, "")


@pytest.mark.parametrize("flag", FILES_BY_REQUIRED_FLAG)
def test_ols_with_ambiguous_file_names_flag_that_resolves_it(run_cli, expected_output, flag):
    path = write_file(FILES_BY_REQUIRED_FLAG[flag])
    assert flag in run_cli("ols --response y", path).error
    assert run_cli(f"ols {path} --response y {flag}").text == expected_output


@pytest.mark.parametrize("name", ["data.csv.gz", "data.tsv.bgz"])
def test_ols_with_multi_member_gzip_prints_output_of_uncompressed_file(
    run_cli, expected_output, name
):
    content = CSV_TEXT.encode()
    write_file(gzip.compress(content[:500]) + gzip.compress(content[500:]), name)
    assert run_cli(f"ols {name} --response y").text == expected_output


def test_ols_with_standard_input_prints_output_of_file_input(run_cli, expected_output, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV_TEXT.encode())))
    assert run_cli("ols - --response y").text == expected_output


INVALID_FILES = {
    "empty": ("", "no rows"),
    "only a header": (HEADER, "no rows"),
    "duplicate name": (CSV_TEXT.replace(",b,", ",c,"), "2 columns named 'c'"),
    "unnamed column": (CSV_TEXT.replace(",b,", ",,"), "Column 2 has data but no name"),
    "misspelled response": (CSV_TEXT.replace(",y\n", ",yy\n", 1), "Did you mean 'yy'"),
    "unquoted decimal commas": (CSV_TEXT.replace(".", ","), "decimal"),
    "extra field": (CSV_TEXT + "1,2,3,4,5,é,6,7\n", "equal numbers of fields"),
    "levels that differ in case": (CSV_TEXT + "1,2,3,4,5,X y,6\n", "both 'x y' and 'X y'"),
    "missing value": (CSV_TEXT + "1,NA,3,4,5,é,6\n", "'b' (1)"),
    "text among numbers": (CSV_TEXT + "1,about 2,3,4,5,é,6\n", "'about 2' in row 32"),
    "malformed number": ("x;y\n0.5;1\n1,234,5;2\n2.5;4\n", "'1,234,5' in row 3"),
    "short row": ("x z y\n1 2 3\n4 5\n6 7 9\n", "Row 3 has fewer fields"),
    "unnamed last column": ("id,x,y,\na,1.5,2,p\nb,2,3,q\nc,4,4,r\n", "Column 4 has data"),
    "integer first fields": ("x,y\n1,5,2\n2,5,3\n3,5,5\n", "decimal commas"),
}


@pytest.mark.parametrize("variant", INVALID_FILES)
def test_stepwise_with_invalid_file_names_cause_in_error(run_cli, variant):
    content, expected = INVALID_FILES[variant]
    assert expected in run_cli("stepwise --response y", write_file(content)).error


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_read_table_with_line_break_in_name_keeps_all_rows(read_file, line_ending):
    table = read_file(write_file('\n"mass\n(kg)",y\n1,2\n3,4\n'.replace("\n", line_ending)))
    assert table.to_dict("list") == {"mass (kg)": [1, 3], "y": [2, 4]}


def test_read_table_with_skip_rows_ignores_earlier_header(read_file):
    table = read_file(write_file("x,y\n1,2\n\nx,y\n3,4\n"), "--skip-rows 2")
    assert table.to_dict("list") == {"x": [3], "y": [4]}


def test_read_table_with_text_in_last_chunk_parses_all_numbers(read_file):
    table = read_file(write_file("x;y\n" + "1,5;2\n" * 300_000 + "?;3\n"))
    assert table["x"].value_counts().to_dict() == {1.5: 300_000}


@pytest.mark.parametrize(
    "label_options", [{}, {"index_label": "gene"}, {"index_label": False}, {"header": False}]
)
def test_screen_with_transpose_equals_untransposed_file(run_cli, label_options):
    expected = run_cli("screen --format csv --response y", write_file(CSV_TEXT)).text
    rows = TABLE.set_axis([f"s{i}" for i in range(30)]).T.to_csv(sep="\t", **label_options)
    write_file(f"A title\n\n{rows}\nA note\n", "rows.tsv")
    assert run_cli("screen rows.tsv --transpose --response y --format csv").text == expected
