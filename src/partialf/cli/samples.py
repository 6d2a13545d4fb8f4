"""The table of samples: FILE or its substitute, joined to the genotypes and the covariate file."""

from copy import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from partialf.cli.columns import ID_COLUMNS, ColumnRequest
from partialf.cli.flags import Flags
from partialf.cli.genotypes import GenotypeData
from partialf.cli.messages import print_note
from partialf.cli.missing_codes import check_plink_codes, check_sentinels
from partialf.cli.reading import attribute_errors, read_table
from partialf.cli.sample_ids import match_samples, require_sample_ids

FAM_PHENOTYPE = "PHENO1"
"""The name of the phenotype of a .fam or .psam file, as in PLINK 2."""
_FAM_SEX = "SEX"


class SampleTable(NamedTuple):
    """The joined `table`, and the columns of ``--covariate-file`` that are `default_covariates`.

    With genotypes, the index of `table` has the row of each sample in `GenotypeData.matrix`.
    """

    table: Any
    default_covariates: list[str]


def read_samples(
    flags: Flags, request: ColumnRequest, genotypes: GenotypeData | None, matrix: Any = None
) -> SampleTable:
    """Read and join the tables in `flags`.

    `matrix` is a numeric DataFrame indexed by sample id, which replaces FILE. With genotypes,
    the rows are in genotype order, except for predictions and time series, which keep FILE's order.
    """
    if matrix is not None:
        table = pd.concat([matrix.index.to_series(name="IID"), matrix], axis=1)
        factors = request.resolve_names(matrix.columns.tolist()).factor_columns
        for name in factors.intersection(matrix.columns):
            table[name] = table[name].astype("category")
    elif flags.file:
        # The covariate file can supply the columns that would otherwise identify FILE's header.
        file_request = _relax_header_names(request) if flags.covariate_file else request
        table = read_table(flags.file, file_request, flags.read_options)
    else:
        assert genotypes is not None
        table = _build_fam_table(flags, genotypes)
    if not request.has_sample_ids:
        return SampleTable(table, [])

    if genotypes is not None and (flags.file or matrix is not None):
        table = _join_genotypes(table, genotypes, flags)
    default_covariates: list[str] = []
    paths_by_column: dict[str, str] = {}
    for path in flags.covariate_file:
        table, new_covariates = _join_covariates(
            path, table, request, genotypes, flags, paths_by_column
        )
        default_covariates += new_covariates
    if genotypes is not None and flags.has_plink_files:
        table = _add_fam_sex(table, request, genotypes)
    if flags.read_options.checks_missing_codes:
        # `read_matrix` has checked the columns of `matrix`.
        names = table.columns if matrix is None else table.columns.difference(matrix.columns)
        request = replace(request, terms=[*request.terms, *default_covariates])
        request = request.resolve_names(table.columns.tolist())
        if genotypes is not None:
            responses = () if request.is_prediction else request.header_names
            check_plink_codes(table[names], request, responses)
        check_sentinels(table[names], request)
    return SampleTable(table, default_covariates)


def get_sample_ids(table: Any, genotypes: GenotypeData | None) -> Any:
    """Return a DataFrame with the id columns of the rows of the joined `table`."""
    return table if genotypes is None else genotypes.sample_ids.iloc[table.index]


def build_sample_index(table: Any) -> Any:
    """Return the IID of `table` as an object Index, which iterates faster than Arrow strings."""
    return pd.Index(table["IID"].astype(str).to_numpy(), object)


def _relax_header_names(request: ColumnRequest) -> ColumnRequest:
    """Return `request` for one of two joined files, which may have none of its `header_names`."""
    header_names = [*request.header_names, *ID_COLUMNS]
    return replace(request, header_names=header_names, requires_header_name=False)


def _build_fam_table(flags: Flags, genotypes: GenotypeData) -> Any:
    """Return the sample ids and, if it is the response, the phenotype of the PLINK files."""
    if FAM_PHENOTYPE not in map(str.upper, flags.response):
        if flags.response and not flags.covariate_file:
            raise ValueError(
                f"--response {flags.response[0]} requires FILE; got no FILE. Pass the phenotype "
                "file, or the .psam if it has that column. Or remove --response to use the first "
                "phenotype of the .fam or .psam."
            )
        return genotypes.sample_ids
    table = genotypes.sample_ids.assign(**{FAM_PHENOTYPE: genotypes.matrix.phenotype})
    is_missing = table[FAM_PHENOTYPE].isna()
    if is_missing.all():
        raise ValueError(
            "Without FILE, the .fam or .psam must have a phenotype; got only missing values. Pass "
            "a phenotype file as FILE, and its column as --response."
        )
    if is_missing.any():
        print_note(f"Omitted {is_missing.sum():,} of {len(table):,} samples without a phenotype.")
    return table[~is_missing]


def _add_fam_sex(table: Any, request: ColumnRequest, genotypes: GenotypeData) -> Any:
    """Add the sex of the PLINK files, if `request` names a column SEX that `table` lacks."""
    names = [name for name in request.named_columns if name.upper() == _FAM_SEX]
    if not names or _FAM_SEX in map(str.upper, table.columns):
        return table
    print_note(f"{names[0]} is the sex in the .fam or .psam: 1 for male, and 2 for female.")
    sex = genotypes.matrix.sex[table.index]
    return table.assign(**{names[0]: np.where(sex > 0, sex, np.nan)})


def _join_genotypes(table: Any, genotypes: GenotypeData, flags: Flags) -> Any:
    """Return the rows of `table` that have genotypes, indexed by their row in the genotypes."""
    name = flags.phenotype_bed or "FILE"
    sample_indices, row_indices = match_samples(genotypes.sample_ids, "genotypes", table, name)
    if flags.command == "predict" or flags.ar is not None or flags.options.cov == "HAC":
        order = np.argsort(row_indices)
        sample_indices, row_indices = sample_indices[order], row_indices[order]
    return table.iloc[row_indices].set_axis(sample_indices)


def _join_covariates(
    path: str,
    table: Any,
    request: ColumnRequest,
    genotypes: GenotypeData | None,
    flags: Flags,
    paths_by_column: dict[str, str],
) -> SampleTable:
    """Append the columns in use of the covariate file at `path` to its matching rows of `table`.

    A column that FILE also has is read from FILE if it is a response, and otherwise from `path`.
    `paths_by_column` has the columns of the preceding covariate files, and is updated in place.
    """
    require_sample_ids(table, "FILE")
    sample_ids = get_sample_ids(table, genotypes)
    table_request = request.resolve_names(table.columns.tolist())
    responses = [] if request.is_prediction else table_request.header_names
    request = replace(
        _relax_header_names(request),
        ignores_unnamed=True,
        defaults_to_all_columns=not request.is_prediction,
    )
    with attribute_errors(f"--covariate-file {path}"):
        known_ids = set(sample_ids["IID"].astype(str).tolist())
        options = flags.read_options.select_shared_options()
        covariates = read_table(path, request, options, known_ids)
    if covariates.columns.isin(ID_COLUMNS).all():
        raise ValueError(
            f"--covariate-file {path} must have a covariate; got only sample ids. Check the path, "
            "or use --keep-samples to select samples."
        )
    reference_name = "phenotypes" if genotypes is None else "genotypes and phenotypes"
    table_indices, row_indices = match_samples(sample_ids, reference_name, covariates, path)

    request = request.resolve_names(covariates.columns.tolist())
    skipped_names = {*ID_COLUMNS, *table.columns.intersection(responses)}
    names = [
        name
        for name in covariates.columns
        if name not in skipped_names
        and (name in request.named_columns or not request.ignores_unnamed)
    ]
    used_names = [name for name in names if name not in request.excluded]
    if duplicate_names := [name for name in used_names if name in paths_by_column]:
        raise ValueError(
            f"The files of --covariate-file must have distinct columns; got {duplicate_names[0]!r} "
            f"in {paths_by_column[duplicate_names[0]]} and in {path}. Rename or remove that column "
            "in one file, or add a header if the file has none."
        )
    paths_by_column |= dict.fromkeys(used_names, path)
    role_names = {*request.terms, *request.groups, *request.header_names, *request.other_names}
    default_covariates = (
        [] if request.ignores_unnamed else [x for x in names if x not in role_names]
    )
    table = table.iloc[table_indices].drop(columns=names, errors="ignore")
    covariates = covariates[names].iloc[row_indices].set_axis(table.index)
    return SampleTable(pd.concat([table, covariates], axis=1), default_covariates)
