"""Runs the system's C compiler to compile and link exports and the `LD_PRELOAD` library. llvmlite has no linker.

Each function returns the path of the file that it wrote.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from motune.backends.cpu import Target
from motune.errors import ExportError

_SOURCES = Path(__file__).parent / "c"
#: The endings of error messages about the compiler. Only an export of a program can do without one, as kind "obj".
_ADVICE = "install one or name it in $CC"
_OBJ_ADVICE = ", or export with kind 'obj', which needs none"


def link_executable(code: Path, signatures: Path, target: Target) -> Path:
    """Links a program's object file with its generated `signatures.c` and the command-line driver in `c/`."""
    return _link(code, target, "-O2", "-I", _SOURCES, signatures, _SOURCES / "main.c", _SOURCES / "npy.c")


def link_library(code: Path, target: Target) -> Path:
    """Links a program's object file as a shared library."""
    # The thread pool's workers outlive a `dlclose`, so the library must never be unloaded.
    return _link(code, target, "-shared", "-Wl,-z,nodelete")


def compile_for_library(source: Path, folder: Path, target: Target, flags: Sequence[str]) -> Path:
    """Compiles one C file of the preloaded library into `folder`. Its symbols are hidden by default."""
    options = "-c", "-std=gnu11", "-D_GNU_SOURCE=", "-O3", "-fPIC", "-fvisibility=hidden", *flags
    return _run_compiler(target, (*options, source), folder / f"{source.name}.o", _ADVICE)


def merge_objects(objects: Sequence[Path], folder: Path, target: Target) -> Path:
    """Combines object files into one relocatable object file."""
    return _run_compiler(target, ("-r", "-nostdlib", *objects), folder / "merged.o", _ADVICE)


def link_preloaded(objects: Sequence[Path], exports: Path, folder: Path, target: Target) -> Path:
    """Links the preloaded library. `exports` is the linker's version script, which selects the visible symbols.

    libgcc is linked statically, for the unwinder with which the library reads each BLAS call's stack.
    """
    options = "-shared", "-static-libgcc", "-Wl,-z,nodelete,-z,defs", "-Xlinker", f"--version-script={exports}"
    return _run_compiler(target, (*options, *objects, "-pthread", "-lm", "-ldl"), folder / "linked", _ADVICE)


def _link(code: Path, target: Target, *arguments: str | Path) -> Path:
    """Links the object file `code` with the thread and maths libraries. The output goes beside it."""
    arguments = *arguments, code, "-pthread", "-lm"
    return _run_compiler(target, arguments, code.with_name("linked"), _ADVICE + _OBJ_ADVICE)


def _run_compiler(target: Target, arguments: Sequence[str | Path], output: Path, advice: str) -> Path:
    """Runs `$CC`, or else `cc` or the target's cross compiler. On failure, raises an `ExportError` with `advice`."""
    architecture = target.isa.machine.architecture
    default = "cc" if architecture == Target.named(None).isa.machine.architecture else f"{architecture}-linux-gnu-gcc"
    compiler = os.environ.get("CC") or default
    try:
        command = [*shlex.split(compiler), *arguments, "-o", output]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise ExportError(f"linking needs a C compiler, and {compiler!r} cannot be run ({error}); {advice}") from None
    if run.returncode or not output.exists():
        raise ExportError(
            f"{compiler!r} could not link the export. It must be a C compiler for the target; {advice}.\n"
            + run.stderr[-2000:]
        )
    return output
