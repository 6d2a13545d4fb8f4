"""Vector and triangular-matrix primitives for other kernels.

Arrays are float64, in any memory order. Loops vectorise best on contiguous rows.
"""

from numpy import sqrt

from partialf.arrays import Floats
from partialf.runtime.jit import helper, kernel


@helper
def dot(a: Floats, b: Floats) -> float:
    """Return the inner product of `a` (n,) with the first n elements of `b`."""
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@helper
def fill_vector(value: float, out: Floats) -> None:
    """Overwrite every element of `out` (n,) with `value`."""
    for i in range(len(out)):
        out[i] = value


@helper
def scale_vector(factor: float, x: Floats, out: Floats) -> None:
    """Overwrite the first n elements of `out` with `factor` times `x` (n,)."""
    for i in range(len(x)):
        out[i] = factor * x[i]


@helper
def add_scaled_vector(factor: float, x: Floats, out: Floats) -> None:
    """Add `factor` times `x` (n,) to the first n elements of `out`, in place."""
    for i in range(len(x)):
        out[i] += factor * x[i]


@kernel
def combine_rows(coefficients: Floats, rows: Floats, start: int, out: Floats) -> None:
    """Overwrite `out` (m,) with ``coefficients @ rows[:, start : start + m]``.

    `coefficients` is (k,) and `rows` is (k, at least start + m). Rows for trailing zero
    coefficients are skipped.
    """
    row_count = len(rows)
    while row_count and coefficients[row_count - 1] == 0:
        row_count -= 1
    fill_vector(0.0, out)
    # Unrolled so that four rows share each load and store of `out`.
    for k in range(0, row_count - 3, 4):
        a = rows[k, start:]
        b = rows[k + 1, start:]
        c = rows[k + 2, start:]
        d = rows[k + 3, start:]
        p = coefficients[k]
        q = coefficients[k + 1]
        r = coefficients[k + 2]
        s = coefficients[k + 3]
        for j in range(len(out)):
            out[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
    for k in range(row_count - row_count % 4, row_count):
        add_scaled_vector(coefficients[k], rows[k, start : start + len(out)], out)


@helper
def orthogonalize_vector(basis: Floats, x: Floats, coordinates: Floats) -> float:
    """Orthogonalise `x` (n,) against the orthonormal rows of `basis` (k, n), in place.

    Adds ``basis @ x`` to `coordinates` (k,) and returns the norm of the residual. Modified
    Gram-Schmidt runs twice, because one pass loses orthogonality when the residual is small.
    """
    for _ in range(2):
        for i in range(len(basis)):
            coordinate = dot(basis[i], x)
            coordinates[i] += coordinate
            add_scaled_vector(-coordinate, basis[i], x)
    return sqrt(dot(x, x))


@helper
def forward_substitute(lower_triangle: Floats, row: Floats, row_count: int) -> float:
    """Overwrite ``row[:k]`` with the solution z of ``lower_triangle[:k, :k] @ z = row[:k]``.

    Here k is `row_count`. Returns ‖z‖². If `row` is a row of a Gram matrix, z is the off-diagonal
    part of the next row of its Cholesky factor.
    """
    total = 0.0
    for a in range(row_count):
        for b in range(a):
            row[a] -= lower_triangle[a, b] * row[b]
        row[a] /= lower_triangle[a, a]
        total += row[a] * row[a]
    return total
