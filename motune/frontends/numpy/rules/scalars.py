"""Tracing rules for conversions to scalars, such as `float(x)`, `x.item()` and `np.float32(x)`, and for `math`.

The result stays a value of the graph. One that stands for a Python number is a `Tensor` of `Form.NUMBER`, which takes
the dtype of any array that it is later combined with. `r` is the `Recorder`, which builds the graph.
`r.forbid(kind, message, *conditions)` adds a run-time check that raises an error if all the conditions hold: a
`ValueError` for the kind "value", and an `OverflowError` for "overflow".
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.creation import asarray
from motune.frontends.numpy.rules.elementwise import compute
from motune.frontends.numpy.rules.numbers import arithmetic
from motune.frontends.numpy.rules.operands import as_tensor, read_as
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.types import BOOL, DTYPES, INDEX, DType

_FLOAT = DTYPES["f64"]
#: Maps each supported function of `math` to the name of the IR's elementwise function.
_MATH = {
    **{name: name for name in ("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "copysign", "hypot")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "fabs": "absolute",
    "pow": "power",
}
#: The functions, by their IR names, for which an infinite result is an `OverflowError`.
_CAN_OVERFLOW = ("exp", "exp2", "expm1", "sinh", "cosh", "power")


def _only_element(a: Tensor, dtype: DType) -> Value:
    """Returns the element of a one-element array, as a scalar of `dtype`."""
    if a.type.size != 1:
        raise ValueError(f"an array of shape {a.shape} is not one number")
    return read_as(a.recorder, a, dtype).reshape(())


def _number(value: Value) -> Tensor:
    return Tensor.fresh(value, form=Form.NUMBER)


@rule(float)
def float_(a: Tensor) -> Tensor:
    return _number(_only_element(a, _FLOAT))


@rule(complex, takes_recorder=True)
def complex_(r: Recorder, real: Any = 0, imag: Any = 0) -> Tensor:
    """Traces `complex(real, imag)`, which is `real + 1j * imag`, where either argument may itself be complex."""
    x, y = (_only_element(as_tensor(r, each), DTYPES["c128"]) for each in (real, imag))
    return _number((x.real - y.imag).plus_i(x.imag + y.real))


@rule(int)
def int_(a: Tensor) -> Tensor:
    if not np.can_cast(a.dtype, INDEX):
        raise Untraceable(f"a Python int made from {a.dtype} can have any size; use .astype(np.int64)")
    return _number(_only_element(a, INDEX))


@rule(np.ndarray.item)
def item(a: Tensor) -> Tensor:
    if a.dtype == BOOL:
        return _number(_only_element(a, BOOL))
    return complex_(a.recorder, a) if a.dtype.kind == "c" else float_(a) if a.dtype.kind == "f" else int_(a)


def _convert(dtype: DType, a: Tensor) -> Tensor:
    """Traces a call of a NumPy scalar type, such as `np.float32(a)`. An array of rank 1 or more stays an array."""
    converted = asarray(a, dtype)
    return converted if converted.rank else converted.element()


for _dtype in DTYPES.values():
    rule(_dtype.type)(functools.partial(_convert, _dtype))


def _math(function: str, r: Recorder, *arguments: Any) -> Tensor:
    """Traces a function of `math` in float64, with run-time checks that raise its domain and range errors."""
    operands = [_only_element(as_tensor(r, x), _FLOAT) for x in arguments]
    # `math.log(x, base)` is `log(x) / log(base)`.
    if function == "log" and len(operands) == 2:
        return arithmetic(r, np.divide, *(_math("log", r, x) for x in arguments))
    result = operands[0].apply(function, *operands[1:])

    # `math` raises an error where NumPy would return a NaN for non-NaN operands, or an infinity for finite operands.
    # `x == x` says that `x` is not a NaN.
    r.forbid("value", "math domain error", result.is_nan, *(x.apply("equal", x) for x in operands))
    turns_infinite = ~result.is_finite, *(x.is_finite for x in operands)
    # An infinity from a pole, as in `pow(0, -1)` or `log(0)`, is a domain error. `hypot` may return an infinity.
    if function == "power":
        r.forbid("value", "math domain error", *turns_infinite, operands[0].apply("equal", 0))
    if function in _CAN_OVERFLOW:
        r.forbid("overflow", "math range error", *turns_infinite)
    elif function != "hypot":
        r.forbid("value", "math domain error", *turns_infinite)
    return _number(result)


def _classify(ufunc: np.ufunc, x: Tensor) -> Tensor:
    """Traces `math.isnan`, `math.isinf` or `math.isfinite`, by the ufunc of the same name."""
    return _number(compute(ufunc, float_(x)).read())


for _name, _function in _MATH.items():
    rule(getattr(math, _name), takes_recorder=True)(functools.partial(_math, _function))
for _name in ("isnan", "isinf", "isfinite"):
    rule(getattr(math, _name))(functools.partial(_classify, getattr(np, _name)))
