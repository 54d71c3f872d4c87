"""Adds run-time checks that each float argument's magnitude is in the range seen during tuning.

The accuracy guard normally predicts each call's error. These checks stand in where that prediction is unavailable: when
a float64 program stores its values in float32 and the error model failed on a tuning sample, or in a program loaded
from version 1 of the file format. The `insert-guards` pass adds the checks, and a call that fails any of them runs
again at full precision.
"""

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
    """Returns the slice from which an argument's magnitude is estimated: an even grid of at most `_SAMPLED` elements.

    That is enough to show a change of scale or an offset, and costs no pass over memory.
    """
    return even_sample(shape, _SAMPLED, thins_rows=True)


def with_argument_checks(graph: Graph, ranges: Iterable[ArgumentRange]) -> Graph:
    """Returns the graph with a magnitude check for each non-empty float input that `ranges` names.

    The checks come before all other ops, so a call that stops at a check has changed nothing.
    """
    by_name, builder = {each.name: each for each in ranges}, GraphBuilder(graph.name, graph.inputs)
    for op in graph.inputs:
        assert isinstance(op.operator, Input)
        if op.operator.name in by_name and op.type.dtype.kind == "f" and op.type.size:
            _check(Expression(builder, op), by_name[op.operator.name])
    return replace(graph, ops=(*builder.ops, *graph.ops))


def _check(argument: Expression, allowed: ArgumentRange) -> None:
    """Adds a check that the largest magnitude in a sample of the argument is in range.

    An argument that may have fewer than `MANY` elements also passes if the sample is all 0.
    """
    peak = abs(argument.then(strided_sample(argument.shape))).overall("maximum")
    is_enough = peak >= allowed.low if surely(argument.size, MANY) else (peak >= allowed.low) | peak.apply("equal", 0)
    is_inside = is_enough & (peak <= allowed.high)
    is_inside.then(Check(GUARD, f"the magnitude of {allowed.name} is far from that of the samples"))
