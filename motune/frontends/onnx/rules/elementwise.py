"""Imports ONNX's elementwise operators as IR ops: arithmetic, comparisons, logic and casts.

Each function under `@rule` handles the operators named there. It gets the graph builder `e`, whose `node` is the node
being imported, and then that node's inputs and attributes. An input is a `Value` of the graph: arithmetic on it records
IR ops, and so does `x.apply(name, ...)`, for the elementwise function of that name. `x.array` is its contents if it is
constant, and otherwise None.
"""

from __future__ import annotations

import functools
import math

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.model import ELEMENT_TYPES
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, where
from motune.ir.sizes import surely
from motune.ir.types import BOOL, DTYPES

#: The operators that are exactly one elementwise function of the IR, with that function's name.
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
#: The operators that take any number of inputs, with the binary function that combines them.
_FOLDS = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


@rule(*_FUNCTIONS)
def function(e: Importer, *operands: Value) -> Value:
    """Imports an operator of `_FUNCTIONS` as one elementwise op."""
    return operands[0].apply(_FUNCTIONS[e.node.operator], *operands[1:])


@rule(*_FOLDS)
def fold(e: Importer, *operands: Value) -> Value:
    """Imports an operator of `_FOLDS`, by combining its inputs from left to right."""
    return functools.reduce(lambda x, y: x.apply(_FOLDS[e.node.operator], y), operands)


@rule("Mean")
def mean(e: Importer, *operands: Value) -> Value:
    return sum(operands[1:], operands[0]) / len(operands)


@rule("Reciprocal")
def reciprocal(e: Importer, x: Value) -> Value:
    return 1 / x


@rule("Div")
def divide(e: Importer, x: Value, y: Value) -> Value:
    """Imports `Div`. ONNX rounds a quotient of integers towards zero, so the IR's floor division needs a correction."""
    if x.dtype.kind == "f":
        return x / y
    # No correction is needed if x >= 0 and y >= 1 are known at import, as in arithmetic on shapes. `e.entries` gives an
    # operand's constant or symbolic contents, and `surely(n, least)` proves n >= least, which is 0 for x and 1 for y.
    known = [e.entries(x.op), e.entries(y.op)]
    if all(array is not None and all(surely(n, least) for n in array.flat) for least, array in enumerate(known)):
        return x.apply("floor_divide", y)
    # The floor is 1 too low if the quotient is negative and has a remainder.
    is_inexact = x.apply("remainder", y).apply("not_equal", 0)
    return x.apply("floor_divide", y) + (is_inexact & (x < 0).apply("not_equal", y < 0)).cast(x.dtype)


@rule("Mod")
def modulo(e: Importer, x: Value, y: Value, *, fmod: int = 0) -> Value:
    """Imports `Mod`. The result has the sign of the divisor, or with `fmod` that of the dividend."""
    if not fmod:
        return x.apply("remainder", y)
    if x.dtype.kind == "f":
        return abs(x).apply("remainder", abs(y)).apply("copysign", x)
    return x - divide(e, x, y) * y


@rule("Pow")
def power(e: Importer, x: Value, exponent: Value) -> Value:
    """Imports `Pow`. A constant exponent of 1, 2 or 3 becomes multiplications.

    Any other power is computed in float64, unless both operands have the same float type.
    """
    if exponent.array is not None and exponent.size == 1 and (count := exponent.array.item()) in (1, 2, 3):
        # The reshape adds the leading axes that broadcasting with the exponent would add.
        return decompositions.integer_power(x, int(count)).reshape((1,) * (exponent.rank - x.rank) + x.shape)
    dtype = x.dtype if x.dtype == exponent.dtype and x.dtype.kind == "f" else DTYPES["f64"]
    return x.cast(dtype).apply("power", exponent.cast(dtype)).cast(x.dtype)


@rule("Clip")
def clip(e: Importer, x: Value, low: Value | float | None = None, high: Value | float | None = None) -> Value:
    return decompositions.clip(x, low, high)


@rule("Where")
def select(e: Importer, condition: Value, x: Value, y: Value) -> Value:
    return where(condition, x, y)


@rule("IsNaN")
def is_nan(e: Importer, x: Value) -> Value:
    return x.is_nan


@rule("IsInf")
def is_infinite(e: Importer, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    is_wanted = where(x < 0, e.literal(detect_negative, BOOL), detect_positive)
    return abs(x).apply("equal", math.inf) & is_wanted


@rule("Cast")
def cast(e: Importer, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """Imports `Cast`. `saturate` and `round_mode` are ignored, since they concern only the unsupported 8-bit floats."""
    return x.cast(ELEMENT_TYPES[to])


@rule("CastLike")
def cast_like(e: Importer, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.cast(like.dtype)
