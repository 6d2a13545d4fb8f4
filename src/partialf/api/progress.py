"""The progress bar and the progress callback of a call."""

import multiprocessing
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np
lazy from tqdm import tqdm

from partialf.errors import Option, ParameterError
from partialf.options import Progress
from partialf.runtime.log import logger

_DISPLAY_DELAY_SECONDS = 1.5


def _is_interactive() -> bool:
    """Return whether this is the main thread of the main process, in a terminal or a notebook."""
    if (
        multiprocessing.parent_process()
        or threading.current_thread() is not threading.main_thread()
    ):
        return False
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class _TerminalDisplay:
    """A bar labelled `title` on standard error, which restarts at each stage."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._bar: Any = None

    def show_count(
        self, completed_count: int, total: int | None, unit: str, is_new_stage: bool
    ) -> None:
        """Display `completed_count` of the `total` units of the current stage."""
        if self._bar is None:
            self._bar = tqdm(desc=self._title, leave=False)
            is_new_stage = True
        if is_new_stage:
            self._bar.unit = f" {unit}"
            self._bar.total = total
            self._bar.n = self._bar.last_print_n = 0
        self._bar.update(completed_count - self._bar.n)

    def close(self, is_successful: bool) -> None:
        """Clear the bar, if it was displayed."""
        if self._bar is not None:
            self._bar.close()


class _CallbackDisplay:
    """Passes to `callback` the counts summed over all stages, so that neither count decreases."""

    def __init__(self, callback: Callable[[int, int], object]) -> None:
        self._callback = callback
        self._stage_start = 0
        self._completed_count = 0
        self._total = 0

    def show_count(
        self, completed_count: int, total: int | None, unit: str, is_new_stage: bool
    ) -> None:
        """Call the callback. A stage without a `total` is assumed to have one more unit."""
        if is_new_stage:
            self._stage_start = self._total
        self._completed_count = self._stage_start + int(completed_count)
        self._total = self._stage_start + int(completed_count + 1 if total is None else total)
        self._callback(self._completed_count, self._total)

    def close(self, is_successful: bool) -> None:
        """If `is_successful`, ensure that the last call of the callback has equal counts."""
        total = max(self._total, 1)
        if is_successful and self._completed_count < total:
            self._callback(total, total)


class ProgressBar:
    """The `ProgressReporter` of a call named `title`, which also logs the start and duration.

    `progress` is a callback, or whether to draw a bar on standard error. If `progress` is None, the
    bar appears only in an interactive session, after `_DISPLAY_DELAY_SECONDS`.

    A *stage* is a sequence of updates with the same unit and total, and a nondecreasing count.
    """

    def __init__(self, title: str, progress: Progress) -> None:
        self._display: _TerminalDisplay | _CallbackDisplay
        if callable(progress):
            self._display = _CallbackDisplay(progress)
        elif progress is None or isinstance(progress, int | np.bool_):
            self._display = _TerminalDisplay(title)
        else:
            raise ParameterError(
                t"{Option('progress')} must be True, False, None or a callable that accepts "
                t"(completed, total); got {progress!r}."
            )
        self._title = title
        self._is_enabled = None if progress is None else callable(progress) or bool(progress)
        self._start_time = monotonic()
        self._unit = ""
        self._total: int | None = None
        self._completed_count = 0
        logger.debug("%s started", title)

    def update(self, completed_count: int, total: int | None, unit: str) -> None:
        """Report `completed_count` of the `total` units of a stage. `total` is None if unknown."""
        if self._is_enabled is None and monotonic() - self._start_time > _DISPLAY_DELAY_SECONDS:
            self._is_enabled = _is_interactive()
        # Block counts of an inner loop must not replace the outer loop's count, such as steps.
        is_inner_loop = unit == "blocks" and self._unit not in ("", "blocks")
        if not self._is_enabled or is_inner_loop:
            return
        is_new_stage = (unit, total) != (self._unit, self._total) or (
            completed_count < self._completed_count
        )
        self._unit, self._total, self._completed_count = unit, total, completed_count
        self._display.show_count(completed_count, total, unit, is_new_stage)

    def close(self, is_successful: bool) -> None:
        """Close the display, and log the duration of the call."""
        self._display.close(is_successful)
        outcome = "finished" if is_successful else "failed"
        logger.debug("%s %s: %.4f s", self._title, outcome, monotonic() - self._start_time)
