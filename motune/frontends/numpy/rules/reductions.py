"""Tracing rules for NumPy's reductions: sums, products, extremes, `any`, `all`, means, variances and `allclose`.

Each is recorded as the IR's `Reduce` operator, with NumPy's handling of `axis`, `keepdims`, `where`, `initial` and
`out`. To *fold* is to reduce with a binary function. A `Tensor` is a traced array as the user's code sees it, and a
`Value` is an SSA value of the graph. `read_as` converts a `Tensor` to a `Value`. A `Value` is always truthy, so
`if self.mask` and `if initial` test only for None.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.frontends import decompositions
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.elementwise import compute, isclose
from motune.frontends.numpy.rules.operands import as_tensor, deliver, integers, read_as, weak_or_tensor
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.ops import Reduce, Select
from motune.ir.types import BOOL, DTYPES, INDEX, DType


class Reduction:
    """The `axis`, `keepdims` and `where` arguments of a reduction call, with methods that apply them to values.

    `count` is the number of elements that are reduced into each result, including any that `where` masks out. `shape`
    is the shape that the call returns.
    """

    def __init__(self, a: Tensor, axis: Any, keepdims: bool, where: Any = True) -> None:
        self.a, r, every = a, a.recorder, range(a.rank)
        self.axes = tuple(every if axis is None else sorted(normalize_axis_tuple(integers(axis), a.rank)))
        self.count = math.prod(a.shape[i] for i in self.axes)
        self.shape = tuple(1 if i in self.axes else a.shape[i] for i in every if keepdims or i not in self.axes)
        self.mask = None if where is True else read_as(r, as_tensor(r, where), BOOL).broadcast(a.shape)

    def fold(self, function: str, x: Value, initial: Value | None = None) -> Value:
        """Reduces `x` with `function`, skipping masked-out elements. The reduced axes stay, with extent 1."""
        neutral = {"add": 0, "multiply": 1}.get(function)
        # On bools, a sum is `or`, which is the maximum, and a product is `and`, which is the minimum.
        if x.dtype == BOOL:
            function = {"add": "maximum", "multiply": "minimum"}.get(function, function)
        if self.mask or not self.count:
            # The value that stands in for a missing element. A maximum or a minimum has no neutral value, and uses
            # `initial`.
            absent = initial if neutral is None else x.coerce(neutral)
            if absent is None:
                raise ValueError(f"the {function} of what may be no elements needs initial=")
            # There are no elements to reduce.
            if not (self.count and self.mask):
                return (initial or absent).broadcast(1 if i in self.axes else n for i, n in enumerate(x.shape))
            x = self.mask.then(Select(), x, absent)
        folded = x.then(Reduce(function, self.axes))
        return folded.apply(function, initial) if initial else folded

    def average(self, x: Value, ddof: float = 0) -> Value:
        """Returns the sum of the unmasked elements, divided by their count minus `ddof`."""
        if x.dtype.kind not in "fc":
            raise Untraceable(f"an average in {x.dtype} cannot be traced; give a float dtype, or none")
        if not self.mask:
            return decompositions.mean(x, self.axes, ddof)
        count = self.mask.cast(INDEX).reduce("add", self.axes).cast(x.dtype)
        return self.fold("add", x) / (count - ddof).apply("maximum", 0)

    def result(self, value: Value, out: Any = None) -> Tensor:
        """Reshapes a reduced value to the call's result shape, and returns it in `out` or in a new array."""
        if out is not None and (out[0] if isinstance(out, tuple) else out).dtype != value.dtype:
            raise Untraceable(f"a reduction to {value.dtype} needs an `out` of that dtype to be traced")
        return deliver(value.reshape(self.shape), out, like=[self.a])


def fold(
    ufunc: np.ufunc,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Traces `ufunc.reduce`, with the parameters of `np.sum`."""
    r, reduction = a.recorder, Reduction(a, axis, keepdims, where)
    # NumPy widens small integers, and uses bool for logical ufuncs. A trial on one element shows the dtype it picks.
    working = ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype
    function = {"logical_or": "add", "logical_and": "multiply"}.get(ufunc.__name__, ufunc.__name__)
    start = None if initial is None else read_as(r, weak_or_tensor(r, initial), working)
    return reduction.result(reduction.fold(function, read_as(r, a, working), start), out)


def _fold_in_own_dtype(ufunc: np.ufunc, a: Tensor, axis: Any = None, *args: Any, **options: Any) -> Tensor:
    """Calls `fold` for functions such as `np.max` and `np.any`, which have no `dtype` parameter."""
    return fold(ufunc, a, axis, None, *args, **options)


for _ufunc, _rule, _functions in (
    (np.add, fold, (np.sum, np.ndarray.sum)),
    (np.multiply, fold, (np.prod, np.ndarray.prod)),
    (np.maximum, _fold_in_own_dtype, (np.max, np.amax, np.ndarray.max)),
    (np.minimum, _fold_in_own_dtype, (np.min, np.amin, np.ndarray.min)),
    (np.logical_or, _fold_in_own_dtype, (np.any, np.ndarray.any)),
    (np.logical_and, _fold_in_own_dtype, (np.all, np.ndarray.all)),
):
    rule(*_functions)(functools.partial(_rule, _ufunc))
    # `ufunc.reduce` defaults to axis 0. NumPy passes every argument after the array by keyword, so the user's `axis`
    # overrides this default.
    rule(_ufunc.reduce)(functools.partial(fold, _ufunc, axis=0))


def _all_hold(holds: Tensor) -> Tensor:
    """Returns whether all elements are true, as a traced Python bool."""
    return replace(fold(np.logical_and, holds), form=Form.NUMBER)


@rule(np.allclose, takes_recorder=True)
def allclose(r: Recorder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    return _all_hold(isclose(r, a, b, rtol, atol, equal_nan))


@rule(np.array_equal)
def array_equal(a1: Tensor, a2: Any) -> Tensor | bool:
    other = as_tensor(a1.recorder, a2)
    return a1.shape == other.shape and _all_hold(compute(np.equal, a1, other))


def float_dtype(a: Tensor, dtype: Any = None) -> DType:
    """Returns the dtype in which NumPy averages `a`: `dtype` if given, else float64 unless `a` is float or complex."""
    if dtype is not None:
        return np.result_type(dtype)
    return a.dtype if a.dtype.kind in "fc" else DTYPES["f64"]


@rule(np.mean, np.ndarray.mean)
def mean(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    reduction = Reduction(a, axis, keepdims, where)
    return reduction.result(reduction.average(read_as(a.recorder, a, float_dtype(a, dtype))), out)


def variance_or_std(
    take_root: bool,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    """Traces `np.var`, or with `take_root` `np.std`."""
    r, reduction, working = a.recorder, Reduction(a, axis, keepdims, where), float_dtype(a, dtype)
    centre = reduction.average(read_as(r, a, working))
    # A narrower `dtype` applies only to the two sums, and not to the subtraction.
    wide = np.result_type(a.dtype, working)
    deviation = read_as(r, a, wide) - centre.cast(wide)
    variance = reduction.average((deviation * deviation).cast(working), ddof)
    return reduction.result(variance.apply("sqrt") if take_root else variance, out)


rule(np.var, np.ndarray.var)(functools.partial(variance_or_std, False))
rule(np.std, np.ndarray.std)(functools.partial(variance_or_std, True))
