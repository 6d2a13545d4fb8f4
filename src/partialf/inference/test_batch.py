"""Batches of F-tests: of every term against every response, or of selected pairs."""

from math import log, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from partialf.arrays import NO_INDICES, Flags, Floats, Ints, concatenate_fields
from partialf.inference import distribution


class TestBatch(NamedTuple):
    """The test of each term against each response. Every field broadcasts to (responses, terms)."""

    effect: Floats
    """The square root of the decrease in RSS, signed if one column is tested."""
    rss: Floats
    """The RSS of the model that includes the term."""
    df_num: Any
    df_resid: Any
    n_obs: Any
    residual_squared_norm: Any
    """‖x⊥‖² where one column is tested, otherwise NaN."""
    relative_error: Any
    """The relative error of x⊥ that rounding in the data may cause."""
    is_constant: Any
    max_f_statistic: Any = np.inf
    """The upper limit on F from calibration."""
    variance: Any = 0.0
    """The robust or moderated variance that replaces the residual mean square, or 0 for neither."""
    min_f_statistic: Any = 0.0
    """The F with the p-value of the between-group test under a random intercept, or 0."""

    @classmethod
    def create_empty(cls, response_count: int, term_count: int) -> TestBatch:
        """Return tests on zero observations, with every field expanded for `assign_tests`."""
        shape = response_count, term_count
        effect, rss, df_resid, n_obs, squared_norm, relative_error, variance = np.zeros((7, *shape))
        return cls(
            effect,
            rss,
            np.zeros(shape, np.int64),
            df_resid,
            n_obs,
            squared_norm,
            relative_error,
            np.zeros(shape, np.bool_),
            np.full(shape, np.inf),
            variance,
            np.zeros(shape),
        )

    @property
    def error_squares(self) -> Floats:
        """The error variance of each test times its df, which is the RSS in a classical test."""
        if not np.count_nonzero(self.variance):
            return self.rss
        return np.where(self.variance == 0, self.rss, self.variance * self.df_resid)

    @property
    def f(self) -> Floats:
        """The F statistic, or NaN for a test without degrees of freedom."""
        return distribution.compute_f_statistic(
            self.effect, self.df_num, self.error_squares, self.df_resid
        )

    @property
    def calibrated_f(self) -> Floats:
        """The F statistic whose tail probability is the calibrated p-value."""
        return np.maximum(np.minimum(self.f, self.max_f_statistic), self.min_f_statistic)

    @property
    def _nan_if_untested(self) -> Floats:
        return np.where(np.greater(self.df_num, 0) & np.greater(self.df_resid, 0), 1.0, np.nan)

    @property
    def partial_r2(self) -> Floats:
        """The fraction of the base model's RSS that the term removes."""
        rss_change = self.effect**2
        with np.errstate(invalid="ignore"):
            return np.asarray(rss_change / (rss_change + self.rss) * self._nan_if_untested)

    @property
    def coef(self) -> Floats:
        """The coefficient of a single-column term, otherwise NaN."""
        return np.asarray(self.effect / np.sqrt(self.residual_squared_norm * self._nan_if_untested))

    @property
    def stderr(self) -> Floats:
        """The standard error of `coef`."""
        scale = np.sqrt(self.error_squares / (self.df_resid * self._nan_if_untested))
        # Dividing the squares instead of their roots could overflow.
        return np.asarray(scale / np.sqrt(self.residual_squared_norm))

    def select_terms(self, terms: Any) -> TestBatch:
        """Return the tests at the index `terms` of the last axis."""
        return TestBatch._make(
            [field[..., terms] if getattr(field, "ndim", 0) else field for field in self]
        )

    def select_tests(self, *index: Any) -> TestBatch:
        """Return the tests at `index`, with every field broadcast to the same shape."""
        shape = self.effect.shape
        return TestBatch._make(
            [_broadcast_field(np.asarray(field), shape)[index] for field in self]
        )

    def gather_tests(self, *indices: Ints) -> TestBatch:
        """Return `select_tests` for one 1-D index array per axis, with faster indexing."""
        shape = self.effect.shape

        def select_field(field: NDArray[Any]) -> NDArray[Any]:
            if field.ndim == 0:
                return field.repeat(len(indices[0]))
            field = _broadcast_field(field, shape)
            is_single_response = field.ndim == 2 and len(field) == 1
            return field[0][indices[1]] if is_single_response else field[indices]

        return TestBatch._make([select_field(np.asarray(field)) for field in self])

    def expand_responses(self, responses: Ints, response_count: int) -> TestBatch:
        """Scatter the tests to `responses` of `response_count`. Mark other responses constant."""
        if len(responses) == response_count:
            return self

        def expand_field(field: Any, placeholder: Any) -> Any:
            if np.ndim(field) < 2:
                return field
            expanded_field = np.full((response_count, field.shape[1]), placeholder, field.dtype)
            expanded_field[responses] = field
            return expanded_field

        placeholders = 0, 0, 0, 1, 1, 0, 0, True, np.inf, 0, 0
        return TestBatch._make(map(expand_field, self, placeholders, strict=True))

    def copy_expanded(self) -> TestBatch:
        """Return a copy in which every field has the full shape, for `assign_tests`."""
        return TestBatch._make(map(np.array, self.select_tests()))

    def assign_tests(self, index: Any, tests: TestBatch) -> None:
        """Overwrite the tests at `index`. Every field must have the full shape."""
        for field, values in zip(self, tests, strict=True):
            field[index] = values

    def cast_counts(self, n_obs: float) -> TestBatch:
        """Return these expanded tests with integer counts if `n_obs` is an integer."""
        dtype = type(n_obs)
        return self._replace(df_resid=self.df_resid.astype(dtype), n_obs=self.n_obs.astype(dtype))

    def limit_f_statistics(self, responses: Ints, terms: Ints, limits: Floats) -> TestBatch:
        """Return the tests with `limits` as `max_f_statistic` at (`responses`, `terms`)."""
        if not (np.count_nonzero(np.isfinite(limits)) or np.ndim(self.max_f_statistic)):
            return self
        all_limits = np.full(self.effect.shape, self.max_f_statistic)
        all_limits[responses, terms] = limits
        return self._replace(max_f_statistic=all_limits)


def _broadcast_field(field: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return ``np.broadcast_to(field, shape)``, without its overhead in the common cases."""
    if field.size == prod(shape):
        return field.reshape(shape)
    if field.ndim == 0:
        return np.ndarray(shape, field.dtype, field, strides=(0,) * len(shape))
    return np.broadcast_to(field, shape)


class PairTests(NamedTuple):
    """Pairs of a term and a response, with their tests as one-dimensional arrays."""

    term: Ints
    response: Ints
    tests: TestBatch

    @property
    def log_pvalue(self) -> Floats:
        """The natural logarithm of each pair's classical p-value."""
        return distribution.compute_log_pvalue(self.tests.f, self.tests.df_num, self.tests.df_resid)

    def select_pairs(self, index: Any) -> PairTests:
        """Return the pairs at `index`, which is a mask or an index array."""
        return PairTests(self.term[index], self.response[index], self.tests.select_terms(index))


def is_significant(log_pvalues: Floats, log_threshold: float) -> Flags:
    """Return a mask of the `log_pvalues` at most `log_threshold`, up to rounding error."""
    return log_pvalues <= log_threshold * (1 - 1e-13)


def concatenate_pairs(batches: list[PairTests]) -> PairTests:
    """Return the pairs of all `batches`, in order."""
    terms, responses, test_batches = zip(*batches, strict=True)
    tests = TestBatch._make(concatenate_fields(test_batches))
    return PairTests(np.concatenate(terms), np.concatenate(responses), tests)


def create_empty_pairs(n_obs: float) -> PairTests:
    """Return an empty `PairTests`, with the dtypes of tests on `n_obs` observations."""
    tests = TestBatch.create_empty(1, 0).cast_counts(n_obs).select_tests(0)
    return PairTests(NO_INDICES, NO_INDICES, tests)


def select_significant_pairs(tests: TestBatch, log_threshold: float) -> PairTests:
    """Return the tests whose ln p is at most `log_threshold`, sorted by term."""
    terms, responses = find_significant_pairs(tests, log_threshold)
    return PairTests(terms, responses, tests.gather_tests(responses, terms))


def find_significant_pairs(tests: TestBatch, log_threshold: float) -> tuple[Ints, Ints]:
    """Return the term indices and the response indices of `select_significant_pairs`."""
    # For any df, df_num × F must exceed the squared normal quantile, which is cheap to check.
    min_chi_square = 0.999 * special.ndtri_exp(log_threshold - log(2)) ** 2
    f = tests.f
    may_be_significant = f >= min_chi_square / np.maximum(tests.df_num, 1)
    terms, responses = np.divmod(may_be_significant.T.ravel().nonzero()[0], len(may_be_significant))
    if len(terms):
        df_num, df_resid = (
            _broadcast_field(np.asarray(df), f.shape)[responses, terms]
            for df in (tests.df_num, tests.df_resid)
        )
        log_pvalues = distribution.compute_log_pvalue(f[responses, terms], df_num, df_resid)
        is_selected = is_significant(log_pvalues, log_threshold)
        terms, responses = terms[is_selected], responses[is_selected]
    return terms, responses
