"""Forward, backward and stepwise selection."""

from typing import Any, Unpack

from partialf.api.progress import ProgressBar
from partialf.api.search_inputs import build_split_spec, prepare_search
from partialf.api.search_rules import format_rule
from partialf.errors import Option, ParameterError
from partialf.inference.criteria import compute_r2
from partialf.inference.error_model import ErrorModel
from partialf.inputs.design import Design
from partialf.kernels.rules import P_VALUE
from partialf.options import Options, SearchOptions, expand_signature, parse_options
from partialf.results.resampling import build_error_table
from partialf.results.selected_data import SelectedData
from partialf.results.selection import Selection, SelectionMethod
from partialf.search.batch import SearchSpec
from partialf.search.rules import ResolvedRule
from partialf.search.selection import SelectionResult, select_model


@expand_signature
def stepwise(X: Any, y: Any = None, **options: Unpack[SearchOptions]) -> Selection:
    """Select terms by alternating backward elimination with the addition of the best candidate.

    Each move is evaluated by its partial F-test. With m candidates, the default rule adds a term at
    a calibrated p ≤ 0.05 / m and removes a term at p > 0.10 / m. If no term has an effect, the
    search selects no term with a probability of about 95%, even for skewed errors. Every other rule
    uses the uncalibrated test, which is the classical F-test unless `cov` or `clusters` is set. An
    interaction is added after its main effects, and is removed before its main effects.

    Parameters
    ----------
    X, y
        An array or table and a response; a table and the label of its response; or a formula and
        its table. See `ols` and `screen` for the data options.

    Returns
    -------
    Selection
        The selected terms, the steps of the search and the final fit.

    Other Parameters
    ----------------
    p_enter, p_remove : float, optional
        Thresholds on the p-value. If only one is set, `p_remove` is twice `p_enter`, at most 1.
    f_enter, f_remove : float, optional
        Thresholds on the F statistic. If only one is set, `f_enter` equals `f_remove`.
    criterion : {"aic", "aicc", "bic", "ebic", "adj_r2", "cp", "cv"}, optional
        Make the move that most improves this criterion, instead of using thresholds. "cv" requires
        `forward` or `backward`. "cv" repeats the search in each fold, and selects the model size
        with the smallest held-out error.
    cv : int, splitter or list of (train, test), optional
        The folds of ``criterion="cv"``. The default is 10 folds: of shuffled rows, of time blocks
        with a gap if the rows have a time index, or of entire groups under `clusters` or
        `RandomIntercept`. A splitter or a list is used unchanged.
    permutations : int, optional
        Set `p_enter` to the 5% quantile of the minimum p-value over this many permutations.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the permutations or the folds.
    n_candidates : int, optional
        The m of the default rule. If `X` was pre-screened, pass the original number of terms.
    calibrate : bool
        If False, the default thresholds apply to the uncalibrated p-value.
    min_terms, max_terms : int, optional
        Bounds on the number of terms, excluding covariates. The bounds take precedence over the
        rule.
    start : list, optional
        The terms of the initial model.
    interactions : bool
        If True, the products of the terms in the model and the squares of the numeric terms become
        candidates, named ``"a:b"`` and ``"a^2"``. These candidates are included in m.
    cov, lags, clusters : optional
        A robust covariance, as in `ols`. Every move is evaluated by its Wald test, and
        `Selection.fit` uses the same covariance. A term whose robust covariance is singular is not
        added, and is removed. These options exclude `permutations` and `criterion`, except that
        ``criterion="cv"`` accepts `clusters`: its folds are then entire clusters, and the classical
        test orders the terms. Except under HAC, the default rule considers only terms that are also
        significant in the classical test. Other thresholds test every candidate, at the cost of
        passes over `X`.
    absorb : label, list or data, optional
        Factors to adjust for as fixed effects in every model, as in `ols`.
    correlation : AR, RandomIntercept or Kinship, optional
        Search by generalised least squares. The correlation is re-estimated from the selected
        terms, and the search is repeated, until those terms are stable.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 5000))
    >>> y = 2 * X[:, 42] - X[:, 7] + rng.standard_normal(200)
    >>> pf.stepwise(X, y).selected
    [42, 7]
    """
    return _select_terms("stepwise", X, y, parse_options(stepwise, options))


@expand_signature
def forward(X: Any, y: Any = None, **options: Unpack[SearchOptions]) -> Selection:
    """Select terms by adding the best candidate as long as it satisfies the rule.

    Parameters
    ----------
    X, y
        The data. See `stepwise` for the accepted forms and all options.

    Returns
    -------
    Selection
        The selected terms in order of entry, the steps of the search and the final fit.

    Examples
    --------
    Select exactly three terms:

    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 50))
    >>> y = X[:, :3] @ [1, 3, 2] + rng.standard_normal(100)
    >>> pf.forward(X, y, p_enter=1, max_terms=3).selected
    [1, 2, 0]
    """
    return _select_terms("forward", X, y, parse_options(forward, options))


@expand_signature
def backward(X: Any, y: Any = None, **options: Unpack[SearchOptions]) -> Selection:
    """Select terms by removing the least significant one as long as it satisfies the rule.

    The initial model has all terms, and must leave a residual degree of freedom. Aliased terms are
    removed first, in reverse order of position.

    Parameters
    ----------
    X, y
        The data. See `stepwise` for the accepted forms and all options.

    Returns
    -------
    Selection
        The remaining terms in order of position, the steps of the search and the final fit.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 20))
    >>> y = X[:, :3] @ [1, 3, 2] + rng.standard_normal(100)
    >>> pf.backward(X, y).selected
    [0, 1, 2]
    """
    return _select_terms("backward", X, y, parse_options(backward, options))


def _select_terms(direction: str, X: Any, y: Any, options: Options) -> Selection:
    check_cv_options(direction, options)
    design, spec = prepare_search(direction, X, y, options, uses_splits=options.criterion == "cv")
    return run_selection(design, spec, ProgressBar(direction, options.progress))[0]


def check_cv_options(direction: str, options: Options) -> None:
    """Raise if the options `criterion` and `cv` conflict with each other or with `direction`."""
    uses_cv = options.criterion == "cv"
    if uses_cv and direction == "stepwise":
        raise ParameterError(
            t"{Option('criterion', 'cv')} requires one model of each size, which stepwise does not "
            t"produce. Use forward or backward."
        )
    if options.cv is not None and not uses_cv:
        raise ParameterError(
            t"{Option('cv')} requires {Option('criterion', 'cv')}; got "
            t"{Option('criterion', options.criterion)}. Remove {Option('cv')}, or use resample."
        )


def run_selection(
    design: Design, spec: SearchSpec, progress: ProgressBar | None = None
) -> tuple[Selection, float]:
    """Run the search `spec` on `design`. Return the selection, and the R² of its final model."""
    with design.enter_context(progress):
        split_spec = build_split_spec(design) if design.options.criterion == "cv" else None
        result = select_model(design.search_problem, spec, split_spec)
        search = result.search
        terms = search.selected.tolist()
        if spec.direction == "backward":
            terms.sort()
        final_design = design.replace_problem(result.problem, search.pairs)
        data = SelectedData.from_design(final_design, search.model, terms, search.path)
        has_constant = search.absorbed_rank or search.model.has_constant
        tss = data.tss_about_mean if has_constant else data.tss_about_zero
        selection = Selection(data, _describe_method(spec.direction, result), search.path)
        return selection, float(compute_r2(search.model.rss, tss))


def _describe_method(direction: str, result: SelectionResult) -> SelectionMethod:
    rule = result.search.rule
    if result.errors:
        text = f"the model size with the smallest held-out error over {result.fold_description}"
        return SelectionMethod(
            direction, text, rule.criteria, cv_errors=build_error_table(result.errors)
        )
    error_model = result.problem.error_model
    return describe_rule(direction, rule, error_model, error_model.has_detected_unequal_variances)


def describe_rule(
    direction: str, rule: ResolvedRule, error_model: ErrorModel, has_unequal_variances: bool
) -> SelectionMethod:
    """Return the description of a search `direction` whose model size `rule` determined."""
    text = format_rule(rule, direction, error_model, has_unequal_variances)
    if rule.kind != P_VALUE:
        return SelectionMethod(direction, text, rule.criteria, rule.spec.criterion)
    thresholds = rule.entry_threshold, rule.removal_threshold
    return SelectionMethod(
        direction, text, rule.criteria, None, *thresholds, rule.spec.is_calibrated
    )
