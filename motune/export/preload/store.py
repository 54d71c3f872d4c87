"""Caches builds of the `LD_PRELOAD` library, and their object files, in the user's cache folder.

Files are named by a hash of their inputs and written atomically, so processes share the folder with no lock.
"""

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
from motune.files import replacing, trim_folder

#: The size to which the cache is trimmed before a file is added.
MAX_BYTES = 64 << 20


def cached_file(pattern: str, inputs: object, make: Callable[[], bytes]) -> Path:
    """Returns the path of the cached file for `inputs`, and first writes it from `make()` if it is missing.

    `repr(inputs)` must determine what `make` returns. Its hash replaces the `{}` in `pattern` to give the file's name.
    """
    path = _folder() / pattern.format(hashlib.sha256(repr(inputs).encode()).hexdigest()[:32])
    with contextlib.suppress(OSError):
        # This fails if the file is missing, and otherwise marks it as recently used.
        os.utime(path)
        return path
    contents = make()
    trim_folder(path.parent, MAX_BYTES)
    with replacing(path) as file:
        file.write(contents)
    return path


def _folder() -> Path:
    """Returns the cache folder, or a temporary one if that is unavailable, read-only or mounted `noexec`."""
    with contextlib.suppress(OSError, RuntimeError):  # A user with no home folder gets a `RuntimeError`.
        if (folder := cache_folder().with_name("preload")).is_absolute():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                return folder
    return _folder_until_exit()


@functools.cache
def _folder_until_exit() -> Path:
    """Returns a temporary folder that is deleted when this process exits."""
    folder = Path(tempfile.mkdtemp(prefix="motune-")).absolute()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
