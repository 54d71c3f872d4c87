"""The `codegen` pass, which hands a graph to the back end."""

from __future__ import annotations

from dataclasses import dataclass

from motune.errors import TargetError
from motune.ir.graph import Graph
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class Codegen(Pass):
    """Compiles the graph as it stands for `context.target`, and sets `context.executable`. The graph is unchanged."""

    name = "codegen"
    sees_regions = sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.sizes and not context.target.takes_sizes:
            raise TargetError(f"the target {context.target.name} takes no named sizes; give {graph.name} fixed shapes")
        context.executable = context.target.build(graph, context.threads, context.cache)
        return graph
