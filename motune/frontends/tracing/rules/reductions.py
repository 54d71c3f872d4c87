"""Sums, extremes, statistics and norms."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.frontends.tracing.recorder import Untraceable
from motune.frontends.tracing.rules.operands import deliver, integers, read_as
from motune.frontends.tracing.rules.table import rule
from motune.frontends.tracing.tensor import Tensor
from motune.ir.graph import Op
from motune.ir.operators import Broadcast, Reduce, Reshape
from motune.ir.types import BOOL, DTYPES, DType


class Reduction:
    """The axes that one call folds, and the shape that it returns."""

    def __init__(self, a: Tensor, axis: Any, keepdims: bool) -> None:
        self.a, self.recorder = a, a.recorder
        every = range(a.rank)
        self.axes = tuple(every if axis is None else sorted(normalize_axis_tuple(integers(axis), a.rank)))
        self.count = math.prod(a.shape[i] for i in self.axes)
        self.shape = tuple(1 if i in self.axes else a.shape[i] for i in every if keepdims or i not in self.axes)

    def fold(self, function: str, x: Op) -> Op:
        r = self.recorder
        if x.type.dtype == BOOL and function in ("add", "multiply"):
            if not self.count:
                shape = tuple(1 if i in self.axes else n for i, n in enumerate(x.type.shape))
                return r.add(Broadcast(shape), r.scalar(function == "multiply", BOOL))
            function = "maximum" if function == "add" else "minimum"
        return r.add(Reduce(function, self.axes), x)

    def average(self, x: Op, count: float) -> Op:
        if x.type.dtype.kind != "f":
            raise Untraceable(f"an average in {x.type.dtype} cannot be traced; give a float dtype, or none")
        return self.recorder.apply("divide", self.fold("add", x), count)

    def result(self, value: Op, out: Any) -> Tensor:
        if out is not None and (out[0] if isinstance(out, tuple) else out).dtype != value.type.dtype:
            raise Untraceable(f"a reduction to {value.type.dtype} needs an `out` of that dtype to be traced")
        return deliver(self.recorder, self.recorder.add(Reshape(self.shape), value), out, like=[self.a])


def _fold(
    ufunc: np.ufunc, a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Tensor:
    reduction = Reduction(a, axis, keepdims)
    # NumPy widens small integers and makes logic boolean, so let it say in which dtype it would work.
    working = ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype
    function = {"logical_or": "add", "logical_and": "multiply"}.get(ufunc.__name__, ufunc.__name__)
    return reduction.result(reduction.fold(function, read_as(a.recorder, a, working)), out)


def _fold_in_own_dtype(ufunc: np.ufunc, a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return _fold(ufunc, a, axis, None, out, keepdims)


def _ufunc_reduce(
    ufunc: np.ufunc, a: Tensor, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Tensor:
    return _fold(ufunc, a, axis, dtype, out, keepdims)


for _ufunc, _rule, _functions in (
    (np.add, _fold, (np.sum, np.ndarray.sum)),
    (np.multiply, _fold, (np.prod, np.ndarray.prod)),
    (np.maximum, _fold_in_own_dtype, (np.max, np.amax, np.ndarray.max)),
    (np.minimum, _fold_in_own_dtype, (np.min, np.amin, np.ndarray.min)),
    (np.logical_or, _fold_in_own_dtype, (np.any, np.ndarray.any)),
    (np.logical_and, _fold_in_own_dtype, (np.all, np.ndarray.all)),
):
    rule(*_functions)(functools.partial(_rule, _ufunc))
    rule(_ufunc.reduce)(functools.partial(_ufunc_reduce, _ufunc))


def float_dtype(a: Tensor, dtype: Any = None) -> DType:
    if dtype is not None:
        return np.result_type(dtype)
    return a.dtype if a.dtype.kind == "f" else DTYPES["f64"]


@rule(np.mean, np.ndarray.mean)
def mean(a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    reduction = Reduction(a, axis, keepdims)
    x = read_as(a.recorder, a, float_dtype(a, dtype))
    return reduction.result(reduction.average(x, reduction.count), out)


def _spread(
    take_root: bool,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    r, reduction, working = a.recorder, Reduction(a, axis, keepdims), float_dtype(a, dtype)
    centre = reduction.average(read_as(r, a, working), reduction.count)
    wide = np.result_type(a.dtype, working)
    deviation = r.apply("subtract", read_as(r, a, wide), r.cast(centre, wide))
    squares = r.cast(r.apply("multiply", deviation, deviation), working)
    variance = reduction.average(squares, max(reduction.count - ddof, 0))
    return reduction.result(r.apply("sqrt", variance) if take_root else variance, out)


rule(np.var, np.ndarray.var)(functools.partial(_spread, False))
rule(np.std, np.ndarray.std)(functools.partial(_spread, True))


@rule(np.linalg.norm)
def norm(a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    r, reduction = a.recorder, Reduction(a, axis, keepdims)
    x, is_vector = read_as(r, a, float_dtype(a)), len(reduction.axes) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        value = r.apply("sqrt", reduction.fold("add", r.apply("multiply", x, x)))
    elif is_vector and ord in (1, np.inf):
        value = reduction.fold("add" if ord == 1 else "maximum", r.apply("absolute", x))
    else:
        raise Untraceable("only the Frobenius norm, and the 1-, 2- and inf-norms of vectors, can be traced")
    return reduction.result(value, None)
