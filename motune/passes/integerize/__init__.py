"""The passes that quantise a whole float program to integer-only operators, for targets with no floating point.

The result has a `quantise` op at each float input, a `dequantise` op at each float output, and only integers between.
Its *plan*, the record of tuning's choices, holds each tensor's calibrated range, and a width (int8 or int16) for each
*site*, the matrix products from one place in the source.

`rules` classifies each float op, with help from `rowwise` and `subgraphs`. `calibration` finds the tensors' ranges,
`fixed` has the fixed-point arithmetic, and `rewriting` uses all three to build the new graph.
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
    """Rewrites a graph to integers by the ranges and widths in its plan, if it has ranges, and removes the plan."""

    name = "apply-ranges"

    def is_done(self, graph: Graph) -> bool:
        return graph.plan.ranges is None

    def run(self, graph: Graph, context: Context) -> Graph:
        return graph if self.is_done(graph) else integerized(graph, graph.plan)


@register
@dataclass(frozen=True)
class Integerize(Pass):
    """Calibrates on the samples, and rewrites the graph to integers with every tensor at the width `level`.

    To search for a width for each site instead, use `adjust{integer_only=true}`.
    """

    name = "integerize"
    uses_samples = "calibrates"
    #: "int8" (`NARROW`) or "int16" (`WIDE`).
    level: str = NARROW

    def __post_init__(self) -> None:
        if self.level not in (WIDE, NARROW):
            raise ArgumentError(f"integerize's level is {self.level!r}, and must be {NARROW} or {WIDE}")

    def run(self, graph: Graph, context: Context) -> Graph:
        # The storage choice, whose key is always empty, sets the width of tensors that are connected to no product.
        plan = Plan((Choice(STORAGE, "", self.level), *(Choice(LEVEL, site.key, self.level) for site in sites(graph))))
        # A sample with a separate graph does not fit this graph, and is left out.
        ranges = calibrate([(graph, sample.arrays) for sample in context.samples if sample.graph is None])
        return integerized(graph, replace(plan, ranges=ranges))
