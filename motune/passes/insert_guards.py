"""The `insert-guards` pass adds the *guard* to a graph: run-time checks that a call stays within its error budget.

The limits come from the graph's *plan*, the record of what tuning chose, where `calibrate` put them. The pass runs in
`finalize`, once the rest of the plan has been applied to the ops. The package `motune.guard` builds the checks.
"""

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
    """Adds the ops that predict each output's error, and the checks of those errors and of the arguments' magnitudes.

    It is the last pass to read the plan, and removes it. It sets `context.guard`, which can explain a failed check.
    """

    name = "insert-guards"
    requires = "apply-ranges", "apply-levels", "narrow", "stage-loops", "refine-solves"
    supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if (guard := graph.plan.guard) is None:
            return replace(graph, plan=Plan()) if graph.plan.choices else graph
        # A guard loaded from version 1 of the file format has no limits on outputs, and so needs no error model.
        if guard.outputs is not None:
            context.guard = Guarded(graph, guard)
            graph = context.guard.graph
        return replace(with_argument_checks(graph, guard.arguments), plan=Plan())
