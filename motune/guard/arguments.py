"""Checks of the arguments' magnitudes, for a program whose errors the model cannot follow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from motune.guard.expressions import Expression
from motune.guard.sizes import even_sample
from motune.ir.builder import GraphBuilder
from motune.ir.graph import Graph
from motune.ir.ops import GUARD, Check, Input, Slice
from motune.ir.plan import ArgumentRange
from motune.ir.sizes import surely
from motune.ir.types import Shape

#: An argument's magnitude is taken from at most this many of its elements.
_SAMPLED = 2048
#: With fewer elements than this, an argument may be zero or small by chance.
MANY = 64


def strided_sample(shape: Shape) -> Slice:
    """An even grid of an array's elements. It shows a change of scale or an offset, and costs no pass over memory."""
    return even_sample(shape, _SAMPLED, thins_rows=True)


def with_argument_checks(graph: Graph, ranges: Iterable[ArgumentRange]) -> Graph:
    """They come first, so that a call which fails one has changed nothing."""
    by_name, builder = {each.name: each for each in ranges}, GraphBuilder(graph.name, graph.inputs)
    for op in graph.inputs:
        assert isinstance(op.operator, Input)
        if op.operator.name in by_name and op.type.dtype.kind == "f" and op.type.size:
            _check(Expression(builder, op), by_name[op.operator.name])
    return replace(graph, ops=(*builder.ops, *graph.ops))


def _check(argument: Expression, allowed: ArgumentRange) -> None:
    peak = abs(argument.then(strided_sample(argument.shape))).overall("maximum")
    is_enough = peak >= allowed.low if surely(argument.size, MANY) else (peak >= allowed.low) | peak.apply("equal", 0)
    is_inside = is_enough & (peak <= allowed.high)
    is_inside.then(Check(GUARD, f"the magnitude of {allowed.name} is far from that of the samples"))
