"""Defines, in NumPy, the precision levels that store a product's constant matrix (the weights) in 1 to 8 bits.

K is the axis that the product sums over, and a *line* is the row or column of the constant that one output sums over.
Each weight is stored as a small integer *code* and stands for `low + scale * code`, where each *group* of 128 weights
along K has its own `low` and `scale`. The subclasses in `nearest.py` and `stochastic.py` choose the codes. The lines of
the other operand, the activations, are called *vectors*. They are rounded at run time, with a scale for each *block* of
64 values, by one of two kernels:

- `lookup` splits the codes into bit planes, and reads each bit as ±1. For every four values of a vector it tabulates
  the sixteen signed sums in int8. Four bits of a plane pick one entry, so the work falls with the number of planes.
- `dot` rounds the values themselves to int8, and multiplies them with the codes.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.levels.level import Array, Level, scaled

GROUP = 128
BLOCK = 64
#: The number of look-up tables for one block. Table j is for the values j, j + 16, j + 32 and j + 48, which are the
#: same lane of four SIMD registers.
TABLES = 16
#: The largest magnitude of a vector's scaled value, or of a table entry.
PEAK = 127
#: A constant is rounded this many lines at a time, so that the work stays in cache.
LINES_TOGETHER = 64
LOOKUP, DOT = "lookup", "dot"


@dataclass(frozen=True)
class Rounded:
    """The quantised form of some consecutive lines of a constant."""

    #: The codes as bytes, of shape (roundings, lines, K). Only a stochastic level keeps more than one rounding.
    codes: Array
    #: The lows and the scales both have the shape (lines, groups).
    lows: Array
    scales: Array
    #: For each position along K, the expected squared rounding error, summed over the lines. The run-time error check
    #: estimates a product's error from these.
    variances: Array

    def values(self, index: int = 0) -> Array:
        """Returns the weights that the codes of rounding number `index` stand for."""
        lows, scales = (x.repeat(GROUP, axis=-1)[:, : self.codes.shape[-1]] for x in (self.lows, self.scales))
        return np.asarray(lows + scales * self.codes[index])


@dataclass(frozen=True)
class LowBitLevel(Level):
    """A level that rounds a constant operand to `bits` bits ahead of time. A subclass implements `_round`."""

    family = "low-bit"
    needs_constant = True
    bits: int
    #: Which kernel computes the product: `LOOKUP` or `DOT`.
    kernel: str
    #: How many independent roundings of the constant are kept. Successive calls cycle through them, and an argument
    #: named `index` selects one rounding.
    indexes: int = 1

    @property
    def top(self) -> int:
        """The largest code."""
        return (1 << self.bits) - 1

    @property
    def option_values(self) -> dict[str, range | tuple[str, ...]]:
        # Codes of three bits do not divide a byte, and eight planes would overflow the look-up's sums.
        return {"kernel": {3: (LOOKUP,), 8: (DOT,)}.get(self.bits, (LOOKUP, DOT))}

    def evaluate(self, a: Array, b: Array, weights: str, site: str) -> Array:
        # A constant A is handled through the transposed product, Bᵀ·Aᵀ.
        x, lines = (a, b.mT) if weights == "b" else (b.mT, a)
        result = self.product(x.reshape(-1, x.shape[-1]), lines.reshape(lines.shape[-2:]), site)
        result = result.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), x.shape[-2], -1)
        return result if weights == "b" else result.mT

    @abstractmethod
    def _round(self, lines: Array, site: str, first: int) -> Rounded:
        """Quantises some lines of a constant. `first` is the index of `lines[0]` in the whole constant.

        `site` is the name of the product in the program. A stochastic level seeds its random numbers with `site` and
        `first`.
        """

    def dithers(self, site: str) -> Array | None:
        """Returns the noise that is added to a vector's data before it is rounded, or None for no dithering.

        Each of the `indexes` roundings has one row of 128 noise values. `lookup` adds a row to the first eight entries
        of each of a block's 16 tables; the last eight entries are the negatives of the first eight. `dot` adds the
        row's first 64 values to a block's values.
        """
        return None

    def rounded(self, lines: Array, site: str = "") -> Iterator[Rounded]:
        """Quantises a constant whose last axis is K, and yields it in parts of `LINES_TOGETHER` lines."""
        for first in range(0, len(lines), LINES_TOGETHER):
            with np.errstate(all="ignore"):
                part = self._round(np.ascontiguousarray(lines[first : first + LINES_TOGETHER]), site, first)
            yield part

    def dequantised(self, lines: Array, site: str = "", index: int = 0) -> Array:
        """Returns the constant as it is after quantisation, in floats."""
        return np.concatenate([part.values(index) for part in self.rounded(lines, site)])

    def product(self, vectors: Array, lines: Array, site: str = "", index: int = 0) -> Array:
        """Computes `vectors @ lines.T` at this level, for matrices of one float dtype. `lines` is the constant."""
        dithers, results = self.dithers(site), []
        dither = np.zeros(2 * BLOCK, vectors.dtype) if dithers is None else dithers[index].astype(vectors.dtype)
        with np.errstate(all="ignore"):
            for part in self.rounded(lines, site):
                multiply = self._look_up if self.kernel == LOOKUP else self._dot
                coded, totals = multiply(in_blocks(vectors), in_blocks(part.codes[index]), dither)
                lows, scales = (x.repeat(GROUP // BLOCK, axis=-1) for x in (part.lows, part.scales))
                # In each block, Σ x·(low + scale·code) = scale·Σ x·code + low·Σ x.
                results.append((coded * scales + totals[:, None] * lows).sum(axis=-1))
        return np.concatenate(results, axis=-1).astype(vectors.dtype)

    def _dot(self, x: Array, codes: Array, dither: Array) -> tuple[Array, Array]:
        """Computes the `dot` kernel's sums over each block of the vectors `x`.

        It returns the sums of values times codes, of shape (vectors, lines, blocks), and the sums of the values alone,
        of shape (vectors, blocks).
        """
        x, scales = _scaled(x, np.abs(x).max(axis=-1))
        values = np.rint(x + dither[:BLOCK]).astype(float) * scales[..., None]
        return np.einsum("mbk,nbk->mnb", values, codes), values.sum(axis=-1)

    def _look_up(self, x: Array, codes: Array, dither: Array) -> tuple[Array, Array]:
        """Computes the same two sums as `_dot`, in the way of the `lookup` kernel."""
        a, b, c, d = np.abs(_quarters(x))
        # The largest possible table entry, |a| + |b| + |c| + |d|, sets the block's scale.
        values, scales = _scaled(x, ((a + b) + (c + d)).max(axis=-1))
        a, b, c, d = _quarters(values)
        # Bits 0 to 3 of an entry's index give the signs of a, b, c and d, with 1 for plus. `free` has the eight entries
        # with −d, and the other eight are their negatives in reverse order.
        free = np.stack([low + high for high in (-c - d, c - d) for low in (-a - b, a - b, b - a, a + b)], axis=-2)
        free = np.rint(free + dither.reshape(-1, TABLES)).astype(float)
        tables = np.concatenate([free, -free[..., ::-1, :]], axis=-2)
        blocks, sums = np.arange(codes.shape[1])[:, None], np.zeros(())
        for plane in range(self.bits):
            entries = sum((quarter >> plane & 1) << n for n, quarter in enumerate(_quarters(codes)))
            sums = sums + 2**plane * tables[:, blocks, entries, np.arange(TABLES)].sum(axis=-1)
        totals = x.sum(axis=-1, dtype=float)
        # The tables read a bit as ±1, so they sum x·(2·code − top). This solves for the sum of x·code.
        return (sums * scales[:, None] + self.top * totals[:, None]) / 2, totals


def in_blocks(x: Array) -> Array:
    """Pads the last axis with zeros to whole groups, and splits it into two axes: (blocks, `BLOCK`)."""
    *others, depth = x.shape
    if depth % GROUP:
        x = np.concatenate([x, np.zeros((*others, -depth % GROUP), x.dtype)], axis=-1)
    return x.reshape(*others, -1, BLOCK)


def _quarters(blocks: Array) -> Array:
    """Splits each block into four runs of `TABLES` values, and returns those along a new first axis."""
    return np.moveaxis(blocks.reshape(*blocks.shape[:-1], -1, TABLES), -2, 0)


def _scaled(blocks: Array, largest: Array) -> tuple[Array, Array]:
    """Returns the blocks divided by their scales, and the scales, which map `largest` to `PEAK`.

    The returned scale is 0 for a block of zeros, and NaN for a block that is not finite.
    """
    scales = largest / PEAK + np.finfo(blocks.dtype).smallest_subnormal
    return scaled(blocks, scales[..., None]), np.where(np.isfinite(largest), scales * (largest > 0), np.nan)
