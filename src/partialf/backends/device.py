"""The back end that multiplies on a PyTorch device, and the selection of that device per call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints, concatenate_fields
from partialf.backends.base import Moments, ProductBackend
from partialf.backends.filtering import PairProducts, PreparedVectors, ResidualDraws, ScaledColumns
from partialf.errors import Option, ParameterError
from partialf.extras import import_optional
from partialf.runtime.pool import split_range
from partialf.sources.dense import DenseSource
from partialf.sources.packed import PackedSource
from partialf.sources.rows import ALL_ROWS
lazy from partialf.backends.torch_products import (
    Device,
    DeviceColumns,
    DeviceMatrix,
    DeviceResiduals,
    StoredColumns,
)

_current_device: ContextVar[Any] = ContextVar("device", default=None)


def get_device() -> Device | None:
    """Return the device of the current call, if it has one."""
    return _current_device.get()


@contextmanager
def use_device(name: Any) -> Iterator[None]:
    """Make the PyTorch device `name` current within a ``with`` block. None selects no device."""
    token = _current_device.set(None if name is None else _open_device(name))
    try:
        yield
    finally:
        _current_device.reset(token)


def _open_device(name: Any) -> Device:
    import_optional("torch", "torch")
    try:
        return Device(name)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ParameterError(
            t"{Option('device')} must be an available PyTorch device with float64 arithmetic, such "
            t"as 'cuda'; got {name!r} ({reason}). Remove {Option('device')} to use the CPU."
        ) from error


def evaluate_arrays(function: Callable[..., Any], *arrays: NDArray[Any]) -> list[NDArray[Any]]:
    """Return the list ``function(*arrays)``, in float64 on the call's device if it has one.

    `function` may use only the operations that arrays and tensors share.
    """
    device = get_device()
    return function(*arrays) if device is None else device.evaluate_arrays(function, *arrays)


def multiply_rows(A: NDArray[Any], B: NDArray[Any]) -> NDArray[Any]:
    """Return ``A @ B.T`` through `evaluate_arrays`."""
    return evaluate_arrays(lambda a, b: [a @ b.T], A, B)[0]


def _describe_storage(backend: ProductBackend, columns: Ints) -> StoredColumns | None:
    """Return how `columns` are stored, or None if only the host can decode their source."""
    source = backend.source
    if isinstance(source, PackedSource):
        code_values = source.get_code_values(columns)
        return StoredColumns(source.packed, source.variants[columns], source.samples, code_values)
    if isinstance(source, DenseSource) and len(source.blocks) == 1:
        codes, mask, fill_values = source.missing
        dtype = source.blocks[0].dtype
        # PyTorch supports few operations on unsigned integers of more than one byte.
        if mask is None and (dtype.kind != "u" or dtype.itemsize == 1):
            fill_values = None if fill_values is None else fill_values[columns]
            values = source.blocks[0].T
            return StoredColumns(values, columns, source.selection, None, codes, fill_values)
    return None


class DeviceBackend(ProductBackend):
    """Computes the products of the back end `host` on `device`. Other reads use `host`."""

    def __init__(self, host: ProductBackend, device: Device) -> None:
        super().__init__(host.source, host.row_set)
        self._host = host
        self._device = device
        self._matrix = DeviceMatrix(device, self._read_device_columns, self.row_set.size)
        self._stored_columns: list[DeviceColumns] = []
        # Each column's entry of `_stored_columns` (−1 if the host decodes it), and its index there.
        self._storage_indices, self._local_indices = np.full((2, self.column_count), -1)
        sqrt_weights = self.row_set.sqrt_weights if self.row_set.is_weighted else None
        for backend, columns, indices in host.locate_columns(np.arange(self.column_count)):
            if stored := _describe_storage(backend, columns):
                self._storage_indices[indices] = len(self._stored_columns)
                self._local_indices[indices] = np.arange(len(indices))
                shifts = backend.get_shifts(columns)
                self._stored_columns.append(DeviceColumns(device, stored, shifts, sqrt_weights))

    def _read_device_columns(self, columns: Ints) -> Any:
        """Return the whitened `columns` as a float64 tensor (columns, rows)."""
        storage_indices, result = self._storage_indices[columns], None
        for storage_index in np.bincount(storage_indices + 1).nonzero()[0] - 1:
            indices = (storage_indices == storage_index).nonzero()[0]
            if storage_index < 0:
                tile = self._device.upload_array(self._host.read_whitened_columns(columns[indices]))
            else:
                local_indices = self._local_indices[columns[indices]]
                tile = self._stored_columns[storage_index].read_columns(local_indices)
            if len(indices) == len(columns):
                return tile
            if result is None:
                result = tile.new_empty((len(columns), self.row_set.size))
            result[self._device.upload_array(indices)] = tile
        return result

    def get_shifts(self, columns: Ints) -> Floats:
        return self._host.get_shifts(columns)

    def read_whitened_columns(self, columns: Ints, rows: slice = ALL_ROWS) -> Floats:
        return self._host.read_whitened_columns(columns, rows)

    def compute_group_products(self, columns: Ints, bounds: Ints) -> Floats:
        return self._host.compute_group_products(columns, bounds)

    def compute_moments(self, V: Floats, needs_higher_moments: bool = False) -> Moments:
        columns = np.arange(self.column_count)
        sqrt_weights = self.row_set.sqrt_weights if needs_higher_moments else None
        sums = self._matrix.compute_moments(V, columns, sqrt_weights)
        return Moments(sums[: len(V)], sums[len(V)], self.get_shifts(columns), sums[len(V) + 1 :])

    def multiply_columns(self, V: NDArray[Any], columns: Ints, scales: Floats) -> NDArray[Any]:
        return (self._matrix.multiply_columns(V, columns) * scales).T

    def compute_residual_powers(self, basis: Floats, columns: Ints) -> Floats:
        """Return `DeviceMatrix.compute_residual_powers`, of shape (2, columns)."""
        return self._matrix.compute_residual_powers(basis, columns, self.row_set.counts)

    def prepare_vectors(self, V: Floats, norms: Floats, basis: Floats) -> PreparedVectors:
        return _DeviceVectors(
            self._matrix, DeviceResiduals.from_arrays(self._device, V, norms, basis)
        )

    def prepare_draws(self, draws: ResidualDraws, basis: Floats) -> PreparedVectors:
        return _DeviceVectors(self._matrix, DeviceResiduals.from_draws(self._device, *draws, basis))


class _DeviceVectors(PreparedVectors):
    """The filter of `residuals` that are resident on the device of `matrix`."""

    def __init__(self, matrix: DeviceMatrix, residuals: DeviceResiduals) -> None:
        self._matrix = matrix
        self._residuals = residuals
        self.norms = residuals.norms

    @property
    def vector_batch_size(self) -> int:
        return len(self.norms)

    @property
    def tile_width(self) -> int:
        return self._residuals.get_tile_width()

    def filter_pairs(
        self, columns: ScaledColumns, vectors: Ints | slice, threshold: float | None
    ) -> PairProducts:
        tiles = []
        for tile in split_range(len(columns.indices), self.tile_width):
            column_indices, vector_indices, correlations = self._residuals.filter_pairs(
                self._matrix, columns.indices[tile], columns.scales[tile], vectors, threshold
            )
            tiles.append((column_indices + tile.start, vector_indices, correlations))
        return PairProducts._make(concatenate_fields(tiles))
