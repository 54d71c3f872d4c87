"""The `observe` pass makes a program predict its own rounding errors as it runs, for tuning to read afterwards.

It takes the place of `insert-guards` in the candidates that the search and `calibrate` run. It adds the same error
model as the *guard*, the run-time accuracy check, but a large prediction does not stop the call.
"""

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
    """Adds the guard's measurements without its checks, and removes the plan (tuning's choices) from the graph.

    It sets `context.observed`, which reads the predictions of a finished call.
    """

    name = "observe"
    requires = "apply-levels", "narrow", "stage-loops", "refine-solves"
    supports_named_sizes = True
    #: How the chance that an error flips a comparison is computed. If true, the chance is 0 far from a tie, as in the
    #: guard. If false, it never reaches 0, so that the search can tell how near a flip was.
    as_guard: bool = False

    def run(self, graph: Graph, context: Context) -> Graph:
        context.observed = Observed(graph, within_reach if self.as_guard else long_tailed)
        return replace(context.observed.graph, plan=Plan())
