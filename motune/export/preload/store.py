"""Keeps built libraries and their parts in the user's cache folder. Processes share it with no lock."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from motune.backends.llvm.object_cache import cache_folder
from motune.files import replacing

MAX_BYTES = 64 << 20


def cached_file(pattern: str, inputs: object, make: Callable[[], bytes]) -> Path:
    """The `repr` of `inputs` must determine what `make` gives. Its hash fills in the pattern of the file's name."""
    path = _folder() / pattern.format(hashlib.sha256(repr(inputs).encode()).hexdigest()[:32])
    with contextlib.suppress(OSError):
        os.utime(path)
        return path
    contents = make()
    _evict(path.parent)
    with replacing(path) as file:
        file.write(contents)
    return path


def _folder() -> Path:
    """One from which a library can be loaded."""
    with contextlib.suppress(OSError, RuntimeError):  # The second is for a user with no home folder.
        if (folder := cache_folder().with_name("preload")).is_absolute():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                return folder
    return _folder_until_exit()


@functools.cache
def _folder_until_exit() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="motune-")).absolute()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _evict(folder: Path) -> None:
    """The least recently used files go, and with them whatever a killed writer left."""
    size = 0
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            size += path.stat().st_size
            if size > MAX_BYTES:
                path.unlink()
