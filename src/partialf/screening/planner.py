"""The plan of a screen: its partitions, statistic, orientation and absorbed factors."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.errors import Option, ParameterError, TooFewRowsError
from partialf.inference.correlation import AR, Correlation
from partialf.inference.error_model import ErrorModel
from partialf.linalg.absorption import absorb_factors, find_wide_factors, zero_term_columns
from partialf.linalg.decorrelation import KinshipWhitening
from partialf.linalg.factorization import Factorization
from partialf.linalg.problem import Problem
from partialf.matrix.genome import FEMALE, MALE, UNKNOWN_SEX, has_both_sexes
from partialf.runtime.pool import get_thread_count, map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.candidates import fit_base_model
from partialf.screening.filters.base import count_window_terms
from partialf.screening.statistics.base import ScreenSettings, TestStatistic
from partialf.screening.statistics.classical import ClassicalStatistic
from partialf.screening.statistics.pairwise import iter_complete_problems
from partialf.screening.statistics.sandwich import SandwichStatistic
from partialf.sources.categorical import CategoricalSource

STATISTICS: list[type[TestStatistic]] = [SandwichStatistic, ClassicalStatistic]
"""A screen uses the first statistic that applies to its error model."""

# Pairwise tests store the covariates in memory, including the indicators of a wide factor.
_MAX_COVARIATE_ELEMENTS = 2**27
# The limits on a batch of responses that share one multiplication of X by a kinship's eigenvectors.
_MAX_BATCH_RESPONSES = 256
_MAX_BATCH_NORMS = 2**25
# The limit on the total size of the kinship matrices that are decomposed concurrently.
_MAX_KINSHIP_ELEMENTS = 2**26


class NothingToExplainError(ValueError):
    """The response is constant if the argument is True, and otherwise fitted by the covariates."""


def create_settings(
    error_model: ErrorModel, test_count: int, is_pairwise: bool = False, is_moderated: bool = False
) -> ScreenSettings:
    """Return the settings of a screen with `test_count` tests per response."""
    statistic = next(statistic for statistic in STATISTICS if statistic.applies_to(error_model))
    threshold = error_model.get_calibration_threshold(test_count)
    return ScreenSettings(
        statistic,
        error_model,
        threshold,
        is_pairwise,
        is_moderated,
        has_missing_responses=is_pairwise,
    )


class Partition(NamedTuple):
    """The `responses` and `terms` of a screen that share their rows, covariates and transform.

    `responses` and `terms` are indices into the problem that was partitioned.
    """

    responses: Ints
    problem: Problem
    settings: ScreenSettings
    correlation: Correlation | None = None
    """The estimate with which `problem` has been decorrelated, if any."""
    terms: Ints | None = None
    """The ascending index of each term of `problem`, or None if the terms are unchanged.

    An added covariate has an index after the last original term.
    """
    chromosome: str = ""
    """The name of the chromosome that the kinship omits under ``loco=True``."""

    def restore_terms(self, terms: Ints) -> Ints:
        """Convert indices of the terms of `problem` to indices in the original problem."""
        return terms if self.terms is None else self.terms[terms]

    def select_windows(self, windows: Ints | None) -> Ints | None:
        """Convert the `windows` of the original problem to the responses and terms of `problem`."""
        if windows is None:
            return None
        windows = windows[self.responses]
        return windows if self.terms is None else self.terms.searchsorted(windows)

    def select_responses(self, indices: Ints) -> Partition:
        """Return the partition of the responses at `indices` of `problem`."""
        problem = self.problem.select_responses(indices)
        return self._replace(responses=self.responses[indices], problem=problem)

    def select_terms(self, terms: Ints) -> Partition:
        """Return the partition of the covariates and of the `terms` of `problem`."""
        terms = np.union1d(terms, self.problem.covariates)
        if len(terms) == self.problem.terms.count:
            return self
        problem = self.problem.select_terms(terms)
        return self._replace(problem=problem, terms=self.restore_terms(terms))


def partition_tests(
    problem: Problem,
    settings: ScreenSettings,
    requires_complete_rows: bool = False,
    windows: Ints | None = None,
) -> Iterator[Partition]:
    """Yield partitions with independent errors: by chromosome, and then by response.

    A response is in several partitions if its candidates require different models. The partitions
    may omit the tests outside `windows`, which has the format of `match_windows`.
    """
    for partition in partition_by_chromosome(problem, settings, windows):
        yield from partition_by_response(partition, requires_complete_rows, windows)


def partition_by_chromosome(
    problem: Problem, settings: ScreenSettings, windows: Ints | None = None
) -> Iterator[Partition]:
    """Yield each set of candidates that requires separate rows, covariates or a kinship.

    As in ``plink2 --glm``, chromosome X is adjusted for sex on the rows of known sex if both sexes
    occur. Chromosome Y is tested on the rows that are not female, if a male occurs. Under
    ``loco=True``, each chromosome is a partition. A partition omits the responses that have no
    observed rows, or no tests in `windows`.
    """
    partitions = _iter_chromosome_partitions(problem, settings, windows)
    if not settings.error_model.is_loco or settings.has_missing_responses:
        yield from partitions
        return
    # An eigendecomposition uses one thread, so the kinships of several chromosomes are decomposed
    # concurrently.
    max_batch_size = max(_MAX_KINSHIP_ELEMENTS // problem.row_set.size**2, 1)
    for batch in batched(partitions, min(get_thread_count(), max_batch_size), strict=False):
        yield from map_parallel(_decompose_kinship, batch, "chromosomes")


def _decompose_kinship(partition: Partition) -> Partition:
    error_model = partition.settings.error_model.decompose_kinship(partition.problem.row_set)
    return partition._replace(settings=partition.settings._replace(error_model=error_model))


def _iter_chromosome_partitions(
    problem: Problem, settings: ScreenSettings, windows: Ints | None
) -> Iterator[Partition]:
    error_model, genome = settings.error_model, settings.error_model.genome
    original_partition = Partition(np.arange(len(problem.y)), problem, settings)
    if genome is None:
        yield original_partition
        return
    needs_sex = genome.is_x & has_both_sexes(genome.sex)
    excludes_females = genome.is_y & (genome.sex != MALE).any()
    keys = needs_sex + 2 * excludes_females
    if error_model.is_loco:
        keys += 4 * genome.chromosomes
    elif not keys.any():
        yield original_partition
        return
    candidates, sex = problem.candidates, genome.sex[problem.row_set.indices]
    for key, first_index in zip(*np.unique(keys, return_index=True), strict=True):
        terms, chromosome = candidates[keys == key], genome.chromosomes.item(first_index)
        partition = original_partition.select_terms(terms)._replace(
            settings=settings._replace(error_model=error_model.select_chromosome(chromosome)),
            chromosome=genome.chromosome_names[chromosome] if error_model.is_loco else "",
        )
        is_included = np.ones(len(sex), np.bool_)
        if needs_sex[first_index]:
            partition = _append_covariate(partition, 1.0 * (genome.sex == MALE), problem)
            is_included = sex != UNKNOWN_SEX
        if excludes_females[first_index]:
            is_included &= (sex != FEMALE) & (MALE in genome.sex)
        is_missing = np.isnan(problem.y) & settings.has_missing_responses
        is_tested = (is_included & ~is_missing).any(axis=1)
        if windows is not None:
            is_tested &= count_window_terms(terms, windows) > 0
        if not is_tested.any():
            continue
        if not is_tested.all():
            partition = partition.select_responses(np.flatnonzero(is_tested))
        if not is_included.all():
            partition = _select_rows_by_sex(partition, np.flatnonzero(is_included))
        yield partition


def _append_covariate(partition: Partition, values: Floats, original_problem: Problem) -> Partition:
    """Return `partition` with a covariate that has one of `values` per input row.

    The covariate may fit a response perfectly. The tests of such a response report a status instead
    of raising an error.
    """
    terms = partition.restore_terms(np.arange(partition.problem.terms.count))
    return partition._replace(
        problem=partition.problem.append_covariate(values),
        settings=partition.settings._replace(requires_testable_response=False),
        terms=np.append(terms, original_problem.terms.count),
    )


def _select_rows_by_sex(partition: Partition, rows: Ints) -> Partition:
    """Return `partition` on the `rows` whose sex permits the tests of its chromosome."""
    problem, error_model = partition.problem, partition.settings.error_model
    is_hac = error_model.sandwich is not None and error_model.sandwich.kind == "HAC"
    if is_hac or isinstance(error_model.correlation, AR):
        option = Option("cov", "HAC") if is_hac else Option("correlation", AR)
        raise ParameterError(
            t"{option} requires consecutive rows, but the tests of chromosome X or Y exclude "
            t"{problem.row_set.size - len(rows):,} rows by sex. Select the autosomes with "
            t"{Option('chromosomes')} of filter_variants."
        )
    return partition._replace(
        problem=problem.select_rows(rows, problem.row_set.select_rows(rows)),
        settings=partition.settings.select_rows(rows),
    )


def partition_by_response(
    partition: Partition, requires_complete_rows: bool = False, windows: Ints | None = None
) -> Iterator[Partition]:
    """Divide `partition` into the responses that require separate rows or a separate transform.

    Under a correlation model, each response has a separate estimate. The pipeline accepts missing
    responses, so they are otherwise partitioned only if the caller `requires_complete_rows`.
    """
    is_correlated = partition.settings.error_model.correlation is not None
    partitions: Iterable[Partition] = [partition]
    if partition.settings.has_missing_responses and (is_correlated or requires_complete_rows):
        partitions = (
            partition._replace(
                responses=partition.responses[pattern.responses],
                problem=pattern.problem,
                settings=pattern.settings,
            )
            for pattern in partition_by_missing_pattern(partition.problem, partition.settings)
        )
    if not is_correlated:
        yield from partitions
        return
    for complete_partition in partitions:
        for batch in _split_response_batches(complete_partition, windows):
            yield from _decorrelate_responses(batch, windows)


def _select_window_terms(partition: Partition, windows: Ints | None) -> Partition:
    """Return `partition` without the terms that are outside the outer bounds of every window."""
    bounds = partition.select_windows(windows)
    if bounds is None:
        return partition
    first_term = bounds.min()
    depth_changes = np.zeros(bounds.max() - first_term + 1, np.int64)
    np.add.at(depth_changes, bounds[:, 0] - first_term, 1)
    np.add.at(depth_changes, bounds[:, -1] - first_term, -1)
    return partition.select_terms(first_term + np.flatnonzero(depth_changes.cumsum()))


def _split_response_batches(partition: Partition, windows: Ints | None) -> Iterator[Partition]:
    """Yield batches of responses with nearby `windows`, each with only the terms that it tests."""
    problem, bounds = partition.problem, partition.select_windows(windows)
    responses, column_count = np.arange(len(problem.y)), problem.X.column_count
    if bounds is not None:
        responses = np.flatnonzero(count_window_terms(problem.candidates, bounds))
        responses = responses[bounds[responses, 0].argsort(kind="stable")]
        max_width = int(np.ptp(problem.terms.starts[bounds], axis=1).max())
        column_count = min(column_count, _MAX_BATCH_RESPONSES * max_width)
    if not len(responses):
        return
    batch_size = min(_MAX_BATCH_NORMS // max(column_count, 1), _MAX_BATCH_RESPONSES)
    for batch in split_range(len(responses), batch_size):
        yield _select_window_terms(partition.select_responses(responses[batch]), windows)


def _decorrelate_responses(batch: Partition, windows: Ints | None) -> Iterator[Partition]:
    """Yield each response of `batch`, decorrelated with a separate estimate."""
    problem, error_model = batch.problem, batch.settings.error_model
    partitions = [batch.select_responses(index) for index in np.arange(len(problem.y))[:, None]]
    estimates = [
        error_model.estimate_transform(partition.problem, problem.covariates)
        for partition in partitions
    ]
    whitenings = [
        transform for transform, _ in estimates if isinstance(transform, KinshipWhitening)
    ]
    squared_norms: Iterable[Floats | None] = [None] * len(partitions)
    if whitenings:
        squared_norms = KinshipWhitening.compute_shared_squared_norms(problem.X, whitenings)
    for partition, (transform, estimate), norms in zip(
        partitions, estimates, squared_norms, strict=True
    ):
        decorrelated_problem = partition.problem.transform_rows(transform, norms)
        yield _select_window_terms(
            partition._replace(problem=decorrelated_problem, correlation=estimate), windows
        )


def partition_by_missing_pattern(problem: Problem, settings: ScreenSettings) -> Iterator[Partition]:
    """Yield each group of responses that have the same missing rows, on its observed rows."""
    settings = settings._replace(has_missing_responses=False)
    for group, rows, complete_problem in iter_complete_problems(problem):
        yield Partition(to_index_array(group), complete_problem, settings.select_rows(rows))


def should_transpose(problem: Problem, settings: ScreenSettings) -> bool:
    """Return whether a screen of a 2-D y should pass over the responses instead of over X.

    The transposed orientation also computes the coefficient of each level of a factor.
    """
    terms = problem.terms
    if settings.error_model.correlation is not None or terms.adjustment_counts is not None:
        return False
    width = len(terms.get_columns(problem.candidates))
    if not 0 < width <= get_block_sizes().max_small_design_columns:
        return False
    if width > len(problem.y) and terms.all_single_column:
        return False
    if not settings.is_pairwise:
        return True
    if find_wide_factors(problem):
        return False
    moments = problem.X.backend.compute_moments(problem.row_set.sqrt_weights[None])
    return not np.isnan(moments.squares).any()


class FactorPlan(NamedTuple):
    """The treatment of the wide factors in a screen, which never builds their indicators."""

    problem: Problem
    """The problem with the wide covariates absorbed."""
    narrow_problem: Problem
    """The problem before absorption. Each wide factor is one column of zeros."""
    absorbed_factors: dict[int, CategoricalSource]
    tested_factors: dict[int, CategoricalSource]
    """The wide candidates, which are tested by absorption."""


def plan_factors(problem: Problem, settings: ScreenSettings) -> FactorPlan:
    """Absorb the wide covariates and separate the wide candidates, if `settings` permit."""
    absorbed_factors, tested_factors = {}, {}
    if settings.is_pairwise:
        _check_covariate_size(problem)
    if factors := find_wide_factors(problem):
        covariates = problem.covariates.tolist()
        if not settings.is_pairwise:  # The level means would differ between tests.
            absorbed_factors = {term: factors[term] for term in covariates if term in factors}
        if settings.statistic.is_classical:
            tested_factors = {
                term: factor for term, factor in factors.items() if term not in covariates
            }
    if not (absorbed_factors or tested_factors):
        return FactorPlan(problem, problem, absorbed_factors, tested_factors)
    narrow_problem = zero_term_columns(problem, [*absorbed_factors, *tested_factors])
    return FactorPlan(
        absorb_factors(narrow_problem, absorbed_factors.values()),
        narrow_problem,
        absorbed_factors,
        tested_factors,
    )


def _check_covariate_size(problem: Problem) -> None:
    width = len(problem.terms.get_columns(problem.covariates))
    is_wide = width > get_block_sizes().max_narrow_factor_columns
    if is_wide and width * problem.row_set.size > _MAX_COVARIATE_ELEMENTS:
        raise ParameterError(
            t"With {Option('missing', 'pairwise')}, the limit on {Option('covariates')} is "
            t"{_MAX_COVARIATE_ELEMENTS:,} elements; got {width:,} columns of "
            t"{problem.row_set.size:,} rows. Use {Option('missing', 'mean')} or "
            t"{Option('missing', 'drop')}, which absorb a wide factor."
        )


def fit_testable_responses(
    problem: Problem, is_required: bool = False
) -> tuple[Ints, Problem, Factorization]:
    """Return the responses that have a residual on the covariates, their problem and base model.

    If `is_required`, raise instead of returning no response.
    """
    model, row_set = fit_base_model(problem), problem.row_set
    is_rounding = model.norms <= np.maximum(model.residual_tolerances, model.response_tolerances)
    if not np.count_nonzero(is_rounding):
        return np.arange(len(is_rounding)), problem, model
    if is_required and model.rank >= row_set.df_total:
        raise TooFewRowsError(
            t"Too few rows: {Option('covariates')} leave no residual degree of freedom on "
            t"{row_set.n_obs:g} observations; got a model of rank "
            t"{model.rank + row_set.absorbed_rank}, including any intercept and absorbed levels. "
            t"Use fewer covariates, or more rows."
        )
    fitted_norms = np.linalg.norm(model.effects[:, int(row_set.is_centred) :], axis=1)
    is_constant = np.hypot(fitted_norms, model.norms) <= model.response_tolerances
    testable_responses = (~(is_constant | model.is_perfect_fit)).nonzero()[0]
    if is_required and not len(testable_responses):
        is_absorbed = row_set.absorbed_rank and np.ptp((problem.untransformed or problem).y)
        raise NothingToExplainError(is_constant[0] and not is_absorbed)
    return (
        testable_responses,
        problem.select_responses(testable_responses),
        model.copy(testable_responses),
    )
