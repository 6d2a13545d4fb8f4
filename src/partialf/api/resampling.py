"""A search repeated on row splits, for selection frequencies, p-values and model averaging."""

from statistics import fmean
from typing import Any, Unpack

from partialf.api.progress import ProgressBar
from partialf.api.search_inputs import build_split_spec, prepare_search, resolve_direction
from partialf.api.search_rules import format_rule
from partialf.options import SearchOptions, expand_signature, parse_options
from partialf.results.resampling import Resampling, build_resampling
from partialf.search.resampling import EnsembleSize, ResamplingResult, resample_searches


@expand_signature
def resample(
    X: Any,
    y: Any = None,
    splits: int = 100,
    direction: str = "both",
    **options: Unpack[SearchOptions],
) -> Resampling:
    """Run a search on each of many random splits of the rows.

    Each search uses half of the rows, and its selected terms are tested in one model on the other
    half. The aggregated p-values control the family-wise error rate under any search rule, provided
    that the searches usually select all true terms, or that the null terms are uncorrelated with
    the true terms.

    If the rows have a time index, the held-out rows are consecutive periods, separated from the
    training rows by a gap. Under `clusters` or `RandomIntercept`, each set consists of entire
    groups. With `cov` or `clusters`, the held-out tests use that covariance.

    With ``criterion="cv"`` the result is optimised for prediction and has no p-values. All searches
    are truncated at the size that minimises the out-of-bag error of their averaged model.

    Parameters
    ----------
    X, y
        The data. See `stepwise`, whose options apply to every search.
    splits : int
        The number of random splits.
    direction : {"both", "forward", "backward"}
        The search to run. "both" is `stepwise`, or `forward` with ``criterion="cv"``.

    Returns
    -------
    Resampling
        The selection frequency and p-value of each term, and the averaged model.

    Other Parameters
    ----------------
    cv : int, splitter or list of (train, test), optional
        The splits to use instead of random splits. A splitter or a list is used unchanged.
    rng : int or numpy.random.Generator, optional
        The seed or generator. The result is independent of the number of threads.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 1000))
    >>> y = 2 * X[:, 42] - X[:, 7] + rng.standard_normal(200)
    >>> table = pf.resample(X, y, rng=0).table
    >>> table[table["pvalue"] <= 0.05]["term"].tolist()
    [7, 42]
    """
    parsed_options = parse_options(resample, options)
    search_name = resolve_direction(direction, parsed_options)
    design, spec = prepare_search(search_name, X, y, parsed_options, uses_splits=True)
    with design.enter_context(ProgressBar("resample", parsed_options.progress)):
        result = resample_searches(design.search_problem, spec, build_split_spec(design), splits)
        final_design = design.replace_problem(result.problem, result.pairs)
    return build_resampling(final_design, result, _format_summary(search_name, result))


def _format_summary(search_name: str, result: ResamplingResult) -> str:
    evaluation = result.evaluation
    if isinstance(evaluation, EnsembleSize):
        rule = (
            f"stop at {evaluation.size} terms, which minimises the averaged model's held-out error"
        )
        if evaluation.samples_candidates:
            rule += "; each search used a random sample of the candidate terms"
    else:
        error_model = result.problem.error_model
        has_unequal_variances = error_model.has_detected_unequal_variances
        rules = [
            format_rule(tests.rule, search_name, error_model, has_unequal_variances)
            for tests in evaluation
        ]
        rule = rules[0] if len(set(rules)) == 1 else f"{rules[0]} in the first split"
    candidate_count = len(result.problem.data.candidates) + len(result.pairs)
    test_size = fmean(split.test.row_set.n_obs for split in result.splits)
    return (
        f"{len(result.splits):,} {search_name} searches among {candidate_count:,} terms, each "
        f"evaluated on {test_size:,.0f} held-out rows\n"
        f"Splits: {result.splits[0].scheme.description}\nRule: {rule}"
    )
