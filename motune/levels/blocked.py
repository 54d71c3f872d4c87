"""Defines, in NumPy, the general-purpose precision levels for a matrix product A @ B, from `fp64` down to `int7`.

Kernels on every target are tested against this definition. Each level cuts K, the axis that is summed over, into
blocks. If the level's operand type is not the program's dtype, each row of A and each column of B gets one *scale* per
block. The block's values are divided by that scale and rounded to the operand type. The block's sums are multiplied by
both scales, in the program's dtype, and added to the result. A level therefore covers the range of the program's dtype,
whatever its operand type, and no row's values affect the rounding of another row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.levels.level import Array, Level, scaled

#: Squares of float64 values leave the type's range unless the values lie within this factor of 1.
SQUARE_RANGE = 2.0**500


@dataclass(frozen=True)
class BlockedLevel(Level):
    """A level that rounds both operands to the type `operands`, and sums their products in the type `sums`."""

    family = "blocked"
    operands: np.dtype[Any]
    sums: np.dtype[Any]
    #: The length of a block along K. Each block has its own scales, and is summed before it is added to the result.
    block: int
    #: The magnitude to which the largest entry in each row or column of a block is scaled. A float type has scales that
    #: are powers of two, so that entry lands between `peak` and twice `peak`.
    peak: int = 1
    #: A bound on the 2-norm of each row or column of a scaled block, which keeps the sums from overflowing. It is None
    #: if the level needs no such bound.
    norm: int | None = None
    #: How many values along K a Hadamard rotation mixes, in both operands, before they are scaled. That spreads an
    #: outlier over its neighbours, and leaves the product as it is.
    rotation: int = 1
    #: For a rotated level, a bound on the sum of each quad's positive values, and on the magnitude of the sum of its
    #: negative values. A *quad* is four values whose products an x86 kernel adds in a saturating int16. The quads of
    #: each eight values along K are those at 0, 1, 4 and 5, and those at 2, 3, 6 and 7.
    quad_sum: int | None = None

    @property
    def is_integer(self) -> bool:
        return self.sums.kind == "i"

    @property
    def has_short_quads(self) -> bool:
        """Whether a quad's four products always sum within int16, with one operand's bytes shifted to be positive.

        If so, an x86 CPU without VNNI can use a faster dot instruction.
        """
        return self.operands == np.int8 and (2 * self.peak + 1) * (self.quad_sum or 4 * self.peak) < 2**15

    @property
    def quad_weight(self) -> float:
        """The factor that maps the largest allowed quad sum to `peak`, so that one maximum covers both limits.

        That sum is `quad_sum - 2`, since rounding the four values can add 2.
        """
        assert self.quad_sum
        return self.peak / (self.quad_sum - 2)

    def has_kernel_of(self, levels: Iterable[BlockedLevel]) -> bool:
        """Returns whether the kernel of an integer level in `levels` can compute this level too, without overflow."""
        if not isinstance(self.operands, np.dtype) or not isinstance(self.sums, np.dtype):
            return False
        fits = self.block in (64, 128, 256, 512, 1024) and self.block * self.peak**2 < 2**31
        same = (x for x in levels if x.is_integer and (x.operands, x.sums) == (self.operands, self.sums))
        # `is_plain` excludes the features that a plug-in's level may not use.
        is_plain = type(self) is BlockedLevel and self.rotation in (1, 16) and not (self.norm or self.quad_sum)
        return fits and is_plain and any(0 < self.peak <= x.peak for x in same)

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
                rows, row_scales = self.quantise(a[..., start : start + self.block])
                columns, column_scales = self.quantise(b.mT[..., start : start + self.block])
                # float64 holds every integer sum exactly.
                sums = rows.astype(np.float64) @ columns.astype(np.float64).mT
                total = total + sums.astype(a.dtype) * row_scales * column_scales.mT
        return total

    def quantise(self, block: Array) -> tuple[Array, Array]:
        """Returns a block's rounded values, and one scale for each row. K is the last axis."""
        block = self._rotated(block)
        scales = self._scales(block)
        values = scaled(block, scales)
        rounded = np.rint(values) if self.is_integer else values.astype(np.float32)
        return rounded.astype(self.operands), scales

    def _rotated(self, block: Array) -> Array:
        """The block after the Hadamard rotation, padded with zeros to a multiple of `rotation`."""
        *lines, depth = block.shape
        x = np.pad(block, [*[(0, 0)] * len(lines), (0, -depth % self.rotation)]) * self.rotation**-0.5
        for stage in range(self.rotation.bit_length() - 1):
            # This is one butterfly stage, on the pairs of values that are `2**stage` apart.
            low, high = np.moveaxis(x.reshape(*lines, x.shape[-1] >> stage + 1, 2, 1 << stage), -2, 0)
            x = np.stack([low + high, low - high], axis=-2).reshape(x.shape)
        return np.asarray(x)

    def _scales(self, block: Array) -> Array:
        """One scale per row: 1 for a row of zeros, and NaN for one that is not finite."""
        largest = np.abs(block).max(axis=-1, keepdims=True)
        if self.quad_sum:
            largest = np.maximum(largest, self._largest_quad(block))
        limits = np.finfo(block.dtype)
        if self.is_integer:
            scales = largest / self.peak
            if self.norm:
                scales = np.maximum(scales, (self._norms(block, largest) / self.norm).astype(block.dtype))
            # This rounds a subnormal scale up, so that no scaled value passes the peak.
            scales = scales + limits.smallest_subnormal
        else:
            # `binade` is the largest power of two that is at most `largest`.
            binade = np.ldexp(np.ones_like(largest), np.frexp(largest)[1] - 1)
            scales = np.maximum(binade, limits.smallest_normal) / self.peak
        return np.where(np.isfinite(largest), np.where(largest == 0, 1, scales), np.nan)

    def _largest_quad(self, block: Array) -> Array:
        """Returns each row's largest sum of a quad's values of one sign, in magnitude and times `quad_weight`."""
        # The three new axes split each eight values by half (0-3 or 4-7), by quad, and by place within a pair.
        x = block.reshape(*block.shape[:-1], block.shape[-1] // 8, 2, 2, 2) * self.quad_weight
        pairs = np.maximum([x, -x], 0).sum(axis=-1)
        return np.asarray(pairs.sum(axis=-2).max(axis=(0, -1, -2))[..., None])

    def _norms(self, block: Array, largest: Array) -> Array:
        """Each row's 2-norm in float64, or an upper bound on the norm where the squares are out of range."""
        wide, largest = block.astype(np.float64), largest.astype(np.float64)
        norms = np.sqrt((wide * wide).sum(axis=-1, keepdims=True))
        in_range = (largest > 1 / SQUARE_RANGE) & (largest < SQUARE_RANGE)
        return np.asarray(np.where(in_range, norms, largest * self.block**0.5))
