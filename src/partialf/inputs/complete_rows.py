"""Selection of the rows that are complete under the missing-value policy."""

import inspect
import warnings
from copy import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from partialf.arrays import NO_INDICES, Ints
from partialf.errors import ParameterError, ParameterWarning
from partialf.inputs.arguments import Arguments
from partialf.inputs.containers.frames import InputColumns
from partialf.inputs.encoding.encoder import Encoder
from partialf.inputs.encoding.variables import Variable
from partialf.inputs.encoding.variants import TermVariants
from partialf.inputs.factors import Labels, is_missing
from partialf.inputs.missing import (
    InputDescription,
    MissingValues,
    find_missing_values,
    suggest_missing_policies,
    summarize_missing_mask,
)
from partialf.inputs.plink.frame import GenotypeFrame
from partialf.inputs.responses import Responses
from partialf.linalg.problem import Problem
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.genome import FEMALE
from partialf.sources.rows import RowSet


class MissingValueScanner(NamedTuple):
    """Locates the missing and non-finite values in the evaluated inputs of a call."""

    arguments: Arguments
    inputs: InputColumns
    encoder: Encoder
    covariates: Ints
    """The indices of the terms that are in every model."""
    responses: Responses
    numeric_matrix: DesignMatrix
    """The numeric input columns, before imputation."""
    values: dict[Variable, Any]
    """The value of each factor and formula expression on all input rows."""
    policy: str
    """The value of the option `missing`."""
    is_screening: bool

    def has_missing_labels(self, row_set: RowSet) -> bool:
        """Return whether a factor, a grouping or the time has a missing value in `row_set`."""
        times = self.arguments.times
        if times is not None and times.is_missing[row_set.indices].any():
            return True
        return any(
            column.codes.min() < 0 and is_missing(column)[row_set.indices].any()
            for column in (*self.values.values(), *self.arguments.groupings.values())
            if isinstance(column, Labels)
        )

    def find_missing_values(self, row_set: RowSet) -> MissingValues:
        """Return the missing values that make a row incomplete under the missing-value policy."""
        encoder = self.encoder
        inputs = self.numeric_matrix, self.values
        reports = []
        response_matrix = DesignMatrix.from_array(self.responses.values.T, row_set)
        response_report = find_missing_values(response_matrix, self.responses.describe_response)
        if self.policy == "pairwise":
            reports.append(encoder.find_missing_values(*inputs, self.covariates))
            if self.responses.classes:
                reports.append(response_report)
        elif self.policy == "mean":
            # A formula expression can produce NaN from imputed inputs, as a lag does in row 0.
            computed_terms = NO_INDICES
            if self.arguments.formula is not None:
                computed_terms = (encoder.blocks[encoder.term_blocks.starts[:-1]] < 0).nonzero()[0]
            if len(self.responses.names) > 1:  # Complete rows are determined per response.
                is_empty = np.isnan(self.responses.values).all(axis=0)[row_set.indices]
                response_report = summarize_missing_mask(
                    InputDescription("every response"), is_empty
                )
            reports += [
                response_report,
                encoder.find_missing_values(*inputs, computed_terms, False),
                self._find_missing_covariates(row_set),
            ]
        else:
            reports += [response_report, *self._find_missing_predictors(row_set)]
        for name, labels in self.arguments.groupings.items():
            reports.append(
                summarize_missing_mask(InputDescription(name), is_missing(labels)[row_set.indices])
            )
        if (times := self.arguments.times) is not None:
            is_undated = times.is_missing[row_set.indices]
            reports.append(summarize_missing_mask(InputDescription("the time"), is_undated))
        return MissingValues.merge_reports(row_set.size, reports)

    def _find_missing_predictors(self, row_set: RowSet) -> list[MissingValues]:
        """Return the missing values of all terms. A screen ignores female calls on Y."""
        encoder, frame, matrix = self.encoder, self.arguments.frame, self.numeric_matrix
        includes_factors = self.policy != "level"
        if not (self.is_screening and isinstance(frame, GenotypeFrame) and frame.is_haploid.any()):
            return [encoder.find_missing_values(matrix, self.values, None, includes_factors)]
        terms = np.arange(encoder.term_blocks.count)
        is_y_candidate = TermVariants(frame, encoder, terms).match_terms("Y")
        is_y_candidate[self.covariates] = False
        y_terms, other_terms = terms[is_y_candidate], terms[~is_y_candidate]
        reports = [encoder.find_missing_values(matrix, self.values, other_terms, includes_factors)]
        if len(rows := np.flatnonzero(frame.sex[row_set.indices] != FEMALE)):
            matrix = matrix.select_rows(row_set.select_rows(rows))
            y_report = encoder.find_missing_values(matrix, self.values, y_terms, includes_factors)
            is_incomplete = np.zeros(row_set.size, np.bool_)
            is_incomplete[rows] = y_report.is_incomplete
            reports.append(y_report._replace(is_incomplete=is_incomplete))
        return reports

    def _find_missing_covariates(self, row_set: RowSet) -> MissingValues:
        """Return the missing values of the covariates before imputation.

        An imputed covariate would leave part of its confounding in the residuals.
        """
        encoder = self.encoder
        values = {}
        for block in encoder.get_blocks(self.covariates):
            for variable in encoder.products[~block].variables if block < 0 else ():
                # Evaluation overwrites the fitted state, so it runs on a copy.
                values[variable] = replace(variable).evaluate(self.inputs, None, row_set)
        return encoder.find_missing_values(self.numeric_matrix, values, self.covariates)

    def select_complete_rows(self, row_set: RowSet) -> tuple[RowSet, MissingValues | None]:
        """Return the complete rows of `row_set`, and the report of any missing values.

        Warn if more than half of the rows are incomplete.
        """
        missing_values = self.find_missing_values(row_set)
        if self.policy == "raise":
            raise missing_values.build_error(self.is_screening)
        if not missing_values.counts:
            return row_set, None
        complete_rows = (~missing_values.is_incomplete).nonzero()[0]
        if 2 * len(complete_rows) < row_set.size:
            message = (
                t"Only {missing_values.format_row_count()}. The most missing values are in "
                t"{missing_values.format_column_counts()}. "
                t"{suggest_missing_policies(self.is_screening)}"
            )
            if len(complete_rows) < 2:
                raise ParameterError(message)
            warnings.warn(ParameterWarning(message), stacklevel=_find_caller_stack_level())
        return row_set.select_rows(complete_rows), missing_values

    def raise_non_finite_error(self, problem: Problem) -> NoReturn:
        """Locate the value that caused a `NonFiniteValueError`, and raise an error naming it."""
        missing_values = self.find_missing_values(problem.row_set)
        if self.policy in ("pairwise", "mean"):  # The scan raises on infinity.
            self.encoder.find_missing_values(self.numeric_matrix, self.values)
        if missing_values.counts:
            raise missing_values.build_error(self.is_screening) from None
        response_matrix = DesignMatrix.from_array(self.responses.values.T, problem.row_set)
        raise ValueError(
            "A product of variables or weights is too large or too small for float64; got weighted "
            f"column norms {_format_norm_range(problem.X)} in X, and "
            f"{_format_norm_range(response_matrix)} in y. Rescale the columns of X, y or weights "
            "to magnitudes near 1."
        ) from None


def _format_norm_range(X: DesignMatrix) -> str:
    """Return the range of the weighted norms of the columns of `X`, ignoring NaN."""
    _, squares, _, _ = X.backend.compute_moments(X.row_set.unit_constant[None])
    norms = np.sqrt(squares)
    minimum = np.fmin.reduce(norms, initial=np.nan)
    maximum = np.fmax.reduce(norms, initial=np.nan)
    return f"of {minimum:.3g}" if minimum == maximum else f"from {minimum:.3g} to {maximum:.3g}"


def _find_caller_stack_level() -> int:
    """Return the `stacklevel` of the first frame outside this package."""
    frame = inspect.currentframe()
    level = 0
    while frame and frame.f_globals.get("__name__", "").startswith("partialf."):
        frame = frame.f_back
        level += 1
    return level
