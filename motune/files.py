"""Writes files whole or not at all: a full disk or a kill leaves the earlier file as it was."""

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
    """A file that takes the place of `path`, and its permissions, when the block ends without an error."""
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
    """Raise now the error that `replacing` would, so that no long computation comes before it."""
    with _errors_naming(path):
        if not _is_stream(path):
            with _draft(path):
                pass


def _is_stream(path: Path) -> bool:
    """A rename would remove a device or a pipe, such as /dev/null, instead of writing to it."""
    return path.is_char_device() or path.is_fifo()


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """An empty file beside the destination, which is where any links lead. Unlike `tempfile`'s, it obeys the umask."""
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
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}; choose another place") from None
