"""The argument parser. The flags of library options are generated from `partialf.options`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn

from partialf import __version__
from partialf.cli.flag_checks import find_missing_argument
from partialf.cli.flags import Flags, ReadOptions, format_flag
from partialf.cli.genetic_arguments import (
    add_genotype_flags,
    add_variant_filter_flags,
    add_window_flags,
)
from partialf.options import (
    COLUMN_LIST_ARGUMENT,
    FLAGS,
    FitOptions,
    Options,
    PairOptions,
    ScreenOptions,
    SearchOptions,
    SubsetOptions,
    WindowOptions,
)

_EXAMPLES = """examples:
  partialf demo
  partialf screen genes.csv --response yield --adjust fdr_bh --top 20
  partialf screen traits.tsv --bfile cohort --response height --missing mean --output all.csv
  partialf screen-windows --phenotype-bed genes.bed.gz --bfile cohort --covariate-file pcs.tsv
  partialf stepwise houses.csv --response price --exclude id --missing level --save model.json
  partialf predict model.json new.csv --keep id --interval
  zcat big.tsv.gz | partialf ols - --formula "log(y) ~ age * group" --format json
"""
# Omitted flags are absent from the namespace, so their defaults come from the dataclasses.
_PARSER_SETTINGS: frozendict[str, Any] = frozendict(
    epilog=_EXAMPLES,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    argument_default=argparse.SUPPRESS,
)


class Command(NamedTuple):
    """A command's help `summary`, its function's options TypedDict, and its --table choices."""

    summary: str
    accepted_options: type
    tables: Sequence[str] = ()


SEARCH_DIRECTIONS = frozendict(forward="forward", backward="backward", stepwise="both")
"""The `direction` of `select_many` for each command that can select many models."""

_PLINK_SUFFIXES = (".bed", ".bim", ".fam", ".pgen", ".pvar", ".psam")
_SEARCH_TABLES = ("steps", "coefficients", "cv", "models")
COMMANDS = frozendict(
    {
        "screen": Command(
            "test each column separately, adjusted for the covariates",
            ScreenOptions,
            ("tests", "effects"),
        ),
        "screen-pairs": Command("test the product of every pair of columns", PairOptions),
        "screen-windows": Command("test each response's window of variants", WindowOptions),
        "forward": Command("select terms by forward selection", SearchOptions, _SEARCH_TABLES),
        "backward": Command("select terms by backward elimination", SearchOptions, _SEARCH_TABLES),
        "stepwise": Command("select terms by stepwise selection", SearchOptions, _SEARCH_TABLES),
        "best-subset": Command(
            "find the exact best subset of terms", SubsetOptions, ("coefficients", "sizes")
        ),
        "resample": Command("repeat a search on random splits, for valid p-values", SearchOptions),
        "ols": Command(
            "fit all columns, with the overall F-test", FitOptions, ("coefficients", "anova", "vif")
        ),
    }
)


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"partialf: error: {message}. See {self.prog} --help.\n")


def parse_arguments(argv: Sequence[str]) -> Flags:
    """Parse `argv`. A usage error prints one line and exits with status 2."""
    parser = _build_parser()
    values = vars(parser.parse_args(argv))
    values["command"] = values["command"].replace("_", "-")
    if "file" not in values and "phenotype_bed" not in values:
        values["file"] = _pop_path_argument(values)
    if values["command"] == "predict" and "model" not in values:
        values["model"] = _pop_path_argument(values)
    options = Options(**{name: values.pop(name) for name in FLAGS if name in values})
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
    read_values = {x.name: values.pop(x.name) for x in fields(ReadOptions) if x.name in values}
    flags = Flags(options=options, read_options=ReadOptions(**read_values), **values)
    if flags.command not in ("demo", "compile") and (message := find_missing_argument(flags)):
        parser.error(message)
    return flags


def _pop_path_argument(values: dict[str, Any]) -> str:
    """Remove and return a positional path that a multi-value flag consumed, or return ""."""
    for name, value in values.items():
        # --covariate-file consumes exactly one value per occurrence.
        has_extra_item = isinstance(value, list) and len(value) > 1 and name != "covariate_file"
        if has_extra_item and (value[-1] == "-" or _is_data_path(value[-1])):
            return value.pop()
    return ""


def _is_data_path(text: str) -> bool:
    """Return whether `text` is an existing path that does not denote a PLINK fileset."""
    is_prefix = any(os.path.exists(text + suffix) for suffix in _PLINK_SUFFIXES)
    return os.path.exists(text) and not (is_prefix or text.endswith(_PLINK_SUFFIXES))


def _build_parser() -> argparse.ArgumentParser:
    root_parser = _ArgumentParser(
        "partialf", description="F-tests for linear regression.", **_PARSER_SETTINGS
    )
    root_parser.add_argument("--version", action="version", version=f"partialf {__version__}")
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers.add_parser("demo", help="recover the true predictors in simulated wide data")
    subparsers.add_parser("compile", help="fill the kernel cache, as in a container image build")
    for name, command in COMMANDS.items():
        parser = subparsers.add_parser(
            name,
            aliases=[name.replace("-", "_")] if "-" in name else [],
            help=command.summary,
            description=command.summary,
            **_PARSER_SETTINGS,
        )
        _add_input_arguments(parser)
        _add_model_flags(parser)
        _add_option_flags(parser, command.accepted_options)
        _add_command_flags(parser, name)
        _add_correlation_flags(parser)
        add_variant_filter_flags(add_genotype_flags(parser))
        if name in ("screen", "screen-windows", *SEARCH_DIRECTIONS):
            add_window_flags(parser, name)
        _add_output_flags(parser, name, command.tables)
        _add_read_flags(parser)
    summary = "predict the rows of a file, from a model that --save wrote"
    parser = subparsers.add_parser("predict", help=summary, description=summary, **_PARSER_SETTINGS)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the saved model")
    _add_input_arguments(parser)
    _add_prediction_flags(parser)
    add_genotype_flags(parser)
    _add_output_flags(parser, "predict", ())
    _add_read_flags(parser)
    return root_parser


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="delimited text, optionally compressed; Excel, Stata, SPSS, SAS, Parquet or Feather; "
        "or - for standard input",
    )
    parser.add_argument(
        "--covariate-file",
        action="append",
        metavar="FILE",
        help="covariates joined by sample id (default: all columns, unless --covariates names "
        "any); repeat the flag for several files",
    )


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--response",
        help="the response column, or several for a screen or a search",
        **COLUMN_LIST_ARGUMENT,
    )
    group.add_argument("--formula", help='a model formula, such as "log(y) ~ age * group"')
    parser.add_argument("--factor", help="columns to treat as categorical", **COLUMN_LIST_ARGUMENT)


def _add_option_flags(parser: argparse.ArgumentParser, accepted_options: type) -> None:
    """Add the flag of each library option that is a key of the TypedDict `accepted_options`."""
    for name, flag in FLAGS.items():
        if name not in accepted_options.__annotations__:
            continue
        arguments = dict(flag.parser_arguments)
        default = getattr(Options, name)
        if isinstance(default, bool):
            arguments["action"] = "store_false" if default else "store_true"
        elif flag.is_negatable:
            arguments["action"] = argparse.BooleanOptionalAction
        parser.add_argument(
            format_flag(name), *flag.aliases, dest=name, help=flag.help, **arguments
        )


def _add_command_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags for the named parameters of one function and the methods of its result."""
    add_flag = parser.add_argument_group(command).add_argument
    if command == "screen":
        add_flag(
            "--top",
            type=int,
            metavar="K",
            help="list the K most significant tests (default for a printed table: 20)",
        )
        add_flag("--adjust", choices=["bonferroni", "holm", "fdr_bh"], help="add adjusted p-values")
        add_flag("--within", choices=["response"], help="apply --top and --adjust to each response")
        add_flag(
            "--contrast",
            nargs="+",
            metavar="CLASS",
            help="test the first of two classes minus the second, or a sum of CLASS=WEIGHT terms",
        )
    if command in ("screen", "screen-pairs"):
        add_flag("--max-pvalue", type=float, metavar="P", help="list tests with unadjusted p <= P")
    if command == "screen-windows":
        add_flag("--permutations", type=int, metavar="B", help="default: 1000")
        add_flag("--rng", "--seed", type=int, metavar="SEED", help="the seed of the permutations")
    if command in SEARCH_DIRECTIONS:
        add_flag("--by", metavar="NAME", help="select one model for each group in this column")
    if command == "resample":
        add_flag("--splits", type=int, metavar="B", help="the number of splits (default: 100)")
        add_flag("--direction", choices=["both", "forward", "backward"], help="default: both")


def _parse_ar_order(text: str) -> int | str:
    if text == "auto":
        return text
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer or auto; got {text!r}") from None


def _add_correlation_flags(parser: argparse.ArgumentParser) -> None:
    section = parser.add_argument_group("correlated errors")
    group = section.add_mutually_exclusive_group()
    group.add_argument(
        "--ar",
        nargs="?",
        const="auto",
        type=_parse_ar_order,
        metavar="ORDER",
        help="autoregressive errors in time order (default order: selected by AIC)",
    )
    group.add_argument(
        "--random-intercept", metavar="NAME", help="a column of groups with random intercepts"
    )
    group.add_argument(
        "--kinship", metavar="FILE", help="a relationship matrix from PLINK, GCTA or GEMMA"
    )
    group.add_argument(
        "--kinship-from-genotypes",
        action="store_true",
        help="compute the relationship matrix from the autosomes",
    )
    section.add_argument(
        "--loco",
        action="store_true",
        help="with --kinship-from-genotypes: omit each tested chromosome from the matrix",
    )


def _add_prediction_flags(parser: argparse.ArgumentParser) -> None:
    add_flag = parser.add_argument
    add_flag(
        "--by", metavar="NAME", help="the column of groups (default: that of the saved models)"
    )
    add_flag("--keep", help="columns to copy to the output", **COLUMN_LIST_ARGUMENT)
    add_flag(
        "--interval",
        nargs="?",
        const="confidence",
        choices=["confidence", "prediction"],
        help="add an interval for the mean (the default), or for a new observation",
    )
    add_flag("--level", type=float, help="the confidence level of --interval (default: 0.95)")
    add_flag("--weights", metavar="NAME", help="the precision weights of new observations")
    add_flag(
        "--unseen",
        choices=["raise", "nan", "mean"],
        help="the policy for levels and groups absent from the training data (default: raise)",
    )


def _add_output_flags(parser: argparse.ArgumentParser, command: str, tables: Sequence[str]) -> None:
    add_flag = parser.add_argument_group("output").add_argument
    add_flag("--output", metavar="FILE", help="write the result to FILE, compressed if it is .gz")
    formats = ["table", "csv", "tsv", "json", *(["gwas-ssf"] if command == "screen" else [])]
    add_flag("--format", choices=formats, help="default: by --output's suffix")
    if tables:
        add_flag("--table", choices=tables, help="write only this table of the result")
    if command not in ("screen-pairs", "screen-windows", "predict"):
        add_flag("--plot", metavar="FILE", help="save the result's plot, as .png, .pdf or .svg")
    if not command.startswith(("screen", "predict")):
        add_flag("--save", metavar="MODEL", help="save the model, for partialf predict")


def _add_read_flags(parser: argparse.ArgumentParser) -> None:
    add_flag = parser.add_argument_group("file parsing").add_argument
    add_flag("--sheet", metavar="NAME", help="the sheet of a workbook")
    add_flag(
        "--na-values",
        nargs="+",
        action="extend",
        metavar="CODE",
        help="additional missing-value codes, such as -999; NA disables the detection of codes",
    )
    add_flag("--delimiter", metavar="CHAR", help="a character, tab or space (default: detected)")
    add_flag("--decimal", metavar="CHAR", help="the decimal mark (default: detected)")
    add_flag("--thousands", metavar="CHAR", help="the thousands separator")
    add_flag("--encoding", help="the text encoding, such as cp1252 or utf-16 (default: utf-8)")
    add_flag("--skip-rows", type=int, metavar="N", help="search for the header after row N")
    add_flag("--skip-units", action="store_true", help="skip the row after the header")
    add_flag("--skip-footer", type=int, metavar="N", help="skip the last N rows")
    add_flag("--transpose", action="store_true", help="read variables from rows")
