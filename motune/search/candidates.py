"""Compiles the plans that a search tries, either to time them or to run them with the guard's measurements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from motune.backends.backend import Executable
from motune.backends.signals import Signals
from motune.guard.observation import Observation, Tolerance
from motune.ir.graph import Graph
from motune.ir.plan import Guard, Plan
from motune.ir.types import Array
from motune.search.environment import Environment


class Candidate:
    """A plan compiled with the guard's measurements. `options` are those of the `finalize` pass.

    An integer-only plan has no error model, and fails a check where its guard would fire.
    """

    def __init__(self, graph: Graph, plan: Plan, context: Environment, **options: Any) -> None:
        self.plan = plan
        if plan.ranges is None:
            plan, options = replace(plan, guard=Guard(outputs=(), watches_products=False)), {"observe": True, **options}
        else:
            plan = replace(plan, guard=Guard() if context.guarded else None)
        self.executable, self._observed = context.compile(graph, plan, **options)

    def run(self, inputs: Sequence[Array], turn: int, tolerance: Tolerance) -> tuple[list[Array], Observation | None]:
        """The values of the graph's outputs. The inputs stay unchanged."""
        graph, heard = self.executable.graph, list[Signals]()
        arrays = scratch_inputs(graph, inputs)
        outputs = [*self.executable(arrays, heard.append, turn, always=True), *written_arguments(graph, arrays)]
        return outputs, self._observed.read(heard[0].cells, tolerance) if self._observed else None


def compile_for_timing(graph: Graph, plan: Plan, context: Environment, bands: bool = True) -> Executable:
    """A program that raises no error, and that pays for the guard's measurements if the result is to be guarded."""
    if context.guarded and plan.choices:
        return Candidate(graph, plan, context, lenient=True, bands=bands).executable
    return context.compile(graph, plan, lenient=True, bands=bands)[0]


def scratch_inputs(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Inputs for one run, with copies of those that the graph writes to."""
    written = {target for target, _ in graph.writes}
    return [np.array(array) if op in written else array for op, array in zip(graph.inputs, arrays, strict=True)]


def written_arguments(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    return [arrays[graph.inputs.index(target)] for target, _ in graph.writes]
