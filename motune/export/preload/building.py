"""Compiles the preloaded library, and keeps the last few builds in the user's cache folder."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from motune.backends.cpu import Target
from motune.backends.cpu.blas import write_kernels
from motune.backends.llvm.fingerprints import emitter_version
from motune.backends.llvm.module import COMPILER
from motune.backends.llvm.object_cache import cache_folder
from motune.errors import ArgumentError, TemporaryFolderError
from motune.export.linking import compile_for_library, link_preloaded
from motune.export.preload.encoding import MAX_LEVELS, encode_plan
from motune.export.preload.library import Library
from motune.export.preload.records import Plan
from motune.files import replacing, require_writable
from motune.levels import BlockedLevel

SOURCES = Path(__file__).parent / "c"
#: Files that include this run before the CPU is checked, or after it has failed. The others are the arithmetic.
_INTERPOSER = b'#include "interposer.h"'
#: The features that help a C compiler's loops, and that every compiler of the last ten years knows.
_FEATURES = "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"
_KEPT_BUILDS = 8


def build(target: Target, levels: Sequence[BlockedLevel]) -> Library:
    """The library with kernels at these levels. It takes its plan and its trace from the environment."""
    levels = tuple(dict.fromkeys(levels))
    if len(levels) > MAX_LEVELS:
        raise ArgumentError(f"a command can be tuned with at most {MAX_LEVELS} levels; name fewer")
    path = _folder() / f"libmotune-{_fingerprint(target, levels)}.so"
    try:
        os.utime(path)
    except OSError:
        with _compiled(target, levels, b"") as built:
            _install(built, path)
        _evict(path.parent)
    return Library(path, levels)


def export_library(path: Path, target: Target, plan: Plan) -> Path:
    """Write a library with the plan built in, which needs no Python. An earlier file stays whole on failure."""
    require_writable(path)
    levels = tuple(dict.fromkeys(choice.level for choice in plan.choices.values() if choice.level is not None))
    with _compiled(target, levels, encode_plan(plan, levels)) as built:
        _install(built, path)
    return path


@contextlib.contextmanager
def _compiled(target: Target, levels: Sequence[BlockedLevel], plan: bytes) -> Iterator[Path]:
    flags = [f"-m{feature}" for feature in target.isa.machine.features if feature in _FEATURES]
    try:
        with tempfile.TemporaryDirectory(prefix="motune-") as scratch:
            kernels, built_in = Path(scratch, "kernels.o"), Path(scratch, "built_in.c")
            built_in.write_text(
                f"const long built_in_bytes = {len(plan)};\n"
                f"_Alignas(8) const unsigned char built_in[] = {{{','.join(map(str, plan)) or 0}}};\n"
            )
            objects = [
                compile_for_library(source, Path(scratch), target, () if _INTERPOSER in source.read_bytes() else flags)
                for source in (built_in, *sorted(SOURCES.glob("*.c")))
            ]
            with kernels.open("wb") as file:
                write_kernels(file, target.isa, levels)
            yield link_preloaded(kernels, objects, SOURCES / "exports.map", target)
    except OSError as error:
        raise TemporaryFolderError(
            f"cannot build the preloaded library: {error.strerror}; name another folder in $TMPDIR"
        ) from None


def _install(built: Path, path: Path) -> None:
    with replacing(path) as file:
        file.write(built.read_bytes())


def _fingerprint(target: Target, levels: Sequence[BlockedLevel]) -> str:
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCES.iterdir())]
    inputs = COMPILER, _emitter_version(), os.environ.get("CC"), target.isa.name, target.isa.machine, levels, sources
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


@functools.cache
def _emitter_version() -> str | None:
    return emitter_version(Path(__file__).parents[2])


def _folder() -> Path:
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
    """The least recently used builds go, and with them whatever a killed writer left."""
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns)[_KEPT_BUILDS:]:
            path.unlink()
