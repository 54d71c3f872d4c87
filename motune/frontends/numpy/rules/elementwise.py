"""Ufuncs, and the other functions that work element by element."""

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
    value_of,
    weak_or_tensor,
    write_where,
)
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.ops import Broadcast, Constant, Reshape, Select
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import BOOL, DTYPES

#: Repeated products stay within a few roundings of `pow` up to this exponent.
_MAX_UNROLLED_POWER = 8


def _identity(r: Recorder, x: Op) -> Op:
    return x


def _logical(function: str) -> Callable[..., Op]:
    return lambda r, *operands: r.apply(function, *(r.cast(x, BOOL) for x in operands))


def _ignoring_nan(function: str) -> Callable[..., Op]:
    def formula(r: Recorder, x: Op, y: Op) -> Op:
        x, y = (r.add(Select(), r.apply("equal", a, a), a, b) for a, b in ((x, y), (y, x)))
        return r.apply(function, x, y)

    return formula


def _always(answer: bool) -> Callable[..., Op]:
    return lambda r, x: r.add(Broadcast(x.type.shape), r.scalar(answer, BOOL))


def _power(r: Recorder, x: Op, y: Op) -> Op:
    exponent = y.operator.value.item() if isinstance(y.operator, Constant) and not y.type.shape else None
    if x.type.dtype.kind != "f":
        if exponent is None or exponent < 0:
            raise Untraceable("a power of integers needs a fixed exponent of 0 or more; convert the base to float")
        return decompositions.integer_power(Value(r, x), exponent).op
    # NumPy too takes the root of an array, where it gives a scalar to `pow`. They differ at -inf.
    if exponent == 0.5 and x.type.shape:
        return r.apply("sqrt", x)
    if exponent is None or exponent % 1 or abs(exponent) > _MAX_UNROLLED_POWER or exponent != exponent:
        return r.apply("power", x, y)
    return decompositions.integer_power(Value(r, x) if exponent >= 0 else 1 / Value(r, x), int(abs(exponent))).op


#: Formulas for the ufuncs that the IR lacks, by ufunc and the kinds of dtype that they cover.
_DECOMPOSITIONS: list[tuple[np.ufunc, str, Callable[..., Op]]] = [
    (np.power, "iuf", _power),
    (np.float_power, "f", _power),
    (np.square, "iufc", lambda r, x: r.apply("multiply", x, x)),
    (np.reciprocal, "fc", lambda r, x: r.apply("divide", 1, x)),
    (np.fabs, "f", lambda r, x: r.apply("absolute", x)),
    (np.deg2rad, "f", lambda r, x: r.apply("multiply", x, np.pi / 180)),
    (np.radians, "f", lambda r, x: r.apply("multiply", x, np.pi / 180)),
    (np.rad2deg, "f", lambda r, x: r.apply("multiply", x, 180 / np.pi)),
    (np.degrees, "f", lambda r, x: r.apply("multiply", x, 180 / np.pi)),
    (np.fmax, "biuf", _ignoring_nan("maximum")),
    (np.fmin, "biuf", _ignoring_nan("minimum")),
    (np.positive, "iufc", _identity),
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
    (np.signbit, "f", lambda r, x: r.apply("less", r.apply("copysign", 1, x), 0)),
    (np.isnan, "biufc", lambda r, x: r.apply("not_equal", x, x)),
    (np.isinf, "f", lambda r, x: r.apply("equal", r.apply("absolute", x), np.inf)),
    (np.isinf, "biu", _always(False)),
    (np.isfinite, "fc", Recorder.is_finite),
    (np.isfinite, "biu", _always(True)),
]


def _direct(name: str) -> Callable[..., Op]:
    return lambda r, *operands: r.apply(name, *operands)


def _on_values(formula: Callable[..., Value]) -> Callable[..., Op]:
    return lambda r, *operands: formula(*(Value(r, x) for x in operands)).op


_FORMULAS = {
    **{(ufunc, "c"): _on_values(formula) for ufunc, formula in complex_functions.FORMULAS.items()},
    **{(f.ufunc, kind): _direct(f.name) for f in FUNCTIONS.values() if hasattr(np, f.name) for kind in f.kinds},
    **{(ufunc, kind): formula for ufunc, kinds, formula in _DECOMPOSITIONS for kind in kinds},
}


def loop_dtypes(ufunc: np.ufunc, operands: list[Any], out: Any, dtype: Any, casting: Any) -> tuple[Any, ...]:
    """The dtypes to which NumPy converts the operands. It raises where NumPy would refuse a conversion."""
    kinds = [promotion_type(x) for x in operands]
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
        return deliver(r, formula(r, *values), out, like=operands)
    if out is None:
        raise Untraceable("where= leaves the other elements undefined; give their values in out=, or use np.where")
    target, mask = as_tensor(r, out[0]), read_as(r, as_tensor(r, where), BOOL)
    if r.visible_errors:
        # The elements that the mask leaves out must raise no error.
        values = [r.add(Select(), mask, x, r.scalar(1, x.type.dtype)) if x.type.rank else x for x in values]
    write_where(target, formula(r, *values), mask)
    return target


def _comparable(r: Recorder, x: Any, other: Any) -> Any:
    """NumPy compares integers with a Python int of any size. One past their range acts as an infinity."""
    if promotion_type(x) is not int or isinstance(dtype := promotion_type(other), type) or dtype.kind not in "iu":
        return x
    if isinstance(x, Tensor):
        return as_tensor(r, x) if np.can_cast(dtype, x.dtype) else x
    return x if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max else math.inf if x > 0 else -math.inf


def compute(ufunc: np.ufunc, first: Tensor, *others: Any) -> Tensor:
    """A ufunc as a step of another rule."""
    return apply_ufunc(ufunc, first.recorder, first, *others)


def _outer(ufunc: np.ufunc, a: Tensor, b: Any, *, out: Any = None, dtype: Any = None) -> Tensor:
    r, b = a.recorder, as_tensor(a.recorder, b)
    return apply_ufunc(ufunc, r, a.view(Reshape((*a.shape, *[1] * b.rank))), b, out=out, dtype=dtype)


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
    value = r.add(Select(), read_as(r, condition, BOOL), read_as(r, x, dtype), read_as(r, y, dtype))
    return Tensor.fresh(r, value, [t for t in (condition, x, y) if isinstance(t, Tensor)], Form.ARRAY)


@rule(np.clip, np.ndarray.clip)
def clip(
    a: Tensor, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    r = a.recorder
    given = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    if a.dtype.kind in "iu":
        # A Python int beyond the range on its own side is no bound.
        low, high, ends = *given.values(), np.iinfo(a.dtype.name)
        given["maximum"] = None if type(low) is int and low <= ends.min else low
        given["minimum"] = None if type(high) is int and high >= ends.max else high
    bounds = {function: weak_or_tensor(r, bound) for function, bound in given.items() if bound is not None}
    value = value_of(r, a, common_dtype(a, *bounds.values()))
    limits = (value_of(r, bounds[function], value.dtype) if function in bounds else None for function in given)
    return deliver(r, decompositions.clip(value, *limits).op, out, like=[a, *bounds.values()])


@rule(np.round, np.around, np.ndarray.round)
def round_(a: Tensor, decimals: int = 0, out: Any = None) -> Tensor:
    r, decimals = a.recorder, operator.index(decimals)
    if a.dtype.kind != "f":
        raise Untraceable(f"np.round of {a.dtype} cannot be traced; convert to float32 or float64 first")
    if not decimals:
        return deliver(r, r.apply("rint", a.read()), out, like=[a])
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return deliver(r, r.apply(back, r.apply("rint", r.apply(there, a.read(), scale)), scale), out, like=[a])


@rule(np.nan_to_num)
def nan_to_num(x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    r, given = x.recorder, x.read()
    value = given
    if x.dtype.kind == "f":
        largest = np.finfo(x.dtype).max
        for is_special, substitute in (
            (r.apply("not_equal", given, given), nan),
            (r.apply("equal", given, np.inf), largest if posinf is None else posinf),
            (r.apply("equal", given, -np.inf), -largest if neginf is None else neginf),
        ):
            value = r.add(Select(), is_special, read_as(r, weak_or_tensor(r, substitute), x.dtype), value)
    return deliver(r, value, None if copy or x.form is not Form.ARRAY else x, like=[x])


@rule(np.isclose, takes_recorder=True)
def isclose(r: Recorder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    x, y, rtol, atol = (weak_or_tensor(r, each) for each in (a, b, rtol, atol))

    def apply(ufunc: np.ufunc, *operands: Any) -> Tensor:
        # What is computed from Python numbers alone is one too, and so does not widen a float32.
        is_weak = all(isinstance(promotion_type(each), type) for each in operands)
        result = apply_ufunc(ufunc, r, *operands)
        return replace(result, form=Form.NUMBER) if is_weak else result

    y = apply(np.multiply, y, 1.0)
    bound = apply(np.add, atol, apply(np.multiply, rtol, apply(np.absolute, y)))
    is_near = apply(np.less_equal, apply(np.absolute, apply(np.subtract, x, y)), bound)
    is_close = apply(np.bitwise_or, apply(np.bitwise_and, is_near, apply(np.isfinite, y)), apply(np.equal, x, y))
    are_nan = apply(np.bitwise_and, apply(np.isnan, x), apply(np.isnan, y))
    return as_tensor(r, apply(np.bitwise_or, is_close, are_nan) if equal_nan else is_close)
