"""Expands elementwise functions of a complex value, such as `exp` and `sqrt`, into IR ops on its two real parts.

A front end looks a NumPy ufunc up in `FORMULAS` as it builds a graph. The results match NumPy's for finite values.
`a.plus_i(b)` builds a + ib.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from motune.frontends.decompositions import integer_power
from motune.ir.builder import Value, where

#: A constant integer exponent below this in magnitude is expanded into multiplications, as NumPy does.
_MAX_WHOLE_POWER = 100


def angle(z: Value) -> Value:
    return z.imag.apply("arctan2", z.real)


def _exp(z: Value) -> Value:
    length = z.real.apply("exp")
    # A zero imaginary part is passed through, since an infinite `length` times sin(0) would be NaN.
    return (length * z.imag.apply("cos")).plus_i(where(z.imag.apply("equal", 0), z.imag, length * z.imag.apply("sin")))


def _log(z: Value) -> Value:
    return abs(z).apply("log").plus_i(angle(z))


def _sqrt(z: Value) -> Value:
    """Returns the principal square root.

    Of the root's real and imaginary parts, the larger comes from a sum and the smaller from a quotient, so nothing
    cancels. The real part is the larger if Re z >= 0.
    """
    large = (abs(z.real) * 0.5 + abs(z) * 0.5).apply("sqrt")
    small, is_right = where(large > 0, abs(z.imag) / (2 * large), large), z.real >= 0
    return where(is_right, large, small).plus_i(where(is_right, small, large).apply("copysign", z.imag))


def _power(z: Value, w: Value) -> Value:
    """Returns z ** w, by multiplications for a small constant integer w, and otherwise as exp(w log z)."""
    # `w.array` is the exponent's value if that is a constant, and otherwise None.
    known = w.array
    if known is not None and not known.ndim and known == np.round(known.real) and abs(known) < _MAX_WHOLE_POWER:
        return integer_power(z if known.real >= 0 else 1 / z, int(abs(known)))
    # For z = 0 the logarithm fails. 0 ** w is 1 if w = 0, is 0 if Re w > 0, and is otherwise NaN.
    at_zero = where(w.apply("equal", 0), 1, where(w.real > 0, w.coerce(0), math.nan))
    return where(z.apply("equal", 0), at_zero, _exp(w * _log(z)))


def _product_of_parts(first: str, second: str, third: str, fourth: str, sign: int) -> Callable[[Value], Value]:
    """Returns the function that maps x + iy to `first(x) * second(y) + i * sign * third(x) * fourth(y)`."""
    return lambda z: (z.real.apply(first) * z.imag.apply(second)).plus_i(
        z.real.apply(third) * z.imag.apply(fourth) * sign
    )


#: For each ufunc, the function that builds it from complex operands.
FORMULAS: dict[np.ufunc, Callable[..., Value]] = {
    np.absolute: abs,
    np.conjugate: Value.conj,
    np.exp: _exp,
    np.log: _log,
    np.sqrt: _sqrt,
    np.power: _power,
    np.sin: _product_of_parts("sin", "cosh", "cos", "sinh", 1),
    np.cos: _product_of_parts("cos", "cosh", "sin", "sinh", -1),
    np.sinh: _product_of_parts("sinh", "cos", "cosh", "sin", 1),
    np.cosh: _product_of_parts("cosh", "cos", "sinh", "sin", 1),
    np.isinf: lambda z: abs(z.real).apply("equal", math.inf) | abs(z.imag).apply("equal", math.inf),
}
