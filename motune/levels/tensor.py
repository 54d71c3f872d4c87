"""What the levels compute on a GPU, stated in NumPy.

cuBLAS cannot scale between blocks of K, so each row of A and each column of B has one scale, and not one per block.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from motune.levels.blocked import BlockedLevel
from motune.levels.level import Array, Level, scaled

#: The two parts of an operand: as it rounds, and what is left of it, rounded too.
ROUNDED, REMAINDER = 0, 1


@dataclass(frozen=True)
class TensorLevel(Level):
    """A level that runs as calls of cuBLASLt."""

    family = "tensor"
    #: The level whose operand type and scales it has.
    rounding: BlockedLevel
    #: For each product that it sums, the part of A and the part of B. Small ones come first, and lose less that way.
    terms: tuple[tuple[int, int], ...] = ((ROUNDED, ROUNDED),)
    #: Whether the tensor cores keep ten bits of each float32's fraction.
    is_tf32: bool = False
    #: The length along K that one call sums, or 0 for all of it. Tensor cores truncate their float sums, so the error
    #: of a sum grows with its length, and not with the root of that. The chunks' sums are added with proper rounding.
    chunk: int = 0

    def rounding_at(self, depth: int) -> BlockedLevel:
        """Integers get coarser where their sums could overflow."""
        if not self.rounding.is_integer:
            return self.rounding
        return replace(self.rounding, peak=min(self.rounding.peak, math.isqrt((2**31 - 1) // max(depth, 1))))

    def product(self, a: Array, b: Array) -> Array:
        if not self.rounding.is_scaled(a.dtype) or a.shape[-1] == 0:
            return np.asarray(self._seen(a) @ self._seen(b))
        with np.errstate(all="ignore"):
            (rows, row_scales), (columns, column_scales) = self._parts(a), self._parts(b.mT)
            sums = sum(rows[left] @ columns[right].mT for left, right in self.terms)
            return np.asarray(np.asarray(sums).astype(a.dtype) * row_scales * column_scales.mT)

    def _parts(self, lines: Array) -> tuple[list[Array], Array]:
        level = self.rounding_at(lines.shape[-1])
        rounded, scales = level.quantise(lines)
        rest = scaled(lines, scales) - rounded.astype(lines.dtype)
        return [self._seen(x).astype(float) for x in (rounded, rest.astype(np.float32).astype(level.operands))], scales

    def _seen(self, x: Array) -> Array:
        return to_tf32(x) if self.is_tf32 else x


def to_tf32(x: Array) -> Array:
    rounded = ((x.view(np.uint32) + 0x1000) & 0xFFFF_E000).view(np.float32)
    return np.where(np.isfinite(x), rounded, x)
