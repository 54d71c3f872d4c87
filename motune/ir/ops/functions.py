"""The table of elementwise functions. Each is defined once: the dtypes it takes, its NumPy ufunc and its formula.

The interpreter calls the ufunc, and the back ends call the *formula* to generate code. A formula takes the code
generator's `Arithmetic`, named `m`, and then the operands: values in the generated code that overload Python's
operators.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from motune.ir.ops.erf import erf
from motune.ir.types import BOOL, Array

#: A scalar or a vector in the code that is being generated.
Value = Any


class Arithmetic(Protocol):
    """The primitives that a code generator provides to formulas, beyond Python's operators on its values."""

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value: ...
    def maximum(self, x: Value, y: Value) -> Value: ...
    def minimum(self, x: Value, y: Value) -> Value: ...
    def copysign(self, x: Value, y: Value) -> Value: ...
    def sqrt(self, x: Value) -> Value: ...
    def rint(self, x: Value) -> Value: ...
    def exp(self, x: Value) -> Value: ...
    def expm1(self, x: Value) -> Value: ...
    def log(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def sin(self, x: Value) -> Value: ...
    def cos(self, x: Value) -> Value: ...
    def erf(self, x: Value) -> Value: ...
    def divmod(self, x: Value, y: Value) -> tuple[Value, Value]: ...
    def libm(self, name: str, *arguments: Value) -> Value:
        """Call the C library's function on each vector lane. This is right in every corner case, but slow."""

    def libm_or(self, name: str, shortcut: Callable[..., Value], *arguments: Value) -> Value:
        """As `libm`, but with a fast path for float32: the formula `shortcut`, evaluated in float64.

        Where `shortcut` gives NaN, the C library's function is called after all.
        """


@dataclass(frozen=True)
class Function:
    """An elementwise function, named as in NumPy or SciPy. Its operands share a dtype, whose kind is in `kinds`."""

    ufunc: np.ufunc
    kinds: str
    formula: Callable[..., Value] = field(repr=False)
    #: Whether the result is bool, instead of the operands' dtype.
    is_predicate: bool = False
    #: A faster implementation for the interpreter, where `ufunc` would call Python for each element.
    on_arrays: Callable[[Array], Array] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        # `np.frompyfunc` adds this suffix to the name of `erf`.
        return self.ufunc.__name__.removesuffix(" (vectorized)")

    def evaluate(self, *operands: Array) -> Array:
        if self.on_arrays:
            return self.on_arrays(*map(np.asarray, operands))
        return np.asarray(self.ufunc(*operands), BOOL if self.is_predicate else operands[0].dtype)


def _floor(m: Arithmetic, x: Value) -> Value:
    nearest = m.rint(x)
    return m.select(nearest > x, nearest - 1, nearest)


def _log1p(m: Arithmetic, x: Value) -> Value:
    # The quotient undoes the rounding of 1 + x.
    u = 1 + x
    return m.select((u == 1) | (u == np.inf), x, m.log(u) * (x / (u - 1)))


def _logaddexp(m: Arithmetic, x: Value, y: Value) -> Value:
    # The `select` keeps two equal infinities from giving `inf - inf`, which is NaN.
    return m.maximum(x, y) + _log1p(m, m.exp(m.select(x == y, 0, -abs(x - y))))


def _power(m: Arithmetic, x: Value, y: Value) -> Value:
    """The shortcut for `pow`: exp(y·log x). It gives NaN for a negative x, so that the C library takes over."""
    # log(−0) is not NaN, but odd powers of −0 keep its sign, so that case is sent to the library too.
    return m.select(1 / x == -np.inf, np.nan, m.exp(y * m.log(x)))


def _from_libm(ufunc: np.ufunc, name: str, shortcut: Callable[..., Value] | None = None) -> Function:
    """Defines a float function that calls `name` in the C library, after trying `shortcut` for float32 if given."""
    if shortcut:
        return Function(ufunc, FLOAT, lambda m, *operands: m.libm_or(name, shortcut, *operands))
    return Function(ufunc, FLOAT, lambda m, *operands: m.libm(name, *operands))


#: Sets of NumPy's `dtype.kind` letters, for `Function.kinds`.
FLOAT, NUMBER, BITS, ANY = "f", "iuf", "biu", "biuf"
#: Formulas never see complex values, since the `split-complex` pass runs before code generation.
COMPLEX = "c"
#: The functions that never round a float, and so raise no floating-point error either.
EXACT_FUNCTIONS = {"maximum", "minimum", "negative", "absolute", "sign", "copysign", "rint", "floor", "ceil", "trunc"}

FUNCTIONS = {
    function.name: function
    for function in (
        Function(np.add, NUMBER + COMPLEX, lambda m, x, y: x + y),
        Function(np.subtract, NUMBER + COMPLEX, lambda m, x, y: x - y),
        Function(np.multiply, NUMBER + COMPLEX, lambda m, x, y: x * y),
        Function(np.divide, FLOAT + COMPLEX, lambda m, x, y: x / y),
        Function(np.floor_divide, NUMBER, lambda m, x, y: m.divmod(x, y)[0]),
        Function(np.remainder, NUMBER, lambda m, x, y: m.divmod(x, y)[1]),
        Function(np.negative, NUMBER + COMPLEX, lambda m, x: -x),
        Function(np.absolute, NUMBER, lambda m, x: abs(x)),
        Function(np.sign, NUMBER, lambda m, x: m.select(x > 0, 1, m.select(x < 0, -1, abs(x)))),
        Function(np.copysign, FLOAT, lambda m, x, y: m.copysign(x, y)),
        Function(np.maximum, ANY, lambda m, x, y: m.maximum(x, y)),
        Function(np.minimum, ANY, lambda m, x, y: m.minimum(x, y)),
        Function(np.rint, FLOAT, lambda m, x: m.rint(x)),
        Function(np.floor, FLOAT, _floor),
        Function(np.ceil, FLOAT, lambda m, x: -_floor(m, -x)),
        Function(np.trunc, FLOAT, lambda m, x: m.copysign(_floor(m, abs(x)), x)),
        Function(np.sqrt, FLOAT, lambda m, x: m.sqrt(x)),
        Function(np.exp, FLOAT, lambda m, x: m.exp(x)),
        Function(np.expm1, FLOAT, lambda m, x: m.expm1(x)),
        Function(np.log, FLOAT, lambda m, x: m.log(x)),
        Function(np.log1p, FLOAT, _log1p),
        Function(np.logaddexp, FLOAT, _logaddexp),
        Function(np.tanh, FLOAT, lambda m, x: m.tanh(x)),
        Function(np.sin, FLOAT, lambda m, x: m.sin(x)),
        Function(np.cos, FLOAT, lambda m, x: m.cos(x)),
        Function(np.frompyfunc(math.erf, 1, 1), FLOAT, lambda m, x: m.erf(x), on_arrays=erf),
        _from_libm(np.power, "pow", _power),
        _from_libm(np.exp2, "exp2", lambda m, x: m.exp(x * math.log(2))),
        _from_libm(np.log2, "log2", lambda m, x: m.log(x) * math.log2(math.e)),
        _from_libm(np.log10, "log10", lambda m, x: m.log(x) * math.log10(math.e)),
        _from_libm(np.cbrt, "cbrt"),
        _from_libm(np.hypot, "hypot", lambda m, x, y: m.sqrt(x * x + y * y)),
        _from_libm(np.tan, "tan", lambda m, x: m.sin(x) / m.cos(x)),
        _from_libm(np.sinh, "sinh", lambda m, x: (m.expm1(x) - m.expm1(-x)) / 2),
        _from_libm(np.cosh, "cosh", lambda m, x: (m.exp(x) + m.exp(-x)) / 2),
        _from_libm(np.arcsin, "asin"),
        _from_libm(np.arccos, "acos"),
        _from_libm(np.arctan, "atan"),
        _from_libm(np.arctan2, "atan2"),
        _from_libm(np.arcsinh, "asinh"),
        _from_libm(np.arccosh, "acosh"),
        _from_libm(np.arctanh, "atanh"),
        Function(np.equal, ANY + COMPLEX, lambda m, x, y: x == y, is_predicate=True),
        Function(np.not_equal, ANY + COMPLEX, lambda m, x, y: x != y, is_predicate=True),
        Function(np.less, ANY, lambda m, x, y: x < y, is_predicate=True),
        Function(np.less_equal, ANY, lambda m, x, y: x <= y, is_predicate=True),
        Function(np.greater, ANY, lambda m, x, y: x > y, is_predicate=True),
        Function(np.greater_equal, ANY, lambda m, x, y: x >= y, is_predicate=True),
        Function(np.bitwise_and, BITS, lambda m, x, y: x & y),
        Function(np.bitwise_or, BITS, lambda m, x, y: x | y),
        Function(np.bitwise_xor, BITS, lambda m, x, y: x ^ y),
        Function(np.invert, BITS, lambda m, x: ~x),
    )
}
