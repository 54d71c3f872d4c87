"""The functions that make arrays: conversions, copies and fills."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.operands import as_tensor, integers, read_as, weak_or_tensor
from motune.frontends.numpy.rules.shapes import at_least, transpose
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.graph import Op
from motune.ir.ops import Broadcast, Transpose
from motune.ir.types import DType


def _dtype(dtype: Any, default: DType) -> DType:
    return default if dtype is None else np.dtype(dtype)


def _require_known(order: str | None) -> None:
    if order not in ("C", "F", "K", None):
        raise Untraceable(f"order={order!r} cannot be traced; give 'C', 'F' or 'K'")


def _allocate(value: Op, order: str | None, like: Tensor) -> Tensor:
    """A new array that holds `value`, in a memory order that NumPy's `order` names."""
    r = like.recorder
    if order == "F":
        reversal = Transpose(tuple(range(value.type.rank))[::-1])
        return Tensor.fresh(r, r.add(reversal, value), form=Form.ARRAY).view(reversal)
    return Tensor.fresh(r, value, [] if order == "C" else [like], Form.ARRAY)


@rule(np.array)
def array(a: Tensor, dtype: Any = None, *, copy: bool | None = True, order: str | None = "K", ndmin: int = 0) -> Tensor:
    _require_known(order)
    dtype = _dtype(dtype, a.dtype)
    if copy or dtype != a.dtype or a.form is not Form.ARRAY:
        a = _allocate(read_as(a.recorder, a, dtype), order, a)
    elif order == "C":
        a = a.contiguous()
    elif order == "F":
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
    return array(a, order=order) if a.form is Form.ARRAY else a


@rule(np.astype, np.ndarray.astype)
def astype(a: Tensor, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Tensor:
    if not np.can_cast(a.dtype, np.dtype(dtype), casting):
        raise TypeError(f"cannot cast {a.dtype} to {np.dtype(dtype)} under the rule {casting!r}")
    result = array(a, np.dtype(dtype), copy=copy, order=order)
    return result if a.form is Form.ARRAY else result.element()


@rule(np.full, takes_recorder=True)
def full(r: Recorder, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return full_like(as_tensor(r, fill_value), fill_value, dtype, order, shape=shape)


@rule(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    r, dtype, shape = a.recorder, _dtype(dtype, a.dtype), a.shape if shape is None else integers(shape)
    _require_known(order)
    fill = weak_or_tensor(r, fill_value)
    if not isinstance(fill, Tensor) and (order == "C" or (order != "F" and a.is_c_ordered)):
        return Tensor.static(r, np.full(shape, fill, dtype))
    return _allocate(r.add(Broadcast(shape), read_as(r, fill, dtype)), order, a)


def _filled_like(fill: int, a: Tensor, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full_like(a, fill, dtype, order, shape=shape)


# Zeros for what NumPy leaves undefined keep stray memory out of the graph.
rule(np.zeros_like, np.empty_like, on_static=True)(functools.partial(_filled_like, 0))
rule(np.ones_like)(functools.partial(_filled_like, 1))


@rule(np.empty, np.ndarray, takes_recorder=True, on_static=True)
def empty(r: Recorder, shape: Any, dtype: Any = float, order: Any = "C") -> Tensor:
    return Tensor.static(r, np.zeros(integers(shape), dtype, order))
