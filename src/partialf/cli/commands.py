"""Execution of a command: read the inputs, call one library function, and write its result."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import partialf as pf
from partialf.atomic_write import write_atomically
from partialf.cli.arguments import COMMANDS, SEARCH_DIRECTIONS
from partialf.cli.flag_checks import check_flags
from partialf.cli.flags import Flags
from partialf.cli.messages import print_note
from partialf.cli.output_paths import check_output_paths, check_plot_format
from partialf.cli.writing import (
    CommandOutput,
    redirect_output,
    select_output_format,
    write_json,
    write_table,
)
lazy from partialf.cli.batches import select_many_models
lazy from partialf.cli.calls import build_call_arguments
lazy from partialf.cli.demo import run_demo
lazy from partialf.cli.genotypes import GenotypeData, load_genotypes, open_plink_files
lazy from partialf.cli.prediction import compute_predictions
lazy from partialf.cli.screens import run_screen

_FIT_STATISTICS = (
    *("f", "df_model", "df_resid", "pvalue", "log10_pvalue", "rss", "ess", "tss", "r2", "adj_r2"),
    *("rse", "n_obs", "aic", "bic"),
)
_TABLE_REQUIREMENTS = frozendict(
    sizes="--each-size", cv="--criterion cv", models="--by, or several names in --response"
)


def run_command(flags: Flags) -> None:
    """Run the command in `flags`.

    Outputs are written to temporary files, which are created before the computation and replace
    their targets only if the computation succeeds.
    """
    if flags.command == "demo":
        run_demo()
        return
    if flags.command == "compile":
        pf.compile_kernels()
        return
    check_flags(flags)
    output_format = select_output_format(flags)
    plink_files = open_plink_files(flags)
    check_output_paths(flags, plink_files)
    if flags.plot:
        check_plot_format(flags.plot)
    with ExitStack() as stack:
        output_path, model_path, plot_path = (
            stack.enter_context(write_atomically(path)) if path else None
            for path in (flags.output, flags.save, flags.plot)
        )
        output = _compute_output(flags, load_genotypes(flags, plink_files), output_format)
        if model_path:
            output.result.save(model_path)
        if plot_path and flags.plot:
            figure = output.result.plot().figure
            figure.savefig(plot_path, format=Path(flags.plot).suffix[1:], dpi=150)
        if output_path:
            stack.enter_context(redirect_output(output_path))
        _write_output(output, output_format)


def _compute_output(
    flags: Flags, genotypes: GenotypeData | None, output_format: str
) -> CommandOutput:
    if flags.model is not None:
        return CommandOutput(None, compute_predictions(pf.load(flags.model), flags, genotypes))
    arguments = build_call_arguments(flags, genotypes)
    if flags.command == "screen":
        return run_screen(arguments, flags, output_format)
    is_batch = flags.by or flags.has_windows or flags.cis_results or arguments.response_count > 1
    if flags.command in SEARCH_DIRECTIONS and is_batch:
        return select_many_models(arguments, flags, output_format)
    function = getattr(pf, flags.command.replace("-", "_"))
    result = function(arguments.X, arguments.y, **arguments.keywords)
    if isinstance(result, pf.Table):
        return CommandOutput(None, result)
    if flags.command == "resample":
        return CommandOutput(result, None if output_format == "table" else result.table)
    if output_format != "table":
        print_note(_get_fit(result)._call.dropped_rows_note)
    if flags.table or output_format in ("csv", "tsv"):
        default_name = "sizes" if flags.options.each_size else COMMANDS[flags.command].tables[0]
        table = _select_table(result, flags.table or default_name)
        return CommandOutput(result, table, prints_table_note=False)
    if output_format == "json":
        return CommandOutput(result, document=_build_json_document(result))
    return CommandOutput(result)


def _get_fit(result: pf.Fit | pf.Selection) -> pf.Fit:
    return result if isinstance(result, pf.Fit) else result.fit


def _select_table(result: pf.Fit | pf.Selection, name: str) -> pf.Table:
    """Return the table of `result` for ``--table name``."""
    if name == "coefficients":
        return _get_fit(result).coefficients
    if name == "anova":
        return _compute_anova(_get_fit(result))
    table = None if name == "models" else getattr(result, name)
    if table is None:
        raise ValueError(
            f"--table {name} requires {_TABLE_REQUIREMENTS[name]}. Add it, or remove --table."
        )
    return table


def _compute_anova(fit: pf.Fit) -> pf.Table:
    """Return the type 1 ANOVA, or type 2 under a robust covariance, which type 1 cannot use."""
    return fit.anova(2 if fit._sandwich else 1)


def _write_output(output: CommandOutput, output_format: str) -> None:
    result, table, document, prints_table_note = output
    if table is not None:
        if output_format != "table" and prints_table_note:
            print_note(table.note)
        write_table(table, output_format)
    elif document is not None:
        write_json(document)
    else:
        print(result)


def _build_json_document(result: pf.Fit | pf.Selection) -> dict[str, Any]:
    document: dict[str, Any]
    tables: dict[str, pf.Table | None]
    if isinstance(result, pf.Fit):
        document = {name: getattr(result, name) for name in _FIT_STATISTICS}
        tables = {"coefficients": result.coefficients, "anova": _compute_anova(result)}
    else:
        document = {"selected": result.selected, "stop_reason": result.stop_reason}
        tables = {
            "steps": result.steps,
            "coefficients": result.fit.coefficients,
            "sizes": result.sizes,
            "cv": result.cv,
        }
    document |= {name: list(table) for name, table in tables.items() if table is not None}
    if correlation := result.correlation:
        coef = None if correlation.coef is None else correlation.coef.tolist()
        document["correlation"] = correlation._asdict() | {"coef": coef}
    return document
