"""Screens of very many pairs, which return only the significant pairs."""

from math import comb, log
from typing import Any, Unpack

import numpy as np

from partialf.api.devices import enter_device
from partialf.api.progress import ProgressBar
from partialf.api.screening_inputs import (
    ALLELE_COUNT_COLUMNS,
    annotate_terms,
    build_tested_problem,
    check_main_effects,
    check_permutation_options,
    resolve_settings,
    resolve_windows,
)
from partialf.arrays import Ints
from partialf.errors import Option, ParameterError
from partialf.inference import distribution
from partialf.inference.multiplicity import (
    adjust_pvalues,
    compute_calibrated_log_pvalue,
    rank_calibrated_tests,
)
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.inference.variance import UNEQUAL_VARIANCES_NOTE
from partialf.inputs.design import Design
from partialf.inputs.labels import convert_labels_to_array
from partialf.linalg.problem import Problem
from partialf.options import HitOptions, PairOptions, WindowOptions, expand_signature, parse_options
from partialf.results.table import Table
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.collectors import MAX_HITS, HitCollector
from partialf.screening.filters.base import count_window_terms
from partialf.screening.hits import find_hits
from partialf.screening.pairs import find_filterable_terms, find_pair_hits
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.windows import screen_each_window

MAX_PAIRS = 2 * 10**9
"""Maximum pair count: about 63,000 columns, or a few minutes on 2,000 rows and two cores."""

MAX_UNFILTERED_PAIRS = 10**7


@expand_signature
def screen_hits(
    X: Any,
    Y: Any = None,
    max_pvalue: float = 1e-5,
    *,
    windows: Any = None,
    exclude_windows: Any = None,
    **options: Unpack[HitOptions],
) -> Table:
    """Test every term against every response, and return the pairs with p ≤ `max_pvalue`.

    The tests and options are the same as in `screen`, but the matrix of all pairs is never stored.
    With `cov`, `lags`, `clusters` or `absorb`, each test equals the test in `ols` with the same
    options. With `time` or a date index, the calibrated p-values account for serial correlation.

    Parameters
    ----------
    X, Y
        As for `screen`.
    max_pvalue : float
        The largest classical p-value to report.
    windows : array or DataFrame of shape (responses, 2), optional
        For each response, the range [start, stop) of the columns of X to test. Other pairs are
        neither tested nor counted. A DataFrame is aligned by its index. For `Genotypes`, it may be
        a table of `response`, `chrom`, `start` and `stop`, with inclusive base-pair ranges.
    exclude_windows : array or DataFrame, optional
        For each response, the range of columns that is neither tested nor counted, as in a scan
        for trans effects. It has the same forms as `windows`.

    Returns
    -------
    Table
        The columns `term`, `response`, `f`, `df_num`, `df_resid`, `pvalue`, `log10_pvalue`, `coef`,
        `stderr`, `fdr`, `calibrated_pvalue` and `log10_calibrated_pvalue`, sorted by the calibrated
        p-value. `fdr` is an upper bound on the Benjamini–Hochberg adjustment of the calibrated
        p-values over all tests.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X, Y = rng.standard_normal((200, 2000)), rng.standard_normal((200, 50))
    >>> Y[:, 7] += X[:, 42]
    >>> hits = pf.screen_hits(X, Y, max_pvalue=1e-8)
    >>> hits["term"], hits["response"]
    (array([42]), array([7]))
    """
    design = Design(X, Y, parse_options(screen_hits, options), screening=True)
    problem, terms = build_tested_problem(design)
    ranges = _resolve_tested_ranges(design, problem, windows, exclude_windows)
    test_counts = np.full(len(problem.y), len(terms))
    if ranges is not None:
        test_counts = count_window_terms(problem.candidates, ranges)
    _check_max_pvalue(max_pvalue, int(test_counts.sum()))
    settings = resolve_settings(design, int(test_counts.min()))
    with (
        design.enter_context(ProgressBar("screen_hits", design.options.progress)),
        enter_device(design),
    ):
        hits, columns = _tabulate_hits(
            find_hits(problem, settings, log(max_pvalue), ranges), settings, max_pvalue
        )
        hit_terms = terms[problem.candidates.searchsorted(hits.term)]
        annotations = annotate_terms(design, hit_terms, hits.response)
    labels = {
        "term": convert_labels_to_array(design.labels)[hit_terms],
        "response": convert_labels_to_array(design.responses.labels)[hits.response],
    }
    return Table(labels | annotations | columns, _format_note(design))


@expand_signature
def screen_pairs(
    X: Any, y: Any = None, max_pvalue: float | None = None, **options: Unpack[PairOptions]
) -> Table:
    """Test the product of every two terms, given both terms and the covariates; return the hits.

    The screen also detects an interaction between terms that have no marginal effect. The options
    are the same as in `screen`, including `absorb`, `cov`, `lags`, `clusters` and `time`.

    Parameters
    ----------
    X, y
        As for `screen`, with one numeric response.
    max_pvalue : float, optional
        The largest classical p-value to report. The default is 1 / (number of pairs).

    Returns
    -------
    Table
        The columns `term` and `other`, then the test columns of `screen_hits`, sorted by the
        calibrated p-value.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((300, 200))
    >>> pairs = pf.screen_pairs(X, X[:, 7] * X[:, 42] + rng.standard_normal(300))
    >>> pairs[pairs["fdr"] < 0.05][["term", "other"]]
      term    other
    ------  -------
         7       42
    """
    design = Design(X, y, parse_options(screen_pairs, options), screening=True)
    design.check_row_count(4)
    check_main_effects(design, "screen_pairs")
    design.check_sex_adjustment()
    problem, term_count = design.problem, len(design.problem.candidates)
    if len(problem.y) > 1:
        raise ValueError(
            f"screen_pairs takes one response; got {len(problem.y):,} in y. Call screen_pairs once "
            "per response."
        )
    pair_count = comb(term_count, 2)
    settings = resolve_settings(design, pair_count)
    if max_pvalue is None:
        max_pvalue = 1 / max(pair_count, 1)
    _check_pair_count(term_count, len(find_filterable_terms(problem, settings)))
    _check_max_pvalue(max_pvalue, pair_count)
    with (
        design.enter_context(ProgressBar("screen_pairs", design.options.progress)),
        enter_device(design),
    ):
        hits, columns = _tabulate_hits(
            find_pair_hits(problem, settings, log(max_pvalue)), settings, max_pvalue
        )
    names = convert_labels_to_array(design.labels)
    labels = {"term": names[hits.term], "other": names[hits.response]}
    return Table(labels | columns, _format_note(design))


@expand_signature
def screen_windows(
    X: Any,
    Y: Any,
    windows: Any,
    permutations: int = 1000,
    rng: Any = None,
    **options: Unpack[WindowOptions],
) -> Table:
    """Find the most significant term in each response's window, and test the entire window.

    This is the cis scan of FastQTL and tensorQTL. The options are the same as in `screen`,
    including `absorb` and `time`. There is no robust covariance, but `window_pvalue` accounts for
    weights, unequal variances and, in a time series, serial correlation.

    Parameters
    ----------
    X, Y
        As for `screen`.
    windows : array or DataFrame of shape (responses, 2)
        For each response, the range [start, stop) of the columns of X to test. A DataFrame is
        aligned by its index. For `Genotypes`, it may be a table of `response`, `chrom`, `start`
        and `stop`, with inclusive base-pair ranges.
    permutations : int
        The number of permutations of the residuals, to whose minima a beta distribution is fitted.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the permutations.

    Returns
    -------
    Table
        A row for each response: `response`, `n_tests`, `n_obs`, the most significant `term` with
        its test, `window_pvalue`, and its Benjamini–Hochberg adjustment over the responses as
        `fdr`. A response without any test has None and NaN.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X, Y = rng.standard_normal((200, 300)), rng.standard_normal((200, 3))
    >>> Y[:, 1] += X[:, 150]
    >>> leads = pf.screen_windows(X, Y, [[0, 100], [100, 200], [200, 300]], rng=0)
    >>> leads[leads["fdr"] < 0.05][["response", "n_tests", "term"]]
      response    n_tests    term
    ----------  ---------  ------
             1        100     150
    """
    design = Design(X, Y, parse_options(screen_windows, options), screening=True)
    check_permutation_options(design, permutations, 19)
    check_main_effects(design, "screen_windows")
    problem = build_tested_problem(design)[0]
    ranges = resolve_windows(design, problem, windows)
    seed = int(np.random.default_rng(rng).integers(2**63))
    with (
        design.enter_context(ProgressBar("screen_windows", design.options.progress)),
        enter_device(design),
    ):
        results = screen_each_window(
            problem,
            design.error_model,
            ranges,
            permutations,
            seed,
            design.options.missing == "mean",
        )
        annotations = annotate_terms(design, results.lead_terms.clip(0), np.arange(len(problem.y)))
        test_columns = _build_test_columns(results.lead_tests)
    columns = {
        "response": convert_labels_to_array(design.responses.labels),
        "n_tests": results.test_counts,
        "n_obs": results.lead_tests.n_obs,
    }
    term_columns = {
        "term": convert_labels_to_array(design.labels)[results.lead_terms],
        **annotations,
    }
    is_tested = results.lead_terms >= 0
    for name, values in term_columns.items():
        placeholder: Any = np.nan if name in ALLELE_COUNT_COLUMNS else None
        columns[name] = values if is_tested.all() else np.where(is_tested, values, placeholder)
    # The p-value of a window is bounded below by the p-value of its lead term.
    pvalues = np.maximum(results.pvalues, test_columns["calibrated_pvalue"])
    columns |= test_columns | {"window_pvalue": pvalues, "fdr": adjust_pvalues(pvalues, "fdr_bh")}
    return Table(columns, _format_note(design))


def _resolve_tested_ranges(
    design: Design, problem: Problem, windows: Any, exclude_windows: Any
) -> Ints | None:
    """Return the ascending bounds of each response's ranges of tested terms, or None for all."""
    ranges = None if windows is None else resolve_windows(design, problem, windows)
    if exclude_windows is None:
        return ranges
    if ranges is None:
        ranges = np.tile([0, problem.terms.count], (len(problem.y), 1))
    starts, stops = np.hsplit(ranges, 2)
    excluded_ranges = resolve_windows(design, problem, exclude_windows, "exclude_windows")
    return np.hstack((starts, excluded_ranges.clip(starts, stops), stops))


def _check_max_pvalue(max_pvalue: float, test_count: int) -> None:
    if not 0 < max_pvalue <= 1:
        raise ParameterError(
            t"{Option('max_pvalue')} must be above 0 and at most 1; got {max_pvalue!r}. Pass a "
            t"probability, such as 0.001."
        )
    if max_pvalue * test_count > MAX_HITS:
        raise ParameterError(
            t"With {Option('max_pvalue', max_pvalue)}, {test_count:,} null tests would exceed the "
            t"limit of {MAX_HITS:,} hits. Lower {Option('max_pvalue')} to less than "
            t"{MAX_HITS / test_count:.3g}."
        )


def _check_pair_count(term_count: int, filterable_count: int) -> None:
    pair_count = comb(term_count, 2)
    if pair_count > MAX_PAIRS:
        raise ParameterError(
            t"The limit of screen_pairs is {MAX_PAIRS:,} pairs; got {pair_count:,} from "
            t"{term_count:,} terms. Remove near-duplicate or rare columns, or test one exposure "
            t"with screen and {Option('interact')}."
        )
    unfiltered_count = pair_count - comb(filterable_count, 2)
    if unfiltered_count > MAX_UNFILTERED_PAIRS:
        raise ParameterError(
            t"The limit is {MAX_UNFILTERED_PAIRS:,} pairs that cannot be filtered; got "
            t"{unfiltered_count:,}. No filter applies to factors, to more than "
            t"{get_block_sizes().max_fused_vectors} covariate columns and absorbed levels, or with "
            t"{Option('correlation')}, {Option('cov')}, {Option('clusters')} or "
            t"{Option('missing', 'pairwise')}. Use fewer terms, or remove those options."
        )


def _format_note(design: Design) -> str:
    """Return the footnote of a table. The screen of `design` must have finished."""
    lines = [design.excluded_rows_note]
    if design.error_model.has_detected_unequal_variances:
        lines.append(UNEQUAL_VARIANCES_NOTE)
    return "\n".join(filter(None, lines))


def _build_test_columns(tests: TestBatch, max_pvalue: float = 1.0) -> dict[str, Any]:
    """Return the table columns of `tests`. Rounding cannot raise `pvalue` above `max_pvalue`."""
    f = tests.f
    log_pvalues = distribution.compute_log_pvalue(f, tests.df_num, tests.df_resid)
    pvalues = np.minimum(np.exp(log_pvalues), max_pvalue)
    calibrated_log_pvalues = compute_calibrated_log_pvalue(tests, log_pvalues)
    is_unchanged = calibrated_log_pvalues == log_pvalues
    return {
        "f": f,
        "df_num": tests.df_num,
        "df_resid": tests.df_resid,
        "pvalue": pvalues,
        "log10_pvalue": log_pvalues / distribution.LN_10,
        "coef": tests.coef,
        "stderr": tests.stderr,
        "calibrated_pvalue": np.where(is_unchanged, pvalues, np.exp(calibrated_log_pvalues)),
        "log10_calibrated_pvalue": calibrated_log_pvalues / distribution.LN_10,
    }


def _tabulate_hits(
    collector: HitCollector, settings: ScreenSettings, max_pvalue: float
) -> tuple[PairTests, dict[str, Any]]:
    """Return the hits in ascending order of calibrated p-value, and the columns of their tests."""
    hits = collector.pairs
    order = rank_calibrated_tests(
        hits.tests, hits.log_pvalue, len(hits.term), settings.calibration_threshold
    )
    hits = hits.select_pairs(order)
    columns = _build_test_columns(hits.tests, max_pvalue)
    columns["fdr"] = adjust_pvalues(columns["calibrated_pvalue"], "fdr_bh", collector.test_count)
    for name in ("calibrated_pvalue", "log10_calibrated_pvalue"):  # These follow `fdr`.
        columns[name] = columns.pop(name)
    return hits, columns
