"""Links exports with the system's C compiler, since llvmlite has no linker."""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path

from motune.backends.cpu import Target
from motune.errors import ExportError

_SOURCES = Path(__file__).parent / "c"
_WAY_OUT = "install one or name it in $CC, or export with kind 'obj', which needs none"


def link_executable(code: Path, signatures: Path, target: Target) -> Path:
    return _link(code, target, "-O2", "-I", _SOURCES, signatures, _SOURCES / "main.c", _SOURCES / "npy.c")


def link_library(code: Path, target: Target) -> Path:
    # The pool's workers outlive a `dlclose`, so their code must too.
    return _link(code, target, "-shared", "-Wl,-z,nodelete")


def _link(code: Path, target: Target, *arguments: str | Path) -> Path:
    architecture = target.isa.machine.architecture
    default = "cc" if architecture == Target.named(None).isa.machine.architecture else f"{architecture}-linux-gnu-gcc"
    compiler, output = os.environ.get("CC") or default, code.with_name("linked")
    try:
        command = [*shlex.split(compiler), *arguments, code, "-o", output, "-pthread", "-lm"]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise ExportError(f"linking needs a C compiler, and {compiler!r} cannot be run ({error}); {_WAY_OUT}") from None
    if run.returncode or not output.exists():
        raise ExportError(
            f"{compiler!r} could not link the export. It must be a C compiler for the target; {_WAY_OUT}.\n"
            + run.stderr[-2000:]
        )
    return output
