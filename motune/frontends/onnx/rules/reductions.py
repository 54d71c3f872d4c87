"""Reductions and running sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from motune.frontends.onnx.rules.elementwise import divide, is_nan
from motune.frontends.onnx.rules.table import rule
from motune.frontends.onnx.values import Emitter, Value, highest, lowest, replaced
from motune.ir.ops.indexing import Scan


def mean(x: Value, axes: Sequence[int]) -> Value:
    return divide(x.emitter, x.reduce("add", axes), x.emitter.literal(x.count(axes), x.dtype))


def _extreme(function: str, x: Value, axes: Sequence[int]) -> Value:
    if x.count(axes):
        return x.reduce(function, axes)
    shape = (1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    return x.emitter.full(shape, (lowest if function == "maximum" else highest)(x.dtype), x.dtype)


def _log_sum_exp(e: Emitter, x: Value, axes: Sequence[int]) -> Value:
    peak = _extreme("maximum", x, axes)
    peak = e.where(abs(peak) < np.inf, peak, 0)
    return peak + e.apply("log", e.apply("exp", x - peak).reduce("add", axes))


_REDUCTIONS: dict[str, Callable[[Emitter, Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda e, x, axes: x.reduce("add", axes),
    "ReduceProd": lambda e, x, axes: x.reduce("multiply", axes),
    "ReduceMax": lambda e, x, axes: _extreme("maximum", x, axes),
    "ReduceMin": lambda e, x, axes: _extreme("minimum", x, axes),
    "ReduceMean": lambda e, x, axes: mean(x, axes),
    "ReduceSumSquare": lambda e, x, axes: (x * x).reduce("add", axes),
    "ReduceL1": lambda e, x, axes: abs(x).reduce("add", axes),
    "ReduceL2": lambda e, x, axes: e.apply("sqrt", (x * x).reduce("add", axes)),
    "ReduceLogSum": lambda e, x, axes: e.apply("log", x.reduce("add", axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_REDUCTIONS, static=["axes"])
def reduce(
    e: Emitter, x: Value, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    axes = list(map(x.axis, axes or range(0 if noop_with_empty_axes else x.rank)))
    result = _REDUCTIONS[e.node.operator](e, x, axes)
    return result if keepdims else result.squeeze(axes)


@rule("ArgMax", "ArgMin")
def arg_extreme(e: Emitter, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = x.axis(axis)
    extent = x.shape[axis]
    is_best = e.apply("equal", x, x.reduce("maximum" if e.node.operator == "ArgMax" else "minimum", [axis]))
    is_best = e.apply("bitwise_or", is_best, is_nan(e, x))
    positions = e.positions(extent).reshape(replaced((1,) * x.rank, axis, extent))
    function, neutral = ("maximum", 0) if select_last_index else ("minimum", extent)
    result = e.where(is_best, positions, neutral).reduce(function, [axis])
    return result if keepdims else result.squeeze([axis])


@rule("CumSum", "CumProd", static=["axis"])
def accumulate(e: Emitter, x: Value, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Value:
    function, neutral = ("add", 0) if e.node.operator == "CumSum" else ("multiply", 1)
    axis = x.axis(np.asarray(axis).item())
    order = range(x.shape[axis])[:: -1 if reverse else 1]
    x = x.sliced(axis, order)
    if exclusive:
        x = x.padded(replaced((0,) * x.rank, axis, 1), (0,) * x.rank, neutral).sliced(axis, range(len(order)))
    return e.add(Scan(function, axis), x).sliced(axis, order)
