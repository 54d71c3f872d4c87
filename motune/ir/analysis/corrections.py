"""Finds the parts of a program that can correct their own low-precision errors: iterative loops and linear solves.

Tuning may give such a loop a *schedule*, which runs its early iterations at low precision. It may give a solve
*refinement*, which factorises at low precision and then corrects the solution with float64 residuals.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from motune.ir.analysis.convergence import can_take_schedule
from motune.ir.analysis.sites import sites
from motune.ir.analysis.solves import systems
from motune.ir.control import Loop, controls
from motune.ir.graph import Graph
from motune.ir.plan import REFINEMENT, SCHEDULE
from motune.ir.sizes import within


@dataclass(frozen=True)
class Correctable:
    """One loop that can take a schedule, or one linear solve that can take refinement."""

    #: The kind (`SCHEDULE` or `REFINEMENT`) and the key under which tuning records its choice for the loop or solve.
    kind: str
    key: str
    #: The keys, or string identifiers, of the matrix products inside the loop or solve.
    sites: tuple[str, ...]


def correctables(graph: Graph) -> Iterator[Correctable]:
    """Yields every such loop and solve in the graph, including those nested in loops and branches."""
    yield from (Correctable(REFINEMENT, system.keys[0], system.keys) for system in systems(graph))
    for _, control in controls(graph):
        if isinstance(control, Loop) and control.key and can_take_schedule(control):
            yield Correctable(SCHEDULE, control.key, tuple(site.key for site in sites(control.body)))
        for region in control.regions:
            # The list is built first, so that the region's loop index is not left in scope while the caller runs.
            with within(region.sizes):
                inner = [*correctables(region)]
            yield from inner
