"""Loads tuning samples from .npz files on demand, so that a large set of them need not fit in memory.

A *sample* is the arguments of one call of the program. Tuning reads each sample many times.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from motune.driver.npz import as_sample, keys_of, read_arrays
from motune.errors import ArgumentError
from motune.frontends import bind_sample
from motune.frontends.graph_program import GraphProgram
from motune.frontends.onnx import ModelProgram
from motune.frontends.program import Call, Program
from motune.ir.types import Array


class SampleFiles:
    """Reads the sample files of one program, and caches only the file that was read last.

    A file whose contents have changed since it was first read raises an `ArgumentError`.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._fingerprints: dict[Path, Hashable] = {}
        self._latest: dict[Path, Call] = {}
        #: The warning for each file that has entries which the program does not take.
        self._remarks: dict[Path, str] = {}

    def call(self, path: Path) -> Call:
        """Returns the file's entries, bound to the program's parameters."""
        if path not in self._latest:
            self._latest.clear()
            self._latest[path] = self._read(path)
        return self._latest[path]

    @property
    def warnings(self) -> list[str]:
        """At most one warning for the report, which sums up the entries that were left unread."""
        remarks = list(self._remarks.values())
        others = f", and entries in {len(remarks) - 1} more of the files" if remarks[1:] else ""
        return [f"The samples had spare entries: {remark}{others}." for remark in remarks[:1]]

    def _read(self, path: Path) -> Call:
        program = self._program
        source = program if isinstance(program, GraphProgram | ModelProgram) else program.original
        keys = keys_of(source)
        arrays = read_arrays(path, keys, warn=functools.partial(self._remarks.__setitem__, path))
        fingerprint = hash(tuple((key, x.dtype, x.shape, zlib.crc32(x.tobytes("A"))) for key, x in arrays.items()))
        if self._fingerprints.setdefault(path, fingerprint) != fingerprint:
            raise ArgumentError(f"{path} changed while it was in use as a sample; leave it alone until tuning ends")
        # A function gets entries of rank 0 as scalars. A graph or a model gets them as arrays.
        return bind_sample(program, as_sample(arrays, scalars=callable(source), keys=keys), str(path))


@dataclass(frozen=True)
class ArraysOf(Sequence[Array]):
    """A lazy sequence of a call's arrays. It fetches the call on each access, and so keeps no array alive."""

    call: Callable[[], Call]

    def __len__(self) -> int:
        return len(self.call().arrays)

    def __getitem__(self, index: int | slice) -> Any:
        return self.call().arrays[index]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.call().arrays)
