"""The levels that any product can take, stated in NumPy. Kernels on every target are tested against this.

Each cuts K into blocks. Below the program's own precision, each row of A and each column of B gets one
*step* per block: it is divided by that step and rounded to the operand type. The block's sums are multiplied
by both steps, in the program's dtype, and added to the result. So a level has the program's range whatever
its operand type, and no row affects another.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.levels.level import Array, Level

#: The reciprocal of a step below 1/BOOST could overflow, so such a step and its values are scaled up first.
BOOST = 2.0**64
#: Squares of float64 values leave the type's range unless the values lie within this factor of 1.
SQUARE_RANGE = 2.0**500


@dataclass(frozen=True)
class BlockedLevel(Level):
    operands: np.dtype[Any]
    sums: np.dtype[Any]
    #: The length along K over which sums run before they join the result.
    block: int
    #: The magnitude to which a block's largest entry is scaled; for floats, to within a factor of two above.
    peak: int = 1
    #: A bound on the 2-norm of a scaled block, where the sums need one.
    norm: int | None = None
    #: How many values along K a Hadamard rotation mixes, in both operands, before they are scaled. That spreads an
    #: outlier over its neighbours, and leaves the product as it is.
    rotation: int = 1

    @property
    def is_integer(self) -> bool:
        return self.sums.kind == "i"

    def is_scaled(self, dtype: np.dtype[Any]) -> bool:
        """Whether the operands of a product of this dtype are scaled and rounded."""
        return self.operands != dtype

    def product(self, a: Array, b: Array) -> Array:
        """`a @ b` at this level, for operands of one float dtype and rank two or more."""
        if not self.is_scaled(a.dtype) or a.shape[-1] == 0:
            return np.asarray(a @ b)
        total = np.zeros((), a.dtype)
        with np.errstate(all="ignore"):
            for start in range(0, a.shape[-1], self.block):
                rows, row_steps = self.quantise(a[..., start : start + self.block])
                columns, column_steps = self.quantise(b.mT[..., start : start + self.block])
                # float64 holds every integer sum exactly.
                sums = rows.astype(np.float64) @ columns.astype(np.float64).mT
                total = total + sums.astype(a.dtype) * row_steps * column_steps.mT
        return total

    def quantise(self, block: Array) -> tuple[Array, Array]:
        """A block's rounded values and its steps. K is the last axis."""
        block = self._rotated(block)
        steps = self._steps(block)
        boost = np.where(steps < 1 / BOOST, BOOST, 1).astype(block.dtype)
        scaled = np.nan_to_num(block * boost * (1 / (steps * boost)))
        rounded = np.rint(scaled) if self.is_integer else scaled.astype(np.float32)
        return rounded.astype(self.operands), steps

    def _rotated(self, block: Array) -> Array:
        """Padded with zeros to whole groups."""
        *lines, depth = block.shape
        x = np.pad(block, [*[(0, 0)] * len(lines), (0, -depth % self.rotation)]) * self.rotation**-0.5
        for stage in range(self.rotation.bit_length() - 1):
            low, high = np.moveaxis(x.reshape(*lines, x.shape[-1] >> stage + 1, 2, 1 << stage), -2, 0)
            x = np.stack([low + high, low - high], axis=-2).reshape(x.shape)
        return np.asarray(x)

    def _steps(self, block: Array) -> Array:
        """One step per row: 1 for a row of zeros, and NaN for one that is not finite."""
        largest = np.abs(block).max(axis=-1, keepdims=True)
        limits = np.finfo(block.dtype)
        if self.is_integer:
            steps = largest / self.peak
            if self.norm:
                steps = np.maximum(steps, (self._norms(block, largest) / self.norm).astype(block.dtype))
            # This rounds a subnormal step up, so that no scaled value passes the peak.
            steps = steps + limits.smallest_subnormal
        else:
            binade = np.ldexp(np.ones_like(largest), np.frexp(largest)[1] - 1)
            steps = np.maximum(binade, limits.smallest_normal) / self.peak
        return np.where(np.isfinite(largest), np.where(largest == 0, 1, steps), np.nan)

    def _norms(self, block: Array, largest: Array) -> Array:
        """Each row's 2-norm in float64, or a bound on it where the squares are out of range."""
        wide, largest = block.astype(np.float64), largest.astype(np.float64)
        norms = np.sqrt((wide * wide).sum(axis=-1, keepdims=True))
        in_range = (largest > 1 / SQUARE_RANGE) & (largest < SQUARE_RANGE)
        return np.asarray(np.where(in_range, norms, largest * self.block**0.5))
