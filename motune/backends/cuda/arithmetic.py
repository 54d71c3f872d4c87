"""Emits GPU code for the maths functions that the CPU back end leaves to the C library.

A GPU kernel has no C library to call, so this file implements `pow`, float64 `erf`, and `sin` and `cos` of large angles
as inline formulas. Any other function that needs the library raises `TargetError`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial.polynomial import polyfit, polyval

from motune.backends.llvm.arithmetic import LN2, Arithmetic, log_parts, polynomial, sine, split
from motune.backends.llvm.values import F32, F64, I32, I64, U64, Value, llvm_type
from motune.errors import TargetError

#: float64 erf sums its Taylor series below `_ERF_SERIES_END`, and equals 1 from `_ERF_SATURATES` on.
_ERF_SERIES_END, _ERF_SATURATES = 1, 6
#: Whole exponents of up to this many bits are tried by repeated squaring. With a longer exponent, no power of a
#: positive base other than 1 is exact in float64.
_EXPONENT_BITS = 11
#: How many 64-bit words of 1/2π are needed to reduce the largest float64 angle.
_TURN_WORDS = 20


class DeviceArithmetic(Arithmetic):
    """The shared emitter of elementwise operators, with inline formulas in place of its calls of the C library."""

    def libm(self, name: str, *arguments: Value) -> Value:
        """Emits the C library's function `name` inline, or raises `TargetError` if there is no formula for it."""
        match name, arguments:
            case (("sin" | "cos"), (x,)):
                return self._by_lane(x, functools.partial(self._large_angle_sine, is_cosine=name == "cos"))
            case "erf", (x,):
                return self._erf(x)
            case "pow", (x, y):
                return self._power(x, y)
        raise TargetError(f"{name} on {arguments[0].dtype} needs the C library")

    def libm_or(self, name: str, shortcut: Callable[..., Value], *arguments: Value) -> Value:
        """Emits the function `name`, as the float64 formula `shortcut` for one float32 argument, or else by `libm`.

        The base class calls the C library wherever a shortcut gives NaN. A one-argument shortcut needs no such
        fallback, since it gives NaN only where NaN is the right result.
        """
        if len(arguments) == 1 and arguments[0].dtype == F32:
            return shortcut(self, arguments[0].cast(F64)).cast(F32)
        return self.libm(name, *arguments)

    def _erf(self, x: Value) -> Value:
        """Emits float64 erf: a Taylor series near 0, and a polynomial fit of erfc(x)·exp(x²) further out."""
        terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(19)]
        bounded = x.like(_ERF_SATURATES).min(abs(x))
        tail = self.exp(-bounded * bounded) * polynomial(_tail_variable(bounded), _tail_coefficients())
        return (bounded < _ERF_SERIES_END).select(x * polynomial(x * x, terms), self.copysign(1 - tail, x))

    def _power(self, x: Value, y: Value) -> Value:
        """Emits `pow(x, y)`, with the C library's special cases."""
        base, is_whole = abs(x), self.rint(y) == y
        magnitude = self.exp(y.cast(F64) * self.log(base.cast(F64))).cast(x.dtype)
        if x.dtype == F64:
            # float64 needs more accuracy than exp(y·log x) has. An exact power, where there is one (it is not NaN),
            # takes precedence.
            is_ordinary = (magnitude > 0) & (magnitude < math.inf)
            magnitude = is_ordinary.select(self._accurate_power(base, y), magnitude)
            exact = self._exact_power(base, y)
            magnitude = (is_whole & (abs(y) < 2**_EXPONENT_BITS) & (exact == exact)).select(exact, magnitude)
        # The special cases follow. x⁰, 1ʸ and (−1)ʸ have magnitude 1, an odd y keeps the sign of x, and a finite
        # negative x with a fractional y gives NaN.
        magnitude = ((y == 0) | (x == 1) | ((x == -1) & (y == y))).select(1, magnitude)
        signed = (is_whole & (self.rint(y / 2) != y / 2)).select(self.copysign(magnitude, x), magnitude)
        return ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, signed)

    def _accurate_power(self, x: Value, y: Value) -> Value:
        """Emits exp(y·log x) with y·log x kept as a sum of two floats. A single float would lose ten bits."""
        # With x = 2ⁿ·m and s = (m − 1)/(m + 1), log x = n·ln 2 + 2s + 2s³/3 + …. Each name with `low` holds the
        # low-order part of the matching value.
        (n, m), (high, low) = log_parts(x), split(LN2, 42, 53)
        s = (m - 1) / (m + 1)
        s_low = (_fma(-s, m + 1, m - 1) - s * (m - (m + 1 - 1))) / (m + 1)
        series = s * s * s * polynomial(s * s, [2 / k for k in range(3, 29, 2)])
        head, rest = _two_sum(n * high, 2 * s)
        log, log_low = _two_sum(head, rest + n * low + 2 * s_low * (1 + s * s) + series)
        result = self.exp(exponent := y * log)
        return (result < math.inf).select(_fma(result, _fma(y, log, -exponent) + y * log_low, result), result)

    def _exact_power(self, x: Value, y: Value) -> Value:
        """Emits x to the whole power y by repeated squaring, and gives NaN if any multiplication is inexact.

        A program may rely on `10.0 ** 3` being a whole number.
        """

        def times(a: Value, b: Value) -> Value:
            return (_fma(a, b, -(a * b)) == 0).select(a * b, math.nan)

        e, count = self._emitter, abs(y).min(2**_EXPONENT_BITS).cast(I32)
        result, square = e.variable(x.like(1)), e.variable(x)
        with e.range(0, _EXPONENT_BITS) as bit:
            result.value = (count >> bit.cast(I32) & 1 != 0).select(times(result.value, square.value), result.value)
            square.value = times(square.value, square.value)
        return (y < 0).select(1 / result.value, result.value)

    def _large_angle_sine(self, x: Value, is_cosine: bool) -> Value:
        """Emits the sine or cosine of a large scalar, by Payne and Hanek's argument reduction.

        With |x| = m·2ⁿ, the first n bits of 1/2π only add whole revolutions to the angle. So m times the next 256 bits
        gives the fraction of a revolution that is left.
        """
        builder, wide = self._emitter.builder, ir.IntType(256)
        bits = abs(x.cast(F64)).view(U64)
        # `skipped` is the number of the table's bits to pass over: n, which is the biased exponent less 1075, plus 64
        # for the word of zeros that the table starts with.
        skipped = (bits >> 52).max(1075 - 64) - (1075 - 64)
        table = Value(builder, llvm_type(U64, _TURN_WORDS)(_turn_words()), U64, _TURN_WORDS)
        turn = wide(0)
        for number in range(4):
            turn = builder.or_(builder.shl(turn, wide(64)), builder.zext(table.lane(skipped // 64 + number).llvm, wide))
        # The factors are m, and a shift that drops the skipped bits of the first word. Whole revolutions overflow out
        # of the 256-bit product.
        for factor in (bits & 2**52 - 1 | 2**52, bits.like(1) << skipped % 64):
            turn = builder.mul(turn, builder.zext(factor.llvm, wide))

        def word(lowest_bit: int) -> Value:
            return Value(builder, builder.trunc(builder.lshr(turn, wide(lowest_bit)), llvm_type(I64)), I64)

        # The fraction is split into a quadrant and two 64-bit words. Each part is rounded to nearest, so the part after
        # it is a signed remainder.
        quadrant, high, low = (word(253) + 1) >> 1, word(190), word(126)
        rest = (high + (low < 0).cast(I64)).cast(F64) + low.cast(F64) * 2.0**-64
        result = sine(rest * (2.0**-65 * math.pi), quadrant + is_cosine).cast(x.dtype)
        return (abs(x) < math.inf).select(result if is_cosine else (x < 0).select(-result, result), math.nan)

    def _by_lane(self, x: Value, function: Callable[[Value], Value]) -> Value:
        """Applies a scalar function to each lane in a run-time loop, so that its long code is emitted only once."""
        e = self._emitter
        result = e.variable(x)
        with e.range(0, x.lanes) as lane:
            result.value = (e.iota(x.lanes) == lane).select(function(x.lane(lane)), result.value)
        return result.value


def _fma(x: Value, y: Value, addend: Value) -> Value:
    return x.intrinsic("fma", y, addend)


def _two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """Returns the rounded sum, and its rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _tail_variable(x: Any) -> Any:
    """Maps x from [1, 6] onto [−1, 1], by a variable in which erfc(x)·exp(x²) is nearly a straight line."""
    return (11 * x - 26) / (5 * x + 10)


@functools.cache
def _tail_coefficients() -> list[float]:
    """Returns a polynomial fit of erfc(x)·exp(x²) in `_tail_variable(x)`.

    A second fit, of the first fit's residual, removes the least-squares solver's own rounding errors.
    """
    x = np.linspace(_ERF_SERIES_END, _ERF_SATURATES, 2561)
    t, scaled = _tail_variable(x), np.array([*map(math.erfc, x)]) * np.exp(x * x)
    rough = polyfit(t, scaled, 16)
    return [*map(float, rough + polyfit(t, scaled - polyval(t, rough), 16))]


@functools.cache
def _turn_words() -> list[int]:
    """Returns 1/2π in fixed point as 64-bit words, from Machin's formula. The first word is the integer part, 0."""
    bits = 64 * (_TURN_WORDS - 1)
    one = 1 << bits + 64

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    fraction = (one << bits) // (32 * arccot(5) - 8 * arccot(239))
    return [fraction >> 64 * n & 2**64 - 1 for n in reversed(range(_TURN_WORDS))]
