"""Holds a lazy copy of a constant: an array that a traced function reaches without being passed it, such as a global.

With the copy, later traces and later runs of the function in Python see the same values as the first trace, even if the
user changes the array.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.ir.arrays import unbroadcast
from motune.ir.types import Array


@dataclass(eq=False)
class Snapshot:
    """A constant array, copied when a trace first uses it. An array that is reachable but unused costs nothing."""

    #: The path by which the function reaches the array, such as `self.weights`.
    name: str
    #: The user's own array.
    source: Array
    #: The copy, once it is made.
    taken: Array | None = None

    def take(self) -> Array:
        """Returns the read-only copy, and makes it on first use. Broadcast axes are stored only once."""
        if self.taken is None:
            stored = np.array(unbroadcast(self.source), self.source.dtype.newbyteorder("="))
            self.taken = np.broadcast_to(stored, self.source.shape)
        return self.taken

    def peek(self) -> Array:
        """Returns a read-only view of the copy, or of the user's array if there is no copy. It never copies."""
        return np.broadcast_to(self.source if self.taken is None else self.taken, self.source.shape)
