"""Row transforms that decorrelate the errors, for generalised least squares."""

from abc import abstractmethod
from collections.abc import Sequence
from math import log, sqrt
from typing import Any

import numpy as np
from scipy import sparse

from partialf.arrays import Floats
from partialf.backends.categorical import FactorLevels
from partialf.kernels.scores import CANCELLATION_THRESHOLD
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.transformed import RowTransform
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes
from partialf.sources.rows import RowSet

# A larger factor would overestimate the rounding error of every column that is not nearly constant.
_MAX_AMPLIFICATION = 100.0


class Decorrelation(RowTransform):
    """A transform L with LᵀL = V⁻¹, where V is the correlation matrix of the weighted errors.

    L changes the direction of the constant vector, which represents the intercept throughout the
    library. A plane rotation after L restores that direction and preserves inner products.
    """

    def __init__(self, input_rows: RowSet, log_determinant: float, max_gain: float) -> None:
        """`log_determinant` is ln det V, and `max_gain` bounds the spectral norm of L."""
        self.input_rows = input_rows
        constant = self._whiten_vectors(input_rows.unit_constant[None].copy())[0]
        constant_gain = float(np.linalg.norm(constant))
        self._whitened_constant = constant / constant_gain
        weights = input_rows.precision_weights
        if weights is None:
            weights = np.ones(input_rows.size)
        self.output_rows = RowSet(
            input_rows.size,
            input_rows.selection,
            weights * constant_gain**2,
            input_rows.frequencies,
            input_rows.is_centred,
        )
        self.output_rows.log_precision = input_rows.log_precision - log_determinant
        self.amplification = min(max(max_gain / constant_gain, 1.0), _MAX_AMPLIFICATION)
        self.min_epsilon = float(np.finfo(np.float64).eps * max_gain / constant_gain)

    @abstractmethod
    def _whiten_vectors(self, vectors: Floats) -> Floats:
        """Multiply each row of `vectors` by L. The argument may be overwritten."""

    def _apply_whitening_transpose(self, vectors: Floats) -> Floats:
        """Multiply each row of `vectors` by Lᵀ. The default assumes that L is symmetric."""
        return self._whiten_vectors(vectors)

    def transform_vectors(self, vectors: Floats) -> Floats:
        return _rotate_vectors(
            self._whiten_vectors(vectors), self._whitened_constant, self.input_rows.unit_constant
        )

    def apply_transpose(self, vectors: Floats) -> Floats:
        return self._apply_whitening_transpose(
            _rotate_vectors(vectors, self.input_rows.unit_constant, self._whitened_constant)
        )


def _rotate_vectors(vectors: Floats, source: Floats, target: Floats) -> Floats:
    """Apply in place the plane rotation that maps the unit vector `source` to `target`."""
    bisector = (source + target) / sqrt(1 + source @ target)
    vectors -= (vectors @ np.array([bisector, -2 * source]).T) @ np.array([bisector, target])
    return vectors


def compute_ar_coefficients(partial_correlations: Floats) -> list[Floats]:
    """Return the AR coefficients of orders 0 to p, by the Durbin-Levinson recursion.

    `partial_correlations` is (..., p), where the leading axes are batch axes.
    """
    coefficients = [partial_correlations[..., :0]]
    for lag in range(partial_correlations.shape[-1]):
        correlation = partial_correlations[..., lag, None]
        updated_coefficients = coefficients[-1] - correlation * coefficients[-1][..., ::-1]
        coefficients.append(np.concatenate((updated_coefficients, correlation), axis=-1))
    return coefficients


def compute_innovation_filters(partial_correlations: Floats) -> list[Floats]:
    """Return, for orders 0 to p, the filter weights (lag 0 first) for unit-variance innovations.

    `partial_correlations` is (..., p), where the leading axes are batch axes.
    """
    ones = np.ones((*partial_correlations.shape[:-1], 1))
    scales = np.concatenate((ones, 1 - partial_correlations**2), axis=-1).cumprod(axis=-1) ** -0.5
    return [
        np.concatenate((ones, -coefficients), axis=-1) * scales[..., order, None]
        for order, coefficients in enumerate(compute_ar_coefficients(partial_correlations))
    ]


def compute_ar_log_determinant(filters: list[Floats], row_count: int) -> Any:
    """Return ln det V of a series of length `row_count`, from its innovation `filters`."""
    log_scales = np.log([weights[..., 0] for weights in filters])
    return -2 * (log_scales.sum(axis=0) + (row_count - len(filters)) * log_scales[-1])


class AutoregressiveFilter(Decorrelation):
    """The Prais-Winsten transform for stationary AR errors, which retains the initial rows.

    A vector is divided by any `row_scales` before filtering, and multiplied by them afterwards.
    """

    def __init__(
        self, partial_correlations: Floats, row_set: RowSet, row_scales: Floats | None = None
    ) -> None:
        self._row_scales = row_scales
        self._filters = compute_innovation_filters(partial_correlations)
        self._order = order = len(partial_correlations)
        self._initial_block = np.zeros((order, order))
        for row in range(order):
            self._initial_block[row, : row + 1] = self._filters[row][::-1]
        super().__init__(
            row_set,
            compute_ar_log_determinant(self._filters, row_set.size),
            abs(self._filters[-1]).sum(),
        )

    def _whiten_vectors(self, vectors: Floats) -> Floats:
        order, row_count, scales = self._order, vectors.shape[1], self._row_scales
        if scales is not None:
            vectors = vectors / scales
        result = np.zeros(vectors.shape)
        result[:, :order] = vectors[:, :order] @ self._initial_block.T
        for lag, weight in enumerate(self._filters[-1]):
            result[:, order:] += weight * vectors[:, order - lag : row_count - lag]
        return result if scales is None else result * scales

    def _apply_whitening_transpose(self, vectors: Floats) -> Floats:
        order, row_count, scales = self._order, vectors.shape[1], self._row_scales
        if scales is not None:
            vectors = vectors * scales
        result = np.zeros(vectors.shape)
        result[:, :order] = vectors[:, :order] @ self._initial_block
        for lag, weight in enumerate(self._filters[-1]):
            result[:, order - lag : row_count - lag] += weight * vectors[:, order:]
        return result if scales is None else result / scales

    def compute_squared_norms(self, X: DesignMatrix, input_squares: Floats) -> Floats:
        order, row_count = self._order, self.input_rows.size
        initial_rows = sparse.csr_array(
            np.pad(self._initial_block, ((0, 0), (0, row_count - order)))
        )
        banded_rows: Any = sparse.diags_array(
            list(self._filters[-1][::-1]),
            offsets=range(order + 1),
            shape=(row_count - order, row_count),
        )
        matrix = sparse.vstack((initial_rows, banded_rows), "csr")
        if (scales := self._row_scales) is not None:
            matrix = (sparse.diags_array(scales) @ matrix @ sparse.diags_array(1 / scales)).tocsr()
        return X.backend.compute_filtered_squares(matrix)


class PartialDemeaning(Decorrelation):
    """The transform for a random intercept per level, with `ratio` times the error variance."""

    def __init__(self, levels: FactorLevels, ratio: float, row_set: RowSet) -> None:
        self._levels = levels
        self._scale = sqrt(1 + ratio)
        self._shrinkage = 1 / (1 + ratio * levels.total_weights)
        """The factor that multiplies the squared mean of each level."""
        log_determinant = -np.log(self._shrinkage).sum() - row_set.n_obs * log(1 + ratio)
        super().__init__(row_set, log_determinant, self._scale)

    def _whiten_vectors(self, vectors: Floats) -> Floats:
        levels = self._levels
        retained_fractions = np.sqrt(self._shrinkage)
        means = levels.sum_by_level(vectors) * levels.inverse_weights
        if self._scale <= _MAX_AMPLIFICATION:
            levels.subtract_level_values(vectors, means * (1 - retained_fractions))
        else:
            # The rounding error of the means would dominate their retained fraction, so a second
            # pass subtracts the error.
            levels.subtract_level_values(vectors, means)
            mean_errors = levels.sum_by_level(vectors) * levels.inverse_weights
            levels.subtract_level_values(vectors, mean_errors - means * retained_fractions)
        vectors *= self._scale
        return vectors

    def project_on_levels(self, vectors: Floats) -> Floats:
        """Return the coordinates (vectors, levels) of transformed `vectors` between the levels."""
        unrotated_vectors = _rotate_vectors(
            vectors.copy(), self.input_rows.unit_constant, self._whitened_constant
        )
        return self._levels.sum_by_level(unrotated_vectors) * np.sqrt(self._levels.inverse_weights)

    def compute_squared_norms(self, X: DesignMatrix, input_squares: Floats) -> Floats:
        indicators = self._levels.build_indicator_matrix(
            np.sqrt(self._levels.inverse_weights * (1 - self._shrinkage))
        )
        squares = input_squares - X.backend.compute_filtered_squares(indicators)
        # The back end recomputes small norms explicitly. Scaling would mask their cancellation.
        squares[squares < CANCELLATION_THRESHOLD * input_squares] = 0.0
        return self._scale**2 * squares


def truncate_eigenvalues(eigenvalues: Floats) -> Floats:
    """Return `eigenvalues` with values below the rounding error of the decomposition set to 0.

    A large variance ratio would otherwise amplify the rounding error.
    """
    tolerance = len(eigenvalues) * np.finfo(np.float64).eps * eigenvalues.max()
    return np.where(eigenvalues > tolerance, eigenvalues, 0.0)


class KinshipWhitening(Decorrelation):
    """The transform for V ∝ I + `ratio` × K, from the eigenvalues and column eigenvectors of K.

    L is the symmetric square root, which keeps an outlier concentrated in its row, as calibration
    requires.
    """

    is_dense = True

    def __init__(
        self, eigenvalues: Floats, eigenvectors: Floats, ratio: float, row_set: RowSet
    ) -> None:
        variances = (1 + ratio * truncate_eigenvalues(eigenvalues)) / (1 + ratio)
        self._eigenvectors = eigenvectors
        self._inverse_sqrt_variances = variances**-0.5
        super().__init__(row_set, np.log(variances).sum(), self._inverse_sqrt_variances.max())

    def _whiten_vectors(self, vectors: Floats) -> Floats:
        return np.asarray(
            (vectors @ self._eigenvectors * self._inverse_sqrt_variances) @ self._eigenvectors.T
        )

    def compute_squared_norms(self, X: DesignMatrix, input_squares: Floats) -> Floats:
        return np.asarray(self.compute_shared_squared_norms(X, [self])[0])

    @staticmethod
    def compute_shared_squared_norms(
        X: DesignMatrix, transforms: Sequence[KinshipWhitening]
    ) -> Floats:
        """Return ‖Lx̃‖² (transforms, columns) for `transforms` that differ only in their ratio.

        X is multiplied by the eigenvectors once, which dominates the cost of a screen.
        """
        eigenvectors = transforms[0]._eigenvectors
        precisions = np.square([transform._inverse_sqrt_variances for transform in transforms])
        squared_norms = np.empty((len(transforms), X.column_count))

        def compute_batch_squares(batch: slice) -> None:
            coordinates = X.read_whitened_columns(np.arange(batch.start, batch.stop)) @ eigenvectors
            squared_norms[:, batch] = precisions @ np.square(coordinates, out=coordinates).T

        batch_width = max(
            X.scheduler.get_batch_width(len(eigenvectors)), get_block_sizes().blas_block_length
        )
        X.scheduler.map_blocks(compute_batch_squares, split_range(X.column_count, batch_width))
        return squared_norms
