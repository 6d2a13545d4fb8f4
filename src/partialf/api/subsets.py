"""Exact best-subset selection."""

from typing import Any, Unpack

from partialf.api.progress import ProgressBar
from partialf.api.search_rules import check_rule_options, resolve_size_bounds
from partialf.errors import Option, ParameterError
from partialf.inputs.design import Design
from partialf.options import SubsetOptions, expand_signature, parse_options
from partialf.results.selected_data import SelectedData
from partialf.results.selection import Selection, SelectionMethod
from partialf.search.best_subset import select_best_subset


@expand_signature
def best_subset(X: Any, y: Any = None, **options: Unpack[SubsetOptions]) -> Selection:
    """Find the subset of terms that optimises a criterion, by exact branch and bound.

    The worst-case time is exponential in the number of candidates, which must not exceed 128. An
    interaction is selected only together with its main effects.

    Parameters
    ----------
    X, y
        An array or table and a response; a table and the label of its response; or a formula and
        its table. See `ols` and `screen` for the data options.

    Returns
    -------
    Selection
        The selected terms in order of position, and their fit.

    Other Parameters
    ----------------
    criterion : {"bic", "aic", "aicc", "ebic", "adj_r2", "cp"}
        The criterion to optimise. The default is "bic".
    each_size : bool
        If True, `Selection.sizes` lists the model with the smallest RSS for every size.
    min_terms, max_terms : int, optional
        Bounds on the number of terms, excluding covariates.
    correlation : AR, RandomIntercept or Kinship, optional
        Search by generalised least squares. The correlation is re-estimated from the selected
        terms, and the search is repeated, until those terms are stable.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 30))
    >>> y = X[:, [4, 9]] @ [1, 2] + rng.standard_normal(200)
    >>> pf.best_subset(X, y, criterion="ebic").selected
    [4, 9]
    """
    parsed_options = parse_options(best_subset, options)
    check_rule_options(parsed_options)
    criterion = parsed_options.criterion or "bic"
    if criterion == "cv":
        raise ParameterError(
            t"{Option('criterion', 'cv')} requires forward or backward; got best_subset. Use one "
            t"of those functions, or {Option('criterion', 'bic')}."
        )
    design = Design(X, y, parsed_options)
    design.check_row_count(2)
    min_terms, max_terms = resolve_size_bounds(parsed_options, len(design.problem.candidates))
    with design.enter_context(ProgressBar("best_subset", parsed_options.progress)):
        result = select_best_subset(
            design.search_problem, criterion, min_terms, max_terms, parsed_options.each_size
        )
        final_design = design.replace_problem(result.problem)
        selected_data = SelectedData.from_design(
            final_design, result.base_model, result.terms, result.path
        )
    text = f"the best {criterion} of all subsets"
    method = SelectionMethod("best_subset", text, result.criteria, criterion)
    return Selection(selected_data, method, result.path, result.subsets_by_size)
