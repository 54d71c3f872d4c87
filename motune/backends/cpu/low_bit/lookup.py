"""Multiplies by table look-up, as T-MAC does. One shuffle of bytes serves four weights of every line in a strip."""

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

#: Entries are stored unsigned, as the instruction that averages bytes takes them.
BIAS = 128
#: A byte of codes has a nibble for table j, and one for table j + 8.
PAIRS = TABLES // 2


@dataclass(frozen=True)
class Lookup(Method):
    name = LOOKUP
    prepared_bytes = TABLES * TABLE_BYTES
    unit = 0.5
    strips = 4

    @property
    def zero(self) -> float:
        return ((1 << self.bits) - 1) / 2

    @property
    def instruction(self) -> str:
        return self.isa.bytewise.look_up.name

    def encode(self, codes: Array) -> Array:
        # A word holds eight codes, one for each pair of tables. A block is four quarters of two words.
        words = np.moveaxis(codes.view(np.uint64), -1, 0)
        planes = np.zeros((self.bits, *words.shape[1:]), np.uint64)
        for number, word in enumerate(np.ascontiguousarray(words)):
            for plane, bit in zip(planes, reversed(range(self.bits)), strict=True):
                plane |= (word >> bit & 0x0101_0101_0101_0101) << (number // 2 + number % 2 * 4)
        nibbles = planes[:, :, np.argsort(self._lanes)].reshape(*planes.shape, 1).view(np.uint8)
        return nibbles.transpose(1, 3, 0, 4, 2)

    def sensitivities(self, squares: Array, steps: Array) -> Array:
        planes = sum((self.unit * 2**plane) ** 2 for plane in range(self.bits))
        return np.asarray(TABLES * planes * steps / 12)

    def prepare(self, e: Emitter, quarters: list[Value], dither: Pointer | None, to: Pointer) -> tuple[Value, Value]:
        a, b, c, d = map(abs, quarters)
        (a, b, c, d), step = scaled(quarters, [(a + b) + (c + d)])
        # A lane is a table, and these are its first eight entries. The others mirror them.
        free = [low + high for high in (-(c + d), c - d) for low in (-(a + b), a - b, -(a - b), a + b)]
        if dither:
            free = [x + (dither + n * TABLES).load(TABLES) for n, x in enumerate(free)]
        entries = [round_to_integer(x)[1].cast(I32) for x in free]

        def word(four: list[Value]) -> Value:
            return sum((x << 8 * n for n, x in enumerate(four[1:], 1)), four[0])

        bias = BIAS * 0x0101_0101 - (1 << 32)
        words = (
            word(entries[:4]) + bias,
            word(entries[4:]) + bias,
            bias - word(entries[:3:-1]),
            bias - word(entries[3::-1]),
        )
        low, high = (x.shuffle(range(2 * TABLES), y) for x, y in (words[:2], words[2:]))
        to.view(I32).store(low.shuffle((n % 4 * TABLES + n // 4 for n in range(4 * TABLES)), high))
        return step, fold((quarters[0] + quarters[1]) + (quarters[2] + quarters[3]), Value.__add__)

    def sums(self, e: Emitter, codes: Pointer, prepared: Pointer) -> list[Value]:
        halves = [e.variable(e.constant(0, I16, self.width // 2)) for _ in range(2)]
        with e.range(0, self.bits) as plane:
            found = self._found(codes + plane * (PAIRS * self.width), prepared)
            for half, words in zip(halves, self._add_up(found), strict=True):
                half.value += half.value + words
        # Each half wraps around on the way, and ends within int16.
        pairs = [(half.value + _wrapped(-BIAS * TABLES * ((1 << self.bits) - 1))).view(I32) for half in halves]
        return [x for pair in pairs for x in (pair << 16 >> 16, pair >> 16)]

    def _found(self, codes: Pointer, tables: Pointer) -> Iterator[Value]:
        """One plane's entries."""
        for pair in range(PAIRS):
            both = self._load(codes, pair)
            for number, nibbles in ((pair, both & 15), (pair + PAIRS, both >> 4)):
                table = (tables + number * TABLE_BYTES).load(TABLE_BYTES)
                yield self.isa.bytewise.look_up.emit(table.shuffle(n % TABLE_BYTES for n in range(self.width)), nibbles)

    def _add_up(self, entries: Iterator[Value]) -> list[Value]:
        """The exact sums of sixteen bytes, with no widening on the way.

        Additions that wrap around give the low byte. A tree of averages gives a sixteenth of the sum, at most 2 too
        high, and that settles the high byte.
        """
        mean, low = average_and_sum(entries, TABLES)
        return interleave(low, (mean - (low >> 4)) >> 4)

    @property
    def _lanes(self) -> Array:
        """For each line, the byte whose sum ends up in its place."""
        halves = np.arange(self.width).reshape(-1, 2, TABLE_BYTES // 2).swapaxes(0, 1).reshape(2, -1)
        return np.concatenate([half[first::2] for half in halves for first in range(2)])


def average_and_sum(entries: Iterator[Value], count: int) -> tuple[Value, Value]:
    """Of the next `count` vectors of bytes. Each average rounds up, and the sum wraps around."""
    if count == 1:
        return (entry := next(entries)), entry
    (x, first), (y, second) = (average_and_sum(entries, count // 2) for _ in range(2))
    return ((x.cast(U16) + y.cast(U16) + 1) >> 1).cast(U8), first + second


def interleave(low: Value, high: Value) -> list[Value]:
    """Bytes to words, within each 16 bytes, where it takes one instruction."""
    width, half = low.lanes, TABLE_BYTES // 2
    starts = (range(first, width, TABLE_BYTES) for first in (0, half))
    picks = ((start + n + side for start in each for n in range(half) for side in (0, width)) for each in starts)
    return [low.shuffle(lanes, high).view(I16) for lanes in picks]


def _wrapped(number: int) -> int:
    return (number + (1 << 15)) % (1 << 16) - (1 << 15)
