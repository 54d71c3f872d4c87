"""Arithmetic on integers that stand for real numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from motune.ir.arrays import is_uniform
from motune.ir.graph import Builder, Op
from motune.ir.ops import Cast, Constant, Elementwise, IntegerMatMul, InverseRoot, Reduce, Requantise, Select
from motune.ir.ops.integers import I8, I16, I32, I64, MAX_SHIFT
from motune.ir.types import Array, DType

#: Every `Fixed` stays within this, which leaves as much again for its bias.
BOUND = 1 << 30
#: The bits of fraction in a normalised value, in a probability, and in a table of exponentials.
_NORMAL_BITS, _PROBABILITY_BITS, _EXPONENTIAL_BITS = 16, 24, 15


@dataclass(frozen=True)
class Grid:
    """The integers from `-peak - 1` to `peak`. Only a value out of range reaches those two, the *rails*."""

    scale: float
    zero: int
    peak: int

    @staticmethod
    def over(low: float, high: float, peak: int) -> Grid:
        low, high = min(low, 0), max(high, 0)
        scale = (high - low) / (2 * peak - 2) or 2.0**-100
        return Grid(scale, round(-low / scale) - peak, peak)

    @property
    def dtype(self) -> DType:
        return I8 if self.peak <= np.iinfo(I8).max else I16

    @property
    def values(self) -> Array:
        return (np.arange(-self.peak - 1, self.peak + 1) - self.zero) * self.scale

    def nearest(self, x: Array | float) -> Array:
        """NaN goes to a rail."""
        with np.errstate(all="ignore"):
            codes = np.rint(np.asarray(x, float) / self.scale) + self.zero
        return np.asarray(np.fmin(np.fmax(codes, -self.peak - 1), self.peak), self.dtype)


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies between operators."""

    op: Op
    grid: Grid

    @property
    def fixed(self) -> Fixed:
        return Fixed(self.op, np.array(self.grid.scale), np.array(-self.grid.zero * self.grid.scale))


@dataclass(frozen=True)
class Fixed:
    """`clip(op * scale + offset, low, high)`, of which only `op` has been computed. The rest is a requantiser's job."""

    op: Op
    scale: Array
    offset: Array
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def affine(self, factor: Array, term: Array) -> Fixed:
        return Fixed(self.op, self.scale * factor, self.offset * factor + term)

    def clamped(self, low: float, high: float) -> Fixed:
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))


@dataclass(frozen=True)
class FixedPoint:
    """Adds the integer ops that compute on `Stored` and `Fixed` values."""

    builder: Builder

    def constant(self, value: Array | int, dtype: DType = I32) -> Op:
        array = np.asarray(value).astype(dtype)
        return self.builder.add(Constant(np.asarray(array.flat[0]) if is_uniform(array) else array))

    def cast(self, x: Op, dtype: DType = I32) -> Op:
        return x if x.type.dtype == dtype else self.builder.add(Cast(dtype), x)

    def apply(self, function: str, x: Op, y: Op | Array | int) -> Op:
        return self.builder.add(Elementwise(function), x, y if isinstance(y, Op) else self.constant(y, x.type.dtype))

    def fold(self, function: str, x: Op, axis: int = -1) -> Op:
        return self.builder.add(Reduce(function, (axis % x.type.rank,)), x)

    def less_zero(self, x: Stored) -> Op:
        return self.apply("subtract", self.cast(x.op), x.grid.zero)

    def requantise(self, x: Fixed, grid: Grid) -> Stored:
        """The offset goes in as an int32 bias. What that cannot hold joins the zero point."""
        most, ratio = np.iinfo(I32).max, x.scale / grid.scale
        with np.errstate(all="ignore"):
            bias = np.rint(np.nan_to_num(x.offset / x.scale)).clip(1 - BOUND, BOUND - 1)
        zero = np.rint(x.offset / grid.scale - bias * ratio + grid.zero).clip(-most, most)
        shift = (31 - np.frexp(ratio)[1]).clip(1, MAX_SHIFT)
        multiplier = np.rint(np.ldexp(ratio, shift)).clip(-most, most)
        biased = self.apply("add", self.cast(x.op), bias) if bias.any() else self.cast(x.op)
        operator = Requantise(grid.dtype, int(grid.nearest(x.low)), int(grid.nearest(x.high)))
        return Stored(self.builder.add(operator, biased, *map(self.constant, (multiplier, shift, zero))), grid)

    def add(self, x: Stored, y: Stored, sign: int) -> Fixed:
        """At a common scale, with 20 spare bits below int8's step and 14 below int16's."""
        unit = max(x.grid.scale, y.grid.scale) / 2 ** (20 if x.grid.dtype == y.grid.dtype == I8 else 14)
        factors = round(x.grid.scale / unit), sign * round(y.grid.scale / unit)
        terms = [
            self.apply("multiply", self.cast(each.op), factor) for each, factor in zip((x, y), factors, strict=True)
        ]
        offset = -(x.grid.zero * factors[0] + y.grid.zero * factors[1]) * unit
        return Fixed(self.apply("add", *terms), np.array(unit), np.array(offset))

    def multiply(self, x: Stored, y: Stored) -> Fixed:
        product = self.apply("multiply", self.less_zero(x), self.less_zero(y))
        return Fixed(product, np.array(x.grid.scale * y.grid.scale), np.zeros(()))

    def dense(self, x: Stored, weights: Array, is_left: bool, peak: int, id: str) -> Fixed:
        """Each line of the weights gets the finest symmetric scale at which its sums cannot pass the bound."""
        axis = -1 if is_left else -2
        magnitudes, room = np.abs(weights, dtype=float), BOUND / (x.grid.peak + 1) - weights.shape[axis] / 2
        steps = np.maximum(magnitudes.max(axis, keepdims=True) / peak, magnitudes.sum(axis, keepdims=True) / room)
        codes = np.rint(weights / np.where(steps > 0, steps, 1))
        constant = self.builder.add(Constant(codes.astype(I8 if peak <= np.iinfo(I8).max else I16)))
        scale = steps * x.grid.scale
        product = self._product(*((constant, x.op) if is_left else (x.op, constant)), id)
        return Fixed(product, scale, -x.grid.zero * codes.sum(axis, keepdims=True) * scale)

    def product(self, a: Stored, b: Stored, id: str) -> Fixed:
        """The zero points come out as sums of rows and columns. A part may wrap around, and the whole does not."""
        total = self._product(a.op, b.op, id)
        if b.grid.zero:
            total = self.apply(
                "subtract", total, self.apply("multiply", self.fold("add", self.less_zero(a)), b.grid.zero)
            )
        if a.grid.zero:
            total = self.apply(
                "subtract", total, self.apply("multiply", self.fold("add", self.cast(b.op), -2), a.grid.zero)
            )
        return Fixed(total, np.array(a.grid.scale * b.grid.scale), np.zeros(()))

    def _product(self, a: Op, b: Op, id: str) -> Op:
        dtype = I8 if a.type.dtype == b.type.dtype == I8 else I16
        return self.builder.add(IntegerMatMul(id), self.cast(a, dtype), self.cast(b, dtype))

    def normalise(self, x: Stored, is_centred: bool, epsilon: float) -> Fixed:
        """Everything is times the row's length, so that the mean is exact."""
        count, values = x.op.type.shape[-1], self.less_zero(x)
        wide = self.cast(values, I64)
        energy = self.apply("multiply", self.fold("add", self.apply("multiply", wide, wide)), count)
        scaled = self.apply("multiply", self.less_zero(x), count)
        if is_centred:
            total = self.fold("add", self.less_zero(x))
            scaled, wide = self.apply("subtract", scaled, total), self.cast(total, I64)
            energy = self.apply("subtract", energy, self.apply("multiply", wide, wide))
        floor = round(min(epsilon * (count / x.grid.scale) ** 2, InverseRoot.LARGEST / 2))
        return self._over_root(scaled, self.apply("add", energy, floor), _NORMAL_BITS)

    def exponentials(self, grid: Grid, slope: float) -> Op:
        """The table for a softmax, by an entry's distance below its row's greatest."""
        table = np.exp(-slope * grid.scale * np.arange(2 * grid.peak + 2)) * ((1 << _EXPONENTIAL_BITS) - 1)
        return self.builder.add(Constant(np.rint(table).astype(I16)))

    def masked(self, x: Op, kept: Array, otherwise: int) -> Op:
        if kept.all():
            return x
        return self.builder.add(Select(), self.builder.add(Constant(kept)), x, self.constant(otherwise, x.type.dtype))

    def shares(self, weights: Op) -> Fixed:
        """Each over its row's sum."""
        total = self.cast(self.fold("add", self.cast(weights)), I64)
        return self._over_root(self.cast(weights), self.apply("multiply", total, total), _PROBABILITY_BITS).clamped(
            0, 1
        )

    def _over_root(self, x: Op, square: Op, bits: int) -> Fixed:
        multiplier, shift = (self.builder.add(InverseRoot(part), square) for part in ("multiplier", "shift"))
        operands = x, multiplier, self.apply("subtract", shift, bits), self.constant(0)
        return Fixed(self.builder.add(Requantise(I32, -BOUND, BOUND), *operands), np.array(2.0**-bits), np.zeros(()))
