"""Defines, in NumPy, the precision levels at which a matrix product A @ B can run on a GPU.

If the level's operand type is not the program's dtype, each row of A and each column of B is divided by a scale and
rounded, as on a CPU (see `blocked.py`). cuBLAS cannot rescale between blocks of K, the axis that is summed over, so a
whole row or column has one scale. `fp16x2` and `fp16x3` regain accuracy by adding products with the *remainder*, the
error of that rounding: of one operand for `fp16x2`, and of both for `fp16x3`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from motune.levels.blocked import BlockedLevel
from motune.levels.level import Array, Level, scaled

#: The two parts of a scaled operand: its rounded value, and the remainder of that rounding, itself rounded.
ROUNDED, REMAINDER = 0, 1


@dataclass(frozen=True)
class TensorLevel(Level):
    """A level that runs as calls of cuBLASLt."""

    family = "tensor"
    #: The CPU level that supplies the operand type and the rule for the scales.
    rounding: BlockedLevel
    #: The partial products that are summed. Each pair names the part of A and the part of B, `ROUNDED` or `REMAINDER`.
    #: The small products come first, since the sum loses less accuracy in that order.
    terms: tuple[tuple[int, int], ...] = ((ROUNDED, ROUNDED),)
    #: Whether float32 operands are multiplied as TF32, which keeps only ten bits of the fraction.
    is_tf32: bool = False
    #: The length along K that one cuBLASLt call sums, or 0 for all of it. Tensor cores truncate their float sums, so a
    #: sum's error grows in proportion to its length, and not to its square root. The chunks' sums are added with
    #: rounding to nearest.
    chunk: int = 0

    def rounding_at(self, depth: int) -> BlockedLevel:
        """Returns `rounding` for K = `depth`, with its integer range reduced if an int32 sum could overflow."""
        if not self.rounding.is_integer:
            return self.rounding
        return replace(self.rounding, peak=min(self.rounding.peak, math.isqrt((2**31 - 1) // max(depth, 1))))

    def product(self, a: Array, b: Array) -> Array:
        if not self.rounding.is_scaled(a.dtype) or a.shape[-1] == 0:
            return np.asarray(self._tf32_if_enabled(a) @ self._tf32_if_enabled(b))
        with np.errstate(all="ignore"):
            (rows, row_scales), (columns, column_scales) = self._parts(a), self._parts(b.mT)
            sums = sum(rows[left] @ columns[right].mT for left, right in self.terms)
            return np.asarray(np.asarray(sums).astype(a.dtype) * row_scales * column_scales.mT)

    def _parts(self, lines: Array) -> tuple[list[Array], Array]:
        """Returns an operand's `ROUNDED` and `REMAINDER` parts in float64, and its scales. K is the last axis."""
        level = self.rounding_at(lines.shape[-1])
        rounded, scales = level.quantise(lines)
        rest = scaled(lines, scales) - rounded.astype(lines.dtype)
        return [
            self._tf32_if_enabled(x).astype(float) for x in (rounded, rest.astype(np.float32).astype(level.operands))
        ], scales

    def _tf32_if_enabled(self, x: Array) -> Array:
        return to_tf32(x) if self.is_tf32 else x


def to_tf32(x: Array) -> Array:
    """Rounds float32 values to TF32's ten bits of fraction, with ties away from zero."""
    rounded = ((x.view(np.uint32) + 0x1000) & 0xFFFF_E000).view(np.float32)
    return np.where(np.isfinite(x), rounded, x)
