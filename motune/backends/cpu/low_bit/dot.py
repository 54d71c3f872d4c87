"""Multiplies a vector by low-bit weights, by unpacking them to bytes for the CPU's integer dot instruction.

A *code* is one quantised weight. A *strip* is the rows of the weights that are processed together. It has `width` rows,
as many as a SIMD register has bytes, so its int32 sums, one for each row, fill `VECTORS` (four) registers. The vector
comes in blocks of 64 values, as four *quarters* of 16, and is rounded to int8 first.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.backends.cpu.low_bit.method import VECTORS, Method, scaled
from motune.backends.llvm.arithmetic import round_to_integer
from motune.backends.llvm.emitter import Emitter, fold
from motune.backends.llvm.values import I8, I16, I32, Pointer, Value
from motune.ir.types import Array
from motune.levels.low_bit import BLOCK, DOT, PEAK

#: The number of words in a block. A word is the four consecutive values that one int32 lane multiplies at once.
WORDS = BLOCK // I32.itemsize
#: Codes with more bits than this are cut into *digits* of this size, since a pair of products of whole bytes can
#: overflow int16.
DIGIT_BITS = 4


@dataclass(frozen=True)
class Unpacking(Method):
    """The dot-instruction method. `kernels.py` calls it for each block, and `Method` documents the interface."""

    name = DOT
    #: A prepared block is one int8 for each value.
    prepared_bytes = BLOCK
    #: A method's `sums` are `Σ (code − zero) · value / unit`. These are plain `Σ code · value`.
    unit = 1.0
    #: The most strips that one parallel task reads.
    strips = 4

    @property
    def zero(self) -> float:
        return 0.0

    @property
    def instruction(self) -> str:
        return dot.instruction if (dot := self.isa.bytewise.dot) else self.isa.bytewise.multiply.name

    def encode(self, codes: Array) -> Array:
        """Cuts the codes into digits, highest first, and packs the digits of neighbouring words into shared bytes."""
        bits, fields = self._digit_bits, self._fields
        # A uint32 holds the four codes of a word. The axes become (strip, row, block, group of words, word in group).
        words = codes.view(np.uint32).reshape(*codes.shape[:-1], -1, fields)
        # Multiplying by 0x0101_0101 repeats the mask of one digit in each byte of a word.
        mask = 0x0101_0101 * ((1 << bits) - 1)
        digits = [(words >> shift) & mask for shift in range(0, self.bits, bits)[::-1]]
        joined = [functools.reduce(operator.or_, (x[..., n] << (n * bits) for n in range(fields))) for x in digits]
        # From (digit, strip, row, block, group) to (strip, block, digit, group, row), the order in which `sums` reads.
        return np.ascontiguousarray(np.array(joined).transpose(1, 3, 0, 4, 2)).view(np.uint8)

    def sensitivities(self, squares: Array, scales: Array) -> Array:
        """Returns the error variance that rounding each block of the vector adds, given its squared weights."""
        # Rounding to a grid of spacing 1 has a variance of 1/12, and each weight scales that by its square.
        return squares / 12

    def prepare(self, e: Emitter, quarters: list[Value], dither: Pointer | None, to: Pointer) -> tuple[Value, Value]:
        """Rounds one block of the vector to int8 and stores it at `to`.

        Returns the block's scale, and the sum of the int8 values times that scale. `dither` points to noise that is
        added before rounding, for stochastic rounding.
        """
        values, scale = scaled(quarters, [*map(abs, quarters)])
        if dither:
            values = [x + (dither + n * x.lanes).load(x.lanes) for n, x in enumerate(values)]
        rounded = [round_to_integer(x)[1].cast(I32) for x in values]
        for n, x in enumerate(rounded):
            to.view(I8)[n * x.lanes] = x.cast(I8)
        return scale, fold(sum(rounded[1:], rounded[0]), Value.__add__).cast(scale.dtype) * scale

    def sums(self, e: Emitter, codes: Pointer, prepared: Pointer) -> list[Value]:
        """Returns the int32 dot product of one prepared block with each row of a strip."""
        bytewise, lanes, mask = self.isa.bytewise, self.isa.lanes(I32), (1 << self._digit_bits) - 1
        # Without a dot instruction, products are first summed in int16. `run` is the largest power of two of words
        # whose sum cannot overflow int16, given values up to `PEAK` (127) and digits up to `mask`.
        run = min(WORDS, 1 << ((np.iinfo(I16).max // (2 * PEAK * mask)).bit_length() - 1))
        totals = [e.variable(e.constant(0, I32, lanes)) for _ in range(VECTORS)]
        # The digits are combined by Horner's rule, highest first.
        with e.range(0, self.bits // self._digit_bits) as digit:
            for total in totals:
                total.value <<= DIGIT_BITS
            with e.range(0, WORDS, run) as first:
                partial = [e.variable(e.constant(0, I16, 2 * lanes)) for _ in totals]
                with e.range(first, first + run, self._fields) as word:
                    stored = codes + (digit * WORDS + word) * (VECTORS * self.width // self._fields)
                    for n, digits, factor in self._terms(stored, prepared.view(I32) + word):
                        if bytewise.dot:
                            totals[n].value = bytewise.dot.emit(totals[n].value, digits.view(I32), factor)
                        else:
                            partial[n].value += bytewise.multiply.emit(digits, factor.view(I8))
                for total, pairs in zip(totals, partial, strict=True) if not bytewise.dot else ():
                    total.value += bytewise.add_pairs(pairs.value)
        return [total.value for total in totals]

    def _terms(self, codes: Pointer, words: Pointer) -> Iterator[tuple[int, Value, Value]]:
        """Unpacks the words that share the bytes at `codes`.

        Yields (the index of the register of sums to add to, the digits, the int8 values that the digits multiply).
        """
        factors = [words[field].splat(self.isa.lanes(I32)) for field in range(self._fields)]
        for n in range(VECTORS):
            packed = self._load(codes, n)
            for field, factor in enumerate(factors):
                yield n, (packed >> (field * self._digit_bits)) & ((1 << self._digit_bits) - 1), factor

    @property
    def _digit_bits(self) -> int:
        return min(self.bits, DIGIT_BITS)

    @property
    def _fields(self) -> int:
        """The number of digits in a byte. Each belongs to a different word."""
        return 8 // self._digit_bits
