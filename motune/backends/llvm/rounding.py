"""Emits the code that scales and rounds a matrix product's operands to a lower precision.

A *level* is such a precision, like `int8` or `bf16`. Each *line* of an operand (a row of A or a column of B) is divided
by a scale factor, and then rounded to the level's operand type. The CPU's packing kernels and the GPU's conversion
kernel use these functions. `motune.levels.blocked` defines the same arithmetic in NumPy.
"""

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
class LineStatistics:
    """The running statistics from which scale factors are chosen. Each vector lane holds one line's statistics."""

    #: The bits of the largest magnitude, as an integer. Such integers order as the floats do, with NaN above all.
    largest: Value
    #: The sum of squares, in float64. No float32 input overflows it, and the order of summation matters too little to
    #: change a scale factor.
    squares: Value

    @staticmethod
    def of(x: Value) -> LineStatistics:
        """Returns the statistics of one value in each lane."""
        wide = x.cast(F64)
        return LineStatistics(abs(x).view(integer_like(x.dtype)), wide * wide)

    def including(self, x: Value) -> LineStatistics:
        """Returns the statistics updated with one more value in each lane."""
        wide = x.cast(F64)
        return LineStatistics(self.largest.max(LineStatistics.of(x).largest), multiply_add(wide, wide, self.squares))


def scales_for(level: BlockedLevel, statistics: LineStatistics, dtype: DType) -> Value:
    """Returns each line's scale factor (its quantisation step): 1 for a line of zeros, NaN if not finite.

    The scale maps the line's largest magnitude to `level.peak`, or for a float type to within twice that. If
    `level.norm` is set, the scale also keeps the line's 2-norm within that bound.
    """
    limits, largest = np.finfo(dtype), statistics.largest.view(dtype)
    if level.is_integer:
        scales = largest / level.peak
        if level.norm:
            wide = largest.cast(F64)
            # Where the squares may have left float64's range, an upper bound stands in for the norm.
            in_range = (wide > 1 / SQUARE_RANGE) & (wide < SQUARE_RANGE)
            norms = in_range.select(statistics.squares.intrinsic("sqrt"), wide * level.block**0.5)
            scales = scales.max((norms / level.norm).cast(dtype))
        # This rounds a subnormal scale up, so that no scaled value passes the peak.
        scales = scales + float(limits.smallest_subnormal)
    else:
        # Clearing the fraction bits leaves the largest power of two that is at most `largest`.
        binade = (statistics.largest >> limits.nmant << limits.nmant).view(dtype)
        scales = binade.max(float(limits.smallest_normal)) * (1 / level.peak)
    return (largest < np.inf).select((largest == 0).select(1, scales), np.nan)


def factors_for(scales: Value) -> tuple[Value, Value]:
    """Returns two finite factors such that multiplying by both divides by `scales`.

    The first is 1, or `BOOST` where a scale is so small that its reciprocal could overflow.
    """
    boost = (scales < 1 / BOOST).select(scales.like(BOOST), 1)
    return boost, 1 / (scales * boost)


def rotate_lanes(e: Emitter, x: Value) -> Value:
    """Applies the orthonormal Hadamard transform to the lanes of one vector."""
    x *= x.lanes**-0.5
    for distance in (1 << stage for stage in range(x.lanes.bit_length() - 1)):
        signs = (e.iota(x.lanes) & distance == 0).select(x.like(1), -1)
        x = multiply_add(x, signs, x.shuffle(lane ^ distance for lane in range(x.lanes)))
    return x


def rotate_vectors(xs: list[Value]) -> list[Value]:
    """Applies the orthonormal Hadamard transform across a list of vectors, separately in each lane."""
    xs = [x * len(xs) ** -0.5 for x in xs]
    for distance in (1 << stage for stage in range(len(xs).bit_length() - 1)):
        xs = [xs[n ^ distance] - x if n & distance else x + xs[n ^ distance] for n, x in enumerate(xs)]
    return xs


def quads_of_lanes(e: Emitter, level: BlockedLevel, x: Value) -> Value:
    """Returns the sums of each quad of one vector's lanes, which the scale must keep within `level.quad_sum`.

    A quad is four values whose products the kernel adds in a saturating int16: lanes 0, 1, 4 and 5, or 2, 3, 6 and 7,
    of each eight. Even lanes get the sum of their quad's positive values, and odd lanes the magnitude of the sum of its
    negative ones, both times `level.quad_weight`. That weight lets the caller treat a sum like one more magnitude when
    it chooses the scale.
    """
    weights = (e.iota(x.lanes) & 1 == 0).select(x.like(level.quad_weight), -level.quad_weight)
    pairs = _positive(x * weights) + _positive(x.shuffle(lane ^ 1 for lane in range(x.lanes)) * weights)
    return pairs + pairs.shuffle(lane ^ 4 for lane in range(x.lanes))


def quads_of_vectors(level: BlockedLevel, xs: list[Value]) -> Iterator[Value]:
    """Yields the sums of `quads_of_lanes`, for quads that run across a list of vectors, separately in each lane."""
    for weight in (level.quad_weight, -level.quad_weight):
        pairs = [_positive(x * weight) + _positive(y * weight) for x, y in zip(xs[::2], xs[1::2], strict=True)]
        yield from (pair + pairs[n + 2] for n, pair in enumerate(pairs) if not n & 2)


def _positive(x: Value) -> Value:
    """Returns `max(x, 0)`, computed on the float's bits as an integer, which takes one instruction."""
    return x.view(integer_like(x.dtype)).max(0).view(x.dtype)


def narrow(x: Value, operands: DType, converts_fp16: bool) -> Value:
    """Rounds scaled values to the type `operands`. A type under 32 bits is returned in the low bits of an int32.

    `converts_fp16` says whether the target has float16 conversion instructions. If not, integer operations are used.
    """
    if operands.kind == "i":
        return round_to_integer(x)[1].cast(I32)
    if operands == BF16:
        return _drop_bits(x.cast(F32).view(I32), 16)
    if operands == F16:
        return x.cast(F32).cast(F16).view(U16).cast(I32) if converts_fp16 else _fp16_bits(x.cast(F32))
    return x.cast(operands)


def widen(stored: Value, operands: DType, wider: DType, converts_fp16: bool) -> Value:
    """Converts rounded operands, stored as `storage_for(operands)`, to a dot instruction's input type `wider`."""
    if operands == wider:
        return stored
    if operands == BF16:
        return (stored.cast(I32) << 16).view(F32)
    if operands == F16:
        return stored.view(F16).cast(F32) if converts_fp16 else _fp16_value(stored)
    return stored.cast(wider)


def storage_for(operands: DType) -> DType:
    """Returns the type in which operands are stored: int16 for the bits of a 16-bit float, or else `operands`."""
    return I16 if operands in (F16, BF16) else operands


def _drop_bits(bits: Value, count: int) -> Value:
    """Shifts right by `count` bits, rounding to nearest with ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


#: The difference between the exponent biases of float32 and float16.
_FP16_REBIAS = 127 - 15


def _fp16_bits(x: Value) -> Value:
    """Converts float32 to the bits of a float16, without a conversion instruction. `x` must be in float16's range."""
    normal = _drop_bits(abs(x).view(I32) - (_FP16_REBIAS << 23), 13)
    subnormal = round_to_integer(abs(x) * 2.0**24)[1]
    return (abs(x) < 2.0**-14).select(subnormal, normal) | ((x.view(I32) >> 16) & 0x8000)


def _fp16_value(stored: Value) -> Value:
    """Converts the bits of a finite float16 to float32, without a conversion instruction."""
    # The shift aligns the exponent and the fraction with float32's, and the mask clears the extra copies of the sign
    # bit. The multiplication then corrects the exponent's bias, for subnormals too.
    sign_and_magnitude = (stored.cast(I32) << 13).view(U32) & 0x8FFFE000
    return sign_and_magnitude.view(F32) * 2.0**_FP16_REBIAS
