"""Writes files atomically, so that a full disk or a killed process leaves any earlier file, and trims caches."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from motune.errors import ArgumentError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path`, keeping its permissions, if the block ends without an error.

    A device or a pipe is written directly.
    """
    with _errors_naming(path):
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        with _draft(path) as (draft, destination):
            with draft.open("wb") as file:
                if destination.exists():
                    shutil.copymode(destination, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(destination)


def require_writable(path: Path) -> None:
    """Raises the same error as `replacing` for an unwritable path, so that a caller can fail before long work."""
    with _errors_naming(path):
        if not _is_stream(path):
            with _draft(path):
                pass


def trim_folder(folder: Path, max_bytes: int) -> None:
    """Deletes a cache's least recently used files beyond `max_bytes`. Partial files from a killed writer count too."""
    size = 0
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns):
            size += entry.stat().st_size
            if size > max_bytes:
                os.unlink(entry)


def _is_stream(path: Path) -> bool:
    """Whether the path is a device or a pipe, such as /dev/null, which a rename would remove instead of writing to."""
    return path.is_char_device() or path.is_fifo()


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a new empty file beside the destination, and the destination with its links resolved.

    The new file is deleted on exit, unless it has been renamed. Unlike a `tempfile`, its permissions follow the umask.
    """
    destination = Path(os.path.realpath(path))
    if destination.is_dir():
        raise ArgumentError(f"cannot write {path}, which is a folder; name the file to write")
    draft = destination.with_name(f".motune-{secrets.token_hex(8)}")
    draft.touch(exist_ok=False)
    try:
        yield draft, destination
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Turns an `OSError` into an `ArgumentError` that names the path."""
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}; choose another place") from None
