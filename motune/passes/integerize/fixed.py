"""Fixed-point arithmetic for integer-only programs: each function adds integer ops that stand for one float operation.

A `Stored` value is an int8 or int16 tensor with a scale and a zero point. The operations take `Stored` values and
return a `Fixed`: a wider integer result whose scale, offset and clamp are still to be applied. `requantise` applies
those three, and rounds the value to int8 or int16. `rewriting.py` decides which function to call.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from motune.ir.arrays import is_uniform
from motune.ir.builder import GraphBuilder, Value, where
from motune.ir.graph import Op
from motune.ir.ops import IntegerMatMul, InverseRoot, Requantise, Take
from motune.ir.ops.integers import I8, I16, I32, I64, MAX_SHIFT
from motune.ir.types import Array, DType

#: The integers of every `Fixed` stay within this magnitude, which leaves as much again in an int32 for a bias.
BOUND = 1 << 30
#: The bits of fraction in a normalised value, in a probability, and in a table of exponentials.
_NORMAL_BITS, _PROBABILITY_BITS, _EXPONENTIAL_BITS = 16, 24, 15


@dataclass(frozen=True)
class Grid:
    """An affine quantisation: the integer q, from `-peak - 1` to `peak`, stands for `scale * (q - zero)`.

    The two end values are the *rails*. Only a value outside the calibrated range reaches a rail, so a rail in a
    tensor reveals saturation.
    """

    scale: float
    zero: int
    peak: int

    @staticmethod
    def over(low: float, high: float, peak: int) -> Grid:
        """Returns the grid that covers `low` to `high`, and 0, without using the rails."""
        low, high = min(low, 0), max(high, 0)
        # A tensor that is always 0 gets a tiny scale, to avoid dividing by 0.
        scale = (high - low) / (2 * peak - 2) or 2.0**-100
        return Grid(scale, round(-low / scale) - peak, peak)

    @property
    def dtype(self) -> DType:
        return I8 if self.peak <= np.iinfo(I8).max else I16

    @property
    def values(self) -> Array:
        """The real number that each integer stands for, in ascending order."""
        return (np.arange(-self.peak - 1, self.peak + 1) - self.zero) * self.scale

    def nearest(self, x: Array | float) -> Array:
        """Quantises real numbers at compile time, with saturation. NaN goes to the lower rail."""
        with np.errstate(all="ignore"):
            codes = np.rint(np.asarray(x, float) / self.scale) + self.zero
        return np.asarray(np.fmin(np.fmax(codes, -self.peak - 1), self.peak), self.dtype)


@dataclass(frozen=True)
class Stored:
    """A quantised tensor as it is kept between operators: its integers, and the grid that gives them meaning."""

    value: Value
    grid: Grid

    @property
    def fixed(self) -> Fixed:
        return Fixed(self.value, np.array(self.grid.scale), np.array(-self.grid.zero * self.grid.scale))

    def minus_zero_point(self) -> Value:
        """Returns the integers minus the zero point, as int32."""
        return self.value.cast(I32) - self.grid.zero


@dataclass(frozen=True)
class Fixed:
    """The real value `clip(value * scale + offset, low, high)`, of which only the integers `value` are computed yet.

    The other fields are compile-time constants, which `requantise` applies.
    """

    value: Value
    scale: Array
    offset: Array
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def affine(self, factor: Array, term: Array) -> Fixed:
        """Returns `self * factor + term`, with no new op. It drops the clamp, so `self` must not have one."""
        return Fixed(self.value, self.scale * factor, self.offset * factor + term)

    def clamped(self, low: float, high: float) -> Fixed:
        """Returns this value clamped to `low` and `high`, merged with any clamp that it already has."""
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))


class IntegerBuilder(GraphBuilder):
    """A graph builder that also accepts NumPy arrays as the literal operands of arithmetic."""

    def scalar(self, value: Any, dtype: DType | None) -> Op:
        """Adds a constant from a number or an array of whole floats. A uniform array becomes a scalar."""
        array = np.asarray(value).astype(dtype)
        return self.constant(np.asarray(array.flat[0]) if is_uniform(array) else array)


def requantise(x: Fixed, grid: Grid) -> Value:
    """Returns the integers of `x` on a grid, by a 31-bit multiplier, a shift and a clamp.

    The offset is first added as an int32 bias, and the part of it that the bias cannot express joins the zero point.
    """
    most, ratio, value = np.iinfo(I32).max, x.scale / grid.scale, x.value.cast(I32)
    with np.errstate(all="ignore"):
        bias = np.rint(np.nan_to_num(x.offset / x.scale)).clip(1 - BOUND, BOUND - 1)
    zero = np.rint(x.offset / grid.scale - bias * ratio + grid.zero).clip(-most, most)
    # `multiplier / 2**shift` approximates `ratio`, with as many significant bits as an int32 holds.
    shift = (31 - np.frexp(ratio)[1]).clip(1, MAX_SHIFT)
    multiplier = np.rint(np.ldexp(ratio, shift)).clip(-most, most)
    operator = Requantise(grid.dtype, int(grid.nearest(x.low)), int(grid.nearest(x.high)))
    biased = value + bias if bias.any() else value
    return biased.then(operator, *(value.builder.literal(each, I32) for each in (multiplier, shift, zero)))


def add(x: Stored, y: Stored, sign: int) -> Fixed:
    """Returns `x + sign * y`, with both operands multiplied onto a common scale.

    That scale is 20 bits finer than the coarser operand's if both are int8, and otherwise 14 bits finer.
    """
    unit = max(x.grid.scale, y.grid.scale) / 2 ** (20 if x.grid.dtype == y.grid.dtype == I8 else 14)
    factors = round(x.grid.scale / unit), sign * round(y.grid.scale / unit)
    offset = -(x.grid.zero * factors[0] + y.grid.zero * factors[1]) * unit
    return Fixed(x.value.cast(I32) * factors[0] + y.value.cast(I32) * factors[1], np.array(unit), np.array(offset))


def multiply(x: Stored, y: Stored) -> Fixed:
    return Fixed(x.minus_zero_point() * y.minus_zero_point(), np.array(x.grid.scale * y.grid.scale), np.zeros(()))


def dense(x: Stored, weights: Array, is_left: bool, peak: int, id: str) -> Fixed:
    """Returns the matrix product of `x` and constant float weights, which are the left operand if `is_left`.

    The weights are quantised symmetrically to at most `peak`. Each output channel gets the finest scale at which its
    sums cannot exceed `BOUND`. `id` is the float product's id, which the integer product keeps.
    """
    axis = -1 if is_left else -2
    # `sum_limit` bounds the sum of a channel's integer magnitudes, less 1/2 for each weight's rounding.
    magnitudes, sum_limit = np.abs(weights, dtype=float), BOUND / (x.grid.peak + 1) - weights.shape[axis] / 2
    scales = np.maximum(magnitudes.max(axis, keepdims=True) / peak, magnitudes.sum(axis, keepdims=True) / sum_limit)
    codes, builder = np.rint(weights / np.where(scales > 0, scales, 1)), x.value.builder
    constant = Value(builder, builder.constant(codes.astype(I8 if peak <= np.iinfo(I8).max else I16)))
    scale, total = scales * x.grid.scale, _matmul(constant, x.value, id) if is_left else _matmul(x.value, constant, id)
    return Fixed(total, scale, -x.grid.zero * codes.sum(axis, keepdims=True) * scale)


def product(a: Stored, b: Stored, id: str) -> Fixed:
    """Returns `a @ b` for two quantised tensors.

    The zero points are corrected for with sums of rows and of columns. A partial result may wrap around in int32, but
    the final result does not.
    """
    total = _matmul(a.value, b.value, id)
    if b.grid.zero:
        total -= a.minus_zero_point().reduce("add", [-1]) * b.grid.zero
    if a.grid.zero:
        total -= b.value.cast(I32).reduce("add", [-2]) * a.grid.zero
    return Fixed(total, np.array(a.grid.scale * b.grid.scale), np.zeros(()))


def _matmul(a: Value, b: Value, id: str) -> Value:
    dtype = I8 if a.dtype == b.dtype == I8 else I16
    return a.cast(dtype).then(IntegerMatMul(id), b.cast(dtype))


def normalise(x: Stored, is_centred: bool, epsilon: float) -> Fixed:
    """Returns each row divided by its root mean square. This is RMS norm, or LayerNorm if `is_centred`, with no gain.

    All values are multiplied by the row's length, so that the mean is an exact integer. `scaled` is then the numerator,
    `energy` its mean square, and `floor` is `epsilon` in the units of `energy`.
    """
    count, wide = x.value.shape[-1], x.minus_zero_point().cast(I64)
    energy, scaled = (wide * wide).reduce("add", [-1]) * count, x.minus_zero_point() * count
    if is_centred:
        total = x.minus_zero_point().reduce("add", [-1])
        scaled, wide = scaled - total, total.cast(I64)
        energy -= wide * wide
    floor = round(min(epsilon * (count / x.grid.scale) ** 2, InverseRoot.LARGEST / 2))
    return _over_root(scaled, energy + floor, _NORMAL_BITS)


def softmax(x: Stored, slope: float, mask: Array) -> Fixed:
    """Returns the softmax of `slope * x` along the last axis, over the entries where `mask` is true.

    The exponentials come from a table, indexed by each entry's distance below its row's maximum.
    """
    builder, peak = x.value.builder, x.grid.peak

    def masked(value: Value, otherwise: int) -> Value:
        return value if mask.all() else where(Value(builder, builder.constant(mask)), value, otherwise)

    greatest = masked(x.value.cast(I32), -peak - 1).reduce("maximum", [-1])
    distances = greatest.cast(I64) - x.value.cast(I64)
    table = np.exp(-slope * x.grid.scale * np.arange(2 * peak + 2)) * ((1 << _EXPONENTIAL_BITS) - 1)
    weights = masked(look_up(np.rint(table).astype(I16), distances), 0)
    total = weights.cast(I32).reduce("add", [-1]).cast(I64)
    # Dividing by the root of `total²` divides by `total`.
    return _over_root(weights.cast(I32), total * total, _PROBABILITY_BITS).clamped(0, 1)


def look_up(table: Array, indices: Value) -> Value:
    return Value(indices.builder, indices.builder.constant(table)).then(Take(), indices)


def _over_root(x: Value, square: Value, bits: int) -> Fixed:
    """Returns `x / sqrt(square)`, with this many bits of fraction."""
    # `1 / sqrt(square)` is `multiplier / 2**shift`.
    multiplier, shift = (square.then(InverseRoot(part)) for part in ("multiplier", "shift"))
    quotient = x.then(Requantise(I32, -BOUND, BOUND), multiplier, shift - bits, x.coerce(0))
    return Fixed(quotient, np.array(2.0**-bits), np.zeros(()))
