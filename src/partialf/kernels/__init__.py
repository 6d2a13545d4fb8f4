"""Numba kernels: compiled loops over arrays and scalars.

`Floats` arrays are float64, `Ints` are int64 and `Flags` are bool. Kernels do not check bounds.
"""

# Importing this module registers its functions with the interpreter.
from partialf.kernels import numpy_equivalents  # noqa: F401
