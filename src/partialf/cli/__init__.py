"""The command line. Results go to standard output, and diagnostics to standard error."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from partialf.cli.arguments import parse_arguments
from partialf.cli.messages import print_diagnostic

# These imports are lazy, so that --help and --version load no numerical library.
lazy from partialf.cli.commands import run_command
lazy from partialf.sources.allocation import AllocationError

_OUT_OF_MEMORY_MESSAGE = (
    "The data does not fit in the available memory. Save FILE as Parquet, which is read in "
    "batches, or use fewer rows or columns."
)
# A shell reports termination by signal N as the exit status 128 + N.
_SIGNAL_STATUS_OFFSET = 128


def _print_warning(message: object, *_: Any) -> None:
    print_diagnostic("warning", message)


def _exit_on_signal(signal_number: int, _frame: object) -> NoReturn:
    """Raise SystemExit, so that context managers delete their temporary files."""
    raise SystemExit(_SIGNAL_STATUS_OFFSET + signal_number)


def run_program() -> int:
    """Run `main` as the process entry point, and return its exit status.

    This handles termination signals, and avoids the cost of idle BLAS threads and of garbage
    collection. These settings affect the entire process, so `main` does not apply them.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    for member in signal.Signals:
        # Preserve an inherited SIG_IGN disposition, such as the one that nohup sets for SIGHUP.
        if member.name in ("SIGTERM", "SIGHUP") and signal.getsignal(member) == signal.SIG_DFL:
            signal.signal(member, _exit_on_signal)
    gc.disable()
    exit_status = main()
    gc.freeze()
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default ``sys.argv[1:]``, and return the exit status."""
    flags = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning  # type: ignore[assignment]
            run_command(flags)
        sys.stdout.flush()
    except BrokenPipeError:
        # Otherwise, flushing the closed pipe at exit would raise a second BrokenPipeError.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return _SIGNAL_STATUS_OFFSET + signal.SIGINT
    except MemoryError as error:
        # The errors of NumPy and Arrow describe one allocation, and suggest no fix.
        has_advice = isinstance(error, AllocationError)
        print_diagnostic("error", error if has_advice else _OUT_OF_MEMORY_MESSAGE)
        return 1
    except (ValueError, OSError, ImportError) as error:
        print_diagnostic("error", error)
        return 1
    return 0
