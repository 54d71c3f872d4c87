"""`x[mask]`, whose length depends on the data, in the uses where the length does not show.

A selection holds every row that it could have selected, beside the mask. Elementwise functions work on all of them,
and the mask applies when the selection is folded, or is written back through the same mask.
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
_FOLDS = {
    spelling: getattr(np, name)
    for name in ("sum", "prod", "any", "all", "mean", "var", "std", "max", "min")
    for spelling in (getattr(np, name), getattr(np.ndarray, name))
}
#: How many operators back two masks are compared, to find that they are one expression written twice.
_MAX_DEPTH = 8


class Selection(ArrayProxy):
    __slots__ = ("_location", "_mask", "_rows")

    def __init__(self, tracer: Interceptor, rows: Any, mask: Any) -> None:
        """`rows` has one row for each element of `mask`. Nothing else holds either."""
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
    return any(type(x) is Selection for x in args) or (function is operator.getitem and _split(args[1]) is not None)


def call_on_selection(tracer: Interceptor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, np.ufunc) and not function.signature and function.nout == 1 and set(kwargs) <= {"out"}:
        return _elementwise(tracer, function, args, kwargs.get("out"))
    if function in _FOLDS and len(args) <= 2 and set(kwargs) <= {"axis", "dtype", "ddof"}:
        return _fold(_FOLDS[function], *args, **kwargs)
    if function in (operator.getitem, operator.setitem) and (parts := _split(args[1])):
        mask, rest = parts[0].copy(), parts[1]
        whole = args[0][(*[slice(None)] * mask.ndim, *rest)]
        if whole.shape[: mask.ndim] != mask.shape:
            raise tracer.refuse(f"a mask of shape {mask.shape} does not match an array of shape {args[0].shape}")
        if function is operator.getitem:
            return Selection(tracer, whole.copy().reshape(mask.size, *whole.shape[mask.ndim :]), mask)
        rows = _rows(tracer, args[2], mask, whole.ndim - mask.ndim + 1)
        return np.copyto(whole, rows.reshape(*mask.shape, *rows.shape[1:]), "unsafe", _padded(mask, whole.ndim))
    raise tracer.refuse(_LENGTH_SHOWS)


def _split(index: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The traced mask that starts an index, and the rest, if that has no arrays."""
    mask, *rest = index if type(index) is tuple and index else (index,)
    is_mask = type(mask) is ArrayProxy and mask.dtype == BOOL and mask.ndim and not mask._tensor.is_static
    is_basic = is_mask and all(entry is None or entry is ... or type(entry) in (int, slice) for entry in rest)
    return (mask, tuple(rest)) if is_basic else None


def _elementwise(tracer: Interceptor, ufunc: np.ufunc, args: tuple[Any, ...], out: Any) -> Selection:
    first = next(x for x in args if type(x) is Selection)
    operands = tuple(_rows(tracer, x, first._mask, first.ndim) for x in args)
    if tracer.recorder.visible_errors:
        # The rows that the mask leaves out must raise no error.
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
    """An operand that meets a selection of this mask and rank: another, or what is the same for every row."""
    if type(x) is Selection:
        if x.ndim == rank and _is_same(x._mask._tensor.read().op, mask._tensor.read().op):
            return x._rows
    elif np.ndim(x) < rank or (np.ndim(x) == rank and np.shape(x)[0] == 1):
        return x
    raise tracer.refuse(_LENGTH_SHOWS)


def _fold(function: Any, selection: Selection, axis: Any = None, **options: Any) -> Any:
    tracer, rows, mask = selection._tracer, selection._rows, selection._mask
    if axis is not None and all(each % rows.ndim for each in np.atleast_1d(axis)):
        return Selection(tracer, tracer.call(function, (rows, axis), options), mask)
    if function in (np.max, np.min):
        cause = f"the mask selects nothing, which has no {function.__name__}"
        tracer.recorder.require(mask.any()._tensor.read(), "value", cause)
        options["initial"] = extremes(selection.dtype)[function is np.min]
    return tracer.call(function, (rows, axis), options | {"where": _padded(mask.reshape(-1), rows.ndim)})


def _padded(mask: Any, rank: int) -> Any:
    return mask.reshape(*mask.shape, *[1] * (rank - mask.ndim))


def _is_same(a: Op, b: Op, depth: int = _MAX_DEPTH) -> bool:
    if a is b or not depth:
        return a is b
    return a.operator == b.operator and all(
        _is_same(x, y, depth - 1) for x, y in zip(a.operands, b.operands, strict=False)
    )
