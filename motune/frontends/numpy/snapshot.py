"""A constant of the program: an array that it reaches without the call passing it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.ir.arrays import unbroadcast
from motune.ir.types import Array


@dataclass(eq=False)
class Snapshot:
    """The array is copied when a trace first uses it, so one that the program only could reach costs nothing."""

    name: str
    source: Array
    taken: Array | None = None

    def take(self) -> Array:
        if self.taken is None:
            stored = np.array(unbroadcast(self.source), self.source.dtype.newbyteorder("="))
            self.taken = np.broadcast_to(stored, self.source.shape)
        return self.taken

    def peek(self) -> Array:
        """A read-only view of the copy, or of the user's array while there is none."""
        return np.broadcast_to(self.source if self.taken is None else self.taken, self.source.shape)
