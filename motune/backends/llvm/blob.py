"""Puts a large block of data into a module's output without taking it through LLVM's parser."""

from __future__ import annotations

import hashlib
import re
from typing import BinaryIO

import numpy as np

from motune.backends.llvm.module import object_code, optimised_text
from motune.ir.types import Array

#: The name under which a module declares the data, with `Emitter.external`.
BLOB = "blob"
BLOB_ALIGNMENT = 4096

_DECLARATION = re.compile(rf'^@"?{BLOB}"? = external .*$', re.MULTILINE)
_CHUNK = 1 << 20


def write_object(file: BinaryIO, text: str, blob: Array) -> None:
    """LLVM lays out zeros behind a marker, and the data then takes their place."""
    marker = hashlib.sha256(text.encode()).digest()
    head, zeros = f"[{len(marker)} x i8]", f"[{blob.nbytes} x i8]"
    value = f'<{{ {head}, {zeros} }}> <{{ {head} c"{_escaped(marker)}", {zeros} zeroinitializer }}>'
    before, after = _DECLARATION.split(text)
    code = object_code(f"{before}@{BLOB} = internal constant {value}, align {BLOB_ALIGNMENT}{after}")
    start, view = code.index(marker), memoryview(code)
    file.writelines([view[:start], blob.data, view[start + blob.nbytes :]])


def write_text(file: BinaryIO, text: str, blob: Array) -> None:
    before, after = _DECLARATION.split(optimised_text(text))
    file.write(f'{before}@{BLOB} = internal constant [{blob.nbytes} x i8] c"'.encode())
    for chunk in np.split(blob, range(_CHUNK, blob.nbytes, _CHUNK)):
        file.write(_escaped(chunk.tobytes()).encode())
    file.write(f'", align {BLOB_ALIGNMENT}{after}'.encode())


def _escaped(data: bytes) -> str:
    return "\\" + data.hex("\\")
