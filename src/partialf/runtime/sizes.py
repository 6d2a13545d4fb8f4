"""The block sizes and thresholds that determine how work is divided. They affect no result."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

TASKS_PER_PASS = 16
"""The number of tasks into which a large pass is divided, for load balancing."""

MAX_TASK_ELEMENTS = 2**27
"""The maximum elements per task, which bounds the latency of Ctrl-C."""


@dataclass(frozen=True, slots=True)
class BlockSizes:
    """Tuning parameters. Tests use small values, so that small problems reach every code path."""

    tile_elements: int = 2**17
    """The number of float64 values that fit in the L2 cache of one core."""
    blas_block_length: int = 512
    """The block dimension at which BLAS reaches its peak throughput."""
    task_elements: int = 2**20
    """Minimum elements per task. Below this, thread wake-up latency dominates."""
    task_values: int = 2**15
    """Minimum values per task, for work that computes a logarithm or square root of each."""
    max_copied_elements: int = 2**20
    """Maximum elements at which a float64 copy costs less than compiling for another dtype."""
    long_column_rows: int = 8192
    """Minimum rows at which reading a table's column in place costs less than copying it."""
    max_fused_vectors: int = 48
    """Maximum vectors at which one fused pass is faster than a matrix product on copied tiles."""
    min_simd_columns: int = 16
    """The number of columns that a loop across columns needs to fill its SIMD registers."""
    max_small_design_columns: int = 256
    """Maximum columns of X at which a screen is faster as a pass over its many responses."""
    response_batch_size: int = 2048
    """The number of responses in one matrix product with a block of columns."""
    min_tabulated_values: int = 2000
    """The number of direct evaluations of the F distribution that cost as much as tabulating it."""
    max_narrow_factor_columns: int = 100
    """A factor with more columns is *wide*: it is absorbed, and gets no indicator columns.

    A search also omits its interactions, which is the only effect of a size on a result."""
    max_gram_columns: int = 256
    """Maximum columns at which a typical search takes enough steps to amortise the Gram matrix."""
    min_lookahead_rows: int = 128
    """The row count up to which sampling noise dominates the entry order, so look-ahead fails."""
    lookahead_columns: int = 20
    """The number of vectors at which the arithmetic of a pass costs as much as its reads."""
    max_lookahead_columns: int = 62
    """The number of predicted additions per pass when their effects far exceed sampling noise."""
    pilot_rows: int = 4096
    """The row count of a pilot search, at which correlations have a standard error of 0.016."""
    operations_between_pauses: int = 2**26
    """The multiplication count after which a kernel returns, since Ctrl-C cannot interrupt it."""
    initial_subset_budget: int = 2000
    """The number of models that the best-subset search visits before threads first share bounds."""
    min_rows_for_higher_moments: int = 200
    """Minimum observations at which moments typically prove that a test needs no calibration."""


_DEFAULT_SIZES = BlockSizes()
_current_sizes = ContextVar("block_sizes", default=_DEFAULT_SIZES)


def get_block_sizes() -> BlockSizes:
    """Return the sizes of the current context."""
    return _current_sizes.get()


@contextmanager
def use_block_sizes(sizes: BlockSizes) -> Iterator[None]:
    """Make `sizes` current within a ``with`` block, also for the tasks that it starts."""
    token = _current_sizes.set(sizes)
    try:
        yield
    finally:
        _current_sizes.reset(token)
