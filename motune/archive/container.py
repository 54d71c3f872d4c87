"""The zip container of a `.motune` file (a saved tuned program): writes and reads its text and `.npy` members.

Members are stored uncompressed, each with zip's checksum. Weights hardly compress, and without compression no file can
unpack to more than its own size.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import stat
import zipfile
from typing import IO, BinaryIO

import msgspec
import numpy as np
from numpy.lib import format as npy

from motune.archive.manifest import NAME, Manifest
from motune.ir.arrays import unbroadcast
from motune.ir.types import Array, TensorType
from motune.report import Report


class Writer(zipfile.ZipFile):
    """Writes the members of a file. Equal contents give equal bytes."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, "w")
        #: The member that holds each array stored so far, by the array's type and a digest of its bytes.
        self._names: dict[tuple[TensorType, bytes], str] = {}

    def add_text(self, name: str, text: str) -> None:
        with self._create(name) as member:
            member.write(text.encode())

    def add_manifest(self, manifest: Manifest, report: Report) -> None:
        """Adds the two members that every file has: the manifest, which is the file's index, and the tuning report."""
        self.add_text(NAME, json.dumps(msgspec.to_builtins(manifest), indent=1))
        self.add_text(manifest.report, report.to_json())

    def add_array(self, array: Array) -> str:
        """Stores an array, and returns the name of its member.

        Equal arrays share one member, and a broadcast axis is stored with extent 1.
        """
        stored = unbroadcast(array)
        stored = stored.astype(stored.dtype.newbyteorder("<"), copy=False)
        key = TensorType.of(stored), hashlib.sha256(np.ascontiguousarray(stored).data).digest()
        if key not in self._names:
            self._names[key] = f"constants/{len(self._names)}.npy"
            with self._create(self._names[key]) as member:
                npy.write_array(member, stored, version=(1, 0), allow_pickle=False)
        return self._names[key]

    def _create(self, name: str) -> IO[bytes]:
        """Opens a new member for writing, as a regular file with the permissions `rw-r--r--`."""
        # The default date is fixed, so that equal contents give equal bytes.
        entry = zipfile.ZipInfo(name)
        entry.external_attr = (stat.S_IFREG | 0o644) << 16
        return self.open(entry, "w", force_zip64=True)


class Reader(zipfile.ZipFile):
    """Reads the members of a file that may be damaged or hostile. `array(name)` loads each array only once."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        # The number of bytes that may still be read. Overlapping members could repeat the same bytes without limit, so
        # all reads together may not exceed the file's size.
        self._unread = os.fstat(file.fileno()).st_size
        self.array = functools.cache(self._array)

    def member(self, name: str) -> bytes:
        """Returns a member's bytes. Raises `ValueError` if it is missing, compressed or larger than the file allows."""
        # `reading.read` quotes these messages in "<path> is not a whole .motune file (...)", so "it" is the file.
        if name not in self.NameToInfo:
            raise ValueError(f"it has no member {name[:80]!r}")
        entry = self.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name!r} is compressed, and members must be stored as they are")
        self._unread -= max(entry.file_size, entry.compress_size)
        if self._unread < 0:
            raise ValueError(f"{name!r} claims more bytes than the file holds")
        return self.read(entry)

    def _array(self, name: str) -> Array:
        """Returns the array in an `.npy` member.

        The header's shape is checked against the member's length first, so a false header cannot cause an allocation.
        """
        data = self.member(name)
        header = io.BytesIO(data)
        if npy.read_magic(header) != (1, 0):
            raise ValueError(f"{name!r} is not an .npy file of version 1.0")
        shape, is_fortran, dtype = npy.read_array_header_1_0(header)
        type = TensorType(dtype.newbyteorder("="), shape)
        if type.nbytes != len(data) - header.tell():
            raise ValueError(f"{name!r} does not hold the {type.nbytes} bytes of {type}")
        array = np.ndarray(shape, dtype, data, header.tell(), order="F" if is_fortran else "C")
        # This copies the array only if it is not native-endian and aligned ("A").
        return np.require(array, type.dtype, "A")
