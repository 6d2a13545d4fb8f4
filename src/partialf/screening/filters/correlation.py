"""The filter for complete data. The absolute partial correlation of a pair is √(partial R²)."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.backends.base import ProductBackend
from partialf.backends.filtering import (
    COMPARISON_ERROR,
    PreparedVectors,
    ResidualDraws,
    ScaledColumns,
    select_large_values,
)
from partialf.inference.error_model import ErrorModel
from partialf.inference.test_batch import PairTests, TestBatch
from partialf.kernels.scores import CANCELLATION_THRESHOLD, is_nearly_perfect_fit
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.runtime.pool import get_thread_count, split_range
from partialf.runtime.sizes import TASKS_PER_PASS, get_block_sizes
from partialf.screening.candidates import fit_base_model, get_product_width
from partialf.screening.collectors import FilteredPairs, FilteringCollector
from partialf.screening.filters.base import PairFilter
from partialf.screening.statistics.base import ScreenSettings
from partialf.screening.statistics.classical import ClassicalStatistic

# Beyond this ratio ‖x‖ / ‖x⊥‖, the error bound excludes no pair.
_MAX_ERROR_GROWTH = 1e6
# This limit on the tiles per task bounds the latency of Ctrl-C and the memory of retained pairs.
_MAX_TILES_PER_TASK = 32


class CorrelationFilter(PairFilter):
    """Multiplies the candidates of `problem` with residuals, through their back ends' filters.

    Construction costs one pass over X. `bind_responses` and `bind_draws` then reuse its sums.
    """

    _prepared_vectors: list[PreparedVectors]
    """The prepared response vectors, with one element per back end."""
    _residual_tolerances: Floats
    _fit_responses: Callable[[], Factorization]

    def __init__(self, problem: Problem) -> None:
        self.problem = problem = problem._replace(X=problem.X.move_to_device())
        single_response_problem = problem.select_responses(slice(1))
        settings = ScreenSettings(ClassicalStatistic, ErrorModel())
        statistic = ClassicalStatistic(
            single_response_problem, fit_base_model(single_response_problem), settings
        )
        self.first_response_tests = tests = statistic.evaluate_tests()
        self.base_model = statistic.model
        """The fit of the covariates to the first response of `problem`."""
        terms = problem.terms
        self._candidates = statistic.candidates
        self._df_num = np.broadcast_to(tests.df_num, terms.count)
        self.is_testable = (self._df_num > 0) & (tests.df_resid > 0)
        self.is_testable[problem.covariates] = False
        sums = self._candidates.sums
        growth = np.sqrt(sums.squared_norms / sums.residual_squared_norms)
        self._error_growth = growth[terms.starts[:-1]]
        self._error_growth[terms.multi_column_terms] = 1.0
        has_bound = self._error_growth < _MAX_ERROR_GROWTH
        has_bound &= ~statistic.compute_scores().needs_recheck
        # A term that was rechecked has accurate norms, but its products still have cancellation
        # error.
        self._has_accurate_sums = (terms.widths == 1) & (
            self._error_growth**-2 > CANCELLATION_THRESHOLD
        )
        self._bounded_terms = (self.is_testable & has_bound).nonzero()[0]
        self.unbounded_terms = (self.is_testable & ~has_bound).nonzero()[0]
        self._locate_columns(self._bounded_terms[terms.widths[self._bounded_terms] == 1])

    def _locate_columns(self, single_column_terms: Ints) -> None:
        """Record the back end of each term, and the index of its column in that back end."""
        self._backends: list[ProductBackend] = []
        self._backend_indices, self._backend_columns = np.zeros(
            (2, self.problem.terms.count), np.int64
        )
        columns = self.problem.terms.starts[single_column_terms]
        for backend, backend_columns, indices in self.problem.X.backend.locate_columns(columns):
            self._backend_indices[single_column_terms[indices]] = len(self._backends)
            self._backend_columns[single_column_terms[indices]] = backend_columns
            self._backends.append(backend)

    def bind_responses(self, model: Factorization) -> CorrelationFilter:
        """Return the filter for the responses of `model`, which has the same covariates."""
        norms = np.where(model.is_perfect_fit, np.inf, model.norms)
        prepared_vectors = [
            backend.prepare_vectors(model.residuals, norms, model.basis)
            for backend in self._backends
        ]
        return self._bind_vectors(prepared_vectors, model.residual_tolerances, lambda: model)

    def bind_draws(self, draws: ResidualDraws, tolerance: float) -> CorrelationFilter:
        """Return the filter for null `draws`, whose rounding error has the norm `tolerance`.

        The back ends build the vectors, so a device receives only the residual and the orders.
        """

        def fit_draws() -> Factorization:
            return self.base_model.refit_responses(draws.build_vectors(), tolerance)

        basis = self.base_model.basis
        prepared_vectors = [backend.prepare_draws(draws, basis) for backend in self._backends]
        min_squared_norm = CANCELLATION_THRESHOLD * (draws.residual @ draws.residual)
        if not prepared_vectors or prepared_vectors[0].norms.min() ** 2 <= min_squared_norm:
            return self.bind_responses(fit_draws())  # The covariates nearly fit one of the draws.
        return self._bind_vectors(
            prepared_vectors, np.full(len(draws.orders), tolerance), fit_draws
        )

    def _bind_vectors(
        self,
        prepared_vectors: list[PreparedVectors],
        residual_tolerances: Floats,
        fit_responses: Callable[[], Factorization],
    ) -> CorrelationFilter:
        result = copy(self)
        result._prepared_vectors = prepared_vectors
        result._residual_tolerances = residual_tolerances
        result._fit_responses = fit_responses
        result.response_count = len(residual_tolerances)
        result.response_batch_size = min(
            (vectors.vector_batch_size for vectors in prepared_vectors),
            default=get_block_sizes().response_batch_size,
        )
        return result

    @cached_property
    def model(self) -> Factorization:
        """The fit of the bound responses on the covariates, which null draws rarely access."""
        return self._fit_responses()

    @property
    def df_total(self) -> float:
        """The residual degrees of freedom of the base model."""
        return self.problem.row_set.df_total - self.base_model.rank

    def split_terms(self, has_windows: bool) -> Iterator[Ints]:
        """Batch terms that have the same df, back end and order of magnitude of error bound."""
        terms, bounded_terms = self.problem.terms, self._bounded_terms
        is_single = terms.widths[bounded_terms] == 1
        group_terms, single_column_terms = bounded_terms[~is_single], bounded_terms[is_single]
        width = get_product_width(self.problem, min(self.response_count, self.response_batch_size))
        for df_num in np.unique(self._df_num[group_terms]):
            yield from terms.split_batches(group_terms[self._df_num[group_terms] == df_num], width)
        for index, vectors in enumerate(self._prepared_vectors):
            backend_terms = single_column_terms[self._backend_indices[single_column_terms] == index]
            # Each task rechecks the maxima of its columns, so a single thread uses few tasks.
            task_count = TASKS_PER_PASS if get_thread_count() > 1 else 1
            tile_count = len(backend_terms) // (task_count * vectors.tile_width) + 1
            if has_windows or self.problem.X.cost.is_remote:
                tile_count = 1
            width = vectors.tile_width * min(tile_count, _MAX_TILES_PER_TASK)
            magnitudes = np.log2(self._error_growth[backend_terms]).clip(0) // 4
            for magnitude in np.unique(magnitudes):
                similar_terms = backend_terms[magnitudes == magnitude]
                yield from (similar_terms[r] for r in split_range(len(similar_terms), width))

    def filter_block(
        self, terms: Ints, responses: Ints | slice, collector: FilteringCollector
    ) -> FilteredPairs:
        df_num = int(self._df_num[terms[0]])
        threshold = collector.get_thresholds(df_num, self.df_total - df_num)
        if self.problem.terms.widths[terms[0]] == 1:
            squared_norms = self._candidates.sums.residual_squared_norms
            columns = ScaledColumns(
                self._backend_columns[terms],
                squared_norms[self.problem.terms.starts[terms]] ** -0.5,
                self._error_growth[terms].max(),
            )
            vectors = self._prepared_vectors[self._backend_indices[terms[0]]]
            pairs = vectors.filter_pairs(columns, responses, threshold)
        else:
            correlations = self._compute_group_correlations(terms, responses)
            minima = correlations.max(axis=0) if threshold is None else threshold
            pairs = select_large_values(correlations, minima - COMPARISON_ERROR)
        return FilteredPairs(
            terms[pairs.column], pairs.vector, np.full(len(pairs.value), df_num), pairs.value
        )

    def _compute_group_correlations(self, terms: Ints, responses: Ints | slice) -> Floats:
        """Return the multiple partial correlations (terms, responses) of multi-column `terms`."""
        model, columns = self.model, self.problem.terms.get_columns(terms)
        products = self.problem.X.backend.multiply_columns(
            model.residuals[responses], columns, np.ones(len(columns))
        )
        products = np.ascontiguousarray(
            (products / np.where(model.is_perfect_fit, np.inf, model.norms)[responses]).T
        )
        baseline = np.ones(len(products)), np.zeros(len(products)), 0.0
        scores = self._candidates.score_groups(terms, products, baseline)
        norms = np.sqrt(scores.effect**2 + scores.rss.clip(0) + 1e-300)
        return np.asarray(np.abs(scores.effect) / norms).T

    def score_pairs(self, pairs: FilteredPairs) -> tuple[PairTests, Flags]:
        """Return the tests computed from the correlations of `pairs`, and a mask of unscored pairs.

        An unscored pair has several columns or cancellation error, and requires explicit
        projection.
        """
        relative_errors = self.first_response_tests.relative_error[pairs.term]
        norms = self._prepared_vectors[0].norms if self._prepared_vectors else self.model.norms
        norms = norms[pairs.response]
        effects = pairs.correlation * norms
        needs_recheck = is_nearly_perfect_fit(
            effects**2, norms**2, self._residual_tolerances[pairs.response], relative_errors
        )
        needs_recheck |= ~(self._has_accurate_sums[pairs.term] & np.isfinite(norms))
        tests = TestBatch(
            effects,
            norms**2 - effects**2,
            1,
            self.df_total - 1,
            self.problem.row_set.n_obs,
            self._candidates.sums.residual_squared_norms[self.problem.terms.starts[pairs.term]],
            relative_errors,
            False,
        )
        is_scored = ~needs_recheck
        scored_tests = tests.select_tests(is_scored)
        return PairTests(
            pairs.term[is_scored], pairs.response[is_scored], scored_tests
        ), needs_recheck
