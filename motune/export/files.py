"""Moves an exported file and its C header into place only once both are built, so a failure keeps earlier files."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from motune.errors import ArgumentError, ExportError

#: Matches the first line of every header that any release of motune has written.
_BANNER = re.compile(rb'\s*/\* The (program|integer core of) ".*", compiled by motune for ')


@contextlib.contextmanager
def replacing_with_header(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields temporary paths for an export and its header, and moves both into place if the block succeeds.

    The header goes beside `path`, with the suffix `.h`. A caller that wants no header leaves no file at its temporary
    path.
    """
    if path.is_dir() or path.suffix == ".h":
        raise ArgumentError(f"cannot export to {path}, which is a folder or a header's name; name the file to write")
    try:
        with tempfile.TemporaryDirectory(prefix=".motune-", dir=path.parent) as scratch:
            built, header = (Path(scratch, name).absolute() for name in ("program.o", "program.h"))
            yield built, header
            if header.exists():
                _require_ours(path.with_suffix(".h"))
            os.replace(built, path)
            if header.exists():
                os.replace(header, path.with_suffix(".h"))
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}; choose another place") from None


def _require_ours(header: Path) -> None:
    """Refuses to overwrite a header that motune did not generate, since the user did not choose the header's name."""
    if os.path.lexists(header) and not (header.is_file() and _BANNER.match(header.read_bytes())):
        raise ExportError(f"the export's header would replace {header}, which motune did not write; use another name")
