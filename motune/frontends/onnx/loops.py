"""Builds the IR's `For` and `While` ops for the ONNX operators that iterate: `Loop`, `Scan` and the recurrent layers.

The caller gives the loop body as a callback, which `repeat` calls once to record the body's ops. `e` is the `Importer`,
the builder of the graph. A *stack* is an output that collects one item from each iteration, which ONNX calls a scan
output.
"""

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


class Iteration(NamedTuple):
    """The results of one iteration of a loop's body."""

    #: The new values of the loop-carried variables.
    carried: Sequence[Value]
    #: One item for each stack, with the index along the stack's first axis at which to store it.
    items: Sequence[tuple[Value, int]] = ()
    #: A bool scalar that ends the loop early when it is false. None means always true.
    keep_going: Value | None = None


#: A callback that records a loop's body. It gets the loop index, as a symbolic integer, and the loop-carried values.
Body = Callable[[int, Sequence[Value]], Iteration]


def repeat(e: Importer, head: int | Value, starts: Sequence[Value], body: Body, index: int = 0) -> list[Value]:
    """Adds a loop, and returns the final values of its loop-carried variables, followed by its stacks.

    `head` selects the kind of loop. An int, which may be symbolic, is the trip count of a `For`: the body gets the loop
    index, and may return items for stacks. An integer `Value` is a trip count that is known only at run time. A bool
    `Value` says whether a `While` runs its first iteration. With either kind of `Value`, the body gets 0 for the loop
    index, and must return no items.

    `starts` has the initial values of the loop-carried variables. `index` numbers the loops of one node, so that each
    loop has its own key.
    """
    count = None if isinstance(head, Value) else head
    # A loop of no iterations adds no op, but its body is still recorded, to learn the types of the stacks.
    is_empty = count is not None and count == 0
    # `sizes` declares the loop index as a symbolic integer that runs from 0 to `count` - 1.
    sizes = NO_SIZES if count is None or is_empty else loop_index(count, str(e.location))
    carried, stacks = [placeholder(e, x.op.type) for x in starts], list[Value]()
    with e.region(sizes) as region:
        iteration = body(Size.named(*sizes.names) if sizes else 0, carried)
        for start, end in zip(carried, iteration.carried, strict=True):
            changed = f"a value that it carries changes from {start.op.type} to {end.op.type}"
            require(start.op.type == end.op.type, f"{changed}, and must keep its shape and type")
        results = [iteration.keep_going or e.literal(True), *iteration.carried]
        # Each stack is one more loop-carried variable, which starts as zeros and gets one item in each iteration.
        for item, place in iteration.items:
            assert count is not None
            stacks.append(stack := placeholder(e, item.op.type.with_shape((count, *item.shape))))
            results.append(stack if is_empty else stack.updated((place, *[0] * item.rank), item.unsqueeze(0)))
        region.results = [x.op for x in results]
    firsts = [*starts, *(Value(e, zeros(e, x.op.type)) for x in stacks)]
    if is_empty:
        return firsts
    first = head if isinstance(head, Value) else e.integers([head], ())
    # `read` has the values from outside the loop that the body uses. They become further operands of the loop.
    (graph,), read = e.closed([region], [x.op for x in (*carried, *stacks)])
    loop = (While if first.dtype == BOOL else For)(len(firsts), graph, f"node{e.node.number}.loop{index}")
    return [Value(e, op) for op in e.add_results(loop, first.op, *(x.op for x in firsts), *read)]


def item_of(x: Value, place: int) -> Value:
    """Returns `x[place]`, or zeros of that shape if `x` is empty.

    The zeros let the body of a loop with no iterations be recorded, which shows the shapes of its results.
    """
    if x.shape[0] == 0:
        return x.coerce(0).broadcast(x.shape[1:])
    return x.sliced(0, Span(place, 1)).squeeze([0])


def stacked(parts: Sequence[Value], axis: int) -> Value:
    """Joins the parts along a new axis, as `np.stack` does."""
    parts = [x.unsqueeze(axis) for x in parts]
    return decompositions.concatenate(parts, axis) if parts[1:] else parts[0]


def placeholder(e: Importer, type: TensorType) -> Value:
    """Returns a stand-in for a loop-carried value. `Importer.closed` turns it into an input of the body's graph."""
    return Value(e, Op(Input("", type), (), type))
