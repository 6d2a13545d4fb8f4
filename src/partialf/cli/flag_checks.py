"""Validation of the combinations of flags, which requires no data."""

from partialf.cli.flags import Flags, format_flag

_PLINK_FIELDS = (
    *("keep_samples", "extract", "chromosomes"),
    *("min_maf", "min_mac", "max_missing", "kinship_from_genotypes"),
)
_GENOTYPE_FLAGS = "--bfile, --pfile or --genotype-file"
_WINDOW_FLAGS = "--windows or --phenotype-bed"


def find_missing_argument(flags: Flags) -> str | None:
    """Return the usage error for the first required argument that `flags` lacks, or None."""
    is_prediction = flags.command == "predict"
    if is_prediction and not flags.model:
        return "MODEL is missing. Pass the path of a file that --save wrote"
    has_default_table = flags.has_plink_files or (is_prediction and flags.has_genotypes)
    if not (flags.file or flags.phenotype_bed or has_default_table):
        return (
            "FILE is missing, or does not exist. Pass the path of a data file, or - for standard "
            "input"
        )
    has_default_responses = flags.has_windows or (
        flags.has_genotypes and (flags.read_options.transpose or not flags.file)
    )
    if not (flags.response or flags.formula or has_default_responses or is_prediction):
        return "--response or --formula is required. Pass the name of the response column"
    if flags.command == "screen-windows" and not flags.has_windows:
        return f"screen-windows requires {_WINDOW_FLAGS}. Pass the position of each response"
    return None


def check_flags(flags: Flags) -> None:
    """Raise ValueError if a flag lacks another that it requires, conflicts, or is out of range."""
    for name, is_satisfied, requirement in _list_requirements(flags):
        if _is_specified(flags, name) and not is_satisfied:
            flag = format_flag(name)
            raise ValueError(f"{flag} requires {requirement}. Add that argument, or remove {flag}.")
    _check_conflicts(flags)
    if flags.window_size is not None and flags.window_size < 0:
        raise ValueError(
            f"--window-size must be at least 0; got {flags.window_size}. Pass a distance in base "
            "pairs."
        )
    for flag, value in (("--max-pvalue", flags.max_pvalue), ("--max-fdr", flags.max_fdr)):
        if value is not None and not 0 < value <= 1:
            raise ValueError(
                f"{flag} must be in (0, 1]; got {value}. Pass a probability, such as 0.001."
            )


def _is_specified(flags: Flags, name: str) -> bool:
    value = getattr(flags, name)
    return value is not None and value is not False and value != ()


def _list_requirements(flags: Flags) -> list[tuple[str, bool, str]]:
    """Return (field name, whether satisfied, requirement) for each flag that needs another."""
    has_positions = flags.has_plink_files or bool(flags.variant_positions)
    position_flags = "--bfile, --pfile, or --genotype-file with --variant-positions"
    return [
        *((name, flags.has_plink_files, "--bfile or --pfile") for name in _PLINK_FIELDS),
        ("loco", flags.kinship_from_genotypes, "--kinship-from-genotypes"),
        ("variant_positions", bool(flags.genotype_file), "--genotype-file"),
        ("variant_positions", flags.has_windows, _WINDOW_FLAGS),
        ("autosome_count", has_positions, position_flags),
        ("windows", has_positions, position_flags),
        ("phenotype_bed", has_positions, position_flags),
        ("exclude_windows", has_positions, position_flags),
        ("exclude_windows", flags.has_windows, "a file of windows, or --phenotype-bed"),
        ("exclude_windows", flags.max_pvalue is not None, "--max-pvalue"),
        ("window_size", flags.has_windows, _WINDOW_FLAGS),
        ("cis_results", flags.has_genotypes, _GENOTYPE_FLAGS),
        ("max_fdr", bool(flags.cis_results), "--cis-results"),
    ]


def _check_conflicts(flags: Flags) -> None:
    if flags.file and flags.phenotype_bed:
        raise ValueError(
            f"--phenotype-bed replaces FILE; got FILE {flags.file} as well. Remove FILE, or pass "
            "it as --covariate-file."
        )
    has_layout_flags = flags.read_options != flags.read_options.select_shared_options()
    if has_layout_flags and not (flags.file or flags.phenotype_bed):
        raise ValueError(
            "--transpose, --delimiter, --sheet and the --skip flags apply only to FILE; got no "
            "FILE. Pass FILE, or remove those flags."
        )
    if flags.formula and flags.has_genotypes:
        raise ValueError(
            f"--formula cannot be combined with {_GENOTYPE_FLAGS}; got {flags.formula!r}. Use "
            "--response and --covariates."
        )
    if flags.command == "ols" and flags.has_genotypes and flags.covariate_file:
        raise ValueError(
            "ols fits only the genotypes, and cannot add --covariate-file to them. Use screen with "
            "the other variants in --covariates."
        )
    for name in ("top", "max_pvalue", "adjust", "within"):
        if flags.table == "effects" and _is_specified(flags, name):
            raise ValueError(
                f"--table effects lists every effect, and cannot be combined with "
                f"{format_flag(name)}; got {getattr(flags, name)}. Remove one of the two flags."
            )
    if flags.windows and flags.exclude_windows:
        raise ValueError(
            "--windows cannot be combined with a file in --exclude-windows; got "
            f"{flags.windows} and {flags.exclude_windows}. Remove one of the two flags."
        )
