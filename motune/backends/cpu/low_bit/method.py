"""Defines `Method`, the interface of the two algorithms that multiply a vector by low-bit weights.

`lookup.py` and `dot.py` implement it, `weights.py` uses it to pack the weights, and `kernels.py` to emit the inner
loop. A *code* is one quantised weight. A *line* is the row or column of weights that one output sums over, and a
*strip* is the lines that are processed together, one for each byte of a SIMD register. The vector is rounded to int8 at
run time in *blocks* of 64 values, each with its own scale factor. A block is passed as four *quarters* of 16.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from motune.backends.cpu.isa import Isa
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, fold
from motune.backends.llvm.rounding import factors_for
from motune.backends.llvm.values import Pointer, Value, integer_like
from motune.ir.types import Array
from motune.levels.low_bit import BLOCK, PEAK

#: The number of int32 SIMD vectors that hold a strip's sums.
VECTORS = 4
#: How far ahead the stream of codes is prefetched, in bytes.
AHEAD = 1024


@dataclass(frozen=True)
class Method(ABC):
    """One algorithm for multiplying `bits`-bit codes by a vector: the codes' layout, and the kernel's inner loop.

    For each line, `sums` gives `Σ (code − zero) · value / unit` over one block. `weights.py` folds `zero` and `unit`
    into the weights' offsets and scales.
    """

    isa: Isa
    bits: int

    name: ClassVar[str]
    #: The bytes that `prepare` stores for one block of a vector.
    prepared_bytes: ClassVar[int]
    #: The true value of a 1 in the result of `sums`.
    unit: ClassVar[float]
    #: The most strips in a tile, which is the part of the weights that one parallel task reads.
    strips: ClassVar[int]

    @property
    def width(self) -> int:
        """The number of lines in a strip."""
        return self.isa.vector_bytes

    @property
    def block_bytes(self) -> int:
        """The size of one block of a strip's codes."""
        return self.width * BLOCK * self.bits // 8

    @property
    @abstractmethod
    def zero(self) -> float:
        """The code value that contributes 0 to `sums`."""

    @property
    @abstractmethod
    def instruction(self) -> str:
        """The name of the main instruction, for reports."""

    @abstractmethod
    def encode(self, codes: Array) -> Array:
        """Packs codes indexed by (strip, line, block, position) into bytes indexed by (strip, block, read order)."""

    @abstractmethod
    def sensitivities(self, squares: Array, scales: Array) -> Array:
        """Returns, for each block, the error variance that rounding the vector adds, if the block's scale is 1.

        For each block, `squares` is the sum of its squared weights, and `scales` is the sum of the squares of the
        weights' scale factors. Both sums are over all lines.
        """

    @abstractmethod
    def prepare(self, e: Emitter, quarters: list[Value], dither: Pointer | None, to: Pointer) -> tuple[Value, Value]:
        """Rounds one block of a vector and stores it at `to`. Returns its scale, and the sum of its values.

        `dither` points to noise that is added before rounding, for stochastic rounding.
        """

    @abstractmethod
    def sums(self, e: Emitter, codes: Pointer, prepared: Pointer) -> list[Value]:
        """Multiplies one prepared block by a strip's codes. Returns a sum for each line, in `VECTORS` vectors."""

    def _load(self, codes: Pointer, number: int) -> Value:
        """Loads the SIMD vector of codes with this number, and prefetches once per cache line."""
        if number * self.width % CACHE_LINE == 0:
            (codes + (number * self.width + AHEAD)).prefetch()
        return (codes + number * self.width).load(self.width)


def scaled(quarters: list[Value], magnitudes: list[Value]) -> tuple[list[Value], Value]:
    """Divides a block by the scale that takes the largest of `magnitudes` to 127. Returns the values and the scale.

    The scale is 0 for a block of zeros, and NaN if a magnitude is not finite.
    """
    dtype = quarters[0].dtype
    # Magnitudes are compared as integers: their bits order as the floats do, with NaN above all.
    bits = functools.reduce(Value.max, [x.view(integer_like(dtype)) for x in magnitudes])
    largest = fold(bits, Value.max).view(dtype)
    # Adding the smallest subnormal keeps the scale from underflowing to 0. The division by the scale is done as two
    # multiplications, since a single reciprocal could overflow.
    scale = largest / PEAK + float(np.finfo(dtype).smallest_subnormal)
    boost, reciprocal = factors_for((largest == 0).select(1, scale))
    return [x * boost * reciprocal for x in quarters], (largest < np.inf).select(
        (largest == 0).select(0, scale), np.nan
    )
