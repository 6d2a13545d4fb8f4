"""The flags for genotypes, their filters, and the windows of responses."""

import argparse

from partialf.cli.flags import format_flag

type FlagGroup = argparse._ArgumentGroup


def add_genotype_flags(parser: argparse.ArgumentParser) -> FlagGroup:
    """Add the flags that name genotype files and select samples, and return their group."""
    group = parser.add_argument_group("genotypes as X, joined to FILE by sample id")
    add_source_flag = group.add_mutually_exclusive_group().add_argument
    for flag, description in (("--bfile", "PLINK 1"), ("--pfile", "PLINK 2")):
        add_source_flag(
            flag,
            nargs="+",
            action="extend",
            metavar="PREFIX",
            help=f"one or more {description} filesets with the same samples",
        )
    add_source_flag(
        "--genotype-file", metavar="FILE", help="text with a row per variant, as for MatrixEQTL"
    )
    group.add_argument(
        format_flag("autosome_count"),
        dest="autosome_count",
        type=int,
        metavar="N",
        help="the number of autosomes, which determines the numeric codes of X, Y, XY and MT",
    )
    group.add_argument("--keep-samples", metavar="FILE", help="use only these samples")
    return group


def add_variant_filter_flags(group: FlagGroup) -> None:
    """Add the flags that select variants to `group`. They have the names that PLINK uses."""
    group.add_argument("--extract", metavar="FILE", help="use only these variant ids")
    group.add_argument(
        format_flag("chromosomes"),
        dest="chromosomes",
        nargs="+",
        action="extend",
        metavar="CHROM",
        help="test only these chromosomes, such as 1-22,X",
    )
    for name, value_type, metavar, description in (
        ("min_maf", float, "F", "the minimum minor allele frequency"),
        ("min_mac", int, "N", "the minimum minor allele count"),
        ("max_missing", float, "F", "the maximum fraction of missing calls"),
    ):
        group.add_argument(
            format_flag(name), dest=name, type=value_type, metavar=metavar, help=description
        )


def add_window_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags that assign a window of variants to each response of `command`."""
    add_flag = parser.add_argument_group("windows of variants").add_argument
    add_flag(
        "--phenotype-bed",
        metavar="FILE",
        help="responses and their positions in tensorQTL's format, instead of FILE",
    )
    add_flag(
        "--windows",
        metavar="FILE",
        help="a table of response, chrom, start and stop, in base pairs",
    )
    add_flag(
        "--window-size",
        type=int,
        metavar="BP",
        help="extend each window by BP on both sides (default: 1000000, or 0 for a windows file)",
    )
    add_flag(
        "--variant-positions",
        metavar="FILE",
        help="with --genotype-file: a table of variant id, chromosome and position",
    )
    if command == "screen":
        add_flag(
            "--exclude-windows",
            nargs="?",
            const="",
            metavar="FILE",
            help="test only the pairs outside the windows of FILE, or of --phenotype-bed",
        )
    if command != "screen-windows":
        add_flag(
            "--cis-results",
            metavar="FILE",
            help="use only the responses that are significant in this output of screen-windows",
        )
        add_flag("--max-fdr", type=float, metavar="Q", help="for --cis-results (default: 0.05)")
