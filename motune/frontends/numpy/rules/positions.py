"""Indices that are known only at run time, and the checks that keep them where NumPy would."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from motune.frontends import decompositions
from motune.frontends.numpy.indirect import Window
from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.rules.operands import read_as
from motune.frontends.numpy.tensor import Tensor
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, Cast, Constant, Elementwise
from motune.ir.sizes import is_symbolic
from motune.ir.types import INDEX, Array

#: How many operators back the bounds of a slice are followed, to find that they differ by a constant.
_MAX_DEPTH = 8
_CUT_SHORT = (
    "this slice passes an end of its array, and is compiled only at its full length; make its start a Python int"
)


def is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_static


def in_range(indices: Tensor, extent: int) -> Value | Array:
    """Integer indices along an axis, counted from its start. They are an array if they are fixed."""
    r = indices.recorder
    if indices.dtype.kind not in "iu":
        raise IndexError(f"an index must be an integer or a mask, and this is {indices.dtype}")
    if indices.is_static and not is_symbolic(extent):
        fixed = indices.concrete().astype(INDEX)
        if (stray := fixed[(fixed < -extent) | (fixed >= extent)]).size:
            raise IndexError(f"index {stray[0]} is out of bounds for an axis with size {extent}")
        return np.where(fixed < 0, fixed + extent, fixed)
    value = read_as(r, indices, INDEX)
    cause = f"an index is out of bounds for an axis with size {extent}"
    r.require(decompositions.is_index(value, extent), "index", cause)
    return decompositions.from_start(value, extent)


def element_window(index: Tensor, axis: int, extent: int) -> Window:
    position = in_range(index, extent)
    assert isinstance(position, Value)
    return Window(axis, index.read().op, 1, 1, position.reshape((1,)))


def slice_window(bounds: slice, axis: int, extent: int) -> Window:
    """The window of `start:stop`. Where NumPy would cut it short, shapes change: that is another branch."""
    advice = "this slice's length depends on the arguments' data; write it as x[i : i + n], where n is a Python int"
    if not is_traced(bounds.start) or not is_traced(bounds.stop) or is_traced(bounds.step):
        raise Untraceable(advice)
    if any(bound.rank or bound.dtype.kind not in "iu" for bound in (bounds.start, bounds.stop)):
        raise TypeError("slice indices must be integers")
    r = bounds.start.recorder
    start, stop = (read_as(r, bound, INDEX) for bound in (bounds.start, bounds.stop))
    difference = _terms(stop.op)
    difference.subtract(_terms(start.op))
    span = difference.pop(None, 0)
    if any(difference.values()):
        raise Untraceable(advice)
    offsets = range(0, span, 1 if bounds.step is None else bounds.step)
    if abs(span) > extent:
        raise IndexError(f"a slice of {abs(span)} elements does not fit an axis with size {extent}")

    first, end = (decompositions.from_start(bound, extent) for bound in (start, stop))
    # The span is measured again, since a bound may have overflowed, or may count from the other end.
    is_whole = (end - first).apply("equal", span)
    low, high, limit = (first, end, extent) if offsets.step > 0 else (end, first, extent - 1)
    r.require(is_whole & ((low >= 0) & (high <= limit)), BRANCH, _CUT_SHORT)
    return Window(axis, bounds.start.read().op, len(offsets), offsets.step, first + r.literal(offsets, INDEX))


def _terms(value: Op, depth: int = _MAX_DEPTH) -> Counter[Op | None]:
    """An integer scalar as a sum of multiples of other ops. The constant term is under `None`."""
    terms = Counter[Op | None]()
    match value.operator:
        case Constant(array):
            terms[None] = int(array)
        case Cast() if depth and value.operands[0].type.dtype.kind in "iu":
            return _terms(value.operands[0], depth - 1)
        case Elementwise("negative") if depth:
            terms.subtract(_terms(value.operands[0], depth - 1))
        case Elementwise("add" | "subtract" | "multiply" as function) if depth:
            terms, other = (_terms(operand, depth - 1) for operand in value.operands)
            if function != "multiply":
                (terms.update if function == "add" else terms.subtract)(other)
                return terms
            factor, rest = (terms, other) if set(terms) == {None} else (other, terms)
            is_linear = set(factor) == {None}
            return Counter({op: n * factor[None] for op, n in rest.items()} if is_linear else {value: 1})
        case _:
            terms[value] = 1
    return terms
