"""The logger `partialf`. All records have the level DEBUG, so none is emitted by default."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

logger = logging.getLogger("partialf")


def is_logging_enabled() -> bool:
    """Return whether DEBUG records are emitted. Call it before computing costly arguments."""
    return logger.isEnabledFor(logging.DEBUG)


@contextmanager
def log_duration(message: str, *arguments: object) -> Iterator[None]:
    """Log ``message % arguments`` and the duration of a ``with`` block, unless the block raises."""
    start_time = perf_counter()
    yield
    logger.debug(message + ": %.4f s", *arguments, perf_counter() - start_time)
