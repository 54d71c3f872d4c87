"""Tracing rules for the NumPy functions that create arrays: conversions, copies, fills, ranges and identity matrices.

A rule records its function as IR operators, and returns a `Tensor`, the tracer's model of an array and its memory
order. A *static* tensor depends on no argument, and is a real NumPy array until a traced value is written to it. A
*named size* is a symbolic dimension, for which `is_symbolic` tests: an array of such a shape must be built from ops.
`r` is the `Recorder`, which builds the graph. `Tensor.fresh(value, like)` wraps a value of the graph as a new array, in
the memory order of the arrays `like`. A tensor's `form` says whether the user sees an array, a NumPy scalar or a Python
number.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from motune.frontends.decompositions import diagonals, positions
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.operands import as_tensor, common_dtype, integer, integers, read_as, weak_or_tensor
from motune.frontends.numpy.rules.shapes import at_least, transpose
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value, where
from motune.ir.sizes import Span, is_symbolic
from motune.ir.types import INDEX, DType


def _dtype_or(dtype: Any, default: DType) -> DType:
    return default if dtype is None else np.dtype(dtype)


def _require_supported_order(order: str | None) -> None:
    if order not in ("C", "F", "K", None):
        raise Untraceable(f"order={order!r} cannot be traced; give 'C', 'F' or 'K'")


def _allocate(value: Value, order: str | None, like: Tensor) -> Tensor:
    """Returns a new array that holds `value`, in NumPy's memory `order`. "K" or None follows the order of `like`."""
    if order == "F":
        return transpose(Tensor.fresh(value.transpose(range(value.rank)[::-1]), form=Form.ARRAY))
    return Tensor.fresh(value, [] if order == "C" else [like], Form.ARRAY)


@rule(np.array)
def array(a: Tensor, dtype: Any = None, *, copy: bool | None = True, order: str | None = "K", ndmin: int = 0) -> Tensor:
    """Traces `np.array`. Unless `copy` is true, it copies only to change the dtype or the memory order."""
    _require_supported_order(order)
    dtype = _dtype_or(dtype, a.dtype)
    if copy or dtype != a.dtype or a.form is not Form.ARRAY:
        a = _allocate(read_as(a.recorder, a, dtype), order, a)
    elif order == "C":
        a = a.contiguous()
    elif order == "F":
        # An array is in Fortran order if its transpose is in C order.
        a = transpose(transpose(a).contiguous())
    return at_least(ndmin, a)


@rule(np.asarray, np.asanyarray)
def asarray(a: Tensor, dtype: Any = None, order: str | None = None, *, copy: bool | None = None) -> Tensor:
    return array(a, dtype, copy=copy, order=order)


@rule(np.ascontiguousarray)
def ascontiguousarray(a: Tensor, dtype: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@rule(np.asfortranarray)
def asfortranarray(a: Tensor, dtype: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@rule(np.copy)
def copy_function(a: Tensor, order: str = "K") -> Tensor:
    return array(a, order=order)


@rule(np.ndarray.copy)
def copy_method(a: Tensor, order: str = "C") -> Tensor:
    """Traces `a.copy()`. A scalar is immutable, so it is returned as it is."""
    return array(a, order=order) if a.form is Form.ARRAY else a


@rule(np.astype, np.ndarray.astype)
def astype(a: Tensor, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Tensor:
    if not np.can_cast(a.dtype, np.dtype(dtype), casting):
        raise TypeError(f"cannot cast {a.dtype} to {np.dtype(dtype)} under the rule {casting!r}")
    result = array(a, np.dtype(dtype), copy=copy, order=order)
    # The cast of a scalar is a scalar, and not a 0-d array.
    return result if a.form is Form.ARRAY else result.element()


@rule(np.full, takes_recorder=True)
def full(r: Recorder, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return full_like(as_tensor(r, fill_value), fill_value, dtype, order, shape=shape)


@rule(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    """Traces `np.full_like`. The result is static if the fill is a Python number, the shape fixed and the order C."""
    r, dtype, shape = a.recorder, _dtype_or(dtype, a.dtype), a.shape if shape is None else integers(shape)
    _require_supported_order(order)
    fill = weak_or_tensor(r, fill_value)
    if not (isinstance(fill, Tensor) or is_symbolic(shape)) and (order == "C" or (order != "F" and a.is_c_ordered)):
        return Tensor.static(r, np.full(shape, fill, dtype))
    return _allocate(read_as(r, fill, dtype).broadcast(shape), order, a)


def _filled_like(fill: int, a: Tensor, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full_like(a, fill, dtype, order, shape=shape)


# Arrays that NumPy leaves uninitialised are filled with zeros, so that no garbage becomes a constant of the graph.
# `on_static` applies these rules even to a call with no traced argument, which NumPy would otherwise compute.
rule(np.zeros_like, np.empty_like, on_static=True)(functools.partial(_filled_like, 0))
rule(np.ones_like)(functools.partial(_filled_like, 1))


@rule(np.empty, np.ndarray, takes_recorder=True, on_static=True)
def empty(r: Recorder, shape: Any, dtype: Any = float, order: Any = "C") -> Tensor:
    if is_symbolic(shape := integers(shape)):
        return _filled(0, r, shape, dtype, order)
    return Tensor.static(r, np.zeros(shape, dtype, order))


# The rules below apply only when an argument is a named size or a traced value. Otherwise NumPy computes the array.


def _filled(fill: int, r: Recorder, shape: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return full(r, shape, fill, np.dtype(dtype), order)


rule(np.zeros, takes_recorder=True)(functools.partial(_filled, 0))
rule(np.ones, takes_recorder=True)(functools.partial(_filled, 1))


@rule(np.arange, takes_recorder=True)
def arange(r: Recorder, *bounds: Any, dtype: Any = None) -> Tensor:
    # A `Span` is a `range` whose start and size may be symbolic. `positions(r, n)` builds `np.arange(n)` from ops.
    span = Span.between(*integers((0, *bounds) if len(bounds) == 1 else bounds))
    if (dtype := _dtype_or(dtype, INDEX)).itemsize < 4 or dtype.kind == "u":
        raise Untraceable(f"np.arange in {dtype} needs fixed bounds; make it in int64, and convert it")
    return Tensor.fresh((positions(r, span.size) * span.step + span.start).cast(dtype))


@rule(np.linspace, takes_recorder=True)
def linspace(
    r: Recorder, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None
) -> Any:
    ends, count = [weak_or_tensor(r, x) for x in (start, stop)], integer(num)
    # The 1.0 promotes integer ends to a float type.
    first, last = (read_as(r, x, common_dtype(*ends, 1.0)) for x in ends)
    steps, span = count - bool(endpoint), last - first
    # The ends may be arrays, so the points' indices go on a new first axis.
    numbers = positions(r, count).reshape((count, *[1] * span.rank))
    # As in NumPy, the step is NaN if there is no interval between points.
    step = span / steps if steps > 0 else span.coerce(np.nan).broadcast(span.shape)
    points = numbers.cast(span.dtype) * (step if steps > 0 else span) + first
    # The last point is exactly `stop`, whatever the rounding.
    if endpoint and count > 1:
        points = where(numbers.apply("equal", steps), last, points)
    dtype = _dtype_or(dtype, points.dtype)
    result = Tensor.fresh((points.apply("floor") if dtype.kind in "iu" else points).cast(dtype))
    return (result, Tensor.fresh(step)) if retstep else result


def _banded(function: str, r: Recorder, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    """Returns an N×M matrix that is 1 where `function(column - row, k)` holds, for `np.eye` and `np.tri`."""
    mask = diagonals(r, *integers((N, N if M is None else M))).apply(function, integer(k))
    return Tensor.fresh(mask.cast(np.dtype(dtype)))


rule(np.eye, takes_recorder=True)(functools.partial(_banded, "equal"))
rule(np.tri, takes_recorder=True)(functools.partial(_banded, "less_equal"))


@rule(np.identity, takes_recorder=True)
def identity(r: Recorder, n: Any, dtype: Any = None) -> Tensor:
    return _banded("equal", r, n, dtype=dtype)
