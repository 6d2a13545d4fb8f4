"""Array expressions that the interpreter runs in place of the loops that dominate a first call.

Each function has the parameters and the effect of the documented functions in its decorator.
Compiled code never calls this module. Without this module, a first search compiles its passes over
X.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from partialf.arrays import Floats, Ints
from partialf.kernels import addressing, dense_copies, dense_moments, vectors
from partialf.runtime.interpreter import interpret_instead_of
from partialf.runtime.pool import split_range
from partialf.runtime.sizes import get_block_sizes


@interpret_instead_of(vectors.dot)
def _compute_dot(a: Floats, b: Floats) -> float:
    return np.float64(a @ b[: len(a)])


@interpret_instead_of(vectors.add_scaled_vector)
def _add_scaled_vector(factor: float, x: Floats, out: Floats) -> None:
    out[: len(x)] += factor * x


@interpret_instead_of(vectors.combine_rows)
def _combine_rows(coefficients: Floats, rows: Floats, start: int, out: Floats) -> None:
    row_count = len(np.trim_zeros(coefficients[: len(rows)], "b"))
    out[:] = coefficients[:row_count] @ rows[:row_count, start : start + len(out)]


@interpret_instead_of(addressing.view_elements)
def _view_elements(address: int, element_count: int, dtype_template: NDArray[Any]) -> NDArray[Any]:
    view = addressing.view_elements(address, element_count, dtype_template)
    view.flags.writeable = False  # The interpreter could not undo a write by address.
    return view


def _read_tile(column_addresses: Ints, row_offsets: Ints, dtype_template: NDArray[Any]) -> Floats:
    """Return a float64 copy (columns, rows) of the addressed elements."""
    addresses = column_addresses[:, None] + row_offsets
    if not addresses.size:
        return np.empty(addresses.shape)
    min_address = int(addresses.min())
    first_element = _view_elements(min_address, 1, dtype_template)
    # Element k of this view starts k bytes after the first. Only indexed elements are read.
    elements = as_strided(first_element, (addresses.max() - min_address + 1,), (1,))
    return elements[addresses - min_address].astype(np.float64, copy=False)


def _split_columns(column_count: int, row_count: int) -> list[slice]:
    return split_range(column_count, get_block_sizes().tile_elements // max(row_count, 1))


@interpret_instead_of(dense_copies.gather_columns)
def _gather_columns(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    rows_per_block: int,
    out: Floats,
    output_offset: int,
) -> None:
    rows = slice(output_offset, output_offset + len(row_offsets))
    for columns in _split_columns(len(column_addresses), len(row_offsets)):
        out[columns, rows] = _read_tile(column_addresses[columns], row_offsets, dtype_template)


@interpret_instead_of(
    dense_moments.add_moments_row_major,
    dense_moments.add_moments_tiled,
    dense_moments.add_moments_column_major,
)
def _add_moments(
    column_addresses: Ints,
    row_offsets: Ints,
    dtype_template: NDArray[Any],
    imputation: dense_moments.Imputation | None,
    shift: Floats,
    weights: Floats,
    V: Floats,
    row_range: tuple[int, int],
    sums: Floats,
    higher_moments: Floats | None,
    column_offset: int,
) -> None:
    rows = slice(*row_range)
    for columns in _split_columns(len(column_addresses), rows.stop - rows.start):
        tile = _read_tile(column_addresses[columns], row_offsets[rows], dtype_template)
        if imputation is not None:
            is_missing = np.isnan(tile) | (tile == imputation[0])
            tile = np.where(is_missing, imputation[1][columns, None], tile)
        tile -= shift[columns, None]
        weighted_squares = weights[rows] * tile * tile
        outputs = slice(column_offset + columns.start, column_offset + columns.stop)
        sums[0, outputs] += weighted_squares.sum(axis=1)
        sums[1 : 1 + len(V), outputs] += np.vecdot(V[:, None, rows], tile)
        if higher_moments is not None:
            higher_moments[0, outputs] += np.vecdot(weighted_squares, tile)
            higher_moments[1, outputs] += np.vecdot(weighted_squares, tile * tile)
