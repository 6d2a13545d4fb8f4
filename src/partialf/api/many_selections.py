"""Many independent selections in one call: one per response, group of rows, or both."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, Unpack

import numpy as np

from partialf.api.batch_runner import BatchRunner
from partialf.api.screening_inputs import resolve_windows
from partialf.api.search_inputs import check_search_options, resolve_direction
from partialf.api.selection import check_cv_options
from partialf.errors import Option, ParameterError
from partialf.inputs.batch import BatchInputs
from partialf.options import Options, SearchOptions, expand_signature, parse_options
from partialf.results.batch_predictor import BatchKeys
from partialf.results.selection_batch import SelectionBatch
from partialf.results.table import Table

# Maximum element count of an input array that is copied. The copy takes a few milliseconds.
_MAX_COPIED_ELEMENTS = 2**21


@expand_signature
def select_many(
    X: Any,
    y: Any = None,
    by: Any = None,
    windows: Any = None,
    direction: str = "both",
    **options: Unpack[SearchOptions],
) -> SelectionBatch:
    """Run one search per response, per group of rows, or per response within each group.

    Each result equals the result of `stepwise`, `forward` or `backward` on the same response, rows
    and candidates. In particular, the complete rows, imputed means, factor levels and default
    thresholds are determined separately for each model. A model that cannot be fitted has an error
    status, and the batch continues.

    Parameters
    ----------
    X, y
        The data, as for `stepwise`, whose options apply to every search. `y` may have one column
        per response, or be a list of column labels.
    by : column label or array, optional
        The group of each row, in any row order. A column that is named here is not a candidate.
    windows : array of shape (responses, 2) or table, optional
        The candidates of each response, as in `screen_hits`: a range [start, stop) of the columns
        of `X`, or for `Genotypes` a table of `response`, `chrom`, `start` and `stop` in base pairs.
        Covariates are in every model.
    direction : {"both", "forward", "backward"}
        The search to run. "both" is `stepwise`, or `forward` with ``criterion="cv"``.

    Returns
    -------
    SelectionBatch
        The table of models, and the `Selection` of each. The result reads the selected columns from
        `X` on demand, so do not overwrite a large array `X` while the result is in use.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 500))
    >>> Y = X[:, [42, 7, 300]] + rng.standard_normal((200, 3))
    >>> batch = pf.select_many(X, Y)
    >>> [batch[response].selected for response in batch.keys()]
    [[42], [7], [300]]
    """
    parsed_options = parse_options(select_many, options)
    search_name = resolve_direction(direction, parsed_options)
    check_cv_options(search_name, parsed_options)
    check_search_options(search_name, parsed_options, parsed_options.criterion == "cv")
    _check_batch_options(X, by, windows, parsed_options)
    if isinstance(parsed_options.cv, Iterator):
        parsed_options.cv = list(parsed_options.cv)
    parsed_options.data = _detach_data(parsed_options.data)
    parsed_options.covariates = _detach_data(parsed_options.covariates)
    inputs = BatchInputs(_detach_data(X), _detach_data(y), parsed_options, by)
    if windows is not None:
        design = inputs.build_window_design()
        inputs.set_windows(resolve_windows(design, design.problem, windows))
    runner = BatchRunner(inputs, search_name)
    runner.run_searches()
    keys = BatchKeys(
        inputs.response_labels,
        inputs.group_labels,
        inputs.has_response_axis,
        inputs.arguments.by_label,
    )
    table = Table(keys.build_columns() | runner.build_columns())
    return SelectionBatch(table, keys, runner.sources.tolist(), search_name)


def _check_batch_options(X: Any, by: Any, windows: Any, options: Options) -> None:
    if windows is not None and isinstance(X, str):
        raise ParameterError(
            t"{Option('windows')} must be None when X is a formula, which defines the candidates; "
            t"got {type(windows).__name__}. Pass the table as X, and the response labels as y."
        )
    cv = options.cv
    if by is not None and not (cv is None or isinstance(cv, Integral) or hasattr(cv, "split")):
        raise ParameterError(
            t"With {Option('by')}, {Option('cv')} must be a fold count or a splitter, since each "
            t"group has different rows; got {type(cv).__name__}. Pass a fold count."
        )


def _detach_data(data: Any) -> Any:
    """Return a copy of `data` if it is a pandas object or a small array, otherwise `data`."""
    if hasattr(data, "iloc"):
        return data.copy(deep=False)  # pandas copies the values on write.
    if isinstance(data, np.ndarray) and data.size <= _MAX_COPIED_ELEMENTS:
        return data.copy(order="K")
    return data
