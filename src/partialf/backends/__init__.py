"""Arithmetic on the whitened columns of a source: moments, products and row reductions.

Importing this package registers every specialised back end with `create_backend`.
"""

from partialf.backends import categorical, chunked, dense, packed, pgen, sparse, views  # noqa: F401
