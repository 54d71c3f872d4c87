"""Writes a plan's guard into a graph: limits on each lowered product, and checks of the arguments' magnitudes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from motune.ir.effects import GUARD, Check
from motune.ir.graph import Builder, Graph, Op
from motune.ir.operators import Constant, Elementwise, Input, Reduce, Reshape, Slice
from motune.ir.readings import Readings
from motune.ir.types import Shape
from motune.search.plan import ArgumentRange, Guard

#: An argument's magnitude is taken from at most this many of its elements.
_GLANCED = 2048
#: With fewer elements than this, an argument may be zero or small by chance.
MANY = 64

#: The limits of a product that is probed and never fires.
UNLIMITED = Readings(*[math.inf] * len(Readings._fields))


def limits_of(guard: Guard, key: str, product: Op) -> Readings[float]:
    if (site := guard.by_key.get(key)) is None:
        return UNLIMITED
    # A sum of independent terms grows with the root of their number, and an average shrinks so.
    depth, (least, most) = max(product.operands[0].type.shape[-1], 1), site.depths
    stretch = math.sqrt(max(1, depth / most, least / depth))
    return site.limits._replace(size=site.limits.size * stretch, error=site.limits.error * stretch)


def glance(shape: Shape) -> Slice:
    """An even grid of an array's elements. It shows a change of scale or an offset, and costs no pass over memory."""
    steps = [1] * len(shape)
    while math.prod(sizes := [-(-extent // step) for extent, step in zip(shape, steps, strict=True)]) > _GLANCED:
        # An odd step meets both kinds of entry where two alternate.
        longest = sizes.index(max(sizes))
        steps[longest] = steps[longest] * 3 // 2 + 1 | 1
    return Slice((0,) * len(shape), tuple(sizes), tuple(steps))


def with_argument_checks(graph: Graph, guard: Guard) -> Graph:
    """They come first, so that a call which fails one has changed nothing."""
    ranges, builder = {each.name: each for each in guard.arguments}, Builder(graph.name, graph.inputs)
    for op in graph.inputs:
        assert isinstance(op.operator, Input)
        if op.operator.name in ranges and op.type.dtype.kind == "f" and op.type.size:
            _check(builder, op, ranges[op.operator.name])
    return replace(graph, ops=(*builder.ops, *graph.ops))


def _check(builder: Builder, argument: Op, allowed: ArgumentRange) -> None:
    add, type = builder.add, argument.type
    peak = add(Elementwise("absolute"), add(glance(type.shape), argument))
    if type.rank:
        peak = add(Reshape(()), add(Reduce("maximum", tuple(range(type.rank))), peak))

    def compare(relation: str, bound: float) -> Op:
        with np.errstate(over="ignore"):
            return add(Elementwise(relation), peak, add(Constant(np.array(bound).astype(type.dtype))))

    is_enough = compare("greater_equal", allowed.low)
    if type.size < MANY:
        is_enough = add(Elementwise("bitwise_or"), is_enough, compare("equal", 0))
    is_inside = add(Elementwise("bitwise_and"), is_enough, compare("less_equal", allowed.high))
    add(Check(GUARD, f"the magnitude of {allowed.name} is far from that of the samples"), is_inside)
