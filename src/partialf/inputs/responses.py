"""The responses of a call: numeric columns, or one column of class labels."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats
from partialf.inputs.factors import Column, Labels, check_text_column
from partialf.inputs.labels import Names
from partialf.inputs.missing import InputDescription
from partialf.sources.base import get_dtype_epsilon, get_epsilon_array

RESPONSE = InputDescription("the response")


class Responses(NamedTuple):
    """The responses of a call."""

    names: Names
    values: NDArray[Any]
    """An array (responses, input rows), with NaN for missing values."""
    epsilon: Floats
    """The relative rounding error of each response."""
    has_response_axis: bool
    """Whether results have a response axis, even if it has length 1."""
    classes: Labels | None = None
    """The labels of a single categorical response, whose codes are then the `values`."""
    vector_labels: Names = range(1)
    """The `labels` of a response that was passed as a vector: its name, or else 0."""

    @classmethod
    def from_columns(
        cls, names: Names, columns: list[Column], has_response_axis: bool
    ) -> Responses:
        """Return the responses for numeric `columns`, or for one column of labels."""
        first_column = columns[0]
        if len(columns) == 1 and isinstance(first_column, Labels):
            check_text_column(names[0], first_column)
            codes = np.where(first_column.codes < 0, np.nan, first_column.codes)[None]
            return cls(names, codes, get_epsilon_array(codes.dtype), False, first_column)
        arrays = [
            require_numeric_column(name, column)
            for name, column in zip(names, columns, strict=True)
        ]
        epsilon = np.array([get_dtype_epsilon(array.dtype) for array in arrays])
        return cls(names, np.array(arrays, np.float64), epsilon, has_response_axis)

    @property
    def labels(self) -> Names:
        """The label of each response in results."""
        return self.vector_labels if self.names[0] is RESPONSE else self.names

    def describe_response(self, index: int) -> Hashable:
        """Return the description of the response at `index`, for a message."""
        name = self.names[index]
        return name if name is RESPONSE else InputDescription(f"the response {name!r}")


def require_numeric_column(name: Hashable, column: Column) -> NDArray[Any]:
    """Return the response or weight `column`, which must be numeric."""
    if isinstance(column, Labels):
        check_text_column(name, column)
        subject = name.capitalize() if isinstance(name, InputDescription) else f"Column {name!r}"
        raise ValueError(
            f"{subject} must be numeric; got text or categorical labels {column.levels[:3]}. "
            "Convert the labels to numbers. To test columns across classes, call screen with the "
            "labels as its only response."
        )
    return column


def convert_formula_response(name: Hashable, value: Any) -> Any:
    """Return a formula's response as one column. Boolean labels become numbers."""
    if isinstance(value, Labels):
        return (
            value.to_floats() if all(isinstance(level, bool) for level in value.levels) else value
        )
    if value.shape[1] > 1:
        raise ValueError(
            f"The response {name} must have one column; got {value.shape[1]} columns. Write an "
            "expression that returns one value per row."
        )
    return value[:, 0]
