"""Writes the IR's loops for the rules that repeat something."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.ir.builder import Value
from motune.ir.control import For, While, loop_index, zeros
from motune.ir.graph import Op
from motune.ir.ops import Input, require
from motune.ir.sizes import NO_SIZES, Size, Span
from motune.ir.types import BOOL, TensorType


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    carried: Sequence[Value]
    #: Values to stack over all turns, each with its place along the stack's first axis.
    items: Sequence[tuple[Value, int]] = ()
    #: A bool scalar that can end the loop early.
    goes_on: Value | None = None


#: Gets the number of the turn, which is a size, and the carried values.
Body = Callable[[int, Sequence[Value]], Turn]


def repeat(e: Importer, head: int | Value, starts: Sequence[Value], body: Body, index: int = 0) -> list[Value]:
    """The last carried values, and then the stacks. `index` tells apart the loops of one node.

    `head` is the count of turns. Where it is data, or a bool that says whether the loop starts, turns have no numbers.
    """
    count = None if isinstance(head, Value) else head
    is_empty = count is not None and count == 0
    sizes = NO_SIZES if count is None or is_empty else loop_index(count, str(e.location))
    carried, stacks = [placeholder(e, x.op.type) for x in starts], list[Value]()
    with e.region(sizes) as region:
        turn = body(Size.named(*sizes.names) if sizes else 0, carried)
        for start, end in zip(carried, turn.carried, strict=True):
            changed = f"a value that it carries changes from {start.op.type} to {end.op.type}"
            require(start.op.type == end.op.type, f"{changed}, and must keep its shape and type")
        results = [turn.goes_on or e.literal(True), *turn.carried]
        for item, place in turn.items:
            assert count is not None
            stacks.append(stack := placeholder(e, item.op.type.with_shape((count, *item.shape))))
            results.append(stack if is_empty else stack.updated((place, *[0] * item.rank), item.unsqueeze(0)))
        region.results = [x.op for x in results]
    firsts = [*starts, *(Value(e, zeros(e, x.op.type)) for x in stacks)]
    if is_empty:
        return firsts
    first = head if isinstance(head, Value) else e.integers([head], ())
    (graph,), read = e.closed([region], [x.op for x in (*carried, *stacks)])
    loop = (While if first.dtype == BOOL else For)(len(firsts), graph, f"node{e.node.number}.loop{index}")
    return [Value(e, op) for op in e.add_results(loop, first.op, *(x.op for x in firsts), *read)]


def item_of(x: Value, place: int) -> Value:
    """`x[place]`. An empty `x` gives zeros, from which a body that never runs can still tell its results' shapes."""
    if x.shape[0] == 0:
        return x.alike(0).broadcast(x.shape[1:])
    return x.sliced(0, Span(place, 1)).squeeze([0])


def stacked(parts: Sequence[Value], axis: int) -> Value:
    """As `np.stack`."""
    parts = [x.unsqueeze(axis) for x in parts]
    return decompositions.concatenate(parts, axis) if parts[1:] else parts[0]


def placeholder(e: Importer, type: TensorType) -> Value:
    """It is in no graph, and becomes an input when its region is closed."""
    return Value(e, Op(Input("", type), (), type))
