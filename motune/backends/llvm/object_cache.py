"""Caches the object code of compiled kernels on disk, so that later processes need not compile them again.

An entry's file name is a hash of the compiler's version and settings and of the kernel's identity. The file starts with
a checksum, and is put in place by an atomic rename, so processes share the cache with no lock. A kernel whose entry is
damaged is compiled again, and a cache that cannot be written only costs time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from motune.backends.llvm.module import COMPILER, object_code
from motune.files import trim_folder

#: The size limit of one folder. Entries fall evenly into 256 folders, so a write has to scan only its own folder to
#: keep the whole cache within 64 MiB.
FOLDER_BYTES = 256 << 10
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return platformdirs.user_cache_path("motune") / "kernels"


def cached_object_code(identity: str, emit: Callable[[], str]) -> bytes:
    """Returns the object code of the LLVM IR that `emit` returns, from the cache or by compiling and storing it.

    `identity` is the cache key. Equal identities must mean equal IR, and the IR includes the target.
    """
    key = hashlib.sha256(f"{COMPILER}\n{identity}".encode()).hexdigest()
    try:
        path = cache_folder() / key[:2] / key[2:]
    except RuntimeError:  # The user has no home folder.
        return object_code(emit())
    if not path.is_absolute():  # Older releases of platformdirs then leave the `~` in place.
        return object_code(emit())
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(key, code := entry[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                # The modification time marks the entry as recently used, for eviction.
                os.utime(path)
            return code
    code = object_code(emit())
    with contextlib.suppress(OSError):
        _store(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _store(path: Path, entry: bytes) -> None:
    """Writes an entry atomically, and then trims its folder to `FOLDER_BYTES`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(entry)
    os.replace(file.name, path)
    trim_folder(path.parent, FOLDER_BYTES)
