"""Exports a compiled program as an executable, a shared library, an object file or LLVM IR. None needs Python.

`Tuned.export` is the caller. The module `contents` selects the graphs to include, `interface` generates the C header,
`linking` runs the C compiler, and `c/` holds the executable's `main`. Two other kinds of export live here too: `core`
writes an integer-only program for a microcontroller, and `preload` builds the library that intercepts a program's BLAS
calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from motune.backends.cpu import Target
from motune.backends.cpu.exported import ExportContents
from motune.backends.cpu.standalone import Standalone
from motune.errors import ArgumentError
from motune.export.core import export_core
from motune.export.files import replacing_with_header
from motune.export.interface import Interface
from motune.export.linking import link_executable, link_library

CORE = "core"
KINDS = ("exe", "lib", "obj", "llvm", CORE)


def export(
    name: str,
    contents: ExportContents,
    path: Path,
    kind: str,
    target: Target,
    threads: int | None,
    notes: Sequence[str] = (),
) -> Path:
    """Compiles the graphs in `contents`, and writes them to `path`, with a C header beside it for every kind but `exe`.

    `name` is the program's name. `kind` is never `CORE`, which `export_core` handles. `threads` is the default thread
    count, or None for one per CPU core. `notes` are warnings for the header and the executable's help text. A failure
    leaves any earlier file intact.
    """
    if kind not in KINDS:
        raise ArgumentError(f"there is no kind of export {kind!r}; choose from {', '.join(KINDS)}")
    # The C names start with the file's stem: `libsolver.so` gives `solver_run`.
    stem = path.stem.removeprefix("lib") if path.suffix == ".so" else path.stem
    interface = Interface(name, "program" if kind == "exe" else stem, contents, target, threads, notes)
    program = Standalone(contents, target.isa, threads, interface.symbols).image
    with replacing_with_header(path) as (built, header):
        header.write_text(interface.render("program.h"), "ascii")
        with built.open("wb") as file:
            (program.write_llvm if kind == "llvm" else program.write_object)(file)
        if kind == "exe":
            # `signatures.c` describes the run functions to the generic `main`. Only this build needs the header.
            (signatures := built.with_name("signatures.c")).write_text(interface.render("signatures.c"), "ascii")
            link_executable(built, signatures, target).replace(built)
            header.unlink()
        elif kind == "lib":
            link_library(built, target).replace(built)
    return path
