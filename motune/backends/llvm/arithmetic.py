"""Emits LLVM IR for the graph's elementwise operators, with vectorised versions of the common transcendentals.

`motune.ir.ops.functions` defines each elementwise function as a formula over a few primitives. `Arithmetic` implements
those primitives on `Value`s, which are scalars or vectors in the function being emitted.

LLVM would turn its own `exp` or `log` into one library call per lane. The versions here reduce the argument to a short
interval and evaluate a polynomial there, which keeps them within a few units in the last place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import numpy as np

from motune.backends.llvm.emitter import Emitter, fold, multiply_add
from motune.backends.llvm.values import F32, F64, I32, I64, U32, U64, Operand, Value, integer_like, unify
from motune.ir.ops import Cast, Dequantise, Elementwise, InverseRoot, Pointwise, Quantise, Requantise, Select
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.ops.integers import MAX_SHIFT
from motune.ir.types import BOOL, DType

LN2 = Fraction("0.6931471805599453094172321214581765680755")
HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996876")
#: Above this, `sin` and `cos` call the library: the angle's multiple of π/2 would need more than the 20 bits that
#: `split(HALF_PI, 33, ...)` leaves for it.
LARGEST_ANGLE = 1e6
#: Past this, eˣ − 1 equals eˣ or −1 in float64.
EXPM1_SATURATES = 40
#: Past this, erf is ±1 in float32.
ERF_SATURATES = 4


def round_to_integer(x: Value) -> tuple[Value, Value]:
    """Rounds `x` to the nearest integer, as a float and as an integer. |x| must be under 2²² (2⁵¹ in float64)."""
    shift = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted, integer = x + shift, integer_like(x.dtype)
    return shifted - shift, shifted.view(integer) - shift.view(integer)


class Arithmetic:
    """Emits elementwise operators and maths functions, with NumPy's semantics, into one function."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def apply(self, operator: Pointwise, operands: Sequence[Value]) -> Value:
        """Emits one elementwise operator of the graph, and returns its value."""
        match operator:
            case Elementwise(function):
                result: Value = FUNCTIONS[function].formula(self, *operands)
                return result
            case Cast(dtype):
                return self._convert(operands[0], dtype)
            case Select():
                return self.select(*operands)
            case Quantise(dtype, scale, zero):
                least, most = operator.limits
                return (round_to_integer((operands[0] / scale).max(least).min(most))[1] + zero).cast(dtype)
            case Dequantise(dtype, scale, zero):
                return (operands[0].cast(dtype) - zero) * scale
            case Requantise(dtype, low, high):
                x, multiplier, shift, zero_point = operands
                wide = (each.cast(I64) for each in (x, multiplier, shift.max(1).min(MAX_SHIFT), zero_point))
                return Value.max(operator.compute(*wide), low).min(high).cast(dtype)
            case InverseRoot():
                x = operands[0].max(1).min(operator.LARGEST)
                zeros = self._emitter.call(
                    f"llvm.ctlz.{x.suffix}", I64, x, self._emitter.constant(0, BOOL), lanes=x.lanes
                )
                return Value.cast(operator.compute(x, 64 - zeros), I32)
        raise NotImplementedError(operator)

    def evaluate(self, steps: Iterable[tuple[Pointwise, Sequence[int]]], operands: Sequence[Value]) -> Value:
        """Emits a straight-line formula, and returns its last value.

        Each step is an operator and the numbers of its arguments. The operands are numbered first, and then the steps.
        """
        values = list(operands)
        for operator, arguments in steps:
            values.append(self.apply(operator, [values[number] for number in arguments]))
        return values[-1]

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        return condition.select(then, otherwise)

    def maximum(self, x: Value, y: Value) -> Value:
        return (x != x).select(x, x.max(y))

    def minimum(self, x: Value, y: Value) -> Value:
        return (x != x).select(x, x.min(y))

    def copysign(self, x: Value, y: Value) -> Value:
        return x.intrinsic("copysign", y)

    def sqrt(self, x: Value) -> Value:
        return x.intrinsic("sqrt")

    def rint(self, x: Value) -> Value:
        whole = 2.0 ** np.finfo(x.dtype).nmant
        return (abs(x) < whole).select(self.copysign(abs(x) + whole - whole, x), x)

    def exp(self, x: Value) -> Value:
        limits = np.finfo(x.dtype)
        # Inputs whose result is 0, such as masked attention scores, bypass the computation, because a multiplication
        # that underflows into the subnormals is slow on many CPUs.
        vanishes = x < math.log(limits.smallest_subnormal) - 1
        bounded = vanishes.select(0, x.like(math.log(limits.max) + 1).min(x))
        # 2ⁿ is applied as two factors, so that the result can be subnormal or overflow to infinity.
        exponents, fraction = _exp_parts(bounded, bias=2 * (limits.maxexp - 1))
        first, second = (_power_of_two(each, x.dtype) for each in (exponents >> 1, exponents - (exponents >> 1)))
        return vanishes.select(0, multiply_add(fraction, first, first) * second)

    def expm1(self, x: Value) -> Value:
        moderate = self.copysign(_expm1(x.like(-EXPM1_SATURATES).max(x)), x)
        return (x > EXPM1_SATURATES).select(self.exp(x), moderate)

    def tanh(self, x: Value) -> Value:
        grown = _expm1(x.like(EXPM1_SATURATES).min(2 * abs(x)))
        return self.copysign(grown / (grown + 2), x)

    def log(self, x: Value) -> Value:
        n, m = log_parts(x)
        # log m = 2·atanh s.
        s = (m - 1) / (m + 1)
        series = polynomial(s * s, [2 / k for k in range(3, 11 if x.dtype == F32 else 23, 2)])
        high, low = split(LN2, 12, 53)
        result = multiply_add(n, high, multiply_add(s * s * s, series, n * low) + 2 * s)
        special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
        return ((x > 0) & (x < math.inf)).select(result, special)

    def erf(self, x: Value) -> Value:
        if x.dtype != F32:
            return self.libm("erf", x)
        # erf(x) = 1 − exp(x·p(x)) for a p that is nearly linear, and this way the relative error stays small near 0.
        bounded = x.like(ERF_SATURATES).min(abs(x))
        linear, *rest = _erf_coefficients()
        exponent = multiply_add(bounded * bounded, _split_polynomial(bounded, rest), bounded * linear)
        return self.copysign(_expm1(exponent), x)

    def sin(self, x: Value) -> Value:
        return self._shifted_sine(x, "sin", quarter_turns=0)

    def cos(self, x: Value) -> Value:
        return self._shifted_sine(x, "cos", quarter_turns=1)

    def divmod(self, x: Value, y: Value) -> tuple[Value, Value]:
        """Emits Python's floored quotient and remainder. As in NumPy, an integer divided by zero gives zeros."""
        if x.dtype.kind == "f":
            rest = self.libm("fmod", x, y)
            quotient = (y == 0).select(x / y, self.copysign(self.rint((x - rest) / y), x / y))
            rest = (rest == 0).select(self.copysign(rest, y), rest)
        else:
            # The least integer divided by −1 traps, as division by zero does.
            negates = (y == -1) & (y < 0)
            divisor = ((y == 0) | negates).select(1, y)
            quotient, rest = (y == 0).select(0, negates.select(-x, x // divisor)), x % divisor
        overshot = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
        return overshot.select(quotient - 1, quotient), overshot.select(rest + y, rest)

    def libm(self, name: str, *arguments: Value) -> Value:
        """Calls the C library's function `name` on each lane."""
        vectors = unify(*arguments)
        result = vectors[0]
        symbol = f"{name}f" if result.dtype == F32 else name
        if not result.lanes:
            return self._emitter.call(symbol, result.dtype, *vectors)
        for lane in range(result.lanes):
            scalars = [vector.lane(lane) for vector in vectors]
            result = result.with_lane(lane, self._emitter.call(symbol, result.dtype, *scalars))
        return result

    def libm_or(self, name: str, shortcut: Callable[..., Value], *arguments: Value) -> Value:
        """Like `libm`, but float32 first tries the float64 formula `shortcut`, and calls only where that gives NaN."""
        if arguments[0].dtype != F32:
            return self.libm(name, *arguments)
        estimate = shortcut(self, *(x.cast(F64) for x in arguments)).cast(F32)
        return self._corrected(estimate, estimate != estimate, name, *arguments)

    def _shifted_sine(self, x: Value, name: str, quarter_turns: int) -> Value:
        """Emits sin(x + quarter_turns·π/2). For large angles it calls the C library's function `name`."""
        wide = x.cast(F64)
        turns, quadrant = round_to_integer(wide * float(1 / HALF_PI))
        for part in split(HALF_PI, 33, 33, 53):
            wide = multiply_add(turns, -part, wide)
        estimate = sine(wide.cast(x.dtype), quadrant.cast(integer_like(x.dtype)) + quarter_turns)
        return self._corrected(estimate, abs(x) > LARGEST_ANGLE, name, x)

    def _corrected(self, estimate: Value, is_wrong: Value, name: str, *arguments: Value) -> Value:
        """Returns `estimate`, with the result of the C library's function `name` in the lanes where `is_wrong`.

        The library calls are behind a branch, so a vector with no such lane does not pay for them.
        """
        result = self._emitter.variable(estimate)
        with self._emitter.when(fold(is_wrong.splat(1), Value.__or__)):
            result.value = is_wrong.select(self.libm(name, *arguments), estimate)
        return result.value

    def _convert(self, x: Value, dtype: DType) -> Value:
        """Emits NumPy's `astype`. A float out of an integer's range, which C leaves undefined, converts as on x86."""
        if x.dtype.kind != "f" or dtype.kind not in "iu":
            return x.cast(dtype)
        via = I64 if dtype in (U32, I64, U64) else I32
        least = int(np.iinfo(via).min)
        result = (abs(x) < -least).select(x.cast(via), least).cast(dtype)
        return ((x >= 2**63) & (x < 2**64)).select(x.cast(U64), result) if dtype == U64 else result


def sine(r: Value, quadrant: Value) -> Value:
    """sin(r + quadrant·π/2) for |r| ≤ π/4."""
    terms = range(6 if r.dtype == F32 else 10)
    odd = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    even = polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in terms])
    magnitude = (quadrant & 1 == 0).select(odd, even)
    return (quadrant & 2 == 0).select(magnitude, -magnitude)


def log_parts(x: Value) -> tuple[Value, Value]:
    """Returns n and m such that x = 2ⁿ·m and √½ ≤ m < √2, for a positive finite x."""
    limits, integer = np.finfo(x.dtype), integer_like(x.dtype)
    subnormal = x < float(limits.smallest_normal)
    bits = subnormal.select(x * 2.0**limits.nmant, x).view(integer)
    exponent = (bits - x.like(0.5**0.5).view(integer)) >> limits.nmant
    m = (bits - (exponent << limits.nmant)).view(x.dtype)
    return subnormal.select(exponent - limits.nmant, exponent).cast(I32).cast(x.dtype), m


def _exp_parts(x: Value, bias: int) -> tuple[Value, Value]:
    """Returns n + `bias` and f such that eˣ = 2ⁿ·(1 + f). `_power_of_two` drops the integer's stray high bits."""
    # Adding this number rounds to an integer, which then lies in the low bits of the sum.
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias
    shifted = multiply_add(x, float(1 / LN2), x.like(shift))
    for part in split(LN2, 12 if x.dtype == F32 else 40, 53):
        x = multiply_add(shifted - shift, -part, x)
    series = _split_polynomial(x, _exp_coefficients(4 if x.dtype == F32 else 10))
    return shifted.view(U32 if x.dtype == F32 else U64), multiply_add(x * x, series, x)


@functools.cache
def _exp_coefficients(degree: int) -> list[float]:
    """Returns a polynomial for (eˣ − 1 − x) / x² on |x| ≤ log(2) / 2.

    Cutting the Taylor series short in Chebyshev's basis spreads the error over the interval, and saves terms.
    """
    taylor, end = np.polynomial.Polynomial([1 / math.factorial(k) for k in range(2, 20)]), float(LN2 / 2)
    chebyshev = taylor.convert([-end, end], np.polynomial.Chebyshev).cutdeg(degree)
    return [*map(float, chebyshev.convert(kind=np.polynomial.Polynomial).coef)]


def _expm1(x: Value) -> Value:
    """eˣ − 1 for |x| ≤ EXPM1_SATURATES."""
    exponent, fraction = _exp_parts(x, bias=np.finfo(x.dtype).maxexp - 1)
    scale = _power_of_two(exponent, x.dtype)
    return multiply_add(scale, fraction, scale - 1)


@functools.cache
def _erf_coefficients() -> list[float]:
    """Returns a polynomial fit of log(1 − erf(x)) / x, weighted by how much an error in it changes erf."""
    x = np.linspace(0, ERF_SATURATES, 401)[1:]
    rest = np.array([*map(math.erfc, x)])
    fit = np.polynomial.polynomial.polyfit(x, np.log(rest) / x, 7, w=x * rest / (1 - rest))
    return [float(np.float32(coefficient)) for coefficient in fit]


def _power_of_two(biased_exponent: Value, dtype: DType) -> Value:
    return (biased_exponent << np.finfo(dtype).nmant).view(dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. `coefficients` starts with the constant term."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _split_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial's even and odd terms side by side, which halves the chain of dependent operations."""
    even, odd = (polynomial(x * x, coefficients[first::2]) for first in (0, 1))
    return multiply_add(odd, x, even)


def split(number: Fraction, *bits: int) -> list[float]:
    """Splits a constant into floats with the given numbers of significant bits, for Cody-Waite argument reduction.

    The parts sum to `number`, and a short part's product with a small integer is exact.
    """
    parts = []
    for width in bits:
        mantissa, exponent = math.frexp(number)
        parts.append(math.ldexp(round(mantissa * 2**width), exponent - width))
        number -= Fraction(parts[-1])
    return parts
