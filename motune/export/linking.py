"""Links exports with the system's C compiler, since llvmlite has no linker."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from motune.backends.cpu import Target
from motune.errors import ExportError

_SOURCES = Path(__file__).parent / "c"
_WAY_OUT = "install one or name it in $CC"
_OTHER_WAY_OUT = ", or export with kind 'obj', which needs none"


def link_executable(code: Path, signatures: Path, target: Target) -> Path:
    return _link(code, target, "-O2", "-I", _SOURCES, signatures, _SOURCES / "main.c", _SOURCES / "npy.c")


def link_library(code: Path, target: Target) -> Path:
    # The pool's workers outlive a `dlclose`, so their code must too.
    return _link(code, target, "-shared", "-Wl,-z,nodelete")


def compile_for_library(source: Path, folder: Path, target: Target, flags: Sequence[str]) -> Path:
    """An object file in `folder`. Its symbols are hidden unless the source says otherwise."""
    options = "-c", "-std=gnu11", "-D_GNU_SOURCE=", "-O3", "-fPIC", "-fvisibility=hidden", *flags
    return _run_compiler(target, (*options, source), folder / f"{source.name}.o", _WAY_OUT)


def merge_objects(objects: Sequence[Path], folder: Path, target: Target) -> Path:
    return _run_compiler(target, ("-r", "-nostdlib", *objects), folder / "merged.o", _WAY_OUT)


def link_preloaded(objects: Sequence[Path], exports: Path, folder: Path, target: Target) -> Path:
    """A library that exports only what the version script lists, and holds its own copy of the stack unwinder."""
    options = "-shared", "-static-libgcc", "-Wl,-z,nodelete,-z,defs", "-Xlinker", f"--version-script={exports}"
    return _run_compiler(target, (*options, *objects, "-pthread", "-lm", "-ldl"), folder / "linked", _WAY_OUT)


def _link(code: Path, target: Target, *arguments: str | Path) -> Path:
    arguments = *arguments, code, "-pthread", "-lm"
    return _run_compiler(target, arguments, code.with_name("linked"), _WAY_OUT + _OTHER_WAY_OUT)


def _run_compiler(target: Target, arguments: Sequence[str | Path], output: Path, way_out: str) -> Path:
    architecture = target.isa.machine.architecture
    default = "cc" if architecture == Target.named(None).isa.machine.architecture else f"{architecture}-linux-gnu-gcc"
    compiler = os.environ.get("CC") or default
    try:
        command = [*shlex.split(compiler), *arguments, "-o", output]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise ExportError(f"linking needs a C compiler, and {compiler!r} cannot be run ({error}); {way_out}") from None
    if run.returncode or not output.exists():
        raise ExportError(
            f"{compiler!r} could not link the export. It must be a C compiler for the target; {way_out}.\n"
            + run.stderr[-2000:]
        )
    return output
