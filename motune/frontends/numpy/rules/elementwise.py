"""Tracing rules for NumPy's ufuncs, and for other elementwise functions such as `where`, `clip` and `isclose`.

A ufunc is recorded as one elementwise IR operator, or as a formula of several, after NumPy's own type promotion. A
`Tensor` is a traced array as the user's code sees it, and a `Value` is an SSA value of the graph. A Python number is
*weak*: it takes the dtype of the array that it is combined with.

A *formula* is a function that computes a ufunc on `Value`s. `r` is the `Recorder`, which builds the graph. `read_as`
gives an operand as a `Value` of some dtype, and `deliver` writes a result to `out` or wraps it as a new array.
`x.apply(name, ...)` records an elementwise function, and `mask.then(Select(), a, b)` records `where(mask, a, b)`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from motune.frontends import complex_functions, decompositions
from motune.frontends.numpy.proxies import COMPARISONS
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.operands import (
    as_tensor,
    common_dtype,
    deliver,
    promotion_type,
    read_as,
    weak_or_tensor,
    write_where,
)
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.ops import Reshape, Select
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import BOOL, DTYPES

#: The largest integer exponent for which a float power is expanded into multiplications. Up to this exponent, their
#: result is within a few roundings of `pow`.
_MAX_UNROLLED_POWER = 8


def _identity(x: Value) -> Value:
    return x


def _direct(function: str) -> Callable[..., Value]:
    """Returns the formula that applies the IR's elementwise function of this name."""
    return lambda x, *others: x.apply(function, *others)


def _logical(function: str) -> Callable[..., Value]:
    """Returns the formula that converts its operands to bool, and then applies a bitwise function."""
    return lambda *operands: _direct(function)(*(x.cast(BOOL) for x in operands))


def _ignoring_nan(function: str) -> Callable[..., Value]:
    """Returns the formula for `fmax` or `fmin`, which first replaces a NaN operand by the other operand."""
    # `a == a` is false only for a NaN.
    return lambda x, y: _direct(function)(*(a.apply("equal", a).then(Select(), a, b) for a, b in ((x, y), (y, x))))


def _power(x: Value, y: Value) -> Value:
    """Returns `x ** y`. A small constant integer exponent becomes multiplications, and 0.5 a square root."""
    # The exponent as a Python number, or None unless it is a constant scalar.
    exponent = None if y.array is None or y.shape else y.array.item()
    if x.dtype.kind != "f":
        if exponent is None or exponent < 0:
            raise Untraceable("a power of integers needs a fixed exponent of 0 or more; convert the base to float")
        return decompositions.integer_power(x, exponent)
    # NumPy also uses `sqrt` for an array, but `pow` for a scalar. The two functions differ at -inf.
    if exponent == 0.5 and x.shape:
        return x.apply("sqrt")
    # An exponent that is traced, fractional, large or NaN needs the general function.
    if exponent is None or exponent % 1 or abs(exponent) > _MAX_UNROLLED_POWER:
        return x.apply("power", y)
    return decompositions.integer_power(x if exponent >= 0 else 1 / x, int(abs(exponent)))


#: Formulas for the ufuncs that the IR lacks. Each entry has the ufunc, the dtype kinds that the formula covers (NumPy's
#: letters for bool, int, unsigned, float and complex), and the formula.
_DECOMPOSITIONS: list[tuple[np.ufunc, str, Callable[..., Value]]] = [
    (np.power, "iuf", _power),
    (np.float_power, "f", _power),
    (np.square, "iufc", lambda x: x * x),
    (np.reciprocal, "fc", lambda x: 1 / x),
    (np.fabs, "f", abs),
    (np.deg2rad, "f", lambda x: x * (np.pi / 180)),
    (np.radians, "f", lambda x: x * (np.pi / 180)),
    (np.rad2deg, "f", lambda x: x * (180 / np.pi)),
    (np.degrees, "f", lambda x: x * (180 / np.pi)),
    (np.fmax, "biuf", _ignoring_nan("maximum")),
    (np.fmin, "biuf", _ignoring_nan("minimum")),
    (np.positive, "biufc", _identity),
    (np.conjugate, "iuf", _identity),
    (np.absolute, "b", _identity),
    (np.floor, "biu", _identity),
    (np.ceil, "biu", _identity),
    (np.trunc, "biu", _identity),
    (np.add, "b", _logical("bitwise_or")),
    (np.multiply, "b", _logical("bitwise_and")),
    (np.logical_and, "biuf", _logical("bitwise_and")),
    (np.logical_or, "biuf", _logical("bitwise_or")),
    (np.logical_xor, "biuf", _logical("bitwise_xor")),
    (np.logical_not, "biuf", _logical("invert")),
    (np.signbit, "f", lambda x: x.coerce(1).apply("copysign", x) < 0),
    (np.isnan, "biufc", lambda x: x.is_nan),
    (np.isinf, "f", lambda x: abs(x).apply("equal", np.inf)),
    (np.isinf, "biu", lambda x: x.builder.literal(False).broadcast(x.shape)),
    (np.isfinite, "fc", lambda x: x.is_finite),
    (np.isfinite, "biu", lambda x: x.builder.literal(True).broadcast(x.shape)),
]


#: The formula for each supported pair of a ufunc and a dtype kind. `FUNCTIONS` lists the IR's elementwise functions. A
#: later entry overrides an earlier entry for the same pair.
_FORMULAS = {
    **{(ufunc, "c"): formula for ufunc, formula in complex_functions.FORMULAS.items()},
    **{(f.ufunc, kind): _direct(f.name) for f in FUNCTIONS.values() if hasattr(np, f.name) for kind in f.kinds},
    **{(ufunc, kind): formula for ufunc, kinds, formula in _DECOMPOSITIONS for kind in kinds},
}


def loop_dtypes(ufunc: np.ufunc, operands: list[Any], out: Any, dtype: Any, casting: Any) -> tuple[Any, ...]:
    """Returns the dtypes to which NumPy converts a ufunc's operands, or raises NumPy's error if there are none.

    `out` is None or a tuple of one array, as NumPy passes it to `__array_ufunc__`.
    """
    kinds = [promotion_type(x) for x in operands]
    # A Python type stands for a weak number. With no array among the operands, the default dtypes apply.
    if all(isinstance(kind, type) for kind in kinds):
        kinds = [np.dtype(kind) for kind in kinds]
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    target = None if out is None else out[0].dtype
    return ufunc.resolve_dtypes((*kinds, target), signature=signature, casting=casting)[: ufunc.nin]


def apply_ufunc(
    ufunc: np.ufunc,
    r: Recorder,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Tensor:
    """Records a ufunc call with NumPy's promotion, `out=` and `where=`. This is the rule for each of `_FORMULAS`."""
    operands = [weak_or_tensor(r, x) for x in inputs]
    if ufunc in COMPARISONS.values():
        operands = [_comparable(r, x, other) for x, other in (operands, operands[::-1])]
    dtypes = loop_dtypes(ufunc, operands, out, dtype, casting)
    formula = _FORMULAS.get((ufunc, dtypes[0].kind))
    if not formula or dtypes[0] not in DTYPES.values() or dtypes[0] != dtypes[-1]:
        names = " and ".join(dict.fromkeys(map(str, dtypes)))
        raise Untraceable(f"np.{ufunc.__name__} in {names} cannot be traced; convert to float32 or float64 first")
    values = [read_as(r, x, loop) for x, loop in zip(operands, dtypes, strict=True)]
    if where is True:
        return deliver(formula(*values), out, like=operands)
    if out is None:
        raise Untraceable("where= leaves the other elements undefined; give their values in out=, or use np.where")
    target, mask = as_tensor(r, out[0]), read_as(r, as_tensor(r, where), BOOL)
    if r.visible_errors:
        # The user's code would notice a floating-point error here, as under `np.errstate(all="raise")`. So masked-out
        # elements are replaced by 1, which causes no such error.
        values = [mask.then(Select(), x, x.coerce(1)) if x.rank else x for x in values]
    write_where(target, formula(*values), mask)
    return target


def _comparable(r: Recorder, x: Any, other: Any) -> Any:
    """Returns the operand `x` of a comparison in a form that need not fit the integer dtype of `other`.

    NumPy compares an integer array with a Python int of any size. So a constant int outside the dtype's range becomes
    an infinity, and a traced int stops being weak if its dtype can hold the array's values.
    """
    # Only a Python int that is compared with an integer array needs converting.
    if promotion_type(x) is not int or isinstance(dtype := promotion_type(other), type) or dtype.kind not in "iu":
        return x
    if isinstance(x, Tensor):
        return as_tensor(r, x) if np.can_cast(dtype, x.dtype) else x
    return x if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max else math.inf if x > 0 else -math.inf


def compute(ufunc: np.ufunc, first: Tensor, *others: Any) -> Tensor:
    """Records a ufunc call with default options. Other rules use it for their intermediate results."""
    return apply_ufunc(ufunc, first.recorder, first, *others)


def _outer(ufunc: np.ufunc, a: Tensor, b: Any, *, out: Any = None, dtype: Any = None) -> Tensor:
    """Traces `ufunc.outer`, by giving `a` a trailing axis of extent 1 for each axis of `b`, and broadcasting."""
    b = as_tensor(a.recorder, b)
    return apply_ufunc(ufunc, a.recorder, a.view(Reshape((*a.shape, *[1] * b.rank))), b, out=out, dtype=dtype)


for _ufunc, _ in _FORMULAS:
    rule(_ufunc, takes_recorder=True)(functools.partial(apply_ufunc, _ufunc))
    rule(_ufunc.outer)(functools.partial(_outer, _ufunc))


@rule(np.divmod, takes_recorder=True)
def divmod_(r: Recorder, x: Any, y: Any) -> tuple[Tensor, Tensor]:
    return apply_ufunc(np.floor_divide, r, x, y), apply_ufunc(np.remainder, r, x, y)


@rule(np.where)
def where(condition: Tensor, *choices: Any) -> Tensor:
    if not choices:
        raise Untraceable("the size of np.where(condition) depends on the data; use np.where(condition, x, y)")
    r = condition.recorder
    x, y = (weak_or_tensor(r, choice) for choice in choices)
    dtype = common_dtype(x, y)
    value = read_as(r, condition, BOOL).then(Select(), read_as(r, x, dtype), read_as(r, y, dtype))
    return Tensor.fresh(value, [t for t in (condition, x, y) if isinstance(t, Tensor)], Form.ARRAY)


@rule(np.clip, np.ndarray.clip)
def clip(
    a: Tensor, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    r = a.recorder
    # Each bound is keyed by the function that applies it, so the lower bound is under "maximum".
    given = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    if a.dtype.kind in "iu":
        # A Python int bound that excludes no value of the dtype is dropped, since it may not fit the dtype.
        low, high, ends = *given.values(), np.iinfo(a.dtype.name)
        given["maximum"] = None if type(low) is int and low <= ends.min else low
        given["minimum"] = None if type(high) is int and high >= ends.max else high
    bounds = {function: weak_or_tensor(r, bound) for function, bound in given.items() if bound is not None}
    value = read_as(r, a, common_dtype(a, *bounds.values()))
    limits = (read_as(r, bounds[function], value.dtype) if function in bounds else None for function in given)
    return deliver(decompositions.clip(value, *limits), out, like=[a, *bounds.values()])


@rule(np.round, np.around, np.ndarray.round)
def round_(a: Tensor, decimals: int = 0, out: Any = None) -> Tensor:
    decimals = operator.index(decimals)
    if a.dtype.kind != "f":
        raise Untraceable(f"np.round of {a.dtype} cannot be traced; convert to float32 or float64 first")
    x, scale = a.read(), 10.0 ** abs(decimals)
    if decimals > 0:
        return deliver((x * scale).apply("rint") / scale, out, like=[a])
    return deliver((x / scale).apply("rint") * scale if decimals else x.apply("rint"), out, like=[a])


@rule(np.nan_to_num)
def nan_to_num(x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    r, given = x.recorder, x.read()
    value = given
    if x.dtype.kind == "f":
        largest = np.finfo(x.dtype).max
        for is_special, substitute in (
            (given.is_nan, nan),
            (given.apply("equal", np.inf), largest if posinf is None else posinf),
            (given.apply("equal", -np.inf), -largest if neginf is None else neginf),
        ):
            value = is_special.then(Select(), read_as(r, weak_or_tensor(r, substitute), x.dtype), value)
    # With `copy=False`, an array is overwritten in place.
    return deliver(value, None if copy or x.form is not Form.ARRAY else x, like=[x])


@rule(np.isclose, takes_recorder=True)
def isclose(r: Recorder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    x, y, rtol, atol = (weak_or_tensor(r, each) for each in (a, b, rtol, atol))

    def apply(ufunc: np.ufunc, *operands: Any) -> Tensor:
        # A result of Python numbers alone stays weak, so that it does not widen a float32.
        is_weak = all(isinstance(promotion_type(each), type) for each in operands)
        result = apply_ufunc(ufunc, r, *operands)
        return replace(result, form=Form.NUMBER) if is_weak else result

    # NumPy converts `y` to a float, and tests `abs(x - y) <= atol + rtol * abs(y)` for a finite `y`, or `x == y`.
    y = apply(np.multiply, y, 1.0)
    bound = apply(np.add, atol, apply(np.multiply, rtol, apply(np.absolute, y)))
    is_near = apply(np.less_equal, apply(np.absolute, apply(np.subtract, x, y)), bound)
    is_close = apply(np.bitwise_or, apply(np.bitwise_and, is_near, apply(np.isfinite, y)), apply(np.equal, x, y))
    are_nan = apply(np.bitwise_and, apply(np.isnan, x), apply(np.isnan, y))
    return as_tensor(r, apply(np.bitwise_or, is_close, are_nan) if equal_nan else is_close)
