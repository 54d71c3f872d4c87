"""Imports ONNX's `Reduce*` operators, `ArgMax`, `ArgMin`, `CumSum` and `CumProd` as the IR's reductions and scans.

Each rule gets the graph builder `e`, and then a node's inputs and attributes. An input listed in `static` must be known
at import, and arrives as Python numbers. The IR's `reduce` keeps the reduced axes, with extent 1. `x.count(axes)` is
the number of elements that are reduced into each result, and `x.coerce(n)` is the number n as a scalar of the dtype of
`x`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.elementwise import divide
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, replaced
from motune.ir.ops import Scan
from motune.ir.sizes import Span
from motune.ir.types import extremes


def _mean(e: Importer, x: Value, axes: Sequence[int]) -> Value:
    """Returns the mean over `axes`. The mean of integers is rounded towards zero."""
    is_float = x.dtype.kind == "f"
    return decompositions.mean(x, axes) if is_float else divide(e, x.reduce("add", axes), x.coerce(x.count(axes)))


def _extreme(function: str, x: Value, axes: Sequence[int]) -> Value:
    """Returns the "maximum" or "minimum" over `axes`. Of no elements, it is the dtype's lowest or highest value."""
    if x.count(axes):
        return x.reduce(function, axes)
    shape = (1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    return x.coerce(extremes(x.dtype)[function == "minimum"]).broadcast(shape)


def _log_sum_exp(e: Importer, x: Value, axes: Sequence[int]) -> Value:
    """Returns `log(sum(exp(x)))`, with the maximum subtracted first so that `exp` does not overflow."""
    peak = decompositions.finite_or_zero(_extreme("maximum", x, axes))
    return peak + (x - peak).apply("exp").reduce("add", axes).apply("log")


_REDUCTIONS: dict[str, Callable[[Importer, Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda e, x, axes: x.reduce("add", axes),
    "ReduceProd": lambda e, x, axes: x.reduce("multiply", axes),
    "ReduceMax": lambda e, x, axes: _extreme("maximum", x, axes),
    "ReduceMin": lambda e, x, axes: _extreme("minimum", x, axes),
    "ReduceMean": _mean,
    "ReduceSumSquare": lambda e, x, axes: (x * x).reduce("add", axes),
    "ReduceL1": lambda e, x, axes: decompositions.norm(x, 1, axes),
    "ReduceL2": lambda e, x, axes: decompositions.norm(x, 2, axes),
    "ReduceLogSum": lambda e, x, axes: x.reduce("add", axes).apply("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_REDUCTIONS, static=["axes"])
def reduce(
    e: Importer, x: Value, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    """Imports any operator of `_REDUCTIONS`.

    If `axes` is empty or left out, all axes are reduced, or with `noop_with_empty_axes` no axis is reduced.
    """
    axes = list(map(x.axis, axes or range(0 if noop_with_empty_axes else x.rank)))
    result = _REDUCTIONS[e.node.operator](e, x, axes)
    return result if keepdims else result.squeeze(axes)


@rule("ArgMax", "ArgMin")
def arg_extreme(e: Importer, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    function = "maximum" if e.node.operator == "ArgMax" else "minimum"
    result = decompositions.arg_extreme(x, function, [x.axis(axis)], bool(select_last_index))
    return result if keepdims else result.squeeze([axis])


@rule("CumSum", "CumProd", static=["axis"])
def accumulate(e: Importer, x: Value, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Value:
    """Imports `CumSum` or `CumProd` as a `Scan`.

    With `reverse`, the axis is flipped before and after the scan. With `exclusive`, the input is first shifted by one
    place, so that each total leaves out the element at its own position.
    """
    function, neutral = ("add", 0) if e.node.operator == "CumSum" else ("multiply", 1)
    axis = x.axis(np.asarray(axis).item())
    order = Span.of(x.shape[axis], slice(None, None, -1 if reverse else 1))
    x = x.sliced(axis, order)
    if exclusive:
        shifted = decompositions.pad(x, replaced((0,) * x.rank, axis, 1), (0,) * x.rank, neutral)
        x = shifted.sliced(axis, Span(0, order.size))
    return x.then(Scan(function, axis)).sliced(axis, order)
