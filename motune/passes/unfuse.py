"""The `unfuse` pass, which undoes `fuse` and `band`."""

from __future__ import annotations

from dataclasses import dataclass

from motune.ir.graph import Graph
from motune.ir.regions import has_groups, inlined
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class Unfuse(Pass):
    """Moves the ops of every group back into the graph. The manager runs it before a pass that sees no regions."""

    name = "unfuse"
    sees_regions = sees_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not has_groups(graph)

    def run(self, graph: Graph, context: Context) -> Graph:
        return inlined(graph)
