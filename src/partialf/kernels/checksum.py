"""A checksum of arrays that, unlike zlib's CRC-32, runs at memory bandwidth."""

import numpy as np
from numpy.typing import NDArray

from partialf.runtime.jit import kernel


@kernel
def hash_segments(
    words: NDArray[np.uint32], keys: NDArray[np.uint32], out: NDArray[np.uint64]
) -> None:
    """Overwrite `out` (segments,) with the multilinear hash of each segment of `words`.

    A segment has ``len(keys)`` consecutive words, and its hash is Σ word × key modulo 2⁶⁴. With
    random `keys`, two different segments collide with a probability of about 2⁻³¹ at most.
    """
    for index in range(len(out)):
        segment = words[index * len(keys) : (index + 1) * len(keys)]
        total = np.uint64(0)
        for i in range(len(segment)):
            total += np.uint64(segment[i]) * np.uint64(keys[i])
        out[index] = total
