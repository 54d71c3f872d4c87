"""Writes a compiled program as an executable, a shared library, an object file or LLVM IR. None needs Python."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from motune.backends.cpu import Target
from motune.backends.cpu.standalone import Standalone
from motune.errors import ArgumentError, ExportError
from motune.export.interface import Interface
from motune.export.linking import link_executable, link_library
from motune.ir.graph import Graph

__all__ = ["KINDS", "export"]

KINDS = ("exe", "lib", "obj", "llvm")


def export(
    name: str,
    graphs: Sequence[Graph],
    exact: Sequence[Graph],
    path: Path,
    kind: str,
    target: Target,
    threads: int | None,
    notes: Sequence[str] = (),
) -> Path:
    """Write `path` and, for every kind but `exe`, a C header beside it. An earlier file stays whole on failure.

    `graphs` are one program's finalised graphs, one for each signature. If they are guarded, `exact` has the same at
    full precision. `notes` go into the header and the help.
    """
    if kind not in KINDS:
        raise ArgumentError(f"there is no kind of export {kind!r}; choose from {', '.join(KINDS)}")
    if path.is_dir() or path.suffix == ".h":
        raise ArgumentError(f"cannot export to {path}, which is a folder or a header's name; name the file to write")
    stem = path.stem.removeprefix("lib") if path.suffix == ".so" else path.stem
    interface = Interface(name, "program" if kind == "exe" else stem, graphs, target, threads, notes)
    program = Standalone(graphs, exact, target.isa, threads, interface.symbols)
    try:
        with tempfile.TemporaryDirectory(prefix=".motune-", dir=path.parent) as scratch:
            folder = Path(scratch).absolute()
            built, header = folder / "program.o", folder / "program.h"
            header.write_text(interface.render("program.h"), "ascii")
            with built.open("wb") as file:
                (program.write_llvm if kind == "llvm" else program.write_object)(file)
            if kind == "exe":
                (folder / "signatures.c").write_text(interface.render("signatures.c"), "ascii")
                built = link_executable(built, folder / "signatures.c", target)
            elif kind == "lib":
                built = link_library(built, target)
            os.replace(built, path)
            if kind != "exe":
                os.replace(header, path.with_suffix(".h"))
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}; choose another place") from None
    return path
