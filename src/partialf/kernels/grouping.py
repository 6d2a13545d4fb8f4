"""The counting sort of rows by their group."""

import numpy as np

from partialf.arrays import Ints
from partialf.runtime.jit import kernel


@kernel
def sort_by_code(codes: Ints, bounds: Ints, order: Ints) -> None:
    """Write to `order` (rows,) the indices that stably sort `codes` (rows,).

    `codes` must be in [−1, group_count), and is not bounds-checked. `bounds` (group_count + 2,)
    must be zero on entry. On return, group g occupies ``order[bounds[g]:bounds[g + 1]]``. All
    arrays are int64.
    """
    for row in range(len(codes)):
        bounds[np.uint64(codes[row] + 2)] += 1
    for group in range(1, len(bounds)):
        bounds[group] += bounds[group - 1]
    for row in range(len(codes)):
        index = np.uint64(codes[row] + 1)
        order[np.uint64(bounds[index])] = row
        bounds[index] += 1
