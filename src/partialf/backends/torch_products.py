"""Products of columns and vectors on a PyTorch device: a float16 filter and a float64 recheck.

This module imports only NumPy and PyTorch and runs on Python 3.12, so that it can be tested and
timed on a GPU host by itself. Its public methods take and return NumPy arrays.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Array = NDArray[Any]

# Above this row count, the float16 error bound approaches the correlations that it must separate.
_MAX_HALF_PRECISION_ROWS = 2**14
# The row count is padded to a multiple of this value, which tensor cores require.
_ALIGNMENT = 8
# The filter takes the maximum of this many products before it compares them individually.
_GROUP_SIZE = 256
# Larger tiles gain no speed, because their kernel launches already take a negligible time.
_MAX_TILE_ELEMENTS = 2**28
# A tile whose pairs are all retained needs this much memory per element, mainly for indices.
_BYTES_PER_TILE_ELEMENT = 96
_HOST_MEMORY_BYTES = 2**30
# Covers the rounding of float64 arithmetic, and of a threshold that is stored as float32.
_COMPARISON_ERROR = 1e-7

# PyTorch's precision settings are global, and concurrent tiles would multiply the peak memory.
_lock = threading.RLock()


def bound_half_precision_error(row_count: int) -> float:
    """Return a bound on the error of a float16 product of two unit vectors.

    Each operand and the result are rounded to 11 bits. The second term covers accumulation in
    float32, which matrix units truncate, and the underflow of small elements.
    """
    return 3 * 2.0**-11 + (row_count + 8) * 2.0**-22


@contextmanager
def _require_float32_accumulation() -> Iterator[None]:
    """Disable the settings that invalidate `bound_half_precision_error`, and restore them."""
    settings = torch.backends.cuda.matmul
    allows_reduction = (
        settings.allow_fp16_reduced_precision_reduction,
        settings.allow_fp16_reduced_precision_reduction_split_k,
    )
    allows_accumulation = settings.allow_fp16_accumulation
    settings.allow_fp16_reduced_precision_reduction = False
    settings.allow_fp16_accumulation = False
    try:
        yield
    finally:
        settings.allow_fp16_reduced_precision_reduction = allows_reduction
        settings.allow_fp16_accumulation = allows_accumulation


class Device:
    """The PyTorch device `name`. Construction raises if it cannot compute in float64."""

    def __init__(self, name: Any) -> None:
        probe = torch.zeros(1, dtype=torch.float64, device=torch.device(name))
        probe.item()
        # Unlike "cuda", the device of a tensor has an index, and is the same in every thread.
        self.device = probe.device
        self.free_bytes = _HOST_MEMORY_BYTES
        if self.device.type == "cuda":
            cached_bytes = torch.cuda.memory_reserved(self.device)
            cached_bytes -= torch.cuda.memory_allocated(self.device)
            self.free_bytes = torch.cuda.mem_get_info(self.device)[0] + cached_bytes
        self.tile_elements = min(
            self.free_bytes // 2 // _BYTES_PER_TILE_ELEMENT, _MAX_TILE_ELEMENTS
        )
        self._retained_uploads: dict[str, tuple[Array, Tensor]] = {}
        self._resident_sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def upload_array(self, array: Array) -> Tensor:
        """Return a copy of `array` on the device, with the same dtype."""
        if min(array.strides, default=0) < 0:
            array = array.copy()
        return torch.tensor(array, device=self.device)

    def upload_cached_array(self, key: str, array: Array) -> Tensor:
        """Return the device's copy of `array`, cached until another array is passed for `key`."""
        with _lock:
            if self._retained_uploads.get(key, (None,))[0] is not array:
                self._retained_uploads[key] = array, self.upload_array(array).contiguous()
            return self._retained_uploads[key][1]

    def reserve_memory(self, owner: Any, byte_count: int) -> bool:
        """Reserve `byte_count` while `owner` exists, if all reservations fit in ¼ of the memory."""
        with _lock:
            if sum(self._resident_sizes.values()) + byte_count > self.free_bytes // 4:
                return False
            self._resident_sizes[owner] = byte_count
            return True

    def evaluate_arrays(self, function: Callable[..., Any], *arrays: Array) -> list[Array]:
        """Return the list ``function(*arrays)``, computed on float64 tensors."""
        with _lock:
            results = function(*(self.upload_array(array).double() for array in arrays))
            return [result.cpu().numpy() for result in results]

    def split_range(self, length: int, elements_per_item: int) -> list[slice]:
        """Return ranges of `length` items whose float64 temporaries fit in the memory of a tile."""
        size = max(self.tile_elements // (4 * elements_per_item), 1)
        return [slice(start, start + size) for start in range(0, max(length, 1), size)]

    def multiply_filter_operands(self, A: Tensor, B: Tensor) -> Tensor:
        """Return ``A @ B.T`` in the dtype of the operands, accumulated in at least float32."""
        with _require_float32_accumulation(), torch.autocast(self.device.type, enabled=False):
            if self.device.type == "cpu" and A.dtype == torch.float16:
                # Most CPUs have no float16 arithmetic. The rounding is that of a GPU.
                return (A.float() @ B.float().T).half()
            return A @ B.T


class StoredColumns(NamedTuple):
    """Columns in the type in which the host stores them."""

    values: Array
    """(stored columns, stored rows) in any memory order, or bytes of four two-bit codes."""
    columns: Array
    """The index in `values` of each column."""
    rows: Array | None = None
    """The index in `values` of each row, or None for all rows."""
    code_values: Array | None = None
    """The value of each two-bit code, of shape (columns, 4), if `values` is packed."""
    missing_codes: Sequence[float] = ()
    fill_values: Array | None = None
    """The value of each column that replaces NaN and `missing_codes`."""


class DeviceColumns:
    """Whitened columns √w (x − shift) that are decoded on `device` from their `stored` type.

    The columns are uploaded once if `Device.reserve_memory` succeeds, and otherwise in the blocks
    in which they are read.
    """

    def __init__(
        self, device: Device, stored: StoredColumns, shifts: Array, sqrt_weights: Array | None
    ) -> None:
        self._device = device
        self._stored = stored
        self._shifts = device.upload_array(shifts)
        self._sqrt_weights, self._rows, self._code_values, self._fill_values = (
            None if array is None else device.upload_array(array)
            for array in (sqrt_weights, stored.rows, stored.code_values, stored.fill_values)
        )
        start, stop, count = stored.columns.min(), stored.columns.max() + 1, len(stored.columns)
        # Uploading a range needs no gather on the host, but includes the unused columns in it.
        is_range = stop - start <= 2 * count
        self._resident_indices = stored.columns - start if is_range else np.arange(count)
        self._resident_values = None
        if device.reserve_memory(
            self, stored.values[0].nbytes * (stop - start if is_range else count)
        ):
            selection = slice(start, stop) if is_range else stored.columns
            self._resident_values = device.upload_array(stored.values[selection])

    def read_columns(self, columns: Array) -> Tensor:
        """Return the whitened `columns` as a new float64 tensor (columns, rows)."""
        device = self._device
        indices = device.upload_array(columns)
        if self._resident_values is None:
            values = device.upload_array(self._stored.values[self._stored.columns[columns]])
        else:
            values = self._resident_values[device.upload_array(self._resident_indices[columns])]
        if self._code_values is not None and self._rows is not None:
            codes = values[:, self._rows >> 2] >> (2 * (self._rows & 3)) & 3
            values = self._code_values[indices].gather(1, codes)
        else:
            values = values.to(torch.float64, memory_format=torch.contiguous_format)
            if self._rows is not None:
                values = values[:, self._rows]
        for code in self._stored.missing_codes:
            values.masked_fill_(values == code, torch.nan)
        if self._fill_values is not None:
            values = torch.where(values.isnan(), self._fill_values[indices, None], values)
        values -= self._shifts[indices, None]
        if self._sqrt_weights is not None:
            values *= self._sqrt_weights
        return values


class DeviceMatrix:
    """Operations on whitened columns of `row_count` rows, which `read_columns` puts on `device`."""

    def __init__(
        self, device: Device, read_columns: Callable[[Array], Tensor], row_count: int
    ) -> None:
        self.device = device
        self.read_columns = read_columns
        self.row_count = row_count

    def _map_tiles(
        self, function: Callable[[Tensor], Tensor], columns: Array, output_size: int
    ) -> Array:
        """Concatenate `function`, which has `output_size` values per column, over tiles."""
        results = []
        for tile in self.device.split_range(len(columns), self.row_count + output_size):
            with _lock:
                results.append(function(self.read_columns(columns[tile])).cpu())
        return torch.cat(results, dim=1).numpy()

    def multiply_columns(self, V: Array, columns: Array) -> Array:
        """Return the float64 products (vectors, columns) with `V`, which stays on the device."""
        vectors = self.device.upload_cached_array("vectors", V).double()
        return self._map_tiles(lambda tile: vectors @ tile.T, columns, len(V))

    def compute_moments(self, V: Array, columns: Array, sqrt_weights: Array | None) -> Array:
        """Return rows of the products with `V`, then Σ x̃², and Σ x̃³ / √w and Σ x̃⁴ / w.

        The last two are omitted if `sqrt_weights` is None.
        """
        vectors = self.device.upload_array(V)
        divisors = None if sqrt_weights is None else self.device.upload_array(sqrt_weights)

        def compute_tile_moments(tile: Tensor) -> Tensor:
            squares = tile.square()
            sums = [vectors @ tile.T, squares.sum(dim=1)]
            if divisors is not None:
                squares /= divisors
                sums += [torch.linalg.vecdot(squares, tile), torch.linalg.vecdot(squares, squares)]
            return torch.vstack(sums)

        return self._map_tiles(compute_tile_moments, columns, len(V))

    def compute_residual_powers(self, basis: Array, columns: Array, counts: Array) -> Array:
        """Return Σ u³ / √c and Σ u⁴ / c as two rows, for each unit residual u on `basis`.

        Here c are the `counts` of observations that the rows represent.
        """
        basis_tensor, divisors = (
            self.device.upload_array(basis),
            self.device.upload_array(np.sqrt(counts)),
        )

        def compute_tile_powers(tile: Tensor) -> Tensor:
            _project_out(tile, basis_tensor)
            tile /= torch.linalg.vector_norm(tile, dim=1, keepdim=True)
            squares = tile.square() / divisors
            return torch.stack([torch.linalg.vecdot(squares, other) for other in (tile, squares)])

        return self._map_tiles(compute_tile_powers, columns, 2)


def _project_out(vectors: Tensor, basis: Tensor) -> None:
    vectors.addmm_(vectors @ basis.T, basis, alpha=-1)


def _round_to_filter_type(vectors: Tensor, scales: Tensor, multiple: int) -> Tensor:
    """Return `vectors` times `scales`, padded with zeros to a `multiple` of vectors."""
    count, length = vectors.shape
    dtype = torch.float16 if length <= _MAX_HALF_PRECISION_ROWS else torch.float64
    shape = count + -count % multiple, length + -length % _ALIGNMENT
    result = vectors.new_zeros(shape, dtype=dtype)
    torch.mul(vectors, scales[:, None], out=result[:count, :length])
    return result


class DeviceResiduals:
    """Residual `vectors` (vectors, rows) on an orthonormal `basis`, resident on `device`."""

    def __init__(self, device: Device, vectors: Tensor, norms: Tensor, basis: Tensor) -> None:
        self._device = device
        self._vectors = vectors
        self._norms = norms
        self._basis = basis
        self._rounded_vectors = _round_to_filter_type(vectors, 1 / norms, 1)
        self.norms = norms.cpu().numpy()

    @classmethod
    def from_arrays(cls, device: Device, V: Array, norms: Array, basis: Array) -> Self:
        """Upload the residuals `V`. An infinite norm makes a vector's correlations zero."""
        with _lock:
            return cls(device, *map(device.upload_array, (V, norms, basis)))

    @classmethod
    def from_draws(
        cls, device: Device, residual: Array, orders: Array, flips_signs: bool, basis: Array
    ) -> Self:
        """Permute `residual` by each of `orders`, or flip signs by parity, and project it."""
        with _lock:
            values, indices = (
                device.upload_array(residual),
                device.upload_cached_array("orders", orders),
            )
            if flips_signs:
                vectors = torch.where(indices & 1 == 1, values, -values)
            else:
                vectors = values[indices]
            basis_tensor = device.upload_array(basis)
            _project_out(vectors, basis_tensor)
            return cls(device, vectors, torch.linalg.vector_norm(vectors, dim=1), basis_tensor)

    def get_tile_width(self) -> int:
        """Return the number of columns for one call of `filter_pairs`."""
        vector_count, row_count = self._vectors.shape
        return max(self._device.tile_elements // max(vector_count, 4 * row_count), 1)

    def filter_pairs(
        self,
        matrix: DeviceMatrix,
        columns: Array,
        scales: Array,
        vectors: Array | slice,
        threshold: float | None,
    ) -> tuple[Array, Array, Array]:
        """Return the pairs whose float64 correlation reaches `threshold` in magnitude.

        `scales` are 1 / ‖x⊥‖ of `columns`. If `threshold` is None, the pairs with the largest
        magnitude of each vector are returned. The result is the indices into `columns`, the indices
        into `vectors`, and the signed correlations.
        """
        with _lock:
            device = self._device
            index = vectors if isinstance(vectors, slice) else device.upload_array(vectors)
            tile, scale_tensor = matrix.read_columns(columns), device.upload_array(scales)
            _project_out(tile, self._basis)
            rounded_tile = _round_to_filter_type(tile, scale_tensor, _GROUP_SIZE)
            products = device.multiply_filter_operands(self._rounded_vectors[index], rounded_tile)
            error_bound = _COMPARISON_ERROR
            if products.dtype == torch.float16:
                error_bound += bound_half_precision_error(matrix.row_count)
            vector_indices, column_indices = _find_large_products(
                products, len(columns), threshold, error_bound
            )
            exact_vectors = self._vectors[index]
            correlations = torch.cat(
                [
                    torch.linalg.vecdot(
                        tile[column_indices[pairs]], exact_vectors[vector_indices[pairs]]
                    )
                    for pairs in device.split_range(len(column_indices), matrix.row_count)
                ]
            )
            correlations *= scale_tensor[column_indices] / self._norms[index][vector_indices]
            magnitudes = correlations.abs()
            minima: Any = threshold
            if threshold is None:
                maxima = magnitudes.new_zeros(len(products))
                minima = maxima.scatter_reduce_(0, vector_indices, magnitudes, "amax")
                minima = minima[vector_indices]
            is_retained = (magnitudes >= minima - _COMPARISON_ERROR).cpu().numpy()
            return (
                column_indices.cpu().numpy()[is_retained],
                vector_indices.cpu().numpy()[is_retained],
                correlations.cpu().numpy()[is_retained],
            )


def _find_large_products(
    products: Tensor, column_count: int, threshold: float | None, error_bound: float
) -> tuple[Tensor, Tensor]:
    """Return the indices (vector, column) of the `products` that may reach `threshold`.

    If `threshold` is None, the result has every candidate for a vector's maximum. Columns from
    `column_count` onwards are padding.
    """
    groups = products.view(len(products), -1, _GROUP_SIZE)
    group_maxima = torch.linalg.vector_norm(groups, torch.inf, dim=2).float()
    if threshold is None:
        minima = group_maxima.amax(dim=1, keepdim=True) - 2 * error_bound
    else:
        minima = group_maxima.new_full((len(products), 1), threshold - error_bound)
    vectors, group_indices = (group_maxima >= minima).nonzero(as_tuple=True)
    is_large = groups[vectors, group_indices].abs() >= minima[vectors]
    offsets = torch.arange(_GROUP_SIZE, device=products.device)
    is_large &= offsets < column_count - group_indices[:, None] * _GROUP_SIZE
    retained_groups, retained_offsets = is_large.nonzero(as_tuple=True)
    return vectors[retained_groups], group_indices[retained_groups] * _GROUP_SIZE + retained_offsets
