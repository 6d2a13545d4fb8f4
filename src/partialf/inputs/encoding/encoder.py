"""Encoding labelled inputs as design matrix columns, for arrays, tables, groups and formulas.

An encoder is fitted once on the training rows and reused for prediction. The encoder stores no
rows.
"""

from collections.abc import Hashable, Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.frames import InputColumns
from partialf.inputs.encoding.variables import Product, Variable
from partialf.inputs.factors import Factor, Labels, is_missing
from partialf.inputs.labels import Names, concatenate_labels
from partialf.inputs.missing import MissingValues, find_missing_values, summarize_missing_mask
from partialf.matrix.design_matrix import DesignMatrix, concatenate_blocks, concatenate_matrices
from partialf.matrix.terms import Terms
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import RowSet

_MAX_MATERIALIZED_ELEMENTS = 2**29

type VariableValues = dict[Variable, Any]
"""The evaluated or coded values of each variable, with one entry per row."""


@dataclass
class Encoder:
    """The mapping from inputs to terms. A term is one column *block*, or several under `groups`.

    A block i ≥ 0 is numeric input i, which is read without a copy or a per-column Python object.
    A block i < 0 is ``products[~i]``, which is computed: a factor, an expression or an interaction.
    """

    input_names: Names
    """The input names."""
    labels: Names
    """The term labels."""
    blocks: Ints
    """The blocks of all terms, in design matrix order."""
    term_blocks: Terms
    """The block range and the parent terms of each term."""
    products: list[Product] = field(default_factory=list)
    missing: str = "raise"
    means: Floats | None = None
    """The imputation value of each numeric input under missing="mean"."""

    @property
    def variables(self) -> list[Variable]:
        """The distinct variables of all products."""
        return list(dict.fromkeys(v for product in self.products for v in product.variables))

    @property
    def _numeric_inputs(self) -> Ints:
        return self.blocks[self.blocks >= 0]

    def get_blocks(self, terms: Sequence[int] | Ints) -> list[int]:
        """Return the blocks of `terms`, in order."""
        return list(self.blocks[self.term_blocks.get_columns(np.asarray(terms, np.int64))].tolist())

    def get_input_indices(self, terms: Sequence[int] | Ints) -> list[int]:
        """Return the distinct indices of the inputs that `terms` read, in order of first use."""
        inputs: list[int] = []
        for block in self.get_blocks(terms):
            if block >= 0:
                inputs.append(block)
            else:
                for variable in self.products[~block].variables:
                    inputs.extend(variable.inputs.values())
        return list(dict.fromkeys(inputs))

    def get_column_names(self, terms: Sequence[int] | Ints) -> list[Hashable]:
        """Return the names of the design matrix columns of `terms`."""
        names: list[Hashable] = []
        for block in self.get_blocks(terms):
            names += self.products[~block].column_names if block < 0 else [self.input_names[block]]
        return names

    @property
    def block_widths(self) -> Ints:
        """The column count of each block."""
        widths = np.ones(len(self.blocks), np.int64)
        is_computed = self.blocks < 0
        widths[is_computed] = [self.products[~b].width for b in self.blocks[is_computed].tolist()]
        return widths

    @property
    def terms(self) -> Terms:
        """The design matrix column range of each term."""
        if not self.products:
            return self.term_blocks
        starts = np.append(0, self.block_widths.cumsum())[self.term_blocks.starts]
        return Terms(self.term_blocks.count, starts, self.term_blocks.parents)

    def append_terms(self, other: Encoder) -> Encoder:
        """Return a copy with the terms of `other`, whose inputs must extend `input_names`."""
        blocks = np.where(other.blocks < 0, other.blocks - len(self.products), other.blocks)
        means = other.means
        if self.means is not None and means is not None:
            means = np.append(self.means, means[len(self.means) :])
        return Encoder(
            other.input_names,
            concatenate_labels([self.labels, other.labels]),
            np.concatenate((self.blocks, blocks)),
            self.term_blocks.append_terms(other.term_blocks),
            self.products + other.products,
            self.missing,
            means,
        )

    def select_terms(self, terms: Sequence[int], inputs: Sequence[int]) -> Encoder:
        """Return a prediction-only encoder of `terms`, with `inputs` renumbered from zero."""
        new_indices = {old_index: index for index, old_index in enumerate(inputs)}
        blocks = self.get_blocks(terms)
        products = [self.products[~block] for block in blocks if block < 0]
        copies = {
            variable: replace(
                variable,
                inputs={name: new_indices[index] for name, index in variable.inputs.items()},
                source_code=None,
            )
            for product in products
            for variable in product.variables
        }
        product_indices = count()
        return Encoder(
            [self.input_names[index] for index in inputs],
            [self.labels[term] for term in terms],
            to_index_array(~next(product_indices) if b < 0 else new_indices[b] for b in blocks),
            self.term_blocks.select_terms(to_index_array(terms)),
            [product.replace_variables(copies) for product in products],
            self.missing,
            None if self.means is None else self.means[list(inputs)],
        )

    def copy_for_refit(self) -> Encoder:
        """Return a copy that can be refitted without modifying this encoder."""
        copies = {variable: replace(variable) for variable in self.variables}
        return replace(
            self,
            products=[product.replace_variables(copies) for product in self.products],
            means=None if self.means is None else self.means.copy(),
        )

    def evaluate_variables(
        self, inputs: InputColumns, training_rows: RowSet | None = None
    ) -> VariableValues:
        """Evaluate each variable on all rows, after fitting it to `training_rows` if not None."""
        inputs.prefetch_inputs(j for variable in self.variables for j in variable.inputs.values())
        return {v: v.evaluate(inputs, self.means, training_rows) for v in self.variables}

    def select_numeric_inputs(self, inputs: InputColumns, row_set: RowSet) -> DesignMatrix:
        """Return a zero-copy view of the numeric blocks, without imputation."""
        return inputs.build_matrix(self._numeric_inputs if self.products else self.blocks, row_set)

    def find_missing_values(
        self,
        numeric_matrix: DesignMatrix,
        values: VariableValues,
        terms: Ints | None = None,
        include_factors: bool = True,
    ) -> MissingValues:
        """Find the missing values of `terms` (default: all) in `numeric_matrix` and `values`."""
        inputs = self._numeric_inputs
        row_set = numeric_matrix.row_set
        if terms is not None:
            blocks = self.get_blocks(terms)
            is_selected = np.isin(inputs, blocks)
            numeric_matrix = numeric_matrix.select_columns(np.flatnonzero(is_selected))
            inputs = inputs[is_selected]
            values = {v: values[v] for b in blocks if b < 0 for v in self.products[~b].variables}
        results = []
        if len(inputs):
            results.append(
                find_missing_values(
                    numeric_matrix, lambda column: self.input_names[inputs.item(column)]
                )
            )
        for variable, value in values.items():
            if not isinstance(value, Labels):
                names = [variable.name] * value.shape[1]
                matrix = concatenate_blocks([value], row_set)
                results.append(find_missing_values(matrix, names.__getitem__))
            elif include_factors:
                results.append(
                    summarize_missing_mask(variable.name, is_missing(value)[row_set.indices])
                )
        return MissingValues.merge_reports(row_set.size, results)

    def fit(self, numeric_matrix: DesignMatrix, values: VariableValues) -> None:
        """Fit the imputation means, factor levels and codings on the rows of `numeric_matrix`."""
        row_set = numeric_matrix.row_set
        if self.means is not None and numeric_matrix.column_count:
            sums, weight_sums = numeric_matrix.backend.compute_observed_sums()
            with np.errstate(all="ignore"):
                means = sums / weight_sums
            self.means[self._numeric_inputs] = np.nan_to_num(means, posinf=0, neginf=0)
        missing_is_level = self.missing in ("level", "mean")
        for variable, value in values.items():
            if isinstance(value, Labels):
                variable.factor = Factor.from_labels(
                    variable.name, value, row_set.indices, row_set.weights, missing_is_level
                )
        self.products = [self._mark_redundant_levels(i) for i in range(len(self.products))]

    def _mark_redundant_levels(self, product_index: int) -> Product:
        """Return a product with the coding "spare" for each full factor that has a redundant level.

        One level is redundant if an earlier product spans the product of the other variables.
        """
        variables, codings = self.products[product_index]

        def has_redundant_level(variable: Variable) -> bool:
            margin = set(variables) - {variable}
            earlier_sets = (set(product.variables) for product in self.products[:product_index])
            return any(
                margin < earlier_set and all(v.factor for v in earlier_set - margin)
                for earlier_set in earlier_sets
            )

        new_codings = tuple(
            "spare" if v.factor and coding == "full" and has_redundant_level(v) else coding
            for v, coding in zip(variables, codings, strict=True)
        )
        return Product(variables, new_codings)

    def encode_factors(
        self, values: VariableValues, row_set: RowSet, unseen: str = "nan"
    ) -> VariableValues:
        """Return `values` with each factor's labels replaced by indices of its fitted levels."""
        return {
            v: self._encode_factor(v, value, row_set, unseen) if v.factor else value
            for v, value in values.items()
        }

    def _encode_factor(
        self, variable: Variable, labels: Labels, row_set: RowSet, unseen: str
    ) -> Ints:
        assert variable.factor
        codes = variable.factor.encode_labels(labels)
        if codes.min(initial=0) >= 0:
            return codes
        if codes[row_set.indices].min(initial=0) >= 0:
            return codes.clip(0)  # Without NaN in unused rows, the indicators can remain uint8.
        if self.missing in ("level", "mean"):
            codes = codes.clip(-1)  # A missing value counts as an unseen level.
        if unseen == "raise" and (codes == -1).any():
            level = labels.to_objects()[(codes == -1).argmax()]
            raise ParameterError(
                t"Column {variable.name!r} has the level {level!r}, which is absent from the "
                t"training rows. Pass {Option('unseen', 'mean')} to use the average effect, or "
                t"{Option('unseen', 'nan')} to predict NaN."
            )
        return codes

    def _impute_means(self, numeric_matrix: DesignMatrix) -> DesignMatrix:
        if self.means is None or not numeric_matrix.column_count:
            return numeric_matrix
        return numeric_matrix.impute_missing(self.means[self._numeric_inputs])

    def build_matrix(
        self,
        numeric_matrix: DesignMatrix,
        coded_values: VariableValues,
        average_unseen: bool = False,
    ) -> DesignMatrix:
        """Build the design matrix from the numeric blocks and the `coded_values`.

        With `average_unseen`, the indicators of an unseen level are the training proportions.
        """
        numeric_matrix = self._impute_means(numeric_matrix)
        if not self.products:
            return numeric_matrix
        row_set = numeric_matrix.row_set
        # The matrix of each block: 0 if numeric, 1 if materialised, and 2 onwards if categorical.
        matrix_indices = (self.blocks < 0).astype(np.int64)
        dense_products = []
        is_tall = row_set.size > get_block_sizes().max_copied_elements
        is_compact = is_tall and numeric_matrix.cost.is_remote
        categorical_matrices: list[DesignMatrix] = []
        for index in np.flatnonzero(matrix_indices).tolist():
            product = self.products[~self.blocks.item(index)]
            if factor := (product.compact_factor if is_compact else product.categorical_factor):
                matrix_indices[index] = 2 + len(categorical_matrices)
                codes = coded_values[product.variables[0]]
                categorical_matrices.append(
                    factor.build_indicator_matrix(
                        codes, product.codings[0], row_set, average_unseen
                    )
                )
            else:
                dense_products.append(product)
        _check_materialized_size(dense_products, row_set)
        dense_matrix = concatenate_blocks(
            [product.compute_columns(coded_values, average_unseen) for product in dense_products],
            row_set,
            epsilons=[product.epsilon for product in dense_products],
        )
        return concatenate_matrices(
            [numeric_matrix, dense_matrix, *categorical_matrices],
            [matrix_indices.repeat(self.block_widths).argsort(kind="stable")],
        )

    def append_interactions(self, pairs: Sequence[tuple[int, int]]) -> Encoder:
        """Return a copy with the interaction of each pair of single-block terms appended."""
        variables_by_input = {v.inputs[""]: v for v in self.variables if "" in v.inputs}

        def convert_to_product(block: int) -> Product:
            if block < 0:
                return self.products[~block]
            variable = Variable(self.input_names[block], {"": block})
            return Product((variables_by_input.setdefault(block, variable),), ("full",))

        operands = [list(map(convert_to_product, self.get_blocks(pair))) for pair in pairs]
        products = [Product(a.variables + b.variables, a.codings + b.codings) for a, b in operands]
        labels = [
            f"{self.labels[a]}" + ("^2" if a == b else f":{self.labels[b]}") for a, b in pairs
        ]
        parents = {term: sorted(set(pair)) for term, pair in enumerate(pairs)}
        term_blocks = Terms(len(pairs), None, parents)
        blocks = ~np.arange(len(pairs))
        return self.append_terms(
            Encoder(
                self.input_names, labels, blocks, term_blocks, products, self.missing, self.means
            )
        )


def _check_materialized_size(products: list[Product], row_set: RowSet) -> None:
    """Raise ValueError if the dense interactions and contrasts would exceed the element limit."""
    max_narrow_width = get_block_sizes().max_narrow_factor_columns
    widths = [p.width for p in products if len(p.variables) > 1 or p.width > max_narrow_width]
    if sum(widths) * max([row_set.size, *widths]) > _MAX_MATERIALIZED_ELEMENTS:
        raise ParameterError(
            t"The interactions expand to {sum(widths):,} columns of {row_set.size:,} rows, which "
            t"exceeds the limit of {_MAX_MATERIALIZED_ELEMENTS:,} elements. Remove interactions or "
            t"merge rare levels. screen with {Option('interact')}, screen_pairs, and stepwise with "
            t"{Option('interactions', True)} test interactions without storing them."
        )
