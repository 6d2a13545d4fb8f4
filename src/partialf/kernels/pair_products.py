"""Inner products of selected pairs of rows from two matrices."""

from partialf.arrays import Floats, Ints
from partialf.kernels.vectors import dot
from partialf.runtime.jit import kernel


@kernel
def multiply_row_pairs(A: Floats, a_rows: Ints, B: Floats, b_rows: Ints, out: Floats) -> None:
    """Overwrite ``out[k]`` with ``A[a_rows[k]] @ B[b_rows[k]]``. `A` and `B` are C-ordered."""
    for k in range(len(out)):
        out[k] = dot(A[a_rows[k]], B[b_rows[k]])
