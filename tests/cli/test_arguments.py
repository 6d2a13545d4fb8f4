"""Flags, their declaration in `partialf.options`, and their syntax in messages."""

import subprocess
import sys
import warnings
from dataclasses import FrozenInstanceError, fields
from typing import get_type_hints

import pytest

import partialf as pf
from partialf.cli import main
from partialf.cli.arguments import COMMANDS, parse_arguments
from partialf.cli.formula_columns import find_formula_columns
from partialf.cli.messages import format_option
from partialf.errors import Option, ParameterError, ParameterWarning
from partialf.options import Options
from tests.cli.samples import CSV_TEXT, TABLE, write_file


@pytest.mark.parametrize("command", COMMANDS)
def test_cli_help_for_each_command_lists_flag_for_every_function_option(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    help_text = capsys.readouterr().out.replace("--no-", "--")
    parameters = getattr(pf, command.replace("-", "_")).__signature__.parameters
    names = {field.name for field in fields(Options)}.intersection(parameters)
    for name in names - {"data", "groups", "correlation"}:
        assert f"--{name.replace('_', '-')}" in help_text


def test_accepted_options_with_all_commands_combined_equal_type_hints_of_options():
    accepted_types = {
        item
        for command in COMMANDS.values()
        for item in get_type_hints(command.accepted_options).items()
    }
    assert accepted_types == set(get_type_hints(Options).items())


def test_cli_with_help_flag_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "partialf", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "examples:" in process.stdout
    assert "numpy" not in process.stderr


def test_parse_arguments_with_valid_flags_returns_frozen_object_without_unknown_attributes():
    flags = parse_arguments(["ols", "data.csv", "--response", "y", "--skip-rows", "2"])
    assert flags.read_options.skip_rows == 2
    with pytest.raises(AttributeError, match="outptu"):
        _ = flags.outptu
    with pytest.raises(FrozenInstanceError, match="skip_rows"):
        flags.read_options.skip_rows = 0


def test_parse_arguments_with_file_after_name_list_finds_file():
    flags = parse_arguments(["ols", "--response", "y", write_file(CSV_TEXT)])
    assert (flags.file, flags.response) == ("data.csv", ("y",))


def test_stepwise_with_uppercase_names_matches_columns_case_insensitively(run_cli):
    TABLE.assign(k=[1, 2, 2] * 10, w=[1, 2, 3] * 10, n=[2, 1] * 15).to_csv("data.csv", index=False)
    command = (
        "stepwise data.csv --response {} --exclude {} --covariates {} --start {} --factor {} "
        "--weights {} --frequencies {}"
    )
    names = ["y", "größe,b", "c", "d", "k", "w", "n"]
    expected = run_cli(command.format(*names)).text
    assert run_cli(command.format(*map(str.upper, names))).text == expected


def test_ols_with_names_differing_in_case_requires_exact_name(run_cli):
    write_file(CSV_TEXT.replace(",b,c,", ",ab,AB,"))
    coefficients = run_cli("ols data.csv --response AB --format csv").table
    assert {"ab", "AB"} & set(coefficients.iloc[:, 0]) == {"ab"}
    assert "no column 'Ab'" in run_cli("ols data.csv --response Ab").error


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("np.log(y) ~ a * `d e` + a.b", (["y"], ["a", "d e", "a.b"], False)),
        ("log(`y 1`) ~ Q('a b') + C(g, contr.sum)", (["y 1"], ["a b", "g"], False)),
        ("y ~ -1 + log(scale) + I(x * 0.5)", (["y"], ["scale", "x"], False)),
        ("y + z ~ . - x", (["y", "z"], ["x"], True)),
    ],
)
def test_find_formula_columns_with_valid_formula_returns_names_on_each_side(formula, expected):
    assert find_formula_columns(formula) == expected


@pytest.mark.parametrize("formula", ["y", "~ x", "y ~ log(x", "y ~ I(x +)"])
def test_find_formula_columns_with_invalid_formula_raises_value_error(formula):
    with pytest.raises(ValueError, match="--formula"):
        find_formula_columns(formula)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("p_enter"), "--p-enter"),
        (Option("missing", "drop"), "--missing drop"),
        (Option("exclude", ["a b", "c"]), "--exclude 'a b' c"),
        (Option("calibrate", False), "--no-calibrate"),
        (Option("interactions", True), "--interactions"),
        (Option("interactions", False), "no --interactions"),
        (Option("cov", None), "no --cov"),
        (Option("na_values", -9), "--na-values -9"),
        (Option("na_values", []), "--na-values NA"),
        (Option("correlation", pf.AR), "--ar"),
        (Option("correlation", pf.RandomIntercept("site")), "--random-intercept"),
        (Option("unseen", "nan"), "--unseen nan"),
        (Option("groups", "store"), 'groups="store"'),
    ],
)
def test_format_option_with_library_option_returns_flag_syntax(option, expected):
    assert format_option(option) == expected


@pytest.mark.filterwarnings("always")
def test_main_with_parameter_messages_rewrites_only_options(run_cli, monkeypatch):
    def raise_parameter_error(X, y):
        warnings.warn(ParameterWarning(t"Pass {Option('calibrate', False)}."), stacklevel=1)
        raise ParameterError(t"Column p_enter, cov=1: pass {Option('missing', 'drop')}.")

    monkeypatch.setattr(pf, "ols", raise_parameter_error)
    assert run_cli("ols --response y", write_file(CSV_TEXT)).stderr.splitlines() == [
        "partialf: warning: Pass --no-calibrate.",
        "partialf: error: Column p_enter, cov=1: pass --missing drop.",
    ]
