"""What a way of multiplying codes must supply."""

from __future__ import annotations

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

#: The vectors of int32 that hold a strip's sums.
VECTORS = 4
#: How far ahead the stream of codes is fetched, in bytes.
AHEAD = 1024


@dataclass(frozen=True)
class Method(ABC):
    """Its sums are `Σ (code − zero) · value / unit`, over one block."""

    isa: Isa
    bits: int

    name: ClassVar[str]
    #: The size of one block of a prepared vector.
    prepared_bytes: ClassVar[int]
    unit: ClassVar[float]
    #: The most strips in a tile.
    strips: ClassVar[int]

    @property
    def width(self) -> int:
        """The lines of a strip."""
        return self.isa.vector_bytes

    @property
    def block_bytes(self) -> int:
        """Of one block of a strip's codes."""
        return self.width * BLOCK * self.bits // 8

    @property
    @abstractmethod
    def zero(self) -> float: ...

    @property
    @abstractmethod
    def instruction(self) -> str: ...

    @abstractmethod
    def encode(self, codes: Array) -> Array:
        """From codes by strip, line, block and place, to bytes by strip, block and order of reading."""

    @abstractmethod
    def sensitivities(self, squares: Array, steps: Array) -> Array:
        """The variance that rounding a block of a vector adds, at a step of 1. Both arguments are sums over the lines:
        of the block's squared weights, and of their squared steps."""

    @abstractmethod
    def prepare(self, e: Emitter, quarters: list[Value], dither: Pointer | None, to: Pointer) -> tuple[Value, Value]:
        """Store one block of a vector. Returns its step, and the sum of its values."""

    @abstractmethod
    def sums(self, e: Emitter, codes: Pointer, prepared: Pointer) -> list[Value]:
        """One block's, for each line of a strip."""

    def _load(self, codes: Pointer, number: int) -> Value:
        if number * self.width % CACHE_LINE == 0:
            (codes + (number * self.width + AHEAD)).prefetch()
        return (codes + number * self.width).load(self.width)


def scaled(quarters: list[Value], magnitudes: list[Value]) -> tuple[list[Value], Value]:
    """The values over the step that takes the largest magnitude to the peak; and that step."""
    dtype = quarters[0].dtype
    # The bits of magnitudes order as the floats do, with NaN above all.
    first, *others = (x.view(integer_like(dtype)) for x in magnitudes)
    for other in others:
        first = first.max(other)
    largest = fold(first, Value.max).view(dtype)
    step = largest / PEAK + float(np.finfo(dtype).smallest_subnormal)
    boost, reciprocal = factors_for((largest == 0).select(1, step))
    return [x * boost * reciprocal for x in quarters], (largest < np.inf).select((largest == 0).select(0, step), np.nan)
