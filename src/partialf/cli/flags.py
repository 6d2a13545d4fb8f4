"""The parsed command line, as immutable values."""

from copy import replace
from dataclasses import dataclass, field
from typing import Any

from partialf.cli.columns import match_name, match_names
from partialf.options import FLAGS, Options

_PLINK_FLAGS = frozendict(
    autosome_count="--chr-set",
    chromosomes="--chr",
    min_maf="--maf",
    min_mac="--mac",
    max_missing="--geno",
)


def format_flag(name: str) -> str:
    """Return the flag of parameter `name`. An option whose default is True has a --no- flag."""
    prefix = "--no-" if getattr(Options, name, None) is True else "--"
    return _PLINK_FLAGS.get(name, prefix + name.replace("_", "-"))


@dataclass(frozen=True, kw_only=True, slots=True)
class ReadOptions:
    """The options that control how a data file is parsed. Each field is the flag of that name."""

    sheet: str | None = None
    na_values: tuple[str, ...] = ()
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    skip_units: bool = False
    skip_footer: int | None = None
    transpose: bool = False

    @property
    def checks_missing_codes(self) -> bool:
        """Whether undeclared missing-value codes are errors. ``--na-values NA`` disables this."""
        return "NA" not in self.na_values

    def select_shared_options(self) -> ReadOptions:
        """Return the options that apply to every data file, without FILE's layout options."""
        return ReadOptions(
            na_values=self.na_values,
            decimal=self.decimal,
            thousands=self.thousands,
            encoding=self.encoding,
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Flags:
    """The arguments of one command. A flag that was omitted has the default declared here.

    `options` holds the flags that are library options, and `read_options` those that control
    parsing. Every other field is the argument of that name.
    """

    command: str
    options: Options = field(default_factory=Options)
    read_options: ReadOptions = field(default_factory=ReadOptions)

    # Input files.
    file: str = ""
    model: str | None = None
    covariate_file: tuple[str, ...] = ()
    phenotype_bed: str | None = None
    kinship: str | None = None

    # Genotypes. A field that is a parameter of the library has the parameter's name.
    bfile: tuple[str, ...] = ()
    pfile: tuple[str, ...] = ()
    genotype_file: str | None = None
    variant_positions: str | None = None
    autosome_count: int | None = None
    keep_samples: str | None = None
    extract: str | None = None
    chromosomes: tuple[str, ...] = ()
    min_maf: float | None = None
    min_mac: int | None = None
    max_missing: float | None = None

    # Windows. `exclude_windows` is "" if its flag has no value.
    windows: str | None = None
    exclude_windows: str | None = None
    window_size: int | None = None
    cis_results: str | None = None
    max_fdr: float | None = None

    # Model specification.
    response: tuple[str, ...] = ()
    formula: str | None = None
    factor: tuple[str, ...] = ()
    ar: int | str | None = None
    random_intercept: str | None = None
    kinship_from_genotypes: bool = False
    loco: bool = False
    by: str | None = None

    # Flags of the screens and of `resample`.
    top: int | None = None
    adjust: str | None = None
    within: str | None = None
    max_pvalue: float | None = None
    contrast: tuple[str, ...] = ()
    splits: int | None = None
    direction: str | None = None

    # Flags of `predict`.
    keep: tuple[str, ...] = ()
    interval: str | None = None
    level: float = 0.95
    unseen: str = "raise"

    # Output files and formats.
    output: str | None = None
    format: str | None = None
    table: str | None = None
    plot: str | None = None
    save: str | None = None

    @property
    def has_plink_files(self) -> bool:
        """Whether X is in PLINK 1 or PLINK 2 files."""
        return bool(self.bfile or self.pfile)

    @property
    def has_genotypes(self) -> bool:
        """Whether X is in genotype files instead of in FILE."""
        return self.has_plink_files or bool(self.genotype_file)

    @property
    def has_windows(self) -> bool:
        """Whether each response has a window, which selects or excludes its variants."""
        return bool(self.windows or self.exclude_windows or self.phenotype_bed)

    @property
    def column_options(self) -> dict[str, Any]:
        """The specified library options whose value is a column name or a list of them."""
        return {
            name: value
            for name, flag in FLAGS.items()
            if flag.names_columns and (value := getattr(self.options, name))
        }

    def resolve_names(self, columns: list[str]) -> Flags:
        """Return a copy in which every column name has its spelling in `columns`."""
        column_options: dict[str, Any] = {
            name: match_name(value, columns)
            if isinstance(value, str)
            else match_names(value, columns)
            for name, value in self.column_options.items()
        }
        return replace(
            self,
            options=replace(self.options, **column_options),
            response=tuple(match_names(self.response, columns)),
            keep=tuple(match_names(self.keep, columns)),
            random_intercept=self.random_intercept and match_name(self.random_intercept, columns),
            by=self.by and match_name(self.by, columns),
        )
