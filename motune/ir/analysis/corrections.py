"""The parts of a program that can correct the errors of a low level themselves: iterations, and solves."""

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
    #: Those of its choice in a plan.
    kind: str
    key: str
    #: The keys of its sites.
    sites: tuple[str, ...]


def correctables(graph: Graph) -> Iterator[Correctable]:
    yield from (Correctable(REFINEMENT, system.keys[0], system.keys) for system in systems(graph))
    for _, control in controls(graph):
        if isinstance(control, Loop) and control.key and can_take_schedule(control):
            yield Correctable(SCHEDULE, control.key, tuple(site.key for site in sites(control.body)))
        for region in control.regions:
            with within(region.sizes):
                inner = [*correctables(region)]
            yield from inner
