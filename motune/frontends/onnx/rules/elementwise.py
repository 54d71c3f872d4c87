"""Arithmetic, comparisons, logic and conversions."""

from __future__ import annotations

import functools
import math

from motune.frontends.onnx.model import ELEMENT_TYPES
from motune.frontends.onnx.rules.table import rule
from motune.frontends.onnx.values import Emitter, Value
from motune.ir.types import BOOL, DTYPES

_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Sign", "Floor", "Ceil", "Sqrt", "Erf", "Equal", "Less", "Greater")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"{kind}{name}": f"bitwise_{name.lower()}" for kind in ("", "Bitwise") for name in ("And", "Or", "Xor")},
    **dict.fromkeys(("Not", "BitwiseNot"), "invert"),
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "Abs": "absolute",
    "Round": "rint",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
}
_FOLDS = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


@rule(*_FUNCTIONS)
def function(e: Emitter, *operands: Value) -> Value:
    return e.apply(_FUNCTIONS[e.node.operator], *operands)


@rule(*_FOLDS)
def fold(e: Emitter, *operands: Value) -> Value:
    return functools.reduce(functools.partial(e.apply, _FOLDS[e.node.operator]), operands)


@rule("Mean")
def mean(e: Emitter, *operands: Value) -> Value:
    return sum(operands[1:], operands[0]) / len(operands)


@rule("Reciprocal")
def reciprocal(e: Emitter, x: Value) -> Value:
    return 1 / x


@rule("Div")
def divide(e: Emitter, x: Value, y: Value) -> Value:
    """A quotient of integers rounds towards zero."""
    if x.dtype.kind == "f":
        return x / y
    is_inexact = e.apply("not_equal", e.apply("remainder", x, y), 0)
    return e.apply("floor_divide", x, y) + (is_inexact & e.apply("not_equal", x < 0, y < 0)).cast(x.dtype)


@rule("Mod")
def modulo(e: Emitter, x: Value, y: Value, *, fmod: int = 0) -> Value:
    if not fmod:
        return e.apply("remainder", x, y)
    if x.dtype.kind == "f":
        return e.apply("copysign", e.apply("remainder", abs(x), abs(y)), x)
    return x - divide(e, x, y) * y


@rule("Pow")
def power(e: Emitter, x: Value, exponent: Value) -> Value:
    if exponent.array is not None and exponent.size == 1 and (count := exponent.array.item()) in (1, 2, 3):
        product = math.prod([x] * (int(count) - 1), start=x)
        return product.reshape((1,) * (exponent.rank - x.rank) + x.shape)
    dtype = x.dtype if x.dtype == exponent.dtype and x.dtype.kind == "f" else DTYPES["f64"]
    return e.apply("power", x.cast(dtype), exponent.cast(dtype)).cast(x.dtype)


@rule("Clip")
def clip(e: Emitter, x: Value, low: Value | float | None = None, high: Value | float | None = None) -> Value:
    x = x if low is None else e.apply("maximum", x, low)
    return x if high is None else e.apply("minimum", x, high)


@rule("Where")
def where(e: Emitter, condition: Value, x: Value, y: Value) -> Value:
    return e.where(condition, x, y)


@rule("IsNaN")
def is_nan(e: Emitter, x: Value) -> Value:
    return e.apply("not_equal", x, x)


@rule("IsInf")
def is_infinite(e: Emitter, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    is_wanted = e.where(x < 0, e.literal(detect_negative, BOOL), detect_positive)
    return e.apply("equal", abs(x), math.inf) & is_wanted


@rule("Cast")
def cast(e: Emitter, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats."""
    return x.cast(ELEMENT_TYPES[to])


@rule("CastLike")
def cast_like(e: Emitter, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.cast(like.dtype)
