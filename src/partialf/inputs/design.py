"""Validation and encoding of a call's data into one `Problem`."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from partialf.arrays import Ints
from partialf.errors import Option, ParameterError, TooFewRowsError
from partialf.inference.correlation import Correlation
from partialf.inference.error_model import ErrorModel
from partialf.inference.splits import RowSelection
from partialf.inputs.arguments import CLUSTER_GROUPINGS, Arguments
from partialf.inputs.complete_rows import MissingValueScanner
from partialf.inputs.containers.frames import InputColumns
from partialf.inputs.encoding import terms
from partialf.inputs.encoding.call import CallMetadata
from partialf.inputs.encoding.variables import Variable
from partialf.inputs.encoding.variants import TermVariants, check_sex_adjustment
from partialf.inputs.error_options import (
    RowStructure,
    check_correlation_options,
    resolve_error_model,
)
from partialf.inputs.labelling import LabellingContext
from partialf.inputs.labels import Names, find_labels
from partialf.inputs.missing import MissingValues
from partialf.inputs.plink.frame import GenotypeFrame
from partialf.inputs.responses import Responses, convert_formula_response, require_numeric_column
from partialf.inputs.weights import select_weighted_rows
from partialf.linalg.problem import Problem
from partialf.matrix.genome import Genome
from partialf.options import MISSING_POLICIES, Options
from partialf.runtime.log import logger
from partialf.runtime.pool import ExecutionContext, ProgressReporter
from partialf.search.problem import RowEncoder, SearchProblem
from partialf.search.products import TermPair, append_products
from partialf.sources.allocation import AllocationContext
from partialf.sources.rows import RowSet


class Design:
    """The label-free `problem` of a call, the `encoder` of its columns, and its `responses`.

    `screening` permits several responses and missing="pairwise". `classes` permits class labels as
    the response. If the call has a time index, the rows of `problem` are in ascending time order.
    `X` may be an `Arguments` instance, in which case `y` is not read.

    Under missing="raise", numeric columns are not scanned here: the first pass over X detects NaN,
    and the context from `enter_context` converts the exception to a labelled error.
    """

    correlation: Correlation | None = None
    """The estimate with which `problem` has been decorrelated, if any."""

    def __init__(
        self, X: Any, y: Any, options: Options, screening: bool = False, classes: bool = False
    ) -> None:
        self.options = options
        self._is_screening = screening
        self._allows_classes = classes
        missing_policy = options.missing
        if missing_policy not in MISSING_POLICIES and not (
            screening and missing_policy == "pairwise"
        ):
            raise ParameterError(
                t"{Option('missing')} must be one of {', '.join(MISSING_POLICIES)}, or pairwise in "
                t"a screen; got {missing_policy!r}."
            )
        check_correlation_options(options)
        self._arguments = arguments = X if isinstance(X, Arguments) else Arguments(X, y, options)
        self._inputs = InputColumns(
            [arguments.frame, *arguments.additional_frames], times=arguments.times
        )
        self._dropped_values: MissingValues | None = None
        self.encoder, formula, has_intercept, self._covariates, self._origins = terms.specify_terms(
            arguments, options
        )
        self._response_variables = []
        if formula:
            definitions = formula.response_variables
            indices = arguments.response_indices or range(len(definitions))
            self._response_variables = [Variable(*definitions[index]) for index in indices]
            self._inputs.prefetch_inputs(
                index for variable in self._response_variables for index in variable.inputs.values()
            )
        weights = arguments.precision_weights, arguments.frequencies
        row_set = select_weighted_rows(self._inputs.n_rows, *weights, has_intercept, missing_policy)
        if arguments.times is not None:
            row_set = row_set.sort_rows(arguments.times.values)

        with AllocationContext(options.threads, 0):
            self._evaluate_variables(row_set)
            if formula:
                formula.check_nesting({v.name for v in self._values if v.is_factor})
            self._numeric_matrix = self.encoder.select_numeric_inputs(self._inputs, row_set)
            scanner = self._create_scanner()
            if missing_policy != "raise" or scanner.has_missing_labels(row_set):
                row_set, self._dropped_values = scanner.select_complete_rows(row_set)
            # Stateful transforms must be fitted on the rows that remain after exclusion.
            if row_set is not self._numeric_matrix.row_set:
                self._evaluate_variables(row_set)
                self._numeric_matrix = self._numeric_matrix.select_rows(row_set)
            self.encoder.fit(self._numeric_matrix, self._values)
            self._coded_values = self.encoder.encode_factors(self._values, row_set)
            X = self.encoder.build_matrix(self._numeric_matrix, self._coded_values)
        y = self.responses.values
        if row_set.selection is not None:
            y = y[:, row_set.selection]
        # A fit retains y, so it must not be a view of the caller's array.
        y = np.array(y, np.float64, copy=None if screening or y.flags.owndata else True)
        self.problem = Problem(X, y, self.responses.epsilon, self.encoder.terms, self._covariates)
        if self.problem.terms.parents:
            self.check_marginality(self._covariates, "covariates")
        if not screening:  # A screen adjusts for sex in the partition of each chromosome.
            self.check_sex_adjustment()

    def _evaluate_variables(self, row_set: RowSet) -> None:
        """Evaluate the variables and responses on all input rows, with state from `row_set`."""
        self._values = self.encoder.evaluate_variables(self._inputs, row_set)
        if variables := self._response_variables:
            names = [variable.name for variable in variables]
            columns = [
                convert_formula_response(
                    variable.name, variable.evaluate(self._inputs, None, row_set)
                )
                for variable in variables
            ]
            epsilon = np.array([variable.epsilon for variable in variables])
            responses = Responses.from_columns(names, columns, len(columns) > 1)
            self.responses = responses._replace(epsilon=epsilon)
        else:
            self.responses = self._arguments.responses
        if self.responses.classes and not self._allows_classes:
            require_numeric_column(self.responses.names[0], self.responses.classes)
        allows_many = self._is_screening or self._arguments.response_indices is not None
        if len(self.responses.names) > 1 and not allows_many:
            raise ValueError(
                f"y must have one response; got {len(self.responses.names):,} responses. Pass one "
                "column, or use select_many, screen or screen_hits, which accept several."
            )

    def _create_scanner(self) -> MissingValueScanner:
        """Return a scanner of the current values of the variables and responses."""
        return MissingValueScanner(
            self._arguments,
            self._inputs,
            self.encoder,
            self._covariates,
            self.responses,
            self._numeric_matrix,
            self._values,
            self.options.missing,
            self._is_screening,
        )

    @property
    def labels(self) -> Names:
        """The label of each term."""
        return self.encoder.labels

    @property
    def exposure_term(self) -> int:
        """The index of the term that the option `interact` specifies."""
        name = self.options.interact
        if np.isscalar(name):
            return int(find_labels(self.labels, name, "term")[0])
        return int(self._covariates[-1])

    @property
    def absorbed_terms(self) -> Ints:
        """The indices of the covariates that the option `absorb` specifies."""
        encoder = self.encoder
        blocks = encoder.blocks[encoder.term_blocks.starts[self._covariates]].tolist()
        is_absorbed = [b < 0 and encoder.products[~b].variables[0].is_absorbed for b in blocks]
        return self._covariates[np.array(is_absorbed, np.bool_)]

    @property
    def genotypes(self) -> GenotypeFrame | None:
        """The frame of X, if X is `Genotypes`."""
        frame = self._arguments.frame
        return frame if isinstance(frame, GenotypeFrame) else None

    @cached_property
    def genome(self) -> Genome | None:
        """The chromosome of each candidate and the sex of each input row, if X is `Genotypes`."""
        if self.genotypes is None:
            return None
        return TermVariants(self.genotypes, self.encoder, self.problem.candidates).build_genome()

    def check_sex_adjustment(self) -> None:
        """Raise if a candidate is on chromosome X or Y, and the covariates do not include sex."""
        if self.genome is not None:
            check_sex_adjustment(self.problem, self.genome)

    def get_annotations(self, terms: Ints, row_set: RowSet | None = None) -> dict[str, Any]:
        """Return the variant metadata of `terms` as table columns, if X is `Genotypes`."""
        if self.options.groups is not None or self.genotypes is None:
            return {}
        variants = TermVariants(self.genotypes, self.encoder, terms)
        return variants.compute_annotations(row_set or self.problem.row_set)

    def get_variant_columns(self, terms: Ints) -> dict[str, Any]:
        """Return the `chrom`, `pos` and `allele` of `terms`, if X is `Genotypes`.

        The values are None for a term that is not one variant.
        """
        if self.options.groups is not None or self.genotypes is None:
            return {}
        return TermVariants(self.genotypes, self.encoder, terms).get_identity_columns()

    @property
    def _input_row_set(self) -> RowSet:
        """The included rows, with their weights before any decorrelation."""
        return (self.problem.untransformed or self.problem).row_set

    def _get_group_codes(self, name: str) -> Ints:
        """Return each row's zero-based level of the grouping `name`."""
        codes = self._arguments.groupings[name].codes[self.problem.row_set.indices]
        return np.asarray((np.bincount(codes) > 0).cumsum()[codes] - 1)

    @cached_property
    def error_model(self) -> ErrorModel:
        """The assumptions about the errors that the options and the data imply."""
        arguments = self._arguments
        codes = {name: self._get_group_codes(name) for name in arguments.groupings}
        rows = RowStructure(
            self._input_row_set,
            arguments.frame.n_rows,
            arguments.index,
            arguments.times,
            [codes[name] for name in CLUSTER_GROUPINGS if name in codes],
            codes.get("RandomIntercept"),
            self.genome,
        )
        problem = self.problem.untransformed or self.problem
        error_model = resolve_error_model(self.options, rows, problem.y)
        return error_model.bind_problem(problem, has_classes=bool(self.responses.classes))

    @property
    def search_problem(self) -> SearchProblem:
        """The label-free input of the search drivers."""
        is_stateful = self.encoder.products or self.encoder.means is not None
        fit_encoder = self._fit_encoder_on_split if is_stateful else None
        return SearchProblem(self.problem, self.error_model, fit_encoder, self.correlation)

    def _fit_encoder_on_split(self, train: RowSelection) -> RowEncoder:
        """Fit the encoder on the `train` rows. An unseen level maps to the mean effect."""
        encoder = self.encoder.copy_for_refit()
        values = {
            variable: variable.refit_on_split(
                self._inputs, encoder.means, train.row_set, self._values[original_variable]
            )
            for variable, original_variable in zip(
                encoder.variables, self.encoder.variables, strict=True
            )
        }
        encoder.fit(self._numeric_matrix.select_rows(train.row_set), values)
        split_terms = encoder.terms

        def encode_rows(rows: RowSelection) -> Problem:
            coded_values = encoder.encode_factors(values, rows.row_set, "mean")
            X = encoder.build_matrix(
                self._numeric_matrix.select_rows(rows.row_set), coded_values, True
            )
            y = self.problem.y.take(rows.indices, axis=1)
            return self.problem._replace(X=X, y=y, terms=split_terms)

        return encode_rows

    def replace_problem(self, problem: SearchProblem, pairs: Sequence[TermPair] = ()) -> Design:
        """Return the design of a search's final `problem`, followed by the products of `pairs`."""
        if problem.data is self.problem and not pairs:
            return self
        design = copy(self)
        design.problem = append_products(problem.data, pairs)
        design.correlation = problem.correlation
        if pairs:
            design.encoder = self.encoder.append_interactions(pairs)
            if any(variable.factor for variable in design.encoder.variables):
                design._coded_values = self._coded_values | {
                    variable: variable.evaluate(self._inputs, self.encoder.means)
                    for variable in design.encoder.variables
                    if variable not in self._coded_values
                }
        return design

    @property
    def excluded_rows_note(self) -> str:
        """A sentence that reports the excluded rows and the causes, or "" if there are none."""
        used_count = self.problem.row_set.size
        input_count = self._inputs.n_rows
        if used_count == input_count:
            return ""
        causes = []
        weighted_count = used_count
        if self._dropped_values:
            causes.append(f"missing values in {self._dropped_values.format_column_counts()}")
            weighted_count = len(self._dropped_values.is_incomplete)
        if weighted_count < input_count:
            causes.append(f"a zero or missing weight ({input_count - weighted_count:,})")
        return (
            f"Used {used_count:,} of {input_count:,} rows. "
            f"Excluded rows have {', or '.join(causes)}."
        )

    @property
    def call(self) -> CallMetadata:
        """The metadata of this call that a result stores."""
        name = self.responses.names[0]
        row_set = self._input_row_set
        has_factor_interaction = any(
            variable.factor
            for product in self.encoder.products
            if len(product.variables) > 1
            for variable in product.variables
        )
        coded_values = self._coded_values if has_factor_interaction else {}
        return CallMetadata(
            self.encoder,
            self._origins,
            name if isinstance(name, str) else "the response",
            self.options.threads,
            self._inputs.n_rows,
            self.excluded_rows_note,
            row_set,
            self._arguments.index,
            {variable: values[row_set.indices] for variable, values in coded_values.items()},
            self.correlation,
        )

    def check_marginality(self, terms: Ints, option: str) -> None:
        """Raise if `terms`, the value of `option`, contain an interaction but not its parents."""
        members = set(terms.tolist())
        for term in members:
            if absent_parents := set(self.problem.terms.parents.get(term, ())) - members:
                parent_label = self.labels[min(absent_parents)]
                raise ParameterError(
                    t"{Option(option)} contains the interaction {self.labels[term]!r} without its "
                    t"lower-order term {parent_label!r}. Add {parent_label!r} to {Option(option)}."
                )

    def check_row_count(self, min_df: int) -> None:
        """Raise if fewer than `min_df` degrees of freedom remain after the intercept."""
        row_set = self.problem.row_set
        if row_set.n_obs - row_set.is_centred <= min_df - 1:
            raise TooFewRowsError(
                f"Too few rows: X must have at least {min_df + row_set.is_centred} observations to "
                f"leave a residual degree of freedom; got n_samples = {row_set.n_obs:g}. Add rows, "
                "or check the number of rows excluded by missing values or zero weights."
            )

    def describe_response(self, response: int) -> str:
        """Return the description of the response at index `response`, as a sentence subject."""
        text = str(self.responses.describe_response(response))
        return text[0].upper() + text[1:]

    def enter_context(self, progress: ProgressReporter | None = None) -> ExecutionContext:
        """Return the execution context for `problem`, which adds labels to typed errors."""
        X = self.problem.X
        logger.debug(
            "data: rows=%d, columns=%d, responses=%d, source=%s, backend=%s",
            X.row_set.size,
            X.column_count,
            len(self.problem.y),
            type(X.source).__name__,
            type(X.backend).__name__,
        )
        frame = self._arguments.frame
        element_count = frame.n_rows * len(frame.labels) + self.problem.y.size
        return LabellingContext(
            self.options.threads,
            element_count,
            progress,
            lambda: self._create_scanner().raise_non_finite_error(self.problem),
            self.describe_response,
        )
