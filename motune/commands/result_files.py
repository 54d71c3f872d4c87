"""Keeps the files that a command writes its results to as the user had them.

A result file may exist before tuning, and may even be an input that the program updates. So every run starts from a
copy of the user's file, or from none, and counts a file as a result only if it has changed. The user's file is put back
after every run, so no candidate's result is ever left in its place.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from motune.errors import ArgumentError, CommandError


class ResultFile:
    """As a context, it keeps a copy of the file. That lies beside it, where a user can find it after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._link = path.readlink() if path.is_symlink() else None
        self._real = Path(os.path.realpath(path))
        self._copy: Path | None = None
        self._stamp: tuple[int, ...] | None = None

    def __enter__(self) -> ResultFile:
        with self._explaining("keep a copy of"):
            if self._real.exists():
                if not self._real.is_file():
                    raise ArgumentError(
                        f"the result {self.path} is not a regular file; name a file, or - for standard output"
                    )
                copy = self._real.with_name(f"{self._real.name}.before-motune-{secrets.token_hex(4)}")
                try:
                    self._copy = Path(shutil.copy2(self._real, copy))
                finally:
                    if not self._copy:
                        copy.unlink(missing_ok=True)
            self._stamp = self._current_stamp()
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()
        if self._copy:
            self._copy.unlink()

    def written(self) -> bytes | None:
        """What the file holds, if it has been written since it was last restored."""
        with self._explaining("read"):
            return None if self._current_stamp() in (None, self._stamp) else self.path.read_bytes()

    def extends_original(self, data: bytes) -> bool:
        """Whether these contents are the user's file with more at its end."""
        with self._explaining("read"):
            original = self._copy.read_bytes() if self._copy else b""
        return 0 < len(original) < len(data) and data.startswith(original)

    def restore(self) -> None:
        with self._explaining("put back"):
            if self._current_stamp() == self._stamp:
                return
            if self.path.is_symlink() or self._link:
                self.path.unlink(missing_ok=True)
            if self._link:
                self.path.symlink_to(self._link)
            if self._copy:
                shutil.copy2(self._copy, self._real)
            else:
                self._real.unlink(missing_ok=True)
            self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, ...] | None:
        """A copy has the original's time of change, so any write gives another stamp, even one of the same bytes."""
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def _explaining(self, task: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            way_out = f"its earlier contents are in {self._copy}" if self._copy else "have the program write elsewhere"
            raise CommandError(f"cannot {task} the result {self.path}: {error.strerror}; {way_out}") from None
