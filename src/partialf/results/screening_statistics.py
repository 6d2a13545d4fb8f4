"""The per-test arrays of a screen, each computed on first access."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from partialf.arrays import Floats, Ints
from partialf.inference import distribution
from partialf.inference.multiplicity import compute_calibrated_log_pvalue
from partialf.inference.test_batch import TestBatch
from partialf.results.table import make_read_only

_STATUS_NAMES = np.array(["ok", "no_df", "aliased", "constant", "singular"])
_TABLE_COLUMNS = (
    "f",
    "df_num",
    "df_resid",
    "n_obs",
    "pvalue",
    "log10_pvalue",
    "partial_r2",
    "coef",
    "stderr",
    "status",
    "calibrated_pvalue",
    "log10_calibrated_pvalue",
)


@dataclass(frozen=True, eq=False, repr=False)
class ScreeningStatistics:
    """The statistics of `_tests`, whose internal layout is (responses, terms).

    The public layout is (terms, responses), or (terms,) if `_response_labels` is None.
    """

    _tests: TestBatch
    _labels: Sequence[Hashable]
    _response_labels: Sequence[Hashable] | None
    _threads: int | None

    def _to_public_layout(self, values: Any) -> NDArray[Any]:
        """Broadcast `values` to (responses, terms), and return them read-only in public layout."""
        if getattr(values, "shape", ()) != self._tests.effect.shape:
            values = np.broadcast_to(values, self._tests.effect.shape)
        return make_read_only(np.asarray(values[0] if self._response_labels is None else values.T))

    def _to_internal_layout(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a (responses, terms) view of `values`, which have the public layout."""
        return values[None] if self._response_labels is None else values.T

    @cached_property
    def terms(self) -> list[Hashable]:
        """The terms tested, without the covariates."""
        return list(self._labels)

    @property
    def responses(self) -> list[Hashable] | None:
        """The names of the responses if `y` is 2-D, else None."""
        return None if self._response_labels is None else list(self._response_labels)

    @cached_property
    def _f(self) -> Floats:
        return self._tests.f

    @property
    def f(self) -> Floats:
        """The F statistic."""
        return self._to_public_layout(self._f)

    @property
    def df_num(self) -> Ints:
        """The numerator degrees of freedom: the increase in rank from adding the term."""
        return self._to_public_layout(self._tests.df_num)

    @property
    def df_resid(self) -> Ints:
        """The residual degrees of freedom with the term in the model."""
        return self._to_public_layout(self._tests.df_resid)

    @property
    def n_obs(self) -> Ints:
        """The number of observations in the test."""
        return self._to_public_layout(self._tests.n_obs)

    @cached_property
    def pvalue(self) -> Floats:
        """The p-value from the F distribution, without calibration or multiplicity correction."""
        tests = self._tests
        return self._to_public_layout(
            distribution.compute_pvalue(self._f, tests.df_num, tests.df_resid, self._threads)
        )

    @cached_property
    def _log_pvalue(self) -> Floats:
        tests = self._tests
        return distribution.compute_log_pvalue(self._f, tests.df_num, tests.df_resid, self._threads)

    @cached_property
    def log10_pvalue(self) -> Floats:
        """The base-10 logarithm of `pvalue`, which is finite even where `pvalue` underflows."""
        return self._to_public_layout(self._log_pvalue / distribution.LN_10)

    @cached_property
    def _calibrated_log_pvalue(self) -> Floats:
        return compute_calibrated_log_pvalue(self._tests, self._log_pvalue)

    @cached_property
    def calibrated_pvalue(self) -> Floats:
        """A p-value that is valid for skewed errors, sparse columns and unequal variances.

        With m terms, it equals `pvalue` wherever `pvalue` exceeds both 0.001 and 0.1 / m. Otherwise
        it is at least `pvalue`, except that the between-group test under a `RandomIntercept` can
        lower it.
        """
        tests = self._tests
        calibrated_f = tests.calibrated_f
        is_changed = (calibrated_f < self._f) | (calibrated_f > self._f)
        if not is_changed.any():
            return self.pvalue
        changed_tests = tests.select_tests(is_changed)
        pvalues = self._to_internal_layout(self.pvalue).copy()
        pvalues[is_changed] = special.fdtrc(
            changed_tests.df_num, changed_tests.df_resid, changed_tests.calibrated_f
        )
        return self._to_public_layout(pvalues)

    @cached_property
    def log10_calibrated_pvalue(self) -> Floats:
        """The base-10 logarithm of `calibrated_pvalue`, finite even under underflow."""
        return self._to_public_layout(self._calibrated_log_pvalue / distribution.LN_10)

    @cached_property
    def partial_r2(self) -> Floats:
        """The fraction of the covariate model's RSS that the term explains."""
        return self._to_public_layout(self._tests.partial_r2)

    @cached_property
    def coef(self) -> Floats:
        """The term's coefficient; NaN for a term of several columns."""
        return self._to_public_layout(self._tests.coef)

    @cached_property
    def stderr(self) -> Floats:
        """The standard error of `coef`."""
        return self._to_public_layout(self._tests.stderr)

    @cached_property
    def status(self) -> NDArray[np.str_]:
        """One of "ok", "constant", "aliased" with the covariates, "no_df" and "singular"."""
        tests = self._tests
        adds_no_rank = np.equal(tests.df_num, 0)
        is_saturated = np.less_equal(tests.df_resid, 0)
        is_zero_residual = (tests.effect == 0) & (tests.rss == 0)
        code = np.select(
            [
                np.equal(tests.n_obs, 0),
                adds_no_rank & tests.is_constant,
                is_saturated,
                is_zero_residual,
                adds_no_rank,
                np.isnan(self._f),
            ],
            [1, 3, 1, 3, 2, 4],
        )
        return self._to_public_layout(_STATUS_NAMES[code])

    @cached_property
    def _inflation(self) -> Floats:
        """The inflation factor of each response, or NaN for a response without tests."""
        pvalues = self._to_internal_layout(self.pvalue)
        has_tests = ~np.isnan(pvalues).all(axis=1)
        medians = np.full(len(pvalues), np.nan)
        if has_tests.any():
            medians[has_tests] = np.nanmedian(pvalues[has_tests], axis=1)
        return make_read_only(special.chdtri(1, medians) / special.chdtri(1, 0.5))

    @property
    def inflation(self) -> float | Floats:
        """The genomic inflation factor λ: the median χ²(1) statistic divided by its null median.

        λ is approximately 1 if few terms have an effect and the errors are independent. If `y` is
        2-D, it is an array with one value per response.
        """
        return self._inflation.item() if self._response_labels is None else self._inflation

    def _build_columns(self) -> dict[str, Any]:
        """Return the statistics as table columns, ordered by response and then by term."""
        return {
            name: self._to_internal_layout(getattr(self, name)).ravel() for name in _TABLE_COLUMNS
        }
