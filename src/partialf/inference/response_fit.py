"""The fit of one term and the covariates to a batch of responses."""

from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.sources.rows import RowSet


class TermDesign(NamedTuple):
    """The model of one term on the rows of `row_set`."""

    row_set: RowSet
    rows: Ints | slice
    """The indices of the rows of `row_set` among the rows of the screen."""
    basis: Floats
    """The orthonormal whitened vectors (rank, rows), of which the last `df_num` are tested."""
    df_num: int
    absorbed_leverage: Floats | float

    @property
    def directions(self) -> Floats:
        """The tested directions, of shape (df_num, rows)."""
        return self.basis[len(self.basis) - self.df_num :]

    @property
    def df_resid(self) -> float:
        return self.row_set.df_total - len(self.basis)

    def compute_row_df(self) -> Floats:
        """Return each row's contribution to `df_resid`, which is 1 − leverage per observation."""
        leverage = np.einsum("ij,ij->j", self.basis, self.basis)
        row_df = self.row_set.counts * (1 - self.absorbed_leverage) - leverage
        return np.where(row_df > 1e-8, row_df, 0.0)

    def fit_responses(self, responses: Ints, vectors: Floats) -> ResponseFit:
        """Regress the whitened `vectors` (responses, rows), overwriting them with residuals."""
        products = vectors @ self.basis.T
        vectors -= products @ self.basis
        return ResponseFit(self, responses, products[:, len(self.basis) - self.df_num :], vectors)


class ResponseFit(NamedTuple):
    """The regression on `design` of the responses with the indices `responses`."""

    design: TermDesign
    responses: Ints
    effects: Floats
    """The products (responses, df_num) of the responses with the tested directions."""
    residuals: Floats
    """The whitened residuals, of shape (responses, rows)."""

    def select_responses(self, mask: Flags) -> ResponseFit:
        """Return the fit of the responses of this batch that are True in `mask`."""
        return ResponseFit(
            self.design, self.responses[mask], self.effects[mask], self.residuals[mask]
        )
