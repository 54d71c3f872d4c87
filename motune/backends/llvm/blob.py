"""Embeds an exported program's constants, as one byte array (the *blob*), in an object file or in LLVM IR text.

The module only declares the blob as an external symbol. Its data is spliced in after LLVM has run, so that large
weights never go through LLVM's parser.
"""

from __future__ import annotations

import hashlib
import re
from typing import BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from motune.backends.arena import round_up
from motune.backends.llvm.module import object_code, optimised_text
from motune.errors import ExportError
from motune.ir.types import Array

#: The name under which a module declares the data, with `Emitter.external`.
BLOB = "blob"
BLOB_ALIGNMENT = 4096
#: The size is limited because the code addresses the blob with 32-bit offsets.
MAX_BLOB_BYTES = 1900 << 20

#: The line of IR that declares the blob, such as `@"blob" = external global i8`.
_DECLARATION = re.compile(rf'^@"?{BLOB}"? = external .*$', re.MULTILINE)
#: How many bytes are escaped and written at a time.
_CHUNK = 1 << 20


class Blob:
    """Lays out constant arrays in one block of bytes. Each array is stored once, and keeps its strides."""

    def __init__(self, alignment: int) -> None:
        self.nbytes, self._alignment = 0, alignment
        # Each array and its offset, by the array's `id`. Holding the array keeps that `id` from being reused.
        self._places: dict[int, tuple[Array, int]] = {}

    def place(self, array: Array) -> int:
        """Adds the array unless it is there already, and returns the byte offset of its first element."""
        if id(array) not in self._places:
            low, high = byte_bounds(array)
            self._places[id(array)] = array, self.nbytes + array.ctypes.data - low
            self.nbytes += round_up(high - low, self._alignment)
        return self._places[id(array)][1]

    def contents(self) -> Array:
        """Returns the blob's bytes, with every placed array copied in."""
        if self.nbytes > MAX_BLOB_BYTES:
            raise ExportError(
                f"the constants take {self.nbytes >> 20} MiB, and an export holds at most {MAX_BLOB_BYTES >> 20}; "
                "pass the largest as arguments"
            )
        # Even a blob with no constants must be long enough for the marker that `write_object` puts in it.
        contents = np.zeros(max(self.nbytes, hashlib.sha256().digest_size), np.uint8)
        for array, offset in self._places.values():
            first = contents[offset : offset + array.itemsize].view(array.dtype)
            as_strided(first, array.shape, array.strides)[...] = array
        return contents


def write_object(file: BinaryIO, text: str, blob: Array, alignment: int = BLOB_ALIGNMENT) -> None:
    """Compiles the LLVM IR `text` to an object file that holds `blob`.

    LLVM compiles a placeholder, which is a unique marker followed by zeros. The marker is then found in the object
    code, and the placeholder is replaced with the data.
    """
    marker = hashlib.sha256(text.encode()).digest()
    head, zeros = f"[{len(marker)} x i8]", f"[{blob.nbytes - len(marker)} x i8]"
    value = f'<{{ {head}, {zeros} }}> <{{ {head} c"{_escaped(marker)}", {zeros} zeroinitializer }}>'
    before, after = _DECLARATION.split(text)
    # `externally_initialized` stops LLVM from constant-folding loads from the placeholder's zeros.
    code = object_code(f"{before}@{BLOB} = internal externally_initialized constant {value}, align {alignment}{after}")
    start, view = code.index(marker), memoryview(code)
    file.writelines([view[:start], blob.data, view[start + blob.nbytes :]])


def write_text(file: BinaryIO, text: str, blob: Array) -> None:
    """Writes the optimised LLVM IR of `text`, with the blob's declaration replaced by its definition."""
    before, after = _DECLARATION.split(optimised_text(text))
    file.write(f'{before}@{BLOB} = internal constant [{blob.nbytes} x i8] c"'.encode())
    for chunk in np.split(blob, range(_CHUNK, blob.nbytes, _CHUNK)):
        file.write(_escaped(chunk.tobytes()).encode())
    file.write(f'", align {BLOB_ALIGNMENT}{after}'.encode())


def _escaped(data: bytes) -> str:
    """Returns the bytes as hexadecimal escapes for an LLVM string literal."""
    return "\\" + data.hex("\\")
