"""The `unfuse` pass inlines fused ops again, and so undoes the `fuse` (kernel fusion) and `band` (tiling) passes."""

from __future__ import annotations

from dataclasses import dataclass

from motune.ir.graph import Graph
from motune.ir.regions import has_groups, inlined
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class Unfuse(Pass):
    """Moves the ops of every fused region back into the graph.

    The pass manager runs it before any pass that does not set `supports_regions`.
    """

    name = "unfuse"
    supports_regions = supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not has_groups(graph)

    def run(self, graph: Graph, context: Context) -> Graph:
        return inlined(graph)
