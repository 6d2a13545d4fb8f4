"""Validation of the error-model options, and their resolution to one `ErrorModel`."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference.correlation import AR, RandomIntercept
from partialf.inference.error_model import ErrorModel
from partialf.inference.kinship import Kinship
from partialf.inference.sandwich import Sandwich
from partialf.inputs.containers.times import Times, has_mostly_distinct_times
from partialf.matrix.genome import Genome
from partialf.options import HC_COVARIANCE_TYPES, Options
from partialf.sources.rows import RowSet


class RowStructure(NamedTuple):
    """The rows of a call, and the order and groups that determine which errors are dependent."""

    row_set: RowSet
    """The included rows, in time order unless `times` is None."""
    input_row_count: int
    row_labels: Any
    """The index or sample ids of the input rows, or None."""
    times: Times | None
    clusters: list[Ints]
    """The zero-based cluster of each row of `row_set`, for each of up to two dimensions."""
    groups: Ints | None
    """The zero-based `RandomIntercept` level of each row of `row_set`."""
    genome: Genome | None = None
    """The chromosome of each candidate and the sex of each input row, if X is genotypes."""


def check_correlation_options(options: Options) -> None:
    """Raise if `options.correlation` is not a model, or conflicts with another option."""
    model = options.correlation
    if model is None:
        return
    if not isinstance(model, AR | RandomIntercept | Kinship):
        raise ParameterError(
            t"{Option('correlation')} must be pf.AR(), pf.RandomIntercept(labels) or "
            t"pf.Kinship(K); got {type(model).__name__}. Pass an instance of one of these classes."
        )
    correlation = Option("correlation", type(model))
    if options.missing == "pairwise":
        raise ParameterError(
            t"{correlation} requires the same rows in every test; got "
            t"{Option('missing', 'pairwise')}. Use {Option('missing', 'mean')} or "
            t"{Option('missing', 'drop')}."
        )
    if options.absorb is not None:
        raise ParameterError(
            t"{correlation} cannot be combined with {Option('absorb')}. Make the factor a term, or "
            t"use {Option('clusters')} instead."
        )
    for name in ("cov", "clusters"):
        if getattr(options, name) is not None:
            raise ParameterError(
                t"{correlation} cannot be combined with {Option(name)}, which assumes no model of "
                t"the errors. Remove one of the two options."
            )
    if options.frequencies is not None and not isinstance(model, RandomIntercept):
        raise ParameterError(
            t"{correlation} requires one row per observation, so it cannot be combined with "
            t"{Option('frequencies')}. Repeat the rows instead."
        )


def _is_one_series(periods: Ints) -> bool:
    """Return whether the sorted time ranks `periods` are mostly distinct (a single series)."""
    return has_mostly_distinct_times(periods.item(-1) + 1, len(periods))


def _find_gap(rows: RowStructure, used_rows: Ints) -> int | None:
    """Return an input row within the time range of `used_rows` that is not in `used_rows`."""
    if not 0 < len(used_rows) < rows.input_row_count:
        return None
    input_rows = np.arange(rows.input_row_count)
    is_gap = (used_rows.min() < input_rows) & (input_rows < used_rows.max())
    if rows.times is not None:  # A row without a time is located by its input order.
        positions = rows.times.compute_order().argsort()
        is_inside = (positions[used_rows[0]] < positions) & (positions < positions[used_rows[-1]])
        is_gap = np.where(rows.times.is_missing, is_gap, is_inside)
    is_gap[used_rows] = False
    return int(is_gap.argmax()) if is_gap.any() else None


def _check_series(option: Option, rows: RowStructure, periods: Ints | None, y: Floats) -> None:
    """Raise unless each response in `y` is one series without gaps, as `option` requires."""
    if periods is not None and not _is_one_series(periods):
        raise ParameterError(
            t"{option} requires one time series; got {len(periods):,} rows with "
            t"{periods[-1] + 1:,} distinct times. For a panel, replace that option by "
            t"{Option('clusters')} with the unit's column, or with the columns of unit and time. "
            t"If the rows are one series in input order, pass the row numbers as {Option('time')}."
        )
    indices = rows.row_set.indices
    incomplete_responses = y[np.isnan(y).any(axis=1)] if len(y) > 1 else y[:0]
    for used_rows in (indices, *(indices[~np.isnan(values)] for values in incomplete_responses)):
        if (gap := _find_gap(rows, used_rows)) is not None:
            raise ParameterError(
                t"{option} requires consecutive rows, but row {gap} (counting from 0) has a "
                t"missing value or zero weight, which leaves a gap in the series. Impute that row, "
                t"or fit one range of complete rows."
            )


def _resolve_sandwich(options: Options, row_set: RowSet, clusters: list[Ints]) -> Sandwich | None:
    cov, lags, hac = options.cov, options.lags, Option("cov", "HAC")
    if cov not in (None, *HC_COVARIANCE_TYPES, "HAC"):
        raise ParameterError(
            t"{Option('cov')} must be one of {', '.join(HC_COVARIANCE_TYPES)} and HAC; got {cov!r}."
        )
    if lags is not None and cov != "HAC":
        raise ParameterError(
            t"{Option('lags', lags)} requires {hac}; got {cov or 'the classical covariance'}. Pass "
            t"{hac}, or remove {Option('lags')}."
        )
    if clusters:
        if cov:
            raise ParameterError(
                t"{Option('clusters')} is already robust to unequal variances, and cannot be "
                t"combined with {Option('cov', cov)}. Remove {Option('cov')}."
            )
        if not all(codes.any() for codes in clusters):
            raise ParameterError(
                t"{Option('clusters')} must have at least 2 distinct labels; got one cluster. "
                t"Remove {Option('clusters')}, or pass a finer grouping: clustered standard errors "
                t"are reliable from about 30 clusters."
            )
        second_clusters = clusters[1] if len(clusters) > 1 else None
        return Sandwich("CR1", clusters=clusters[0], second_clusters=second_clusters)
    if cov != "HAC":
        return Sandwich(cov) if cov else None
    if row_set.frequencies is not None:
        raise ParameterError(
            t"{hac} requires one row per observation, so it cannot be combined with "
            t"{Option('frequencies')}. Repeat the rows instead."
        )
    if lags is None:
        lags = int(4 * (row_set.size / 100) ** (2 / 9))
    if not isinstance(lags, Integral) or not 0 <= lags < row_set.size:
        raise ParameterError(
            t"{Option('lags')} must be an integer from 0 to {row_set.size - 1:,}; got {lags!r}. "
            t"Omit {Option('lags')} to use the default."
        )
    return Sandwich(cov, int(lags))


def _check_chromosomes(genome: Genome | None) -> None:
    """Raise unless each candidate is on one chromosome, as ``loco=True`` requires."""
    if genome is None:
        raise ParameterError(
            t"{Option('loco', True)} requires the chromosome of each candidate, so X must be "
            t"Genotypes; got another type. Pass the result of read_bed or read_pgen as X, or "
            t"compute the kinship with {Option('loco', False)}."
        )
    if invalid_count := np.count_nonzero(genome.chromosomes < 0):
        raise ParameterError(
            t"{Option('loco', True)} requires each candidate to be on exactly one chromosome; got "
            t"{invalid_count:,} candidates that are not. Divide their {Option('groups')} by "
            t"chromosome, or compute the kinship with {Option('loco', False)}."
        )


def resolve_error_model(options: Options, rows: RowStructure, y: Floats) -> ErrorModel:
    """Return the error model that `options` and `rows` imply. `y` is (responses, rows)."""
    correlation = options.correlation
    periods = rows.times and rows.times.compute_ranks(rows.row_set.indices)
    sandwich = _resolve_sandwich(options, rows.row_set, rows.clusters)
    if isinstance(correlation, AR):
        _check_series(Option("correlation", AR), rows, periods, y)
    if options.cov == "HAC":
        _check_series(Option("cov", "HAC"), rows, periods, y)
    if isinstance(correlation, Kinship):
        if correlation._is_loco:
            _check_chromosomes(rows.genome)
        correlation = correlation._align_rows(rows.row_labels, rows.input_row_count, rows.row_set)
    if rows.groups is not None and not rows.groups.any():
        raise ParameterError(
            t"{Option('correlation', RandomIntercept)} requires at least 2 distinct labels; got "
            t"one group. Remove {Option('correlation')}, or pass labels that distinguish the "
            t"groups."
        )
    return ErrorModel(
        is_calibrated=options.calibrate,
        is_serial=correlation is None and periods is not None and _is_one_series(periods),
        sandwich=sandwich,
        correlation=correlation,
        groups=rows.groups,
        periods=periods,
        genome=rows.genome,
    )
