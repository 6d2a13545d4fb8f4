"""The result of `screen`, with its tables, multiple-testing corrections and plots."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference import distribution
from partialf.inference.coefficient_records import Coefficients
from partialf.inference.correlation import Correlation
from partialf.inference.multiplicity import (
    adjust_pvalues,
    compute_permutation_pvalues,
    compute_permutation_threshold,
    rank_calibrated_tests,
    rank_tests,
)
from partialf.inference.test_batch import TestBatch
from partialf.inputs.labels import convert_labels_to_array, find_label
from partialf.results import plots
from partialf.results.screening_statistics import ScreeningStatistics
from partialf.results.table import Printable, Table, make_read_only, to_object_array


class Effects(NamedTuple):
    """The coefficients of a screen, as a matrix of shape (responses, len(columns)).

    `column_terms` contains the term index of each column. For a categorical response it is None,
    the rows are terms, and `columns` are the classes or the contrast.
    """

    coefficients: Coefficients
    columns: list[Hashable]
    column_terms: Ints | None
    is_robust: bool
    """Whether the tests use a sandwich covariance."""


@dataclass(frozen=True, eq=False, repr=False)
class Screening(ScreeningStatistics, Printable):
    """One partial F-test per term, as returned by `screen`.

    Arrays are in the order of `terms`, with a second axis for the responses if `y` is 2-D. An
    untestable term has NaN statistics, and its `status` contains the reason.
    """

    _calibration_threshold: float = -np.inf
    """The ln p at or below which tests were calibrated."""
    _permutation_minima: Floats | None = None
    _permutes_calibrated_tests: bool = False
    """Whether `_permutation_minima` are comparable to the calibrated ln p, not the classical."""
    _dropped_rows_note: str = ""
    _method_note: str = ""
    _annotations: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Additional table columns, each of shape (terms,) or (responses, terms)."""
    _effects: Effects | None = None
    correlation: Correlation | None = None
    """The error correlation estimated under the covariate model, if ``correlation=`` was set."""

    @property
    def _is_calibrated(self) -> bool:
        return self._calibration_threshold > -np.inf

    def _get_log_pvalue(self, calibrate: bool) -> Floats:
        """Return the calibrated or the classical ln p, of shape (responses, terms)."""
        return self._calibrated_log_pvalue if calibrate else self._log_pvalue

    @cached_property
    def effects(self) -> Table:
        """A table of t-tests: `term`, `response`, `column`, `coef`, `stderr` and `pvalue`.

        A level's `coef` is its difference from the first level, which is a log fold change for
        log-scale responses. For a categorical response, `response` is omitted and `column` is the
        class or the contrast. `stderr` and `pvalue` use the variance of the term's F-test, which
        may be moderated, and are not calibrated. With `cov` or `clusters`, they are NaN for a term
        with more than one degree of freedom.
        """
        if self._effects is None:
            raise ParameterError(
                t"effects requires a categorical y, or a small design with a 2-D y and without "
                t"{Option('interact')} or {Option('correlation')}; got a numeric y in a screen of "
                t"shape {self._f.shape} (responses, terms). Use coef, or fit the term with ols."
            )
        coefficients, columns, column_terms, is_robust = self._effects
        row, column = np.divmod(np.arange(coefficients.size), max(len(columns), 1))
        response, term = (0, row) if column_terms is None else (row, column_terms[column])
        labels = {"term": convert_labels_to_array(self._labels)[term]}
        if self._response_labels is not None:
            labels["response"] = convert_labels_to_array(self._response_labels)[row]
        labels["column"] = to_object_array(columns)[column]
        tests = self._tests.select_tests(response, term)
        statistics = _test_coefficients(coefficients.ravel(), tests, is_robust, self._threads)
        return Table(labels | statistics, self._dropped_rows_note)

    @cached_property
    def fwer_pvalue(self) -> Floats | None:
        """The family-wise p-value over all tests, or None without `permutations` in `screen`."""
        if self._permutation_minima is None:
            return None
        return make_read_only(self.adjusted_pvalue("permutations"))

    def adjusted_pvalue(
        self, method: str = "fdr_bh", within: str | None = None, *, calibrate: bool = True
    ) -> Floats:
        """Correct the p-values for the number of testable terms.

        Parameters
        ----------
        method : {"fdr_bh", "holm", "bonferroni", "permutations"}
            "fdr_bh" (Benjamini-Hochberg) controls the false discovery rate, and the other methods
            control the family-wise error rate. "permutations" requires `permutations` in `screen`.
        within : {None, "response"}
            Correct over all tests, or separately for each response.
        calibrate : bool
            Whether to adjust `calibrated_pvalue` instead of `pvalue`.

        Returns
        -------
        ndarray
            The adjusted p-values, with the shape of `pvalue`.
        """
        family_count = len(self._f) if _is_per_response(within) else 1
        if method == "permutations":
            if self._permutation_minima is None:
                raise ParameterError(
                    t"{Option('method', 'permutations')} requires a screen with permutations; got "
                    t"a screen with none. Pass {Option('permutations', 999)} to screen."
                )
            minima = self._permutation_minima.reshape(
                family_count, -1, self._permutation_minima.shape[1]
            )
            log_pvalue = self._get_log_pvalue(self._permutes_calibrated_tests)
            observed_log_pvalues = log_pvalue.reshape(family_count, -1)
            rows = list(
                map(
                    compute_permutation_pvalues,
                    observed_log_pvalues,
                    minima.min(axis=1),
                    strict=False,
                )
            )
        else:
            pvalues = self._to_internal_layout(self.calibrated_pvalue if calibrate else self.pvalue)
            rows = [adjust_pvalues(family, method) for family in pvalues.reshape(family_count, -1)]
        adjusted_pvalues = np.reshape(rows, self._f.shape)
        return adjusted_pvalues[0] if self._response_labels is None else adjusted_pvalues.T

    def _build_pair_table(self, response: Ints, term: Ints) -> Table:
        """Return the table of the (response, term) pairs, without evaluating the other tests."""
        tests = TestBatch._make(field[None] for field in self._tests.gather_tests(response, term))
        columns = ScreeningStatistics(tests, range(len(term)), None, self._threads)._build_columns()
        if self.fwer_pvalue is not None:
            columns["fwer_pvalue"] = self._to_internal_layout(self.fwer_pvalue)[response, term]
        return self._build_labelled_table(self._select_labels(term), term, response, columns)

    def _select_labels(self, term: Ints) -> NDArray[Any]:
        """Return the labels at the indices `term`: integers if unlabelled, otherwise objects."""
        labels = self._labels
        if labels == range(len(labels)):
            return term
        # Converting a label in sequence costs about a quarter of a lookup in random order.
        if 4 * len(term) > len(labels):
            return np.fromiter(labels, object, len(labels))[term]
        return convert_labels_to_array([labels[index] for index in term.tolist()])

    def _build_labelled_table(
        self, labels: NDArray[Any], term: Ints, response: Ints, columns: dict[str, Any]
    ) -> Table:
        """Return a Table of `columns`, preceded by the labels and annotations of each test."""
        columns = {
            name: values[response, term] if values.ndim == 2 else values[term]
            for name, values in self._annotations.items()
        } | columns
        if self._response_labels is not None:
            columns = {
                "response": convert_labels_to_array(self._response_labels)[response],
                **columns,
            }
        return Table({"term": labels, **columns}, self._dropped_rows_note)

    @cached_property
    def table(self) -> Table:
        """All tests, ordered by response and then by term."""
        response_count, term_count = self._tests.effect.shape
        columns = self._build_columns()
        if self.fwer_pvalue is not None:
            columns["fwer_pvalue"] = self._to_internal_layout(self.fwer_pvalue).ravel()
        term = np.tile(np.arange(term_count), response_count)
        return self._build_labelled_table(
            convert_labels_to_array(self._labels)[term],
            term,
            np.arange(response_count).repeat(term_count),
            columns,
        )

    def _rank_tests(
        self, k: int, response: int | slice = slice(None), calibrate: bool = True
    ) -> Ints:
        """Return the flat indices of the `k` smallest p-values of `response` (default: all)."""
        if not isinstance(k, int | np.integer) or k < 0:
            raise ParameterError(
                t"{Option('k')} must be a non-negative integer; got {k!r}. Pass the number of "
                t"tests to return."
            )
        tests, log_pvalue = self._tests.select_tests(response), self._log_pvalue[response]
        if not calibrate:
            return rank_tests(tests, log_pvalue, k)
        return rank_calibrated_tests(tests, log_pvalue, k, self._calibration_threshold)

    def top(self, k: int = 10, within: str | None = None, *, calibrate: bool = True) -> Table:
        """Return the tests with the smallest `calibrated_pvalue`.

        With at most 20 residual df, the rows or clusters may have too few distinct permutations
        for a small calibrated p-value. Calibrated tests are then ranked before uncalibrated tests.

        Parameters
        ----------
        k : int
            The number of tests.
        within : {None, "response"}
            Return `k` tests in total, or `k` for each response.
        calibrate : bool
            Whether to rank by `calibrated_pvalue` instead of `pvalue`.

        Returns
        -------
        Table
            The tests in ascending order of p-value. Ties are ordered by `pvalue`, then by index.
        """
        return self._build_pair_table(*self._find_top_indices(k, within, calibrate))

    def _find_top_indices(
        self, k: int, within: str | None, calibrate: bool = True
    ) -> tuple[Ints, Ints]:
        """Return the response indices and term indices of the rows of `top`."""
        response_count, term_count = self._f.shape
        if _is_per_response(within):
            flat_indices = np.concatenate(
                [
                    self._rank_tests(k, index, calibrate) + index * term_count
                    for index in range(response_count)
                ]
            )
        else:
            flat_indices = self._rank_tests(k, calibrate=calibrate)
        return np.divmod(flat_indices, max(term_count, 1))

    def plot(
        self,
        kind: str = "manhattan",
        *,
        response: Hashable = None,
        calibrate: bool = True,
        chrom: Any = None,
        pos: Any = None,
        ax: Any = None,
    ) -> Any:
        """Draw a Manhattan plot or a Q-Q plot of −log10 p.

        The horizontal line is the Bonferroni threshold for 0.05 over all tests. If `screen` ran
        permutations, the line is the permutation threshold, and the plot shows the p-values to
        which that threshold applies: uncalibrated, unless the rows are a time series.

        Parameters
        ----------
        kind : {"manhattan", "qq"}
            Plot against the position of each term, or against the expected null quantiles.
        response : label, optional
            The response to plot. The default is the first response.
        calibrate : bool
            Whether to plot `calibrated_pvalue` instead of `pvalue`.
        chrom, pos : array_like, optional
            The chromosome and position of each term. `Genotypes` provide the defaults.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default is a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes of the plot.
        """
        index = 0 if response is None else find_label(self.responses or [], response, "response")
        minima = self._permutation_minima
        if minima is None:
            calibrate = calibrate and self._is_calibrated
        else:
            calibrate = self._permutes_calibrated_tests
        neg_log10_pvalues = self._get_log_pvalue(calibrate)[index] / -distribution.LN_10
        if minima is None:
            threshold = (
                np.log10(max(int(np.count_nonzero(~np.isnan(self._f))), 1) / 0.05),
                "Bonferroni 0.05",
            )
        else:
            threshold = (
                -compute_permutation_threshold(minima.min(axis=0)) / distribution.LN_10,
                "permutation 0.05",
            )
        top_terms = self._rank_tests(5, index, calibrate).tolist()
        names = {term: str(self._labels[term]) for term in top_terms}
        plots.check_kind(kind, ("manhattan", "qq"))
        pvalue_label = "calibrated p" if calibrate else "p"
        if kind == "qq":
            inflation = self._inflation.item(index)
            return plots.plot_pvalue_quantiles(neg_log10_pvalues, pvalue_label, inflation, ax)
        chrom = self._annotations.get("chrom") if chrom is None else chrom
        pos = self._annotations.get("pos") if pos is None else pos
        return plots.plot_manhattan(
            neg_log10_pvalues, pvalue_label, names, threshold, chrom, pos, ax
        )

    def _describe_inflation(self) -> str:
        factors = self._inflation[~np.isnan(self._inflation)]
        if len(factors) == 1:
            return f"Inflation (lambda) {factors[0]:.3f}."
        return (
            f"Inflation (lambda) by response: median {np.median(factors):.3f}, from "
            f"{factors.min():.3f} to {factors.max():.3f}."
        )

    def _build_sections(self) -> list[str | Table]:
        response_count, term_count = self._f.shape
        title = f"Screening of {term_count:,} terms"
        if self._response_labels is not None:
            title += f" against {response_count:,} responses"
        if untested_count := int(np.isnan(self._f).sum()):
            title += f" ({untested_count:,} could not be tested)"
        column_names = [
            "term",
            "response",
            "chrom",
            "pos",
            "frequency",
            "f",
            "df_num",
            "df_resid",
            "pvalue",
        ]
        if self._is_calibrated:
            column_names.append("calibrated_pvalue")
        column_names += ["fwer_pvalue", "partial_r2", "coef"]
        if untested_count:
            column_names.append("status")
        top = self.top()._select_display_columns(column_names)
        notes = [self._method_note]
        if self.correlation:
            notes.append(f"Correlation of the errors: {self.correlation}.")
        if untested_count < self._f.size:
            notes.append(self._describe_inflation())
        notes.append(self._dropped_rows_note)
        return [title + ". Smallest p-values:", top, "\n".join(filter(None, notes))]


@np.errstate(divide="ignore", invalid="ignore")
def _test_coefficients(
    coefficients: Coefficients, tests: TestBatch, is_robust: bool, threads: int | None
) -> dict[str, Floats]:
    """Return the columns `coef`, `stderr` and `pvalue`, from the term `tests` of `coefficients`."""
    # The robust variance of a joint test does not determine the variance of a single coefficient.
    has_variance = ~np.isnan(tests.f) & ~(is_robust & (tests.df_num > 1))
    scales = np.where(has_variance, np.sqrt(tests.error_squares / tests.df_resid), np.nan)
    coef, stderr = coefficients["value"].copy(), scales * coefficients["unscaled_stderr"]
    pvalue = distribution.compute_pvalue(np.square(coef / stderr), 1, tests.df_resid, threads)
    return {"coef": coef, "stderr": stderr, "pvalue": pvalue}


def _is_per_response(within: str | None) -> bool:
    """Validate `within`, and return whether it requests a separate family per response."""
    if within not in (None, "response"):
        raise ParameterError(t'{Option("within")} must be None or "response"; got {within!r}.')
    return within is not None
