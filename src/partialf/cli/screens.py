"""``partialf screen``, which calls `screen` or `screen_hits` and selects the rows to write."""

from typing import Any

import partialf as pf
from partialf.cli.calls import CallArguments
from partialf.cli.flags import Flags
from partialf.cli.messages import print_note
from partialf.cli.summary_statistics import convert_to_gwas_ssf
from partialf.cli.writing import CommandOutput
from partialf.options import HitOptions

_DEFAULT_TOP_COUNT = 20


def run_screen(arguments: CallArguments, flags: Flags, output_format: str) -> CommandOutput:
    """Call `screen`, or `screen_hits` if the flags require only the significant tests."""
    X, y, keywords, response_count = arguments
    max_pvalue = keywords.pop("max_pvalue", None)
    if output_format == "gwas-ssf":
        _check_gwas_ssf_arguments(arguments, flags)
    full_screen_flags = _find_full_screen_flags(flags)
    if flags.has_windows and full_screen_flags:
        raise ValueError(
            f"{full_screen_flags[0]} requires all tests, but a screen with --windows, "
            "--exclude-windows or --phenotype-bed keeps only the hits. Remove "
            f"{full_screen_flags[0]}, and use --max-pvalue and the column fdr."
        )
    if flags.has_windows or (max_pvalue and response_count > 1 and not full_screen_flags):
        accepted_names = {*HitOptions.__annotations__, "windows", "exclude_windows"}
        keywords = {name: value for name, value in keywords.items() if name in accepted_names}
        return CommandOutput(None, pf.screen_hits(X, y, max_pvalue or 1, **keywords))

    if flags.contrast:
        keywords["contrast"] = _parse_contrast(flags.contrast)
    screening: pf.Screening = pf.screen(X, y, **keywords)
    print_note(screening._method_note)
    if screening.correlation:
        print_note(f"Correlation of the errors: {screening.correlation}.")
    if flags.table == "effects":
        return CommandOutput(screening, screening.effects)
    top_count = flags.top
    if top_count is None:
        is_summary = output_format == "table" and not (max_pvalue or flags.output)
        top_count = _DEFAULT_TOP_COUNT if is_summary else screening.f.size
    table = _tabulate_top_tests(screening, top_count, flags)
    if max_pvalue:
        table = table[table["pvalue"] <= max_pvalue]
    if output_format == "gwas-ssf":
        table = convert_to_gwas_ssf(table)
    return CommandOutput(screening, table)


def _tabulate_top_tests(screening: pf.Screening, top_count: int, flags: Flags) -> pf.Table:
    response_indices, term_indices = screening._find_top_indices(top_count, flags.within)
    table = screening._build_pair_table(response_indices, term_indices)
    if not flags.adjust:
        return table
    pvalues = screening.adjusted_pvalue(flags.adjust, flags.within)
    pvalues = pvalues.reshape(len(screening.terms), -1)[term_indices, response_indices]
    columns = {name: table[name] for name in table.columns}
    return pf.Table({**columns, "adjusted_pvalue": pvalues}, table.note)


def _parse_contrast(items: tuple[str, ...]) -> Any:
    """Return ``--contrast`` as text such as "b - a", a pair of classes, or weights by class."""
    if len(items) == 1:
        return items[0]
    terms = [item.rpartition("=") for item in items]
    try:
        weights = {name: float(weight) for name, _, weight in terms if name}
    except ValueError:
        weights = {}
    if len(weights) == len(items):
        return weights
    if len(items) != 2:
        raise ValueError(
            "--contrast must be two classes, or CLASS=WEIGHT for distinct classes; got "
            f"{' '.join(items)}. Write --contrast b a, or --contrast a=-1 b=0.5 c=0.5."
        )
    return items


def _check_gwas_ssf_arguments(arguments: CallArguments, flags: Flags) -> None:
    """Raise ValueError unless the screen estimates one additive effect per PLINK variant."""
    if not flags.has_plink_files:
        raise ValueError(
            "--format gwas-ssf requires the positions and alleles of --bfile or --pfile. Add one "
            "of those flags, or use --format tsv."
        )
    if arguments.response_count > 1:
        raise ValueError(
            f"--format gwas-ssf holds one response; got {arguments.response_count:,}. Run one "
            "command per --response, or use --format tsv."
        )
    if flags.has_windows or flags.options.interact or flags.table == "effects":
        raise ValueError(
            "--format gwas-ssf holds the main effects of a genome-wide screen; got windows, "
            "--interact or --table effects. Remove that flag, or use --format tsv."
        )
    if arguments.y.dtype.kind not in "biuf":
        raise ValueError(
            f"--format gwas-ssf requires a numeric response; got classes in {arguments.y.name!r}. "
            "Code two classes as 0 and 1, and remove the response from --factor."
        )


def _find_full_screen_flags(flags: Flags) -> list[str]:
    """Return the specified flags that require the result of every test."""
    values = {
        "--adjust": flags.adjust,
        "--permutations": flags.options.permutations,
        "--within": flags.within,
        "--top": flags.top,
        "--moderated": flags.options.moderated or None,
        "--contrast": flags.contrast or None,
        "--plot": flags.plot,
        "--table": flags.table,
    }
    return [flag for flag, value in values.items() if value is not None]
