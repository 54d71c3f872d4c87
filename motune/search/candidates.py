"""A plan compiled for a search: to be timed, or to be run under the error model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from motune.backends.signals import Signals
from motune.backends.targets import Executable, build
from motune.guard.limits import Guard
from motune.guard.observation import Observation, Observed, Tolerance
from motune.guard.ties import Kernel, long_tailed
from motune.ir.graph import Graph
from motune.ir.types import Array
from motune.passes.context import Context
from motune.passes.finalizer import apply_choices, apply_plan, is_narrowed
from motune.search.plan import Plan


class Candidate:
    """An integer-only plan has no model, and fails a check where its guard would fire."""

    def __init__(self, graph: Graph, plan: Plan, context: Context, kernel: Kernel = long_tailed) -> None:
        self._observed = None
        if plan.ranges is None:
            graph = apply_choices(graph, replace(plan, guard=Guard(outputs=(), watches_products=False)))
            self._observed = Observed(graph, kernel, is_narrowed(plan))
            graph = self._observed.graph
        else:
            graph = apply_plan(graph, replace(plan, guard=Guard() if context.guarded else None))
        self.executable = build(graph, context.target, context.threads)

    def run(self, inputs: Sequence[Array], turn: int, tolerance: Tolerance) -> tuple[list[Array], Observation | None]:
        """The values of the graph's outputs. The inputs stay unchanged."""
        graph, heard = self.executable.graph, list[Signals]()
        arrays = scratch_inputs(graph, inputs)
        outputs = [*self.executable(arrays, heard.append, turn, always=True), *written_arguments(graph, arrays)]
        return outputs, self._observed.read(heard[0].cells, tolerance) if self._observed else None


def compile_for_timing(graph: Graph, plan: Plan, context: Context) -> Executable:
    """If the result is to be guarded, it pays for the guard's measurements."""
    if context.guarded and plan.choices:
        return Candidate(graph, plan, context).executable
    return build(apply_plan(graph, plan), context.target, context.threads)


def scratch_inputs(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Inputs for one run, with copies of those that the graph writes to."""
    written = {target for target, _ in graph.writes}
    return [np.array(array) if op in written else array for op, array in zip(graph.inputs, arrays, strict=True)]


def written_arguments(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    return [arrays[graph.inputs.index(target)] for target, _ in graph.writes]
