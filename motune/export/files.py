"""Puts an export and its header in place, so that a failure leaves earlier files whole."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from motune.errors import ArgumentError, ExportError


@contextlib.contextmanager
def replacing_with_header(path: Path) -> Iterator[tuple[Path, Path]]:
    """Where to write the two, in a folder of their own. A header that is not left there is not wanted."""
    if path.is_dir() or path.suffix == ".h":
        raise ArgumentError(f"cannot export to {path}, which is a folder or a header's name; name the file to write")
    try:
        with tempfile.TemporaryDirectory(prefix=".motune-", dir=path.parent) as scratch:
            built, header = (Path(scratch, name).absolute() for name in ("program.o", "program.h"))
            yield built, header
            os.replace(built, path)
            if header.exists():
                os.replace(header, path.with_suffix(".h"))
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}; choose another place") from None
