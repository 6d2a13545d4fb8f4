"""Parsing of the option `contrast` of `screen` into one weight per class."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
lazy from formulaic.errors import FormulaicError
lazy from formulaic.utils.constraints import LinearConstraints

from partialf.arrays import Floats
from partialf.errors import Option, ParameterError
from partialf.inputs.design import Design
from partialf.inputs.labels import convert_to_list

# Relative tolerance of the zero sum of the weights. It accepts 1 / 3, but rejects 0.333.
_MAX_RELATIVE_WEIGHT_SUM = 1e-9


class Contrast(NamedTuple):
    """A linear combination of class means, with the `weights` in the order of the class codes."""

    weights: Floats
    label: str


def resolve_contrast(design: Design, contrast: Any) -> Contrast:
    """Validate `contrast`, which has any form that `screen` documents, against the classes of y."""
    option, classes = Option("contrast"), design.responses.classes
    if not classes:
        raise ParameterError(
            t"{option} requires class labels as the response; got a numeric response. Pass the "
            t"measurements as X, and the classes as a text or categorical response."
        )
    weights = _parse_weights(contrast, classes.levels)
    magnitude = np.abs(weights).sum()
    if not (0 < magnitude < np.inf and abs(weights.sum()) <= _MAX_RELATIVE_WEIGHT_SUM * magnitude):
        raise ParameterError(
            t"{option} must have finite weights that sum to 0 and are not all 0; got "
            t"{dict(zip(classes.levels, weights.tolist(), strict=True))}. Pass a difference "
            t"between class means."
        )
    row_counts = np.bincount(design.problem.y[0].astype(np.int64), minlength=len(weights))
    if (is_empty := (weights != 0) & (row_counts == 0)).any():
        raise ParameterError(
            t"Every class in {option} must have at least one row; got 0 included rows for "
            t"{classes.levels[is_empty.argmax()]!r}. Check that missing values or zero weights do "
            t"not exclude that class."
        )
    return Contrast(weights, _format_contrast(weights, classes.levels))


def _parse_weights(contrast: Any, levels: Sequence[Hashable]) -> Floats:
    names = list(map(str, levels))
    if isinstance(contrast, str):
        return _parse_expression(contrast, names)
    if hasattr(contrast, "items"):
        pairs = list(contrast.items())
    else:
        items = convert_to_list(contrast)
        is_numeric = all(isinstance(item, Real) for item in items)
        is_pair = len(items) == 2 and all(isinstance(item, Hashable) for item in items)
        if is_pair and (not is_numeric or all(item in levels for item in items)):
            pairs = list(zip(items, (1, -1), strict=True))
        elif is_numeric and len(items) == len(levels):
            return np.array(items, np.float64)
        else:
            raise ParameterError(
                t"{Option('contrast')} must be two classes, an expression, a mapping from classes "
                t"to weights, or one weight for each of the classes {names}; got {contrast!r}. "
                t"Pass {Option('contrast', tuple(levels[1::-1]))} for the difference of the first "
                t"two classes."
            )
    weights = np.zeros(len(levels))
    for label, weight in pairs:
        if label not in levels and str(label) not in names:
            raise ParameterError(
                t"{Option('contrast')} must name classes among {names}; got {label!r}. Correct "
                t"that label."
            )
        if not isinstance(weight, Real):
            raise ParameterError(
                t"{Option('contrast')} must map each class to one number; got "
                t"{type(weight).__name__} for {label!r}. Pass one contrast per call."
            )
        weights[levels.index(label) if label in levels else names.index(str(label))] += weight
    return weights


def _parse_expression(expression: str, names: list[str]) -> Floats:
    """Return the weight of each of the class `names` in a linear `expression` such as "b - a"."""
    try:
        constraints = LinearConstraints.from_spec(expression, variable_names=names)
    except FormulaicError, KeyError, ValueError, RuntimeError, ZeroDivisionError:
        constraints = None
    if constraints is None or constraints.n_constraints != 1 or constraints.constraint_values.any():
        raise ParameterError(
            t"{Option('contrast')} must be one linear combination of the classes {names}, without "
            t"a constant; got {expression!r}. Enclose a class in backticks if it is a number or "
            t"has spaces or operators."
        )
    return np.asarray(constraints.constraint_matrix[0], np.float64)


def _format_contrast(weights: Floats, levels: Sequence[Hashable]) -> str:
    """Return the expression of `weights`, with the positive terms first."""
    terms = []
    for code in np.argsort(weights < 0, kind="stable").tolist():
        if weight := weights.item(code):
            factor = "" if abs(weight) == 1 else f"{abs(weight):g} * "
            terms.append(f"{'+' if weight > 0 else '-'} {factor}{levels[code]}")
    return " ".join(terms).removeprefix("+ ")
