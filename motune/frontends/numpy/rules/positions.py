"""Traces indices and slice bounds that are known only at run time, with the checks that keep NumPy's behaviour.

The subscript rules in `indexing.py` call these functions. An index that is out of range raises `IndexError` when the
compiled program runs. A scalar index, or a slice such as `x[i : i + n]`, becomes a `Window`: a view of one axis whose
length is fixed and whose start is a value of the graph. A `Tensor` is a traced array as the user's code sees it. It is
*static* if its contents are known while tracing.
"""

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

#: How many levels of a slice bound's expression are analysed, to prove that the two bounds differ by a constant.
_MAX_DEPTH = 8
_CUT_SHORT = (
    "this slice passes an end of its array, and is compiled only at its full length; make its start a Python int"
)


def is_traced(value: Any) -> bool:
    """Returns whether `value` is a tensor whose contents are not known while tracing."""
    return isinstance(value, Tensor) and not value.is_static


def in_range(indices: Tensor, extent: int) -> Value | Array:
    """Checks integer indices against an axis of this extent, and returns them with `extent` added to negative ones.

    Constant indices on a fixed extent are checked at once, and come back as an array. All other indices get a run-time
    check.
    """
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
    """Returns the window of length 1 that a traced scalar index selects."""
    position = in_range(index, extent)
    assert isinstance(position, Value)
    # The fields are the axis, the start, the length, the step, and the index of each element.
    return Window(axis, index.read().op, 1, 1, position.reshape((1,)))


def slice_window(bounds: slice, axis: int, extent: int) -> Window:
    """Returns the window for a slice whose traced start and stop differ by a constant.

    NumPy shortens a slice that passes an end of the axis. That would change the result's shape, so a run-time check
    rejects such a slice. The check's kind, `BRANCH`, reports data that the compiled code does not cover.
    """
    advice = "this slice's length depends on the arguments' data; write it as x[i : i + n], where n is a Python int"
    if not is_traced(bounds.start) or not is_traced(bounds.stop) or is_traced(bounds.step):
        raise Untraceable(advice)
    if any(bound.rank or bound.dtype.kind not in "iu" for bound in (bounds.start, bounds.stop)):
        raise TypeError("slice indices must be integers")
    r = bounds.start.recorder
    start, stop = (read_as(r, bound, INDEX) for bound in (bounds.start, bounds.stop))
    # In `stop - start`, every term but the constant must cancel.
    difference = _linear_terms(stop.op)
    difference.subtract(_linear_terms(start.op))
    span = difference.pop(None, 0)
    if any(difference.values()):
        raise Untraceable(advice)
    offsets = range(0, span, 1 if bounds.step is None else bounds.step)
    if abs(span) > extent:
        raise IndexError(f"a slice of {abs(span)} elements does not fit an axis with size {extent}")

    first, end = (decompositions.from_start(bound, extent) for bound in (start, stop))
    # The length is checked again at run time, since a bound may have overflowed, or may count from the other end.
    is_whole = (end - first).apply("equal", span)
    # Stepping down, the start is the upper end, and is itself an element of the slice.
    low, high, limit = (first, end, extent) if offsets.step > 0 else (end, first, extent - 1)
    r.require(is_whole & ((low >= 0) & (high <= limit)), BRANCH, _CUT_SHORT)
    return Window(axis, bounds.start.read().op, len(offsets), offsets.step, first + r.literal(offsets, INDEX))


def _linear_terms(value: Op, depth: int = _MAX_DEPTH) -> Counter[Op | None]:
    """Returns an integer scalar as a linear combination: a coefficient for each op, and the constant under `None`.

    For example, `2 * i + 3` gives `{i: 2, None: 3}`. An op that is not linear, or lies deeper than `depth`, is one
    term.
    """
    terms = Counter[Op | None]()
    match value.operator:
        case Constant(array):
            terms[None] = int(array)
        case Cast() if depth and value.operands[0].type.dtype.kind in "iu":
            return _linear_terms(value.operands[0], depth - 1)
        case Elementwise("negative") if depth:
            terms.subtract(_linear_terms(value.operands[0], depth - 1))
        case Elementwise("add" | "subtract" | "multiply" as function) if depth:
            terms, other = (_linear_terms(operand, depth - 1) for operand in value.operands)
            if function != "multiply":
                (terms.update if function == "add" else terms.subtract)(other)
                return terms
            # A product is linear only if one of its operands is a constant.
            factor, rest = (terms, other) if set(terms) == {None} else (other, terms)
            is_linear = set(factor) == {None}
            return Counter({op: n * factor[None] for op, n in rest.items()} if is_linear else {value: 1})
        case _:
            terms[value] = 1
    return terms
