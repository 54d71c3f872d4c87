"""A level's steps and rounding, as emitted code. `motune.levels` states the same in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.backends.llvm.arithmetic import round_to_integer
from motune.backends.llvm.emitter import Emitter, multiply_add
from motune.backends.llvm.values import BF16, F16, F32, F64, I16, I32, U16, U32, Value, integer_like
from motune.ir.types import DType
from motune.levels import BlockedLevel
from motune.levels.blocked import SQUARE_RANGE
from motune.levels.level import BOOST


@dataclass(frozen=True)
class Range:
    """What a step is chosen from, one lane to a line."""

    #: The largest magnitude's bits. They order as the floats do, with NaN above all.
    largest: Value
    #: The sum of squares, in float64: no float32 overflows it, and its order is too slight to change a step.
    squares: Value

    @staticmethod
    def of(x: Value) -> Range:
        wide = x.cast(F64)
        return Range(abs(x).view(integer_like(x.dtype)), wide * wide)

    def including(self, x: Value) -> Range:
        wide = x.cast(F64)
        return Range(self.largest.max(Range.of(x).largest), multiply_add(wide, wide, self.squares))


def steps_for(level: BlockedLevel, extent: Range, dtype: DType) -> Value:
    limits, largest = np.finfo(dtype), extent.largest.view(dtype)
    if level.is_integer:
        steps = largest / level.peak
        if level.norm:
            wide = largest.cast(F64)
            in_range = (wide > 1 / SQUARE_RANGE) & (wide < SQUARE_RANGE)
            norms = in_range.select(extent.squares.intrinsic("sqrt"), wide * level.block**0.5)
            steps = steps.max((norms / level.norm).cast(dtype))
        steps = steps + float(limits.smallest_subnormal)
    else:
        binade = (extent.largest >> limits.nmant << limits.nmant).view(dtype)
        steps = binade.max(float(limits.smallest_normal)) * (1 / level.peak)
    return (largest < np.inf).select((largest == 0).select(1, steps), np.nan)


def factors_for(steps: Value) -> tuple[Value, Value]:
    """Two finite factors that together divide by the steps."""
    boost = (steps < 1 / BOOST).select(steps.like(BOOST), 1)
    return boost, 1 / (steps * boost)


def rotate_lanes(e: Emitter, x: Value) -> Value:
    """The Hadamard rotation of one vector's lanes."""
    x *= x.lanes**-0.5
    for distance in (1 << stage for stage in range(x.lanes.bit_length() - 1)):
        signs = (e.iota(x.lanes) & distance == 0).select(x.like(1), -1)
        x = multiply_add(x, signs, x.shuffle(lane ^ distance for lane in range(x.lanes)))
    return x


def rotate_vectors(xs: list[Value]) -> list[Value]:
    """The same across vectors, lane by lane."""
    xs = [x * len(xs) ** -0.5 for x in xs]
    for distance in (1 << stage for stage in range(len(xs).bit_length() - 1)):
        xs = [xs[n ^ distance] - x if n & distance else x + xs[n ^ distance] for n, x in enumerate(xs)]
    return xs


def quads_of_lanes(e: Emitter, level: BlockedLevel, x: Value) -> Value:
    """The weighted sums of each quad in a vector: of its positive values in even lanes, and of the others in odd."""
    weights = (e.iota(x.lanes) & 1 == 0).select(x.like(level.quad_weight), -level.quad_weight)
    pairs = _positive(x * weights) + _positive(x.shuffle(lane ^ 1 for lane in range(x.lanes)) * weights)
    return pairs + pairs.shuffle(lane ^ 4 for lane in range(x.lanes))


def quads_of_vectors(level: BlockedLevel, xs: list[Value]) -> Iterator[Value]:
    """The same across vectors, lane by lane."""
    for weight in (level.quad_weight, -level.quad_weight):
        pairs = [_positive(x * weight) + _positive(y * weight) for x, y in zip(xs[::2], xs[1::2], strict=True)]
        yield from (pair + pairs[n + 2] for n, pair in enumerate(pairs) if not n & 2)


def _positive(x: Value) -> Value:
    """`max(x, 0)` on the bits, which is one instruction."""
    return x.view(integer_like(x.dtype)).max(0).view(x.dtype)


def narrow(x: Value, operands: DType, converts_fp16: bool) -> Value:
    """Round scaled values to the operand type. Anything under 32 bits comes in the low bits of an int32."""
    if operands.kind == "i":
        return round_to_integer(x)[1].cast(I32)
    if operands == BF16:
        return _drop_bits(x.cast(F32).view(I32), 16)
    if operands == F16:
        return x.cast(F32).cast(F16).view(U16).cast(I32) if converts_fp16 else _fp16_bits(x.cast(F32))
    return x.cast(operands)


def widen(stored: Value, operands: DType, wider: DType, converts_fp16: bool) -> Value:
    """Operands, as `storage_for` holds them, in the type that a dot instruction takes."""
    if operands == wider:
        return stored
    if operands == BF16:
        return (stored.cast(I32) << 16).view(F32)
    if operands == F16:
        return stored.view(F16).cast(F32) if converts_fp16 else _fp16_value(stored)
    return stored.cast(wider)


def storage_for(operands: DType) -> DType:
    """16-bit floats are handled as their bits."""
    return I16 if operands in (F16, BF16) else operands


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to nearest even."""
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


_FP16_REBIAS = 127 - 15


def _fp16_bits(x: Value) -> Value:
    """For values within float16's range."""
    normal = _drop_bits(abs(x).view(I32) - (_FP16_REBIAS << 23), 13)
    subnormal = round_to_integer(abs(x) * 2.0**24)[1]
    return (abs(x) < 2.0**-14).select(subnormal, normal) | ((x.view(I32) >> 16) & 0x8000)


def _fp16_value(stored: Value) -> Value:
    """For finite values."""
    sign_and_magnitude = (stored.cast(I32) << 13).view(U32) & 0x8FFFE000
    return sign_and_magnitude.view(F32) * 2.0**_FP16_REBIAS
