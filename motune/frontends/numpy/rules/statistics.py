"""Tracing rules for cumulative sums, `diff`, `argmax`, NaN-ignoring reductions, weighted averages and covariances.

Each records its NumPy function as IR operators, mostly by calling simpler rules: `compute` records a ufunc, and `fold`
a reduction by a ufunc. Their operands are `Tensor`s, the tracer's model of arrays.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.frontends import decompositions
from motune.frontends.numpy.recorder import WARNING
from motune.frontends.numpy.rules.creation import array
from motune.frontends.numpy.rules.elementwise import clip, compute
from motune.frontends.numpy.rules.indexing import along
from motune.frontends.numpy.rules.joining import concatenate
from motune.frontends.numpy.rules.operands import as_tensor, deliver, integers, read_as
from motune.frontends.numpy.rules.picking import along_axis, diagonal
from motune.frontends.numpy.rules.products import dot
from motune.frontends.numpy.rules.reductions import Reduction, fold, mean
from motune.frontends.numpy.rules.shapes import at_least, expand_dims, squeeze, transpose
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import where
from motune.ir.ops import BRANCH, Broadcast, Scan
from motune.ir.types import BOOL


def _accumulate(ufunc: np.ufunc, a: Tensor, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Traces `ufunc.accumulate`, `np.cumsum` or `np.cumprod` as a `Scan`, in the dtype that NumPy would use."""
    a, axis = along_axis(at_least(1, a), axis)
    working = ufunc.accumulate(np.zeros(1, a.dtype), dtype=dtype).dtype
    return deliver(read_as(a.recorder, a, working).then(Scan(ufunc.__name__, axis)), out, like=[a])


for _ufunc in (np.add, np.multiply, np.maximum, np.minimum):
    rule(_ufunc.accumulate)(functools.partial(_accumulate, _ufunc, axis=0))
rule(np.cumsum, np.ndarray.cumsum)(functools.partial(_accumulate, np.add))
rule(np.cumprod, np.ndarray.cumprod)(functools.partial(_accumulate, np.multiply))


@rule(np.diff)
def diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    r, (a, axis) = a.recorder, along_axis(a, axis)
    if n and (prepend is not None or append is not None):
        parts = [as_tensor(r, part) for part in (prepend, a, append) if part is not None]
        # A scalar `prepend` or `append` is broadcast to one slice along the axis.
        edge = Broadcast((*a.shape[:axis], 1, *a.shape[axis + 1 :]))
        a = concatenate(r, [part if part.rank else part.view(edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = compute(np.not_equal if a.dtype == BOOL else np.subtract, later, earlier)
    return a


def _arg_extreme(
    function: str, a: Tensor, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Traces `np.argmax` or `np.argmin`, for the `function` "maximum" or "minimum"."""
    reduction = Reduction(a, axis, keepdims)
    return reduction.result(decompositions.arg_extreme(a.read(), function, reduction.axes), out)


rule(np.argmax, np.ndarray.argmax)(functools.partial(_arg_extreme, "maximum"))
rule(np.argmin, np.ndarray.argmin)(functools.partial(_arg_extreme, "minimum"))


@rule(np.ptp)
def ptp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return compute(np.subtract, *(fold(ufunc, a, axis, keepdims=keepdims) for ufunc in (np.maximum, np.minimum)))


@rule(np.count_nonzero)
def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    count = fold(np.add, array(a, BOOL), axis, keepdims=keepdims)
    # Before NumPy 2.3, the count of a whole array is a Python int.
    is_number = axis is None and not keepdims and not isinstance(np.count_nonzero([1]), np.generic)
    return replace(count, form=Form.NUMBER) if is_number else count


@rule(np.nansum)
def nansum(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    # `a == a` is false only for a NaN.
    return fold(np.add, a, axis, dtype, keepdims=keepdims, where=compute(np.equal, a, a))


@rule(np.nanmean)
def nanmean(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return mean(a, axis, dtype, keepdims=keepdims, where=compute(np.equal, a, a))


def _nan_extreme(ufunc: np.ufunc, worst: float, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Traces `np.nanmax` or `np.nanmin`. `worst` is the reduction's identity, and a slice of only NaNs gives NaN.

    NumPy warns about such a slice. The graph cannot warn, so if the user's code would notice the warning, a run-time
    check rejects the data instead.
    """
    if a.dtype.kind != "f":
        return fold(ufunc, a, axis, keepdims=keepdims)
    r, is_number = a.recorder, compute(np.equal, a, a)
    extreme = fold(ufunc, a, axis, keepdims=keepdims, initial=worst, where=is_number).read()
    has_any = fold(np.logical_or, is_number, axis, keepdims=keepdims).read()
    if WARNING in r.visible_errors:
        r.require(has_any, BRANCH, "a slice holds only NaNs, which gives a warning that the program can see")
    return Tensor.fresh(where(has_any, extreme, math.nan), [a])


rule(np.nanmax)(functools.partial(_nan_extreme, np.maximum, -math.inf))
rule(np.nanmin)(functools.partial(_nan_extreme, np.minimum, math.inf))


@rule(np.average)
def average(a: Tensor, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    r, w = a.recorder, as_tensor(a.recorder, weights)
    w = array(w, np.result_type(a.dtype, w.dtype, *([] if a.dtype.kind == "f" else [np.float64])))
    if w.shape != a.shape:
        axes = normalize_axis_tuple(integers(axis), a.rank)
        if w.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(f"weights of shape {w.shape} do not fit the axes {axes} of {a.shape}")
        # The weights have only the reduced axes, in the order of `axis`. They are rearranged to broadcast against `a`.
        w = expand_dims(transpose(w, np.argsort(axes)), tuple(i for i in range(a.rank) if i not in axes))
    total = fold(np.add, w, axis, keepdims=keepdims)
    r.require(total.read().apply("not_equal", 0), "zero", "the weights sum to zero")
    return compute(np.divide, fold(np.add, compute(np.multiply, a, w), axis, keepdims=keepdims), total)


@rule(np.cov)
def cov(
    m: Tensor, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None, *, dtype: Any = None
) -> Tensor:
    r = m.recorder
    given = [m] if y is None else [m, as_tensor(r, y)]
    if any(x.rank > 2 for x in given):
        raise ValueError("the observations have more than two axes")
    dtype = np.result_type(*(x.dtype for x in given), np.float64) if dtype is None else dtype
    first, *second = (array(x, dtype, ndmin=2) for x in given)
    # Each variable must be a row. As in NumPy, a vector `m`, or a `y` of one row, is not transposed.
    if not rowvar:
        first = first if m.rank == 1 else transpose(first)
        second = [x if x.shape[0] == 1 else transpose(x) for x in second]
    x = concatenate(r, [first, *second]) if second else first
    centred = compute(np.subtract, x, mean(x, 1, keepdims=True))
    degrees_of_freedom = x.shape[1] - (int(not bias) if ddof is None else ddof)
    return squeeze(
        compute(
            np.multiply, dot(centred, transpose(centred)), 1 / degrees_of_freedom if degrees_of_freedom > 0 else np.inf
        )
    )


@rule(np.corrcoef)
def corrcoef(x: Tensor, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.rank:
        return compute(np.divide, c, c)
    deviations = compute(np.sqrt, diagonal(c))
    return clip(compute(np.divide, compute(np.divide, c, expand_dims(deviations, 1)), deviations), -1, 1)
