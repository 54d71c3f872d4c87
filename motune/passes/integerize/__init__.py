"""Integer-only programs: a float graph becomes integer operators, between a quantise at each input and a dequantise at
each output.

`rules` decides what each float op is. `calibration` finds the tensors' ranges, `fixed` is the arithmetic on values that
have a scale, and `rewriting` joins the three.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.errors import ArgumentError
from motune.ir.analysis.sites import sites
from motune.ir.graph import Graph
from motune.ir.plan import LEVEL, NARROW, STORAGE, WIDE, Choice, Plan
from motune.passes.integerize.calibration import calibrate
from motune.passes.integerize.rewriting import integerized
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class ApplyRanges(Pass):
    """Rewrites a graph by the ranges and widths of its integer-only plan, if it has one, and removes the plan."""

    name = "apply-ranges"

    def is_done(self, graph: Graph) -> bool:
        return graph.plan.ranges is None

    def run(self, graph: Graph, context: Context) -> Graph:
        return graph if self.is_done(graph) else integerized(graph, graph.plan)


@register
@dataclass(frozen=True)
class Integerize(Pass):
    """Calibrates on the samples, and gives every tensor one width. `adjust{integer_only=true}` searches the widths."""

    name = "integerize"
    uses_samples = "calibrates"
    level: str = NARROW

    def __post_init__(self) -> None:
        if self.level not in (WIDE, NARROW):
            raise ArgumentError(f"integerize's level is {self.level!r}, and must be {NARROW} or {WIDE}")

    def run(self, graph: Graph, context: Context) -> Graph:
        plan = Plan((Choice(STORAGE, "", self.level), *(Choice(LEVEL, site.key, self.level) for site in sites(graph))))
        ranges = calibrate([(graph, sample.arrays) for sample in context.samples if sample.graph is None])
        return integerized(graph, replace(plan, ranges=ranges))
