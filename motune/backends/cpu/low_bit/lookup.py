"""Multiplies a vector by low-bit weights with table look-ups, as T-MAC does.

The quantised weights (*codes*) are split into bit *planes*, and each bit is read as ±1. For every four values of the
vector, a *table* holds their 16 signed sums in int8, and four bits of a plane pick one entry. So one byte shuffle
serves four weights of every line in a strip. A *line* is the weights that one output sums over, and a *strip* is the
lines that are processed together, one for each byte of a SIMD register. The vector comes in *blocks* of 64 values, as
four *quarters* of 16; table j is built from lane j of each quarter.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.backends.cpu.instructions import TABLE_BYTES
from motune.backends.cpu.low_bit.method import Method, scaled
from motune.backends.llvm.arithmetic import round_to_integer
from motune.backends.llvm.emitter import Emitter, fold
from motune.backends.llvm.values import I16, I32, U8, U16, Pointer, Value
from motune.ir.types import Array
from motune.levels.low_bit import LOOKUP, TABLES

#: This is added to every table entry, since the instruction that averages bytes takes them as unsigned.
BIAS = 128
#: The number of pairs of tables in a block. A byte of codes has a nibble for table j, and one for table j + 8.
PAIRS = TABLES // 2


@dataclass(frozen=True)
class Lookup(Method):
    """The table look-up method. `kernels.py` calls it for each block, and `Method` documents the interface."""

    name = LOOKUP
    prepared_bytes = TABLES * TABLE_BYTES
    # With each bit read as ±1, the planes add up to `2 * (code - zero)`, so `sums` counts in halves.
    unit = 0.5
    strips = 4

    @property
    def zero(self) -> float:
        return ((1 << self.bits) - 1) / 2

    @property
    def instruction(self) -> str:
        return self.isa.bytewise.look_up.name

    def encode(self, codes: Array) -> Array:
        """Splits the codes into bit planes, highest first, and packs each table's four bits into a nibble."""
        # A 64-bit word holds eight codes, one for each pair of tables. A block is four quarters of two words.
        words = np.moveaxis(codes.view(np.uint64), -1, 0)
        planes = np.zeros((self.bits, *words.shape[1:]), np.uint64)
        for number, word in enumerate(np.ascontiguousarray(words)):
            for plane, bit in zip(planes, reversed(range(self.bits)), strict=True):
                # Quarter q gives bit q of a nibble. A quarter's first word fills the low nibbles, and its second the
                # high.
                plane |= (word >> bit & 0x0101_0101_0101_0101) << (number // 2 + number % 2 * 4)
        nibbles = planes[:, :, np.argsort(self._lanes)].reshape(*planes.shape, 1).view(np.uint8)
        return nibbles.transpose(1, 3, 0, 4, 2)

    def sensitivities(self, squares: Array, scales: Array) -> Array:
        """Returns the error variance from rounding the tables to int8.

        Each entry that is looked up adds 1/12, times the squares of its plane's place value and of the weights' scale.
        """
        planes = sum((self.unit * 2**plane) ** 2 for plane in range(self.bits))
        return np.asarray(TABLES * planes * scales / 12)

    def prepare(self, e: Emitter, quarters: list[Value], dither: Pointer | None, to: Pointer) -> tuple[Value, Value]:
        """Builds and stores one block's 16 tables. Returns their scale factor, and the sum of the block's values."""
        # The scale makes the largest entry of any table, |a| + |b| + |c| + |d|, fit int8.
        a, b, c, d = map(abs, quarters)
        (a, b, c, d), scale = scaled(quarters, [(a + b) + (c + d)])
        # Each lane is one table, and these are its first eight entries. The others are their negatives, in reverse.
        free = [low + high for high in (-(c + d), c - d) for low in (-(a + b), a - b, -(a - b), a + b)]
        if dither:
            free = [x + (dither + n * TABLES).load(TABLES) for n, x in enumerate(free)]
        entries = [round_to_integer(x)[1].cast(I32) for x in free]

        def word(four: list[Value]) -> Value:
            """Packs four entries into the bytes of an int32, with the first entry lowest."""
            return sum((x << 8 * n for n, x in enumerate(four[1:], 1)), four[0])

        # `BIAS` in each of the four bytes, as a signed int32.
        bias = BIAS * 0x0101_0101 - (1 << 32)
        words = (
            word(entries[:4]) + bias,
            word(entries[4:]) + bias,
            bias - word(entries[:3:-1]),
            bias - word(entries[3::-1]),
        )
        # Transpose, so that the four words of each table are stored together.
        low, high = (x.shuffle(range(2 * TABLES), y) for x, y in (words[:2], words[2:]))
        to.view(I32).store(low.shuffle((n % 4 * TABLES + n // 4 for n in range(4 * TABLES)), high))
        return scale, fold((quarters[0] + quarters[1]) + (quarters[2] + quarters[3]), Value.__add__)

    def sums(self, e: Emitter, codes: Pointer, prepared: Pointer) -> list[Value]:
        """Returns each line's int32 sum over one block, combining the planes by Horner's rule."""
        halves = [e.variable(e.constant(0, I16, self.width // 2)) for _ in range(2)]
        with e.range(0, self.bits) as plane:
            found = self._looked_up(codes + plane * (PAIRS * self.width), prepared)
            for half, words in zip(halves, self._add_up(found), strict=True):
                half.value += half.value + words
        # The int16 sums may wrap around on the way, but fit once the bias is subtracted.
        pairs = [(half.value + _as_int16(-BIAS * TABLES * ((1 << self.bits) - 1))).view(I32) for half in halves]
        # Sign-extend the even and the odd int16s to int32.
        return [x for pair in pairs for x in (pair << 16 >> 16, pair >> 16)]

    def _looked_up(self, codes: Pointer, tables: Pointer) -> Iterator[Value]:
        """Yields the entries that one bit plane selects: a vector for each table, with a byte for each line."""
        for pair in range(PAIRS):
            both = self._load(codes, pair)
            for number, nibbles in ((pair, both & 15), (pair + PAIRS, both >> 4)):
                table = (tables + number * TABLE_BYTES).load(TABLE_BYTES)
                yield self.isa.bytewise.look_up.emit(table.shuffle(n % TABLE_BYTES for n in range(self.width)), nibbles)

    def _add_up(self, entries: Iterator[Value]) -> list[Value]:
        """Returns the exact sum of sixteen vectors of bytes, as two int16 vectors, with no widening on the way.

        Additions that wrap around give the low byte. A tree of averages gives a sixteenth of the sum, at most 2 too
        high, and that determines the high byte.
        """
        mean, low = average_and_sum(entries, TABLES)
        return interleave(low, (mean - (low >> 4)) >> 4)

    @property
    def _lanes(self) -> Array:
        """For each line, the byte lane that must hold its codes for `sums` to return the lines in order."""
        halves = np.arange(self.width).reshape(-1, 2, TABLE_BYTES // 2).swapaxes(0, 1).reshape(2, -1)
        return np.concatenate([half[first::2] for half in halves for first in range(2)])


def average_and_sum(entries: Iterator[Value], count: int) -> tuple[Value, Value]:
    """Returns the average, by a tree of pairs, and the sum of the next `count` vectors of bytes.

    Each average rounds up, and the sum wraps around.
    """
    if count == 1:
        return (entry := next(entries)), entry
    (x, first), (y, second) = (average_and_sum(entries, count // 2) for _ in range(2))
    return ((x.cast(U16) + y.cast(U16) + 1) >> 1).cast(U8), first + second


def interleave(low: Value, high: Value) -> list[Value]:
    """Joins low and high bytes into two int16 vectors. It works within each 16 bytes, which takes one instruction."""
    width, half = low.lanes, TABLE_BYTES // 2
    starts = (range(first, width, TABLE_BYTES) for first in (0, half))
    picks = ((start + n + side for start in each for n in range(half) for side in (0, width)) for each in starts)
    return [low.shuffle(lanes, high).view(I16) for lanes in picks]


def _as_int16(number: int) -> int:
    return (number + (1 << 15)) % (1 << 16) - (1 << 15)
