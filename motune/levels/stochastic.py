"""Defines the levels `sr8` to `sr1`, which quantise a product's constant weights to 8 to 1 bits by stochastic rounding.

Each weight is rounded up or down at random, so that its expected value is unchanged. Each *line* (the row or column of
weights that one output sums over) has one uniform grid that spans its whole range, since clipping would add a bias. A
weight is stored as an integer *code* from 0 to `top`, its position on that grid. The other operand is kept unbiased
too, by *dithering*: noise is added to it before it is rounded. `low_bit.py` defines the product itself.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import numpy as np

from motune.levels.level import Array
from motune.levels.low_bit import BLOCK, GROUP, LowBitLevel, Rounded

#: The number of valid seeds.
SEEDS = 2**63 - 1
#: The probability of rounding up is a multiple of 2⁻¹⁶.
_FRACTION_BITS = 16


@dataclass(frozen=True)
class StochasticLevel(LowBitLevel):
    """A low-bit level that keeps `indexes` independent random roundings of the constant. Calls cycle through them.

    The random numbers depend on `seed` and on `site`, the name of the product in the program, so different products get
    different roundings.
    """

    is_stochastic = True
    indexes: int = 8
    seed: int = 0

    @property
    def option_values(self) -> dict[str, range | tuple[str, ...]]:
        return {"indexes": range(1, 1025), "seed": range(SEEDS), **super().option_values}

    def dithers(self, site: str) -> Array:
        # The dithers lie strictly between −½ and ½, so that no rounded value exceeds the int8 limit of ±127.
        return ((self._random(2 * BLOCK, site) >> 8) + 0.5) / 256 - 0.5

    def _round(self, lines: Array, site: str, first: int) -> Rounded:
        lows = lines.min(axis=-1, keepdims=True)
        span = lines.max(axis=-1, keepdims=True) - lows
        # `fixed` is each weight's position on the grid, in fixed point. Its whole part is the code below the weight,
        # and its fraction is the probability of rounding up.
        fixed = np.rint((lines - lows) / np.where(span > 0, span, 1) * (self.top << _FRACTION_BITS)).astype(np.int32)
        whole, fractions = (fixed >> _FRACTION_BITS).astype(np.uint8), fixed.astype("<u2")
        # The data's checksum is part of the seed, so different slices that one site reads get independent roundings.
        random = self._random(lines.size, site, first, zlib.crc32(fractions.data)).reshape(-1, *lines.shape)
        codes = (random < fractions).view(np.uint8)
        codes += whole

        chances, scales = fractions * np.float32(2.0**-_FRACTION_BITS), span / self.top
        variances = np.einsum("nk,n->k", chances * (1 - chances), np.square(scales[:, 0], dtype=float))
        # `Rounded` has a low and a scale for each group of `GROUP` weights, so the line's pair is repeated.
        groups = math.ceil(lines.shape[-1] / GROUP)
        return Rounded(codes, lows.repeat(groups, axis=-1), scales.repeat(groups, axis=-1), variances)

    def _random(self, count: int, site: str, *others: int) -> Array:
        """Returns random 16-bit integers of shape (`indexes`, `count`). `others` are further parts of the seed.

        Each row is the same whatever the value of `indexes`.
        """
        # The raw bit stream is the same in every version of NumPy, which a `Generator`'s methods do not promise.
        stream = np.random.PCG64([self.seed, zlib.crc32(site.encode(errors="replace")), *others])
        words = stream.random_raw((self.indexes, math.ceil(count / 4)))
        return np.asarray(words.astype("<u8", copy=False).view("<u2")[:, :count])
