"""`screen`: one F-test for each of many candidates."""

from collections.abc import Hashable, Sequence
from typing import Any, Unpack

import numpy as np

from partialf.api.contrasts import Contrast, resolve_contrast
from partialf.api.devices import enter_device
from partialf.api.progress import ProgressBar
from partialf.api.screening_inputs import (
    annotate_terms,
    build_tested_problem,
    check_permutation_options,
    resolve_settings,
)
from partialf.arrays import Ints
from partialf.errors import Option, ParameterError
from partialf.inference.class_variances import CLASS_VARIANCES_NOTE
from partialf.inference.correlation import stack_correlations
from partialf.inference.variance import UNEQUAL_VARIANCES_NOTE
from partialf.inputs.design import Design
from partialf.options import ScreenOptions, expand_signature, parse_options
from partialf.results.screening import Effects, Screening
from partialf.screening.results import ScreenResult
from partialf.screening.screen import convert_to_slice, screen_classes, screen_responses

MAX_TESTS = 10**8
"""Maximum test count of `screen`. The statistics and p-values then occupy about 4 GB."""

# `moderated` defaults to True if there are at least `_MIN_MODERATED_COLUMNS` candidates and a class
# has fewer than `_SMALL_CLASS_SIZE` rows.
_MIN_MODERATED_COLUMNS = 100
_SMALL_CLASS_SIZE = 10


@expand_signature
def screen(
    X: Any, y: Any = None, *, contrast: Any = None, **options: Unpack[ScreenOptions]
) -> Screening:
    """Test each term separately, given the covariates, in one pass over X.

    For each term F = (ΔRSS / df_num) / (RSS / df_resid), where ΔRSS is the decrease in RSS from
    adding the term to the covariates and, for an interaction, to its parent terms. `pvalue` assumes
    independent normal errors of equal variance. `calibrated_pvalue`, by which tests are ranked and
    corrected, is also valid for skewed errors, for variances that depend on the covariates or the
    class, and for serial correlation in a time series. `ols` describes the data options that are
    not listed here.

    Parameters
    ----------
    X, y
        As for `ols`. `X` may also be sparse, Dask or `Genotypes`, and `y` 2-D or a list of labels.
        If `y` is text or categorical, each column is tested for a difference among its classes.
    contrast : tuple, str, mapping or array, optional
        With classes, test one linear combination of their means instead of all differences, as
        limma's ``contrasts.fit`` does. ``("b", "a")``, ``"b - a"`` and ``{"b": 1, "a": -1}`` are
        equivalent. An array has one weight per class, in the order of the levels. The weights must
        sum to 0, and all classes contribute to the residual variance.

    Other Parameters
    ----------------
    covariates : list, array or table, optional
        Terms that are in every model: a list of their names, additional data, or a list of both.
    interact : label or data, optional
        An exposure E, numeric or a factor. Each test is then of x × E, given x, E and the
        covariates.
    absorb : label, list or data, optional
        Factors that are in every model as fixed effects.
    time : label or array, optional
        The date, period or integer time of each row, in any row order. The column is not tested.
        The default is a date index, or a date column in `exclude`. For one series, calibration and
        permutations then filter out serial correlation.
    cov : {"HC0", "HC1", "HC2", "HC3", "HAC"}, optional
        Each test equals the test in `ols` with this covariance, on the term and the covariates.
        "HAC" replaces the filter of `time`.
    lags : int, optional
        The maximum lag of ``cov="HAC"``, with the default of `ols`.
    clusters : label, array or list of two, optional
        The cluster of each row, for the cluster-robust tests of `ols`. A list of two labels or
        arrays selects two-way clustering.
    correlation : AR, RandomIntercept or Kinship, optional
        As for `ols`, but estimated under the covariates only, separately for each response.
    moderated : bool, optional
        With many responses or with classes, shrink the variances by empirical Bayes. `f` and
        `pvalue` then equal limma's moderated statistics. The default is True for a class response
        with at least 100 columns and a class of fewer than 10 rows, unless `cov` or `clusters` is
        set.
    missing : {"raise", "drop", "level", "mean", "pairwise"}
        With ``"pairwise"``, each test uses the rows that are complete for its term and response.
    calibrate : bool
        With False, no test is calibrated, and ranks and corrections use the classical p-values.
    permutations : int, optional
        The number of permutations of the residuals for `Screening.fwer_pvalue`.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the permutations.

    Returns
    -------
    Screening
        The test of each term against each response.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 5000))
    >>> y = X[:, 42] + rng.standard_normal(200)
    >>> pf.screen(X, y).top(1)["term"]
    array([42])
    """
    parsed_options = parse_options(screen, options)
    design = Design(X, y, parsed_options, screening=True, classes=True)
    _check_options(design)
    resolved_contrast = None if contrast is None else resolve_contrast(design, contrast)
    problem, terms = build_tested_problem(design)
    responses = design.responses
    is_moderated = _should_moderate(design)
    settings = resolve_settings(design, len(terms) * (len(problem.y) if is_moderated else 1))
    settings = settings._replace(is_moderated=is_moderated)
    has_many_products = len(problem.y) > 1 or bool(parsed_options.permutations)
    with (
        design.enter_context(ProgressBar("screen", parsed_options.progress)),
        enter_device(design, has_many_products),
    ):
        if responses.classes:
            weights = resolved_contrast.weights if resolved_contrast else None
            result = screen_classes(problem, settings, weights)
        else:
            result = screen_responses(
                problem,
                settings,
                responses.has_response_axis,
                parsed_options.permutations,
                parsed_options.rng,
            )
        annotations = annotate_terms(design, terms)
    correlation = None
    if result.correlations:
        estimates = list(result.correlations)
        correlation = stack_correlations(estimates) if responses.has_response_axis else estimates[0]
    return Screening(
        result.tests,
        _get_term_labels(design, terms),
        responses.names if responses.has_response_axis else None,
        parsed_options.threads,
        settings.calibration_threshold,
        result.null_minima,
        design.error_model.is_serial and design.error_model.is_calibrated,
        design.excluded_rows_note,
        _describe_method(design, result, is_moderated, resolved_contrast),
        annotations,
        _label_effects(design, terms, result, resolved_contrast),
        correlation,
    )


def _should_moderate(design: Design) -> bool:
    """Return the option `moderated`, or its default if it is None.

    The default is True for a class response with at least `_MIN_MODERATED_COLUMNS` candidates, a
    class of fewer than `_SMALL_CLASS_SIZE` rows, and no sandwich estimator.
    """
    problem = design.problem
    if design.options.moderated is not None:
        return bool(design.options.moderated)
    if not design.responses.classes or design.error_model.sandwich:
        return False
    class_sizes = np.bincount(problem.y[0].astype(np.int64), problem.row_set.counts)
    has_small_class = class_sizes[class_sizes > 0].min() < _SMALL_CLASS_SIZE
    return bool(has_small_class and len(problem.candidates) >= _MIN_MODERATED_COLUMNS)


def _get_term_labels(design: Design, terms: Ints) -> Sequence[Hashable]:
    labels, index = design.labels, convert_to_slice(terms)
    return labels[index] if isinstance(index, slice) else [labels[term] for term in terms.tolist()]


def _label_effects(
    design: Design, terms: Ints, result: ScreenResult, contrast: Contrast | None
) -> Effects | None:
    if result.coefficients is None:
        return None
    is_robust = design.error_model.sandwich is not None
    if contrast:
        return Effects(result.coefficients, [contrast.label], None, is_robust)
    if classes := design.responses.classes:
        levels = [classes.levels[code] for code in result.classes]
        return Effects(result.coefficients, levels, None, is_robust)
    column_terms = np.arange(len(terms)).repeat(design.problem.terms.widths[terms])
    column_names = design.encoder.get_column_names(terms)
    return Effects(result.coefficients, column_names, column_terms, is_robust)


def _describe_method(
    design: Design, result: ScreenResult, is_moderated: bool, contrast: Contrast | None
) -> str:
    """Return the lines of a printed result that describe the test method."""
    options, error_model, classes = design.options, design.error_model, design.responses.classes
    lines = []
    if options.interact is not None:
        lines.append(
            f"Each test is of the term's interaction with {design.labels[design.exposure_term]}."
        )
    if error_model.sandwich:
        lines.append(f"Standard errors and tests: {error_model.sandwich.format_description()}.")
    if contrast:
        lines.append(f"Each test and coef is of the contrast {contrast.label}.")
    elif classes and len(classes.levels) == 2 and design.problem.row_set.is_centred:
        lines.append(f"Each coef is the difference {classes.levels[1]} minus {classes.levels[0]}.")
    if options.moderated:
        lines.append("The variances are moderated.")
    elif is_moderated:
        lines.append(
            f"The variances are moderated, since a class has fewer than {_SMALL_CLASS_SIZE} rows."
        )
    if result.has_unequal_class_variances:
        lines.append(CLASS_VARIANCES_NOTE)
    if error_model.is_serial and error_model.is_calibrated:
        lines.append("The calibrated p is adjusted for serial correlation in the time series.")
    if error_model.has_detected_unequal_variances:
        lines.append(UNEQUAL_VARIANCES_NOTE)
    return "\n".join(lines)


def _check_options(design: Design) -> None:
    problem, options, classes = design.problem, design.options, design.responses.classes
    if problem.terms.count * len(problem.y) > MAX_TESTS:
        raise ValueError(
            f"The limit of screen is {MAX_TESTS:,} tests; got {problem.terms.count:,} terms and "
            f"{len(problem.y):,} responses. Use screen_hits, which stores only significant pairs."
        )
    robust_options = [name for name in ("cov", "clusters") if getattr(options, name) is not None]
    if options.permutations is not None:
        check_permutation_options(design, options.permutations, 1, len(problem.y))
        if classes:
            raise ParameterError(
                t"{Option('permutations')} requires a numeric response; got class labels. Remove "
                t"{Option('permutations')}, and use adjusted_pvalue."
            )
        conflicts = list(robust_options)
        if options.moderated:
            conflicts.append("moderated")
        if options.interact is not None:
            conflicts.append("interact")
        if conflicts:
            raise ParameterError(
                t"{Option('permutations')} assumes exchangeable errors, and cannot be combined "
                t"with {Option(conflicts[0])}. Remove {Option('permutations')}, and use the "
                t"calibrated adjusted_pvalue."
            )
    if options.moderated and robust_options:
        raise ParameterError(
            t"{Option('moderated', True)} cannot be combined with {Option(robust_options[0])}. "
            t"Remove one of the two options."
        )
    if options.moderated and not classes and len(problem.y) == 1:
        raise ParameterError(
            t"{Option('moderated', True)} requires several responses or class labels; got one "
            t"numeric response. Remove {Option('moderated')}."
        )
    if classes:
        _check_class_options(design)


def _check_class_options(design: Design) -> None:
    problem = design.problem
    for name in ("correlation", "interact"):
        if getattr(design.options, name) is not None:
            raise ParameterError(
                t"{Option(name)} requires a numeric response; got class labels. Pass the classes "
                t"as X, and the columns as y."
            )
    if not np.ptp(problem.y):
        raise ValueError(
            f"{design.describe_response(0)} is constant: it must have at least 2 classes; got 1 "
            f"class in the {problem.row_set.size:,} included rows. Add rows of another class, "
            "and check that missing values or zero weights do not exclude them."
        )
    unsupported_terms = problem.candidates[~problem.terms.is_simple[problem.candidates]]
    if len(unsupported_terms):
        raise ParameterError(
            t"With class labels as the response, each term must be one numeric column; got "
            t"{design.labels[unsupported_terms[0]]!r}. Add that term to {Option('exclude')} or "
            t"{Option('covariates')}."
        )
