"""The `split-tallies` pass moves the accuracy guard's sums of squares out of the program's loops into separate loops.

A `tally` op passes its first operand through, and adds the squares of its second operand to a run-time accumulator, a
*cell*, inside the same fused loop. This pass is for a back end whose loops cannot keep such a sum. No built-in target
needs it.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Broadcast, Cell, Measure, Tally
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class SplitTallies(Pass):
    """Replaces each `tally` op by a `measure` op, which adds to the same cell in a separate loop."""

    name = "split-tallies"
    supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return graph.rewrite(_measure).pruned()


def _measure(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
    if not isinstance(op.operator, Tally):
        return None
    x, measured, cell = operands
    assert isinstance(cell.operator, Cell)
    builder.add(Measure(cell.operator.number), builder.add(Broadcast(x.type.shape), measured))
    return x
