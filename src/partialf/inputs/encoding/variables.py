"""Variables (input columns or expressions), and their products, which form the columns of X."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.frames import InputColumns, require_numeric_predictor
from partialf.inputs.containers.times import Times, read_column_times, read_index_times
from partialf.inputs.factors import Column, Factor, Labels, check_text_column, convert_to_labels
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.base import get_dtype_epsilon
from partialf.sources.rows import RowSet
lazy from partialf.inputs.formula.code import Code, find_missing_aware_names
lazy from partialf.inputs.formula.expressions import Evaluation, NotRowwiseError
lazy from partialf.inputs.formula.syntax import ExpressionError

TIME_INPUT = "<time>"
"""The key in `Variable.inputs` of the time column. It is not a valid identifier."""
TIME_SOURCES = ("rows", "index", "column")

# Transforms such as `bs` accept no frequency weights, so they are fitted to repeated rows.
_MAX_REPEATED_ROWS = 10**7
_FLOAT64_EPSILON = get_dtype_epsilon(np.dtype(np.float64))


class RedundantColumnName(str):
    """The name of a redundant indicator column, which is reported only if it is not aliased."""


def _estimate_epsilon(column: NDArray[Any]) -> float:
    """Return the relative rounding error of `column`. Representable integers count as exact."""
    dtype_epsilon = get_dtype_epsilon(column.dtype)
    if dtype_epsilon == _FLOAT64_EPSILON:
        return dtype_epsilon
    max_exact_integer = 2.0 ** (np.finfo(column.dtype).nmant + 1)
    is_rounded = (column % 1 > 0) | (np.abs(column) > max_exact_integer)
    return dtype_epsilon if is_rounded.any() else _FLOAT64_EPSILON


@dataclass(eq=False)
class Variable:
    """An input column or a formula expression, with its fitted state."""

    name: Hashable
    inputs: dict[str, int]
    """The input index of each name in the expression. An input column has the single key ""."""
    source_code: Code | None = None
    """The expression as written in the formula."""
    code: Code | None = None
    """The expression with its fitted parameters."""
    is_factor: bool = False
    factor: Factor | None = None
    width: int = 1
    """The column count of a numeric variable."""
    epsilon: float = _FLOAT64_EPSILON
    is_absorbed: bool = False
    time_source: str | None = None
    """For an expression with `lag`, the entry of `TIME_SOURCES` that orders new data."""

    def evaluate(
        self, inputs: InputColumns, means: Floats | None, training_rows: RowSet | None = None
    ) -> Column:
        """Return the labels, or the values of shape (rows, width), on all input rows.

        `means` are the imputation values. If `training_rows` is not None, the variable and its
        entries of `means` are first fitted to those rows.
        """
        is_fitting = training_rows is not None
        if self.source_code is None and self.code is None:
            (index,) = self.inputs.values()
            is_text = (
                self.is_factor
                and not self.is_absorbed
                and is_fitting
                and isinstance(inputs.read_column(index), Labels)
            )
            as_factor = self.is_factor and not is_text
            value = self._read_input(inputs, index, as_factor, means, training_rows)
        else:
            value = self._evaluate_expression(inputs, means, training_rows)
        if is_fitting:
            self.is_factor = isinstance(value, Labels)
        if self.is_factor:
            return convert_to_labels(value)
        value = require_numeric_predictor(value, self.name)
        if value.ndim == 1:
            value = value[:, None]
        if is_fitting:
            self.width = value.shape[1]
        return value

    def refit_on_split(
        self, inputs: InputColumns, means: Floats | None, training_rows: RowSet, fallback: Column
    ) -> Column:
        """Refit to the `training_rows` of a split and evaluate, or return `fallback` on failure.

        `fallback` is the value fitted to all rows. Refitting can fail if the split omits a rare
        value, for example when the argument of `scale` becomes constant.
        """
        try:
            value = self.evaluate(inputs, means, training_rows)
        except ValueError:
            value = fallback
        if isinstance(value, Labels):
            # Contrasts do not affect fitted values, and may name a level absent from the split.
            return value._replace(contrasts=None)
        if (
            np.isfinite(value).sum()
            < np.isfinite(require_numeric_predictor(fallback, self.name)).sum()
        ):
            return fallback
        return value

    def _read_input(
        self,
        inputs: InputColumns,
        index: int,
        as_factor: bool,
        means: Floats | None,
        training_rows: RowSet | None,
    ) -> Column:
        column = inputs.read_factor(index) if as_factor else inputs.read_column(index)
        if isinstance(column, Labels):
            if training_rows is not None and self.source_code is None:
                check_text_column(self.name, column)
            return column
        if column.dtype.kind == "b":
            if self.source_code or self.code:
                return Labels(column.astype(np.int64), [False, True], True)
            return column
        values = column.astype(np.float64)  # Integer powers could overflow.
        if training_rows is not None:
            self.epsilon = max(self.epsilon, _estimate_epsilon(column))
            if means is not None:
                means[index] = _compute_observed_mean(values, training_rows)
        return values if means is None else np.where(np.isnan(values), means[index], values)

    def _read_new_times(self, inputs: InputColumns) -> Times:
        """Return the times of new data, which come from the same source as in training."""
        if self.time_source == "column":
            return read_column_times(*inputs.locate_input(self.inputs[TIME_INPUT]))
        times = read_index_times(inputs.row_labels)
        if times is None and self.time_source == "index":
            raise ParameterError(
                t"{self.name} requires the time of each new row, but the new data has no date "
                t"index. Add a date index, or refit with {Option('time')} as a column label."
            )
        return times or Times.from_row_order(inputs.n_rows)

    def _evaluate_expression(
        self, inputs: InputColumns, means: Floats | None, training_rows: RowSet | None
    ) -> Column:
        code = self.code if training_rows is None else self.source_code
        assert code
        unimputed_names = set() if means is None else find_missing_aware_names(code)

        def read_column(name: str, as_factor: bool) -> Column | None:
            if name not in self.inputs:
                return None
            input_means = None if name in unimputed_names else means
            index = self.inputs[name]
            return self._read_input(inputs, index, as_factor, input_means, training_rows)

        row_indices = None if training_rows is None else _expand_frequencies(training_rows)
        times = inputs.times
        if training_rows is not None:
            times = times or Times.from_row_order(inputs.n_rows)
        else:
            times = self.time_source and (times or self._read_new_times(inputs))
        try:
            evaluation = Evaluation(code, read_column, inputs.n_rows, row_indices, times)
        except NotRowwiseError:
            raise ValueError(
                f"The expression {self.name} is neither row-wise nor a function of summary "
                "statistics, so the model cannot predict or be saved. Add it to the table as a "
                "column."
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # A user's expression can raise any exception type.
            message = f"Cannot evaluate {self.name} in the formula: {str(error).rstrip('.')}."
            if isinstance(error, NameError):
                message += " Call NumPy functions as np.name."
            elif not isinstance(error, ExpressionError):
                message += " Correct the expression, or add its values to the table as a column."
            raise ValueError(message) from error
        if training_rows is not None:
            self.code = evaluation.fitted_code
            if isinstance(evaluation.value, Labels):
                check_text_column(self.name, evaluation.value)
        return evaluation.value


def _compute_observed_mean(values: Floats, row_set: RowSet) -> float:
    """Return the weighted mean of the finite `values` in `row_set`, or 0 if there are none."""
    values = values[row_set.indices]
    is_observed = np.isfinite(values)
    if not is_observed.any():
        return 0.0
    return float(np.average(values[is_observed], weights=row_set.weights[is_observed]))


def _expand_frequencies(row_set: RowSet) -> Ints:
    """Return the row indices, repeated by their frequencies if those are integers within limits."""
    frequencies = row_set.frequencies
    if frequencies is None or (frequencies % 1).any() or row_set.n_obs > _MAX_REPEATED_ROWS:
        return row_set.indices
    return row_set.indices.repeat(frequencies.astype(np.int64))


class Product(NamedTuple):
    """A row-wise product of one or more variables. `codings` apply to the factor variables."""

    variables: tuple[Variable, ...]
    codings: tuple[str, ...]

    @property
    def column_names(self) -> list[Hashable]:
        """The column names. The first variable varies fastest."""
        names_by_variable = list(map(_build_names, self.variables, self.codings, strict=True))
        if len(names_by_variable) == 1:
            return names_by_variable[0]
        if len(set(self.variables)) == 1:
            return [f"{names_by_variable[0][0]}^2"]
        column_names: list[Hashable] = []
        for names in itertools.product(*reversed(names_by_variable)):
            name = ":".join(map(str, reversed(names)))
            column_names.append(
                RedundantColumnName(name) if RedundantColumnName in map(type, names) else name
            )
        return column_names

    @property
    def width(self) -> int:
        """The column count."""
        width = 1
        for variable, coding in zip(self.variables, self.codings, strict=True):
            factor = variable.factor
            if factor is None or not factor.levels:
                width *= variable.width
            elif factor.contrasts and coding == "reduced":
                width *= len(factor.contrasts[1])
            elif coding in ("reduced", "sum"):
                width *= max(len(factor.levels) - 1, 1)
            else:
                width *= len(factor.levels)
        return width

    @property
    def _indicator_factor(self) -> Factor | None:
        """The factor, if the product is one factor whose columns are indicators."""
        factor = self.variables[0].factor
        return factor if len(self.variables) == 1 and factor and not factor.contrasts else None

    @property
    def categorical_factor(self) -> Factor | None:
        """The factor, if the product is one wide or absorbed factor stored as level codes."""
        is_wide = self.width > get_block_sizes().max_narrow_factor_columns
        return self._indicator_factor if self.variables[0].is_absorbed or is_wide else None

    @property
    def compact_factor(self) -> Factor | None:
        """`categorical_factor`, or a factor whose one-byte indicators are larger than its codes."""
        saves_memory = self.width > np.dtype(np.int64).itemsize
        return self._indicator_factor if saves_memory else self.categorical_factor

    @property
    def epsilon(self) -> float:
        """The largest relative rounding error of the variables."""
        return max(variable.epsilon for variable in self.variables)

    def replace_variables(self, replacements: Mapping[Variable, Variable]) -> Product:
        return Product(tuple(replacements[variable] for variable in self.variables), self.codings)

    def compute_columns(
        self, coded_values: dict[Variable, Any], average_unseen: bool = False
    ) -> NDArray[Any]:
        """Return the (rows, width) columns, from each variable's values or level codes."""
        blocks = (
            variable.factor.build_columns(coded_values[variable], coding, average_unseen)
            if variable.factor
            else coded_values[variable]
            for variable, coding in zip(self.variables, self.codings, strict=True)
        )
        return reduce(_multiply_blocks, blocks)


def _build_names(variable: Variable, coding: str) -> list[Hashable]:
    """Return the column names of `variable` under `coding`."""
    name = variable.name
    if variable.factor is None:
        if variable.width == 1:
            return [name]
        return [f"{name}[{index + 1}]" for index in range(variable.width)]
    names: list[Hashable] = [
        f"{name}[{level}]" for level in variable.factor.get_column_names(coding)
    ]
    return [*names[:-1], RedundantColumnName(names[-1])] if coding == "spare" else names


def _multiply_blocks(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """Return the row-wise Kronecker product, in which the columns of `left` vary fastest."""
    with np.errstate(all="ignore"):
        products = np.multiply(right.T[:, None, :], left.T[None, :, :], dtype=np.float64, order="C")
    return products.reshape(left.shape[1] * right.shape[1], left.shape[0]).T
