"""The levels that keep a constant operand in a few bits, and what their two kernels compute, stated in NumPy.

A *line* is the row or column of the constant that one output sums over. Each weight becomes `low + scale * code`, with
a low and a scale for each group of 128 along K. The other operand's *vectors* are rounded at run time, with a scale for
each block of 64:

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
#: The tables of one block. Table j is for the values j, j + 16, j + 32 and j + 48: one lane of four vectors.
TABLES = 16
PEAK = 127
#: A constant is rounded this many lines at a time, so that the work stays in cache.
LINES_TOGETHER = 64
LOOKUP, DOT = "lookup", "dot"


@dataclass(frozen=True)
class Rounded:
    """Some lines of a constant."""

    #: Bytes, by index, line and K.
    codes: Array
    #: By line and group.
    lows: Array
    scales: Array
    #: For each place along K, the sum over the lines of the squared error that is to be expected.
    variances: Array

    def values(self, index: int = 0) -> Array:
        lows, scales = (x.repeat(GROUP, axis=-1)[:, : self.codes.shape[-1]] for x in (self.lows, self.scales))
        return np.asarray(lows + scales * self.codes[index])


@dataclass(frozen=True)
class LowBitLevel(Level):
    """A level that rounds a constant operand to `bits` bits ahead of time. A subclass says how."""

    family = "low-bit"
    needs_constant = True
    bits: int
    kernel: str
    #: How many roundings of the constant are kept. Successive calls take them in turn.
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
        x, lines = (a, b.mT) if weights == "b" else (b.mT, a)
        result = self.product(x.reshape(-1, x.shape[-1]), lines.reshape(lines.shape[-2:]), site)
        result = result.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), x.shape[-2], -1)
        return result if weights == "b" else result.mT

    @abstractmethod
    def _round(self, lines: Array, site: str, first: int) -> Rounded: ...

    def dithers(self, site: str) -> Array | None:
        """For each index, what is added to the eight free entries of a block's tables, or to its values, to round."""
        return None

    def rounded(self, lines: Array, site: str = "") -> Iterator[Rounded]:
        """A constant, with K as its last axis, in parts of `LINES_TOGETHER`."""
        for first in range(0, len(lines), LINES_TOGETHER):
            with np.errstate(all="ignore"):
                part = self._round(np.ascontiguousarray(lines[first : first + LINES_TOGETHER]), site, first)
            yield part

    def dequantised(self, lines: Array, site: str = "", index: int = 0) -> Array:
        return np.concatenate([part.values(index) for part in self.rounded(lines, site)])

    def product(self, vectors: Array, lines: Array, site: str = "", index: int = 0) -> Array:
        """`vectors @ lines.T`, for matrices of one float dtype."""
        dithers, results = self.dithers(site), []
        dither = np.zeros(2 * BLOCK, vectors.dtype) if dithers is None else dithers[index].astype(vectors.dtype)
        with np.errstate(all="ignore"):
            for part in self.rounded(lines, site):
                multiply = self._look_up if self.kernel == LOOKUP else self._dot
                coded, totals = multiply(in_blocks(vectors), in_blocks(part.codes[index]), dither)
                lows, scales = (x.repeat(GROUP // BLOCK, axis=-1) for x in (part.lows, part.scales))
                results.append((coded * scales + totals[:, None] * lows).sum(axis=-1))
        return np.concatenate(results, axis=-1).astype(vectors.dtype)

    def _dot(self, x: Array, codes: Array, dither: Array) -> tuple[Array, Array]:
        """By vector, line and block, the sum of the values times the codes; and by vector and block, of the values."""
        x, scales = _scaled(x, np.abs(x).max(axis=-1))
        values = np.rint(x + dither[:BLOCK]).astype(float) * scales[..., None]
        return np.einsum("mbk,nbk->mnb", values, codes), values.sum(axis=-1)

    def _look_up(self, x: Array, codes: Array, dither: Array) -> tuple[Array, Array]:
        a, b, c, d = np.abs(_quarters(x))
        values, scales = _scaled(x, ((a + b) + (c + d)).max(axis=-1))
        a, b, c, d = _quarters(values)
        free = np.stack([low + high for high in (-c - d, c - d) for low in (-a - b, a - b, b - a, a + b)], axis=-2)
        free = np.rint(free + dither.reshape(-1, TABLES)).astype(float)
        tables = np.concatenate([free, -free[..., ::-1, :]], axis=-2)
        blocks, sums = np.arange(codes.shape[1])[:, None], np.zeros(())
        for plane in range(self.bits):
            entries = sum((quarter >> plane & 1) << n for n, quarter in enumerate(_quarters(codes)))
            sums = sums + 2**plane * tables[:, blocks, entries, np.arange(TABLES)].sum(axis=-1)
        totals = x.sum(axis=-1, dtype=float)
        return (sums * scales[:, None] + self.top * totals[:, None]) / 2, totals


def in_blocks(x: Array) -> Array:
    """With the last axis padded with zeros to whole groups, and cut into blocks."""
    *others, depth = x.shape
    if depth % GROUP:
        x = np.concatenate([x, np.zeros((*others, -depth % GROUP), x.dtype)], axis=-1)
    return x.reshape(*others, -1, BLOCK)


def _quarters(blocks: Array) -> Array:
    return np.moveaxis(blocks.reshape(*blocks.shape[:-1], -1, TABLES), -2, 0)


def _scaled(blocks: Array, largest: Array) -> tuple[Array, Array]:
    """The blocks over their scales, and the scales: 0 for a block of zeros, and NaN for one that is not finite."""
    scales = largest / PEAK + np.finfo(blocks.dtype).smallest_subnormal
    return scaled(blocks, scales[..., None]), np.where(np.isfinite(largest), scales * (largest > 0), np.nan)
