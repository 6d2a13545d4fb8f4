"""``partialf predict``: apply a saved model to the rows of a file."""

from copy import replace
from typing import Any

import numpy as np

import partialf as pf
from partialf.cli.columns import ColumnRequest, match_name, match_names, require_columns
from partialf.cli.flags import Flags
from partialf.cli.genotypes import GenotypeData
from partialf.cli.large_datasets import collect_columns, open_large_dataset
from partialf.cli.samples import build_sample_index, read_samples
lazy from partialf.results.batch_predictor import BatchPredictor


def compute_predictions(
    model: pf.Predictor | BatchPredictor, flags: Flags, genotypes: GenotypeData | None
) -> pf.Table:
    """Return the ``--keep`` columns, the predictions and any interval for each row of the file."""
    predictors, by = _list_predictors(model, flags)
    table, X = _read_inputs(predictors, replace(flags, by=by), genotypes)
    flags = replace(flags, by=by).resolve_names(table.columns.tolist())
    kept_columns = list(flags.keep)
    require_columns(table, kept_columns, "--keep")
    if flags.has_genotypes or flags.covariate_file:
        id_columns = table.columns.intersection(["FID", "IID"])
        kept_columns = list(dict.fromkeys([*id_columns, *kept_columns]))

    keywords: dict[str, Any] = {"unseen": flags.unseen}
    if flags.by is not None:
        require_columns(table, [flags.by], "--by")
        keywords["by"] = table[flags.by].to_numpy()
    if genotypes is not None:
        if len(X.columns):
            keywords["covariates"] = X.set_axis(build_sample_index(table))
        X = genotypes.select_samples(table.index.to_numpy())

    results = _predict_columns(model, X, keywords, table, flags)
    for name in kept_columns:
        if name in results:
            raise ValueError(
                f"--keep cannot name one of the output columns {list(results)[:6]}; got {name!r}. "
                "Rename that column in FILE."
            )
    return pf.Table({name: _convert_to_array(table[name]) for name in kept_columns} | results)


def _read_inputs(
    models: list[pf.Predictor], flags: Flags, genotypes: GenotypeData | None
) -> tuple[Any, Any]:
    """Return a DataFrame with the columns that `flags` names, and the table of model inputs.

    With `genotypes`, the inputs are only the covariates. A large Parquet table is not read.
    """
    matcher = models[0]._matcher
    matches_by_name = genotypes is not None or not matcher.is_array
    input_labels: dict[str, Any] = {}
    if matches_by_name:
        for model in models:
            input_labels |= _get_input_labels(model, genotypes is not None)
    request = _build_column_request(models, list(input_labels), flags, matches_by_name)
    if matches_by_name and not (request.has_sample_ids or flags.read_options.na_values):
        dataset = open_large_dataset(flags)
        # A table must be in memory to be renamed, or to have additional codes masked.
        if dataset is not None and set(input_labels.values()).issubset(dataset.schema.names):
            names = [*flags.keep, *filter(None, [flags.by, flags.options.weights])]
            return collect_columns(dataset, names), dataset

    na_values = (*flags.read_options.na_values, *map(str, matcher.na_values or ()))
    if matcher.na_values == []:
        na_values = (*na_values, "NA")  # The fit disabled the detection of missing-value codes.
    flags = replace(flags, read_options=replace(flags.read_options, na_values=na_values))
    table = read_samples(flags, request, genotypes).table
    columns = table.columns.tolist()
    if not matches_by_name:
        names = [*flags.keep, *filter(None, [flags.by]), *request.id_columns]
        return table, table.drop(columns=match_names(names, columns), errors="ignore")
    X = table.rename(
        columns={
            match_name(name, columns): label
            for name, label in input_labels.items()
            if label not in table
        }
    )
    return table, X if genotypes is None else X[[x for x in input_labels.values() if x in X]]


def _list_predictors(
    model: pf.Predictor | BatchPredictor, flags: Flags
) -> tuple[list[pf.Predictor], str | None]:
    """Return the fitted models in `model`, and the name of the column that selects among them."""
    is_grouped = not isinstance(model, pf.Predictor) and model.groups is not None
    if flags.by and not is_grouped:
        raise ValueError(
            f"--by requires a model that was saved with groups; got {flags.model}. Remove --by."
        )
    if isinstance(model, pf.Predictor):
        return [model], None
    if flags.interval:
        raise ValueError(
            f"--interval requires a single model; got the batch {flags.model}. Remove --interval, "
            "or save the model of one response and group."
        )
    by = flags.by or model.by
    if is_grouped and by is None:
        raise ValueError(
            f"--by is required, since {flags.model} has groups but no name for their column. Pass "
            "the column of groups as --by."
        )
    predictors = [predictor for predictor in model._predictors if predictor is not None]
    if not predictors:
        raise ValueError(
            f"{flags.model} must contain a fitted model; got only failed models. Repeat the "
            "selection with --table models to list their status."
        )
    return predictors, None if by is None else str(by)


def _predict_columns(
    model: pf.Predictor | BatchPredictor, X: Any, keywords: dict[str, Any], table: Any, flags: Flags
) -> dict[str, Any]:
    """Return the output columns: `prediction` and its interval, or one column per response."""
    predictions = model.predict(X, **keywords)
    if not isinstance(model, pf.Predictor) and predictions.ndim == 2:
        return dict(zip(map(str, model.responses), predictions.T, strict=True))
    columns = {"prediction": predictions}
    if flags.interval:
        assert isinstance(model, pf.Predictor)
        weights = flags.options.weights
        if weights in table:
            weights = table[weights].to_numpy()
        bounds = model.predict_interval(X, flags.interval, flags.level, weights=weights, **keywords)
        columns |= {"lower": bounds[:, 0], "upper": bounds[:, 1]}
    return columns


def _get_input_labels(model: pf.Predictor, has_genotypes: bool) -> dict[str, Any]:
    """Map the text of each input label that the file must supply to the label itself."""
    matcher = model._matcher
    # With genotypes, the leading inputs are variants, and the file has only the non-variant inputs.
    start = len(matcher.labels) - len(matcher.additional_inputs) if has_genotypes else 0
    inputs = zip(matcher.labels[start:], matcher.is_used[start:], strict=True)
    return {str(label): label for label, is_used in inputs if is_used}


def _build_column_request(
    models: list[pf.Predictor], input_names: list[str], flags: Flags, matches_by_name: bool
) -> ColumnRequest:
    """Request text for factors with text levels and for ids, to preserve leading zeros."""
    text_factors, factor_inputs = set(), set()
    for model in models:
        encoder = model._encoder
        for variable in encoder.variables:
            if variable.factor and all(isinstance(level, str) for level in variable.factor.levels):
                text_factors.add(str(variable.name))
                # A variable can be an expression such as C(g), whose input g may have value labels.
                factor_inputs |= {str(encoder.input_names[j]) for j in variable.inputs.values()}
    text_inputs = [name for name in input_names if name in text_factors]
    input_keys = {name.casefold() for name in input_names}
    verbatim_columns = [name for name in flags.keep if name.casefold() not in input_keys]
    return ColumnRequest(
        header_names=[*input_names, *flags.keep],
        text=[*text_inputs, *verbatim_columns, *filter(None, [flags.by])],
        numeric=[name for name in input_names if name not in factor_inputs],
        verbatim=verbatim_columns,
        other_names=[flags.options.weights] if flags.options.weights else [],
        ignores_unnamed=matches_by_name,
        has_sample_ids=flags.has_genotypes or bool(flags.covariate_file),
        is_prediction=True,
    )


def _convert_to_array(column: Any) -> Any:
    """Return the Series `column` as an array, without converting integers to float64."""
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    return column.astype(object).to_numpy(na_value=np.nan)
