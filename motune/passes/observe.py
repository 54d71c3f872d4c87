"""The `observe` pass, which takes the place of `insert-guards` in the programs that tuning measures."""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.guard.observation import Observed
from motune.guard.ties import long_tailed, within_reach
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class Observe(Pass):
    """Adds the guard's measurements, and none of its checks. `context.observed` can then read a call's predictions."""

    name = "observe"
    requires = "apply-levels", "narrow", "stage-loops", "refine-solves"
    sees_sizes = True
    #: Whether near-ties count as the guard counts them. If not, far ones count too, for the search to extrapolate from.
    as_guard: bool = False

    def run(self, graph: Graph, context: Context) -> Graph:
        context.observed = Observed(graph, within_reach if self.as_guard else long_tailed, graph.plan.is_narrowed)
        return replace(context.observed.graph, plan=Plan())
