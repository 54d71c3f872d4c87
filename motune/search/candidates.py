"""Compiles the plans that a search tries, either to time them or to run them and read their predicted errors.

A *plan* gives each matrix product a precision level. The *guard* is the code in a tuned program that predicts each
call's error and falls back to full precision. A search compiles in the guard's measurements without the fallback, and
reads them after the call as an `Observation`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    """A graph compiled under a plan, with the guard's measurements. `options` go to the `finalize` pass.

    An integer-only plan (one that has `ranges`, its tensors' calibrated value ranges) has no error model, and so gives
    no observation. If `context.guarded`, such a plan is compiled with its real guard, and `run` raises a `CheckError`
    when that guard fires.
    """

    def __init__(self, graph: Graph, plan: Plan, context: Environment, **options: Any) -> None:
        self.plan = plan
        if plan.ranges is None:
            # The guard has no limits, so it never fires. `observe` keeps its predictions for `run` to read.
            plan, options = replace(plan, guard=Guard(outputs=(), watches_products=False)), {"observe": True, **options}
        else:
            plan = replace(plan, guard=Guard() if context.guarded else None)
        self.executable, self._observed = context.compile(graph, plan, **options)

    def run(
        self, inputs: Sequence[Array], call_index: int, tolerance: Tolerance
    ) -> tuple[list[Array], Observation | None]:
        """Runs one call, and returns the graph's outputs and the observation. The inputs stay unchanged.

        The outputs are the results and then the mutated arguments. `call_index` is the call's number, on which
        stochastic rounding depends. `tolerance` is the error budget in the guard's terms.
        """
        received: list[Signals] = []
        # `always` delivers the guard's measurements even if the guard found nothing wrong.
        outputs = outputs_of(self.executable.graph, inputs, self.executable, received.append, call_index, always=True)
        return outputs, self._observed.read(received[0].cells, tolerance) if self._observed else None


def compile_for_timing(graph: Graph, plan: Plan, context: Environment, bands: bool = True) -> Executable:
    """Compiles a plan for timing only: run-time checks do their work, but never raise an error.

    If the tuned program will have a guard, its measurements are compiled in so that their cost counts. With
    `bands=False` the `band` pass does not merge ops into tiled loops, so a profile can time each op separately.
    """
    if context.guarded and plan.choices:
        return Candidate(graph, plan, context, lenient=True, bands=bands).executable
    return context.compile(graph, plan, lenient=True, bands=bands)[0]


def outputs_of(
    graph: Graph, inputs: Sequence[Array], run: Callable[..., list[Array]], *args: Any, **kwargs: Any
) -> list[Array]:
    """Calls `run(inputs, *args, **kwargs)`, and returns the graph's results and then its mutated arguments.

    `run` gets copies of the inputs that the graph writes to, so the caller's stay unchanged.
    """
    arrays = scratch_inputs(graph, inputs)
    return [*run(arrays, *args, **kwargs), *written_arguments(graph, arrays)]


def scratch_inputs(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Returns inputs for one run, in which each array that the graph writes to is replaced by a copy."""
    written = {target for target, _ in graph.writes}
    return [np.array(array) if op in written else array for op, array in zip(graph.inputs, arrays, strict=True)]


def written_arguments(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Returns the input arrays that the graph writes to, in the order of `graph.writes`."""
    return [arrays[graph.inputs.index(target)] for target, _ in graph.writes]
