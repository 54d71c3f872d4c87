"""Compiles and links the `LD_PRELOAD` library that intercepts a program's BLAS calls.

The library has three parts: the C sources in `c/`, matrix-product kernels that LLVM generates for each precision level,
and a built-in *plan* (the level for each call site), which is empty except in an export.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from motune.backends.cpu import Target
from motune.backends.cpu.blas import write_kernels
from motune.backends.llvm.fingerprints import emitter_version
from motune.backends.llvm.module import COMPILER
from motune.errors import ArgumentError, TemporaryFolderError
from motune.export.linking import compile_for_library, link_preloaded, merge_objects
from motune.export.preload.encoding import MAX_LEVELS, encode_plan
from motune.export.preload.library import Library
from motune.export.preload.records import Plan
from motune.export.preload.store import cached_file
from motune.files import replacing, require_writable
from motune.levels import BlockedLevel

SOURCES = Path(__file__).parent / "c"
#: The C files that have this line intercept the calls. They must also run on a CPU without the target's instructions,
#: so they are compiled for the baseline CPU. The other files do the arithmetic, and use the target's instructions.
_INTERPOSER = b'#include "interposer.h"'
#: The CPU features passed as `-m` flags: those that speed up C loops, and that any compiler of the last ten years
#: knows.
_FEATURES = "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"


def build(target: Target, levels: Sequence[BlockedLevel]) -> Library:
    """Returns a library with kernels for these levels, from the cache if possible. It reads its plan at run time."""
    levels = tuple(dict.fromkeys(levels))
    inputs = _c_inputs(target), _kernel_inputs(target, levels)
    # The empty bytes mean that no plan is built in.
    return Library(cached_file("libmotune-{}.so", inputs, lambda: _link(target, levels, b"")), levels)


def export_library(path: Path, target: Target, plan: Plan) -> Path:
    """Writes a library with the plan built in, which needs no Python. A failure leaves any earlier file intact."""
    require_writable(path)
    levels = tuple(dict.fromkeys(choice.level for choice in plan.choices.values() if choice.level is not None))
    library = _link(target, levels, encode_plan(plan, levels))
    with replacing(path) as file:
        file.write(library)
    return path


def _link(target: Target, levels: Sequence[BlockedLevel], plan: bytes) -> bytes:
    """Returns the bytes of the linked library, with the encoded `plan` built in.

    The C compiler and LLVM each take some seconds, so they run in parallel, and their objects are cached separately.
    """
    if len(levels) > MAX_LEVELS:
        raise ArgumentError(f"a command can be tuned with at most {MAX_LEVELS} levels; name fewer")
    with ThreadPoolExecutor(1) as pool, _scratch() as folder:
        c_code = pool.submit(cached_file, "c-{}.o", _c_inputs(target), lambda: _compile_c(target))
        kernels = cached_file("kernels-{}.o", _kernel_inputs(target, levels), lambda: _generate_kernels(target, levels))
        (built_in := folder / "built_in.c").write_text(
            f"const long built_in_bytes = {len(plan)};\n"
            f"_Alignas(8) const unsigned char built_in[] = {{{','.join(map(str, plan)) or 0}}};\n"
        )
        objects = compile_for_library(built_in, folder, target, ()), c_code.result(), kernels
        return link_preloaded(objects, SOURCES / "exports.map", folder, target).read_bytes()


def _compile_c(target: Target) -> bytes:
    """Compiles all the C sources, and returns them as one relocatable object."""
    flags = [f"-m{feature}" for feature in target.isa.machine.features if feature in _FEATURES]
    with _scratch() as folder:
        objects = [
            compile_for_library(source, folder, target, () if _INTERPOSER in source.read_bytes() else flags)
            for source in sorted(SOURCES.glob("*.c"))
        ]
        return merge_objects(objects, folder, target).read_bytes()


def _generate_kernels(target: Target, levels: Sequence[BlockedLevel]) -> bytes:
    write_kernels(file := io.BytesIO(), target.isa, levels)
    return file.getvalue()


def _c_inputs(target: Target) -> object:
    """Returns the cache key of the compiled C code."""
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCES.iterdir())]
    return sources, os.environ.get("CC"), _emitter_version(), target.isa.machine


def _kernel_inputs(target: Target, levels: Sequence[BlockedLevel]) -> object:
    """Returns the cache key of the generated kernels."""
    return COMPILER, _emitter_version(), target.isa.name, target.isa.machine, levels


@functools.cache
def _emitter_version() -> str | None:
    """Returns a fingerprint of motune's source, so that a change to it invalidates cached builds."""
    return emitter_version(Path(__file__).parents[2])


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Yields a temporary build folder, and turns an `OSError` in the block into a `TemporaryFolderError`."""
    try:
        with tempfile.TemporaryDirectory(prefix="motune-") as folder:
            yield Path(folder).absolute()
    except OSError as error:
        raise TemporaryFolderError(
            f"cannot build the preloaded library: {error.strerror}; name another folder in $TMPDIR"
        ) from None
