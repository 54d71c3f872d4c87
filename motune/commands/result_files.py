"""Backs up the files that a command writes its results to, and restores them after every run during tuning.

A result file may exist before tuning, and may even be an input that the program updates. So every run starts with the
file as the user had it, or absent if the user had no such file. The file counts as a result only if the run has written
to it. What a run at lowered precision wrote is never left in the file.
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
    """A context manager that backs up one result file on entry, and restores it and deletes the backup on exit.

    The backup lies beside the file, where the user can find it if motune is killed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: If `path` is a symbolic link, its target, so that the link can be recreated if a run replaces it.
        self._link = path.readlink() if path.is_symlink() else None
        self._real = Path(os.path.realpath(path))
        #: The backup. None if the file did not exist.
        self._copy: Path | None = None
        #: The file's `_current_stamp` when it was last in its original state.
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
        """Returns the file's contents if it has been written since it was last restored, and otherwise None."""
        with self._explaining("read"):
            return None if self._current_stamp() in (None, self._stamp) else self.path.read_bytes()

    def extends_original(self, data: bytes) -> bool:
        """Whether `data` is the original contents with more appended."""
        with self._explaining("read"):
            original = self._copy.read_bytes() if self._copy else b""
        return 0 < len(original) < len(data) and data.startswith(original)

    def restore(self) -> None:
        """Puts back the original file and any symbolic link to it, or deletes the file if there was no original."""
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
        """Returns the file's inode, size and modification time, or None if it does not exist.

        A restored file gets the original's modification time, so even rewriting the same bytes changes the stamp.
        """
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def _explaining(self, task: str) -> Iterator[None]:
        """Turns an `OSError` into a `CommandError` that says "cannot <task> the result", and where any backup is."""
        try:
            yield
        except OSError as error:
            advice = f"its earlier contents are in {self._copy}" if self._copy else "have the program write elsewhere"
            raise CommandError(f"cannot {task} the result {self.path}: {error.strerror}; {advice}") from None
