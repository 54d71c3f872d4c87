"""The `codegen` pass, the last of the pipeline, has the target's back end compile the graph to an executable."""

from __future__ import annotations

from dataclasses import dataclass

from motune.errors import TargetError
from motune.ir.control import controls
from motune.ir.graph import Graph
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class Codegen(Pass):
    """Compiles the graph as it stands for `context.target`, and sets `context.executable`. The graph is unchanged.

    It raises `TargetError` for named sizes (symbolic dimensions), loops or branches if the target cannot compile them.
    """

    name = "codegen"
    requires = ("split-complex",)
    supports_regions = supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.sizes and not context.target.takes_sizes:
            raise TargetError(f"the target {context.target.name} takes no named sizes; give {graph.name} fixed shapes")
        if not context.target.takes_control and (found := controls(graph)):
            place = found[0][0].location or graph.name
            raise TargetError(
                f"{place}: the target {context.target.name} takes no loop or `if`; tune the function for it"
            )
        context.executable = context.target.build(graph, context.threads, context.cache)
        return graph
