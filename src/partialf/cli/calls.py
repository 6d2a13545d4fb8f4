"""Construction of a library call's arguments from the flags and the input files."""

from copy import replace
from typing import Any, NamedTuple

import numpy as np

import partialf as pf
from partialf.arrays import Floats
from partialf.cli.columns import ColumnRequest, match_names, require_columns
from partialf.cli.flags import Flags, format_flag
from partialf.cli.genotypes import GenotypeData
from partialf.cli.kinship import find_id_file, read_kinship
from partialf.cli.large_datasets import list_index_columns, list_missing_codes, open_large_dataset
from partialf.cli.matrices import is_candidate_matrix, read_matrix
from partialf.cli.responses import select_responses_with_windows, select_significant_responses
from partialf.cli.sample_ids import match_samples, read_sample_ids, require_sample_ids
from partialf.cli.samples import FAM_PHENOTYPE, build_sample_index, get_sample_ids, read_samples
from partialf.cli.windows import locate_windows, read_phenotype_bed, read_windows
from partialf.options import FLAGS, Options
lazy from partialf.cli.formula_columns import find_formula_columns
lazy from partialf.inputs.containers.batches import BatchFrame


class CallArguments(NamedTuple):
    """The arguments of ``function(X, y, **keywords)``, and the number of named responses."""

    X: Any
    y: Any
    keywords: dict[str, Any]
    response_count: int


class _Inputs(NamedTuple):
    """The joined `table` of samples, the table of `windows` or None, and the completed `flags`.

    The `flags` name the default responses and covariates, and spell each name as `table` does.
    """

    table: Any
    windows: Any
    flags: Flags


def build_call_arguments(flags: Flags, genotypes: GenotypeData | None) -> CallArguments:
    """Read the files in `flags`, and return the arguments of the command's library function."""
    dataset = None if _has_sample_ids(flags) else open_large_dataset(flags)
    if dataset is None:
        table, windows, flags = _read_inputs(flags, genotypes)
    else:
        table, windows, flags = _wrap_dataset(dataset, flags)
    correlation: Any = None
    if flags.kinship and dataset is not None:
        correlation = pf.Kinship(read_kinship(flags.kinship, dataset.count_rows()))
    elif flags.kinship:
        table, kinship_matrix = _join_kinship(flags.kinship, table, genotypes)
        correlation = pf.Kinship(kinship_matrix)
    elif flags.kinship_from_genotypes and genotypes is not None:
        correlation = pf.Kinship.from_genotypes(
            genotypes.all_chromosomes[table.index.to_numpy()],
            flags.loco,
            threads=flags.options.threads,
        )
    elif flags.ar is not None:
        correlation = pf.AR(None if isinstance(flags.ar, str) else flags.ar)

    keywords = _collect_keywords(flags)
    if dataset is not None and flags.read_options.na_values:
        keywords["na_values"] = list_missing_codes(flags)
    response: Any = flags.response[0] if len(flags.response) == 1 else list(flags.response)
    groups = flags.random_intercept
    if genotypes is None:
        table = _drop_id_columns(table, flags)
        X, y = (table, response) if flags.formula is None else (flags.formula, table)
    else:
        X = genotypes.select_samples(table.index.to_numpy())
        table = table.set_axis(build_sample_index(table))
        require_columns(table, flags.response, "--response")
        y = table[response]
        keywords |= _select_option_columns(flags, table, genotypes)
        if groups:
            require_columns(table, [groups], "--random-intercept")
            groups = table[groups]
    if flags.random_intercept:
        correlation = pf.RandomIntercept(groups)
    if correlation is not None:
        keywords["correlation"] = correlation
    if windows is not None:
        X, ranges = locate_windows(flags, X, windows)
        keywords["windows" if flags.exclude_windows is None else "exclude_windows"] = ranges
    return CallArguments(X, y, keywords, len(flags.response))


def _read_inputs(flags: Flags, genotypes: GenotypeData | None) -> _Inputs:
    """Read the samples and the windows, and determine the responses and the covariates."""
    matrix, windows = None, read_windows(flags)
    if flags.phenotype_bed:
        matrix, bed_windows = read_phenotype_bed(flags)
        windows = bed_windows if windows is None else windows
    elif not (flags.file or flags.response):
        flags = replace(flags, response=(FAM_PHENOTYPE,))

    request = _build_column_request(flags)
    if flags.file and _is_matrix_file(flags, request):
        matrix = read_matrix(flags.file, flags.read_options).values
    if windows is not None and matrix is None and not flags.response:
        request = replace(request, header_names=windows["response"].dropna().tolist())
    table, default_covariates = read_samples(flags, request, genotypes, matrix)
    columns = table.columns.tolist()
    require_columns(table, match_names(flags.factor, columns), "--factor")
    flags = flags.resolve_names(columns)
    if windows is not None:
        windows = windows.dropna(subset="response")
        labels = match_names(windows["response"], columns, splits_at_commas=False)
        windows = windows.assign(response=labels)

    responses = list(flags.response)
    if not (responses or flags.formula):
        request = replace(request, header_names=(), terms=[*request.terms, *default_covariates])
        named_columns = request.resolve_names(columns).named_columns
        names = columns if matrix is None else matrix.columns.tolist()
        responses = [name for name in names if name not in named_columns]
        if windows is not None:
            responses = select_responses_with_windows(windows, responses)
    if flags.cis_results:
        responses = select_significant_responses(responses, flags)
    flags = replace(flags, response=tuple(responses))
    return _Inputs(table, windows, _add_covariates(flags, default_covariates))


def _is_matrix_file(flags: Flags, request: ColumnRequest) -> bool:
    """Return whether FILE is transposed, and holds only responses or only numeric candidates."""
    if not flags.read_options.transpose:
        return False
    if flags.has_genotypes:
        return not flags.response
    return bool(flags.covariate_file) and is_candidate_matrix(
        flags.file, request, flags.read_options
    )


def _wrap_dataset(dataset: Any, flags: Flags) -> _Inputs:
    """Return the inputs for the pyarrow `dataset`, without reading its rows.

    A stored pandas index is excluded unless a flag names it. The library then uses an index of
    dates as the time.
    """
    columns = dataset.schema.names
    request = _build_column_request(flags).resolve_names(columns)
    require_columns(dataset.schema.empty_table().to_pandas(), request.factors, "--factor")
    flags = flags.resolve_names(columns)
    index_names = [
        name for name in list_index_columns(dataset) if name not in request.named_columns
    ]
    options = replace(flags.options, exclude=[*request.excluded, *index_names] or None)
    factors = [name for name in columns if name in request.factor_columns]
    return _Inputs(BatchFrame(dataset, factors), None, replace(flags, options=options))


def _add_covariates(flags: Flags, names: list[str]) -> Flags:
    """Return a copy of `flags` in which the columns `names` are in every model."""
    if flags.command != "ols":
        covariates = [*(flags.options.covariates or ()), *names]
        return replace(flags, options=replace(flags.options, covariates=covariates or None))
    # `ols` has no covariates, and fits every column unless it has a formula.
    if flags.formula is None:
        return flags
    return replace(flags, formula=" + ".join([flags.formula, *(f"`{name}`" for name in names)]))


def _has_sample_ids(flags: Flags) -> bool:
    """Return whether FILE is joined to another file by sample id."""
    has_kinship_ids = flags.kinship and find_id_file(flags.kinship)
    return bool(flags.has_genotypes or flags.covariate_file or has_kinship_ids)


def _build_column_request(flags: Flags) -> ColumnRequest:
    options = flags.options
    groups = [*(options.absorb or ()), *(options.clusters or ()), flags.random_intercept, flags.by]
    option_names: list[str] = []
    for value in flags.column_options.values():
        option_names += [value] if isinstance(value, str) else value
    request = ColumnRequest(
        header_names=flags.response,
        terms=options.covariates or (),
        groups=[name for name in groups if name],
        factors=[*flags.factor, *(flags.response if flags.contrast else ())],
        excluded=options.exclude or (),
        other_names=option_names,
        ignores_unnamed=flags.has_genotypes,
        has_sample_ids=_has_sample_ids(flags),
    )
    if flags.formula is None:
        return request
    columns = find_formula_columns(flags.formula)
    return replace(
        request,
        header_names=columns.responses,
        terms=[*request.terms, *columns.terms],
        ignores_unnamed=not columns.has_wildcard,
    )


def _drop_id_columns(table: Any, flags: Flags) -> Any:
    """Return `table` without the id columns that only a join uses, since they are not terms."""
    if not _has_sample_ids(flags):
        return table
    request = replace(_build_column_request(flags), has_sample_ids=False)
    named_columns = request.resolve_names(table.columns.tolist()).named_columns
    return table.drop(columns=list({"FID", "IID"} - named_columns), errors="ignore")


def _join_kinship(path: str, table: Any, genotypes: GenotypeData | None) -> tuple[Any, Floats]:
    """Return the rows of `table` that the kinship matrix at `path` covers, and their matrix.

    A matrix without an id file has the samples of the genotypes, or otherwise the rows of `table`.
    """
    if id_path := find_id_file(path):
        kinship_ids = read_sample_ids(id_path)
    elif genotypes is not None:
        kinship_ids = genotypes.unfiltered_sample_ids
    else:
        return table, read_kinship(path, len(table))
    matrix = read_kinship(path, len(kinship_ids))
    sample_ids = get_sample_ids(table, genotypes)
    require_sample_ids(sample_ids, "FILE")
    table_indices, indices = match_samples(
        sample_ids, "phenotypes", kinship_ids, id_path or "the kinship matrix"
    )
    return table.iloc[table_indices], matrix[np.ix_(indices, indices)]


def _collect_keywords(flags: Flags) -> dict[str, Any]:
    """Return the library keyword arguments that the flags set to a non-default value."""
    keywords = {
        name: value
        for name in FLAGS
        if (value := getattr(flags.options, name)) != getattr(Options, name)
    }
    arguments = {
        "by": flags.by,
        "splits": flags.splits,
        "direction": flags.direction,
        "max_pvalue": flags.max_pvalue,
    }
    keywords |= {name: value for name, value in arguments.items() if value is not None}
    # The reader has masked --na-values. An empty list disables the library's detection of codes.
    if not flags.read_options.checks_missing_codes:
        keywords["na_values"] = []
    return keywords


def _select_option_columns(flags: Flags, table: Any, genotypes: GenotypeData) -> dict[str, Any]:
    """Return the options that name columns of `table`, with the data in place of the names.

    When X is `genotypes`, the library interprets a name as a variant id.
    """
    keywords: dict[str, Any] = {}
    exposure = flags.options.interact
    for option, value in flags.column_options.items():
        if option in ("covariates", "absorb"):
            variants = [name for name in value if name not in table]
            unknown_names = [name for name in variants if name not in genotypes.variant_ids]
            require_columns(table, unknown_names, format_flag(option))
            columns = [name for name in value if name in table and name != exposure]
            keywords[option] = [*variants, table[columns]] if columns else variants
        elif option == "exclude":
            keywords[option] = [name for name in value if name not in table] or None
        elif option == "clusters":
            require_columns(table, value, format_flag(option))
            keywords[option] = table[list(dict.fromkeys(value))]
        elif isinstance(value, str) and (option != "interact" or value in table):
            require_columns(table, [value], format_flag(option))
            keywords[option] = table[[value]]
    if flags.by:
        require_columns(table, [flags.by], "--by")
        keywords["by"] = table[flags.by]
    return keywords
