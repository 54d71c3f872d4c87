"""The `split-tallies` pass, for a back end whose loops cannot keep a sum on the side."""

from __future__ import annotations

from dataclasses import dataclass

from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Broadcast, Cell, Measure, Tally
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class SplitTallies(Pass):
    """Replaces each of the guard's `tally` ops by a `measure`, which is a loop of its own."""

    name = "split-tallies"
    sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return graph.rewrite(_measure).pruned()


def _measure(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
    if not isinstance(op.operator, Tally):
        return None
    x, measured, cell = operands
    assert isinstance(cell.operator, Cell)
    builder.add(Measure(cell.operator.number), builder.add(Broadcast(x.type.shape), measured))
    return x
