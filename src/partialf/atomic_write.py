"""Atomic replacement of files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block raises no exception.

    The temporary file has the directory, suffix and permissions of `path`, and is deleted on
    failure. A character device or a pipe, such as /dev/stdout, is yielded directly.
    """
    if Path(path).is_char_device() or Path(path).is_fifo():
        yield Path(path)
        return
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".{uuid4().hex}{Path(path).suffix}")
    try:
        with _translate_write_errors(path):
            if target_path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            mode = target_path.stat().st_mode | 0o200 if target_path.exists() else 0o666
            temporary_path.touch(mode)
        yield temporary_path
        with _translate_write_errors(path):
            with temporary_path.open("ab") as file:
                os.fsync(file.fileno())
            if target_path.exists():
                temporary_path.chmod(target_path.stat().st_mode)
            temporary_path.replace(target_path)
    finally:
        # The file does not exist after a replacement, or if its creation failed.
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def _translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Re-raise an OSError with `path` as its file name, instead of the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write the file: {error.strerror}. Pass a file path in an existing, writable "
            "directory with free space",
            str(path),
        ) from error
