"""The `insert-guards` pass writes the guard of a graph's plan into the graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.guard.arguments import with_argument_checks
from motune.guard.insertion import Guarded
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class InsertGuards(Pass):
    """Adds the ops that predict each output's error, and the checks that hold it and the arguments to the limits.

    It is the last pass to read the plan, and removes it. `context.guard` can then explain why a check failed.
    """

    name = "insert-guards"
    requires = "apply-ranges", "apply-levels", "narrow", "stage-loops", "refine-solves"
    sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if (guard := graph.plan.guard) is None:
            return replace(graph, plan=Plan()) if graph.plan.choices else graph
        if guard.outputs is not None:
            context.guard = Guarded(graph, guard, graph.plan.is_narrowed)
            graph = context.guard.graph
        return replace(with_argument_checks(graph, guard.arguments), plan=Plan())
