"""Benchmarks and their subprocesses time compiled kernels, regardless of the cache state."""

import os

os.environ["PARTIALF_INTERPRET"] = "0"
