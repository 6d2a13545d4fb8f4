"""The data and the error model that a batch of searches shares."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from partialf.arrays import Floats, Ints
from partialf.inference.correlation import Correlation
from partialf.inference.error_model import ErrorModel
from partialf.inference.splits import RowSelection
from partialf.linalg.problem import Problem
from partialf.search.products import TermPair, append_products

type RowEncoder = Callable[[RowSelection], Problem]
"""Returns the problem on a subset of the rows. Term indices are fixed; term widths can vary."""


class SearchProblem(NamedTuple):
    """The encoded `data` on all rows, and the assumptions about its errors."""

    data: Problem
    error_model: ErrorModel = ErrorModel()
    fit_encoder: Callable[[RowSelection], RowEncoder] | None = None
    """Learns levels, knots and means from training rows. None if the encoding has no such state."""
    correlation: Correlation | None = None
    """The estimate with which `data` has been decorrelated, if any."""

    @property
    def encodes_each_split(self) -> bool:
        """Whether the columns depend on the training rows.

        A decorrelated row is a mixture of input rows, so it cannot be re-encoded.
        """
        return self.fit_encoder is not None and self.correlation is None

    def select_rows(self, rows: RowSelection) -> Problem:
        """Return `data` on `rows`, with the encoding learned from all rows."""
        return self.data.select_rows(*rows)

    def create_row_encoder(self, train: RowSelection) -> RowEncoder:
        """Return the encoder of a model that is fitted on the `train` rows."""
        if self.fit_encoder and self.encodes_each_split:
            return self.fit_encoder(train)
        return self.select_rows

    def decorrelate_rows(self, terms: Ints, pairs: Sequence[TermPair] = ()) -> SearchProblem:
        """Return the problem with independent errors, estimated from the fit of `terms`.

        Indices in `terms` beyond those of `data` refer to the products of `pairs`.
        """
        if self.error_model.correlation is None:
            return self
        original_problem = self.data.untransformed or self.data
        extended_problem = append_products(original_problem, pairs, is_shifted=True)
        data, correlation = self.error_model.decorrelate_problem(
            original_problem, terms, extended_problem
        )
        return self._replace(data=data, correlation=correlation)


class SplitSpec(NamedTuple):
    """The parameters from which the error model draws the row splits."""

    cv: Any
    """A fold count, a splitter, a list of (train, test), or None for the driver's default."""
    input_response: Floats
    """The response on all input rows, which a splitter receives."""
    rng: Any
    """A seed or generator."""
