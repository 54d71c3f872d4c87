"""Traces boolean-mask indexing, `x[mask]`, in the uses that do not expose its data-dependent length.

The IR has no data-dependent shapes. So `x[mask]` becomes a `Selection`, which holds the mask and every row that it
could select. Elementwise functions work on all those rows, and the mask applies when the selection is reduced, or is
written back through the same mask. Any other use ends the trace.

The tracer sends each call that makes or takes a `Selection` to `call_on_selection`. The arrays in this file are the
tracer's proxies, so NumPy calls on them record ops. An example that works is `y[x > 0] = np.log(x[x > 0])`.
"""

from __future__ import annotations

import operator
from typing import Any, NoReturn, cast

import numpy as np

from motune.frontends.numpy.proxies import ArrayProxy, Interceptor
from motune.ir.graph import Op
from motune.ir.types import BOOL, DType, extremes

_LENGTH_SHOWS = (
    "the length of x[mask] depends on the data, so it can only be computed with element by element, reduced, or "
    "assigned to y[mask]; use np.where(mask, x, y)"
)
#: The supported reductions. Both `np.sum` and `ndarray.sum` map to `np.sum`, and so on.
_REDUCTIONS = {
    spelling: getattr(np, name)
    for name in ("sum", "prod", "any", "all", "mean", "var", "std", "max", "min")
    for spelling in (getattr(np, name), getattr(np.ndarray, name))
}
#: How many levels of operands are compared to find that two masks are the same expression written twice.
_MAX_DEPTH = 8


class Selection(ArrayProxy):
    """The traced value of `x[mask]`. It has no tensor, so any use that needs one, such as `.shape`, ends the trace."""

    __slots__ = ("_location", "_mask", "_rows")

    def __init__(self, tracer: Interceptor, rows: Any, mask: Any) -> None:
        """`rows` has one row for each element of `mask`. Both are private copies, which no later write can change."""
        self._tracer, self._rows, self._mask = tracer, rows, mask
        self._location = tracer.recorder.location

    @property
    def _tensor(self) -> NoReturn:  # type: ignore[override]
        raise self._tracer.refuse(_LENGTH_SHOWS, self._tracer.recorder.stack.location() or self._location)

    @property
    def dtype(self) -> DType:
        return cast(DType, self._rows.dtype)

    @property
    def ndim(self) -> int:
        return int(self._rows.ndim)


def involves_selection(function: Any, args: tuple[Any, ...]) -> bool:
    """Returns whether a call takes a `Selection`, or makes one by indexing with a traced mask."""
    return any(type(x) is Selection for x in args) or (function is operator.getitem and _split(args[1]) is not None)


def call_on_selection(tracer: Interceptor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Traces a ufunc, a reduction, `x[mask]` or `x[mask] = selection`, and refuses any other call."""
    if isinstance(function, np.ufunc) and not function.signature and function.nout == 1 and set(kwargs) <= {"out"}:
        return _elementwise(tracer, function, args, kwargs.get("out"))
    if function in _REDUCTIONS and len(args) <= 2 and set(kwargs) <= {"axis", "dtype", "ddof"}:
        return _reduce(_REDUCTIONS[function], *args, **kwargs)
    if function in (operator.getitem, operator.setitem) and (parts := _split(args[1])):
        mask, rest = parts[0].copy(), parts[1]
        # Apply the rest of the index alone: for `x[mask, 0]` with a 1-d mask, `whole` is `x[:, 0]`.
        whole = args[0][(*[slice(None)] * mask.ndim, *rest)]
        if whole.shape[: mask.ndim] != mask.shape:
            raise tracer.refuse(f"a mask of shape {mask.shape} does not match an array of shape {args[0].shape}")
        if function is operator.getitem:
            return Selection(tracer, whole.copy().reshape(mask.size, *whole.shape[mask.ndim :]), mask)
        rows = _rows(tracer, args[2], mask, whole.ndim - mask.ndim + 1)
        # This is `np.copyto(whole, rows, casting="unsafe", where=mask)`.
        return np.copyto(whole, rows.reshape(*mask.shape, *rows.shape[1:]), "unsafe", _padded(mask, whole.ndim))
    raise tracer.refuse(_LENGTH_SHOWS)


def _split(index: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Splits an index into a leading traced mask and the rest. Returns None unless the rest is basic indexing."""
    mask, *rest = index if type(index) is tuple and index else (index,)
    is_mask = type(mask) is ArrayProxy and mask.dtype == BOOL and mask.ndim and not mask._tensor.is_static
    is_basic = is_mask and all(entry is None or entry is ... or type(entry) in (int, slice) for entry in rest)
    return (mask, tuple(rest)) if is_basic else None


def _elementwise(tracer: Interceptor, ufunc: np.ufunc, args: tuple[Any, ...], out: Any) -> Selection:
    """Applies a ufunc to all the rows of its selections, which must share one mask."""
    first = next(x for x in args if type(x) is Selection)
    operands = tuple(_rows(tracer, x, first._mask, first.ndim) for x in args)
    if tracer.recorder.visible_errors:
        # The program is watching for floating-point errors. The unselected rows must cause none, so they become 1.
        selected = _padded(first._mask.reshape(-1), first.ndim)
        operands = tuple(
            np.where(selected, x, x.dtype.type(1)) if type(given) is Selection else x
            for x, given in zip(operands, args, strict=True)
        )
    if out is None:
        return Selection(tracer, tracer.call(ufunc, operands, {}), first._mask)
    (target,) = out if isinstance(out, tuple) else (out,)
    if type(target) is not Selection:
        raise tracer.refuse(_LENGTH_SHOWS)
    tracer.call(ufunc, operands, {"out": (_rows(tracer, target, first._mask, first.ndim),)})
    return target


def _rows(tracer: Interceptor, x: Any, mask: Any, rank: int) -> Any:
    """Returns an operand in a form that lines up with all the rows of a selection of this mask and rank.

    The operand must be a selection with the same mask and rank, or a value that broadcasts along the rows.
    """
    if type(x) is Selection:
        if x.ndim == rank and _is_same(x._mask._tensor.read().op, mask._tensor.read().op):
            return x._rows
    elif np.ndim(x) < rank or (np.ndim(x) == rank and np.shape(x)[0] == 1):
        return x
    raise tracer.refuse(_LENGTH_SHOWS)


def _reduce(function: Any, selection: Selection, axis: Any = None, **options: Any) -> Any:
    """Reduces a selection. The mask applies if the row axis is reduced; otherwise the result is a selection again."""
    tracer, rows, mask = selection._tracer, selection._rows, selection._mask
    # The row axis is axis 0, so this tests that it is not among the reduced axes.
    if axis is not None and all(each % rows.ndim for each in np.atleast_1d(axis)):
        return Selection(tracer, tracer.call(function, (rows, axis), options), mask)
    if function in (np.max, np.min):
        cause = f"the mask selects nothing, which has no {function.__name__}"
        tracer.recorder.require(mask.any()._tensor.read(), "value", cause)
        # With `where=`, NumPy needs a start value: the dtype's least for `max`, and its greatest for `min`.
        options["initial"] = extremes(selection.dtype)[function is np.min]
    return tracer.call(function, (rows, axis), options | {"where": _padded(mask.reshape(-1), rows.ndim)})


def _padded(mask: Any, rank: int) -> Any:
    """Appends axes of length 1 to a mask, up to this rank."""
    return mask.reshape(*mask.shape, *[1] * (rank - mask.ndim))


def _is_same(a: Op, b: Op, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether two ops are the same expression, comparing at most `depth` levels of operands."""
    if a is b or not depth:
        return a is b
    return a.operator == b.operator and all(
        _is_same(x, y, depth - 1) for x, y in zip(a.operands, b.operands, strict=False)
    )
